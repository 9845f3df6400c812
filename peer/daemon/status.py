"""How a peer stands and what blocks it, as `peer status`, `peer health` and the metrics tell it.

It is read from the home, so no daemon need be running.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

from peer.base import clock, limits, money, text
from peer.base.errors import PeerError
from peer.home import accounts, membership, obstacles, reconciling
from peer.home.accounts import DealRecord
from peer.home.events import PeriodEnded, Purchased
from peer.home.home import LIVE_FILE, Home
from peer.home.membership import RosterRecord
from peer.home.obstacles import FeedAge, Obstacle
from peer.protocol.cards import Card
from peer.protocol.offers import outline
from peer.seller.prices import OfferTally, offer_tallies
from peer.transport.client import UnservedError, ask_each
from peer.v1 import accounts_pb2
from peer.v1 import market_pb2 as pb

# These load NumPy, which the status of a peer that neither sells nor subscribes can do without.
if TYPE_CHECKING:
    from peer.learner.results import LiveResult, PeriodResult
    from peer.live.state import State
    from peer.live.totals import SubscriptionStatus
    from peer.models.loss import Loss
    from peer.seller.shelf import Item

_TIMEOUT_SECONDS = 2
_PERIODS_SHOWN = 5
_BLOCKS_A_PEER = 8
_DRAWS_READ = 8  # enough to span the wait between two batches that each came in pieces


@dataclass(frozen=True)
class PeerStatus:
    name: str
    id: str
    answers: bool | None  # None for a peer that has no address
    fault: str | None  # why it does not
    owed_to_it: float  # settled, and not yet paid
    owed_by_it: float


@dataclass(frozen=True)
class ListingStatus:
    name: str
    rows: int
    epsilon: float
    price: float  # the least, for one unit at the cap
    unit: str  # "30 days" or "the whole table"
    live: bool
    newest: str | None  # the time of a series' last row
    fault: str | None  # why a live listing takes no rows from its file


@dataclass(frozen=True)
class Status:
    """Money is in major units, and counts the settled deals that are in no other currency."""

    name: str
    is_serving: bool | None  # None for a home that has no address
    currency: str
    earned: float
    spent: float
    peers: list[PeerStatus]
    blocks: list[Obstacle]
    rosters: list[RosterRecord]
    listings: list[ListingStatus]
    offers: list[OfferTally]
    contracts: list[DealRecord]  # those that are still open
    overdue: list[DealRecord]  # the settled deals that are unpaid past their due date
    loss: Loss | None  # of the live market, or else of the latest purchase
    live: LiveResult | None  # totals over all periods, of which only the latest are listed
    period: PeriodResult | None  # the one under way, as if it ended now
    subscriptions: list[SubscriptionStatus]


def status(home: Home) -> Status:
    deals, settings = home.deals.all(), home.settings
    own, cards = home.card(), home.trust.cards()
    asked = [own] * bool(settings.listen or settings.address) + [c for c in cards if c.address]
    heard = {card.id: answer for card, answer in ask_each(lambda c: _ask(home, c), asked)}
    answers = {peer: not isinstance(answer, PeerError) for peer, answer in heard.items()}
    amounts, unpaid = Counter[str](), Counter[tuple[str, str]]()
    counted = [deal for deal in deals if deal.contract.offer.currency in ("", settings.currency)]
    for deal in counted:
        amounts[deal.role] += deal.settlement.amount
        unpaid[deal.role, deal.peer] += deal.unpaid
    overdue = [accounts.record(home, deal) for deal in deals if deal.is_in_arrears(clock.now())]
    listings, unserved = _selling(home) if settings.seller else ([], [])
    found = [*obstacles.own(home), *unserved, *_of_markets(home)]
    if isinstance(daemon := heard.get(own.id), list):
        found += [fault for fault in daemon if fault.cause not in {x.cause for x in found}]
    elif daemon and (settings.seller or settings.live):
        found.append(Obstacle("", f"the daemon does not answer: {daemon}", "run `peer serve`"))
    bound = {deal.peer for deal in deals if not deal.is_closed}
    for card in cards:
        told = heard.get(card.id)
        found += [*obstacles.against(home, card), *(told if isinstance(told, list) else ())]
        if isinstance(told, PeerError) and card.id in bound:
            cause = f"{card.name} has an open deal with this peer, and does not answer"
            found.append(Obstacle(card.name, cause, "ask its operator, or `peer settle --give-up`"))
    blocked = {obstacle.peer for obstacle in found}
    found += _of_debts(home, [deal for deal in overdue if deal.peer not in blocked])
    loss, live, period, subscriptions = _learning(home)
    found += _of_lateness(live.periods[-2:] if live else [])
    return Status(
        name=settings.name,
        is_serving=answers.get(own.id),
        currency=settings.currency,
        earned=money.to_major(amounts["seller"]),
        spent=money.to_major(amounts["learner"]),
        peers=[
            PeerStatus(
                card.name,
                card.id,
                answers.get(card.id),
                str(heard[card.id]) if answers.get(card.id) is False else None,
                money.to_major(unpaid["learner", card.id]),
                money.to_major(unpaid["seller", card.id]),
            )
            for card in cards
        ],
        blocks=found,
        rosters=membership.records(home),
        overdue=overdue,
        listings=listings,
        offers=offer_tallies(home),
        contracts=[accounts.record(home, deal) for deal in deals if not deal.is_closed],
        loss=loss,
        live=live,
        period=period,
        subscriptions=subscriptions,
    )


def _selling(home: Home) -> tuple[list[ListingStatus], list[Obstacle]]:
    """This loads NumPy, which a learner need not wait for."""
    from peer.seller import controls
    from peer.seller.shelf import Shelf

    items = {} if controls.is_paused(home) else Shelf(home).items()
    listings = {name: _listing(home, item) for name, item in items.items()}
    found = list(of_listings(home, items, lambda item: listings[item.listing.name].fault))
    streams = (deal for deal in home.deals.outstanding("seller") if deal.is_live and deal.is_open)
    subscribed = {deal.contract.offer.listing for deal in streams}
    for name, item in items.items():
        age = listing_age(home, item) if item.consent or name in subscribed else None
        if age and age.has_stopped:
            cause = f"{age.name} has gained no row since {clock.iso(age.last)}"
            remedy = "set live = false" if item.consent else "tell its subscribers"
            found.append(Obstacle("", cause, f"check what feeds it, or {remedy}"))
    return list(listings.values()), found


def _learning(
    home: Home,
) -> tuple[Loss | None, LiveResult | None, PeriodResult | None, list[SubscriptionStatus]]:
    """Each part is imported only for a home that has it, since the models take a while to load."""
    live = period = bought = None
    subscriptions = []
    if home.ledger.latest(Purchased.name):
        from peer.learner import history

        bought = history.find(home, None)[1]
    if home.ledger.latest(PeriodEnded.name) or (home.path / LIVE_FILE).exists():
        from peer.live import totals

        ended, under_way = totals.periods(home)
        subscriptions = totals.subscriptions(home, ended, under_way)
        period = next((each for each in under_way if not each.model), None)
        if periods := [each for each in (*ended, *under_way) if not each.model]:
            live = totals.totals(periods)
            live = live.model_copy(update={"periods": live.periods[-_PERIODS_SHOWN:]})
    return (live and live.loss) or (bought and bought.loss) or None, live, period, subscriptions


def _listing(home: Home, item: Item) -> ListingStatus:
    listing = item.listing
    newest = clock.iso(item.kind.span(listing).edges[-1] - 1) if item.kind.has_times else None
    fault = None
    if is_live := bool(item.consent):
        from peer.live import feed

        fault = feed.fault(home, item)
    tariff = item.tariff
    price = round(tariff.price, 2)
    return ListingStatus(
        listing.name, listing.rows, tariff.cap, price, tariff.unit, is_live, newest, fault
    )


def of_listings(
    home: Home, items: Mapping[str, Item], fault: Callable[[Item], str | None]
) -> Iterator[Obstacle]:
    """What is listed and not served. `fault` says why a live listing's file gives no rows."""
    from peer.seller import controls

    if home.settings.seller and controls.is_paused(home):
        cause = "this home was restored, and serves nothing: it has lost your later decisions"
        remedy = "repeat any later `untrust` or `withdraw`, then run `peer resume`"
        yield Obstacle("", cause, remedy)
        return
    for settings in home.settings.seller:
        if (item := items.get(settings.name)) is None:
            cause = f"{settings.name} is not served: it has no draw, or was withdrawn"
            yield Obstacle("", cause, "run `peer publish`, or remove its table from peer.toml")
        elif settings.live and not item.consent:
            cause = f"{settings.name} is not live: its file is new, or this home was restored"
            yield Obstacle("", cause, "agree to live draws with `peer publish`")
        elif item.consent and (why := fault(item)):
            cause = f"{settings.name} takes no new rows from its file: {why}"
            yield Obstacle("", cause, "mend the file, or set live = false")


