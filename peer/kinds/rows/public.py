"""What a row listing names in public: its classes, and a mixed table's knots and categories.

Each is declared or found privately. It is settled once, so that the summary and the draw agree.
"""

import tomllib
from pathlib import Path

import numpy as np
import tomli_w
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, FiniteFloat, StrictStr, ValidationError

from peer.base import limits
from peer.base.errors import InputError
from peer.data.layout import fold, listed, quote
from peer.data.marks import refuse_undeclared
from peer.data.mixed import Mixed, open_mixed, public_name, published
from peer.data.rows import RowFile
from peer.home.settings import SellerSettings
from peer.kinds.rows.stock import in_full
from peer.kinds.rows.wire import UNLABELLED, TableTerms
from peer.privacy.discovery import find_fields, select_classes, sure_count, wanted_budget
from peer.privacy.moments import schema_allowance
from peer.privacy.schema import EMPTY, Field, Schema
from peer.privacy.sums import pilot_rows

Hashes = NDArray[np.uint64]

_RUN = 8
_ODD = np.uint64(0x9E3779B97F4A7C15)

_HEADER = """\
# Every trusted peer will see these knots and categories. A number is spread over its two nearest
# knots. The category "" is an empty cell, and all that are not listed share one more.

"""


class PublicClasses:
    def __init__(
        self, settings: SellerSettings, file: RowFile, filled: NDArray[np.int64] | None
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
            file.classes[at] for at in select_classes(file.y, filled, slots, limits.MAX_CLASSES - 1)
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


def open_table_listing(settings: SellerSettings, preview_rung: float) -> "PublicTable | None":
    """None if the file holds embeddings."""
    declared = settings.schema is not None
    mixed = open_mixed(settings, settings.target, settings.person, surely=declared)
    if declared and not mixed:
        raise InputError("`schema` is for a table with feature columns; remove it")
    return PublicTable(settings, mixed, preview_rung) if mixed else None


class PublicTable:
    def __init__(self, settings: SellerSettings, mixed: Mixed, preview_rung: float) -> None:
        refuse_undeclared(mixed.undeclared)
        self._mixed, path = mixed, settings.schema
        declared = read_schema(path) if path else {}
        self._declared = {name: declared[name] for name in mixed.columns if name in declared}
        if path and not self._declared:
            raise InputError(f"{path} declares none of the columns {listed([*mixed.columns])}")
        unknown = [name for name in mixed.columns if name not in declared]
        slots = limits.MAX_DIRECTIONS - 1 - sum(field.slots for field in self._declared.values())
        if slots < 3 * len(unknown):
            raise InputError(
                f"{path} leaves no room: a table has {limits.MAX_DIRECTIONS - 1} slots for all its "
                "knots and categories; declare fewer"
            )
        fields, budget = dict(self._declared), 0.0
        if unknown:
            bare = mixed.encoded()
            rows = pilot_rows(bare.rows, bare.persons, bare.rows)
            budget = min(schema_allowance(preview_rung), wanted_budget(len(unknown), len(rows)))
            found = find_fields(
                {name: mixed.for_peers(name)[rows] for name in unknown}, budget, slots
            )
            fields |= {field.name: field for field in found}
        schema = Schema(tuple(published(fields[name]) for name in mixed.columns))
        if all(field.slots == 1 for field in schema.fields):
            raise InputError(
                f"{settings.data} has too few rows to find any knot or category privately; "
                "declare them in a `schema`, which `peer schema` drafts"
            )
        self.terms = TableTerms(schema, mixed.outcome, budget)
        self.file = mixed.encoded(schema)

    def summary(self) -> dict[str, str]:
        """Every name and knot that becomes public is shown in full."""
        columns = {f"Column {f.name!r}": self._line(f) for f in self.terms.schema.fields}
        return self.file.summary() | columns

    def _line(self, field: Field) -> str:
        values = self._mixed.columns[field.name]
        how = "declared" if field.name in self._declared else "found privately"
        if field.slots == 1:
            return "no value is common enough to name, so it tells learners nothing; see `schema`"
        if field.knots:
            line = f"knots at {', '.join(f'{knot:.10g}' for knot in field.knots)} ({how})"
            lost, fate = (
                np.isnan(values.numbers) & (values.texts != EMPTY) & (values.texts != "NA"),
                "count as empty",
            )
        else:
            line = f"categories {', '.join(map(repr, field.categories))} ({how})"
            lost = np.array(values.places(field.categories)) < 0
            fate = "share one unnamed category"
        if rows := np.count_nonzero(lost[values.which]):
            line += f". In {rows:,} rows, {listed(values.texts[lost].tolist())} {fate}"
        return line

    def fingerprints(self) -> Hashes:
        """Where rows repeat, two persons can well be alike, so only runs of rows tell a copy.

        Runs in the file's order find an extract, and runs in sorted order a shuffled copy.
        """
        # The sum depends on neither the columns' names nor their order.
        rows = np.sum([values.hashes() for values in self._mixed.as_release_2()], axis=0)
        distinct = np.unique(rows)
        factors = np.cumprod(np.full(_RUN, _ODD))
        runs = [sliding_window_view(r, _RUN) @ factors for r in (rows, distinct) if len(r) >= _RUN]
        telling = len(distinct) == len(rows) or len(distinct) < _RUN
        return np.concatenate([*runs, distinct] if telling else runs)


class _Column(BaseModel):
    model_config = ConfigDict(extra="forbid")

    knots: list[FiniteFloat] = []
    categories: list[StrictStr | bool | int | float] = []


def read_schema(path: Path) -> dict[str, Field]:
    try:
        tables = tomllib.loads(path.read_text("utf-8"))
    except OSError as error:
        raise InputError(f"cannot read the schema {path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path} is not TOML ({error}); draft one with `peer schema`") from None
    fields: dict[str, Field] = {}
    for name, table in tables.items():
        try:
            column = _Column.model_validate(table)
        except ValidationError:
            column = _Column()
        categories = tuple(sorted(set(map(public_name, column.categories))))
        field = Field(fold(name), tuple(column.knots), categories)
        fault = field.fault or ("is declared twice" if field.name in fields else None)
        if fault or field.slots == 1:
            problem = fault or "needs `knots`, a list of numbers, or else a list of `categories`"
            raise InputError(f"{path}: the column {quote(name)} {problem}; correct it")
        fields[field.name] = field
    return fields


def as_toml(schema: Schema) -> str:
    tables = {
        field.name: {"knots": field.knots} if field.knots else {"categories": field.categories}
        for field in schema.fields
        if field.slots > 1
    }
    return _HEADER + tomli_w.dumps(tables)
