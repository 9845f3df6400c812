"""Making two peers' ledgers agree, from the signed records that each holds.

Invariants:
- a peer takes on a step only with its own signature on it, so nobody can invent a debt;
- a deal only moves forwards, and a settlement that both signed is never replaced by another.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import closing
from dataclasses import dataclass, field

from peer.base import limits
from peer.base.errors import PeerError, ProtocolError
from peer.home.deals import Deal
from peer.home.events import Countersigned, Event, Opening, Role, Streamed
from peer.home.home import Home
from peer.protocol import envelope, receipts
from peer.protocol.cards import Card
from peer.protocol.states import STATE_OF_OUTCOME, State, deal_id
from peer.transport.client import UnservedError, ask_each
from peer.v1 import accounts_pb2 as pb
from peer.v1 import envelope_pb2, market_pb2

log = logging.getLogger("peer")

SERVICE = "peer.v1.AccountService"
_RECORDS_AT_ONCE, _BYTES_AT_ONCE = 64, 256 * 2**10


class Recovered(Event, name="recovered"):
    """This peer's ledger lacked some of a deal, and took it from the other party's record."""

    sent: int | None  # as DealRecord.sent
    sent_through: int | None = None


class Reconciled(Event, name="reconciled"):
    """The first comparison with a peer since this home was restored."""


@dataclass
class Comparison:
    peer: str
    peer_id: str
    taken: list[str] = field(default_factory=list)  # the deals of which this peer lacked something
    conflicts: list[str] = field(default_factory=list)  # those that each has closed in another way
    fault: str | None = None  # why the two were not compared
    is_unserved: bool = False  # it compares records with nobody, as the protocol allows


class OpenDeals(dict[str, str]):
    """Why each deal is still open, by its id, and how the comparisons before that went.

    `compared` has names, `unreached` gives the cause for each name, and `failures` says what may be
    missing from the accounts as a result. A peer with no deal here can hold nothing that is.
    """

    def __init__(
        self, reasons: Mapping[str, str], comparisons: Sequence[Comparison], needed: Set[str]
    ) -> None:
        super().__init__(reasons)
        self.compared = [each.peer for each in comparisons if not each.fault]
        self.unreached = {each.peer: each.fault for each in comparisons if each.fault}
        self.failures = [
            f"records were not compared with {each.peer}: {each.fault}"
            for each in comparisons
            if each.fault and not each.is_unserved and (each.peer_id in needed or not self.compared)
        ]
        self.failures += [
            f"{each.peer} holds another settlement of deal {deal[:12]}"
            for each in comparisons
            for deal in each.conflicts
        ]


class Book:
    """This peer's records of its deals with one other."""

    def __init__(self, home: Home, other: Card) -> None:
        self._home, self._other = home, other

    def marks(self) -> dict[str, bytes]:
        deals = self._home.deals.all(peer=self._other.id)
        return {deal.id: _mark(deal) for deal in deals if receipts.is_shared(deal.evidence)}

    def compare(self, theirs: pb.Summary) -> pb.Marks:
        if _summary(marks := self.marks()) == theirs:
            return pb.Marks(same=True)
        listed = [pb.Mark(deal=bytes.fromhex(deal), digest=mark) for deal, mark in marks.items()]
        return pb.Marks(marks=listed)

    def page(self, wanted: Sequence[str]) -> list[pb.DealRecord]:
        """The records of the first of these deals, as many as one message should carry."""
        page, size = [], 0
        for deal in map(self._home.deals.get, wanted[:_RECORDS_AT_ONCE]):
            if size > _BYTES_AT_ONCE:
                break
            if deal and deal.peer == self._other.id and receipts.is_shared(deal.evidence):
                page.append(_record(deal))
                size += page[-1].ByteSize()
        return page

    def take(self, given: Sequence[pb.DealRecord], outcome: Comparison) -> None:
        if len(given) > _RECORDS_AT_ONCE:
            raise ProtocolError(f"a message holds at most {_RECORDS_AT_ONCE} records")
        own = self._home.card()
        for record in given:
            learner = receipts.verify_record(record, own, self._other)
            record.evidence.DiscardUnknownFields()  # no signature covers them
            with self._home.ledger.transaction():
                self._take(record, "learner" if learner is own else "seller", outcome)

    def _take(self, record: pb.DealRecord, role: Role, outcome: Comparison) -> None:
        home, theirs = self._home, record.evidence
        before = home.deals.get(deal_id(theirs.contract))
        if before and before.peer != self._other.id:
            raise ProtocolError("a record has the id of a deal with another peer")
        if before and _conflicts(before, theirs):
            outcome.conflicts.append(before.id)
            return
        deal = self._advance(before or self._open(theirs, role), theirs)
        has_moved = not before or len(deal.entries) > len(before.entries)
        if has_moved:
            sent = record.sent if record.HasField("sent") else None
            through = record.sent_through if record.HasField("sent_through") else None
            Recovered(sent, through).record(home.ledger, deal.peer, deal.id)
            log.info("took deal %s from %s's record", deal.id[:12], self._other.name)
        if home.deals.add_payments(deal, record.payments) or has_moved:
            outcome.taken.append(deal.id)

    def _open(self, theirs: market_pb2.Receipt, role: Role) -> Deal:
        contract = market_pb2.Contract.FromString(theirs.contract.body)
        is_sample = False
        if role == "learner" and contract.HasField("commitment") and not contract.firm:
            whole = market_pb2.Commitment.FromString(contract.commitment.body).offer
            is_sample = contract.offer != whole
        opening = Opening(role, sample=is_sample)
        return self._home.deals.open(
            self._other.id, _part(theirs, "contract", "acceptance"), opening
        )

    def _advance(self, deal: Deal, theirs: market_pb2.Receipt) -> Deal:
        deals = self._home.deals
        if deal.state is State.PROPOSED and theirs.HasField("acceptance"):
            deal = deals.move(deal, State.AGREED, _part(theirs, "acceptance"))
        if not theirs.HasField("settlement"):
            return deal
        state = STATE_OF_OUTCOME[market_pb2.Settlement.FromString(theirs.settlement.body).outcome]
        if state is not State.LAPSED and deal.state is State.AGREED:
            deal = deals.move(deal, State.DELIVERED)  # as the learner has signed
        if not theirs.HasField("countersignature"):
            return deal
        whole = _part(theirs, "acceptance", "settlement", "countersignature")
        if deal.evidence.HasField("countersignature"):
            # A retry was signed on another day. Only the charge's date changes, and no judgement.
            if _day_of(theirs.settlement) >= _day_of(deal.evidence.settlement):
                return deal
            return deals.note(deal, deal.latest(Countersigned) or Countersigned(), whole)
        if deal.state is not state:  # what both signed outranks what this peer decided alone
            self._home.ledger.append(state, deal.peer, deal.id)
        # A restored seller no longer knows whose fault a dispute was, or whether it forgave it.
        closed = Countersigned(excused=state is State.DISPUTED)
        return deals.note(deals.current(deal), closed, whole)


