"""Time peermarket beside its peers. docs/performance.md has the methods, and the figures."""

import argparse
import multiprocessing
import os
import platform
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from itertools import groupby
from pathlib import Path

from scripts.benchmarks.table import Row, duration

# Each is a module whose rows(folder) yields Rows, or the cells of a table of its own by heading.
BENCHMARKS = {
    "wire": "Calls",
    "commands": "Commands",
    "forecasts": "Forecasts",
    "day_ahead": "Day-ahead forecasts",
    "noise": "Noise",
    "shapley": "Shapley values",
    "indexing": "Indexing",
    "keyed": "Columns by id",
    "pipelines": "Tables in a pipeline",
    "files": "Files",
    "updates": "Daily updates",
    "live": "Live ticks",
    "upkeep": "A year of live rows",
    "scale": "Scale",
}
Cells = dict[str, str]


def cells(row: Row | Cells) -> Cells:
    if not isinstance(row, Row):
        return row
    return {
        "Work": row.work,
        "peermarket": row.ours,
        "Beside": row.beside,
        "Result": row.result,
        "Target": row.target,
        "Met": "" if row.met is None else "yes" if row.met else "**no**",
    }


def measure(name: str) -> list[Cells]:
    found = []
    with tempfile.TemporaryDirectory(prefix="peer-bench-") as folder:
        for row in import_module(f"scripts.benchmarks.{name}").rows(Path(folder)):
            found.append(cells(row))
            print(" ", *filter(None, found[-1].values()), sep="  ", file=sys.stderr, flush=True)
    return found


def print_tables(title: str, rows: list[Cells]) -> None:
    print(f"\n## {title}")
    for headings, group in groupby(rows, list):
        table = list(group)
        used = [heading for heading in headings if any(row[heading] for row in table)]
        lines = [used, ["---"] * len(used), *([row[key] for key in used] for row in table)]
        print("", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}")
    parser.add_argument(
        "--scenarios", type=Path, metavar="DIR", help="also time the scenarios in DIR"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {min(unknown)}; choose from {', '.join(BENCHMARKS)}")
    if arguments.scenarios:
        if not (arguments.scenarios / "wind.toml").is_file():
            parser.error(f"{arguments.scenarios} holds no wind.toml")
        os.environ["BENCH_SCENARIOS"] = str(arguments.scenarios)
    print(
        f"{os.cpu_count()} cores, {platform.system()} on {platform.machine()}, "
        f"Python {platform.python_version()}; load {os.getloadavg()[0]:.1f} at the start."
    )
    # A new process for each, so that none inherits another's memory, threads or imports.
    for name in arguments.names or BENCHMARKS:
        print(f"{name} ...", file=sys.stderr)
        start = time.perf_counter()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows = process.submit(measure, name).result()
        print(f"{name} took {duration(time.perf_counter() - start)}", file=sys.stderr)
        print_tables(BENCHMARKS[name], rows)


if __name__ == "__main__":
    main()
