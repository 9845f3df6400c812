"""Synthetic series, and a column market in one process."""

from pathlib import Path

import numpy as np
from scipy.signal import lfilter

from peer.data.series import Series
from peer.home.holdings import Delivery, Holding
from peer.home.settings import LearnerSettings, SellerSettings
from peer.kinds.columns.draft import ColumnDraft
from peer.kinds.columns.held import Bought
from peer.kinds.columns.stock import ColumnStock
from peer.kinds.columns.task import ColumnTask

HOUR = 3_600_000_000
START = 400_000 * HOUR


def wander(rng, rows, memory=0.8):
    """An autoregressive series of variance 1."""
    return lfilter([np.sqrt(1 - memory**2)], [1, -memory], rng.normal(size=rows))


def series(values, step=HOUR, start=START):
    values = np.asarray(values, float).reshape(len(values), -1)
    names = tuple("xyzuvw"[: values.shape[1]])
    return Series(start + step * np.arange(len(values)), values, names, step)


def draft(data, epsilon=8, blocks=(), terms=None, **options):
    settings = SellerSettings(
        data=Path("unread"), name="s", columns=data.names, epsilon=epsilon, **terms or {}
    )
    return ColumnDraft(settings, settings.top_rung, blocks, data, **options)


def stock(data, epsilon=8, preview=None):
    settings = SellerSettings(
        data=Path("unread"), name="s", columns=["x"], epsilon=epsilon, preview_epsilon=preview
    )
    return ColumnStock([draft(data, epsilon).draw()], settings.preview_rung)


def learner(folder, data, **options):
    """Settings for a learner whose file holds `data`, with its first column as the target."""
    stamps = np.datetime_as_string(data.times.astype("datetime64[us]"), unit="s")
    lines = [",".join(("time", *data.names))]
    for stamp, row in zip(stamps, data.values.tolist(), strict=True):
        lines.append(",".join((stamp, *map(repr, row))).replace("nan", ""))
    path = folder / "own.csv"
    path.write_text("\n".join(lines) + "\n")
    return LearnerSettings(data=path, target="x", features=data.names[1:], **options)


def task(folder, data, **options):
    return ColumnTask(learner(folder, data, **options))


def listing(seller):
    described = seller.describe()
    described.preview_epsilon = seller.preview_rung
    return described


def measure(buyer, seller):
    return buyer.measure(listing(seller), seller.measure)


def deliver(seller, rung, delivers=None):
    """All of a listing. Another stock may deliver in the seller's place."""
    stock = delivers or seller
    return Delivery(listing(seller), rung, list(stock.chunks(rung, np.arange(len(stock.keys)))))


def holding(seller, rung):
    return Holding("", [deliver(seller, rung)])


def inspect(buyer, seller, rung, delivers=None):
    """The decoded delivery, and each check's verdict."""
    delivery = deliver(seller, rung, delivers)
    checks = buyer.inspect(measure(buyer, seller), delivery)
    return Bought.of(Holding("", [delivery])), {check.name: check.verdict.value for check in checks}


def train(buyer, sellers, rung):
    return buyer.train({name: holding(seller, rung) for name, seller in sellers.items()})


def realised(model):
    return model.loss.gain
