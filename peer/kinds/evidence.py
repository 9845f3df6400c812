"""What a survey shows of a listing's use, and the one rule that turns it into a verdict.

A dummy is the listing with its link to the learner's rows broken, and all else kept. Each kind
makes its own. An unrelated listing beats them all 1 time in 501.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from peer.base.types import Floats

Usefulness = Literal["useful", "useless", "cannot tell"]

DUMMIES = 500
# With the first share of its rows seen, a listing that beats under the second share of the dummies
# is given up, since the other rows would hardly make up for it.
_GIVING_UP = ((0.2, 0.4), (0.45, 0.75), (0.7, 0.9), (0.9, 1.0))


def dummies_beaten(fits: Floats) -> int:
    """The listing's own fit comes first, and then each dummy's. A tie is no win."""
    return int(np.sum(fits[0] > fits[1:] + 1e-9))


@dataclass(frozen=True, kw_only=True)
class DummyTest:
    beaten: int
    gain: float  # the share of the own loss that what was seen explains
    ceiling: float  # the most that the whole listing could remove at any rung, within two errors
    share_seen: float  # of the listing's rows that the learner can use
    can_refute: bool = True  # there were enough rows and levels for any effect to show

    def is_hopeless(self, least_gain: float) -> bool:
        """Whether more rows like these would be bought in vain."""
        return self.ceiling < least_gain or any(
            self.share_seen >= seen and self.beaten < least * DUMMIES for seen, least in _GIVING_UP
        )

    def verdict(self, least_gain: float) -> Usefulness:
        if self.beaten == DUMMIES:
            return "useful"
        return "useless" if self.can_refute and self.is_hopeless(least_gain) else "cannot tell"

    def note(self, what: str) -> str:
        """Why it is not called useful. `what` names the data that was seen."""
        unbeaten = DUMMIES - self.beaten
        return f"{what} fits {unbeaten} of {DUMMIES} dummies as well as the target" * bool(unbeaten)

    @property
    def measures(self) -> dict[str, float]:
        return {"preview_gain": self.gain, "dummies_beaten": self.beaten}
