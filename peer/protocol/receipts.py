"""Verifying a deal's signed messages offline: as a receipt, a record or a transcript. No I/O.

A receipt is a whole deal, for anyone. A record is a deal so far, with its payments, as its two
parties pass it to each other. Of both, it is checked that:
1. the learner signed the contract and any settlement, and the seller any answer to them, each
   addressed to the other;
2. the acceptance and the settlement name that contract, and the countersignature that settlement;
3. the amount obeys the contract, and any reckoning of the bonus.
"""

import json
import math
from collections import Counter
from dataclasses import asdict, dataclass, replace

from google.protobuf import message_factory
from google.protobuf.message import DecodeError

from peer.base import clock, limits, money
from peer.base.errors import ProtocolError, VerificationError
from peer.protocol import cards, commitments, envelope, offers
from peer.protocol.cards import Card
from peer.protocol.commitments import ExaminerOf
from peer.protocol.envelope import RefusalError
from peer.protocol.scopes import Spans
from peer.protocol.states import STATE_OF_OUTCOME, State, deal_id, price_for
from peer.v1 import accounts_pb2, envelope_pb2
from peer.v1 import market_pb2 as pb

FILE_FORMAT = "peermarket receipt 1"
TRANSCRIPT_SUFFIX = ".transcript"
MAX_PAYMENTS = 64  # for one deal
MAX_REFERENCE_CHARS = 140
_LAST_TIME = 7_030 * 365 * limits.MICROS_PER_DAY


@dataclass(frozen=True)
class Receipt:
    """What two peers signed. Money is in major units."""

    deal: str
    learner: str
    learner_id: str
    seller: str
    seller_id: str
    listing: str
    rows: int
    epsilon: float
    price: float
    terms_digest: str
    outcome: str
    amount: float
    shapley: float
    complaint: str
    signed_at: str
    # What a verifier finds. The file does not hold these.
    firm: bool = False
    bonus_checked: bool = False  # against the value and the budget that the contract pledged
    at_fault: str = ""  # in the dispute of a firm contract: "seller" or "learner"
    finding: str = ""
    currency: str = ""


_FOUND = ("firm", "bonus_checked", "at_fault", "finding", "currency")


def is_firm_dispute(contract: pb.Contract, settlement: pb.Settlement) -> bool:
    return contract.firm and settlement.outcome == pb.OUTCOME_DISPUTED


def check_settlement(contract: pb.Contract, settlement: pb.Settlement) -> None:
    """The rule that a seller applies before it countersigns, and a verifier after."""
    if (
        settlement.outcome not in STATE_OF_OUTCOME
        or not math.isfinite(settlement.shapley)
        or len(settlement.complaint) > limits.MAX_TEXT_CHARS
        or not 0 <= settlement.amount <= limits.MAX_MONEY_MINOR
        or (settlement.amount and settlement.outcome != pb.OUTCOME_SETTLED)
        or settlement.ticks > (contract.offer.rows if contract.offer.HasField("live") else 0)
        or len(settlement.reckoning_digest) > limits.MAX_NONCE_BYTES
        or (settlement.counted and not settlement.ticks)
        or len(settlement.proof) > limits.MAX_PROOF_MESSAGES * is_firm_dispute(contract, settlement)
    ):
        raise RefusalError(
            envelope_pb2.REASON_MALFORMED, "a field of the settlement is outside its range"
        )
    Spans.from_wire(settlement.counted)
    least = price_for(contract, settlement.ticks)
    if settlement.outcome == pb.OUTCOME_SETTLED and settlement.amount < least:
        raise RefusalError(
            envelope_pb2.REASON_UNDERPAID, "the settlement pays less than the contract's price"
        )
    if settlement.HasField("reckoning"):
        from peer.protocol import reckoning  # it loads NumPy

        if settlement.amount < reckoning.least_amount(contract, settlement.reckoning):
            raise RefusalError(
                envelope_pb2.REASON_UNDERPAID, "the settlement pays less than its own reckoning"
            )


