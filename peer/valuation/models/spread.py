"""Quantiles around any point forecast, learnt from its errors on rows that it had not seen."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from peer.base.archive import archived
from peer.base.types import Floats
from peer.valuation.models.trees import Forest

_ROWS_FOR_TREES = 400
_ROUNDS = 30
_ROWS_IN_BAND = 400
_MOST_BANDS = 8


@archived("Spread")
@dataclass(frozen=True)
class Spread:
    """Trees give an error's usual size. Its shape, such as a skew near 0, follows the forecast.

    A positive size times rising offsets gives quantiles that never cross.
    """

    size: Forest | None  # of the logarithm
    forecasts: Floats  # [band]
    offsets: Floats  # [band, level]

    @classmethod
    def fit(cls, x: Floats, forecast: Floats, y: Floats, levels: Floats) -> Self:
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
        )

    def none(self) -> "Spread":
        """Every quantile at the forecast itself."""
        return Spread(None, self.forecasts, np.zeros_like(self.offsets))

    def quantiles(self, x: Floats, forecast: Floats) -> Floats:
        """[row, level]"""
        offsets = np.column_stack([np.interp(forecast, self.forecasts, o) for o in self.offsets.T])
        if self.size:
            offsets *= np.exp(self.size.predict(np.column_stack([x, forecast])))
        return np.asarray(forecast[:, None] + offsets)
