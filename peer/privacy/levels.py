"""Finding a column's 16 levels under differential privacy, with no declared bounds.

Four kinds of step read the data, and each pays for one value that is replaced, added or removed:
noisy counts, which tell a flag or ties, a noisy maximum for the spread, noisy maxima for the
middle, and a noisy histogram around them. All else is computed from their results and a public
count of values. No step can fail.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats
from peer.privacy import shapes
from peer.privacy.mechanisms import noisy_counts, noisy_max, random_words
from peer.privacy.response import EMPTY, LEVELS

# With fewer values than this, the noise hides even where a column lies.
FEWEST_VALUES = 100

_LARGEST = 2.0**900  # values are clipped here, so that no sum overflows
_SPREAD_EXPONENTS = np.arange(-1800, 1801) / 2
# Peaked, so that the few unequal pairs of a tied column still pick one spread among those nearby.
_SPREAD_KERNEL = np.array([4, 8, 11, 13, 15, 16, 16, 16, 15, 13, 11, 8, 4])
_TICKS_PER_SPREAD = 8
_TIES_SHOW = 300  # ε times the count, beyond which a share of it can tell a tied column
_ON_TIES = 0.05  # of ε
# A noisy maximum seldom errs once its ε times the count nears the first of these, so it gets little
# more. Only unequal pairs tell of the spread, and so many do beside a body, or beside a tie.
_SURE, _SURE_PAIRS, _SURE_PAIRS_BESIDE_A_TIE = 100, 30, 45
_LEAST_ON_A_MAXIMUM = 0.1  # of ε
_MOST_ON_SPREAD, _MOST_BESIDE_A_TIE = 0.4, 0.55  # of ε; the middle of a tie is easy to find
_MIDDLE_TRIES, _ON_A_MIDDLE = 5, 0.6  # of what is sure, and at most of what is left
_FINE_REACH = 512  # in spreads; a longer move of the middle was on too coarse a grid
# A flag of a rare event gives little evidence, so it gets a head start in log odds. That grows with
# ε times the count, between these, so that any untied column has the pairs to overrule it.
_FLAG_HEAD_START, _FLAG_EVIDENCE = 4.3, (80, 200)
# Between these of ε times the count, pairs are too few to show a rare flag, but counts of the
# values other than 0 and 1 can. A rough one spares the second to any column in which a quarter
# of the values are others, as they are in many that are mostly 0.
_COUNTS_SHOW = 150, 600
_ROUGH_NOISE, _MANY_OTHERS = 0.05, 0.25  # of all values
_ON_OTHERS, _FEW_OTHERS = 0.25, 3.5  # of ε, and in units of the noise: 1.5% of flags show more
_UNSEEN = 1e-6  # the share of each whole number beside a flag's two
_OUTSIDE = 0.01  # the share of a column that may lie beyond each end of its range


@dataclass(frozen=True)
class Levels:
    """One column's levels. Level i holds the values from cut i - 1 up to, but not at, cut i."""

    cuts: Floats
    centres: Floats
    shares: Floats
    bounds: tuple[float, float]  # of nearly all the values


def quantise(values: Floats, cuts: Floats) -> NDArray[np.uint8]:
    return np.where(np.isnan(values), EMPTY, np.searchsorted(cuts, values, "right")).astype(
        np.uint8
    )


def find_levels(values: Floats, epsilon: float, count: int) -> Levels:
    """ε-DP, even for which values are NaN. `count` is public: about how many are not."""
    present = np.clip(values[~np.isnan(values)], -_LARGEST, _LARGEST)
    count, gaps = max(count, 2), _gaps(present)
    left, untied = epsilon, count // 2
    if _COUNTS_SHOW[0] < count * epsilon < _COUNTS_SHOW[1]:
        others = np.array([np.count_nonzero((present != 0) & (present != 1))])
        for spend, most in (
            (1 / (_ROUGH_NOISE * count), _MANY_OTHERS * count),
            (_ON_OTHERS * epsilon, _FEW_OTHERS / (_ON_OTHERS * epsilon)),
        ):
            left -= spend
            if noisy_counts(others, 1, spend)[0] >= most:
                break
        else:
            return _whole_numbers(present, left, count)
    if count * epsilon > _TIES_SHOW:
        spend = _ON_TIES * epsilon
        untied = noisy_untied(gaps, spend)
        left -= spend
    is_tied = untied < count / 6
    enough = max(_SURE / count, _LEAST_ON_A_MAXIMUM * epsilon)
    if is_tied:
        need = max(_SURE_PAIRS_BESIDE_A_TIE / max(untied, 1), _LEAST_ON_A_MAXIMUM * epsilon)
        spend = min(need, _MOST_BESIDE_A_TIE * epsilon)
    else:
        spend = min(max(enough, _SURE_PAIRS / untied), _MOST_ON_SPREAD * epsilon)
    found = noisy_spread(gaps, spend, count)
    spread, is_flag = found or 1.0, found is None
    left -= spend
    present.sort()
    middle = 0.0
    for _ in range(_MIDDLE_TRIES):
        spend = _ON_A_MIDDLE * min(left, enough)
        move = noisy_middle(present - middle, spread, spend)
        left -= spend
        middle += move
        if abs(move) < _FINE_REACH * spread:
            break
    spread /= shapes.FLAG if is_flag else 1
    apart = max(untied, 2 / left) if is_tied or is_flag else None
    prior = shapes.Prior(count, apart, -middle / spread, is_flag)
    shape = noisy_shape(present - middle, spread, prior, left)
    cuts, centres, shares = shape.levels()
    low, high = middle + spread * shape.bounds(_OUTSIDE)
    return Levels(middle + spread * cuts, middle + spread * centres, shares, (low, high))


