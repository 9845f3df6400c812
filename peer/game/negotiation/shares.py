"""From a round's price, which is for a whole scope, to what a seller is owed, and back."""

import numpy as np
from numpy.typing import ArrayLike

from peer.base import limits
from peer.base.types import Floats

# Takes off a product's rounding error, so that a tenth of 1,000 is not rounded up to 101.
_SHAVE = 1 - 2.0**-51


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
