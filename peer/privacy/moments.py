"""A row listing's moments: noised once at the top rung, and further for each rung below."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from peer import ladder
from peer.privacy.frame import FRAME_BUDGET, Frame, estimate_frame, grid_steps
from peer.privacy.mechanisms import budget, discrete_gaussian
from peer.privacy.sums import Sums, sum_rows


class Parts(NamedTuple):
    """One figure for each kind of entry in the moments."""

    offset: float
    second: float  # off the diagonal; a diagonal entry has √2 times the noise
    cross: float
    totals: float


# The protocol fixes how the budget is shared: each part's precision, in units of the radius.
WEIGHTS = Parts(offset=0.08, second=1.0, cross=0.8, totals=0.05)
_SCHEMA_SHARE = 0.25  # of the preview's budget
_LEAST_SHARE = 0.25  # of any rung's budget, for its moments


def _squared_sensitivity(weights: Parts) -> float:
    """The most that replacing one row can move all parts together, squared and weighted.

    With p the inner product of the old and new rows, the second moment moves by at most 2 - 2p²
    and the offset by 2 - 2p, so the parts cannot all move their furthest at once.
    """

    def worst(slope: float, constant: float) -> float:
        p = min(1, abs(slope) / (2 * weights.second))
        return 2 * (weights.second * (1 - p**2) + abs(slope) * p + weights.offset + constant)

    same_label = worst(weights.offset + weights.cross, weights.cross)
    other_class = worst(weights.offset, weights.cross + weights.totals)
    opposite_target = worst(weights.offset - weights.cross, weights.cross + 2 * weights.totals)
    return max(same_label, other_class, opposite_target)


def _for_moments(rung: float) -> float:
    """A listing with no preview still shows its frame and schema, within the lowest rung."""
    return budget(max(rung, ladder.LADDER[0])) - FRAME_BUDGET


def schema_allowance(preview_rung: float) -> float:
    """The most that finding a table's schema may spend. It is shown wherever the preview is."""
    return _for_moments(preview_rung) * _SCHEMA_SHARE


def covers_schema(rung: float, schema_budget: float) -> bool:
    """Whether a rung's moments leave room for the schema within its ε.

    The preview's do. A rung that does not is derived from the preview, and so adds nothing to it.
    """
    return schema_budget <= _for_moments(rung) * (1 - _LEAST_SHARE)


def noise_levels(rung: float, rows: int, radius: float, schema_budget: float = 0) -> Parts:
    """The standard deviation of the noise in each entry of `Moments` over `rows` persons."""
    whole = _for_moments(rung)
    left = max(whole - schema_budget, whole * _LEAST_SHARE)
    unit = math.sqrt(_squared_sensitivity(WEIGHTS) / left) / rows
    return Parts(
        offset=unit * radius / math.sqrt(WEIGHTS.offset),
        second=unit * radius**2 / math.sqrt(2 * WEIGHTS.second),
        cross=unit * radius / math.sqrt(WEIGHTS.cross),
        totals=unit / math.sqrt(WEIGHTS.totals),
    )


@dataclass(frozen=True)
class Moments:
    """Means over the rows, with z a clipped row less the centre, and t its label.

    t is a one-hot class, or a numeric target mapped from the frame's range onto -1 to 1.
    """

    frame: Frame
    rows: int
    noise: Parts
    offset: NDArray[np.float64]  # of z
    second: NDArray[np.float64]  # of z zᵀ
    cross: NDArray[np.float64]  # of t zᵀ
    totals: NDArray[np.float64]  # of t

    @property
    def mean(self) -> NDArray[np.float64]:
        return self.frame.centre + self.offset

    @property
    def covariance(self) -> NDArray[np.float64]:
        """Unbiased, and so not always positive semi-definite."""
        bias = self.noise.offset**2 * np.eye(len(self.offset))
        return self.second - np.outer(self.offset, self.offset) + bias


def upper(matrix: NDArray[Any]) -> NDArray[Any]:
    """A symmetric matrix's upper triangle, row by row."""
    return np.asarray(matrix[~np.tri(len(matrix), k=-1, dtype=bool)])


def symmetric(triangle: NDArray[Any], size: int) -> NDArray[Any]:
    matrix = np.empty((size, size), triangle.dtype)
    above = ~np.tri(size, k=-1, dtype=bool)
    matrix[above] = matrix.T[above] = triangle
    return matrix


def value_count(dimension: int, outputs: int) -> int:
    """The length of a rung: the offset, the upper triangle, the cross-moments and the totals."""
    return dimension + dimension * (dimension + 1) // 2 + outputs * (dimension + 1)


def split(values: NDArray[Any], dimension: int) -> list[NDArray[Any]]:
    """Views of a rung's four parts."""
    unlabelled = value_count(dimension, 0)
    outputs = (len(values) - unlabelled) // (dimension + 1)
    return np.split(values, [dimension, unlabelled, unlabelled + outputs * dimension])


def draw_rungs(
    sums: Sums, top_rung: float, group: int = 1, schema_budget: float = 0
) -> Iterator[tuple[float, NDArray[np.int64]]]:
    """Each rung's noised sums, from the top down. Only the top rung reads the true sums.

    `group` is how many of the summed rows belong to each person.
    """
    dimension = len(sums.first)
    steps = grid_steps(dimension)
    values = np.concatenate([sums.first, upper(sums.second), sums.cross.ravel(), sums.totals])
    on_diagonal = upper(np.eye(dimension, dtype=bool))
    variance = np.zeros(4)
    for rung in reversed(ladder.rungs_up_to(top_rung)):
        levels = noise_levels(rung, 1, steps, schema_budget)
        wanted = (group * np.multiply(levels, [1, 1, steps, steps])) ** 2
        offset, second, cross, totals = np.sqrt(wanted - variance)
        variance = wanted
        values = values.copy()
        first, triangle, *labelled = split(values, dimension)
        for part, sigma in zip((first, *labelled), (offset, cross, totals), strict=True):
            part += discrete_gaussian(sigma, len(part))
        triangle[on_diagonal] += discrete_gaussian(second * math.sqrt(2), dimension)
        triangle[~on_diagonal] += discrete_gaussian(second, len(triangle) - dimension)
        yield rung, values


def to_means(noised: NDArray[np.int64], frame: Frame, rows: int) -> NDArray[np.float64]:
    """A rung's sums on the grid, as means in the units of the rows."""
    dimension = len(frame.centre)
    steps = grid_steps(dimension)
    step = frame.step
    values = noised / rows
    for part, unit in zip(
        split(values, dimension), (step, step**2, step / steps, 1 / steps), strict=True
    ):
        part *= unit
    return values


def from_means(values: NDArray[Any], frame: Frame, rows: int, noise: Parts) -> Moments:
    dimension = len(frame.centre)
    offset, triangle, cross, totals = split(np.asarray(values, np.float64), dimension)
    second = symmetric(triangle, dimension)
    return Moments(frame, rows, noise, offset, second, cross.reshape(-1, dimension), totals)


def release(
    x: NDArray[Any], rung: float, y: NDArray[Any] | None = None, classes: int = 0
) -> Moments:
    """One fresh draw from rows in memory. `y` holds class indices, or numbers if `classes` is 0."""
    frame = estimate_frame(x, None if classes else y)
    _, noised = next(draw_rungs(sum_rows(frame, x, y, classes), rung))
    noise = noise_levels(rung, len(x), frame.radius)
    return from_means(to_means(noised, frame, len(x)), frame, len(x), noise)
