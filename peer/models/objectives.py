"""What a model is judged by, and the gain of one model over another.

A model's outputs are [row, output]. For classes they are each class's probability, and targets are
class numbers. Otherwise the first is the point forecast, and any quantiles follow it.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.base.archive import archived
from peer.base.errors import InputError
from peer.base.types import Floats
from peer.models.metrics import METRICS, known

Targets = NDArray[Any]

# Those nearest to the median come first, and so win a tie.
_LEVELS = np.array(sorted(range(1, 100), key=lambda level: abs(level - 50))) / 100
# A series is cut into each of these numbers of blocks, and the largest error stands: long blocks
# see slow changes, and short ones are a steadier floor.
_BLOCKS = (4, 8, 32)


@archived("Objective")
@dataclass(frozen=True)
class Objective:
    metric: str = "mse"
    classes: int = 0
    quantiles: tuple[float, ...] = ()  # rising

    @classmethod
    def of(
        cls, metric: str | None, classes: int = 0, quantiles: tuple[float, ...] = ()
    ) -> "Objective":
        """With no metric, the usual one for the target."""
        usual = "log_loss" if classes else "pinball" if quantiles else "mse"
        found = cls(metric or usual, classes, tuple(sorted(set(quantiles))))
        if classes and quantiles:
            raise InputError("`quantiles` are for a numeric target, not for classes; remove them")
        if found.metric not in found.fitting:
            target = "classes" if classes else "a numeric target"
            lacks = not classes and METRICS[known(found.metric)].scores == "quantiles"
            raise InputError(
                f'`metric` "{metric}" does not fit {target}{" with no `quantiles`" * lacks}; '
                f"use {' or '.join(found.fitting)}"
            )
        return found

    @property
    def fitting(self) -> tuple[str, ...]:
        """The metrics that can score these outputs."""
        there = {"classes": self.classes, "point": not self.classes, "quantiles": self.quantiles}
        return tuple(key for key, metric in METRICS.items() if there[metric.scores])

    @property
    def is_quadratic(self) -> bool:
        return METRICS[self.metric].is_quadratic

    @property
    def smooth(self) -> "Objective":
        """What choices go by. It reads no quantiles."""
        return Objective(METRICS[self.metric].stand_in or self.metric, self.classes)

    def losses(self, y: Targets, outputs: Floats) -> Floats:
        """Each row's loss."""
        losses = METRICS[self.metric].losses(y, outputs, np.array(self.quantiles))
        return np.asarray(losses, np.float64)

    def best_level(self, y: Floats, forecast: Floats) -> float:
        """The quantile of a forecast's errors that it does best to add: under MAE, the median."""
        shifts = np.quantile(y - forecast, _LEVELS)
        losses = np.array([self.smooth.losses(y, forecast[:, None] + s).sum() for s in shifts])
        return float(_LEVELS[np.argmax(losses <= losses.min() * (1 + 1e-9))])

    def elasticity(self, y: Floats, forecast: Floats) -> float:
        """The power of a forecast's squared error by which the loss falls: under MAE, a half.

        Surveys find their evidence in squared error, and convert it by this.
        """
        whole, halved = (
            self.smooth.losses(y, (y + part * (forecast - y))[:, None]).sum()
            for part in (1, math.sqrt(0.5))
        )
        return round(math.log2(whole / halved), 6) if halved > 0 else 1.0

    def scores(self, y: Targets, outputs: Floats) -> dict[str, float]:
        """Each fitting metric, `auc` for classes, and the `coverage` of the outer quantiles."""
        found: dict[str, float] = {
            key: float(replace(self, metric=key).losses(y, outputs).mean()) for key in self.fitting
        }
        if self.classes and len(present := np.unique(y).astype(np.intp)) > 1:
            found["auc"] = float(np.mean([_auc(y == k, outputs[:, k]) for k in present]))
        if len(self.quantiles) > 1:
            found["coverage"] = float(np.mean((outputs[:, 1] <= y) & (y <= outputs[:, -1])))
        return found


def gain(alone: Floats, market: Floats, *, ordered: bool) -> tuple[float, float]:
    """From each row's two losses, the share of the loss removed and its standard error.

    Rows that are `ordered` in time are not independent.
    """
    return share(alone - market, alone, ordered=ordered)


def share(part: Floats, whole: Floats, *, ordered: bool) -> tuple[float, float]:
    """The ratio of two sums over the same rows, and its standard error by the jackknife."""
    if whole.sum() <= 0:
        return 0.0, 0.0
    ratio, rows = float(part.sum() / whole.sum()), len(whole)
    if rows < 2:
        return ratio, 1.0
    counts = {min(count, rows) for count in _BLOCKS} if ordered else {rows}
    return ratio, max(_jackknife(part, whole, count) for count in counts)


def _jackknife(part: Floats, whole: Floats, blocks: int) -> float:
    starts = np.arange(blocks) * len(whole) // blocks
    parts, wholes = (terms.sum() - np.add.reduceat(terms, starts) for terms in (part, whole))
    if (wholes <= 0).any():  # one block holds all the loss
        return 1.0
    return math.sqrt((blocks - 1) * np.var(parts / wholes))


def _auc(positive: NDArray[np.bool_], score: Floats) -> float:
    others = np.sort(score[~positive])
    below = sum(np.searchsorted(others, score[positive], side) for side in ("left", "right"))
    return float(np.mean(below) / (2 * len(others)))
