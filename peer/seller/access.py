"""What a learner may be offered, promised and sent. Each refusal names its reason."""

from peer.base import clock, limits
from peer.home import obstacles
from peer.home.deals import Deal
from peer.home.events import Countersigned, Sent
from peer.home.home import Home
from peer.protocol import offers
from peer.protocol.cards import Card
from peer.protocol.commitments import WITHHELD
from peer.protocol.refusal import RefusalError
from peer.protocol.scopes import Scope, Spans
from peer.protocol.states import State
from peer.seller import commissions, scoping
from peer.seller.shelf import Item, Shelf
from peer.v1 import envelope_pb2 as wire
from peer.v1 import market_pb2 as pb


class Access:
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
        check_edition(item, offer.edition)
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


def check_edition(item: Item, edition: int) -> None:
    if edition != item.listing.edition:
        raise RefusalError(
            wire.REASON_LISTING_CHANGED, "records were withdrawn; measure the listing again"
        )
