"""Scores a seller's projected moments against the learner's own rows.

The value ignores the noise that a seller states, and the error grows in step with it, so stating
more noise can only lower the bound by which sellers are ranked. The row count is a claim too, and
the error already favours large sellers, so the value marks down only those of a few dozen rows.

The measures of relevance and diversity are those of Lu, Amiri and Raskar, and are only shown. Noise
can make a variance negative, so they take none as less than `floor`.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from peer.base.types import Floats
from peer.valuation.rows.directions import count_components, group_means, principal_components

# Keeps logarithms finite where rows have no spread at all.
MIN_VARIANCE = 1e-12

Groups = NDArray[np.intp]

# The learner has few rows, so its covariance within classes is pulled this far towards a sphere.
_SHRINKAGE = 0.6
# No seller is taken to vary less than this part of that covariance: noise would decide the score.
_FLOOR = 0.8
# A noised mean is less exact than a noised second moment, which for unit rows around a common
# direction holds the mean too. Blurring the constant coordinate by this much prefers the latter.
_BLUR = 0.3
_MIN_WITHIN_VARIANCE = 1e-6

_STAND_IN_GROUPS = 8
_ROWS_PER_GROUP = 4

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


class Spread(NamedTuple):
    """The mean and covariance of some projected rows."""

    mean: Floats
    covariance: Floats

    @classmethod
    def of(cls, rows: Floats) -> "Spread":
        mean = rows.mean(axis=0)
        return cls(mean, (rows - mean).T @ (rows - mean) / len(rows))

    @property
    def second_moment(self) -> Floats:
        return self.covariance + np.outer(self.mean, self.mean)

    def first(self, count: int) -> "Spread":
        return Spread(self.mean[:count], self.covariance[:count, :count])


def relevance(seller: Spread, own: Spread, floor: float = MIN_VARIANCE) -> dict[str, float]:
    """Negative distance and cosine between the means, and overlap of the covariances' spectra."""
    lengths = float(np.linalg.norm(seller.mean) * np.linalg.norm(own.mean))
    ratios = _spectrum(seller.covariance, floor) / _spectrum(own.covariance, MIN_VARIANCE)
    return {
        "l2": -float(np.linalg.norm(seller.mean - own.mean)),
        "cosine": float(seller.mean @ own.mean) / lengths if lengths else 0.0,
        "overlap": math.exp(-np.abs(np.log(ratios)).mean()),
    }


def diversity(seller: Spread, rows: int, floor: float = MIN_VARIANCE) -> dict[str, float]:
    """Dispersion, volume (log det XᵀX), volume per row (log det XᵀX/n) and the Vendi score."""
    spectrum = _spectrum(seller.second_moment, floor)
    shares = spectrum / spectrum.sum()
    log_determinant = float(np.log(spectrum).sum())
    return {
        "dispersion": math.exp(np.log(np.maximum(np.diag(seller.covariance), floor)).mean() / 2),
        "volume": log_determinant + len(spectrum) * math.log(rows),
        "volume_per_row": log_determinant,
        "vendi": math.exp(-shares @ np.log(shares)),
    }


def coverage(seller: Spread, own: Spread, floor: float = MIN_VARIANCE) -> float:
    """The mean log-likelihood of the learner's rows under the seller's Gaussian."""
    variances, axes = np.linalg.eigh(seller.covariance)
    variances = np.maximum(variances, floor)
    scatter = Spread(own.mean - seller.mean, own.covariance).second_moment
    squares = ((scatter @ axes) * axes).sum(axis=0)
    return -0.5 * float((np.log(2 * np.pi * variances) + squares / variances).sum())


def _spectrum(matrix: Floats, floor: float) -> Floats:
    spectrum: Floats = np.maximum(np.linalg.eigvalsh(matrix), floor)
    return spectrum


