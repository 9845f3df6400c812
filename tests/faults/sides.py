"""One party to a kill trial, as a series of real processes in one home.

Each process is forked from one that has imported everything but gRPC, which keeps a trial cheap.
"""

import logging
import multiprocessing
import signal
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from peer.api import Peer
from peer.base import limits
from peer.home.ledger import Entry
from peer.kinds.rows import wire as rows
from tests.faults.promises import require
from tests.faults.tripwires import Trip, Tripwires

PATIENCE_SECONDS = 120
_PRELOADED = [
    "tests.faults.kill_trial",
    *(f"peer.kinds.{kind}.{half}" for half in ("draft", "task") for kind in ("columns", "rows")),
    *("peer.seller.publishing", "peer.seller.shelf", "peer.game.negotiation"),
    *("peer.transport.server", "peer.data.rows", "asyncio", "sklearn.ensemble"),
]

Job = Callable[[Peer, Connection], None]


def _main(job: Job, home: Path, trip: Trip | None, parent: Connection) -> None:
    logging.getLogger("peer").setLevel(logging.ERROR)
    # So small that a delivery takes several chunks.
    limits.MAX_CHUNK_BYTES, rows._CHUNK_VALUES = 10_000, 150
    wires = Tripwires(trip)
    with Peer(home) as peer:
        job(peer, parent)
    parent.send(wires.passed)


class Side:
    job: Job

    def __init__(self, home: Path, stack: ExitStack) -> None:
        self.home, self._stack = home, stack
        self.trip: Trip | None = None  # for the next process alone
        self.at_death: list[Entry] | None = None
        self.steps: Counter[str] = Counter()

    def start(self) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_main, args=(self.job, self.home, self.trip, theirs))
        self._process.start()
        theirs.close()
        self._stack.callback(self._process.kill)
        self.trip = None

    def finish(self) -> None:
        self.steps = self._hear() or self.steps
        self._process.join()

    def serve(self) -> None:
        """Start a job that says when it serves, and goes on until it is told to stop."""
        self.start()
        if self._hear() is None:
            self.serve()

    def revive(self) -> None:
        """Serve again, if the process has died."""
        if self.pipe.poll():
            self._hear()
            self.serve()

    def stop(self) -> None:
        with suppress(ConnectionError):
            self.pipe.send("stop")
        self.finish()

    def _hear(self) -> Any:
        """What the process says next, or None if it was killed."""
        require(self.pipe.poll(PATIENCE_SECONDS), f"the {self.home.name} hangs")
        with suppress(EOFError, ConnectionError):
            return self.pipe.recv()
        self._process.join()
        require(self._process.exitcode == -signal.SIGKILL, f"the {self.home.name} failed by itself")
        with Peer(self.home) as peer:
            self.at_death = peer.home.ledger.entries()
        return None
