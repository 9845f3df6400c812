"""Is the gain that a purchase by id claims the gain on customers that the product never saw?

Usage: python -m scripts.benchmarks.keyed_calibration FOLDER [--runs N] [--only NAME ...]

FOLDER/data has credit, census and wages. Each learner buys every seller of its market, whatever a
survey would say, at several rungs. It then buys sellers whose ids are shuffled.
"""

import argparse
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import pandas as pd

from peer import ladder
from peer.home.holdings import Delivery, Holding
from peer.home.settings import LearnerSettings, SellerSettings
from peer.kinds.keyed import KIND
from peer.protocol.scopes import NOTHING
from scripts.benchmarks.calibration import Purchase, print_table

RUNGS = (0.5, ladder.LN10, ladder.LN60, 8.0)
LEARNERS, OWN_ROWS, FRESH_ROWS = 20, 3_000, 12_000
_RUNS_A_DRAW = 5
_BONUS = 0.5


@dataclass(frozen=True)
class Market:
    pool: pd.DataFrame  # of learners' rows and fresh ones: the id, features, and then the target
    sellers: list[pd.DataFrame]

    def settings(self, rows: pd.DataFrame, path: Path) -> LearnerSettings:
        rows.to_csv(path, index=False)
        _, *features, target = rows.columns
        role = "target" if rows[target].dtype.kind == "f" else "label"
        return LearnerSettings(data=path, id="customer", features=features, **{role: target})


@dataclass(frozen=True)
class Trial:
    market: str
    bought: str  # a rung, or "useless"
    claimed: float
    error: float
    further: float
    beside: float  # the own model's loss over that of scikit-learn's best, on the fresh rows

    @property
    def purchase(self) -> Purchase:
        bonus, nil = _BONUS * max(self.claimed - self.error, 0), self.bought == "useless"
        return Purchase(f"{self.market} by id", self.claimed, self.error, self.further, bonus, nil)


def markets(data: Path) -> dict[str, Market]:
    def parted(name: str, own: str, *sold: str) -> Market:
        rows = pd.concat(map(pd.read_csv, sorted((data / name).glob("*.csv"))), ignore_index=True)
        rows = rows.rename_axis("customer").reset_index()
        own_columns, *others = (["customer", *names.split()] for names in (own, *sold))
        sellers = [rows[each].sample(frac=0.8, random_state=at) for at, each in enumerate(others)]
        return Market(rows[own_columns], sellers)

    bank, *sellers = (
        pd.read_csv(data / "credit" / f"{name}.csv") for name in ("bank", "arrears", "payments")
    )
    rare = bank[(bank["default"] == 0) | (np.arange(len(bank)) % 7 == 0)]
    return {
        "credit": Market(bank, sellers),
        "4% positives": Market(rare, sellers),
        "census": parted(
            "census", "age sex hours income", "marital_status relationship", "education_years"
        ),
        "wages": parted("wages", "education region log_wage", "experience", "parttime smsa"),
    }


def published(rows: pd.DataFrame, folder: Path) -> dict[float, Holding]:
    rows.to_csv(path := folder / "seller.csv", index=False)
    columns = list(rows.columns[1:])
    settings = SellerSettings(name="s", data=path, id="customer", columns=columns, epsilon=8)
    stock = KIND.stock([KIND.draft(settings, 8.0, []).draw()], settings, ladder.LN10, NOTHING)
    return {
        rung: Holding("", [Delivery(stock.describe(), rung, list(stock.chunks(rung, stock.keys)))])
        for rung in RUNGS
    }


def loss(y: pd.Series, predicted) -> float:
    if y.dtype.kind == "f":
        return float(np.mean((predicted["prediction"] - y) ** 2))
    given = sum(predicted[f"probability_{name}"] * (y == name) for name in y.unique())
    return float(-np.log(given).mean())


def rival_loss(own: pd.DataFrame, fresh: pd.DataFrame) -> float:
    """The better of a linear model and boosted trees on the fresh rows, which flatters it."""
    from sklearn import ensemble, linear_model

    x = pd.get_dummies(pd.concat([own, fresh]).iloc[:, 1:-1]).to_numpy(float)
    x, y, losses = (x - x.mean(axis=0)) / x.std(axis=0), own.iloc[:, -1], []
    trees = {"max_depth": 3, "learning_rate": 0.05}
    if y.dtype.kind == "f":
        models = linear_model.RidgeCV(), ensemble.HistGradientBoostingRegressor(**trees)
    else:
        models = linear_model.LogisticRegression(), ensemble.HistGradientBoostingClassifier(**trees)
    for model in models:
        model.fit(x[: len(own)], y)
        found = {"prediction": model.predict(x[len(own) :])}
        if y.dtype.kind != "f":
            names = (f"probability_{name}" for name in model.classes_)
            found = dict(zip(names, model.predict_proba(x[len(own) :]).T, strict=True))
        losses.append(loss(fresh.iloc[:, -1], found))
    return min(losses)


def trials(name: str, market: Market, runs: int, folder: Path) -> Iterator[Trial]:
    rng = np.random.default_rng([*name.encode()])
    for run in range(runs):
        if run % _RUNS_A_DRAW == 0:
            sound = [published(rows, folder) for rows in market.sellers]
            shuffled = (r.assign(customer=rng.permutation(r["customer"])) for r in market.sellers)
            useless = [published(rows, folder)[ladder.LN60] for rows in shuffled]
            bought = {f"ε = {ladder.label(r)}": [each[r] for each in sound] for r in RUNGS}
        rows = market.pool.iloc[rng.permutation(len(market.pool))]
        own, fresh = rows[:OWN_ROWS], rows[OWN_ROWS:][:FRESH_ROWS]
        task = KIND.task(market.settings(own, folder / "own.csv"), 0)
        asked, y = market.settings(fresh, folder / "fresh.csv"), fresh.iloc[:, -1]
        task.train({}).save(folder)
        alone = loss(y, KIND.predict(folder, asked, {}))
        beside = alone / rival_loss(own, fresh)
        for what, holdings in (bought | {"useless": useless}).items():
            training = task.train({str(at): holding for at, holding in enumerate(holdings)})
            training.save(folder)
            further = 1 - loss(y, KIND.predict(folder, asked, {})) / alone
            yield Trial(name, what, training.loss.gain, training.loss.gain_error, further, beside)


def all_trials(folder: Path, runs: int = LEARNERS, only=()) -> Iterator[Trial]:
    with tempfile.TemporaryDirectory() as scratch:
        for name, market in markets(folder / "data").items():
            if name in (only or [name]):
                yield from trials(name, market, runs, Path(scratch))


def purchases(folder: Path) -> Iterator[Purchase]:
    return (trial.purchase for trial in all_trials(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--runs", type=int, default=LEARNERS)
    parser.add_argument("--only", nargs="*", metavar="NAME")
    arguments, found = parser.parse_args(), []
    print("The gain on fresh rows: its median, and its least.")
    made = all_trials(arguments.folder, arguments.runs, arguments.only)
    for name, some in groupby(made, lambda trial: trial.market):
        found += (own := list(some))
        gains = {t.bought: [u.further for u in own if u.bought == t.bought] for t in own}
        cells = (f"{what}: {np.median(g):.1%} ({min(g):.1%})" for what, g in gains.items())
        beside = f"own loss over scikit-learn's: {np.median([t.beside for t in own]):.3f}"
        print(name, *cells, beside, sep=" | ", flush=True)
    print_table([trial.purchase for trial in found])


if __name__ == "__main__":
    main()
