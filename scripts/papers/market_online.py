"""Figures 3 to 6: the live market's own recursive fit, Shapley values and pay, tick by tick."""

from dataclasses import dataclass

import numpy as np
from scipy.signal import lfilter

from peer.base import money
from peer.game.pay import split_above
from peer.game.shapley import from_worths
from peer.game.terms import Demand
from peer.home.settings import LiveSettings
from peer.kinds.columns import online
from scripts.papers.market_model import BUDGET, HISTORY, VALUE, Floats

TICKS = 5_000
PERIOD = 250
FORGETTING = LiveSettings.model_fields["forgetting"].default

_TARGET = 2  # its place in a row, after the constant and x1


@dataclass(frozen=True)
class Replay:
    """A row for each tick. Errors are squared, and of forecasts made before the target is known."""

    alone: Floats
    market: Floats
    shapley: Floats  # of the error removed, for each bought column
    coefficients: Floats  # the intercept's, x1's, then the bought columns'


def replay(own: Floats, y: Floats, bought: Floats) -> Replay:
    """Start from the history, then forecast and learn. A bought value that never came is NaN."""
    rows = np.column_stack([np.ones(len(y)), own, y, bought])
    weights = FORGETTING ** np.arange(HISTORY)[::-1]
    gram = rows[:HISTORY].T * weights @ rows[:HISTORY]
    width = bought.shape[1]
    found = Replay(*np.zeros((2, TICKS)), np.zeros((TICKS, width)), np.zeros((TICKS, 2 + width)))
    for tick, row in enumerate(rows[HISTORY:]):
        present = np.flatnonzero(~np.isnan(row[_TARGET + 1 :]))
        used = np.r_[:_TARGET, _TARGET + 1 + present]
        system = online.penalised(gram, _TARGET)
        fitted = online.fit(system, _TARGET, used)[0]
        bought_at = _TARGET + 1 + present
        joined = (np.arange(2 ** len(present))[:, None] >> np.arange(len(present)) & 1).astype(bool)
        inputs = (np.r_[:_TARGET, bought_at[members]] for members in joined)
        every = np.array([row[read] @ online.fit(system, _TARGET, read)[0] for read in inputs])
        errors = (row[_TARGET] - every) ** 2
        found.alone[tick] = errors[0]
        found.market[tick] = (row[_TARGET] - row[used] @ fitted) ** 2
        found.shapley[tick, present] = from_worths(-errors).values
        found.coefficients[tick, np.r_[:_TARGET, _TARGET + present]] = fitted
        gram = online.learn(gram, row, FORGETTING)
    return found


def recursive_shares(played: Replay) -> Floats:
    """The baselines' pay at each period's end: by Shapley values that fade as the fit's rows do."""
    faded = lfilter([1], [1, -FORGETTING], played.shapley, axis=0)[PERIOD - 1 :: PERIOD].clip(0)
    return faded / faded.sum(axis=1, keepdims=True)


def settled_shares(played: Replay, came: Floats, price: int) -> Floats:
    """Each period's pay under the paper's mechanism, with the price pro rata to what `came`."""
    demand, shares = Demand(money.to_minor(VALUE), money.to_minor(BUDGET)), []
    for period in np.split(np.arange(TICKS), TICKS // PERIOD):
        shapley = played.shapley[period].sum(axis=0) / played.alone[period].sum()
        prices = np.ceil(price * came[period].mean(axis=0)).astype(int).tolist()
        paid = split_above(prices, shapley.tolist(), shapley.sum(), demand, "paper")
        shares.append(np.divide(paid, sum(paid)))
    return np.array(shares)
