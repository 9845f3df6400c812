"""From a noisy histogram to a column's likely shape, and its best levels. Nothing here reads data.

Distances are in spreads from the middle. A central cell holds the values that are tied there. On
each side the cells are even at first and then widen, six to an octave, so that one grid fits a
bell, a heavy tail and a machine that idles. Cells are counted together in bins.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats
from peer.privacy.response import LEVELS

_OCTAVE = 6
_SIDE = 26 * _OCTAVE
_BODY = 3 * _OCTAVE  # the cells that hold nearly all of a bell
_OUTWARDS = 1 / 16 + 0.7 * np.sinh(np.arange(2 * _SIDE + 1) * np.log(2) / (2 * _OCTAVE))
_EDGES, _POINTS = _OUTWARDS[::2], _OUTWARDS[1::2]
FLAG = float(_POINTS[9])
_FLAG_WEIGHTS = np.where(_POINTS == FLAG, 1e4, 1)
# A typical chance of keeping the true level, at the rungs that use each number of levels.
_TYPICAL_KEEP = {2: 0.8, 4: 0.95, 8: 0.98, 16: 0.994}
# A skewed column's long tail starts and ends so many standard deviations out, and has this weight.
_TAIL, _TAIL_WEIGHT = (1.5, 3.0), 25
_STEEPENS = 0.995  # a tail's ratio from cell to cell is expected to fall by this
# In a short series, one false code of a far level would outweigh all the true ones. So a tail is
# followed beyond what is seen at a ratio from cell to cell of at most these, by the evidence.
_SLOWEST = (50, 250), (0.65, 0.87)
# Noise in a far, empty bin would win levels of its own. So a count is taken as it stands only above
# so many times the noise, and so many more for each unit of its log distance.
_PLAIN, _PLAIN_FURTHER = 4, 1.5
# A bin moves the next one's prior by this power of its surprise, once so many times the noise.
_CARRY_OVER, _CLEAR = 0.6, 4
_BELOW_ZERO = 0.1  # of the usual prior, since many a column is never negative
# Beside a tie, most values lie on one side. The log odds of the upper, if the tie is 0 or is not.
_UPPER_OF_ZERO, _UPPER_OF_OTHERS = 4, 1
# The log variance of the values beside a tie, by their number over the noise: a long tail, such as
# rain's, is relied on only as far as it can be checked.
_BREADTH = (3, 10), (1, 4)
# Bins are as narrow as still stands out: so many cells wide, with more than so much evidence.
_WIDTHS = {1: 300, 2: 120, 3: 25}
_TAIL_WIDTH = 3  # at least, in the first octave past the body, which shows how a tail falls
_MOST_CELLS = 100
_QUANTILES = (np.arange(64) + 0.5) / 64


@dataclass(frozen=True)
class Shape:
    """Cells, rising: the edges around them, and each one's point and share of the values."""

    edges: Floats
    points: Floats
    masses: Floats

    def bounds(self, outside: float) -> Floats:
        """The edges beyond each of which at most this share of the values lies."""
        first, last = np.searchsorted(np.cumsum(self.masses), [outside, 1 - outside])
        return self.edges[[first, last + 1]]

    def levels(self) -> tuple[Floats, Floats, Floats]:
        """The cuts, centres and shares of the levels."""
        bounds = _nested_bounds(self.points, self.masses)
        shares = np.add.reduceat(self.masses, bounds[:-1])
        centres = np.add.reduceat(self.masses * self.points, bounds[:-1]) / shares
        return self.edges[bounds[1:-1]], np.maximum.accumulate(centres), shares


@dataclass(frozen=True)
class Prior:
    """What is known of a column before its histogram."""

    count: int
    untied: float | None  # the values that are not at the middle, if most are
    zero: float  # where the column's own zero lies
    is_flag: bool  # it seems to have two values, the other at FLAG from the middle

    def cells(self, noise: float) -> Floats:
        """The expected counts [side, cell], outwards: a bell, or a heavy tail beside a tie."""
        if self.untied is None:
            weights = (1 + _POINTS**2 / 24) ** -15 * np.diff(_EDGES)
        elif self.is_flag:
            weights = _FLAG_WEIGHTS * np.exp(-_POINTS)
        else:
            breadth = np.interp(self.untied / noise, *_BREADTH)
            weights = np.exp(-(np.log(_POINTS) ** 2) / breadth) * np.diff(np.log(_EDGES))
        cells = np.outer([0.5, 0.5], weights / weights.sum() * (self.untied or self.count))
        if self.zero < 0:
            cells[0, _EDGES[:-1] > -self.zero] *= _BELOW_ZERO
        return cells + 1e-30


