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
from peer.learner import held, labels, negotiation, survey
from peer.learner.candidate import Candidate, at_once
from peer.learner.deal import Dealer, ProvenError, whole_delivery
from peer.learner.evidence import Evidence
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

    def begin(self, candidate: Candidate, accepted: pb.Contract) -> Terms | None:
        """Buy and check a sample of an accepted offer. Return the rest's terms, if all is well.

        Where there can be no sample, the rest is the whole, and is firm only if it must be. An
        operator who approves contracts by hand is asked only once.
        """
        whole, listing = accepted.offer, candidate.listing
        new = candidate.count.new(whole.epsilon)
        is_asked_once = listing.needs_approval and not listing.require_firm
        if listing.commission or is_asked_once or not listing.scopes:
            return Terms(accepted, new)
        with candidate.at_fault():
            parts, rung = (
                self._committed(candidate, accepted),
                self._kind.sample_rung(whole.epsilon),
            )
            picked, others = parts.split() if rung == whole.epsilon else [parts.stretches] * 2
            if not others or listing.needs_approval:
                return Terms(parts.entire(firm=listing.require_firm), new)
            sample = _priced(candidate, parts.contract(picked, rung, 0), Terms(accepted, new))
            waits = self._try_sample(candidate, sample, can_wait=rung == whole.epsilon)
            if candidate.audit == "passed":
                price = whole.price - sample.contract.offer.price
                rest = parts.contract(others, whole.epsilon, price)
                rest.firm = not waits
                return Terms(rest, new - sample.new)
        return None

    def _try_sample(self, candidate: Candidate, sample: Terms, *, can_wait: bool) -> bool:
        """Settle it and review by it, unless doubt makes it wait for the rest. Say if it does."""
        self.propose(candidate, sample, sample=True)
        checked = len(candidate.checks)
        self._receive(candidate)
        is_doubted = can_wait and any(check.is_doubtful for check in candidate.checks[checked:])
        if is_doubted and candidate.delivery and not candidate.listing.require_firm:
            candidate.delivery = None
            return True
        self._settle_samples(candidate)
        survey.review(self._task, candidate)
        return False

    def buy_sample(self, candidate: Candidate, accepted: pb.Contract) -> None:
        """Buy all of an offer that was only for a sample, and review the candidate by it."""
        assert candidate.interview is not None
        candidate.interview.keep()
        new = candidate.count.new(accepted.offer.epsilon)
        with candidate.at_fault():
            self.propose(candidate, Terms(accepted, new), sample=True)
            # What the seller counts as a sample depends on its cap, which is private.
            if (
                candidate.listing.require_firm
                and self._refusal(candidate) == envelope_pb2.REASON_NOT_ALLOWED
            ):
                candidate.deal = self._dealer(candidate).lapse(candidate.deal)
                firm = self._committed(candidate, accepted).entire(firm=True)
                self.propose(candidate, Terms(firm, new), sample=True)
            self.acquire(candidate)
        survey.review(self._task, candidate)

    def propose_firm(self, candidate: Candidate, accepted: pb.Contract, pledge: bytes) -> None:
        """Sign for all of an accepted offer at once, with no sample."""
        contract = self._committed(candidate, accepted).entire(firm=True)
        contract.pledge = pledge
        self.propose(candidate, Terms(contract, candidate.count.new(accepted.offer.epsilon)))

    def finish(self, candidate: Candidate) -> None:
        """Take the candidate's last deal as far as it will go, at its price."""
        self.await_approval([candidate])
        self.acquire(candidate)
        if candidate.delivery:
            self.pay(candidate)
        self.close(candidate)

    def propose(self, candidate: Candidate, terms: Terms, *, sample: bool = False) -> None:
        opening = Opening("learner", self._purchase, sample=sample, new=terms.new)
        with self._home.ledger.transaction():
            # The daemon may have signed a live period since the candidate was aimed.
            recent = self._home.deals.opened_since(candidate.card.id, candidate.subject.counted_at)
            spans = Scope.of(terms.contract.offer).spans & self._kind.span(candidate.listing)
            for offer in (deal.contract.offer for deal in recent if deal.is_live):
                if offer.listing == candidate.listing.name and Scope.of(offer).spans & spans:
                    raise UnreachableError(
                        "a live period has just begun on some of its rows; buy again"
                    )
            candidate.deals.append(
                self._home.deals.propose(candidate.card.id, terms.contract, opening)
            )

    def _refusal(self, candidate: Candidate) -> int | None:
        """Send the candidate's last contract, and return the reason if it is refused."""
        try:
            candidate.deal = self._dealer(candidate).agree(candidate.deal)
        except RefusalError as refusal:
            if refusal.reason == envelope_pb2.REASON_AWAITING_APPROVAL:
                self._send_labels(candidate)
            return refusal.reason
        except _SELLER_FAULTS:
            pass  # `acquire` meets the same fault, and charges it to the candidate
        return None

    def _send_labels(self, candidate: Candidate) -> None:
        """Each time that a commission is found waiting, since its seller does not back them up."""
        if candidate.deal.contract.HasField("commission"):
            sent = pb.Labels(
                deal=candidate.deal.id, table=labels.table_of(self._home, candidate.deal.contract)
            )
            try:
                candidate.link.call("SendLabels", sent, pb.LabelsReceived)
            except _SELLER_FAULTS as fault:
                log.warning("%s has not taken your labels: %s", candidate.name, fault)

    def await_approval(self, candidates: Sequence[Candidate]) -> None:
        """Stop before these deliveries, and so before their debts, while a contract waits.

        The other contracts are sent too, since their offers would expire during the wait.
        """
        if not any(
            candidate.listing.needs_approval or candidate.listing.commission
            for candidate in candidates
        ):
            return
        reasons = zip(candidates, at_once(self._refusal, candidates), strict=True)
        waiting = [
            candidate.name
            for candidate, why in reasons
            if why == envelope_pb2.REASON_AWAITING_APPROVAL
        ]
        if waiting:
            raise AwaitingApprovalError(
                f"the purchase waits for approval at {', '.join(waiting)}; repeat this command "
                "later, or go on without by `peer settle --give-up`"
            )

    def acquire(self, candidate: Candidate) -> None:
        """Take the last deal to a checked delivery, a dispute, or where its seller stops.

        A sample is settled at once. Any other sound delivery waits in the candidate for its bonus.
        """
        if candidate.deal.state is State.DISPUTED:
            candidate.audit, candidate.note = "failed", candidate.deal.settlement.complaint
        elif candidate.deal.state is State.LAPSED or candidate.audit != "passed":
            candidate.lose(candidate.note or "its deal lapsed")
        elif candidate.deal.is_open:
            self._receive(candidate)
        self._settle_samples(candidate)

    def _settle_samples(self, candidate: Candidate) -> None:
        if candidate.deal.opening.sample and candidate.delivery:
            self.pay(candidate)
        if doubted := _doubted(candidate):
            price, complaint = doubted.contract.offer.price, candidate.note[: limits.MAX_TEXT_CHARS]
            if candidate.failed:
                owed, came = pb.Settlement(outcome=pb.OUTCOME_DISPUTED, complaint=complaint), None
            else:
                owed, came = (
                    pb.Settlement(outcome=pb.OUTCOME_SETTLED, amount=price),
                    self._fetch(candidate, doubted),
                )
            candidate.deals[-2] = self._home.deals.owe(doubted, owed, came)
            candidate.held = held.of(self._home, candidate.card.id, candidate.listing.name)
        if candidate.deal.opening.sample:
            # The seller prices the rest by its own ledger, so it must hear of this first.
            with candidate.at_fault():
                candidate.deal = self._dealer(candidate).close(candidate.deal)

    def pay(self, candidate: Candidate, owed: pb.Settlement | None = None) -> None:
        """Record what the candidate's delivery earns, by default its price, and hold it."""
        owed = owed or pb.Settlement(amount=candidate.deal.contract.offer.price)
        owed.outcome = pb.OUTCOME_SETTLED
        candidate.deal, candidate.delivery = (
            self._home.deals.owe(candidate.deal, owed, candidate.delivery),
            None,
        )
        candidate.held = held.of(self._home, candidate.card.id, candidate.listing.name)

    def close(self, candidate: Candidate) -> None:
        """A seller that cannot be reached now is asked again by the next `buy` or `settle`."""
        for at, deal in enumerate(candidate.deals):
            with suppress(*_SELLER_FAULTS):
                candidate.deals[at] = self._dealer(candidate).close(deal)
        if not candidate.failed and all(deal.is_closed for deal in candidate.deals):
            for deal in candidate.deals:
                self._evidence.discard_delivered(deal.id)

    def _committed(self, candidate: Candidate, accepted: pb.Contract) -> _Parts:
        request = pb.CommitmentRequest(offer_id=accepted.offer_id)
        reply = candidate.link.call("Commit", request, pb.Commitment).reply
        stretches = self._stretches(candidate, accepted.offer, reply.body, reply.signed.ByteSize())
        return _Parts(accepted, reply.signed, stretches)

    def _stretches(
        self, candidate: Candidate, whole: pb.PriceOffer, commitment: pb.Commitment, size: int
    ) -> list[Stretch]:
        """The committed ranges, in stretches, less those that are already held at this rung."""
        kind, listing = self._kind, commitment.listing
        is_same = commitment.offer == whole and kind.draw_of(listing) == kind.draw_of(
            candidate.listing
        )
        if not is_same or listing.name != candidate.listing.name or size > limits.MAX_QUOTED_BYTES:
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
        if not candidate.held:
            return stretches
        keys, levels = candidate.held.records()
        have = keys[(levels >= scopes.level(whole.epsilon)) & spans.hold(keys)]
        lacking = [
            each
            for each in stretches
            if np.diff(have.searchsorted(each[0]))[0] * candidate.held.records_a_key < each[1]
        ]
        return lacking or stretches

    def _receive(self, candidate: Candidate) -> None:
        dealer, delivery, proof = self._dealer(candidate), None, tuple[envelope_pb2.Signed, ...]()
        with candidate.at_fault():
            try:
                candidate.deal = dealer.agree(candidate.deal)
                came = self._fetch(candidate, candidate.deal)
                candidate.deal = self._home.deals.move(candidate.deal, State.DELIVERED)
                delivery = whole_delivery(self._kind, came, candidate.deal)
                if doubted := _doubted(candidate):
                    sample = self._fetch(candidate, doubted)
                    came = replace(
                        came, chunks=[*sample.chunks, *came.chunks], spans=sample.spans | came.spans
                    )
                candidate.add_checks(
                    self._task.inspect(candidate.measurement, came) if self._task else ()
                )
            except ProvenError as error:
                proof = tuple(error.proof)
                raise
            except RefusalError as refusal:
                with suppress(*_SELLER_FAULTS):
                    candidate.deal = dealer.lapse(candidate.deal)
                    if (
                        candidate.deal.state is State.AGREED
                        and refusal.reason in commitments.WITHHELD
                    ):
                        self._dispute(
                            candidate,
                            f"the delivery was not completed: {refusal}",
                            refusal.evidence,
                        )
                raise
        if not candidate.failed:
            candidate.delivery = delivery
            return
        with self._home.ledger.transaction():
            survey.accuse(self._home, candidate)
            if candidate.deal.state is State.PROPOSED:
                return
            if proof or not candidate.deal.contract.firm:
                self._dispute(candidate, candidate.note, proof)
            elif candidate.deal.was_delivered:  # it is what was committed, so its price is owed
                candidate.delivery = delivery
                self.pay(candidate)

    def _fetch(self, candidate: Candidate, deal: Deal) -> Delivery:
        sample = candidate.deals[-2] if deal.contract.firm and len(candidate.deals) > 1 else None
        return self._dealer(candidate).fetch(
            deal, self._evidence, self._kind, candidate.listing, sample
        )

    def _dispute(
        self, candidate: Candidate, complaint: str, proof: Sequence[envelope_pb2.Signed]
    ) -> None:
        settlement = pb.Settlement(
            outcome=pb.OUTCOME_DISPUTED,
            complaint=complaint[: limits.MAX_TEXT_CHARS],
            proof=proof if candidate.deal.contract.firm else (),
        )
        candidate.deal = self._home.deals.owe(candidate.deal, settlement)

    def _dealer(self, candidate: Candidate) -> Dealer:
        return Dealer(self._home.deals, candidate.link)


def _priced(candidate: Candidate, sample: pb.Contract, whole: Terms) -> Terms:
    """A sample at its share of the whole's price, by the seller's count of what is new in it."""
    offer = whole.contract.offer
    count = negotiation.count(candidate, Scope.of(sample.offer).spans)[0]
    if count.total != sample.offer.rows:
        raise ProtocolError("it counts other records in its blocks than it committed to")
    share = min(
        count.new(sample.offer.epsilon) / (candidate.subject.billed.new(offer.epsilon) or 1), 1
    )
    sample.offer.price = math.ceil(offer.price * share)
    return Terms(sample, whole.new * share)


def _doubted(candidate: Candidate) -> Deal | None:
    """The sample that waits to be judged with the candidate's last deal, if one does."""
    return next((deal for deal in candidate.deals[-2:-1] if deal.state is State.DELIVERED), None)
