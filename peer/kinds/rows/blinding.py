"""Queries that hide the learner's real directions among dummy ones."""

from dataclasses import dataclass

import numpy as np

from peer.base import limits
from peer.base.types import Floats

_CHECK_DIRECTIONS = 64


@dataclass(frozen=True)
class Blinding:
    """Only the two queries ever leave the learner."""

    real: int  # how many of the basis's first rows are real directions
    basis: Floats  # orthonormal rows: the real directions, then uniformly random dummies
    mixing: Floats  # the secret rotation: query = mixing @ basis
    query: Floats
    shared: Floats  # a random subspace of the basis: check_query = shared @ basis
    check_query: Floats


def blind(real: Floats, rng: np.random.Generator) -> Blinding:
    """Take as many dummies as a query allows.

    Up to that dimension they fill the space, so the query is a uniformly random rotation and says
    nothing of the learner.
    """
    count, dimension = real.shape
    size = min(dimension, limits.MAX_DIRECTIONS)
    basis = _orthonormal(np.vstack([real, rng.standard_normal((size - count, dimension))]))
    basis[:count] = real
    mixing = _orthonormal(rng.standard_normal((size, size)))
    shared = _orthonormal(rng.standard_normal((min(_CHECK_DIRECTIONS, -(-size // 2)), size)))
    return Blinding(count, basis, mixing, mixing @ basis, shared, shared @ basis)


def _orthonormal(rows: Floats) -> Floats:
    q, r = np.linalg.qr(rows.T)
    # Without these signs, Gaussian rows would not give a uniform rotation.
    return np.ascontiguousarray((q * np.sign(np.diagonal(r))).T)
