"""Signed calls between real `peer serve` daemons and a learner, beside Flower and bare gRPC."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import psutil

from peer import Peer
from scripts.benchmarks import harness
from scripts.benchmarks.actors.orders import DIMENSION, wait_for
from scripts.benchmarks.table import Row, alternating, faster, figure, megabytes

SELLERS, SMALL, LARGE = 8, 5_000, 1_000_000
# `peer serve` sets this for itself, so Flower gets it too.
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}


def actor(name, *arguments, python=sys.executable, **options):
    module = f"scripts.benchmarks.actors.{name}"
    env = os.environ | ONE_THREAD
    return harness.started(python, "-m", module, *arguments, env=env, **options)


def ask(process: subprocess.Popen, *order: int) -> float:
    print(*order, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def published(folder: Path, sellers: int, rows: int) -> tuple[Peer, list[Peer]]:
    learner, others = harness.introduce(folder, sellers)
    for seed, seller in enumerate(others):
        data = harness.write_embeddings(folder / "rows.npz", rows, DIMENSION, seed)
        seller.publish(data=data, epsilon=4.1)
        data.unlink()
    return learner, others


@contextmanager
def our_market(learner: Peer, sellers: list[Peer], job: str) -> Iterator[subprocess.Popen]:
    with ExitStack() as stack:
        ports = map(harness.port_of, sellers)
        asker = stack.enter_context(actor("learner", job, learner.home.path, *ports))
        for seller in sellers:
            stack.enter_context(harness.serving(seller))
        yield asker


@contextmanager
def flower_market() -> Iterator[subprocess.Popen]:
    (port,) = harness.free_ports(1)
    flower = partial(actor, "flower", python=os.environ["FLOWER_PYTHON"])
    with ExitStack() as stack:
        server = stack.enter_context(flower("server", port, SELLERS))
        for _ in range(SELLERS):
            stack.enter_context(flower("client", port))
        yield server


def launch_seconds(market) -> float:
    start = time.perf_counter()
    with market() as asker:
        ask(asker, 1)
        return time.perf_counter() - start


def rounds(folder: Path) -> Iterator[Row]:
    ours = partial(our_market, *published(folder, SELLERS, SMALL), "rounds")
    with ours() as learner, flower_market() as server:
        mine, theirs = alternating(lambda: ask(learner, 50), lambda: ask(server, 50), repeats=15)
    yield faster(f"A signed round to {SELLERS} sellers", mine, "Flower", theirs, 2)
    mine, theirs = alternating(lambda: launch_seconds(ours), lambda: launch_seconds(flower_market))
    yield faster(f"Launch of {SELLERS} daemons to the first round", mine, "Flower", theirs, 2)


def queries(folder: Path) -> Iterator[Row]:
    markets = {rows: published(folder / str(rows), 1, rows) for rows in (SMALL, LARGE)}
    home, ports = markets[SMALL][0].home.path, harness.free_ports(2)
    with ExitStack() as stack:
        askers = []
        for echo in ((home, ports[0]), (home, ports[1], "least")):
            stack.enter_context(actor("echo", "server", *echo))
            askers.append(stack.enter_context(actor("echo", "client", *echo)))
        askers += [stack.enter_context(our_market(*market, "rate")) for market in markets.values()]
        for threads in (1, 4):
            trials = [partial(ask, asker, 600, threads) for asker in askers]
            bare, least, *rates = alternating(*trials, repeats=9)
            yield Row(
                f"The least work of a query, {threads} at a time",
                figure(least),
                f"Bare gRPC: {figure(bare)}",
                f"{least / bare:.0%}",
            )
            for rows, rate in zip(markets, rates, strict=True):
                yield Row(
                    f"Signed queries a second, {rows:,} rows, {threads} at a time",
                    figure(rate),
                    f"Bare gRPC: {figure(bare)}",
                    f"{rate / bare:.0%}",
                    "40%",
                    rate >= 0.4 * bare,
                )
    yield idle(*markets[LARGE][1])


def idle(seller: Peer) -> Row:
    with harness.serving(seller) as daemon:
        wait_for(harness.port_of(seller))
        seller.health()
        resident = psutil.Process(daemon.pid).memory_info().rss
    work = f"An idle seller of {LARGE:,} × {DIMENSION}, resident"
    return Row(work, megabytes(resident), target="120 MB", met=resident <= 120e6)


def rows(folder: Path) -> Iterator[Row]:
    yield from rounds(folder)
    yield from queries(folder)
