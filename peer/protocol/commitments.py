"""A seller's commitment to its blocks, and who is at fault in a firm contract's dispute. No I/O.

`judge` finds the seller at fault only if the settlement's proof, which the seller signed, is:
1. a chunk of the deal that is not the block that it committed to, or not of the listing's form;
2. such a chunk, with the contract and the chunk of a sample that it contradicts; or
3. a request for the delivery, with the seller's refusal to give it.

A commission's commitment comes with its acceptance, so an unsound one is the seller's fault too.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, Protocol

from peer import ladder
from peer.base import limits
from peer.base.errors import ProtocolError
from peer.protocol import envelope
from peer.protocol.cards import Card
from peer.protocol.envelope import RefusalError
from peer.protocol.scopes import Scope, Spans
from peer.protocol.states import contract_in_force, deal_id
from peer.v1 import envelope_pb2, keyed_pb2
from peer.v1 import market_pb2 as pb

# Refusals after which the rest of a delivery will never come.
WITHHELD = (
    envelope_pb2.REASON_LISTING_CHANGED,
    envelope_pb2.REASON_NOT_ALLOWED,
    envelope_pb2.REASON_UNKNOWN_LISTING,
)


@dataclass(frozen=True)
class Due:
    """A block of a delivery: the `place`th `among` those that have its range."""

    block: pb.Block
    place: int
    among: int


@dataclass(frozen=True)
class Rung:
    epsilon: float
    chunk: pb.Chunk


class Examiner(Protocol):
    """The checks that need a listing's kind, as in `Kind`."""

    def check_block(
        self, listing: pb.Listing, epsilon: float, due: Due, chunk: pb.Chunk
    ) -> None: ...

    def contradiction(
        self, listing: pb.Listing, place: int, lower: Rung, higher: Rung
    ) -> str | None: ...


ExaminerOf = Callable[[pb.Listing], Examiner | None]


def digest(salt: bytes, block: bytes) -> bytes:
    return envelope.digest(salt + block)


def label_digest(table: keyed_pb2.LabelTable) -> bytes:
    return digest(table.salt, table.codes)


def ranges(commitment: pb.Commitment) -> dict[tuple[int, int], int]:
    """The records in each distinct range of its blocks, by rising keys."""
    blocks = commitment.blocks
    found = {(block.start, block.end): block.rows for block in blocks}
    keys = [(block.start, block.end) for block in blocks]
    is_rising = all(a == b or a[1] <= b[0] for a, b in pairwise(keys))
    is_filled = all(b.start < b.end and 0 < b.rows == found[b.start, b.end] for b in blocks)
    is_whole = sum(found.values()) == commitment.offer.rows
    if not (0 < len(keys) <= limits.MAX_BLOCKS and is_rising and is_filled and is_whole):
        raise ProtocolError("a commitment's blocks must rise, and hold the offer's records")
    return found


class Committed:
    """What is due under a contract that quotes a commitment."""

    def __init__(self, contract: pb.Contract) -> None:
        self.commitment = envelope.parse(pb.Commitment, contract.commitment.body)
        listing = self.commitment.listing
        if contract.HasField("commission") and (
            (self.commitment.offer, listing.name) != (contract.offer, contract.offer.listing)
            or not listing.keyed_listing.scorecard
        ):
            raise ProtocolError("its acceptance commits to no score under the contract's offer")
        self.epsilon = ladder.as_rung(contract.offer.epsilon) or 0
        self.is_hashed = self.epsilon == ladder.as_rung(self.commitment.offer.epsilon)
        spans, whole = Scope.of(contract.offer).spans, Scope.of(self.commitment.offer).spans
        covered = Spans.of(each for each in ranges(self.commitment) if spans & Spans(each))
        if covered & (whole - spans):
            raise ProtocolError("the contract's scope splits a block of its commitment")
        blocks = [block for block in self.commitment.blocks if block.start in covered]
        among, seen = Counter(block.start for block in blocks), Counter[int]()
        self.due: list[Due] = []
        for block in blocks:
            self.due.append(Due(block, seen[block.start], among[block.start]))
            seen[block.start] += 1

    def opened(self, chunk: pb.Chunk, examiner: Examiner) -> pb.Chunk:
        """The data in a chunk of this deal. It raises ProtocolError unless that is what was due."""
        if chunk.index >= len(self.due) or chunk.last != (chunk.index == len(self.due) - 1):
            raise ProtocolError("it delivered more blocks or fewer than it committed to")
        due = self.due[chunk.index]
        if self.is_hashed:
            is_salted = len(chunk.salt) == limits.SALT_BYTES
            if not is_salted or digest(chunk.salt, chunk.block) != due.block.digest:
                raise ProtocolError(
                    f"its chunk {chunk.index} is not the block that it committed to"
                )
            try:
                salt, chunk = chunk.salt, envelope.parse(pb.Chunk, chunk.block)
                chunk.salt = salt  # kept with the data, so that an auditor can check it too
            except RefusalError as error:
                raise ProtocolError(str(error)) from None
        examiner.check_block(self.commitment.listing, self.epsilon, due, chunk)
        return chunk

    def check_against(self, chunk: pb.Chunk, sample: Rung, examiner: Examiner) -> None:
        """Raise ProtocolError if a chunk contradicts a lower rung's chunk with the same index."""
        mine, place = Rung(self.epsilon, self.opened(chunk, examiner)), self.due[chunk.index].place
        if why := examiner.contradiction(self.commitment.listing, place, sample, mine):
            raise ProtocolError(why)


