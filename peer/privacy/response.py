"""Randomised response down the ladder: the channel that the protocol fixes for columns.

Invariants:
- At each rung a cell shows its true level with probability `keep`, else a uniform level.
- Each rung is drawn from the rung above alone, so a rung and all below it tell no more than it.
- Every draw starts at the top of the ladder, so no rung's law depends on the seller's cap.
- Probabilities are exact fractions, rounded towards more noise.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from peer import ladder
from peer.privacy.mechanisms import random_words

LEVELS = 16
EMPTY = 255  # the code of an empty cell

_HIGHEST_COST = 0.45  # which leaves something of the lowest rung
_COIN_SIDES = 2**28  # the high bits of a 32-bit word decide whether a cell is kept
# Covers the rounding of exp and of the division of the budget.
_ROUNDING_MARGIN = 1 - Fraction(1, 10**12)


@dataclass(frozen=True)
class Channel:
    """One column's noise at one rung."""

    levels: int
    keep: Fraction
    threshold: int  # of 2**28: how often the rung above is copied

    @property
    def truthful(self) -> float:
        """How often the true level is shown, whether kept or hit by chance."""
        return float(self.keep + (1 - self.keep) / self.levels)


@dataclass(frozen=True, eq=False)
class Noise:
    """A listing's channels, which both draw its codes and state their privacy."""

    cost: float  # the part of every rung that pays for all that is found privately
    draws: int  # the codes that are drawn for one row
    channels: dict[float, Channel]  # highest rung first
    finest: int = LEVELS  # how many true levels there are

    def privacy(self, rung: float) -> float:
        """The most that one row loses to this rung and all below it together."""
        channel = self.channels[rung]
        odds = 1 + channel.levels * channel.keep / (1 - channel.keep)
        return self.cost + self.draws * math.log(odds)

    def respond(self, true: NDArray[np.uint8], top_rung: float) -> NDArray[np.uint8]:
        """Noise true levels [row, draw] into codes [rung, row, draw], lowest rung first."""
        assert true.shape[1] == self.draws
        released = np.empty((len(ladder.rungs_up_to(top_rung)), *true.shape), np.uint8)
        codes, levels = true, self.finest
        for rung, channel in self.channels.items():
            replaced = np.flatnonzero(_words(true.size) >> 4 >= channel.threshold)
            codes = codes // (levels // channel.levels)
            codes.put(replaced, _uniform(len(replaced), channel.levels))
            levels = channel.levels
            if rung <= top_rung:
                released[ladder.LADDER.index(rung)] = np.where(true == EMPTY, EMPTY, codes)
        return released


def _words(count: int) -> NDArray[np.uint32]:
    return random_words((count + 1) // 2).view(np.uint32)[:count]


def _uniform(count: int, levels: int) -> NDArray[np.uint8]:
    """Exactly so: the few words past the last whole multiple of `levels` are drawn again."""
    words = _words(count)
    drawn = (words % levels).astype(np.uint8)
    if len(again := np.flatnonzero(words > 2**32 - 1 - 2**32 % levels)):
        drawn[again] = _uniform(len(again), levels)
    return drawn


def level_cost(history_rows: int, columns: int) -> float:
    """The part of every rung that pays for finding the levels of all columns."""
    rows = history_rows / columns
    return min(_HIGHEST_COST, max(250 / rows, min(0.1, 8 / math.sqrt(rows))))


def cell_cost(history_rows: int) -> float:
    """The part of every rung that pays for finding joint cells."""
    return min(_HIGHEST_COST, max(0.1, 40 / math.sqrt(history_rows)))


def score_cost(rows: int) -> float:
    """The part of every rung that pays for fitting a score."""
    return min(_HIGHEST_COST, max(0.1, 100 / math.sqrt(rows)))


@lru_cache(maxsize=256)
def separate_noise(history_rows: int, columns: int) -> Noise:
    """A code for each column, with an equal share of ε, for a listing first drawn so."""

    def levels(_rung: float, budget: float) -> int:
        return 2 if budget <= 2.5 else 4 if budget <= 4.5 else 8 if budget <= 6 else LEVELS

    return noise(level_cost(history_rows, columns), columns, levels)


@lru_cache(maxsize=256)
def joint_noise(history_rows: int) -> Noise:
    """One code for a row. In several dimensions, more cells pay sooner than more levels do."""

    def cells(rung: float, _budget: float) -> int:
        return 2 if rung <= 1.5 else 4 if rung <= 3 else 8 if rung <= ladder.LN60 else LEVELS

    return noise(cell_cost(history_rows), 1, cells)


def noise(cost: float, draws: int, levels_at: Callable[[float, float], int]) -> Noise:
    """`levels_at` takes a rung and one draw's budget at it. Each must divide the one above."""
    above = Fraction(1)
    found = {}
    for rung in reversed(ladder.LADDER):
        budget = (rung - cost) / draws
        levels = levels_at(rung, budget)
        ratio = Fraction(math.exp(budget)) * _ROUNDING_MARGIN
        allowed = (ratio - 1) / (ratio - 1 + levels)
        threshold = min(_COIN_SIDES, math.floor(allowed / above * _COIN_SIDES))
        above *= Fraction(threshold, _COIN_SIDES)
        found[rung] = Channel(levels, above, threshold)
    return Noise(cost, draws, found)
