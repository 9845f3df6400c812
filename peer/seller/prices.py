"""A seller's price, and the offers that it got, in the unit that it would put on an invoice.

The unit is 30 days of a series, or a whole table, at the cap. The game prices rows times ε, so a
`price` becomes the `cost` at which one unit, sold to a learner with no other seller, comes to it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from peer import kinds, ladder
from peer.base import clock, limits, money
from peer.base.errors import InputError
from peer.game.offers import SellerType
from peer.home.events import Answered
from peer.home.home import Home
from peer.home.settings import SellerSettings
from peer.v1 import envelope_pb2
from peer.v1 import market_pb2 as pb

if TYPE_CHECKING:  # `peer status` of a learner loads no NumPy
    from peer.base.types import Times
    from peer.home.draws import StoredBlock

_RECENT_OFFERS = 10_000
_MOST_WINDOWS = 1_000
# Least prices round up, so the last digit of a float would otherwise add a hundredth.
_JUST_UNDER = 1 - 1e-12


def rows_in_30_days(times: Times) -> float:
    """At the pace of a series' median four weeks, which has its weekends but not its outages."""
    stride = len(times) // _MOST_WINDOWS + 1
    ends = times[::stride] + 28 * limits.MICROS_PER_DAY
    counts = times.searchsorted(ends) - times.searchsorted(times[::stride])
    whole = sorted(counts[ends <= times[-1]].tolist())
    rows = whole[len(whole) // 2] if whole else len(times) - 1
    spans = sorted((times[rows::stride] - times[:-rows:stride]).tolist())
    return float(rows * 30 * limits.MICROS_PER_DAY / spans[len(spans) // 2])


@dataclass(frozen=True)
class Tariff:
    """What a listing charges. Money is in major units."""

    settings: SellerSettings
    cap: float
    rows: float  # in one unit

    @classmethod
    def of(cls, settings: SellerSettings, drawn: Sequence[StoredBlock]) -> Tariff:
        """A series keeps the pace of its first draw, so that growing never changes its rate."""
        first = drawn[0]
        is_series = kinds.named(first.drew.reading["kind"]).has_times
        rows = rows_in_30_days(first["times"]) if is_series else drawn[-1].drew.records
        return cls(settings, min(settings.top_rung, first.drew.epsilon), rows)

    @property
    def unit(self) -> str:
        return "30 days" if kinds.named(self.settings.kind_name).has_times else "the whole table"

    @property
    def seller_type(self) -> SellerType:
        own, cost = self.settings, self.settings.cost
        if own.price is not None:
            rate = own.price / self.in_unit(1) * _JUST_UNDER
            cost = max(rate * own.gamma - own.leakage * math.log(2), 0) / own.psi
        return SellerType(self.cap, cost, own.leakage, own.min_price, own.gamma, own.psi)

    @property
    def price(self) -> float:
        """The least for one unit at the cap, `min_price` aside."""
        terms = self.seller_type
        return self.in_unit((terms.psi * terms.cost + terms.leakage * math.log(2)) / terms.gamma)

    def check(self) -> None:
        if self.settings.price is not None and round(self.price - self.settings.price, 2) > 0:
            raise InputError(
                f"`leakage` alone comes to {self.price:,.2f} for {self.unit}, which is over "
                "`price`; lower one or raise the other"
            )

    def in_unit(self, rate: float) -> float:
        """What one unit at the cap comes to, at a rate for 1,000 rows and one unit of ε."""
        return rate * self.rows / 1000 * self.cap

    def summary(self, rows: int) -> str:
        """For a publication that brings the listing to so many rows."""
        own, cap = self.settings, ladder.label(self.cap)
        sentences = [f"{self.price:,.2f} for {self.unit} at ε = {cap}, from each learner"]
        if kinds.named(own.kind_name).has_times:
            sentences.append(
                f"30 days are {round(self.rows, 1):,.10g} rows, so all {rows:,} come to "
                f"{self.price * rows / self.rows:,.2f}"
            )
        sentences.append("A lower ε costs less in proportion")
        if own.min_price:
            sentences.append(f"A first purchase pays at least {own.min_price:,.2f}")
        if own.leakage:
            sentences.append("`leakage` adds to it for a learner that has other sellers")
        if own.price is None:
            sentences.append(f"It follows from cost = {own.cost:g}; set `price` to state it")
        return ". ".join([*sentences, "Only the price is binding: a bonus is the learner's choice"])


@dataclass(frozen=True)
class OfferTally:
    """One learner's recent offers for one listing. The best are of those within the cap."""

    peer: str
    listing: str
    received: int
    declined: int
    unit: str  # "30 days" or "the whole table"
    best_declined_price: float | None  # for one unit at the cap, as `price` is
    best_accepted_price: float | None
    best_declined: float | None  # the same two, in the unit of `cost`
    best_accepted: float | None
    latest: str


def offer_tallies(home: Home) -> list[OfferTally]:
    """For the listings that are in peer.toml."""
    ledger, listed = home.ledger, {listing.name: listing for listing in home.settings.seller}
    recent = Answered.read(ledger, after=ledger.latest(Answered.name) - _RECENT_OFFERS)
    groups: dict[tuple[str, str], list[tuple[Answered, pb.PriceOffer]]] = {}
    for answer in recent:
        offer = pb.PriceOffer.FromString(envelope_pb2.Signed.FromString(answer.entry.evidence).body)
        if offer.listing in listed:
            groups.setdefault((answer.entry.peer, offer.listing), []).append((answer, offer))
    if not groups:
        return []
    from peer.home import draws

    names = {name for _, name in groups}
    tariffs = {name: Tariff.of(listed[name], draws.blocks(ledger, name)) for name in names}
    return [
        _tally(home.name_of(peer), tariffs[name], offers) for (peer, name), offers in groups.items()
    ]


def _tally(peer: str, tariff: Tariff, offers: list[tuple[Answered, pb.PriceOffer]]) -> OfferTally:
    rates: dict[bool, float] = {}  # the best, by whether it was accepted
    for answer, offer in offers:
        if ladder.round_down(offer.epsilon) <= tariff.cap:
            rate = 1000 * money.to_major(offer.price) / (answer.new or offer.rows * offer.epsilon)
            rates[answer.accepted] = max(rate, rates.get(answer.accepted, 0))
    prices = {accepted: round(tariff.in_unit(rate), 2) for accepted, rate in rates.items()}
    rates = {accepted: round(rate, 4) for accepted, rate in rates.items()}
    return OfferTally(
        peer=peer,
        listing=tariff.settings.name,
        received=len(offers),
        declined=sum(not answer.accepted for answer, _ in offers),
        unit=tariff.unit,
        best_declined_price=prices.get(False),
        best_accepted_price=prices.get(True),
        best_declined=rates.get(False),
        best_accepted=rates.get(True),
        latest=clock.iso(offers[-1][0].entry.at),
    )
