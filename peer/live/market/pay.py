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
from peer.live.forecast.forecaster import Forecaster
from peer.live.forecast.state import Now, Plan, Tally
from peer.live.market import holdings
from peer.live.market.store import Store
from peer.protocol.states import State, price_for
from peer.v1 import market_pb2 as pb
from peer.valuation.loss import Loss

log = logging.getLogger("peer")

# A seller whose Shapley value is this many standard errors below 0 did harm.
_HARM = 3.0
_LONGEST_REST = 8


def end_period(home: Home, store: Store, forecaster: Forecaster) -> None:
    """Settle the period, and leave the models with the learner's own inputs alone."""
    plan, now = forecaster.plan, forecaster.now
    forecaster.mark_trace()
    _settle(home, store, plan, now)
    _rest_failures(plan, now)
    for key, contract in now.contracts.items():
        if contract.late > contract.ticks:
            log.warning(
                "most values of %s missed their deadlines; if it is running, raise `deadline`, "
                "or have it declare a `delay`",
                plan.supplies[key].name,
            )
    plan.moments = forecaster.whole_moments()
    plan.period, plan.rounds = None, None
    now.contracts, now.ticks, now.tally, now.trace = {}, 0, Tally(), []
    forecaster.focus()


def summary(home: Home, plan: Plan, now: Now) -> PeriodResult:
    """The period so far, with the pay that would be owed if it ended now."""
    period, tally = plan.period, now.tally
    assert period is not None
    deals = _deals(home, now)
    terms = deals[0].contract.offer if deals else None
    contracts = list(now.contracts.values())
    shapley = [c.shapley / tally.alone if c.ticks and tally.alone else 0 for c in contracts]
    prices = [price_for(d.contract, c.ticks) for d, c in zip(deals, contracts, strict=True)]
    unit = plan.own.scale[0] ** 2 / max(tally.scored, 1)
    loss = Loss(alone=tally.alone * unit, market=tally.market * unit)
    served = min(1, now.ticks * plan.own.step / (period.through - period.after))
    demand = Demand(money.to_minor(period.value), money.to_minor(period.budget))
    demand = replace(demand, bonus=terms.bonus_rate if terms else 0)
    is_papers = terms is not None and terms.HasField("expected_sellers")
    paid = split_above(
        prices, shapley, loss.gain * served, demand, "paper" if is_papers else "default"
    )
    sellers = [
        PeriodSeller(
            name=supply.name,
            id=supply.seller,
            listing=supply.listing,
            deal=contract.deal,
            ticks=contract.ticks,
            late=contract.late,
            shapley=value,
            paid=money.to_major(amount),
            bonus=money.to_major(amount - price),
        )
        for supply, contract, value, price, amount in zip(
            map(plan.supplies.get, now.contracts), contracts, shapley, prices, paid, strict=True
        )
        if supply
    ]
    return PeriodResult(
        number=period.number,
        start=clock.iso(period.after + plan.own.step),
        end=clock.iso(period.through),
        ticks=now.ticks,
        epsilon=terms.epsilon if terms else None,
        price=money.to_major(terms.price) if terms else None,
        rounds=plan.rounds or 0,
        budget=period.budget,
        spent=money.to_major(sum(paid)),
        scored=tally.scored,
        covered=tally.covered,
        loss=loss if tally.scored else None,
        sellers=sellers,
        trace=now.trace,
    )


def _settle(home: Home, store: Store, plan: Plan, now: Now) -> None:
    """Record every debt of the period with its result, unless a run that was cut short did."""
    assert plan.period is not None
    with home.ledger.transaction():
        if history.is_period_over(home, plan.period.id):
            return
        result = summary(home, plan, now)
        for key, deal, seller in zip(now.contracts, _deals(home, now), result.sellers, strict=True):
            if deal.state is State.DELIVERED:
                supply = plan.supplies[key]
                cells = holdings.counted(store, supply, deal, seller)
                settlement = pb.Settlement(
                    outcome=pb.OUTCOME_SETTLED,
                    amount=money.to_minor(seller.paid),
                    shapley=seller.shapley,
                    ticks=seller.ticks,
                    counted=holdings.spans_of(cells.times, supply.step).fitted().edges,
                )
                rows = holdings.delivery(home, supply, deal, cells) if len(cells.times) else None
                home.deals.owe(deal, settlement, rows)
        history.record_period(home, plan.period.id, result)


def _rest_failures(plan: Plan, now: Now) -> None:
    """A seller that sent nothing in time, or did harm, sits out, for longer each time."""
    for key, contract in now.contracts.items():
        supply = plan.supplies[key]
        harmed = contract.shapley < -_HARM * math.sqrt(contract.shapley_squares)
        if harmed or (now.ticks and not contract.ticks):
            supply.rests_through = plan.periods + min(2**supply.strikes, _LONGEST_REST)
            supply.strikes += 1
        else:
            supply.strikes = 0


def _deals(home: Home, now: Now) -> list[Deal]:
    return [deal for contract in now.contracts.values() if (deal := home.deals.get(contract.deal))]
