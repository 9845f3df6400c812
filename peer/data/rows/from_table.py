"""Tell a table's feature columns from its ids and labels, and read them as rows."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from peer.base import progress
from peer.base.errors import InputError
from peer.data.rows.contents import Contents
from peer.data.rows.labels import Coded
from peer.data.source import Column, Source
from peer.data.tables import arrow
from peer.data.tables.decimals import NumberReader
from peer.data.tables.formats import open_table
from peer.data.tables.layout import EMPTY_WORDS, find_column, fold, listed, quote
from peer.data.tables.table import Cells, Table

_ID_NAME = re.compile(
    r"|(.* )?(id|uuid)|index|idx|no\.?|row|row ?(id|name|number)s?|person|unnamed: \d+"
    r"|index level \d+"
)
LABEL_NAMES = ("label", "labels", "class", "category", "target", "split", "fold")
_LEAST_ROWS_FOR_AN_ID = 8
_NO_FEATURES = "it has no feature columns; name them in `vector`"


def from_table(source: Source, target: Column | None, person: Column | None) -> Contents:
    named = [column for column in (source.label, target, person) if column is not None]
    table = open_table(source, [*named, *source.vector, *source.ignore])
    numbers = NumberReader(source, table)
    features, taken = pick_columns(source, table, numbers, target, person)
    dimension = len(features)
    if dimension == 1:  # perhaps of lists
        dimension = _vectors(table.sample(features), numbers).shape[1]
    with progress.bar(f"Reading {source.data.name}"):
        read = table.read([*taken.values()], also=features) if taken else []
        lines = read[0].lines if read else table.lines(features)
    cells = dict(zip(taken, read, strict=True))

    def vectors(_size: int) -> Iterator[NDArray[Any]]:
        for chunk in table.chunks(features, also=[*taken.values()]):
            yield _vectors(chunk, numbers, dimension)

    notes = {
        "File": f"{source.data} ({table.description})",
        "Features": listed([table.name(at) for at in features]),
    }
    used = {*features, *taken.values()}
    if unused := [table.name(at) for at in range(len(table.names)) if at not in used]:
        notes["Left out"] = listed(unused)
    return Contents(
        len(lines),
        dimension,
        vectors,
        lambda at: f"{table.unit} {lines[at]}",
        notes,
        space=None if source.space else _space_of([table.names[at] for at in features]),
        columns=tuple(fold(table.name(at)) for at in features)
        if dimension == len(features)
        else (),
        labels=coded_cells(cells["label"]) if "label" in cells else None,
        targets=numbers.read([cells["target"]])[:, 0] if "target" in cells else None,
        persons=coded_cells(cells["person"]) if "person" in cells else None,
    )


def pick_columns(
    source: Source,
    table: Table,
    numbers: NumberReader,
    target: Column | None,
    person: Column | None,
) -> tuple[list[int], dict[str, int]]:
    """The features in order, and the column of each role that is filled."""
    roles = {"label": source.label, "target": target, "person": person}
    taken = {
        role: find_column(table.names, column, role)
        for role, column in roles.items()
        if column is not None
    }
    return _features(source, table, numbers, taken), taken


def coded_cells(cells: Cells) -> Coded:
    found = cells.as_text().dictionary_encode(null_encoding="encode")
    names = [text or "" for text in found.dictionary.to_pylist()]
    return Coded(names, arrow.to_numpy(found.indices))


def _space_of(names: list[str]) -> str | None:
    """Name a space after features that have names, as peers match features by position alone."""
    if len(names) == 1 or all(re.fullmatch(r"\D*\d+|", name) for name in names):
        return None
    folded = [fold(name) for name in names]
    digest = hashlib.sha256("\n".join(folded).encode()).hexdigest()[:12]
    return f"columns {', '.join(folded):.120} ({digest})"


def _features(
    source: Source, table: Table, numbers: NumberReader, named: dict[str, int]
) -> list[int]:
    if source.vector:
        return [find_column(table.names, column, "vector") for column in source.vector]
    taken = {*named.values(), *(find_column(table.names, c, "ignore") for c in source.ignore)}
    taken.update(table.index)
    taken.update([] if source.id is None else [find_column(table.names, source.id, "id")])
    left = [at for at, name in enumerate(table.names) if at not in taken and not is_id(name)]
    if not left:
        raise InputError(_NO_FEATURES)
    sample = dict(zip(left, table.sample(left), strict=True))
    lists = [at for at, cells in sample.items() if is_list(cells)]
    if len(lists) > 1:
        names = listed([table.name(at) for at in lists])
        raise InputError(f"several columns hold lists; set `vector` to one of {names}")
    if lists:
        return lists
    for at, cells in sample.items():
        name, textual = fold(cells.name), is_text(cells, source)
        if textual and named.keys() & {"label", "target"}:
            left.remove(at)
        elif textual or name in LABEL_NAMES or (name == "y" and "x" not in map(fold, table.names)):
            raise not_a_feature(table, at, "holds labels or text")
    if not left:
        raise InputError(_NO_FEATURES)
    _refuse_ids(table, left, numbers.read([sample[at] for at in left]))
    # Numbered columns mean the same in any order: a tool may have sorted them as f1, f10, f2.
    numbered = {at: re.fullmatch(r"(\D*)(\d+)", table.names[at]) for at in left}
    ranks = {at: (match[1], int(match[2])) for at, match in numbered.items() if match}
    if len(ranks) == len(left) and len({stem for stem, _ in ranks.values()}) == 1:
        left.sort(key=ranks.__getitem__)
    return left


def _refuse_ids(table: Table, columns: list[int], values: NDArray[np.float64]) -> None:
    if len(values) >= _LEAST_ROWS_FOR_AN_ID:
        whole = (values == np.round(values)).all(axis=0)
        ordered = np.diff(np.sort(values, axis=0), axis=0)
        # An id counts up, in any order, or is the rare whole-numbered column with no repeats.
        counts = (ordered == 1).all(axis=0) | (np.diff(values, axis=0) > 0).all(axis=0)
        ids = whole & (counts | ((ordered > 0).all(axis=0) & (whole.mean() < 0.5)))
        if ids.any():
            raise not_a_feature(table, columns[ids.argmax()], "looks like an id")


def not_a_feature(table: Table, at: int, why: str) -> InputError:
    return InputError(
        f"column {quote(table.name(at))} {why}; name it in `label`, `target` or `ignore`, "
        "or list the true features in `vector`"
    )


def is_id(name: str) -> bool:
    return _ID_NAME.fullmatch(fold(re.sub(r"(?<=[a-z])(Id|ID)$", " id", name))) is not None


def is_list(cells: Cells) -> bool:
    return isinstance(cells.values.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_text(cells: Cells, source: Source) -> bool:
    if not pa.types.is_string(cells.values.type):
        return False
    words = {*EMPTY_WORDS, "inf", *(word.lower() for word in source.missing)}
    first = ((cell or "").strip().lower() for cell in cells.values[:100].to_pylist())
    filled = [cell for cell in first if cell not in words]
    return bool(filled) and all(re.match(r"[./\\]*[^\W\d]", cell) for cell in filled)


def _vectors(chunk: list[Cells], numbers: NumberReader, width: int | None = None) -> NDArray[Any]:
    cells = chunk[0]
    if len(chunk) > 1 or not is_list(cells):
        return numbers.read(chunk)
    lengths = arrow.to_numpy(pc.list_value_length(cells.values))
    width = width or int(lengths[0])
    if (wrong := lengths != width).any():
        raise cells.error(
            int(wrong.argmax()), f"does not have {width} features like the first row; correct it"
        )
    flat = cells.values.flatten()
    if not (pa.types.is_floating(flat.type) or pa.types.is_integer(flat.type)):
        raise cells.error(0, "is not a list of numbers; name the features in `vector`")
    return arrow.to_numpy(flat.cast(pa.float32(), safe=False), np.nan).reshape(len(lengths), width)