def _verify_steps(
    evidence: pb.Receipt, learner: Card, seller: Card
) -> tuple[pb.Contract, pb.Settlement]:
    """Check the contract, and each later message that is there. The settlement may be empty."""
    contract = envelope.verify(evidence.contract, pb.Contract, learner, seller.id).body
    named, settlement = set(), pb.Settlement()
    if evidence.HasField("acceptance"):
        named.add(envelope.verify(evidence.acceptance, pb.Acceptance, seller, learner.id).body.deal)
    if evidence.HasField("settlement"):
        settlement = envelope.verify(evidence.settlement, pb.Settlement, learner, seller.id).body
        named.add(settlement.deal)
    if named != {deal_id(evidence.contract)}:
        raise ProtocolError("its messages are of different deals")
    if evidence.HasField("countersignature"):
        closing = envelope.verify(
            evidence.countersignature, pb.Countersignature, seller, learner.id
        )
        settled = envelope.digest(evidence.settlement.body)
        if not evidence.HasField("settlement") or closing.body.settlement_digest != settled:
            raise ProtocolError("its messages are of different deals, or settlements")
    if evidence.HasField("settlement"):
        check_settlement(contract, settlement)
    return contract, settlement


def is_final(evidence: pb.Receipt) -> bool:
    """Whether it makes a receipt. A seller may not have countersigned a firm contract's dispute."""
    contract = pb.Contract.FromString(evidence.contract.body)
    is_disputed = is_firm_dispute(contract, pb.Settlement.FromString(evidence.settlement.body))
    is_closed = evidence.HasField("countersignature") or is_disputed
    return evidence.HasField("acceptance") and is_closed


def to_json(evidence: pb.Receipt) -> str:
    # No signature covers what the other party added around its messages, so `verify` refuses it.
    evidence.DiscardUnknownFields()
    return _file_text(evidence, _verify_evidence(evidence))


def verify(content: str | bytes, examiner_of: ExaminerOf | None = None) -> Receipt:
    """The file must hold nothing but the cards and the messages, and a true summary of them.

    With `examiner_of`, the dispute of a firm contract is judged too.
    """
    document, evidence = cards.parse_file(
        content, pb.Receipt, "it is not a receipt, or it was altered"
    )
    evidence.DiscardUnknownFields()
    receipt = _verify_evidence(evidence)
    if document != json.loads(_file_text(evidence, receipt)):
        raise VerificationError("the receipt was altered: it differs from what was signed")
    if examiner_of and receipt.firm and receipt.outcome == State.DISPUTED:
        parties = cards.verify(evidence.learner), cards.verify(evidence.seller)
        ruling = commitments.judge(evidence, *parties, examiner_of)
        return replace(receipt, at_fault=ruling.at_fault, finding=ruling.why)
    return receipt


def _file_text(evidence: pb.Receipt, receipt: Receipt) -> str:
    stated = {key: value for key, value in asdict(receipt).items() if key not in _FOUND}
    return cards.file_text(FILE_FORMAT, stated, evidence)


def _verify_evidence(evidence: pb.Receipt) -> Receipt:
    learner, seller = cards.verify(evidence.learner), cards.verify(evidence.seller)
    try:
        contract, settlement = _verify_steps(evidence, learner, seller)
        if not is_final(evidence):
            raise ProtocolError("it lacks one of the deal's messages")
        is_countersigned = evidence.HasField("countersignature")
        last = evidence.countersignature if is_countersigned else evidence.settlement
        signed_at = clock.iso(envelope.signed_at(last))
    except (RefusalError, ProtocolError, OverflowError) as error:
        raise VerificationError(f"the receipt is not valid: {error}") from None
    return Receipt(
        deal=deal_id(evidence.contract),
        learner=learner.name,
        learner_id=learner.id,
        seller=seller.name,
        seller_id=seller.id,
        listing=contract.offer.listing,
        rows=contract.offer.rows,
        epsilon=contract.offer.epsilon,
        price=money.to_major(contract.offer.price),
        terms_digest=contract.offer.terms_digest.hex(),
        outcome=STATE_OF_OUTCOME[settlement.outcome].value,
        amount=money.to_major(settlement.amount),
        shapley=settlement.shapley,
        complaint=settlement.complaint,
        signed_at=signed_at,
        firm=contract.firm,
        currency=contract.offer.currency,
        bonus_checked=settlement.HasField("reckoning")
        and not contract.offer.HasField("expected_sellers"),
    )


