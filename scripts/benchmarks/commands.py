"""Each command as a user runs it, against real daemons, on small and large data of each kind."""

import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w

from peer import Peer
from scripts.benchmarks import harness, keyed
from scripts.benchmarks.actors.orders import wait_for
from scripts.benchmarks.simulation import write_market
from scripts.benchmarks.table import Row, duration, medians, seconds_of
from scripts.benchmarks.usage import usage

SELLERS = 3
Market = tuple[dict, list[dict]]  # the settings of a learner, and of its sellers


def row_market(folder: Path, rows: int, dimension: int) -> Market:
    def written(seed: int, count: int) -> str:
        return str(harness.write_embeddings(folder / f"{seed}.npz", count, dimension, seed))

    sellers = [
        {"data": written(seed, rows), "epsilon": 8, "cost": 100 / rows} for seed in range(SELLERS)
    ]
    return {"data": written(SELLERS, 500), "value": 100_000, "budget": 50_000}, sellers


def table_market(folder: Path, rows: int) -> Market:
    """Twelve columns of numbers with empty cells, and four of text."""

    def written(seed: int, count: int) -> str:
        rng = np.random.default_rng(seed)
        numbers, kinds = rng.normal(size=(12, count)), rng.integers(8, size=(4, count))
        score = np.sin(numbers).sum(axis=0) + (kinds % 3 - 1).sum(axis=0) + rng.normal(size=count)
        numbers[rng.random(numbers.shape) < 0.02] = np.nan
        table = {f"n{at}": column.round(3) for at, column in enumerate(numbers)}
        table |= {f"t{at}": np.array(list("abcdefgh"))[column] for at, column in enumerate(kinds)}
        pd.DataFrame(table | {"y": score > 0}).to_csv(folder / f"{seed}.csv", index=False)
        return str(folder / f"{seed}.csv")

    selling = {"label": "y", "epsilon": 8, "cost": 100 / rows}
    sellers = [{"data": written(seed, rows), **selling} for seed in range(SELLERS)]
    task = {"data": written(SELLERS, 500), "label": "y", "value": 100_000, "budget": 50_000}
    return task, sellers


def keyed_market(folder: Path, ids: int) -> Market:
    for name, table in zip(("theirs", "ours"), keyed.tables(ids), strict=True):
        table.to_csv(folder / f"{name}.csv", index=False)
    seller = {"data": str(folder / "theirs.csv"), "id": "id", "columns": ["debt", "other"]}
    task = {"data": str(folder / "ours.csv"), "id": "id", "label": "y", "features": ["age"]}
    selling = {"epsilon": 4.1, "cost": 100 / ids}
    return task | {"value": 100_000, "budget": 50_000}, [seller | selling]


# One table of results for small markets, and one for large.
MARKETS: list[dict[str, Callable[[Path], Market]]] = [
    {
        f"Series of {times:,}": partial(write_market, sellers=SELLERS, rows=times),
        f"Embeddings, {rows:,} × {width}": partial(row_market, rows=rows, dimension=width),
        f"Table of {rows:,}": partial(table_market, rows=rows),
        f"{rows:,} ids": partial(keyed_market, ids=rows),
    }
    for times, rows, width in ((10_000, 5_000, 64), (1_000_000, 100_000, 512))
]


def flags(settings: dict) -> list[object]:
    """The command line's spelling of a table of settings."""
    words: list[object] = [settings["data"]]
    for key, value in settings.items():
        if key != "data":
            spelt = ",".join(map(str, value)) if isinstance(value, list) else value
            words += [f"--{key.replace('_', '-')}", spelt]
    return words


def job_seconds(learner: Peer, task: dict) -> float:
    with harness.serving(learner):
        wait_for(harness.port_of(learner))
        with learner.daemon() as daemon:

            def job() -> None:
                daemon.wait(daemon.start("survey", **task))

            job()  # a daemon pays for its imports once
            return seconds_of(job)


