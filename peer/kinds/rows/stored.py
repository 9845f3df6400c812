"""A trained row model and its bought moments on disk, and what can be made from them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.base import progress
from peer.base.archive import archived, from_arrays
from peer.base.errors import InputError
from peer.base.types import Table
from peer.data.mixed import read_columns
from peer.data.rows import open_rows
from peer.home.holdings import Holding
from peer.home.settings import LearnerSettings
from peer.kinds.model_files import model_arrays, write_model
from peer.kinds.predictions import predictions
from peer.kinds.rows.models import Linear
from peer.kinds.rows.released import Bought, View
from peer.kinds.rows.space import Purchase, Space, purchase
from peer.kinds.rows.stacking import Stack
from peer.kinds.rows.wire import space_mismatch

_FILE = "rows.npz"
_VERSION = 2
_LINEAR_VERSION = 1


@archived("rows.Stored")
@dataclass(frozen=True)
class Stored:
    stack: Stack
    space: Space
    classes: tuple[str, ...]  # empty for a numeric target
    purchases: Mapping[str, Purchase]
    trained: NDArray[np.uint64] | None = None  # hashes of the rows that it was fitted to
    family: str = "auto"


def write_stored(folder: Path, stored: Stored) -> None:
    write_model(folder / _FILE, _VERSION, stored)


def read_stored(folder: Path) -> Stored:
    with model_arrays(folder / _FILE, _LINEAR_VERSION, _VERSION) as file:
        if file["version"] == _LINEAR_VERSION:
            return _read_linear(file)
        stored: Stored = from_arrays(file, "model", "rows")
        return stored


def _read_linear(file: Mapping[str, NDArray[Any]]) -> Stored:
    def moments_at(place: int) -> Purchase:
        part = {
            key.removeprefix(f"{place}."): file[key] for key in file if key.startswith(f"{place}.")
        }
        noise, second = part["noise"].tolist(), part["second"].astype(np.float64)
        view = View(part["centre"], float(part["radius"]), part["offset"], second, *noise[:2])
        labels = tuple(part["classes"].tolist()), tuple(part["target_range"].tolist()) or None
        moments = part["cross"], part["totals"], noise[2], noise[3]
        return Purchase(Bought(int(part["rows"]), view, *moments, *labels), None)

    linear = Linear(file["weights"], file["intercepts"])
    space = Space(linear.weights.shape[1], str(file["space"]), unit=bool(file["unit"]))
    purchases = {name: moments_at(at) for at, name in enumerate(file["sellers"].tolist())}
    return Stored(Stack(linear), space, tuple(file["classes"].tolist()), purchases)


def predict(folder: Path, settings: LearnerSettings) -> Table:
    """A prediction for each row of a file. `in_sample` marks those that the model was fitted to."""
    stored, parts, hashes = read_stored(folder), [], []
    for data in _batches(stored.space, settings):
        parts.append(stored.stack.outputs(stored.space.inputs(data)))
        hashes.append(stored.space.hashes(data))
    outputs, own = np.concatenate(parts), stored.stack.own
    found = predictions(outputs, stored.classes, own.objective.quantiles if own else ())
    table: Table = {"row": np.arange(1, len(outputs) + 1), **found}
    if stored.trained is not None:
        table["in_sample"] = np.isin(np.concatenate(hashes), stored.trained)
    return table


def _batches(space: Space, settings: LearnerSettings) -> Iterator[Any]:
    if space.basis:
        yield read_columns(space.source(settings), space.basis.names)
        return
    try:
        file = open_rows(settings, settings.target)
    except InputError:
        # New rows need not have the column that is being predicted.
        file = open_rows(settings.model_copy(update={"label": None}))
    trained, given = (space.dimension, space.name), (file.dimension, file.space or "")
    if reason := space_mismatch(trained, given, f"{settings.data}'s"):
        raise InputError(reason)
    with progress.bar("Predicting", total=file.rows) as advance:
        for x, _ in file.batches():
            yield x
            advance(len(x))


def export(folder: Path, grown: Mapping[str, Holding]) -> Table:
    """Each seller's moments as delivered, under "seller/part", with its mean and covariance."""
    newer = {name: purchase(holding) for name, holding in grown.items()}
    return {
        f"{name}/{key}": value
        for name, found in {**read_stored(folder).purchases, **newer}.items()
        for key, value in _arrays(found).items()
    }


def _arrays(found: Purchase) -> Table:
    bought, view = found.bought, found.bought.view
    noise = [view.offset_noise, view.second_noise, bought.cross_noise, bought.totals_noise]
    arrays = {
        "rows": np.array(bought.rows, np.uint64),
        "centre": view.centre,
        "radius": np.array(view.radius),
        "offset": view.offset,
        "second": view.second.astype(np.float32),
        "cross": bought.cross,
        "totals": bought.totals,
        "noise": np.array(noise),
        "classes": np.array(bought.classes, str),
        "target_range": np.array(bought.target_range or ()),
        "mean": view.mean,
        "covariance": view.covariance,
    }
    if found.schema:
        arrays["slots"] = np.array(found.schema.slot_names(), str)
    return arrays
