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
from peer.learner import held, labels
from peer.learner.candidate import Candidate, at_once
from peer.learner.deal import Dealer, Evidence, ProvenError, whole_delivery
from peer.protocol import commitments, offers, scopes
from peer.protocol.envelope import RefusalError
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

    def begin(self, seller: Candidate, accepted: pb.Contract) -> Terms | None:
        """Buy and check a sample of an accepted offer. Return the rest's terms, if all is well.

        Where there can be no sample, the rest is the whole, and is firm only if it must be. An
        operator who approves contracts by hand is asked only once.
        """
        whole, listing = accepted.offer, seller.listing
        new = seller.count.new(whole.epsilon)
        is_asked_once = listing.needs_approval and not listing.require_firm
        if listing.commission or is_asked_once or not listing.scopes:
            return Terms(accepted, new)
        with seller.at_fault():
            parts, rung = self._committed(seller, accepted), self._kind.sample_rung(whole.epsilon)
            picked, others = parts.split() if rung == whole.epsilon else [parts.stretches] * 2
            if not others or listing.needs_approval:
                return Terms(parts.entire(firm=listing.require_firm), new)
            sample = _priced(seller, parts.contract(picked, rung, 0), Terms(accepted, new))
            waits = self._try_sample(seller, sample, can_wait=rung == whole.epsilon)
            if seller.audit == "passed":
                price = whole.price - sample.contract.offer.price
                rest = parts.contract(others, whole.epsilon, price)
                rest.firm = not waits
                return Terms(rest, new - sample.new)
        return None

    def _try_sample(self, seller: Candidate, sample: Terms, *, can_wait: bool) -> bool:
        """Settle it and review by it, unless doubt makes it wait for the rest. Say if it does."""
        self.propose(seller, sample, sample=True)
        checked = len(seller.checks)
        self._receive(seller)
        is_doubted = can_wait and any(check.is_doubtful for check in seller.checks[checked:])
        if is_doubted and seller.delivery and not seller.listing.require_firm:
            seller.delivery = None
            return True
        self._settle_samples(seller)
        seller.review(self._task)
        return False

    def buy_sample(self, seller: Candidate, accepted: pb.Contract) -> None:
        """Buy all of an offer that was only for a sample, and review the listing by it."""
        seller.keep_answers()
        new = seller.count.new(accepted.offer.epsilon)
        with seller.at_fault():
            self.propose(seller, Terms(accepted, new), sample=True)
            # What the seller counts as a sample depends on its cap, which is private.
            if (
                seller.listing.require_firm
                and self._refusal(seller) == envelope_pb2.REASON_NOT_ALLOWED
            ):
                seller.deal = self._dealer(seller).lapse(seller.deal)
                firm = self._committed(seller, accepted).entire(firm=True)
                self.propose(seller, Terms(firm, new), sample=True)
            self.acquire(seller)
        seller.review(self._task)

    def propose_firm(self, seller: Candidate, accepted: pb.Contract, pledge: bytes) -> None:
        """Sign for all of an accepted offer at once, with no sample."""
        contract = self._committed(seller, accepted).entire(firm=True)
        contract.pledge = pledge
        self.propose(seller, Terms(contract, seller.count.new(accepted.offer.epsilon)))

    def finish(self, seller: Candidate) -> None:
        """Take the last deal as far as it will go, at its price."""
        self.await_approval([seller])
        self.acquire(seller)
        if seller.delivery:
            self.pay(seller)
        self.close(seller)

    def propose(self, seller: Candidate, terms: Terms, *, sample: bool = False) -> None:
        opening = Opening("learner", self._purchase, sample=sample, new=terms.new)
        with self._home.ledger.transaction():
            # The daemon may have signed a live period since the records were counted.
            recent = self._home.deals.opened_since(seller.card.id, seller.subject.counted_at)
            spans = Scope.of(terms.contract.offer).spans & self._kind.span(seller.listing)
            for offer in (deal.contract.offer for deal in recent if deal.is_live):
                if offer.listing == seller.listing.name and Scope.of(offer).spans & spans:
                    raise UnreachableError(
                        "a live period has just begun on some of its rows; buy again"
                    )
            seller.deals.append(self._home.deals.propose(seller.card.id, terms.contract, opening))

    def _refusal(self, seller: Candidate) -> int | None:
        """Send the last contract, and return the reason if it is refused."""
        try:
            seller.deal = self._dealer(seller).agree(seller.deal)
        except RefusalError as refusal:
            if refusal.reason == envelope_pb2.REASON_AWAITING_APPROVAL:
                self._send_labels(seller)
            return refusal.reason
        except _SELLER_FAULTS:
            pass  # `acquire` meets the same fault, and charges it to the seller
        return None

    def _send_labels(self, seller: Candidate) -> None:
        """Each time that a commission is found waiting, since its seller does not back them up."""
        if seller.deal.contract.HasField("commission"):
            sent = pb.Labels(
                deal=seller.deal.id, table=labels.table_of(self._home, seller.deal.contract)
            )
            try:
                seller.link.call("SendLabels", sent, pb.LabelsReceived)
            except _SELLER_FAULTS as fault:
                log.warning("%s has not taken your labels: %s", seller.name, fault)

    def await_approval(self, sellers: Sequence[Candidate]) -> None:
        """Stop before these deliveries, and so before their debts, while a contract waits.

        The other contracts are sent too, since their offers would expire during the wait.
        """
        if not any(
            seller.listing.needs_approval or seller.listing.commission for seller in sellers
        ):
            return
        reasons = zip(sellers, at_once(self._refusal, sellers), strict=True)
        waiting = [
            seller.name for seller, why in reasons if why == envelope_pb2.REASON_AWAITING_APPROVAL
        ]
        if waiting:
            raise AwaitingApprovalError(
                f"the purchase waits for approval at {', '.join(waiting)}; repeat this command "
                "later, or go on without by `peer settle --give-up`"
            )

    def acquire(self, seller: Candidate) -> None:
        """Take the last deal to a checked delivery, a dispute, or where its seller stops.

        A sample is settled at once. Any other sound delivery waits for its bonus.
        """
        if seller.deal.state is State.DISPUTED:
            seller.audit, seller.note = "failed", seller.deal.settlement.complaint
        elif seller.deal.state is State.LAPSED or seller.audit != "passed":
            seller.lose(seller.note or "its deal lapsed")
        elif seller.deal.is_open:
            self._receive(seller)
        self._settle_samples(seller)

    def _settle_samples(self, seller: Candidate) -> None:
        if seller.deal.opening.sample and seller.delivery:
            self.pay(seller)
        if doubted := _doubted(seller):
            if seller.failed:
                seller.deals[-2] = self._disputed(doubted, seller.note)
            else:
                seller.deals[-2] = self._paid(seller, doubted, self._fetch(seller, doubted))
        if seller.deal.opening.sample:
            # The seller prices the rest by its own ledger, so it must hear of this first.
            with seller.at_fault():
                seller.deal = self._dealer(seller).close(seller.deal)

    def pay(self, seller: Candidate, owed: pb.Settlement | None = None) -> None:
        """Record what the waiting delivery earns, by default its price, and hold it."""
        seller.deal = self._paid(seller, seller.deal, seller.delivery, owed)
        seller.delivery = None

    def _paid(
        self,
        seller: Candidate,
        deal: Deal,
        came: Delivery | None,
        owed: pb.Settlement | None = None,
    ) -> Deal:
        owed = owed or pb.Settlement(amount=deal.contract.offer.price)
        owed.outcome = pb.OUTCOME_SETTLED
        deal = self._home.deals.owe(deal, owed, came)
        seller.held = held.of(self._home, seller.card.id, seller.listing.name)
        return deal

    def close(self, seller: Candidate) -> None:
        """A seller that cannot be reached now is asked again by the next `buy` or `settle`."""
        for at, deal in enumerate(seller.deals):
            with suppress(*_SELLER_FAULTS):
                seller.deals[at] = self._dealer(seller).close(deal)
        if not seller.failed and all(deal.is_closed for deal in seller.deals):
            for deal in seller.deals:
                self._evidence.discard_delivered(deal.id)

    def _committed(self, seller: Candidate, accepted: pb.Contract) -> _Parts:
        request = pb.CommitmentRequest(offer_id=accepted.offer_id)
        reply = seller.link.call("Commit", request, pb.Commitment).reply
        listing, draw_of = reply.body.listing, self._kind.draw_of
        if (
            reply.body.offer != accepted.offer
            or (listing.name, draw_of(listing)) != (seller.listing.name, draw_of(seller.listing))
            or reply.signed.ByteSize() > limits.MAX_QUOTED_BYTES
        ):
            raise ProtocolError("its commitment is for another offer or draw, or is too large")
        return _Parts(accepted, reply.signed, _stretches(reply.body, seller.held))

    def _receive(self, seller: Candidate) -> None:
        dealer, delivery = self._dealer(seller), None
        proof: Sequence[envelope_pb2.Signed] = ()
        with seller.at_fault():
            try:
                seller.deal = dealer.agree(seller.deal)
                came = self._fetch(seller, seller.deal)
                seller.deal = self._home.deals.move(seller.deal, State.DELIVERED)
                delivery = whole_delivery(self._kind, came, seller.deal)
                if doubted := _doubted(seller):
                    sample = self._fetch(seller, doubted)
                    came = replace(
                        came, chunks=[*sample.chunks, *came.chunks], spans=sample.spans | came.spans
                    )
                seller.add_checks(
                    self._task.inspect(seller.measurement, came) if self._task else ()
                )
            except ProvenError as error:
                proof = error.proof
                raise
            except RefusalError as refusal:
                with suppress(*_SELLER_FAULTS):
                    seller.deal = dealer.lapse(seller.deal)
                    if seller.deal.state is State.AGREED and refusal.reason in commitments.WITHHELD:
                        complaint = f"the delivery was not completed: {refusal}"
                        seller.deal = self._disputed(seller.deal, complaint, refusal.evidence)
                raise
        if not seller.failed:
            seller.delivery = delivery
            return
        with self._home.ledger.transaction():
            seller.accuse(self._home)
            if seller.deal.state is State.PROPOSED:
                return
            if proof or not seller.deal.contract.firm:
                seller.deal = self._disputed(seller.deal, seller.note, proof)
            elif seller.deal.was_delivered:  # it is what was committed, so its price is owed
                seller.deal = self._paid(seller, seller.deal, delivery)

    def _fetch(self, seller: Candidate, deal: Deal) -> Delivery:
        sample = seller.deals[-2] if deal.contract.firm and len(seller.deals) > 1 else None
        return self._dealer(seller).fetch(deal, self._evidence, self._kind, seller.listing, sample)

    def _disputed(
        self, deal: Deal, complaint: str, proof: Sequence[envelope_pb2.Signed] = ()
    ) -> Deal:
        settlement = pb.Settlement(
            outcome=pb.OUTCOME_DISPUTED,
            complaint=complaint[: limits.MAX_TEXT_CHARS],
            proof=proof if deal.contract.firm else (),
        )
        return self._home.deals.owe(deal, settlement)

    def _dealer(self, seller: Candidate) -> Dealer:
        return Dealer(self._home.deals, seller.link)


