"""Scores a seller's projected moments against the learner's own rows.

The value ignores the noise that a seller states, and the error grows in step with it, so stating
more noise can only lower the bound by which sellers are ranked. The row count is a claim too, and
the error already favours large sellers, so the value marks down only those of a few dozen rows.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats
from peer.valuation.rows import measures
from peer.valuation.rows.directions import count_components
from peer.valuation.rows.measures import Spread
from peer.valuation.rows.representation import Classes

_STANDARD_ERRORS = 1.645  # one-sided, 95%
# Representation is ruled by the classes that a seller lacks, so one that holds a single class would
# tie with an unrelated one. A relevant share under this scales the score down in proportion.
_MIN_RELEVANT = 0.3
_FEW_ROWS = 20
# For a sample's class counts: the rows added to each against noise, the weight that the preview
# keeps beside them, and how far more rows count, up to a limit.
_PRIOR_ROWS, _PREVIEW_WEIGHT, _SIZE_POWER, _AMPLE_ROWS = 30, 0.6, 0.3, 10_000
_PROBES = 64
_PROBE_SIZE = 1e-7
# Far past what unit rows and any honest noise can give, and far short of overflow.
_LARGEST_ENTRY = 1e4


@dataclass(frozen=True)
class Score:
    value: float  # log of the typical share of a learner's class, less penalties
    error: float  # the standard error that the stated noise gives `value`
    lower_bound: float  # what sellers are ranked by
    measures: dict[str, float]
    relevant: float  # the share of the seller's rows that are like the learner's
    shares: Floats  # `relevant` by class, as in np.unique(y); one entry without labels


def with_counts(score: Score, counts: Floats, rows: int) -> Score:
    """A preview's score, given the seller's noised number of rows in each of the learner's classes.

    Labels can lie about rows of another domain, so the preview keeps a say.
    """
    total = rows + _PRIOR_ROWS * len(counts)
    shares = (np.clip(counts, 0, rows) + _PRIOR_ROWS) / total
    labelled = -2 * math.log(np.mean(shares**-0.5))
    labelled += _SIZE_POWER * math.log(min(total / _AMPLE_ROWS, 1))
    weight = _PREVIEW_WEIGHT / (1 + _PREVIEW_WEIGHT)
    value, error = weight * score.value + (1 - weight) * labelled, weight * score.error
    return replace(score, value=value, error=error, lower_bound=value - _STANDARD_ERRORS * error)


class Ranker:
    """Takes the learner's unit rows, their class indices or None, and its `real_directions`."""

    def __init__(self, x: Floats, y: NDArray[np.integer] | None, directions: Floats) -> None:
        x = np.asarray(x, np.float64)
        own = x @ directions.T
        self._components = max(1, count_components(x, directions))
        self._own = Spread.of(own)
        self._classes = Classes(own, y)
        self._error_per_noise = _error_per_noise(self._classes)

    def score(
        self, mean: Floats, covariance: Floats, rows: int, noise: tuple[float, float]
    ) -> Score:
        """Score finite moments, given in the coordinates of the directions.

        `noise` is the standard deviation of an entry of the mean, and of an entry of the covariance
        off its diagonal.
        """
        mean, covariance = (
            np.clip(part, -_LARGEST_ENTRY, _LARGEST_ENTRY) for part in (mean, covariance)
        )
        seller = Spread(mean, (covariance + covariance.T) / 2)
        enough_rows = rows / (rows + _FEW_ROWS)
        shares = self._classes.shares(seller)
        related = min(1, float(shares.sum()) / _MIN_RELEVANT)
        value = math.log(self._classes.representation(seller) * related * math.sqrt(enough_rows))
        error = math.hypot(*(a * b for a, b in zip(self._error_per_noise, noise, strict=True)))
        return Score(
            value=value,
            error=error,
            lower_bound=value - _STANDARD_ERRORS * error,
            measures=self._measures(seller, rows, noise[1]),
            relevant=float(shares.sum()),
            shares=shares if self._classes.labelled else shares.sum(keepdims=True),
        )

    def _measures(self, seller: Spread, rows: int, noise: float) -> dict[str, float]:
        """The paper's measures on the principal components; coverage adds the mean's direction."""
        k = self._components
        # About how far the noise moves an eigenvalue.
        floor = max(min(noise, _LARGEST_ENTRY) * math.sqrt(k), measures.MIN_VARIANCE)
        return {
            **measures.relevance(seller.first(k), self._own.first(k), floor),
            **measures.diversity(seller.first(k), rows, floor),
            "coverage": measures.coverage(seller.first(k + 1), self._own.first(k + 1), floor),
        }


def _error_per_noise(classes: Classes) -> tuple[float, float]:
    """How far noise of size 1 in the mean, and in the covariance, moves a typical seller's value.

    Slopes at a seller's own noised moments would shuffle sellers of equal noise, so they are taken
    at random mixtures of the learner's classes. The seed only fixes which: nothing here is secret.
    """
    rng = np.random.default_rng(0)
    count, size = classes.means.shape
    slopes = []
    for shares in rng.dirichlet(np.full(count, 0.5), _PROBES):
        mean = shares @ classes.means
        offsets = classes.means - mean
        covariance = classes.within + offsets.T * shares @ offsets
        shift = rng.normal(0, _PROBE_SIZE, size)
        square = rng.normal(0, _PROBE_SIZE / math.sqrt(2), (size, size))
        before, *after = (
            math.log(classes.representation(seller))
            for seller in (
                Spread(mean, covariance),
                Spread(mean + shift, covariance),
                Spread(mean, covariance + square + square.T),
            )
        )
        slopes.append((np.array(after) - before) / _PROBE_SIZE)
    of_mean, of_covariance = np.sqrt(np.mean(np.square(slopes), axis=0))
    return float(of_mean), float(of_covariance)
