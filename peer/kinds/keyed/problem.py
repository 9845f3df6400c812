"""The learner's own table: its ids, features and target, and its own model."""

import threading
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Self

import numpy as np

from peer.base import limits, progress
from peer.base.errors import InputError
from peer.base.types import Floats
from peer.data.keyed import Keyed, read_keyed
from peer.data.layout import quote
from peer.data.persons import Persons
from peer.data.spelling import in_case
from peer.home.settings import LearnerSettings
from peer.kinds.keyed import labels
from peer.kinds.keyed.effects import Errors
from peer.kinds.keyed.model import Encoding, input_columns
from peer.kinds.tables import read_beside, reading_of, table_design
from peer.models import tuning
from peer.models.linear import Mask
from peer.models.objectives import Objective, Targets
from peer.models.training import held_out
from peer.privacy import slots

_NOT_FOR_KEYED = ("own_lags", "lags", "horizons")
_MOST_CHOOSING_ROWS = 2**16  # more would take much memory, and add next to nothing
_FEWEST_ROWS = 20  # to train on, and to score on


class KeyedProblem:
    """Its rows are those with a target: first those to train on, and then those held out.

    That order and the split come of the ids, so sorting the file changes nothing.
    """

    def __init__(
        self,
        table: Keyed,
        encoding: Encoding,
        targets: Floats,
        classes: tuple[str, ...],
        whose: Persons | None,
        holdout: float | Mask,
        family: str,
        objective: Objective,
    ) -> None:
        """`holdout` is a share, or else marks the rows."""
        self.table, self.encoding, self.classes = table, encoding, classes
        self.family, self.objective = family, objective
        self.hashes = slots.hashes(b"", table.keys)
        if whose is None and len(np.unique(self.hashes)) < len(self.hashes):
            whose = Persons(table.id_name, self.hashes)
        self.whose, persons = whose, whose.hashes if whose else self.hashes
        order = np.lexsort((np.random.default_rng(0).random(len(targets)), self.hashes, persons))
        known, unknown = order[~np.isnan(targets[order])], order[np.isnan(targets[order])]
        if isinstance(holdout, np.ndarray):
            is_held = holdout[known]
        else:
            is_held = held_out(
                targets[known], holdout, np.unique(persons[known], return_inverse=True)[1]
            )
        self.labelled = np.concatenate([known[~is_held], known[is_held]])
        self.training = int(np.sum(~is_held))
        # The first so many rows make every choice.
        self.choosing = min(self.training, _MOST_CHOOSING_ROWS)
        self.x = encoding.features(table)[self.labelled]
        self.y: Targets = targets[self.labelled].astype(np.intp if classes else float)
        self.persons = persons[self.labelled] if whose else None
        # A table is judged on one row of each id, since its dummies take rows to be independent.
        self.firsts = np.sort(np.unique(self.hashes[self.labelled], return_index=True)[1])
        self.ids = [table.keys[at] for at in self.labelled[self.firsts].tolist()]
        others = dict.fromkeys(table.keys[at] for at in unknown.tolist())
        self.to_score = [*others][:_MOST_CHOOSING_ROWS]
        self._lock = threading.Lock()

    @classmethod
    def read(cls, settings: LearnerSettings) -> Self:
        for key in _NOT_FOR_KEYED:
            if getattr(settings, key):
                raise InputError(
                    f"`{key}` is for a time series, not a table with an `id`; remove it"
                )
        outcomes = [key for key in (settings.label, settings.only_target) if key is not None]
        if len(outcomes) != 1:
            raise InputError("name either the `label` column of classes or the numeric `target`")
        columns = [*input_columns(settings), *outcomes]
        text = columns[: -1 - len(settings.baselines)]
        table = read_keyed(settings, columns, text=text, shared_ids=True)
        classes, targets = table.categories.get(table.names[-1], ()), table.values[:, -1]
        _check_targets(table.names[-1], targets[~np.isnan(targets)], len(classes))
        whose, is_late = read_beside(settings, table.lines, [settings.id or "", *columns])
        has_repeats = len({*table.keys}) < len(table.keys)
        if settings.person is None and has_repeats:
            whose = None  # the id itself says whose a row is
        encoding = Encoding.of(table, len(text), targets, len(classes), bool(settings.baselines))
        holdout = is_late if isinstance(settings.holdout, datetime) else settings.holdout
        assert holdout is not None
        if settings.commission:  # then nothing but an id's own row may decide its part
            is_shared = len({*in_case(table.keys, "lower")}) < len(table.keys)
            if isinstance(holdout, np.ndarray) or settings.person or is_shared:
                raise InputError(
                    "`commission` sends one label for each id, and holds ids out one by one; "
                    "keep one row for each, with no `person` and a share for `holdout`"
                )
            holdout = labels.is_held_out(table.keys, holdout)
        objective = Objective.of(settings.metric, len(classes), tuple(settings.quantiles))
        encoding = replace(encoding, reading=reading_of(settings))
        own = cls(table, encoding, targets, classes, whose, holdout, settings.model, objective)
        if min(own.training, len(own.y) - own.training) < _FEWEST_ROWS:
            raise InputError(
                f"{len(own.y):,} rows have a value in {quote(table.names[-1])}, and "
                f"{own.training:,} of them train; it takes {_FEWEST_ROWS} to train on and "
                f"{_FEWEST_ROWS} in the `holdout`"
            )
        return own

    @property
    def tuned(self) -> tuning.Tuned:
        with self._lock:
            return self._tuned

    @cached_property
    def errors(self) -> Errors:
        """For the first of `ids`."""
        rows = self.firsts[self.firsts < self.choosing]
        return Errors.of(self.objective, self.y[rows], self.tuned.unseen[rows])

    @cached_property
    def _tuned(self) -> tuning.Tuned:
        rows = slice(self.choosing)
        persons = None if self.persons is None else self.persons[rows]
        design = table_design(self.y, len(self.classes), persons, self.encoding.header)
        with progress.bar("Fitting your own model"):
            return tuning.tune(self.family, self.objective, self.x[rows], self.y[rows], design)


def _check_targets(name: str, y: Floats, classes: int) -> None:
    if len(y) < 2 * _FEWEST_ROWS:
        raise InputError(
            f"only {len(y):,} rows have a value in {quote(name)}; it takes {_FEWEST_ROWS} to "
            f"train on and {_FEWEST_ROWS} in the `holdout`"
        )
    if np.ptp(y) == 0:
        raise InputError(f"column {quote(name)} never varies, so there is nothing to predict")
    if classes > min(limits.MAX_CLASSES, len(y) // 4):
        raise InputError(
            f"column {quote(name)} has {classes:,} classes in {len(y):,} rows; "
            "if it is a number, name it as `target`"
        )
