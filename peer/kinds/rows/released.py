"""What a row seller has released, as the learner holds it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from peer.base.archive import archived
from peer.base.types import Floats


@archived("View")
@dataclass(frozen=True)
class View:
    """Noised means of z, a row less the centre, in some orthonormal coordinates."""

    centre: Floats
    radius: float
    offset: Floats  # of z
    second: Floats  # of z zᵀ
    offset_noise: float  # the standard deviation of an entry
    second_noise: float  # likewise off the diagonal; √2 times this on it

    @property
    def mean(self) -> Floats:
        return self.centre + self.offset

    @property
    def covariance(self) -> Floats:
        """Unbiased, and so not always positive semi-definite."""
        bias = self.offset_noise**2 * np.eye(len(self.offset))
        return self.second - np.outer(self.offset, self.offset) + bias

    def along(self, directions: Floats) -> Self:
        return replace(
            self,
            centre=directions @ self.centre,
            offset=directions @ self.offset,
            second=directions @ self.second @ directions.T,
        )

    def leading(self, count: int) -> Self:
        second = self.second[:count, :count]
        return replace(self, centre=self.centre[:count], offset=self.offset[:count], second=second)


@archived("rows.Bought")
@dataclass(frozen=True)
class DeliveredMoments:
    """A delivery. t is a row's one-hot class, or its target mapped from the range onto -1 to 1."""

    rows: int
    view: View
    cross: Floats  # the mean of t zᵀ
    totals: Floats  # the mean of t
    cross_noise: float
    totals_noise: float
    classes: tuple[str, ...]  # empty for a numeric target
    target_range: tuple[float, float] | None

    def along(self, directions: Floats) -> Self:
        return replace(self, view=self.view.along(directions), cross=self.cross @ directions.T)


@dataclass(frozen=True)
class Translation:
    """Takes a seller's row x to the learner's space, as `matrix @ kept @ x + intercept`."""

    kept: Floats  # orthonormal rows, along which the seller's noise is still even
    matrix: Floats
    intercept: Floats
    own: Floats  # the learner's rows as the seller would have encoded them, along `kept`

    @property
    def noise_gain(self) -> float:
        """What the variance of an entry's noise is multiplied by, on average."""
        return float(np.sum(self.matrix**2)) / len(self.matrix)

    def mean(self, along_kept: Floats) -> Floats:
        return along_kept @ self.matrix.T + self.intercept

    def covariance(self, along_kept: Floats) -> Floats:
        return self.matrix @ along_kept @ self.matrix.T


def credited_rows(claimed: int, dimension: int) -> int:
    """A row count is only a claim, so it stops counting where more rows hardly help."""
    return min(claimed, max(10_000, 50 * dimension))


def denoised(matrix: Floats, noise: float) -> Floats:
    """The positive semi-definite matrix expected under symmetric Gaussian noise of a known level.

    Such noise pushes eigenvalues apart by a known amount, which is taken back here.
    """
    values, vectors = np.linalg.eigh(matrix)
    if spread := noise**2 * len(values):
        gaps = values[:, None] - values
        blur = spread / np.sqrt(len(values)) / 2
        values = values - 2 * spread * np.mean(gaps / (gaps**2 + blur), axis=1)
    root = vectors * np.sqrt(np.maximum(values, 0))
    return np.asarray(root @ root.T)
