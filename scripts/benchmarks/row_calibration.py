"""Is the gain that a row purchase claims the gain on rows that the product never saw?

Usage: python -m scripts.benchmarks.row_calibration DATA [--runs N] [--only NAME ...]

DATA has the folders images, census, wages and credit. Each purchase has its own learner. It buys
every seller of its market, whatever a survey would say, so that useless purchases are measured too.
"""

import argparse
import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from peer import ladder
from peer.home.holdings import Delivery, Holding
from peer.home.settings import LearnerSettings, SellerSettings
from peer.kinds.estimators import estimator
from peer.kinds.rows import KIND
from peer.kinds.rows.draft import RowDraft
from peer.kinds.rows.stock import RowStock
from peer.kinds.rows.task import RowTask
from scripts.benchmarks.calibration import Purchase

RUNGS = (ladder.LN60, 0.5, 1.5, ladder.LN10, 8.0)
EMBEDDED_ROWS = (50, 100, 200, 500)
LEARNERS, SEED = 20, 1
TABLE_ROWS = 300
FRESH_ROWS = 5_000
_RUNS_A_DRAW = 5
_BONUS = 0.5

Rows = pd.DataFrame  # the last column is the one to predict


@dataclass(frozen=True)
class Market:
    pool: Rows  # of learners' rows and fresh ones
    sellers: list[Rows]
    embedded: bool = False
    useless: bool = False  # the sellers' labels are shuffled

    @property
    def numeric(self) -> bool:
        return bool(self.pool.iloc[:, -1].dtype.kind == "f")

    def settings(self, rows: Rows, stem: Path) -> dict[str, Any]:
        if self.embedded:
            np.savez(stem, X=rows.iloc[:, :-1].to_numpy(), y=rows.iloc[:, -1].to_numpy())
            return {"data": stem.with_suffix(".npz")}
        rows.to_csv(stem.with_suffix(".csv"), index=False)
        role = "target" if self.numeric else "label"
        return {"data": stem.with_suffix(".csv"), "kind": "rows", role: rows.columns[-1]}


@dataclass(frozen=True)
class Trial:
    market: str
    rows: int
    rung: float
    claimed: float
    error: float
    alone: float  # these three are losses on fresh rows
    bought: float
    rival: float  # the better of scikit-learn's tuned linear model and its boosted trees, alone

    @property
    def true(self) -> float:
        return 1 - self.bought / self.alone

    @property
    def bonus(self) -> float:
        """As a share of `value`, at most."""
        return _BONUS * max(self.claimed - self.error, 0)


