"""Turn cells into times. A spelling is inferred only when no other reading fits every row."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from peer.base.errors import InputError
from peer.base.limits import MICROS_PER_SECOND
from peer.base.types import Floats
from peer.base.zones import DAY
from peer.data import arrow
from peer.data.arrow import flags, matches, to_numpy
from peer.data.layout import fold
from peer.data.table import ColumnCells

_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
_FIRST, _LAST = (np.datetime64(year, "us").astype(np.int64) for year in ("1000", "3000"))
_SERIAL_OF_1970 = 25_569  # the number that a spreadsheet gives its first day
# Microseconds in one unit, and at zero.
_COUNTS = {
    "unix": (MICROS_PER_SECOND, 0),
    "unix_ms": (1000, 0),
    "unix_us": (1, 0),
    "unix_ns": (1, 0),  # once three digits are dropped
    "excel": (DAY, -_SERIAL_OF_1970 * DAY),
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
_SET_FORMAT = "correct it or set `time_format`"
_NO_TIME = "is empty; give the row a time or remove it"
_DATE_FORMATS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%b %d %Y", "%Y %b %d")
_YEAR = r"(?P<year>1[6-9]\d\d|2[01]\d\d)"
_PERIODS = {
    "years": (_YEAR,),
    "quarters": (rf"{_YEAR}[-/ ]?q(?P<n>[1-4])", rf"q(?P<n>[1-4])[-/ ]?{_YEAR}"),
    "weeks": (rf"{_YEAR}[- ]?w(?P<n>\d\d?)",),
    "months": (
        rf"{_YEAR}(?:[-/]|[- ]?m)(?P<n>\d\d?)",
        rf"{_YEAR}\.?(?P<n>\d\d)",
        rf"(?P<n>\d\d?)[-/.]{_YEAR}",
        rf"(?P<name>[a-z]{{3}})[a-z]*[-/., ]*{_YEAR}",
        rf"{_YEAR}[-/ ]?(?P<name>[a-z]{{3}})[a-z]*",
    ),
}
_PART_NAMES = ("year", "quarter", "month", "day", "hour", "minute", "second")
_TO = "[ \u00a0]*(?:-|–|to)[ \u00a0]*"
_CLOCKS = (r"\d\d?", r"\d{4}", r"\d\d?[:.]\d\d", r"\d\d?:\d\d:\d\d", r"[\d:]{1,8} ?[AaPp][Mm]")
_HOUR_RANGE = rf"^(?P<date>.*[ T]|)(?P<hours>{'|'.join(clock + _TO + clock for clock in _CLOCKS)})$"
_DATED = r"(?:\d{4}|\d[./]\d\d?[./]\d\d)"
_INTERVAL = rf"^(?P<start>.*?{_DATED}.*?)(?: +(?:-|–|to) +.*{_DATED}|/\d{{4}}-\d\d-)"

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    r"((mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]* )?"
    r"(\d{4}[-/.年][01]?\d[-/.月][0-3]?\d日?|[0-3]?\d[-/.] ?[0-3]?\d[-/.] ?\d{4}|\d\d?/\d\d?/\d\d"
    rf"|\d\d?(st|nd|rd|th|\.)?[-/ ]{_MONTH}[-/, ]+\d\d(\d\d)?"
    rf"|{_MONTH} \d\d?(st|nd|rd|th)?,? \d{{4}})"
    rf"((t|,? | at )\d\d?[:.]\d\d.*)?|(19|20)\d\d-(0[1-9]|1[0-2])|{_MONTH}[- ]\d{{4}}",
    re.IGNORECASE,
)
# As pandas, Python and spreadsheets write them, and then ISO 8601.
_DURATIONS = (
    r"(?:(?P<d>-?\d+) days?,? ?)?"
    r"(?:(?P<sign>[-+]?)(?P<h>\d+):(?P<m>[0-5]\d)(?::(?P<s>[0-5]\d(?:\.\d+)?))?)?",
    r"(?P<all>-?)P(?:(?P<d>\d+)D)?(?:T(?:(?P<h>\d+)H)?(?:(?P<m>\d+)M)?(?:(?P<s>\d+(?:\.\d+)?)S)?)?",
)


@dataclass(frozen=True)
class Stamps:
    """Times as they were written: in UTC where `zoned`, and on a local clock elsewhere."""

    micros: NDArray[np.int64]
    zoned: NDArray[np.bool_]
    spelling: str
    zone_names: pa.Array | None = None  # each cell's abbreviation, or null
    intervals: bool = False


def is_date(text: str) -> bool:
    """Whether a cell looks like one. Only its column can tell the day from the month."""
    return _DATE.fullmatch(text) is not None


def written_days(cells: ColumnCells, time_format: str | None) -> Floats:
    """Dates as serial numbers. `time_format` settles those that could be read in two ways."""
    cells = replace(cells, values=as_text(cells))
    try:
        stamps = _from_text(cells, None)
    except InputError as error:
        if time_format is None or time_format in _COUNTS:
            raise InputError(f"{error}; or else write its dates as 2024-01-31") from None
        stamps = _from_text(cells, time_format)
    return stamps.micros / DAY + _SERIAL_OF_1970


def stored_days(values: pa.Array) -> Floats | None:
    """Stored dates as serial numbers, and durations and times of day as days. Else None."""
    kind = values.type
    if not pa.types.is_temporal(kind) or pa.types.is_interval(kind):
        return None
    unit = getattr(kind, "unit", "D" if pa.types.is_date32(kind) else "ms")
    counts = values.view(pa.int32() if kind.bit_width == 32 else pa.int64())
    if unit == "ns":  # a float could not hold them
        counts, unit = pc.divide(counts, arrow.numbers(np.array([1_000]))[0]), "us"
    per_day = {"D": 1, "s": 86_400, "ms": DAY // 1_000, "us": DAY}[unit]
    days = to_numpy(counts.cast(pa.float64(), safe=False), np.nan) / per_day
    return np.asarray(days + _SERIAL_OF_1970 if _are_dated(values) else days)


def _are_dated(values: pa.Array) -> bool:
    return bool(pa.types.is_timestamp(values.type) or pa.types.is_date(values.type))


def _are_stored_dates(cells: ColumnCells) -> bool:
    is_spelt = len(cells.stored) and len(cells) and np.isin(cells.lines, cells.stored).all()
    return is_date(cells.written(0)) if is_spelt else _are_dated(cells.values)


def duration(text: str) -> float | None:
    """In days, if the cell is one."""
    found = next(filter(None, (re.fullmatch(form, text, re.ASCII) for form in _DURATIONS)), None)
    if not found or not any(found[part] for part in "dhms"):
        return None
    days, hours, minutes, seconds = (float(found[part] or 0) for part in "dhms")
    clock, signs = 3_600 * hours + 60 * minutes + seconds, found.groupdict()
    total = days * 86_400 + (-clock if signs.get("sign") == "-" else clock)
    return (-total if signs.get("all") else total) / 86_400


def parse_times(
    parts: Sequence[ColumnCells], time_format: str | None
) -> tuple[ColumnCells, Stamps]:
    """The cells as one column, and their times."""
    if _are_stored_dates(parts[0]) and not (time_format or "").startswith("%Y-%m-%d"):
        time_format = None  # it is for text, and these are spelt as in ISO 8601
    cells = parts[0] if len(parts) == 1 else _joined(parts, time_format)
    if _are_dated(cells.values):
        cells.refuse(flags(cells.values.is_null()), _NO_TIME)
        stamps = _stamps(cells.values, "a stored time")
    else:
        text = replace(cells, values=_filled(cells))
        stamps = _from_text(text, time_format, joined=len(parts) > 1)
    is_outside = (stamps.micros < _FIRST) | (stamps.micros >= _LAST)
    cells.refuse(is_outside, f"is not in the years 1000 to 2999; {_SET_FORMAT}")
    return cells, stamps


def _from_text(cells: ColumnCells, time_format: str | None, *, joined: bool = False) -> Stamps:
    if time_format in _COUNTS:
        if not joined and not is_date(cells.written(0)):
            return _from_count(cells, time_format)
        time_format = None  # it is for another column, or the sheet now shows dates
    directives = re.findall("%([^%])", time_format or "")
    if len(set(directives)) < len(directives):
        raise cells.error(
            0, "has a `time_format` that names a part twice; of an interval, give the start's alone"
        )
    is_whole = time_format and _fits(cells.values[0].as_py(), time_format)
    starts = None if is_whole else _interval_starts(cells.values, joined=joined)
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


def _without_zone_names(cells: ColumnCells) -> tuple[ColumnCells, pa.Array | None]:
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


def _from_count(cells: ColumnCells, unit: str) -> Stamps:
    text = cells.values
    if unit == "unix_ns":  # a float could not hold them
        text = pc.replace_substring_regex(text, r"(\d)\d{3}(\.0)?$", r"\1")
    is_count = matches(text, r"^-?\d{1,16}([.,]\d*)?$")
    cells.refuse(~is_count, f"is not a time in {unit} form; {_SET_FORMAT}")
    size, zero = _COUNTS[unit]
    counts = to_numpy(pc.replace_substring(text, ",", ".").cast(pa.float64()))
    # A day's fraction is written to a few digits only.
    grain = MICROS_PER_SECOND if unit == "excel" else 1
    micros = np.clip(np.rint(counts * (size / grain)) * grain + zero, _FIRST - DAY, _LAST + DAY)
    return Stamps(micros.astype(np.int64), np.full(len(micros), unit != "excel"), unit)


def _with_format(cells: ColumnCells, time_format: str) -> Stamps:
    """Arrow parses in bulk. Python's strptime decides every cell that Arrow may have got wrong."""
    with suppress(pa.ArrowInvalid, ValueError):
        # A sheet's true dates are saved as ISO text, whatever format they were shown in.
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
        cells.refuse(late, "has no clear century; write four-digit years")
    return stamps


