"""A column purchase's models, by horizon and target. Each is scored, valued and backtested."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import fmean
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from peer.base import clock, progress
from peer.base.errors import InputError
from peer.base.types import Floats, Times, union
from peer.game.shapley import regression_shapley
from peer.kinds.columns.fitting import MarketModel, OwnModel
from peer.kinds.columns.forecaster import Forecaster
from peer.kinds.columns.held import Bought
from peer.kinds.columns.model import SeriesModel, in_order, shown_times, tabulated
from peer.kinds.columns.problem import Problem
from peer.models.linear import Indices, patterns
from peer.models.loss import Backtest, Loss, Origin, Score
from peer.models.metrics import METRICS
from peer.models.objectives import Objective, gain
from peer.models.shapley import Members
from peer.models.training import Training
from peer.models.tuning import choice_loss

# The most work spent on eliminating inputs for each pattern of gaps, a few seconds' worth.
_MOST_ELIMINATION = 2**33


@dataclass(frozen=True)
class Scored:
    """A forecaster on rows that it has not seen."""

    forecaster: Forecaster
    times: Times
    x: Floats  # as it is believed
    y: Floats
    alone: Floats
    market: Floats

    @classmethod
    def of(cls, forecaster: Forecaster, times: Times, x: Floats, y: Floats) -> Self:
        found = forecaster.predict(x)
        return cls(forecaster, times, forecaster.believed(x), y, found.alone, found.market)

    @property
    def objective(self) -> Objective:
        return self.forecaster.alone.objective

    @property
    def existing(self) -> Floats | None:
        """The learner's existing forecast, as every output."""
        model = self.forecaster.alone
        inputs = self.forecaster.reader.inputs
        if inputs.baseline is None:
            return None
        point = self.x[:, inputs.feature_places.stop]
        if model.spread:
            return model.spread.none().outputs(self.x, point, self.objective)
        return point[:, None]


def _order(models: Sequence[Scored]) -> Indices:
    return np.argsort(np.concatenate([each.times for each in models]), kind="stable")


def by_time(models: Sequence[Scored], parts: Sequence[Floats]) -> Floats:
    """Each model's rows, such that those of one time stay together."""
    return np.concatenate(parts)[_order(models)]


def _by_model(models: Sequence[Scored], rows: NDArray[Any]) -> list[NDArray[Any]]:
    """The inverse of `by_time`."""
    return np.split(rows[np.argsort(_order(models))], np.cumsum([len(m.y) for m in models])[:-1])


def _by_target(models: Sequence[Scored]) -> dict[str, list[Scored]]:
    found: dict[str, list[Scored]] = {}
    for each in models:
        found.setdefault(each.forecaster.reader.inputs.label, []).append(each)
    return found


def _weights(models: Sequence[Scored]) -> list[float]:
    """Of each model's losses, so that every target has the same share of the loss alone."""
    sums, means = {}, []
    for name, own in _by_target(models).items():
        losses = np.concatenate([each.objective.losses(each.y, each.alone) for each in own])
        sums[name] = float(losses.sum()) or np.inf
        means.append(losses.mean())
    if len(sums) == 1:
        return [1.0] * len(models)
    share = fmean(means) * sum(len(each.y) for each in models) / len(sums)
    return [share / sums[each.forecaster.reader.inputs.label] for each in models]


def _weighted(models: Sequence[Scored], outputs: Sequence[Floats]) -> Floats:
    """Each row's, weighted and `by_time`."""
    parts = zip(models, outputs, _weights(models), strict=True)
    return by_time(models, [w * each.objective.losses(each.y, out) for each, out, w in parts])


def loss_of(models: Sequence[Scored]) -> Loss:
    models = [each for each in models if len(each.y)]  # a target may lack a backtest's fold
    alone, market = [each.alone for each in models], [each.market for each in models]
    update: dict[str, Any] = {"rows": len(union(*(each.times for each in models)))}
    if existing := [found for each in models if (found := each.existing) is not None]:
        update["baseline"] = float(_weighted(models, existing).mean())
    if len(targets := _by_target(models)) == 1:
        y, *outputs = (by_time(models, rows) for rows in ([m.y for m in models], alone, market))
        return Loss.of(models[0].objective, y, *outputs, ordered=True).model_copy(update=update)
    own = {name: loss_of(each) for name, each in targets.items()}
    first = next(iter(own.values()))
    scores = {key: _mean(key, [loss.scores[key] for loss in own.values()]) for key in first.scores}
    return Loss(
        **dict(scores[models[0].objective.metric]),
        metric=first.metric,
        gain_error=gain(_weighted(models, alone), _weighted(models, market), ordered=True)[1],
        scores=scores,
        targets={name: Score(alone=loss.alone, market=loss.market) for name, loss in own.items()},
        **update,
    )


