"""An offer on the wire, and the same offer in the game."""

import hashlib

from peer import ladder
from peer.base import limits
from peer.base.errors import ProtocolError
from peer.game.negotiation.offers import Offer
from peer.v1 import market_pb2 as pb

_DAY = 86_400 * limits.MICROS_PER_SECOND


def terms_digest(terms: str) -> bytes:
    return hashlib.sha256(terms.encode()).digest() if terms else b""


def rows_on_offer(listing: pb.Listing, live: pb.LiveTerms | None) -> int:
    if live is None:
        return listing.rows
    return -((live.after - live.through) // listing.column_listing.step)


def to_wire(
    offer: Offer, bonus_rate: float, listing: pb.Listing, live: pb.LiveTerms | None = None
) -> pb.PriceOffer:
    return pb.PriceOffer(
        listing=listing.name,
        rows=rows_on_offer(listing, live),
        live=live,
        edition=listing.edition,
        terms_digest=terms_digest(listing.terms),
        epsilon=offer.epsilon,
        price=offer.price,
        bonus_rate=bonus_rate,
        max_sellers=offer.max_sellers,
        expected_sellers=offer.expected_sellers,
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
    days = (message.live.through - message.live.after) / _DAY
    if message.HasField("live") and not 0 < days <= limits.MAX_PERIOD_DAYS:
        raise ProtocolError(
            f"a live period must run forwards, for {limits.MAX_PERIOD_DAYS} days at most"
        )
    return Offer(epsilon, message.price, message.max_sellers, expected)
