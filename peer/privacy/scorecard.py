"""Fitting one score to an outcome of two sides, privately: points for each bin of each column.

The rows are read for each column's bins, for each bin's count of each side, for the second moments
of the points that those counts suggest, and for a histogram of the score.

Invariants:
- every reading is a sum over rows, with Gaussian noise for one row added, removed or replaced;
- a row's side is one of three values, so whoever chooses the sides cannot raise a sensitivity;
- the readings' shares of the budget sum to 1, and no step can fail.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.base.archive import archived
from peer.base.types import Floats
from peer.privacy import categories
from peer.privacy.cells import OTHER, Codes, Text
from peer.privacy.discovery import LONE_CATEGORY_CHANCE
from peer.privacy.frame import noised_counts, noisy_median, row_lengths
from peer.privacy.response import LEVELS

MOST_COLUMNS = 200
UNKNOWN = 2  # the side of a row that has no outcome, after 0 and 1
BINS = 16  # of a column. The last is for an empty cell.
_ON_BINS, _ON_COUNTS, _ON_MOMENTS, _ON_CELLS = 0.15, 0.65, 0.15, 0.05
_ON_MEDIAN = 0.4  # of a column's part
_OCTAVES = 2.0 ** np.arange(-40, 60)  # of the distance from a median
_RESOLUTION = 2.0**-14  # of the median's size: closer than this, a number is the median itself
_STANDS_OUT = 3.2  # standard deviations of the noise, which few empty octaves reach
# The shares of the outcome's variance that one column may explain, all as likely beforehand.
_STRENGTHS = np.geomspace(1e-4, 0.3, 12)
_RADIUS = 1.1  # to which a row's points are clipped, in their root mean square length
_GRID = 256  # steps in that radius
# The pull towards equal weights, in a strong column's variance. Noise would decide them otherwise.
_RIDGE = 0.5
_SCORE_BINS, _SCORE_REACH = 32, 4  # the latter in standard deviations
_ROWS_AT_ONCE = 2**14


@archived("Scorecard")
@dataclass(frozen=True, eq=False)
class Scorecard:
    """All of it is private already. A score has a mean of about 0, and a spread of about 1."""

    text: Text  # the public categories
    cuts: Floats  # [column, BINS - 2], filled up with infinity
    points: Floats  # [column, bin]
    edges: Floats  # [15]: of the score's nested cells
    centres: Floats  # [1, cell]
    shares: Floats  # [cell]

    @staticmethod
    def names(columns: Sequence[str]) -> tuple[str, ...]:
        """Of its outputs. No column's name is listed."""
        return ("score",)

    def assign(self, values: Floats, text: Text) -> Codes:
        """Each row's cell. Its text is places among `text`, and further columns go unread."""
        score = _scores(self.points, _binned(values, text, self.cuts, self.text))
        return np.searchsorted(self.edges, score).astype(np.uint8)

    def bins(self, column: int) -> dict[str, float]:
        """A column's points, by what each bin holds."""
        if column in self.text:
            names = [f"= {name}" for name in (*self.text[column], OTHER)]
        else:
            names = _intervals(self.cuts[column][self.cuts[column] < np.inf])
        points = self.points[column].tolist()
        return dict(zip(names, points, strict=False)) | {"empty": points[-1]}


def _intervals(cuts: Floats) -> list[str]:
    """The median's own bin is the narrowest. Every cut lies a hair further from it than is said."""
    tie = int(np.diff(cuts).argmin())
    said = cuts + np.where(np.arange(len(cuts)) > tie, -0.5, 0.5) * (cuts[tie + 1] - cuts[tie])
    for digits in range(4, 18):
        ends = ["-inf", *(f"{round(cut, digits + 5) + 0:.{digits}g}" for cut in said), "inf"]
        if len(set(ends)) > len(cuts):
            break
    return [
        f"[{low}, {high})" if at <= tie else f"({low}, {high}]" if at > tie + 1 else f"= {low}"
        for at, (low, high) in enumerate(pairwise(ends))
    ]


def sides_of(column: Floats, names: Sequence[str] | None, budget: float) -> tuple[Codes, str]:
    """Each value's side of a private median, or whether it is not the commonest of some `names`.

    Also return what side 1 is, in words.
    """
    if names is None:
        low, high = _median_cell(column, budget / 2)
        below, _, above = _noised(
            np.searchsorted([low, high], _known(column), "right"), 3, budget / 2
        )
        cut, words = (high, "above") if above > below else (low, "at least")
        upper, meaning = column >= cut, f"{words} {round((low + high) / 2, 9) + 0:.4g}"
    else:
        found = _common(column, names, budget, LONE_CATEGORY_CHANCE)[:1]
        upper = categories.recoded(column, names, found) == len(found)
        meaning = f"other than {found[0]}" if found else "of any class"
    return np.where(np.isnan(column), UNKNOWN, upper).astype(np.uint8), meaning


