"""What both sides know of a series from the protocol alone: what codes mean, and the preview."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from peer.base import limits
from peer.base.limits import MICROS_PER_SECOND
from peer.base.types import Floats, Times
from peer.privacy import response

SET_CODES, _EMPTY = 16, 255  # the codes that one set of levels takes, and an empty cell's
_TINY = 1e-12
_FARTHEST = 1e30  # deviations of the first levels, for a later one
_FAINT = 2  # standard errors, within which a level counts as empty
_LISTED_ERROR = 0.01  # about the most that a seller's noise moves a share

FIRST_CODING = "levels/1"  # of a block or listing that names none
MOST_JOINT_COLUMNS = 2 * limits.MAX_COLUMNS  # a column of text is listed once for each category
_MOST_SETS = 15  # of levels; the codes of one more would reach an empty cell's
_MOST_LISTED_SETS = 64  # over all columns, which bounds a listing's size

RUNS_PER_CYCLE = 8
_UNITS_PER_RUN = 16
_UNITS = tuple(seconds * MICROS_PER_SECOND for seconds in (1, 60, 3_600, 86_400))
_FEWEST_UNITS = 2_048
_UNTHINNED_ROWS = 524_288
_MOST_ROWS = 262_144
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Cells:
    """Rows of codes [row, column] at one rung. An empty cell is 255.

    A code is its level, plus 16 times the number of the later levels that it was drawn with.
    """

    times: Times
    codes: NDArray[np.uint8]


@dataclass(frozen=True)
class Codebook:
    """A listing's levels [column, level], seen through one rung's channel.

    A cell shows its true level with probability `keep`, else a uniform one of `levels`.
    Scores are in standard deviations of the column, from its mean. Those, and every figure but a
    decoded code, are of the first levels, which are the history's.
    """

    centres: Floats
    shares: Floats
    levels: int
    keep: float
    joint: bool = False  # one code is drawn for a row, and its columns repeat it
    later: tuple["Codebook", ...] = ()  # levels found after the series left the range of these

    @cached_property
    def mean(self) -> Floats:
        return np.asarray((self.centres * self.shares).sum(axis=1))

    @cached_property
    def deviation(self) -> Floats:
        offsets = self.centres - self.mean[:, None]
        reach = np.abs(offsets).max(axis=1)
        relative = offsets / np.where(reach > 0, reach, 1)[:, None]  # squares cannot overflow
        deviation = reach * np.sqrt((self.shares * relative**2).sum(axis=1))
        return np.where(deviation > 0, deviation, 1)

    @cached_property
    def scores(self) -> Floats:
        """Each code's posterior mean [column, code]."""
        standard = (self.centres - self.mean[:, None]) / self.deviation[:, None]
        return np.asarray(self.keep * self._merged(self.shares * standard) / self._frequencies)

    @cached_property
    def kept(self) -> Floats:
        """The share of the variance between each column's 16 levels that survives."""
        return np.asarray(np.maximum((self._frequencies * self.scores**2).sum(axis=1), _TINY))

    @cached_property
    def noise(self) -> Floats:
        """The share of a decoded column's variance that is the channel's own noise."""
        signal = (self._merged(self.shares) * self._expected**2).sum(axis=1)
        return np.asarray(np.clip(1 - signal / self.kept, _TINY, 1 - _TINY))

    @cached_property
    def shared_noise(self) -> Floats:
        """The covariance [column, column] of that noise. Only a joint code's is shared."""
        if not self.joint:
            return np.diag(self.noise)
        units = np.sqrt(self.kept)[:, None]
        whole, signal = (
            (scores / units * weights.mean(axis=0)) @ (scores / units).T
            for scores, weights in (
                (self.scores, self._frequencies),
                (self._expected, self._merged(self.shares)),
            )
        )
        return np.asarray(whole - signal)

    @cached_property
    def table(self) -> Floats:
        """Scores [column, code], with NaN for every code that stands for no value."""
        table = np.full((len(self.scores), 256), np.nan)
        for number, book in enumerate((self, *self.later)):
            values = (book.mean - self.mean)[:, None] + book.deviation[:, None] * book.scores
            within = np.minimum(self.deviation, 1e250)[:, None] * _FARTHEST  # so nothing overflows
            scores = values.clip(-within, within) / self.deviation[:, None]
            table[:, number * SET_CODES :][:, : self.levels] = scores if number else self.scores
        return table

    def decode(self, codes: NDArray[np.uint8]) -> Floats:
        """Scores [row, column], with NaN for an empty cell, or one of levels that are not known."""
        return self.table[np.arange(len(self.table)), codes]

    def values(self, codes: NDArray[np.uint8]) -> Floats:
        """As `decode`, in the columns' own units."""
        table = self.mean[:, None] + self.deviation[:, None] * self.table
        return np.asarray(table[np.arange(len(table)), codes])

    def knows(self, codes: NDArray[np.uint8]) -> bool:
        """False if some were drawn with levels that the listing has gained since it was read."""
        return bool(np.all((codes < SET_CODES * (1 + len(self.later))) | (codes == _EMPTY)))

    def drawn(self, cells: Cells) -> Cells:
        """One column for each code that was drawn by itself."""
        return Cells(cells.times, cells.codes.min(axis=1, keepdims=True)) if self.joint else cells

    def merged(self, codes: NDArray[np.uint8], levels: int) -> NDArray[np.uint8]:
        """This rung's codes, as those of a rung with so many levels, which are no more."""
        sets, own = np.divmod(codes, SET_CODES)
        return np.where(codes == _EMPTY, codes, sets * SET_CODES + own // (self.levels // levels))

    def refitted(self, codes: NDArray[np.uint8]) -> "Codebook":
        """This book, with its shares corrected by how often each code came in a delivery.

        The seller's noise leaves some share on levels that hold no value. Such a code is only ever
        the channel's noise, and must not decode to a far-off centre.
        """
        counts = np.array([np.bincount(column, minlength=256) for column in codes.T]) + 0.5
        first, *later = (
            book._with_counts(counts[:, number * SET_CODES :][:, : self.levels])
            for number, book in enumerate((self, *self.later))
        )
        return replace(first, later=tuple(later))

    def _with_counts(self, counts: Floats) -> "Codebook":
        total = counts.sum(axis=1, keepdims=True)
        seen = counts / total
        found = np.maximum(seen - (1 - self.keep) / self.levels, _TINY) / self.keep
        variance = seen * (1 - seen) / total / self.keep**2
        found = np.maximum(found - _FAINT**2 * variance / found, 0)
        listed = self._merged(self.shares)
        trust = variance / (variance + np.minimum(np.maximum(listed, found), _LISTED_ERROR) ** 2)
        ratio = trust + (1 - trust) * found / listed
        shares = self.shares * np.repeat(ratio, self.shares.shape[1] // self.levels, axis=1)
        return replace(self, shares=shares / shares.sum(axis=1, keepdims=True))

    @cached_property
    def _frequencies(self) -> Floats:
        return self.keep * self._merged(self.shares) + (1 - self.keep) / self.levels

    @cached_property
    def _expected(self) -> Floats:
        """The mean score that each true level decodes to."""
        chance = self.scores.mean(axis=1, keepdims=True)
        return np.asarray(self.keep * self.scores + (1 - self.keep) * chance)

    def _merged(self, fine: Floats) -> Floats:
        return np.asarray(fine.reshape(len(fine), self.levels, -1).sum(axis=2))


def surprise(successes: Floats, trials: Floats, chance: Floats | float) -> Floats:
    """Chernoff's exponent: a binomial count is this far out, on its side, at most exp(-it)."""
    expected = trials * np.clip(chance, 1e-15, 1 - 1e-15)

    def term(seen: Floats, due: Floats) -> Floats:
        return seen * np.log(np.maximum(seen, _TINY) / np.maximum(due, 1e-300))

    return term(successes, expected) + term(trials - successes, trials - expected)


@dataclass(frozen=True)
class Scheme:
    name: str
    joint: bool = False  # a row gets one code, and not one for each column
    changes: bool = False  # the record is the change since the step before
    drifts: bool = True  # later rows may get new levels

    @property
    def most_columns(self) -> int:
        return MOST_JOINT_COLUMNS if self.joint else limits.MAX_COLUMNS

    def most_sets(self, columns: int) -> int:
        """How many sets of levels a listing may come to have."""
        return min(_MOST_SETS, _MOST_LISTED_SETS // columns) if self.drifts else 1

    def noise(self, history_rows: int, columns: int) -> response.Noise:
        if self.joint:
            return response.joint_noise(history_rows)
        return response.separate_noise(history_rows, columns)

    def decoders(
        self, history_rows: int, sets: Sequence[tuple[Floats, Floats]]
    ) -> dict[float, Codebook]:
        """How each rung's codes are read, given each set of levels as its centres and shares."""
        books = {}
        for rung, channel in self.noise(history_rows, len(sets[0][0])).channels.items():
            first, *later = (
                Codebook(centres, shares, channel.levels, float(channel.keep), self.joint)
                for centres, shares in sets
            )
            books[rung] = replace(first, later=tuple(later))
        return books


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme(FIRST_CODING, drifts=False),
        Scheme("levels/2"),
        Scheme("cells/1", joint=True),
        Scheme("level-changes/1", changes=True),
        Scheme("cell-changes/1", joint=True, changes=True),
    )
}


def newest(*, joint: bool, changes: bool) -> Scheme:
    """The coding of a first draw."""
    return [s for s in SCHEMES.values() if (s.joint, s.changes) == (joint, changes)][-1]


@dataclass(frozen=True)
class Runs:
    """Time cut into runs, of which a preview shows one in each cycle of eight.

    The rule uses absolute time, so that sellers' previews line up.
    """

    length: int  # microseconds
    thin: int  # a long history shows only every so many cycles

    @classmethod
    def of(cls, step: int, history_rows: int) -> Self:
        unit = next((unit for unit in _UNITS if unit >= step), step)
        if history_rows * step < _FEWEST_UNITS * unit:
            unit = step
        return cls(_UNITS_PER_RUN * unit, 1 << ((history_rows - 1) // _UNTHINNED_ROWS).bit_length())

    def index(self, times: NDArray[np.int64]) -> NDArray[np.int64]:
        return times // self.length

    def shown(self, runs: NDArray[np.int64]) -> NDArray[np.bool_]:
        cycle, place = np.divmod(runs, RUNS_PER_CYCLE)
        # A place that jumps about cannot lock on to any season of the data.
        chosen = (cycle.astype(np.uint64) ** 2 * _GOLDEN >> 61).astype(np.int64)
        shown: NDArray[np.bool_] = (place == chosen) & (cycle % self.thin == 0)
        return shown

    def preview_rows(self, history_times: NDArray[np.int64]) -> NDArray[np.intp]:
        """The places of the preview's rows among the history's sorted times."""
        return np.flatnonzero(self.shown(self.index(history_times)))[:_MOST_ROWS]
