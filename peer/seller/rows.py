"""A row listing: read and noised once by a draft, then served by a stock."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer import ladder, limits, progress
from peer.errors import InputError, StorageError
from peer.privacy.classes import SELECTION_BUDGET, pooled, supported
from peer.privacy.frame import FRAME_BUDGET, Frame, estimate_frame
from peer.privacy.gaussian import DELTA, budget
from peer.privacy.moments import draw_rungs, noise_levels, split, symmetric, to_means
from peer.privacy.persons import pilot_rows, slots_filled
from peer.privacy.sums import Sums
from peer.seller.row_classes import PublicClasses, in_full
from peer.seller.stock import Block, Blocks
from peer.settings import SellerSettings
from peer.v1 import envelope_pb2, rows_pb2
from peer.v1 import market_pb2 as pb
from peer.wire.arrays import pack, unpack
from peer.wire.refusal import RefusalError
from peer.wire.rows import MAX_TARGET, UNLABELLED, Description, space_mismatch, to_chunks

_VERSION = 2
_EVERY_NAME_VERSION = 1  # its blocks hold every class name of their file
_PILOT_ROWS = 2**15
_PILOT_VALUES = 2**26
_FEW_ROWS = 1_000
_PANEL = 128
_NEGLIGIBLE = 1e-12


class RowDraft:
    """A row listing is frozen whole: once it has a block, its file is never read again."""

    def __init__(self, settings: SellerSettings, top_rung: float, blocks: Blocks) -> None:
        self._settings, self._top_rung = settings, top_rung
        self._records, self._hashes = 0, np.empty(0, np.uint64)
        self._blocks = blocks
        if blocks:
            return
        # A daemon that only serves has no use for the readers.
        from peer.seller import indexing

        self._file = file = indexing.open_listing(settings)
        if max(map(len, (file.space or "", *(file.classes or ())))) > limits.MAX_TEXT_CHARS:
            raise InputError(
                f"{settings.data} names a space or class in over {limits.MAX_TEXT_CHARS:,} "
                "characters; shorten it"
            )
        declared = settings.target_range
        if declared and not (
            file.has_target and -MAX_TARGET <= declared[0] < declared[1] <= MAX_TARGET
        ):
            raise InputError("`target_range` is [low, high] for a numeric `target`; correct it")
        if settings.rows_per_person > 1 and file.persons is None:
            raise InputError("`rows_per_person` needs `person`; name the column of persons")
        self._records = file.rows if file.persons is None else int(file.persons.max()) + 1
        most = min(_PILOT_ROWS, _PILOT_VALUES // file.dimension)
        picked = pilot_rows(file.rows, file.persons, most)
        self._hashes, self._pilot = indexing.scan(file, picked, settings.scheduler)
        self._pilot_targets = file.y[picked] if file.has_target and file.y is not None else None
        slots = settings.rows_per_person
        self._filled = None if file.persons is None else slots_filled(file.persons, slots)
        named = file.classes or settings.classes
        self._public = public = PublicClasses(settings, file, self._filled) if named else None
        self._classes: tuple[str, ...] = public.listed if public else ()
        self.y: NDArray[Any] | None = public.y if public else file.y

    @property
    def new_records(self) -> int:
        return self._records

    def fingerprints(self) -> NDArray[np.uint64]:
        return self._hashes

    def summary(self) -> dict[str, str]:
        if not self.new_records:
            lines = {"Rows": "already published; a row listing does not follow edits to its file"}
            if len(self._blocks[0]["classes"]):
                lines["Public class names"] = in_full(_shown_classes(self._blocks[0])[0])
            return lines
        file, top = self._file, self._top_rung
        preview = min(self._settings.preview_rung, top)
        labelled = file.has_target or file.classes
        lines = file.summary()
        if file.has_target:
            lines["Target range"] = self._range_note()
        if self._public:
            lines |= self._public.summary()
        unit = "row" if file.persons is None else "person"
        if self._filled is not None:
            slots = self._settings.rows_per_person
            unused = np.count_nonzero(self._filled == 0)
            lines["Rows a person"] = (
                f"up to {slots:,}, which leaves out {unused:,} rows; every person counts equally"
            )
        return lines | {
            "Public": f"the number of {unit}s and of features, the space"
            + (", and the public class names above" if file.classes else ""),
            "Measured for free": "the rows' noised mean and covariance, without labels, "
            f"at ε = {ladder.label(preview)}",
            "For sale": f"those and their noised moments with the labels, at ε up to "
            f"{ladder.label(top)}; never a row"
            if labelled
            else "nothing, since the rows have no labels",
            "Privacy": f"ε = {ladder.label(top)}, δ = {DELTA:g} for each {unit}, for all buyers "
            f"together. Asked which of two {unit}s is in the file, someone who knows all the "
            f"others guesses right at most {_best_guess(top):.0%} of the time; a coin gets 50%."
            + " If a person can have several rows, set `person`."
            * (file.persons is None),
        }

    def _range_note(self) -> str:
        if declared := self._settings.target_range:
            return f"clipped to {declared[0]:g} to {declared[1]:g}, which buyers are told"
        note = "estimated privately, within the ε below"
        if self._records < _FEW_ROWS:
            note += "; with so few rows it may miss, so set `target_range` if bounds are public"
        return note

    def index(self) -> tuple[Frame, Sums]:
        """A fresh private frame, and the true sums within it."""
        from peer.seller.indexing import sum_all

        file, settings = self._file, self._settings
        left = FRAME_BUDGET - (SELECTION_BUDGET if self._public and not settings.classes else 0)
        frame = estimate_frame(self._pilot, self._pilot_targets, settings.target_range, left)
        classes = len(self._classes)
        return frame, sum_all(file, frame, self.y, classes, self._filled, settings.scheduler)

    def draw(self) -> Block:
        space, group = self._file.space or "", self._settings.rows_per_person
        return draw_block(*self.index(), self._top_rung, space, self._classes, group)


def draw_block(
    frame: Frame, sums: Sums, top_rung: float, space: str, classes: Sequence[str], group: int = 1
) -> Block:
    """Noise true sums, in which each person has `group` rows, into all that a listing stores."""
    block: dict[str, NDArray[Any]] = {
        "version": np.array(_VERSION),
        "rows": np.array(sums.rows // group),
        "space": np.array(space),
        "classes": np.array(classes, dtype=str),
        "centre": frame.centre,
        "radius": np.array(frame.radius),
        "target_range": np.array(frame.target_range or ()),
    }
    with progress.bar("Adding noise", total=len(ladder.rungs_up_to(top_rung))) as advance:
        for rung, noised in draw_rungs(sums, top_rung, group):
            block[_key(rung)] = to_means(noised, frame, sums.rows).astype(np.float32)
            advance(1)
    return block


class RowStock:
    def __init__(self, blocks: Blocks, preview_rung: float) -> None:
        self._block = block = blocks[0]
        if int(block["version"]) > _VERSION:
            raise StorageError("this row listing was stored by a newer version; upgrade peermarket")
        ends = block["target_range"].tolist()
        frame = Frame(block["centre"], float(block["radius"]), tuple(ends) or None)
        classes, self._kept = _shown_classes(block)
        self.description = Description(
            int(block["rows"]), frame, str(block["space"]), classes, bool(ends)
        )
        dimension = len(frame.centre)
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
        stored, listing = self._block[_key(rung)], self.description
        if self._kept is None:
            return stored
        return pooled(stored, listing.dimension, self._kept, listing.noise(rung))

    def describe(self) -> pb.Listing:
        return self.description.to_listing()

    def measure(self, query: pb.Query) -> pb.MeasurementResponse:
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

    def chunks(self, epsilon: float, rows: int) -> Iterator[pb.Chunk]:
        return to_chunks(self.values(epsilon), self.description.frame)


def _shown_classes(block: Block) -> tuple[tuple[str, ...], NDArray[np.bool_] | None]:
    """The classes that peers see and, if some stored ones are hidden, which ones are kept."""
    names, rows = block["classes"], int(block["rows"])
    if int(block["version"]) == _EVERY_NAME_VERSION and len(names):
        top = max(rung for rung in ladder.LADDER if _key(rung) in set(block))
        noise = noise_levels(top, rows, float(block["radius"]))
        kept = supported(block[_key(top)][-len(names) :], rows, noise)
        if not kept.all():
            return ((*names[kept].tolist(), UNLABELLED) if kept.any() else ()), kept
    return tuple(names.tolist()), None


def _key(rung: float) -> str:
    return f"rung_{ladder.LADDER.index(rung)}"


def _best_guess(rung: float) -> float:
    """The accuracy of the best test between two neighbouring files, rounded up."""
    return math.ceil(50 * math.erfc(-math.sqrt(budget(rung) / 8))) / 100