def _mean(key: str, scores: Sequence[Score]) -> Score:
    """Of a loss, the market's is such that the gain is the mean of the gains."""
    alone = fmean(each.alone for each in scores)
    if key not in METRICS:
        return Score(alone=alone, market=fmean(each.market for each in scores))
    left = fmean(each.market / each.alone if each.alone else 1 for each in scores)
    return Score(alone=alone, market=alone * left)


class ColumnTraining(Training):
    """The scored rows are the hold-out's times, each with all of its horizons and targets."""

    ordered = True
    most_coalitions = 64

    def __init__(self, problem: Problem, bought: Mapping[str, Bought]) -> None:
        self._problem, self._bought = problem, bought
        signals = {name: each.signal for name, each in bought.items()}
        pairs = [self._against_plain(MarketModel.tune(alone, signals)) for alone in problem.alone]
        self.markets = [market for market, _ in pairs]
        self.scored = [scored for _, scored in pairs]
        read = dict.fromkeys(name for each in self.scored for name in each.forecaster.listings)
        self._weights = _weights(self.scored)
        y = by_time(self.scored, [each.y for each in self.scored])
        super().__init__(problem.objective, y, list(read))

    def outputs(self, members: Members) -> Floats:
        models = self.scored
        if members.all() or not members.any():
            return by_time(models, [m.market if members.any() else m.alone for m in models])
        there, parts = np.column_stack([members, np.ones(len(members), np.bool_)]), []
        split = [there] * len(models) if len(there) == 1 else _by_model(models, there)
        for scored, rows in zip(models, split, strict=True):
            x = np.where(rows[:, self._source_of(scored)], scored.x, np.nan)
            parts.append(scored.forecaster.improved(x, scored.alone)[0])
        return by_time(models, parts)

    def _losses(self, outputs: Floats) -> Floats:
        return _weighted(self.scored, _by_model(self.scored, outputs))

    def scored_loss(self, alone: Floats, market: Floats) -> Loss:
        outputs = zip(self.scored, _by_model(self.scored, market), strict=True)
        loss = loss_of([replace(each, market=own) for each, own in outputs])
        error = math.hypot(loss.gain_error, self._seasonal_error(loss.gain))
        return loss.model_copy(update={"gain_error": error})

    def exact_shares(self, seats: Indices, players: int) -> Floats | None:
        total = np.zeros((2, players))
        for scored, weight in zip(self.scored, self._weights, strict=True):
            found = _eliminated(scored, np.append(seats, -1)[self._source_of(scored)], players)
            if found is None:
                return None
            total += weight * found
        return total / (self.loss.alone * len(self.y) or 1)

    @cached_property
    def shipped(self) -> tuple[Forecaster, ...]:
        found = []
        for market, scored, weight in zip(self.markets, self.scored, self._weights, strict=True):
            kept = replace(market, tuned=None) if self.falls_back else market
            found.append(replace(kept.fit(scored.times, scored.forecaster), weight=weight))
        return tuple(found)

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
        reader = scored.forecaster.reader
        places = {name: at for at, name in enumerate(self.sources)}
        of_supplies = np.array([*(places.get(name, -1) for name in reader.supplies), -1])
        return of_supplies[reader.owners(scored.x.shape[1])]

    def _seasonal_error(self, gain: float) -> float:
        """How far the hold-out's gain lies from the mean of all periods of its length.

        A hold-out that lies in one season cannot show that by itself. The training rows only widen
        the error, and never move the gain.
        """
        training, length = self._problem.training, len(self._problem.held_out)
        periods = np.array_split(training, max(round(len(training) / length), 1))
        starts = np.array([period[0] for period in periods])
        weighted = zip(self.markets, self._weights, strict=True)
        rows, alone, market = np.sum([m.by_period(starts) * [1, w, w] for m, w in weighted], 0).T
        full = (2 * rows >= length * len(self.markets)) & (alone > 0)
        covered = fmean((each.market != each.alone).any(axis=1).mean() for each in self.scored)
        if not (full.any() and covered):
            return 0.0
        gains = np.append(covered * (1 - market[full] / alone[full]), gain)
        return float(gain - gains.mean())

    def _against_plain(self, market: MarketModel) -> tuple[MarketModel, Scored]:
        """A model that loses to an existing forecast, or to a naive one, gives way to it."""
        times = self._problem.usable(market.reader.inputs, self._problem.held_out)
        rows = times, *market.rows(times)
        scored = Scored.of(market.fit(), *rows)

        def loss(outputs: Floats) -> float:
            return float(scored.objective.losses(scored.y, outputs).mean())

        for rival in _rivals(market.alone, scored):
            plain = replace(market, alone=rival, tuned=None)
            raw = loss(Scored.of(plain.fit(), *rows).alone)
            if max(loss(scored.alone), loss(scored.market)) > raw:
                market = replace(
                    market,
                    alone=rival if loss(scored.alone) > raw else market.alone,
                    tuned=None if loss(scored.market) > raw else market.tuned,
                )
                scored = Scored.of(market.fit(), *rows)
        return market, scored


