"""A live seller after a year of minute rows, each an entry of its own, beside a new one."""

import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np

from peer import Peer
from peer.data.export import write_table
from peer.seller import live_draws
from scripts.benchmarks.harness import PEER
from scripts.benchmarks.table import Row, duration
from scripts.benchmarks.usage import usage

HISTORY, YEAR, AT_ONCE = 10_000, 525_000, 32
MINUTES = np.datetime64("2024-01-01T00:00") + np.arange(HISTORY + YEAR)
ADDRESS = "127.0.0.1:7493"


def write_home(folder: Path, live_rows: int) -> Path:
    values = np.random.default_rng(0).standard_normal(len(MINUTES))
    home, data = folder / f"home-{live_rows}", folder / "farm.csv"
    write_table({"time": MINUTES[:HISTORY], "x": values[:HISTORY]}, data)
    store = live_draws.store

    def store_singly(ledger, listing, block):
        for row in range(len(block["times"])):
            part = slice(row, row + 1)
            store(
                ledger, listing, {"times": block["times"][part], "codes": block["codes"][:, part]}
            )

    with Peer.init(home, name="farm", address=ADDRESS) as seller:
        seller.publish(data=data, name="x", columns=["x"], epsilon=4.1, live=True)
        with (
            mock.patch.object(live_draws, "store", store_singly),
            seller.serve(),
            seller.daemon() as daemon,
        ):
            for start in range(HISTORY, HISTORY + live_rows, AT_ONCE):
                daemon.append(
                    "x", MINUTES[start : start + AT_ONCE], values[start : start + AT_ONCE]
                )
    return home


def start(home: Path) -> tuple[subprocess.Popen, float]:
    began = time.perf_counter()
    daemon = subprocess.Popen([PEER, "serve", "--home", home], stderr=subprocess.PIPE, text=True)
    next(line for line in daemon.stderr if "is serving" in line)
    return daemon, time.perf_counter() - began


def timed(home: Path) -> dict[str, float]:
    starts = []
    for _ in range(5):
        daemon, seconds = start(home)
        starts.append(seconds)
        daemon.terminate()
        daemon.communicate()
    daemon, _ = start(home)
    try:
        return {"serve": statistics.median(starts)} | {
            command: statistics.median(usage(command, "--home", home).seconds for _ in range(count))
            for command, count in (("status", 5), ("ledger", 5), ("health", 5), ("verify", 1))
        }
    finally:
        daemon.terminate()
        daemon.communicate()


def rows(folder: Path) -> Iterator[Row]:
    new, old = (timed(write_home(folder, live_rows)) for live_rows in (0, YEAR))
    for command, seconds in old.items():
        work = f"`peer {command}` after {YEAR:,} live rows"
        yield Row(work, duration(seconds), f"with none: {duration(new[command])}")
