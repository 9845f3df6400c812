"""How one cell is spelt: as a mark, a number, a category, a class or an id.

Peers match these spellings, and listings and models that exist were made with them. So a change
needs a new value of `Source.spelling`. Each depends on no other row, and so gives none away.
"""

import math
import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

from peer.data.source import Source

# Lower case. These hold no value wherever they stand.
# A spreadsheet's errors are among them, as a workbook gives those as empty cells.
EMPTY_WORDS = (
    *("", "na", "n/a", "nan", "null", "<na>", "\\n"),
    *("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!"),
    *("#nv", "#wert!", "#bezug!", "#zahl!", "#valeur!", "#nombre!", "#n/d", "#¡valor!", "#¡div/0!"),
)
_UNKNOWN = frozenset({*EMPTY_WORDS, "?", "n.a.", "-nan"})
NO_QUANTITY = _UNKNOWN | {"nat"}
# These may hold no value, or one such as 0. Among text, only the dashes are in doubt.
DASHES = frozenset({"-", "--", "---", "–", "—", "−"})
MARKS = DASHES | {"nil", "none", "."}
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
TRUTHS = {"false": "0", "true": "1"}

SPACERS = " '\u2019\u00a0\u202f\u2009"  # between thousands
OTHER_MARK = {".": ",", ",": "."}
_CODES = "USD|EUR|GBP|JPY|CHF|CAD|AUD|NZD|CNY|INR|BRL|MXN|ZAR|SEK|NOK|DKK|PLN|CZK|HUF|RUB|SGD|HKD"
_CURRENCY = re.compile(
    rf"[A-Z]{{0,3}}\$|[¢-¥₠-⃀฿円元]|(?<![A-Za-z])({_CODES}|kr\.?|zł|Kč|Fr\.|Rs\.?)(?![A-Za-z])"
)
_SIGNS = {"usd": "$", "us$": "$", "eur": "€", "gbp": "£", "jpy": "¥", "inr": "₹"}
_ADORNED = re.compile(r"(?P<sign>[-+]?) ?(?P<digits>.*?) ?(?P<share>[%‰]?) ?(?P<minus>-?)")
# Dashes as minus signs, and the Arabic and full-width signs of numbers.
_SYMBOLS = str.maketrans(
    "−–\u066b\u066c\u066a\uff0c\uff0e\uff05\uff04\uffe5", "--.,%,.%$¥", "\u200e\u200f"
)

_WHOLE = re.compile(r"\+?(\d+)(,0{1,2}|\.0+)?", re.ASCII)
_GROUPED = re.compile(r"([1-9]\d{0,2}([,.' \u2019])\d{3}(?:\2\d{3})*)(?:[.,]0{1,2})?", re.ASCII)
_SCIENTIFIC = re.compile(r"\d(?:[.,](\d+))?[eE]\+(\d\d?)", re.ASCII)
_ROUNDED_FROM = 11  # the exponent from which a spreadsheet shows, and saves, only six digits
SHEET_DIGITS = 15  # that a spreadsheet keeps of a number
_CASELESS_ID = re.compile(
    r"[^@\s]+@[^@\s]+\.[a-z]{2,}|\{?[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}\}?|[\da-f]{24,}",
    re.IGNORECASE,
)


def number_pattern(mark: str) -> str:
    """Numbers with this decimal mark, and thousands grouped in any usual way."""
    group = f"[{OTHER_MARK[mark]}{SPACERS}]"
    whole = rf"\d+|[1-9]\d{{0,2}}({group}\d{{3}})+|[1-9]\d?({group}\d\d)+{group}\d{{3}}"
    return rf"^[-+]?(({whole})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"


_NUMBER = re.compile("|".join(map(number_pattern, ".,")), re.ASCII)


def digits(text: str, *, adorned: bool = True) -> str | None:
    """A number without its currency, brackets or percent sign. Its decimal mark is left open."""
    if _NUMBER.match(text := text.replace("−", "-")):
        return text
    if not adorned or len(text) > 64:
        return None
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), text.translate(_SYMBOLS))
    text = _CURRENCY.sub("", text, count=1).strip()
    text = re.sub(r"^\( ?(.*?) ?\) ?(%?)$", r"-\1\2", text)  # an accountant's minus
    text = re.sub(r"(?<=\d)[.,]-$", "", text)  # a whole amount
    if not (found := _ADORNED.fullmatch(text)):
        return None
    power = {"": "", "%": "e-2", "‰": "e-3"}[found["share"]]
    bare = found["minus"] + found["sign"] + found["digits"] + power
    return bare if _NUMBER.match(bare) else None


def currency(text: str) -> str:
    found = _CURRENCY.search(text.translate(_SYMBOLS))
    sign = found[0].lower().rstrip(".") if found else ""
    return _SIGNS.get(sign, sign)


