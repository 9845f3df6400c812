"""Turn cells into times. A spelling is inferred only when no other reading fits every row."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from peer.base.limits import MICROS_PER_SECOND
from peer.base.zones import DAY
from peer.data.tables import arrow
from peer.data.tables.arrow import flags, to_numpy
from peer.data.tables.dates import SET_FORMAT, read_dates, read_periods
from peer.data.tables.parts import as_text, interval_starts, refuse_empty
from peer.data.tables.table import Cells

_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
_FIRST, _LAST = (np.datetime64(year, "us").astype(np.int64) for year in ("1000", "3000"))
# Microseconds in one unit, and at zero.
_COUNTS = {
    "unix": (MICROS_PER_SECOND, 0),
    "unix_ms": (1000, 0),
    "unix_us": (1, 0),
    "unix_ns": (1, 0),  # once three digits are dropped
    "excel": (DAY, -25_569 * DAY),
}
_UNIX_DIGITS = {10: "unix", 13: "unix_ms", 16: "unix_us", 19: "unix_ns"}

_ZONE_NAME = (
    r"^(?P<time>.*\d:\d\d(?:[.,]\d+)?(?: ?[AaPp][Mm])?) *\(?(?P<name>[A-Z]{2,4}T|MSK|UTC)\)?$"
)
_DATE_THEN_CLOCK = (
    r"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]* +)?"
    r"(?P<date>\d{8}|[\da-z]+[-/., 年]+[\da-z]+[-/., 月]+\d+)[.日]?(?:[t_,: ]*|, at | at )"
    r"(?P<clock>(?:\d.*)?)$"
)
_CLOCK = re.compile(
    r"(?P<h>\d\d?)(?:[:.h]?(?P<m>\d\d)(?:[:.]?(?P<s>\d\d(?:[.,]\d+)?))?)?\s*"
    r"(?:(?P<half>[ap])\.?m\.?)?\s*(?P<utc>z|utc|gmt)?\s*"
    r"(?:(?P<sign>[-+])(?P<zh>[01]?\d):?(?P<zm>[0-5]\d)?)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Stamps:
    """Times as they were written: in UTC where `zoned`, and on a local clock elsewhere."""

    micros: NDArray[np.int64]
    zoned: NDArray[np.bool_]
    spelling: str
    zone_names: pa.Array | None = None  # each cell's abbreviation, or null
    intervals: bool = False


def parse_times(cells: Cells, time_format: str | None, *, joined: bool = False) -> Stamps:
    kind = cells.values.type
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        refuse_empty(cells, cells.values)
        stamps = _stamps(cells.values, "a stored time")
    else:
        cells = replace(cells, values=as_text(cells))
        refuse_empty(cells, cells.values)
        stamps = _from_text(cells, time_format, joined)
    outside = (stamps.micros < _FIRST) | (stamps.micros >= _LAST)
    if outside.any():
        raise cells.error(int(outside.argmax()), f"is not in the years 1000 to 2999; {SET_FORMAT}")
    return stamps


def _from_text(cells: Cells, time_format: str | None, joined: bool) -> Stamps:
    if time_format in _COUNTS:
        return _from_count(cells, time_format)
    directives = re.findall("%([^%])", time_format or "")
    if len(set(directives)) < len(directives):
        raise cells.error(
            0, "has a `time_format` that names a part twice; of an interval, give the start's alone"
        )
    is_whole = time_format and _fits(cells.values[0].as_py(), time_format)
    starts = None if is_whole else interval_starts(cells.values, joined=joined)
    if starts is not None:
        cells = replace(cells, values=starts)
    names = None
    if not time_format or time_format.endswith("%Z"):
        cells, names = _without_zone_names(cells)
        time_format = time_format and time_format.removesuffix("%Z").rstrip()
    stamps = _with_format(cells, time_format) if time_format else _infer(cells)
    spelling = stamps.spelling + ", the start of an interval" * (starts is not None)
    return replace(stamps, spelling=spelling, zone_names=names, intervals=starts is not None)


def _fits(text: str, time_format: str) -> bool:
    with suppress(ValueError, re.error):
        return bool(datetime.strptime(text, time_format))
    return False


def _without_zone_names(cells: Cells) -> tuple[Cells, pa.Array | None]:
    """The cells less any abbreviation such as EST, and those."""
    # Looking for a suffix is far cheaper than for the pattern.
    if not any(pc.ends_with(cells.values, end).true_count for end in ("T", ")", "MSK", "UTC")):
        return cells, None
    split = pc.extract_regex(cells.values, _ZONE_NAME)
    if split.null_count == len(split):
        return cells, None
    bare = pc.coalesce(pc.struct_field(split, [0]), cells.values)
    return replace(cells, values=bare), pc.struct_field(split, [1])


def _stamps(times: pa.Array, spelling: str) -> Stamps:
    zone = getattr(times.type, "tz", None)
    micros = times.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64())
    return Stamps(to_numpy(micros).copy(), np.full(len(times), zone is not None), spelling)


def _from_count(cells: Cells, unit: str) -> Stamps:
    text = cells.values
    if unit == "unix_ns":  # a float could not hold them
        text = pc.replace_substring_regex(text, r"(\d)\d{3}$", r"\1")
    wrong = ~flags(pc.match_substring_regex(text, r"^-?\d{1,16}([.,]\d*)?$"))
    if wrong.any():
        raise cells.error(int(wrong.argmax()), f"is not a time in {unit} form; {SET_FORMAT}")
    size, zero = _COUNTS[unit]
    counts = to_numpy(pc.replace_substring(text, ",", ".").cast(pa.float64()))
    # A day's fraction is written to a few digits only.
    grain = MICROS_PER_SECOND if unit == "excel" else 1
    micros = np.clip(np.rint(counts * (size / grain)) * grain + zero, _FIRST - DAY, _LAST + DAY)
    return Stamps(micros.astype(np.int64), np.full(len(micros), unit != "excel"), unit)


def _with_format(cells: Cells, time_format: str) -> Stamps:
    """Arrow parses in bulk. Python's strptime decides every cell that Arrow may have got wrong."""
    with suppress(pa.ArrowInvalid, ValueError):
        # A sheet's true dates come as ISO text, whatever format they were shown in.
        if not re.match(r"%Y\W?%d", time_format):
            return _iso(cells.values)
    directives = set(re.findall("%(.)", time_format))
    if not directives & set("YyGcx"):
        raise cells.error(0, "needs a year; give `time_format` a %Y, or name all parts in `time`")
    if "Z" in directives:
        raise cells.error(0, "has a zone's name; spell it out in `time_format` and set `timezone`")
    parsed = pa.nulls(len(cells.values), pa.timestamp("us"))
    if directives <= set("YymdbBHMS"):
        parsed = pc.strptime(cells.values, time_format, "us", error_is_null=True)
    stamps = _stamps(parsed, time_format)
    # Arrow reads 31 April as 1 May, and 07 as the year 7.
    month, day = to_numpy(pc.month(parsed)), to_numpy(pc.day(parsed))
    rolled = np.isin(month, (3, 5, 7, 10, 12)) & (day <= np.where(month == 3, 3, 1))
    doubtful = np.flatnonzero(flags(parsed.is_null()) | rolled | (stamps.micros < _FIRST))
    for at, text in zip(
        doubtful.tolist(), cells.values.take(arrow.numbers(doubtful)).to_pylist(), strict=True
    ):
        try:
            time = datetime.strptime(text, time_format)
        except (ValueError, re.error):
            raise cells.error(
                at, f"does not fit `time_format` {time_format!r}; correct one of them"
            ) from None
        stamps.zoned[at] = time.tzinfo is not None
        since = time.replace(tzinfo=None) - _EPOCH - (time.utcoffset() or timedelta())
        stamps.micros[at] = since // _MICROSECOND
    if "y" in directives:
        # %y puts 61 in 2061.
        late = stamps.micros > (datetime.now(UTC).timestamp() * MICROS_PER_SECOND + 3653 * DAY)
        if late.any():
            raise cells.error(int(late.argmax()), "has no clear century; write four-digit years")
    return stamps