def fit(values: Floats, text: Text, sides: Codes, budget: float, rows: int) -> Scorecard:
    """Spend `budget`, as `mechanisms.budget` counts it. `rows` is public, and may be rough."""
    columns = values.shape[1]
    cuts, public = _find_bins(values, text, budget * _ON_BINS / columns)
    binned = _binned(values, text, cuts, public)
    each = budget * _ON_COUNTS / columns
    counts = np.array([_noised(3 * own + sides, 3 * BINS, each) for own in binned.T])
    counts = counts.reshape(columns, BINS, 3)
    # The rarer side counts 1 and the other less, so that their mean is 0.
    totals = counts.sum(axis=1).mean(axis=0)[:UNKNOWN].clip(min=rows / 100)
    outcome = np.r_[np.array([-1, 1]) * totals.min() / totals, 0]
    variance = totals @ outcome[:UNKNOWN] ** 2 / rows
    shapes = [
        _shape(own, outcome, variance, 2 / each, is_ordered=at not in text)
        for at, own in enumerate(counts)
    ]
    points, spreads = (np.array(part) for part in zip(*shapes, strict=True))
    weights, spread = _ridge(points, spreads, binned, budget * _ON_MOMENTS, rows)
    points = points * weights[:, None] / spread
    return Scorecard(
        public, cuts, points, *_cells(_scores(points, binned), budget * _ON_CELLS, rows)
    )


def _noised(places: NDArray[Any], count: int, budget: float) -> Floats:
    """A histogram. Replacing a row takes 1 from one count, and adds 1 to one."""
    return noised_counts(np.bincount(places, minlength=count), math.sqrt(2 / budget))


def _known(column: Floats) -> Floats:
    return column[~np.isnan(column)]


def _median_cell(column: Floats, budget: float) -> tuple[float, float]:
    middle = noisy_median(_known(column), budget)
    reach = max(abs(middle) * _RESOLUTION, _OCTAVES[0])
    return middle - reach, middle + reach


def _common(column: Floats, names: Sequence[str], budget: float, chance: float) -> tuple[str, ...]:
    """Commonest first. A name that one row alone holds is among them with at most this chance."""
    held, places = np.unique(_known(column).astype(np.intp), return_inverse=True)
    counts = _noised(places, len(held), budget)
    least = 1.01 - math.sqrt(2 / budget) * NormalDist().inv_cdf(chance)
    found = sorted(
        (-count, names[at]) for count, at in zip(counts, held, strict=True) if count > least
    )
    return tuple(name for _, name in found if len(name) <= categories.LONGEST_NAME)


def _find_bins(values: Floats, text: Text, budget: float) -> tuple[Floats, Text]:
    """Each column spends `budget`. A number is cut around its median, and its fullest octaves."""
    cuts, public = np.full((values.shape[1], BINS - 2), np.inf), {}
    for at, column in enumerate(values.T):
        if at in text:
            chance = LONE_CATEGORY_CHANCE / len(text)
            public[at] = _common(column, text[at], budget, chance)[: BINS - 2]
            found = np.arange(len(public[at])) + 0.5
        else:
            low, high = _median_cell(column, budget * _ON_MEDIAN)
            reach = _OCTAVES[high - low < _OCTAVES]
            edges = np.r_[low - reach[::-1], low, high, high + reach]
            left = budget * (1 - _ON_MEDIAN)
            counts = _noised(np.searchsorted(edges, _known(column), "right"), len(edges) + 1, left)
            full = np.flatnonzero(counts[1:-1] > _STANDS_OUT * math.sqrt(2 / left))
            full = full[np.argsort(-counts[1:-1][full])]
            wanted = dict.fromkeys(
                [low, high, *np.column_stack([edges[full], edges[full + 1]]).flat]
            )
            found = np.sort(list(wanted)[: BINS - 2])
        cuts[at, : len(found)] = found
    return cuts, public


def _binned(values: Floats, text: Text, cuts: Floats, public: Text) -> Codes:
    binned = np.empty((len(values), len(cuts)), np.uint8, order="F")
    for at, read in enumerate(values.T[: len(cuts)]):
        column = categories.recoded(read, text[at], public[at]) if at in public else read
        places = np.searchsorted(cuts[at][cuts[at] < np.inf], column, "right")
        binned[:, at] = np.where(np.isnan(column), BINS - 1, places)
    return binned


