"""Tell a table's feature columns from its ids and labels, and read them as rows."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from peer import progress
from peer.data.layout import EMPTY_WORDS, find_column, fold, is_value, listed, quote
from peer.data.numbers import NumberReader
from peer.data.rows import Contents
from peer.data.source import Column, Source
from peer.data.table import Cells, Table, flags, open_table
from peer.errors import InputError

_ID_NAME = re.compile(
    r"|(.* )?(id|uuid)|index|idx|no\.?|row|row ?(id|name|number)s?|person|unnamed: \d+"
    r"|index level \d+"
)
_LABEL_NAMES = ("label", "labels", "class", "category", "target", "split", "fold")
_LEAST_ROWS_FOR_AN_ID = 8


def from_table(source: Source, target: Column | None, person: Column | None) -> Contents:
    roles = {"label": source.label, "target": target, "person": person}
    named = {role: column for role, column in roles.items() if column is not None}
    table = open_table(source, [*named.values(), *source.vector, *source.ignore])
    taken = {role: find_column(table.names, column, role) for role, column in named.items()}
    numbers = NumberReader(source, table)
    features = _features(source, table, numbers, set(taken.values()))
    dimension = _vectors(_first_chunk(table, features), numbers).shape[1]
    with progress.bar(f"Reading {source.data.name}"):
        read = table.read([*taken.values()] or features[:1], also=features)
    cells = dict(zip(taken, read, strict=False))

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
        len(read[0].lines),
        dimension,
        vectors,
        read[0].where,
        notes,
        labels=_texts(cells["label"]) if "label" in cells else None,
        targets=numbers.read([cells["target"]])[:, 0] if "target" in cells else None,
        persons=_texts(cells["person"]) if "person" in cells else None,
    )


def _first_chunk(table: Table, columns: Sequence[int]) -> list[Cells]:
    if not columns:
        raise InputError("it has no feature columns; name them in `vector`")
    for chunk in table.chunks(columns):
        return chunk
    raise InputError("it has no rows; check that it is the right file")


def _features(source: Source, table: Table, numbers: NumberReader, taken: set[int]) -> list[int]:
    if source.vector:
        return [find_column(table.names, column, "vector") for column in source.vector]
    taken = taken | {find_column(table.names, column, "ignore") for column in source.ignore}
    left = [at for at, name in enumerate(table.names) if at not in taken and not _is_id(name)]
    sample = _first_chunk(table, left)
    lists = [at for at, cells in zip(left, sample, strict=True) if _is_list(cells)]
    if len(lists) > 1:
        names = listed([table.name(at) for at in lists])
        raise InputError(f"several columns hold lists; set `vector` to one of {names}")
    for at, cells in zip(left, sample, strict=True):
        name = fold(cells.name)
        is_label = name in _LABEL_NAMES or (name == "y" and "x" not in map(fold, table.names))
        if not lists and (is_label or _is_text(cells, source)):
            raise _not_a_feature(table, at, "holds labels or text")
    if lists:
        return lists
    values = numbers.read(sample)
    if len(values) >= _LEAST_ROWS_FOR_AN_ID:
        whole = (values == np.round(values)).all(axis=0)
        ordered = np.diff(np.sort(values, axis=0), axis=0)
        # An id counts up, in any order, or is the rare whole-numbered column with no repeats.
        counts = (ordered == 1).all(axis=0) | (np.diff(values, axis=0) > 0).all(axis=0)
        ids = whole & (counts | ((ordered > 0).all(axis=0) & (whole.mean() < 0.5)))
        if ids.any():
            raise _not_a_feature(table, left[ids.argmax()], "looks like an id")
    return left


def _not_a_feature(table: Table, at: int, why: str) -> InputError:
    return InputError(
        f"column {quote(table.name(at))} {why}; name it in `label`, `target` or `ignore`, "
        "or list the true features in `vector`"
    )


def _is_id(name: str) -> bool:
    return _ID_NAME.fullmatch(fold(re.sub(r"(?<=[a-z])(Id|ID)$", " id", name))) is not None


def _is_list(cells: Cells) -> bool:
    return isinstance(cells.values.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_text(cells: Cells, source: Source) -> bool:
    if not pa.types.is_string(cells.values.type):
        return False
    first = [(cell or "").strip() for cell in cells.values[:3].to_pylist()]
    filled = [cell for cell in first if cell.lower() not in EMPTY_WORDS]
    return any(cell not in source.missing for cell in filled) and not any(map(is_value, filled))


def _vectors(chunk: list[Cells], numbers: NumberReader, width: int | None = None) -> NDArray[Any]:
    cells = chunk[0]
    if len(chunk) > 1 or not _is_list(cells):
        return numbers.read(chunk)
    lengths = pc.list_value_length(cells.values).fill_null(0)
    width = width or lengths[0].as_py()
    if (wrong := flags(pc.not_equal(lengths, width))).any():
        raise cells.error(
            int(wrong.argmax()), f"does not have {width} features like the first row; correct it"
        )
    flat = cells.values.flatten()
    if not (pa.types.is_floating(flat.type) or pa.types.is_integer(flat.type)):
        raise cells.error(0, "is not a list of numbers; name the features in `vector`")
    return np.array(flat.to_numpy(zero_copy_only=False)).reshape(len(lengths), width)


def _texts(cells: Cells) -> NDArray[np.str_]:
    if pa.types.is_nested(cells.values.type):
        raise cells.error(0, "is not a single value; choose another column")
    return np.array(cells.values.cast(pa.string()).fill_null("").to_pylist(), str)
