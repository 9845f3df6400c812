"""Serving a column listing from its stored codes."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from peer import ladder
from peer.base import limits
from peer.base.calendar import Gate
from peer.base.types import Keys, Places, Times
from peer.kinds.columns import wire
from peer.kinds.columns.codes import Cells
from peer.kinds.columns.coding import Coding
from peer.kinds.selling import Blocks
from peer.privacy import response
from peer.protocol.envelope import RefusalError
from peer.protocol.scopes import NOTHING, Spans
from peer.v1 import columns_pb2, envelope_pb2
from peer.v1 import market_pb2 as pb

_CHUNK_OVERHEAD_BYTES = 1_024


class ColumnStock:
    """Serves stored codes. It never sees a true value, and draws nothing.

    Rows at `withdrawn` times are still counted, so they are served as empty, at made-up times.
    `delay` is in steps, and negative for values that are known ahead. Or it is their gate.
    """

    def __init__(
        self, blocks: Blocks, preview_rung: float, withdrawn: Spans = NOTHING, delay: int | Gate = 0
    ) -> None:
        self.blocks = tuple(blocks)
        self.preview_rung = preview_rung
        self.withdrawn = withdrawn
        self.delay = delay

    @cached_property
    def keys(self) -> Keys:
        times = [block["times"] for block in self.blocks]
        return np.concatenate(times) if len(times) > 1 else times[0]

    @cached_property
    def description(self) -> wire.Description:
        coding, times = Coding.load(self.blocks), self._shown_times
        lowest = self.cells_at(ladder.LADDER[0], np.arange(len(times))).codes
        (centres, shares), *later = coding.tables()
        gate, steps = (self.delay, 0) if isinstance(self.delay, Gate) else (None, self.delay)
        return wire.Description(
            names=coding.names,
            rows=len(times),
            history_rows=coding.history_rows,
            step=coding.calendar.step,
            first_time=int(times.min()),
            last_time=int(times.max()),
            filled=(lowest != response.EMPTY).sum(axis=0),
            centres=centres,
            shares=shares,
            delay=-gate.leads[0] if gate else steps * coding.calendar.step,
            gate=gate,
            spacing=coding.calendar.spelt(),
            scheme=coding.scheme,
            later=tuple(later),
        )

    def describe(self) -> pb.Listing:
        return wire.pack_description(self.description)

    def measure(self, query: pb.Query) -> pb.MeasurementResponse:
        if not query.HasField("columns"):
            raise RefusalError(
                envelope_pb2.REASON_MISMATCH, "this listing holds columns; send a column query"
            )
        return pb.MeasurementResponse(columns=self._preview)

    def chunks(self, epsilon: float, places: Places) -> Iterator[pb.Chunk]:
        row_bytes = self.keys.itemsize + 2 * len(self.blocks[0]["names"])
        size = (limits.MAX_CHUNK_BYTES - _CHUNK_OVERHEAD_BYTES) // row_bytes
        for start in range(0, len(places), size):
            part = self.cells_at(epsilon, places[start : start + size])
            yield pb.Chunk(columns=columns_pb2.ColumnChunk(cells=wire.pack_cells(part)))

    @cached_property
    def _preview(self) -> columns_pb2.ColumnMeasurement:
        times, runs = self._shown_times[: self.description.history_rows], self.description.runs
        places = np.flatnonzero(runs.shown(runs.index(times)))
        places = places[np.argsort(times[places], kind="stable")]
        shown = self.cells_at(self.preview_rung, places[runs.preview_rows(times[places])])
        return columns_pb2.ColumnMeasurement(cells=wire.pack_cells(shown))

    def cells_at(self, rung: float, places: Places) -> Cells:
        index = ladder.LADDER.index(rung)
        if index >= len(self.blocks[0]["codes"]):
            raise RefusalError(envelope_pb2.REASON_NOT_FOR_SALE, "not for sale at this ε")
        codes = np.empty((len(places), self.blocks[0]["codes"].shape[2]), np.uint8)
        # A live listing gains hundreds of blocks a year, so none may look at every place.
        starts = np.cumsum([0, *(len(block["times"]) for block in self.blocks)])
        order = np.argsort(places, kind="stable")
        parts = np.split(order, places[order].searchsorted(starts[1:-1]))
        for block, start, within in zip(self.blocks, starts[:-1], parts, strict=True):
            codes[within] = block["codes"][index, places[within] - start]
        if self.withdrawn:
            codes[self.withdrawn.hold(self.keys[places])] = response.EMPTY
        return Cells(self._shown_times[places], codes)

    @cached_property
    def _shown_times(self) -> Times:
        """A withdrawn range's rows follow each other from its start, whenever they truly were."""
        if not self.withdrawn:
            return self.keys
        times, step = self.keys.copy(), int(self.blocks[0]["step"])
        kept = times[~self.withdrawn.hold(times)]
        for start, end in self.withdrawn:
            rows = np.flatnonzero((start <= self.keys) & (self.keys < end))
            start, end = max(start, wire.YEAR_1), min(end, wire.YEAR_10000)
            gap = max(min(step, (end - start) // max(len(rows), 1)), 1)
            # A range with an open start keeps to its end, and so to the rest of the listing.
            is_first = not (kept < start).any() and end < wire.YEAR_10000
            times[rows] = (end - gap * len(rows) if is_first else start) + gap * np.arange(
                len(rows)
            )
        return times
