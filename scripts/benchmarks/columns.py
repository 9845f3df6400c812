"""Column listings on real data, in one process and with fresh noise in every run.

Usage: python -m scripts.benchmarks.columns PART FOLDER [RUNS]; FOLDER holds data/ and scenarios/.
"""

import argparse
import itertools
import time
import tomllib
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from lightgbm import LGBMRegressor, early_stopping

from peer import ladder
from peer.base import zones
from peer.base.zones import DAY
from peer.data.export import write_table
from peer.data.series import read_series
from peer.game.shapley import from_worths
from peer.home import config
from peer.home.holdings import Delivery, Holding
from peer.home.settings import LearnerSettings, SellerSettings
from peer.kinds.columns.draft import ColumnDraft
from peer.kinds.columns.stock import ColumnStock
from peer.kinds.columns.task import ColumnTask
from peer.protocol.scopes import Spans
from peer.testbed import liars
from peer.testbed.run import run as run_market
from peer.testbed.scenario import Scenario
from peer.valuation.checks import Verdict


def load(folder, name, **changes):
    """The learner's settings, and each honest seller's settings and series."""
    path = folder / "scenarios" / f"{name}.toml"
    scenario = tomllib.loads(path.read_text())
    for table in (scenario["learner"], *scenario["seller"]):
        table["data"] = path.parent / table["data"]
    honest = [SellerSettings(**table) for table in scenario["seller"] if "behaviour" not in table]
    sellers = [(each, read_series(each, each.columns, text=each.columns)) for each in honest]
    return LearnerSettings(**scenario["learner"] | changes), sellers


def publish(settings, series):
    block = ColumnDraft(settings, settings.top_rung, [], series).draw()
    return ColumnStock([block], settings.preview_rung)


def measure(task, stock):
    listing = stock.describe()
    listing.preview_epsilon = stock.preview_rung
    return task.measure(listing, stock.measure)


def deliver(stock, rung, rows=None):
    rows = np.arange(len(stock.keys)) if rows is None else rows
    return Delivery(stock.describe(), rung, list(stock.chunks(rung, rows)))


def holdings(sellers):
    return {
        each.name: Holding("", [deliver(publish(each, series), min(each.top_rung, ladder.LN60))])
        for each, series in sellers
    }


def rivals(folder, runs):
    """The product beside LightGBM, on the same rows and the same bought values."""
    print("| Scenario | Alone | LightGBM | Gain | LightGBM |\n| --- | --- | --- | --- | --- |")
    for name in ("wind", "irish", "beijing", "victoria", "bikes"):
        learner, sellers = load(folder, name)
        task, found = ColumnTask(learner), []
        problem = task.problem
        times, split = np.r_[problem.training, problem.held_out], len(problem.training)
        named = replace(problem.plan[0], seasons=()).own(problem.own, times)
        for run in range(runs):
            training = task.train(holdings(sellers))
            y = training.markets[0].rows(times)[1]
            inputs, own = problem.plan[0], problem.own
            bought = np.hstack(
                [
                    inputs.bought(own, signal, inputs.lags_of(signal, own), times)
                    for signal in training.markets[0].bought.values()
                ]
            )
            if not run:
                alone = lightgbm_loss(named, y, zones.to_wall(times, learner.timezone), split)
            both = np.hstack([named, bought])
            market = lightgbm_loss(both, y, zones.to_wall(times, learner.timezone), split)
            found.append((training.loss.gain, 1 - market / alone))
        ours, theirs = np.median(found, axis=0)
        print(f"| {name} | {training.loss.alone:.5g} | {alone:.5g} | {ours:.1%} | {theirs:.1%} |")


