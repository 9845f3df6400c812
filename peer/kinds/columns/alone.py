"""The learner's own model, and what it leaves for sellers to explain."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from peer.base.types import Floats, Times
from peer.kinds.columns.align import Signal
from peer.kinds.columns.inputs import Inputs
from peer.models.linear import centre_and_scale
from peer.models.model import Design, Recipe
from peer.models.objectives import Objective
from peer.models.tuning import Tuned, tune

# A preview is too small to be regressed on many own inputs, so a few mixtures stand for them.
_MOST_CONTROLS = 8


@dataclass(frozen=True)
class Alone:
    """Every array has one row for each training time. The hold-out has no part in it."""

    family: str
    inputs: Inputs
    own: Signal
    times: Times
    target: Floats
    tuned: Tuned

    @classmethod
    def fit(
        cls, family: str, objective: Objective, inputs: Inputs, own: Signal, times: Times
    ) -> Self:
        x, y = inputs.own(own, times), target_at(own, times)
        after = inputs.feature_places.stop
        anchored = inputs.baseline is not None
        # A floor would cost a plain linear model its exact Shapley values.
        floored = y.min() >= 0 and (family != "linear" or bool(objective.quantiles))
        design = Design(
            ordered=True,
            tiers=(np.arange(x.shape[1]) >= after + anchored).astype(np.intp),
            anchor=after if anchored else None,
            floor=0 if floored else -np.inf,
        )
        return cls(family, inputs, own, times, y, tune(family, objective, x, y, design))

    def as_existing(self) -> Self:
        """With the learner's existing forecast, as it stands, for its model."""
        recipe = self.tuned.recipe
        raw = Recipe(recipe.objective, recipe.design, spread=recipe.spread and recipe.spread.none())
        return replace(self, tuned=Tuned(raw, self.inputs.existing(self.own, self.times)[:, None]))

    def drop_controls(self) -> None:
        """They are large, and only for judging sellers. They are made again if that goes on."""
        vars(self).pop("controls", None)

    @cached_property
    def loss(self) -> float:
        """The mean squared error on unseen folds."""
        return float(np.mean((self.target - self.tuned.unseen[:, 0]) ** 2))

    @cached_property
    def elasticity(self) -> float:
        return self.tuned.recipe.objective.elasticity(self.target, self.tuned.unseen[:, 0])

    @cached_property
    def residual(self) -> Floats:
        """The errors on unseen folds, standardised."""
        return _standardised((self.target - self.tuned.unseen[:, 0])[:, None])[:, 0]

    @cached_property
    def controls(self) -> Floats:
        """Uncorrelated mixtures of the own inputs and forecast, of mean 0 and variance 1."""
        x = _standardised(self.inputs.own(self.own, self.times))
        components = np.linalg.eigh(x.T @ x)[1][:, ::-1][:, : _MOST_CONTROLS - 1]
        # With no input, the folds' forecasts differ only by their means.
        forecast = _standardised(self.tuned.unseen.copy()) * bool(x.shape[1])
        x = x @ components
        x = np.column_stack([forecast, x])
        variances, axes = np.linalg.eigh(x.T @ x / len(x))
        real = variances > 1e-2
        return np.asarray(x @ (axes[:, real] / np.sqrt(variances[real])))


def target_at(own: Signal, times: Times) -> Floats:
    """NaN where it is not known."""
    return own.column(0).latest(times, within=1)[:, 0]


def _standardised(x: Floats) -> Floats:
    """In place."""
    centre, scale = centre_and_scale(x)
    x -= centre
    x /= scale
    x[np.isnan(x)] = 0
    return x
