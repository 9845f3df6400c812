"""An offer on the wire, and the same offer in the game."""

import hashlib

from peer import ladder, limits
from peer.errors import ProtocolError
from peer.game.offers import Offer
from peer.v1 import market_pb2 as pb


def terms_digest(terms: str) -> bytes:
    return hashlib.sha256(terms.encode()).digest() if terms else b""


def to_wire(offer: Offer, bonus_rate: float, listing: pb.Listing) -> pb.PriceOffer:
    return pb.PriceOffer(
        listing=listing.name,
        rows=listing.rows,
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
    return Offer(epsilon, message.price, message.max_sellers, expected)
