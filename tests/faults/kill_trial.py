"""One trial: a market of real processes, one of which is killed at a chosen step and restarted.

Each process is forked from one that has imported everything but gRPC, which keeps a trial cheap.
"""

import logging
import multiprocessing
import signal
import socket
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import numpy as np

from peer.api import Peer
from peer.base.errors import UnreachableError
from peer.data.export import write_table
from peer.home.events import Role
from peer.home.ledger import Entry
from peer.home.settings import KindName
from peer.protocol import receipts
from tests.faults.tripwires import Trip, Tripwires

LISTINGS = ("a", "b")
BUDGET = 900
_PATIENCE_SECONDS = 120
_PRELOADED = [
    __name__,
    *(f"peer.kinds.{kind}.{half}" for half in ("draft", "task") for kind in ("columns", "rows")),
    *("peer.seller.publishing", "peer.seller.shelf", "peer.game.negotiation.rounds"),
    *("peer.transport.replay", "peer.data.rows.from_table"),
]


@dataclass(frozen=True)
class Trial:
    kind: KindName
    victim: Role | None = None
    trip: Trip | None = None
    at_once: bool = True  # whether a seller comes back while the learner still retries


@dataclass(frozen=True)
class Outcome:
    killed: bool
    states: list[str]
    steps: dict[Role, Counter[str]]  # passed by the last process of each side


class BrokenPromiseError(AssertionError):
    pass


def write_data(folder: Path) -> None:
    """For each kind, a learner's file and two listings that are both worth buying."""
    rng = np.random.default_rng(0)
    times = np.datetime64("2024-01-01T00") + np.arange(3_000)
    signals = rng.standard_normal((3, len(times))).round(3)
    means = 0.45 * rng.standard_normal((4, 24))
    # Little is left unexplained, so that no unlucky preview loses to a dummy.
    columns = ((np.array([1, 1, 0.3]) @ signals).round(3), *signals[:2])
    for name, rows, column in zip(
        ("learner", *LISTINGS), (200, 3_000, 3_000), columns, strict=True
    ):
        write_table({"time": times, name: column}, folder / f"{name}.csv")
        y = np.arange(rows) % len(means)
        np.savez(folder / f"{name}.npz", X=means[y] + rng.standard_normal((rows, 24)), y=y)


def listing(kind: KindName, data: Path, name: str) -> dict[str, Any]:
    if kind == "rows":
        return {"data": data / f"{name}.npz", "epsilon": 5, "cost": 0.1}
    return {"data": data / f"{name}.csv", "columns": [name], "epsilon": 4.1}


def task(kind: KindName, data: Path) -> dict[str, Any]:
    terms = {"value": 10_000, "budget": BUDGET, "max_rounds": 3}
    if kind == "rows":
        return {"data": data / "learner.npz", "holdout": 0.9, **terms}
    return {"data": data / "learner.csv", "target": "learner", **terms}


def _sell(home: Path, kind: KindName, data: Path, parent: Connection) -> None:
    """`peer publish`, then `peer serve`, with chunks so small that a delivery takes several."""
    from peer.base import limits
    from peer.kinds.rows import wire as rows

    limits.MAX_CHUNK_BYTES, rows._CHUNK_VALUES = 10_000, 150
    with Peer(home) as peer:
        for name in LISTINGS:
            peer.publish(**listing(kind, data, name))
        with peer.serve():
            parent.send("serving")
            parent.recv()


def _buy(home: Path, kind: KindName, data: Path, parent: Connection) -> None:
    with Peer(home) as peer, suppress(UnreachableError):
        peer.buy(**task(kind, data))


def _main(job: Callable[..., None], trip: Trip | None, parent: Connection, *place: Any) -> None:
    logging.getLogger("peer").setLevel(logging.ERROR)
    wires = Tripwires(trip)
    job(*place, parent)
    parent.send(wires.passed)


