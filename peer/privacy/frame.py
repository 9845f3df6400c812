"""The centre, radius and target range within which rows are clipped, estimated privately."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.privacy.mechanisms import discrete_gaussian, random_words

# The part of the budget for the frame and the class names. It is the same at every cap, so that no
# preview tells the cap.
FRAME_BUDGET = 0.08**2

_STEPS = 2**14  # grid steps in a unit
_RADIUS_OVER_RMS = 1.1
_RANGE_SHARE = 0.8
# A target's width is a quantile so many times the noise below the top, where a bisection runs away.
_BELOW_THE_TOP = 5
_MIDDLE_STEPS, _WIDTH_STEPS = 24, 10  # of a bisection


@dataclass(frozen=True)
class Frame:
    centre: NDArray[np.float32]
    radius: float
    target_range: tuple[float, float] | None = None  # None unless the target is numeric

    @property
    def step(self) -> float:
        """The spacing of the grid to which rows are rounded."""
        return self.radius / grid_steps(len(self.centre))


def grid_steps(dimension: int) -> int:
    """Fine enough that rounding adds under 0.06% of the squared radius to the variance."""
    return max(128, math.ceil(12 * math.sqrt(dimension)))


def row_lengths(x: NDArray[np.floating[Any]]) -> NDArray[np.floating[Any]]:
    lengths: NDArray[np.floating[Any]] = np.sqrt(np.vecdot(x, x))
    return lengths


def unit_rows(x: NDArray[Any]) -> NDArray[np.float64]:
    """Rows scaled to length 1, however large or small they are. A row of zeros stays so."""
    rows = np.array(x, dtype=np.float64, order="C")
    largest = np.maximum(rows.max(axis=1), -rows.min(axis=1))
    rows /= np.where(largest > 0, largest, 1)[:, None]
    rows /= np.maximum(row_lengths(rows), 1)[:, None]
    return rows


def estimate_frame(
    x: NDArray[Any],
    targets: NDArray[Any] | None = None,
    declared_range: tuple[float, float] | None = None,
    budget: float = FRAME_BUDGET,
) -> Frame:
    """Spend `budget` on rows that were picked without regard to their contents.

    `targets` is for a numeric target only. No two rows may be one person's.
    """
    if targets is None or declared_range is not None:
        return Frame(*_centre_and_radius(x, budget), declared_range)
    centre, radius = _centre_and_radius(x, budget * (1 - _RANGE_SHARE))
    return Frame(centre, radius, _target_range(targets, budget * _RANGE_SHARE))


def _centre_and_radius(x: NDArray[Any], budget: float) -> tuple[NDArray[np.float32], float]:
    rows, dimension = x.shape
    total = np.zeros(dimension, np.int64)
    for start in range(0, rows, 1024):
        # Truncation only shortens a row, and the spare step covers the rounding of its length.
        total += (unit_rows(x[start : start + 1024]) * (_STEPS - 1)).astype(np.int64).sum(axis=0)
    sigma = 2 * _STEPS / math.sqrt(budget)
    mean = (total + discrete_gaussian(sigma, dimension)) / (rows * _STEPS)

    # Unit rows' mean squared distance from any point follows from their mean, at no further cost.
    noise = sigma / (rows * _STEPS)
    seen = float(mean @ mean)
    error = noise * math.sqrt(4 * min(seen, 1) + 2 * dimension * noise**2)
    signal = min(max(seen - dimension * noise**2 - error, 0), 1)
    # A few rows' mean is mostly noise, and a centre there would lie far from all of them.
    shrink = signal / seen if signal else 0.0
    spread = max(1 - shrink * signal, error)
    radius = _RADIUS_OVER_RMS * math.sqrt(spread)
    if radius >= 1:
        shrink, radius = 0.0, 1.0
    # A random shift of the grid makes rounding errors cancel even if rows take few values.
    dither = (random_words(dimension) / 2.0**64 - 0.5) * radius / grid_steps(dimension)
    return (shrink * mean + dither).astype(np.float32), radius


def noised_counts(counts: NDArray[np.integer[Any]], sigma: float) -> NDArray[np.float64]:
    """Counts plus discrete Gaussian noise, which is drawn on a finer grid."""
    return (
        counts.astype(np.int64) * _STEPS + discrete_gaussian(_STEPS * sigma, len(counts))
    ) / _STEPS


def noisy_median(values: NDArray[Any], budget: float) -> float:
    """Spend `budget`. The number of values may be a secret too."""
    return _search(values, 0.5, _MIDDLE_STEPS, budget, lambda at: 1e-12 * math.sinh(140 * at - 70))


def _search(
    values: NDArray[Any],
    share: float,
    steps: int,
    budget: float,
    at: Callable[[float], float],
) -> float:
    """Bisect from 0 to 1 by noisy counts less their aim, which one row can change by 1."""
    place = 0.5
    for depth in range(steps):
        below = int(np.count_nonzero(values < at(place))) * _STEPS
        below += int(discrete_gaussian(_STEPS * math.sqrt(steps / budget), 1)[0])
        place += (1 if below < share * len(values) * _STEPS else -1) / 2 ** (depth + 2)
    return at(place)


def _target_range(targets: NDArray[Any], budget: float) -> tuple[float, float]:
    """The median, give or take a multiple of a high quantile of the distance from it."""
    each = budget / (_MIDDLE_STEPS + _WIDTH_STEPS)
    middle = noisy_median(targets, each * _MIDDLE_STEPS)
    share = min(max(1 - _BELOW_THE_TOP / math.sqrt(each) / len(targets), 0.5), 0.98)
    distances, left = np.abs(targets - middle), each * _WIDTH_STEPS
    width = _search(distances, share, _WIDTH_STEPS, left, lambda at: 1e-12 * math.exp(70 * at))
    # For a normal target this reaches two standard deviations or more, whatever the share.
    width = max(width * (4.8 - 3.8 * share), abs(middle) * 1e-5)
    return middle - width, middle + width
