"""Whose each row of a table is, and when it is from.

Many values of a few rows each do not make a column one of persons, since a short table's postcodes
look like that too. It must also be named or written like an id, or settle other columns' values.
"""

import hashlib
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from peer.base.errors import InputError
from peer.base.types import Places
from peer.data import spelling
from peer.data.layout import find_column, fold, quote
from peer.data.rows import is_id
from peer.data.source import Column, Source
from peer.data.table import Table
from peer.data.timeline import read_latest_instants
from peer.data.times import is_date

Hashes = NDArray[np.uint64]
Lines = NDArray[np.int64]

# Unlike an index or a row number, such a column says whose row it is.
_OWNER = re.compile(r".*(id|person)")
# An id with fewer values, such as a branch's, is a category that new rows will have too.
_FEWEST_PERSONS = 10
_PERSON_NAME = re.compile(
    r"(customer|cust|client|account|acct|patient|member|user|subscriber|borrower|applicant|employee"
    r"|student|participant|respondent|household|person)[ .-]?(id|no|nr|num|number|key|ref)?\.?"
)
_CATEGORY_NAME = re.compile(
    r"zip|post(al| ?code)|\b(area|city|country|county|district|region|state|town|occupation|job"
    r"|industry|product|sku|model|category|type|age|date|day|week|month|year|time)\b"
)
# A serial number after letters, a hash or UUID, or an email address.
_WRITTEN_ID = re.compile(r"[a-z]+[-_ ]?\d{4,}|(?=.*[a-f])[\da-f-]{16,}|\S+@\S+", re.IGNORECASE)
_FRACTION = re.compile(r"[-+]?[\d,. ]*[.,]\d+(e[-+]?\d+)?", re.IGNORECASE)
_FEWEST_EMBEDDED = 16  # so many numbered columns are a vector, which is not read again
_LARGEST_SHARE = 0.1  # of the rows that one person has. An ordinary category has a commoner value.
_USUAL_ROWS = 50  # the most that the median person has
_FEWEST_REPEATS = 0.25  # the share of rows that are not a person's first, to compare them by
_SETTLED = 0.1  # such a column differs within a person at most this much as often as by chance
_SETTLED_COLUMNS = 3  # since an area settles its town and its region too. A narrow table needs 2.


class Persons(NamedTuple):
    column: str
    hashes: Hashes  # for each row
    is_feature: bool = False  # numbers that tell persons apart, but may be an amount such as pay

    def __str__(self) -> str:
        count = len(np.unique(self.hashes))
        return f"{count:,} in {quote(self.column)}, whose rows are held out together"


def fingerprints(names: Sequence[str]) -> Hashes:
    """Hashes of the persons' ids, by which their other rows are known in another file."""
    digests = (hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names)
    return np.frombuffer(b"".join(digests), "<u8").astype(np.uint64)


def owner_columns(table: Table, used: Collection[Column]) -> Iterator[int]:
    """Those that hold persons' ids: first by their names alone, and then by their values."""
    taken = {find_column(table.names, column) for column in used}
    free = [at for at in range(len(table.names)) if at not in taken]
    ids = [at for at in free if is_id(table.names[at])]
    yield from (at for at in ids if _OWNER.fullmatch(fold(table.names[at])))
    places = [at for at, name in enumerate(table.names) if not name[-1:].isdigit()]
    if len(table.names) - len(places) < _FEWEST_EMBEDDED:
        places = [*range(len(table.names))]
    if not (free := [at for at in free if at in places and at not in ids]):
        return
    columns = _distinct(table, places)
    found = []
    for at in filter(columns.__contains__, free):
        others = [which for other, (_, which) in columns.items() if other != at]
        if sureness := _sureness(table.names[at], *columns[at], others):
            found.append((sureness, len(columns[at][0]), at))
    yield from (at for *_, at in sorted(found, reverse=True))


