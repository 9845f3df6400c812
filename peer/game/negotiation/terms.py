"""What a negotiation starts from and what it produces. Money is in minor units."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from peer import ladder
from peer.base.types import Floats
from peer.game.negotiation.offers import Offer
from peer.game.negotiation.shares import owed

Mechanism = Literal["default", "paper"]
# Sorted candidate indices and a rung, to the share of the learner's loss that they remove
# beyond what its holdings do. Every one of them has a share at that rung.
Gain = Callable[[tuple[int, ...], float], float]
# Posts an offer to every candidate that has a share, at its own price, and gives an answer for each
# candidate. None: unreachable from now on, its acceptances void.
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
    must_buy: frozenset[int] = frozenset()  # candidates to buy whatever their gain

    @property
    def rungs(self) -> tuple[float, ...]:
        """The values of ε that may be asked."""
        return ladder.LADDER if self.epsilon is None else (self.epsilon,)


@dataclass(frozen=True)
class Candidate:
    """What the learner knows about a shortlisted seller."""

    rows: int  # in the scope
    least_cap: float  # its preview rung
    held: tuple[tuple[float, float], ...] = ()  # rungs, each with the part of the rows held at it

    def share(self, epsilon: float) -> float:
        """The part of the scope that is new at this rung: the rises in ε, over rows times ε."""
        if not self.held:
            return 1.0
        old = sum(part * min(rung / epsilon, 1) for rung, part in self.held)
        # Parts that make up the whole scope may sum to just under 1.
        return max(round(1.0 - old, 12), 0.0)

    def price(self, offer: Offer) -> int:
        """What this seller is offered in that round, and owed if it is contracted."""
        return int(owed(offer.price, self.share(offer.epsilon)))


def shares_at(candidates: Sequence[Candidate], rungs: Sequence[float]) -> Floats:
    """The candidates' shares, with a row for each rung."""
    return np.array([[candidate.share(rung) for candidate in candidates] for rung in rungs])


def open_rungs(candidates: Sequence[Candidate], demand: Demand) -> list[float]:
    """The rungs that may be asked, and at which some candidate has something new."""
    return [rung for rung in demand.rungs if any(each.share(rung) for each in candidates)]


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
