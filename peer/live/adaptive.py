"""The market of the paper, which surveys again in each period and learns at each tick."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from peer.base import clock
from peer.base.errors import BudgetError, InputError
from peer.home.events import Opening
from peer.home.home import Home
from peer.home.settings import LearnerSettings, LiveSettings
from peer.kinds.columns.arrivals import Rows
from peer.kinds.columns.model import Bought
from peer.kinds.columns.problem import signal_of
from peer.learner import history
from peer.live import fitting, pay
from peer.live.fitting import Fitter, Models, Refit
from peer.live.forecaster import AdaptiveForecaster
from peer.live.market import Market, Renewal, Tick
from peer.live.renewal import PeriodSurvey, Renewed, held_rows
from peer.live.state import LONGEST_PERIOD, Horizon, OwnSeries, Progress, Recent, Setup, Usage
from peer.live.store import Store
from peer.live.timing import Pace
from peer.protocol.scopes import Scope
from peer.v1 import live_pb2 as pb

log = logging.getLogger("peer")

_USUAL_PERIOD = 168
_TRACE_POINTS = 24


class AdaptiveMarket(Market):
    def __init__(
        self, home: Home, store: Store, task: LearnerSettings, terms: LiveSettings
    ) -> None:
        """It goes on from the stored state, unless its task has changed."""
        self._fitter, stored, wanted = Fitter(store), store.load(), fitting.task_of(task)
        if stored and not Path(stored[0].own.task["data"]).exists():  # the file has been moved
            stored[0].own.task["data"] = wanted["data"]
        if stored and stored[0].own.task == wanted:
            super().__init__(home, store, task, terms, stored)
            self._use(store.models() or self._refit())
            self._resume()
        else:
            state, models = _fresh(home, store, self._fitter, task, terms, stored)
            super().__init__(home, store, task, terms, state)
            self._use(models)
            self._start()

    def _use(self, models: Models) -> None:
        self.forecaster = AdaptiveForecaster(self.setup, self.progress, models, self.terms)
        self.aheads = self.forecaster.aheads

    def _start(self) -> None:
        newest = self.progress.time
        # A forecast of the tick's own time is of a target that is known, so it is not scored.
        forecasts = self.forecaster.forecast(newest, is_timely=self.aheads[0] > 0)
        with self.store.transaction():
            self.store.save_models(self.forecaster.models)
            self.store.save_tick("", pb.Tick(time=newest, forecasts=forecasts))
            self.save(with_setup=True)
        # After an old file or an outage, only the next tick can tell when a period starts.
        if clock.now() - newest < 2 * self.setup.own.step:
            self._turn(newest)

    def _resume(self) -> None:
        if self._ends_at(self.progress.time) or self._was_ended() or self.setup.rounds is None:
            self._end_period()
        self._subscribe()

    def _refit(self) -> Models:
        """For a state whose models cannot be read."""
        bought, listings = {}, self.setup.listings
        for key in self.progress.contracts:
            sold = listings[key]
            rows = self.progress.bought.get(key) or Recent.none(len(sold.description.names))
            unheld = Bought(sold.description.names, sold.signal(rows), sold.shares)
            bought[key] = held_rows(self.home, sold) or unheld
        series = self._fitter.history(self.task, self.setup.own)
        refit = self._fitter.fit(self.task, self.terms, series, bought, listings)
        self._save_with(refit)
        return refit.models

    def _save_with(self, refit: Refit | None) -> None:
        with self.store.transaction():
            if refit:
                refit.apply(self.progress)
                self.store.save_models(refit.models)
            self.save(with_setup=True)

    # Ticks

    def _ticks(self, rows: Rows, *, from_file: bool) -> Iterator[Tick]:
        """Each new row is one. Of the rows after it, a tick reads only what is known ahead."""
        (times, values), taken, reads_ahead = rows, 0, self.forecaster.reads_ahead
        has_target = self.setup.own.known(values)
        known = times[has_target]
        foreseen = self._foreseen(int(known[-1]), from_file=from_file) if len(known) else None
        for place, at in enumerate(times.tolist()):
            holds_inputs_alone = not has_target[place] and not np.isnan(values[place]).all()
            is_new = 2 * (at - self.progress.time) >= self.setup.own.step
            if is_new and not (holds_inputs_alone and reads_ahead):
                self._take_others((times[taken:place], values[taken:place]))
                read = slice(place, place + 1 + self.aheads[-1] * reads_ahead)
                yield Tick(at, (times[read], values[read]), self._is_timely(at, foreseen))
                taken = place + 1
        self._take_others((times[taken:], values[taken:]))

    def _foreseen(self, newest: int, *, from_file: bool) -> int | None:
        """The newest target that comes with these rows, unless the owner replays them by hand."""
        is_replay = self.progress.pace.is_replay(clock.now() - newest, self.setup.own.step)
        return None if is_replay and not from_file else newest

    def _is_timely(self, at: int, foreseen: int | None) -> bool:
        """Whether a tick's forecasts are made before their targets are known."""
        own, pace, lag = self.setup.own, self.progress.pace, clock.now() - at
        lead = own.shift(at, max(self.aheads[0], 1)) - at
        is_known = foreseen is not None and 2 * (foreseen - at - lead) > -own.step
        is_timely = not is_known and pace.keeps_up(lag, own.step, lead)
        pace.note(lag, is_timely=is_timely)
        return is_timely

    def _take_others(self, rows: Rows) -> None:
        """Rows that are late, corrected, or known ahead."""
        if len(rows[0]):
            self.forecaster.observe(*rows)
            with self.store.transaction():
                self.store.save_own(rows)
                self.save()

    def _forecast(self, tick: Tick, opened: float) -> pb.Tick:
        forecaster, progress, period = self.forecaster, self.progress, self.setup.period
        made = pb.Tick(time=tick.time, backlog=not tick.is_timely)
        for key, receiver in self.receivers.items():
            rows, values = receiver.intake.take(tick.time)
            forecaster.receive(key, *rows)
            made.values.extend(values)
            if receiver.intake.misses(tick.time, opened) and tick.is_timely:
                skip = partial(receiver.skip, receiver.intake.set_deadline(tick.time))
                self._at(opened + self.terms.deadline, skip)
        (times, given), inputs = tick.rows, tick.rows[1].copy()
        inputs[1:, : self.setup.own.targets] = np.nan
        forecaster.observe(times, inputs)
        made.forecasts.extend(forecaster.forecast(tick.time, is_timely=tick.is_timely))
        if not self.aheads[0]:  # the row may hold the target that was just forecast
            forecaster.observe(times[:1], given[:1])
        self.store.save_own((times[:1], given[:1]))
        if period and tick.is_timely:
            progress.ticks += 1
            share = (tick.time - period.after) / period.length
            if share * _TRACE_POINTS >= len(progress.trace) + 1:
                forecaster.mark_trace()
        return made

    # Periods

    def _find_period(self, tick: Tick) -> None:
        """End a period that this tick is past. Only a timely tick begins or negotiates one."""
        if is_past := self._is_past(tick.time):
            self._await_last_rows()
        if tick.is_timely and is_past:
            self._turn(self.setup.own.shift(tick.time, -1))
        elif not tick.is_timely and (is_past or self.setup.rounds is None):
            self._end_period()

    def _after_tick(self, tick: Tick) -> None:
        if self._ends_at(tick.time):
            self._await_last_rows()
            self._end_period()
            if tick.is_timely:
                self._turn(tick.time)

    def _ends_at(self, tick: int) -> bool:
        period = self.setup.period
        return period is not None and 2 * (period.through - tick) < self.setup.own.step

    def _await_last_rows(self) -> None:
        """After a restart or a slow negotiation, rows that sellers count may be on their way."""
        if self.setup.period and self.receivers:
            started = max(each.intake.started for each in self.receivers.values())
            is_ready = partial(self._is_ready, self.setup.period.through)
            self.wait(is_ready, started + self.terms.deadline)

    def _end_period(self) -> None:
        if self.setup.period:
            for key, receiver in self.receivers.items():
                self.forecaster.receive(key, *receiver.intake.take(None)[0])
            self.forecaster.mark_trace()
        super()._end_period()

    def _turn(self, after: int) -> None:
        """Begin a period, on the terms that peer.toml has now. If it differs, buy nothing."""
        self._end_period()
        task = terms = None
        with suppress(InputError):
            task, terms = self.home.settings.learner, self.home.settings.live
        if task and terms and not terms.purchase and fitting.task_of(task) == self.setup.own.task:
            self.task, self.terms = task, terms
        else:
            log.error("peer.toml no longer has this live market, so nothing is bought; restart")
            self.terms = self.terms.model_copy(update={"value": 0, "budget": 0})
        own, terms = self.setup.own, self.terms
        self.forecaster.settings = terms
        ticks = min(terms.period or _USUAL_PERIOD, LONGEST_PERIOD // own.step + 1)
        through = min(own.shift(after, ticks), own.last_within(after, LONGEST_PERIOD))
        self._begin_period(after, through, terms.value or 0, terms.budget or 0)

    # Contracts

    @property
    def _needs_renewal(self) -> bool:
        return self.setup.period is not None and self.setup.rounds is None

    def _renewal(self) -> Renewal:
        setup = replace(self.setup, listings=dict(self.setup.listings))
        task, terms, models, period = self.task, self.terms, self.forecaster.models, setup.period
        assert period is not None
        after = max(period.after, self.progress.time) if self._complaint else period.after

        def renew() -> Callable[[], None]:
            links = list(map(self._dial, self.home.trust.sellers(task.sellers)))
            series = self._fitter.history(task, setup.own)
            asked = PeriodSurvey(self.home, task, links, setup, after)
            renewed, refit = asked.run(self._fitter.task(task, terms, series)), None
            listings = renewed.setup.listings
            if models.are_stale(fitting.rows_of(signal_of(series), renewed.known), listings):
                refit = self._fitter.fit(task, terms, series, renewed.known, listings)
            return lambda: self._sign(renewed, refit) if self.setup.period == period else None

        return renew

    def _sign(self, renewed: Renewed, refit: Refit | None) -> None:
        self.setup, progress = renewed.setup, self.progress
        period, listings = self.setup.period, self.setup.listings
        assert period is not None
        self._use(refit.models if refit else self.forecaster.models)
        with self.home.ledger.transaction(), suppress(BudgetError):
            for key, contract in renewed.contracts.items():
                # A purchase may have run meanwhile, and bought these rows or spent the budget.
                if not pay.taken(self.home, listings[key]) & Scope.of(contract.offer).spans:
                    opening = Opening("learner", period.id)
                    deal = self.home.deals.propose(listings[key].seller, contract, opening)
                    progress.contracts[key] = Usage()
                    progress.contracts[key].begin(deal.id, contract.offer.live.after)
        progress.bought = {key: rows for key, rows in progress.bought.items() if key in listings}
        for key, held in renewed.held.items():
            times, due = held.signal.times, listings[key].timetable(self.setup.own).due
            read = (
                times >= self.forecaster.oldest - held.signal.step - max(held.signal.delay, 0)
            ) & (times <= due(period.through))
            self.forecaster.receive(key, times[read], held.signal.values[read])
        self._save_with(refit)
        self._subscribe()
        log.info("period %d has %d contract(s)", period.number, len(progress.contracts))

    def _subscribe(self) -> None:
        for key, usage in self.progress.contracts.items():
            if deal := self.home.deals.get(usage.deal):
                self._receive(key, deal)


def _fresh(
    home: Home,
    store: Store,
    fitter: Fitter,
    task: LearnerSettings,
    terms: LiveSettings,
    before: tuple[Setup, Progress] | None,
) -> tuple[tuple[Setup, Progress], Models]:
    """A state with the learner's own models, as of its last target."""
    wanted, read_as = fitting.task_of(task), None
    if before:
        log.warning("[learner] has changed, so the live models start afresh")
        if before[0].period:
            pay.end_period(home, store, *before)
        if all(before[0].own.task[key] == wanted[key] for key in fitting.COLUMN_KEYS):
            read_as = before[0].own
        else:
            store.forget("")
    series = fitter.history(task, read_as)
    refit, rows = fitter.fit(task, terms, series, {}, {}), Recent(series.times, series.values)
    last = max((each.number for each in history.periods(home) if not each.model), default=0)
    own = OwnSeries.of(wanted, series, fitting.objective_of(task).metric, len(task.targets))
    setup, known = Setup(own, periods=last), own.last_known(rows)
    lag = clock.now() - known
    pace = before[1].pace if before else Pace(lag, lag)
    horizons = [Horizon(grams) for grams in refit.grams]
    return (setup, Progress(known, pace, rows, horizons)), refit.models
