"""Columns by id: a million ids through the commands, and the core beside a set intersection.

The comparison needs `pip install --no-deps openmined.psi`, whose pin of protobuf is not ours.
"""

import subprocess
import sys
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd

from peer import ladder
from peer.data.keyed import Keyed
from peer.home.holdings import Delivery, Holding
from peer.home.settings import SellerSettings
from peer.kinds.keyed import KIND
from peer.kinds.keyed.draft import KeyedDraft
from peer.kinds.keyed.held import editions_of
from peer.protocol.scopes import NOTHING
from scripts.benchmarks.actors.orders import wait_for
from scripts.benchmarks.harness import introduce, port_of, serving
from scripts.benchmarks.table import Row, duration, faster, megabytes
from scripts.benchmarks.usage import usage

MANY, COMPARED = 1_000_000, 100_000
_OVERLAP = 0.8
_MOST_BYTES = 10**9
# In a process of its own, since it brings its own protobuf.
_PSI = """
import sys, time
import private_set_intersection.python as psi
count, shift = map(int, sys.argv[1:])
theirs, ours = ([f"C{at:08}" for at in range(first, first + count)] for first in (0, shift))
start = time.process_time()
server, client = psi.server.CreateWithNewKey(True), psi.client.CreateWithNewKey(True)
setup = server.CreateSetupMessage(1e-9, count, theirs, psi.DataStructure.RAW)
met = client.GetIntersection(setup, server.ProcessRequest(client.CreateRequest(ours)))
assert len(met) == count - shift
print(time.process_time() - start)
"""


def tables(count: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A seller's, and a learner's."""
    rng, total = np.random.default_rng(0), count + round(count * (1 - _OVERLAP))
    age, debt, other = rng.normal(size=(3, total)).round(3)
    ids = [f"C{at:08}" for at in range(total)]
    theirs = pd.DataFrame({"id": ids, "debt": debt, "other": other})
    ours = pd.DataFrame({"id": ids, "age": age, "y": age + debt + rng.normal(size=total) > 0})
    return theirs[:count], ours[-count:]


def core_seconds(count: int) -> float:
    """From ids in memory on both sides, to the learner's decoded values. It is processor time."""
    theirs, ours = tables(count)
    ids, asked, names = theirs["id"].tolist(), ours["id"].tolist(), ("debt", "other")
    table = Keyed("id", np.array(ids, object), ids, theirs[list(names)].to_numpy(), names)
    settings = SellerSettings(name="s", data=Path("-"), id="id", columns=list(names), epsilon=4.1)
    start = time.process_time()
    block = KeyedDraft(settings, ladder.LN60, [], table).draw()
    stock = KIND.stock([block], settings, ladder.LN10, NOTHING)
    delivery = Delivery(stock.describe(), ladder.LN60, list(stock.chunks(ladder.LN60, stock.keys)))
    listed, _ = editions_of(Holding("", [delivery]))[0].readings(asked).decoded()
    assert abs(listed.mean() - _OVERLAP) < 0.02
    return time.process_time() - start


def beside_psi() -> Row:
    work = f"Publish {COMPARED:,} ids and look up as many, in processor time"
    ours = float(np.median([core_seconds(COMPARED) for _ in range(3)]))
    if not find_spec("private_set_intersection"):
        return Row(work, duration(ours), "openmined.psi is not installed")
    sizes = map(str, (COMPARED, round(COMPARED * (1 - _OVERLAP))))
    theirs = float(subprocess.check_output([sys.executable, "-c", _PSI, *sizes]))
    return faster(work, ours, "openmined.psi", theirs, 20)


def rows(folder: Path) -> Iterator[Row]:
    yield beside_psi()
    for name, table in zip(("theirs", "ours"), tables(MANY), strict=True):
        table.to_csv(folder / f"{name}.csv", index=False)
    learner, (seller,) = introduce(folder, 1)

    def measured(name: str, peer, flags: str, *paths: object) -> Row:
        used = usage(name, *flags.split(), *paths, "--home", peer.home.path)
        ours = f"{megabytes(used.peak_bytes)}, {duration(used.cpu_seconds)} of processor time"
        met = used.peak_bytes < _MOST_BYTES
        return Row(f"`peer {name}`, {MANY:,} ids", ours, target="under 1 GB", met=met)

    selling = "--id id --columns debt,other --epsilon 4.1 --cost 0.01 --yes"
    yield measured("publish", seller, selling, folder / "theirs.csv")
    with serving(seller):
        wait_for(port_of(seller))
        buying = "--id id --label y --features age --value 100000 --budget 8000 --timeout 60"
        yield measured("buy", learner, buying, folder / "ours.csv")
    assert learner.result().sellers[0].bought
    yield measured("predict", learner, "--output", folder / "predicted.parquet")
