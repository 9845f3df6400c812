"""Finding a column's 16 levels under differential privacy, with no declared bounds.

Three kinds of step read the data, and each pays for one replaced value with integer noise:
a noisy maximum for the spread, noisy maxima for the middle, and a noisy histogram around them.
All else is computed from their results and the public count of values. No step can fail.
"""

import math
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats
from peer.privacy.entropy import random_words
from peer.privacy.response import EMPTY, LEVELS

Integers = NDArray[np.int64]

# With fewer values than this, the noise hides even where a column lies.
FEWEST_VALUES = 100

_LARGEST = 2.0**900  # values are clipped here, so that no sum overflows
_SPREAD_EXPONENTS = np.arange(-1800, 1801) / 2
_SPREAD_KERNEL = np.array([4, 8, 11, 13, 15, 16, 16, 16, 15, 13, 11, 8, 4])
_TICKS_PER_SPREAD = 8
# The histogram's grid, in spreads from the middle. A central cell holds the values tied there.
# Each side follows Student's t with 2 degrees of freedom: fine near the middle, yet far-reaching.
_SIDE = 32
_HALVES = np.arange(2 * _SIDE) / (2 * _SIDE)
_OUTWARDS = 0.5 / _TICKS_PER_SPREAD + _HALVES * np.sqrt(2 / (1 - _HALVES**2))
_EDGES = np.r_[-_OUTWARDS[-2::-2], _OUTWARDS[::2]]
_POINTS = np.r_[-_OUTWARDS[::-2], 0, _OUTWARDS[1::2]]
# A typical chance of keeping the true level, at the rungs that use each number of levels.
_TYPICAL_KEEP = {2: 0.8, 4: 0.9, 8: 0.96, 16: 0.99}


@dataclass(frozen=True)
class Levels:
    """One column's levels. Level i holds the values from cut i - 1 up to, but not at, cut i."""

    cuts: Floats
    centres: Floats
    shares: Floats


def quantise(values: Floats, cuts: Floats) -> NDArray[np.uint8]:
    return np.where(np.isnan(values), EMPTY, np.searchsorted(cuts, values, "right")).astype(
        np.uint8
    )


def find_levels(values: Floats, epsilon: float) -> Levels:
    """ε-DP for the replacement of one value. Which values are NaN is public."""
    present = np.clip(values[~np.isnan(values)], -_LARGEST, _LARGEST)
    # A noisy maximum seldom errs once its ε times the count nears 100, so it gets little more.
    enough = 100 / len(present)
    spend = 0.4 * epsilon  # most pairs may be tied, and then tell nothing
    spread = noisy_spread(present, spend)
    left = epsilon - spend
    present.sort()
    middle = 0.0
    for need in (0.7, 0.4, 0.4, 0.4, 0.4):
        spend = min(0.6 * left, need * max(enough, 0.1 * epsilon))
        move = noisy_middle(present - middle, spread, spend)
        left -= spend
        middle += move
        if abs(move) < 512 * spread:  # a longer move was on a grid too coarse for the spread
            break
    return _levels(*noisy_shape(present - middle, spread, left), middle, spread)


def bell_curve() -> Levels:
    """The levels of a standard Gaussian column, to show what a rung means before any draw."""
    return _levels(_POINTS, np.diff([0, *map(NormalDist().cdf, _EDGES), 1]), 0, 1)


def _levels(points: Floats, masses: Floats, middle: float, spread: float) -> Levels:
    bounds = _nested_bounds(points, masses)
    shares = np.add.reduceat(masses, bounds[:-1])
    centres = np.maximum.accumulate(np.add.reduceat(masses * points, bounds[:-1]) / shares)
    return Levels(middle + spread * _EDGES[bounds[1:-1] - 1], middle + spread * centres, shares)


def geometric(count: int, rate: float) -> Integers:
    """Integers from 0 up, each between exp(-rate) and 1 times as likely as the one before.

    The binary digits of such a number are independent, so each is one exact integer comparison.
    The digits above those repeat one coin, and the tail is never cut.
    """
    return _high_part(count, rate) + _low_part(count, rate)


def _digits(rate: float) -> tuple[float, int]:
    """The rate to draw at, and how many digits make the low part."""
    rate *= 1 - 1e-6  # far more than the rounding of the thresholds can take back
    return rate, max(0, math.ceil(-math.log2(rate)))


def _low_part(count: int, rate: float) -> Integers:
    rate, digits = _digits(rate)
    drawn = np.zeros(count, np.int64)
    for digit in range(digits):
        threshold = int(2**64 / (1 + math.exp(rate * 2**digit)))
        drawn[random_words(count) < threshold] += 2**digit
    return drawn


def _high_part(count: int, rate: float) -> Integers:
    rate, digits = _digits(rate)
    threshold = math.ceil(2**64 * math.exp(-rate * 2**digits))
    drawn, active = np.zeros(count, np.int64), np.arange(count)
    while active.size:
        active = active[random_words(active.size) < threshold]
        drawn[active] += 2**digits
    return drawn


