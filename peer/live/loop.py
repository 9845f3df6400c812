"""The daemon's one thread for its market. It follows the learner's file, and takes every step."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress

from peer.base.errors import PeerError
from peer.data.following import POLL_SECONDS, Follower
from peer.data.series import Rows
from peer.home.home import Home
from peer.kinds.columns.problem import own_columns
from peer.live import pay
from peer.live.market import Market, StoppedError
from peer.live.state import PATIENCE
from peer.live.store import Store

log = logging.getLogger("peer")


class MarketLoop:
    def __init__(self, home: Home, store: Store) -> None:
        self.store = store
        self.ticked = threading.Condition()
        self._home, self._settings = home, home.settings
        self._requests: deque[tuple[Rows, Future[int]]] = deque()
        self._stopped = threading.Event()
        self._held = ExitStack()  # the market, and its lock
        self._complaint: str | None = None
        self._open()

    @property
    def fault(self) -> str | None:
        return self._complaint or self._follower.fault

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._run, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stopped.set()
            self.market.stop()
            thread.join()

    def observe(self, rows: Rows) -> int:
        """From any thread: have these rows taken in, and return how many were ticks."""
        done = Future[int]()
        self._requests.append((rows, done))
        self.market.post(lambda: None)
        while not self._stopped.is_set():
            with suppress(TimeoutError):
                return done.result(POLL_SECONDS)
        raise StoppedError

    def _open(self) -> None:
        """Make the market from what is stored."""
        self._held.close()
        home, task, terms = self._home, self._settings.learner, self._settings.live
        assert terms is not None
        with ExitStack() as stack:
            if terms.purchase:
                from peer.live.subscription import subscribed

                market: Market = stack.enter_context(subscribed(home, self.store, terms.purchase))
            else:
                from peer.live.adaptive import AdaptiveMarket

                assert task is not None
                stack.enter_context(pay.lock(home, ""))
                market = stack.enter_context(closing(AdaptiveMarket(home, self.store, task, terms)))
            self._held = stack.pop_all()
        own, market.on_tick = market.setup.own, self._announce
        self._follower = Follower(
            market.task,
            own_columns(market.task),
            own.step,
            self._home.path,
            corrections=True,
            spacing=own.spacing,
            categories=own.categories,
        )
        self.market = market

    def _announce(self) -> None:
        with self.ticked:
            self.ticked.notify_all()

    def _run(self) -> None:
        """After a failure, the market is made again from what was stored."""
        while not self._stopped.is_set():
            had_failed = not self.market.is_sound
            try:
                if had_failed or self.market.is_outdated:
                    self._open()
                self._go_round()
                self._complaint = None
            except StoppedError:
                break
            except Exception as error:
                self.market.is_sound = False
                if self._complaint != (complaint := str(error) or repr(error)):
                    trace = None if isinstance(error, PeerError) else error
                    log.error("the live market starts again: %s", error, exc_info=trace)
                self._complaint = complaint
                while had_failed and self._requests:
                    self._requests.popleft()[1].set_exception(error)
                self._stopped.wait(1 if had_failed else 0)
        with self._held, suppress(PeerError):  # a restart fetches the last rows again
            if self.market.is_sound:
                self.market.save()

    def _go_round(self) -> None:
        """Take steps for the owner's calls, and then one for the file."""
        market, look_at = self.market, time.monotonic() + POLL_SECONDS
        while time.monotonic() < look_at:
            market.wait(lambda: self._requests, look_at)
            if self._requests:
                rows, done = self._requests.popleft()
                try:
                    done.set_result(market.step(rows))
                except Exception as error:
                    done.set_exception(error)
                    if not market.is_sound:
                        raise
        with self._follower.logging_faults("`peer survey`"):
            if series := self._follower.poll():
                recent = series.times > market.setup.own.shift(market.progress.time, -PATIENCE)
                market.step((series.times[recent], series.values[recent]), from_file=True)
        if market.is_sound:
            market.tidy()
        else:
            self._stopped.wait(1)
