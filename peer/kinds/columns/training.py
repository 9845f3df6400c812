"""A column purchase's models, one for each horizon. A coalition hides the other sellers' inputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from peer.base.types import Floats
from peer.game.shapley.values import regression_shapley
from peer.kinds.columns.fitting import MarketModel
from peer.kinds.columns.forecaster import Forecaster
from peer.kinds.columns.model import Bought, SeriesModel
from peer.kinds.columns.problem import Problem
from peer.models.linear import Indices, Ridge, patterns
from peer.models.loss import Loss
from peer.models.objectives import Objective
from peer.models.shapley import Members
from peer.models.training import Training

# The most work spent on eliminating inputs for each pattern of gaps, a few seconds' worth.
_MOST_ELIMINATION = 2**33


@dataclass(frozen=True)
class Scored:
    """A forecaster on rows that it has not seen."""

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


class ColumnTraining(Training):
    """The scored rows are the hold-out's times, each with all of its horizons."""

    ordered = True
    most_coalitions = 64

    def __init__(self, problem: Problem, bought: Mapping[str, Bought]) -> None:
        self._problem, self._bought = problem, bought
        signals = {name: each.signal for name, each in bought.items()}
        pairs = [
            self._against_existing(MarketModel.tune(alone, signals)) for alone in problem.alone
        ]
        self.markets = [market for market, _ in pairs]
        self.scored = [scored for _, scored in pairs]
        read = dict.fromkeys(name for each in self.scored for name in each.forecaster.listings)
        super().__init__(problem.objective, by_time([each.y for each in self.scored]), list(read))

    def outputs(self, members: Members) -> Floats:
        if members.all() or not members.any():
            return by_time([each.market if members.any() else each.alone for each in self.scored])
        there, parts = np.column_stack([members, np.ones(len(members), np.bool_)]), []
        for at, scored in enumerate(self.scored):
            rows = there if len(there) == 1 else there[at :: len(self.scored)]
            x = np.where(rows[:, self._source_of(scored)], scored.x, np.nan)
            parts.append(scored.forecaster.improved(x, scored.alone)[0])
        return by_time(parts)

    def scored_loss(self, alone: Floats, market: Floats) -> Loss:
        loss = loss_of(self.scored, alone, market)
        error = math.hypot(loss.gain_error, self._oddity(loss.gain))
        return loss.model_copy(update={"gain_error": error})

    def exact_shares(self, seats: Indices, players: int) -> Floats | None:
        total = np.zeros((2, players))
        for scored in self.scored:
            found = _eliminated(scored, np.append(seats, -1)[self._source_of(scored)], players)
            if found is None:
                return None
            total += found
        return total / (self.loss.alone * len(self.y) or 1)

    @cached_property
    def shipped(self) -> tuple[Forecaster, ...]:
        return tuple(
            (replace(market, tuned=None) if self.falls_back else market).fit(
                self._problem.held_out, scored.forecaster
            )
            for market, scored in zip(self.markets, self.scored, strict=True)
        )

    def refitted(self) -> SeriesModel:
        problem, series = self._problem, self._problem.series
        scored = (each.forecaster for each in self.scored)
        return SeriesModel(
            names=series.names,
            categories=series.categories,
            own=replace(problem.own, values=np.zeros((len(series.times), 0))),
            bought=self._bought,
            shipped=self.shipped,
            shipped_through=int(problem.held_out[-1]),
            scored=tuple(replace(f, market=None) if self.falls_back else f for f in scored),
            scored_through=int(problem.training[-1]),
        )

    def _source_of(self, scored: Scored) -> Indices:
        """Each input's place in `sources`, or -1."""
        reader, places = (
            scored.forecaster.reader,
            {name: at for at, name in enumerate(self.sources)},
        )
        of_supplies = np.array([*(places.get(name, -1) for name in reader.supplies), -1])
        return of_supplies[reader.owners(scored.x.shape[1])]

    def _oddity(self, gain: float) -> float:
        """How far the hold-out's gain lies from the mean of all periods of its length.

        A hold-out that lies in one season cannot show that by itself. The training rows only widen
        the error, and never move the gain.
        """
        length = len(self._problem.held_out)
        rows, alone, market = np.sum([each.by_period(length) for each in self.markets], axis=0).T
        full = (2 * rows >= length * len(self.markets)) & (alone > 0)
        covered = np.mean([(each.market != each.alone).any(axis=1) for each in self.scored])
        if not (full.any() and covered):
            return 0.0
        gains = np.append(covered * (1 - market[full] / alone[full]), gain)
        return float(gain - gains.mean())

    def _against_existing(self, market: MarketModel) -> tuple[MarketModel, Scored]:
        """A model that loses to the learner's existing forecast gives way to it."""
        rows = market.rows(self._problem.held_out)
        scored = Scored.of(market.fit(), *rows)
        if scored.existing is None:
            return market, scored
        alone, helped, raw = (
            self._problem.objective.losses(scored.y, outputs).mean()
            for outputs in (scored.alone, scored.market, scored.existing)
        )
        if max(alone, helped) <= raw:
            return market, scored
        market = replace(
            market,
            alone=market.alone.as_existing() if alone > raw else market.alone,
            tuned=None if helped > raw else market.tuned,
        )
        return market, Scored.of(market.fit(), *rows)


def _eliminated(scored: Scored, owners: Indices, players: int) -> Floats | None:
    """The loss that each player removes, and its error, if the model is a plain ridge."""
    model = scored.forecaster.market
    if not model:
        return np.zeros((2, players))
    if not model.ridge or model.forest or model.estimator:
        return None
    if not model.objective.is_quadratic or (scored.market[:, 0] <= model.floor).any():
        return None
    ridge: Ridge = model.ridge
    left = scored.y - (0 if model.anchor is None else scored.x[:, model.anchor])
    gaps = list(patterns(np.isnan(scored.x) | ~np.isfinite(ridge.penalty)))
    work = 2**23 + len(ridge.used) ** 3 + 2 ** min(players + 8, 31)
    if len(gaps) > max(_MOST_ELIMINATION // work, 2):
        return None
    penalty = np.nan_to_num(ridge.penalty, posinf=0)
    unaided = scored.forecaster.improved(np.where(owners < 0, scored.x, np.nan), scored.alone)[0]
    own = scored.objective.losses(scored.y, unaided)
    total = np.zeros((2, players))
    for rows, missing in gaps:
        base, *groups = (np.flatnonzero(~missing & (owners == at)) for at in range(-1, players))
        if not (there := [at for at, group in enumerate(groups) if len(group)]):
            continue
        x = model.bounded(scored.x[rows])
        part = np.nan_to_num((np.column_stack([x, left[rows]]) - ridge.centre) / ridge.scale)
        test = part.T @ part
        bare = model.point(np.where(owners < 0, x, np.nan))
        start = float(np.sum((scored.y[rows] - bare) ** 2))
        found = regression_shapley(
            ridge.moments,
            test,
            base.tolist(),
            [groups[a].tolist() for a in there],
            penalty,
        )
        # The empty coalition may have the learner's own model, which need not be this ridge.
        total[0, there] += found.values * start + (own[rows].sum() - start) / len(there)
        total[1, there] += found.errors * start
    return total
