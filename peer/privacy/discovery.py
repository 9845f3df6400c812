"""Finding privately what a row listing names: its classes, and a table's knots and categories.

A name is data too, since it can be one person's alone. So it is listed only if its noised count of
persons passes a threshold.

Every column gets an equal part of a table's budget, and spends it in Gaussian releases of counts.
Whether it holds numbers or text is one of them, since a single cell could otherwise change that.
"""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats
from peer.privacy.frame import FRAME_BUDGET, noised_counts, noisy_median
from peer.privacy.mechanisms import discrete_gaussian
from peer.privacy.schema import MOST_CHARS, Columns, Field, Values

# Every trusted peer sees the names, so they are paid for from the part that all rungs share.
SELECTION_BUDGET = FRAME_BUDGET * 2 / 3
# The chance that any name held by one person alone is selected. It costs twice that in δ, which
# the margin in `mechanisms.budget` leaves unspent at every rung.
LONE_NAME_CHANCE = 1e-8

_STEPS = 2**10  # grid steps in a slot
# In persons. Replacing one takes at most 1 from some counts in all, and adds 1 to others.
_SIGMA = math.sqrt(2 / SELECTION_BUDGET)

KNOTS = 5
MOST_CATEGORIES = 40
# The chance that any category of one person's alone is selected. It costs twice that in δ, which
# the margin in `mechanisms.budget` leaves unspent at every rung, beside the class names' part.
LONE_CATEGORY_CHANCE = 2e-9

_TYPE_SHARE, _MEDIAN_SHARE = 0.04, 0.3
_WANTED_NOISE = 0.002  # of the rows, in a count; less would find nothing that the moments can use
# Distances from the median are counted in octaves, between these powers of 2.
_NEAREST, _FARTHEST = -40, 60
_RESOLUTION = 2.0**-14  # of the median's size: closer than this, a number is the median itself
_EMPTY_CELL_SIGMAS = 4.0
_TIE_WEIGHT = 1 / 3  # of all other values: a tie, such as 0, needs one knot however common it is
_QUANTILES = (0.02, 0.98)


def _threshold(slots: int) -> float:
    """The noised count of persons that a name must pass. A person can bring `slots` new names."""
    return 1 - _SIGMA * NormalDist().inv_cdf(LONE_NAME_CHANCE / slots)


def sure_count(slots: int) -> int:
    """The persons that a class needs to be selected in all but one draw in a thousand."""
    return math.ceil(_threshold(slots) + _SIGMA * NormalDist().inv_cdf(0.999))


def select_classes(
    y: NDArray[np.int64], filled: NDArray[np.int64] | None, slots: int, most: int
) -> NDArray[np.intp]:
    """Spend SELECTION_BUDGET to pick up to `most` classes. Their indices are returned in order.

    `filled` is how many of its person's `slots` each row fills, or None if rows are persons.
    """
    counts = np.bincount(y, filled).astype(np.int64)
    held = np.flatnonzero(counts)
    person = slots * _STEPS
    noised = counts[held] * _STEPS + discrete_gaussian(_SIGMA * person, len(held))
    largest = np.argsort(-noised, kind="stable")[:most]
    return np.sort(held[largest[noised[largest] > math.ceil(_threshold(slots) * person)]])


def wanted_budget(columns: int, persons: int) -> float:
    """What a schema could make use of. It depends on public facts alone."""
    return 2 * columns / (_WANTED_NOISE * persons) ** 2


def find_fields(columns: Columns, budget: float, slots: int) -> list[Field]:
    """Spend `budget` on rows of which no two are one person's. The fields fit in `slots`."""
    room = slots // len(columns) - 1
    each, chance = budget / len(columns), LONE_CATEGORY_CHANCE / len(columns)
    return [_field(*column, each, chance, room) for column in columns.items()]


def _field(name: str, values: Values, budget: float, chance: float, room: int) -> Field:
    numbers, words = values.row_numbers[~np.isnan(values.row_numbers)], values.words
    lead = noised_counts(np.array([len(numbers) - words]), 2 / math.sqrt(budget * _TYPE_SHARE))
    if lead[0] > 0:
        middle = noisy_median(numbers, budget * _MEDIAN_SHARE)
        left = budget * (1 - _TYPE_SHARE - _MEDIAN_SHARE)
        return Field(name, knots=_knots(numbers, middle, left, min(KNOTS, room)))
    left = budget * (1 - _TYPE_SHARE)
    return Field(name, categories=_categories(values, left, chance, min(MOST_CATEGORIES, room)))


def _histogram(counts: NDArray[np.intp], budget: float) -> tuple[Floats, float]:
    """Noised counts and their noise. Replacing a row takes 1 from one count, and adds 1 to one."""
    sigma = math.sqrt(2 / budget)
    return noised_counts(counts, sigma), sigma


def _categories(values: Values, budget: float, chance: float, most: int) -> tuple[str, ...]:
    counts = np.bincount(values.which, minlength=len(values.texts))
    fits = np.array([len(text) <= MOST_CHARS for text in values.texts])
    held = np.flatnonzero(counts * fits)
    noised, sigma = _histogram(counts[held], budget)
    largest = np.argsort(-noised, kind="stable")[:most]
    chosen = largest[noised[largest] > 1.01 - sigma * NormalDist().inv_cdf(chance)]
    return tuple(sorted(values.texts[held[chosen]]))


def _knots(numbers: Floats, middle: float, budget: float, most: int) -> tuple[float, ...]:
    """Even quantiles of a noised histogram whose cells widen with the distance from `middle`."""
    reach = 2.0 ** np.arange(_NEAREST, _FARTHEST)
    reach = reach[reach >= abs(middle) * _RESOLUTION]
    edges = middle + np.concatenate([-reach[::-1], reach])
    cells = np.searchsorted(edges[1:-1], numbers)
    counts, sigma = _histogram(np.bincount(cells, minlength=len(edges) - 1), budget)
    kept = np.flatnonzero(counts > _EMPTY_CELL_SIGMAS * sigma)
    tied = kept == len(reach) - 1  # the middle cell is one value
    if tied.all():
        return (_rounded(middle, reach[0]),)
    counts = counts[kept]
    counts[tied] = np.minimum(counts[tied], _TIE_WEIGHT * counts[~tied].sum())
    ends = np.cumsum(counts)
    wanted = np.linspace(*_QUANTILES, min(most, len(kept) + 1)) * ends[-1]
    at = np.searchsorted(ends, wanted)
    widths = np.diff(edges)[kept[at]]
    knots = edges[kept[at] + 1] - widths * (ends[at] - wanted) / counts[at]
    knots[tied[at]] = middle
    return tuple(sorted(set(map(_rounded, knots, np.where(tied[at], widths, widths / 4)))))


def _rounded(number: float, precision: float) -> float:
    return round(float(number), -math.floor(math.log10(precision))) + 0.0
