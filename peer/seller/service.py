"""The seller's side of the market. Every step is in the ledger before its reply leaves."""

import logging
from collections.abc import Iterator
from itertools import chain, islice, pairwise

from peer import ladder
from peer.base import clock, limits, money
from peer.base.errors import ProtocolError
from peer.game.offers import Portion, accepts
from peer.home import obstacles
from peer.home.deals import Deal
from peer.home.events import Answered, Countersigned, Measured, Opening, Sent, Streamed
from peer.home.home import Home
from peer.protocol import envelope, offers, receipts
from peer.protocol.cards import Card
from peer.protocol.commitments import WITHHELD, Committed
from peer.protocol.envelope import RefusalError
from peer.protocol.scopes import Count, Scope, Spans
from peer.protocol.states import STATE_OF_OUTCOME, State, deal_id
from peer.seller import commissions, controls, scoping
from peer.seller.shelf import Item, Shelf
from peer.transport.server import Call, Route
from peer.v1 import envelope_pb2 as wire
from peer.v1 import market_pb2 as pb

log = logging.getLogger("peer")

_PARTS = 2  # of one offer with a scope: a sample, and the rest


class Access:
    """What a learner may be offered, promised and sent. Each refusal names its reason."""

    def __init__(self, home: Home, shelf: Shelf) -> None:
        self._home = home
        self._shelf = shelf

    def deal(self, learner: str, name: str) -> Deal:
        deal = self._home.deals.get(name)
        if deal is None or deal.peer != learner or deal.role != "seller":
            raise RefusalError(wire.REASON_UNKNOWN_DEAL, "you have no deal with that id")
        waited = (clock.now() - deal.moved_at - deal.duration) / limits.MICROS_PER_SECOND
        is_owed = deal.was_delivered or commissions.is_drawn(self._home, deal)
        if deal.is_open and not is_owed and waited > limits.DELIVER_WITHIN_SECONDS:
            return self._home.deals.move(deal, State.LAPSED)
        return deal

    def for_sale(self, learner: Card, offer: pb.PriceOffer) -> Item:
        """The listing of an offer or a new contract."""
        offers.from_wire(offer)
        item = self._allowed(learner, offer)
        _check_edition(item, offer.edition)
        if not item.listing.for_sale:
            raise RefusalError(wire.REASON_NOT_FOR_SALE, "the listing can only be measured")
        if offer.HasField("live") and not item.listing.longest_period:
            raise RefusalError(wire.REASON_LISTING_CHANGED, "the listing sells no periods")
        if offer.terms_digest != offers.terms_digest(item.listing.terms):
            raise RefusalError(
                wire.REASON_LISTING_CHANGED, "the offer is not on the listing's terms of use"
            )
        currency = item.listing.currency
        if offer.currency != currency:
            raise RefusalError(
                wire.REASON_MISMATCH,
                f"it sells in {currency or 'no named currency'}; set the same `currency` as it has",
            )
        # A simple client may name no term where there is no currency.
        if offer.due_days != item.listing.due_days and (currency or offer.due_days):
            raise RefusalError(wire.REASON_LISTING_CHANGED, "the offer has another `due_days`")
        if obstacle := obstacles.credit(self._home, learner):
            raise RefusalError(wire.REASON_CREDIT_LIMIT, f"{obstacle.remedy}, as {obstacle.cause}")
        return item

    def check_beyond_sample(self, learner: str, item: Item, contract: pb.Contract) -> None:
        """What a listing asks of a contract that takes the learner past a sample."""
        listing = item.listing
        if listing.require_firm and not contract.firm:
            lacks = "a firm contract"
        elif listing.min_bonus > 0 and not (contract.pledge or contract.offer.HasField("live")):
            lacks = "a pledge"
        else:
            return
        if not scoping.is_sample(self._home, learner, item, contract.offer):
            raise RefusalError(
                wire.REASON_NOT_ALLOWED,
                f"beyond a sample, it sells only under {lacks}; your open and disputed deals "
                "count toward the sample",
            )

    def releasable(self, learner: Card, deal: Deal) -> Item:
        """The listing of a deal whose data may still leave."""
        offer = deal.contract.offer
        item = self._allowed(learner, offer)
        if offers.from_wire(offer).epsilon > item.type.cap:
            raise RefusalError(wire.REASON_LISTING_CHANGED, "this ε is no longer on sale")
        if item.listing.commission and deal.evidence.HasField("acceptance"):
            raise RefusalError(wire.REASON_LISTING_CHANGED, "its score was lost in a restore")
        # A live stream goes on, with any withdrawn rows empty.
        if not deal.is_live and Spans.of(item.withdrawn[offer.edition :]) & Scope.of(offer).spans:
            raise RefusalError(wire.REASON_LISTING_CHANGED, "some of its records were withdrawn")
        return item

    def deliverable(self, learner: Card, deal: Deal) -> Item:
        """As `releasable`, but no refusal can pass for proof against a finished delivery."""
        closed = deal.latest(Countersigned)
        if closed and closed.excused:
            raise RefusalError(wire.REASON_WRONG_STATE, "the deal was called off")
        if deal.contract.HasField("commission") and not deal.evidence.HasField("acceptance"):
            raise RefusalError(wire.REASON_WRONG_STATE, "the commission has not been accepted")
        try:
            return self.releasable(learner, deal)
        except RefusalError as refusal:
            if refusal.reason in WITHHELD and deal.contract.firm and (closed or deal.latest(Sent)):
                why = f"it was delivered, and cannot be fetched again: {refusal}"
                raise RefusalError(wire.REASON_WRONG_STATE, why) from None
            raise

    def withholds(self, learner: Card, deal: Deal) -> bool:
        try:
            self.releasable(learner, deal)
        except RefusalError as refusal:
            if refusal.reason == wire.REASON_INTERNAL:
                raise
            return True
        return False

    def _allowed(self, learner: Card, offer: pb.PriceOffer) -> Item:
        item = self._shelf.get(offer.listing, learner, with_ticks=not offer.HasField("live"))
        if not item.may_buy(learner):
            raise RefusalError(wire.REASON_NOT_ALLOWED, "you may measure this listing, not buy it")
        return item


