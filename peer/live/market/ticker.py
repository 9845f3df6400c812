"""A live market's ticks. Each is stored whole before anyone hears of it."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from peer.base import clock
from peer.base.types import Floats
from peer.data.following import POLL_SECONDS, Follower
from peer.data.marks import far_marks
from peer.data.series import in_phase
from peer.home.home import Home
from peer.kinds.columns.arrivals import Rows, check_rows
from peer.kinds.columns.problem import own_columns
from peer.live.forecast.forecaster import PATIENCE
from peer.live.market.keeper import Keeper
from peer.live.market.periods import Periods
from peer.live.market.store import Store
from peer.v1 import live_pb2 as pb

log = logging.getLogger("peer")

_TRACE_POINTS = 24


class Ticker:
    def __init__(self, home: Home, store: Store) -> None:
        self.store = store
        self.periods = Periods(home, store)
        self.keeper = Keeper(self.periods)
        self.ticked = threading.Condition()
        self._one_tick = threading.Lock()
        with self.periods.changing():
            self.own, self._aheads = self.periods.setup.own, self.periods.forecaster.aheads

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
        periods, ahead, count = self.periods, self._aheads[-1], 0
        with self._one_tick:
            times, kept = in_phase(rows[0], self.own.step, periods.now.time)
            values, taken = rows[1][kept], 0
            check_rows((times, values), periods.now.time, self.own.step * (1 + ahead))
            values = self._unmarked(values)
            known = times[~np.isnan(values[:, 0])]
            foreseen = self._foreseen(int(known[-1]), from_file=from_file) if len(known) else None
            for place, at in enumerate(times.tolist()):
                with periods.changing():
                    if not self._is_tick(at, values[place]):
                        continue
                    self._take_others((times[taken:place], values[taken:place]))
                    read = slice(place, place + 1 + ahead * periods.forecaster.reads_ahead)
                    self._tick((times[read], values[read]), is_timely=self._is_timely(at, foreseen))
                with self.ticked:
                    self.ticked.notify_all()
                count, taken = count + 1, place + 1
            with periods.changing():
                self._take_others((times[taken:], values[taken:]))
        return count

    def _unmarked(self, values: Floats) -> Floats:
        """With NaN for each customary mark for no value, such as -999, far outside the history."""
        if not self.own.extremes or "none" in map(str.lower, self.periods.task.missing):
            return values
        marked = far_marks(values, *np.array(self.own.extremes))
        if marked.any():
            log.warning(
                "%d value(s) such as -999 were taken for empty cells; if they are true, add "
                '"none" to `missing`',
                marked.sum(),
            )
        return np.where(marked, np.nan, values)

    def _foreseen(self, newest: int, *, from_file: bool) -> int | None:
        """The newest target that comes with these rows, unless the owner replays them by hand."""
        with self.periods.changing():
            pace = self.periods.now.pace
            is_replay = pace.is_replay(clock.now() - newest, self.own.step)
        return None if is_replay and not from_file else newest

    def _is_timely(self, at: int, foreseen: int | None) -> bool:
        """Whether a tick's forecasts are made before their targets are known."""
        pace, step, lag = self.periods.now.pace, self.own.step, clock.now() - at
        lead = self.own.shift(at, max(self._aheads[0], 1)) - at
        is_known = foreseen is not None and 2 * (foreseen - at - lead) > -step
        is_timely = not is_known and pace.keeps_up(lag, step, lead)
        pace.note(lag, is_timely=is_timely)
        return is_timely

    def _is_tick(self, at: int, values: Floats) -> bool:
        holds_inputs_alone = np.isnan(values[0]) and not np.isnan(values).all()
        is_new = 2 * (at - self.periods.now.time) >= self.own.step
        return is_new and not (holds_inputs_alone and self.periods.forecaster.reads_ahead)

    def _take_others(self, rows: Rows) -> None:
        """Rows that are late, corrected, or known ahead."""
        if len(rows[0]):
            self.periods.forecaster.observe(*rows)
            self.periods.save(own=rows)

    def _tick(self, rows: Rows, *, is_timely: bool) -> None:
        """The tick is the first row's. Of the others it reads only what is known ahead."""
        periods, at = self.periods, int(rows[0][0])
        self._find_period(at, is_timely=is_timely)
        opened = periods.ticked_at = time.monotonic()
        deadline = opened + periods.terms.deadline
        periods.await_sellers(at, deadline)

        forecaster, now, period = periods.forecaster, periods.now, periods.setup.period
        tick = pb.Tick(time=at, backlog=not is_timely)
        for key, stream in periods.streams.items():
            told, read = stream.take(at)
            forecaster.receive(key, *read)
            tick.values.extend(stream.named(told))
            stream.pass_deadline(at, opened, deadline, is_timely=is_timely)
        own, values = (rows[0][:1], rows[1][:1]), rows[1].copy()
        values[1:, 0] = np.nan
        forecaster.observe(rows[0], values)
        tick.forecasts.extend(forecaster.forecast(at, is_timely=is_timely))
        if not self._aheads[0]:  # the row may hold the target that was just forecast
            forecaster.observe(*own)

        if period and is_timely:
            now.ticks += 1
            share = (at - period.after) / (period.through - period.after)
            if share * _TRACE_POINTS >= len(now.trace) + 1:
                forecaster.mark_trace()
        periods.save(tick=tick, own=own)
        if periods.ends_at(at):
            periods.await_last_rows()
            periods.turn(at if is_timely else None)

    def _find_period(self, at: int, *, is_timely: bool) -> None:
        """End a period that this tick is past. Only a timely tick begins or negotiates one."""
        periods, step = self.periods, self.own.step
        period = periods.setup.period
        is_past = period is None or 2 * (at - period.through) >= step
        if is_past:
            periods.await_last_rows()
        if is_timely and is_past:
            periods.turn(self.own.shift(at, -1))
        elif period and not is_timely and (is_past or periods.setup.rounds is None):
            periods.turn(None)

    def _follow(self) -> None:
        periods, own = self.periods, self.own
        follower = Follower(
            periods.task,
            own_columns(periods.task),
            own.step,
            periods.home.path,
            corrections=True,
            spacing=own.spacing,
            categories=own.categories,
        )
        while not periods.stopped.wait(POLL_SECONDS):
            with follower.logging_faults("`peer survey`"):
                if series := follower.poll():
                    recent = series.times > own.shift(periods.now.time, -PATIENCE)
                    self.observe((series.times[recent], series.values[recent]), from_file=True)
                with periods.changing():
                    periods.save_arrivals()