def _iso(text: pa.Array) -> Stamps:
    zone = "UTC" if datetime.fromisoformat(text[0].as_py()).tzinfo else None
    return _stamps(text.cast(pa.timestamp("us", zone)), "ISO 8601")


def _infer(cells: ColumnCells) -> Stamps:
    with suppress(pa.ArrowInvalid, ValueError):
        return _iso(cells.values)
    first = cells.values[0].as_py()
    is_compact = re.fullmatch(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d\d){0,3}", first)
    if not is_compact and re.fullmatch(r"1\d{9}(\d{3}){0,3}(\.\d*)?", first):
        return _from_count(cells, _UNIX_DIGITS[len(first.partition(".")[0])])
    if kind := next((kind for kind in _PERIODS if _first_day(first, kind) is not None), None):
        return _from_periods(cells, kind)
    split = pc.extract_regex(cells.values, _DATE_THEN_CLOCK)
    if split.null_count:
        at = int(flags(split.is_null()).argmax())
        raise cells.error(at, _why_no_time(cells.values[at].as_py()))
    # Each distinct date and each distinct time of day is parsed once.
    dates, clocks = (split.field(part).dictionary_encode() for part in ("date", "clock"))
    days, order = _read_dates(cells, dates)
    read = [_read_clock(clock) for clock in clocks.dictionary.to_pylist()]
    which = to_numpy(clocks.indices)
    if None in read:
        unread = read.index(None)
        cells.refuse(which == unread, _why_no_clock(clocks.dictionary[unread].as_py()))
    if {clock[-3:] for clock in clocks.dictionary.to_pylist()} == {".00", ".50"}:
        cells.refuse(matches(cells.values, r"\.50$"), "may be half past; write its time as 10:30")
    within, zoned = np.array(read, np.int64)[which].T
    return Stamps(days * DAY + within, zoned.astype(bool), order)


