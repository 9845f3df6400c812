"""The leader's offer and a follower's best response to it."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

from peer import ladder
from peer.base import money


@dataclass(frozen=True)
class Offer:
    """The terms of one round, the same for every seller."""

    epsilon: float
    price: int  # minor units, for a whole scope; each seller is offered its new share of it
    max_sellers: int
    expected_sellers: float | None = None  # in the paper's game

    @property
    def crowd(self) -> float:
        """The N in a seller's cost."""
        return self.max_sellers if self.expected_sellers is None else self.expected_sellers


@dataclass(frozen=True)
class SellerType:
    """A seller's private terms. Money is in major units, costs per 1,000 rows per unit of ε."""

    cap: float
    cost: float
    leakage: float
    min_price: float
    gamma: float = 1
    psi: float = 1


@dataclass(frozen=True)
class Portion:
    """What a seller's ledger says about one learner, one listing and the scope on offer."""

    new: float | Fraction  # the rise in ε, summed over the scope's records
    held: float | Fraction = 0  # the ε that the learner holds, summed over the whole listing
    paid: int = 0  # minor units: its prices for the listing so far, without bonuses


def least_price(seller: SellerType, crowd: float, portion: Portion) -> int:
    """The minor units that cover the seller's cost and minimum, when N is `crowd`.

    That is the price of all that the learner would then hold, less that of what it holds. So the
    minimum is charged once, and pieces cost the same as the whole.
    """
    if not portion.new:
        return 0
    rate = _exact(seller.psi) * _exact(seller.cost)
    rate += _exact(seller.leakage) * _exact(math.log1p(crowd))
    unit = rate / _exact(seller.gamma) / 1000 * money.MINOR_PER_MAJOR
    minimum, held = _exact(seller.min_price) * money.MINOR_PER_MAJOR, _exact(portion.held)
    after = max(minimum, unit * (held + _exact(portion.new)))
    before = max(min(Fraction(portion.paid), minimum), unit * held)
    return math.ceil(after - before)


def accepts(seller: SellerType, offer: Offer, portion: Portion) -> bool:
    """Whether an offer, at this seller's own price, is within its cap and pays enough."""
    if not ladder.rungs_up_to(seller.cap) or offer.epsilon > ladder.round_down(seller.cap):
        return False
    return offer.price >= least_price(seller, offer.crowd, portion)


@lru_cache(typed=True)
def _exact(number: float | Fraction) -> Fraction:
    """The decimal as it was written, so that a price of 0.30 covers three times 0.1."""
    return Fraction(str(number))
