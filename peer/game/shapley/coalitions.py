"""Shapley values of any cooperative game: exact from a table of worths, or from sampled orders."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats

Orders = NDArray[np.intp]

# The sampled orders depend on the game's size alone, so that a settlement can be recomputed.
_SEED = 0
_LEAST_REPLICATES = 12


@dataclass(frozen=True)
class Shapley:
    """Each player's value, and its standard error (0 when the value is exact)."""

    values: Floats
    errors: Floats


def from_worths(worths: Floats) -> Shapley:
    """Exact values from all 2^n worths. Bit i of an index says whether player i is in."""
    players = len(worths).bit_length() - 1
    if players < 0 or worths.shape != (1 << players,):
        raise ValueError(f"a table of worths has 2^n entries, not the shape {worths.shape}")
    # With the index split in two halves, no temporary is larger than the table's square root.
    low, high = players // 2, players - players // 2
    table = worths.reshape(1 << high, 1 << low)
    values = np.concatenate([_half_values(table.T, low, high), _half_values(table, high, low)])
    return Shapley(values, np.zeros(players))


def _half_values(table: Floats, own: int, other: int) -> Floats:
    """The values of the `own` players, whose subsets index the table's rows."""
    by_size, if_in, if_out, members = _weights(own, other)
    sums = table @ by_size
    values: Floats = np.vecdot(sums, if_in) @ members - np.vecdot(sums, if_out) @ (1 - members)
    return values


@lru_cache(maxsize=64)
def _weights(own: int, other: int) -> tuple[Floats, Floats, Floats, Floats]:
    players = own + other
    joining = np.array([*(1 / (players * math.comb(players - 1, k)) for k in range(players)), 0])
    rows, columns = np.arange(1 << own), np.arange(1 << other)
    sizes = np.bitwise_count(rows)[:, None] + np.arange(other + 1)
    members = (rows[:, None] >> np.arange(own)) & 1
    by_size = np.eye(other + 1)[np.bitwise_count(columns)]
    return by_size, joining[sizes - 1], joining[sizes], members.astype(np.float64)


def from_orders(
    marginals: Callable[[Orders], Floats], players: int, max_orders: int, tolerance: float = 0
) -> Shapley:
    """Sample orders until the standard errors' Euclidean norm is within `tolerance`.

    `marginals` gives what each player adds on joining, in the layout of the orders it is given.
    Each order comes with its reverse. If there is room, they also come in Latin squares, which
    put each player in each place once: the place explains most of the variance. The errors come
    from the spread between these independent replicates.
    """
    rng = np.random.default_rng(_SEED)
    shifts = players if max_orders >= 2 * players * _LEAST_REPLICATES else 1
    replicates: list[Floats] = []
    for _ in range(max(2, max_orders // (2 * shifts))):
        square = (rng.permutation(players) + np.arange(shifts)[:, None]) % players
        orders = rng.permutation(players)[square]
        orders = np.concatenate([orders, orders[:, ::-1]])
        replicates.append(np.bincount(orders.ravel(), marginals(orders).ravel()) / len(orders))
        enough = len(replicates) % _LEAST_REPLICATES == 0
        if enough and np.linalg.norm(_mean(replicates).errors) < tolerance:
            break
    return _mean(replicates)


def _mean(replicates: list[Floats]) -> Shapley:
    spread = np.std(replicates, axis=0, ddof=1)
    return Shapley(np.mean(replicates, axis=0), spread / math.sqrt(len(replicates)))