def _check_edition(item: Item, edition: int) -> None:
    if edition != item.listing.edition:
        raise RefusalError(
            wire.REASON_LISTING_CHANGED, "records were withdrawn; measure the listing again"
        )


class SellerService:
    def __init__(self, home: Home, shelf: Shelf) -> None:
        self._home = home
        self._ledger = home.ledger
        self._deals = home.deals
        self.shelf = shelf
        self._access = Access(home, shelf)
        self._accounts = scoping.Accounts(home)
        self._measured = {
            (event.entry.peer, event.entry.subject, event.epsilon)
            for event in Measured.read(home.ledger)
        }

    def routes(self) -> list[Route]:
        return [
            Route("Describe", pb.CatalogRequest, self.describe),
            Route("Measure", pb.Query, self.measure),
            Route("Count", pb.CountRequest, self.count),
            Route("Offer", pb.PriceOffer, self.offer),
            Route("Commit", pb.CommitmentRequest, self.commit),
            Route("Agree", pb.Contract, self.agree),
            Route("SendLabels", pb.Labels, self.take_labels),
            Route("Deliver", pb.DeliveryRequest, self.deliver, streams=True),
            Route("Settle", pb.Settlement, self.settle),
        ]

    def describe(self, call: Call[pb.CatalogRequest]) -> wire.Signed:
        catalog = pb.Catalog()
        for item in (each.seen_by(call.caller) for each in self.shelf.items().values()):
            # An older learner would take a listing with no preview for a breach of the protocol.
            is_understood = item.listing.preview_epsilon or call.body.samples
            if is_understood and item.may_measure(call.caller):
                catalog.listings.append(item.listing)
                catalog.listings[-1].for_sale &= item.may_buy(call.caller)
        return call.reply(catalog)

    def measure(self, call: Call[pb.Query]) -> wire.Signed:
        query = call.body
        item = self.shelf.get(query.listing, call.caller)
        if (query.HasField("edition") and query.edition != item.listing.edition) or (
            query.HasField("preview_epsilon")
            and ladder.as_rung(query.preview_epsilon) != item.listing.preview_epsilon
        ):
            raise RefusalError(
                wire.REASON_LISTING_CHANGED, "the listing has just changed; measure it again"
            )
        if not item.listing.preview_epsilon:
            raise RefusalError(
                wire.REASON_NOT_ALLOWED, "the listing has no free preview; buy a sample"
            )
        if query.terms_digest != offers.terms_digest(item.listing.terms):
            raise RefusalError(
                wire.REASON_NOT_ALLOWED, "accept the listing's terms of use to measure it"
            )
        response = item.stock.measure(query)
        # Asking again releases nothing more, so the first time is all that the ledger needs.
        release = (call.caller.id, item.listing.name, item.listing.preview_epsilon)
        if release not in self._measured:
            Measured(release[2]).record(self._ledger, release[0], release[1])
            self._measured.add(release)
            log.info("%s measured %s", call.caller.name, item.listing.name)
        return call.reply(response)

    def count(self, call: Call[pb.CountRequest]) -> wire.Signed:
        item = self.shelf.get(call.body.listing, call.caller)
        _check_edition(item, call.body.edition)
        scope = Scope.from_wire(call.body.scope)
        account = self._accounts.of(call.caller.id, item, scope, call.body.edition)
        withdrawn = (Spans.of(item.withdrawn) & scope.spans).fitted()
        return call.reply(pb.RecordCount(rows=account.scope.rows, withdrawn=withdrawn.edges))

    def offer(self, call: Call[pb.PriceOffer]) -> wire.Signed:
        learner, offer_id = call.caller.id, call.request.header.request_id.hex()
        answer = self._answer(learner, self._access.for_sale(call.caller, call.body), call.body)
        allowance = self._home.settings.offers_per_day
        yesterday = clock.now() - limits.MICROS_PER_DAY
        with self._ledger.transaction():
            if earlier := Answered.read(self._ledger, peer=learner, subject=offer_id):
                answer = earlier[0]
                if wire.Signed.FromString(answer.entry.evidence).body != call.request.signed.body:
                    raise RefusalError(
                        wire.REASON_REQUEST_ID_REUSED, "this request id was used for another offer"
                    )
            elif self._ledger.count(Answered.name, peer=learner, since=yesterday) >= allowance:
                raise RefusalError(
                    wire.REASON_TOO_MANY_OFFERS,
                    f"it answers {allowance} offers a day from each learner; try again tomorrow",
                )
            else:
                evidence = call.request.signed.SerializeToString()
                answer.record(self._ledger, learner, offer_id, evidence)
        return call.reply(pb.OfferAnswer(accepted=answer.accepted, floor=answer.floor))

    def commit(self, call: Call[pb.CommitmentRequest]) -> wire.Signed:
        _, offer = self._standing(call.caller.id, call.body.offer_id)
        item = self._access.for_sale(call.caller, offer)
        if not offer.HasField("scope") or offers.from_wire(offer).epsilon > item.type.cap:
            raise _no_standing_offer()
        commissions.check_contract(item, pb.Contract())
        return call.reply(scoping.commit(self._home, call.caller.id, item, offer))

    def agree(self, call: Call[pb.Contract]) -> wire.Signed:
        name = deal_id(call.request.signed)
        first = None if self._deals.get(name) else self._open(call)
        deal = self._access.deal(call.caller.id, name)
        if commissions.is_drawn(self._home, deal) and deal.state is not State.LAPSED:
            signed = commissions.accept(self._home, self.shelf, deal).evidence.acceptance
            return call.reply(pb.Acceptance.FromString(signed.body))
        acceptance = first or call.reply(pb.Acceptance(deal=name, held=deal.held))
        if deal.state is State.PROPOSED and not controls.is_approved(self._ledger, deal):
            raise RefusalError(
                wire.REASON_AWAITING_APPROVAL, "the contract waits for its operator's approval"
            )
        if deal.state in (State.PROPOSED, State.LAPSED):
            self._deals.move(deal, State.AGREED, pb.Receipt(acceptance=acceptance))
        return acceptance

    def take_labels(self, call: Call[pb.Labels]) -> wire.Signed:
        deal = self._access.deal(call.caller.id, call.body.deal)
        commissions.keep_labels(self._home, deal, call.body.table)
        return call.reply(pb.LabelsReceived())

    def deliver(self, call: Call[pb.DeliveryRequest]) -> Iterator[wire.Signed]:
        deal = self._access.deal(call.caller.id, call.body.deal)
        if deal.is_live:
            raise RefusalError(wire.REASON_WRONG_STATE, "the deal is live; subscribe to it")
        item = self._access.deliverable(call.caller, deal)
        chunks = pairwise(chain(scoping.chunks(self._home, deal.peer, item, deal.contract), [None]))
        for index, (chunk, following) in islice(enumerate(chunks), call.body.first_chunk, None):
            assert chunk is not None
            self._access.deliverable(call.caller, deal)  # a withdrawal stops a stream under way
            chunk.deal, chunk.index, chunk.last = deal.id, index, following is None
            if not deal.was_delivered or chunk.last:
                deal = self._releasing(deal, is_whole=chunk.last)
            yield call.reply(chunk)
            if chunk.last:
                return
        raise ProtocolError("first_chunk is past the delivery's last chunk")

    def settle(self, call: Call[pb.Settlement]) -> wire.Signed:
        signed, outcome = call.request.signed, call.body.outcome
        reply = call.reply(pb.Countersignature(settlement_digest=call.request.header.body_digest))
        deal = self._access.deal(call.caller.id, call.body.deal)
        receipts.check_settlement(deal.contract, call.body)
        # A seller that takes its data back in mid-delivery has only itself to blame.
        excused = outcome != pb.OUTCOME_SETTLED and self._access.withholds(call.caller, deal)
        with self._ledger.transaction():
            deal = self._access.deal(call.caller.id, deal.id)
            if not deal.evidence.HasField("settlement"):
                excused = excused and not deal.is_live and not deal.latest(Sent)
                is_owed = deal.was_delivered or commissions.is_drawn(self._home, deal)
                if outcome == pb.OUTCOME_LAPSED and is_owed and not excused:
                    raise RefusalError(
                        wire.REASON_WRONG_STATE, "the deal is delivered, and cannot lapse"
                    )
                deal = self._deals.move(deal, STATE_OF_OUTCOME[outcome])
                streamed = deal.latest(Streamed)
                closed = Countersigned(streamed.rows if streamed else 0, excused)
                evidence = pb.Receipt(settlement=signed, countersignature=reply)
                self._deals.note(deal, closed, evidence)
                log.info("deal %s with %s is %s", deal.id[:12], call.caller.name, deal.state)
            elif deal.evidence.settlement.body != signed.body:
                raise RefusalError(wire.REASON_WRONG_STATE, f"the deal is already {deal.state}")
        commissions.discard_labels(self._home, deal)
        return reply

    def _answer(self, learner: str, item: Item, message: pb.PriceOffer) -> Answered:
        offer = offers.from_wire(message)
        account = self._accounts.on_offer(learner, item, message)
        new = account.scope.new(offer.epsilon)
        least = item.listing.min_bonus
        # In the paper's game a seller cannot check its bonus.
        is_mean = message.bonus_rate < least or (least and offer.expected_sellers is not None)
        if is_mean or not accepts(item.type, offer, Portion(new, account.held, account.paid)):
            return Answered(False, new)
        if not message.HasField("live"):
            return Answered(True, new)
        is_too_long = message.live.through - message.live.after > item.listing.longest_period
        if is_too_long and message.rows > 1:
            return Answered(False, new)
        return Answered(True, new, min(money.to_minor(item.type.min_price), offer.price))

    def _releasing(self, deal: Deal, *, is_whole: bool) -> Deal:
        """Before a chunk leaves: from then on the learner may have the data."""
        with self._ledger.transaction():
            deal = self._access.deal(deal.peer, deal.id)
            if not deal.was_delivered:
                deal = self._deals.move(deal, State.DELIVERED)
            if is_whole and deal.is_open and not deal.latest(Sent):
                deal = self._deals.note(deal, Sent())
        return deal

    def _open(self, call: Call[pb.Contract]) -> wire.Signed | None:
        """Record a contract, and return its acceptance, unless another call has just done so."""
        contract, learner = call.body, call.caller.id
        if max(len(contract.nonce), len(contract.pledge)) > limits.MAX_NONCE_BYTES:
            raise ProtocolError(
                f"a contract's nonce or pledge has at most {limits.MAX_NONCE_BYTES} bytes"
            )
        item = self._access.for_sale(call.caller, contract.offer)
        commissions.check_contract(item, contract)
        answer, count = self._check_terms(learner, contract, item)
        item = self.shelf.get(item.listing.name, call.caller)  # with its latest live rows
        evidence, name = pb.Receipt(contract=call.request.signed), deal_id(call.request.signed)
        acceptance = call.reply(pb.Acceptance(deal=name, held=count.rows))
        if not item.listing.needs_approval:
            evidence.acceptance.CopyFrom(acceptance)
        with self._ledger.transaction():
            if self._deals.get(name):
                return None
            recent = self._deals.opened_since(learner, answer.entry.at - limits.MICROS_PER_DAY)
            made = [
                d for d in recent if d.role == "seller" and d.contract.offer_id == contract.offer_id
            ]
            if len(made) >= (_PARTS if contract.offer.HasField("scope") else 1):
                raise _no_standing_offer()
            self._access.check_beyond_sample(learner, item, contract)
            listing = item.listing
            opening = Opening(
                "seller",
                new=count.new(offers.from_wire(contract.offer).epsilon),
                terms=listing.terms,
                floor=answer.floor,
                published=listing.rows,
                held=list(count.rows),
            )
            deal = self._deals.open(learner, evidence, opening)
            log.info("deal %s with %s is %s", deal.id[:12], call.caller.name, deal.state)
        return acceptance

    def _check_terms(
        self, learner: str, contract: pb.Contract, item: Item
    ) -> tuple[Answered, Count]:
        """A contract is for an accepted offer, or for a part of one at its rate.

        Return that offer's answer, and the count of the contract's records.
        """
        part, epsilon = contract.offer, offers.from_wire(contract.offer).epsilon
        count = self._accounts.on_offer(learner, item, part).scope
        new = count.new(epsilon)
        answer, whole = self._standing(learner, contract.offer_id)
        # The odd unit is for rounding: the first part's price is rounded up, and the rest's down.
        is_cheap = part != whole and (part.price + 1) * answer.new * (1 + 1e-12) < whole.price * new
        if not offers.is_part(part, whole) or epsilon > item.type.cap or is_cheap:
            raise _no_standing_offer()
        if contract.floor not in (0, answer.floor):
            raise ProtocolError("the contract's floor is not that of the offer's answer")
        if contract.HasField("commitment"):
            quoted = envelope.verify(contract.commitment, pb.Commitment, self._home.card(), learner)
            if quoted.body.offer != whole:
                raise ProtocolError("the contract quotes the commitment of another offer")
        is_hashed = contract.HasField("commitment") and Committed(contract).is_hashed
        if contract.firm and not (is_hashed or contract.HasField("commission")):
            raise ProtocolError("a firm contract needs a commitment at its own ε")
        return answer, count

    def _standing(self, learner: str, offer_id: bytes) -> tuple[Answered, pb.PriceOffer]:
        oldest = clock.now() - limits.OFFER_LIFETIME_SECONDS * limits.MICROS_PER_SECOND
        answers = Answered.read(self._ledger, peer=learner, subject=offer_id.hex(), since=oldest)
        if not answers or not answers[0].accepted:
            raise _no_standing_offer()
        signed = wire.Signed.FromString(answers[0].entry.evidence)
        return answers[0], pb.PriceOffer.FromString(signed.body)


def _no_standing_offer() -> RefusalError:
    return RefusalError(
        wire.REASON_NO_STANDING_OFFER,
        "it matches no accepted offer that is unused and under an hour old",
    )