def _stretches(commitment: pb.Commitment, had: held.Held | None) -> list[Stretch]:
    """The committed ranges, in stretches, less those that are already held at this rung."""
    ranges, spans = list(commitments.ranges(commitment).items()), Scope.of(commitment.offer).spans
    if not all(spans & Spans(span) for span, _ in ranges):
        raise ProtocolError("its commitment has a block outside the offer's scope")
    length = -(-len(ranges) // _STRETCHES)
    parts = (ranges[at : at + length] for at in range(0, len(ranges), length))
    stretches = [((part[0][0][0], part[-1][0][1]), sum(rows for _, rows in part)) for part in parts]
    if not had:
        return stretches
    keys, levels = had.records()
    have = keys[(levels >= scopes.level(commitment.offer.epsilon)) & spans.hold(keys)]
    lacking = [
        (span, rows)
        for span, rows in stretches
        if np.diff(have.searchsorted(span))[0] * had.records_a_key < rows
    ]
    return lacking or stretches


def _priced(seller: Candidate, sample: pb.Contract, whole: Terms) -> Terms:
    """A sample at its share of the whole's price, by the seller's count of what is new in it."""
    offer = whole.contract.offer
    count = seller.counted(Scope.of(sample.offer).spans)[0]
    if count.total != sample.offer.rows:
        raise ProtocolError("it counts other records in its blocks than it committed to")
    share = min(
        count.new(sample.offer.epsilon) / (seller.subject.billed.new(offer.epsilon) or 1), 1
    )
    sample.offer.price = math.ceil(offer.price * share)
    return Terms(sample, whole.new * share)


def _doubted(seller: Candidate) -> Deal | None:
    """The sample that waits to be judged with the last deal, if one does."""
    return next((deal for deal in seller.deals[-2:-1] if deal.state is State.DELIVERED), None)
