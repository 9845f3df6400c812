"""One horizon's model with bought columns: chosen on training rows, and fitted to any rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats, Times
from peer.kinds.columns.align import Signal
from peer.kinds.columns.alone import Alone, target_at
from peer.kinds.columns.forecaster import Forecaster, Reader, Supply, limits_of
from peer.models.model import Model
from peer.models.tuning import Tuned, choice_loss, tune, with_spread


@dataclass(frozen=True)
class Market:
    alone: Alone
    bought: Mapping[str, Signal]
    reader: Reader
    tuned: Tuned | None  # none unless the bought columns validate better than none
    covered: NDArray[np.bool_]  # the training rows that have any bought value

    @classmethod
    def tune(cls, alone: Alone, bought: Mapping[str, Signal]) -> Self:
        """With means between distant lags, if it is no plain linear model and they validate."""
        shapes = {
            name: (lags, signal.values.shape[1])
            for name, signal in bought.items()
            if (lags := alone.inputs.lags_of(signal.delay, alone.own))
        }
        plain, averaging = (
            Reader(alone.inputs, {name: supply(*shape) for name, shape in shapes.items()})
            for supply in (Supply, Supply.averaging)
        )
        readers = [plain] if alone.family == "linear" or plain == averaging else [plain, averaging]
        objective = alone.tuned.recipe.objective
        return min(
            (cls._reading(alone, bought, reader) for reader in readers),
            key=lambda each: choice_loss(
                objective, alone.target, (each.tuned or alone.tuned).unseen
            ),
        )

    @classmethod
    def _reading(cls, alone: Alone, bought: Mapping[str, Signal], reader: Reader) -> Self:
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

    def by_period(self, length: int) -> Floats:
        """[period, 3]: the covered rows, and their summed losses alone and with the market.

        The periods are stretches of the training rows, each predicted from other folds.
        """
        objective, y = self.alone.tuned.recipe.objective, self.alone.target
        pointwise = objective.smooth
        both = self.alone.tuned, self.tuned or self.alone.tuned
        table = np.column_stack([np.ones(len(y)), *(pointwise.losses(y, t.unseen) for t in both)])
        periods = np.array_split(table * self.covered[:, None], max(round(len(y) / length), 1))
        return np.array([period.sum(axis=0) for period in periods])

    def rows(self, times: Times) -> tuple[Floats, Floats]:
        own = self.alone.own
        return self.reader.read(own, self.bought, times), target_at(own, times)

    def fit(self, later: Times | None = None, before: Forecaster | None = None) -> Forecaster:
        """Fit to the training rows and any `later` ones.

        The errors that the forecaster from `before` made on those also teach the quantiles.
        """
        known = len(self.alone.times)
        x, y = self.rows(self.alone.times if later is None else np.r_[self.alone.times, later])
        is_own = self.reader.owners(x.shape[1]) < 0
        recent = before.believed(x[known:]) if before else x[known:]

        def fitted(tuned: Tuned, columns: slice, earlier: Model | None) -> Model:
            if earlier and earlier.spread:
                unseen = np.r_[tuned.unseen[:, 0], earlier.point(recent[:, columns])]
                tuned = with_spread(Tuned(tuned.recipe, unseen[:, None]), x[:, columns], y)
            floor = tuned.recipe.design.floor
            model = tuned.recipe.fit(x[:, columns], y)
            return replace(model, floor=floor if y.min() >= floor else -np.inf)

        return Forecaster(
            self.reader,
            fitted(self.alone.tuned, slice(is_own.sum()), before.alone if before else None),
            fitted(self.tuned, slice(None), before.market if before else None)
            if self.tuned
            else None,
            limits_of(self.reader.inputs, x),
        )
