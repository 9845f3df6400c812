"""A running live market's state, and its moves from one period to the next.

Invariants:
- a period's contracts are stored before any is sent, and its debts are recorded once;
- a change that fails is undone, by going back to what is stored.
"""

import logging
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from peer.base import clock, limits
from peer.base.errors import InputError, PeerError
from peer.home.events import Opening
from peer.home.home import Home
from peer.kinds.columns.model import read_own
from peer.learner import history
from peer.live.forecast import models
from peer.live.forecast.forecaster import Forecaster
from peer.live.forecast.pace import Pace
from peer.live.forecast.state import Contract, Now, Period, Plan
from peer.live.market import holdings, pay
from peer.live.market.renewal import Terms
from peer.live.market.store import Store
from peer.live.market.subscription import Row, Subscription
from peer.protocol.scopes import Scope
from peer.v1 import live_pb2 as pb
from peer.valuation.columns.codes import Cells

log = logging.getLogger("peer")

_LONGEST_PERIOD = limits.MAX_PERIOD_DAYS * 86_400 * limits.MICROS_PER_SECOND


class Periods:
    """Use it only within `changing()`."""

    def __init__(self, home: Home, store: Store) -> None:
        settings = home.settings
        assert settings.learner is not None
        assert settings.live is not None
        self.home, self.store = home, store
        self.task, self.terms = settings.learner, settings.live
        self.streams: dict[str, Subscription] = {}
        self.stopped = threading.Event()
        self.turned = threading.Event()  # set whenever a period ends or begins
        self.has_failed_to_renew = False
        self.ticked_at = self.subscribed_at = time.monotonic()
        self._changed = threading.Condition()
        self._open_tick: int | None = None
        self._is_sound = False
        holdings.adopt_release_1(home)

    @property
    def plan(self) -> Plan:
        return self.forecaster.plan

    @property
    def now(self) -> Now:
        return self.forecaster.now

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self._changed:
            if not self._is_sound and not self.stopped.is_set():
                self._load()
                self._is_sound = True
            self._check_usable()
            try:
                yield
            except Exception:
                self._is_sound = False
                raise
            finally:
                self._wake()

    def stop(self) -> None:
        with self._changed:
            self.stopped.set()
            self.turned.set()
            if self._is_sound:
                with suppress(PeerError):  # a restart fetches the last rows again
                    self.save()
            streams = list(self.streams.values())
            self._stop_streams()
            self._wake()
        for stream in streams:
            stream.thread.join()

    def save(self, *, tick: pb.Tick | None = None, own: Sequence[Row] = ()) -> None:
        """Counts are stored together with the rows that they count."""
        counted = [row for stream in self.streams.values() for row in stream.unsaved]
        self.store.save(self.now, tick=tick, own=own, counted=counted)
        for stream in self.streams.values():
            stream.unsaved.clear()

    def save_arrivals(self) -> None:
        """Rows that came with no tick are owed for even if the daemon never runs again."""
        if any(stream.unsaved for stream in self.streams.values()):
            self.save()

    def note_failed_renewal(self) -> None:
        with self._changed:
            self.has_failed_to_renew = True
            self._wake()

    def await_sellers(self, tick: int, deadline: float) -> None:
        """Wait for the period's contracts and their rows. Other threads may act meanwhile."""
        self._open_tick = tick
        self._changed.wait_for(lambda: self._is_ready(tick), deadline - time.monotonic())
        self._open_tick = None
        self._check_usable()

    def ends_at(self, tick: int) -> bool:
        period = self.plan.period
        return period is not None and 2 * (period.through - tick) < self.plan.own.step

    def turn(self, after: int | None) -> None:
        """End the period under way, if any, and begin one after this time, if any."""
        plan, step = self.plan, self.plan.own.step
        if plan.period:
            for key, stream in self.streams.items():
                for row in stream.take(None):
                    self.forecaster.receive(key, *row)
            self.save()
            self._stop_streams()
            pay.end_period(self.home, self.store, self.forecaster)
        if after is not None:
            self._refresh_terms()
            plan.periods += 1
            plan.period = Period(
                id=f"live-{plan.periods}-{secrets.token_hex(2)}",
                number=plan.periods,
                after=after,
                through=after + min(self.terms.period, max(1, _LONGEST_PERIOD // step)) * step,
                began_at=clock.now(),
                value=self.terms.value,
                budget=self.terms.budget,
            )
        self.store.save(self.now, plan=plan)
        self.has_failed_to_renew = False
        self.turned.set()

    def sign(self, terms: Terms) -> None:
        plan, now = terms.plan, self.now
        assert plan.period is not None
        self.forecaster = Forecaster(plan, now, self.terms)
        plan.moments = self.forecaster.whole_moments()  # with the ticks that passed meanwhile
        with self.home.ledger.transaction():
            for key, (seller, contract) in terms.contracts.items():
                taken = holdings.taken(self.home, seller, plan.supplies[key].as_listed)
                if taken & Scope.of(contract.offer).spans:  # a purchase has run meanwhile
                    continue
                deal = self.home.deals.propose(seller, contract, Opening("learner", plan.period.id))
                after = contract.offer.live.after
                now.contracts[key] = Contract(deal.id, cursor=after, late_through=after)
        for key, signal in terms.bought.items():
            oldest = now.time - self.forecaster.memory - plan.supplies[key].step
            read = (signal.times >= oldest) & (signal.times <= plan.period.through)
            times, columns = signal.times[read], signal.values[read].T
            now.bought[key] = [models.track_of(times, values) for values in columns]
        self.forecaster.focus()
        self.store.save(now, plan=plan)
        self._subscribe()
        log.info("period %d has %d contract(s)", plan.period.number, len(now.contracts))

    def _load(self) -> None:
        stored = self.store.load()
        self._stop_streams()
        if stored and stored[0].own.task != models.task_of(self.task):
            log.warning("[learner] has changed, so the live models start afresh")
            if stored[0].period:
                pay.end_period(self.home, self.store, Forecaster(*stored, self.terms))
            self.store.forget_rows()
            stored = None
        plan, now = stored or models.start(self.task, self.terms, *read_own(self.task))
        is_restart = not hasattr(self, "forecaster")
        self.forecaster = Forecaster(plan, now, self.terms)
        if now.pace is None:
            began = plan.period
            lag = began.began_at - began.after if began else clock.now() - now.time
            now.pace = Pace(lag, lag)
        if stored is None:
            plan.periods = last.number if (last := history.last_period(self.home)) else 0
            first = pb.Tick(time=now.time, forecasts=self.forecaster.forecast(now.time, ()))
            self.store.save(now, plan=plan, tick=first)
            # After an old file, only the first tick can tell when the period starts.
            if clock.now() - now.time < 2 * plan.own.step:
                self.turn(now.time)
        elif plan.period and (
            self.ends_at(now.time)
            or history.is_period_over(self.home, plan.period.id)
            or (is_restart and plan.rounds is None)
        ):
            self.turn(None)  # the next tick tells whether there has been an outage
        self._subscribe()

    def _refresh_terms(self) -> None:
        """Follow peer.toml from period to period. While it is broken or differs, buy nothing."""
        try:
            settings = self.home.settings
        except InputError:
            settings = None
        task = settings.learner if settings else None
        if settings and settings.live and task and models.task_of(task) == self.plan.own.task:
            self.task, self.terms = task, settings.live
        else:
            log.error("peer.toml no longer has this live market, so nothing is bought; restart")
            self.terms = self.terms.model_copy(update={"value": 0, "budget": 0})
        self.forecaster.settings = self.terms

    def _subscribe(self) -> None:
        self.subscribed_at = time.monotonic()
        for key, contract in self.now.contracts.items():
            supply = self.plan.supplies[key]
            counted = self.store.rows(contract.deal, len(supply.columns))
            is_unread = counted.times > self.now.time - supply.behind
            unread = Cells(counted.times[is_unread], counted.codes[is_unread])
            self.streams[key] = Subscription(
                self.home, supply, contract, unread, self.task.timeout, self._changed, self._wake
            )

    def _stop_streams(self) -> None:
        for stream in self.streams.values():
            stream.stop()
        self.streams = {}

    def _is_ready(self, tick: int) -> bool:
        if self.stopped.is_set() or not self._is_sound:
            return True
        is_open = self.plan.period is not None and self.plan.rounds is None
        is_negotiating = is_open and not self.has_failed_to_renew
        return not (is_negotiating or any(s.is_awaited(tick) for s in self.streams.values()))

    def _wake(self) -> None:
        if self._open_tick is not None and self._is_ready(self._open_tick):
            self._changed.notify_all()

    def _check_usable(self) -> None:
        if self.stopped.is_set() or not self._is_sound:
            raise PeerError("the daemon is stopping, or could not store its state; try again")
