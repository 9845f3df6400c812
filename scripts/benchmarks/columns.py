"""Column listings on real data, in one process and with fresh noise in every run.

Usage: columns.py {markets,audit} FOLDER [RUNS], where FOLDER holds data/ and scenarios/.
"""

import argparse
import itertools
import math
import tomllib
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from peer import ladder
from peer.data.export import write_table
from peer.data.series import read_series
from peer.home.holdings import Delivery, Holding
from peer.home.settings import LearnerSettings, SellerSettings
from peer.kinds.columns.draft import ColumnDraft
from peer.kinds.columns.stock import ColumnStock
from peer.kinds.columns.task import ColumnTask
from peer.testbed import column_liars
from peer.valuation.checks import Verdict

MARKETS = ("wind", "irish", "beijing")


def load(folder, name):
    """The learner's settings, and each seller's settings, behaviour and series."""
    path = folder / "scenarios" / f"{name}.toml"
    scenario = tomllib.loads(path.read_text())
    for table in (scenario["learner"], *scenario["seller"]):
        table["data"] = path.parent / table["data"]
    sellers = []
    for table in scenario["seller"]:
        behaviour = table.pop("behaviour", "honest")
        settings = SellerSettings(**table)
        sellers.append((settings, behaviour, read_series(settings, settings.columns)))
    return LearnerSettings(**scenario["learner"]), sellers


def publish(settings, behaviour, series):
    if behaviour == "noise":
        series = replace(series, values=np.random.default_rng().permutation(series.values))
    block = ColumnDraft(settings, settings.top_rung, [], series).draw()
    return ColumnStock([block], settings.preview_rung)


def measure(task, stock):
    listing = stock.describe()
    listing.preview_epsilon = stock.preview_rung
    return task.measure(listing, stock.measure)


def inspect(task, found, stock, rung):
    chunks = list(stock.chunks(rung, np.arange(len(stock.keys))))
    delivery = Delivery(stock.describe(), rung, chunks)
    return Holding("", [delivery]), task.inspect(found, delivery)


def best_purchase(learner, sellers, able, rows, gain):
    """The set and rung that a learner who knew every cost would buy at one price."""

    def utility(choice):
        chosen, rung = choice
        terms = [sellers[place] for place in chosen]
        cost = max(seller.cost + seller.leakage * math.log1p(len(chosen)) for seller in terms)
        spent = rows / 1000 * rung * cost * len(chosen)
        if spent > learner.budget or any(seller.top_rung < rung for seller in terms):
            return -math.inf
        return learner.value * gain(chosen, rung) - spent

    sets = (s for size in range(len(able)) for s in itertools.combinations(able, size + 1))
    return max(itertools.product(sets, ladder.LADDER), key=utility)


def markets(folder, runs):
    for name in MARKETS:
        learner, sellers = load(folder, name)
        sellers = [seller for seller in sellers if seller[1] not in ("hang", "crash")]
        gains, predicted, events = [], [], Counter()
        for seed in range(runs):
            task = ColumnTask(learner, seed)
            listed = []
            for settings, behaviour, series in sellers:
                stock = column_liars.stock(behaviour, publish(settings, behaviour, series))
                found = measure(task, stock)
                events[f"{behaviour} {'useless' if found.note else 'shortlisted'}"] += 1
                if found.verdict == "useful":
                    listed.append((settings, behaviour, stock, found))
            terms, behaviours, stocks, found = zip(*listed, strict=True)
            appraisal = task.appraise(found)
            events["copies"] += len(appraisal.copy_of)
            able, rows = list(range(len(listed))), found[0].description.rows
            while True:
                chosen, rung = best_purchase(learner, terms, able, rows, appraisal.gain)
                got = {i: inspect(task, found[i], stocks[i], rung) for i in chosen}
                failed = [i for i in got if any(c.verdict is Verdict.FAILED for c in got[i][1])]
                if not failed:
                    break
                events.update(f"{behaviours[i]} failed" for i in failed)
                able = [i for i in able if i not in failed]
            events.update(f"{behaviours[i]} paid" for i in chosen)
            model = task.train({str(i): delivery for i, (delivery, _) in got.items()})
            gains.append(1 - model.loss.market / model.loss.alone)
            predicted.append(appraisal.gain(dict.fromkeys(chosen, rung)))
        print(
            f"{name}: alone {model.loss.alone:.5g}; loss removed: least {min(gains):.1%}, median "
            f"{np.median(gains):.1%}, predicted {np.median(predicted):.1%}; {dict(events)}"
        )


def audit(folder, runs):
    """Every series in turn is the learner. Times move, so that the preview runs fall anew."""
    rng = np.random.default_rng()
    rungs = (0.5, 1.0, ladder.LN10, ladder.LN60, 8.0)
    for name in MARKETS:
        learner, sellers = load(folder, name)
        template = sellers[0][0].model_copy(update={"epsilon": 8.0})
        files = sorted(learner.data.parent.glob("*.csv"))
        pool = [
            read_series(learner.model_copy(update={"data": f}), [learner.target]) for f in files
        ]
        tally, closest = defaultdict(Counter), 0.0
        for run in range(runs):
            shift = int(rng.integers(20_000)) * pool[0].step
            moved = [replace(series, times=series.times + shift) for series in pool]
            task = task_for(moved.pop(run % len(pool)), learner, run)
            for series in moved:
                stock = publish(template, "honest", series)
                found = measure(task, stock)
                for rung in rungs:
                    checks = inspect(task, found, stock, rung)[1]
                    tally["honest"][any(c.verdict is Verdict.FAILED for c in checks)] += 1
                    closest = max(closest, checks[-1].figures.get("share of alarm", 0))
            liar = column_liars.stock("switch", stock)
            for rung in rungs:
                verdict = inspect(task, found, liar, rung)[1][-1].verdict
                tally[f"switch at {ladder.label(rung)}"][verdict.value] += 1
        honest = tally.pop("honest")
        print(f"{name}: accused {honest[True]} of {honest.total()}; closest {closest:.2f} of alarm")
        for what, verdicts in tally.items():
            print(f"  {what}: {dict(verdicts)}")


def task_for(series, settings, seed):
    with TemporaryDirectory() as folder:
        path = Path(folder) / "own.parquet"
        times = series.times.astype("datetime64[us]")
        write_table({"time": times, settings.target: series.values[:, 0]}, path)
        return ColumnTask(settings.model_copy(update={"data": path}), seed)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (markets, audit)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", type=int, nargs="?", default=100)
    arguments = parser.parse_args()
    parts[arguments.part](arguments.folder, arguments.runs)
