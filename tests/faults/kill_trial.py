"""One trial: a market of real processes, one of which is killed at a chosen step and restarted."""

import socket
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import numpy as np

from peer.api import Peer
from peer.base.errors import UnreachableError
from peer.data.export import write_table
from peer.home.events import Role
from peer.home.settings import KindName
from tests.faults import promises
from tests.faults.sides import PATIENCE_SECONDS, Side
from tests.faults.tripwires import Trip, stage_of

LISTINGS = ("a", "b")
BUDGET = 900
TIMES = np.datetime64("2024-01-01T00") + np.arange(3_000)
# Before a top-up, the learner bought at this rung, and a column listing had only so many rows.
_EARLIER_EPSILON, _EARLIER_ROWS = 3, 2_400


@dataclass(frozen=True)
class Trial:
    story: str  # one of STORIES
    victim: Role | None = None
    trip: Trip | None = None
    at_once: bool = True  # whether a seller comes back while the learner still retries


@dataclass(frozen=True)
class Outcome:
    killed: bool
    deals: list[str]  # the stage and state of each, such as "firm settled"
    steps: dict[Role, Counter[str]]  # passed by the last process of each side


def write_data(folder: Path) -> None:
    """For each kind, a learner's file and two listings that are both worth buying."""
    rng = np.random.default_rng(0)
    signals = rng.standard_normal((3, len(TIMES))).round(3)
    means = 0.45 * rng.standard_normal((4, 24))
    # Little is left unexplained, so that no unlucky preview loses to a dummy.
    columns = ((np.array([1, 1, 0.3]) @ signals).round(3), *signals[:2])
    for name, rows, column in zip(
        ("learner", *LISTINGS), (200, 3_000, 3_000), columns, strict=True
    ):
        write_table({"time": TIMES, name: column}, folder / f"{name}.csv")
        y = np.arange(rows) % len(means)
        np.savez(folder / f"{name}.npz", X=means[y] + rng.standard_normal((rows, 24)), y=y)


def listing(kind: KindName, data: Path, name: str) -> dict[str, Any]:
    if kind == "rows":
        return {"data": data / f"{name}.npz", "epsilon": 5, "cost": 0.1}
    return {"data": data / f"{name}.csv", "columns": [name], "epsilon": 4.1}


def task(kind: KindName, data: Path) -> dict[str, Any]:
    terms = {"value": 10_000, "budget": BUDGET, "max_rounds": 3}
    if kind == "rows":
        return {"data": data / "learner.npz", "holdout": 0.9, **terms}
    return {"data": data / "learner.csv", "target": "learner", **terms}


def _sell(listings: list[dict[str, Any]], peer: Peer, parent: Connection) -> None:
    for settings in listings:
        peer.publish(**settings)
    with peer.serve():
        parent.send("serving")
        parent.recv()


def _buy(settings: dict[str, Any], peer: Peer, _parent: Connection) -> None:
    with suppress(UnreachableError):
        peer.buy(**settings)


class _Market:
    """Two homes that trust each other, and the stories that they can play."""

    def __init__(self, trial: Trial, data: Path, folder: Path, stack: ExitStack) -> None:
        self._trial, self._data, self._folder = trial, data, folder
        with (
            Peer.init(folder / "seller", name="seller", address=_free_address()) as seller,
            Peer.init(folder / "learner", name="learner") as learner,
        ):
            seller.trust(learner.card())
            learner.trust(seller.card())
        self.seller, self.learner = Side(seller.home.path, stack), Side(learner.home.path, stack)
        self.earlier: set[str] = set()  # the deals from before the command on trial

    def purchase(self, kind: KindName) -> None:
        self._trade([listing(kind, self._data, name) for name in LISTINGS], task(kind, self._data))

    def top_up(self, kind: KindName) -> None:
        """A second purchase, at a higher rung. A column listing has also grown by then."""
        listings = [listing(kind, self._data, name) for name in LISTINGS]
        wish, whole = task(kind, self._data), {}
        for settings in listings if kind == "columns" else ():
            lines = settings["data"].read_text().splitlines(keepends=True)
            settings["data"] = self._folder / settings["data"].name
            settings["data"].write_text("".join(lines[: 1 + _EARLIER_ROWS]))
            whole[settings["data"]] = "".join(lines)
        self._trade(listings, wish | {"epsilon": _EARLIER_EPSILON}, on_trial=False)
        with Peer(self.learner.home) as learner:
            self.earlier = {deal.deal for deal in learner.ledger()}
        for path, text in whole.items():
            path.write_text(text)
        self._trade(listings, wish | {"epsilon": 3.5, "value": 100_000, "min_gain": 0})

    def _trade(
        self, listings: list[dict[str, Any]], wish: dict[str, Any], *, on_trial: bool = True
    ) -> None:
        seller, learner, trial = self.seller, self.learner, self._trial
        seller.job, learner.job = partial(_sell, listings), partial(_buy, wish)
        if on_trial and trial.victim:
            getattr(self, trial.victim).trip = trial.trip
        seller.serve()
        self._buy_once(at_once=trial.at_once)
        # Whatever happened, the user just repeats the command.
        if seller.at_death is not None or learner.at_death is not None:
            self._buy_once(at_once=True)
        seller.stop()

    def _buy_once(self, *, at_once: bool) -> None:
        self.learner.start()
        if at_once:
            wait([self.learner.pipe, self.seller.pipe], PATIENCE_SECONDS)
            self.seller.revive()
        self.learner.finish()
        self.seller.revive()


STORIES: dict[str, Callable[[_Market], None]] = {
    "columns": lambda market: market.purchase("columns"),
    "rows": lambda market: market.purchase("rows"),
    "more-columns": lambda market: market.top_up("columns"),
    "more-rows": lambda market: market.top_up("rows"),
}


def run(trial: Trial, data: Path, folder: Path) -> Outcome:
    """Play a trial in `folder`, on the files of `write_data`. Raise if it breaks a promise."""
    with ExitStack() as stack:
        market = _Market(trial, data, folder, stack)
        STORIES[trial.story](market)
    sides: dict[Role, Side] = {"learner": market.learner, "seller": market.seller}
    times = TIMES.astype("M8[us]").astype(np.int64)
    keys = np.zeros_like(times) if trial.story.endswith("rows") else times
    with Peer(market.learner.home) as learner, Peer(market.seller.home) as seller:
        promises.nothing_lost(learner, market.learner.at_death)
        promises.nothing_lost(seller, market.seller.at_death)
        promises.drawn_once(seller, len(keys))
        promises.nobody_blamed(learner, seller)
        promises.ledgers_agree(learner, seller)
        promises.paid_once_and_held(learner, keys)
        deals = [deal for deal in learner.home.deals.all() if deal.id not in market.earlier]
        promises.purchase_finished(learner, deals, BUDGET)
    return Outcome(
        any(side.at_death is not None for side in sides.values()),
        [f"{stage_of(deal.contract)} {deal.state}" for deal in deals],
        {role: side.steps for role, side in sides.items()},
    )


def _free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"
