"""The arithmetic of a bonus, which the learner does and an auditor repeats. No I/O."""

import math
from collections.abc import Sequence

from peer.base import limits
from peer.base.errors import ProtocolError
from peer.game.pay import split_above
from peer.game.terms import Demand, Mechanism
from peer.protocol import envelope
from peer.v1 import market_pb2 as pb

_ROUNDING = 2  # minor units


def budget_for(budget: int, share: float) -> int:
    """Buying in pieces must cost no more than buying at once, when the budget would have bound."""
    return math.floor(budget * min(share + 1e-9, 1))


def amounts(
    reckoning: pb.Reckoning,
    rate: float,
    prices: list[int],
    weights: Sequence[float],
    mechanism: Mechanism = "default",
) -> list[int]:
    """The pay of deals with these prices and these parts of the bonus."""
    pledge = envelope.parse(pb.Pledge, reckoning.pledge)
    sure = (reckoning.gain - reckoning.gain_error) * reckoning.share
    budget = budget_for(pledge.budget, reckoning.share)
    demand = Demand(pledge.value, max(budget, sum(prices) + reckoning.elsewhere), bonus=rate)
    gain = max(sure - reckoning.samples / (pledge.value or 1), 0)
    return split_above(prices, weights, gain, demand, mechanism, reckoning.elsewhere)


def least_amount(contract: pb.Contract, reckoning: pb.Reckoning) -> int:
    """What a reckoning commits its learner to. It raises ProtocolError if it is unsound."""
    offer, pledge = contract.offer, envelope.parse(pb.Pledge, reckoning.pledge)
    sums = (
        pledge.value,
        pledge.budget,
        reckoning.prices - offer.price,
        reckoning.samples,
        reckoning.elsewhere,
    )
    if envelope.digest(reckoning.pledge) != contract.pledge:
        raise ProtocolError("the settlement reveals another pledge than its contract made")
    if not (
        all(0 <= amount <= limits.MAX_MONEY_MINOR for amount in sums)
        and all(0 <= part <= 1 for part in (reckoning.share, reckoning.weight, offer.bonus_rate))
        and -math.inf < reckoning.gain <= 1
        and 0 <= reckoning.gain_error < math.inf
    ):
        raise ProtocolError("a field of the settlement's reckoning is outside its range")
    if offer.HasField("expected_sellers"):
        return offer.price
    prices = [offer.price, reckoning.prices - offer.price]
    weights = reckoning.weight, 1 - reckoning.weight
    return max(amounts(reckoning, offer.bonus_rate, prices, weights)[0] - _ROUNDING, offer.price)
