"""Serving a column listing from its stored codes."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from peer import ladder
from peer.base import limits
from peer.base.errors import StorageError
from peer.kinds.columns import wire
from peer.kinds.selling import Blocks
from peer.privacy import response
from peer.protocol.refusal import RefusalError
from peer.v1 import columns_pb2, envelope_pb2
from peer.v1 import market_pb2 as pb
from peer.valuation.columns.codes import Cells

BLOCK_VERSION = 1
_CHUNK_OVERHEAD_BYTES = 1_024


class ColumnStock:
    """Serves stored codes. It never sees a true value, and draws nothing.

    Cells in a `withdrawn` range of times, from its start up to its end, are served as empty.
    """

    def __init__(
        self, blocks: Blocks, preview_rung: float, withdrawn: Sequence[tuple[int, int]] = ()
    ) -> None:
        check_versions(blocks)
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


def check_versions(blocks: Blocks) -> None:
    if any(block["version"] != BLOCK_VERSION for block in blocks):
        raise StorageError("this listing was drawn by a newer peermarket; upgrade to serve it")
