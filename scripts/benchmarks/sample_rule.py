"""What does a learner lose, and save, by signing the rest only if its sample pays for it?

Usage: python -m scripts.benchmarks.sample_rule DATA [--runs N] [--only NAME ...]

Each learner has 50 to 300 rows and one seller, whose price is some share of the gain that the
survey predicts. Gains are true ones, on fresh rows. A deal is good if its gain covers its price.
"""

import argparse
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from peer import ladder
from peer.home.settings import LearnerSettings
from peer.kinds.rows import KIND
from scripts.benchmarks import row_calibration as calibration
from scripts.benchmarks.row_calibration import Market

SIZES = (50, 100, 200, 300)
PRICES = np.array([0.01, 0.1, 0.3])  # as shares of the predicted gain
RUNG = ladder.LN60
SAMPLE = KIND.sample_rung(RUNG)
HONEST = ("fashion", "pneumonia", "census", "wages", "credit")


class Trial(NamedTuple):
    predicted: float
    shown: float
    whole: float  # the true gain
    sample: float  # and that of the sample alone


def trials(market: Market, runs: int, folder: Path) -> Iterator[Trial]:
    rng = np.random.default_rng(calibration.SEED)
    for run in range(runs):
        if run % len(SIZES) == 0:
            stock = calibration.publish(market, market.sellers[0], folder, rng)
        own, fresh = calibration.learner_and_fresh(market, SIZES[run % len(SIZES)], rng)
        task: Any = KIND.task(LearnerSettings(**market.settings(own, folder / "learner")), 0)
        sample, whole = (calibration.holding(stock, rung) for rung in (SAMPLE, RUNG))
        measured = task.measure(sample.listing, stock.measure)
        if measured.verdict == "useful":
            alone, *bought = (
                calibration.fresh_loss(market, task.train(held), fresh, folder)
                for held in ({}, {"s": whole}, {"s": sample})
            )
            shown = task.shown_gain(task.review(measured, sample), sample, RUNG)
            predicted = task.appraise([measured]).gain({0: RUNG})
            yield Trial(predicted, shown, *(1 - loss / alone for loss in bought))


def summary(found: list[Trial]) -> str:
    predicted, shown, whole, sample = np.array(found).T[:, :, None]
    price = predicted * PRICES
    surplus, is_signed = whole - price, shown >= price
    kept = np.where(is_signed, surplus, sample - price * SAMPLE / RUNG)
    good = surplus > 0
    lost = ((surplus - kept) * good).sum(axis=0) / np.maximum((surplus * good).sum(axis=0), 1e-12)
    columns = (
        (~is_signed).mean(axis=0),
        (good & ~is_signed).sum(axis=0) / np.maximum(good.sum(axis=0), 1),
        lost,
    )
    shares = (" / ".join(f"{share:.0%}" for share in column) for column in columns)
    return " | ".join([str(len(found)), *shares])


def invented(market: Market) -> Market:
    """A seller whose table is 100 true rows, drawn again and again."""
    rows = market.sellers[0][:100].sample(6_000, replace=True, random_state=0)
    return replace(market, sellers=[rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", type=int, default=24, help="learners in each market")
    parser.add_argument("--only", nargs="+", help="the markets to run")
    options = parser.parse_args()
    known = calibration.markets(options.data)
    builds = {name: known[name] for name in HONEST}
    builds |= {f"{n}, invented": lambda n=n: invented(known[n]()) for n in ("census", "wages")}
    print(f"At prices of {', '.join(f'{share:.0%}' for share in PRICES)} of the predicted gain:")
    print("| Market | Deals | Stopped | Good deals stopped | Their surplus lost |")
    print("| --- " * 5 + "|")
    honest: list[Trial] = []
    with tempfile.TemporaryDirectory() as folder:
        for name in options.only or builds:
            if found := list(trials(builds[name](), options.runs, Path(folder))):
                honest += found * (name in HONEST)
                print(f"| {name} | {summary(found)} |", flush=True)
    if honest:
        print(f"| All honest | {summary(honest)} |")


if __name__ == "__main__":
    main()
