"""A trained keyed model and its bought tables on disk, and what can be made from them offline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.base.archive import archived
from peer.base.types import Floats, Table
from peer.data.keyed import read_keyed
from peer.home.holdings import Holding
from peer.home.settings import LearnerSettings
from peer.kinds.base import Predictor
from peer.kinds.keyed.held import Seen, editions_of
from peer.kinds.keyed.market import Features, Mix
from peer.kinds.keyed.own import Encoding
from peer.models import stored
from peer.models.stored import predictions
from peer.privacy import slots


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
        bought = [Features(each.features, each.seen.look_up(table.keys)) for each in self.bought]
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