class Classes:
    """The learner's projected rows by class or, with fewer than two classes, by cluster.

    If a share w of the seller's rows has mean c, the seller's second moment M is at least w c cᵀ,
    so w ≤ 1 / (cᵀ M⁻¹ c). Each row gets a constant coordinate first, which brings the mean into M.
    The bound is tight for a class that lies apart from the seller's other rows.
    """

    def __init__(self, own: Floats, y: NDArray[np.integer] | None) -> None:
        labels = np.zeros(len(own), np.intp) if y is None else np.unique(y, return_inverse=True)[1]
        self.labelled = bool(labels.any())
        groups = labels if self.labelled else _clusters(own)
        sizes = np.bincount(groups)
        # A rare class matters as much as a common one, but a cluster of strays does not.
        self._weights = np.full(len(sizes), 1 / len(sizes)) if self.labelled else sizes / len(own)
        self.means = group_means(own, groups)
        residuals, spare = own - self.means[groups], len(own) - len(sizes)
        self.within = residuals.T @ residuals / spare if spare else Spread.of(own).covariance

        size = own.shape[1]
        sphere = max(np.trace(self.within) / size, _MIN_WITHIN_VARIANCE) * np.eye(size)
        shrunk = (1 - _SHRINKAGE) * self.within + _SHRINKAGE * sphere
        self._whiten = np.eye(size + 1) / _BLUR
        self._whiten[1:, 1:] = np.linalg.inv(np.linalg.cholesky(shrunk))
        self._points = np.insert(self.means, 0, 1, axis=1) @ self._whiten.T

    def representation(self, seller: Spread) -> float:
        """The seller's typical share of a class, from 0 to 1, weighing scarce classes most.

        An estimate from a share w of the rows errs by 1/√w, so that is what is averaged.
        """
        errors = np.maximum(np.linalg.norm(self._as_seen_by(seller), axis=1), 1)
        return float(self._weights @ errors) ** -2

    def shares(self, seller: Spread) -> Floats:
        """The part of the seller's rows in each group. What they leave of 1 is like none of them.

        Bounds for overlapping classes count the same rows twice, so they are solved together: this
        is the mixture of class means that is nearest to the seller's mean, in the metric M⁻¹.
        """
        shares = _nonnegative_minimum(self._as_seen_by(seller))
        return shares / max(1.0, float(shares.sum()))

    def _as_seen_by(self, seller: Spread) -> Floats:
        """The class means, in coordinates where the seller's second moment is the identity."""
        moment = np.empty_like(self._whiten)
        moment[0, 0] = 1 + _BLUR**2
        moment[0, 1:] = moment[1:, 0] = seller.mean
        moment[1:, 1:] = seller.second_moment
        variances, axes = np.linalg.eigh(self._whiten @ moment @ self._whiten.T)
        seen: Floats = self._points @ axes / np.sqrt(np.maximum(variances, _FLOOR))
        return seen


def _clusters(rows: Floats) -> Groups:
    """Split the widest cluster across its first principal component, until there are enough."""
    groups = np.zeros(len(rows), np.intp)
    for new in range(1, min(_STAND_IN_GROUPS, math.ceil(len(rows) / _ROWS_PER_GROUP))):
        residuals = rows - group_means(rows, groups)[groups]
        members = np.flatnonzero(groups == np.bincount(groups, (residuals**2).sum(axis=1)).argmax())
        components = principal_components(rows[members])[1]
        if not len(components):
            break
        groups[members[residuals[members] @ components[0] > 0]] = new
    return groups


def _nonnegative_minimum(points: Floats) -> Floats:
    """The w ≥ 0 that minimises |wᵀ points|² - 2 Σw."""
    # Classes can outnumber directions, or coincide; the ridge picks the most even answer.
    root = np.linalg.cholesky(points @ points.T + 1e-3 * np.eye(len(points)))
    return np.asarray(nnls(root.T, np.linalg.solve(root, np.ones(len(points))))[0])


@dataclass(frozen=True)
class RankScore:
    value: float  # log of the typical share of a learner's class, less penalties
    error: float  # the standard error that the stated noise gives `value`
    lower_bound: float  # what sellers are ranked by
    measures: dict[str, float]
    relevant: float  # the share of the seller's rows that are like the learner's
    shares: Floats  # `relevant` by class, as in np.unique(y); one entry without labels


def with_counts(score: RankScore, counts: Floats, rows: int) -> RankScore:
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
    ) -> RankScore:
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
        return RankScore(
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
        floor = max(min(noise, _LARGEST_ENTRY) * math.sqrt(k), MIN_VARIANCE)
        return {
            **relevance(seller.first(k), self._own.first(k), floor),
            **diversity(seller.first(k), rows, floor),
            "coverage": coverage(seller.first(k + 1), self._own.first(k + 1), floor),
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
