"""How much of a true join's gain scores and editions of changes keep, and a commission's memory.

    python -m scripts.benchmarks.scores kept FILE --label COLUMN --own A,B [--numeric] [--share 0.6]
    python -m scripts.benchmarks.scores year
    python -m scripts.benchmarks.scores memory

`kept` gives the learner every row of a table with a few of its columns, and a seller all the other
columns for a share of the rows that have any.
"""

import argparse
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from peer import ladder
from peer.base import limits
from peer.base.errors import AwaitingApprovalError
from peer.home.holdings import Delivery, Holding
from peer.home.settings import LearnerSettings, SellerSettings
from peer.kinds.keyed import KIND
from peer.kinds.selling import Blocks
from peer.protocol.scopes import NOTHING
from scripts.benchmarks.actors.orders import wait_for
from scripts.benchmarks.harness import introduce, port_of, serving
from scripts.benchmarks.table import megabytes
from scripts.benchmarks.usage import usage


def listing(folder: Path, table: pd.DataFrame, **terms: Any) -> SellerSettings:
    table.to_parquet(folder / "theirs.parquet")
    terms = {"columns": list(table.columns.drop("id")), "missing": ["none"], **terms}
    return SellerSettings(name="s", data=folder / "theirs.parquet", id="id", **terms)


def held(blocks: Blocks, settings: SellerSettings) -> dict[str, Holding]:
    stock, rung = KIND.stock(blocks, settings, 0, NOTHING), settings.top_rung
    delivery = Delivery(stock.describe(), rung, list(stock.chunks(rung, stock.keys)))
    return {"s": Holding("s", [delivery])}


def drawn(settings: SellerSettings, earlier: Blocks = ()) -> Blocks:
    return [*earlier, KIND.draft(settings, settings.top_rung, earlier).draw()]


def kept(folder: Path, options: argparse.Namespace) -> None:
    table = pd.read_csv(options.file, low_memory=False).dropna(subset=options.label)
    table["id"], own = np.arange(len(table)), options.own.split(",")
    theirs = table.drop(columns=[*own, options.label]).set_index("id").dropna(how="all")
    theirs = theirs.sample(frac=options.share, random_state=0).reset_index()
    ours, names = table[["id", *own, options.label]], list(theirs.columns.drop("id"))
    ours.merge(theirs, how="left").to_parquet(folder / "ours.parquet")
    wish = {"target" if options.numeric else "label": options.label, "missing": ["none"]}
    wish |= {"data": folder / "ours.parquet", "id": "id", "commission": 4.1}
    task = KIND.task(LearnerSettings(**wish, features=own), 0)
    joined = KIND.task(LearnerSettings(**wish, features=own + names), 0).train({}).loss.alone
    whole = 1 - joined / task.train({}).loss.alone
    print(f"{len(theirs):,} ids and {len(names)} columns: a true join gains {whole:.1%}")

    def joint(settings: SellerSettings) -> Blocks:
        return drawn(settings)

    def score(settings: SellerSettings) -> Blocks:
        labels = task.labels().draw(ladder.LN60)
        return [KIND.commissioned(settings, drawn(settings)[0], labels).draw()]

    for draw, terms in (
        (joint, {"columns": names[: limits.MAX_COLUMNS]}),
        (score, {"commissions": 1}),
    ):
        settings = listing(folder, theirs, epsilon=4.1, **terms)
        gains = [task.train(held(draw(settings), settings)).loss.gain for _ in range(options.runs)]
        shares = np.sort(gains) / whole
        print(f"  {draw.__name__} keeps {np.median(shares):.0%}, of {shares.round(2)}", flush=True)


