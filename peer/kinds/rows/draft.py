"""Reading a seller's rows, and noising their moments once."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer import ladder
from peer.base import limits, progress
from peer.base.errors import InputError
from peer.data import arrays
from peer.data.files import reading
from peer.data.formats import open_table
from peer.data.layout import quote
from peer.data.persons import fingerprints, owner_columns
from peer.data.rows import RowFile
from peer.data.shards import files_in
from peer.home.settings import SellerSettings
from peer.kinds.rows import indexing
from peer.kinds.rows.public import PublicClasses, open_table_listing
from peer.kinds.rows.stock import BLOCK_VERSION, rung_key
from peer.kinds.rows.wire import MAX_TARGET, TableTerms
from peer.kinds.selling import Block, Draft
from peer.privacy.discovery import SELECTION_BUDGET
from peer.privacy.frame import FRAME_BUDGET, Frame, estimate_frame
from peer.privacy.mechanisms import DELTA, budget
from peer.privacy.moments import draw_rungs, to_means
from peer.privacy.sums import Sums, pilot_rows, slots_filled

# The frame is estimated from a sample of at most so many rows, and values in all.
_PILOT_ROWS, _PILOT_VALUES = 2**15, 2**26
_FEW_ROWS = 1_000


class RowDraft(Draft):
    def __init__(self, settings: SellerSettings, top_rung: float) -> None:
        self._settings, self._top_rung = settings, top_rung
        self._preview_rung = min(settings.preview_rung, top_rung)
        if settings.scheduler and not settings.data.is_dir():
            raise InputError("`scheduler` is for a folder of Parquet shards; remove it")
        self._table = table = open_table_listing(settings, self._preview_rung)
        self._file = file = table.file if table else indexing.open_listing(settings)
        _check_settings(settings, file)
        _refuse_repeated_ids(settings)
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
        return len(self._file.person_ids) or self._file.rows

    @property
    def columns(self) -> list[str]:
        return [field.name for field in self._table.terms.schema.fields] if self._table else []

    def fingerprints(self) -> NDArray[np.uint64]:
        rows = self._table.fingerprints() if self._table else self._hashes
        return np.concatenate([rows, fingerprints(self._file.person_ids)])

    def summary(self) -> dict[str, str]:
        file, top, preview = self._file, self._top_rung, self._preview_rung
        labelled = file.has_target or file.classes
        lines = self._table.summary() if self._table else file.summary()
        shown = "the space"
        if self._table:
            shown = "the features' names, knots and categories, the name of the outcome"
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
            "Public": f"the number of {unit}s and of features, {shown}"
            + (", and the public class names above" if file.classes else ""),
            "Measured for free": "the rows' noised mean and covariance, without labels, "
            f"at ε = {ladder.label(preview)}"
            if preview
            else "nothing",
            "For sale": "the rows' noised mean, covariance and moments with the labels, at ε up to "
            f"{ladder.label(top)}; never a row"
            if labelled
            else "nothing, since the rows have no labels",
            "Privacy": f"ε = {ladder.label(top)}, δ = {DELTA:g} for each {unit}, for all learners "
            f"together. Asked which of two {unit}s is in the file, someone who knows all the "
            f"others guesses right at most {_best_guess(top):.0%} of the time; a coin gets 50%."
            + " If a person can have several rows, set `person`."
            * (file.persons is None),
        }

    def _range_note(self) -> str:
        if declared := self._settings.target_range:
            return f"clipped to {declared[0]:g} to {declared[1]:g}, which learners are told"
        note = "estimated privately, within the ε below"
        if self.new_records < _FEW_ROWS:
            note += "; with so few rows it may miss, so set `target_range` if bounds are public"
        return note

    def index(self) -> tuple[Frame, Sums]:
        """A fresh private frame, and the true sums within it."""
        file, settings = self._file, self._settings
        left = FRAME_BUDGET - (SELECTION_BUDGET if self._public and not settings.classes else 0)
        frame = estimate_frame(self._pilot, self._pilot_targets, settings.target_range, left)
        labels = self.y, len(self._classes)
        return frame, indexing.sum_all(file, frame, *labels, self._filled, settings.scheduler)

    def draw(self) -> Block:
        space, group = self._file.space or "", self._settings.rows_per_person
        table = self._table.terms if self._table else None
        return draw_block(*self.index(), self._top_rung, space, self._classes, group, table)


def draw_block(
    frame: Frame,
    sums: Sums,
    top_rung: float,
    space: str,
    classes: Sequence[str],
    group: int = 1,
    table: TableTerms | None = None,
) -> Block:
    """Noise true sums, in which each person has `group` rows, into all that a listing stores."""
    block: dict[str, NDArray[Any]] = {
        "version": np.array(BLOCK_VERSION),
        "rows": np.array(sums.rows // group),
        "space": np.array(space),
        "classes": np.array(classes, dtype=str),
        "centre": frame.centre,
        "radius": np.array(frame.radius),
        "target_range": np.array(frame.target_range or ()),
    }
    if table:
        block["table"] = np.frombuffer(table.to_wire().SerializeToString(), np.uint8)
    with progress.bar("Adding noise", total=len(ladder.rungs_up_to(top_rung))) as advance:
        for rung, noised in draw_rungs(sums, top_rung, group, table.schema_budget if table else 0):
            block[rung_key(rung)] = to_means(noised, frame, sums.rows).astype(np.float32)
            advance(1)
    return block


def _best_guess(rung: float) -> float:
    """The accuracy of the best test between two neighbouring files, rounded up."""
    return math.ceil(50 * math.erfc(-math.sqrt(budget(rung) / 8))) / 100


def _check_settings(settings: SellerSettings, file: RowFile) -> None:
    if max(map(len, (file.space or "", *(file.classes or ())))) > limits.MAX_TEXT_CHARS:
        raise InputError(
            f"{settings.data} names a space or class in over {limits.MAX_TEXT_CHARS:,} "
            "characters; shorten it"
        )
    ends = settings.target_range
    if ends and not (file.has_target and -MAX_TARGET <= ends[0] < ends[1] <= MAX_TARGET):
        raise InputError("`target_range` is [low, high] for a numeric `target`; correct it")
    if settings.rows_per_person > 1 and file.persons is None:
        raise InputError("`rows_per_person` needs `person`; name the column of persons")


def _refuse_repeated_ids(settings: SellerSettings) -> None:
    """With ε for each row, someone with many rows would lose many times the quoted ε."""
    if settings.person is not None or settings.per_row:
        return
    path = files_in(settings.data)[0][0] if settings.data.is_dir() else settings.data
    if path.suffix.lower() in arrays.SUFFIXES:
        return
    source = settings.model_copy(update={"data": path})
    used = [c for c in (source.label, source.target, *source.vector) if c is not None]
    with reading(source):
        table = open_table(source, used)
        for at in owner_columns(table, used):
            (cells,) = table.read([at])
            names, codes = cells.distinct()
            counts = np.bincount(codes, minlength=len(names)) * [bool(name) for name in names]
            if counts.max() > 1:
                raise InputError(
                    f"up to {counts.max():,} rows share one {quote(cells.name)}, and would lose ε "
                    "each; set `person` to that column, or `per_row` if you accept that"
                )
