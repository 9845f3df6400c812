"""Read written dates, weeks, months, quarters and years as days since 1970."""

import re
from contextlib import suppress
from datetime import date, datetime

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from peer.data.tables.arrow import to_numpy
from peer.data.tables.table import Cells

SET_FORMAT = "correct it or set `time_format`"
_EPOCH = date(1970, 1, 1).toordinal()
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


def read_periods(cells: Cells) -> tuple[NDArray[np.int64], str] | None:
    """The first day of each period and their name, if the first cell names one."""
    first = cells.values[0].as_py()
    kind = next((kind for kind in _PERIODS if _first_day(first, kind) is not None), None)
    if kind is None:
        return None
    distinct = cells.values.dictionary_encode()
    days = [_first_day(text, kind) for text in distinct.dictionary.to_pylist()]
    which = to_numpy(distinct.indices)
    if None in days:
        at = int((which == days.index(None)).argmax())
        raise cells.error(at, f"is not one of the {kind} like those before it; {SET_FORMAT}")
    return np.array(days, np.int64)[which], kind


def _first_day(text: str, kind: str) -> int | None:
    for pattern in _PERIODS[kind]:
        if match := re.fullmatch(pattern, text, re.IGNORECASE):
            found = match.groupdict()
            year, number = int(found["year"]), int(found.get("n", 1))
            with suppress(ValueError):
                if "name" in found:
                    number = datetime.strptime(found["name"], "%b").month
                if kind == "weeks":
                    return date.fromisocalendar(year, number, 1).toordinal() - _EPOCH
                month = 3 * number - 2 if kind == "quarters" else number
                return date(year, month, 1).toordinal() - _EPOCH
    return None


def read_dates(cells: Cells, dates: pa.DictionaryArray) -> tuple[NDArray[np.int64], str]:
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
        raise cells.error(at, f"is not a date like those before it; {SET_FORMAT}")
    for other in readings.values():
        if len(other) == len(days) and other != days:
            at = int((np.array(other) != days)[which].argmax())
            raise cells.error(at, _day_or_month(cells.values[at].as_py()))
    names = {"%Y": "year", "%m": "month", "%b": "month", "%d": "day"}
    spelling = "-".join(names[part] for part in best.split())
    return (np.array(days) - _EPOCH)[which], spelling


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
