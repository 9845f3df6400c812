"""Starting a scenario's sellers as real processes, and giving them their orders."""

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from peer.base import progress
from peer.base.errors import InputError, PeerError
from peer.base.files import write_private
from peer.base.types import Floats, Times
from peer.home.home import Home
from peer.protocol import cards
from peer.protocol.cards import Card
from peer.testbed.forker import Forker
from peer.testbed.scenario import ScenarioSeller

ANY_PORT = "127.0.0.1:0"


@dataclass(frozen=True)
class SellerProcess:
    card: Card
    _pid: int
    _line: Connection

    def feed(self, times: Times, values: Floats) -> None:
        """Hand it new rows, as its own instruments would. One that has died takes none."""
        if len(times):
            _tell(self._line, (times, values))

    def end(self) -> None:
        os.kill(self._pid, signal.SIGKILL)


def note_port(home: Home, port: int) -> None:
    """Replace the port 0 in its settings. A kept home can then be served again on the same one."""
    written = home.settings_path.read_text("utf-8")
    noted = written.replace(ANY_PORT, f"{ANY_PORT.removesuffix('0')}{port}", 1)
    write_private(home.settings_path, noted.encode())


@contextmanager
def sellers_running(
    forker: Forker,
    sellers: Sequence[ScenarioSeller],
    learner: Card,
    folder: Path,
    meanwhile: Callable[[], object],
) -> Iterator[dict[str, SellerProcess]]:
    """Run each seller in `folder/<name>`, trusting the learner. Closing the forker ends them."""
    with ExitStack() as stack:
        started, ready = {}, {}
        with progress.bar("Starting sellers", len(sellers)) as advance:
            for seller in sellers:
                pid, line = forker.fork()
                started[seller.name] = pid, stack.enter_context(line)
                _tell(line, (folder / seller.name, seller, learner.to_json()))
            meanwhile()
            for name, (pid, line) in started.items():
                ready[name] = SellerProcess(_card_of(name, line), pid, line)
                advance(1)
        yield ready


def _tell(line: Connection, message: object) -> None:
    with suppress(ConnectionError):
        line.send(message)


def _card_of(name: str, line: Connection) -> Card:
    try:
        card, error = line.recv()
    except (EOFError, OSError):
        raise PeerError(f"the seller {name} died while starting; check the free memory") from None
    if error:
        raise InputError(f"seller {name}: {error}")
    return cards.from_json(card)
