"""Moved to peer.models."""

from peer.models import tuning

__all__ = ["tuning"]
