"""A data market with no broker."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from peer.api import Peer, audit, verify
    from peer.base.errors import PeerError
    from peer.game.shapley import shapley
    from peer.home.settings import LearnerSettings, SellerSettings
    from peer.kinds.estimators import MarketClassifier, MarketFeatures, MarketRegressor
    from peer.learner.results import Result

__all__ = [
    "LearnerSettings",
    "MarketClassifier",
    "MarketFeatures",
    "MarketRegressor",
    "Peer",
    "PeerError",
    "Result",
    "SellerSettings",
    "audit",
    "shapley",
    "verify",
]

# Loaded on first use, so that `peer --help` and a seller daemon import only what they need.
_MODULE_OF = {
    "LearnerSettings": "peer.home.settings",
    "MarketClassifier": "peer.kinds.estimators",
    "MarketFeatures": "peer.kinds.estimators",
    "MarketRegressor": "peer.kinds.estimators",
    "Peer": "peer.api",
    "PeerError": "peer.base.errors",
    "Result": "peer.learner.results",
    "SellerSettings": "peer.home.settings",
    "audit": "peer.api",
    "shapley": "peer.game.shapley",
    "verify": "peer.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'peer' has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)
