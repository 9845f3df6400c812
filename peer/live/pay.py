"""The end of a contract and of a period: what each seller is owed, and what is then held.

A period's debts are recorded once, together with its result and the rows that they pay for.
"""

import logging
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace

import numpy as np

from peer.base import clock, limits, money
from peer.base.errors import InputError
from peer.base.files import exclusive
from peer.base.types import Times
from peer.game.pay import split_above
from peer.game.terms import Demand
from peer.home.deals import Deal
from peer.home.holdings import Holding
from peer.home.home import LIVE_FILE, Home
from peer.kinds.columns.open_rows import delivery, unsettled
from peer.learner import held, history, recovery
from peer.learner.history import Run
from peer.learner.results import PeriodResult, PeriodSeller, Result
from peer.live.state import (
    LONGEST_PERIOD,
    LiveListing,
    OwnSeries,
    Period,
    Progress,
    Setup,
    Tally,
    Usage,
)
from peer.live.store import Store
from peer.protocol import offers
from peer.protocol.offers import outline
from peer.protocol.scopes import LEAST_KEY, NOTHING, Scope, Spans
from peer.protocol.states import State, price_for
from peer.v1 import market_pb2 as pb

log = logging.getLogger("peer")

# A seller sits out if, beyond so many standard errors, it added under this share of its price.
_SURE, _LEAST_WORTH = 3.0, 0.5
_FEWEST_SCORED = 100
_LONGEST_REST = 8
# A period whose ticks have stopped ends this long after it was due to, before its debts are late.
STALLED_SECONDS = 3_600


def lock(home: Home, market: str) -> AbstractContextManager[None]:
    """Held by whatever changes a market's state."""
    complaint = f"a daemon or another `peer update` is serving {market or 'the live market'}"
    return exclusive(home.path / f"live-{market}.lock", f"{complaint}; wait for it, or stop it")


def longest_period(listing: pb.Listing) -> int:
    return listing.longest_period or LONGEST_PERIOD


def subject(listing: pb.Listing, span: pb.LiveTerms) -> pb.PriceOffer:
    """What the offers for a period are for."""
    return offers.subject(listing, offers.period_rows(listing, span), live=span)


def taken(home: Home, sold: LiveListing) -> Spans:
    """The times of a listing that are held, paid for, or under an open deal."""
    name, listed = sold.listing.name, sold.description
    spans, published = NOTHING, Spans.of([(LEAST_KEY, listed.last_time + 1)])
    for deal in home.deals.all("learner", sold.seller):
        offer = deal.contract.offer
        if offer.listing != name:
            continue
        if deal.is_open:
            scope = Scope.of(offer).spans
            spans |= scope if deal.is_live else scope & published
        elif deal.is_live and deal.state is State.SETTLED:
            spans |= Scope.paid_for(offer, deal.settlement).spans
    if holding := held.of(home, sold.seller, name):
        spans |= _spans(holding.records()[0], listed.step)
    return spans


def untaken_after(home: Home, own: OwnSeries, sold: LiveListing, after: int, through: int) -> int:
    """Where a contract for these times must start, to follow all of them that are `taken`."""
    found = taken(home, sold) & Spans.of([(after + 1, through + 1)])
    return found.edges[-1] - 1 + sold.timetable(own).slack if found else after


def _spans(times: Times, step: int) -> Spans:
    """A range for each run of rising times with no step missing."""
    runs = np.split(times, np.flatnonzero(2 * np.diff(times) >= 3 * step) + 1)
    return Spans.of((run[0], run[-1] + 1) for run in runs if len(run))


def later_holdings(
    home: Home, run: Run, result: Result, store: Store | None = None
) -> dict[str, Holding]:
    """Those that have grown since a purchase, with the rows that open contracts have brought.

    A market passes its `store`, which alone sees the rows of the tick that it has yet to commit.
    """
    found = history.grown_since(home, run, result)
    names = {(seller.id, seller.listing): seller.name for seller in result.sellers}
    for listed, open_rows in (store.unsettled(home) if store else unsettled(home)).items():
        if listed in names:
            had = found.get(names[listed]) or home.holdings.of(*listed)
            found[names[listed]] = had + open_rows if had else open_rows
    return found


