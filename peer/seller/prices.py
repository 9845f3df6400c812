"""What helps a seller to choose its price: what its settings guarantee, and what it was offered."""

from dataclasses import dataclass

from peer import ladder
from peer.base import clock, money
from peer.game.negotiation.offers import Portion, SellerType, least_price
from peer.home.events import Answered
from peer.home.home import Home
from peer.home.settings import SellerSettings
from peer.v1 import envelope_pb2
from peer.v1 import market_pb2 as pb

_RECENT_OFFERS = 10_000


def seller_type(settings: SellerSettings, cap: float) -> SellerType:
    return SellerType(
        cap, settings.cost, settings.leakage, settings.min_price, settings.gamma, settings.psi
    )


def guaranteed(settings: SellerSettings, cap: float, rows: int) -> str:
    """A line for the summary of a publication that brings a listing to so many rows."""
    terms = seller_type(settings, cap)
    least = {rung: least_price(terms, 1, Portion(rows * rung)) for rung in ladder.rungs_up_to(cap)}
    prices = (f"{money.to_major(p):,.2f} at ε = {ladder.label(rung)}" for rung, p in least.items())
    bonus = (
        f"It adds a bonus of at least {settings.min_bonus:.0%} of the surplus that it pledges"
        if settings.min_bonus
        else "It may add a bonus, and `min_bonus` makes it"
    )
    risk = (
        "only a sample"
        if settings.require_firm
        else "a whole purchase, unless you set `require_firm`"
    )
    return (
        f"for all {rows:,} rows, from each learner: {', '.join(prices)}. {bonus}. "
        f"On its own word, it can dispute {risk}"
    )


@dataclass(frozen=True)
class OfferTally:
    """One learner's recent offers for one listing. Rates are in the unit of `cost`."""

    peer: str
    listing: str
    received: int
    declined: int
    best_declined: float | None  # of those within the cap
    best_accepted: float | None
    latest: str


def offer_tallies(home: Home) -> list[OfferTally]:
    ledger = home.ledger
    recent = Answered.read(ledger, after=ledger.latest(Answered.name) - _RECENT_OFFERS)
    groups: dict[tuple[str, str], list[tuple[Answered, pb.PriceOffer]]] = {}
    for answer in recent:
        offer = pb.PriceOffer.FromString(envelope_pb2.Signed.FromString(answer.entry.evidence).body)
        groups.setdefault((answer.entry.peer, offer.listing), []).append((answer, offer))
    caps = {listing.name: listing.top_rung for listing in home.settings.seller}

    def best(offers: list[tuple[Answered, pb.PriceOffer]], accepted: bool) -> float | None:
        rates = [
            round(
                1000 * money.to_major(offer.price) / (answer.new or offer.rows * offer.epsilon), 4
            )
            for answer, offer in offers
            if answer.accepted == accepted and offer.epsilon <= caps.get(offer.listing, 0) + 1e-9
        ]
        return max(rates, default=None)

    return [
        OfferTally(
            peer=home.name_of(peer),
            listing=listing,
            received=len(offers),
            declined=sum(not answer.accepted for answer, _ in offers),
            best_declined=best(offers, accepted=False),
            best_accepted=best(offers, accepted=True),
            latest=clock.iso(offers[-1][0].entry.at),
        )
        for (peer, listing), offers in groups.items()
    ]
