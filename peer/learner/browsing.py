"""What is for sale, from the sellers' catalogs alone. It needs no data, and draws no preview."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from peer import kinds
from peer.base import clock, limits
from peer.base.calendar import Calendar
from peer.base.errors import PeerError, ProtocolError
from peer.home import membership
from peer.home.home import Home
from peer.learner.results import Lead
from peer.learner.survey import checked_listings
from peer.protocol import listings, offers
from peer.protocol.cards import Card
from peer.transport.client import ask_each
from peer.v1 import market_pb2 as pb


@dataclass(frozen=True)
class ListingRecord:
    """All its text is the seller's own."""

    seller: str
    seller_id: str
    listing: str
    description: str
    kind: str | None  # None for one that this release does not know
    rows: int
    columns: list[str]
    classes: list[str]
    dimension: int | None  # of rows that are vectors
    space: str
    first: str | None  # the times of the earliest and the latest record, if they have times
    last: str | None
    step: str | None  # such as "1 hour"
    step_seconds: float | None
    live: bool
    lead: Lead | None  # of one that is published `ahead`
    preview_epsilon: float | None  # None if it shows no preview
    for_sale: bool  # to this peer
    needs_approval: bool
    min_bonus: float
    require_firm: bool
    currency: str
    due_days: int | None
    terms: str
    terms_digest: str  # for `accept_terms`


@dataclass(frozen=True)
class Catalog:
    listings: list[ListingRecord]
    unreachable: dict[str, str]  # why, by name


def browse(home: Home, sellers: Sequence[str] = (), timeout: float = 0) -> Catalog:
    membership.refresh(home)
    cards = home.trust.sellers(sellers)

    def ask(card: Card) -> list[ListingRecord]:
        with closing(home.dial(card, timeout or limits.TIMEOUT_SECONDS)) as link:
            catalog = link.call("Describe", pb.CatalogRequest(samples=True), pb.Catalog).reply.body
        return [_record(card, listing) for listing in checked_listings(catalog)]

    found = Catalog([], {})
    for card, answer in ask_each(ask, sorted(cards, key=lambda card: card.name.casefold())):
        if isinstance(answer, PeerError):
            found.unreachable[card.name] = str(answer)
        else:
            found.listings.extend(answer)
    return found


def _record(card: Card, listing: pb.Listing) -> ListingRecord:
    kind, series, table = kinds.of(listing), listings.outline(listing), listing.table_listing
    edges = kind.span(listing).edges if kind and kind.has_times else ()
    try:
        first, last = (clock.iso(edges[0]), clock.iso(edges[-1] - 1)) if edges else (None, None)
        step = str(Calendar.parse(series.step, series.calendar)) if series.step > 0 else None
    except (OverflowError, ValueError):
        raise ProtocolError(f"{card.name} lists times or a calendar that cannot be") from None
    return ListingRecord(
        seller=card.name,
        seller_id=card.id,
        listing=listing.name,
        description=listing.description[: limits.MAX_TEXT_CHARS],
        kind=kind.name if kind else None,
        rows=listing.rows,
        columns=[
            *series.names,
            *listing.keyed_listing.names,
            *(column.name for column in table.columns),
        ],
        classes=[name for name in (*listing.row_listing.classes, *table.rows.classes) if name],
        dimension=listing.row_listing.dimension or None,
        space=listing.row_listing.space,
        first=first,
        last=last,
        step=step,
        step_seconds=series.step / limits.MICROS_PER_SECOND or None,
        live=listing.live,
        lead=Lead.of(listing),
        preview_epsilon=listing.preview_epsilon or None,
        for_sale=listing.for_sale,
        needs_approval=listing.needs_approval,
        min_bonus=listing.min_bonus if 0 <= listing.min_bonus <= 1 else 1,
        require_firm=listing.require_firm,
        currency=listing.currency,
        due_days=listing.due_days or None,
        terms=listing.terms,
        terms_digest=offers.terms_digest(listing.terms).hex()[: limits.TERMS_DIGEST_CHARS],
    )
