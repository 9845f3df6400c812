"""Generated data, homes and processes for the speed benchmarks."""

import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from peer import Peer
from scripts.benchmarks.actors.orders import HOST

PEER = Path(sys.executable).with_name("peer")


def command(*arguments) -> None:
    done = subprocess.run([PEER, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"peer {arguments[0]} failed: {done.stderr}")


@contextmanager
def started(*arguments, **options) -> Iterator[subprocess.Popen]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*map(str, arguments)], **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def serving(peer: Peer):
    return started(PEER, "serve", "--home", peer.home.path, stderr=subprocess.DEVNULL)


def free_ports(count: int) -> list[int]:
    probes = [socket.create_server((HOST, 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


def port_of(peer: Peer) -> int:
    return int(peer.home.listen.rpartition(":")[2])


def introduce(folder: Path, sellers: int) -> tuple[Peer, list[Peer]]:
    """A learner and its sellers, who trust it and have published nothing."""
    own, *ports = (f"{HOST}:{port}" for port in free_ports(1 + sellers))
    learner = Peer.init(folder / "learner", name="learner", listen=own)
    others = [
        Peer.init(folder / f"seller{index}", name=f"seller{index}", address=address)
        for index, address in enumerate(ports)
    ]
    for seller in others:
        seller.trust(learner.card())
        learner.trust(seller.card())
    return learner, others


def embeddings(rows: int, dimension: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows in ten classes that overlap, so that more of them always help a classifier."""
    centres = np.random.default_rng(0).standard_normal((10, dimension), np.float32)
    rng = np.random.default_rng([1, seed])
    y = rng.integers(len(centres), size=rows)
    x = rng.standard_normal((rows, dimension), np.float32)
    for label, centre in enumerate(centres * 2.5 / dimension**0.5):
        np.add(x, centre, out=x, where=(y == label)[:, None])
    return x, y


def write_embeddings(path: Path, rows: int, dimension: int, seed: int = 0) -> Path:
    x, y = embeddings(rows, dimension, seed)
    np.savez(path, X=x, y=y)
    return path
