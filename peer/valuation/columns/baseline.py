"""The learner's own model, and what it leaves for sellers to explain."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from peer.base.types import Floats, Times
from peer.valuation.columns import ridge
from peer.valuation.columns.design import Design

# A preview is too small to be regressed on many own inputs, so a few mixtures stand for them.
_MOST_CONTROLS = 8


@dataclass(frozen=True)
class Baseline:
    """Every array has one row for each training time. The hold-out has no part in it."""

    design: Design
    times: Times
    _moments: Times
    penalty: Floats
    target: Floats
    residual: Floats
    controls: Floats  # uncorrelated mixtures of the own inputs, of mean 0 and variance 1

    @classmethod
    def fit(cls, design: Design, times: Times) -> Self:
        folds = ridge.fold_grams(design, times, [])
        penalty = ridge.extend_penalty(folds, np.zeros(1))
        total = folds.sum(axis=0)
        weights = ridge.solve(total, penalty)
        components = np.linalg.eigh(total[1:-1, 1:-1])[1][:, ::-1][:, : _MOST_CONTROLS - 1]
        mixtures = np.column_stack([weights, np.pad(components, ((1, 0), (0, 0)))])
        parts = ridge.batches(times, design.own_width)
        mixed = np.vstack([design.own_inputs(part) @ mixtures for part in parts])
        target = design.target(times)
        residual = target - mixed[:, 0]
        mixed -= mixed.mean(axis=0)
        variances, axes = np.linalg.eigh(mixed.T @ mixed / len(times))
        real = variances > 1e-9
        controls = mixed @ (axes[:, real] / np.sqrt(variances[real]))
        return cls(design, times, design.moments(times, 0), penalty, target, residual, controls)

    def moments(self, delay: int) -> Times:
        """When bought columns that are published with this delay are read [time, lag]."""
        lags = self.design.lags
        return self._moments[:, len(lags.bought) - len(lags.in_time(delay, self.design.own.step)) :]
