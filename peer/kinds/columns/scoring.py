"""A forecaster on rows that it has not seen."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from peer.base.types import Floats, Table
from peer.kinds.columns.forecaster import Forecaster
from peer.models.objectives import Objective
from peer.valuation.loss import Loss, Origin


@dataclass(frozen=True)
class Scored:
    forecaster: Forecaster
    x: Floats  # as it is believed
    y: Floats
    alone: Floats
    market: Floats

    @classmethod
    def of(cls, forecaster: Forecaster, x: Floats, y: Floats) -> Self:
        found = forecaster.predict(x)
        return cls(forecaster, forecaster.believed(x), y, found.alone, found.market)

    @property
    def objective(self) -> Objective:
        return self.forecaster.alone.objective

    @property
    def existing(self) -> Floats | None:
        """The learner's existing forecast, as every output."""
        anchor = self.forecaster.alone.anchor
        return None if anchor is None else np.broadcast_to(self.x[:, [anchor]], self.alone.shape)


@dataclass(frozen=True, repr=False)
class Backtest:
    forecasts: Table
    loss: Loss
    origins: list[Origin]

    def __repr__(self) -> str:
        loss = self.loss
        return (
            f"Over {len(self.origins)} origins, the {loss.metric} was {loss.alone:.4g} alone and "
            f"{loss.market:.4g} with the market: a gain of {loss.gain:.1%} ± {loss.gain_error:.1%}."
        )


def by_time(horizons: Sequence[Floats]) -> Floats:
    """The rows of horizons that share their times. Those of one time stay together."""
    return np.stack(horizons, axis=1).reshape(-1, *horizons[0].shape[1:])


def loss_of(horizons: Sequence[Scored], *outputs: Floats) -> Loss:
    """Of the outputs alone and with the market, `by_time`. By default, the horizons' own."""
    objective, y = horizons[0].objective, by_time([each.y for each in horizons])
    alone, market = outputs or (
        by_time([each.alone for each in horizons]),
        by_time([each.market for each in horizons]),
    )
    update: dict[str, float] = {"rows": len(horizons[0].y)}
    if existing := [each.existing for each in horizons if each.existing is not None]:
        update["baseline"] = float(objective.losses(y, by_time(existing)).mean())
    return Loss.of(objective, y, alone, market, ordered=True).model_copy(update=update)
