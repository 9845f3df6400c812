"""A running live market's state, and its moves from one period to the next.

Invariants:
- a period's contracts are stored before any is sent, and its debts are recorded once;
- a change that fails is undone, by going back to what is stored.
"""

import logging
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from peer.base import clock, limits
from peer.base.errors import InputError, PeerError
from peer.home.events import Opening
from peer.home.home import Home
from peer.kinds.columns.arrivals import Rows
from peer.learner import history
from peer.live.forecast import models
from peer.live.forecast.forecaster import LiveForecaster
from peer.live.forecast.state import Now, Period, Setup, Tab
from peer.live.market import holdings, pay
from peer.live.market.fitting import Fitter, Refit
from peer.live.market.receiver import Receiver
from peer.live.market.renewal import Renewed
from peer.live.market.starting import Starter
from peer.live.market.store import Store
from peer.live.market.timetable import Timetable
from peer.protocol.scopes import Scope
from peer.v1 import live_pb2 as pb

log = logging.getLogger("peer")

_LONGEST_PERIOD = limits.MAX_PERIOD_DAYS * 86_400 * limits.MICROS_PER_SECOND


class Periods:
    """Use it only within `changing()`."""

    forecaster: LiveForecaster  # from the first `changing()` on

    def __init__(self, home: Home, store: Store) -> None:
        settings = home.settings
        assert settings.learner is not None
        assert settings.live is not None
        self.home, self.store, self.fitter = home, store, Fitter(store)
        self.task, self.terms = settings.learner, settings.live
        self.streams: dict[str, Receiver] = {}
        self.stopped = threading.Event()
        self.turned = threading.Event()  # set whenever a period ends or begins
        self.has_failed_to_renew = False
        self.ticked_at = self._subscribed_at = time.monotonic()
        self._changed = threading.Condition()
        self._open_tick: int | None = None
        self._is_sound = False
        holdings.adopt_release_1(home)

    @property
    def setup(self) -> Setup:
        return self.forecaster.setup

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

    def save(self, *, tick: pb.Tick | None = None, own: Rows | None = None) -> None:
        """Counts are stored together with the rows that they count, and the levels of those."""
        setup, streams = self.setup, self.streams
        grown = {key: s.sold for key, s in streams.items() if s.sold is not setup.listings[key]}
        setup.listings |= grown
        counted = [row for stream in streams.values() for row in stream.unsaved]
        self.store.save(
            self.now, setup=setup if grown else None, tick=tick, own=own, counted=counted
        )
        for stream in streams.values():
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

    def await_last_rows(self) -> None:
        """After a restart or a slow negotiation, rows that sellers count may be on their way."""
        if self.setup.period and self.streams:
            self.await_sellers(self.setup.period.through, self._subscribed_at + self.terms.deadline)

    def ends_at(self, tick: int) -> bool:
        period = self.setup.period
        return period is not None and 2 * (period.through - tick) < self.setup.own.step

    def turn(self, after: int | None) -> None:
        """End the period under way, if any, and begin one after this time, if any."""
        setup = self.setup
        if setup.period:
            for key, stream in self.streams.items():
                self.forecaster.receive(key, *stream.take(None)[1])
            self.forecaster.mark_trace()
            self.save()
            self._stop_streams()
            pay.end_period(self.home, self.store, setup, self.now)
        if after is not None:
            self._refresh_terms()
            ticks = min(self.terms.period, max(1, _LONGEST_PERIOD // setup.own.step))
            while ticks > 1 and setup.own.shift(after, ticks) - after > _LONGEST_PERIOD:
                ticks -= 1
            setup.periods += 1
            setup.period = Period(
                id=f"live-{setup.periods}-{secrets.token_hex(2)}",
                number=setup.periods,
                after=after,
                through=setup.own.shift(after, ticks),
                began_at=clock.now(),
                value=self.terms.value,
                budget=self.terms.budget,
            )
        self.store.save(self.now, setup=setup)
        self.has_failed_to_renew = False
        self.turned.set()

    def sign(self, renewed: Renewed, refit: Refit | None) -> None:
        setup, now = renewed.setup, self.now
        assert setup.period is not None
        if refit:
            refit.apply(now)
        fitted = refit.models if refit else self.forecaster.models
        self.forecaster = LiveForecaster(setup, now, fitted, self.terms)
        with self.home.ledger.transaction():
            for key, contract in renewed.contracts.items():
                sold, after = setup.listings[key], contract.offer.live.after
                if holdings.taken(self.home, sold) & Scope.of(contract.offer).spans:
                    continue  # a purchase has run meanwhile
                opening = Opening("learner", setup.period.id)
                deal = self.home.deals.propose(sold.seller, contract, opening)
                now.contracts[key] = Tab(deal.id, cursor=after, late_through=after)
        now.bought = {key: rows for key, rows in now.bought.items() if key in setup.listings}
        for key, held in renewed.held.items():
            due = Timetable(setup.own, setup.listings[key]).due(setup.period.through)
            oldest = self.forecaster.oldest - held.signal.step
            read = (held.signal.times >= oldest) & (held.signal.times <= due)
            self.forecaster.receive(key, held.signal.times[read], held.signal.values[read])
        self.store.save(now, setup=setup, models=refit.models if refit else None)
        self._subscribe()
        log.info("period %d has %d contract(s)", setup.period.number, len(now.contracts))

    def _load(self) -> None:
        self._stop_streams()
        is_restart = not hasattr(self, "forecaster")
        starter = Starter(self.home, self.store, self.fitter, self.task, self.terms)
        self.forecaster, is_new = starter.forecaster()
        setup, now = self.setup, self.now
        # After an old file or an outage, only the next tick can tell when a period starts.
        if is_new and clock.now() - now.time < 2 * setup.own.step:
            self.turn(now.time)
        elif setup.period and (
            self.ends_at(now.time)
            or history.is_period_over(self.home, setup.period.id)
            or (is_restart and setup.rounds is None)
        ):
            self.turn(None)
        self._subscribe()

    def _refresh_terms(self) -> None:
        """Follow peer.toml from period to period. While it is broken or differs, buy nothing."""
        try:
            settings = self.home.settings
        except InputError:
            settings = None
        task = settings.learner if settings else None
        if settings and settings.live and task and models.task_of(task) == self.setup.own.task:
            self.task, self.terms = task, settings.live
        else:
            log.error("peer.toml no longer has this live market, so nothing is bought; restart")
            self.terms = self.terms.model_copy(update={"value": 0, "budget": 0})
        self.forecaster.settings = self.terms

    def _subscribe(self) -> None:
        self._subscribed_at = time.monotonic()
        own, timeout = self.setup.own, self.task.timeout
        for key, tab in self.now.contracts.items():
            sold = self.setup.listings[key]
            counted = self.store.rows(tab.deal, len(sold.description.names))
            stream = Receiver(self.home, own, sold, tab, timeout, self._changed, self._wake)
            stream.start(counted, self.now.time)
            self.streams[key] = stream

    def _stop_streams(self) -> None:
        for stream in self.streams.values():
            stream.stop()
        self.streams = {}

    def _is_ready(self, tick: int) -> bool:
        if self.stopped.is_set() or not self._is_sound:
            return True
        is_open = self.setup.period is not None and self.setup.rounds is None
        is_negotiating = is_open and not self.has_failed_to_renew
        return not (is_negotiating or any(s.is_awaited(tick) for s in self.streams.values()))

    def _wake(self) -> None:
        if self._open_tick is not None and self._is_ready(self._open_tick):
            self._changed.notify_all()

    def _check_usable(self) -> None:
        if self.stopped.is_set() or not self._is_sound:
            raise PeerError("the daemon is stopping, or could not store its state; try again")
