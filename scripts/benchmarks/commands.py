"""Each command as a user runs it, against real daemons, on small and large data of both kinds."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import tomli_w

from scripts.benchmarks import harness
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


MARKETS: dict[str, Callable[[Path], Market]] = {
    "Series of 10,000": partial(write_market, sellers=SELLERS, rows=10_000),
    "Series of 1,000,000": partial(write_market, sellers=SELLERS, rows=1_000_000),
    "Rows, 2,000 × 64": partial(row_market, rows=2_000, dimension=64),
    "Rows, 100,000 × 512": partial(row_market, rows=100_000, dimension=512),
}


def flags(settings: dict) -> list[object]:
    """The command line's spelling of a table of settings."""
    words: list[object] = [settings["data"]]
    for key, value in settings.items():
        if key != "data":
            spelt = ",".join(map(str, value)) if isinstance(value, list) else value
            words += [f"--{key.replace('_', '-')}", spelt]
    return words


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
        seconds["`peer survey`"] = timed(learner, "survey", *flags(task))
        seconds["`peer buy`"] = timed(learner, "buy", *flags(task))
        assert learner.result().spent
        learner.survey(**task)  # a program pays for its imports once
        seconds["`Peer.survey()`"] = seconds_of(partial(learner.survey, **task))
        seconds["`Peer.buy()`, all held"] = seconds_of(partial(learner.buy, **task, again=True))
        seconds["`Peer.predict()`"] = seconds_of(learner.predict)
        seconds["`peer status`"] = timed(learner, "status")
    export = "bought.parquet" if "target" in task else "bought.npz"
    afterwards = {
        "predict": ["-o", folder / "predicted.csv"],
        "export": ["-o", folder / export],
        "report": ["-o", folder / "report.html"],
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
    columns = {}
    for number, (name, write) in enumerate(MARKETS.items()):
        (place := folder / str(number)).mkdir()
        columns[name] = life_of_a_market(place, *write(place))
    for work in next(iter(columns.values())):
        yield {"Work": work} | {name: duration(found[work]) for name, found in columns.items()}
