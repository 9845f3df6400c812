"""How time and memory grow with the sellers, rows, columns, lags, ticks and ledger entries."""

import itertools
import json
import secrets
import time
from collections import defaultdict
from contextlib import ExitStack
from unittest.mock import patch

import tomli_w

from peer import Peer
from peer.kinds.columns.training import ColumnTraining
from peer.learner.negotiation import Bargain
from peer.learner.purchase import Purchase
from scripts.benchmarks.simulation import network, write_market
from scripts.benchmarks.table import Row, duration, figure, megabytes
from scripts.benchmarks.usage import usage

USUAL = {"rows": 20_000, "columns": 1, "lags": 2}
USUAL_SELLERS, USUAL_TICKS, USUAL_ENTRIES = 8, 336, 2_000
LIVE_SELLERS = 3
PROCESSES = 100
SIMULATED = (10, 100, 1_000)
FEW_ROWS = 4_000
STAGES = {
    "survey": (Purchase, "_measure"),
    "negotiation": (Bargain, "__init__"),
    "Shapley": (ColumnTraining, "shapley"),
}


def market_run(folder, sellers, rows, columns=1, lags=1, ticks=0):
    """Run `peer testbed` on a generated market, whose homes stay in `folder/homes`."""
    learner, listings = write_market(folder, sellers, rows + ticks, columns)
    scenario = {"learner": learner | {"lags": list(range(lags))}, "seller": listings}
    if ticks:
        scenario["live"] = {"ticks": ticks, "value": 1_000, "budget": 500}
    path = folder / "market.toml"
    path.write_text(tomli_w.dumps(scenario))
    used = usage("testbed", path, "--json", "--keep", folder / "homes")
    result = json.loads(used.output)
    assert all(seller["audit"] != "unreachable" for seller in result["sellers"])
    assert result["loss"]["market"] < result["loss"]["alone"]
    return used, sum(seller["bought"] for seller in result["sellers"])


def spelt(used):
    return f"{duration(used.seconds)}, {megabytes(used.peak_bytes)}"


def tenfold(work, usual, larger):
    growth = larger.seconds / usual.seconds, larger.peak_bytes / usual.peak_bytes
    return Row(
        work,
        spelt(larger),
        f"a tenth: {spelt(usual)}",
        f"{figure(growth[0])}× the time, {figure(growth[1])}× the memory",
        "10× at most",
        max(growth) <= 10,
    )


def larger_data(folder):
    usual, _ = market_run(folder / "usual", USUAL_SELLERS, **USUAL)
    for key, size in USUAL.items():
        larger, _ = market_run(folder / key, USUAL_SELLERS, **USUAL | {key: 10 * size})
        yield tenfold(
            f"`peer testbed`, {USUAL_SELLERS} sellers, {10 * size:,} {key}", usual, larger
        )


def repeat_deals(home, entries):
    """Lengthen a ledger to about so many entries, with copies of its deals under new ids."""
    with Peer(home) as peer:
        ledger = peer.home.ledger
        deals = [ledger.entries(subject=deal.id) for deal in peer.home.deals.all()]
        count = peer.verify_ledger()
        with ledger.transaction():
            for deal in itertools.cycle(deals):
                if count >= entries:
                    return
                name, count = secrets.token_hex(32), count + len(deal)
                for entry in deal:
                    ledger.append(entry.event, entry.peer, name, entry.facts, entry.evidence)


def longer_life(folder):
    """A live market, then the commands that read a ledger, on the homes that it left."""
    lengths = USUAL_TICKS, 10 * USUAL_TICKS
    runs = [market_run(folder / f"{n}", LIVE_SELLERS, FEW_ROWS, ticks=n)[0] for n in lengths]
    yield tenfold(f"`peer testbed`, {LIVE_SELLERS} sellers, {lengths[1]:,} live ticks", *runs)
    yield from longer_ledgers(folder / f"{USUAL_TICKS}" / "homes")


def longer_ledgers(homes):
    commands = {
        "s0": [["verify"], ["publish", "--dry-run"], ["report", "-o", homes / "report.html"]],
        "learner": [["ledger"], ["statement"]],
    }
    for name, lines in commands.items():
        runs = []
        for entries in (USUAL_ENTRIES, 10 * USUAL_ENTRIES):
            repeat_deals(homes / name, entries)
            runs.append([usage(*line, "--home", homes / name) for line in lines])
        for line, *pair in zip(lines, *runs, strict=True):
            yield tenfold(f"`peer {line[0]}`, {entries:,} ledger entries", *pair)


def many_processes(folder):
    used, bought = market_run(folder / "processes", PROCESSES, FEW_ROWS)
    work = f"`peer testbed`, {PROCESSES} seller processes"
    yield Row(work, spelt(used), "", f"{bought} bought", "completes", True)


def simulated(folder, sizes=SIMULATED):
    """A stage's time includes all the sellers' part in it, since they share the process."""
    task, listings = write_market(folder / "simulated", max(sizes), FEW_ROWS)
    seconds = defaultdict(float)

    def timing(stage, work):
        def timed(*arguments):
            start = time.perf_counter()
            result = work(*arguments)
            seconds[stage] += time.perf_counter() - start
            return result

        return timed

    for size in sizes:  # each with a learner that holds nothing
        with ExitStack() as stack:
            market = stack.enter_context(network(folder / f"homes-{size}", size))
            Peer.init(folder / f"learner-{size}", name="learner").close()
            learner = stack.enter_context(Peer(folder / f"learner-{size}", dialer=market))
            for stage, (owner, name) in STAGES.items():
                stack.enter_context(patch.object(owner, name, timing(stage, getattr(owner, name))))
            market.add(learner, listings[:size])
            seconds.clear()
            start = time.perf_counter()
            result = learner.buy(**task)
            yield Row(
                f"A simulated purchase from {size:,} sellers",
                duration(time.perf_counter() - start),
                ", ".join(f"{stage} {duration(seconds[stage])}" for stage in STAGES),
                f"{result.rounds} rounds, {sum(s.bought for s in result.sellers)} bought",
            )


def rows(folder):
    for part in (larger_data, longer_life, many_processes, simulated):
        yield from part(folder)