def settle(home: Home, store: Store, deal: Deal, usage: Usage, bonus: int = 0) -> None:
    """Owe the price of the rows that came, and hold them."""
    ticks = _ticks(store, deal, usage)
    amount = price_for(deal.contract, ticks) + bonus
    owed = pb.Settlement(outcome=pb.OUTCOME_SETTLED, amount=amount, ticks=ticks)
    if rows := store.rows(deal.id):
        owed.counted[:] = _spans(rows[1].times, outline(rows[0]).step).fitted().edges
    home.deals.owe(deal, owed, delivery(deal, *rows) if rows else None)


def deals_of(home: Home, period: Period, usage: Usage) -> list[Deal]:
    """A listing's contracts that a period pays for. Another model's period may lend it one."""
    deals = map(home.deals.get, [*usage.earlier, usage.deal])
    return [deal for deal in deals if deal and deal.purchase == period.id]


def summary(home: Home, store: Store, setup: Setup, progress: Progress) -> PeriodResult:
    """The period so far, with the pay that would be owed if it ended now."""
    period, tally = setup.period, progress.tally
    assert period is not None
    sellers, prices, weights, signed = [], [], [], list[pb.PriceOffer]()
    for key, usage in progress.contracts.items():
        deals, sold = deals_of(home, period, usage), setup.listings[key]
        ticks = [_ticks(store, deal, usage) for deal in deals]
        prices.append(sum(map(price_for, (deal.contract for deal in deals), ticks)))
        signed += [deal.contract.offer for deal in deals]
        shapley, error = usage.share(tally.alone)
        # A contract that starts late follows rows that were held, and those earn no second bonus.
        share = min(sum(deal.duration for deal in deals) / period.length, 1)
        is_payable = bool(deals) and deals[-1].state is State.DELIVERED and ticks[-1] > 0
        weights.append(max(shapley, 0) * share * is_payable)
        sellers.append(
            PeriodSeller(
                name=sold.name,
                id=sold.seller,
                listing=sold.listing.name,
                deal=deals[-1].id if deals else "",
                ticks=sum(ticks),
                late=usage.late,
                shapley=shapley,
                shapley_error=error,
                paid=0,
                bonus=0,
            )
        )
    loss = tally.loss(setup.own.metric)
    sure = (
        (min(loss.gain, sum(weights)) - loss.gain_error) * loss.is_clear * _served(setup, progress)
    )
    budget = max(min(money.to_minor(period.budget), sum(prices) + home.deals.room()), sum(prices))
    rate = max((offer.bonus_rate for offer in signed), default=0)
    is_papers = any(offer.HasField("expected_sellers") for offer in signed)
    demand = Demand(money.to_minor(period.value), budget, bonus=rate)
    paid = split_above(prices, weights, sure, demand, "paper" if is_papers else "default")
    return PeriodResult(
        number=period.number,
        model=setup.model or None,
        purchase=setup.purchase or None,
        start=clock.iso(setup.own.shift(period.after, 1)),
        end=clock.iso(period.through),
        ticks=progress.ticks,
        epsilon=signed[0].epsilon if signed else None,
        price=money.to_major(signed[0].price) if signed else None,
        rounds=setup.rounds or 0,
        value=round(period.value * _served(setup, progress), 2),
        budget=max(period.budget, money.to_major(sum(prices))),
        spent=money.to_major(sum(paid)),
        scored=tally.scored,
        covered=tally.covered,
        loss=loss if tally.scored else None,
        sellers=[
            part.model_copy(
                update={"paid": money.to_major(amount), "bonus": money.to_major(amount - price)}
            )
            for part, price, amount in zip(sellers, prices, paid, strict=True)
        ],
        trace=progress.trace,
    )


def _served(setup: Setup, progress: Progress) -> float:
    """The share of the period that had timely forecasts."""
    assert setup.period is not None
    after = setup.period.after
    return min((setup.own.shift(after, progress.ticks) - after) / setup.period.length, 1)


