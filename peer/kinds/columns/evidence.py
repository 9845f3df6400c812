"""Whether a listing's cells say anything of the learner's errors, by a test against dummies.

The training rows are cut into stretches. A dummy is the errors with the signs of some stretches
turned over. It keeps their memory, their seasons and their bursts, and loses only their link with
the listing. Each stretch's mean is taken out first, or two unrelated trends would pass.
"""

from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from peer.base.types import Floats

DUMMIES = 500
# Few stretches show slow effects. Many let a faint, quick one stand further out.
STRETCHES = (32, 160)
_TOPS = (1, 4, 16)
_TINY = 1e-12


@cache
def signs(stretches: int) -> Floats:
    """[1 + dummy, stretch]. The first row stands for the true errors."""
    turned = np.random.default_rng(stretches).choice([-1.0, 1.0], (DUMMIES, stretches))
    return np.vstack([np.ones(stretches), turned])


def statistics(sums: Floats) -> Floats:
    """[1 + dummy, statistic], from each stretch's sums of products [stretch, term].

    The best few terms find one good lag among hundreds, and all of them many weak ones.
    """
    squares = np.sort((signs(len(sums)) @ sums) ** 2 / (np.sum(sums**2, axis=0) + _TINY), axis=1)[
        :, ::-1
    ]
    places = np.minimum([*_TOPS, sums.shape[1]], sums.shape[1]) - 1
    return np.asarray(squares.cumsum(axis=1)[:, places])


@dataclass(frozen=True)
class DummyTest:
    found: Floats  # [1 + dummy, statistic]

    @classmethod
    def pooled(cls, tests: list[Self]) -> Self:
        """One test for all horizons, so that more of them give junk no more chances."""
        return cls(np.mean([test.found for test in tests], axis=0))

    @property
    def beaten(self) -> int:
        """Each dummy, too, is judged by whichever statistic flatters it most."""
        roots = np.sqrt(self.found)
        best = ((roots - roots.mean(axis=0)) / (roots.std(axis=0) + _TINY)).max(axis=1)
        return int(np.sum(best[0] > best[1:] + 1e-9))
