from peer.valuation.loss import Backtest

__all__ = ["Backtest"]
