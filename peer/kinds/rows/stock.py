"""Serving a row listing from its stored moments."""

import math
from collections.abc import Iterator
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from peer import ladder
from peer.base import limits
from peer.base.errors import InputError, StorageError
from peer.base.types import Places
from peer.kinds.rows.wire import UNLABELLED, RowDescription, TableTerms, space_mismatch, to_chunks
from peer.kinds.selling import Block, Blocks, Draft
from peer.privacy.frame import Frame
from peer.privacy.mechanisms import DELTA
from peer.privacy.moments import Parts, covers_schema, noise_levels, split, symmetric
from peer.protocol.arrays import pack, unpack
from peer.protocol.envelope import RefusalError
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
        classes, self._kept = _shown_classes(block)
        table = None
        if "table" in block:
            table = TableTerms.from_wire(rows_pb2.TableListing.FromString(block["table"].tobytes()))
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
        return _pooled(stored, listing.dimension, self._kept, listing.noise(rung))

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


class FrozenDraft(Draft):
    """A row listing is drawn whole: once it has a block, its file is never read again."""

    def __init__(self, block: Block) -> None:
        self._block = block

    @property
    def new_records(self) -> int:
        return 0

    def summary(self) -> dict[str, str]:
        lines = {"Rows": "already published; a row listing does not follow edits to its file"}
        if len(self._block["classes"]):
            lines["Public class names"] = in_full(_shown_classes(self._block)[0])
        return lines

    def fingerprints(self) -> NDArray[np.uint64]:
        return np.empty(0, np.uint64)

    def draw(self) -> Block:
        return self._block


def in_full(names: tuple[str, ...]) -> str:
    return ", ".join(repr(name) for name in names if name != UNLABELLED) or "none"


def _shown_classes(block: Block) -> tuple[tuple[str, ...], NDArray[np.bool_] | None]:
    """The classes that peers see and, if some stored ones are hidden, which ones are kept."""
    names, rows = block["classes"], int(block["rows"])
    if int(block["version"]) == _EVERY_NAME_VERSION and len(names):
        top = max(rung for rung in ladder.LADDER if rung_key(rung) in set(block))
        noise = noise_levels(top, rows, float(block["radius"]))
        # One person's class reaches this noised share with a chance under δ.
        least = 1 / rows - noise.totals * NormalDist().inv_cdf(DELTA)
        kept = block[rung_key(top)][-len(names) :] > least
        if not kept.all():
            return ((*names[kept].tolist(), UNLABELLED) if kept.any() else ()), kept
    return tuple(names.tolist()), None


def _pooled(
    values: NDArray[np.float32], dimension: int, kept: NDArray[np.bool_], noise: Parts
) -> NDArray[np.float32]:
    """A rung with the `kept` classes, if there are any, and then one class for all other rows."""
    offset, triangle, cross, totals = split(values, dimension)
    if not kept.any():
        return np.concatenate([offset, triangle])
    cross, totals = cross.reshape(-1, dimension)[kept], totals[kept]
    # The others' sum would have more noise than a learner's audit allows one class. So the pool is
    # what the kept classes leave of the whole, shortened by the length that noise alone gives it.
    rest = offset - cross.sum(axis=0)
    by_noise = math.sqrt(dimension * (len(cross) * noise.cross**2 + noise.offset**2))
    rest *= 1 - by_noise / max(float(np.linalg.norm(rest)), by_noise)
    share = max(1 - float(totals.sum()), 0)
    parts = [offset, triangle, cross.ravel(), rest, totals, np.array([share])]
    return np.concatenate(parts, dtype=np.float32)


def rung_key(rung: float) -> str:
    return f"rung_{ladder.LADDER.index(rung)}"
