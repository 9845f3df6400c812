"""Reproduce "Private Data Measurements for Decentralized Data Markets" (Lu, Amiri and Raskar).

Usage: python -m scripts.papers.measurements [DATA] OUT
"""

import argparse
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from scipy.stats import kendalltau
from sklearn.datasets import load_digits

from peer import ladder
from peer.base.errors import PeerError
from scripts.papers import measurements_curves as curves
from scripts.papers import measurements_figures as figures
from scripts.papers import measurements_tables as tables
from scripts.papers.common import SEED, Table, publish, repeatable
from scripts.papers.measurements_protocol import TASKS
from scripts.papers.measurements_sets import DataSet, read_sets
from scripts.papers.measurements_tables import DEFAULT_PRIVACY, NO_NOISE


def reproduce(data: Path | None, out: Path) -> dict[str, Table]:
    """Draw the figures into `out`. Return every table by its title, as rows of named cells."""
    sets = read_sets(data) if data else {"digits": _digits()}
    out.mkdir(parents=True, exist_ok=True)
    with repeatable():
        return _rank_tables(sets, out) | _figure_tables(sets, out)


def _digits() -> DataSet:
    pixels, labels = load_digits(return_X_y=True)
    return DataSet((pixels / 16).astype(np.float32), labels)


def _rank_tables(sets: dict[str, DataSet], out: Path) -> dict[str, Table]:
    runs = {
        name: tables.rank_agreement(sets, protocol, np.random.default_rng([SEED, at]))
        for at, (name, protocol) in enumerate(tables.PROTOCOLS.items())
    }
    paper = runs["paper"]
    by_privacy = {
        privacy: {name: row["average"] for name, row in tables.by_set(paper, privacy).items()}
        for privacy in [*map(ladder.label, tables.PROTOCOLS["paper"].rungs), NO_NOISE]
    }
    figures.against_privacy(out / "measurements-privacy.png", by_privacy)
    return {
        "Table 1, no noise": tables.by_set(paper, NO_NOISE),
        f"Table 1, ε = {DEFAULT_PRIVACY}": tables.by_set(paper, DEFAULT_PRIVACY),
        **{f"Table 2, {task}": tables.by_set(paper, NO_NOISE, task) for task in TASKS},
        "Rank quality against ε": by_privacy,
        "The default ranking's lead": {
            f"{name}, {privacy}": tables.lead(taus, privacy)
            for name, taus in runs.items()
            for privacy in (NO_NOISE, DEFAULT_PRIVACY)
        },
    }


def _figure_tables(sets: dict[str, DataSet], out: Path) -> dict[str, Table]:
    rng = np.random.default_rng(SEED)
    digits = _digits()

    foreign = curves.out_of_domain(sets, rng)
    home = max(sets, key=lambda name: (len(foreign[name]), len(sets[name].x)))
    if foreign[home]:
        axis = f"Share of out-of-domain rows, for a buyer of {home}"
        figures.panels(out / "measurements-2.png", foreign[home], list(curves.FOREIGN_SHARES), axis)

    classes = curves.class_counts({"digits": digits} | sets, rng)
    axis = "Classes that the seller holds"
    figures.panels(out / "measurements-8.png", classes, range(1, 21), axis, figures.DIVERSITY)

    absolute = curves.absolute_diversity(sets, rng)
    figures.bars(out / "measurements-9.png", absolute)

    corrupted = curves.corruption(digits, rng)
    figures.panels(out / "measurements-10.png", corrupted, list(curves.SEVERITIES), "Severity")
    return {
        "Figure 2, τ with the out-of-domain share": {
            name: _trend(lines.values()) for name, lines in foreign.items() if lines
        },
        "Figure 8, τ with the number of classes": {n: _trend([s]) for n, s in classes.items()},
        "Figure 9, absolute diversity": absolute,
        "Figure 10, τ with severity": {n: _trend([s]) for n, s in corrupted.items()},
    }


def _trend(lines: Iterable[dict[str, list[float]]]) -> dict[str, float]:
    """Each measure's Kendall τ with the step along a line, averaged over the lines."""
    taus = [
        [
            kendalltau(line[measure], range(len(line[measure]))).statistic
            for measure in figures.NAMES
        ]
        for line in lines
    ]
    return dict(zip(figures.NAMES, np.nan_to_num(taus).mean(axis=0).tolist(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description="Reproduce the measurements paper.")
    parser.add_argument("data", type=Path, nargs="?", help="a folder of embeddings, else digits")
    parser.add_argument("out", type=Path, help="a folder for the figures and tables")
    arguments = parser.parse_args()
    try:
        results = reproduce(arguments.data, arguments.out)
    except PeerError as error:
        parser.error(str(error))
    publish(results, arguments.out / "measurements")


if __name__ == "__main__":
    main()
