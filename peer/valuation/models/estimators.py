from peer.models.estimators import describe

__all__ = ["describe"]
