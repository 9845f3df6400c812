"""Which rows a preview shows. The rule uses absolute time, so that sellers' previews line up."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from peer.base.limits import MICROS_PER_SECOND

RUNS_PER_CYCLE = 8
_UNITS_PER_RUN = 16
_UNITS = tuple(seconds * MICROS_PER_SECOND for seconds in (1, 60, 3_600, 86_400))
_FEWEST_UNITS = 2_048
_UNTHINNED_ROWS = 524_288
_MOST_ROWS = 262_144
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Runs:
    """Time cut into runs, of which one in each cycle of eight is shown."""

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
