"""A running live market: its ticks, and the periods that they fall in.

Invariants:
- a tick is stored whole before anyone hears of it, so a restart repeats it or skips it whole;
- a period's contracts are stored before any is sent, and its debts are recorded once;
- only a tick's own deadline delays a forecast: dealings with sellers run in another thread.
"""

import copy
import logging
import math
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np

from peer import clock, limits
from peer.data.following import POLL_SECONDS, Follower
from peer.errors import InputError, PeerError
from peer.home import Home
from peer.learner import history, market, survey
from peer.learner.columns_model import read_own
from peer.learner.dealing import Dealer
from peer.learner.live import modelling, settling
from peer.learner.live.forecaster import PATIENCE, Forecaster
from peer.learner.live.renewal import Renewal, Terms
from peer.learner.live.state import Contract, Now, Period, Plan
from peer.learner.live.store import Store
from peer.learner.live.subscription import Subscription
from peer.v1 import live_pb2 as pb
from peer.valuation.columns.align import Signal
from peer.wire.live import Rows, check_rows

log = logging.getLogger("peer")

_TRACE_POINTS = 24
_RETRY_SECONDS = 60
_STOPPING = "the daemon is stopping, or could not store its state; send the row again"
# A period whose ticks have stopped ends this long after it was due to, before its debts are late.
_STALLED_SECONDS = 3_600