def _ticks(store: Store, deal: Deal, usage: Usage) -> int:
    if not deal.is_open:
        return deal.settlement.ticks
    rows = store.rows(deal.id)  # another model's update may have added to them
    return max(usage.ticks, len(rows[1].times) if rows else 0)


def end_period(home: Home, store: Store, setup: Setup, progress: Progress) -> None:
    """Settle the period, unless a run that was cut short did, and leave the market with none."""
    assert setup.period is not None
    with home.ledger.transaction():
        result = summary(home, store, setup, progress)
        parts = list(zip(progress.contracts.items(), result.sellers, strict=True))
        if not history.is_period_over(home, setup.period.id):
            # Those with no bonus go first: what they leave of `monthly_budget` was counted on.
            for (_, usage), part in sorted(parts, key=lambda pair: pair[1].bonus):
                if (deal := home.deals.get(part.deal)) and deal.state is State.DELIVERED:
                    settle(home, store, deal, usage, money.to_minor(part.bonus))
            history.record_period(home, setup.period.id, result)
    for (key, usage), part in parts:
        setup.listings[key] = _judged(setup.listings[key], part, result)
        if usage.late > usage.ticks:
            log.warning(
                "most values of %s missed their deadlines; if it is running, raise `deadline`, "
                "or have it declare a `delay`",
                part.name,
            )
    for deal in filter(None, map(home.deals.get, store.deals())):
        if not deal.is_open:  # its rows are in the holdings now
            store.forget_rows(deal.id)
    setup.period, setup.rounds = None, None
    progress.contracts, progress.ticks, progress.trace = {}, 0, []
    progress.tally, progress.traced = Tally(), Tally()


def _judged(sold: LiveListing, part: PeriodSeller, period: PeriodResult) -> LiveListing:
    """A seller that sent nothing in time, or plainly did not pay, sits out for longer each time."""
    most = part.shapley + _SURE * part.shapley_error
    is_judged = period.scored >= _FEWEST_SCORED or most < 0
    is_dear = is_judged and most * period.value < _LEAST_WORTH * (part.paid - part.bonus)
    if is_dear or (period.ticks and not part.ticks):
        rest = min(2**sold.strikes, _LONGEST_REST)
        return replace(sold, rests_through=period.number + rest, strikes=sold.strikes + 1)
    return replace(sold, strikes=0)


def is_stalled(setup: Setup) -> bool:
    late = clock.now() - setup.period.began_at - setup.period.length if setup.period else 0
    return late > STALLED_SECONDS * limits.MICROS_PER_SECOND


def end_idle_periods(home: Home, store: Store, is_ended: Callable[[Setup], bool]) -> None:
    """End some of the periods that nothing is running."""
    for setup in store.setups():
        if setup.period and is_ended(setup):
            with ExitStack() as stack:
                try:
                    stack.enter_context(lock(home, setup.model))
                except InputError:
                    continue
                stored = store.load(setup.model)
                if stored and stored[0].period and stored[0].period.id == setup.period.id:
                    end_period(home, store, *stored)
                    store.save(setup.model, stored[1], stored[0])


def close_past_deals(home: Home, store: Store, sparing: Collection[str] = ()) -> dict[str, str]:
    """Have the deals of ended periods countersigned or lapsed. Return the rest, each with why."""
    deals = [d for d in home.deals.outstanding("learner") if d.is_live and not d.is_closed]
    running = {setup.period.id for setup in store.setups() if setup.period} if deals else set()
    past = [d for d in deals if d.id not in sparing and not (d.is_open and d.purchase in running)]
    return recovery.close_all(home, past)


def wind_up(home: Home, *, early: Collection[str] | None = ()) -> None:
    """End the idle periods that have stalled, and those of these markets, or with None, of all."""
    has_deals = any(d.is_live and not d.is_closed for d in home.deals.outstanding("learner"))
    if has_deals or (home.path / LIVE_FILE).exists():
        recovery.after_restore(home)  # its sellers may know of settlements that it has lost
        with closing(Store(home.path)) as store:
            end_idle_periods(
                home, store, lambda s: early is None or s.model in early or is_stalled(s)
            )
            if early is None or early:  # a period whose state is lost is then paid in full
                close_past_deals(home, store)
