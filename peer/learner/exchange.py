"""The fair exchange with one seller: a commitment, a sample that is checked, then a firm contract.

Invariants:
- a complaint that only this learner can check never voids the price of a firm contract;
- a firm contract is disputed only with proof, in the seller's own signed messages;
- a sample that leaves doubt is judged with the rest, if its seller lets that be not firm;
- a sample's price and the rest's add up to the price that was accepted.
"""

import logging
import math
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from peer.base import limits
from peer.base.errors import AwaitingApprovalError, ProtocolError, UnreachableError
from peer.home.deals import Deal
from peer.home.events import Opening
from peer.home.holdings import Delivery
from peer.home.home import Home
from peer.kinds.base import Kind
from peer.kinds.buying import Task
from peer.learner import held, labels, shortlist, survey
from peer.learner.deal import Dealer, ProvenError, whole_delivery
from peer.learner.evidence import Evidence
from peer.learner.lot import Lot, at_once
from peer.protocol import commitments, offers, scopes
from peer.protocol.refusal import RefusalError
from peer.protocol.scopes import Scope, Spans
from peer.protocol.states import State
from peer.v1 import envelope_pb2
from peer.v1 import market_pb2 as pb

log = logging.getLogger("peer")

_SELLER_FAULTS = (UnreachableError, RefusalError, ProtocolError)
# The blocks are cut into at most so many stretches, and the sample takes one of every few in a row.
_STRETCHES, _ONE_IN = 64, 4

# A range of keys, and how many records it has.
Stretch = tuple[tuple[int, int], int]


class Terms(NamedTuple):
    contract: pb.Contract
    new: float  # the sum of the rises in ε that its price is for


@dataclass(frozen=True)
class _Parts:
    """An accepted offer, in the stretches of blocks that its seller has committed to."""

    accepted: pb.Contract
    commitment: envelope_pb2.Signed
    stretches: list[Stretch]

    def contract(self, chosen: Sequence[Stretch], epsilon: float, price: int) -> pb.Contract:
        whole = self.accepted.offer
        spans = Scope.of(whole).spans & Spans.of(span for span, _ in chosen)
        terms = offers.part_of(whole, spans, epsilon, sum(rows for _, rows in chosen), price)
        return pb.Contract(offer_id=self.accepted.offer_id, offer=terms, commitment=self.commitment)

    def entire(self, *, firm: bool) -> pb.Contract:
        whole = self.accepted.offer
        contract = self.contract(self.stretches, whole.epsilon, whole.price)
        contract.firm = firm
        return contract

    def split(self) -> tuple[list[Stretch], list[Stretch]]:
        """A random quarter, and the others."""
        every = self.stretches
        picked = [secrets.choice(every[at : at + _ONE_IN]) for at in range(0, len(every), _ONE_IN)]
        # Or a seller could hide its junk in one large block, beside many small sound ones.
        usual = sum(rows for _, rows in every) / len(every)
        picked = [each for each in every if each in picked or each[1] > 2 * usual]
        return picked, [each for each in every if each not in picked]


