"""Purchases of time series for calibration.py, through real peers in one process.

A learner's file is a window of a series. It also buys the sellers' values for the rows that follow,
whose targets it has not seen, and `predict` is then scored on those.
"""

from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from peer import Peer
from peer.data.export import write_table
from peer.data.series import read_series
from peer.data.source import Source
from scripts.benchmarks.calibration import Purchase
from scripts.benchmarks.simulation import network

VALUE = 100_000
SELLERS = 3


@dataclass(frozen=True)
class Data:
    name: str
    files: str  # each is a learner or a seller, unless there is `weather`
    column: str
    purchases: int
    own_rows: int
    further_rows: int
    tasks: list[dict]
    weather: tuple[str, str] | None = None
    reading: dict = field(default_factory=dict)


def lags(own, bought, **more):
    return {"own_lags": own, "lags": bought, **more}


QUANTILES = {"quantiles": [0.1, 0.5, 0.9]}
DATA = [
    Data(
        "wind",
        "wind/*",
        "power",
        27,
        8_760,
        8_760,
        [lags([1, 2], [1, 2], **more) for more in ({}, {"model": "linear"}, QUANTILES)],
    ),
    Data(
        "irish",
        "irish/*",
        "wind_knots",
        24,
        2_200,
        2_200,
        [lags([1, 2], [0]), lags([1, 2], [1]), lags([1], [0], metric="mae")],
    ),
    Data(
        "beijing",
        "as-published/PRSA*",
        "PM2.5",
        15,
        13_000,
        8_760,
        [lags([24], [0]), lags([1, 2], [1, 2])],
        reading={"time": ["year", "month", "day", "hour"], "timezone": "Asia/Shanghai"},
    ),
    Data(
        "victoria",
        "victoria/demand*",
        "demand",
        7,
        10_000,
        5_000,
        [lags([48, 96, 336], [0, 1, 2, 48])],
        ("victoria/weather.csv", "temperature"),
    ),
    Data(
        "bikes",
        "bikes/rentals*",
        "users",
        7,
        9_000,
        6_000,
        [lags([24, 48, 168], [0, 1, 24])],
        ("bikes/weather.csv", "temp"),
    ),
]
NIL_PURCHASES = 4  # for each data set


def purchases(folder):
    rng = np.random.default_rng(1)

    def read(path, column, **reading):
        series = read_series(Source(data=folder / "data" / path, **reading), [column])
        return series.times, series.values[:, 0]

    unrelated = [read(f"irish/{name}.csv", "wind_knots")[1] for name in ("VAL", "BEL")]
    unrelated += [read("beijing/Dingling.csv", "pm25")[1], read("wind/farm9.csv", "power")[1]]
    for data in DATA:
        files = sorted((folder / "data").resolve().glob(data.files))
        pool = [read(path, data.column, **data.reading) for path in files]
        for number in range(data.purchases + NIL_PURCHASES):
            times, target = pool[number % len(pool)]
            start = rng.integers(len(times) - data.own_rows - data.further_rows)
            window = slice(start, start + data.own_rows + data.further_rows)
            others = [each for each in pool if each[1] is not target]
            sellers = [others[i] for i in rng.permutation(len(others))[:SELLERS]]
            sellers = [read(*data.weather)] if data.weather else sellers
            if nil := number >= data.purchases:
                # Real series, with their memory and seasons, run backwards from any point.
                sellers = [
                    (times, np.resize(np.roll(unrelated[i][::-1], rng.integers(6_000)), len(times)))
                    for i in rng.permutation(len(unrelated))[:2]
                ]
            task = data.tasks[rng.integers(len(data.tasks))]
            figures = purchase(times[window], target[window], data.own_rows, sellers, task, nil)
            yield Purchase("unrelated series" if nil else data.name, *figures, nil=nil)


def purchase(times, target, own_rows, sellers, task, insist):
    """The claimed gain, its error, the gain on the further rows, and the bonus."""
    with TemporaryDirectory() as name, network(Path(name), len(sellers)) as market:
        folder = Path(name)

        def written(name, times, values):
            write_table({"time": times.astype("M8[us]"), "x": values}, folder / f"{name}.parquet")
            return str(folder / f"{name}.parquet")

        terms = {"columns": ["x"], "epsilon": 4.1, "cost": 0.1}
        listings = [
            {"name": f"s{at}", "data": written(f"s{at}", *each), **terms}
            for at, each in enumerate(sellers)
        ]
        Peer.init(folder / "learner", name="learner").close()
        with Peer(folder / "learner", dialer=market) as learner:
            market.add(learner, listings)
            result = learner.buy(
                data=written("own", times[:own_rows], target[:own_rows]),
                target="x",
                value=VALUE,
                budget=VALUE,
                end=times[-1].astype("M8[us]").item(),
                must_buy=[listing["name"] for listing in listings] * insist,
                **task,
            )
            whole = written("whole", times, target)
            market_loss = further_loss(learner.predict(whole), times[own_rows], task)
        with Peer.init(folder / "alone", name="alone") as alone:
            alone.fit(data=str(folder / "own.parquet"), target="x", **task)
            own_loss = further_loss(alone.predict(whole), times[own_rows], task)
    bonus = sum(seller.bonus for seller in result.sellers) / VALUE
    return result.loss.gain, result.loss.gain_error, 1 - market_loss / own_loss, bonus


def further_loss(table, first, task):
    rows = (table["time"].astype(np.int64) >= first) & ~np.isnan(table["actual"])
    actual = table["actual"][rows]
    if levels := task.get("quantiles"):
        over = [actual - table[f"q{level}"][rows] for level in levels]
        return np.mean([np.maximum(q * e, (q - 1) * e) for q, e in zip(levels, over, strict=True)])
    return np.mean(np.abs(actual - table["forecast"][rows]) ** (1 if "metric" in task else 2))
