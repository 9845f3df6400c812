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
_LEAST_RANGE = 0.05  # of a scale's logarithm, for a power of it to show
_CALMEST = 0.3  # of the usual volatility: a still month must leave a band

Band = tuple[tuple[int, float], ...]  # existing quantiles: each one's input, and its level


@archived("Spread")
@dataclass(frozen=True)
class ErrorQuantiles:
    """Trees give an error's usual size. Its shape, such as a skew near 0, follows the forecast.

    Trees cannot follow a level beyond what they have seen, so the size also has powers of the
    forecast, and of the width of any existing quantiles. A positive size times rising offsets gives
    quantiles that never cross.

    In a series, errors are first taken relative to the target's recent volatility. The band then
    widens in a season that is rougher than any that it was fitted to.
    """

    size: Forest | None  # of the logarithm
    forecasts: Floats  # [band]
    offsets: Floats  # [band, level]
    point: float = 0.5  # the level of the point forecast, unless that is the mean
    band: Band = ()
    powers: tuple[tuple[float, float], ...] = ()  # for each of the `_scales`: its least, its power
    is_none: bool = False
    volatility: tuple[int, float] | None = None  # the input that holds it, and its usual value

    @classmethod
    def fit(
        cls,
        x: Floats,
        forecast: Floats,
        y: Floats,
        objective: Objective,
        band: Band = (),
        volatility_place: int | None = None,
    ) -> Self:
        point = 0.5 if objective.is_quadratic else objective.best_level(y, forecast)
        levels = np.unique([point, *objective.quantiles])
        volatility = None
        if volatility_place is not None and (x[:, volatility_place] > 0).any():
            volatility = volatility_place, float(np.nanmean(x[:, volatility_place]))
        errors, size, powers = (y - forecast) / _roughness(x, volatility), None, []
        for scale in _scales(x, forecast, band):
            powers.append(_power(scale, errors))
            errors /= _grown(scale, *powers[-1])
        usual = float(np.abs(errors).mean())
        if len(y) >= _ROWS_FOR_TREES and usual > 0:
            table, sizes = np.column_stack([x, forecast]), np.abs(errors) / usual + 1e-3
            # Sizes fitted to the very errors that they scale would make the band too narrow.
            half = np.arange(len(y)) * 8 // len(y) % 2 == 0
            halves = []
            for side in (half, ~half):
                halves.append(Forest.grow(table[~side], sizes[~side], "poisson", _ROUNDS))
                errors[side] /= np.exp(halves[-1].predict(table[side])[:, 0])
            size = Forest.mean(halves)
        count = int(np.clip(len(y) // _ROWS_IN_BAND, 1, _MOST_BANDS))
        bands = np.array_split(np.argsort(forecast, kind="stable"), count)
        return cls(
            size,
            np.array([np.median(forecast[rows]) for rows in bands]),
            np.array([np.quantile(errors[rows], levels, method="weibull") for rows in bands]),
            point,
            band,
            tuple(powers),
            volatility=volatility,
        )

    def none(self) -> "ErrorQuantiles":
        """Every quantile at the existing one, or else at the forecast itself."""
        return replace(self, size=None, offsets=np.zeros_like(self.offsets), is_none=True)

    def outputs(self, x: Floats, forecast: Floats, objective: Objective) -> Floats:
        """[row, output]: the point forecast, and each quantile."""
        if self.is_none and self.band:
            places, levels = zip(*self.band, strict=True)
            given = np.sort(np.where(np.isnan(x[:, places]), forecast[:, None], x[:, places]))
            mix = [np.interp(objective.quantiles, levels, one) for one in np.eye(len(levels))]
            return np.column_stack([forecast, given @ mix])
        offsets = np.column_stack([np.interp(forecast, self.forecasts, o) for o in self.offsets.T])
        offsets *= _roughness(x, self.volatility)[:, None]
        if self.size:
            offsets *= np.exp(self.size.predict(np.column_stack([x, forecast])))
        for scale, power in zip(_scales(x, forecast, self.band), self.powers, strict=False):
            offsets *= _grown(scale, *power)[:, None]
        wanted = [self.point, *objective.quantiles]
        offsets = offsets[:, np.searchsorted(np.unique(wanted), wanted)]
        if objective.is_quadratic:
            offsets[:, 0] = 0
        return np.asarray(forecast[:, None] + offsets)


def _roughness(x: Floats, volatility: tuple[int, float] | None) -> Floats:
    if not volatility:
        return np.ones(len(x))
    place, usual = volatility
    return np.nan_to_num(x[:, place] / usual, nan=1).clip(min=_CALMEST)


def _scales(x: Floats, forecast: Floats, band: Band) -> list[Floats]:
    """What an error may grow with."""
    widths = [np.ptp(x[:, [place for place, _ in band]], axis=1)] if band else []
    return [*widths, np.abs(forecast)]


def _power(scale: Floats, errors: Floats) -> tuple[float, float]:
    """The least scale that counts, and the power of it that the errors follow, from 0 to 1."""
    bands = np.array_split(np.argsort(scale), min(_MOST_BANDS, len(scale)))
    scales, sizes = np.array([(scale[b].mean(), np.abs(errors[b]).mean()) for b in bands]).T
    known = (scales > 0) & (sizes > 0)
    scales, sizes = np.log(scales[known]), np.log(sizes[known])
    if len(scales) < 2 or np.ptp(scales) < _LEAST_RANGE:
        return 1.0, 0.0
    return float(np.exp(scales[0])), float(np.polyfit(scales, sizes, 1)[0].clip(0, 1))


def _grown(scale: Floats, least: float, power: float) -> Floats:
    return np.asarray(np.fmax(scale / least, 1) ** power)
