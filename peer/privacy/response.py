"""Randomised response down the ladder: the channel that the protocol fixes for columns.

Invariants:
- At each rung a cell shows its true level with probability `keep`, else a uniform level.
- Each rung is drawn from the rung above alone, so a rung and all below it tell no more than it.
- Every draw starts at the top of the ladder, so no rung's law depends on the seller's cap.
- Probabilities are exact fractions, rounded towards more noise.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from peer import ladder
from peer.privacy.entropy import random_words

LEVELS = 16
EMPTY = 255  # the code of an empty cell

# A 32-bit word decides a cell: its high 28 bits whether to keep, its low 4 the replacement.
_COIN_SIDES = 2**28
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


def level_cost(history_rows: int, columns: int) -> float:
    """The part of every rung that pays for finding the levels of all columns."""
    rows = history_rows / columns
    return min(0.45, max(250 / rows, min(0.1, 8 / math.sqrt(rows))))


@lru_cache(maxsize=256)
def channels(history_rows: int, columns: int) -> dict[float, Channel]:
    """Every rung's channel, highest first, for a listing first drawn with this shape."""
    cost = level_cost(history_rows, columns)
    above = Fraction(1)
    found = {}
    for rung in reversed(ladder.LADDER):
        budget = (rung - cost) / columns
        levels = 2 if budget <= 2.5 else 4 if budget <= 4.5 else 8 if budget <= 6 else LEVELS
        ratio = Fraction(math.exp(budget)) * _ROUNDING_MARGIN
        allowed = (ratio - 1) / (ratio - 1 + levels)
        threshold = min(_COIN_SIDES, math.floor(allowed / above * _COIN_SIDES))
        above *= Fraction(threshold, _COIN_SIDES)
        found[rung] = Channel(levels, above, threshold)
    return found


def respond(true: NDArray[np.uint8], history_rows: int, top_rung: float) -> NDArray[np.uint8]:
    """Noise true levels [row, column] into codes [rung, row, column], lowest rung first."""
    released = np.empty((len(ladder.rungs_up_to(top_rung)), *true.shape), np.uint8)
    codes, levels = true, LEVELS
    for rung, channel in channels(history_rows, true.shape[1]).items():
        words = random_words((true.size + 1) // 2).view(np.uint32)[: true.size].reshape(true.shape)
        codes = np.where(
            words >> 4 < channel.threshold,
            codes // (levels // channel.levels),
            words.astype(np.uint8) & (channel.levels - 1),
        )
        levels = channel.levels
        if rung <= top_rung:
            released[ladder.LADDER.index(rung)] = np.where(true == EMPTY, EMPTY, codes)
    return released
