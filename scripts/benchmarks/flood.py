"""What one trusted peer's flood does to a daemon of its own, on loopback, and to another caller.

python -m scripts.benchmarks.flood
"""

import multiprocessing
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil

from peer import Peer
from peer.base import limits
from peer.transport.client import SELLER_SERVICE
from peer.v1 import envelope_pb2
from peer.v1 import market_pb2 as pb
from tests.support import Market

# Each flood's bytes of body, calls at once, and bursts.
FLOODS = {"largest": (limits.MAX_MESSAGE_BYTES - 100, 48, 3), "small": (100, 48, 200)}


def flood(home: Path, size: int, width: int, bursts: int) -> None:
    garbage = envelope_pb2.Signed(body=bytes(size)).SerializeToString()
    with Peer(home) as hog, closing(hog.home.dial(hog.trusted()[0], 60)) as link:
        measure = link._channel.unary_unary(f"/{SELLER_SERVICE}/Measure")
        for _ in range(bursts):
            for call in [measure.future(garbage, timeout=60) for _ in range(width)]:
                call.exception()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, (market := Market(Path(folder))).stack:
        seller = market.seller("farm", serve=False)
        daemon = psutil.Process(market.spawn(seller, stderr=subprocess.DEVNULL).pid)
        other = market.client(seller, seller).link
        print(f"idle: {daemon.memory_info().rss >> 20} MiB")
        for name, shape in FLOODS.items():
            hog = multiprocessing.get_context("spawn").Process(
                target=flood, args=(market.learner.home.path, *shape)
            )
            hog.start()
            waits, sizes = [], []
            while hog.is_alive():
                started = time.perf_counter()
                other.call("Describe", pb.CatalogRequest(), pb.Catalog)
                waits.append(time.perf_counter() - started)
                sizes.append(daemon.memory_info().rss >> 20)
                time.sleep(0.02)
            print(
                f"{name}: at most {max(sizes)} MiB; another caller waited "
                f"{np.median(waits) * 1e3:.0f} ms at the median, {max(waits) * 1e3:.0f} ms at worst"
            )


if __name__ == "__main__":
    main()
