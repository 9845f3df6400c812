"""The seller's side of the market. Every step is in the ledger before its reply leaves."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise

from peer import ladder
from peer.base import clock, limits, money
from peer.base.errors import ProtocolError
from peer.game.negotiation.offers import accepts
from peer.home.deals import Deal
from peer.home.home import Home
from peer.kinds.columns import wire as columns
from peer.live.feed import Feed
from peer.privacy.response import EMPTY
from peer.protocol import offers, receipts
from peer.protocol.cards import Card
from peer.protocol.refusal import RefusalError
from peer.protocol.states import NEXT_STATES, STATE_OF_OUTCOME, State, deal_id
from peer.seller import controls, live_draws
from peer.seller.controls import MEASURED
from peer.seller.shelf import Item, Shelf
from peer.transport.server import Call, Route
from peer.v1 import envelope_pb2 as wire
from peer.v1 import live_pb2
from peer.v1 import market_pb2 as pb
from peer.valuation.columns.codes import Cells

log = logging.getLogger("peer")

ANSWERED = "answered"
_DAY = 86_400 * limits.MICROS_PER_SECOND


@dataclass
class _Streamed:
    """What an open live deal's streams share."""

    rows: int = 0
    is_over: bool = False


class SellerService:
    def __init__(self, home: Home, shelf: Shelf) -> None:
        self._home = home
        self._ledger = home.ledger
        self._deals = home.deals
        self._shelf = shelf
        self.feed = Feed(home, shelf)
        self._streamed: dict[str, _Streamed] = {}
        self._measured = {
            (entry.peer, entry.subject, entry.facts["epsilon"])
            for entry in home.ledger.entries(MEASURED)
        }

    def routes(self) -> list[Route]:
        return [
            Route("Describe", pb.CatalogRequest, self.describe),
            Route("Measure", pb.Query, self.measure),
            Route("Offer", pb.PriceOffer, self.offer),
            Route("Agree", pb.Contract, self.agree),
            Route("Deliver", pb.DeliveryRequest, self.deliver, streams=True),
            Route("Settle", pb.Settlement, self.settle),
        ]

    def live_routes(self) -> list[Route]:
        return [Route("Subscribe", live_pb2.Subscription, self.subscribe, streams=True)]

    def describe(self, call: Call[pb.CatalogRequest]) -> wire.Signed:
        catalog = pb.Catalog()
        for item in self._shelf.items().values():
            if item.may_measure(call.caller):
                catalog.listings.append(item.listing)
                catalog.listings[-1].for_sale &= item.may_buy(call.caller)
        return call.reply(catalog)

    def measure(self, call: Call[pb.Query]) -> wire.Signed:
        query = call.body
        item = self._shelf.get(query.listing, call.caller)
        if (query.HasField("edition") and query.edition != item.listing.edition) or (
            query.HasField("preview_epsilon")
            and ladder.as_rung(query.preview_epsilon) != item.listing.preview_epsilon
        ):
            raise RefusalError(
                wire.REASON_LISTING_CHANGED, "the listing has just changed; measure it again"
            )
        response = item.stock.measure(query)
        # Asking again releases nothing more, so the first time is all that the ledger needs.
        release = (call.caller.id, item.listing.name, item.listing.preview_epsilon)
        if release not in self._measured:
            self._ledger.append(MEASURED, release[0], release[1], {"epsilon": release[2]})
            self._measured.add(release)
            log.info("%s measured %s", call.caller.name, item.listing.name)
        return call.reply(response)

    def offer(self, call: Call[pb.PriceOffer]) -> wire.Signed:
        learner, offer_id = call.caller.id, call.request.header.request_id.hex()
        item = self._for_sale(call.caller, call.body)
        allowance = self._home.settings.offers_per_day
        with self._ledger.transaction():
            if earlier := self._ledger.entries(ANSWERED, peer=learner, subject=offer_id):
                if wire.Signed.FromString(earlier[0].evidence).body != call.request.signed.body:
                    raise RefusalError(
                        wire.REASON_REQUEST_ID_REUSED, "this request id was used for another offer"
                    )
                return call.reply(pb.OfferAnswer(accepted=earlier[0].facts["accepted"]))
            if self._ledger.count(ANSWERED, peer=learner, since=clock.now() - _DAY) >= allowance:
                raise RefusalError(
                    wire.REASON_TOO_MANY_OFFERS,
                    f"it answers {allowance} offers a day from each learner; try again tomorrow",
                )
            accepted = accepts(item.type, offers.from_wire(call.body), call.body.rows)
            evidence = call.request.signed.SerializeToString()
            self._ledger.append(ANSWERED, learner, offer_id, {"accepted": accepted}, evidence)
        return call.reply(pb.OfferAnswer(accepted=accepted))

    def agree(self, call: Call[pb.Contract]) -> wire.Signed:
        name = deal_id(call.request.signed)
        acceptance = call.reply(pb.Acceptance(deal=name))
        if not self._deals.get(name):
            self._open(call, acceptance)
        deal = self._deal(call.caller.id, name)
        if deal.state is State.PROPOSED and not controls.is_approved(self._ledger, deal):
            raise RefusalError(
                wire.REASON_AWAITING_APPROVAL, "the contract waits for its operator's approval"
            )
        if deal.state in (State.PROPOSED, State.LAPSED):
            self._deals.move(deal, State.AGREED, pb.Receipt(acceptance=acceptance))
        return acceptance

    def deliver(self, call: Call[pb.DeliveryRequest]) -> Iterator[wire.Signed]:
        deal = self._deal(call.caller.id, call.body.deal)
        if deal.is_live:
            raise RefusalError(wire.REASON_WRONG_STATE, "the deal is live; subscribe to it")
        item = self._releasable(call.caller, deal)
        epsilon = offers.from_wire(deal.contract.offer).epsilon
        chunks = pairwise(chain(item.stock.chunks(epsilon, deal.contract.offer.rows), [None]))
        for index, (chunk, following) in islice(enumerate(chunks), call.body.first_chunk, None):
            assert chunk is not None
            self._releasable(call.caller, deal)  # a withdrawal stops a stream under way
            if not deal.was_delivered:
                # Before the first chunk: from then on the learner may have the data.
                deal = self._deals.move(deal, State.DELIVERED)
            chunk.deal, chunk.index, chunk.last = deal.id, index, following is None
            yield call.reply(chunk)
            if chunk.last:
                return
        raise ProtocolError("first_chunk is past the delivery's last chunk")

    def subscribe(self, call: Call[live_pb2.Subscription]) -> Iterator[wire.Signed]:
        """Each stream pulls from its own cursor, so nothing piles up for one that is not read."""
        with self._ledger.transaction():  # so that no settlement comes between these steps
            deal = self._deal(call.caller.id, call.body.deal)
            if not deal.is_live or deal.state not in (State.AGREED, State.DELIVERED):
                raise RefusalError(wire.REASON_WRONG_STATE, "that is not a live deal under way")
            streamed = self._streamed.setdefault(deal.id, _Streamed())
        offer = deal.contract.offer
        epsilon = offers.from_wire(offer).epsilon
        # The rows before the caller's cursor are read again, as they count towards the deal's.
        cursor, left, sent = offer.live.after, offer.rows, 0
        while left and cursor < offer.live.through:
            self.feed.wait(offer.listing, cursor)
            if not call.is_active() or self.feed.is_stopped or streamed.is_over:
                return
            item = self._releasable(call.caller, deal)
            cells, cursor = self.feed.rows(item, epsilon, cursor, offer.live.through, left)
            left -= len(cells.times)
            sent += int((cells.codes != EMPTY).any(axis=1).sum())
            if (unseen := cells.times > call.body.after).any():
                if not deal.was_delivered:
                    deal = self._deals.move(deal, State.DELIVERED)
                streamed.rows = max(sent, streamed.rows)
                packed = columns.pack_cells(Cells(cells.times[unseen], cells.codes[unseen]))
                yield call.reply(live_pb2.LiveRows(cells=packed))

    def settle(self, call: Call[pb.Settlement]) -> wire.Signed:
        signed = call.request.signed
        reply = call.reply(pb.Countersignature(settlement_digest=call.request.header.body_digest))
        with self._ledger.transaction():
            deal = self._deal(call.caller.id, call.body.deal)
            receipts.check_settlement(deal.contract, call.body)
            if not deal.evidence.HasField("settlement"):
                deal = self._deals.move(deal, STATE_OF_OUTCOME[call.body.outcome])
                evidence = pb.Receipt(settlement=signed, countersignature=reply)
                streamed = self._streamed.pop(deal.id, _Streamed())
                streamed.is_over = True
                # Of rows drawn together, as after an outage here, at most one was on time.
                listing, opened = deal.contract.offer.listing, deal.entries[0].seq
                late = streamed.rows and live_draws.bunched_after(self._ledger, listing, opened)
                self._deals.countersign(deal, evidence, sent=max(streamed.rows - late, 0))
                log.info("deal %s with %s is %s", deal.id[:12], call.caller.name, deal.state)
            elif deal.evidence.settlement.body != signed.body:
                raise RefusalError(wire.REASON_WRONG_STATE, f"the deal is already {deal.state}")
        return reply

    def _deal(self, learner: str, deal_name: str) -> Deal:
        deal = self._deals.get(deal_name)
        if deal is None or deal.peer != learner or deal.facts["role"] != "seller":
            raise RefusalError(wire.REASON_UNKNOWN_DEAL, "you have no deal with that id")
        waited = (clock.now() - deal.moved_at - deal.duration) / limits.MICROS_PER_SECOND
        if State.LAPSED in NEXT_STATES[deal.state] and waited > limits.DELIVER_WITHIN_SECONDS:
            return self._deals.move(deal, State.LAPSED)
        return deal

    def _open(self, call: Call[pb.Contract], acceptance: wire.Signed) -> None:
        if len(call.body.nonce) > limits.MAX_NONCE_BYTES:
            raise ProtocolError(f"a contract's nonce has at most {limits.MAX_NONCE_BYTES} bytes")
        item = self._for_sale(call.caller, call.body.offer)
        evidence = pb.Receipt(contract=call.request.signed)
        if not item.settings.approval:
            evidence.acceptance.CopyFrom(acceptance)
        with self._ledger.transaction():
            if not self._deals.get(deal_id(evidence.contract)):
                self._check_standing(call.caller.id, call.body, item)
                deal = self._deals.open(
                    "seller", call.caller.id, evidence, terms=item.listing.terms
                )
                log.info("deal %s with %s is %s", deal.id[:12], call.caller.name, deal.state)

    def _allowed(self, learner: Card, offer: pb.PriceOffer) -> Item:
        item = self._shelf.get(offer.listing, learner, with_ticks=not offer.HasField("live"))
        if offer.HasField("live") and not item.listing.live:
            raise RefusalError(wire.REASON_LISTING_CHANGED, "the listing is not live")
        if not item.may_buy(learner):
            raise RefusalError(wire.REASON_NOT_ALLOWED, "you may measure this listing, not buy it")
        if offer.edition != item.listing.edition:
            raise RefusalError(
                wire.REASON_LISTING_CHANGED, "records were withdrawn; measure the listing again"
            )
        return item

    def _releasable(self, learner: Card, deal: Deal) -> Item:
        item = self._allowed(learner, deal.contract.offer)
        if offers.from_wire(deal.contract.offer).epsilon > item.type.cap:
            raise RefusalError(wire.REASON_LISTING_CHANGED, "this ε is no longer on sale")
        return item

    def _for_sale(self, learner: Card, offer: pb.PriceOffer) -> Item:
        item = self._allowed(learner, offer)
        if not item.listing.for_sale:
            raise RefusalError(wire.REASON_NOT_FOR_SALE, "the listing can only be measured")
        if offer.terms_digest != offers.terms_digest(item.listing.terms):
            raise RefusalError(
                wire.REASON_LISTING_CHANGED, "the offer is not on the listing's terms of use"
            )
        live = offer.live if offer.HasField("live") else None
        most = offers.rows_on_offer(item.listing, live)
        fewest = most if live is not None or item.listing.HasField("row_listing") else 1
        if not fewest <= offer.rows <= most:
            raise ProtocolError(f"the offer's rows must be the listing's, {most}")
        debts = self._deals.bad_debts(learner.id, clock.now())
        limit = money.to_minor(self._home.settings.credit_limit)
        # A dispute over a free deal still counts, hence at least one minor unit each.
        if sum(max(deal.contract.offer.price, 1) for deal in debts) > limit:
            raise RefusalError(
                wire.REASON_CREDIT_LIMIT,
                f"you have {len(debts)} overdue or disputed debt(s) here; run `peer settle`, "
                "or ask its operator to run `peer clear`",
            )
        return item

    def _check_standing(self, learner: str, contract: pb.Contract, item: Item) -> None:
        oldest = clock.now() - limits.OFFER_LIFETIME_SECONDS * limits.MICROS_PER_SECOND
        answers = self._ledger.entries(
            ANSWERED, peer=learner, subject=contract.offer_id.hex(), since=oldest
        )
        if (
            not answers
            or not answers[0].facts["accepted"]
            or pb.PriceOffer.FromString(wire.Signed.FromString(answers[0].evidence).body)
            != contract.offer
            or offers.from_wire(contract.offer).epsilon > item.type.cap
            or any(
                deal.contract.offer_id == contract.offer_id and deal.facts["role"] == "seller"
                for deal in self._deals.opened_since(learner, oldest - _DAY)
            )
        ):
            raise RefusalError(
                wire.REASON_NO_STANDING_OFFER,
                "the contract matches no accepted offer that is unused and under an hour old",
            )
