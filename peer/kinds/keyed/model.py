"""A keyed purchase's stored model: the learner's own, blended with one that reads bought tables."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from peer.base.archive import archived
from peer.base.types import Floats, Table
from peer.data.formats import FrameTable, predicted_rows
from peer.data.frames import as_arrow
from peer.data.keyed import Keyed, keyed_table, read_keyed
from peer.data.layout import fold
from peer.data.source import Column
from peer.home.holdings import Holding
from peer.home.settings import LearnerSettings
from peer.kinds.keyed.held import Seen, editions_of
from peer.kinds.keyed.readings import Readings, Symbols
from peer.kinds.keyed.wire import Edition
from peer.kinds.tables import OTHER, Baseline, Profile, TableModel, baseline_column, source_of
from peer.models.estimators import Header
from peer.models.model import Model
from peer.models.objectives import Objective
from peer.models.stored import predictions
from peer.privacy import slots

# Each kept category is an input. Columns that have many share so many inputs, or cells.
_FEWEST_KEPT, _MOST_KEPT = 64, 256
_MOST_INPUTS, _MOST_CELLS = 1024, 2**24
_ROWS_AT_ONCE = 2**15
_NEARLY_WHOLE = 0.7


def input_columns(settings: LearnerSettings) -> list[Column]:
    """The features, and then any baseline."""
    if (baseline := baseline_column(settings)) is None:
        return settings.features
    return [*(c for c in settings.features if fold(str(c)) != fold(str(baseline))), baseline]


@archived("Encoding")
@dataclass(frozen=True)
class Encoding:
    """Numbers stay as they are, and each common category gets a column of its own."""

    columns: int  # the features, which a baseline follows
    categories: Mapping[str, tuple[str, ...]]
    # Release 2 kept none of these, and had no column for all other categories.
    names: tuple[str, ...] = ()
    baseline: Baseline | None = None
    profile: Profile | None = None
    reading: str = "{}"

    @classmethod
    def of(cls, table: Keyed, columns: int, y: Floats, classes: int, has_baseline: bool) -> Self:
        kept, baseline, known = {}, None, ~np.isnan(y)
        crowded = sum(len(names) > _FEWEST_KEPT for names in table.categories.values())
        room = min(_MOST_INPUTS, _MOST_CELLS // len(y)) // max(crowded, 1)
        most = np.clip(room, _FEWEST_KEPT, _MOST_KEPT)
        for name, values in zip(table.names[:columns], table.values.T, strict=False):
            if name in table.categories:
                counts = np.bincount(values[~np.isnan(values)].astype(np.intp))
                common = np.argsort(-counts, kind="stable")[:most]
                kept[name] = tuple(table.categories[name][at] for at in common[counts[common] > 1])
        if has_baseline:
            scores = table.values[known, columns]
            baseline = Baseline.of(table.names[columns], scores, y[known], classes)
        found = cls(columns, kept, table.names[: columns + has_baseline], baseline)
        text = {at: table.values[known, at] for at, name in enumerate(found.names) if name in kept}
        return replace(found, profile=Profile.of(found._values(table)[known], text))

    @property
    def header(self) -> Header:
        own = {
            name: (*self.categories[name], OTHER) if name in self.categories else ()
            for name in self.names[: self.columns]
        }
        return Header(own, self.names[self.columns :])

    def check(self, table: Keyed) -> None:
        (self.profile or Profile.unknown()).check(table.names, self._values(table))

    def features(self, table: Keyed) -> Floats:
        values, kept = self._values(table), iter(self.categories.values())
        parts = [values[:, :0]]
        for name, column in zip(table.names[: self.columns], values.T[:, :, None], strict=False):
            if name in table.categories:
                parts.append(column == np.arange(len(next(kept))))
                parts += [np.isnan(column)] if self.names else []
            else:
                parts.append(column)
        return np.hstack([*parts, self.baseline.inputs(values[:, -1:])] if self.baseline else parts)

    def _values(self, table: Keyed) -> Floats:
        """With text as places among the kept categories."""
        values = table.values[:, : len(self.names) or self.columns].copy()
        kept = iter(self.categories.values())
        for name, column in zip(table.names, values.T, strict=False):
            if name in table.categories:
                places = {each: at for at, each in enumerate(next(kept))}
                codes = np.array([*(places.get(c, np.nan) for c in table.categories[name]), np.nan])
                column[:] = codes[np.where(np.isnan(column), -1, column).astype(np.intp)]
        return values


@archived("keyed.Bought")
@dataclass(frozen=True)
class BoughtEdition:
    name: str  # of its holding
    seen: Seen
    features: Floats  # [symbol, feature]
    members: float = 0.5  # the share of the training ids that it lists
    unfamiliar: float = 0  # the expected share of ids that are strangers of a sort never trained on
    is_current: bool = True  # or else the holding has a newer one

    @cached_property
    def _readings(self) -> Readings:
        return self.seen.readings([])

    @cached_property
    def trust(self) -> Floats:
        """[symbol]: the chance that such an id is like those that the model was trained on."""
        if not self.is_current:  # a person may have joined since
            return self._readings.listed(0.5)
        odds = self._readings.odds
        familiar = (1 - self.unfamiliar) * (self.members * odds + 1 - self.members)
        return familiar / (familiar + self.unfamiliar)

    @cached_property
    def listed(self) -> Floats:
        """[symbol]: the chance that the seller has such an id."""
        return self._readings.listed(self.members * (1 - self.unfamiliar))

    @cached_property
    def expected(self) -> Table:
        """[symbol] by name: each value, which for a stranger is the table's mean."""
        edition, values = self.seen.edition, self._readings.values
        mean = edition.centres @ edition.shares
        values = mean + self.listed[:, None] * (values - mean)
        named = {"(listed)": self.listed} | dict(zip(edition.names, values.T, strict=True))
        return {f"{self.name}.{name}": column for name, column in named.items()}


