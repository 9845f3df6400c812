"""Starting a scenario's sellers as real processes, and giving them their orders."""

import json
import os
import signal
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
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
    _line: socket.socket

    def feed(self, times: Times, values: Floats) -> None:
        """Hand it new rows, as its own instruments would. One that has died takes none."""
        if len(times):
            _tell(self._line, [times.tolist(), values.tolist()])

    def end(self) -> None:
        os.kill(self._pid, signal.SIGKILL)


def note_port(home: Home, port: int) -> None:
    """Replace the port 0 in its settings. A kept home can then be served again on the same one."""
    written = home.settings_path.read_text("utf-8")
    noted = written.replace(ANY_PORT, f"{ANY_PORT.removesuffix('0')}{port}", 1)
    write_private(home.settings_path, noted.encode())


@contextmanager
def sellers_running(
    forker: Forker, sellers: Sequence[ScenarioSeller], learner: Card, folder: Path
) -> Iterator[dict[str, SellerProcess]]:
    """Run each seller in `folder/<name>`, trusting the learner. Closing the forker ends them."""
    with ExitStack() as stack:
        started, ready = {}, {}
        with progress.bar("Starting sellers", len(sellers)) as advance:
            for seller in sellers:
                pid, line = forker.fork()
                started[seller.name] = pid, stack.enter_context(line)
                orders = {
                    "home": str(folder / seller.name),
                    "seller": seller.model_dump(mode="json"),
                    "learner": learner.to_json(),
                }
                _tell(line, orders)
            for name, (pid, line) in started.items():
                ready[name] = SellerProcess(_card_of(name, line), pid, line)
                advance(1)
        yield ready


def _tell(line: socket.socket, message: object) -> None:
    with suppress(ConnectionError):
        line.sendall(f"{json.dumps(message)}\n".encode())


def _card_of(name: str, line: socket.socket) -> Card:
    said = b""
    with suppress(ConnectionError), line.makefile("rb") as output:
        said = output.readline()
    if not said:
        raise PeerError(f"the seller {name} died while starting; check the free memory")
    answer = json.loads(said)
    if "error" in answer:
        raise InputError(f"seller {name}: {answer['error']}")
    return cards.from_json(answer["card"])
