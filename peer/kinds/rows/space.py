"""A learner's rows, embeddings or a mixed table, and how bought moments are brought to them."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from peer.base.archive import archived
from peer.base.text import plain
from peer.base.types import Floats, Places
from peer.data.mixed import open_mixed
from peer.data.rows import open_rows
from peer.data.source import Source
from peer.home.holdings import Holding
from peer.home.settings import LearnerSettings
from peer.kinds.rows import held
from peer.kinds.rows.basis import Basis, drafted
from peer.kinds.rows.linear import OwnRows, SourceMoments, as_sample
from peer.kinds.rows.released import DeliveredMoments, Translation
from peer.kinds.rows.stacking import RowInputs
from peer.kinds.rows.wire import UNLABELLED, RowDescription
from peer.privacy.frame import unit_rows
from peer.privacy.schema import Columns, Schema

_TRUTHS = {"false": "0", "true": "1"}


@archived("Space")
@dataclass(frozen=True, eq=False)
class Space:
    """How rows are read: as embeddings, or as a table in a basis."""

    dimension: int = 0
    name: str = ""
    basis: Basis | None = None
    columns: tuple[str, ...] = ()  # of embeddings that were read from a table
    reading: str = "{}"  # the settings that say how a cell is read, as JSON
    unit: bool = True  # release 1 stored some linear models of embeddings as they were given

    def source(self, given: Source | None = None) -> Source:
        """How to read new rows."""
        stored = {"spelling": 2} | json.loads(self.reading)  # release 2 did not state it
        return (given or Source(data=Path())).model_copy(update=stored)

    def inputs(self, data: Any) -> RowInputs:
        if self.basis:
            return RowInputs(self.basis.features(data), self.basis.rows(data))
        x = np.asarray(data, np.float64)
        return RowInputs(x, unit_rows(x) if self.unit else x)

    def hashes(self, data: Any) -> NDArray[np.uint64]:
        """Equal for rows with the same features."""
        if self.basis:
            return np.asarray(np.sum([data[name].hashes(name) for name in self.basis.names], 0))
        rows = np.ascontiguousarray(data, "<f4")
        return np.frombuffer(
            b"".join(hashlib.blake2b(r, digest_size=8).digest() for r in rows), "<u8"
        )


@archived("Purchase")
@dataclass(frozen=True)
class HeldMoments:
    bought: DeliveredMoments
    schema: Schema | None  # None for embeddings


def purchase(holding: Holding) -> HeldMoments:
    schema = RowDescription.from_listing(holding.listing).schema
    return HeldMoments(held.bought(held.best(holding)), schema)


@dataclass(frozen=True)
class Examples:
    """`y` holds indices into `classes`, numbers if there are none, or nothing."""

    space: Space
    data: Floats | Columns
    y: NDArray[Any] | None
    classes: tuple[str, ...]
    outcome: str = ""  # the folded name of a table's label or target
    summary: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, settings: LearnerSettings) -> Self:
        if mixed := open_mixed(settings, settings.target):
            file, outcome = mixed.encoded(), mixed.outcome
            reading = mixed.source.model_dump_json(
                include={"missing", "marks", "categorical", "decimal", "spelling"}
            )
            space = Space(basis=Basis(drafted(mixed.columns)), reading=reading)
            return cls(space, mixed.columns, file.y, file.classes or (), outcome, file.summary())
        file = open_rows(settings, settings.target)
        (x, y), space = file.load(), Space(file.dimension, file.space or "", columns=file.columns)
        return cls(space, x.astype(np.float64), y, file.classes or (), summary=file.summary())

    @cached_property
    def inputs(self) -> RowInputs:
        return self.space.inputs(self.data)

    @cached_property
    def own(self) -> OwnRows:
        return self.along(self.inputs.rows)

    def along(self, rows: Floats) -> OwnRows:
        """The same labels, with other coordinates for the rows."""
        return OwnRows(rows, np.zeros(len(rows)) if self.y is None else self.y, self.classes)

    def part(self, rows: Places) -> Self:
        data = self.data
        data = data[rows] if isinstance(data, np.ndarray) else {n: v[rows] for n, v in data.items()}
        return replace(self, data=data, y=None if self.y is None else self.y[rows])

    def shares_columns(self, schema: Schema) -> bool:
        names = self.space.basis.names if self.space.basis else []
        return any(each.name in names and each.slots > 1 for each in schema.fields)

    def translation(self, schema: Schema | None) -> Translation | None:
        if schema is None or self.space.basis is None or isinstance(self.data, np.ndarray):
            return None
        return self.space.basis.translation(schema, self.data)

    def in_own_words(self, bought: DeliveredMoments) -> DeliveredMoments:
        return replace(bought, classes=matched_classes(bought.classes, self.classes))

    def sample(self, held: HeldMoments) -> SourceMoments | None:
        """None if nothing in it can be pooled with these rows."""
        bought, schema = held.bought, held.schema
        meets = (
            self.shares_columns(schema)
            if schema
            else len(bought.view.offset) == self.space.dimension
        )
        if not meets or class_mismatch(bought.classes, self.classes, bool(bought.target_range)):
            return None
        return as_sample(self.in_own_words(bought), self.classes, self.translation(schema))


def matched_classes(theirs: Sequence[str], ours: Sequence[str]) -> tuple[str, ...]:
    """For each of the seller's classes, the learner's name for it, or else UNLABELLED."""
    if _renumbered(theirs, ours):
        return (UNLABELLED,) * len(theirs)
    spelt = {_TRUTHS.get(name, name): name for name in ours} | {name: name for name in ours}
    names = [spelt.get(name) or spelt.get(_TRUTHS.get(name, name), UNLABELLED) for name in theirs]
    # Of two classes, the rare one is often too rare to be named.
    if len(ours) == len(theirs) == 2 and theirs[1] == UNLABELLED != names[0]:
        names[1] = next(name for name in ours if name != names[0])
    return tuple(names)


def class_mismatch(theirs: Sequence[str], ours: Sequence[str], numeric: bool) -> str | None:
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
    if any(matched_classes(theirs, ours)):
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