def is_shared(evidence: pb.Receipt) -> bool:
    """Whether both parties have signed something of a deal, so that it has a record."""
    return evidence.HasField("acceptance") or evidence.HasField("countersignature")


def verify_record(record: accounts_pb2.DealRecord, one: Card, other: Card) -> Card:
    """Check a deal between these two peers. Return the learner, who is the contract's signer."""
    evidence = record.evidence
    try:
        sender = envelope.parse(envelope_pb2.Header, evidence.contract.header).sender
        learner, seller = (one, other) if sender == one.id else (other, one)
        contract, settlement = _verify_steps(evidence, learner, seller)
        offers.from_wire(contract.offer)
        times = map(envelope.signed_at, (evidence.contract, evidence.settlement))
        if not is_shared(evidence) or not all(0 <= time < _LAST_TIME for time in times):
            raise ProtocolError("it needs both parties' dated signatures")
        is_closed = evidence.HasField("countersignature")
        answered = envelope_pb2.Header.FromString(evidence.countersignature.header).request_digest
        if is_closed and answered != envelope.digest(evidence.settlement.header):
            raise ProtocolError("its countersignature is the reply to another request")
        is_payable = is_closed and settlement.outcome == pb.OUTCOME_SETTLED
        if len(record.payments) > MAX_PAYMENTS * is_payable:
            raise ProtocolError(f"only a settled deal has payments, and at most {MAX_PAYMENTS}")
        for signed in record.payments:
            payment = envelope.verify(signed, accounts_pb2.Payment, seller, learner.id).body
            check_payment(payment)
            if payment.deal != settlement.deal:
                raise ProtocolError("it has a payment of another deal")
    except (RefusalError, ProtocolError) as error:
        raise ProtocolError(f"a deal's record is not valid: {error}") from None
    return learner


def check_payment(payment: accounts_pb2.Payment) -> None:
    if not 0 < len(payment.reference) <= MAX_REFERENCE_CHARS or not payment.reference.isprintable():
        raise ProtocolError(f"a reference is 1 to {MAX_REFERENCE_CHARS} characters on one line")
    if not 0 < abs(payment.amount) <= limits.MAX_MONEY_MINOR:
        raise ProtocolError("a payment needs an amount of at least 0.01, within the limit on money")
    if not 0 <= payment.received_at < _LAST_TIME:
        raise ProtocolError("a payment's date must be from 1970 on")


@dataclass(frozen=True)
class Transcript:
    """Of the signed messages that a learner keeps as evidence."""

    learner: str
    learner_id: str
    seller: str
    seller_id: str
    messages: dict[str, int]  # how many of each type


def verify_transcript(content: bytes) -> Transcript:
    """Check each signature, and that each of the seller's messages answers the request before."""
    try:
        stored = pb.Transcript.FromString(content)
        learner, seller = cards.verify(stored.learner), cards.verify(stored.seller)
        counts: Counter[str] = Counter()
        request_digest = None
        for signed in stored.messages:
            claimed = envelope_pb2.Header.FromString(signed.header)
            descriptor = pb.DESCRIPTOR.pool.FindMessageTypeByName(claimed.type)
            kind = message_factory.GetMessageClass(descriptor)
            if claimed.sender == learner.id:
                envelope.verify(signed, kind, learner, seller.id)
                request_digest = envelope.digest(signed.header)
            elif envelope.verify(signed, kind, seller, learner.id).header.request_digest != (
                request_digest
            ):
                raise VerificationError("the transcript pairs a reply with another request")
            counts[descriptor.name] += 1
    except (DecodeError, KeyError, RefusalError) as error:
        raise VerificationError(f"the transcript is not valid: {error}") from None
    return Transcript(learner.name, learner.id, seller.name, seller.id, dict(counts))
