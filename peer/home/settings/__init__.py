"""What a user can set: in a peer's `peer.toml`, in a scenario, as flags, or from Python."""

from peer.home.settings.common import KindName
from peer.home.settings.learner import LearnerSettings
from peer.home.settings.live import LiveSettings, check_live_task
from peer.home.settings.peer import PeerSettings
from peer.home.settings.seller import SellerSettings, distinct_names

__all__ = [
    "KindName",
    "LearnerSettings",
    "LiveSettings",
    "PeerSettings",
    "SellerSettings",
    "check_live_task",
    "distinct_names",
]
