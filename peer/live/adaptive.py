"""The market of the paper, which surveys again in each period and learns at each tick."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from peer.base import clock
from peer.base.errors import BudgetError, InputError
from peer.base.text import counted
from peer.base.types import Floats
from peer.base.zones import DAY
from peer.data.series import Rows, Series
from peer.home.home import Home
from peer.home.settings import LearnerSettings, LiveSettings
from peer.kinds.columns.held import Bought
from peer.kinds.columns.problem import read_own, signal_of
from peer.kinds.columns.task import ColumnTask
from peer.live import learning
from peer.live.learning import AdaptiveForecaster, Models
from peer.live.market import Market, Renewal, Tick, afresh
from peer.live.renewal import PeriodSurvey, Renewed, held_rows
from peer.live.state import Horizon, LiveListing, OwnSeries, Recent, State, Usage
from peer.live.store import Store
from peer.v1 import live_pb2 as pb

log = logging.getLogger("peer")

_USUAL_PERIOD = 168
_TRACE_POINTS = 24
# A change to one of these gives the learner's rows another meaning.
_COLUMN_KEYS = ("data", "target", "features", "baseline")
_LATER_KEYS = ("gate", "bounds")  # a stored task that has none of these is still the same task
_MODEL_KEYS = ("own_lags", "lags", "horizons", "known_ahead", "model", "metric", "quantiles")

# Models, and the moments from which each horizon's corrections start.
Refit = tuple[Models, list[list[Floats]]]


class AdaptiveMarket(Market):
    forecaster: AdaptiveForecaster

    def __init__(
        self, home: Home, store: Store, task: LearnerSettings, terms: LiveSettings
    ) -> None:
        """It goes on from the stored state, unless its task has changed."""
        super().__init__(home, store, task, terms)
        self._kept: tuple[LearnerSettings, int, ColumnTask] | None = None
        stored, wanted = store.load(), _task_of(task)
        if stored and not Path(stored[0].own.task["data"]).exists():  # the file has been moved
            stored[0].own.task["data"] = wanted["data"]
        if stored and stored[0].own.task == wanted:
            self._resume(stored)
        else:
            self._start(stored, wanted)

    def _start(self, before: State | None, wanted: dict[str, Any]) -> None:
        """With the learner's own models, as of its last target."""
        read_as, task = None, self.task
        if before:
            log.warning("[learner] has changed, so the live models start afresh")
            if all(before[0].own.task[key] == wanted[key] for key in _COLUMN_KEYS):
                read_as = before[0].own
            else:
                self.store.forget("")
        series = self._history(read_as)
        refit, rows = self._fit(series, {}, {}), Recent(series.times, series.values)
        own = OwnSeries.of(wanted, series, learning.objective_of(task).metric, len(task.targets))
        newest = own.last_known(rows)
        self.setup, self.progress = afresh(self.home, self.store, before, own, "", newest)
        self.progress.own, self.progress.horizons = rows, [Horizon() for _ in refit[1]]
        with self.store.transaction():
            self._use(refit)
            # A forecast of the tick's own time is of a target that is known, so it is not scored.
            forecasts = self.forecaster.forecast(newest, is_timely=self.forecaster.aheads[0] > 0)
            self.store.save_tick("", pb.Tick(time=newest, forecasts=forecasts))
            self.save(with_setup=True)
        # After an old file or an outage, only the next tick can tell when a period starts.
        if clock.now() - newest < 2 * own.step:
            self._turn(newest)

    def _resume(self, stored: State) -> None:
        self.setup, self.progress = setup, progress = stored
        if models := self.store.models():
            self.forecaster = AdaptiveForecaster(setup, progress, models, self.terms)
        else:  # they cannot be read, as release 1's cannot
            bought = {}
            for key in progress.contracts:
                sold = setup.listings[key]
                rows = progress.bought.get(key) or Recent.none(len(sold.description.names))
                unheld = Bought(sold.description.names, sold.signal(rows), sold.shares)
                bought[key] = held_rows(self.home, sold) or unheld
            refit = self._fit(self._history(setup.own), bought, setup.listings)
            with self.store.transaction():
                self._use(refit)
                self.save()
        if self._ends_at(progress.time) or self._was_ended() or setup.rounds is None:
            self._end_period()
        self._subscribe()

    # Models

    def _history(self, own: OwnSeries | None) -> Series:
        """The learner's file, and the rows that came after its last target."""
        settings = self.task.model_copy(update={"repeats": self.task.repeats or "update"})
        if own is None:
            return read_own(settings)
        series = read_own(settings, own.categories, own.step, own.spacing)
        known = series.times[own.known(series.values)]
        last = int(known[-1] if len(known) else series.times[0] - 1)
        later = self.store.own_rows(last, len(own.names))
        rows = Recent(series.times, series.values).updated(*later)
        return replace(series, times=rows.times, values=rows.values)

    def _column_task(self, series: Series) -> ColumnTask:
        """It is kept, with the learner's own models, until the series has grown."""
        if self.task.gate and series.step == DAY:
            raise InputError(
                "the live market forecasts at a row's own time, so a daily series has no tick at "
                "its `gate`; buy a model, and name it as `purchase` under [live]"
            )
        settings = learning.with_interval(self.task, self.terms)
        rows = learning.rows_of(signal_of(series), {})[learning.OWN]
        if not self._kept or self._kept[0] != settings or learning.has_grown(self._kept[1], rows):
            self._kept = settings, rows, ColumnTask(settings, series)
        return self._kept[2]

    def _fit(
        self, series: Series, bought: Mapping[str, Bought], listings: Mapping[str, LiveListing]
    ) -> Refit:
        problem, forgetting = self._column_task(series).problem, self.terms.forgetting
        models = learning.fit(problem, self.task, self.terms, bought, listings)
        first = self.store.ticks("", -(2**63))[:1]
        own, began = signal_of(series), first[0].time if first else int(series.times[-1])
        return models, [learning.grams(h, own, bought, began, forgetting) for h in models.horizons]

    def _use(self, refit: Refit) -> None:
        """In the transaction that saves the state, whose corrections are of these models."""
        models, grams = refit
        for horizon, found in zip(self.progress.horizons, grams, strict=True):
            horizon.grams = found
            for pending in horizon.pending:
                pending.inputs, pending.fitted = [], []
        self.store.save_models(models)
        self.forecaster = AdaptiveForecaster(self.setup, self.progress, models, self.terms)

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
                read = slice(place, place + 1 + self.forecaster.aheads[-1] * reads_ahead)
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
        lead = own.shift(at, max(self.forecaster.aheads[0], 1)) - at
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
                self._alarms.enterabs(opened + self.terms.deadline, 0, skip)
        self._alarms.run(blocking=False)
        (times, given), inputs = tick.rows, tick.rows[1].copy()
        inputs[1:, : self.setup.own.targets] = np.nan
        forecaster.observe(times, inputs)
        made.forecasts.extend(forecaster.forecast(tick.time, is_timely=tick.is_timely))
        if not self.forecaster.aheads[0]:  # the row may hold the target that was just forecast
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
        if task and terms and not terms.purchase and _task_of(task) == self.setup.own.task:
            self.task, self.terms = task, terms
        else:
            log.error("peer.toml no longer has this live market, so nothing is bought; restart")
            self.terms = self.terms.model_copy(update={"value": 0, "budget": 0})
        terms = self.forecaster.settings = self.terms
        through = self.setup.own.period_end(after, terms.period or _USUAL_PERIOD)
        self._begin_period(after, through, terms.value or 0, terms.budget or 0)

    # Contracts

    @property
    def _needs_renewal(self) -> bool:
        return self.setup.period is not None and self.setup.rounds is None

    def _renewal(self) -> Renewal:
        setup = replace(self.setup, listings=dict(self.setup.listings))
        task, models, period = self.task, self.forecaster.models, setup.period
        assert period is not None
        after = max(period.after, self.progress.time) if self._complaint else period.after

        def renew() -> Callable[[], None]:
            links = list(map(self._dial, self.home.trust.sellers(task.sellers)))
            series, refit = self._history(setup.own), None
            survey = PeriodSurvey(self.home, task, self._column_task(series), setup, after)
            renewed = survey.run(links)
            if models.are_stale(learning.rows_of(signal_of(series), renewed.known), setup.listings):
                refit = self._fit(series, renewed.known, setup.listings)
            return lambda: self._take_up(renewed, refit) if self.setup.period == period else None

        return renew

    def _take_up(self, renewed: Renewed, refit: Refit | None) -> None:
        self.setup = self.forecaster.setup = renewed.setup
        progress, period, listings = self.progress, self.setup.period, self.setup.listings
        assert period is not None
        with self.home.ledger.transaction():
            for key, contract in renewed.contracts.items():
                try:
                    if deal := self._sign(key, contract):
                        progress.contracts[key] = Usage()
                        progress.contracts[key].begin(deal.id, contract.offer.live.after)
                except BudgetError as error:  # a purchase may have spent it meanwhile
                    log.warning("this period goes without %s: %s", listings[key].name, error)
        progress.bought = {key: rows for key, rows in progress.bought.items() if key in listings}
        for key, held in renewed.held.items():
            sold, times = listings[key], held.signal.times
            newest = sold.timetable(self.setup.own).due(period.through)
            read = (times >= self.forecaster.oldest(sold)) & (times <= newest)
            self.forecaster.receive(key, times[read], held.signal.values[read])
        with self.store.transaction():
            if refit:
                self._use(refit)
            self.save(with_setup=True)
        self._subscribe()
        log.info("period %d has %s", period.number, counted(len(progress.contracts), "contract"))

    def _subscribe(self) -> None:
        for key, usage in self.progress.contracts.items():
            if deal := self.home.deals.get(usage.deal):
                self._receive(key, deal)


def _task_of(settings: LearnerSettings) -> dict[str, Any]:
    task = settings.model_dump(mode="json", include={*_COLUMN_KEYS, *_MODEL_KEYS})
    task |= settings.model_dump(mode="json", include={*_LATER_KEYS}, exclude_none=True)
    return task | {"lags": settings.lags or [min(settings.own_lags, default=0)]}
