"""Column listings on the seller's side: the one draw, and serving it.

A block holds `version`, `times` and `codes` [rung, row, column]. The first also holds `names`,
`step` and each column's `cuts`, `centres` and `shares`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray

from peer import clock, ladder, limits, progress
from peer.data.series import Series, in_phase, read_series
from peer.errors import InputError, StorageError
from peer.privacy import levels, response
from peer.seller.column_prints import fingerprints
from peer.seller.stock import Block, Blocks
from peer.settings import SellerSettings
from peer.v1 import columns_pb2, envelope_pb2
from peer.v1 import market_pb2 as pb
from peer.valuation.columns.codes import Cells, Codebook
from peer.wire import columns as wire
from peer.wire import live
from peer.wire.refusal import RefusalError

_VERSION = 1
_ROWS_AT_ONCE = 2**17
_CHUNK_OVERHEAD_BYTES = 1_024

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
        _check_versions(blocks)
        series = series or read_series(settings, settings.columns)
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
            live.check_rows(ahead, int(series.times[past - 1]), series.step)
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
            lines[f"At the {title}, ε = {ladder.label(rung)}"] = self._meaning(rung)
        lines["Not hidden"] = (
            "ε protects each row by itself. Averages, seasons and slow trends show through"
        )
        return lines

    def fingerprints(self) -> NDArray[np.uint64]:
        return np.concatenate([fingerprints(column, self._new) for column in self._series.values.T])

    def draw(self) -> Block:
        block = {"version": np.array(_VERSION), "times": self._times}
        rungs = len(ladder.rungs_up_to(self._top_rung))
        codes = np.empty((rungs, *self._values.shape), np.uint8)
        with progress.bar("Drawing noise", total=self.new_records) as advance:
            if self._first is None:
                block |= self._find_levels()
            cuts = (self._first or block)["cuts"]
            for start in range(0, self.new_records, _ROWS_AT_ONCE):
                rows = slice(start, start + _ROWS_AT_ONCE)
                true = np.column_stack(list(map(levels.quantise, self._values[rows].T, cuts)))
                codes[:, rows] = response.respond(true, self._history_rows, self._top_rung)
                advance(len(true))
        return {**block, "codes": codes}

    def _find_levels(self) -> Block:
        columns = len(self._series.names)
        epsilon = response.level_cost(self._history_rows, columns) / columns
        found = [levels.find_levels(column, epsilon) for column in self._values.T]
        return {
            "names": np.array(self._series.names),
            "step": np.array(self._series.step),
            "cuts": np.array([column.cuts for column in found]),
            "centres": np.array([column.centres for column in found]),
            "shares": np.array([column.shares for column in found]),
        }

    def _meaning(self, rung: float) -> str:
        channel = response.channels(self._history_rows, len(self._series.names))[rung]
        bell = _bell_curve()
        book = Codebook(bell.centres[None], bell.shares[None], channel.levels, float(channel.keep))
        kept = book.kept[0] * book.deviation[0] ** 2
        return (
            f"each value becomes one of {channel.levels} levels, and its true level is released "
            f"{channel.truthful:.0%} of the time (a blind guess gets {1 / channel.levels:.0%}). "
            f"A bell-shaped column keeps about {kept:.0%} of its variance as signal"
        )


class ColumnStock:
    """Serves stored codes. It never sees a true value, and draws nothing.

    Cells in a `withdrawn` range of times, from its start up to its end, are served as empty.
    """

    def __init__(
        self, blocks: Blocks, preview_rung: float, withdrawn: Sequence[tuple[int, int]] = ()
    ) -> None:
        _check_versions(blocks)
        self.blocks = tuple(blocks)
        self.preview_rung = preview_rung
        self.withdrawn = tuple(withdrawn)

    @cached_property
    def description(self) -> wire.Description:
        first, lowest = self.blocks[0], self.cells(ladder.LADDER[0])
        return wire.Description(
            names=tuple(first["names"].tolist()),
            rows=len(lowest.times),
            history_rows=len(first["times"]),
            step=int(first["step"]),
            first_time=int(lowest.times.min()),
            last_time=int(lowest.times.max()),
            filled=(lowest.codes != response.EMPTY).sum(axis=0),
            centres=first["centres"],
            shares=first["shares"],
        )

    def describe(self) -> pb.Listing:
        return wire.pack_description(self.description)

    def measure(self, query: pb.Query) -> pb.MeasurementResponse:
        if not query.HasField("columns"):
            raise RefusalError(
                envelope_pb2.REASON_MISMATCH, "this listing holds columns; send a column query"
            )
        return pb.MeasurementResponse(columns=self._preview)

    def chunks(self, epsilon: float, rows: int) -> Iterator[pb.Chunk]:
        cells = self.cells(epsilon, rows)
        row_bytes = cells.times.itemsize + cells.codes.shape[1]
        size = (limits.MAX_CHUNK_BYTES - _CHUNK_OVERHEAD_BYTES) // row_bytes
        for start in range(0, len(cells.times), size):
            part = Cells(cells.times[start : start + size], cells.codes[start : start + size])
            yield pb.Chunk(columns=columns_pb2.ColumnChunk(cells=wire.pack_cells(part)))

    @cached_property
    def _preview(self) -> columns_pb2.ColumnMeasurement:
        history = self.cells(self.preview_rung, self.description.history_rows)
        rows = self.description.runs.preview_rows(history.times)
        shown = Cells(history.times[rows], history.codes[rows])
        return columns_pb2.ColumnMeasurement(cells=wire.pack_cells(shown))

    def cells(self, rung: float, rows: int = limits.MAX_SERIES_ROWS) -> Cells:
        """The first `rows` rows published, at a rung."""
        index = ladder.LADDER.index(rung)
        times, codes = [], []
        for block in self.blocks:
            if index >= len(block["codes"]):
                raise RefusalError(envelope_pb2.REASON_NOT_FOR_SALE, "not for sale at this ε")
            times.append(block["times"][:rows])
            codes.append(block["codes"][index, :rows])
            rows -= len(times[-1])
            if not rows:
                break
        if len(times) == 1 and not self.withdrawn:  # deliveries then share one history's memory
            return Cells(times[0], codes[0])
        cells = Cells(np.concatenate(times), np.concatenate(codes))
        for start, end in self.withdrawn:
            cells.codes[(start <= cells.times) & (cells.times < end)] = response.EMPTY
        return cells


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


def _check_versions(blocks: Blocks) -> None:
    if any(block["version"] != _VERSION for block in blocks):
        raise StorageError("this listing was drawn by a newer peermarket; upgrade to serve it")


def _folded(names: list[str]) -> list[str]:
    return [name.casefold() for name in names]
