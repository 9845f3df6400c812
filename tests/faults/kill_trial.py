"""One trial: a market of real processes, one of which is killed at a chosen step and restarted."""

import secrets
import socket
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from peer.api import Peer
from peer.base.errors import AwaitingApprovalError, InputError, UnreachableError
from peer.data.export import write_table
from peer.home.events import Role
from peer.home.settings import KindName
from peer.valuation.checks import Check
from tests.faults import promises
from tests.faults.sides import PATIENCE_SECONDS, Side
from tests.faults.tripwires import Trip, stage_of

LISTINGS = ("a", "b")
BUDGET = 900
_LOOKS_EVERY_SECONDS = 0.1
TIMES = np.datetime64("2024-01-01T00") + np.arange(3_000)
_EARLIER_ROWS = 2_400  # of a column listing, at the purchase before a top-up
_TICKS, _PERIOD = 8, 3  # so that the last period is cut short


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
    keyed = dict(zip(("learner", *LISTINGS), columns, strict=True))
    write_table({"id": np.arange(len(TIMES)), **keyed}, folder / "keyed.csv")
    # A preview has two levels, which show nothing of this target.
    curved = (signals[:2] ** 2).sum(axis=0).round(3)
    write_table({"time": TIMES, "learner": curved}, folder / "curved.csv")


def listing(kind: KindName, data: Path, name: str) -> dict[str, Any]:
    if kind == "rows":
        return {"data": data / f"{name}.npz", "epsilon": 5, "cost": 0.1}
    return {"data": data / f"{name}.csv", "columns": [name], "epsilon": 4.1}


def task(kind: KindName, data: Path) -> dict[str, Any]:
    terms = {"value": 10_000, "budget": BUDGET, "bonus": 0.5, "max_rounds": 3}
    if kind == "rows":
        return {"data": data / "learner.npz", "holdout": 0.9, **terms}
    return {"data": data / "learner.csv", "target": "learner", **terms}


def _serve(listings: list[dict[str, Any]], peer: Peer, parent: Connection) -> None:
    for settings in listings:
        peer.publish(**settings)
    with peer.serve():
        parent.send("serving")
        while not parent.poll(_LOOKS_EVERY_SECONDS):
            for deal in peer.waiting():
                with suppress(InputError):  # its labels have yet to come
                    peer.approve(deal.deal)
        parent.recv()
    if peer.home.settings.live:
        peer.settle(give_up=True)


def _buy(settings: dict[str, Any], doubts: bool, peer: Peer, _parent: Connection) -> None:
    """An honest sample leaves doubt now and then. Here the story decides, and not the noise."""
    with patch.object(Check, "is_doubtful", doubts), suppress(UnreachableError):
        while True:
            try:
                peer.buy(**{"model": "linear"} | settings)
                return
            except AwaitingApprovalError:
                time.sleep(4 * _LOOKS_EVERY_SECONDS)


