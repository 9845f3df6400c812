"""A trained row model and its bought moments on disk, and what can be made from them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.base import progress
from peer.base.archive import archived
from peer.base.errors import InputError
from peer.base.types import Table
from peer.data.mixed import read_columns
from peer.data.rows import open_rows
from peer.home.holdings import Holding
from peer.home.settings import LearnerSettings
from peer.kinds.base import Predictor
from peer.kinds.rows.space import HeldMoments, Space, purchase
from peer.kinds.rows.stacking import Stack
from peer.kinds.rows.wire import space_mismatch
from peer.models import stored
from peer.models.stored import predictions


@archived("rows.Stored")
@dataclass(frozen=True)
class RowModel(Predictor):
    stack: Stack
    space: Space
    classes: tuple[str, ...]  # empty for a numeric target
    purchases: Mapping[str, HeldMoments]
    trained: NDArray[np.uint64] | None = None  # hashes of the rows that it was fitted to
    family: str = "auto"

    def predict(self, settings: LearnerSettings) -> Table:
        """A prediction for each row of a file. `in_sample` marks those that it was fitted to."""
        parts, hashes = [], []
        for data in _batches(self.space, settings):
            parts.append(self.stack.outputs(self.space.inputs(data)))
            hashes.append(self.space.hashes(data))
        outputs, own = np.concatenate(parts), self.stack.own
        found = predictions(outputs, self.classes, own.objective.quantiles if own else ())
        table: Table = {"row": np.arange(1, len(outputs) + 1), **found}
        if self.trained is not None:
            table["in_sample"] = np.isin(np.concatenate(hashes), self.trained)
        return table

    def export(self, grown: Mapping[str, Holding]) -> Table:
        """Each seller's moments as delivered, under "seller/part", with its mean and covariance."""
        newer = {name: purchase(holding) for name, holding in grown.items()}
        return {
            f"{name}/{key}": value
            for name, found in {**self.purchases, **newer}.items()
            for key, value in _arrays(found).items()
        }

    def estimator(self) -> Any:
        from peer.kinds.rows.estimator import restore  # scikit-learn is slow to import

        return restore(
            self.stack, self.space, self.classes, tuple(self.purchases.values()), self.family
        )


def load(folder: Path) -> RowModel:
    model: RowModel = stored.read(folder, "rows")
    return model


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


def _arrays(found: HeldMoments) -> Table:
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
