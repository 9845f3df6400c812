"""What the codings keep and expose of real series, with fresh noise in every run.

Usage: python -m scripts.benchmarks.codings PART FOLDER [RUNS]; FOLDER holds data/.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from lightgbm import LGBMRegressor
from scipy.signal import lfilter
from sklearn.metrics import r2_score

from peer import ladder
from peer.base.zones import DAY
from peer.data.series import read_series
from peer.data.source import Source
from peer.home.holdings import Delivery, Holding
from peer.home.settings import SellerSettings
from peer.kinds.columns import held
from peer.kinds.columns.draft import ColumnDraft
from peer.kinds.columns.stock import ColumnStock

SERIES = ("beijing", "bikes", "irish", "monthly", "victoria", "wind")
RAIN = "as-published/PRSA_Data_*.csv"


def columns(folder, first_files=None):
    """Each numeric column of each series, by itself, with its name."""
    sources = [
        (Source(data=path, time=1), path.read_text().partition("\n")[0].split(",")[1:])
        for name in SERIES
        for path in sorted((folder / "data" / name).glob("*.csv"))[:first_files]
    ]
    for path in sorted((folder / "data").glob(RAIN))[:first_files]:
        sources.append((Source(data=path, time=["year", "month", "day", "hour"]), ["RAIN"]))
    for source, names in sources:
        series = read_series(source, names, text=names)
        for at, name in enumerate(series.names):
            if name not in series.categories:
                one = replace(series, values=series.values[:, [at]], names=(name,), categories={})
                yield f"{source.data.parent.name}/{name}", one


def draft(series, rung, release="values"):
    settings = SellerSettings(data=Path(), name="x", columns=[1], epsilon=rung, release=release)
    return ColumnDraft(settings, rung, [], series)


def export(series, rung, release="values"):
    """What a learner decodes of a real draw."""
    stock = ColumnStock([draft(series, rung, release).draw()], rung)
    chunks = list(stock.chunks(rung, np.arange(len(series.times))))
    found = held.Bought.of(Holding("", [Delivery(stock.describe(), rung, chunks)]))
    return found.signal.values[:, 0]


def best_levels(values, keep=1.0):
    """The variance that the best 16 levels keep, by dynamic programming on the true values."""
    edges = np.r_[np.quantile(values, np.linspace(0, 1, 400)), np.histogram_bin_edges(values, 400)]
    bins = np.searchsorted(np.unique(edges), values)
    mass = np.r_[0, np.bincount(bins).cumsum()] / len(values)
    moment = np.r_[0, np.bincount(bins, values - values.mean()).cumsum()] / len(values)
    seen = keep * np.abs(mass - mass[:, None]) + (1 - keep) / 16 + 1e-15
    gains = (keep * (moment - moment[:, None])) ** 2 / seen
    gains[np.tril_indices(len(mass), -1)] = -np.inf
    best = gains[0]
    for _ in range(15):
        best = (best[:, None] + gains).max(axis=0)
    return best[-1] / values.var()


def levels(folder, runs):
    """At ε = 8, the share kept of what the best levels keep with no privacy."""
    shares, limits = defaultdict(list), {}
    for name, series in columns(folder):
        known = ~np.isnan(series.values[:, 0])
        true = series.values[known, 0]
        best = best_levels(true)
        limits[name] = max(
            limits.get(name, 0), best_levels(true, np.expm1(8) / (np.exp(8) + 15)) / best
        )
        shares[name] += [r2_score(true, export(series, 8.0)[known]) / best for _ in range(runs)]
    print("column: median, least, share of runs under 0.8; the most that any 16 levels could keep")
    for name, found in shares.items():
        figures = np.median(found), min(found), np.mean(np.array(found) < 0.8), limits[name]
        print(f"{name:24}", *(f"{figure:5.2f}" for figure in figures))


def trees(series, sold):
    """LightGBM's guess at each fifth of the time, in stretches, from the truth of the rest."""
    true, sold = series.values[:, 0], np.nan_to_num(sold - np.nanmean(sold))
    inputs = [np.roll(sold, lag) for lag in range(-6, 7)]
    for memory in (0.5, 0.8, 0.9, 0.97, 0.99, 0.997)[: 4 if len(true) < 5_000 else None]:
        before, after = (lfilter([1], [1, -memory], sold[::way])[::way] for way in (1, -1))
        inputs += [before + after - sold, before - after]
    inputs += [series.times % DAY, series.times // DAY % 7]
    inputs, guess = np.column_stack(inputs), np.empty(len(true))
    folds = np.arange(len(true)) * 15 // len(true) % 5
    for fold in range(5):
        taught = (folds != fold) & ~np.isnan(true)
        model = LGBMRegressor(n_estimators=60, num_leaves=20, max_bin=63, n_jobs=1, verbose=-1)
        guess[folds == fold] = model.fit(inputs[taught], true[taught]).predict(
            inputs[folds == fold]
        )
    return guess


def exposure(folder, _runs):
    """The printed exposure, less what boosted trees recover from a real export."""
    gaps = defaultdict(list)
    for name, series in columns(folder, first_files=1):
        known = ~np.isnan(series.values[:, 0])
        for release, rung in (("values", 1.0), ("values", ladder.LN60), ("changes", ladder.LN60)):
            printed = draft(series, rung, release).exposure().columns[0].cap.shares
            pair = series.values[known, 0], trees(series, export(series, rung, release))[known]
            for what, share in printed.items():
                unit = {"values": "us", "daily means": "D", "monthly means": "M"}[what]
                periods = series.times[known].astype("M8[us]").astype(f"M8[{unit}]")
                members = np.unique(periods, return_inverse=True)[1]
                means = (np.bincount(members, each) / np.bincount(members) for each in pair)
                gap = share - max(r2_score(*means), 0)
                gaps[release, ladder.label(rung), what].append(gap)
                if abs(gap) > 0.1:
                    print(f"  {name}, {release} at {rung:.1f}: {what} {share:.2f}, {gap:+.2f}")
    for case, found in gaps.items():
        within = np.sum(np.abs(found) <= 0.1)
        print(*case, f"{within} of {len(found)} within 0.1; {min(found):+.2f} to {max(found):+.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["levels", "exposure"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", type=int, nargs="?", default=10)
    arguments = parser.parse_args()
    globals()[arguments.part](arguments.folder, arguments.runs)
