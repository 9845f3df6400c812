"""What a row seller has released, as the learner holds it."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from peer.base.archive import archived
from peer.base.types import Floats
from peer.privacy.schema import Schema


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


@archived("Purchase")
@dataclass(frozen=True)
class HeldMoments:
    bought: DeliveredMoments
    schema: Schema | None  # None for embeddings


def squares_range(count: int, surprise: float = 13) -> tuple[float, float]:
    """A sum of `count` squared standard normals leaves each end with a chance under e^-surprise.

    These are the bounds of Laurent and Massart.
    """
    width = 2 * math.sqrt(count * surprise)
    return max(count - width, 0), count + width + 2 * surprise
