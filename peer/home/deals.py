"""Each party's record of its deals, and of the payments that their sellers have signed."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from google.protobuf.message import Message

from peer.base import clock, limits, money
from peer.base.errors import BudgetError, InputError
from peer.home.events import Cleared, Countersigned, Event, Opening, Paid, Role, Sent, Streamed
from peer.home.holdings import Delivery, Holdings
from peer.home.ledger import Entry, Ledger
from peer.protocol import envelope, receipts, states
from peer.protocol.cards import Identity
from peer.protocol.envelope import RefusalError, signed_at
from peer.protocol.states import NEXT_STATES, STATE_OF_OUTCOME, State
from peer.v1 import accounts_pb2, envelope_pb2
from peer.v1 import market_pb2 as pb

_MOVES = frozenset(State)
_EVENTS = (*State, Sent.name, Streamed.name, Countersigned.name, Paid.name)
_SHORTEST_ID_PREFIX = 6

Noted = TypeVar("Noted", bound=Event)


@dataclass
class Deal:
    id: str
    peer: str
    entries: list[Entry] = field(default_factory=list, repr=False)  # but for its payments
    signed_payments: list[envelope_pb2.Signed] = field(default_factory=list, repr=False)

    @cached_property
    def opening(self) -> Opening:
        return Opening.of(self.entries[0])

    @property
    def role(self) -> Role:
        """This peer's own."""
        return self.opening.role

    @property
    def purchase(self) -> str:
        return self.opening.purchase

    @property
    def state(self) -> State:
        return State(self._last_move.event)

    @property
    def moved_at(self) -> int:
        return self._last_move.at

    @property
    def _last_move(self) -> Entry:
        return next(entry for entry in reversed(self.entries) if entry.event in _MOVES)

    def latest(self, event: type[Noted]) -> Noted | None:
        noted = (entry for entry in reversed(self.entries) if entry.event == event.name)
        return next(map(event.of, noted), None)

    @cached_property
    def evidence(self) -> pb.Receipt:
        """The signed messages so far. Each entry holds a part, and protobuf merges them."""
        return pb.Receipt.FromString(b"".join(entry.evidence for entry in self.entries))

    @cached_property
    def contract(self) -> pb.Contract:
        return states.contract_in_force(self.evidence)

    @property
    def settlement(self) -> pb.Settlement:
        """Empty, with an amount of 0, until the learner has signed one."""
        return pb.Settlement.FromString(self.evidence.settlement.body)

    @property
    def held(self) -> list[int]:
        """The contract's records, by the rung at which they were held before. It may be empty."""
        return list(
            pb.Acceptance.FromString(self.evidence.acceptance.body).held or self.opening.held
        )

    @property
    def is_live(self) -> bool:
        return self.contract.offer.HasField("live")

    @property
    def duration(self) -> int:
        """The microseconds that a live period takes, which put off its deadlines. Otherwise 0."""
        return self.contract.offer.live.through - self.contract.offer.live.after

    @property
    def is_short(self) -> bool:
        """Whether a live learner counted under half of the timely rows, or of the floor."""
        closed, paid = self.latest(Countersigned), self.settlement
        if closed is None:
            return False
        # A simple client may sign no floor, and may fall a little under it in good faith.
        is_cheap = paid.ticks > 0 and 2 * paid.amount < self.opening.floor
        return is_cheap or 2 * paid.ticks + limits.UNCOUNTED_ROWS_A_DEAL < closed.sent

    @property
    def was_delivered(self) -> bool:
        return self.state in (State.DELIVERED, State.SETTLED, State.DISPUTED)

    @property
    def was_released(self) -> bool:
        """Whether any data may have left, even if the deal then lapsed."""
        return any(entry.event == State.DELIVERED for entry in self.entries)

    @property
    def is_open(self) -> bool:
        """Whether what is owed is still to be said."""
        return bool(NEXT_STATES[self.state])

    @property
    def is_closed(self) -> bool:
        return self.state is State.LAPSED or self.evidence.HasField("countersignature")

    @property
    def owed(self) -> int:
        """The most that the learner can be held to, as things stand. A dispute pays nothing."""
        return self.contract.offer.price if self.is_open else self.settlement.amount

    @property
    def bonus(self) -> int:
        return _bonus(self.contract, self.settlement)

    def is_bad_debt(self, now: int) -> bool:
        if self.state is State.DELIVERED:
            waited = (now - self.moved_at - self.duration) / limits.MICROS_PER_SECOND
            return waited > limits.SETTLE_WITHIN_SECONDS
        closed = self.latest(Countersigned)
        return (self.state is State.DISPUTED and not (closed and closed.excused)) or self.is_short

    @cached_property
    def payments(self) -> list[accounts_pb2.Payment]:
        """Those that count, in the order in which they were signed: one for each reference.

        A restored seller may sign again one that it has lost. Release 2 let a reference come twice,
        and told such payments apart by a nonce.
        """
        counted: list[accounts_pb2.Payment] = []
        for signed in sorted(self.signed_payments, key=lambda each: (signed_at(each), each.body)):
            payment = accounts_pb2.Payment.FromString(signed.body)
            if payment.nonce or all(each.reference != payment.reference for each in counted):
                counted.append(payment)
        return counted

    @property
    def paid(self) -> int:
        return sum(payment.amount for payment in self.payments)

    @property
    def unpaid(self) -> int:
        return max(self.settlement.amount - self.paid, 0)

    @property
    def charged_at(self) -> int | None:
        """When it became a debt to invoice: a time that the learner signed and the seller took."""
        is_charged = self.state is State.SETTLED and self.is_closed
        return signed_at(self.evidence.settlement) if is_charged else None

    @property
    def due_at(self) -> int | None:
        """None where the contract names no term, as those of release 1 do not."""
        charged, days = self.charged_at, min(self.contract.offer.due_days, 366)
        return charged + days * limits.MICROS_PER_DAY if charged is not None and days else None

    def is_in_arrears(self, now: int) -> bool:
        """From the day after its due date, until it is paid in full."""
        due, day = self.due_at, limits.MICROS_PER_DAY
        return due is not None and due // day < now // day and self.unpaid > 0