def noisy_max(scores: Integers, sensitivity: int, log_prior: Floats, epsilon: float) -> int:
    """The index of the best score, where one value moves each score by at most `sensitivity`.

    Each gets geometric noise. Its low part is drawn only for those that it could still make best.
    """
    rate = epsilon / (2 * sensitivity)
    head_start = np.rint(log_prior / rate).astype(np.int64)
    rough = scores + head_start + _high_part(len(scores), rate)
    close = np.flatnonzero(rough > rough.max() - 2 ** _digits(rate)[1])
    return int(close[np.argmax(rough[close] + _low_part(len(close), rate))])


def noisy_spread(values: Floats, epsilon: float) -> float:
    """The typical distance between two unequal values, from disjoint random pairs."""
    pairs = len(values) // 2
    shuffled = values[np.argsort(random_words(len(values)))]
    gaps = np.abs(shuffled[:pairs] - shuffled[pairs : 2 * pairs])
    places = np.searchsorted(2 ** _SPREAD_EXPONENTS[1:], gaps[gaps > 0] * 2**0.25)
    counts = np.bincount(places, minlength=len(_SPREAD_EXPONENTS))
    scores = np.convolve(counts, _SPREAD_KERNEL, "same")
    log_prior = -3 * np.log1p(np.abs(_SPREAD_EXPONENTS) / 16)
    # A flag of a rare event gives little evidence, so a spread of 1 gets a head start. That waits
    # until there are enough pairs for any untied column to overrule it.
    log_prior[_SPREAD_EXPONENTS == 0] += np.interp(pairs * epsilon, (50, 100), (0, 3.5))
    best = noisy_max(scores, int(_SPREAD_KERNEL.max()), log_prior, epsilon)
    return float(2 ** _SPREAD_EXPONENTS[best])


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


def noisy_shape(ordered: Floats, spread: float, epsilon: float) -> tuple[Floats, Floats]:
    """For each cell of the grid, its point in spreads from zero, and its share of the values."""
    noise = 2 / epsilon  # a replaced value leaves one bin and enters another
    # Cells are counted in bins wide enough to stand out from the noise.
    side = int(2 ** np.clip(np.floor(np.log2(len(ordered) / (8 * noise))), 1, np.log2(_SIDE)))
    widths = np.array([_SIDE // side] * side + [1] + [_SIDE // side] * side)
    below = np.searchsorted(ordered, spread * _EDGES[np.cumsum(widths)[:-1] - 1])
    counts = np.diff(np.r_[0, below, len(ordered)])
    noisy = counts + geometric(len(counts), 1 / noise) - geometric(len(counts), 1 / noise)
    # Noise in a far, empty bin would win a level of its own. So faint bins are discounted, the
    # more if they are far out or alone.
    nearest = np.minimum.reduceat(np.abs(_POINTS), np.cumsum(widths) - widths)
    bar = noise * (1.75 + np.log1p(nearest**2))
    likely = np.pad(noisy > bar, 1)
    kept = likely[1:-1] & (likely[:-2] | likely[2:]) | (noisy > 2 * bar)
    kept[side - 1 : side + 2] = True
    # Every cell keeps a little, for what the noise hid and for what later rows may bring.
    floor = np.full(len(widths), 0.1 * noise if side > 2 else 0.5 * noise)
    floor[side] = floor[0] / widths[0]
    weighted = noisy.clip(min=0) * np.where(kept, 1, 0.5 / (1 + nearest**2))
    masses = np.repeat((weighted + floor) / widths, widths)
    # The outermost bins are open, and their values mostly lie near their inner edges.
    reach = _POINTS[-1 - widths[0] // 2]
    return np.clip(_POINTS, -reach, reach), masses / masses.sum()


def _nested_bounds(points: Floats, masses: Floats) -> Integers:
    """The 17 bounds whose levels, merged to 8, 4 and 2, keep the most variance through noise."""
    mass = np.r_[0, np.cumsum(masses)]
    moment = np.r_[0, np.cumsum(masses * (points - masses @ points))]
    share = np.abs(mass - mass[:, None])  # [i, j] is of the bins from i up to j
    pull = moment - moment[:, None]
    best = np.where(np.triu(np.ones_like(share), 1) > 0, 0.0, -np.inf)
    splits = []
    for levels, keep in reversed(_TYPICAL_KEEP.items()):
        best = best + (keep * pull) ** 2 / (keep * share + (1 - keep) / levels)
        halves = best[:, :, None] + best[None, :, :]
        splits.append(halves.argmax(axis=1))
        best = halves.max(axis=1)
    bounds = np.array([0, len(masses)])
    while len(bounds) <= LEVELS:
        bounds = np.sort(np.r_[bounds, splits.pop()[bounds[:-1], bounds[1:]]])
    return bounds
