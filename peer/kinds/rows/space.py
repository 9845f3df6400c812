"""A learner's rows, embeddings or a mixed table, and how bought moments are brought to them."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from peer.base.archive import archived
from peer.base.errors import InputError
from peer.base.text import plain
from peer.base.types import Floats, Places
from peer.data.arrays import SUFFIXES
from peer.data.files import reading
from peer.data.formats import open_table
from peer.data.layout import find_column, fold
from peer.data.mixed import open_mixed
from peer.data.persons import Persons
from peer.data.rows import RowFile, open_rows
from peer.data.source import Source
from peer.data.spelling import TRUTHS
from peer.home.settings import LearnerSettings
from peer.kinds.rows.basis import Basis, Translation, drafted
from peer.kinds.rows.linear import OwnRows, as_sample
from peer.kinds.rows.released import DeliveredMoments, HeldMoments
from peer.kinds.rows.stacking import LinearScores, RowInputs
from peer.kinds.rows.wire import UNLABELLED
from peer.kinds.tables import (
    OTHER,
    Baseline,
    Profile,
    baseline_column,
    read_beside,
    reading_of,
    source_of,
    table_design,
)
from peer.models.estimators import Header
from peer.models.linear import Mask
from peer.models.model import Design
from peer.privacy.frame import unit_rows
from peer.privacy.schema import EMPTY, Columns, Schema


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
    titles: tuple[str, ...] = ()  # the basis's names as they were written
    baseline: Baseline | None = None
    profile: Profile | None = None

    @property
    def names(self) -> list[str]:
        """The columns of a table that are read."""
        if not self.basis:
            return [*self.columns]
        baseline = [self.baseline.name] if self.baseline else []
        return [*(self.titles or self.basis.names), *baseline]

    @property
    def header(self) -> Header | None:
        if not self.basis:
            return None
        own = {
            title: () if each.knots else (*(c or "(empty)" for c in each.categories), OTHER)
            for title, each in zip(self.names, self.basis.schema.fields, strict=False)
        }
        return Header(own, tuple(self.names[len(own) :]))

    def drafted(self, data: Columns, y: Any, classes: int, baseline: str | None) -> "Space":
        """With the knots, categories and baseline that these rows call for."""
        basis = Basis(drafted({fold(title): data[fold(title)] for title in self.titles}))
        found = None
        if baseline:
            found = Baseline.of(baseline, data[fold(baseline)].row_numbers, y, classes)
        space = replace(self, basis=basis, baseline=found)
        text = {
            at: np.where(
                (cells := data[each.name]).texts[cells.which] == EMPTY, np.nan, cells.which
            )
            for at, each in enumerate(basis.schema.fields)
            if not each.knots
        }
        return replace(space, profile=Profile.of(space._readable(data), text))

    def check(self, data: Any) -> None:
        if self.basis:
            (self.profile or Profile.unknown()).check(self.names, self._readable(data))

    def _readable(self, data: Columns) -> Floats:
        assert self.basis
        scores = [data[fold(self.baseline.name)].row_numbers] if self.baseline else []
        return np.column_stack([self.basis.readable(data), *scores])

    def source(self, given: Source | None = None) -> Source:
        return source_of(self.reading, given)

    def inputs(self, data: Any) -> RowInputs:
        if self.basis:
            features = self.basis.features(data)
            if self.baseline:
                scores = self.baseline.inputs(data[fold(self.baseline.name)].row_numbers)
                features = np.column_stack([features, scores])
            return RowInputs(features, self.basis.rows(data))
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


@dataclass(frozen=True)
class Examples:
    """`y` holds indices into `classes`, numbers if there are none, or nothing."""

    space: Space
    data: Any  # a matrix of embeddings, or a table's columns
    y: NDArray[Any] | None
    classes: tuple[str, ...]
    outcome: str = ""  # the folded name of a table's label or target
    summary: Mapping[str, str] = field(default_factory=dict)
    persons: Persons | None = None
    is_late: Mask | None = None  # for each row, if `holdout` is a date

    @classmethod
    def read(cls, settings: LearnerSettings) -> Self:
        if settings.data.suffix.lower() in SUFFIXES:
            if isinstance(settings.holdout, datetime):
                raise InputError("arrays have no times, so give a share for `holdout`")
            file = open_rows(settings, settings.only_target, person=settings.person or None)
            named = str(settings.person)
            persons = None if file.persons is None else Persons(named, file.persons.astype("u8"))
            return cls._of_vectors(settings, file, persons, None)
        person = [settings.person] if settings.person else []
        source = settings.model_copy(update={"ignore": [*settings.ignore, *person]})
        mixed = open_mixed(source, settings.only_target)
        file = mixed.encoded() if mixed else open_rows(source, settings.only_target)
        used = [c for c in (source.label, source.only_target, *source.vector) if c is not None]
        assert file.lines is not None
        persons, is_late = read_beside(settings, file.lines, used)
        if not mixed:
            return cls._of_vectors(settings, file, persons, is_late)
        if persons and persons.column in mixed.titles and not persons.is_feature:
            return cls.read(settings.model_copy(update={"person": persons.column}))
        classes, baseline = file.classes or (), _baseline_title(settings, mixed.titles, file.y)
        titles = tuple(title for title in mixed.titles if title != baseline)
        space = Space(reading=reading_of(mixed.source), titles=titles)
        space = space.drafted(mixed.columns, file.y, len(classes), baseline)
        summary = file.summary()
        return cls(space, mixed.columns, file.y, classes, mixed.outcome, summary, persons, is_late)

    @classmethod
    def _of_vectors(
        cls, settings: LearnerSettings, file: RowFile, persons: Persons | None, is_late: Mask | None
    ) -> Self:
        if settings.baselines:
            raise InputError("`baseline` is a column of a table, and these rows are embeddings")
        (x, y), space = file.load(), Space(file.dimension, file.space or "", columns=file.columns)
        data, classes = x.astype(np.float64), file.classes or ()
        return cls(space, data, y, classes, "", file.summary(), persons, is_late)

    @property
    def design(self) -> Design:
        return table_design(self.own.y, len(self.classes), self.own.persons, self.space.header)

    @cached_property
    def inputs(self) -> RowInputs:
        return self.space.inputs(self.data)

    @cached_property
    def own(self) -> OwnRows:
        return self.along(self.inputs.rows)

    def along(self, rows: Floats) -> OwnRows:
        """The same labels, with other coordinates for the rows."""
        y = np.zeros(len(rows)) if self.y is None else self.y
        return OwnRows(rows, y, self.classes, self.persons.hashes if self.persons else None)

    def part(self, rows: Places) -> Self:
        data = self.data
        data = data[rows] if isinstance(data, np.ndarray) else {n: v[rows] for n, v in data.items()}
        persons = self.persons._replace(hashes=self.persons.hashes[rows]) if self.persons else None
        return replace(self, data=data, y=None if self.y is None else self.y[rows], persons=persons)

    def shares_columns(self, schema: Schema) -> bool:
        names = self.space.basis.names if self.space.basis else []
        return any(each.name in names and each.slots > 1 for each in schema.fields)

    def translation(self, schema: Schema | None) -> Translation | None:
        basis = self.space.basis
        if basis and schema and self.shares_columns(schema):
            return basis.translation(schema, self.data)
        return None

    def in_own_words(self, bought: DeliveredMoments) -> DeliveredMoments:
        return replace(bought, classes=matched_classes(bought.classes, self.classes))

    def scores(self, purchases: Mapping[str, HeldMoments]) -> LinearScores:
        """With the purchases that can be pooled with these rows."""
        found = {}
        for name, held in purchases.items():
            bought, schema = self.in_own_words(held.bought), held.schema
            if class_mismatch(held.bought.classes, self.classes, bool(bought.target_range)):
                continue
            if not schema and len(bought.view.offset) == self.space.dimension:
                found[name] = as_sample(bought, self.classes)
            elif translation := self.translation(schema):
                found[name] = translation.sample(bought, self.classes)
        return LinearScores(self.own, found)


def _baseline_title(settings: LearnerSettings, titles: Sequence[str], y: Any) -> str | None:
    if (column := baseline_column(settings)) is None:
        return None
    with reading(settings):
        table = open_table(settings, [column])
        title = table.name(find_column(table.names, column, "baseline"))
    if y is None or title not in titles or len(titles) < 2:
        raise InputError(
            "the `baseline` must stand beside a target and other features, and not in `ignore`"
        )
    return title


def matched_classes(theirs: Sequence[str], ours: Sequence[str]) -> tuple[str, ...]:
    """For each of the seller's classes, the learner's name for it, or else UNLABELLED."""
    if _renumbered(theirs, ours):
        return (UNLABELLED,) * len(theirs)
    spelt = {TRUTHS.get(name, name): name for name in ours} | {name: name for name in ours}
    names = [spelt.get(name) or spelt.get(TRUTHS.get(name, name), UNLABELLED) for name in theirs]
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
    return all(re.fullmatch(r"-?\d{1,18}", TRUTHS.get(name, name)) for name in names)


def _renumbered(theirs: Sequence[str], ours: Sequence[str]) -> bool:
    """Whether one side counts the same number of classes from 0, and the other from 1."""
    named = [name for name in theirs if name != UNLABELLED]
    sides = {frozenset(named), frozenset(ours)}
    counts = {frozenset(map(str, range(start, start + len(ours)))) for start in (0, 1)}
    return len(ours) > 1 and sides == counts
