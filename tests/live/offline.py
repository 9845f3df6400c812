"""A live market's arithmetic with no daemon: real draws, fed to the forecaster tick by tick."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from peer import ladder
from peer.home.settings import LearnerSettings, LiveSettings
from peer.live.forecast import models
from peer.live.forecast.forecaster import Forecaster
from peer.live.forecast.state import Contract
from peer.valuation.columns.align import Signal
from tests.column_market import stock


def until(signal, time):
    rows = signal.times <= time
    return replace(signal, times=signal.times[rows], values=signal.values[rows])


class Offline:
    """Every seller is under contract, and the own rows from `first` on are the ticks."""

    def __init__(self, own, sellers, first, *, rung=ladder.LN60, delay=0, live=None, **task):
        self.settings = LearnerSettings(data=Path("unread"), target="y", **task)
        live = LiveSettings(value=0, budget=0, **(live or {}))
        self.own = Signal(own.times, own.values, own.step)
        history = until(self.own, own.times[first - 1])
        plan, now = models.start(self.settings, live, history, own.names)
        self.bought, supplies, samples = {}, {}, {}
        for key, series in sellers.items():
            drawn = stock(series, rung)
            listed, cells = replace(drawn.description, delay=delay * series.step), drawn.cells(rung)
            scores = listed.codebooks()[rung].decode(cells.codes)
            self.bought[key] = Signal(cells.times, scores, series.step, listed.delay)
            supplies[key] = models.supply_of(plan.own, key, key, "x", listed)
            past = until(self.bought[key], now.time)
            samples[key] = past, rung
            now.bought[key] = [models.track_of(past.times, v) for v in past.values.T]
            now.contracts[key] = Contract(key, now.time, now.time)
        plan = models.admit(plan, supplies, samples, history)
        self.forecaster = Forecaster(plan, now, live)
        self.forecaster.focus()
        self.forecaster.forecast(now.time, self.bought)
        self.plan, self.now = plan, now

    def arrivals(self, row):
        """What reaches the learner for the tick at one of its rows."""
        before, time = self.own.times[row - 1 : row + 1].tolist()
        bought = []
        for key, signal in self.bought.items():
            span = np.array([before, time]) - self.plan.supplies[key].behind
            rows = slice(*np.searchsorted(signal.times, span, "right"))
            found = zip(signal.times[rows].tolist(), signal.values[rows].tolist(), strict=True)
            bought += [(key, *cell) for cell in found]
        return time, self.own.values[row].tolist(), bought

    def tick(self, time, values, bought):
        for cell in bought:
            self.forecaster.receive(*cell)
        self.forecaster.observe(time, values)
        return self.forecaster.forecast(time, {cell[0] for cell in bought})

    def run(self, rows):
        return [self.tick(*self.arrivals(row)) for row in rows]

    @property
    def gain(self):
        return 1 - self.now.tally.market / self.now.tally.alone