def as_mark(text: str) -> str:
    """A cell as it is compared with marks. An accountant's zero, "$ -", is a dash."""
    bare = _CURRENCY.sub("", text).strip()
    return bare if bare in DASHES else " ".join(text.lower().split())


def spell(value: object) -> str:
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    text = unicodedata.normalize("NFKC", text).strip()
    if whole := re.fullmatch(r"([-+]?\d{1,18})[.,]0+", text):
        return str(int(whole[1]))
    # numpy.savetxt writes 3 as 3.000000000000000000e+00.
    if re.fullmatch(r"-?\d\.\d+[eE]\+0\d", text) and float(text).is_integer():
        return str(int(float(text)))
    return text.lower() if text.lower() in ("true", "false") else text


def numerals(numbers: Sequence[float]) -> list[str]:
    """As `spell` gives each, but quickly, and "" for one that is not finite."""
    return [repr(n + 0.0).removesuffix(".0") if math.isfinite(n) else "" for n in numbers]


def category(value: object, release: int = 3) -> str:
    """One name for a word however it was typed, or "" for an empty cell.

    Codes of a letter or two, such as Aa and AA, may well differ only in case. NA is such a code.
    """
    name = spell(value)
    if name.lower() in (EMPTY_WORDS if release == 2 else _UNKNOWN - {"na"}):
        return ""
    bare = " ".join(name.split()).rstrip(". ") or name
    if len(bare) <= 2 and bare.lower() not in ("no", "ok"):
        return bare
    return bare.lower() if release == 2 else TRUTHS.get(bare.casefold(), bare.casefold())


def classes(names: Sequence[str], source: Source | None = None) -> list[str]:
    """The distinct labels of a column, with "" for those that are none.

    NA is a class only beside codes like it. Among other labels it is how R writes a gap.
    """
    empty = {*EMPTY_WORDS, *(spell(word).lower() for word in (source.missing if source else ()))}
    others = [name for name in names if name.lower() not in empty]
    is_code = bool(others) and all(re.fullmatch("[A-Z]{2,5}", name) for name in others)
    is_code &= not source or (source.spelling > 2 and "na" not in map(str.lower, source.missing))
    return [
        "" if name.lower() in empty and not (name == "NA" and is_code) else name for name in names
    ]


def declared(values: Sequence[object]) -> list[str]:
    """Class names from settings, spelt and ordered as a file's are."""
    names = sorted(map(spell, values), key=rank)
    for name, known in zip(names, classes(names), strict=True):
        if names.count(name) > 1:
            raise ValueError(f"the class {name[:40]!r} is named twice; remove one")
        if not known or CONTROL.search(name):
            raise ValueError(f"no row can have the label {name[:40]!r}; remove or correct it")
    return names


def rank(name: str) -> tuple[bool, int, str]:
    is_whole = re.fullmatch(r"-?\d{1,18}", name) is not None
    return not is_whole, int(name) if is_whole else 0, name


def id_key(written: str, release: int) -> str | None:
    """An id, whatever a spreadsheet has done to it. None if digits have been lost."""
    text = " ".join(unicodedata.normalize("NFKC", written).replace("\u200b", "").split())
    text = re.sub(r"""^'|^="(.*)"$""", r"\1", text)  # the ways to keep a number as text
    if whole := _WHOLE.fullmatch(text):
        key = whole[1].lstrip("0") or "0"
        return None if release > 2 and whole[2] and len(key) > SHEET_DIGITS else key
    if grouped := _GROUPED.fullmatch(text):
        return grouped[1].replace(grouped[2], "")
    if scientific := _SCIENTIFIC.fullmatch(text):
        number, exponent = Decimal(text.replace(",", ".")), int(scientific[2])
        # R writes 1e+05 where that is exact, and shorter than the digits.
        is_exact = exponent < _ROUNDED_FROM and (
            release == 2 or ("e" in text and len(text) <= exponent)
        )
        if not is_exact and (len(scientific[1] or "") < exponent or number > 2**53):
            return None
        if number == int(number):
            return str(int(number))
    return text


def in_case(keys: Sequence[str], case: str) -> Sequence[str]:
    """With email addresses, UUIDs and digests in "lower" or "upper" case. "" changes none."""
    if not case:
        return keys
    change = str.upper if case == "upper" else str.lower
    return [new if (new := change(key)) != key and _is_caseless(key) else key for key in keys]


def count_in_upper_case(keys: Sequence[str]) -> int:
    """Of the ids that `in_case` may change."""
    return sum(map(_is_caseless, filter(str.isupper, keys)))


def _is_caseless(key: str) -> bool:
    return _CASELESS_ID.fullmatch(key) is not None