def _why_no_time(text: str) -> str:
    if re.fullmatch(r"[A-Za-z]{3}-\d\d", text):
        return 'has a two-digit year, or none; set `time_format`, such as "%b-%y"'
    if re.fullmatch(r"[-\d.,]+", text):
        return 'is a number; set `time_format` to "unix", "unix_ms" or "excel", or check `time`'
    if re.match(r"\d{5} ", text):
        return "starts with a spreadsheet's serial number; format that column as dates"
    if _CLOCK.fullmatch(text):
        return 'has no date; name both columns, as in time = ["date", "time"]'
    return "is not a time; correct or remove the row, or set `time`, `time_format` or `header`"


def _why_no_clock(text: str) -> str:
    if re.fullmatch(r"0?\d{1,3}", text):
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


def _from_periods(cells: ColumnCells, kind: str) -> Stamps:
    written, which = cells.distinct()
    days = np.array([_first_day(text, kind) for text in written], float)[which]
    cells.refuse(np.isnan(days), f"is not one of the {kind} like those before it; {_SET_FORMAT}")
    return Stamps(days.astype(np.int64) * DAY, np.zeros(len(days), bool), kind)


def _first_day(text: str, kind: str) -> int | None:
    for pattern in _PERIODS[kind]:
        if match := re.fullmatch(pattern, text, re.IGNORECASE):
            found = match.groupdict()
            year, number = int(found["year"]), int(found.get("n", 1))
            with suppress(ValueError):
                if "name" in found:
                    number = datetime.strptime(found["name"], "%b").month
                if kind == "weeks":
                    return date.fromisocalendar(year, number, 1).toordinal() - _EPOCH.toordinal()
                month = 3 * number - 2 if kind == "quarters" else number
                return date(year, month, 1).toordinal() - _EPOCH.toordinal()
    return None