def listing_age(home: Home, item: Item) -> FeedAge | None:
    """None for a table, and for a series that has never grown and is not live."""
    from peer.seller import live_draws

    drawn = live_draws.latest(home.ledger, item.listing.name, _DRAWS_READ)
    if not item.kind.has_times or not (item.consent or drawn[1:]):
        return None
    waits = [outline(item.listing).step, *(later - at for at, later in pairwise(drawn))]
    if not item.consent or len(drawn) < _DRAWS_READ:  # its rows may well come once a day
        waits.append(limits.MICROS_PER_DAY)
    return FeedAge(item.listing.name, drawn[-1], max(waits))


def markets(home: Home) -> list[State]:
    """The subscriptions, and any live market, that have a period under way."""
    if not (home.path / LIVE_FILE).exists():
        return []
    from peer.live.store import Store

    with closing(Store(home.path)) as store:
        return [(setup, progress) for setup, progress in store.states() if setup.period]


def _of_markets(home: Home) -> Iterator[Obstacle]:
    for setup, progress in markets(home):
        if (age := progress.age(setup)).has_stopped:
            cause = f"{age.name} has taken no new row since {clock.iso(age.last)}"
            yield Obstacle("", cause, "check its file and its timer, or `peer settle --give-up`")
        for name, why in progress.gaps.items():
            cause = f"the latest forecasts of {age.name} lack {name} ({why})"
            yield Obstacle(name, cause, "`peer update` says more")


