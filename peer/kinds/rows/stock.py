"""Serving a row listing from its stored moments."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from peer import ladder
from peer.base import limits
from peer.base.errors import InputError, StorageError
from peer.base.types import Places
from peer.kinds.rows.wire import UNLABELLED, RowDescription, TableTerms, space_mismatch, to_chunks
from peer.kinds.selling import Block, Blocks
from peer.privacy.classes import pooled, supported
from peer.privacy.frame import Frame
from peer.privacy.moments import covers_schema, noise_levels, split, symmetric
from peer.protocol.arrays import pack, unpack
from peer.protocol.refusal import RefusalError
from peer.v1 import envelope_pb2, rows_pb2
from peer.v1 import market_pb2 as pb

BLOCK_VERSION = 3
_EVERY_NAME_VERSION = 1  # its blocks hold every class name of their file
_PANEL = 128
_NEGLIGIBLE = 1e-12


class RowStock:
    keys = np.zeros(1, np.int64)  # moments cannot be taken apart

    def __init__(self, blocks: Blocks, preview_rung: float) -> None:
        self._block = block = blocks[0]
        if int(block["version"]) > BLOCK_VERSION:
            raise StorageError("this row listing was stored by a newer version; upgrade peermarket")
        ends = block["target_range"].tolist()
        frame = Frame(block["centre"], float(block["radius"]), tuple(ends) or None)
        classes, self._kept = shown_classes(block)
        table = table_terms(block)
        if table and not covers_schema(preview_rung, table.schema_budget):
            raise InputError(
                "a table's knots and categories go with its preview, and need ε = "
                f"{ladder.label(table.least_rung)}; raise `preview_epsilon` to that, or withdraw it"
            )
        self.description = RowDescription(
            int(block["rows"]), frame, str(block["space"]), classes, bool(ends), table
        )
        self._previewed, dimension = bool(preview_rung), len(frame.centre)
        if not self._previewed:
            return
        offset, triangle, *_ = split(self.values(preview_rung), dimension)
        self._offset = offset.copy()
        # The second moment is H + Hᵀ for a triangular H, so a query can skip H's empty half.
        half = np.triu(symmetric(triangle, dimension))
        half[np.diag_indices(dimension)] /= 2
        self._panels = [
            half[: start + _PANEL, start : start + _PANEL].copy()
            for start in range(0, dimension, _PANEL)
        ]

    def values(self, rung: float) -> NDArray[np.float32]:
        stored, listing = self._block[rung_key(rung)], self.description
        if self._kept is None:
            return stored
        return pooled(stored, listing.dimension, self._kept, listing.noise(rung))

    def describe(self) -> pb.Listing:
        return self.description.to_listing()

    def measure(self, query: pb.Query) -> pb.MeasurementResponse:
        if not self._previewed:
            raise RefusalError(envelope_pb2.REASON_MISMATCH, "the listing has no preview")
        directions = self._directions(query)
        left = np.hstack([directions[:, : len(panel)] @ panel for panel in self._panels])
        half = left @ directions.T
        answer = rows_pb2.RowMeasurement(
            offset=pack(directions @ self._offset, np.float32),
            second=pack(half + half.T, np.float32),
        )
        return pb.MeasurementResponse(rows=answer)

    def _directions(self, query: pb.Query) -> NDArray[np.float32]:
        """A query's directions, or its refusal."""
        if query.WhichOneof("kind") != "rows":
            raise RefusalError(envelope_pb2.REASON_MISMATCH, "the listing holds rows, not columns")
        shape = query.rows.directions.shape
        if len(shape) == 2 and shape[0] > limits.MAX_DIRECTIONS:
            raise RefusalError(
                envelope_pb2.REASON_TOO_LARGE,
                f"the query has {shape[0]:,} directions; ask for at most {limits.MAX_DIRECTIONS}",
            )
        directions = unpack(query.rows.directions, np.float32, (None, None), "the query")
        listed = self.description.dimension, self.description.space
        if reason := space_mismatch((shape[1], query.rows.space), listed):
            raise RefusalError(envelope_pb2.REASON_MISMATCH, reason)
        sizes = np.abs(directions)
        if not len(directions) or sizes.max() > 1:
            raise RefusalError(
                envelope_pb2.REASON_MALFORMED,
                "the query needs one or more directions with entries from -1 to 1; scale them",
            )
        # Products that underflow are up to a hundred times slower.
        return directions * (sizes >= _NEGLIGIBLE) if sizes.min() < _NEGLIGIBLE else directions

    def chunks(self, epsilon: float, places: Places) -> Iterator[pb.Chunk]:
        return to_chunks(self.values(epsilon), self.description.frame)


def table_terms(block: Block) -> TableTerms | None:
    if "table" not in block:
        return None
    return TableTerms.from_wire(rows_pb2.TableListing.FromString(block["table"].tobytes()))


def shown_classes(block: Block) -> tuple[tuple[str, ...], NDArray[np.bool_] | None]:
    """The classes that peers see and, if some stored ones are hidden, which ones are kept."""
    names, rows = block["classes"], int(block["rows"])
    if int(block["version"]) == _EVERY_NAME_VERSION and len(names):
        top = max(rung for rung in ladder.LADDER if rung_key(rung) in set(block))
        noise = noise_levels(top, rows, float(block["radius"]))
        kept = supported(block[rung_key(top)][-len(names) :], rows, noise)
        if not kept.all():
            return ((*names[kept].tolist(), UNLABELLED) if kept.any() else ()), kept
    return tuple(names.tolist()), None


def rung_key(rung: float) -> str:
    return f"rung_{ladder.LADDER.index(rung)}"
