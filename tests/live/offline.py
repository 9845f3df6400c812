"""A live market's arithmetic with no daemon: real draws, fed to the forecaster tick by tick."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from peer import ladder
from peer.home.settings import LearnerSettings, LiveSettings
from peer.kinds.columns.held import Bought
from peer.kinds.columns.problem import Problem
from peer.kinds.columns.wire import pack_description
from peer.live import learning
from peer.live.learning import AdaptiveForecaster
from peer.live.state import Horizon, LiveListing, OwnSeries, Pace, Progress, Recent, Setup, Usage
from tests.column_market import stock
from tests.support import all_cells


def until(series, time):
    rows = series.times <= time
    return replace(series, times=series.times[rows], values=series.values[rows])


class Offline:
    """Every seller is under contract, and the own rows from `first` on are the ticks."""

    def __init__(self, own, sellers, first, *, rung=ladder.LN60, delay=0, live=None, **task):
        task = {"data": Path("unread"), "target": own.names[0], "model": "linear"} | task
        self.settings = settings = LearnerSettings(**task)
        live = LiveSettings(value=0, budget=0, **(live or {}))
        self.own, time = own, int(own.times[first - 1])
        history = until(own, time)
        problem = Problem(learning.with_interval(settings, live), history)
        metric = learning.objective_of(settings).metric
        setup = Setup(OwnSeries({}, list(own.names), own.step, own.spacing, metric=metric))
        progress = Progress(time, Pace(0, 0), Recent(history.times, history.values), [])
        self.setup, self.progress, self.bought, held = setup, progress, {}, {}
        for key, series in sellers.items():
            drawn = stock(series, rung)
            listed, cells = (
                replace(drawn.description, delay=delay * series.step),
                all_cells(drawn, rung),
            )
            behind = min(
                min(each.lags_of(listed, problem.own)) - each.ahead for each in problem.plan
            )
            content = pack_description(listed).SerializeToString()
            sold = setup.listings[key] = LiveListing(key, key, content, listed.shares, behind)
            book = sold.book(rung)
            values = book.mean + book.deviation * book.decode(cells.codes)
            self.bought[key] = sold.signal(Recent(cells.times, values))
            past = until(self.bought[key], sold.timetable(setup.own).due(time))
            held[key] = Bought(listed.names, past, listed.shares)
            progress.bought[key], progress.contracts[key] = (
                Recent(past.times, past.values),
                Usage(key),
            )
        self.models = learning.fit(problem, settings, live, held, setup.listings)
        for fitted in self.models.horizons:
            grams = learning.grams(fitted, problem.own, held, time, live.forgetting)
            progress.horizons.append(Horizon(grams))
        self.forecaster = AdaptiveForecaster(setup, progress, self.models, live)
        self.forecaster.forecast(time)

    def arrivals(self, row):
        """What reaches the learner for the tick at one of its rows."""
        times, bought = self.own.times[row - 1 : row + 1].tolist(), {}
        for key, signal in self.bought.items():
            due = self.setup.listings[key].timetable(self.setup.own).due
            rows = slice(*np.searchsorted(signal.times, list(map(due, times)), "right"))
            bought[key] = signal.times[rows], signal.values[rows]
        return (self.own.times[[row]], self.own.values[[row]]), bought

    def tick(self, own, bought, without=()):
        for key, rows in bought.items():
            if key not in without:
                self.forecaster.receive(key, *rows)
        self.forecaster.observe(*own)
        return self.forecaster.forecast(int(own[0][0]))

    def run(self, rows, without=()):
        return [self.tick(*self.arrivals(row), without) for row in rows]

    @property
    def loss(self):
        return self.progress.tally.loss(self.setup.own.metric)
