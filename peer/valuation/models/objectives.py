"""What a model is judged by, and the gain of one model over another.

A model's outputs are [row, output]. For classes they are each class's probability, and targets are
class numbers. Otherwise the first is the point forecast, and any quantiles follow it.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from peer.base.archive import archived
from peer.base.errors import InputError
from peer.base.types import Floats

MetricKey = Literal["mse", "mae", "pinball", "log_loss", "error"]
Targets = NDArray[Any]

_LEAST_PROBABILITY = 1e-15
# A series is cut into each of these numbers of blocks, and the largest error stands: long blocks
# see slow changes, and short ones are a steadier floor.
_BLOCKS = (4, 8, 32)


@archived("Objective")
@dataclass(frozen=True)
class Objective:
    metric: MetricKey = "mse"
    classes: int = 0
    quantiles: tuple[float, ...] = ()  # rising

    @classmethod
    def of(
        cls, metric: MetricKey | None, classes: int = 0, quantiles: tuple[float, ...] = ()
    ) -> "Objective":
        """With no metric, the usual one for the target."""
        usual: MetricKey = "log_loss" if classes else "pinball" if quantiles else "mse"
        found = cls(metric or usual, classes, tuple(sorted(set(quantiles))))
        if classes and quantiles:
            raise InputError("`quantiles` are for a numeric target, not for classes; remove them")
        if found.metric not in found.fitting:
            target = "classes" if classes else "a numeric target"
            lacks = " with no `quantiles`" * (metric == "pinball" and not classes)
            raise InputError(
                f'`metric` "{metric}" does not fit {target}{lacks}; '
                f"use {' or '.join(found.fitting)}"
            )
        return found

    @property
    def fitting(self) -> tuple[MetricKey, ...]:
        if self.classes:
            return ("log_loss", "error")
        return ("mse", "mae", "pinball") if self.quantiles else ("mse", "mae")

    def losses(self, y: Targets, outputs: Floats) -> Floats:
        """Each row's loss."""
        if self.metric == "error":
            return np.asarray(outputs.argmax(axis=1) != y, np.float64)
        if self.metric == "log_loss":
            given = outputs[np.arange(len(y)), y.astype(np.intp)]
            return np.asarray(-np.log(np.maximum(given, _LEAST_PROBABILITY)))
        if self.metric == "pinball":
            over, levels = y[:, None] - outputs[:, 1:], np.array(self.quantiles)
            return np.asarray(np.maximum(levels * over, (levels - 1) * over).mean(axis=1))
        return np.asarray(np.abs(y - outputs[:, 0]) ** (2 if self.metric == "mse" else 1))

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
