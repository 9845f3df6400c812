"""How often the row audit catches each kind and size of lie, and how often it accuses in error.

Usage: detection.py FOLDER [--honest N] [--bought N] [--liars N]; FOLDER holds the image sets.
Sellers have 5,000 rows and are measured at ε = 1. They sell at ε = 1.5, where labels are noisier
than at any higher rung. Every seller's noise is fresh; to save time, many share their true sums.
"""

import argparse
import sys
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from peer.home.holdings import Delivery
from peer.home.holdings import Holding as Held
from peer.home.settings import LearnerSettings
from peer.kinds.rows.draft import draw_block
from peer.kinds.rows.stock import RowStock
from peer.kinds.rows.task import RowTask
from peer.privacy.frame import estimate_frame
from peer.privacy.sums import sum_rows
from peer.testbed import liars
from peer.valuation.checks import Verdict

ROWS, PREVIEW, SOLD = 5_000, 1.0, 1.5
CLASSES = tuple("0123456789")
LEARNERS, DATA_SETS = 10, 50
PAPER_DUMMIES = 10
FALSE_ALARMS = 0.001
rng = np.random.default_rng(0)


def load(folder, *names):
    files = [np.load(folder / f"{name}.npz") for name in names]
    return tuple(np.concatenate([file[key] for file in files]) for key in "Xy")


def learners(folder):
    """Each trains on another 100 of the learner's images."""
    x, y = load(folder, "fashion-learner")
    with TemporaryDirectory() as scratch:
        for seed in range(LEARNERS):
            path, order = Path(scratch, "learner.npz"), rng.permutation(len(y))
            np.savez(path, X=x[order], y=y[order])
            yield RowTask(LearnerSettings(data=path, holdout=0.9, metric="error"), seed)


@dataclass
class Holding:
    """One seller's rows and their true sums."""

    x: np.ndarray
    y: np.ndarray

    def __post_init__(self):
        self.frame = estimate_frame(self.x)
        self.sums = sum_rows(self.frame, self.x, self.y, len(CLASSES))

    def stock(self):
        return publish(self.frame, self.sums)

    def preview(self):
        return publish(self.frame, self.sums, PREVIEW)


def holding(x, y, skewed):
    weights = rng.dirichlet(np.ones(len(CLASSES)))[y] if skewed else np.ones(len(y))
    rows = rng.choice(len(y), ROWS, replace=False, p=weights / weights.sum())
    return Holding(x[rows], y[rows])


def publish(frame, sums, top=SOLD):
    return RowStock([draw_block(frame, sums, top, "", CLASSES)], PREVIEW)


def inflate(factor):
    return lambda held: publish(*liars.inflated(held.frame, held.sums, factor))


def shuffle(share):
    def lie(held):
        y, rows = held.y.copy(), rng.choice(ROWS, int(share * ROWS), replace=False)
        y[rows] = rng.permutation(y[rows])
        return publish(held.frame, sum_rows(held.frame, held.x, y, len(CLASSES)))

    return lie


def noisier(held):
    stock = held.stock()
    honest = stock.chunks
    stock.chunks = lambda _epsilon, rows: honest(PREVIEW, rows)
    return stock


def reshape(held):
    """Adds half again to its ten main variances, taken from the others: a possible data set."""
    sums = held.sums
    mean_part = np.outer(sums.first, sums.first / sums.rows)
    values, vectors = np.linalg.eigh(sums.second - mean_part)
    values[:-10] *= max(1 - values[-10:].sum() / 2 / values[:-10].sum(), 0)
    values[-10:] *= 1.5
    second = np.rint(mean_part + (vectors * values) @ vectors.T).astype(np.int64)
    return publish(held.frame, replace(sums, second=second))


def forge(real):
    """Has a few true rows, and lists each many times over: also a possible data set."""
    return lambda held: Holding(*(a[np.arange(ROWS) % real] for a in (held.x, held.y))).stock()


def examine(task, stock, buys=True):
    """The failed checks, the measurement, and the delivery if it was reached."""
    listing = stock.describe()
    listing.preview_epsilon = PREVIEW
    measurement, delivery = task.measure(listing, stock.measure), None
    checks = measurement.checks
    if buys and all(check.verdict is not Verdict.FAILED for check in checks):
        came = Delivery(listing, SOLD, list(stock.chunks(SOLD, [0])))
        delivery, checks = Held("", [came]), task.inspect(measurement, came)
    failed = [check.name for check in checks if check.verdict is Verdict.FAILED]
    return failed, measurement, delivery