def look_up(bought: Sequence[BoughtEdition], ids: Sequence[str]) -> Symbols:
    """[table, person]. They are spread out into features only a part at a time."""
    symbols = [each.seen.look_up(ids) for each in bought]
    return np.array(symbols, np.uint8).reshape(len(bought), len(ids))


@archived("Mix")
@dataclass(frozen=True)
class Blend:
    """The own model, moved towards a wider one as far as an id is like those that trained it."""

    own: Model
    wider: Model | None = None
    tables: tuple[int, ...] = ()  # those that the wider model reads
    weight: float = 0  # of the wider model
    fuller: "Blend | None" = None  # with earlier editions too, for the ids that those list

    @property
    def used(self) -> list[int]:
        return sorted({*self.tables, *(self.fuller.tables if self.fuller else ())})

    def outputs(
        self,
        x: Floats,
        bought: Sequence[BoughtEdition],
        symbols: Symbols,
        without: Collection[int] = (),
    ) -> Floats:
        """The tables `without` count as missing."""
        read = [at for at in self.used if at not in without]
        parts = (slice(at, at + _ROWS_AT_ONCE) for at in range(0, len(x), _ROWS_AT_ONCE))
        return np.concatenate([self._part(x[at], bought, symbols[:, at], read) for at in parts])

    def _part(
        self, x: Floats, bought: Sequence[BoughtEdition], symbols: Symbols, read: Sequence[int]
    ) -> Floats:
        own = self.own.predict(x)
        if not read:
            return own
        trust = {at: bought[at].trust[symbols[at], None] for at in read}
        current = [at for at in read if bought[at].is_current]
        anywhere = 1 - np.prod([1 - trust[at] for at in current], axis=0) if current else 1
        features = {at: bought[at].features[symbols[at]] for at in self.used}
        for at in {*self.used} - {*read}:
            features[at][:] = np.nan
        for at in current:  # for a stranger to only some sellers, those count as missing
            features[at] = np.where(trust[at] < anywhere / 2, np.nan, features[at])

        def widened(blend: Blend) -> Floats:
            if blend.wider is None or not {*read} & {*blend.tables}:
                return own
            wide = np.hstack([x, *(features[at] for at in blend.tables)])
            return own + blend.weight * (blend.wider.predict(wide) - own)

        found = widened(self)
        if self.fuller:
            earlier = np.prod([trust[at] for at in read if at not in current], axis=0)
            found = found + earlier * (widened(self.fuller) - found)
        return np.asarray(own + anywhere * (found - own))


def wider_header(own: Header, editions: Sequence[BoughtEdition]) -> Header:
    sellers = [each.name for each in editions for _ in each.features.T]
    return replace(own, added=(*own.added, *(f"{name}.{at}" for at, name in enumerate(sellers))))


