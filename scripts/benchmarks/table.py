"""What every speed benchmark shares: a row of results, and fair ways to take a time."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    work: str
    ours: str
    beside: str = ""
    result: str = ""
    target: str = ""
    met: bool | None = None  # None where there is no target


def figure(value: float) -> str:
    """Two significant digits, or all of the whole ones."""
    return f"{value:,.0f}" if value >= 9.95 else f"{value:#.2g}"


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size:
            return f"{figure(seconds / size)} {unit}"
    return f"{figure(seconds * 1e9)} ns"


def megabytes(size: float) -> str:
    return f"{figure(size / 1e6)} MB"


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def alternating(*trials: Callable[[], float], repeats: int = 5) -> list[float]:
    """The median figure of each trial. They take turns, so that a slow spell hits them all."""
    turns = [[trial() for trial in trials] for _ in range(repeats)]
    return [statistics.median(figures) for figures in zip(*turns, strict=True)]


def medians(*works: Callable[[], object], repeats: int = 5) -> list[float]:
    """The median seconds of each piece of work, by the wall clock."""
    return alternating(*(lambda work=work: seconds_of(work) for work in works), repeats=repeats)


def faster(work: str, ours: float, peer: str, theirs: float, times: float | None = None) -> Row:
    """Compare two durations. The target is to be so many `times` as fast."""
    return Row(
        work,
        duration(ours),
        f"{peer}: {duration(theirs)}",
        f"{figure(theirs / ours)}×",
        f"{times:,}×" if times else "",
        theirs / ours >= times if times else None,
    )
