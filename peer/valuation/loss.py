from peer.models.loss import Backtest, Loss, Origin, Score

__all__ = ["Backtest", "Loss", "Origin", "Score"]
