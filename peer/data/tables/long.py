"""The old place of `conditions`, until its last importer has moved."""

from peer.data.long import conditions

__all__ = ["conditions"]
