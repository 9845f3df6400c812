"""The learner's own table: its ids, features and target, and its own model."""

import threading
from functools import cached_property

import numpy as np

from peer.base import limits, progress
from peer.base.errors import InputError
from peer.base.types import Floats
from peer.data.keyed import read_keyed
from peer.data.layout import quote
from peer.home.settings import LearnerSettings
from peer.kinds.keyed import labels
from peer.kinds.keyed.effects import Errors
from peer.kinds.keyed.model import Encoding
from peer.models import tuning
from peer.models.objectives import Objective, Targets
from peer.models.training import held_out
from peer.privacy import slots

_NOT_FOR_KEYED = ("own_lags", "lags", "horizons", "baseline")
_MOST_CHOOSING_ROWS = 2**16  # more would take much memory, and add next to nothing
_FEWEST_ROWS = 20  # to train on, and to score on


class KeyedProblem:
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
        training, scored, others = _split(table.values[:, -1], self.hashes, settings)
        self.labelled = np.concatenate([training, scored])
        self.training = len(training)
        # The first so many rows make every choice.
        self.choosing = min(self.training, _MOST_CHOOSING_ROWS)
        self.ids = [table.keys[at] for at in np.concatenate([self.labelled, others]).tolist()]
        self.x = self.encoding.features(table)[self.labelled]
        self.y: Targets = table.values[self.labelled, -1].astype(np.intp if self.classes else float)
        self._check(min(len(training), len(scored)))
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


def _split(y: Floats, hashes: slots.Hashes, settings: LearnerSettings) -> list[np.ndarray]:
    """Each class, or each stretch of a number, has its share held out."""
    order = np.lexsort((hashes, y))
    known = order[: np.count_nonzero(~np.isnan(y))]
    is_held = held_out(y[known], settings.holdout_share, np.arange(len(known)))
    if settings.commission:
        is_held = labels.is_held_out(hashes[known], settings.holdout_share)
    parts = known[~is_held], known[is_held], order[len(known) :]
    return [part[np.argsort(hashes[part])] for part in parts]
