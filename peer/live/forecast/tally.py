"""The losses of a period's forecasts, summed as their targets become known."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from peer.models import objectives
from peer.models.metrics import METRICS
from peer.valuation.loss import Loss, Score

_MOST_BLOCKS = 64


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