def _whole_numbers(values: Floats, epsilon: float, count: int) -> Levels:
    """A flag needs no search. The coarsest cut parts 0 from 1, however rare either is."""
    centres = np.arange(LEVELS, dtype=np.float64) + 1 - LEVELS // 2
    shares = np.full(LEVELS, _UNSEEN)
    ones = noisy_counts(np.array([np.count_nonzero(values >= 0.5)]), 1, epsilon)[0]
    least = min(1 / epsilon / count, 0.5)  # a count within its noise may be of that many
    share = np.clip(ones / count, least, 1 - least)
    shares[centres == 0], shares[centres == 1] = 1 - share, share
    return Levels(centres[1:] - 0.5, centres, shares / shares.sum(), (-0.5, 1.5))


def _gaps(values: Floats) -> Floats:
    """The distances within disjoint random pairs. One value changes, adds or removes one."""
    shuffled = values[np.argsort(random_words(len(values)))]
    return np.abs(shuffled[1::2] - shuffled[:-1:2])


def noisy_untied(gaps: Floats, epsilon: float) -> int:
    return int(noisy_counts(np.array([np.count_nonzero(gaps)]), 1, epsilon)[0])


def noisy_spread(gaps: Floats, epsilon: float, count: int) -> float | None:
    """The typical distance between two unequal values, or None for a flag, where it is just 1."""
    places = np.searchsorted(2 ** _SPREAD_EXPONENTS[1:], gaps[gaps > 0] * 2**0.25)
    counts = np.bincount(places, minlength=len(_SPREAD_EXPONENTS))
    most = int(_SPREAD_KERNEL.max())
    scores = np.r_[np.convolve(counts, _SPREAD_KERNEL, "same"), most * np.sum(gaps == 1)]
    # Everyday scales are expected, though enough pairs find any.
    log_prior = -4 * np.log1p((_SPREAD_EXPONENTS - 3) ** 2 / 256)
    head_start = np.interp(count * epsilon, _FLAG_EVIDENCE, (0, _FLAG_HEAD_START))
    best = noisy_max(scores, most, np.r_[log_prior, head_start], epsilon)
    return float(2 ** _SPREAD_EXPONENTS[best]) if best < len(log_prior) else None


def noisy_middle(ordered: Floats, spread: float, epsilon: float) -> float:
    """A median of sorted values, on a grid that is fine near zero and has ten bits beyond."""
    ticks, log_prior = _ticks()
    tick = spread / _TICKS_PER_SPREAD
    below = np.searchsorted(ordered, (ticks[1:] + ticks[:-1]) * (tick / 2))
    # Values in a candidate's own cell count on neither side, so ties draw the choice to them.
    larger_side = np.maximum(np.r_[0, below], len(ordered) - np.r_[below, len(ordered)])
    return float(ticks[noisy_max(-larger_side, 1, log_prior, epsilon)] * tick)


@cache
def _ticks() -> tuple[Floats, Floats]:
    far = np.outer(2.0 ** np.arange(1, 47), np.arange(512, 1024)).ravel()
    positive = np.r_[np.arange(1, 1024), far]
    ticks = np.r_[-positive[::-1], 0, positive]
    return ticks, np.log(np.gradient(ticks)) - 1.25 * np.log(np.abs(ticks) + 32)


def noisy_shape(
    ordered: Floats, spread: float, prior: shapes.Prior, epsilon: float
) -> shapes.Shape:
    """How the values lie around zero, in spreads."""
    noise = 2 / epsilon
    bins = shapes.Bins.standing_out((2 * prior.untied if prior.untied else prior.count) / noise)
    below = np.searchsorted(ordered, spread * bins.edges)
    # A replaced value leaves one bin and enters another.
    noisy = noisy_counts(np.diff(np.r_[0, below, len(ordered)]), 2, epsilon)
    return bins.shape(noisy, noise, prior)
