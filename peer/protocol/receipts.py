"""What anyone can verify offline: a receipt, which is a whole deal, and a transcript. No I/O.

`verify` checks, in this order:
1. each card is signed by its own key;
2. the learner signed the contract and the settlement, and the seller both answers, each addressed
   to the other;
3. the acceptance and the settlement name that contract, and the countersignature that settlement;
4. the amount obeys the contract, and any reckoning of the bonus;
5. the file holds nothing else, and its readable summary says what the signed messages say.

It then judges the dispute of a firm contract, which a seller at fault may not have countersigned.
"""

import json
import math
from collections import Counter
from dataclasses import asdict, dataclass, replace

from google.protobuf import message_factory
from google.protobuf.message import DecodeError

from peer.base import clock, limits, money
from peer.base.errors import ProtocolError, VerificationError
from peer.protocol import cards, commitments, envelope
from peer.protocol.commitments import ExaminerOf
from peer.protocol.refusal import RefusalError
from peer.protocol.scopes import Spans
from peer.protocol.states import STATE_OF_OUTCOME, State, deal_id, price_for
from peer.v1 import envelope_pb2
from peer.v1 import market_pb2 as pb

FILE_FORMAT = "peermarket receipt 1"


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


def to_json(evidence: pb.Receipt) -> str:
    # No signature covers what the other party added around its messages, so `verify` refuses it.
    evidence.DiscardUnknownFields()
    return _file_text(evidence, _verify_evidence(evidence))


def verify(content: str | bytes, examiner_of: ExaminerOf | None = None) -> Receipt:
    """Without `examiner_of`, a dispute is not judged."""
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
        contract = envelope.verify(evidence.contract, pb.Contract, learner, seller.id).body
        acceptance = envelope.verify(evidence.acceptance, pb.Acceptance, seller, learner.id).body
        stated = envelope.verify(evidence.settlement, pb.Settlement, learner, seller.id)
        settlement, closed_at = stated.body, stated.header.sent_at
        deal = deal_id(evidence.contract)
        countersigned = settlement_digest = envelope.digest(evidence.settlement.body)
        if evidence.HasField("countersignature") or not is_firm_dispute(contract, settlement):
            closing = envelope.verify(
                evidence.countersignature, pb.Countersignature, seller, learner.id
            )
            countersigned, closed_at = closing.body.settlement_digest, closing.header.sent_at
        if (acceptance.deal, settlement.deal, countersigned) != (deal, deal, settlement_digest):
            raise VerificationError("the receipt was altered: its messages are of different deals")
        check_settlement(contract, settlement)
        signed_at = clock.iso(closed_at)
    except (RefusalError, ProtocolError, OverflowError) as error:
        raise VerificationError(f"the receipt is not valid: {error}") from None
    return Receipt(
        deal=deal,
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


TRANSCRIPT_SUFFIX = ".transcript"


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
