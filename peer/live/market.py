"""The step of a market that buys rows as they come: take in, trade, forecast and record.

The daemon takes a step for each batch of the learner's rows, and `peer update` takes one.

Invariants:
- one thread owns the state. Receivers and errands post their news to its queue;
- a period is stored before its contracts are signed, and they are in the ledger before any is sent;
- a tick is stored whole, with the rows that it read, before anyone hears of it;
- after a failure the market is dropped, and another is made from what was stored.
"""

import logging
import sched
import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue

import numpy as np

from peer.base import clock
from peer.base.errors import PeerError
from peer.data.marks import far_marks
from peer.data.series import Rows, check_rows, in_phase
from peer.home.deals import Deal
from peer.home.events import Opening
from peer.home.home import Home
from peer.home.settings import LearnerSettings, LiveSettings
from peer.learner import history
from peer.live import pay
from peer.live.forecasting import LiveForecaster
from peer.live.receiver import Intake, Receiver
from peer.live.state import OwnSeries, Pace, Period, Progress, Recent, Setup, State
from peer.live.store import Store
from peer.protocol.cards import Card
from peer.protocol.scopes import Scope
from peer.transport.client import Link
from peer.v1 import live_pb2 as pb
from peer.v1 import market_pb2

log = logging.getLogger("peer")

RETRY_SECONDS = 60

# Talks to sellers in another thread, and returns what the loop is then to sign.
Renewal = Callable[[], Callable[[], None]]


class StoppedError(PeerError):
    def __init__(self) -> None:
        super().__init__("the daemon is stopping; try again")


@dataclass(frozen=True)
class Tick:
    """A time at which forecasts are made."""

    time: int
    rows: Rows  # of the learner's, that are to be taken in with it
    is_timely: bool = True  # or else it is of a backlog


def afresh(
    home: Home, store: Store, before: State | None, own: OwnSeries, model: str, newest: int
) -> State:
    """The state of a market whose task is new, with no rows yet. Any earlier period is settled."""
    if before and before[0].period:
        pay.end_period(home, store, *before)
    numbers = (each.number for each in history.periods(home) if (each.model or "") == model)
    lag = clock.now() - newest
    pace = before[1].pace if before else Pace(lag, lag)
    progress = Progress(newest, pace, Recent.none(len(own.names)), [])
    return Setup(own, periods=max(numbers, default=0), model=model), progress


