"""Quantiles around any point forecast, learnt from its errors on rows that it had not seen."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from peer.base.archive import archived
from peer.base.types import Floats
from peer.models.objectives import Objective
from peer.models.trees import Forest

_ROWS_FOR_TREES = 400
_ROUNDS = 30
_ROWS_IN_BAND = 400
_MOST_BANDS = 8


@archived("Spread")
@dataclass(frozen=True)
class ErrorQuantiles:
    """Trees give an error's usual size. Its shape, such as a skew near 0, follows the forecast.

    A positive size times rising offsets gives quantiles that never cross.
    """

    size: Forest | None  # of the logarithm
    forecasts: Floats  # [band]
    offsets: Floats  # [band, level]
    point: float = 0.5  # the level of the point forecast, unless that is the mean

    @classmethod
    def fit(cls, x: Floats, forecast: Floats, y: Floats, objective: Objective) -> Self:
        point = 0.5 if objective.is_quadratic else objective.best_level(y, forecast)
        levels = np.unique([point, *objective.quantiles])
        errors, size = y - forecast, None
        usual = float(np.abs(errors).mean())
        if len(y) >= _ROWS_FOR_TREES and usual > 0:
            table, sizes = np.column_stack([x, forecast]), np.abs(errors) / usual + 1e-3
            size = Forest.grow(table, sizes, "poisson", _ROUNDS)
            # Sizes fitted to the very errors that they scale would make the band too narrow.
            half = np.arange(len(y)) * 8 // len(y) % 2 == 0
            for side in (half, ~half):
                other = Forest.grow(table[~side], sizes[~side], "poisson", _ROUNDS)
                errors[side] /= np.exp(other.predict(table[side])[:, 0])
        count = int(np.clip(len(y) // _ROWS_IN_BAND, 1, _MOST_BANDS))
        bands = np.array_split(np.argsort(forecast, kind="stable"), count)
        return cls(
            size,
            np.array([np.median(forecast[rows]) for rows in bands]),
            np.array([np.quantile(errors[rows], levels, method="weibull") for rows in bands]),
            point,
        )

    def none(self) -> "ErrorQuantiles":
        """Every quantile at the forecast itself."""
        return replace(self, size=None, offsets=np.zeros_like(self.offsets))

    def outputs(self, x: Floats, forecast: Floats, objective: Objective) -> Floats:
        """[row, output]: the point forecast, and each quantile."""
        offsets = np.column_stack([np.interp(forecast, self.forecasts, o) for o in self.offsets.T])
        if self.size:
            offsets *= np.exp(self.size.predict(np.column_stack([x, forecast])))
        wanted = [self.point, *objective.quantiles]
        offsets = offsets[:, np.searchsorted(np.unique(wanted), wanted)]
        if objective.is_quadratic:
            offsets[:, 0] = 0
        return np.asarray(forecast[:, None] + offsets)
