"""Each seller's Shapley value in one forecast, fixed before its target is known.

A coalition's forecast is the model's with the other sellers hidden. Under squared error two numbers
for each seller are enough to keep. Any other metric keeps the coalitions' forecasts.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats
from peer.game.shapley import ticks
from peer.game.shapley.coalitions import from_worths
from peer.live.forecast.state import Pending
from peer.models.objectives import Objective

Members = NDArray[np.bool_]

_ENUMERATED_PLAYERS = 4


def to_try(players: int, rng: np.random.Generator) -> tuple[Members, Floats]:
    """Coalitions, from the empty to the whole, and each one's weight in each player's value.

    Both are [coalition, player]. Of many players one order is tried, and its reverse: the values
    still sum exactly, and their errors average out over the ticks.
    """
    if players <= _ENUMERATED_PLAYERS:
        return _all(players)
    turns, sizes = rng.permutation(players), np.arange(players + 1)[:, None]
    orders = turns, players - 1 - turns
    members = np.vstack([order < sizes for order in orders])
    weights = np.vstack([(order + 1 == sizes) / 2 - (order == sizes) / 2 for order in orders])
    return members, weights


def removed(pending: Pending, objective: Objective, target: float) -> Floats:
    """The loss that each player took off a forecast."""
    shares = np.array(pending.shares)
    if not pending.outcomes:
        return ticks.error_removed(shares, target - pending.outputs[0][0])
    targets = np.full(len(pending.outcomes), target)
    return np.asarray(-objective.losses(targets, np.array(pending.outcomes)) @ shares)


@cache
def _all(players: int) -> tuple[Members, Floats]:
    members = (np.arange(1 << players)[:, None] >> np.arange(players) & 1).astype(bool)
    if not players:
        return members, np.zeros((1, 0))
    return members, np.array([from_worths(unit).values for unit in np.eye(1 << players)])
