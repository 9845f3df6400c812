"""The leader's offer and a follower's best response to it."""

import math
from dataclasses import dataclass
from fractions import Fraction

from peer import ladder
from peer.base import money


@dataclass(frozen=True)
class Offer:
    """The terms of one round, the same for every seller."""

    epsilon: float
    price: int  # minor units, for each contracted seller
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


def accepts(seller: SellerType, offer: Offer, rows: int) -> bool:
    """Whether the offer is within the seller's cap and covers its minimum and its cost."""
    if not ladder.rungs_up_to(seller.cap) or offer.epsilon > ladder.round_down(seller.cap):
        return False
    rate = _exact(seller.psi) * _exact(seller.cost)
    rate += _exact(seller.leakage) * _exact(math.log1p(offer.crowd))
    price = Fraction(offer.price, money.MINOR_PER_MAJOR)
    cost = Fraction(rows, 1000) * _exact(offer.epsilon) * rate
    return price >= _exact(seller.min_price) and _exact(seller.gamma) * price >= cost


def _exact(number: float) -> Fraction:
    """The decimal as it was written, so that a price of 0.30 covers three times 0.1."""
    return Fraction(str(number))