def backtest(problem: Problem, bought: Mapping[str, Bought], origins: int) -> Backtest:
    """The origins divide the hold-out. Every choice is made on the rows before the first.

    A model forecasts only times whose forecast is made at its origin or later.
    """
    own, times = problem.own, problem.held_out
    last_seen = (inputs.newest if inputs.gate else inputs.issued for inputs in problem.plan)
    made = np.min([moments(own, times) for moments in last_seen], axis=0)
    times, made = times[made >= problem.training[-1]], made[made >= problem.training[-1]]
    if not 1 <= origins <= len(times):
        raise InputError(
            f"the hold-out has {len(times):,} rows to forecast, so it cannot have {origins:,} "
            "origins; ask for another number, or change `holdout`"
        )
    signals = {name: each.signal for name, each in bought.items()}
    markets = [MarketModel.tune(alone, signals) for alone in problem.alone]
    first = [market.fit() for market in markets]
    tables, summaries, scored = [], [], []
    with progress.bar("Backtesting", total=origins) as advance:
        for rows in np.array_split(np.arange(len(times)), origins):
            known = problem.held_out[problem.held_out <= made[rows[0]]]
            known = known[known < times[rows[0]]]
            origin = np.r_[problem.training, known][-1:]
            fold = []
            for market, before in zip(markets, first, strict=True):
                seen, due = (problem.usable(market.reader.inputs, t) for t in (known, times[rows]))
                forecaster = market.fit(seen, before) if len(seen) else before
                fold.append(Scored.of(forecaster, due, *market.rows(due)))
                table = tabulated(forecaster, own, signals, due)
                tables.append({"origin": shown_times(own, origin).repeat(len(due))} | table)
            scored += fold
            summaries.append(Origin(time=clock.iso(int(origin[0])), loss=loss_of(fold)))
            advance(1)
    return Backtest(in_order(tables), loss_of(scored), summaries)


def _rivals(own: OwnModel, scored: Scored) -> Iterator[OwnModel]:
    """Any existing forecast, and the best naive one if its point forecasts are the better."""
    if own.inputs.baseline is not None:
        yield own.as_existing()
    width = int(np.sum(scored.forecaster.reader.owners(scored.x.shape[1]) < 0))
    loss = partial(choice_loss, scored.objective, scored.y)
    naive = {place: loss(scored.x[:, [place]]) for place in own.inputs.naive_places(width)}
    if naive and min(naive.values()) < max(loss(scored.alone), loss(scored.market)):
        yield own.as_naive(min(naive, key=naive.__getitem__))


def _eliminated(scored: Scored, owners: Indices, players: int) -> Floats | None:
    """The loss that each player removes, and its error, if the model is a plain ridge."""
    model = scored.forecaster.market
    if not model:
        return np.zeros((2, players))
    if not model.ridge or model.forest or model.estimator or not model.objective.is_quadratic:
        return None
    if np.isin(scored.market[:, 0], [model.floor, model.ceiling]).any():
        return None
    ridge = model.ridge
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
        members = [groups[at].tolist() for at in there]
        found = regression_shapley(ridge.moments, test, base.tolist(), members, penalty)
        # The empty coalition may have the learner's own model, which need not be this ridge.
        total[0, there] += found.values * start + (own[rows].sum() - start) / len(there)
        total[1, there] += found.errors * start
    return total