class Market(ABC):
    """Use it under `pay.lock`. With `once`, a step fetches what is published, and no more."""

    setup: Setup
    progress: Progress
    forecaster: LiveForecaster

    def __init__(
        self,
        home: Home,
        store: Store,
        task: LearnerSettings,
        terms: LiveSettings,
        *,
        once: bool = False,
    ) -> None:
        self.home, self.store, self.task, self.terms = home, store, task, terms
        self.receivers: dict[str, Receiver] = {}
        self.on_tick: Callable[[], object] = lambda: None
        self.is_sound = True  # or else a failure may have left a change half made
        self._once = once
        self._queue = SimpleQueue[Callable[[], object]]()
        self._alarms = sched.scheduler()
        self._stopped = threading.Event()
        self._ticked_at = time.monotonic()
        self._errand: threading.Thread | None = None
        self._links: list[Link] = []  # of the errand
        self._errand_at = self._pause = 0.0  # when the next is due, and the wait after a failure
        self._complaint = ""  # why this period's last renewal failed
        self._unanswered: set[str] = set()  # deals whose sellers did not take their settlements

    # What a kind of market decides

    @abstractmethod
    def _ticks(self, rows: Rows, *, from_file: bool) -> Iterator[Tick]:
        """The ticks among these rows. It takes in the other rows as it goes."""

    @abstractmethod
    def _find_period(self, tick: Tick) -> None:
        """Turn to the period that a tick belongs in."""

    @abstractmethod
    def _forecast(self, tick: Tick, opened: float) -> pb.Tick:
        """Forecast from what has come since the tick was opened."""

    @property
    @abstractmethod
    def _needs_renewal(self) -> bool: ...

    @abstractmethod
    def _renewal(self) -> Renewal: ...

    def _after_tick(self, tick: Tick) -> None:  # noqa: B027
        """The tick has been stored."""

    @property
    def is_outdated(self) -> bool:
        """Whether it should be made again, from settings or a model that have changed."""
        return False

    # The loop's side

    def step(self, rows: Rows, *, from_file: bool = False) -> int:
        """Take in the learner's rows, sorted by time. Return how many ticks they made."""
        rows, count = self._checked(rows), 0  # rows that are refused change nothing
        self.is_sound = False
        for tick in self._ticks(rows, from_file=from_file):
            self._find_period(tick)
            opened = self._ticked_at = time.monotonic()
            self.wait(partial(self._is_ready, tick.time), opened + self.terms.deadline)
            with self.store.transaction():
                self.store.save_tick(self.setup.model, self._forecast(tick, opened))
                self.save()
            self._after_tick(tick)
            self.on_tick()
            count += 1
        self.is_sound = True
        return count

    def wait(self, until: Callable[[], object], deadline: float) -> None:
        """Act on the news that comes, until something holds or a monotonic time has come."""
        while not self._stopped.is_set():
            for _ in range(self._queue.qsize()):
                self._queue.get()()
            alarm_in = self._alarms.run(blocking=False)
            self._tend()
            if until() or (left := deadline - time.monotonic()) <= 0:
                return
            try:
                news = self._queue.get(timeout=min(left, alarm_in or 1, 1))
            except Empty:
                continue
            news()
        self.save()  # the rows that have come are owed for
        raise StoppedError

    def tidy(self) -> None:
        """Between steps. Rows that came with no tick are owed for even if none ever follows."""
        if any(each.intake.has_unsaved for each in self.receivers.values()):
            self.save()
        is_idle = time.monotonic() - self._ticked_at > pay.STALLED_SECONDS
        if is_idle and pay.is_stalled(self.setup):
            self._end_period()

    def save(self, *, with_setup: bool = False) -> None:
        """Counts are stored together with the rows that they count, and the levels of those."""
        listings = self.setup.listings
        with self.store.transaction():
            for key, receiver in self.receivers.items():
                receiver.intake.save()
                with_setup |= listings[key] is not receiver.intake.sold
                listings[key] = receiver.intake.sold
            self.store.save(self.setup.model, self.progress, self.setup if with_setup else None)

    def close(self) -> None:
        """Store nothing more, and leave no thread running."""
        self.stop()
        threads = [*self.receivers.values(), self._errand]
        self._stop_receivers()
        for link in self._links:
            link.close()
        for thread in filter(None, threads):
            thread.join()

    # Any thread's side

    def post(self, news: Callable[[], object]) -> None:
        self._queue.put(news)

    def stop(self) -> None:
        self._stopped.set()
        self.post(lambda: None)

    # Rows and periods

    def _checked(self, rows: Rows) -> Rows:
        """With NaN for each customary mark for no value, such as -999, far outside the history."""
        own, newest = self.setup.own, self.progress.time
        times, kept = in_phase(rows[0], own.step, newest)
        values = rows[1][kept]
        check_rows((times, values), newest, own.step * (1 + self.forecaster.aheads[-1]))
        low, high = np.array(own.extremes)
        if (marked := far_marks(values, low, high, self.task)).any():
            log.warning(
                "%d value(s) such as -999 were taken for empty cells; if they are true, add "
                '"none" to `missing`',
                marked.sum(),
            )
        return times, np.where(marked, np.nan, values)

    def _is_ready(self, tick: int) -> bool:
        intakes = [each.intake for each in self.receivers.values()]
        if self._once:
            return not (self._errand or self._needs_renewal) and all(i.has_ended for i in intakes)
        is_negotiating = self._needs_renewal and not self._complaint
        return not is_negotiating and not any(intake.is_awaited(tick) for intake in intakes)

    def _is_past(self, tick: int) -> bool:
        period = self.setup.period
        return period is None or 2 * (tick - period.through) >= self.setup.own.step

    def _begin_period(self, after: int, through: int, value: float, budget: float) -> None:
        setup = self.setup
        setup.periods += 1
        name = f"{setup.model or 'live'}-{setup.periods}-{secrets.token_hex(2)}"
        setup.period = Period(name, setup.periods, after, through, clock.now(), value, budget)
        self.save(with_setup=True)
        self._errand_at, self._complaint = 0, ""

    def _end_period(self) -> None:
        if self.setup.period:
            self.save()
            self._stop_receivers()
            pay.end_period(self.home, self.store, self.setup, self.progress)
            self.save(with_setup=True)
            self._errand_at = 0

    def _was_ended(self) -> bool:
        """Whether the period was settled by a run that was cut short before it could say so."""
        return bool(self.setup.period and history.is_period_over(self.home, self.setup.period.id))

    def _sign(
        self, key: str, contract: market_pb2.Contract, new: float | None = None
    ) -> Deal | None:
        """None if a purchase, or another model's update, has taken any of its rows meanwhile."""
        assert self.setup.period is not None
        sold, opening = self.setup.listings[key], Opening("learner", self.setup.period.id, new=new)
        with self.home.ledger.transaction():
            if pay.taken(self.home, sold) & Scope.of(contract.offer).spans:
                return None
            return self.home.deals.propose(sold.seller, contract, opening)

    def _receive(self, key: str, deal: Deal) -> None:
        sold, usage = self.setup.listings[key], self.progress.contracts[key]
        intake = Intake(self.store, self.setup.own, sold, deal, usage, self.progress.time)
        receiver = Receiver(self.home, intake, self.post, self.task.timeout, once=self._once)
        self.receivers[key] = receiver
        receiver.start()

    def _stop_receivers(self) -> None:
        while self.receivers:
            self.receivers.popitem()[1].stop()

    # Errands: dealings with sellers, one at a time, in a thread so that no forecast waits for them

    def _tend(self) -> None:
        """Start an errand, if one is due."""
        is_urgent = self._needs_renewal and not self._complaint
        if self._errand is None and (is_urgent or time.monotonic() >= self._errand_at):
            renewal = self._renewal() if self._needs_renewal else None
            in_use = {each.intake.deal.id for each in self.receivers.values()}
            self._errand_at = time.monotonic() + RETRY_SECONDS
            self._errand = threading.Thread(
                target=self._run_errand, args=(renewal, in_use), daemon=True
            )
            self._errand.start()

    def _run_errand(self, renewal: Renewal | None, in_use: set[str]) -> None:
        close, failure = partial(pay.close_past_deals, self.home, self.store), None
        try:
            # An overdue debt would block an offer, but a seller that has gone must delay none.
            absent = set(close(in_use | self._unanswered))
            if renewal:
                self.post(renewal())
            self._unanswered = absent | set(close(in_use | absent) if self._unanswered else ())
        except Exception as error:
            self._unanswered, failure = set(), error
        self.post(partial(self._end_errand, failure))

    def _end_errand(self, failure: Exception | None) -> None:
        for link in self._links:
            link.close()
        self._errand, self._links = None, []
        if failure is None:
            return
        if self._once:
            raise failure
        self._pause = min(2 * self._pause, RETRY_SECONDS) if self._complaint else 1
        self._errand_at = time.monotonic() + self._pause
        if self._complaint != repr(failure):
            trace = None if isinstance(failure, PeerError) else failure
            log.error("this period has no sellers yet: %s", failure, exc_info=trace)
        self._complaint = repr(failure)

    def _dial(self, card: Card) -> Link:
        """For an errand, which closing the market cuts short."""
        link = self.home.dial(card, self.task.timeout)
        self._links.append(link)
        if self._stopped.is_set():
            link.close()
        return link