def lightgbm_loss(x, y, wall, split):
    """Its size, its rounds and its calendar are tuned on the last quarter of the training rows."""
    week = np.column_stack([x, wall % DAY, (wall // DAY + 3) % 7])
    year = np.column_stack([week, wall % round(365.2425 * DAY) // DAY])
    inner, tried = split * 3 // 4, []
    for table, leaves, least in itertools.product((week, year), (8, 31), (20, 100)):
        model = LGBMRegressor(
            n_estimators=1_000,
            learning_rate=0.05,
            num_leaves=leaves,
            min_child_samples=least,
            colsample_bytree=0.7,
            n_jobs=1,
            verbose=-1,
        )
        watched = {"eval_X": table[inner:split], "eval_y": y[inner:split]}
        model.fit(
            table[:inner], y[:inner], callbacks=[early_stopping(30, verbose=False)], **watched
        )
        tried.append((model.best_score_["valid_0"]["l2"], table, model))
    _, table, model = min(tried, key=lambda each: each[0])
    model.set_params(n_estimators=model.best_iteration_).fit(table[:split], y[:split])
    return np.mean((model.predict(table[split:]) - y[split:]) ** 2)


def shapley(folder, _runs):
    """Values from hiding sellers, beside those from one fit of each coalition, with no tuning."""
    for name, model in itertools.product(("wind", "irish"), ("auto", "trees")):
        learner, sellers = load(folder, name, model=model)
        task, held = ColumnTask(learner), holdings(sellers[:6])
        training = task.train(held)
        start = time.process_time()
        values = training.shapley([[seller] for seller in held])[0]
        middle = time.process_time()
        refitted = from_worths(np.array([0, *refitted_gains(task.problem, training)])).values
        off = np.abs(values - refitted) / training.loss.gain
        print(
            f"{name}, {model}: off by at most {off.max():.1%} of the gain, {off.sum():.1%} in all; "
            f"{middle - start:.2f} s against {time.process_time() - middle:.1f} s",
            flush=True,
        )


def refitted_gains(problem, training):
    market, scored = training.markets[0], training.scored[0]
    (x, y), recipe = market.rows(problem.training), market.tuned.recipe
    owners, design = recipe.design.sellers, replace(recipe.design, sellers=None)
    for members in range(1, 64):
        kept = (owners < 0) | (members >> owners.clip(min=0) & 1 == 1)
        penalty = None if recipe.penalty is None else recipe.penalty[kept]
        model = replace(recipe, design=design, penalty=penalty).fit(x[:, kept], y)
        loss = np.mean((model.predict(scored.x[:, kept])[:, 0] - scored.y) ** 2)
        yield 1 - loss / training.loss.alone


def lags(folder, _runs):
    """The time to measure one seller."""
    for count in (4, 16, 64, 256):
        learner, sellers = load(folder, "wind", lags=list(range(1, count + 1)))
        task, stock = ColumnTask(learner), publish(*sellers[0])
        measure(task, stock)
        start = time.process_time()
        found = measure(task, stock)
        print(f"{count} lags: {found.verdict}, {time.process_time() - start:.2f} s")


def audit(folder, runs):
    """Every series in turn is the learner. Times move, so that the preview runs fall anew.

    A sample is one of every four of 64 runs of rows, as in an exchange.
    """
    rng = np.random.default_rng()
    for name in ("wind", "irish", "beijing"):
        learner, sellers = load(folder, name)
        template = sellers[0][0].model_copy(update={"epsilon": 8.0})
        files = sorted(learner.data.parent.glob("*.csv"))
        pool = [
            read_series(learner.model_copy(update={"data": f}), [learner.target]) for f in files
        ]
        tally = defaultdict(Counter)
        for run in range(runs):
            shift = int(rng.integers(20_000)) * pool[0].step
            moved = [replace(series, times=series.times + shift) for series in pool]
            task = ColumnTask(learner, moved.pop(run % len(pool)))
            for place in rng.choice(len(moved), 3, replace=False):
                stock = publish(template, moved[place])
                found, liar = measure(task, stock), liars.stock("switch", stock)
                parts = np.array_split(np.arange(len(stock.keys)), 64)
                picked = [parts[at + rng.integers(4)] for at in range(0, 64, 4)]
                spans = Spans.of((stock.keys[rows[0]], stock.keys[rows[-1]] + 1) for rows in picked)
                for rung, (who, seller) in itertools.product(
                    (1.0, ladder.LN10, ladder.LN60, 8.0), (("honest", stock), ("switch", liar))
                ):
                    sample = replace(deliver(seller, rung, np.concatenate(picked)), spans=spans)
                    checks = task.inspect(found, sample)
                    failed = any(check.verdict is Verdict.FAILED for check in checks)
                    doubted = any(check.is_doubtful for check in checks)
                    key = who if who == "honest" else f"{who} at {ladder.label(rung)}"
                    tally[key]["failed" if failed else "doubted" if doubted else "passed"] += 1
        print(name, *(f"{what}: {dict(counts)}" for what, counts in tally.items()), sep="\n  ")


def ahead(folder, runs, live=""):
    """Day-ahead quantiles of demand, from temperature forecasts that worsen with lead time."""
    data = (folder / "data" / "victoria").resolve()
    settings = SellerSettings(
        name="w", data=data / "weather.csv", columns=["temperature"], epsilon=1
    )
    truth, rng = read_series(settings, settings.columns), np.random.default_rng(0)
    # Four issues a day reach 48 hours ahead. An issue's error is a walk: 1.5 °C after a day.
    issues, leads = np.arange(0, len(truth.times) - 97, 12)[:, None], np.arange(1, 97)
    errors = rng.normal(0, 1.5 / 48**0.5, (len(issues), len(leads))).cumsum(axis=1)
    forecasts = {
        "issued": truth.times[issues + 0 * leads].ravel().astype("M8[us]"),
        "time": truth.times[issues + leads].ravel().astype("M8[us]"),
        "temperature": (truth.values[issues + leads, 0] + errors).ravel(),
    }
    with TemporaryDirectory() as name:
        write_table(forecasts, Path(name) / "forecasts.csv")
        path = Path(name) / "ahead.toml"
        path.write_text(AHEAD.format(demand=data / "demand.csv") + live)
        for _ in range(runs):
            loss = run_market(config.load(Scenario, path)).loss
            band = loss.scores["coverage"].market
            print(
                f"pinball loss {loss.gain:.1%} ± {loss.gain_error:.1%} lower; band holds {band:.1%}"
            )


AHEAD = """
[learner]
data = "{demand}"
target = "demand"
features = ["workday"]
known_ahead = ["workday"]
horizons = [48]
own_lags = [1, 49, 289]
lags = [0, 1, 2, 48]
quantiles = [0.1, 0.5, 0.9]
value = 100000
budget = 8000

[[seller]]
name = "weather"
data = "forecasts.csv"
columns = ["temperature"]
issued = "issued"
ahead = 48
epsilon = 4.1
cost = 0.1
"""

if __name__ == "__main__":
    parts = {part.__name__: part for part in (rivals, shapley, lags, audit, ahead)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", type=int, nargs="?", default=10)
    arguments = parser.parse_args()
    parts[arguments.part](arguments.folder, arguments.runs)
