"""The learner's own table: its ids, features and target, and its own model."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from peer.base import limits, progress
from peer.base.archive import archived
from peer.base.errors import InputError
from peer.base.types import Floats
from peer.data.keyed import Keyed, read_keyed
from peer.data.layout import quote
from peer.home.settings import LearnerSettings
from peer.kinds.keyed.effects import Errors
from peer.kinds.keyed.market import MOST_CHOOSING_ROWS
from peer.models import tuning
from peer.models.objectives import Objective, Targets
from peer.privacy import slots

_NOT_FOR_KEYED = ("own_lags", "lags", "horizons", "baseline")
_MOST_CATEGORIES = 64
_FEWEST_ROWS = 20  # to train on, and to score on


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


class Own:
    """Its persons are in this order: those to train on, those held out, those with no target.

    That order and the split come of the ids, so sorting the file changes nothing.
    """

    def __init__(self, settings: LearnerSettings) -> None:
        for key in _NOT_FOR_KEYED:
            if getattr(settings, key):
                raise InputError(
                    f"`{key}` is for a time series, not a table with an `id`; remove it"
                )
        outcomes = [key for key in (settings.label, settings.target) if key is not None]
        if len(outcomes) != 1:
            raise InputError("name either the `label` column of classes or the numeric `target`")
        features, self.family = settings.features, settings.model
        self.table = table = read_keyed(settings, [*features, *outcomes], text=features)
        self.classes = table.categories.get(table.names[-1], ())
        self.objective = Objective.of(settings.metric, len(self.classes), tuple(settings.quantiles))
        self.encoding = Encoding.of(table, len(table.names) - 1)
        self.hashes = slots.hashes(b"", table.keys)
        training, held_out, others = _split(
            table.values[:, -1], self.hashes, settings.holdout_share
        )
        self.labelled = np.concatenate([training, held_out])
        self.training = len(training)
        self.choosing = min(
            self.training, MOST_CHOOSING_ROWS
        )  # the first so many make every choice
        self.ids = [table.keys[at] for at in np.concatenate([self.labelled, others]).tolist()]
        self.x = self.encoding.features(table)[self.labelled]
        self.y: Targets = table.values[self.labelled, -1].astype(np.intp if self.classes else float)
        self._check(min(len(training), len(held_out)))
        self._lock = threading.Lock()

    def _check(self, rows: int) -> None:
        name = quote(self.table.names[-1])
        if rows < _FEWEST_ROWS:
            raise InputError(
                f"only {len(self.y):,} rows have a value in {name}; it takes {_FEWEST_ROWS} to "
                f"train on and {_FEWEST_ROWS} in the `holdout`"
            )
        if np.ptp(self.y) == 0:
            raise InputError(f"column {name} never varies, so there is nothing to predict")
        if len(self.classes) > min(limits.MAX_CLASSES, len(self.y) // 4):
            raise InputError(
                f"column {name} has {len(self.classes):,} classes in {len(self.y):,} rows; "
                "if it is a number, name it as `target`"
            )

    @property
    def tuned(self) -> tuning.Tuned:
        with self._lock:
            return self._tuned

    @cached_property
    def errors(self) -> Errors:
        return Errors.of(self.objective, self.y[: self.choosing], self.tuned.unseen)

    @cached_property
    def _tuned(self) -> tuning.Tuned:
        rows = slice(self.choosing)
        with progress.bar("Fitting your own model"):
            return tuning.tune(self.family, self.objective, self.x[rows], self.y[rows])


def _split(y: Floats, hashes: slots.Hashes, share: float) -> list[np.ndarray]:
    """Each class, or each stretch of a number, has its share held out."""
    order = np.lexsort((hashes, y))
    known = order[: np.count_nonzero(~np.isnan(y))]
    is_held = np.diff(np.floor(np.arange(len(known) + 1) * share + 0.5)) > 0
    parts = known[~is_held], known[is_held], order[len(known) :]
    return [part[np.argsort(hashes[part])] for part in parts]