class Exchange:
    def __init__(
        self, home: Home, kind: Kind, task: Task[Any] | None, evidence: Evidence, purchase: str
    ) -> None:
        """With no `task`, a delivery is checked only against its commitment."""
        self._home, self._kind, self._task = home, kind, task
        self._evidence, self._purchase = evidence, purchase

    def begin(self, lot: Lot, accepted: pb.Contract) -> Terms | None:
        """Buy and check a sample of an accepted offer. Return the rest's terms, if all is well.

        Where there can be no sample, the rest is the whole, and is firm only if it must be. An
        operator who approves contracts by hand is asked only once.
        """
        whole, listing = accepted.offer, lot.listing
        new = lot.count.new(whole.epsilon)
        is_asked_once = listing.needs_approval and not listing.require_firm
        if listing.commission or is_asked_once or not listing.scopes:
            return Terms(accepted, new)
        with lot.at_fault():
            parts, rung = self._committed(lot, accepted), self._kind.sample_rung(whole.epsilon)
            picked, others = parts.split() if rung == whole.epsilon else [parts.stretches] * 2
            if not others or listing.needs_approval:
                return Terms(parts.entire(firm=listing.require_firm), new)
            sample = _priced(lot, parts.contract(picked, rung, 0), Terms(accepted, new))
            waits = self._try_sample(lot, sample, can_wait=rung == whole.epsilon)
            if lot.audit == "passed":
                price = whole.price - sample.contract.offer.price
                rest = parts.contract(others, whole.epsilon, price)
                rest.firm = not waits
                return Terms(rest, new - sample.new)
        return None

    def _try_sample(self, lot: Lot, sample: Terms, *, can_wait: bool) -> bool:
        """Settle it and review the lot, unless doubt makes it wait for the rest. Say if it does."""
        self.propose(lot, sample, sample=True)
        checked = len(lot.checks)
        self._receive(lot)
        is_doubted = can_wait and any(check.is_doubtful for check in lot.checks[checked:])
        if is_doubted and lot.delivery and not lot.listing.require_firm:
            lot.delivery = None
            return True
        self._settle_samples(lot)
        survey.review(self._task, lot)
        return False

    def buy_sample(self, lot: Lot, accepted: pb.Contract) -> None:
        """Buy all of an offer that was only for a sample, and review the lot by it."""
        assert lot.interview is not None
        lot.interview.keep()
        new = lot.count.new(accepted.offer.epsilon)
        with lot.at_fault():
            self.propose(lot, Terms(accepted, new), sample=True)
            # What the seller counts as a sample depends on its cap, which is private.
            if lot.listing.require_firm and self._refusal(lot) == envelope_pb2.REASON_NOT_ALLOWED:
                lot.deal = self._dealer(lot).lapse(lot.deal)
                firm = self._committed(lot, accepted).entire(firm=True)
                self.propose(lot, Terms(firm, new), sample=True)
            self.acquire(lot)
        survey.review(self._task, lot)

    def propose_firm(self, lot: Lot, accepted: pb.Contract, pledge: bytes) -> None:
        """Sign for all of an accepted offer at once, with no sample."""
        contract = self._committed(lot, accepted).entire(firm=True)
        contract.pledge = pledge
        self.propose(lot, Terms(contract, lot.count.new(accepted.offer.epsilon)))

    def finish(self, lot: Lot) -> None:
        """Take the lot's last deal as far as it will go, at its price."""
        self.await_approval([lot])
        self.acquire(lot)
        if lot.delivery:
            self.pay(lot)
        self.close(lot)

    def propose(self, lot: Lot, terms: Terms, *, sample: bool = False) -> None:
        opening = Opening("learner", self._purchase, sample=sample, new=terms.new)
        with self._home.ledger.transaction():
            # The daemon may have signed a live period since the lot was aimed.
            recent = self._home.deals.opened_since(lot.card.id, lot.subject.counted_at)
            spans = Scope.of(terms.contract.offer).spans & self._kind.span(lot.listing)
            for offer in (deal.contract.offer for deal in recent if deal.is_live):
                if offer.listing == lot.listing.name and Scope.of(offer).spans & spans:
                    raise UnreachableError(
                        "a live period has just begun on some of its rows; buy again"
                    )
            lot.deals.append(self._home.deals.propose(lot.card.id, terms.contract, opening))

    def _refusal(self, lot: Lot) -> int | None:
        """Send the lot's last contract, and return the reason if it is refused."""
        try:
            lot.deal = self._dealer(lot).agree(lot.deal)
        except RefusalError as refusal:
            if refusal.reason == envelope_pb2.REASON_AWAITING_APPROVAL:
                self._send_labels(lot)
            return refusal.reason
        except _SELLER_FAULTS:
            pass  # `acquire` meets the same fault, and charges it to the lot
        return None

    def _send_labels(self, lot: Lot) -> None:
        """Each time that a commission is found waiting, since its seller does not back them up."""
        if lot.deal.contract.HasField("commission"):
            sent = pb.Labels(deal=lot.deal.id, table=labels.table_of(self._home, lot.deal.contract))
            try:
                lot.link.call("SendLabels", sent, pb.LabelsReceived)
            except _SELLER_FAULTS as fault:
                log.warning("%s has not taken your labels: %s", lot.name, fault)

    def await_approval(self, lots: Sequence[Lot]) -> None:
        """Stop before these deliveries, and so before their debts, while a contract waits.

        The other contracts are sent too, since their offers would expire during the wait.
        """
        if not any(lot.listing.needs_approval or lot.listing.commission for lot in lots):
            return
        reasons = zip(lots, at_once(self._refusal, lots), strict=True)
        waiting = [lot.name for lot, why in reasons if why == envelope_pb2.REASON_AWAITING_APPROVAL]
        if waiting:
            raise AwaitingApprovalError(
                f"the purchase waits for approval at {', '.join(waiting)}; repeat this command "
                "later, or go on without by `peer settle --give-up`"
            )

    def acquire(self, lot: Lot) -> None:
        """Take the lot's last deal to a checked delivery, a dispute, or where its seller stops.

        A sample is settled at once. Any other sound delivery waits in the lot for its bonus.
        """
        if lot.deal.state is State.DISPUTED:
            lot.audit, lot.note = "failed", lot.deal.settlement.complaint
        elif lot.deal.state is State.LAPSED or lot.audit != "passed":
            lot.lose(lot.note or "its deal lapsed")
        elif lot.deal.is_open:
            self._receive(lot)
        self._settle_samples(lot)

    def _settle_samples(self, lot: Lot) -> None:
        if lot.deal.opening.sample and lot.delivery:
            self.pay(lot)
        if doubted := _doubted(lot):
            price, complaint = doubted.contract.offer.price, lot.note[: limits.MAX_TEXT_CHARS]
            if lot.failed:
                owed, came = pb.Settlement(outcome=pb.OUTCOME_DISPUTED, complaint=complaint), None
            else:
                owed, came = (
                    pb.Settlement(outcome=pb.OUTCOME_SETTLED, amount=price),
                    self._fetch(lot, doubted),
                )
            lot.deals[-2] = self._home.deals.owe(doubted, owed, came)
            lot.held = held.of(self._home, lot.card.id, lot.listing.name)
        if lot.deal.opening.sample:
            # The seller prices the rest by its own ledger, so it must hear of this first.
            with lot.at_fault():
                lot.deal = self._dealer(lot).close(lot.deal)

    def pay(self, lot: Lot, owed: pb.Settlement | None = None) -> None:
        """Record what the lot's delivery earns, by default its price, and hold it."""
        owed = owed or pb.Settlement(amount=lot.deal.contract.offer.price)
        owed.outcome = pb.OUTCOME_SETTLED
        lot.deal, lot.delivery = self._home.deals.owe(lot.deal, owed, lot.delivery), None
        lot.held = held.of(self._home, lot.card.id, lot.listing.name)

    def close(self, lot: Lot) -> None:
        """A seller that cannot be reached now is asked again by the next `buy` or `settle`."""
        for at, deal in enumerate(lot.deals):
            with suppress(*_SELLER_FAULTS):
                lot.deals[at] = self._dealer(lot).close(deal)
        if not lot.failed and all(deal.is_closed for deal in lot.deals):
            for deal in lot.deals:
                self._evidence.discard_delivered(deal.id)

    def _committed(self, lot: Lot, accepted: pb.Contract) -> _Parts:
        request = pb.CommitmentRequest(offer_id=accepted.offer_id)
        reply = lot.link.call("Commit", request, pb.Commitment).reply
        stretches = self._stretches(lot, accepted.offer, reply.body, reply.signed.ByteSize())
        return _Parts(accepted, reply.signed, stretches)

    def _stretches(
        self, lot: Lot, whole: pb.PriceOffer, commitment: pb.Commitment, size: int
    ) -> list[Stretch]:
        """The committed ranges, in stretches, less those that are already held at this rung."""
        kind, listing = self._kind, commitment.listing
        is_same = commitment.offer == whole and kind.draw_of(listing) == kind.draw_of(lot.listing)
        if not is_same or listing.name != lot.listing.name or size > limits.MAX_QUOTED_BYTES:
            raise ProtocolError("its commitment is for another offer or draw, or is too large")
        ranges = list(commitments.ranges(commitment).items())
        spans = Scope.of(whole).spans
        if not all(spans & Spans(span) for span, _ in ranges):
            raise ProtocolError("its commitment has a block outside the offer's scope")
        length = -(-len(ranges) // _STRETCHES)
        parts = (ranges[at : at + length] for at in range(0, len(ranges), length))
        stretches = [
            ((part[0][0][0], part[-1][0][1]), sum(rows for _, rows in part)) for part in parts
        ]
        if not lot.held:
            return stretches
        keys, levels = lot.held.records()
        have = keys[(levels >= scopes.level(whole.epsilon)) & spans.hold(keys)]
        lacking = [
            each
            for each in stretches
            if np.diff(have.searchsorted(each[0]))[0] * lot.held.records_a_key < each[1]
        ]
        return lacking or stretches

    def _receive(self, lot: Lot) -> None:
        dealer, delivery, proof = self._dealer(lot), None, tuple[envelope_pb2.Signed, ...]()
        with lot.at_fault():
            try:
                lot.deal = dealer.agree(lot.deal)
                came = self._fetch(lot, lot.deal)
                lot.deal = self._home.deals.move(lot.deal, State.DELIVERED)
                delivery = whole_delivery(self._kind, came, lot.deal)
                if doubted := _doubted(lot):
                    sample = self._fetch(lot, doubted)
                    came = replace(
                        came, chunks=[*sample.chunks, *came.chunks], spans=sample.spans | came.spans
                    )
                lot.add_checks(self._task.inspect(lot.measurement, came) if self._task else ())
            except ProvenError as error:
                proof = tuple(error.proof)
                raise
            except RefusalError as refusal:
                with suppress(*_SELLER_FAULTS):
                    lot.deal = dealer.lapse(lot.deal)
                    if lot.deal.state is State.AGREED and refusal.reason in commitments.WITHHELD:
                        self._dispute(
                            lot, f"the delivery was not completed: {refusal}", refusal.evidence
                        )
                raise
        if not lot.failed:
            lot.delivery = delivery
            return
        with self._home.ledger.transaction():
            survey.accuse(self._home, lot)
            if lot.deal.state is State.PROPOSED:
                return
            if proof or not lot.deal.contract.firm:
                self._dispute(lot, lot.note, proof)
            elif lot.deal.was_delivered:  # it is what was committed, so its price is owed
                lot.delivery = delivery
                self.pay(lot)

    def _fetch(self, lot: Lot, deal: Deal) -> Delivery:
        sample = lot.deals[-2] if deal.contract.firm and len(lot.deals) > 1 else None
        return self._dealer(lot).fetch(deal, self._evidence, self._kind, lot.listing, sample)

    def _dispute(self, lot: Lot, complaint: str, proof: Sequence[envelope_pb2.Signed]) -> None:
        settlement = pb.Settlement(
            outcome=pb.OUTCOME_DISPUTED,
            complaint=complaint[: limits.MAX_TEXT_CHARS],
            proof=proof if lot.deal.contract.firm else (),
        )
        lot.deal = self._home.deals.owe(lot.deal, settlement)

    def _dealer(self, lot: Lot) -> Dealer:
        return Dealer(self._home.deals, lot.link)


def _priced(lot: Lot, sample: pb.Contract, whole: Terms) -> Terms:
    """A sample at its share of the whole's price, by the seller's count of what is new in it."""
    offer = whole.contract.offer
    count = shortlist.count(lot, Scope.of(sample.offer).spans)[0]
    if count.total != sample.offer.rows:
        raise ProtocolError("it counts other records in its blocks than it committed to")
    share = min(count.new(sample.offer.epsilon) / (lot.subject.billed.new(offer.epsilon) or 1), 1)
    sample.offer.price = math.ceil(offer.price * share)
    return Terms(sample, whole.new * share)


def _doubted(lot: Lot) -> Deal | None:
    """The sample that waits to be judged with the lot's last deal, if one does."""
    return next((deal for deal in lot.deals[-2:-1] if deal.state is State.DELIVERED), None)
