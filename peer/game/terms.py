"""What a negotiation starts from and what it produces. Money is in minor units."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from peer import ladder
from peer.base import limits
from peer.base.types import Floats
from peer.game.offers import Offer

Mechanism = Literal["default", "paper"]
# Sorted candidate indices and a rung, to the share of the learner's loss that they remove
# beyond what its holdings do. Every one of them has a share at that rung.
Gain = Callable[[tuple[int, ...], float], float]
# Posts an offer to every candidate that has a share, at its own price, and gives an answer for each
# candidate. None: unreachable from now on, its acceptances void.
Post = Callable[[Offer], Sequence[bool | None]]

_MOST_ANSWERS = 32  # that are remembered of one seller
_LEAST_NEW = 0.1  # rows times ε; any less is records that were paid for and lost

# Takes off a product's rounding error, so that a tenth of 1,000 is not rounded up to 101.
_SHAVE = 1 - 2.0**-51

# The presumed worth is 1 - exp(-ε / this): about the share of a column's variance that survives.
_RUNG_SCALE = 2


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


class Answer(NamedTuple):
    """What a seller said to an offer, in terms that carry over to any other scope."""

    epsilon: float
    crowd: float
    rate: float  # minor units for each row and unit of ε
    accepted: bool

    def implies(self, other: "Answer") -> bool:
        """Whether a seller that said this would say the same to the other's terms."""
        hard, easy = (self, other) if self.accepted else (other, self)
        return easy.epsilon <= hard.epsilon and easy.crowd <= hard.crowd and easy.rate >= hard.rate


@dataclass(frozen=True)
class SellerProfile:
    """What the learner knows about a shortlisted seller."""

    rows: int  # in the scope
    least_cap: float  # its preview rung
    held: tuple[tuple[float, float], ...] = ()  # rungs, each with the part of the rows held at it
    earlier: tuple[Answer, ...] = ()  # from other negotiations, oldest first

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

    def answers(self, rounds: Sequence["Round"], place: int) -> tuple[Answer, ...]:
        """Its earlier answers and those in these rounds, less any that another implies.

        An answer that goes against an earlier one shows new terms, so all of those are forgotten.
        Within one negotiation, only a minimum price does so. That is paid once, so the yes stands.
        """
        now = []
        for past in rounds:
            offer, accepted = past.offer, past.answers[place]
            new = self.share(offer.epsilon) * self.rows * offer.epsilon
            if accepted is not None and new >= _LEAST_NEW:
                now.append(Answer(offer.epsilon, offer.crowd, self.price(offer) / new, accepted))
        has_changed = any(
            a.implies(b) and a.accepted != b.accepted for a in now for b in self.earlier
        )
        known = dict.fromkeys(now if has_changed else [*self.earlier, *now])
        needed = [
            answer
            for answer in known
            if not any(
                a != answer and a.accepted >= answer.accepted and a.implies(answer) for a in known
            )
        ]
        return tuple(needed[-_MOST_ANSWERS:])


def shares_at(candidates: Sequence[SellerProfile], rungs: Sequence[float]) -> Floats:
    """The candidates' shares, with a row for each rung."""
    return np.array([[candidate.share(rung) for candidate in candidates] for rung in rungs])


def open_rungs(candidates: Sequence[SellerProfile], demand: Demand) -> list[float]:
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


def owed(price: ArrayLike, share: ArrayLike) -> Floats:
    """That share of the price, rounded up to a minor unit."""
    amounts: Floats = np.ceil(np.multiply(price, np.multiply(share, _SHAVE)))
    return amounts


def lowest_price(amount: Floats, share: Floats) -> Floats:
    """The lowest round's price that owes a seller `amount`. Infinite if it has no share."""
    prices: Floats = (amount - 1) / np.where(share > 0, share * _SHAVE, 1)
    # In place, since this is the largest array that planning makes.
    np.floor(prices, out=prices)
    prices += 1
    return np.maximum(prices, np.where(share > 0, 0, np.inf), out=prices)


def highest_price(money: int, shares: Floats) -> int:
    """The highest round's price at which `money` pays for all these shares."""
    low, high = 0, limits.MAX_MONEY_MINOR
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if owed(middle, shares).sum() <= money else (low, middle - 1)
    return low


def stake(demand: Demand) -> int:
    """The presumed worth of all `must_buy` sellers. A budget far above `value` means no limit."""
    return max(min(demand.budget, demand.value or demand.budget), 1)


def premium(demand: Demand, epsilon: float, share: float, gain: float) -> float:
    """What a seller that must be bought adds to a deal's score. `gain` is that seller's alone.

    Deals are ranked first by how many such sellers they include. Insisting on data that shows no
    gain says that it is worth about the budget, and less where noise leaves less of it.
    """
    presumed = stake(demand) / len(demand.must_buy) * share * -math.expm1(-epsilon / _RUNG_SCALE)
    # More than any two deals can differ by otherwise.
    precedence = demand.budget + 4 * max(demand.value, stake(demand))
    return precedence + max(presumed - demand.value * max(gain, 0), 0)
