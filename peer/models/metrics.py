"""The metrics that can price a deal. To add one, add its record to `METRICS`.

All else follows from its losses: the statistic that a point forecast aims at, and what a survey's
evidence is worth (see `Objective`). Settings and results read this file, so it imports no NumPy.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from peer.base.types import Floats

_LEAST_PROBABILITY = 1e-15


@dataclass(frozen=True)
class Metric:
    label: str
    # Each row's, from the targets, a model's outputs [row, output] and the quantiles' levels.
    losses: Callable[[Any, Floats, Floats], Any]
    scores: Literal["point", "quantiles", "classes"] = "point"
    stand_in: str | None = None  # that choices go by, if this one is rough or needs quantiles
    is_quadratic: bool = False  # if so the mean is the best point, and closed forms hold


def _pinball(y: Floats, outputs: Floats, levels: Floats) -> Any:
    over = y[:, None] - outputs[:, 1:]
    return (over * (levels - (over < 0))).mean(axis=1)


def _log_loss(y: Any, outputs: Floats, _: Floats) -> Any:
    import numpy as np

    return -np.log(outputs[np.arange(len(y)), y.astype(np.intp)].clip(min=_LEAST_PROBABILITY))


METRICS = {
    "mse": Metric("mean squared error", lambda y, out, _: (y - out[:, 0]) ** 2, is_quadratic=True),
    "mae": Metric("mean absolute error", lambda y, out, _: abs(y - out[:, 0])),
    "pinball": Metric("pinball loss", _pinball, "quantiles", stand_in="mae"),
    "log_loss": Metric("log loss", _log_loss, "classes"),
    "error": Metric(
        "error rate", lambda y, out, _: out.argmax(axis=1) != y, "classes", stand_in="log_loss"
    ),
}


def known(key: str) -> str:
    if key not in METRICS:
        raise ValueError(f"a metric must be one of {', '.join(METRICS)}")
    return key
