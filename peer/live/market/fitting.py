"""Fitting a live market's models to all that its learner has: its file, ticks and holdings."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from peer import ladder
from peer.base.types import Floats
from peer.data.series import Series
from peer.home.settings import LearnerSettings, LiveSettings
from peer.kinds.columns.model import Bought
from peer.kinds.columns.problem import read_own, signal_of
from peer.kinds.columns.task import ColumnTask
from peer.live.forecast import models
from peer.live.forecast.models import Models
from peer.live.forecast.state import LiveListing, Now, OwnSeries, Recent
from peer.live.market.store import Store

_WIDER = 1.5


def has_widened(fitted: Models, listings: Mapping[str, LiveListing]) -> bool:
    """Whether a column varies far more than it did, as a flag does once it has first been set."""
    first = fitted.horizons[0]
    for place, key in enumerate(first.forecaster.reader.supplies):
        if key in listings:
            now = listings[key].book(ladder.LADDER[0]).deviation
            if (now > _WIDER * first.scale[first.owners == place][: len(now)]).any():
                return True
    return False


@dataclass(frozen=True)
class Refit:
    models: Models
    grams: list[list[Floats]]  # for each horizon

    def apply(self, now: Now) -> None:
        for horizon, grams in zip(now.horizons, self.grams, strict=True):
            horizon.grams = grams
            for pending in horizon.pending:
                pending.inputs, pending.fitted = [], []


class Fitter:
    """The task, with its own models, is kept until the learner's series has grown."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._kept: tuple[LearnerSettings, int, ColumnTask] | None = None

    def history(self, settings: LearnerSettings, own: OwnSeries | None) -> Series:
        """The learner's file, and the rows that came after its last target."""
        settings = settings.model_copy(update={"repeats": settings.repeats or "update"})
        if own is None:
            return read_own(settings)
        series = read_own(settings, own.categories, own.step, own.spacing)
        known = series.times[~np.isnan(series.values[:, 0])]
        last = int(known[-1] if len(known) else series.times[0] - 1)
        rows = Recent(series.times, series.values).updated(
            *self._store.own_rows(last, len(own.names))
        )
        return replace(series, times=rows.times, values=rows.values)

    def task(self, settings: LearnerSettings, live: LiveSettings, series: Series) -> ColumnTask:
        settings = models.with_interval(settings, live)
        rows = models.rows_of(signal_of(series), {})[models.OWN]
        if not self._kept or self._kept[0] != settings or models.has_grown(self._kept[1], rows):
            self._kept = settings, rows, ColumnTask(settings, series)
        return self._kept[2]

    def fit(
        self,
        settings: LearnerSettings,
        live: LiveSettings,
        series: Series,
        bought: Mapping[str, Bought],
        listings: Mapping[str, LiveListing],
    ) -> Refit:
        problem = self.task(settings, live, series).problem
        found = models.fit(problem, settings, live, bought, listings)
        first = self._store.ticks(-(2**63))[:1]
        own, began = signal_of(series), first[0].time if first else int(series.times[-1])
        grams = [models.grams(h, own, bought, began, live.forgetting) for h in found.horizons]
        return Refit(found, grams)
