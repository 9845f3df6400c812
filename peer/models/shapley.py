"""Shapley values of a model's gain: each coalition's loss, times its weight for each player."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats
from peer.models.objectives import share

Members = NDArray[np.bool_]  # [..., player]

_GROUPS = 32  # of rows, whose spread gives the errors


def coalitions(players: int, most: int, rng: np.random.Generator) -> tuple[Members, Floats]:
    """About `most` coalitions, from the empty to the whole, and their weights [coalition, player].

    The players' values are `worths @ weights`. They are exact if all coalitions fit, and otherwise
    come of sampled orders. Either way they sum to the whole's worth less the empty one's.
    """
    members, weights = _estimates(players, most, rng)
    return members, weights.mean(axis=0)


def shares(
    losses: Callable[[Members], Floats], alone: Floats, players: int, most: int, *, ordered: bool
) -> Floats:
    """Values and their standard errors [2, player], as shares of the losses `alone`.

    `losses` gives each row's with only some members [1, player]. Rows that are `ordered` in time
    each get their own [row, player], so that one pass over them tries many orders.
    """
    rng, count = np.random.default_rng(0), min(_GROUPS, len(alone))
    groups = np.arange(len(alone)) * count // len(alone)
    if not ordered:
        groups, most = rng.permutation(groups), max(most, 4 * players)  # an error takes two pairs
    members, weights = _estimates(players, most, rng)
    seats = np.tile(np.arange(players), (count, 1))
    if is_shuffled := ordered and len(members) < 2**players:
        seats = rng.permuted(seats, axis=1)

    def removed(coalition: Members) -> Floats:
        present = coalition[seats][groups] if is_shuffled else coalition[None]
        return np.asarray(np.bincount(groups, alone - losses(present)), np.float64)

    worths = np.column_stack([removed(coalition) for coalition in members])
    estimates = np.take_along_axis(worths @ weights, seats[None], axis=2)  # [pair, group, player]
    totals = np.asarray(np.bincount(groups, alone), np.float64)
    found = np.transpose([share(part, totals, ordered=ordered) for part in estimates.mean(0).T])
    if len(estimates) > 1 and not is_shuffled and totals.any():
        spread = estimates.sum(axis=1).std(axis=0, ddof=1) / totals.sum()
        found[1] = np.hypot(found[1], spread / math.sqrt(len(estimates)))
    return found


def _estimates(players: int, most: int, rng: np.random.Generator) -> tuple[Members, Floats]:
    """Weights [estimate, coalition, player]: the exact ones, or those of each pair of orders."""
    if 2**players <= max(most, 2 * players, 1):
        members = (np.arange(2**players)[:, None] >> np.arange(players) & 1).astype(bool)
        joining = [1 / (players * math.comb(players - 1, others)) for others in range(players)]
        others = members.sum(axis=1, keepdims=True) - members
        return members, (np.where(members, 1, -1) * np.array(joining)[others])[None]
    # Each player's turn to join. An order comes with its reverse, which cancels most of its luck.
    turns = rng.random((max(most // (2 * players), 1), players)).argsort(axis=1)
    turns = np.stack([turns, players - 1 - turns], axis=1)[:, :, None]
    sizes = np.arange(players + 1)[:, None]
    members, places = np.unique((turns < sizes).reshape(-1, players), axis=0, return_inverse=True)
    steps = (turns + 1 == sizes) / 2 - (turns == sizes) / 2
    weights = np.zeros((len(turns), len(members), players))
    for pair, at, step in zip(weights, places.reshape(len(turns), -1), steps, strict=True):
        np.add.at(pair, at, step.reshape(-1, players))
    return members, weights
