"""Spell each id one way, whatever a spreadsheet has done to it.

Both sides of a trade hash these spellings, so a change here parts ids that used to meet.
"""

import re
import unicodedata
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from peer.data.tables import arrow
from peer.data.tables.layout import EMPTY_WORDS
from peer.data.tables.table import Cells

_PLAIN = r"^([1-9]\d*|[A-Za-z][\w@.-]*)$"
_WHOLE = re.compile(r"\+?(\d+)(?:,0{1,2}|\.0+)?", re.ASCII)
_GROUPED = re.compile(r"([1-9]\d{0,2}([,.' \u2019])\d{3}(?:\2\d{3})*)(?:[.,]0{1,2})?", re.ASCII)
_SCIENTIFIC = re.compile(r"\d(?:[.,](\d+))?[eE]\+(\d\d?)", re.ASCII)
_ROUNDED_FROM = 11  # the exponent from which a spreadsheet shows, and saves, only six digits
_LOST = "has lost digits by being saved as a number; export the ids as text"


def read_ids(cells: Cells) -> tuple[NDArray[np.object_], list[str]]:
    """The ids as they were given, and as distinct keys."""
    if pa.types.is_floating(cells.values.type):
        cells = _whole_numbers(cells)
    text = cells.as_text()
    written = text.to_pylist()
    keys = written.copy()
    for at in np.flatnonzero(~arrow.flags(pc.match_substring_regex(text, _PLAIN))).tolist():
        if (key := _key(written[at] or "")) is None:
            raise cells.error(at, _LOST)
        keys[at] = key
    spelt = arrow.texts(keys)
    empty = arrow.flags(pc.is_in(pc.utf8_lower(spelt), arrow.texts(EMPTY_WORDS)))
    if empty.any():
        raise cells.error(int(empty.argmax()), "is no id; give the row one or remove it")
    which = arrow.to_numpy(spelt.dictionary_encode().indices)
    if (repeated := which != np.arange(len(which))).any():
        at = int(repeated.argmax())
        raise cells.error(
            at,
            f"repeats the id of {cells.where(which[at])}; keep one row for each id, "
            "or choose among them with `where`",
        )
    is_stored = pa.types.is_integer(cells.values.type)
    return np.array(cells.values.to_pylist() if is_stored else written, object), keys


def _whole_numbers(cells: Cells) -> Cells:
    exact = 2.0 ** (53 if pa.types.is_float64(cells.values.type) else 24)
    numbers = arrow.to_numpy(cells.values.cast(pa.float64()), np.nan)
    if (lost := np.abs(numbers) > exact).any():
        raise cells.error(int(lost.argmax()), _LOST)
    if (wrong := numbers != np.round(numbers)).any():
        raise cells.error(int(wrong.argmax()), "is no id; give the row a whole number or text")
    return replace(cells, values=arrow.numbers(numbers.astype(np.int64)))


def _key(written: str) -> str | None:
    """None if digits have been lost."""
    text = " ".join(unicodedata.normalize("NFKC", written).replace("\u200b", "").split())
    text = re.sub(r"""^'|^="(.*)"$""", r"\1", text)  # the ways to keep a number as text
    if whole := _WHOLE.fullmatch(text):
        return whole[1].lstrip("0") or "0"
    if grouped := _GROUPED.fullmatch(text):
        return grouped[1].replace(grouped[2], "")
    if scientific := _SCIENTIFIC.fullmatch(text):
        number, exponent = Decimal(text.replace(",", ".")), int(scientific[2])
        if exponent >= _ROUNDED_FROM and (len(scientific[1] or "") < exponent or number > 2**53):
            return None
        if number == int(number):
            return str(int(number))
    return text
