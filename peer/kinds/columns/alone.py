from peer.kinds.columns.inputs import target_at

__all__ = ["target_at"]