def year(folder: Path, options: argparse.Namespace) -> None:
    """The seller has half of the learner's 40,000 persons. Each month 1% join and 2% change."""
    for run in range(options.runs):
        rng, count = np.random.default_rng(run), 40_000
        (age, debt, noise), ids = rng.normal(size=(3, count)), np.arange(count)
        at_first = rng.random(count) < 0.5
        member, blocks, model = at_first.copy(), (), None
        for month in range(13):
            if month:
                member[rng.choice(ids[~member], member.sum() // 100, replace=False)] = True
                debt = np.where(rng.random(count) < 0.02, rng.normal(size=count), debt)
            theirs = pd.DataFrame({"id": ids, "debt": debt})[member]
            settings = listing(folder, theirs, epsilon=8, release="changes")
            blocks, y = drawn(settings, blocks), age + debt + noise
            if not month:
                model = trained(folder, ids, age, y, held(blocks, settings))
        fresh = listing(folder, theirs, epsilon=8)
        models = (
            model.reading(held(blocks, settings)),
            trained(folder, ids, age, y, held(drawn(fresh), fresh)),
        )
        y = age + debt + rng.normal(size=count)
        errors = [(each.predict(wish_of(folder))["prediction"] - y) ** 2 for each in models]
        gains = [(y - age) ** 2 - each for each in errors]
        everyone, new = (
            gains[0][rows].sum() / gains[1][rows].sum() for rows in (ids, member & ~at_first)
        )
        print(
            f"of a fresh table's gain, it keeps {everyone:.0%}, and {new:.0%} on newcomers",
            flush=True,
        )


def wish_of(folder: Path) -> LearnerSettings:
    data = folder / "ours.parquet"
    return LearnerSettings(data=data, id="id", target="y", features=["age"], model="linear")


def trained(folder: Path, ids: Any, age: Any, y: Any, holdings: dict[str, Holding]) -> Any:
    pd.DataFrame({"id": ids, "age": age, "y": y}).to_parquet(folder / "ours.parquet")
    return KIND.task(wish_of(folder), 0).train(holdings).refitted()


def memory(folder: Path, options: argparse.Namespace) -> None:
    rng, count, names = np.random.default_rng(0), 1_000_000, [f"c{at}" for at in range(50)]
    theirs = pa.table({name: rng.normal(size=count).round(2) for name in names})
    ids, age = [f"C{at:08}" for at in range(count)], rng.normal(size=count).round(2)
    y = age + sum(theirs[name].to_numpy() for name in names[:10]) / 2 + rng.logistic(size=count) > 0
    csv.write_csv(theirs.append_column("id", [ids]), folder / "theirs.csv")
    csv.write_csv(pa.table({"id": ids, "age": age, "y": y}), folder / "ours.csv")
    learner, (seller,) = introduce(folder, 1)

    def measured(peer: Any, *words: object) -> None:
        used = usage(*words, "--home", peer.home.path)
        print(
            f"peer {words[0]}: {megabytes(used.peak_bytes)}, {used.cpu_seconds:.0f} s", flush=True
        )

    selling = "--id id --epsilon 4.1 --price 100 --commissions 1 --yes --columns"
    measured(seller, "publish", folder / "theirs.csv", *selling.split(), ",".join(names))
    wish = {
        "id": "id",
        "label": "y",
        "value": 1e5,
        "budget": 8000,
        "commission": 4.1,
        "timeout": 60,
    }
    flags = [str(word) for key, value in wish.items() for word in (f"--{key}", value)]
    with serving(seller):
        wait_for(port_of(seller))
        with suppress(AwaitingApprovalError):
            learner.buy(data=folder / "ours.csv", features=["age"], **wish)
        measured(seller, "approve", seller.waiting()[0].deal)
        measured(learner, "buy", folder / "ours.csv", "--features", "age", *flags)
    print(learner.result())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {part.__name__: part for part in (kept, year, memory)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("file", nargs="?")
    parser.add_argument("--label")
    parser.add_argument("--own")
    parser.add_argument("--numeric", action="store_true")
    parser.add_argument("--share", type=float, default=0.6)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parts[options.part](Path(folder), options)


if __name__ == "__main__":
    main()
