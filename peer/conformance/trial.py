"""What one run knows of the seller, and the calls and deals that its rules share."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any, TypeVar

from peer import kinds, ladder
from peer.base import limits, money
from peer.base.errors import InputError, PeerError
from peer.conformance import arms
from peer.conformance.probe import Probe, changed, require
from peer.game.offers import Offer
from peer.home.deals import Deal
from peer.home.events import Opening
from peer.home.holdings import Delivery
from peer.home.home import Home
from peer.kinds.base import Kind
from peer.learner.deal import Dealer
from peer.learner.survey import checked_listings
from peer.protocol import envelope, offers, scopes
from peer.protocol.scopes import HELD_AT, Count, Spans
from peer.v1 import envelope_pb2 as wire
from peer.v1 import market_pb2 as pb

Found = TypeVar("Found")


class SkipError(Exception):
    """The rule cannot be tried here, for the reason given."""


@dataclass(frozen=True)
class TrialOptions:
    price: int  # minor units
    listing: str | None = None
    accept_terms: Sequence[str] = ()


def step(take: Callable[["Trial"], Found]) -> Callable[["Trial"], Found]:
    """A step that is taken once. If it fails, that rule fails, and those that need it skip."""

    @wraps(take)
    def once(trial: "Trial") -> Found:
        if take not in trial.steps:
            try:
                trial.steps[take] = take(trial)
            except SkipError as skip:
                trial.steps[take] = skip
            except PeerError as error:
                trial.steps[take] = SkipError(f"an earlier step failed: {error}")
                raise
        if isinstance(trial.steps[take], SkipError):
            raise trial.steps[take]
        found: Found = trial.steps[take]
        return found

    return once


def _can_try(listing: pb.Listing) -> bool:
    return bool(arms.of(listing) and ladder.as_rung(listing.preview_epsilon))


def _rung(listing: pb.Listing) -> float:
    return ladder.as_rung(listing.preview_epsilon) or ladder.LADDER[0]


class Trial:
    def __init__(self, home: Home, probe: Probe, options: TrialOptions) -> None:
        self.home, self.probe, self.options = home, probe, options
        self.dealer = Dealer(home.deals, probe)
        self.steps: dict[object, Any] = {}
        self.catalog = probe.call("Describe", pb.CatalogRequest(samples=True), pb.Catalog).reply
        self.unsigned_terms = ""
        # Its gain is always 0, so the value earns no bonus.
        pledge = pb.Pledge(salt=os.urandom(limits.SALT_BYTES), value=100, budget=100)
        self.pledge = pledge.SerializeToString()
        self._signed: list[str] = []
        self._fetched: set[str] = set()
        self._kept: dict[str, Delivery] = {}
        listings = self.catalog.body.listings
        named = [listing for listing in listings if options.listing in (None, listing.name)]
        if options.listing and not named:
            names = ", ".join(listing.name for listing in listings) or "none"
            raise InputError(f"the seller has no listing {options.listing}; it lists {names}")
        self._listing = max(named, key=lambda each: (_can_try(each), each.for_sale), default=None)
        self.on_commission = next((listing for listing in named if listing.commission), None)

    @step
    def check_catalog(self) -> None:
        for listing in checked_listings(self.catalog.body):
            require(listing.longest_period >= 0, "a listing's longest_period is negative")
            require(0 <= listing.min_bonus <= 1, "a listing's min_bonus is not from 0 to 1")
            if arm := arms.of(listing):
                arm(listing)

    @property
    def listing(self) -> pb.Listing:
        self.check_catalog()
        if self._listing is None:
            raise SkipError("the seller lists nothing")
        if not _can_try(self._listing):
            raise SkipError("the listing is of no known kind, or has no rung to preview")
        return self._listing

    @cached_property
    def arm(self) -> arms.Arm[Any]:
        return arms.ARMS[self.listing.WhichOneof("kind") or ""](self.listing)

    @property
    def rung(self) -> float:
        return _rung(self.listing)

    def scoped_kind(self) -> Kind:
        """Each rule on scopes starts here, so that none is tried on a listing without them."""
        kind = kinds.of(self.listing)
        if kind is None or not self.listing.scopes:
            raise SkipError("the listing does not announce scopes")
        return kind

    def ask(self, query: pb.Query) -> pb.MeasurementResponse:
        digest = self._accepted_terms(self.listing)
        query = changed(query, listing=self.listing.name, terms_digest=digest)
        return self.probe.call("Measure", query, pb.MeasurementResponse).reply.body

    def count(self, scope: pb.Scope, **changes: int) -> Count:
        listing = self.listing
        request = pb.CountRequest(listing=listing.name, edition=listing.edition, scope=scope)
        answer = self.probe.call("Count", changed(request, **changes), pb.RecordCount).reply.body
        rows, withdrawn = answer.rows, Spans.from_wire(answer.withdrawn)
        require(listing.edition or not withdrawn, "it names withdrawn keys, yet its edition is 0")
        require(len(rows) == len(HELD_AT), f"a count has {len(rows)} numbers, not {len(HELD_AT)}")
        return Count(tuple(rows))

    def terms(self, listing: pb.Listing | None = None, /, **changes: Any) -> pb.PriceOffer:
        """An offer at the preview's ε, if any, so that a delivery must equal the measurement."""
        listing = listing or self.listing
        if not listing.for_sale:
            raise SkipError("the listing is not for sale to you")
        if listing.currency != self.home.settings.currency:
            named = listing.currency[:8] or "no named currency"
            raise SkipError(f"it sells in {named}; run this from a home with the same `currency`")
        offer = Offer(_rung(listing), self.options.price, 1)
        # A seller may ask for some bonus rate. There is no surplus here, so any is free.
        return changed(offers.to_wire(offer, 1, offers.subject(listing, listing.rows)), **changes)

    def post(self, terms: pb.PriceOffer) -> pb.Contract | None:
        """The contract for all of an offer, if that is accepted."""
        exchange = self.probe.call("Offer", terms, pb.OfferAnswer)
        offer_id = wire.Header.FromString(exchange.request.header).request_id
        return pb.Contract(offer_id=offer_id, offer=terms) if exchange.reply.body.accepted else None

    def accepted(self, *tried: pb.PriceOffer, what: str = "") -> pb.Contract:
        """As `post`, for the first of these offers that is accepted. With none, the rule skips."""
        for contract in filter(None, map(self.post, tried)):
            return contract
        price = f"{money.to_major(self.options.price):.2f}"
        raise SkipError(f"it declines {what or price}; raise --price")

    @step
    def first_offer(self) -> pb.Contract:
        rows = self.listing.rows
        if self.listing.require_firm and self.arm.prefixes:
            # Two contracts of this size may be open at once, and must still count as a sample.
            rows = min(scopes.most_in_sample(rows) // 2, rows)
        sizes = dict.fromkeys(min(size, rows) for size in self.arm.prefixes or (rows,))
        return self.accepted(*(self.terms(rows=size) for size in sizes))

    def commit(self, offer_id: bytes) -> envelope.Verified[pb.Commitment]:
        request = pb.CommitmentRequest(offer_id=offer_id)
        return self.probe.call("Commit", request, pb.Commitment).reply

    def _accepted_terms(self, listing: pb.Listing) -> bytes:
        digest = offers.terms_digest(listing.terms)
        short = digest.hex()[: limits.TERMS_DIGEST_CHARS]
        if short and not any(given.startswith(short) for given in self.options.accept_terms):
            self.unsigned_terms = listing.terms
            raise SkipError(f"to sign its terms of use, pass --accept-terms {short}")
        return digest

    def sign(self, base: pb.Contract, listing: pb.Listing | None = None, **clauses: Any) -> Deal:
        """Put a contract in the ledger, as a learner must before it sends one."""
        self._accepted_terms(listing := listing or self.listing)
        pledge = envelope.digest(self.pledge) if listing.scopes else b""
        contract = changed(base, pledge=pledge, **clauses)
        deal = self.home.deals.propose(self.probe.card.id, contract, Opening("learner"))
        self._signed.append(deal.id)
        return deal

    def agree(self, deal: Deal) -> str:
        """Send a contract, whatever its state here. Return the id that the acceptance names."""
        return self.probe.call("Agree", deal.contract, pb.Acceptance).reply.body.deal

    def settle(self, settlement: pb.Settlement) -> pb.Countersignature:
        return self.probe.call("Settle", settlement, pb.Countersignature).reply.body

    def fetch(self, deal: Deal, first_chunk: int = 0) -> list[pb.Chunk]:
        """Ask for a deal that this run is willing to pay for."""
        self._fetched.add(deal.id)
        return self.probe.fetch(deal.id, first_chunk)

    def keep(self, chunks: Sequence[pb.Chunk]) -> None:
        """Add a sound delivery to the holdings when it is paid, as the seller will count it held.

        Without scopes a seller counts nothing, and a holding would only bar a real purchase.
        """
        if self.listing.scopes:
            self._kept[chunks[0].deal] = Delivery(self.listing, self.rung, chunks)

    def owed(self, deal: Deal) -> pb.Settlement:
        price = deal.contract.offer.price
        reckoning = pb.Reckoning(pledge=self.pledge, share=1, weight=1, prices=price)
        return pb.Settlement(
            deal=deal.id,
            outcome=pb.OUTCOME_SETTLED,
            amount=price,
            reckoning=reckoning if deal.contract.pledge else None,
        )

    def pay(self, deal: Deal) -> Deal:
        deal = self.home.deals.current(deal)
        if deal.is_open:
            deal = self.home.deals.owe(deal, self.owed(deal), self._kept.get(deal.id))
        return self.dealer.close(deal)

    def close_deals(self) -> list[Deal]:
        """Lapse or pay whatever is open, and never dispute. Return every deal as it now stands."""
        deals = []
        for deal in filter(None, map(self.home.deals.get, self._signed)):
            with suppress(PeerError):
                if deal.is_open and not deal.was_delivered:
                    self.dealer.lapse(deal)
                if deal.id in self._fetched:
                    self.pay(deal)
            deals.append(self.home.deals.current(deal))
        return deals
