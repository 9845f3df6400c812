"""A listing's coding: the one object that noises its first, later and live rows.

Invariants:
- every row is drawn through the channel that the first draw's shape fixes, and that pays `cost`;
- the first draw's rows spend `cost` on its levels, and a later row spends it in at most one
  window, which is over when a block with `current` is stored;
- a set of levels never changes, and is stored with the first rows that it serves.

Every block holds `version`, `times` and `codes` [rung, row, column]. The first also holds `names`,
`step`, the first levels and, unless its coding is "levels/1", `coding`, `columns` and `calendar`.
Set n of later levels is stored as the first is, under names that start with `n.`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from peer import ladder
from peer.base.calendar import Calendar
from peer.base.errors import StorageError
from peer.base.types import Floats, Times
from peer.data.series import Series
from peer.kinds.columns.codes import FIRST_CODING, SCHEMES, Codebook, Scheme
from peer.kinds.selling import Block, Blocks
from peer.privacy import cells, drift
from peer.privacy.cells import Codes, JointCells, SeparateLevels, Text, find_separate
from peer.privacy.response import EMPTY, LEVELS, Noise

BLOCK_VERSION = 2  # that of "levels/1" is 1

_ROWS_AT_ONCE = 2**17
_MOST_WINDOWS = 8  # in one batch, so that a long trend does not use up the sets of levels

Partition = SeparateLevels | JointCells


@dataclass(frozen=True, eq=False)
class Coding:
    scheme: Scheme
    columns: tuple[str, ...]  # of the file
    calendar: Calendar
    history_rows: int
    sets: tuple[Partition, ...]  # of levels, the history's first
    current: int = 0  # the set that new rows get

    @classmethod
    def found(cls, scheme: Scheme, series: Series) -> Self:
        """Spend the `cost` of a history's rows on its levels."""
        rows, values = len(series.times), recorded(scheme, series)
        cost = scheme.noise(rows, len(series.names)).cost
        first: Partition = (
            cells.find_cells(values, _text(series), cost, rows)
            if scheme.joint
            else find_separate(values, cost)
        )
        return cls(scheme, series.names, series.calendar, rows, (first,))

    @classmethod
    def load(cls, blocks: Blocks) -> Self:
        first = blocks[0]
        scheme = SCHEMES.get(str(first.get("coding", FIRST_CODING)))
        if scheme is None or first["version"] > BLOCK_VERSION:
            raise StorageError("this listing was drawn by a newer peermarket; upgrade to serve it")
        columns = tuple(first.get("columns", first["names"]).tolist())
        calendar = Calendar.parse(int(first["step"]), str(first.get("calendar", "")))
        levels = (JointCells if scheme.joint else SeparateLevels).of(first)
        coding = cls(scheme, columns, calendar, len(first["times"]), (levels,))
        for block in filter(_ends_a_window, blocks):
            coding = coding.after(block)
        return coding

    def after(self, window: Block) -> Self:
        """With the levels that were stored at the end of a window."""
        sets = list(self.sets)
        while f"{len(sets)}.cuts" in window:
            start = f"{len(sets)}."
            own = {key.removeprefix(start): window[key] for key in window if key.startswith(start)}
            sets.append(sets[0].of(own))
        return replace(self, sets=tuple(sets), current=int(window["current"]))

    def stored(self) -> dict[str, NDArray[Any]]:
        """What the first block holds of it."""
        return self.sets[0].arrays() | {
            "coding": np.array(self.scheme.name),
            "columns": np.array(self.columns),
            "names": np.array(self.names),
            "step": np.array(self.calendar.step),
            "calendar": np.array(self.calendar.spelt()),
        }

    @property
    def version(self) -> NDArray[np.int64]:
        return np.array(1 if self.scheme.name == FIRST_CODING else BLOCK_VERSION)

    @property
    def names(self) -> tuple[str, ...]:
        """The columns as they are listed."""
        return self.sets[0].names(self.columns)

    @property
    def text(self) -> Text:
        """The public categories."""
        return self.sets[0].text

    @cached_property
    def noise(self) -> Noise:
        return self.scheme.noise(self.history_rows, len(self.columns))

    def tables(self) -> list[tuple[Floats, Floats]]:
        """Each set's centres and shares [listed column, level]."""
        return [(s.centres, np.broadcast_to(s.shares, s.centres.shape)) for s in self.sets]

    def decoder(self, rung: float) -> Codebook:
        """As a learner builds it from the listing."""
        return self.scheme.decoders(self.history_rows, self.tables())[rung]

    def records(self, series: Series) -> Floats:
        """What is drawn of each row. Text with no names is places among the public ones."""
        values, text = recorded(self.scheme, series), _text(series)
        if text:
            return cells.recoded(values, text, self.text)
        values = values.copy() if self.text else values
        for column, names in self.text.items():
            own = values[:, column]
            own[~np.isin(own, np.arange(len(names))) & ~np.isnan(own)] = len(names)
        return values

    def draw(self, records: Floats, top_rung: float) -> Codes:
        """Codes [rung, row, listed column], with the current levels."""
        levels = self.sets[self.current]
        shape = len(ladder.rungs_up_to(top_rung)), len(records), len(levels.sources)
        codes = np.empty(shape, np.uint8)
        for start in range(0, len(records), _ROWS_AT_ONCE):
            part = records[start : start + _ROWS_AT_ONCE]
            drawn = self.noise.respond(levels.assign(part).reshape(len(part), -1), top_rung)
            empty = np.isnan(part)[:, levels.sources]
            codes[:, start : start + len(part)] = np.where(
                empty, EMPTY, drawn + LEVELS * self.current
            )
        return codes

    @property
    def window(self) -> int:
        """The fewest later rows that can pay for a test of drift, and for new levels."""
        return drift.fewest_rows(self.noise.cost, len(self.columns))

    def draw_later(self, waiting: Floats, records: Floats, top_rung: float) -> tuple[Codes, Block]:
        """Codes, and what must be stored with them if these and the `waiting` rows were spent."""
        rows = len(waiting) + len(records)
        if not self.scheme.drifts or rows < self.window:
            return self.draw(records, top_rung), {}
        unspent, coding, codes = np.vstack([waiting, records]), self, []
        windows = min(max(rows // (2 * self.window), 1), _MOST_WINDOWS)
        for places in np.array_split(np.arange(rows), windows):
            coding = coding._watched(unspent[places])
            codes.append(coding.draw(unspent[places[places >= len(waiting)]], top_rung))
        found = {
            f"{number}.{name}": array
            for number, levels in list(enumerate(coding.sets))[len(self.sets) :]
            for name, array in levels.arrays().items()
        }
        return np.concatenate(codes, axis=1), found | {"current": np.array(coding.current)}

    def _watched(self, window: Floats) -> Self:
        on_test = drift.TEST_SHARE * self.noise.cost
        if not drift.has_left(window, self.sets[self.current].bounds, on_test):
            return self
        left = self.noise.cost - on_test
        new: Partition = (
            cells.find_cells(window, self.text, left, len(window), is_public=True)
            if self.scheme.joint
            else find_separate(window, left)
        )
        likest, is_alike = drift.likest([each.bounds for each in self.sets], new.bounds)
        if is_alike or len(self.sets) == self.scheme.most_sets(len(self.names)):
            return replace(self, current=likest)
        return replace(self, sets=(*self.sets, new), current=len(self.sets))


def recorded(scheme: Scheme, series: Series) -> Floats:
    """The values, or each one's change since the step before: NaN if either is missing."""
    if not scheme.changes:
        return series.values
    due = series.calendar.shift(series.times[:-1], 1)
    follows = 2 * np.abs(series.times[1:] - due) < series.step
    changes = np.full_like(series.values, np.nan)
    with np.errstate(over="ignore"):
        changes[1:][follows] = np.diff(series.values, axis=0)[follows]
    return changes


def unspent_times(blocks: Blocks, not_before: int | None) -> Times:
    """Of the later rows that no window has spent. A lost original may have spent earlier ones."""
    last = max((at for at, block in enumerate(blocks) if _ends_a_window(block)), default=0)
    times = np.concatenate([np.empty(0, np.int64), *(b["times"] for b in blocks[last + 1 :])])
    return times if not_before is None else times[times >= not_before]


def _ends_a_window(block: Block) -> bool:
    return "current" in block


def _text(series: Series) -> Text:
    return {series.names.index(name): names for name, names in series.categories.items()}
