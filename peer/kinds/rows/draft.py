"""A row listing: read and noised once by a draft, then served by a stock."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from peer import ladder
from peer.base import limits, progress
from peer.base.errors import InputError
from peer.home.settings import SellerSettings
from peer.kinds.rows.stock import (
    BLOCK_VERSION,
    rung_key,
    shown_classes,
)
from peer.kinds.rows.wire import MAX_TARGET, UNLABELLED, TableTerms
from peer.kinds.selling import Block, Blocks, Draft
from peer.privacy.classes import SELECTION_BUDGET, select, sure_count
from peer.privacy.frame import FRAME_BUDGET, Frame, estimate_frame
from peer.privacy.mechanisms import DELTA, budget
from peer.privacy.moments import draw_rungs, to_means
from peer.privacy.sums import Sums, pilot_rows, slots_filled

_PILOT_ROWS = 2**15
_PILOT_VALUES = 2**26
_FEW_ROWS = 1_000

if TYPE_CHECKING:
    from peer.data.rows import RowFile


class RowDraft(Draft):
    """A row listing is frozen whole: once it has a block, its file is never read again."""

    def __init__(self, settings: SellerSettings, top_rung: float, blocks: Blocks) -> None:
        self._settings, self._top_rung = settings, top_rung
        self._records, self._hashes = 0, np.empty(0, np.uint64)
        self._blocks = blocks
        if blocks:
            return
        # A daemon that only serves has no use for the readers.
        from peer.data.persons import fingerprints
        from peer.kinds.rows import indexing, persons
        from peer.kinds.rows.tables import open_table_listing

        self._table = table = open_table_listing(settings, min(settings.preview_rung, top_rung))
        self._file = file = table.file if table else indexing.open_listing(settings)
        if max(map(len, (file.space or "", *(file.classes or ())))) > limits.MAX_TEXT_CHARS:
            raise InputError(
                f"{settings.data} names a space or class in over {limits.MAX_TEXT_CHARS:,} "
                "characters; shorten it"
            )
        persons.refuse_repeated_ids(settings)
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
        if table:
            self._hashes = table.fingerprints()
        self._hashes = np.r_[self._hashes, fingerprints(file.person_ids)]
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

    @property
    def columns(self) -> list[str]:
        """Of a mixed table that is still to be drawn."""
        table = None if self._blocks else self._table
        return [field.name for field in table.terms.schema.fields] if table else []

    def fingerprints(self) -> NDArray[np.uint64]:
        return self._hashes

    def summary(self) -> dict[str, str]:
        if not self.new_records:
            lines = {"Rows": "already published; a row listing does not follow edits to its file"}
            if len(self._blocks[0]["classes"]):
                lines["Public class names"] = in_full(shown_classes(self._blocks[0])[0])
            return lines
        file, top = self._file, self._top_rung
        preview = min(self._settings.preview_rung, top)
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
        if self._records < _FEW_ROWS:
            note += "; with so few rows it may miss, so set `target_range` if bounds are public"
        return note

    def index(self) -> tuple[Frame, Sums]:
        """A fresh private frame, and the true sums within it."""
        from peer.kinds.rows.indexing import sum_all

        file, settings = self._file, self._settings
        left = FRAME_BUDGET - (SELECTION_BUDGET if self._public and not settings.classes else 0)
        frame = estimate_frame(self._pilot, self._pilot_targets, settings.target_range, left)
        classes = len(self._classes)
        return frame, sum_all(file, frame, self.y, classes, self._filled, settings.scheduler)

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


class PublicClasses:
    """The names are settled here, once, so that the summary and the draw agree."""

    def __init__(
        self, settings: SellerSettings, file: "RowFile", filled: NDArray[np.int64] | None
    ) -> None:
        if file.classes is None or file.y is None:
            raise InputError("`classes` needs a column of classes; name it in `label`")
        self._declared, self._found = bool(settings.classes), file.classes
        slots = settings.rows_per_person
        self._advice = (
            f"A name is selected only if enough {'rows' if filled is None else 'persons'} hold "
            f"it, and {sure_count(slots):,} are nearly always enough. If the names are no secret, "
            "declare them in `classes`"
        )
        self._names = tuple(settings.classes) or tuple(
            file.classes[at] for at in select(file.y, filled, slots, limits.MAX_CLASSES - 1)
        )
        if not self._names:
            raise InputError(f"no class of {settings.data} is large enough to name. {self._advice}")
        place = {name: at for at, name in enumerate(self._names)}
        self._dropped = [name for name in file.classes if name not in place]
        if len(self._dropped) == len(file.classes):
            raise InputError(
                f"no row of {settings.data} has a label in `classes`; spell them as the file "
                f"does, such as {file.classes[0]!r}"
            )
        # The last class is there even if it is empty, or it would tell that a rare class exists.
        self.listed = (*self._names, UNLABELLED)
        self.y = np.array([place.get(name, len(place)) for name in file.classes])[file.y]

    def summary(self) -> dict[str, str]:
        from peer.data.layout import listed

        how = "declared" if self._declared else "selected privately, within the ε below"
        lines = {"Public class names": f"{in_full(self._names)} ({how})"}
        if self._dropped:
            rows = np.count_nonzero(self.y == len(self._names))
            advice = "To sell their labels, add them to `classes`"
            lines["Without a label"] = (
                f"{rows:,} of the rows, whose class names stay private: {listed(self._dropped)}. "
                + (advice if self._declared else self._advice)
            )
        if empty := [name for name in self._names if name not in self._found]:
            lines["Declared, but in no row"] = listed(empty)
        return lines


def in_full(names: tuple[str, ...]) -> str:
    return ", ".join(repr(name) for name in names if name != UNLABELLED) or "none"