class _Market:
    """Two homes that trust each other, and the stories that they can play."""

    def __init__(self, trial: Trial, data: Path, folder: Path, stack: ExitStack) -> None:
        self._trial, self._data, self._folder = trial, data, folder
        self.seller, self.learner = Side(folder / "seller", stack), Side(folder / "learner", stack)
        self._doubts = False
        self.earlier: set[str] = set()  # the deals from before the command on trial

    def purchase(self, kind: KindName, **changes: Any) -> None:
        self._introduce()
        listings = [listing(kind, self._data, name) for name in LISTINGS]
        self._trade(listings, task(kind, self._data) | changes)

    def doubt(self) -> None:
        """The rest is not firm, and each sample stays open until it has been judged with it."""
        self._doubts = True
        self.purchase("columns")

    def explore(self) -> None:
        """A purchase that has to buy instalments before it can judge the listings."""
        self.purchase("columns", data=self._data / "curved.csv", explore=0.3, model="auto")

    def top_up(self, kind: KindName) -> None:
        """A second purchase, at a higher rung. A column listing has also grown by then."""
        self._introduce()
        listings = [listing(kind, self._data, name) for name in LISTINGS]
        wish = task(kind, self._data)
        grown = self._copied(listings, _EARLIER_ROWS) if kind == "columns" else listings
        self._trade(grown, wish | {"epsilon": 3}, on_trial=False)
        with Peer(self.learner.home) as learner:
            self.earlier = {deal.deal for deal in learner.ledger()}
        if kind == "columns":
            self._copied(listings, len(TIMES))
        self._trade(grown, wish | {"epsilon": 3.5, "value": 100_000, "min_gain": 0})

    def commission(self) -> None:
        """The seller's operator approves whatever waits, and the learner repeats its command."""
        self._introduce()
        shared = {"data": self._data / "keyed.csv", "id": "id", "epsilon": 5}
        offered = shared | {"name": "a", "columns": ["a", "b"], "commissions": 1, "price": 10}
        wish = task("columns", self._data) | shared | {"commission": 4.1}
        self._trade([offered], wish)

    def live(self) -> None:
        """The last rows come one by one. A call to a daemon is repeated until it is answered."""
        known = len(TIMES) - _TICKS
        files = [task("columns", self._data)]
        files += [listing("columns", self._data, name) | {"live": True} for name in LISTINGS]
        own, *sold = (np.loadtxt(f["data"], delimiter=",", skiprows=1, usecols=1) for f in files)
        wish, *listings = self._copied(files, known)
        terms = {"value": 10_000, "budget": BUDGET, "period": _PERIOD, "deadline": 10}
        wish["data"] = str(wish["data"])
        self._introduce(listen=_free_address(), learner=wish, live=terms)
        self.seller.job, self.learner.job = partial(_serve, listings), partial(_serve, [])
        self._arm()
        self.seller.serve()
        self.learner.serve()
        for row in range(known, len(TIMES)):
            tick = slice(row, row + 1)
            for name, values in zip(LISTINGS, sold, strict=True):
                self._call(self.seller, "append", name, TIMES[tick], values[tick])
            self._call(self.learner, "observe", TIMES[tick], own[tick])
        self.learner.stop()
        self.seller.revive()
        if self._trial.victim:  # it may have died in the winding up
            self.learner.serve()
            self.learner.stop()
        self.seller.stop()

    def _call(self, side: Side, method: str, *arguments: Any) -> None:
        for _ in range(3):
            if side is self.seller or self._trial.at_once:
                self.seller.revive()
            self.learner.revive()
            with suppress(UnreachableError), Peer(side.home) as peer, peer.daemon() as daemon:
                getattr(daemon, method)(*arguments)
                return
        promises.require(False, f"the {side.home.name} does not answer")

    def _introduce(self, **settings: Any) -> None:
        with (
            Peer.init(self.seller.home, name="seller", address=_free_address()) as seller,
            Peer.init(self.learner.home, name="learner", **settings) as learner,
        ):
            seller.trust(learner.card())
            learner.trust(seller.card())

    def _copied(self, tables: list[dict[str, Any]], rows: int) -> list[dict[str, Any]]:
        """The same settings, for copies of their files that end after so many rows."""
        copies = [table | {"data": self._folder / table["data"].name} for table in tables]
        self._folder.mkdir(exist_ok=True)
        for table, copy in zip(tables, copies, strict=True):
            lines = table["data"].read_text().splitlines(keepends=True)
            copy["data"].write_text("".join(lines[: 1 + rows]))
        return copies

    def _arm(self) -> None:
        if self._trial.victim:
            getattr(self, self._trial.victim).trip = self._trial.trip

    def _trade(
        self, listings: list[dict[str, Any]], wish: dict[str, Any], *, on_trial: bool = True
    ) -> None:
        seller, learner = self.seller, self.learner
        seller.job, learner.job = (
            partial(_serve, listings),
            partial(_buy, wish, self._doubts),
        )
        if on_trial:
            self._arm()
        seller.serve()
        self._buy_once(at_once=self._trial.at_once)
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
    "doubts": _Market.doubt,
    "instalments": _Market.explore,
    "commission": _Market.commission,
    "live": _Market.live,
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
        if trial.story == "commission":
            keys = np.arange(promises.commissioned_once(learner, seller))
        promises.nothing_lost(learner, market.learner.at_death)
        promises.nothing_lost(seller, market.seller.at_death)
        promises.drawn_once(seller, len(keys))
        promises.nobody_blamed(learner, seller)
        promises.ledgers_agree(learner, seller)
        promises.paid_once_and_held(learner, keys)
        deals = [deal for deal in learner.home.deals.all() if deal.id not in market.earlier]
        if trial.story == "live":
            promises.periods_finished(learner, deals, BUDGET, _TICKS)
        else:
            promises.purchase_finished(learner, deals, BUDGET)
    contracts = [deal.contract for deal in deals]
    return Outcome(
        any(side.at_death is not None for side in sides.values()),
        [f"{stage_of(d.contract, contracts[:at])} {d.state}" for at, d in enumerate(deals)],
        {role: side.steps for role, side in sides.items()},
    )


def _free_address() -> str:
    """Below the ports that the system hands out, or a caller could take it from a dead daemon."""
    while True:
        port = 20_000 + secrets.randbelow(10_000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return f"127.0.0.1:{port}"
