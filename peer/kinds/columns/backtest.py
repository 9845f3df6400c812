"""Rolling-origin forecasts: refit at each origin, and forecast until the next."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from peer.base import clock, progress
from peer.base.errors import InputError
from peer.base.types import Times
from peer.kinds.columns.align import Signal
from peer.kinds.columns.fitting import MarketModel
from peer.kinds.columns.inputs import Inputs
from peer.kinds.columns.model import Bought, in_order, shown_times, tabulated
from peer.kinds.columns.problem import Problem
from peer.kinds.columns.training import Scored, loss_of
from peer.models.loss import Backtest, Loss, Origin


def backtest(problem: Problem, bought: Mapping[str, Bought], origins: int) -> Backtest:
    """The origins divide the hold-out. Every choice is made on the rows before the first.

    A model forecasts only times whose forecast is made at its origin or later.
    """
    own, times = problem.own, problem.held_out
    made = np.min([_last_seen(inputs, own, times) for inputs in problem.plan], axis=0)
    times, made = times[made >= problem.training[-1]], made[made >= problem.training[-1]]
    if not 1 <= origins <= len(times):
        raise InputError(
            f"the hold-out has {len(times):,} rows to forecast, so it cannot have {origins:,} "
            "origins; ask for another number, or change `holdout`"
        )
    signals = {name: each.signal for name, each in bought.items()}
    markets = [MarketModel.tune(alone, signals) for alone in problem.alone]
    first = [market.fit() for market in markets]
    tables, summaries, folds = [], [], []
    with progress.bar("Backtesting", total=origins) as advance:
        for rows in np.array_split(np.arange(len(times)), origins):
            known = problem.held_out[problem.held_out <= made[rows[0]]]
            known = known[known < times[rows[0]]]
            origin = np.r_[problem.training, known][-1:]
            fold = []
            for market, before in zip(markets, first, strict=True):
                seen, due = (problem.usable(market.reader.inputs, t) for t in (known, times[rows]))
                forecaster = market.fit(seen, before) if len(seen) else before
                fold.append(Scored.of(forecaster, due, *market.rows(due)))
                table = tabulated(forecaster, own, signals, due)
                tables.append({"origin": shown_times(own, origin).repeat(len(due))} | table)
            folds.append(fold)
            summaries.append(Origin(time=clock.iso(int(origin[0])), loss=_loss(fold)))
            advance(1)
    joined = [
        replace(
            parts[0],
            **{
                key: np.concatenate([getattr(part, key) for part in parts])
                for key in ("times", "x", "y", "alone", "market")
            },
        )
        for parts in zip(*folds, strict=True)
    ]
    return Backtest(in_order(tables), _loss(joined), summaries)


def _last_seen(inputs: Inputs, own: Signal, times: Times) -> Times:
    return inputs.newest(own, times) if inputs.gate else inputs.issued(own, times)


def _loss(models: Sequence[Scored]) -> Loss:
    """A target may have no value between two origins."""
    return loss_of([each for each in models if len(each.y)])
