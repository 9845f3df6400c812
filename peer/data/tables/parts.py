"""Make one time of each row from parts in several columns, or from an interval."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from peer.data.tables import arrow
from peer.data.tables.arrow import flags
from peer.data.tables.layout import fold
from peer.data.tables.table import Cells

_PART_NAMES = ("year", "quarter", "month", "day", "hour", "minute", "second")
_TO = "[ \u00a0]*(?:-|–|to)[ \u00a0]*"
_CLOCKS = (r"\d\d?", r"\d{4}", r"\d\d?[:.]\d\d", r"\d\d?:\d\d:\d\d", r"[\d:]{1,8} ?[AaPp][Mm]")
_HOUR_RANGE = rf"^(?P<date>.*[ T]|)(?P<hours>{'|'.join(clock + _TO + clock for clock in _CLOCKS)})$"
_DATED = r"(?:\d{4}|\d[./]\d\d?[./]\d\d)"
_INTERVAL = rf"^(?P<start>.*?{_DATED}.*?)(?: +(?:-|–|to) +.*{_DATED}|/\d{{4}}-\d\d-)"


def as_text(cells: Cells) -> pa.Array:
    values = cells.values
    if pa.types.is_nested(values.type):
        raise cells.error(0, "is not a time; set `time` to another column")
    if pa.types.is_floating(values.type):
        with suppress(pa.ArrowInvalid):  # whole numbers would be spelt with an exponent
            cells = replace(cells, values=values.cast(pa.int64()))
    return pc.utf8_trim_whitespace(cells.as_text())


def refuse_empty(cells: Cells, values: pa.Array) -> None:
    empty = flags(values.is_null())
    if pa.types.is_string(values.type):
        empty |= flags(pc.equal(values, arrow.text("")))
    if empty.any():
        raise cells.error(int(empty.argmax()), "is empty; give the row a time or remove it")


def join_parts(parts: Sequence[Cells], time_format: str | None) -> Cells:
    """One column of times from, say, a date and an hour, or year, month, day and hour."""
    if len(parts) == 1:
        return parts[0]
    name = ", ".join(part.name for part in parts)
    if time_format:
        return replace(parts[0], name=name, values=_join(" ", *map(as_text, parts)))
    if all(fold(part.name) in _PART_NAMES for part in parts):
        parts = sorted(parts, key=lambda part: _PART_NAMES.index(fold(part.name)))
    texts = [as_text(part) for part in parts]
    for part, cells in zip(parts, texts, strict=True):
        refuse_empty(part, cells)
    first = texts[0][0].as_py()
    date_parts = 3 if len(first) <= 4 or first.isalpha() else 1
    if len(parts) == 2 and date_parts == 3:
        texts[1] = _month_or_quarter(parts[1], texts[1])
    text = _join("-", *texts[:date_parts])
    if clock := [pc.utf8_lpad(part, 2, "0") for part in texts[date_parts:]]:
        if date_parts == 1:  # a sheet or Parquet file may give the date a time of midnight
            text = pc.replace_substring_regex(text, r"[ T]00:00(:00(\.0+)?)?$", "")
        text = _join(" ", text, _join(":", *clock))
    return replace(parts[0], name=name, values=text)


def interval_starts(text: pa.Array, *, joined: bool) -> pa.Array | None:
    """The start of each cell, if they are intervals. `joined` cells had the clock apart."""
    first = text[0].as_py()[:200]
    if re.match(_INTERVAL, first):
        starts = pc.struct_field(pc.extract_regex(text, _INTERVAL), [0])
        return pc.coalesce(starts, text)
    if not re.match(_HOUR_RANGE, first):
        return None
    split = pc.extract_regex(text, _HOUR_RANGE)
    hours = pc.struct_field(split, [1])
    if not _are_ranges(hours.drop_null().unique().to_pylist(), joined):
        return None
    starts = pc.replace_substring_regex(hours, f"{_TO}.*", "")
    return pc.coalesce(_join("", pc.struct_field(split, [0]), starts), text)


def _are_ranges(hours: list[str], joined: bool) -> bool:
    """Whether clocks such as 06:00-07:00 divide the day, and so state no offset from UTC."""
    if not (doubtful := [text for text in hours if re.fullmatch(r"[\d:.]+\s*-[\d:.]+", text)]):
        return True
    ranges = sorted({tuple(map(_seconds, text.split("-"))) for text in doubtful})
    if max(end for _, end in ranges) > 24 * 3_600:
        return False
    backwards = sum(end <= start for start, end in ranges[:-1])  # the last may pass midnight
    if len(ranges) == 1:
        return joined and ranges[0][0] < ranges[0][1]
    # An offset takes a value or two, whatever the hour. A range's end moves with its start.
    ends = {end for _, end in ranges}
    if len(ends) > 4 and 2 * len(ends) > len(ranges):
        return True
    apart = all(end <= start for (_, end), (start, _) in pairwise(ranges))
    return apart and not backwards and len(ends) == len(ranges)


def _seconds(clock: str) -> int:
    parts = [int(part) for part in re.findall(r"\d\d?", clock)]
    return int(np.dot(parts, [3_600, 60, 1][: len(parts)]))


def _month_or_quarter(part: Cells, text: pa.Array) -> pa.Array:
    """The second of two parts, after a year. Only its name tells a quarter from a month."""
    if re.search(r"^q$|qtr|qu?art|trimest", fold(part.name)):
        return pc.replace_substring_regex(text, r"^(\d)$", r"Q\1")
    if re.search("week", fold(part.name)):
        return pc.replace_substring_regex(text, r"^(\d\d?)$", r"W\1")
    return text


def _join(separator: str, *texts: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(*texts, arrow.text(separator))
