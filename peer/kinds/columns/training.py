"""A column purchase's models: scored on the hold-out, and then refitted to all the rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from peer.kinds.columns import shares
from peer.kinds.columns.forecaster import Forecaster
from peer.kinds.columns.market import Market
from peer.kinds.columns.model import Bought, Stored, write
from peer.kinds.columns.problem import Problem
from peer.kinds.columns.scoring import Scored, loss_of
from peer.valuation.loss import Loss


class ColumnTraining:
    """One model for each horizon. Losses are their means over the hold-out."""

    def __init__(self, problem: Problem, bought: Mapping[str, Bought]) -> None:
        self._problem, self._bought = problem, bought
        signals = {name: each.signal for name, each in bought.items()}
        pairs = [self._scored(Market.tune(alone, signals)) for alone in problem.alone]
        self.markets = [market for market, _ in pairs]
        self.scored = [scored for _, scored in pairs]

    @cached_property
    def loss(self) -> Loss:
        loss = loss_of(self.scored)
        error = math.hypot(loss.gain_error, self._oddity(loss))
        return loss.model_copy(update={"gain_error": error})

    def shapley(self, players: Sequence[Sequence[str]]) -> tuple[list[float], list[float]]:
        values, errors = shares.of_gain(self.scored, players)
        return values.tolist(), errors.tolist()

    @cached_property
    def shipped(self) -> tuple[Forecaster, ...]:
        """Refitted on every row. Bought data that plainly did harm on the hold-out is left out."""
        harms = self.loss.gain < -self.loss.gain_error
        return tuple(
            (replace(market, tuned=None) if harms else market).fit(
                self._problem.held_out, scored.forecaster
            )
            for market, scored in zip(self.markets, self.scored, strict=True)
        )

    def save(self, folder: Path) -> None:
        problem, series = self._problem, self._problem.series
        stored = Stored(
            names=series.names,
            categories=series.categories,
            own=replace(problem.own, values=np.zeros((len(series.times), 0))),
            bought=self._bought,
            shipped=self.shipped,
            shipped_through=int(problem.held_out[-1]),
            scored=tuple(each.forecaster for each in self.scored),
            scored_through=int(problem.training[-1]),
        )
        write(folder, stored)

    def _oddity(self, loss: Loss) -> float:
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
        gains = np.append(covered * (1 - market[full] / alone[full]), loss.gain)
        return float(loss.gain - gains.mean())

    def _scored(self, market: Market) -> tuple[Market, Scored]:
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
