"""Listings and offers on the wire, and the same offer in the game."""

import hashlib

from peer import ladder
from peer.base import limits
from peer.base.errors import ProtocolError
from peer.game.offers import Offer
from peer.protocol.scopes import Scope, Spans
from peer.v1 import columns_pb2
from peer.v1 import market_pb2 as pb

# A listing of columns comes in either of two arms of `Listing.kind`.
COLUMN_ARMS = ("column_listing", "coded_listing")


def holds_columns(listing: pb.Listing) -> bool:
    return listing.WhichOneof("kind") in COLUMN_ARMS


def is_ahead(listing: pb.Listing) -> bool:
    """Whether its seller says that its rows are published before their times."""
    return bool(outline(listing).ahead or outline(listing).gate)


def outline(listing: pb.Listing) -> columns_pb2.ColumnListing:
    """It is empty for a listing of another kind."""
    return listing.coded_listing if listing.HasField("coded_listing") else listing.column_listing


def terms_digest(terms: str) -> bytes:
    return hashlib.sha256(terms.encode()).digest() if terms else b""


def period_rows(listing: pb.Listing, live: pb.LiveTerms) -> int:
    return -((live.after - live.through) // outline(listing).step)


def subject(
    listing: pb.Listing, rows: int, *, scope: Scope | None = None, live: pb.LiveTerms | None = None
) -> pb.PriceOffer:
    """What offers are for, with no terms yet."""
    return pb.PriceOffer(
        listing=listing.name,
        rows=rows,
        scope=scope.to_wire() if scope else None,
        live=live,
        edition=listing.edition,
        terms_digest=terms_digest(listing.terms),
        currency=listing.currency,
        due_days=listing.due_days,
    )


def to_wire(offer: Offer, bonus_rate: float, subject: pb.PriceOffer) -> pb.PriceOffer:
    message = pb.PriceOffer(
        epsilon=offer.epsilon,
        price=offer.price,
        bonus_rate=bonus_rate,
        max_sellers=offer.max_sellers,
        expected_sellers=offer.expected_sellers,
    )
    message.MergeFrom(subject)
    return message


def part_of(
    whole: pb.PriceOffer, spans: Spans, epsilon: float, rows: int, price: int
) -> pb.PriceOffer:
    part = pb.PriceOffer()
    part.CopyFrom(whole)
    part.scope.edges[:] = spans.edges
    part.epsilon, part.rows, part.price = epsilon, rows, price
    return part


def is_part(part: pb.PriceOffer, whole: pb.PriceOffer) -> bool:
    """Whether a contract may take these terms from an accepted offer, its price aside."""
    if not whole.HasField("scope"):
        return part == whole
    spans = Scope.of(part).spans
    return (
        part == part_of(whole, spans, part.epsilon, part.rows, part.price)
        and not spans - Scope.of(whole).spans
        and from_wire(part).epsilon <= from_wire(whole).epsilon
    )


def from_wire(message: pb.PriceOffer) -> Offer:
    epsilon = ladder.as_rung(message.epsilon)
    expected = message.expected_sellers if message.HasField("expected_sellers") else None
    if epsilon is None:
        raise ProtocolError(f"the offer's epsilon, {message.epsilon}, is not a rung of the ladder")
    if not 0 <= message.price <= limits.MAX_MONEY_MINOR:
        raise ProtocolError(f"the offer's price must be from 0 to {limits.MAX_MONEY_MINOR}")
    if not 0 <= message.bonus_rate <= 1:
        raise ProtocolError("the offer's bonus_rate must be from 0 to 1")
    if message.max_sellers < 1 or not 0 <= (expected or 0) <= message.max_sellers:
        raise ProtocolError("the offer needs max_sellers ≥ 1, and no more expected_sellers")
    days = (message.live.through - message.live.after) / limits.MICROS_PER_DAY
    if message.HasField("live") and not 0 < days <= limits.MAX_PERIOD_DAYS:
        raise ProtocolError(
            f"a live period must run forwards, for {limits.MAX_PERIOD_DAYS} days at most"
        )
    if message.HasField("live") and message.HasField("scope"):
        raise ProtocolError("an offer has a live period or a scope, not both")
    return Offer(epsilon, message.price, message.max_sellers, expected)
