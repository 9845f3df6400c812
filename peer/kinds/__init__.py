"""The kinds of listing. Each is a folder, and all else reaches it through its `Kind`."""

from importlib import import_module
from typing import get_args

from peer.home.settings import KindName
from peer.kinds.base import Kind
from peer.v1 import market_pb2 as pb


def named(name: str) -> Kind:
    kind: Kind = import_module(f"{__name__}.{name}").KIND
    return kind


def of(listing: pb.Listing) -> Kind | None:
    """None for a kind that this release does not know."""
    arm = listing.WhichOneof("kind")
    return next((kind for kind in map(named, get_args(KindName)) if arm in kind.arms), None)
