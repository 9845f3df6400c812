"""A live market's ticks. Each is stored whole before anyone hears of it."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from peer.base import clock
from peer.data.following import POLL_SECONDS, Follower
from peer.data.series import in_phase
from peer.home.home import Home
from peer.kinds.columns.arrivals import Rows, check_rows
from peer.kinds.columns.problem import own_columns
from peer.live.forecast.forecaster import PATIENCE
from peer.live.market.keeper import Keeper
from peer.live.market.periods import Periods
from peer.live.market.store import Store
from peer.live.market.subscription import Row
from peer.v1 import live_pb2 as pb

_TRACE_POINTS = 24


class Ticker:
    def __init__(self, home: Home, store: Store) -> None:
        self.store = store
        self.periods = Periods(home, store)
        self.keeper = Keeper(self.periods)
        self.ticked = threading.Condition()
        self._one_tick = threading.Lock()
        with self.periods.changing():
            self.own = self.periods.plan.own

    @contextmanager
    def running(self) -> Iterator[None]:
        jobs = (self.keeper.run, self._follow)
        threads = [threading.Thread(target=job, daemon=True) for job in jobs]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self.periods.stop()
            self.keeper.interrupt()
            for thread in threads:
                thread.join()

    def observe(self, rows: Rows, *, from_file: bool = False) -> int:
        """Take in the learner's rows, sorted by time. Return how many were ticks."""
        periods, ahead, count = self.periods, self.own.horizons[-1].ahead, 0
        table: list[Row] = list(zip(rows[0].tolist(), rows[1].tolist(), strict=True))
        others: list[Row] = []
        with self._one_tick:
            check_rows(rows, periods.now.time, self.own.step * (1 + ahead))
            known = rows[0][~np.isnan(rows[1][:, 0])]
            foreseen = self._foreseen(int(known[-1]), from_file=from_file) if len(known) else None
            for place, row in enumerate(table):
                with periods.changing():
                    if not self._is_tick(*row):
                        others.append(row)
                        continue
                    self._take_others(others)
                    is_timely = self._is_timely(row[0], foreseen)
                    self._tick(*row, table[place + 1 : place + 1 + ahead], is_timely=is_timely)
                with self.ticked:
                    self.ticked.notify_all()
                count, others = count + 1, []
            with periods.changing():
                self._take_others(others)
        return count

    def _foreseen(self, newest: int, *, from_file: bool) -> int | None:
        """The newest target that comes with these rows, unless the owner replays them by hand."""
        with self.periods.changing():
            pace = self.periods.now.pace
            assert pace is not None
            is_replay = pace.is_replay(clock.now() - newest, self.own.step)
        return None if is_replay and not from_file else newest

    def _is_timely(self, at: int, foreseen: int | None) -> bool:
        """Whether a tick's forecasts are made before their targets are known."""
        pace, step, lag = self.periods.now.pace, self.own.step, clock.now() - at
        assert pace is not None
        lead = max(self.own.horizons[0].ahead, 1) * step
        is_known = foreseen is not None and 2 * (foreseen - at - lead) > -step
        is_timely = not is_known and pace.keeps_up(lag, step, lead)
        pace.note(lag, is_timely=is_timely)
        return is_timely

    def _is_tick(self, at: int, values: Sequence[float]) -> bool:
        holds_inputs_alone = math.isnan(values[0]) and not all(map(math.isnan, values))
        is_new = 2 * (at - self.periods.now.time) >= self.own.step
        return is_new and not (holds_inputs_alone and self.periods.forecaster.reads_ahead)

    def _take_others(self, rows: Sequence[Row]) -> None:
        """Rows that are late, corrected, or known ahead."""
        if rows:
            for row in rows:
                self.periods.forecaster.observe(*row)
            self.periods.save(own=rows)

    def _tick(
        self, at: int, values: list[float], following: Sequence[Row], *, is_timely: bool
    ) -> None:
        periods = self.periods
        self._find_period(at, is_timely=is_timely)
        opened = periods.ticked_at = time.monotonic()
        deadline = opened + periods.terms.deadline
        periods.await_sellers(at, deadline)

        forecaster, now, period = periods.forecaster, periods.now, periods.plan.period
        tick, answered = pb.Tick(time=at, backlog=not is_timely), []
        for key, stream in periods.streams.items():
            for row in stream.take(at):
                forecaster.receive(key, *row)
                tick.values.extend(stream.decoded(*row))
            if stream.has_answered(at):
                answered.append(key)
            stream.pass_deadline(at, opened, deadline, is_timely=is_timely)
        for later, (_target, *inputs) in following if forecaster.reads_ahead else ():
            forecaster.observe(later, [math.nan, *inputs])
        forecaster.observe(at, values)
        tick.forecasts.extend(forecaster.forecast(at, answered, is_timely=is_timely))
        if not self.own.horizons[0].ahead:  # the row may hold the target that was just forecast
            forecaster.observe(at, values)

        if period and is_timely:
            now.ticks += 1
            share = (at - period.after) / (period.through - period.after)
            if share * _TRACE_POINTS >= len(now.trace) + 1:
                forecaster.mark_trace()
        periods.save(tick=tick, own=[(at, values)])
        if periods.ends_at(at):
            periods.turn(at if is_timely else None)

    def _find_period(self, at: int, *, is_timely: bool) -> None:
        """End a period that this tick is past. Only a timely tick begins or negotiates one."""
        periods, step = self.periods, self.own.step
        period = periods.plan.period
        is_past = period is None or 2 * (at - period.through) >= step
        if period and is_past:  # after a restart, rows that the sellers count may be on their way
            periods.await_sellers(period.through, periods.subscribed_at + periods.terms.deadline)
        if is_timely and is_past:
            periods.turn(at - step)
        elif period and not is_timely and (is_past or periods.plan.rounds is None):
            periods.turn(None)

    def _follow(self) -> None:
        periods, task = self.periods, self.periods.task
        columns = own_columns(task)
        follower = Follower(task, columns, self.own.step, periods.home.path)
        while not periods.stopped.wait(POLL_SECONDS):
            with follower.logging_faults("`peer survey`"):
                if series := follower.poll():
                    times, rows = in_phase(series.times, self.own.step, periods.now.time)
                    recent = times > periods.now.time - PATIENCE * self.own.step
                    self.observe((times[recent], series.values[rows[recent]]), from_file=True)
                with periods.changing():
                    periods.save_arrivals()
