"""Column listings on the seller's side: the one draw, and serving it.

A block holds `version`, `times` and `codes` [rung, row, column]. The first also holds `names`,
`step` and each column's `cuts`, `centres` and `shares`.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from peer import ladder
from peer.base import clock, limits, progress
from peer.base.errors import InputError
from peer.data.series import Series, in_phase, read_series
from peer.home.settings import SellerSettings
from peer.kinds.columns.arrivals import check_rows
from peer.kinds.columns.fingerprints import fingerprints
from peer.kinds.columns.stock import (
    BLOCK_VERSION,
    check_versions,
)
from peer.kinds.selling import Block, Blocks
from peer.privacy import levels, response
from peer.valuation.columns.codes import Codebook

_ROWS_AT_ONCE = 2**17

_bell_curve = cache(levels.bell_curve)


class ColumnDraft:
    """The rows of a series that no earlier block has drawn, from `not_before` on.

    The series is read from the listing's file unless one is given.
    """

    def __init__(
        self,
        settings: SellerSettings,
        top_rung: float,
        blocks: Blocks,
        series: Series | None = None,
        not_before: int | None = None,
    ) -> None:
        check_versions(blocks)
        series = series or read_series(
            settings, settings.columns, issued=settings.issued, ahead=settings.ahead
        )
        self._top_rung = top_rung
        self._preview_rung = min(settings.preview_rung, top_rung)
        self._first = blocks[0] if blocks else None
        drawn = np.concatenate([series.times[:0], *(block["times"] for block in blocks)])
        if self._first is not None:
            phase = int(self._first["step"]), int(drawn[0])
            times, rows = in_phase(series.times, *phase)
            series = replace(series, times=times, values=series.values[rows])
            drawn = in_phase(drawn, *phase)[0]
        self._series = series
        new = ~np.isin(series.times, drawn, assume_unique=True)
        skipped = new & (not_before is not None and series.times < not_before)
        self.skipped_records = int(skipped.sum())
        self._new = new ^ skipped
        self._times, self._values = series.times[self._new], series.values[self._new]
        self._history_rows = len(blocks[0]["times"] if blocks else self._times)
        if len(drawn) + len(self._times) > limits.MAX_SERIES_ROWS:
            raise InputError(
                f"a listing holds at most {limits.MAX_SERIES_ROWS:,} rows; "
                "publish the later rows as another listing"
            )
        if settings.live:  # a mistyped year would leave no later row for the daemon to draw
            past = max(int(series.times.searchsorted(clock.now())), 1)
            ahead = series.times[past:], series.values[past:]
            check_rows(ahead, int(series.times[past - 1]), series.step)
        if self._first is None:
            _check_history(series.names, self._values)
        elif _folded(self._first["names"].tolist()) != _folded(list(series.names)):
            raise InputError(
                f"{settings.name} was drawn from the columns {self._first['names'].tolist()}, "
                f"but now reads {list(series.names)}; restore them"
            )

    @property
    def new_records(self) -> int:
        return len(self._times)

    def summary(self) -> dict[str, str]:
        lines = self._series.summary()
        if drawn := len(self._series.times) - self.new_records - self.skipped_records:
            lines["Already drawn"] = f"{drawn:,} of these rows, which stay as they were drawn"
        if self.skipped_records:
            lines["Skipped"] = f"{self.skipped_records:,} rows that may have been drawn before"
        lines["Public"] = (
            "to trusted peers: the column names, every row's time, which cells are empty, and "
            "a noisy outline of each column's distribution. About one row in eight of the first "
            "draw is shown free, as the preview"
        )
        for title, rung in (("cap", self._top_rung), ("preview", self._preview_rung)):
            if rung:
                lines[f"At the {title}, ε = {ladder.label(rung)}"] = self._meaning(rung)
        lines["Not hidden"] = (
            "ε protects each row by itself. Averages, seasons and slow trends show through"
        )
        return lines

    def fingerprints(self) -> NDArray[np.uint64]:
        return np.concatenate([fingerprints(column, self._new) for column in self._series.values.T])

    def draw(self) -> Block:
        block = {"version": np.array(BLOCK_VERSION), "times": self._times}
        rungs = len(ladder.rungs_up_to(self._top_rung))
        codes = np.empty((rungs, *self._values.shape), np.uint8)
        with progress.bar("Drawing noise", total=self.new_records) as advance:
            if self._first is None:
                block |= self._find_levels()
            cuts = (self._first or block)["cuts"]
            for start in range(0, self.new_records, _ROWS_AT_ONCE):
                rows = slice(start, start + _ROWS_AT_ONCE)
                true = np.column_stack(list(map(levels.quantise, self._values[rows].T, cuts)))
                codes[:, rows] = response.separate_noise(self._history_rows, true.shape[1]).respond(
                    true, self._top_rung
                )
                advance(len(true))
        return {**block, "codes": codes}

    def _find_levels(self) -> Block:
        columns = len(self._series.names)
        epsilon = response.level_cost(self._history_rows, columns) / columns
        found = [levels.find_levels(column, epsilon) for column in self._values.T]
        return {
            "names": np.array(self._series.names),
            "step": np.array(self._series.step),
            "calendar": np.array(self._series.spacing),
            "cuts": np.array([column.cuts for column in found]),
            "centres": np.array([column.centres for column in found]),
            "shares": np.array([column.shares for column in found]),
        }

    def _meaning(self, rung: float) -> str:
        channel = response.separate_noise(self._history_rows, len(self._series.names)).channels[
            rung
        ]
        bell = _bell_curve()
        book = Codebook(bell.centres[None], bell.shares[None], channel.levels, float(channel.keep))
        kept = book.kept[0] * book.deviation[0] ** 2
        return (
            f"each value becomes one of {channel.levels} levels, and its true level is released "
            f"{channel.truthful:.0%} of the time (a blind guess gets {1 / channel.levels:.0%}). "
            f"A bell-shaped column keeps about {kept:.0%} of its variance as signal"
        )


def _check_history(names: Sequence[str], values: NDArray[np.float64]) -> None:
    """Refuse what cannot be drawn well. Only public facts decide: names and empty cells."""
    if len(names) > limits.MAX_COLUMNS:
        raise InputError(f"a listing holds at most {limits.MAX_COLUMNS} columns; name fewer")
    if len(set(names)) < len(names):
        raise InputError("two of the columns for sale have one name; rename one in the file")
    needed = levels.FEWEST_VALUES * len(names)
    for name, count in zip(names, (~np.isnan(values)).sum(axis=0), strict=True):
        if count < needed:
            raise InputError(
                f"column {name!r} has {count:,} values, too few to find its levels in private; "
                f"publish once it has {needed:,} ({levels.FEWEST_VALUES} for each column listed)"
            )


def _folded(names: list[str]) -> list[str]:
    return [name.casefold() for name in names]