@archived("keyed.Stored", blend="mix")
@dataclass(frozen=True, eq=False, repr=False)
class KeyedModel(TableModel):
    blend: Blend
    encoding: Encoding
    classes: tuple[str, ...]  # empty for a numeric target
    bought: Sequence[BoughtEdition]
    id_name: str
    ids: NDArray[Any]  # the learner's, as its file has them
    keys: NDArray[np.str_]  # and as they are hashed
    trained: slots.Hashes  # of the ids that it was fitted to
    family: str = "auto"
    person: str = ""

    @property
    def columns(self) -> Sequence[str]:
        return [self.id_name, *self.encoding.names]

    @property
    def objective(self) -> Objective:
        return self.blend.own.objective

    def read(self, frame: Any, *, ids_only: bool = False) -> Keyed:
        encoding, table = self.encoding, FrameTable(as_arrow(frame))
        source = source_of(encoding.reading).model_copy(update={"id": self.id_name})
        names = () if ids_only else encoding.names
        return keyed_table(table, source, names, (), encoding.categories, shared_ids=True)

    def cells(self, data: Keyed) -> Floats:
        return np.column_stack([np.unique(data.keys, return_inverse=True)[1], data.values])

    def outputs(self, data: Keyed) -> Floats:
        self.encoding.check(data)
        symbols = look_up(self.bought, data.keys)
        return self.blend.outputs(self.encoding.features(data), self.bought, symbols)

    def feature_names(self) -> list[str]:
        return [name for each in self.bought if each.is_current for name in each.expected]

    def bought_features(self, data: Keyed) -> Table:
        current = [each for each in self.bought if each.is_current]
        return {
            name: column[symbols]
            for each, symbols in zip(current, look_up(current, data.keys), strict=True)
            for name, column in each.expected.items()
        }

    def coefficients(self) -> tuple[Sequence[str], Floats, Floats] | None:
        editions = [self.bought[at] for at in self.blend.tables]
        linear = (self.blend.wider or self.blend.own).coefficients()
        return (wider_header(self.encoding.header, editions).inputs, *linear) if linear else None

    def reading(self, holdings: Mapping[str, Holding]) -> Self:
        """Editions of changes keep their cells, so the model reads them as it is."""
        now = {
            seen.edition.draw: seen
            for holding in holdings.values()
            if Edition.of(holding.listing).has_changes
            for seen in editions_of(holding, self.keys.tolist())
        }
        bought = [replace(b, seen=now.get(b.seen.edition.draw, b.seen)) for b in self.bought]
        return replace(self, bought=bought)

    def predict(self, settings: LearnerSettings) -> Table:
        """A prediction for each row of a file. `in_sample` marks the ids that it was fitted to."""
        columns = self.encoding.names or input_columns(settings)  # release 2 kept no names
        settings = settings.model_copy(update={"id": self.id_name})
        table = read_keyed(settings, columns, categories=self.encoding.categories, shared_ids=True)
        predicted_rows(settings, [self.id_name, *columns], table.lines)
        self.encoding.check(table)
        symbols, unlisted = look_up(self.bought, table.keys), np.ones(len(table.keys))
        outputs = self.blend.outputs(self.encoding.features(table), self.bought, symbols)
        for each, own in zip(self.bought, symbols, strict=True):
            unlisted *= 1 - each.listed[own] * each.is_current
        return {
            table.id_name: np.array(table.ids.tolist()),
            **predictions(outputs, self.classes, self.objective.quantiles),
            "in_sample": np.isin(slots.hashes(b"", table.keys), self.trained),
            "listed": 1 - unlisted,
        }

    def export(self, grown: Mapping[str, Holding]) -> Table:
        """For each own id: its chance of being each seller's, and its decoded values."""
        held: dict[str, list[Seen]] = {}
        for each in self.bought:
            held.setdefault(each.name, []).append(each.seen)
        held |= {name: editions_of(holding, self.keys.tolist()) for name, holding in grown.items()}
        table: Table = {self.id_name: self.ids}
        for name, editions in held.items():
            seen = current(editions)
            listed, values = seen.readings(self.keys.tolist()).decoded()
            table[f"{name}.(listed)"] = listed
            table |= {
                f"{name}.{column}": values[:, at] for at, column in enumerate(seen.edition.names)
            }
        return table


def current(editions: Sequence[Seen]) -> Seen:
    """The newest, but that a sample of a new edition does not displace the whole of an old one."""
    return max(reversed(editions), key=lambda each: min(each.share, _NEARLY_WHOLE))
