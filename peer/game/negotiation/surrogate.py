"""A cheap stand-in for the gain of any set, since planning weighs thousands of sets a round.

Sellers' gains alone and in pairs give each set an index. A few real gains at each rung turn the
index into a gain. Wherever the real gain has been asked for, it replaces the estimate.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from peer import ladder
from peer.base.types import Floats
from peer.game.negotiation.terms import Gain

Indices = NDArray[np.intp]

# Overlap is measured between this many of the best sellers. The rest get the median.
_PAIRED = 10
# A set estimated at this share of `min_gain` may reach it, so it is not yet ruled out.
_NEAR_MISS = 0.9
# A seller can add more to another than it gains alone, by cancelling that one's noise.
_MOST_SYNERGY = 4
_MAX_SET = 128


def sizes_up_to(most: int, every: int) -> list[int]:
    """Each size up to `every`, then sizes that grow by half, then `most`."""
    sizes = list(range(1, min(every, most) + 1))
    while sizes[-1] < most:
        sizes.append(min(sizes[-1] * 3 // 2, most))
    return sizes


class Forecast:
    def __init__(
        self, gain: Gain, sellers: int, rungs: Sequence[float], rng: np.random.Generator
    ) -> None:
        self._gain, self._rungs = gain, rungs
        # A set at a rung is known by the wrapping sum of random keys.
        self._keys = rng.integers(2**63, size=sellers)
        self._rung_keys = rng.integers(2**63, size=len(rungs))
        self._known: dict[int, float] = {}
        usual = int(np.argmin(np.abs(np.array(rungs) - ladder.LN60)))
        self._alone = np.maximum([self.ask([i], usual) for i in range(sellers)], 1e-9)
        self._overlap = self._measure_overlap(usual)
        (order,), (index,) = self._chains(np.ones((1, sellers), dtype=bool), sellers)
        sizes = sizes_up_to(len(order), 4)
        self._knots = np.append(0, index[np.array(sizes) - 1])
        self._curves = np.array(
            [[0, *(self.ask(order[:size], rung) for size in sizes)] for rung in range(len(rungs))]
        )

    @property
    def most(self) -> float:
        """About the highest gain that any set reaches."""
        return float(self._curves.max())

    @property
    def asked(self) -> int:
        return len(self._known)

    def ask(self, sellers: Sequence[int] | Indices, rung: int) -> float:
        """The real gain at the rung with this index."""
        key = int(np.append(self._keys[sellers], self._rung_keys[rung]).sum())
        if key not in self._known:
            self._known[key] = self._gain(tuple(sorted(map(int, sellers))), self._rungs[rung])
        return self._known[key]

    def best_sets(
        self, willing: NDArray[np.bool_], rungs: Indices, most: int, min_gain: float
    ) -> tuple[Indices, Floats, Indices]:
        """For rows of willing sellers, the order in which to add them and the gain after each.

        Equal cases share a row of the result, and the last array says which. A gain is 0
        where the willing have run out, or where it falls short of `min_gain`.
        """
        pools = willing @ self._keys
        _, first, case = np.unique(pools + self._rung_keys[rungs], True, True)
        _, distinct, pool = np.unique(pools[first], True, True)
        order, index = self._chains(willing[first[distinct]], most)
        order, index, rungs = order[pool], index[pool], rungs[first]
        gains = np.empty_like(index)
        for rung, curve in enumerate(self._curves):
            gains[rungs == rung] = np.interp(index[rungs == rung], self._knots, curve)
        keys = np.cumsum(self._keys[order], axis=1) + self._rung_keys[rungs, None]
        known, real = map(np.array, zip(*sorted(self._known.items()), strict=True))
        place = np.searchsorted(known, keys) % len(known)
        is_real = known[place] == keys
        gains = np.where(is_real, real[place], gains)
        enough = gains >= min_gain * np.where(is_real, 1, _NEAR_MISS)
        return order, gains * (enough & (index > 0)), case

    def _measure_overlap(self, rung: int) -> Floats:
        """How far each pair repeats itself: 0 if their gains add up, and large for copies."""
        best = np.argsort(-self._alone)[:_PAIRED]
        measured = {}
        for better, worse in combinations(best, 2):
            added = self.ask([better, worse], rung) - self._alone[better]
            measured[better, worse] = (
                np.clip(added / self._alone[worse], 1e-3, _MOST_SYNERGY) ** -0.5 - 1
            )
        overlap = np.full((len(self._alone),) * 2, np.median(list(measured.values()) or 0))
        for (better, worse), value in measured.items():
            overlap[better, worse] = overlap[worse, better] = value
        return overlap

    def _chains(self, willing: NDArray[np.bool_], most: int) -> tuple[Indices, Floats]:
        """Add the seller that adds most, again and again: the order, and the index after each."""
        steps = max(1, min(most, _MAX_SET, willing.sum(axis=1).max()))
        order, added = np.empty((steps, len(willing)), np.intp), np.empty((steps, len(willing)))
        left, crowding = willing * np.sqrt(self._alone), np.ones(willing.shape)
        rows = np.arange(len(willing))
        for step in range(steps):
            roots = left / np.maximum(crowding, _MOST_SYNERGY**-0.5)
            order[step] = best = roots.argmax(axis=1)
            added[step] = roots[rows, best] ** 2
            left[rows, best] = 0
            crowding += self._overlap[best]
        return order.T, np.where(added > 0, np.cumsum(added, axis=0), 0).T