class _Side:
    """One party's home, and its latest process."""

    def __init__(self, role: Role, peer: Peer, trial: Trial, data: Path, stack: ExitStack) -> None:
        self.home, self._stack = peer.home.path, stack
        self._job = _sell if role == "seller" else _buy
        self._place = (self.home, trial.kind, data)
        self._trip = trial.trip if trial.victim == role else None
        self.at_death: list[Entry] | None = None
        self.steps: Counter[str] = Counter()

    def start(self) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(
            target=_main, args=(self._job, self._trip, theirs, *self._place)
        )
        self.process.start()
        theirs.close()
        self._stack.callback(self.process.kill)
        self._trip = None

    def hear(self) -> Any:
        """What the process says next, or None if it was killed."""
        _require(self.pipe.poll(_PATIENCE_SECONDS), f"{self.home.name} hangs")
        with suppress(EOFError, ConnectionError):
            return self.pipe.recv()
        self.process.join()
        _require(self.process.exitcode == -signal.SIGKILL, f"{self.home.name} failed by itself")
        with Peer(self.home) as peer:
            self.at_death = peer.home.ledger.entries()
        return None

    def serve(self) -> None:
        self.start()
        if self.hear() is None:
            self.serve()

    def finish(self) -> None:
        self.steps = self.hear() or self.steps
        self.process.join()


def run(trial: Trial, data: Path, folder: Path) -> Outcome:
    """Play a trial in `folder`, on the files of `write_data`. Raise if it breaks a promise."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ExitStack() as stack:
        with (
            Peer.init(folder / "seller", name="seller", address=address) as selling,
            Peer.init(folder / "learner", name="learner") as buying,
        ):
            selling.trust(buying.card())
            buying.trust(selling.card())
        seller = _Side("seller", selling, trial, data, stack)
        learner = _Side("learner", buying, trial, data, stack)
        seller.serve()
        _buy_once(learner, seller, at_once=trial.at_once)
        # Whatever happened, the user just repeats the command.
        if trial.victim:
            _buy_once(learner, seller, at_once=True)
        with suppress(ConnectionError):
            seller.pipe.send("stop")
        seller.finish()
    states = _check(learner, seller)
    killed = learner.at_death is not None or seller.at_death is not None
    return Outcome(killed, states, {"learner": learner.steps, "seller": seller.steps})


def _buy_once(learner: _Side, seller: _Side, *, at_once: bool) -> None:
    def revive() -> None:
        if seller.pipe.poll():
            seller.hear()
            seller.serve()

    learner.start()
    if at_once:
        wait([learner.pipe, seller.pipe], _PATIENCE_SECONDS)
        revive()
    learner.finish()
    revive()


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise BrokenPromiseError(otherwise)


def _check(learning: _Side, selling: _Side) -> list[str]:
    with Peer(learning.home) as learner, Peer(selling.home) as seller:
        for peer, side in ((learner, learning), (seller, selling)):
            peer.verify_ledger()
            before = side.at_death or []
            _require(peer.home.ledger.entries()[: len(before)] == before, "an entry was lost")
        drawn = sorted(entry.subject for entry in seller.home.ledger.entries("drew"))
        _require(drawn == sorted(LISTINGS), f"the draws are {drawn}")
        _require(not learner.home.ledger.count("accused", "disputed"), "the seller was accused")
        own, theirs = learner.ledger(), seller.ledger()
        # A contract that never reached the seller lapses in the learner's ledger alone.
        signed = [deal for deal in own if deal.countersigned or deal.state != "lapsed"]
        views = [
            sorted((d.deal, d.state, d.amount, d.countersigned) for d in deals)
            for deals in (signed, theirs)
        ]
        _require(views[0] == views[1], f"the ledgers disagree: {views}")
        settled = [deal for deal in own if deal.state != "lapsed"]
        _require(settled, "the repeated command bought nothing")
        for deal in settled:
            _require(deal.state == "settled" and deal.countersigned, f"a deal is {deal.state}")
            both = {receipts.verify(peer.receipt(deal.deal)).amount for peer in (learner, seller)}
            _require(both == {deal.amount} and deal.amount >= deal.price, "a debt was lost")
        _require(len({deal.listing for deal in settled}) == len(settled), "it paid twice")
        spent = round(sum(deal.amount for deal in settled), 2)
        _require(spent == learner.result().spent <= BUDGET, "the result or the budget is off")
        used = " ".join(learner.export())
        for deal in settled:
            _require(f"seller/{deal.listing}" in used, "a paid delivery is not in the model")
        return [deal.state for deal in own]
