"""Serving a column listing from its stored codes."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from peer import ladder
from peer.base import limits
from peer.base.errors import StorageError
from peer.base.types import Keys, Places
from peer.kinds.columns import wire
from peer.kinds.selling import Blocks
from peer.privacy import response
from peer.protocol.refusal import RefusalError
from peer.protocol.scopes import NOTHING, Spans
from peer.v1 import columns_pb2, envelope_pb2
from peer.v1 import market_pb2 as pb
from peer.valuation.columns.codes import Cells

BLOCK_VERSION = 1
_CHUNK_OVERHEAD_BYTES = 1_024


class ColumnStock:
    """Serves stored codes. It never sees a true value, and draws nothing.

    Cells at `withdrawn` times are served as empty.
    """

    def __init__(
        self, blocks: Blocks, preview_rung: float, withdrawn: Spans = NOTHING, delay: int = 0
    ) -> None:
        check_versions(blocks)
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
            delay=self.delay * int(first["step"]),
            spacing=str(first.get("calendar", "")),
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
        row_bytes = self.keys.itemsize + len(self.blocks[0]["names"])
        size = (limits.MAX_CHUNK_BYTES - _CHUNK_OVERHEAD_BYTES) // row_bytes
        for start in range(0, len(places), size):
            part = self._cells_at(epsilon, places[start : start + size])
            yield pb.Chunk(columns=columns_pb2.ColumnChunk(cells=wire.pack_cells(part)))

    @cached_property
    def _preview(self) -> columns_pb2.ColumnMeasurement:
        history = self.cells(self.preview_rung, self.description.history_rows)
        rows = self.description.runs.preview_rows(history.times)
        shown = Cells(history.times[rows], history.codes[rows])
        return columns_pb2.ColumnMeasurement(cells=wire.pack_cells(shown))

    def cells(self, rung: float, rows: int = limits.MAX_SERIES_ROWS) -> Cells:
        """The first `rows` rows published, at a rung."""
        return self._cells_at(rung, np.arange(min(rows, len(self.keys))))

    def _cells_at(self, rung: float, places: Places) -> Cells:
        index = ladder.LADDER.index(rung)
        if index >= len(self.blocks[0]["codes"]):
            raise RefusalError(envelope_pb2.REASON_NOT_FOR_SALE, "not for sale at this ε")
        codes = np.empty((len(places), self.blocks[0]["codes"].shape[2]), np.uint8)
        start = 0
        for block in self.blocks:
            within = (start <= places) & (places < start + len(block["times"]))
            codes[within] = block["codes"][index, places[within] - start]
            start += len(block["times"])
        times = self.keys[places]
        if self.withdrawn:
            codes[self.withdrawn.hold(times)] = response.EMPTY
        return Cells(times, codes)


def check_versions(blocks: Blocks) -> None:
    if any(block["version"] != BLOCK_VERSION for block in blocks):
        raise StorageError("this listing was drawn by a newer peermarket; upgrade to serve it")
