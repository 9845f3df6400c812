"""Measure the live market.

Usage: python -m scripts.benchmarks.live million | stall | wind FOLDER

FOLDER holds farm1.csv to farm9.csv, each with the columns time and power.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from peer.data.series import read_series
from peer.data.source import Source
from peer.valuation.columns import online
from scripts.benchmarks.table import Row, duration, seconds_of
from tests.column_market import series, wander
from tests.live.offline import Offline
from tests.live.test_seller import Subscriber, hours
from tests.support import Market

LAGS = {"own_lags": [1, 2], "lags": [1, 2]}
HISTORY = 3_000


def synthetic(sellers: int, ticks: int) -> Offline:
    rng = np.random.default_rng(0)
    signals = [wander(rng, HISTORY + ticks) for _ in range(sellers)]
    target = np.roll(np.sum(signals, axis=0), 1) + rng.normal(size=HISTORY + ticks)
    sold = {str(number): series(signal) for number, signal in enumerate(signals)}
    return Offline(series(target), sold, HISTORY, **LAGS)


def tick_seconds(sellers: int = 8, ticks: int = 2_000) -> float:
    """The median CPU time to read a tick's inputs, score, learn, forecast and share out."""
    market, times = synthetic(sellers, ticks), []
    for row in range(HISTORY, HISTORY + ticks):
        arrivals, started = market.arrivals(row), time.process_time()
        market.tick(*arrivals)
        times.append(time.process_time() - started)
    return statistics.median(times)


def delivery_seconds(folder: Path, ticks: int = 500) -> float:
    """The median time from handing a real daemon a row until a subscriber has verified it."""
    with (market := Market(folder)).stack:
        seller = market.seller("farm", live=True, serve=False, cost=0)
        market.spawn(seller)
        owner = market.stack.enter_context(seller.daemon())
        stream = Subscriber(market, seller, ticks).rows()

        def deliver(hour: int) -> None:
            owner.append("x", hours(hour), [0.5])
            next(stream)

        return statistics.median(seconds_of(partial(deliver, hour + 1)) for hour in range(ticks))


def rows(folder: Path) -> Iterator[Row]:
    yield Row("A new row: noised, stored and streamed", duration(delivery_seconds(folder)))
    for sellers in (2, 8, 12, 32):
        work = f"The learner's arithmetic for a tick, {sellers} sellers"
        yield Row(work, duration(tick_seconds(sellers, 500)))


def million(ticks: int = 1_000_000) -> None:
    """Two sellers, against the same weighted sums taken in one step in extended precision."""
    market, process = synthetic(2, ticks), psutil.Process()
    forgetting, model = market.forecaster.settings.forgetting, market.now.models[0]
    rows, memory = np.ones((100_000, len(model.gram))), []
    for tick in range(ticks):
        made = model.pending[-1]
        market.tick(*market.arrivals(HISTORY + tick))
        rows[tick % len(rows), 1:] = (
            *made.own,
            market.now.own[0].values[-1],
            *(value for values in made.bought.values() for value in values),
        )
        if (tick + 1) % len(rows) == 0:
            memory.append(process.memory_info().rss / 2**20)
    wide = rows.astype(np.longdouble)
    weights = np.longdouble(forgetting) ** np.arange(len(rows))[::-1]
    exact = ((wide.T * weights) @ wide).astype(np.float64)
    inputs = np.delete(np.arange(len(exact)), 3)
    ours, theirs = (online.fit(gram, 3, inputs)[0] for gram in (model.gram, exact))
    print(f"after {ticks:,} ticks the coefficients are off by {np.abs(ours - theirs).max():.1e}")
    print(f"resident memory: {memory[0]:.1f} MB after 100,000, {memory[-1]:.1f} MB at the end")


def stall(ticks: int = 8_000) -> None:
    """A real seller process with one reader, alone and beside eight that never read."""
    for stalled in (0, 8):
        with tempfile.TemporaryDirectory() as folder, (market := Market(Path(folder))).stack:
            seller = market.seller("farm", live=True, serve=False, cost=0)
            process = psutil.Process(market.spawn(seller).pid)
            owner = market.stack.enter_context(seller.daemon())
            streams = [Subscriber(market, seller, ticks).rows() for _ in range(1 + stalled)]
            waits, memory = [], []
            for hour in range(1, ticks + 1):
                started = time.perf_counter()
                owner.append("x", hours(hour), [0.5])
                for stream in streams if hour == 1 else streams[:1]:
                    next(stream)
                waits.append(time.perf_counter() - started)
                if hour in (ticks // 4, ticks):
                    memory.append(process.memory_info().rss / 2**20)
            print(
                f"{stalled} stalled: {statistics.median(waits) * 1e3:.1f} ms to the reader; "
                f"seller {memory[0]:.1f} MB after {ticks // 4:,} rows, then {memory[1]:.1f} MB"
            )


def wind(folder: str, runs: int = 10, ticks: int = 2_000) -> None:
    """The last hours of farm1, with fresh noise each run. farm2 leaves halfway."""
    own, *others = (
        read_series(Source(data=Path(folder, f"farm{n}.csv")), ["power"]) for n in range(1, 10)
    )
    first, sold = len(own.times) - ticks, {f"farm{n}": s for n, s in enumerate(others, 2)}
    for forgetting in (0.99, 0.999, 0.9995, 0.9999):
        gains, covered = [], []
        for _ in range(runs if forgetting == 0.9995 else 3):
            market = Offline(own, sold, first, live={"forgetting": forgetting}, **LAGS)
            for row in range(first, first + ticks):
                at, values, bought = market.arrivals(row)
                gone = "farm2" if row >= first + ticks // 2 else ""
                market.tick(at, values, [cell for cell in bought if cell[0] != gone])
            tally = market.now.tally
            gains.append(market.gain)
            covered.append(tally.covered / tally.scored)
        print(
            f"forgetting {forgetting}: gain {min(gains):.1%} to {max(gains):.1%}, median "
            f"{statistics.median(gains):.1%} of {len(gains)} runs; coverage {np.mean(covered):.1%}",
            flush=True,
        )


if __name__ == "__main__":
    {"million": million, "stall": stall, "wind": wind}[sys.argv[1]](*sys.argv[2:])
