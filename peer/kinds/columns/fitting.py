"""One horizon's own and market models: chosen on the training rows, and fitted to any rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats, Times
from peer.kinds.columns.align import Signal
from peer.kinds.columns.forecaster import BoughtLags, Forecaster, Regressors, limits_of
from peer.kinds.columns.inputs import Inputs
from peer.models.linear import centre_and_scale
from peer.models.model import Design, Model, Recipe
from peer.models.objectives import Objective
from peer.models.tuning import Tuned, choice_loss, tune, with_spread

# A preview is too small to be regressed on many own inputs, so a few mixtures stand for them.
_MOST_CONTROLS = 8


@dataclass(frozen=True)
class OwnModel:
    """Every array has one row for each training time. The hold-out has no part in it."""

    family: str
    inputs: Inputs
    own: Signal
    times: Times
    target: Floats
    tuned: Tuned

    @classmethod
    def fit(
        cls,
        family: str,
        objective: Objective,
        inputs: Inputs,
        own: Signal,
        times: Times,
        bounds: tuple[float, float] | None = None,
    ) -> Self:
        x, y = inputs.own(own, times), inputs.actual(own, times)
        after = inputs.feature_places.stop
        anchored = inputs.baseline is not None
        # A floor would cost a plain linear model its exact Shapley values.
        floored = y.min() >= 0 and (family != "linear" or bool(objective.quantiles))
        low, high = bounds or (0 if floored else -np.inf, np.inf)
        design = Design(
            ordered=True,
            tiers=(np.arange(x.shape[1]) >= after + anchored).astype(np.intp),
            anchor=after if anchored else None,
            band=tuple(enumerate(inputs.band_levels, after + 1)),
            volatility=inputs.volatility_place,
            floor=low,
            ceiling=high,
        )
        return cls(family, inputs, own, times, y, tune(family, objective, x, y, design))

    def as_existing(self) -> Self:
        """With the learner's existing forecast, as it stands, for its model."""
        recipe = self.tuned.recipe
        raw = Recipe(recipe.objective, recipe.design, spread=recipe.spread and recipe.spread.none())
        return replace(self, tuned=Tuned(raw, self.inputs.existing(self.own, self.times)[:, :1]))

    def as_naive(self, place: int) -> Self:
        """With one of its inputs, such as the same hour of the last known day, for its model."""
        recipe, x = self.tuned.recipe, self.inputs.own(self.own, self.times)
        naive = Tuned(Recipe(recipe.objective, replace(recipe.design, anchor=place)), x[:, [place]])
        return replace(self, tuned=with_spread(naive, x, self.target))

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


def _standardised(x: Floats) -> Floats:
    """In place."""
    centre, scale = centre_and_scale(x)
    x -= centre
    x /= scale
    x[np.isnan(x)] = 0
    return x


@dataclass(frozen=True)
class MarketModel:
    alone: OwnModel
    bought: Mapping[str, Signal]
    reader: Regressors
    tuned: Tuned | None  # none unless the bought columns validate better than none
    covered: NDArray[np.bool_]  # the training rows that have any bought value

    @classmethod
    def tune(cls, alone: OwnModel, bought: Mapping[str, Signal]) -> Self:
        supplies = {
            name: BoughtLags.of(alone.inputs, alone.own, each) for name, each in bought.items()
        }
        reader = Regressors(
            alone.inputs, {name: each for name, each in supplies.items() if each.lags}
        )
        if not reader.supplies:
            return cls(alone, bought, reader, None, np.zeros(len(alone.times), np.bool_))
        x, y = reader.read(alone.own, bought, alone.times), alone.target
        owners, own = reader.owners(x.shape[1]), alone.tuned.recipe
        rows = np.asarray(~np.isnan(x[:, owners >= 0]).all(axis=1))
        if not rows.any():
            return cls(alone, bought, reader, None, rows)
        assert own.design.tiers is not None
        tiers = np.r_[own.design.tiers, np.full(np.count_nonzero(owners >= 0), 2)]
        design = replace(own.design, tiers=tiers, sellers=owners)
        tuned = tune(alone.family, own.objective, x, y, design)
        before, after = (
            choice_loss(own.objective, y[rows], each.unseen[rows]) for each in (alone.tuned, tuned)
        )
        return cls(alone, bought, reader, tuned if after < before * (1 - 1e-9) else None, rows)

    def by_period(self, starts: Times) -> Floats:
        """[period, 3]: the covered rows, and their summed losses alone and with the market.

        The periods are stretches of the training rows, each predicted from other folds.
        """
        objective, y = self.alone.tuned.recipe.objective, self.alone.target
        pointwise = objective.smooth
        both = self.alone.tuned, self.tuned or self.alone.tuned
        table = np.column_stack([np.ones(len(y)), *(pointwise.losses(y, t.unseen) for t in both)])
        periods = np.split(table * self.covered[:, None], self.alone.times.searchsorted(starts[1:]))
        return np.array([period.sum(axis=0) for period in periods])

    def rows(self, times: Times) -> tuple[Floats, Floats]:
        own = self.alone.own
        return self.reader.read(own, self.bought, times), self.reader.inputs.actual(own, times)

    def fit(self, later: Times | None = None, before: Forecaster | None = None) -> Forecaster:
        """Fit to the training rows and any `later` ones.

        The errors that the forecaster from `before` made on those also teach the quantiles.
        """
        known = len(self.alone.times)
        x, y = self.rows(self.alone.times if later is None else np.r_[self.alone.times, later])
        is_own = self.reader.owners(x.shape[1]) < 0
        recent = before.believed(x[known:]) if before else x[known:]

        def fitted(tuned: Tuned, columns: slice, earlier: Model | None) -> Model:
            if earlier and earlier.spread and not earlier.spread.is_none:
                unseen = np.r_[tuned.unseen[:, 0], earlier.point(recent[:, columns])]
                tuned = with_spread(Tuned(tuned.recipe, unseen[:, None]), x[:, columns], y)
            model = tuned.recipe.fit(x[:, columns], y)
            # Only a floor that was inferred, and so has no ceiling, gives way to later rows.
            is_refuted = y.min() < model.floor and np.isinf(model.ceiling)
            return replace(model, floor=-np.inf) if is_refuted else model

        return Forecaster(
            self.reader,
            fitted(self.alone.tuned, slice(is_own.sum()), before.alone if before else None),
            fitted(self.tuned, slice(None), before.market if before else None)
            if self.tuned
            else None,
            limits_of(self.reader.inputs, x),
        )