def _read_dates(cells: ColumnCells, dates: pa.DictionaryArray) -> tuple[NDArray[np.int64], str]:
    """Days since 1970 under the one order of day, month and year that fits, and its name."""
    which = to_numpy(dates.indices)
    words = [_date_words(text) for text in dates.dictionary.to_pylist()]
    readings: dict[str, list[int]] = {}
    for order in _DATE_FORMATS:
        days = readings[order] = []
        with suppress(ValueError):
            for text in words:
                days.append(datetime.strptime(text, order).toordinal())
    best = max(readings, key=lambda order: len(readings[order]))
    days = readings[best]
    if len(days) < len(words):
        at = int((which == len(days)).argmax())
        if not re.search(r"\d{4}", words[len(days)]):
            raise cells.error(
                at, 'has a two-digit year; set `time_format`, such as "%d/%m/%y %H:%M"'
            )
        raise cells.error(at, f"is not a date like those before it; {_SET_FORMAT}")
    for other in readings.values():
        if len(other) == len(days) and other != days:
            at = int((np.array(other) != days)[which].argmax())
            raise cells.error(at, _day_or_month(cells.values[at].as_py()))
    names = {"%Y": "year", "%m": "month", "%b": "month", "%d": "day"}
    spelling = "-".join(names[part] for part in best.split())
    return (np.array(days) - _EPOCH.toordinal())[which], spelling


def _date_words(text: str) -> str:
    if text.isdecimal():
        return f"{text[:4]} {text[4:6]} {text[6:]}"
    text = re.sub(r"(?i)(?<=\d)(st|nd|rd|th)", "", text)
    return " ".join(w[:3] if w.isalpha() else w for w in re.findall(r"[\dA-Za-z]+", text))


def _day_or_month(text: str) -> str:
    def spelt(*directives: str) -> str:
        rest = iter((*directives, "%Y", "%I" if "m" in text.lower() else "%H", "%M", "%S", "%f"))
        zoned = re.sub(r"(?i)(?<=:\d\d)( ?)(z|[-+]\d\d:?\d\d)$", r"\1%z", text)
        return re.sub(r"(?i)[ap]m", "%p", re.sub(r"\d+", lambda _: next(rest, ""), zoned))

    return (
        f"could have the day or the month first; set `time_format` to {spelt('%d', '%m')!r} "
        f"or {spelt('%m', '%d')!r}"
    )


def as_text(cells: ColumnCells) -> pa.Array:
    values = cells.values
    if pa.types.is_nested(values.type):
        raise cells.error(0, "is not a time; set `time` to another column")
    if pa.types.is_floating(values.type):
        with suppress(pa.ArrowInvalid):  # whole numbers would be spelt with an exponent
            cells = replace(cells, values=values.cast(pa.int64()))
    return pc.utf8_trim_whitespace(cells.as_text())


def _filled(cells: ColumnCells) -> pa.Array:
    """As text, none of which is empty."""
    text = as_text(cells)
    cells.refuse(to_numpy(pc.binary_length(text)) == 0, _NO_TIME)
    return text


def _joined(parts: Sequence[ColumnCells], time_format: str | None) -> ColumnCells:
    """One column of times from, say, a date and an hour, or year, month, day and hour."""
    name = ", ".join(part.name for part in parts)
    if time_format and time_format not in _COUNTS:
        return replace(parts[0], name=name, values=_join(" ", *map(as_text, parts)))
    if all(fold(part.name) in _PART_NAMES for part in parts):
        parts = sorted(parts, key=lambda part: _PART_NAMES.index(fold(part.name)))
    texts = [_filled(part) for part in parts]
    first = texts[0][0].as_py()
    date_parts = 3 if len(first) <= 4 or first.isalpha() else 1
    if len(parts) == 2 and date_parts == 3:
        texts[1] = _month_or_quarter(parts[1], texts[1])
    text = _join("-", *texts[:date_parts])
    # A logger's 0, 10, …, 100, 110 are hours and minutes in one.
    is_joint = len(texts) == date_parts + 1 and matches(texts[-1].unique(), r"^\d{3}$").any()
    if clock := [pc.utf8_lpad(part, 4 if is_joint else 2, "0") for part in texts[date_parts:]]:
        if date_parts == 1:  # a sheet or Parquet file may give the date a time of midnight
            text = pc.replace_substring_regex(text, r"[ T]00:00(:00(\.0+)?)?$", "")
        text = _join(" ", text, _join(":", *clock))
    return replace(parts[0], name=name, values=text)


def _interval_starts(text: pa.Array, *, joined: bool) -> pa.Array | None:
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


def _month_or_quarter(part: ColumnCells, text: pa.Array) -> pa.Array:
    """The second of two parts, after a year. Only its name tells a quarter from a month."""
    if re.search(r"^q$|qtr|qu?art|trimest", fold(part.name)):
        return pc.replace_substring_regex(text, r"^(\d)$", r"Q\1")
    if re.search("week", fold(part.name)):
        return pc.replace_substring_regex(text, r"^(\d\d?)$", r"W\1")
    return text


def _join(separator: str, *texts: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(*texts, arrow.text(separator))
