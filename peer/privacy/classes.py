"""Which class names may be public. A name is data too: it can be one person's alone."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from peer.privacy.frame import FRAME_BUDGET
from peer.privacy.mechanisms import DELTA, discrete_gaussian
from peer.privacy.moments import Parts, split

# Every trusted peer sees the names, so they are paid for from the part that all rungs share.
SELECTION_BUDGET = FRAME_BUDGET * 2 / 3
# The chance that any name held by one person alone is selected. It costs twice that in δ, which
# the margin in `gaussian.budget` leaves unspent at every rung.
LONE_NAME_CHANCE = 1e-8

_STEPS = 2**10  # grid steps in a slot
# In persons. Replacing one takes at most 1 from some counts in all, and adds 1 to others.
_SIGMA = math.sqrt(2 / SELECTION_BUDGET)


def threshold(slots: int) -> float:
    """The noised count of persons that a name must pass. A person can bring `slots` new names."""
    return 1 - _SIGMA * NormalDist().inv_cdf(LONE_NAME_CHANCE / slots)


def sure_count(slots: int) -> int:
    """The persons that a class needs to be selected in all but one draw in a thousand."""
    return math.ceil(threshold(slots) + _SIGMA * NormalDist().inv_cdf(0.999))


def select(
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
    return np.sort(held[largest[noised[largest] > math.ceil(threshold(slots) * person)]])


def supported(totals: NDArray[np.float32], rows: int, noise: Parts) -> NDArray[np.bool_]:
    """The classes whose noised share one person reaches with a chance under δ."""
    return totals > 1 / rows - noise.totals * NormalDist().inv_cdf(DELTA)


def pooled(
    values: NDArray[np.float32], dimension: int, kept: NDArray[np.bool_], noise: Parts
) -> NDArray[np.float32]:
    """A rung with the `kept` classes, if there are any, and then one class for all other rows."""
    offset, triangle, cross, totals = split(values, dimension)
    if not kept.any():
        return np.concatenate([offset, triangle])
    cross, totals = cross.reshape(-1, dimension)[kept], totals[kept]
    # The others' sum would have more noise than a learner's audit allows one class. So the pool is
    # what the kept classes leave of the whole, shortened by the length that noise alone gives it.
    rest = offset - cross.sum(axis=0)
    by_noise = math.sqrt(dimension * (len(cross) * noise.cross**2 + noise.offset**2))
    rest *= 1 - by_noise / max(float(np.linalg.norm(rest)), by_noise)
    share = max(1 - float(totals.sum()), 0)
    parts = [offset, triangle, cross.ravel(), rest, totals, np.array([share])]
    return np.concatenate(parts, dtype=np.float32)
