"""The state that a live market starts from: the stored one, or a new one if its task changed."""

import logging
from pathlib import Path

import numpy as np

from peer.base import clock
from peer.home.home import Home
from peer.home.settings import LearnerSettings, LiveSettings
from peer.kinds.columns.model import Bought
from peer.learner import history
from peer.live.forecast import models
from peer.live.forecast.forecaster import LiveForecaster
from peer.live.forecast.models import Models
from peer.live.forecast.pace import Pace
from peer.live.forecast.state import Horizon, Now, OwnSeries, Recent, Setup
from peer.live.market import holdings, pay
from peer.live.market.fitting import Fitter
from peer.live.market.store import Store
from peer.v1 import live_pb2 as pb

log = logging.getLogger("peer")


class Starter:
    def __init__(
        self, home: Home, store: Store, fitter: Fitter, task: LearnerSettings, terms: LiveSettings
    ) -> None:
        self._home, self._store, self._fitter = home, store, fitter
        self._task, self._terms = task, terms

    def forecaster(self) -> tuple[LiveForecaster, bool]:
        """It, and whether it is new."""
        stored, task = self._store.load(), models.task_of(self._task)
        if stored and not Path(stored[0].own.task["data"]).exists():  # the file has been moved
            stored[0].own.task["data"] = task["data"]
        if stored is None or stored[0].own.task != task:
            return self._begin(stored), True
        fitted = self._store.models() or self._refit(*stored)
        return LiveForecaster(*stored, fitted, self._terms), False

    def _refit(self, setup: Setup, now: Now) -> Models:
        """For a state with no models, such as release 1's."""
        bought = {}
        for key in now.contracts:
            sold = setup.listings[key]
            rows = now.bought.get(key) or Recent.none(len(sold.description.names))
            unheld = Bought(sold.description.names, sold.signal(rows), sold.shares)
            bought[key] = holdings.read(self._home, sold) or unheld
        series = self._fitter.history(self._task, setup.own)
        refit = self._fitter.fit(self._task, self._terms, series, bought, setup.listings)
        refit.apply(now)
        self._store.save(now, setup=setup, models=refit.models)
        return refit.models

    def _begin(self, before: tuple[Setup, Now] | None) -> LiveForecaster:
        """With the learner's own models, as of its last target."""
        task, read_as = models.task_of(self._task), None
        if before:
            log.warning("[learner] has changed, so the live models start afresh")
            if before[0].period:
                pay.end_period(self._home, self._store, *before)
            if all(before[0].own.task[key] == task[key] for key in models.COLUMN_KEYS):
                read_as = before[0].own
            else:
                self._store.forget_rows()
        series = self._fitter.history(self._task, read_as)
        refit = self._fitter.fit(self._task, self._terms, series, {}, {})
        metric = models.objective_of(self._task).metric
        extremes = [each.reduce(series.values).tolist() for each in (np.fmin, np.fmax)]
        names, categories = list(series.names), dict(series.categories)
        own = OwnSeries(task, names, series.step, series.spacing, categories, metric, extremes)
        last = history.last_period(self._home)
        setup = Setup(own, periods=last.number if last else 0)
        newest = int(series.times[~np.isnan(series.values[:, 0])][-1])
        lag = clock.now() - newest
        pace = before[1].pace if before else Pace(lag, lag)
        horizons = [Horizon(grams) for grams in refit.grams]
        now = Now(newest, pace, Recent(series.times, series.values), horizons)
        forecaster = LiveForecaster(setup, now, refit.models, self._terms)
        # A forecast of the tick's own time is of a target that is known, so it is not scored.
        forecasts = forecaster.forecast(newest, is_timely=forecaster.aheads[0] > 0)
        first = pb.Tick(time=newest, forecasts=forecasts)
        self._store.save(now, setup=setup, models=refit.models, tick=first)
        return forecaster
