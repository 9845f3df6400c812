"""Whose each row of a table is, and when it is from."""

import hashlib
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from peer.base.errors import InputError
from peer.data import spelling
from peer.data.layout import find_column, fold, quote
from peer.data.rows import is_id
from peer.data.source import Column, Source
from peer.data.table import Table
from peer.data.timeline import read_latest_instants

Hashes = NDArray[np.uint64]
Lines = NDArray[np.int64]

# Unlike an index or a row number, such a column says whose row it is.
_OWNER = re.compile(r".*(id|person)")
# An id with fewer values, such as a branch's, is a category that new rows will have too.
_FEWEST_PERSONS = 10


class Persons(NamedTuple):
    column: str
    hashes: Hashes  # for each row

    def __str__(self) -> str:
        count = len(np.unique(self.hashes))
        return f"{count:,} in {quote(self.column)}, whose rows are held out together"


def fingerprints(names: Sequence[str]) -> Hashes:
    """Hashes of the persons' ids, by which their other rows are known in another file."""
    digests = (hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names)
    return np.frombuffer(b"".join(digests), "<u8").astype(np.uint64)


def owner_columns(table: Table, used: Collection[Column]) -> list[int]:
    """Those whose names say that they hold persons' ids."""
    taken = {find_column(table.names, column) for column in used}
    return [
        at
        for at, name in enumerate(table.names)
        if at not in taken and is_id(name) and _OWNER.fullmatch(fold(name))
    ]


def find_persons(
    table: Table, person: Column | None, lines: Lines, used: Collection[Column] = ()
) -> Persons | None:
    """The `person` column on these lines, or else the first id that repeats. "" means none."""
    if person is not None:
        places = [find_column(table.names, person, "person")] if person else []
    else:
        places = owner_columns(table, used)
    for at in places:
        written, which = table.beside([at], lines)[0].distinct()
        names = [spelling.spell(text) for text in written]
        hashes = fingerprints(names)[which]
        is_nobodys = np.array([name.lower() in spelling.EMPTY_WORDS for name in names])[which]
        hashes[is_nobodys] = fingerprints([f"\n{line}" for line in lines[is_nobodys]])
        count = len(np.unique(hashes))
        if _FEWEST_PERSONS <= count < len(hashes):
            return Persons(table.name(at), hashes)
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
