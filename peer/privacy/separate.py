"""Levels for each of several columns, in the form that joint cells have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats
from peer.privacy import levels
from peer.privacy.cells import Codes, Text

_STORED = ("cuts", "centres", "shares", "bounds")


@dataclass(frozen=True, eq=False)
class SeparateLevels:
    """Each array has a row for each column. All of it is private already."""

    cuts: Floats
    centres: Floats
    shares: Floats
    bounds: Floats
    text: Text = field(default_factory=dict)  # there is none

    @property
    def sources(self) -> list[int]:
        return list(range(len(self.cuts)))

    def names(self, columns: Sequence[str]) -> tuple[str, ...]:
        return tuple(columns)

    def assign(self, values: Floats) -> Codes:
        return np.column_stack(list(map(levels.quantise, values.T, self.cuts)))

    def outputs(self, values: Floats) -> Floats:
        return values

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: getattr(self, name) for name in _STORED}

    @classmethod
    def of(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        cuts = arrays["cuts"]  # "levels/1" stores no bounds, and reads none
        return cls(
            cuts, arrays["centres"], arrays["shares"], arrays.get("bounds", cuts[:, [0, -1]])
        )


def find_separate(values: Floats, epsilon: float) -> SeparateLevels:
    """ε-DP for a replaced row. Which of its cells are empty is public."""
    each = epsilon / values.shape[1]
    found = [levels.find_levels(c, each, int(np.sum(~np.isnan(c)))) for c in values.T]
    return SeparateLevels.of({key: np.array([getattr(f, key) for f in found]) for key in _STORED})
