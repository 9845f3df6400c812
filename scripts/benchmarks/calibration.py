"""Is a purchase's claimed gain the gain on further data, which the product never saw?

Usage: python -m scripts.benchmarks.calibration FOLDER [PART ...], where FOLDER holds data/.
Each part is a module `PART_calibration` whose purchases(folder) yields a Purchase at a time.
"""

import argparse
import sys
from dataclasses import dataclass
from importlib import import_module
from itertools import groupby
from pathlib import Path

import numpy as np

PARTS = ("series", "row", "keyed")


@dataclass(frozen=True)
class Purchase:
    group: str
    claimed: float
    error: float  # the stated standard error of `claimed`
    further: float  # the gain on the further data
    bonus: float  # as a share of `value`
    nil: bool = False  # the sellers' data has nothing to do with the target


def cells(name, purchases):
    excess = np.array([each.claimed - each.further for each in purchases])
    errors = np.array([each.error for each in purchases])
    nil = [each.bonus for each in purchases if each.nil]
    return [
        name,
        str(len(purchases)),
        f"{np.mean([each.claimed for each in purchases]):.1%}",
        f"{errors.mean():.1%}",
        f"{np.mean(np.abs(excess) <= 2 * errors + 1e-9):.0%}",
        f"{100 * excess.mean():+.1f}",
        f"{np.mean(nil):.3%}" if nil else "",
    ]


def print_table(purchases):
    headings = ["Data", "Purchases", "Claimed", "Error", "Within two errors", "Excess, points"]
    groups = groupby(sorted(purchases, key=lambda each: each.group), lambda each: each.group)
    lines = [[*headings, "Bonus for nothing"], ["---"] * 7]
    lines += [*(cells(name, list(some)) for name, some in groups), cells("All", purchases)]
    print(*(f"| {' | '.join(line)} |" for line in lines), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", default=PARTS)
    arguments, purchases = parser.parse_args(), []
    for part in arguments.parts:
        module = import_module(f"scripts.benchmarks.{part}_calibration")
        for purchase in module.purchases(arguments.folder):
            print(purchase, file=sys.stderr, flush=True)
            purchases.append(purchase)
    print_table(purchases)


if __name__ == "__main__":
    main()
