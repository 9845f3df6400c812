"""A trained keyed model and its bought tables on disk, and what can be made from them offline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.base.archive import archived, from_arrays
from peer.base.types import Floats, Table
from peer.data.keyed import read_keyed
from peer.home.holdings import Holding
from peer.home.settings import LearnerSettings
from peer.kinds.keyed.held import Seen, editions_of
from peer.kinds.keyed.market import Features, Mix
from peer.kinds.keyed.own import Encoding
from peer.kinds.model_files import model_arrays, write_model
from peer.kinds.predictions import predictions
from peer.privacy import slots

_FILE = "keyed.npz"
_VERSION = 1


@archived("keyed.Bought")
@dataclass(frozen=True)
class Bought:
    name: str  # of its holding
    seen: Seen
    features: Floats  # [symbol, feature]


@archived("keyed.Stored")
@dataclass(frozen=True)
class Stored:
    mix: Mix
    encoding: Encoding
    classes: tuple[str, ...]  # empty for a numeric target
    bought: Sequence[Bought]
    id_name: str
    ids: NDArray[Any]  # the learner's, as its file has them
    keys: NDArray[np.str_]  # and as they are hashed
    trained: slots.Hashes  # of the ids that it was fitted to


def write_stored(folder: Path, stored: Stored) -> None:
    write_model(folder / _FILE, _VERSION, stored)


def read_stored(folder: Path) -> Stored:
    with model_arrays(folder / _FILE, _VERSION) as file:
        stored: Stored = from_arrays(file, "model", "keyed")
        return stored


def predict(folder: Path, settings: LearnerSettings) -> Table:
    """A prediction for each id of a file. `in_sample` marks those that the model was fitted to."""
    stored = read_stored(folder)
    table = read_keyed(settings, settings.features, categories=stored.encoding.categories)
    bought = [Features(each.features, each.seen.look_up(table.keys)) for each in stored.bought]
    outputs = stored.mix.outputs(stored.encoding.features(table), bought)
    return {
        table.id_name: np.array(table.ids.tolist()),
        **predictions(outputs, stored.classes, stored.mix.own.objective.quantiles),
        "in_sample": np.isin(slots.hashes(b"", table.keys), stored.trained),
    }


def export(folder: Path, grown: Mapping[str, Holding]) -> Table:
    """For each of the learner's ids: its chance of being each seller's, and its decoded values."""
    stored = read_stored(folder)
    held: dict[str, list[Seen]] = {}
    for each in stored.bought:
        held.setdefault(each.name, []).append(each.seen)
    held |= {name: editions_of(holding) for name, holding in grown.items()}
    table: Table = {stored.id_name: stored.ids}
    for name, editions in held.items():
        # A sample of a new edition does not displace the whole of an old one.
        seen = max(reversed(editions), key=lambda each: each.share)
        listed, values = seen.readings(stored.keys.tolist()).decoded()
        table[f"{name}.(listed)"] = listed
        table |= {f"{name}.{column}": values[:, at] for at, column in enumerate(seen.edition.names)}
    return table
