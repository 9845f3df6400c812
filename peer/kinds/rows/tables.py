"""A seller's mixed table: its schema, declared or found privately, and its fingerprints."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from peer.base import limits
from peer.base.errors import InputError
from peer.data.layout import listed
from peer.data.marks import refuse_undeclared
from peer.data.mixed import Mixed, open_mixed, published
from peer.home.settings import SellerSettings
from peer.kinds.rows.declared import read_schema
from peer.kinds.rows.wire import TableTerms
from peer.privacy.discovery import find_fields, wanted_budget
from peer.privacy.moments import schema_allowance
from peer.privacy.persons import pilot_rows
from peer.privacy.schema import EMPTY, Field, Schema

Hashes = NDArray[np.uint64]

_RUN = 8
_ODD = np.uint64(0x9E3779B97F4A7C15)


def open_table_listing(settings: SellerSettings, preview_rung: float) -> "PublicTable | None":
    """None if the file holds embeddings."""
    declared = settings.schema is not None
    mixed = open_mixed(settings, settings.target, settings.person, surely=declared)
    if declared and not mixed:
        raise InputError("`schema` is for a table with feature columns; remove it")
    if mixed and settings.scheduler:
        raise InputError("`scheduler` is for a folder of Parquet shards; remove it")
    return PublicTable(settings, mixed, preview_rung) if mixed else None


class PublicTable:
    """The schema is settled here, once, so that the summary and the draw agree."""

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
