"""Read columns as one matrix: numbers as they are, and text as the places of its categories."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from peer.base.errors import InputError
from peer.base.types import Floats
from peer.data import arrow, spelling
from peer.data.decimals import NO_NUMBER, NumberReader
from peer.data.layout import EMPTY_WORDS, find_columns, fold, quote
from peer.data.source import Column, Source
from peer.data.table import Cells, Table

Categories = Mapping[str, tuple[str, ...]]

# With a currency or a percentage too, which are refused as numbers and must not pass as text.
_NUMERIC = (
    r"^[-+−(]*\p{Sc}? ?[-+−]?[.,]?\d[\d.,'\x{2019}\pZ]*(e[-+]?\d+)?[%\p{Sc})]?$|^(true|false)$"
)


@dataclass(frozen=True)
class Choice:
    """The columns to read, and which of them may be text."""

    columns: list[int]
    may_be_text: Collection[int]
    are_text: Collection[int]
    known: Mapping[int, tuple[str, ...]]
    labels: Collection[int] = ()  # these keep their spelling


def choose(
    table: Table,
    source: Source,
    columns: Sequence[Column],
    text: Sequence[Column],
    categories: Categories | None,
) -> Choice:
    chosen = find_columns(table.names, columns)
    for at in chosen:
        if chosen.count(at) > 1:
            raise InputError(f"column {quote(table.name(at))} is named twice; name it once")
    if categories is not None:
        folded = {fold(name): values for name, values in categories.items()}
        known = {at: folded[name] for at in chosen if (name := fold(table.name(at))) in folded}
        return Choice(chosen, (), known.keys(), known)
    allowed = find_columns(table.names, text)
    declared = find_columns(table.names, source.categorical, "categorical")
    label = []
    if source.id is not None and source.label in columns and source.label is not None:
        label = find_columns(table.names, [source.label], "label")
    allowed, declared = allowed + label, declared + label
    for at in {*declared} & {*chosen} - {*allowed}:
        raise InputError(
            f"column {quote(table.name(at))} must hold numbers; remove it from `categorical`"
        )
    return Choice(chosen, allowed, declared, {}, label)


def read_values(
    cells: Sequence[Cells], choice: Choice, source: Source, numbers: NumberReader
) -> tuple[Floats, Categories]:
    """A matrix with NaN for each empty cell, and the categories of each column of text."""
    texts = [
        place
        for place, at in enumerate(choice.columns)
        if at in choice.are_text or (at in choice.may_be_text and _is_text(cells[place], source))
    ]
    if not texts:
        return numbers.read(cells), {}
    values, categories = np.empty((len(cells[0].lines), len(cells))), {}
    if others := [place for place in range(len(cells)) if place not in texts]:
        values[:, others] = numbers.read([cells[place] for place in others])
    for place in texts:
        at, name = choice.columns[place], cells[place].name
        categories[name], values[:, place] = _code(
            cells[place], source, choice.known.get(at), is_label=at in choice.labels
        )
    return values, categories


def _is_text(cells: Cells, source: Source) -> bool:
    """Whether most filled cells are no numbers. A stray word among numbers is a slip."""
    if not pa.types.is_string(cells.values.type):
        return False
    counted = pc.value_counts(cells.values.drop_null())
    words = pc.utf8_lower(pc.utf8_trim_whitespace(counted.field(0)))
    empty = arrow.texts([*NO_NUMBER, *(word.strip().lower() for word in source.missing)])
    counts = arrow.to_numpy(counted.field(1)) * ~arrow.flags(pc.is_in(words, empty))
    numeric = arrow.flags(pc.match_substring_regex(words, _NUMERIC))
    return bool(counts[~numeric].sum() > counts[numeric].sum())


def _code(
    cells: Cells, source: Source, known: tuple[str, ...] | None, *, is_label: bool
) -> tuple[tuple[str, ...], Floats]:
    found = cells.as_text().dictionary_encode(null_encoding="encode")
    spelt = [spelling.spell(text or "") for text in found.dictionary.to_pylist()]
    if known is None:
        empty = {*EMPTY_WORDS, *(spelling.spell(word).lower() for word in source.missing)}
        names = {name if is_label else _plain(name) for name in spelt if name.lower() not in empty}
        known = tuple(sorted(names, key=spelling.rank))
    places = {spelling(name): at for spelling in (_plain, str) for at, name in enumerate(known)}
    codes = [places.get(name, places.get(_plain(name), np.nan)) for name in spelt]
    return known, np.array(codes, float)[arrow.to_numpy(found.indices)]


def _plain(name: str) -> str:
    """One spelling for a word however it was typed. It depends on no other row, so it leaks none.

    Codes of a letter or two, such as Aa and AA, may well differ only in case.
    """
    bare = " ".join(name.split()).rstrip(". ") or name
    return bare.lower() if len(bare) > 2 or bare.lower() in ("no", "ok") else bare
