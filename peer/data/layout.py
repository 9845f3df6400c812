"""Find where the table starts in a file's first rows, and its columns by name or position."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from peer.base.errors import InputError
from peer.data import spelling
from peer.data.source import Column
from peer.data.spelling import EMPTY_WORDS

HEAD_ROWS = 100
_LISTED = 20
_UNIT_ROWS = 3  # below the header, as a logger writes units and then how it sampled
_NUMBER = r"[-+−]?[.,]?\d[\d.,'\s]*(e[-+]?\d+)?"
_TIME = r".*\d[-/.:]\d+[-/.:]\d.*|\d+:\d\d.*|.*\d.*[ ,/-]\d{4}\b.*|\d{4}-\d\d|\d{8}T\d+.*"
_CLOCKED = re.compile(_TIME, re.IGNORECASE)
_VALUE = re.compile(f"{_NUMBER}|{_TIME}", re.IGNORECASE)

Row = Sequence[str]


@dataclass(frozen=True)
class Layout:
    names: tuple[str, ...]
    header_line: int  # from 1; 0 if there is no header
    rows_above: int  # all rows before the first of data
    is_numeric: bool  # so a line of prose among its rows is a note, and no row
    headings: Sequence[Row]  # the names and units, which a file of joined files repeats
    starts_with_value: bool  # so a line that starts with prose is one too

    def described(self, unit: str) -> str:
        header = f"header on {unit} {self.header_line}" if self.header_line else "no header"
        return f"{header}, data from {unit} {self.rows_above + 1}"


def quote(value: object, most: int = 40) -> str:
    """A cell or name for a message: short, on one line and without control characters."""
    text = str(value)
    return repr(text if len(text) <= most else text[: most - 1] + "…")


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(map(quote, names[:_LISTED])) + more


def fold(name: str) -> str:
    """A name without the differences of case, spacing and Unicode form."""
    plain = unicodedata.normalize("NFKC", name).casefold().strip("\ufeff\u200b# ")
    return " ".join(plain.replace("_", " ").split())


def is_value(cell: str) -> bool:
    """Whether a cell looks like a number or a time, and so not like a column's name."""
    text = cell.strip()
    return len(text) <= 64 and bool(_VALUE.fullmatch(text) or spelling.digits(text))


def is_prose(cell: str) -> bool:
    """Whether a cell looks like the start of a remark, and not like a time or a number."""
    text = cell.strip()
    is_dated = is_value(text[:20]) or re.match(r"(\w+\W+){1,3}\d", text[:20]) is not None
    return not text[:1].isdigit() and " " in text and not is_dated


