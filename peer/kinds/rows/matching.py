"""Which of a seller's classes are the learner's, going by their names."""

import re
from collections.abc import Sequence

from peer.base.text import plain
from peer.kinds.rows.wire import UNLABELLED

_TRUTHS = {"false": "0", "true": "1"}


def in_own_words(theirs: Sequence[str], ours: Sequence[str]) -> tuple[str, ...]:
    """For each of the seller's classes, the learner's name for it, or else UNLABELLED."""
    if _renumbered(theirs, ours):
        return (UNLABELLED,) * len(theirs)
    spelt = {_TRUTHS.get(name, name): name for name in ours} | {name: name for name in ours}
    names = [spelt.get(name) or spelt.get(_TRUTHS.get(name, name), UNLABELLED) for name in theirs]
    # Of two classes, the rare one is often too rare to be named.
    if len(ours) == len(theirs) == 2 and theirs[1] == UNLABELLED != names[0]:
        names[1] = next(name for name in ours if name != names[0])
    return tuple(names)


def mismatch(theirs: Sequence[str], ours: Sequence[str], numeric: bool) -> str | None:
    """Why no label of the seller's is of use. With no classes, the learner predicts a number."""
    named = [name for name in theirs if name != UNLABELLED]
    if not named and not numeric:
        return "its rows have no labels"
    if numeric and ours:
        return "it predicts a number, and you predict classes"
    if not ours:
        return None if numeric else "it predicts classes, and you predict a number"
    if _renumbered(theirs, ours):
        low, high, first, last = (f(map(int, n)) for n in (named, ours) for f in (min, max))
        return (
            f"class names mismatch: it numbers them {low} to {high}, and you {first} to {last}; "
            "renumber yours if they are the same classes"
        )
    if any(in_own_words(theirs, ours)):
        return None
    spelt = {name.casefold(): name for name in ours}
    if alike := [name for name in named if name.casefold() in spelt]:
        own = spelt[alike[0].casefold()]
        return f"it has none of your classes, but {plain(alike[0])!r}; rename {own!r} to match"
    return f"it has none of your classes, but others such as {plain(named[0])[:40]!r}"


def are_numbers(names: Sequence[str]) -> bool:
    return all(re.fullmatch(r"-?\d{1,18}", _TRUTHS.get(name, name)) for name in names)


def _renumbered(theirs: Sequence[str], ours: Sequence[str]) -> bool:
    """Whether one side counts the same number of classes from 0, and the other from 1."""
    named = [name for name in theirs if name != UNLABELLED]
    sides = {frozenset(named), frozenset(ours)}
    counts = {frozenset(map(str, range(start, start + len(ours)))) for start in (0, 1)}
    return len(ours) > 1 and sides == counts
