"""Where a forecaster waits: surveys of many lags, long series, and real scenarios."""

import os
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor
from sklearn.model_selection import cross_val_score

from peer import Peer
from scripts.benchmarks import harness
from scripts.benchmarks.actors.orders import wait_for
from scripts.benchmarks.columns import load
from scripts.benchmarks.commands import flags
from scripts.benchmarks.counting import counting
from scripts.benchmarks.scale import spelt
from scripts.benchmarks.simulation import write_market
from scripts.benchmarks.table import Row, duration, figure, medians
from scripts.benchmarks.usage import usage

COLUMNS, LAGS, LONG = 16, (17, 168), 3_000_000


@contextmanager
def one_seller(folder, rows, columns=1):
    """Yield a function that runs a learner's command, and the sizes of all that crosses."""
    task, (listing,) = write_market(folder, 1, rows, columns)
    learner, (port,) = Peer.init(folder / "learner", name="learner"), harness.free_ports(1)

    def run(name, **more):
        return usage(name, *flags(task | more), "--home", learner.home.path)

    with counting(port) as (address, sizes):
        listen = f"{harness.HOST}:{port}"
        seller = Peer.init(folder / "seller", name="seller", address=address, listen=listen)
        seller.trust(learner.card())
        learner.trust(seller.card())
        seller.publish(**listing)
        with harness.serving(seller):
            wait_for(port)
            yield run, sizes


def many_lags(folder):
    with one_seller(folder / "wide", 25_000, COLUMNS) as (run, _):
        few, many = (run("survey", lags=list(range(count))) for count in LAGS)
    yield Row(
        f"`peer survey`, {COLUMNS} columns at {LAGS[1]} lags",
        spelt(many),
        f"{LAGS[0]} lags: {spelt(few)}",
        f"{figure(many.seconds / few.seconds)}× the time",
        "3 s and 500 MB",
        many.seconds <= 3 and many.peak_bytes <= 500e6,
    )


def long_series(folder):
    with one_seller(folder / "long", LONG) as (run, sizes):
        used = run("buy")
    assert sum(held.rows for held in Peer(folder / "long" / "learner").holdings()) == LONG
    each = sum(sizes) / LONG
    yield Row(
        f"`peer buy`, {LONG:,} rows",
        spelt(used),
        "",
        f"{each:.2f} bytes a row on the wire",
        "500 MB, and under 2 bytes",
        used.peak_bytes <= 500e6 and each < 2,
    )


def joined(scenario):
    """The true data of a scenario, as one table of lagged inputs, and its target."""
    learner, sellers = load(scenario.parents[1], scenario.stem)
    own = pd.read_csv(learner.data)
    times = pd.to_datetime(own.iloc[:, 0], utc=True).dt.as_unit("us").astype("int64")
    inputs = [own[learner.target].shift(lag) for lag in learner.own_lags]
    inputs += [own[name] for name in learner.features]
    for _, series in sellers:
        table = pd.DataFrame(series.values, series.times).reindex(times)
        inputs += [table.shift(lag) for lag in learner.lags]
    known = own[learner.target].notna().to_numpy()
    return np.column_stack(inputs)[known], own[learner.target][known]


def beside_lightgbm(scenario):
    x, y = joined(scenario)
    ours, theirs = medians(
        lambda: usage("testbed", scenario),
        lambda: cross_val_score(LGBMRegressor(verbose=-1), x, y, cv=5),
        repeats=3,
    )
    return Row(
        f"`peer testbed {scenario.name}`",
        duration(ours),
        f"LightGBM, 5 folds: {duration(theirs)}",
        f"{figure(ours / theirs)}× its time",
        "8× at most",
        ours <= 8 * theirs,
    )


def rows(folder):
    yield from many_lags(folder)
    yield from long_series(folder)
    if scenarios := os.environ.get("BENCH_SCENARIOS"):
        for name in ("wind", "victoria"):
            yield beside_lightgbm(Path(scenarios, f"{name}.toml").resolve())