def _iso(text: pa.Array) -> Stamps:
    zone = "UTC" if datetime.fromisoformat(text[0].as_py()).tzinfo else None
    return _stamps(text.cast(pa.timestamp("us", zone)), "ISO 8601")


def _infer(cells: Cells) -> Stamps:
    with suppress(pa.ArrowInvalid, ValueError):
        return _iso(cells.values)
    first = cells.values[0].as_py()
    is_compact = re.fullmatch(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d\d){0,3}", first)
    if not is_compact and re.fullmatch(r"1\d{9}((\d{3})?\.\d*|(\d{3}){0,3})", first):
        return _from_count(cells, _UNIX_DIGITS[len(first.partition(".")[0])])
    if periods := read_periods(cells):
        return Stamps(periods[0] * DAY, np.zeros(len(cells.values), bool), periods[1])
    split = pc.extract_regex(cells.values, _DATE_THEN_CLOCK)
    if split.null_count:
        at = int(flags(split.is_null()).argmax())
        raise cells.error(at, _why_no_time(cells.values[at].as_py()))
    # Each distinct date and each distinct time of day is parsed once.
    dates, clocks = (split.field(part).dictionary_encode() for part in ("date", "clock"))
    days, order = read_dates(cells, dates)
    read = [_read_clock(clock) for clock in clocks.dictionary.to_pylist()]
    which = to_numpy(clocks.indices)
    if None in read:
        unread = read.index(None)
        problem = _why_no_clock(clocks.dictionary[unread].as_py())
        raise cells.error(int((which == unread).argmax()), problem)
    within, zoned = np.array(read, np.int64)[which].T
    return Stamps(days * DAY + within, zoned.astype(bool), order)


