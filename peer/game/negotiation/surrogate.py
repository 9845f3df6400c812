"""A cheap stand-in for the gain of any set, since planning weighs thousands of sets a round.

Sellers' gains alone and in pairs give each set an index. A few real gains at each rung turn the
index into a gain. Wherever the real gain has been asked for, it replaces the estimate.
Sets grow by the seller that adds most for its share of the price.
"""

from collections.abc import Sequence, Set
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
_LEAST_GAIN = 1e-9
# A seller also takes a seat, which counts as this much of a whole scope's price.
_SEAT = 0.05
# Puts a seller that must be bought ahead of any other.
_FIRST = 1e20


def sizes_up_to(most: int, every: int) -> list[int]:
    """Each size up to `every`, then sizes that grow by half, then `most`."""
    sizes = list(range(1, min(every, most) + 1))
    while sizes[-1] < most:
        sizes.append(min(sizes[-1] * 3 // 2, most))
    return sizes


def distinct(keys: Indices) -> tuple[Indices, Indices]:
    """A position of each distinct key, and which of those each key is."""
    # Asking `unique` for the positions would make it use a slower, stable sort.
    unique, which = np.unique(keys, return_inverse=True)
    positions = np.empty(len(unique), dtype=np.intp)
    positions[which] = np.arange(len(keys))
    return positions, which


class Surrogate:
    def __init__(
        self,
        gain: Gain,
        rungs: Sequence[float],
        shares: Floats,
        must_buy: Set[int],
        rng: np.random.Generator,
    ) -> None:
        """`shares` has a row for each rung, none of them all 0, and a column for each seller."""
        self._gain, self._rungs = gain, rungs
        sellers = len(shares[0])
        # A set at a rung is known by the wrapping sum of random keys.
        self._keys = rng.integers(2**63, size=sellers)
        self._rung_keys = rng.integers(2**63, size=len(rungs))
        self._known: dict[int, float] = {}
        on_sale = shares > 0
        from_usual = np.abs(np.array(rungs) - ladder.LN60)
        usual = int(np.lexsort((from_usual, -on_sale.sum(axis=1)))[0])
        self._alone = self._measure_alone(shares, usual)
        self._overlap = self._measure_overlap(usual, on_sale[usual])
        self._required = np.isin(np.arange(sellers), list(must_buy))
        self._bias = np.where(self._required, _FIRST, 1) * np.sqrt((1 + _SEAT) / (shares + _SEAT))
        # With nothing held, the sellers are taken in the same order at every rung.
        self._order_keys = self._rung_keys * bool((shares < 1).any())
        self._curves = []
        orders, indices = self._chains(on_sale, np.arange(len(rungs)), sellers)
        for rung, (order, index) in enumerate(zip(orders, indices, strict=True)):
            sizes = sizes_up_to(int(np.count_nonzero(index)), 4)
            gains = [0, *(self.ask(order[:size], rung) for size in sizes)]
            self._curves.append((np.append(0, index[np.array(sizes) - 1]), np.array(gains)))

    @property
    def most(self) -> float:
        """About the highest gain that any set reaches."""
        return max(float(gains.max()) for _, gains in self._curves)

    @property
    def asked(self) -> int:
        return len(self._known)

    def ask(self, sellers: Sequence[int] | Indices, rung: int) -> float:
        """The real gain at the rung with this index."""
        key = int(np.append(self._keys[sellers], self._rung_keys[rung]).sum())
        if key not in self._known:
            self._known[key] = self._gain(tuple(sorted(map(int, sellers))), self._rungs[rung])
        return self._known[key]

    def keys(self, sets: NDArray[np.bool_]) -> Indices:
        """A number for each row of members, equal only for equal rows."""
        return sets @ self._keys

    def best_sets(
        self, willing: NDArray[np.bool_], rungs: Indices, most: int, min_gain: float
    ) -> tuple[Indices, Floats, NDArray[np.bool_]]:
        """For rows of willing sellers: the order in which to add them, the gain after each, and
        whether the set so far may be bought.

        It may not where the willing have run out, or where it falls short of `min_gain` and has a
        seller that need not be bought.
        """
        pools = self.keys(willing)
        first, case = distinct(pools + self._rung_keys[rungs])
        chained, pool = distinct(pools[first] + self._order_keys[rungs[first]])
        order, index = self._chains(willing[first[chained]], rungs[first[chained]], most)
        order, index, rungs = order[pool], index[pool], rungs[first]
        gains = np.empty_like(index)
        for rung, curve in enumerate(self._curves):
            gains[rungs == rung] = np.interp(index[rungs == rung], *curve)
        keys = np.cumsum(self._keys[order], axis=1) + self._rung_keys[rungs, None]
        known, real = map(np.array, zip(*sorted(self._known.items()), strict=True))
        place = np.searchsorted(known, keys) % len(known)
        is_real = known[place] == keys
        gains = np.where(is_real, real[place], gains)
        enough = gains >= min_gain * np.where(is_real, 1, _NEAR_MISS)
        allowed = (enough | self._required[order]) & (index > 0)
        return order[case], gains[case], allowed[case]

    def _measure_alone(self, shares: Floats, usual: int) -> Floats:
        """Each seller's gain by itself, by rung. Within a rung, only their ratios matter.

        Sellers of which nothing is held keep their ratios from rung to rung, so one stands for all.
        """
        alone, fresh = np.zeros(shares.shape), (shares == 1).all(axis=0)
        alone[:, fresh] = [self.ask([i], usual) for i in np.flatnonzero(fresh).tolist()]
        best = int(alone[usual].argmax())
        if not fresh.all() and alone[usual, best] > 0:
            growth = [max(self.ask([best], rung), 0) for rung in range(len(shares))]
            alone *= np.array(growth)[:, None] / growth[usual]
        for rung, seller in np.argwhere((shares > 0) & ~fresh):
            alone[rung, seller] = self.ask([seller], rung)
        return np.maximum(alone, _LEAST_GAIN)

    def _measure_overlap(self, rung: int, on_sale: NDArray[np.bool_]) -> Floats:
        """How far each pair repeats itself: 0 if their gains add up, and large for copies."""
        alone = self._alone[rung]
        best = [i for i in np.argsort(-alone, kind="stable") if on_sale[i]][:_PAIRED]
        measured = {}
        for better, worse in combinations(best, 2):
            added = self.ask([better, worse], rung) - alone[better]
            measured[better, worse] = np.clip(added / alone[worse], 1e-3, _MOST_SYNERGY) ** -0.5 - 1
        overlap = np.full((len(alone),) * 2, np.median(list(measured.values()) or 0))
        for (better, worse), value in measured.items():
            overlap[better, worse] = overlap[worse, better] = value
        return overlap

    def _chains(
        self, willing: NDArray[np.bool_], rungs: Indices, most: int
    ) -> tuple[Indices, Floats]:
        """Add the best seller for the money, again and again: the order, and each set's index."""
        steps = max(1, min(most, _MAX_SET, willing.sum(axis=1).max()))
        order, added = np.empty((steps, len(willing)), np.intp), np.empty((steps, len(willing)))
        left, crowding = (
            willing * (np.sqrt(self._alone) * self._bias)[rungs],
            np.ones(willing.shape),
        )
        rows = np.arange(len(willing))
        for step in range(steps):
            roots = left / np.maximum(crowding, _MOST_SYNERGY**-0.5)
            order[step] = best = roots.argmax(axis=1)
            added[step] = roots[rows, best]
            left[rows, best] = 0
            crowding += self._overlap[best]
        added = (added / self._bias[rungs, order]) ** 2
        return order.T, np.where(added > 0, np.cumsum(added, axis=0), 0).T
