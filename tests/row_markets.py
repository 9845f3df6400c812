"""Small row markets, played in one process."""

import numpy as np

from peer.home.holdings import Delivery, Holding
from peer.home.settings import LearnerSettings, SellerSettings
from peer.kinds.rows.stock import RowStock
from peer.kinds.rows.task import RowTask
from peer.testbed import row_liars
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


def seller_settings(path, **terms):
    return SellerSettings(
        **{"name": "shop", "data": path, "epsilon": 5, "preview_epsilon": 3} | terms
    )


def publish(path, behaviour="honest", shown=None, **terms):
    """A stock whose class names are all declared, unless `classes` says otherwise."""
    with np.load(path) as file:
        if "y" in file and file["y"].dtype.kind != "f":
            terms = {"classes": np.unique(file["y"]).tolist()} | terms
    settings = seller_settings(path, **terms)
    honest = RowStock([row_liars.draft(behaviour, settings).draw()], settings.preview_rung)
    return row_liars.stock(behaviour, honest, shown)


def learner(path, seed=0, holdout=0.96, **settings):
    return RowTask(LearnerSettings(data=path, holdout=holdout, **settings), seed)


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
