"""The end of a period: what each seller is owed, recorded once."""

import logging
import math
from dataclasses import replace

from peer.base import clock, money
from peer.game.negotiation.terms import Demand
from peer.game.pay import split_above
from peer.home.deals import Deal
from peer.home.home import Home
from peer.learner import history
from peer.learner.results import PeriodResult, PeriodSeller
from peer.live.forecast.state import LiveListing, Now, Setup
from peer.live.forecast.tally import Tally
from peer.live.market import holdings
from peer.live.market.store import Store
from peer.protocol.states import State, price_for
from peer.v1 import market_pb2 as pb

log = logging.getLogger("peer")

# A seller sits out if, beyond so many standard errors, it added under this share of its price.
_SURE, _LEAST_WORTH = 3.0, 0.5
_FEWEST_SCORED = 100
_LONGEST_REST = 8


def end_period(home: Home, store: Store, setup: Setup, now: Now) -> None:
    """Settle the period, and leave the market with none."""
    _settle(home, store, setup, now)
    for (key, tab), deal in zip(now.contracts.items(), _deals(home, now), strict=True):
        setup.listings[key] = _judged(setup, now, key, price_for(deal.contract, tab.ticks))
        if tab.late > tab.ticks:
            log.warning(
                "most values of %s missed their deadlines; if it is running, raise `deadline`, "
                "or have it declare a `delay`",
                setup.listings[key].name,
            )
    setup.period, setup.rounds = None, None
    now.contracts, now.ticks, now.trace = {}, 0, []
    now.tally, now.traced = Tally(), Tally()


def summary(home: Home, setup: Setup, now: Now) -> PeriodResult:
    """The period so far, with the pay that would be owed if it ended now."""
    period, tally = setup.period, now.tally
    assert period is not None
    deals, tabs = _deals(home, now), list(now.contracts.values())
    terms = deals[0].contract.offer if deals else None
    shapley = [tab.shapley / tally.alone if tab.ticks and tally.alone else 0 for tab in tabs]
    prices = [price_for(d.contract, tab.ticks) for d, tab in zip(deals, tabs, strict=True)]
    # A contract that starts late follows rows that were held, and those earn no second bonus.
    length = period.through - period.after
    weights = [
        max(value, 0) * min(deal.duration / length, 1)
        for value, deal in zip(shapley, deals, strict=True)
    ]
    loss = tally.loss(setup.own.metric)
    sure = min(loss.gain, sum(weights)) - loss.gain_error
    demand = Demand(money.to_minor(period.value), money.to_minor(period.budget))
    demand = replace(demand, bonus=terms.bonus_rate if terms else 0)
    is_papers = terms is not None and terms.HasField("expected_sellers")
    paid = split_above(
        prices, weights, sure * _served(setup, now), demand, "paper" if is_papers else "default"
    )
    sellers = [
        PeriodSeller(
            name=setup.listings[key].name,
            id=deal.peer,
            listing=deal.contract.offer.listing,
            deal=deal.id,
            ticks=now.contracts[key].ticks,
            late=now.contracts[key].late,
            shapley=value,
            paid=money.to_major(amount),
            bonus=money.to_major(amount - price),
        )
        for key, deal, value, price, amount in zip(
            now.contracts, deals, shapley, prices, paid, strict=True
        )
    ]
    return PeriodResult(
        number=period.number,
        start=clock.iso(setup.own.shift(period.after, 1)),
        end=clock.iso(period.through),
        ticks=now.ticks,
        epsilon=terms.epsilon if terms else None,
        price=money.to_major(terms.price) if terms else None,
        rounds=setup.rounds or 0,
        budget=period.budget,
        spent=money.to_major(sum(paid)),
        scored=tally.scored,
        covered=tally.covered,
        loss=loss if tally.scored else None,
        sellers=sellers,
        trace=now.trace,
    )


def _settle(home: Home, store: Store, setup: Setup, now: Now) -> None:
    """Record every debt of the period with its result, unless a run that was cut short did."""
    assert setup.period is not None
    with home.ledger.transaction():
        if history.is_period_over(home, setup.period.id):
            return
        result = summary(home, setup, now)
        for key, deal, seller in zip(now.contracts, _deals(home, now), result.sellers, strict=True):
            if deal.state is State.DELIVERED:
                sold = setup.listings[key]
                cells = holdings.counted(store, setup.own, sold, deal, seller)
                settlement = pb.Settlement(
                    outcome=pb.OUTCOME_SETTLED,
                    amount=money.to_minor(seller.paid),
                    shapley=seller.shapley,
                    ticks=seller.ticks,
                    counted=holdings.spans_of(cells.times, sold.description.step).fitted().edges,
                )
                rows = holdings.delivery(home, sold, deal, cells) if len(cells.times) else None
                home.deals.owe(deal, settlement, rows)
        history.record_period(home, setup.period.id, result)


def _served(setup: Setup, now: Now) -> float:
    """The share of the period that had timely ticks."""
    period = setup.period
    assert period is not None
    return min(
        (setup.own.shift(period.after, now.ticks) - period.after) / (period.through - period.after),
        1,
    )


def _judged(setup: Setup, now: Now, key: str, price: int) -> LiveListing:
    """A seller that sent nothing in time, or plainly did not pay, sits out for longer each time."""
    sold, tab = setup.listings[key], now.contracts[key]
    assert setup.period is not None
    most = tab.shapley + _SURE * math.sqrt(tab.shapley_variance)
    worth = most * money.to_minor(setup.period.value) * _served(setup, now)
    is_judged = now.tally.scored >= _FEWEST_SCORED or most < 0
    if (now.ticks and not tab.ticks) or (
        is_judged and worth < _LEAST_WORTH * price * now.tally.alone
    ):
        rest = min(2**sold.strikes, _LONGEST_REST)
        return replace(sold, rests_through=setup.periods + rest, strikes=sold.strikes + 1)
    return replace(sold, strikes=0)


def _deals(home: Home, now: Now) -> list[Deal]:
    return [deal for tab in now.contracts.values() if (deal := home.deals.get(tab.deal))]