def markets(data: Path) -> dict[str, Callable[[], Market]]:
    def images(name: str) -> Rows:
        with np.load(data / "images" / f"{name}.npz") as file:
            rows = pd.DataFrame(file["X"].astype(np.float32))
            return rows.assign(y=file["y"].ravel().astype(int))

    def fashion(**how: bool) -> Market:
        return Market(images("fashion-c"), [images("fashion-a"), images("fashion-b")], True, **how)

    def split(rows: Rows, sellers: int, size: int, embedded: bool = False) -> Market:
        rows = rows.sample(frac=1, random_state=0)
        parts = [rows[at * size : (at + 1) * size] for at in range(sellers)]
        return Market(rows[sellers * size :], parts, embedded)

    def table(name: str, keep: Callable[[Rows], Rows] = lambda rows: rows, **how: bool) -> Market:
        names = ("learner", "test", "seller-a", "seller-b", "seller-c")
        files = [keep(pd.read_csv(data / name / f"{part}.csv")) for part in names]
        return Market(pd.concat(files[:2]), files[2:], **how)

    def rare(rows: Rows) -> Rows:
        return rows[(rows["income"] == "<=50K") | (np.arange(len(rows)) % 8 == 0)]

    def credit() -> Market:
        rows = pd.read_csv(data / "credit" / "bank.csv")
        for part in ("arrears", "payments"):
            rows = pd.read_csv(data / "credit" / f"{part}.csv").merge(rows)
        return split(rows.drop(columns="customer"), 2, len(rows) // 3)

    return {
        "fashion": fashion,
        "pneumonia": lambda: split(images("pneumoniamnist"), 1, 3_000, embedded=True),
        "fashion, useless": lambda: fashion(useless=True),
        "census": lambda: table("census"),
        "wages": lambda: table("wages"),
        "credit": credit,
        "4% positives": lambda: table("census", rare),
        "census, useless": lambda: table("census", useless=True),
        "wages, useless": lambda: table("wages", useless=True),
        "4% positives, useless": lambda: table("census", rare, useless=True),
    }


def publish(market: Market, rows: Rows, folder: Path, rng: np.random.Generator) -> RowStock:
    if market.useless:
        rows = rows.assign(**{rows.columns[-1]: rng.permutation(rows.iloc[:, -1].to_numpy())})
    settings = SellerSettings(name="s", epsilon=8, **market.settings(rows, folder / "seller"))
    return RowStock([RowDraft(settings, 8.0).draw()], settings.preview_rung)


def holding(stock: RowStock, rung: float) -> Holding:
    listing = stock.describe()
    listing.preview_epsilon = ladder.LN10
    return Holding("", [Delivery(listing, rung, list(stock.chunks(rung, np.zeros(1, np.intp))))])


def loss(market: Market, model: Any, x: Any, y: pd.Series) -> float:
    if market.numeric:
        return float(np.mean((model.predict(x) - y) ** 2))
    given = np.sum(model.predict_proba(x) * (y.to_numpy()[:, None] == model.classes_), axis=1)
    return float(-np.log(np.maximum(given, 1e-15)).mean())


def rival_loss(market: Market, own: Rows, fresh: Rows) -> float:
    """It is picked by its loss on the fresh rows, which flatters it."""
    from sklearn import ensemble, linear_model
    from sklearn.model_selection import GridSearchCV, KFold

    both = pd.get_dummies(pd.concat([own, fresh]).iloc[:, :-1]).astype(float)
    x = both.to_numpy() / np.where(both.isin([0, 1]).all(), 1, both[: len(own)].std() + 1e-9)
    x, y = x - x[: len(own)].mean(axis=0), own.iloc[:, -1].to_numpy()
    strengths = np.geomspace(1e-3, 10, 7)
    trees = {"max_depth": 3, "learning_rate": 0.05, "min_samples_leaf": 10}
    models: list[Any] = [
        linear_model.RidgeCV(1 / strengths),
        ensemble.HistGradientBoostingRegressor(**trees),
    ]
    if not market.numeric:
        search = GridSearchCV(
            linear_model.LogisticRegression(max_iter=1_000, tol=1e-3),
            {"C": strengths},
            scoring=lambda model, x, y: -loss(market, model, x, pd.Series(y)),
            cv=KFold(5),
        )
        models = [search, ensemble.HistGradientBoostingClassifier(**trees)][: 2 - market.embedded]
    fitted = (model.fit(x[: len(own)], y) for model in models)
    return min(loss(market, model, x[len(own) :], fresh.iloc[:, -1]) for model in fitted)


def learner_and_fresh(market: Market, size: int, rng: np.random.Generator) -> tuple[Rows, Rows]:
    rows = market.pool.iloc[rng.permutation(len(market.pool))]
    own, fresh = rows[:size], rows[size : size + FRESH_ROWS]
    return own, fresh[fresh.iloc[:, -1].isin(own.iloc[:, -1]) | market.numeric]


def fresh_loss(market: Market, training: Any, fresh: Rows, folder: Path) -> float:
    training.save(folder)
    x = fresh.iloc[:, :-1].to_numpy() if market.embedded else fresh.iloc[:, :-1]
    return loss(market, estimator(KIND.model(folder)), x, fresh.iloc[:, -1])


def trials(name: str, market: Market, runs: int, seed: int, folder: Path) -> Iterator[Trial]:
    """A table's learner buys at each rung. Twice as many buy embeddings, at one rung each."""
    rng = np.random.default_rng([seed, *name.encode()])
    for run in range(runs * (2 if market.embedded else 1)):
        if run % _RUNS_A_DRAW == 0:
            stocks = [publish(market, rows, folder, rng) for rows in market.sellers]
        size = EMBEDDED_ROWS[run % len(EMBEDDED_ROWS)] if market.embedded else TABLE_ROWS
        own, fresh = learner_and_fresh(market, size, rng)
        task = RowTask(LearnerSettings(**market.settings(own, folder / "learner")), 0)
        alone = fresh_loss(market, task.train({}), fresh, folder)
        rival = rival_loss(market, own, fresh)
        for rung in [RUNGS[run % len(RUNGS)]] if market.embedded else RUNGS:
            training = task.train({str(at): holding(s, rung) for at, s in enumerate(stocks)})
            claim = training.loss.gain, training.loss.gain_error
            bought = fresh_loss(market, training, fresh, folder)
            yield Trial(name, size, rung, *claim, alone, bought, rival)


def purchases(folder: Path) -> Iterator[Purchase]:
    """For the table that series and rows share, which has fewer columns than this module's own."""
    with tempfile.TemporaryDirectory() as scratch:
        for name, build in markets(folder / "data").items():
            market = build()
            for each in trials(name, market, LEARNERS, SEED, Path(scratch)):
                yield Purchase(
                    name, each.claimed, each.error, each.true, each.bonus, market.useless
                )


def summary(found: list[Trial]) -> str:
    claimed, errors, true = np.array([(p.claimed, p.error, p.true) for p in found]).T
    by_rung = [np.median([p.true for p in found if p.rung == r]) for r in {p.rung for p in found}]
    cells = [
        str(len(found)),
        f"{claimed.mean():.1%} ± {errors.mean():.1%}",
        f"{true.mean():.1%}",
        f"{np.mean(abs(claimed - true) <= 2 * errors):.0%}",
        f"{min(by_rung):.1%}",
        f"{np.mean([p.bonus for p in found]):.2%}",
        f"{np.median([p.alone / p.rival for p in found]):.2f}",
    ]
    return " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", type=int, default=LEARNERS, help="learners in each market")
    parser.add_argument("--seed", type=int, default=SEED, help="picks the learners' rows")
    parser.add_argument("--only", nargs="+", help="the markets to run")
    parser.add_argument("--log", type=Path, help="a file for every purchase, as JSON")
    options = parser.parse_args()
    print(
        "| Market | Purchases | Claimed | True | Within 2 errors | True median, worst rung "
        "| Bonus | Own loss / rival's |\n" + "| --- " * 8 + "|"
    )
    groups: dict[str, list[Trial]] = {"All embeddings": [], "All tables": []}
    with tempfile.TemporaryDirectory() as folder:
        for name, build in markets(options.data).items():
            if name in (options.only or [name]):
                market = build()
                found = list(trials(name, market, options.runs, options.seed, Path(folder)))
                groups["All embeddings" if market.embedded else "All tables"] += found
                print(f"| {name} | {summary(found)} |", flush=True)
    for name, found in groups.items():
        if found:
            print(f"| {name} | {summary(found)} |")
    if options.log:
        options.log.write_text(json.dumps([asdict(p) for g in groups.values() for p in g]))


if __name__ == "__main__":
    main()