def reconcile(home: Home, others: Iterable[Card], timeout: float = 0) -> list[Comparison]:
    """Compare records with each of these peers that has an address, and fill both sides' gaps."""
    cards = [card for card in others if card.address]
    wait = timeout or limits.TIMEOUT_SECONDS
    pending = {card.id for card in unreconciled(home)}
    found = []
    for card, outcome in ask_each(lambda card: _reconcile(home, card, wait), cards):
        if isinstance(outcome, PeerError):
            is_unserved = isinstance(outcome, UnservedError)
            outcome = Comparison(card.name, card.id, fault=str(outcome), is_unserved=is_unserved)
        is_done = not outcome.fault or outcome.is_unserved
        if is_done and card.id in pending:
            Reconciled().record(home.ledger, card.id)
        if is_done and not outcome.conflicts:
            home.note_success(f"comparison-{card.id}")
        found.append(outcome)
    return found


def unreconciled(home: Home) -> list[Card]:
    """In a restored home, the peers that may hold deals which it has lost."""
    if not home.is_copy:
        return []
    done = {event.entry.peer for event in Reconciled.read(home.ledger, since=home.restored_at())}
    return [card for card in home.trust.cards() if card.address and card.id not in done]


def counterparties(home: Home) -> set[str]:
    """The ids of the peers that may hold a record which this home lacks."""
    return {deal.peer for deal in home.deals.all()} | {card.id for card in unreconciled(home)}


def _reconcile(home: Home, card: Card, timeout: float) -> Comparison:
    book, outcome = Book(home, card), Comparison(card.name, card.id)
    own = book.marks()
    with closing(home.dial(card, timeout, SERVICE)) as link:
        answer = link.call("Compare", _summary(own), pb.Marks).reply.body
        theirs = own if answer.same else {mark.deal.hex(): mark.digest for mark in answer.marks}
        wanted = [deal for deal in theirs if theirs[deal] != own.get(deal)]
        while wanted:
            request = pb.Records(wanted=wanted[:_RECORDS_AT_ONCE])
            page = link.call("Exchange", request, pb.Records).reply.body.records
            came = [deal_id(record.evidence.contract) for record in page]
            if not page or came != wanted[: len(page)]:
                raise ProtocolError(f"{card.name} withheld the record of a deal that it named")
            book.take(page, outcome)
            del wanted[: len(page)]
        own = book.marks() if outcome.taken else own
        owed = [deal for deal in own if own[deal] != theirs.get(deal)]
        while owed:
            sent = book.page(owed)
            link.call("Exchange", pb.Records(records=sent), pb.Records)
            del owed[: len(sent)]
    return outcome


def _record(deal: Deal) -> pb.DealRecord:
    record = pb.DealRecord(evidence=deal.evidence, payments=deal.signed_payments)
    if deal.is_open and (streamed := deal.latest(Streamed)):
        record.MergeFrom(pb.DealRecord(sent=streamed.rows, sent_through=streamed.through))
    return record


def _mark(deal: Deal) -> bytes:
    """As accounts.proto defines it. Two parties' differ if either lacks a step or a payment."""
    evidence = deal.evidence
    stage = evidence.HasField("settlement") + evidence.HasField("countersignature")
    payments = sorted(envelope.digest(payment.body) for payment in deal.signed_payments)
    closing = b""
    if evidence.HasField("countersignature"):
        day = _day_of(evidence.settlement).to_bytes(8, "little", signed=True)
        closing = day + envelope.digest(evidence.settlement.body)
    return envelope.digest(bytes([stage]) + closing + b"".join(payments))[:8]


def _summary(marks: Mapping[str, bytes]) -> pb.Summary:
    listed = b"".join(bytes.fromhex(deal) + marks[deal] for deal in sorted(marks))
    return pb.Summary(digest=envelope.digest(listed))


def _day_of(signed: envelope_pb2.Signed) -> int:
    return envelope.signed_at(signed) // limits.MICROS_PER_DAY


def _conflicts(deal: Deal, theirs: market_pb2.Receipt) -> bool:
    both = deal.evidence.HasField("countersignature") and theirs.HasField("countersignature")
    return both and deal.evidence.settlement.body != theirs.settlement.body


def _part(evidence: market_pb2.Receipt, *names: str) -> market_pb2.Receipt:
    present = {field.name: signed for field, signed in evidence.ListFields()}
    return market_pb2.Receipt(**{name: present[name] for name in names if name in present})
