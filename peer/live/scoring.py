"""Forecasts that wait for their outcomes, and the losses of those whose outcomes have come.

Each seller's Shapley value in a forecast is fixed when the forecast is made. A coalition's forecast
is the model's with the other sellers hidden. If that is d above the learner's own, and the outcome
is e above it, the coalition removed 2ed - d² of the squared error. So under that metric the values
of d and of d² are all that need be kept. Any other keeps the coalitions' forecasts.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from peer.base.types import Floats
from peer.models import objectives
from peer.models.loss import Loss, Score
from peer.models.metrics import METRICS
from peer.models.objectives import Objective

_MOST_BLOCKS = 64


@dataclass
class Pending:
    """Each pair is the own model's, then the market's."""

    time: int
    outputs: list[list[float]]  # a pair: the point forecast, then the task's quantiles
    interval: list[float]
    players: list[list[str]]  # each seller's listings, by key
    shares: list[list[float]]  # the values of d and of d², or else the weights of `outcomes`
    outcomes: list[list[float]] = field(default_factory=list)
    # What the corrections learn from, unless the models have been refitted since:
    inputs: list[float] = field(default_factory=list)
    fitted: list[float] = field(default_factory=list)  # a pair of uncorrected forecasts
    is_timely: bool = True  # else it is not scored
    target: int = 0
    weight: float = 1  # of its losses, so that each of several targets counts alike

    @classmethod
    def of(
        cls,
        time: int,
        players: list[list[str]],
        outputs: Floats,
        weights: Floats,
        objective: Objective,
    ) -> "Pending":
        """From the outputs and Shapley weights of coalitions, from the empty one to the whole."""
        pair = outputs[[0, -1]].tolist()
        if not objective.is_quadratic:
            return cls(time, pair, [], players, weights.tolist(), outputs.tolist())
        shifts = outputs[:, 0] - outputs[0, 0]
        return cls(time, pair, [], players, (np.array([shifts, shifts**2]) @ weights).tolist())

    def covers(self, target: float) -> bool:
        return bool(self.interval) and self.interval[0] <= target <= self.interval[1]

    def scores(self, objective: Objective, target: float) -> dict[str, list[float]]:
        y = np.array([target])
        alone, market = (objective.scores(y, np.array([each])) for each in self.outputs)
        weights = {key: self.weight if key == objective.metric else 1 for key in alone}
        return {key: [w * alone[key], w * market[key]] for key, w in weights.items()}

    def removed(self, objective: Objective, target: float) -> dict[str, float]:
        """The loss that each listing took off. Those of one seller share its value equally."""
        shares = np.array(self.shares)
        if self.outcomes:
            targets = np.full(len(self.outcomes), target)
            values = -objective.losses(targets, np.array(self.outcomes)) @ shares
        else:
            values = 2 * (target - self.outputs[0][0]) * shares[0] - shares[1]
        pairs = zip(self.players, (self.weight * values).tolist(), strict=True)
        return {key: value / len(keys) for keys, value in pairs for key in keys}


@dataclass
class Tally:
    scored: int = 0
    covered: int = 0
    alone: float = 0
    market: float = 0
    scores: dict[str, list[float]] = field(default_factory=dict)  # each alone, and with the market
    # The two losses of each run of so many forecasts, since neighbours are not independent.
    blocks: list[list[float]] = field(default_factory=list)
    block_size: int = 1

    def add(self, metric: str, scores: Mapping[str, list[float]], *, covered: bool) -> None:
        if not self.blocks or not self.scored % self.block_size:
            if len(self.blocks) == _MOST_BLOCKS:
                self.blocks = np.add(self.blocks[::2], self.blocks[1::2]).tolist()
                self.block_size *= 2
            self.blocks.append([0, 0])
        for key, pair in scores.items():
            self.scores[key] = _summed(self.scores.get(key, [0, 0]), pair)
        self.blocks[-1] = _summed(self.blocks[-1], scores[metric])
        self.alone, self.market = _summed([self.alone, self.market], scores[metric])
        self.scored += 1
        self.covered += covered

    def loss(self, metric: str) -> Loss:
        count = max(self.scored, 1)
        alone, market = np.reshape(self.blocks, (-1, 2)).T
        return Loss(
            alone=self.alone / count,
            market=self.market / count,
            metric=METRICS[metric].label,
            gain_error=objectives.gain(alone, market, ordered=True)[1],
            scores={
                key: Score(alone=pair[0] / count, market=pair[1] / count)
                for key, pair in self.scores.items()
            },
            rows=self.scored,
        )


def _summed(one: list[float], other: list[float]) -> list[float]:
    return [a + b for a, b in zip(one, other, strict=True)]