@dataclass(frozen=True)
class Bins:
    starts: NDArray[np.intp]  # the first cell of each bin of one side, and the end of the last
    slowest: float  # ratio from cell to cell at which a tail is followed beyond what is seen

    @classmethod
    def standing_out(cls, evidence: float) -> Self:
        """As narrow as they can be, when the values number `evidence` times the noise."""
        width = next((cells for cells, least in _WIDTHS.items() if evidence > least), _OCTAVE)
        tail = np.arange(_BODY, _BODY + _OCTAVE, max(width, _TAIL_WIDTH))
        starts = np.r_[0:_BODY:width, tail, _BODY + _OCTAVE : _SIDE + 1 : _OCTAVE]
        return cls(starts, float(np.interp(evidence, *_SLOWEST)))

    @property
    def edges(self) -> Floats:
        """Between all the bins of both sides. The outermost two are open."""
        outwards = _EDGES[self.starts[:-1]]
        return np.concatenate([-outwards[::-1], outwards])

    def shape(self, noisy: NDArray[np.int64], noise: float, prior: Prior) -> Shape:
        half = len(noisy) // 2
        counted = np.array([noisy[half - 1 :: -1], noisy[half + 1 :]])
        expected = prior.cells(noise)
        if prior.untied is not None:
            near = np.abs(np.log(_EDGES[self.starts[:-1]] / 0.5)) < 1.5
            lead = np.diff(counted[:, near].sum(axis=1))[0] / noise
            lead += _UPPER_OF_ZERO if prior.zero == 0 else _UPPER_OF_OTHERS
            expected *= 2 / (1 + np.exp(np.clip(lead, -6, 6) * np.array([[1], [-1]])))
        sides = [
            self._cells(self._counts(side, noise, np.add.reduceat(cells, self.starts[:-1])), prior)
            for side, cells in zip(counted, expected, strict=True)
        ]
        masses = np.r_[sides[0][::-1], max(noisy[half], 1e-3), sides[1]]
        masses /= masses.sum()
        points, edges = np.r_[-_POINTS[::-1], 0, _POINTS], np.r_[-_EDGES[::-1], _EDGES]
        # Every cell of the body keeps a little, for what later rows may bring.
        body = slice(_SIDE - _BODY, _SIDE + _BODY + 1)
        masses[body] = np.maximum(masses[body], 1e-6)
        worth = masses.copy()
        worth[body] = np.inf
        kept = np.sort(np.argsort(-worth)[:_MOST_CELLS])
        kept = kept[masses[kept] > 1e-8]
        masses = masses[kept] / masses[kept].sum()
        # A stretch that holds nothing is shared between its neighbours.
        between = (edges[kept[:-1] + 1] + edges[kept[1:]]) / 2
        return Shape(np.r_[edges[kept[0]], between, edges[kept[-1] + 1]], points[kept], masses)

    def _counts(self, noisy: NDArray[np.int64], noise: float, prior: Floats) -> Floats:
        """One side's likely counts. Outwards, each bin is expected to follow those before it."""
        widths = np.diff(self.starts)
        plain = noisy > noise * (_PLAIN + _PLAIN_FURTHER * np.log1p(_EDGES[self.starts[:-1]]))
        counts, decay = np.zeros(len(noisy)), 1.0
        for at, (start, width) in enumerate(zip(self.starts, widths, strict=False)):
            before = counts[at - 1] / widths[at - 1] if at else 0
            clear = min(1, max(counts[at - 1], prior[at - 1]) / (_CLEAR * noise)) if at else 0
            expected = prior[at] * (counts[at - 1] / prior[at - 1]) ** (_CARRY_OVER * clear)
            if start >= _BODY:
                trend = before * width * min(decay, self.slowest) ** ((width + widths[at - 1]) / 2)
                expected = max(trend, min(expected, before * width / 2))
            if plain[at]:
                counts[at] = noisy[at]
            elif expected > 1e-4 * noise:
                counts[at] = _likely(noisy[at], noise, expected)
            if before and counts[at]:  # the ratio from cell to cell, which steepens in most tails
                ratio = (counts[at] / width / before) ** (2 / (width + widths[at - 1]))
                weight = min(1, width / 4)
                decay = min(ratio, 1) ** weight * decay ** (1 - weight) * _STEEPENS**width
        return counts

    def _cells(self, counts: Floats, prior: Prior) -> Floats:
        """Each bin's count, spread evenly over its cells, unless one of them is a flag's."""
        widths = np.diff(self.starts)
        weights = _FLAG_WEIGHTS if prior.is_flag else np.ones(_SIDE)
        totals = np.add.reduceat(weights, self.starts[:-1])
        return np.asarray(weights * np.repeat(counts / totals, widths))


def _likely(noisy: int, noise: float, expected: float) -> float:
    """The posterior mean of a count, whose prior is a gamma of shape 2 with this mean."""
    if noisy > 10 * noise and expected > noise:
        return float(noisy)
    counts = _QUANTILES * min(8 * expected, max(noisy, 0) + 8 * noise)
    log_chance = np.log(counts) - 2 * counts / expected - np.abs(noisy - counts) / noise
    return float(np.average(counts, weights=np.exp(log_chance - log_chance.max())))


def _nested_bounds(points: Floats, masses: Floats) -> NDArray[np.intp]:
    """The 17 bounds whose levels, merged to 8, 4 and 2, keep the most variance through noise.

    That optimum is flat, and a long tail, such as the heat waves in a temperature, is where a
    curved effect lies. So from 4 levels up, the variance within such a tail counts for more.
    """
    z = points - masses @ points
    z = z / np.sqrt(masses @ z**2)
    skew = np.clip(4 * masses @ z.clip(-_TAIL[1], _TAIL[1]) ** 3, -1, 1)
    tail = skew * np.clip(np.sign(skew) * z, *_TAIL)
    mass = np.r_[0, np.cumsum(masses)]
    share = np.abs(mass - mass[:, None])  # [i, j] is of the bins from i up to j
    moments = (np.r_[0, np.cumsum(masses * (each - masses @ each))] for each in (z, tail))
    pull, tail_pull = ((moment - moment[:, None]) ** 2 for moment in moments)
    best = np.where(np.triu(np.ones_like(share), 1) > 0, 0.0, -np.inf)
    splits = []
    for levels, keep in reversed(_TYPICAL_KEEP.items()):
        pulls = pull + _TAIL_WEIGHT * (levels > 2) * tail_pull
        best = best + keep**2 * pulls / (keep * share + (1 - keep) / levels)
        halves = best[:, :, None] + best[None, :, :]
        splits.append(halves.argmax(axis=1))
        best = halves.max(axis=1)
    bounds = np.array([0, len(masses)])
    while len(bounds) <= LEVELS:
        bounds = np.sort(np.r_[bounds, splits.pop()[bounds[:-1], bounds[1:]]])
    return bounds