def _bonus(contract: pb.Contract, settlement: pb.Settlement) -> int:
    return max(settlement.amount - states.price_for(contract, settlement.ticks), 0)


def _gathered(entries: Iterable[Entry]) -> list[Deal]:
    deals: dict[str, Deal] = {}
    for entry in entries:
        deal = deals.setdefault(entry.subject, Deal(entry.subject, entry.peer))
        if entry.event == Paid.name:
            deal.signed_payments.append(envelope_pb2.Signed.FromString(entry.evidence))
        else:
            deal.entries.append(entry)
    return list(deals.values())


class Deals:
    def __init__(
        self, ledger: Ledger, identity: Identity, monthly_budget: Callable[[], float | None]
    ) -> None:
        self._ledger = ledger
        self._identity = identity
        self._monthly_budget = monthly_budget
        self._outstanding: dict[str, Deal] = {}
        # By learner and closed live deal: its place, and twice its rows counted less those sent.
        self._margins: dict[str, dict[str, tuple[int, int]]] = {}
        self._read_through = 0

    def get(self, deal: str) -> Deal | None:
        return next(iter(_gathered(self._ledger.entries(*_EVENTS, subject=deal))), None)

    def current(self, deal: Deal) -> Deal:
        return self.get(deal.id) or deal

    def all(self, role: Role | None = None, peer: str | None = None) -> list[Deal]:
        deals = _gathered(self._ledger.entries(*_EVENTS, peer=peer))
        return [deal for deal in deals if role in (None, deal.role)]

    def outstanding(self, role: Role) -> list[Deal]:
        """The deals that are open or ended badly. Only new entries are read, however many are old.

        Call it outside any transaction that might be rolled back.
        """
        with self._ledger.transaction(writes=False):
            entries = self._ledger.entries(*_EVENTS, after=self._read_through)
            for deal in self._named_in(entries):
                if not deal.is_closed or deal.is_bad_debt(deal.moved_at):
                    self._outstanding[deal.id] = deal
                else:
                    self._outstanding.pop(deal.id, None)
                if (closed := deal.latest(Countersigned)) and closed.sent:
                    margin = closed.entry.seq, 2 * deal.settlement.ticks - closed.sent
                    self._margins.setdefault(deal.peer, {})[deal.id] = margin
            self._read_through = entries[-1].seq if entries else self._read_through
            return [deal for deal in self._outstanding.values() if deal.role == role]

    def opened_since(self, peer: str, since: int) -> list[Deal]:
        entries = self._ledger.entries(State.PROPOSED, State.AGREED, peer=peer, since=since)
        return list(self._named_in(entries))

    def _named_in(self, entries: Iterable[Entry]) -> Iterator[Deal]:
        return filter(None, map(self.get, dict.fromkeys(entry.subject for entry in entries)))

    def find(self, prefix: str | None) -> Deal:
        """The deal whose id starts so, or else the latest."""
        deals = self.all()
        if not deals:
            raise InputError("this peer has no deals yet")
        if prefix is None:
            return deals[-1]
        matches = [deal for deal in deals if deal.id.startswith(prefix)]
        if len(prefix) < _SHORTEST_ID_PREFIX or len(matches) != 1:
            raise InputError(f"no one deal has the id {prefix}; `peer ledger` lists them")
        return matches[0]

    def open(self, peer: str, evidence: pb.Receipt, opening: Opening) -> Deal:
        state = State.AGREED if evidence.HasField("acceptance") else State.PROPOSED
        deal = states.deal_id(evidence.contract)
        entry = self._ledger.append(state, peer, deal, opening.facts, evidence.SerializeToString())
        return Deal(deal, peer, [entry])

    def propose(self, seller: str, contract: pb.Contract, opening: Opening) -> Deal:
        """Sign a contract, as a learner. Nothing is sent."""
        contract.nonce = os.urandom(limits.MAX_NONCE_BYTES)
        evidence = pb.Receipt(contract=self.signed(seller, contract))
        with self._ledger.transaction():
            self._check_room(contract.offer.price)
            return self.open(seller, evidence, opening)

    def room(self) -> int:
        """What is left of `monthly_budget`. It holds for as long as the caller's transaction.

        A price counts in the month of its contract, and a bonus in that of its settlement.
        """
        if (budget := self._monthly_budget()) is None:
            return limits.MAX_MONEY_MINOR
        today = clock.to_datetime(clock.now())
        start = clock.from_datetime(today.replace(day=1, hour=0, minute=0, second=0, microsecond=0))
        moves = self._ledger.entries(State.PROPOSED, State.AGREED, State.SETTLED, since=start)
        signed = 0
        for deal in self._named_in(moves):
            if deal.role == "learner":
                signed += (deal.owed - deal.bonus) * (signed_at(deal.evidence.contract) >= start)
                signed += deal.bonus * (signed_at(deal.evidence.settlement) >= start)
        return max(money.to_minor(budget) - signed, 0)

    def _check_room(self, amount: int) -> None:
        if amount and amount > (room := self.room()):
            raise BudgetError(
                f"{money.to_major(amount):,.2f} is more than the {money.to_major(room):,.2f} that "
                "is left of `monthly_budget`; raise it, or wait for the next month"
            )

    def owe(self, deal: Deal, settlement: pb.Settlement, delivery: Delivery | None = None) -> Deal:
        """Sign and record what is owed, with the data that it pays for. Nothing is sent.

        From here on the amount cannot change, so it is never paid twice.
        """
        settlement.deal = deal.id
        evidence = pb.Receipt(settlement=self.signed(deal.peer, settlement))
        with self._ledger.transaction():
            current = self.current(deal)
            if not current.is_open:
                return current
            self._check_room(_bonus(current.contract, settlement))
            if delivery is not None:
                Holdings(self._ledger).add(deal.peer, deal.id, delivery)
            delivered = self.move(current, State.DELIVERED)
            return self.move(delivered, STATE_OF_OUTCOME[settlement.outcome], evidence)

    def signed(self, recipient: str, body: Message) -> envelope_pb2.Signed:
        request_id = envelope.new_request_id()
        return envelope.sign(self._identity, recipient, body, request_id, clock.now())

    def move(self, deal: Deal, state: State, evidence: pb.Receipt | None = None) -> Deal:
        """Take a step that the table allows. Taking the same step again changes nothing."""
        with self._ledger.transaction():
            current = self.current(deal)
            if current.state is state:
                return current
            if state not in NEXT_STATES[current.state]:
                raise RefusalError(
                    envelope_pb2.REASON_WRONG_STATE,
                    f"the deal is {current.state}, and cannot become {state}",
                )
            content = evidence.SerializeToString() if evidence else b""
            entry = self._ledger.append(state, deal.peer, deal.id, evidence=content)
            return replace(current, entries=[*current.entries, entry])

    def note(self, deal: Deal, event: Event, evidence: pb.Receipt | None = None) -> Deal:
        content = evidence.SerializeToString() if evidence else b""
        entry = event.record(self._ledger, deal.peer, deal.id, content)
        return replace(deal, entries=[*deal.entries, entry])

    def add_payments(self, deal: Deal, payments: Iterable[envelope_pb2.Signed]) -> bool:
        """Keep those of these verified payments that are new. Say if any was."""
        with self._ledger.transaction():
            had = {signed.body for signed in self.current(deal).signed_payments}
            new = {signed.body: signed for signed in payments if signed.body not in had}
            kept = list(new.values())[: max(receipts.MAX_PAYMENTS - len(had), 0)]
            for signed in kept:
                Paid().record(self._ledger, deal.peer, deal.id, signed.SerializeToString())
        return bool(kept)

    def payment_signers(self) -> set[str]:
        """The ids of the sellers that sign payments. Any other keeps its accounts elsewhere."""
        paid = self._ledger.entries(Paid.name)
        headers = (envelope_pb2.Signed.FromString(entry.evidence).header for entry in paid)
        return {envelope_pb2.Header.FromString(header).sender for header in headers}

    def clear(self, peer: str) -> None:
        Cleared().record(self._ledger, peer)

    def cleared_through(self, peer: str) -> int:
        """The last ledger entry that is no longer held against this peer, or 0."""
        return max((event.entry.seq for event in Cleared.read(self._ledger, peer=peer)), default=0)

    def bad_debts(self, learner: str, now: int) -> list[Deal]:
        cleared = self.cleared_through(learner)
        debts = {
            deal.id: deal
            for deal in self.outstanding("seller")
            if deal.peer == learner and deal.entries[-1].seq > cleared and deal.is_bad_debt(now)
        }
        return list((debts | {d.id: d for d in self._short_in_all(learner, cleared)}).values())

    def _short_in_all(self, learner: str, cleared: int) -> list[Deal]:
        """Each live deal may leave a few more rows unpaid, so short contracts would be free."""
        known = dict(self._margins.get(learner, {}))  # a copy, as other calls may add to it
        margins = {name: margin for name, (seq, margin) in known.items() if seq > cleared}
        if sum(margins.values()) >= -limits.UNCOUNTED_ROWS_FORGIVEN:
            return []
        return [deal for name in margins if margins[name] < 0 and (deal := self.get(name))]
