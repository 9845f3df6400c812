"""How a purchase's money is divided. All amounts are minor units and sum exactly."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction

from peer.game.terms import Demand, Mechanism


def apportion(total: int, weights: Iterable[float]) -> list[int]:
    """Split `total` in proportion to `weights` by largest remainder. Ties go to the earlier."""
    exact = [Fraction(float(weight)) for weight in weights]
    whole = sum(exact)
    if total < 0 or any(weight < 0 for weight in exact) or (total and not whole):
        raise ValueError(f"cannot split {total} by weights that are negative or all zero")
    quotas = [total * weight / (whole or 1) for weight in exact]
    shares = [math.floor(quota) for quota in quotas]
    neediest = sorted(range(len(shares)), key=lambda i: shares[i] - quotas[i])
    for i in neediest[: total - sum(shares)]:
        shares[i] += 1
    return shares


def split_above(
    prices: list[int],
    shapley: Sequence[float],
    gain: float,
    demand: Demand,
    mechanism: Mechanism,
    reserved: int = 0,
) -> list[int]:
    """Each player's whole pay, never below its own price.

    The pot is the prices plus the bonus rate of the realised surplus, within the budget less
    `reserved`. By default only the bonus follows the positive Shapley values. In the paper's
    mechanism the whole pot does, as far as the prices allow.
    """
    owed = sum(prices)
    spare = demand.budget - reserved - owed
    if spare < 0:
        raise ValueError(f"the contracts pass the budget by {-spare} minor units")
    weights = [max(value, 0) for value in shapley]
    bonus = min(math.floor(demand.bonus * (demand.value * gain - owed)), spare)
    if bonus <= 0 or not any(weights):
        return prices
    if mechanism == "paper":
        return _share_above(prices, owed + bonus, weights)
    return [price + extra for price, extra in zip(prices, apportion(bonus, weights), strict=True)]


def _share_above(floors: list[int], pot: int, weights: list[float]) -> list[int]:
    """Share the pot by weight. Whoever would fall short gets its floor, at the others' expense."""
    sharing = list(range(len(floors)))
    while True:
        shares = dict(zip(sharing, apportion(pot, (weights[i] for i in sharing)), strict=True))
        short = {i for i in sharing if shares[i] < floors[i]}
        if not short:
            return [shares.get(i, floor) for i, floor in enumerate(floors)]
        pot -= sum(floors[i] for i in short)
        sharing = [i for i in sharing if i not in short]
