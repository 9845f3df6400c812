"""Relevance and diversity of a seller's rows, from their mean and covariance alone.

All but coverage are those of Lu, Amiri and Raskar. Larger is better throughout, and covariances
divide by the row count. Noise can make a variance negative, so none is taken as less than `floor`.
"""

import math
from typing import NamedTuple

import numpy as np

from peer.base.types import Floats

# Keeps logarithms finite where rows have no spread at all.
MIN_VARIANCE = 1e-12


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