def usual_width(rows: Sequence[Row]) -> int:
    """The number of cells in most of the later rows, which lie below any title."""
    widths = [len(row) for row in rows if any(row)]
    counts = Counter(widths[len(widths) // 2 :])
    return max(counts, key=lambda width: (counts[width], width), default=0)


def names_found(row: Row, wanted: Sequence[Column]) -> int:
    named = (name for name in wanted if isinstance(name, str))
    names = {fold(name) for name in named if not name.isdecimal() or int(name) > len(row)}
    return len(names & set(map(fold, row))) if names else 0


def find_layout(rows: Sequence[Row], wanted: Sequence[Column], header: int | None) -> Layout:
    rows = [[cell.strip() for cell in row] for row in rows]
    width = usual_width(rows)
    valued = _value_columns(rows, width)
    if header is None:
        header = _header_line(rows, wanted, valued)
        start = header or _first_data_row(rows, valued)
    else:
        start = header
    names = list(rows[header - 1]) if 0 < header <= len(rows) else []
    while header and start < min(len(rows), header + _UNIT_ROWS):
        if not _holds_units(rows[start], rows[start + _UNIT_ROWS :], valued):
            break
        start += 1
    while len(names) > width and not names[-1]:
        names.pop()
    if 0 < len(names) == width - 1 and any(len(row) == width and row[-1] for row in rows[start:]):
        raise InputError(
            f"line {header} names {len(names)} columns but the rows have {width} cells; "
            "name every column, and quote cells that hold the delimiter"
        )
    names += [""] * (width - len(names))
    if not header:
        names = [f"column {position}" for position in range(1, width + 1)]
    headings = [row for row in rows[header - 1 : start] if header and not all(map(is_value, row))]
    is_numeric = len(valued) > 1 or 0 in valued
    return Layout(tuple(names), header, start, is_numeric, headings, 0 in valued)


def _value_columns(rows: Sequence[Row], width: int) -> list[int]:
    filled = [row for row in rows if len(row) == width and any(row)]
    later = filled[len(filled) // 2 :][-9:]
    return [at for at in range(width) if 3 * sum(is_value(row[at]) for row in later) > len(later)]


def _first_data_row(rows: Sequence[Row], valued: Sequence[int]) -> int:
    width = usual_width(rows)
    for at, row in enumerate(rows):
        values = [column < len(row) and is_value(row[column]) for column in valued]
        is_title = len(row) == 1 < width or (row and row[0].startswith("#"))
        is_valued = any(values) and (values[0] or 2 * sum(values) > len(values))
        if is_valued and not is_title and not _describes_the_file(rows, at, valued):
            return at
    return 0


def _describes_the_file(rows: Sequence[Row], at: int, valued: Sequence[int]) -> bool:
    """Whether a row with values, such as a site's position, is unlike the data and above names."""

    def shape(row: Row) -> list[bool]:
        cells = [row[column] if column < len(row) else "" for column in valued]
        times = (bool(_CLOCKED.fullmatch(cell)) for cell in cells)
        return [len(row) == usual_width(rows), is_value(cells[0]), *times]

    def is_names(row: Row) -> bool:
        cells = [row[column].lower() if column < len(row) else "" for column in valued]
        return not any(map(is_value, row)) and not {*cells} & {*EMPTY_WORDS}

    later = [row for row in rows[at + 1 :] if any(row)]
    if len(valued) < 2 or not any(map(is_names, later[:_UNIT_ROWS])):
        return False
    return shape(rows[at]) != shape(later[len(later) * 3 // 4])


def _header_line(rows: Sequence[Row], wanted: Sequence[Column], valued: Sequence[int]) -> int:
    start = _first_data_row(rows, valued)
    found = [names_found(row, wanted) for row in rows[: start + 3 if valued else None]]
    if any(found):
        fullest = max(
            range(len(found)), key=lambda at: (found[at], sum(map(bool, rows[at])) * found[at])
        )
        return fullest + 1
    if not valued:
        return next((at + 1 for at, row in enumerate(rows) if any(row)), 0)
    if _counts_columns(rows[start]):
        return start + 1
    filled = [sum(bool(cell) and not is_value(cell) for cell in row) for row in rows[:start]]
    # A wider row describes the file, and so does one that has a row of values beneath it.
    below = max((at + 1 for at in range(start) if any(map(is_value, rows[at]))), default=0)
    if (width := usual_width(rows)) in filled[below:]:
        return filled.index(width, below) + 1
    # The fullest row above the data; a title has too few cells.
    if filled and max(filled) >= max(len(valued) - 1, min(2, width)):
        return filled.index(max(filled)) + 1
    return 0


def _counts_columns(row: Row) -> bool:
    """Whether the row is the 0, 1, 2, … that pandas writes for unnamed columns, or is of years."""
    numbers = [cell for cell in row if is_value(cell)]
    if len(numbers) < 3 or not re.fullmatch(r"0|(19|20)\d\d", numbers[0]):
        return False
    return numbers == [str(int(numbers[0]) + at) for at in range(len(numbers))]


def _holds_units(row: Row, later: Sequence[Row], valued: Sequence[int]) -> bool:
    """Whether a row has words in place of all values, and nothing that a row of data would."""
    unsaid = {*spelling.NO_QUANTITY, *spelling.MARKS, *spelling.TRUTHS}
    words = {at: cell for at, cell in enumerate(row) if spelling.as_mark(cell) not in unsaid}
    if not words:  # a dash is the unit of a plain number
        return any(cell in spelling.DASHES for cell in row)
    if any(map(is_value, row)) or not words.keys() & valued:
        return False
    text = {(at, word) for at, word in words.items() if at not in valued}
    if 0 in valued:  # most likely a time or an id, which no row of data lacks
        return not any(text.intersection(enumerate(other)) for other in later)
    return all(word[0] in "([" for _, word in text)


def find_columns(
    names: Sequence[str], columns: Sequence[Column], setting: str | None = None
) -> list[int]:
    """The index of each column. Pieces of a name that a flag split at its commas are rejoined."""
    known = set(map(fold, names))
    with_commas = {tuple(map(fold, name.split(","))): name for name in names if "," in name}
    found, left = [], list(columns)
    while left:
        column, count = left[0], 1
        for pieces, name in sorted(with_commas.items(), key=lambda item: len(item[0])):
            given = tuple(fold(str(piece)) for piece in left[: len(pieces)])
            if given == pieces and not known.issuperset(pieces):
                column, count = name, len(pieces)
        found.append(find_column(names, column, setting))
        del left[:count]
    return found


def find_column(names: Sequence[str], column: Column, setting: str | None = None) -> int:
    """The index of a column. An exact name wins over another spelling, and that over a position."""
    if isinstance(column, str):
        matches = [at for at, name in enumerate(names) if name == column] or [
            at for at, name in enumerate(names) if fold(name) == fold(column)
        ]
        matches = matches or [
            at for at, name in enumerate(names) if not name and column == f"column {at + 1}"
        ]
        if len(matches) > 1:
            raise InputError(
                f"columns {matches[0] + 1} and {matches[1] + 1} are both named {quote(column)}; "
                "give the position of the one you mean"
            )
        if matches:
            return matches[0]
    if str(column).isdecimal() and 1 <= int(column) <= len(names):
        return int(column) - 1
    spelt = {fold(name): name for name in names}
    near = difflib.get_close_matches(fold(str(column)), spelt, n=1)
    guess = f" (did you mean {quote(spelt[near[0]])}?)" if near else ""
    remedy = f"set `{setting}` to" if setting else "use"
    raise InputError(
        f"there is no column {quote(column)}{guess}; {remedy} a position from 1 to {len(names)} "
        f"or one of {listed(names)}"
    )
