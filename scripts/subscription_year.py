"""A year of daily updates from three seller processes, with what goes wrong in a year.

    python -m scripts.subscription_year [--days 365] [--every 1] [--kills NUMBER]

`calm` and `drifting` have live listings, and `nightly` publishes each night. Nothing troubles
`calm`. `drifting` leaves its levels and has an outage. `nightly` is down over a month's end, is
late, and raises its price. Cron misses some days. At the first three turns of a month and on the
days after them, the learner and the troubled sellers are killed at each step that they have not yet
died at, and the update is run again. It prints its figures, and fails if one is out of bounds.
"""

import argparse
import logging
import multiprocessing
import os
import resource
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from peer import Peer
from peer.base import clock
from peer.base.files import waiting_for
from peer.data.export import write_table
from peer.protocol.offers import outline
from tests.faults.tripwires import Tripwires
from tests.support import command, edit_settings, free_port

SELLERS = ("calm", "drifting", "nightly")
HISTORY_DAYS, FIRST_DAY = 180, np.datetime64("2023-01-15T00")
PRICE, TIMED_DAYS, KILLED_MONTHS = 30, 5, 3
TASK = {"name": "load", "target": "y", "horizons": [24], "own_lags": [1], "lags": [1]}
TASK |= {"model": "linear", "value": 200_000, "budget": 6000, "epsilon": 4.1}
PATIENCE_SECONDS = 120


class Ratchet(Tripwires):
    """While the file `armed` holds a word, dies at any step that `deaths` lacks under that word."""

    def __init__(self, home: Path, role: str) -> None:
        self._home, self._role = home, role
        super().__init__(None)

    def _pass(self, step: str) -> None:
        with waiting_for(armed := self._home.parent / "armed"):
            if when := armed.read_text():
                line, deaths = f"{self._role}, {when}, {step}\n", self._home.parent / "deaths"
                if line not in deaths.read_text():
                    with deaths.open("a") as file:
                        file.write(line)
                    self._home.with_suffix(".died").touch()
                    os.kill(os.getpid(), signal.SIGKILL)


def serve(home: Path, parent: Connection) -> None:
    logging.getLogger("peer").setLevel(logging.ERROR)
    if home.name != "calm":
        Ratchet(home, "seller")
    with Peer(home) as peer, peer.serve():
        parent.send("serving")
        parent.recv()


def update(home: Path, parent: Connection) -> None:
    logging.getLogger("peer").setLevel(logging.ERROR)
    Ratchet(home, "learner")
    with Peer(home) as peer:
        parent.send([gap.seller for gap in peer.update(purchase="load").gaps])


