"""The directions along which a learner wants sellers measured."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_MAX_DIRECTIONS = 40
# Rows have unit length, so anything this short is rounding.
_NEGLIGIBLE = 1e-7


def real_directions(x: Floats, y: NDArray[np.integer] | None, k: int | Literal["scree"]) -> Floats:
    """Orthonormal rows: the first `k` principal components of `x`, its mean, then its class means.

    `k` stops at the rank of `x`, and a direction that adds nothing to those before is left out.
    """
    variances, components = principal_components(x)
    count = scree(variances) if k == "scree" else k
    basis = _extended(components[:count], x.mean(axis=0, keepdims=True), 1)
    if y is None:
        return basis
    room = min(_MAX_DIRECTIONS, x.shape[1] // 2) - len(basis)
    means = np.array([x[y == label].mean(axis=0) for label in np.unique(y)])
    return _extended(basis, means, room)


def principal_components(x: Floats) -> tuple[Floats, Floats]:
    """The variances of `x` along its principal components, largest first, and those components."""
    _, lengths, components = np.linalg.svd(x - x.mean(axis=0), full_matrices=False)
    variances = lengths**2 / len(x)
    kept = variances > _NEGLIGIBLE**2
    return variances[kept], components[kept]


def scree(variances: Floats) -> int:
    """How many components come before the elbow: the point farthest below the plot's chord."""
    if len(variances) < 3:
        return len(variances)
    chord = np.linspace(variances[0], variances[-1], len(variances))
    return max(1, int(np.argmax(chord - variances)))


def _extended(basis: Floats, wanted: Floats, room: int) -> Floats:
    """`basis`, then up to `room` directions that span most of what it misses of `wanted`."""
    missed = wanted - wanted @ basis.T @ basis
    _, lengths, extra = np.linalg.svd(missed, full_matrices=False)
    return np.vstack([basis, extra[lengths > _NEGLIGIBLE][: max(room, 0)]])
