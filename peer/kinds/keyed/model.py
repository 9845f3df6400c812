"""A keyed purchase's stored model: the learner's own, mixed with one that reads bought tables."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from peer.base.archive import archived
from peer.base.types import Floats, Table
from peer.data.keyed import Keyed, read_keyed
from peer.home.holdings import Holding
from peer.home.settings import LearnerSettings
from peer.kinds.base import Predictor
from peer.kinds.keyed.held import Seen, editions_of
from peer.kinds.keyed.readings import Symbols
from peer.models import stored
from peer.models.model import Model
from peer.models.stored import predictions
from peer.privacy import slots

_MOST_CATEGORIES = 64
_ROWS_AT_ONCE = 2**15


@archived("Encoding")
@dataclass(frozen=True)
class Encoding:
    """Numbers stay as they are, and each common category gets a column of its own."""

    columns: int
    categories: Mapping[str, tuple[str, ...]]

    @classmethod
    def of(cls, table: Keyed, columns: int) -> Self:
        kept = {}
        for name, values in zip(table.names[:columns], table.values.T, strict=False):
            if name in table.categories:
                counts = np.bincount(values[~np.isnan(values)].astype(np.intp))
                common = np.argsort(-counts, kind="stable")[:_MOST_CATEGORIES]
                kept[name] = tuple(table.categories[name][at] for at in common[counts[common] > 1])
        return cls(columns, kept)

    def features(self, table: Keyed) -> Floats:
        parts, kept = [np.empty((len(table.keys), 0))], iter(self.categories.values())
        for name, values in zip(table.names[: self.columns], table.values.T, strict=False):
            if name in table.categories:
                places = {each: at for at, each in enumerate(table.categories[name])}
                parts.append(values[:, None] == np.array([places[each] for each in next(kept)]))
            else:
                parts.append(values[:, None])
        return np.hstack(parts)


@dataclass(frozen=True)
class TableFeatures:
    """One table's, for some persons. They are spread out only a part at a time."""

    by_symbol: Floats  # [symbol, feature]
    symbols: Symbols

    def part(self, rows: slice) -> "TableFeatures":
        return TableFeatures(self.by_symbol, self.symbols[rows])

    def dense(self, rows: slice = slice(None)) -> Floats:
        return self.by_symbol[self.symbols[rows]]


@archived("Mix")
@dataclass(frozen=True)
class Mix:
    own: Model
    wider: Model | None = None
    tables: tuple[int, ...] = ()  # those that the wider model reads
    weight: float = 0  # of the wider model

    def outputs(
        self, x: Floats, bought: Sequence[TableFeatures], without: Collection[int] = ()
    ) -> Floats:
        """The tables `without` count as missing."""
        parts = (slice(at, at + _ROWS_AT_ONCE) for at in range(0, len(x), _ROWS_AT_ONCE))
        return np.concatenate(
            [
                self._outputs(x[rows], [each.dense(rows) for each in bought], without)
                for rows in parts
            ]
        )

    def _outputs(self, x: Floats, bought: Sequence[Floats], without: Collection[int]) -> Floats:
        own = self.own.predict(x)
        if self.wider is None or all(at in without for at in self.tables):
            return own
        parts = [bought[at] * (np.nan if at in without else 1) for at in self.tables]
        return own + self.weight * (self.wider.predict(np.hstack([x, *parts])) - own)


@archived("keyed.Bought")
@dataclass(frozen=True)
class BoughtEdition:
    name: str  # of its holding
    seen: Seen
    features: Floats  # [symbol, feature]


@archived("keyed.Stored")
@dataclass(frozen=True)
class KeyedModel(Predictor):
    mix: Mix
    encoding: Encoding
    classes: tuple[str, ...]  # empty for a numeric target
    bought: Sequence[BoughtEdition]
    id_name: str
    ids: NDArray[Any]  # the learner's, as its file has them
    keys: NDArray[np.str_]  # and as they are hashed
    trained: slots.Hashes  # of the ids that it was fitted to

    def predict(self, settings: LearnerSettings) -> Table:
        """A prediction for each id of a file. `in_sample` marks those that it was fitted to."""
        table = read_keyed(settings, settings.features, categories=self.encoding.categories)
        bought = [
            TableFeatures(each.features, each.seen.look_up(table.keys)) for each in self.bought
        ]
        outputs = self.mix.outputs(self.encoding.features(table), bought)
        return {
            table.id_name: np.array(table.ids.tolist()),
            **predictions(outputs, self.classes, self.mix.own.objective.quantiles),
            "in_sample": np.isin(slots.hashes(b"", table.keys), self.trained),
        }

    def export(self, grown: Mapping[str, Holding]) -> Table:
        """For each own id: its chance of being each seller's, and its decoded values."""
        held: dict[str, list[Seen]] = {}
        for each in self.bought:
            held.setdefault(each.name, []).append(each.seen)
        held |= {name: editions_of(holding) for name, holding in grown.items()}
        table: Table = {self.id_name: self.ids}
        for name, editions in held.items():
            # A sample of a new edition does not displace the whole of an old one.
            seen = max(reversed(editions), key=lambda each: each.share)
            listed, values = seen.readings(self.keys.tolist()).decoded()
            table[f"{name}.(listed)"] = listed
            table |= {
                f"{name}.{column}": values[:, at] for at, column in enumerate(seen.edition.names)
            }
        return table


def load(folder: Path) -> KeyedModel:
    model: KeyedModel = stored.read(folder, "keyed")
    return model
