"""The states of a deal, which both parties obey, and each party's record of its deals."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from peer.base import limits
from peer.base.errors import InputError
from peer.home.ledger import Entry, Ledger
from peer.protocol.refusal import RefusalError
from peer.protocol.states import NEXT_STATES, State, deal_id
from peer.v1 import envelope_pb2
from peer.v1 import market_pb2 as pb

Role = Literal["learner", "seller"]


_COUNTERSIGNED, _CLEARED = "countersigned", "cleared"
_EVENTS = (*State, _COUNTERSIGNED)
_SHORTEST_ID_PREFIX = 6


@dataclass
class Deal:
    id: str
    peer: str
    entries: list[Entry] = field(repr=False)

    @property
    def facts(self) -> dict[str, Any]:
        """What was noted when the deal opened: this peer's `role`, and a learner's `purchase`."""
        return self.entries[0].facts

    @property
    def state(self) -> State:
        return State(self._last_move.event)

    @property
    def moved_at(self) -> int:
        return self._last_move.at

    @property
    def _last_move(self) -> Entry:
        return next(entry for entry in reversed(self.entries) if entry.event != _COUNTERSIGNED)

    @cached_property
    def evidence(self) -> pb.Receipt:
        """The signed messages so far. Each entry holds a part, and protobuf merges them."""
        return pb.Receipt.FromString(b"".join(entry.evidence for entry in self.entries))

    @cached_property
    def contract(self) -> pb.Contract:
        return pb.Contract.FromString(self.evidence.contract.body)

    @property
    def settlement(self) -> pb.Settlement:
        """Empty, with an amount of 0, until the learner has signed one."""
        return pb.Settlement.FromString(self.evidence.settlement.body)

    @property
    def is_live(self) -> bool:
        return self.contract.offer.HasField("live")

    @property
    def duration(self) -> int:
        """The microseconds that a live period takes, which put off its deadlines. Otherwise 0."""
        return self.contract.offer.live.through - self.contract.offer.live.after

    @property
    def is_short(self) -> bool:
        """Whether the learner counted under half of the ticks that this seller had in time."""
        sent: int = self.entries[-1].facts.get("sent", 0)
        return 2 * self.settlement.ticks + 1 < sent

    @property
    def was_delivered(self) -> bool:
        return self.state in (State.DELIVERED, State.SETTLED, State.DISPUTED)

    @property
    def is_closed(self) -> bool:
        return self.state is State.LAPSED or self.evidence.HasField("countersignature")

    @property
    def owed(self) -> int:
        """The most that the learner can be held to, as things stand. A dispute pays nothing."""
        return self.contract.offer.price if NEXT_STATES[self.state] else self.settlement.amount

    def is_bad_debt(self, now: int) -> bool:
        if self.state is State.DELIVERED:
            waited = (now - self.moved_at - self.duration) / limits.MICROS_PER_SECOND
            return waited > limits.SETTLE_WITHIN_SECONDS
        return self.state is State.DISPUTED or self.is_short


class Deals:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._outstanding: dict[str, Deal] = {}
        self._read_through = 0

    def get(self, deal: str) -> Deal | None:
        entries = self._ledger.entries(*_EVENTS, subject=deal)
        return Deal(deal, entries[0].peer, entries) if entries else None

    def all(self, role: Role | None = None, peer: str | None = None) -> list[Deal]:
        deals: dict[str, Deal] = {}
        for entry in self._ledger.entries(*_EVENTS, peer=peer):
            deals.setdefault(entry.subject, Deal(entry.subject, entry.peer, [])).entries.append(
                entry
            )
        return [deal for deal in deals.values() if role in (None, deal.facts["role"])]

    def outstanding(self, role: Role) -> list[Deal]:
        """The deals that are open or ended badly. Only new entries are read, however many are old.

        Call it outside any transaction that might be rolled back.
        """
        with self._ledger.transaction(writes=False):
            entries = self._ledger.entries(*_EVENTS, after=self._read_through)
            for name in dict.fromkeys(entry.subject for entry in entries):
                deal = self.get(name)
                if deal and (not deal.is_closed or deal.is_bad_debt(deal.moved_at)):
                    self._outstanding[name] = deal
                else:
                    self._outstanding.pop(name, None)
            self._read_through = entries[-1].seq if entries else self._read_through
            return [deal for deal in self._outstanding.values() if deal.facts["role"] == role]

    def opened_since(self, peer: str, since: int) -> list[Deal]:
        entries = self._ledger.entries(State.PROPOSED, State.AGREED, peer=peer, since=since)
        return [deal for entry in entries if (deal := self.get(entry.subject))]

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

    def open(self, role: Role, peer: str, evidence: pb.Receipt, **facts: Any) -> Deal:
        state = State.AGREED if evidence.HasField("acceptance") else State.PROPOSED
        deal = deal_id(evidence.contract)
        facts = {"role": role, **facts}
        entry = self._ledger.append(state, peer, deal, facts, evidence.SerializeToString())
        return Deal(deal, peer, [entry])

    def move(self, deal: Deal, state: State, evidence: pb.Receipt | None = None) -> Deal:
        """Take a step that the table allows. Taking the same step again changes nothing."""
        with self._ledger.transaction():
            current = self.get(deal.id) or deal
            if current.state is state:
                return current
            if state not in NEXT_STATES[current.state]:
                raise RefusalError(
                    envelope_pb2.REASON_WRONG_STATE,
                    f"the deal is {current.state}, and cannot become {state}",
                )
            return self._append(current, state, evidence or pb.Receipt())

    def countersign(self, deal: Deal, evidence: pb.Receipt, **facts: Any) -> Deal:
        return self._append(deal, _COUNTERSIGNED, evidence, **facts)

    def _append(self, deal: Deal, event: str, evidence: pb.Receipt, **facts: Any) -> Deal:
        entry = self._ledger.append(event, deal.peer, deal.id, facts, evidence.SerializeToString())
        return Deal(deal.id, deal.peer, [*deal.entries, entry])

    def clear(self, peer: str) -> None:
        """The operator's word that what this peer has done so far is no longer held against it."""
        self._ledger.append(_CLEARED, peer)

    def cleared_through(self, peer: str) -> int:
        """The last ledger entry that is no longer held against this peer, or 0."""
        return max((entry.seq for entry in self._ledger.entries(_CLEARED, peer=peer)), default=0)

    def bad_debts(self, learner: str, now: int) -> list[Deal]:
        cleared = self.cleared_through(learner)
        return [
            deal
            for deal in self.outstanding("seller")
            if deal.peer == learner and deal.entries[-1].seq > cleared and deal.is_bad_debt(now)
        ]
