"""Measure the live market.

Usage: python -m scripts.benchmarks.live steady | stall | wind FOLDER | demand FOLDER [RUNS]

For `wind`, FOLDER holds farm1.csv to farm9.csv, each with the columns time and power. For `demand`,
it holds data/victoria.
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
from peer.live.state import Tally
from scripts.benchmarks.columns import ahead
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
        seller = market.seller("farm", live=True, serve=False, cost=0, longest_period=366)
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


def steady(ticks: int = 20_000) -> None:
    """Two sellers: neither the gain nor the memory should drift."""
    market, process = synthetic(2, ticks), psutil.Process()
    for tenth in range(10):
        market.progress.tally = Tally()
        for tick in range(tenth * ticks // 10, (tenth + 1) * ticks // 10):
            market.tick(*market.arrivals(HISTORY + tick))
        memory = process.memory_info().rss / 2**20
        print(f"after {tick + 1:,} ticks: gain {market.loss.gain:.1%}, {memory:.0f} MB resident")


def stall(ticks: int = 8_000) -> None:
    """A real seller process with one reader, alone and beside eight that never read."""
    for stalled in (0, 8):
        with tempfile.TemporaryDirectory() as folder, (market := Market(Path(folder))).stack:
            seller = market.seller("farm", live=True, serve=False, cost=0, longest_period=366)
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


def wind(folder: str, runs: int = 3, ticks: int = 2_000) -> None:
    """The last hours of farm1, with fresh noise each run. farm2 leaves halfway."""
    own, *others = (
        read_series(Source(data=Path(folder, f"farm{n}.csv")), ["power"]) for n in range(1, 10)
    )
    first, sold = len(own.times) - ticks, {f"farm{n}": s for n, s in enumerate(others, 2)}
    for model in ("auto", "linear"):
        for _ in range(runs):
            market, half = Offline(own, sold, first, model=model, **LAGS), first + ticks // 2
            started = time.process_time()
            made = market.run(range(first, half)) + market.run(
                range(half, first + ticks), ["farm2"]
            )
            loss, tally = market.loss, market.progress.tally
            print(
                f"{model}: {loss.alone:.5f} alone, gain {loss.gain:.1%} ± {loss.gain_error:.1%}; "
                f"coverage {tally.covered / tally.scored:.1%}, least bound "
                f"{min(each[0].low for each in made):.3g}; "
                f"{duration((time.process_time() - started) / ticks)} a tick",
                flush=True,
            )


def demand(folder: str, runs: str = "3") -> None:
    """The day-ahead quantiles of `columns.ahead`, live for the year's last twelve weeks."""
    live = "[live]\nticks = 4032\nperiod = 1008\nvalue = 5000\nbudget = 500\n"
    ahead(Path(folder), int(runs), live)


if __name__ == "__main__":
    {"steady": steady, "stall": stall, "wind": wind, "demand": demand}[sys.argv[1]](*sys.argv[2:])
