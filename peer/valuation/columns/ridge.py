"""Ridge regression on Gram matrices, whose last row and column are the target's."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats, Times
from peer.valuation.columns.align import Signal
from peer.valuation.columns.design import Design

FOLDS = 5
# Penalties for each row, on inputs of unit variance.
_STRENGTHS = 10.0 ** np.arange(-8, 2.1, 0.5)
_CELLS_AT_ONCE = 2**21


def gram(design: Design, times: Times, bought: Sequence[Signal]) -> Floats:
    width = design.own_width + sum(map(design.width, bought)) + 1
    total = np.zeros((width, width))
    for part in batches(times, width):
        rows = np.column_stack([design.inputs(part, bought), design.target(part)])
        total += rows.T @ rows
    return total


def batches(times: Times, width: int) -> list[Times]:
    """Times in parts whose inputs fit in memory, however long the series."""
    return np.array_split(times, 1 + len(times) * width // _CELLS_AT_ONCE)


def fold_grams(design: Design, times: Times, bought: Sequence[Signal]) -> Floats:
    """One Gram matrix for each stretch of time. Shuffled folds would leak through the lags."""
    return np.array([gram(design, part, bought) for part in np.array_split(times, FOLDS)])


def solve(train: Floats, penalty: Floats, used: NDArray[np.bool_] | None = None) -> Floats:
    """The coefficients. An input that is not `used`, or has an infinite penalty, gets zero."""
    inputs = np.flatnonzero(np.isfinite(penalty) & (True if used is None else used))
    weights = np.zeros(len(penalty))
    system = train[np.ix_(inputs, inputs)] + np.diag(penalty[inputs])
    weights[inputs] = np.linalg.solve(system, train[inputs, -1])
    return weights


def squared_error(test: Floats, weights: Floats) -> float:
    contrast = np.append(weights, -1)
    return max(0.0, float(contrast @ test @ contrast))


def extend_penalty(folds: Floats, settled: Floats) -> Floats:
    """Add one cross-validated penalty for the inputs after the settled ones.

    It is infinite, which leaves them out, unless they lower the error on unseen folds.
    """
    total = folds.sum(axis=0)
    added = len(total) - 1 - len(settled)
    candidates: list[Floats] = [
        np.r_[settled, np.full(added, strength * total[0, 0])]
        for strength in (np.inf, *_STRENGTHS[::-1])
    ]
    return min(
        candidates,
        key=lambda penalty: sum(squared_error(f, solve(total - f, penalty)) for f in folds),
    )
