"""Making this process die at a chosen step, by wrapping the product from outside.

A step is named for the latest contract's stage and for what has just happened, such as
"sample, agreed: uncommitted" or "firm, Settle: answered".
"""

import os
import re
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peer.home.ledger import Ledger
from peer.live.store import Store
from peer.protocol.states import State
from peer.v1 import market_pb2 as pb


@dataclass(frozen=True)
class Trip:
    step: str
    occurrence: int = 1
    delay: float = 0  # seconds, so that death can also fall between steps or inside a system call


class Tripwires:
    def __init__(self, trip: Trip | None) -> None:
        self.passed: Counter[str] = Counter()
        self._trip, self._stage = trip, "start"
        self._contracts: list[pb.Contract] = []
        self._lock = threading.Lock()
        self._watch_ledger()
        self._watch_files()
        self._watch_wire()

    def _pass(self, step: str) -> None:
        with self._lock:
            step = f"{self._stage}, {step}"
            self.passed[step] += 1
            trip = self._trip
            if trip and (step, self.passed[step]) == (trip.step, trip.occurrence):
                if not trip.delay:
                    _die()
                threading.Timer(trip.delay, _die).start()

    def _note_stage(self, evidence: bytes) -> None:
        if body := pb.Receipt.FromString(evidence).contract.body:
            self._contracts.append(pb.Contract.FromString(body))
            self._stage = stage_of(self._contracts[-1], self._contracts[:-1])

    def _around(self, owner: type, method: str, name: Callable[..., str], *when: str) -> None:
        """Put a step before and after each call of a method. `when` names the two."""
        original = getattr(owner, method)

        def wrapped(*arguments: Any, **keywords: Any) -> Any:
            self._pass(f"{name(*arguments)}: {when[0]}")
            result = original(*arguments, **keywords)
            self._pass(f"{name(*arguments)}: {when[1]}")
            return result

        setattr(owner, method, wrapped)

    def _watch_ledger(self) -> None:
        append, transaction = Ledger.append, Ledger.transaction
        pending: list[str] = []  # guarded by the ledger's own lock

        def watched_append(ledger: Ledger, event: str, *rest: Any, **keywords: Any) -> Any:
            def before(statement: str) -> None:
                if statement.startswith("UPDATE head"):
                    self._pass(f"{event}: half written")

            if event in (State.PROPOSED, State.AGREED):
                self._note_stage(keywords.get("evidence") or rest[3])
            with ledger.transaction():
                ledger._db.set_trace_callback(before)
                entry = append(ledger, event, *rest, **keywords)
                ledger._db.set_trace_callback(None)
                pending.append(event)
                self._pass(f"{event}: uncommitted")
            return entry

        @contextmanager
        def watched_transaction(ledger: Ledger, *, writes: bool = True) -> Iterator[None]:
            with ledger._guarded():
                with transaction(ledger, writes=writes):
                    yield
                if pending and not ledger._db.in_transaction:
                    self._pass(f"{pending[-1]}: committed")
                    pending.clear()

        Ledger.append = watched_append  # type: ignore[method-assign,assignment]
        Ledger.transaction = watched_transaction  # type: ignore[method-assign,assignment]

    def _watch_files(self) -> None:
        def name(_scratch: Path, target: Path) -> str:
            return re.sub("-[0-9a-f]{32}", "", target.name)

        self._around(Path, "replace", name, "written", "in place")
        self._around(Store, "save", lambda *_: "live state", "unsaved", "saved")

    def _watch_wire(self) -> None:
        # Not at the top: a process that has loaded gRPC must not fork.
        from peer.transport.grpc_link import GrpcLink
        from peer.transport.server import Call, ReplayGuard

        def request(_guard: ReplayGuard, header: Any, _now: int) -> str:
            return str(header.type.rpartition(".")[2])

        stream = GrpcLink.stream

        def watched_stream(link: GrpcLink, method: str, *rest: Any) -> Iterator[Any]:
            self._pass(f"{method}: unsent")
            for reply in stream(link, method, *rest):
                self._pass(f"{method}: answered")
                yield reply

        GrpcLink.stream = watched_stream  # type: ignore[method-assign,assignment]
        self._around(GrpcLink, "send", lambda _link, method, *_: method, "unsent", "answered")
        self._around(ReplayGuard, "admit", request, "received", "admitted")
        self._around(Call, "reply", lambda _call, body: type(body).__name__, "ready", "signed")


def stage_of(contract: pb.Contract, earlier: Sequence[pb.Contract]) -> str:
    if contract.offer.HasField("live"):
        return "live"
    if contract.HasField("commission"):
        return "commission"
    if any(other.offer_id == contract.offer_id for other in earlier):
        return "firm" if contract.firm else "rest"
    return "sample" if contract.HasField("commitment") else "instalment"


def _die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)
