"""Scores a seller's projected moments against the learner's own rows."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from peer.valuation.rows import measures
from peer.valuation.rows.directions import Floats, principal_components

_DRAWS = 16


@dataclass(frozen=True)
class Score:
    value: float
    error: float
    lower_bound: float
    measures: dict[str, float]


class Ranker:
    def __init__(self, x: Floats, y: NDArray[np.integer] | None, directions: Floats) -> None:
        own = x @ directions.T
        self._mean = own.mean(axis=0)
        self._covariance = (own - self._mean).T @ (own - self._mean) / len(own)
        components = principal_components(x)[1]
        agree = [abs(a @ b) > 1 - 1e-6 for a, b in zip(components, directions, strict=False)]
        self._k = max(1, [*agree, False].index(False))

    def score(
        self, mean: Floats, covariance: Floats, rows: int, noise: tuple[float, float]
    ) -> Score:
        def moments(mean: Floats, covariance: Floats, k: int) -> tuple[Floats, ...]:
            usable = measures.floored(covariance[:k, :k], noise[1] * np.sqrt(k))
            return mean[:k], usable, self._mean[:k], self._covariance[:k, :k]

        k, size = self._k, len(mean)
        value = measures.coverage(*moments(mean, covariance, k + 1))
        draws = np.random.default_rng(0).standard_normal((_DRAWS, size + 1, size))
        again = [
            moments(
                mean + noise[0] * z[0], covariance + noise[1] * (z[1:] + z[1:].T) / 2**0.5, k + 1
            )
            for z in draws
        ]
        error = float(np.std([measures.coverage(*m) for m in again]))
        leading = moments(mean, covariance, k)
        named = measures.relevance(*leading) | measures.diversity(leading[0], leading[1], rows)
        return Score(value, error, value - 2 * error, named | {"coverage": value})