class Child:
    def __init__(self, job: Callable[[Path, Connection], None], home: Path) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["peer.seller.shelf", "peer.kinds.columns.model", "asyncio"])
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=job, args=(home, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.said = None  # if it was killed first
        assert self._pipe.poll(PATIENCE_SECONDS), f"{home.name} hangs"
        with suppress(EOFError):
            self.said = self._pipe.recv()

    def kill(self) -> None:
        self.process.kill()
        self.process.join()


@dataclass
class Day:
    forecasts: dict[str, Any]
    gaps: dict[str, str]
    expected: dict[str, str]
    notes: list[str]
    cpu: float
    wall: float


@dataclass
class Year:
    folder: Path
    length: int
    kills: int
    stack: ExitStack
    days: dict[int, Day] = field(default_factory=dict)
    daemons: dict[str, Child] = field(default_factory=dict)
    commands: list[float] = field(default_factory=list)  # the CPU seconds of `peer update`

    def __post_init__(self) -> None:
        rng, hours = np.random.default_rng(0), 24 * (HISTORY_DAYS + self.length + 1)
        self.times = FIRST_DAY + np.arange(hours) - 24 * HISTORY_DAYS
        self.sold = dict(zip(SELLERS, rng.normal(size=(3, hours)).round(3), strict=True))
        self.sold["drifting"][24 * (HISTORY_DAYS + self.length // 10) :] += 6
        self.y = (np.roll(sum(self.sold.values()), 24) + 0.5 * rng.normal(size=hours)).round(3)
        self.me = self.stack.enter_context(Peer.init(self.folder / "desk", name="desk"))
        self.sellers: dict[str, Peer] = {}
        self.fed = dict.fromkeys(SELLERS, 0)
        for name in ("armed", "deaths"):
            (self.folder / name).touch()
        self.stack.callback(lambda: [each.kill() for each in self.daemons.values()])

    def begin(self) -> None:
        for name in SELLERS:
            home, address = self.folder / name, f"127.0.0.1:{free_port()}"
            seller = self.stack.enter_context(Peer.init(home, name=name, address=address))
            terms = {"columns": ["x"], "epsilon": 4.1, "price": PRICE, "live": name != "nightly"}
            seller.publish(name="x", data=self._write(name, "x", self.sold[name], 0), **terms)
            seller.trust(self.me.card())
            self.me.trust(seller.card())
            self.sellers[name] = seller
        self._revive()
        self.me.buy(data=self._write("own", "y", self.y, 0), **TASK)
        self.first_size = self.size()

    def size(self) -> int:
        """Of the learner's home at rest, once SQLite has folded its logs into its files."""
        self.me.close()
        size = sum(path.stat().st_size for path in self.me.home.path.rglob("*") if path.is_file())
        self.me = self.stack.enter_context(Peer(self.me.home.path))
        return size

    def troubles(self, day: int) -> dict[str, str]:
        """The gaps that the day should have. Day 18 is the first of February."""
        found = {"nightly": "unreachable"} if 16 <= day <= 22 else {}
        found |= {"nightly": "late"} if day % 50 == 31 else {}
        return found | ({"drifting": "unreachable"} if day % 100 in (31, 32, 33) else {})

    def play(self, day: int, *, is_turn: bool, is_timed: bool) -> None:
        expected = self.troubles(day)
        down = {name for name, cause in expected.items() if cause == "unreachable"}
        for name in down & self.daemons.keys():
            self.daemons.pop(name).kill()
        self._revive(down)
        for name in set(SELLERS) - expected.keys():
            self._feed(name, day)
        self._write("own", "y", self.y, day)
        if self.kills and (is_turn or self._follows_turn) and day < 31 * KILLED_MONTHS:
            self._kill_at_each_step("a turn" if is_turn else "a usual day", down)
        self._follows_turn = is_turn
        if is_timed:
            self._run_command(3 if expected else 0)
        cpu, wall = time.process_time(), time.perf_counter()
        with Peer(self.me.home.path) as fresh:  # as from cron, with nothing in memory
            made = fresh.update(purchase="load")
        cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
        gaps = {gap.seller: gap.cause for gap in made.gaps}
        self.days[day] = Day(made, gaps, expected, made.notes, cpu, wall)

    _follows_turn = False

    def _kill_at_each_step(self, when: str, down: set[str]) -> None:
        while len(self.deaths) < self.kills:
            before = len(self.deaths)
            self._arm(when)
            child = Child(update, self.me.home.path)
            child.process.join()
            self._arm("")
            assert child.process.exitcode in (0, -signal.SIGKILL), "an update failed by itself"
            self._revive(down)
            if len(self.deaths) == before:
                return

    def _arm(self, when: str) -> None:
        """Under the lock, since a seller may still be at work on a dead learner's call."""
        with waiting_for(armed := self.folder / "armed"):
            armed.write_text(when)

    def _run_command(self, status: int) -> None:
        def used() -> float:
            return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

        before, output = used(), self.folder / "tomorrow.csv"
        done = command("update", "--home", self.me.home.path, "--purchase", "load", "-o", output)
        assert done.returncode == status, done.stderr
        self.commands.append(used() - before)

    @property
    def deaths(self) -> list[str]:
        return (self.folder / "deaths").read_text().splitlines()

    def _revive(self, but: frozenset[str] | set[str] = frozenset()) -> None:
        for name in set(SELLERS) - but:
            if (mark := self.folder / f"{name}.died").exists():
                self.daemons.pop(name).process.join()  # it looks alive until it is reaped
                mark.unlink()
            if name not in self.daemons:
                self.daemons[name] = Child(serve, self.folder / name)

    def _feed(self, name: str, day: int) -> None:
        if name == "nightly":
            self._write(name, "x", self.sold[name], day)
            self.sellers[name].publish(name="x")
            return
        rows = slice(24 * (HISTORY_DAYS + self.fed[name]), 24 * (HISTORY_DAYS + day))
        with self.sellers[name].daemon() as daemon:
            daemon.append("x", self.times[rows], self.sold[name][rows])
        self.fed[name] = day

    def _write(self, name: str, column: str, values: Any, day: int) -> Path:
        rows, path = slice(24 * (HISTORY_DAYS + day)), self.folder / f"{name}.csv"
        write_table({"time": self.times[rows], column: values[rows]}, path)
        return path


def run(folder: Path, length: int, every: int, kills: int, *, timed: bool) -> dict[str, bool]:
    """Each finding, and whether it is within its bound."""
    played = [day for day in range(1, length + 1, every) if day % 90 not in (60, 61, 62)]
    ends = played[1 : 1 + TIMED_DAYS] + played[-TIMED_DAYS:] if timed else []
    with ExitStack() as stack:
        year, month = Year(folder, length, kills, stack), None
        year.begin()
        for day in played:
            if day == played[len(played) // 2]:
                edit_settings(year.sellers["nightly"], f"price = {PRICE}", f"price = {3 * PRICE}")
            before, month = month, (FIRST_DAY + 24 * day - 1).astype("M8[M]")
            year.play(day, is_turn=before not in (None, month), is_timed=day in ends)
        found = _of_forecasts(year)
        left_open = year.me.settle(give_up=True)
        return found | _of_money(year, left_open) | (_of_time(year) if timed else {})


def _of_forecasts(year: Year) -> dict[str, bool]:
    days, whole = year.days, year.me.predict(purchase="load")
    tomorrow = {day: year.times[24 * (HISTORY_DAYS + day) :][:24] for day in days}
    whole_days = sum(np.array_equal(days[d].forecasts["time"], tomorrow[d]) for d in days)
    troubled = [day for day in days.values() if day.expected]
    worst = max(
        np.abs(
            whole["forecast"][np.isin(whole["time"], tomorrow[d])] - day.forecasts["forecast"]
        ).max()
        for d, day in days.items()
        if not day.gaps
    )
    wrong = {d: day.gaps for d, day in days.items() if day.gaps != day.expected}
    holding = year.me.home.holdings.of(year.sellers["drifting"].card().id, "x")
    levels = len(outline(holding.listing).later_levels) if holding else 0
    rises = [note for day in days.values() for note in day.notes if "has risen" in note]
    (status,) = year.me.status().subscriptions
    by_role = {
        role: sum(line.startswith(role) for line in year.deaths) for role in ("learner", "seller")
    }
    return {
        f"{whole_days} of {len(days)} updates forecast all of the next day": whole_days
        == len(days),
        f"{len(troubled)} days had gaps; days whose report was wrong: {wrong}": not wrong,
        f"on the other days, forecasts differ from `predict` by at most {worst:.1e}": worst < 1e-9,
        f"kills, each at another step: {by_role}": len(year.deaths) > 0 or not year.kills,
        f"new sets of levels: {levels}": levels > 0 or year.length < 365,
        f"rises in price: {rises}": len(rises) == 1,
        status.headline: status.loss is not None,
    }


def _of_money(year: Year, left_open: dict[str, str]) -> dict[str, bool]:
    me, last = year.me, max(year.days)

    def view(peers: Any) -> set[tuple[Any, ...]]:
        deals = (deal for peer in peers for deal in peer.ledger() if deal.state != "lapsed")
        return {(deal.deal, deal.state, deal.amount, deal.countersigned) for deal in deals}

    agree = view([me]) == view(year.sellers.values()) and not left_open
    in_debt = any(s.home.deals.bad_debts(me.card().id, clock.now()) for s in year.sellers.values())
    deals = {name: me.home.deals.all(peer=s.card().id) for name, s in year.sellers.items()}
    periods = {name: [d for d in deals[name] if d.is_live and d.was_delivered] for name in SELLERS}
    counts = {name: len(each) for name, each in periods.items()}
    paid_for = {name: sum(d.settlement.ticks for d in each) for name, each in periods.items()}
    held = {record.seller: record.rows - 24 * HISTORY_DAYS for record in me.holdings()}
    # The history was bought at once, so its price for a row is that of buying these at once.
    rate = sum(d.owed for d in deals["calm"] if not d.is_live) / (24 * HISTORY_DAYS)
    paid = sum(deal.owed for deal in periods["calm"])
    ratio, over = paid / (rate * paid_for["calm"]), paid / (100 * PRICE * last / 30)
    grown = (year.size() - year.first_size) / 1e6
    return {
        "the ledgers agree, and no seller has a bad debt": agree and not in_debt,
        f"rows paid for: {paid_for}": paid_for == held == dict.fromkeys(SELLERS, 24 * last),
        f"deals: {counts}": counts["calm"] <= 13,
        f"calm was paid {ratio:.4f} times the price at once, {over:.4f} times its least": (
            abs(ratio - 1) < 0.01
        ),
        f"the learner's home grew by {grown:.2f} MB": grown < 5,
    }


def _of_time(year: Year) -> dict[str, bool]:
    days = list(year.days.values())
    early, late = days[1 + TIMED_DAYS :][:9], days[:-TIMED_DAYS][-9:]
    first, last = map(statistics.median, (year.commands[:TIMED_DAYS], year.commands[TIMED_DAYS:]))
    found = {
        f"`peer update` took {first:.2f} s of CPU at first, {last:.2f} s at last": last
        <= 1.2 * first
    }
    for key in ("cpu", "wall"):
        first, last = (
            statistics.median(getattr(day, key) for day in some) for some in (early, late)
        )
        very = getattr(days[0], key)
        times = f"{very:.3f} s on day 1, then {first:.3f} s, at last {last:.3f} s"
        found[f"`Peer.update()`, {key}: {times}"] = key == "wall" or last <= 1.2 * very
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--days", type=int, default=365)
    parser.add_argument("--every", type=int, default=1, help="days from one update to the next")
    parser.add_argument("--kills", type=int, default=10**6, help="the most")
    parser.add_argument("--keep", type=Path, help="a new folder to leave the homes in")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = given.keep or Path(scratch)
        folder.mkdir(exist_ok=not given.keep)
        found = run(folder, given.days, given.every, given.kills, timed=given.every == 1)
    for finding, holds in found.items():
        print("ok    " if holds else "FAILS ", finding)
    sys.exit(not all(found.values()))


if __name__ == "__main__":
    main()
