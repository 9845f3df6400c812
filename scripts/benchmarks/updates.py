"""`peer update` with a day's rows from three sellers, beside `peer fit`, and a year later."""

import statistics
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from peer.data.export import write_table
from scripts.benchmarks import harness
from scripts.benchmarks.commands import flags
from scripts.benchmarks.table import Row, duration, faster, figure
from scripts.benchmarks.usage import usage
from tests.column_market import wander

SELLERS, HISTORY_DAYS, TIMED_DAYS = 3, 365, 3
MODELS = {
    "24 hours ahead": {"horizons": [24]},
    "at a gate, with three quantiles": {"gate": "23:00", "quantiles": [0.1, 0.5, 0.9]},
    "24 hours ahead, linear": {"horizons": [24], "model": "linear"},
}


class DailyMarket:
    """Hourly load, which follows the time of day and the sellers' series of the day before."""

    def __init__(self, folder: Path, stack: ExitStack, days: int) -> None:
        rng, hours = np.random.default_rng(0), np.arange(24 * (HISTORY_DAYS + days))
        self.times = np.datetime64("2022-01-10T00") + hours
        self.sold = np.array([wander(rng, len(hours), 0.98) for _ in range(SELLERS)])
        weather = np.roll(self.sold.sum(axis=0) + np.abs(self.sold[0]), 24)
        self.load = weather + 2 * np.sin(hours * np.pi / 12) + rng.normal(size=len(hours))
        self.folder, self.day, self.feeds = folder, 0, []
        self.learner, sellers = harness.introduce(folder, SELLERS)
        for seller, values in zip(sellers, self.sold, strict=True):
            data = self.write(seller.home.settings.name, values)
            seller.publish(name="x", data=data, columns=["x"], epsilon=4.1, price=30, live=True)
            stack.enter_context(seller.serve())
            self.feeds.append(stack.enter_context(seller.daemon()))
        self.task = {"data": self.write("own", self.load), "target": "x"}

    def write(self, name: str, values: np.ndarray) -> Path:
        rows, path = slice(24 * (HISTORY_DAYS + self.day)), self.folder / f"{name}.csv"
        write_table({"time": self.times[rows], "x": values[rows].round(3)}, path)
        return path

    def go_to(self, day: int) -> None:
        rows = slice(24 * (HISTORY_DAYS + self.day), 24 * (HISTORY_DAYS + day))
        for feed, values in zip(self.feeds, self.sold, strict=True):
            feed.append("x", self.times[rows], values[rows])
        self.day = day
        self.write("own", self.load)

    def cpu_seconds(self, *arguments) -> float:
        return usage(*arguments, "--home", self.learner.home.path).cpu_seconds

    def update_seconds(self) -> float:
        """The median of the next days' updates, each of which fetches one day's rows."""
        self.learner.update(purchase="load")
        command, seconds = ("update", "--purchase", "load", "-o", self.folder / "out.csv"), []
        for _ in range(TIMED_DAYS):
            self.go_to(self.day + 1)
            seconds.append(self.cpu_seconds(*command))
        return statistics.median(seconds)


def rows(folder: Path, days: int = 365) -> Iterator[Row]:
    """CPU seconds of whole commands. In between the timed days, it is updated once a week."""
    with ExitStack() as stack:
        market = DailyMarket(folder, stack, days + (len(MODELS) + 1) * TIMED_DAYS)
        terms = {"value": 10**6, "budget": 10**4, "epsilon": 4.1}
        terms["must_buy"] = [card.name for card in market.learner.trusted()]
        bought = market.learner.buy(**market.task, horizons=[24], model="linear", **terms)
        assert all(seller.bought for seller in bought.sellers)
        for name, model in MODELS.items():
            fit = market.cpu_seconds("fit", *flags(market.task | model), "--name", "load")
            first = market.update_seconds()
            yield faster(f"`peer update`, {name}", first, "`peer fit`", fit, times=3)
        for day in range(market.day + 7, market.day + days + 1, 7):
            market.go_to(day)
            market.learner.update(purchase="load")
        last = market.update_seconds()
        yield Row(
            f"The last of those, {days} days later",
            duration(last),
            f"at first: {duration(first)}",
            f"{figure(last / first)} of that",
            "at most 1.2",
            last <= 1.2 * first,
        )
