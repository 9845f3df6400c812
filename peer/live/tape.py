"""What the daemon keeps in memory of one live listing: its latest draws, and some true rows."""

from collections import deque
from dataclasses import replace

import numpy as np

from peer.base.types import Floats, Times
from peer.data.marks import far_marks
from peer.data.series import Series
from peer.data.source import Source
from peer.kinds.columns.coding import Coding, unspent_times
from peer.kinds.columns.fingerprints import Flags, Hashes, fingerprints
from peer.kinds.selling import Block, Blocks
from peer.protocol.scopes import Spans

_DRAWS_ON_TAPE = 64
_ROWS_IN_SKETCH, _PRINTS_PER_COLUMN = 512, 6


class Tape:
    def __init__(
        self, blocks: Blocks, drawn_through: int, not_before: int | None, earlier: "Tape | None"
    ) -> None:
        self.drawn_through = drawn_through  # as its item's
        self.coding = Coding.load(blocks)
        self.newest = max(int(block["times"].max()) for block in blocks if len(block["times"]))
        self.rows = sum(len(block["times"]) for block in blocks)
        # Each draw, with the newest time before it.
        self.recent: deque[tuple[int, Block]] = deque(maxlen=_DRAWS_ON_TAPE)
        # The latest true rows, since a change spans two and a fingerprint many.
        self._times: Times = earlier._times if earlier else np.empty(0, np.int64)
        self._values: Floats = (
            earlier._values if earlier else np.empty((0, len(self.coding.columns)))
        )
        # The records whose share for finding levels is unspent, and the times of those not at hand.
        self._waiting: dict[int, Floats] = {}
        self._unseen = unspent_times(blocks, not_before)[: None if self.coding.scheme.drifts else 0]
        if earlier:
            self._recall(np.array(list(earlier._waiting), np.int64), earlier._stacked())

    @property
    def lacks_a_start(self) -> bool:
        """Whether the next change would have no true value to be measured from."""
        return self.coding.scheme.changes and not len(self._times)

    def since(self, cursor: int) -> list[Block]:
        """Draws that hold every row past the cursor, or none if the tape starts too late."""
        blocks = []
        for before, block in reversed(self.recent):
            blocks.append(block)
            if before <= cursor:
                return blocks
        return []

    def marks(self, series: Series, source: Source) -> Flags:
        """The cells that hold a customary mark for no value, such as -999, far from the levels."""
        bounds = self.coding.sets[self.coding.current].bounds
        if self.coding.scheme.changes:  # its levels are of steps from the latest true values
            known = self._values if len(self._values) else np.full((1, len(bounds)), np.nan)
            bounds = bounds + np.nan_to_num([np.fmin.reduce(known), np.fmax.reduce(known)]).T
        return far_marks(series.values, bounds[:, 0], bounds[:, 1], source)

    def continued(self, series: Series, withdrawn: Spans) -> Series:
        """These rows after the latest true ones, with text as places among public categories."""
        if self.coding.text:
            series = replace(series, values=self.coding.records(series), categories={})
        times, first = np.unique(np.r_[self._times, series.times], return_index=True)
        kept = ~withdrawn.hold(times)  # or the listing's count would tell of each as it came
        values = np.vstack([self._values, series.values])[first[kept]]
        return replace(series, times=times[kept], values=values)

    def waiting(self, series: Series, records: Floats, new_rows: int, withdrawn: Spans) -> Floats:
        """The unspent records, if with so many new ones they fill a window. Otherwise none."""
        self._recall(series.times, records)
        if len(self._waiting) + new_rows < self.coding.window:
            return records[:0]
        self._waiting = {time: row for time, row in self._waiting.items() if time not in withdrawn}
        return self._stacked()

    def advance(self, series: Series, block: Block, records: Floats, window: Block) -> None:
        """Take in a stored draw of these records, and the window that it ended, if it did."""
        self.recent.append((self.newest, block))
        self.newest, self.rows = int(block["times"][-1]), self.rows + len(records)
        self.remember(series)
        if window:
            self.coding = self.coding.after(window)
            self._waiting, self._unseen = {}, self._unseen[:0]
        elif self.coding.scheme.drifts:
            self._waiting.update(zip(block["times"].tolist(), records, strict=True))

    def remember(self, series: Series) -> None:
        drawn = np.flatnonzero(series.times <= self.newest)[-_ROWS_IN_SKETCH:]
        self._times, self._values = series.times[drawn], series.values[drawn]

    def _recall(self, times: Times, records: Floats) -> None:
        if len(self._unseen):
            found = np.isin(times, self._unseen)
            self._waiting.update(zip(times[found].tolist(), records[found], strict=True))
            self._unseen = np.setdiff1d(self._unseen, times)

    def _stacked(self) -> Floats:
        return np.array(list(self._waiting.values())).reshape(-1, len(self.coding.columns))


def prints(series: Series, new_rows: int) -> tuple[Hashes, Hashes]:
    """The latest rows' fingerprints, and a few by which a copy of any long stretch is known."""
    rows = np.arange(len(series.times))[-(new_rows + _ROWS_IN_SKETCH) :]
    found = [
        fingerprints(series.times[part], column, part >= len(series.times) - new_rows)
        for part in np.array_split(rows, max(len(rows) // _ROWS_IN_SKETCH, 1))
        for column in series.values[part].T
    ]
    few = np.concatenate([each[:_PRINTS_PER_COLUMN] for each in found])
    return np.unique(np.concatenate(found)), few
