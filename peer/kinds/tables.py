"""What a learner's table needs whether it buys rows or columns by id."""

import json
import warnings
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit, rel_entr

from peer.base.archive import archived
from peer.base.errors import ColumnWarning, InputError
from peer.base.types import Floats, Table
from peer.data.files import reading
from peer.data.formats import open_table
from peer.data.layout import quote
from peer.data.persons import Lines, Persons, find_persons, read_instants
from peer.data.source import Column, Source
from peer.home.settings import LearnerSettings
from peer.kinds.base import Predictor
from peer.models.estimators import Header
from peer.models.linear import Logistic, Mask
from peer.models.loss import Loss
from peer.models.model import Design, class_probabilities
from peer.models.objectives import Objective, Targets

OTHER = "(other)"
_READING = {"missing", "marks", "categorical", "decimal", "spelling", "time_format"}
_SUREST = 1e-6  # a probability of 0 or 1 has no log-odds
_CALIBRATING_STRENGTH = 1e-4
_FARTHEST = 3  # widths of a column's usual range
# A column is broken if it loses this much more of its cells than in training, against odds of e^7.
_MORE_LOST, _SURPRISE = 0.2, 7
_HARDLY_READ = 0.95  # a column that lost this much in training, such as names, has no more to lose
_TELLING_ROWS = 20  # that all have text for numbers, even where training had some
# A column has shrunk, as in another unit, if most of its numbers, and at least a few, are below a
# tenth of the size that 99% reached in training. Zero is the same in any unit, and is not counted.
_SHRUNK, _SMALLEST_SHARE, _FEWEST_SHRUNK = 0.1, 0.01, 5


class TableModel(Predictor):
    """A stored model that reads rows from frames too. `data` is whatever its `read` gives."""

    classes: tuple[str, ...]  # empty for a numeric target
    family: str
    person: str  # the column of rows that belong together, if it was trained with one

    def __deepcopy__(self, memo: object) -> Self:
        return self  # it is frozen, and scikit-learn copies it for every fold

    @property
    @abstractmethod
    def columns(self) -> Sequence[str]:
        """The names of those that it reads. Embeddings in an array have none."""

    @property
    def dimension(self) -> int:
        """Of the embeddings that it reads, which may come as an array. Otherwise 0."""
        return 0

    @property
    @abstractmethod
    def objective(self) -> Objective: ...

    @abstractmethod
    def read(self, frame: Any) -> Any: ...

    @abstractmethod
    def cells(self, data: Any) -> Floats:
        """[row, column]: numbers that are equal where the cells are, whatever the rows' order."""

    @abstractmethod
    def outputs(self, data: Any) -> Floats:
        """As `Objective` lays them out. It warns of a column that is not as in training."""

    @abstractmethod
    def bought_features(self, data: Any) -> Table:
        """Named numbers with no gaps, which none of the learner's targets went into."""

    @abstractmethod
    def feature_names(self) -> list[str]:
        """Those of `bought_features`."""

    @abstractmethod
    def coefficients(self) -> tuple[Sequence[str], Floats, Floats] | None:
        """Its linear part: the inputs' names, weights [output, input] and intercepts."""


def reading_of(source: Source) -> str:
    """The settings that say how a cell is read, as a model stores them."""
    return source.model_dump_json(include=_READING)


def source_of(reading: str, given: Source | None = None) -> Source:
    """How to read new rows."""
    stored = {"spelling": 2} | json.loads(reading)  # release 2 did not state it
    return (given or Source(data=Path())).model_copy(update=stored)


def read_beside(
    settings: LearnerSettings, lines: Lines, used: Sequence[Column]
) -> tuple[Persons | None, Mask | None]:
    """Whose these rows are, and which are from the `holdout` date on, if that is a date."""
    with reading(settings):
        table = open_table(settings, used)
        persons = find_persons(table, settings.person, lines, used)
        if not isinstance(settings.holdout, datetime):
            return persons, None
        return persons, read_instants(table, settings, lines) >= settings.instant(settings.holdout)


def baseline_column(settings: LearnerSettings) -> Column | None:
    if len(settings.baselines) > 1:
        raise InputError("a table has one `baseline` column; name the others as features")
    return next(iter(settings.baselines), None)