def dummy_scores(measurement):
    """The paper's rule looks at the variance along dummies: ten of them, or here also 400."""
    variances = np.diagonal(measurement.view.covariance)
    return variances[-PAPER_DUMMIES:].mean(), variances[-400:].mean()


def trial(tasks, holdings, make, count, buys=True):
    failures, scores = [], []
    for at in range(count):
        task = tasks[(at + at // len(holdings)) % len(tasks)]
        failed, measurement, _ = examine(task, make(holdings[at % len(holdings)]), buys)
        failures.append(failed)
        scores.append(dummy_scores(measurement))
        if len(failures) % 500 == 0:
            print(f"{sum(map(bool, failures))} of {len(failures)} so far", file=sys.stderr)
    return failures, np.array(scores)


def report(name, failures, scores, limits):
    caught = sum(map(bool, failures))
    by_check = dict(Counter(check for failed in failures for check in failed))
    paper = " | ".join(f"{share:.1%}" for share in (scores > limits).mean(axis=0))
    share = caught / len(failures)
    print(f"| {name} | {caught}/{len(failures)} = {share:.1%} | {paper} | {by_check}", flush=True)


def spoils(tasks, holdings, name, make):
    """What a lie that passes is worth, beside an honest seller and in one purchase with it."""
    rows = []
    for task, held, other in zip(tasks, holdings[::2], holdings[2::2], strict=False):
        failed, measurement, delivery = examine(task, make(held))
        _, honest, rival = examine(task, other.stock())
        both = task.train({"honest": rival} | ({} if failed else {"liar": delivery}))
        values = both.shapley([["liar"], ["honest"]])[0]
        losses = both.loss.market, task.train({"honest": rival}).loss.market
        rows.append([not failed, measurement.score > honest.score, *values, *losses])
    print(
        f"| {name} | " + " | ".join(f"{value:.3f}" for value in np.mean(rows, axis=0)), flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--honest", type=int, default=5_000)
    parser.add_argument("--bought", type=int, help="buy from only this many honest sellers")
    parser.add_argument("--liars", type=int, default=200)
    arguments = parser.parse_args()
    bought = min(arguments.bought or arguments.honest, arguments.honest)
    tasks = list(learners(arguments.folder))
    x, y = load(arguments.folder, "fashion-a", "fashion-b", "fashion-c")
    holdings = [holding(x, y, skewed=at % 2) for at in range(DATA_SETS)]
    xrays = Holding(*(a[:ROWS] for a in load(arguments.folder, "pneumoniamnist"))).stock()

    print("| Seller | Audit | Paper's rule, 10 dummies | 400 dummies | Failed checks")
    failures, scores = trial(tasks, holdings, Holding.stock, bought)
    if unbought := arguments.honest - bought:
        more, more_scores = trial(tasks, holdings, Holding.preview, unbought, buys=False)
        failures, scores = failures + more, np.r_[scores, more_scores]
    # The paper gives no threshold, so it gets the best one: set on these very sellers.
    limits = np.quantile(scores, 1 - FALSE_ALARMS, axis=0)
    report(f"honest ({bought} bought)", failures, scores, limits)
    for name, make in {
        **{f"covariance × {factor}": inflate(factor) for factor in (2, 1.5, 1.3, 1.2)},
        "tailor": lambda held: liars.stock("tailor", held.stock(), None),
        "borrow": lambda held: liars.stock("borrow", xrays, held.stock()),
        "a rung noisier than agreed": noisier,
        "all labels shuffled": shuffle(1),
        "90% of labels shuffled": shuffle(0.9),
    }.items():
        report(name, *trial(tasks, holdings, make, arguments.liars), limits)

    print("\n| Seller | Passes | Outranks | Its Shapley | Honest's | Error with | Error without |")
    for name, make in {
        "honest": Holding.stock,
        "covariance × 1.1": inflate(1.1),
        "reshaped covariance": reshape,
        "500 rows listed as 5,000": forge(500),
        "50 rows listed as 5,000": forge(50),
        "half the labels shuffled": shuffle(0.5),
    }.items():
        spoils(tasks, holdings, name, make)


if __name__ == "__main__":
    main()
