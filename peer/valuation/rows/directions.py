"""The directions along which a learner wants sellers measured."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats

# Class means and the scree stop here. Every direction more takes a dummy's place in the query.
_USUAL_DIRECTIONS = 40
# Rows have unit length, so anything this short is rounding.
_NEGLIGIBLE = 1e-6


def real_directions(x: Floats, y: NDArray[np.integer] | None, k: int | Literal["scree"]) -> Floats:
    """Orthonormal rows: the first `k` principal components of `x`, its mean, then its class means.

    They fill at most half of the space (or two directions), which leaves room for dummies. `k`
    stops there or at the rank of `x`, and a direction that adds nothing is left out.
    """
    x = np.asarray(x, np.float64)
    half = max(2, x.shape[1] // 2)
    variances, components = principal_components(x)
    count = min(scree(variances), _USUAL_DIRECTIONS - 1) if k == "scree" else k
    basis = _extended(components[: min(count, half - 1)], x.mean(axis=0, keepdims=True), 1)
    if y is not None:
        room = min(_USUAL_DIRECTIONS, half) - len(basis)
        basis = _extended(basis, group_means(x, y), max(room, 0))
    return basis if len(basis) else np.eye(1, x.shape[1])


def group_means(x: Floats, groups: NDArray[np.integer]) -> Floats:
    """The mean row of each group that occurs, in the order of `np.unique(groups)`."""
    return np.array([x[groups == group].mean(axis=0) for group in np.unique(groups)])


def principal_components(x: Floats) -> tuple[Floats, Floats]:
    """The non-zero variances along the principal components, largest first, and the components."""
    centred = x - x.mean(axis=0)
    if len(x) > x.shape[1]:
        squares, axes = np.linalg.eigh(centred.T @ centred)
        squares, components = squares[::-1], axes.T[::-1]
    else:
        _, lengths, components = np.linalg.svd(centred, full_matrices=False)
        squares = lengths**2
    kept = squares > len(x) * _NEGLIGIBLE**2
    return squares[kept] / len(x), components[kept]


def count_components(x: Floats, directions: Floats) -> int:
    """How many of the first directions are principal components of `x`."""
    centred = x - x.mean(axis=0)
    images = (centred @ directions.T).T @ centred / len(x)
    variances = (images * directions).sum(axis=1)
    strays = np.linalg.norm(images - variances[:, None] * directions, axis=1)
    principal = (variances > _NEGLIGIBLE**2) & (strays < 1e-4 * variances)
    return int(np.logical_and.accumulate(principal).sum())


def scree(variances: Floats) -> int:
    """How many components come before the elbow: the point farthest below the plot's chord."""
    if len(variances) < 3:
        return len(variances)
    chord = np.linspace(variances[0], variances[-1], len(variances))
    return int(np.argmax(chord[1:] - variances[1:])) + 1


def _extended(basis: Floats, wanted: Floats, room: int) -> Floats:
    """`basis`, then up to `room` directions that span most of what it misses of `wanted`."""
    missed = wanted - wanted @ basis.T @ basis
    _, lengths, extra = np.linalg.svd(missed, full_matrices=False)
    extra = extra[lengths > _NEGLIGIBLE][:room]
    # A short remainder keeps some rounding error along the basis, which a second pass removes.
    return np.vstack([basis, extra - extra @ basis.T @ basis])