@dataclass(frozen=True)
class Ruling:
    at_fault: Literal["seller", "learner"]
    why: str


def judge(evidence: pb.Receipt, learner: Card, seller: Card, examiner_of: ExaminerOf) -> Ruling:
    """Settle the dispute of a firm contract, whose own messages have been verified."""
    contract = contract_in_force(evidence)
    is_commission = contract.HasField("commission")
    if not pb.Settlement.FromString(evidence.settlement.body).proof:
        return Ruling("learner", "it disputes a firm contract with no proof, and owes the price")
    try:
        if not is_commission:
            envelope.verify(contract.commitment, pb.Commitment, seller, learner.id)
        committed = Committed(contract)
    except (RefusalError, ProtocolError) as error:
        if is_commission:
            return Ruling("seller", str(error))
        return Ruling("learner", f"its contract quotes no sound commitment: {error}")
    try:
        fault = _fault(evidence, committed, learner, seller, examiner_of)
    except RefusalError as error:
        return Ruling("learner", f"its proof is not what the parties signed: {error}")
    if fault:
        return Ruling("seller", fault)
    return Ruling("learner", "its proof shows no fault in the delivery, so it owes the price")


def _fault(
    evidence: pb.Receipt, committed: Committed, learner: Card, seller: Card, examiner_of: ExaminerOf
) -> str | None:
    deal, contract = deal_id(evidence.contract), contract_in_force(evidence)
    proof = pb.Settlement.FromString(evidence.settlement.body).proof
    if len(proof) == 2:
        request = envelope.verify(proof[0], pb.DeliveryRequest, learner, seller.id).body
        refusal = envelope.verify(proof[1], envelope_pb2.Refusal, seller, learner.id)
        answers = refusal.header.request_digest == envelope.digest(proof[0].header)
        withheld = answers and request.deal == deal and refusal.body.reason in WITHHELD
        return "it refused to deliver" if withheld else None
    chunk = envelope.verify(proof[0], pb.Chunk, seller, learner.id).body
    if chunk.deal != deal:
        return None
    examiner = examiner_of(committed.commitment.listing)
    if examiner is None:
        raise ProtocolError("the listing is of a kind that this release does not know; upgrade it")
    try:
        committed.opened(chunk, examiner)
        if len(proof) == 3:
            earlier = envelope.verify(proof[1], pb.Contract, learner, seller.id).body
            sample = envelope.verify(proof[2], pb.Chunk, seller, learner.id).body
            rung = ladder.as_rung(earlier.offer.epsilon)
            if (
                rung
                and rung < committed.epsilon
                and earlier.commitment == contract.commitment
                and earlier.offer.scope == contract.offer.scope
                and (sample.deal, sample.index) == (deal_id(proof[1]), chunk.index)
            ):
                committed.check_against(chunk, Rung(rung, sample), examiner)
    except ProtocolError as error:
        return str(error)
    return None
