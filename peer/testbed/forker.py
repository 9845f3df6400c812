"""A process that imports a seller's code once, and forks each seller from itself.

It never loads gRPC or starts a thread, as neither survives a fork. When its standard input closes,
which it does however the testbed ends, it kills and reaps every seller.

`multiprocessing`'s forkserver would run the caller's main script again in each seller, import from
the working folder, and share its one server with the rest of the caller's program.
"""

import gc
import os
import runpy
import signal
import socket
import subprocess
import sys
from importlib import import_module
from multiprocessing.connection import Connection

from peer.base.errors import PeerError

_PYTHON = (sys.executable, "-P", "-m")
_SELLER = "peer.testbed.seller_process"
_PRELOADED = (
    "asyncio",  # half of what importing gRPC costs
    "numpy.ma",
    "peer.data.following",
    "peer.data.formats",
    "peer.data.times",
    "peer.protocol.offers",
    "peer.protocol.receipts",
    "peer.kinds.columns.draft",
    "peer.kinds.rows.indexing",
    "peer.seller.publishing",
    "peer.kinds.rows.draft",
    "peer.seller.shelf",
    "peer.testbed.processes",
)
_NO_THREADS = {
    # Many sellers share few cores, where idle BLAS threads would also spin against each other.
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
}
# macOS's own libraries may crash in a fork, so there each seller is a new interpreter.
_SHARES_IMPORTS = sys.platform == "linux"
_PID_BYTES = 8


class Forker:
    """The testbed's end. Make it early, so that its imports overlap the testbed's own."""

    def __init__(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*_PYTHON, __name__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | _NO_THREADS,
                start_new_session=True,  # Ctrl-C reaches the testbed alone, which then ends them
            )

    def fork(self) -> tuple[int, Connection]:
        """A new seller: its process id, and the other end of its standard input.

        Nothing is reaped before `close`, so until then the id cannot pass to another process.
        """
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
                pid = self._control.recv(_PID_BYTES, socket.MSG_WAITALL)
            except ConnectionError:
                pid = b""
        if not pid:
            ours.close()
            raise PeerError(f"the sellers' parent process died, with status {self._process.wait()}")
        return int.from_bytes(pid), Connection(ours.detach())

    def close(self) -> None:
        """Return once every seller has ended."""
        self._control.close()
        self._process.wait()


def _preload() -> None:
    gc.disable()
    for module in _PRELOADED:
        import_module(module)
    from peer.home.settings import PeerSettings, SellerSettings
    from peer.testbed.scenario import ScenarioSeller

    for model in (PeerSettings, SellerSettings, ScenarioSeller):
        model.model_rebuild()  # otherwise built on first use, by each seller
    gc.freeze()  # or each seller's collector would copy the shared pages
    gc.enable()
    assert "grpc" not in sys.modules


def _fork_on_request() -> int | None:
    """Return, in each new seller, the descriptor that it was sent. Here, None at the end."""
    sellers = []
    with socket.socket(fileno=os.dup(0)) as control:
        try:
            while lines := socket.recv_fds(control, 1, 1)[1]:
                if not (pid := os.fork()):
                    return lines[0]
                sellers.append(pid)
                os.close(lines[0])
                control.sendall(pid.to_bytes(_PID_BYTES))
        except ConnectionError:
            pass  # the testbed ended in the middle of a request
    for pid in sellers:
        os.kill(pid, signal.SIGKILL)
    for pid in sellers:
        os.waitpid(pid, 0)
    return None


def main() -> None:
    if _SHARES_IMPORTS:
        _preload()
    if (line := _fork_on_request()) is None:
        os._exit(0)
    os.dup2(line, 0)
    os.close(line)
    if not _SHARES_IMPORTS:
        os.execv(sys.executable, [*_PYTHON, _SELLER])
    runpy.run_module(_SELLER, run_name="__main__")


if __name__ == "__main__":
    main()
