"""A deal's signed record as two peers pass it, and the payments that close it. No I/O.

`verify` checks, in this order:
1. one of the two peers signed the contract, to the other, and so is the learner;
2. the seller signed any acceptance, the learner any settlement, and each names that contract;
3. the seller signed any countersignature, in reply to that very settlement;
4. there is an acceptance or a countersignature, so that both have signed something;
5. the seller signed each payment, for that deal, and the deal is settled.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from peer.base import limits
from peer.base.errors import ProtocolError
from peer.protocol import envelope, offers, receipts
from peer.protocol.cards import Card
from peer.protocol.refusal import RefusalError
from peer.protocol.states import deal_id
from peer.v1 import accounts_pb2 as pb
from peer.v1 import envelope_pb2, market_pb2

MAX_PAYMENTS = 64  # for one deal
MAX_REFERENCE_CHARS = 140
_LAST_TIME = 7_030 * 365 * limits.MICROS_PER_DAY


@dataclass(frozen=True)
class Record:
    deal: str
    learner: str  # its id
    evidence: market_pb2.Receipt
    payments: list[envelope_pb2.Signed]


def signed_at(signed: envelope_pb2.Signed) -> int:
    return envelope_pb2.Header.FromString(signed.header).sent_at


def day_of(signed: envelope_pb2.Signed) -> int:
    return signed_at(signed) // limits.MICROS_PER_DAY


def is_shared(evidence: market_pb2.Receipt) -> bool:
    return evidence.HasField("acceptance") or evidence.HasField("countersignature")


def mark(record: pb.DealRecord) -> bytes:
    evidence = record.evidence
    stage = evidence.HasField("settlement") + evidence.HasField("countersignature")
    payments = sorted(envelope.digest(payment.body) for payment in record.payments)
    closing = b""
    if evidence.HasField("countersignature"):
        day = day_of(evidence.settlement).to_bytes(8, "little", signed=True)
        closing = day + envelope.digest(evidence.settlement.body)
    return envelope.digest(bytes([stage]) + closing + b"".join(payments))[:8]


def summary(marks: Mapping[str, bytes]) -> bytes:
    return envelope.digest(b"".join(bytes.fromhex(deal) + marks[deal] for deal in sorted(marks)))


def verify(record: pb.DealRecord, one: Card, other: Card) -> Record:
    try:
        return _verify(record, one, other)
    except RefusalError as error:
        raise ProtocolError(f"a deal's record is not valid: {error}") from None


def _verify(record: pb.DealRecord, one: Card, other: Card) -> Record:
    given, deal = record.evidence, deal_id(record.evidence.contract)
    sender = envelope.parse(envelope_pb2.Header, given.contract.header).sender
    learner, seller = (one, other) if sender == one.id else (other, one)
    signed = envelope.verify(given.contract, market_pb2.Contract, learner, seller.id)
    contract, times = signed.body, [signed.header.sent_at]
    offers.from_wire(contract.offer)
    named, outcome = set(), market_pb2.OUTCOME_UNSPECIFIED
    if given.HasField("acceptance"):
        accepted = envelope.verify(given.acceptance, market_pb2.Acceptance, seller, learner.id)
        named.add(accepted.body.deal)
    if given.HasField("settlement"):
        stated = envelope.verify(given.settlement, market_pb2.Settlement, learner, seller.id)
        receipts.check_settlement(contract, stated.body)
        named.add(stated.body.deal)
        times.append(stated.header.sent_at)
    if given.HasField("countersignature"):
        kind = market_pb2.Countersignature
        closing = envelope.verify(given.countersignature, kind, seller, learner.id)
        answered = closing.body.settlement_digest, closing.header.request_digest
        if not given.HasField("settlement") or answered != (
            envelope.digest(given.settlement.body),
            envelope.digest(given.settlement.header),
        ):
            raise ProtocolError("a deal's record has the countersignature of another settlement")
        outcome = stated.body.outcome
    if len(record.payments) > MAX_PAYMENTS * (outcome == market_pb2.OUTCOME_SETTLED):
        raise ProtocolError(f"only a settled deal has payments, and at most {MAX_PAYMENTS}")
    for each in record.payments:
        payment = envelope.verify(each, pb.Payment, seller, learner.id).body
        check_payment(payment)
        named.add(payment.deal)
        if each.ByteSize() > limits.MAX_RECORD_BYTES:
            raise ProtocolError(f"a signed payment has at most {limits.MAX_RECORD_BYTES} bytes")
    if named != {deal} or not is_shared(given) or not all(0 <= at < _LAST_TIME for at in times):
        raise ProtocolError("a deal's record needs both parties' dated signatures of one contract")
    evidence = market_pb2.Receipt()
    evidence.CopyFrom(given)
    evidence.ClearField("learner")
    evidence.ClearField("seller")
    evidence.DiscardUnknownFields()
    return Record(deal, learner.id, evidence, list(record.payments))


def check_payment(payment: pb.Payment) -> None:
    if not 0 < len(payment.reference) <= MAX_REFERENCE_CHARS or not payment.reference.isprintable():
        raise ProtocolError(f"a reference is 1 to {MAX_REFERENCE_CHARS} characters on one line")
    if not 0 < abs(payment.amount) <= limits.MAX_MONEY_MINOR:
        raise ProtocolError("a payment needs an amount of at least 0.01, within the limit on money")
    if not 0 <= payment.received_at < _LAST_TIME:
        raise ProtocolError("a payment's date must be from 1970 on")
