"""One horizon's forecast at one tick, with any coalition of the sellers that have values."""

from collections.abc import Sequence

import numpy as np

from peer.base.types import Floats
from peer.game.shapley import ticks
from peer.kinds.columns import online
from peer.live.forecast.coalitions import Members
from peer.live.forecast.models import Fitted
from peer.models.linear import Indices


class Outlook:
    """`x` is one believed row, and `seats` holds each input's player, or -1 if it has none."""

    def __init__(self, fitted: Fitted, grams: Sequence[Floats], x: Floats, seats: Indices) -> None:
        self._fitted, self._x, self._seats = fitted, x, seats
        self._target = fitted.named + 1
        self._systems = [online.penalised(gram, self._target) for gram in grams]
        # Laid out as the market's Gram matrix is, with no target.
        row, named = fitted.standardised(x), fitted.named
        self._row = np.concatenate([[1], row[:named], [np.nan], row[named:]])
        self._row_seats = np.append([-1, -1], seats[fitted.corrected])
        self._floor = fitted.forecaster.alone.floor

    def outputs(self, members: Members) -> Floats:
        """[coalition, output]: the point forecast, then each fitted quantile."""
        forecaster = self._fitted.forecaster
        there = np.hstack([members, np.ones((len(members), 1), np.bool_)])
        alone = forecaster.alone.predict(self._x[None, self._fitted.owners < 0])
        rows = np.where(there[:, self._seats], self._x, np.nan)
        found = forecaster.improved(rows, alone.repeat(len(rows), axis=0))[0]
        seen = there[:, self._row_seats] & ~np.isnan(self._row)
        shifts = [self._row[used] @ self._weights(used) for used in map(np.flatnonzero, seen)]
        return self._floored(found, found + np.array(shifts)[:, None])

    def stretched(self, outputs: Floats, by: Floats) -> Floats:
        """With each coalition's quantiles so many times as far from its point forecast."""
        return self._floored(outputs, outputs[:, :1] + by[:, None] * (outputs - outputs[:, :1]))

    def every_point(self, players: int) -> Floats | None:
        """As `ticks.every_forecast` gives them, if the model is linear and they are few enough."""
        model = self._fitted.forecaster.market
        if not model or not model.ridge or model.forest or model.estimator:
            return None
        ridge, x = model.ridge, model.bounded(self._x)
        penalty = np.append(np.nan_to_num(ridge.penalty, posinf=0), 0)
        known = np.where(
            np.isfinite(ridge.penalty), (x - ridge.centre[:-1]) / ridge.scale[:-1], np.nan
        )
        system = ridge.moments + np.diag(penalty)
        plain = _every_forecast(system, known, self._seats, len(x), players)
        mended = _every_forecast(
            self._systems[1], self._row, self._row_seats, self._target, players
        )
        if plain is None or mended is None:
            return None
        fit = ridge.centre[-1] + ridge.scale[-1] * plain
        fit += 0 if model.anchor is None else x[model.anchor]
        fit = np.maximum(fit, self._floor)
        return self._floored(fit, fit + self._fitted.unit * mended)

    def slopes(self) -> Floats:
        """Of the forecast, over one standard deviation either way of each corrected input."""
        fitted, used = self._fitted, np.flatnonzero(~np.isnan(self._row))
        moves = np.diag(fitted.scale)[fitted.corrected]
        rise = fitted.means(self._x + moves)[1] - fitted.means(self._x - moves)[1]
        weights = np.zeros(len(self._row))
        weights[used] = self._weights(used)
        slopes = rise / 2 + np.delete(weights, [0, self._target])
        return np.asarray(slopes / fitted.scale[fitted.corrected])

    def _weights(self, used: Indices) -> Floats:
        """Those of the correction that reads these inputs, in the target's unit."""
        system = self._systems[bool(used[-1] > self._target)]
        return self._fitted.unit * online.fit(system, self._target, used)[0]

    def _floored(self, before: Floats, after: Floats) -> Floats:
        """What was at the target's floor stays there, so quantiles keep their order."""
        return np.where(before <= self._floor, before, np.maximum(after, self._floor))


def _every_forecast(
    system: Floats, row: Floats, seats: Indices, target: int, players: int
) -> Floats | None:
    used = np.flatnonzero(~np.isnan(row))
    used = used[seats[used].argsort(kind="stable")]
    order, widths = np.append(used, target), np.bincount(seats[used] + 1, minlength=players + 1)
    return ticks.every_forecast(system[order[:, None], order], row[used], widths[1:].tolist())
