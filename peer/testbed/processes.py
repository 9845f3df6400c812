"""Starting a scenario's sellers as real processes, and making sure that they end."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from peer import progress
from peer.errors import InputError, PeerError
from peer.files import write_private
from peer.home import Home
from peer.testbed.scenario import ScenarioSeller
from peer.valuation.columns.codes import Floats, Times
from peer.wire import cards
from peer.wire.cards import Card

ANY_PORT = "127.0.0.1:0"
# Many sellers share few cores, where idle BLAS threads would spin against each other.
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


@dataclass(frozen=True)
class SellerProcess:
    card: Card
    _process: "subprocess.Popen[str]"

    def feed(self, times: Times, values: Floats) -> None:
        """Hand it new rows, as its own instruments would. One that has died takes none."""
        if len(times) and self._process.poll() is None:
            with suppress(BrokenPipeError):
                rows = json.dumps([times.tolist(), values.tolist()])
                print(rows, file=self._process.stdin, flush=True)

    def end(self) -> None:
        self._process.kill()


def note_port(home: Home, port: int) -> None:
    """Replace the port 0 in its settings. A kept home can then be served again on the same one."""
    written = home.settings_path.read_text("utf-8")
    noted = written.replace(ANY_PORT, f"{ANY_PORT.removesuffix('0')}{port}", 1)
    write_private(home.settings_path, noted.encode())


@contextmanager
def sellers_running(
    sellers: Sequence[ScenarioSeller], learner: Card, folder: Path
) -> Iterator[dict[str, SellerProcess]]:
    """Run each seller in `folder/<name>`, trusting the learner."""
    processes: list[subprocess.Popen[str]] = []
    try:
        for seller in sellers:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "peer.testbed.seller_process"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | _ONE_THREAD,
                start_new_session=True,  # Ctrl-C reaches the testbed alone, which then ends them
            )
            processes.append(process)
            orders = {
                "home": str(folder / seller.name),
                "seller": seller.model_dump(mode="json"),
                "learner": learner.to_json(),
            }
            print(json.dumps(orders), file=process.stdin, flush=True)
        ready = {}
        with progress.bar("Starting sellers", len(sellers)) as advance:
            for seller, process in zip(sellers, processes, strict=True):
                ready[seller.name] = SellerProcess(_card_of(seller.name, process), process)
                advance(1)
        yield ready
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.communicate()


def _card_of(name: str, process: "subprocess.Popen[str]") -> Card:
    assert process.stdout is not None
    line = process.stdout.readline()
    if not line:
        raise PeerError(f"the seller {name} died while starting, with status {process.wait()}")
    answer = json.loads(line)
    if "error" in answer:
        raise InputError(f"seller {name}: {answer['error']}")
    return cards.from_json(answer["card"])
