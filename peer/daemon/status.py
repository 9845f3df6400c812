"""A peer at a glance, in either role. It is read from the home, so no daemon need be running."""

from contextlib import closing
from dataclasses import dataclass

from peer.base import clock, money
from peer.base.errors import PeerError
from peer.daemon.serve import link_to_own
from peer.home import statement
from peer.home.home import Home
from peer.home.statement import DealRecord
from peer.learner import history
from peer.learner.lot import at_once
from peer.learner.results import LiveResult, PeriodResult
from peer.live import feed
from peer.live.market import totals
from peer.protocol.cards import Card
from peer.seller.shelf import Item, Shelf
from peer.v1 import market_pb2 as pb
from peer.valuation.loss import Loss

_TIMEOUT_SECONDS = 2
_PERIODS_SHOWN = 5


@dataclass(frozen=True)
class PeerStatus:
    name: str
    id: str
    answers: bool | None  # None for a peer that has no address
    owed_to_it: float
    owed_by_it: float


@dataclass(frozen=True)
class ListingStatus:
    name: str
    rows: int
    epsilon: float
    live: bool
    newest: str | None  # the time of a series' last row
    fault: str | None  # why a live listing takes no rows from its file


@dataclass(frozen=True)
class Status:
    """Money is in major units, and counts settled deals."""

    name: str
    is_serving: bool | None  # None for a home that has no address
    earned: float
    spent: float
    peers: list[PeerStatus]
    listings: list[ListingStatus]
    contracts: list[DealRecord]  # those that are still open
    loss: Loss | None  # of the live market, or else of the latest purchase
    live: LiveResult | None  # totals over all periods, of which only the latest are listed
    period: PeriodResult | None  # the one under way, as if it ended now


def status(home: Home) -> Status:
    deals, cards = home.deals.all(), home.trust.cards()
    is_serving, *answers = at_once(lambda card: _answers(home, card), [None, *cards])

    def total(role: str, peer: str | None = None) -> float:
        own = (d for d in deals if d.role == role and peer in (None, d.peer))
        return money.to_major(sum(deal.settlement.amount for deal in own))

    period = totals.under_way(home)
    periods = [*history.periods(home), *([period] if period else [])]
    live = totals.totals(periods) if periods else None
    bought = history.find(home, None)[1] if history.finished(home) else None
    return Status(
        name=home.settings.name,
        is_serving=is_serving,
        earned=total("seller"),
        spent=total("learner"),
        peers=[
            PeerStatus(card.name, card.id, up, total("learner", card.id), total("seller", card.id))
            for card, up in zip(cards, answers, strict=True)
        ],
        listings=[_listing(home, item) for item in Shelf(home).items().values()],
        contracts=[statement.record(home, deal) for deal in deals if not deal.is_closed],
        loss=(live and live.loss) or (bought and bought.loss) or None,
        live=live and live.model_copy(update={"periods": live.periods[-_PERIODS_SHOWN:]}),
        period=period,
    )


def _listing(home: Home, item: Item) -> ListingStatus:
    listing = item.listing
    newest = clock.iso(item.kind.span(listing).edges[-1] - 1) if item.kind.has_times else None
    fault = feed.fault(home, item) if listing.live else None
    return ListingStatus(listing.name, listing.rows, item.type.cap, listing.live, newest, fault)


def _answers(home: Home, card: Card | None) -> bool | None:
    """Whether a peer answers a signed call. No card stands for this home's own daemon."""
    if not (card.address if card else home.settings.listen or home.settings.address):
        return None
    try:
        link = home.dial(card, _TIMEOUT_SECONDS) if card else link_to_own(home, _TIMEOUT_SECONDS)
        with closing(link):
            link.send("Describe", link.sign(pb.CatalogRequest()), pb.Catalog)
    except PeerError:
        return False
    return True
