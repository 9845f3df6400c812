"""A trained row model and its bought moments on disk, and what can be made from them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.base import progress
from peer.base.archive import archived
from peer.base.errors import InputError
from peer.base.types import Floats, Table
from peer.data.formats import predicted_rows
from peer.data.layout import fold
from peer.data.mixed import frame_columns, frame_vectors, read_columns
from peer.data.rows import RowFile, open_rows
from peer.home.holdings import Holding
from peer.home.settings import LearnerSettings
from peer.kinds.rows.linear import Linear
from peer.kinds.rows.released import HeldMoments
from peer.kinds.rows.space import Space
from peer.kinds.rows.stacking import Stack
from peer.kinds.rows.wire import purchase, space_mismatch
from peer.kinds.tables import OTHER, TableModel
from peer.models.objectives import Objective
from peer.models.stored import predictions


@archived("rows.Stored")
@dataclass(frozen=True, eq=False, repr=False)
class RowModel(TableModel):
    stack: Stack
    space: Space
    classes: tuple[str, ...]  # empty for a numeric target
    purchases: Mapping[str, HeldMoments]
    trained: NDArray[np.uint64] | None = None  # hashes of the rows that it was fitted to
    family: str = "auto"
    person: str = ""
    scores: Mapping[str, Linear] = field(default_factory=dict)  # from each seller's moments alone

    @property
    def columns(self) -> Sequence[str]:
        return self.space.names

    @property
    def dimension(self) -> int:
        return 0 if self.space.basis else self.space.dimension

    @property
    def objective(self) -> Objective:
        own = self.stack.own
        return own.objective if own else Objective.of(None, len(self.classes))

    def read(self, frame: Any) -> Any:
        read = frame_columns if self.space.basis else frame_vectors
        return read(frame, [*map(fold, self.columns)], self.space.source())

    def cells(self, data: Any) -> Floats:
        return np.column_stack([v.which for v in data.values()]) if self.space.basis else data

    def outputs(self, data: Any) -> Floats:
        self.space.check(data)
        return self.stack.outputs(self.space.inputs(data))

    def feature_names(self) -> list[str]:
        ends = [f"_{name}" for name in self.classes[len(self.classes) == 2 :]] or [""]
        return [f"{seller}.score{end}" for seller in self.scores for end in ends]

    def bought_features(self, data: Any) -> Table:
        self.space.check(data)
        rows = self.space.inputs(data).rows
        scores = [linear.outputs(rows) for linear in self.scores.values()]
        if len(self.classes) == 2:
            scores = [np.diff(each) for each in scores]
        elif self.classes:
            scores = [each - each.mean(axis=1, keepdims=True) for each in scores]
        return dict(zip(self.feature_names(), np.hstack(scores).T, strict=True))

    def coefficients(self) -> tuple[Sequence[str], Floats, Floats]:
        linear, basis = self.stack.linear, self.space.basis
        if not basis:
            names = self.columns or [f"x{at}" for at in range(self.dimension)]
            return names, linear.weights, linear.intercepts
        names = [
            f"{title}={slot}"
            for title, each in zip(self.columns, basis.schema.fields, strict=False)
            for slot in (*each.knots, *each.categories, OTHER)
        ]
        return names, basis.by_slot(linear.weights), linear.intercepts

    def predict(self, settings: LearnerSettings) -> Table:
        """A prediction for each row of a file. `in_sample` marks those that it was fitted to."""
        parts, hashes = [], []
        rows, batches = _new_rows(self.space, settings)
        for data in batches:
            parts.append(self.outputs(data))
            hashes.append(self.space.hashes(data))
        outputs = np.concatenate(parts)
        found = predictions(outputs, self.classes, self.objective.quantiles)
        table: Table = {"row": rows, **found}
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


def _new_rows(space: Space, settings: LearnerSettings) -> tuple[NDArray[np.int64], Iterable[Any]]:
    """Each row's place in the file, and the rows in batches."""
    names = [*map(fold, space.names)]
    if space.basis:
        known = {name for each in space.basis.schema.fields for name in each.categories}
        columns = read_columns(space.source(settings), names, known)
        return predicted_rows(settings, names, columns.lines), [columns]
    settings = settings.model_copy(update={"vector": names or settings.vector})
    try:
        file = open_rows(settings, settings.only_target)
    except InputError:
        # New rows need not have the column that is being predicted.
        file = open_rows(settings.model_copy(update={"label": None}))
    trained, given = (space.dimension, space.name), (file.dimension, file.space or "")
    if reason := space_mismatch(trained, given, f"{settings.data}'s"):
        raise InputError(reason)
    if file.lines is None:
        return np.arange(1, file.rows + 1), _batches(file)
    return predicted_rows(settings, names, file.lines), _batches(file)


def _batches(file: RowFile) -> Iterator[Any]:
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
