"""How much of each of the learner's classes a seller holds, told from moments with no labels.

If a share w of the seller's rows has mean c, the seller's second moment M is at least w c cᵀ, so
w ≤ 1 / (cᵀ M⁻¹ c). Each row gets a constant coordinate first, which brings the mean into M. The
bound is tight for a class that lies apart from the seller's other rows.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from peer.base.types import Floats
from peer.valuation.rows.directions import group_means, principal_components
from peer.valuation.rows.measures import Spread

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


class Classes:
    """The learner's projected rows by class or, with fewer than two classes, by cluster."""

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