def life_of_a_market(folder: Path, task: dict, listings: list[dict]) -> dict[str, float]:
    learner, sellers = harness.introduce(folder, len(listings))

    def timed(peer, *arguments) -> float:
        return usage(*arguments, "--home", peer.home.path).seconds

    seconds = {
        "`peer publish`": statistics.median(
            timed(seller, "publish", *flags(listing), "--yes")
            for seller, listing in zip(sellers, listings, strict=True)
        )
    }
    with ExitStack() as stack:

        def start(seller) -> None:
            stack.enter_context(harness.serving(seller))
            wait_for(harness.port_of(seller))

        starts = [seconds_of(partial(start, seller)) for seller in sellers]
        seconds["`peer serve`, until it listens"] = statistics.median(starts)
        seconds["`peer health`"] = timed(sellers[0], "health")
        seconds["`peer browse`"] = timed(learner, "browse")
        seconds["`peer survey`"] = timed(learner, "survey", *flags(task))
        seconds["`peer buy`"] = timed(learner, "buy", *flags(task))
        assert learner.result().spent
        learner.audit_pack(folder / "pack.zip")
        seconds["`peer audit`"] = timed(learner, "audit", folder / "pack.zip", task["data"])
        learner.survey(**task)  # a program pays for its imports once
        seconds["`Peer.survey()`"] = seconds_of(partial(learner.survey, **task))
        seconds["`Peer.buy()`, all held"] = seconds_of(partial(learner.buy, **task, again=True))
        seconds["`Peer.predict()`"] = seconds_of(learner.predict)
        seconds["`Peer.fit()`"] = seconds_of(partial(learner.fit, **task))
        seconds["A survey as a daemon's job, over gRPC"] = job_seconds(learner, task)
        seconds["`peer status`, the learner"] = timed(learner, "status")
        seconds["`peer status`, a seller"] = timed(sellers[0], "status")
    export = "bought.parquet" if {"target", "id"} & set(task) else "bought.npz"
    afterwards = {
        "fit": flags(task),
        **({"backtest": flags(task)} if "target" in task else {}),
        "predict": ["-o", folder / "predicted.csv"],
        "export": ["-o", folder / export],
        "report": ["-o", folder / "report.html"],
        "holdings": [],
        "statement": [],
        "ledger": [],
        "receipt": ["-o", folder / "receipt.json"],
        "verify": [folder / "receipt.json"],
    }
    for name, options in afterwards.items():
        seconds[f"`peer {name}`"] = timed(learner, name, *options)
    seconds["`peer backup`, a seller"] = timed(sellers[0], "backup", folder / "backup")
    return seconds


def within(work: str, limit: float | None, *arguments, repeats: int = 5) -> Row:
    (seconds,) = medians(partial(harness.command, *arguments), repeats=repeats)
    if limit is None:
        return Row(work, duration(seconds))
    return Row(work, duration(seconds), target=f"{limit:g} s", met=seconds <= limit)


def testbeds(folder: Path) -> Iterator[Row]:
    learner, sellers = write_market(folder, 8, 25_000)
    scenario = folder / "market.toml"
    scenario.write_text(tomli_w.dumps({"learner": learner | {"lags": [0, 1]}, "seller": sellers}))
    yield within("`peer testbed`, 8 sellers of 25,000 values", None, "testbed", scenario, repeats=3)
    yield within("`peer demo`", None, "demo", repeats=3)


def rows(folder: Path) -> Iterator[Row | dict[str, str]]:
    yield within("`peer --help`", 0.2, "--help", repeats=15)
    yield from testbeds(folder)
    for markets in MARKETS:
        columns = {}
        for name, write in markets.items():
            with tempfile.TemporaryDirectory(dir=folder) as place:
                columns[name] = life_of_a_market(Path(place), *write(Path(place)))
        for work in next(iter(columns.values())):
            yield {"Work": work} | {
                name: duration(found[work]) if work in found else ""
                for name, found in columns.items()
            }
