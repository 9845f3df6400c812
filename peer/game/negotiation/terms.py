"""What a negotiation starts from and what it produces. Money is in minor units."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from peer import ladder
from peer.game.negotiation.offers import Offer

Mechanism = Literal["default", "paper"]
# Sorted candidate indices and a rung, to the share of the learner's loss that they remove.
Gain = Callable[[tuple[int, ...], float], float]
# Posts an offer to every candidate. None: unreachable from now on, its acceptances void.
Post = Callable[[Offer], Sequence[bool | None]]


@dataclass(frozen=True)
class Demand:
    """The learner's private terms."""

    value: int  # of removing all its loss
    budget: int
    min_gain: float = 0
    bonus: float = 0.5
    epsilon: float | None = None  # a rung, or None to negotiate it
    max_rounds: int = 16

    @property
    def rungs(self) -> tuple[float, ...]:
        """The values of ε that may be asked."""
        return ladder.LADDER if self.epsilon is None else (self.epsilon,)


@dataclass(frozen=True)
class Candidate:
    """What is public about a shortlisted seller."""

    rows: int
    least_cap: float  # its preview rung


@dataclass(frozen=True)
class Round:
    offer: Offer
    answers: tuple[bool | None, ...]


@dataclass(frozen=True)
class Choice:
    """Whom to contract, and on which round's offer."""

    round: int  # an index into the rounds
    sellers: tuple[int, ...]
    gain: float