def _distinct(table: Table, places: list[int]) -> dict[int, tuple[list[str], Places]]:
    """Of the readable columns. One that nothing else reads may hold lists, or be damaged."""
    with suppress(InputError, UnicodeError):
        pairs = zip(places, table.sample(places), strict=True)
        flat = [at for at, cells in pairs if not pa.types.is_nested(cells.values.type)]
        read = table.read(flat, also=range(len(table.names))) if flat else []
        return {at: cells.distinct() for at, cells in zip(flat, read, strict=True)}
    singly = [_distinct(table, [at]) for at in places] if len(places) > 1 else []
    return {at: column for each in singly for at, column in each.items()}


def _sureness(name: str, written: list[str], which: Places, others: list[Places]) -> int:
    """That a column's repeated values are persons: 0 if they are not, and 3 at the most."""
    sizes = np.bincount(which)
    if sizes.max() == 1 or any(_is_measured(text) for text in written[:_FEWEST_PERSONS]):
        return 0
    is_filled = np.array([text.strip().lower() not in spelling.EMPTY_WORDS for text in written])
    sizes, rows = sizes[is_filled], np.flatnonzero(is_filled[which])
    if not _FEWEST_PERSONS <= len(sizes) < len(rows):
        return 0
    if _PERSON_NAME.fullmatch(fold(name)):
        return 3
    is_coarse = sizes.max() > _LARGEST_SHARE * len(rows) or np.median(sizes) > _USUAL_ROWS
    if is_coarse or _CATEGORY_NAME.search(fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))):
        return 0
    if all(_WRITTEN_ID.fullmatch(text.strip()) for text in compress(written, is_filled)):
        return 2
    first = np.unique(which, return_index=True)[1][which]
    later = rows[first[rows] != rows]
    if len(later) < _FEWEST_REPEATS * len(rows):
        return 0
    settled = sum(_is_settled(other, later, first[later]) for other in others)
    return int(settled >= np.clip(len(others) / 2, 2, _SETTLED_COLUMNS))


def _is_measured(text: str) -> bool:
    return bool(_FRACTION.fullmatch(spelling.spell(text))) or is_date(text)


def _is_settled(values: Places, later: Places, first: Places) -> bool:
    """Whether later rows have their first row's value, in a column that varies enough to tell."""
    shares = np.bincount(values) / len(values)
    allowed = _SETTLED * len(later) * (1 - shares @ shares)
    return bool(np.sum(values[later] != values[first]) + 1 <= allowed)


def find_persons(
    table: Table, person: Column | None, lines: Lines, used: Collection[Column] = ()
) -> Persons | None:
    """The `person` column on these lines, or else the first id that repeats. "" means none."""
    named = [find_column(table.names, person, "person")] if person else []
    for at in owner_columns(table, used) if person is None else named:
        written, which = table.beside([at], lines)[0].distinct()
        names = [spelling.spell(text) for text in written]
        hashes = fingerprints(names)[which]
        is_nobodys = np.array([name.lower() in spelling.EMPTY_WORDS for name in names])[which]
        hashes[is_nobodys] = fingerprints([f"\n{line}" for line in lines[is_nobodys]])
        count = len(np.unique(hashes))
        if _FEWEST_PERSONS <= count < len(hashes):
            is_named = person or _PERSON_NAME.fullmatch(fold(table.name(at)))
            return Persons(table.name(at), hashes, not is_named and any(map(str.isdigit, names)))
        if person and count < len(hashes):
            raise InputError(
                f"the `person` column {quote(table.name(at))} has {count} values; "
                f"it takes {_FEWEST_PERSONS} to hold some out"
            )
    return None


def read_instants(table: Table, source: Source, lines: Lines) -> NDArray[np.int64]:
    """The `time` column on these lines, in microseconds."""
    if isinstance(source.time, list):
        raise InputError("a date for a table's `holdout` needs one `time` column; join its parts")
    at = find_column(table.names, source.time, "time")
    return read_latest_instants(table.beside([at], lines)[0], source)