class Ticker:
    def __init__(self, home: Home, store: Store) -> None:
        settings = home.settings
        assert settings.learner is not None
        assert settings.live is not None
        self._home, self.store = home, store
        self._task, self._live = settings.learner, settings.live
        self._one_tick = threading.Lock()
        self._changed = threading.Condition()  # guards the state, and is let go while waiting
        self._stopped = threading.Event()
        self._work = threading.Event()
        self._streams: dict[str, Subscription] = {}
        self._open_tick: int | None = None
        self._renewal: Renewal | None = None
        self._is_retrying = False  # a renewal that failed
        self._is_unsound = False
        self._tried: set[str] = set()  # deals whose sellers have not answered a settlement
        self._ticked_at = time.monotonic()
        self.ticked = threading.Condition()

    @property
    def names(self) -> Sequence[str]:
        return self._plan.own.names

    @property
    def newest(self) -> int:
        return self._now.time

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._changed:
            self._load()
        threads = [threading.Thread(target=job, daemon=True) for job in (self._keep, self._follow)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            with self._changed:
                self._stopped.set()
                self._work.set()
                if self._renewal:
                    self._renewal.close()
                threads += [stream.thread for stream in self._streams.values()]
                self._stop_streams()
                self._changed.notify_all()
            with self._one_tick:
                pass
            for thread in threads:
                thread.join()

    def observe(self, rows: Rows) -> int:
        """Take in the learner's rows, sorted by time. Return how many were ticks."""
        count = 0
        with self._one_tick:
            own = self._plan.own
            check_rows(rows, self._now.time, own.step * (1 + own.horizons[-1].ahead))
            table = list(zip(rows[0].tolist(), rows[1].tolist(), strict=True))
            late: list[tuple[int, list[float]]] = []
            for place, (at, values) in enumerate(table):
                if self._is_tick(at, values):
                    with self._changing():
                        self._take_late(late)
                        self._tick(at, values, self._known_ahead(table, place))
                    with self.ticked:
                        self.ticked.notify_all()
                    count, late = count + 1, []
                else:
                    late.append((at, values))
            with self._changing():
                self._take_late(late)
        return count

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """A change that fails is undone, by going back to what is stored."""
        with self._changed:
            if self._stopped.is_set():
                raise PeerError(_STOPPING)
            if self._is_unsound:
                self._load()
                self._is_unsound = False
            try:
                yield
            except Exception:
                self._is_unsound = True
                raise

    def _load(self) -> None:
        stored = self.store.load()
        self._stop_streams()
        if stored and stored[0].own.task != modelling.task_of(self._task):
            log.warning("[learner] has changed, so the live models start afresh")
            if stored[0].period:
                settling.end_period(self._home, Forecaster(*stored, self._live))
            self.store.forget_own()
            stored = None
        self._adopt(*(stored or modelling.start(self._task, self._live, *read_own(self._task))))
        plan, now = self._plan, self._now
        if stored is None:
            plan.periods = last.number if (last := history.last_period(self._home)) else 0
            first = pb.Tick(time=now.time, forecasts=self._forecaster.forecast(now.time, ()))
            self.store.save(now, plan=plan, tick=first)
            # After an old file, the first tick tells when the period starts.
            if clock.now() - now.time < 2 * plan.own.step:
                self._turn(now.time)
        elif plan.period and (
            self._is_last(now.time) or history.is_period_over(self._home, plan.period.id)
        ):
            self._turn(now.time)
        self._subscribe()

    def _adopt(self, plan: Plan, now: Now) -> None:
        self._plan, self._now = plan, now
        self._forecaster = Forecaster(plan, now, self._live)

    def _is_tick(self, at: int, values: Sequence[float]) -> bool:
        holds_inputs_alone = math.isnan(values[0]) and not all(map(math.isnan, values))
        is_new = 2 * (at - self._now.time) >= self._plan.own.step
        return is_new and not (holds_inputs_alone and self._forecaster.reads_ahead)

    def _is_last(self, at: int) -> bool:
        period = self._plan.period
        return period is not None and 2 * (period.through - at) < self._plan.own.step

    def _known_ahead(
        self, table: Sequence[tuple[int, list[float]]], place: int
    ) -> list[tuple[int, list[float]]]:
        """The inputs, but never the targets, of the rows that this tick forecasts."""
        if not self._forecaster.reads_ahead:
            return []
        rows = table[place + 1 : place + 1 + self._plan.own.horizons[-1].ahead]
        return [(at, [math.nan, *values[1:]]) for at, values in rows]

    def _take_late(self, rows: Sequence[tuple[int, list[float]]]) -> None:
        if rows:
            for at, values in rows:
                self._forecaster.observe(at, values)
            self.store.save(self._now, own=rows)

    def _tick(self, at: int, values: list[float], ahead: Sequence[tuple[int, list[float]]]) -> None:
        opened = self._ticked_at = time.monotonic()
        deadline = opened + self._live.deadline
        period, step = self._plan.period, self._plan.own.step
        if period is None or 2 * (at - period.through) >= step:
            self._turn(at - step)
        self._open_tick = at
        self._changed.wait_for(lambda: self._is_ready(at), deadline - time.monotonic())
        self._open_tick = None
        if self._stopped.is_set() or self._is_unsound:
            raise PeerError(_STOPPING)

        tick, answered = pb.Tick(time=at), []
        for key, stream in self._streams.items():
            tick.values.extend(self._take(key, at))
            if stream.has_answered(at):
                answered.append(key)
            stream.pass_deadline(at, opened, deadline)
        forecaster, now = self._forecaster, self._now
        for row in (*ahead, (at, values)):
            forecaster.observe(*row)
        tick.forecasts.extend(forecaster.forecast(at, answered))
        if not self._plan.own.horizons[0].ahead:  # the row may hold the target just forecast
            forecaster.observe(at, values)
        now.ticks += 1
        assert self._plan.period is not None
        span = self._plan.period.through - self._plan.period.after
        if (at - self._plan.period.after) * _TRACE_POINTS >= (len(now.trace) + 1) * span:
            forecaster.mark_trace()
        self.store.save(now, tick=tick, own=[(at, values)])
        if self._is_last(at):
            self._turn(at)

    def _is_ready(self, at: int) -> bool:
        is_negotiating = self._plan.rounds is None and not self._is_retrying
        is_waiting = is_negotiating or any(s.is_awaited(at) for s in self._streams.values())
        return self._stopped.is_set() or not is_waiting

    def _wake(self) -> None:
        if self._open_tick is not None and self._is_ready(self._open_tick):
            self._changed.notify_all()

    def _take(self, key: str, at: int | None) -> list[pb.BoughtValue]:
        supply, stream, decoded = self._plan.supplies[key], self._streams[key], []
        units = stream.book.mean.tolist(), stream.book.deviation.tolist()
        for when, scores in stream.take(at):
            self._forecaster.receive(key, when, scores)
            decoded += [
                pb.BoughtValue(column=f"{supply.name}.{name}", time=when, value=mean + unit * score)
                for name, score, mean, unit in zip(supply.columns, scores, *units, strict=True)
                if not math.isnan(score)
            ]
        return decoded

    def _turn(self, after: int | None) -> None:
        """End the period under way, if any, and begin one after this time, if any."""
        plan, now = self._plan, self._now
        if plan.period:
            for key in self._streams:
                self._take(key, None)
            self._stop_streams()
            self.store.save(now)
            settling.end_period(self._home, self._forecaster)
        if after is not None:
            self._refresh_terms()
            length = min(self._live.period, _longest_period(plan.own.step)) * plan.own.step
            plan.periods += 1
            plan.period = Period(
                id=f"live-{plan.periods}-{secrets.token_hex(2)}",
                number=plan.periods,
                after=after,
                through=after + length,
                began_at=clock.now(),
                value=self._live.value,
                budget=self._live.budget,
            )
        self.store.save(now, plan=plan)
        self._is_retrying = False
        self._work.set()

    def _refresh_terms(self) -> None:
        """Follow peer.toml from period to period. While it is broken or differs, buy nothing."""
        try:
            settings = self._home.settings
        except InputError:
            settings = None
        task = settings and settings.learner
        if settings and settings.live and task and modelling.task_of(task) == self._plan.own.task:
            self._task, self._live = task, settings.live
        else:
            log.error("peer.toml no longer has this live market, so nothing is bought; restart")
            self._live = self._live.model_copy(update={"value": 0, "budget": 0})
        self._forecaster.settings = self._live

    def _subscribe(self) -> None:
        self._streams = {
            key: Subscription(
                self._home,
                self._plan.supplies[key],
                contract,
                self._task.timeout,
                self._changed,
                self._wake,
            )
            for key, contract in self._now.contracts.items()
        }

    def _stop_streams(self) -> None:
        for stream in self._streams.values():
            stream.stop()
        self._streams = {}

    def _keep(self) -> None:
        """Close the deals of past periods, and negotiate the present one."""
        complaint = ""
        while not self._stopped.is_set():
            self._work.clear()
            try:
                self._end_if_stalled()
                # An overdue debt would block an offer, but a seller that has gone must delay none.
                absent = self._close_deals(sparing=self._tried)
                self._renew()
                self._close_deals(sparing=absent)
                complaint = ""
            except Exception as error:
                if not self._stopped.is_set() and complaint != (complaint := str(error)):
                    expected = isinstance(error, PeerError)
                    log.error("this period has no sellers yet: %s", error, exc_info=not expected)
                with self._changed:
                    self._is_retrying, self._tried = True, set()
                    self._changed.notify_all()
            self._work.wait(_RETRY_SECONDS)

    def _end_if_stalled(self) -> None:
        with self._changing():
            period = self._plan.period
            if period and time.monotonic() - self._ticked_at > _STALLED_SECONDS:
                late = clock.now() - period.began_at - (period.through - period.after)
                if late > _STALLED_SECONDS * limits.MICROS_PER_SECOND:
                    self._turn(None)

    def _close_deals(self, sparing: set[str]) -> set[str]:
        """Return the deals that were tried, and are still open."""
        with self._changing():
            current = {contract.deal for contract in self._now.contracts.values()}
            deals = self._home.deals.outstanding("learner")
        past = {d.id: d for d in deals if d.is_live and not d.is_closed and d.id not in current}
        left = set(market.close_all(self._home, [past[name] for name in past.keys() - sparing]))
        self._tried = left | (sparing & past.keys())
        return left

    def _renew(self) -> None:
        sellers = survey.sellers_to_ask(self._home, self._task)
        with self._changing():
            period = self._plan.period
            if period is None or self._plan.rounds is not None:
                return
            plan = replace(copy.deepcopy(self._plan), moments=self._forecaster.whole_moments())
            after = max(period.after, self._now.time) if self._is_retrying else period.after
            renewal = self._renewal = Renewal(self._home, self._task, sellers, plan, after)
        with closing(renewal):
            terms = renewal.run(self._own_history())
        with self._changing():
            if self._plan.period == period:
                self._sign(terms)
                self._changed.notify_all()

    def _own_history(self) -> Signal:
        own, names = read_own(self._task)
        known = own.times[~np.isnan(own.values[:, 0])]
        last = int(known[-1] if len(known) else own.times[0] - 1)
        times, values = self.store.own_rows(last, len(names))
        kept = own.times <= last
        whole = np.r_[own.times[kept], times], np.vstack([own.values[kept], values])
        return Signal(*whole, self._plan.own.step)

    def _sign(self, terms: Terms) -> None:
        plan, now, ledger = terms.plan, self._now, self._home.ledger
        assert plan.period is not None
        self._adopt(plan, now)
        plan.moments = self._forecaster.whole_moments()  # with the ticks that passed meanwhile
        with ledger.transaction():
            for key, (link, contract) in terms.contracts.items():
                deal = Dealer(self._home.deals, link).propose(contract, plan.period.id)
                after = contract.offer.live.after
                now.contracts[key] = Contract(deal.id, cursor=after, late_through=after)
        for key, signal in terms.bought.items():
            past = signal.times <= plan.period.after - plan.supplies[key].behind
            now.bought[key] = [
                modelling.track_of(signal.times[past], v) for v in signal.values[past].T
            ]
        self._forecaster.focus()
        self.store.save(now, plan=plan)
        self._subscribe()
        log.info("period %d has %d contract(s)", plan.period.number, len(now.contracts))

    def _follow(self) -> None:
        task = self._task
        columns = [task.target or "", *task.features, *([task.baseline] if task.baseline else [])]
        follower = Follower(task, columns, self._home.path)
        while not self._stopped.wait(POLL_SECONDS):
            with follower.logging_faults("`peer survey`"):
                if series := follower.poll():
                    recent = series.times > self._now.time - PATIENCE * self._plan.own.step
                    self.observe((series.times[recent], series.values[recent]))


def _longest_period(step: int) -> int:
    return max(1, limits.MAX_PERIOD_DAYS * 86_400 * limits.MICROS_PER_SECOND // step)
