"""The learner's own model, mixed with the linear score that bought moments improve.

The own rows give such a score too, so the model alone is a mix as well, and no seller is paid for
what mixing brings by itself.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from peer.base.archive import archived
from peer.base.types import Floats
from peer.kinds.rows.models import Linear, Own
from peer.kinds.rows.tuning import Members, Rows, Scores, chances
from peer.models import tuning
from peer.models.model import Model
from peer.models.objectives import Objective

_FOLDS, _FOLDS_OF_MANY, _MANY_ROWS = 10, 4, 5_000
_WEIGHTS = np.linspace(0, 1, 11)


class Inputs(NamedTuple):
    features: Floats  # what the own model reads
    rows: Floats  # in the space of the linear score


@archived("Stack")
@dataclass(frozen=True)
class Stack:
    """Classes are mixed in log-odds. Quantiles keep the own model's shape, about the new point."""

    linear: Linear
    own: Model | None = None  # release 1 stored the linear score alone
    weight: float = 1  # of the linear score
    narrowing: float = 1  # of the own model's quantiles
    rows: float = np.inf  # that it was fitted to

    def outputs(self, inputs: Inputs) -> Floats:
        """As `Objective` lays them out."""
        score = self.linear.outputs(inputs.rows)
        own = _score(self.own, inputs.features) if self.own else score
        return self.mixed(own, score, inputs.features)

    def mixed(self, own: Floats, score: Floats, features: Floats) -> Floats:
        mix = own + self.weight * (score - own)
        if self.own.objective.classes if self.own else score.shape[1] > 1:
            return chances(mix, self.rows)
        if self.own and self.own.spread:
            mix = mix + self.narrowing * (self.own.around(features, mix[:, 0]) - mix)
        return mix


def _score(model: Model, features: Floats) -> Floats:
    if model.objective.classes:
        return np.log(model.predict(features))
    return model.point(features)[:, None]


class Stacker:
    """The own model, and each row's score under it from the other rows. It needs two rows."""

    def __init__(self, features: Floats, own: Own, family: str, objective: Objective) -> None:
        self.own, self._features, y = own, features, own.y
        recipe = tuning.tune(family, objective, features, y).recipe
        self._model = recipe.fit(features, y)
        self.folds = tuning.folds(
            y, _FOLDS if len(y) < _MANY_ROWS else _FOLDS_OF_MANY, ordered=False
        )
        self._unseen = np.empty((len(y), max(objective.classes, 1)))
        for fold in self.folds:
            model = recipe.fit(np.delete(features, fold, axis=0), np.delete(y, fold))
            self._unseen[fold] = _score(model, features[fold])

    def fit(self, scores: Scores, members: Members, *, screen: bool = True) -> Stack:
        """With `screen`, members that clearly do harm are left out."""
        return self._chosen(scores, members, self.own.judges, screen)[0]

    def cross_fitted(self, scores: Scores, members: Members, *, screen: bool = True) -> Floats:
        """Each judge's outputs, from models fitted without it and choices made without its fold."""
        parts = []
        for fold in self.folds:
            others = np.setdiff1d(self.own.judges, fold)
            stack, left_out = self._chosen(scores, members, others, screen)
            parts.append(stack.mixed(self._unseen[fold], left_out[fold], self._features[fold]))
        return np.concatenate(parts)[np.argsort(np.concatenate(self.folds))[self.own.judges]]

    def _chosen(
        self, scores: Scores, members: Members, rows: Rows, screen: bool
    ) -> tuple[Stack, Floats]:
        blend = scores.blend(scores.trusted(members, rows) if screen else members, rows)
        change = blend.left_out - self._unseen
        totals = [scores.losses(self._unseen + weight * change)[rows].sum() for weight in _WEIGHTS]
        weight = float(softmax(scores.likelihood(np.array(totals), len(rows))) @ _WEIGHTS)
        narrowing = 1.0
        if self._model.spread:
            errors = (self.own.y - self._unseen[:, 0])[rows]
            if before := np.abs(errors).sum():
                narrowing = float(np.abs(errors - weight * change[rows, 0]).sum() / before)
        return Stack(blend.model, self._model, weight, narrowing, len(self.own.y)), blend.left_out