def _scores(points: Floats, binned: Codes) -> Floats:
    return np.asarray(sum(own[column] for own, column in zip(points, binned.T, strict=True)))


def _shape(
    counts: Floats, outcome: Floats, variance: float, noise: float, *, is_ordered: bool
) -> tuple[Floats, float]:
    """Each bin's mean outcome, shrunk as far as its noised counts ask, and their variance."""
    sizes = counts.sum(axis=1).clip(min=0) + 1
    shares = sizes / sizes.sum()
    prior = np.eye(BINS)
    if is_ordered:  # the effect wanders from bin to bin, so that sparse bins borrow from the next
        ranks = np.cumsum(shares[:-1]) - shares[:-1] / 2
        prior[:-1, :-1] = 4 * np.minimum.outer(ranks, ranks)
    centring = np.eye(BINS) - shares
    prior = variance * centring @ prior @ centring.T
    errors = np.sqrt(noise * outcome @ outcome + sizes * variance)
    scale = sizes / errors
    strengths, axes = np.linalg.eigh(prior * np.outer(scale, scale))
    seen = axes.T @ (counts @ outcome / errors)
    spreads = 1 + _STRENGTHS[:, None] * strengths.clip(min=0)
    misfits = (seen**2 / spreads + np.log(spreads)).sum(axis=1) / 2
    odds = np.exp(misfits.min() - misfits)
    odds /= odds.sum()
    means = prior * scale @ axes @ (odds * _STRENGTHS @ (seen / spreads))
    return means, float(shares @ means**2) + 1e-12


def _ridge(
    points: Floats, spreads: Floats, binned: Codes, budget: float, rows: int
) -> tuple[Floats, float]:
    """Each column's weight, which allows for what the others say too, and the score's spread.

    A column's points covary with the outcome as much as they vary, so no outcome is read again.
    """
    radius = _RADIUS * math.sqrt(spreads.sum())
    second = _noised_moments(points / radius, binned, budget) * radius**2 / rows
    np.fill_diagonal(second, spreads)
    variances, axes = np.linalg.eigh(second)
    second = axes * variances.clip(min=1e-12) @ axes.T
    ridge = _RIDGE * spreads @ spreads / spreads.sum()
    equal = spreads.sum() / second.sum()
    weights = np.linalg.solve(second + ridge * np.eye(len(second)), spreads + ridge * equal)
    return weights, math.sqrt(weights @ second @ weights)


def _noised_moments(points: Floats, binned: Codes, budget: float) -> Floats:
    """Sums of products of different columns' points, in rows no longer than 1.

    Replacing a row moves the whole matrix by √2, and so the half above its diagonal by 1.
    """
    columns = len(points)
    sums, above = np.zeros((columns, columns), np.int64), np.triu_indices(columns, 1)
    for start in range(0, len(binned), _ROWS_AT_ONCE):
        part = points[np.arange(columns), binned[start : start + _ROWS_AT_ONCE]]
        # Truncation only shortens a row, and sums of whole numbers are exact.
        grid = np.trunc(part * (_GRID - 1) / row_lengths(part).clip(min=1)[:, None])
        sums += (grid.T @ grid).astype(np.int64)
    sigma, noised = 1 / math.sqrt(budget), np.zeros((columns, columns))
    noised[above] = noised.T[above] = noised_counts(sums[above], sigma * _GRID**2) / _GRID**2
    return noised


def _cells(scores: Floats, budget: float, rows: int) -> tuple[Floats, Floats, Floats]:
    """Edges, centres and shares. Each cell is halved at its mean, so that tails get their own."""
    ends = np.linspace(-_SCORE_REACH, _SCORE_REACH, _SCORE_BINS + 1)
    counts = _noised(np.searchsorted(ends[1:-1], scores), _SCORE_BINS, budget)
    # Noise in the empty tails would win cells of its own.
    counts = np.where(counts > 1.5 * math.sqrt(2 / budget), counts, 0) + rows * 1e-5
    at = np.linspace(0, counts.sum(), 4_098)[1:-1]
    parts = [np.interp(at, np.r_[0, np.cumsum(counts)], ends)]
    while len(parts) < LEVELS:
        parts = [half for part in parts for half in _halves(part, LEVELS // len(parts) // 2)]
    shares = np.array([len(part) for part in parts]) / len(at)
    return np.array([p[0] for p in parts[1:]]), np.array([[p.mean() for p in parts]]), shares


def _halves(points: Floats, fewest: int) -> list[Floats]:
    return np.split(
        points, [np.clip(points.searchsorted(points.mean()), fewest, len(points) - fewest)]
    )