def _why_no_time(text: str) -> str:
    if re.fullmatch(r"[A-Za-z]{3}-\d\d", text):
        return 'has a two-digit year, or none; set `time_format`, such as "%b-%y"'
    if re.fullmatch(r"[-\d.,]+", text):
        return 'is a number; set `time_format` to "unix", "unix_ms" or "excel", or check `time`'
    if _CLOCK.fullmatch(text):
        return 'has no date; name both columns, as in time = ["date", "time"]'
    return "is not a time; correct or remove the row, or set `time`, `time_format` or `header`"


def _why_no_clock(text: str) -> str:
    if re.fullmatch(r"\d{1,3}", text):
        return (
            "has no hour of the day; if that part counts each day's periods from 1, set "
            "`period_minutes` to their length, such as 30"
        )
    return (
        "has a time of day or a zone that is not clear; write the zone as an offset such as "
        "+01:00, or set `time_format` and `timezone`"
    )


def _read_clock(text: str) -> tuple[int, bool] | None:
    """Microseconds from midnight, and whether the text stated a zone that moved them to UTC."""
    match = _CLOCK.fullmatch(text or "0")
    if not match:
        return None
    hour, minute = int(match["h"]), int(match["m"] or 0)
    second = float((match["s"] or "0").replace(",", "."))
    if minute > 59 or second >= 60 or (hour, minute, second) > (24, 0, 0):
        return None
    if match["half"]:
        if not 1 <= hour <= 12:
            return None
        hour = hour % 12 + 12 * (match["half"].lower() == "p")
    if match["sign"]:
        minute -= int(match["sign"] + "1") * (60 * int(match["zh"]) + int(match["zm"] or 0))
    micros = round((3600 * hour + 60 * minute + second) * MICROS_PER_SECOND)
    return micros, bool(match["utc"] or match["sign"])