def _of_debts(home: Home, overdue: list[DealRecord]) -> Iterator[Obstacle]:
    """A seller that has never signed a payment keeps its accounts elsewhere."""
    own, signers = home.identity.id, home.deals.payment_signers()
    late = Counter(
        deal.peer for deal in overdue if (own if deal.role == "seller" else deal.peer_id) in signers
    )
    for name, count in late.items():
        cause = f"the account with {name} has {text.counted(count, 'deal')} past the due date"
        yield Obstacle(name, cause, "the learner pays, and the seller runs `peer paid`")


def _of_lateness(periods: list[PeriodResult]) -> Iterator[Obstacle]:
    for name, part in {part.name: part for period in periods for part in period.sellers}.items():
        if part.late > max(part.ticks, 1):
            cause = (
                f"{part.late:,} of {name}'s latest {part.late + part.ticks:,} rows came too late"
            )
            yield Obstacle(name, cause, f"raise `deadline`, or have {name} declare a `delay`")


def _ask(home: Home, card: Card) -> list[Obstacle]:
    """What a peer holds against this one, or why its own daemon is not ready.

    It raises unless that answers a signed call.
    """
    is_own = card.id == home.identity.id
    dial = home.dial_own if is_own else partial(home.dial, card)
    with closing(dial(_TIMEOUT_SECONDS, reconciling.SERVICE)) as link, suppress(UnservedError):
        request = link.sign(accounts_pb2.StandingRequest())
        standing = link.send("Explain", request, accounts_pb2.Standing).body
        name, says = ("", "") if is_own else (card.name, f"{card.name} says: ")
        told = [
            Obstacle(name, says + text.plain(each.cause), text.plain(each.remedy))
            for each in standing.obstacles[:_BLOCKS_A_PEER]
        ]
        mismatch = obstacles.currencies(home.settings.currency, card.name, standing.currency[:3])
        return [*told, mismatch] if mismatch else told
    with closing(dial(_TIMEOUT_SECONDS)) as link:
        link.send("Describe", link.sign(pb.CatalogRequest()), pb.Catalog)
    return []
