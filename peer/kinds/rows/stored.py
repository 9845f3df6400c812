"""A trained row model and its bought moments on disk, and what can be made from them."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.base import progress
from peer.base.errors import InputError, StorageError
from peer.base.files import write_private
from peer.base.types import Table
from peer.data.rows.file import open_rows
from peer.home.holdings import Holding
from peer.home.settings import LearnerSettings
from peer.kinds.rows import held
from peer.kinds.rows.wire import space_mismatch
from peer.privacy.frame import unit_rows
from peer.valuation.rows.models import Model, softmax
from peer.valuation.rows.released import Bought, View

_FILE = "rows.npz"
_VERSION = 1


@dataclass(frozen=True)
class Stored:
    model: Model
    classes: tuple[str, ...]  # empty for a numeric target
    space: str
    bought: Mapping[str, Bought]
    unit: bool  # whether the model reads rows at unit length, as any that uses bought rows does


def label_values(classes: Sequence[str]) -> NDArray[Any]:
    """Class names as the values that they spell: whole numbers, truth values, or else text."""
    names = np.array(classes, str)
    if set(classes) <= {"true", "false"}:
        return np.asarray(names == "true")
    try:
        numbers = names.astype(np.int64)
    except (ValueError, OverflowError):
        return names
    return numbers if (numbers.astype(str) == names).all() else names


def write_stored(folder: Path, stored: Stored) -> None:
    arrays: dict[str, Any] = {
        "version": _VERSION,
        "weights": stored.model.weights,
        "intercepts": stored.model.intercepts,
        "classes": np.array(stored.classes, str),
        "space": stored.space,
        "unit": stored.unit,
        "sellers": np.array(list(stored.bought), str),
    }
    for place, bought in enumerate(stored.bought.values()):
        arrays |= {f"{place}.{key}": value for key, value in _arrays(bought).items()}
    content = io.BytesIO()
    np.savez(content, **arrays)
    write_private(folder / _FILE, content.getvalue())


def read_stored(folder: Path) -> Stored:
    try:
        with np.load(folder / _FILE, allow_pickle=False) as file:
            if file["version"] != _VERSION:
                raise StorageError(f"the model in {folder} needs a newer peermarket; upgrade it")
            bought = {
                name: _bought(file, f"{place}.")
                for place, name in enumerate(file["sellers"].tolist())
            }
            model = Model(file["weights"], file["intercepts"])
            classes = tuple(file["classes"].tolist())
            return Stored(model, classes, str(file["space"]), bought, bool(file["unit"]))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise StorageError(f"cannot read the model in {folder} ({error}); buy again") from error


def predict(folder: Path, settings: LearnerSettings) -> Table:
    """A prediction for each row of the learner's file, and for classes its probability."""
    stored = read_stored(folder)
    try:
        file = open_rows(settings, settings.target)
    except InputError:
        # New rows need not have the column that is being predicted.
        file = open_rows(settings.model_copy(update={"label": None}))
    trained = stored.model.weights.shape[1], stored.space
    if reason := space_mismatch(trained, (file.dimension, file.space or ""), f"{settings.data}'s"):
        raise InputError(reason)
    parts = []
    with progress.bar("Predicting", total=file.rows) as advance:
        for x, _ in file.batches():
            outputs = stored.model.outputs(unit_rows(x) if stored.unit else x.astype(np.float64))
            best = softmax(outputs).max(axis=1) if stored.classes else outputs[:, 0]
            parts.append((outputs.argmax(axis=1), best))
            advance(len(x))
    chosen, values = map(np.concatenate, zip(*parts, strict=True))
    rows = np.arange(1, file.rows + 1)
    if not stored.classes:
        return {"row": rows, "prediction": values}
    return {"row": rows, "prediction": label_values(stored.classes)[chosen], "probability": values}


def export(folder: Path, grown: Mapping[str, Holding]) -> Table:
    """Each seller's moments as delivered, under "seller/part", with its mean and covariance."""
    newer = {name: held.bought(held.best(holding)) for name, holding in grown.items()}
    return {
        f"{name}/{key}": value
        for name, bought in {**read_stored(folder).bought, **newer}.items()
        for key, value in (
            _arrays(bought) | {"mean": bought.view.mean, "covariance": bought.view.covariance}
        ).items()
    }


def _arrays(bought: Bought) -> Table:
    view = bought.view
    noise = [view.offset_noise, view.second_noise, bought.cross_noise, bought.totals_noise]
    return {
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
    }


def _bought(file: Mapping[str, NDArray[Any]], prefix: str) -> Bought:
    def part(key: str) -> NDArray[Any]:
        return file[prefix + key]

    offset, second, cross, totals = part("noise").tolist()
    matrix = part("second").astype(np.float64)
    return Bought(
        int(part("rows")),
        View(part("centre"), float(part("radius")), part("offset"), matrix, offset, second),
        part("cross"),
        part("totals"),
        cross,
        totals,
        tuple(part("classes").tolist()),
        tuple(part("target_range").tolist()) or None,
    )
