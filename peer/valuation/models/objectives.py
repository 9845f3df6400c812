from peer.models.objectives import Objective, Targets, gain

MetricKey = str
__all__ = ["Objective", "Targets", "gain"]
