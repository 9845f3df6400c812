"""Small row markets, played in one process."""

import numpy as np
import pandas as pd

from peer.home.holdings import Delivery, Holding
from peer.home.settings import LearnerSettings, SellerSettings
from peer.kinds.rows.stock import RowStock
from peer.kinds.rows.task import RowTask
from peer.testbed import liars
from peer.valuation.checks import Verdict


def clusters(rows, seed, *, world=0, dimension=24, classes=4):
    """Overlapping classes with uneven variances. Another `world` is an unrelated domain."""
    fixed, rng = np.random.default_rng(world), np.random.default_rng([world, seed])
    scales = fixed.permutation(np.geomspace(0.3, 2, dimension))
    means = 1.2 * fixed.standard_normal(dimension) + 0.4 * fixed.standard_normal(
        (classes, dimension)
    )
    y = rng.integers(classes, size=rows)
    return (means[y] + scales * rng.standard_normal((rows, dimension))).astype(np.float32), y


def slopes(rows, seed):
    x, _ = clusters(rows, seed)
    signal = x @ np.linspace(-1, 1, x.shape[1]) / np.linalg.norm(x, axis=1)
    return x, 500 + 10 * signal + np.random.default_rng(seed).standard_normal(rows)


def save(folder, x, y=None, **arrays):
    path = folder / f"{len(list(folder.iterdir()))}.npz"
    np.savez(path, X=x, **arrays, **({} if y is None else {"y": y}))
    return path


def customers(rows, seed, base=-1.0):
    """A mixed table with gaps. Its `default` and `spend` follow its columns, and not in a line."""
    rng = np.random.default_rng(seed)
    age, job = rng.integers(18, 80, rows), rng.integers(0, 8, rows)
    income, owner = rng.lognormal(10, 0.6, rows).round(), rng.random(rows) < 0.4
    signal = np.sin(age / 10) + np.cos(2 * job) - np.log(income / 22_000) + owner
    return pd.DataFrame(
        {
            "customer_id": rng.permutation(rows),
            "age": age,
            "income": np.where(rng.random(rows) < 0.1, np.nan, income),
            "job": np.array([*"ABCDEFG", None])[job],
            "owner": owner,
            "default": np.where(signal + base > rng.logistic(size=rows), "yes", "no"),
            "spend": 100 + 10 * (signal + rng.normal(size=rows)),
        }
    )


def save_table(folder, frame):
    path = folder / f"{len(list(folder.iterdir()))}.csv"
    frame.to_csv(path, index=False)
    return path


def seller_settings(path, **terms):
    return SellerSettings(
        **{"name": "shop", "data": path, "epsilon": 5, "preview_epsilon": 3} | terms
    )


def publish(path, behaviour="honest", shown=None, **terms):
    """A stock whose class names are all declared, unless `classes` says otherwise."""
    if path.suffix == ".npz":
        with np.load(path) as file:
            if "y" in file and file["y"].dtype.kind != "f":
                terms = {"classes": np.unique(file["y"]).tolist()} | terms
    settings = seller_settings(path, **terms)
    honest = RowStock([liars.draft(behaviour, settings).draw()], settings.preview_rung)
    return liars.stock(behaviour, honest, shown)


def learner(path, seed=0, holdout=0.96, model="linear", **settings):
    return RowTask(LearnerSettings(data=path, holdout=holdout, model=model, **settings), seed)


def measure(task, stock, preview=3.0):
    listing = stock.describe()
    listing.preview_epsilon = preview
    return task.measure(listing, stock.measure)


def buy(task, stock, rung=5.0):
    """The holding, and every check on the way to it."""
    measurement = measure(task, stock)
    delivery = Delivery(stock.describe(), rung, list(stock.chunks(rung, [0])))
    delivery.listing.preview_epsilon = 3.0
    return Holding("", [delivery]), measurement.checks + task.inspect(measurement, delivery)


def failed(checks):
    return [check.name for check in checks if check.verdict is Verdict.FAILED]