@archived("Baseline")
@dataclass(frozen=True)
class Baseline:
    """An existing score, as the last input of a model. For two classes it becomes log-odds."""

    name: str
    usual: float  # which stands in for a gap
    is_chance: bool = False
    slope: float = 1
    intercept: float = 0

    @classmethod
    def of(cls, name: str, scores: Floats, y: Targets, classes: int) -> Self:
        """A probability stays as it is, and any other score of two classes is calibrated."""
        known = np.unique(scores[~np.isnan(scores)])
        if len(known) < 2:
            raise InputError(f"the `baseline` {quote(name)} must hold numbers that vary")
        is_chance = classes == 2 and len(known) > 2 and known[0] >= 0 and known[-1] <= 1
        found = cls(name, float(np.nanmedian(scores)), bool(is_chance))
        if classes != 2:
            return found
        x, labels = found.inputs(scores)[:, None], y.astype(np.intp)
        fit = next(Logistic.path(x, labels, 2, [_CALIBRATING_STRENGTH]))[1]
        slope, intercept = float(np.diff(fit.weights[0])[0]), float(np.diff(fit.intercepts)[0])
        if is_chance:  # of whichever class it goes with
            return replace(found, slope=1 if slope >= 0 else -1)
        return replace(found, slope=slope, intercept=intercept - slope * float(fit.centre[0]))

    def inputs(self, scores: Floats) -> Floats:
        scores = np.where(np.isnan(scores), self.usual, scores)
        scores = logit(scores.clip(_SUREST, 1 - _SUREST)) if self.is_chance else scores
        return np.asarray(self.slope * scores + self.intercept)

    def added_to(self, loss: Loss, objective: Objective, x: Floats, y: Targets) -> Loss:
        """With its own loss on the scored rows, if it predicts the target as it stands."""
        if objective.classes and not self.is_chance:
            return loss
        outputs = np.repeat(x[:, -1:], 1 + len(objective.quantiles), axis=1)
        outputs = class_probabilities(outputs) if objective.classes else outputs
        return loss.model_copy(update={"baseline": float(objective.losses(y, outputs).mean())})


def table_design(
    y: Targets, classes: int, persons: NDArray[Any] | None, header: Header | None
) -> Design:
    """A baseline is the only input that a header adds before any purchase."""
    anchor = len(header.inputs) - 1 if header and header.added and classes <= 2 else None
    floor = 0 if not classes and y.min() >= 0 else -np.inf
    return Design(anchor=anchor, floor=floor, persons=persons, header=header)


def _lucky_rows(cells: Floats, is_kept: NDArray[np.bool_]) -> int:
    """Categories are kept for being common, and may truly be no commoner than those left out."""
    left_out = np.unique_counts(cells[~is_kept & ~np.isnan(cells)]).counts
    return int((left_out + 1).max(initial=0)) * len(np.unique(cells[is_kept]))


@archived("Profile")
@dataclass(frozen=True)
class Profile:
    """How each column read in training.

    Values are [row, column]: NaN for a gap or an unknown category, infinite for text among numbers.
    """

    low: Floats
    high: Floats
    lost: Floats  # the share of its cells that were none of the values between those
    had_text: Any  # whether any was text among numbers
    tiny: Floats | float = 0  # the size below which a number has shrunk

    @classmethod
    def of(cls, values: Floats, categories: Mapping[int, Floats]) -> Self:
        """`categories` numbers the filled cells of each column of text, kept or not."""
        ends, tiny = np.zeros((2, values.shape[1])), np.zeros(values.shape[1])
        lost = np.sum(~np.isfinite(values), axis=0)
        for at, cells in categories.items():
            lost[at] += _lucky_rows(cells, np.isfinite(values[:, at]))
        for at, column in enumerate(values.T):
            if len(known := np.unique(column[np.isfinite(column)])):
                ends[:, at] = known[0], known[-1]
            if len(sizes := np.abs(column[np.isfinite(column) & (column != 0)])):
                tiny[at] = _SHRUNK * np.quantile(sizes, _SMALLEST_SHARE, method="lower")
        reach = _FARTHEST * np.maximum(ends[1] - ends[0], 1e-9)
        share = np.where(lost < _HARDLY_READ * len(values), (lost + 1) / (len(values) + 2), 1)
        return cls(ends[0] - reach, ends[1] + reach, share, np.isinf(values).any(axis=0), tiny)

    @classmethod
    def unknown(cls) -> Self:
        """For an earlier release's model, any of whose columns may have been nearly empty."""
        return cls(np.array(-1e300), np.array(1e300), np.array(0.99), np.array(True))

    def check(self, names: Sequence[str], values: Floats) -> None:
        share = 1 - np.mean((self.low <= values) & (values <= self.high), axis=0)
        surprise = len(values) * (rel_entr(share, self.lost) + rel_entr(1 - share, 1 - self.lost))
        is_broken = (share > self.lost + _MORE_LOST * (1 - self.lost)) & (surprise > _SURPRISE)
        has_text = np.asarray(np.isinf(values).any(axis=0))
        is_broken |= np.isinf(values).all(axis=0) & (len(values) >= _TELLING_ROWS)
        is_broken |= has_text & ~self.had_text
        is_sized = np.isfinite(values) & (values != 0)
        shrunk = np.sum(is_sized & (np.abs(values) < self.tiny), axis=0)
        has_shrunk = (shrunk >= _FEWEST_SHRUNK) & (2 * shrunk > is_sized.sum(axis=0))
        for at in np.flatnonzero(is_broken | has_shrunk).tolist():
            count = round(share[at] * len(values))
            cause = (
                "not numbers" if has_text[at] else "empty, an unknown category or far out of range"
            )
            if not is_broken[at]:
                count, cause = shrunk[at], "far smaller, as if in another unit"
            warnings.warn(
                f"column {quote(names[at])} does not read as it did in training: "
                f"{count:,} of {len(values):,} cells are {cause}, so their predictions are poor",
                ColumnWarning,
                stacklevel=2,
            )
