"""A live market's ticks: the learner's arithmetic, and a row's way from a seller to a buyer."""

from collections.abc import Iterator
from pathlib import Path

from scripts.benchmarks import live
from scripts.benchmarks.table import Row, duration


def rows(_folder: Path) -> Iterator[Row]:
    for sellers in (2, 8, 32):
        seconds = live.tick_seconds(sellers, 500)
        yield Row(f"Scoring, learning and sharing out a tick, {sellers} sellers", duration(seconds))
