"""Number a column of class labels or ids, however they are spelt."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from peer.base.errors import InputError
from peer.data.layout import EMPTY_WORDS, quote

_CONTROL = r"[\x00-\x1f\x7f-\x9f]"


class Coded(NamedTuple):
    """A column as the values that it takes, and which of them each row has."""

    values: list[Any]
    which: NDArray[np.integer[Any]]


def coded(column: NDArray[Any]) -> Coded:
    values, which = np.unique(column, return_inverse=True)
    return Coded(values.tolist(), which)


def encode(
    column: Coded | NDArray[Any], noun: str, where: Callable[[int], str], missing: Sequence[str]
) -> tuple[tuple[str, ...], NDArray[np.int64]]:
    """The distinct names, whole numbers first and in order, and each row's index among them."""
    values, which = column if isinstance(column, Coded) else coded(column)
    spelt = [spell(value) for value in values]
    empty_words = {*EMPTY_WORDS, *(word.lower() for word in missing)}
    empty = np.array([name.lower() in empty_words for name in spelt])[which]
    if empty.any():
        raise InputError(f"{where(int(empty.argmax()))} has no {noun}; give it one or remove it")
    names = sorted(set(spelt), key=rank)
    index = {name: at for at, name in enumerate(names)}
    return tuple(names), np.array([index[name] for name in spelt], np.int64)[which]


def declared(values: Sequence[object]) -> list[str]:
    """Class names from settings, spelt and ordered as a file's are."""
    names = sorted(map(spell, values), key=rank)
    for name, following in zip_longest(names, names[1:]):
        if name == following:
            raise ValueError(f"the class {quote(name)} is named twice; remove one")
        if name.lower() in EMPTY_WORDS or not name or re.search(_CONTROL, name):
            raise ValueError(f"no row can have the label {quote(name)}; remove or correct it")
    return names


def check_classes(
    classes: Sequence[str], codes: NDArray[np.int64], where: Callable[[int], str]
) -> None:
    """Refuse names that are a slip of the hand: each would silently become a class of its own."""
    seen: dict[str, str] = {}
    for code in np.argsort(-np.bincount(codes), kind="stable"):
        name = classes[code]
        # Short names, such as a and A, may well differ only in case.
        usual = seen.setdefault(name.casefold().rstrip(".") if len(name) > 2 else name, name)
        if usual != name:
            problem = f"is spelt {quote(usual)} in other rows; spell it one way"
        elif re.search(_CONTROL, name):
            problem = "holds a line break or control character; correct it"
        else:
            continue
        raise InputError(f"{where(int((codes == code).argmax()))}: label {quote(name)} {problem}")


def spell(value: object) -> str:
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    text = unicodedata.normalize("NFKC", text).strip()
    if whole := re.fullmatch(r"([-+]?\d{1,18})[.,]0+", text):
        return str(int(whole[1]))
    # numpy.savetxt writes 3 as 3.000000000000000000e+00.
    if re.fullmatch(r"-?\d\.\d+[eE]\+0\d", text) and float(text).is_integer():
        return str(int(float(text)))
    return text.lower() if text.lower() in ("true", "false") else text


def rank(name: str) -> tuple[bool, int, str]:
    is_whole = re.fullmatch(r"-?\d{1,18}", name) is not None
    return not is_whole, int(name) if is_whole else 0, name
