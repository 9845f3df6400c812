"""Relevance and diversity of a seller's rows, from their mean and covariance alone.

The first six are those of Lu, Amiri and Raskar. Larger is better for all of them. Covariances
divide by the row count.
"""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Keeps logarithms finite where rows have no spread at all.
MIN_VARIANCE = 1e-12


def relevance(
    mean: Floats, covariance: Floats, own_mean: Floats, own_covariance: Floats
) -> dict[str, float]:
    """Negative distance and cosine between the means, and the overlap of the eigenvalues."""
    lengths = float(np.linalg.norm(mean) * np.linalg.norm(own_mean))
    ratios = _eigenvalues(covariance) / _eigenvalues(own_covariance)
    return {
        "l2": -float(np.linalg.norm(mean - own_mean)),
        "cosine": float(mean @ own_mean) / lengths if lengths else 0.0,
        "overlap": math.exp(-np.abs(np.log(ratios)).mean()),
    }


def diversity(mean: Floats, covariance: Floats, rows: int) -> dict[str, float]:
    """Dispersion, volume (log det XᵀX), volume per row (log det XᵀX/n) and the Vendi score."""
    spectrum = _eigenvalues(covariance + np.outer(mean, mean))
    shares = spectrum / spectrum.sum()
    log_determinant = float(np.log(spectrum).sum())
    return {
        "dispersion": math.exp(np.log(np.maximum(np.diag(covariance), MIN_VARIANCE)).mean() / 2),
        "volume": log_determinant + len(mean) * math.log(rows),
        "volume_per_row": log_determinant,
        "vendi": math.exp(-shares @ np.log(shares)),
    }


def coverage(mean: Floats, covariance: Floats, own_mean: Floats, own_covariance: Floats) -> float:
    """The mean log-likelihood of the learner's rows under the seller's Gaussian."""
    variances, axes = np.linalg.eigh(covariance)
    variances = np.maximum(variances, MIN_VARIANCE)
    scatter = own_covariance + np.outer(own_mean - mean, own_mean - mean)
    squares = ((scatter @ axes) * axes).sum(axis=0)
    return -0.5 * float((np.log(2 * np.pi * variances) + squares / variances).sum())


def floored(covariance: Floats, floor: float) -> Floats:
    """The nearest symmetric matrix with no eigenvalue under `floor`."""
    variances, axes = np.linalg.eigh((covariance + covariance.T) / 2)
    nearest: Floats = (axes * np.maximum(variances, floor)) @ axes.T
    return nearest


def _eigenvalues(matrix: Floats) -> Floats:
    return np.maximum(np.linalg.eigvalsh(matrix), MIN_VARIANCE)
