"""A column purchase's stored model, and what is made from it: forecasts and exports."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from peer.base import clock
from peer.base.archive import archived
from peer.base.errors import InputError
from peer.base.types import Table, Times
from peer.home.holdings import Holding
from peer.home.settings import LearnerSettings
from peer.kinds.base import Predictor
from peer.kinds.columns import problem
from peer.kinds.columns.align import Signal
from peer.kinds.columns.forecaster import Forecaster
from peer.kinds.columns.held import Bought, bought_of
from peer.kinds.columns.inputs import Inputs
from peer.models import stored
from peer.models.linear import patterns

log = logging.getLogger("peer")


@archived("columns.Stored")
@dataclass(frozen=True, kw_only=True)
class SeriesModel(Predictor):
    """Each tuple has a forecaster for each horizon and target, fitted up to its `through`."""

    names: tuple[str, ...]  # of the learner's columns
    categories: Mapping[str, tuple[str, ...]]
    own: Signal  # the learner's times, with no values
    bought: Mapping[str, Bought]
    shipped: tuple[Forecaster, ...]
    shipped_through: int
    scored: tuple[Forecaster, ...]  # these gave the loss
    scored_through: int

    @property
    def listings(self) -> list[str]:
        """The names of those that its forecasts read."""
        return list(dict.fromkeys(name for each in self.shipped for name in each.listings))

    @property
    def signals(self) -> dict[str, Signal]:
        return {name: each.signal for name, each in self.bought.items()}

    def reading(self, holdings: Mapping[str, Holding]) -> Self:
        """A holding may have only its latest deliveries. The rows that were trained on stay."""
        later = {n: self.bought[n].extended(holdings[n]) for n in self.listings if n in holdings}
        return replace(self, bought={**self.bought, **later})

    def read_own(self, settings: LearnerSettings) -> Signal:
        """The learner's file, read as it was in training."""
        series = problem.read_own(settings, self.categories, self.own.step, self.own.spacing)
        if [n.casefold() for n in series.names] != [n.casefold() for n in self.names]:
            raise InputError(
                f"the model was trained on {list(self.names)}, but the settings name "
                f"{list(series.names)}; restore `target`, `features` and `baseline`, or buy again"
            )
        for name, values in zip(self.names, series.values.T[: len(settings.targets)], strict=False):
            if np.isnan(values).all():
                raise InputError(f"{settings.data} has no value of {name!r}; add its latest values")
        return problem.signal_of(series)

    def predict(self, settings: LearnerSettings) -> Table:
        own = self.read_own(settings)
        for name, last in self.lacking(own).items():
            held_to = (
                "" if last is None else f", whose last value before them is of {clock.iso(last)}"
            )
            log.warning("the newest forecasts lack %s%s; buy its later rows", name, held_to)
        return self.forecast(own)

    def forecast(self, own: Signal) -> Table:
        """For the learner's times, and the later steps that lags allow."""
        return self.tabulate(own, [_times(each.reader.inputs, own, None) for each in self.shipped])

    def due(self, own: Signal, issued: int) -> list[Times]:
        """For each forecaster, the times past its target's last that can be forecast by then."""
        found = []
        for inputs in (each.reader.inputs for each in self.shipped):
            times = _times(inputs, own, inputs.last_known(own))
            found.append(times[times <= inputs.through(own, issued)])
        return found

    def tabulate(self, own: Signal, wanted: Sequence[Times]) -> Table:
        """The forecasts for each horizon's times.

        The hold-out's rows get the forecasts that were scored. Earlier rows are marked `in_sample`.
        """
        parts: list[Table] = []
        for shipped, scored, times in zip(self.shipped, self.scored, wanted, strict=True):
            edges = times.searchsorted([self.scored_through, self.shipped_through], "right")
            for forecaster, some in zip(
                (shipped, scored, shipped), np.split(times, edges), strict=True
            ):
                if len(some) or not parts:
                    table = tabulated(forecaster, own, self.signals, some)
                    parts.append(table | {"in_sample": some <= self.scored_through})
        return in_order(parts)

    def lacking(self, own: Signal) -> dict[str, int | None]:
        """The listings whose freshest value the newest forecasts lack, with each one's last time.

        Those forecasts are made at the last known target. Any that lie further ahead are not due.
        """
        found = {}
        for forecaster in self.shipped:
            inputs = forecaster.reader.inputs
            made = inputs.last_known(own) if inputs.ahead else int(own.times[-1])
            times = _times(inputs, own, made - own.step)
            through = inputs.through(own, inputs.next_gate(own) if inputs.gate else made)
            newest = times[times <= through][-1:]
            for name in forecaster.listings if len(newest) else ():
                signal, lags = self.bought[name].signal, forecaster.reader.supplies[name].lags
                if np.isnan(inputs.bought(own, signal, lags[:1], newest)).all():
                    filled = signal.times[~np.isnan(signal.values).all(axis=1)]
                    earlier = filled[filled <= newest[0]]
                    found[name] = int(earlier[-1]) if len(earlier) else None
        return found

    def export(self, grown: Mapping[str, Holding]) -> Table:
        """The bought columns at the learner's times, in their own units. NaN marks a gap."""
        own, bought = self.own, {**self.bought, **bought_of(grown)}
        # Rows that came live run on past the file that the model was trained on.
        newest = max((bought[name].signal.times[-1] for name in grown), default=own.times[-1])
        later = own.calendar.shift(
            own.times[-1:], np.arange(1, (newest - own.times[-1]) // own.step + 3)
        )
        times = np.r_[own.times, later[own.calendar.shift(later, -1) < newest]]
        table = {"time": shown_times(own, times)}
        for name, each in bought.items():
            values = each.signal.read(times, own)
            table |= {f"{name}.{c}": v for c, v in zip(each.names, values.T, strict=True)}
        return table


def load(folder: Path) -> SeriesModel:
    model: SeriesModel = stored.read(folder, "columns")
    return model


def _times(inputs: Inputs, own: Signal, after: int | None) -> Times:
    """Those for which a forecast can be made."""
    ahead = np.arange(1, inputs.steps_past + 1)
    later = own.calendar.shift(own.times[-1:], ahead)
    if gate := inputs.gate:  # the day after the last target's, and any that the file has begun
        last, begun = own.calendar.instants(np.array([inputs.last_known(own), own.times[-1]]))
        is_dated = own.calendar.dates  # a day's row comes once that day has ended
        issued = (
            inputs.next_gate(own) if is_dated else max(gate.on_day_of(last), gate.before(begun))
        )
        later = later[inputs.issued(own, later) <= issued]
    times = np.r_[own.times, later]
    if after is not None:
        times = times[times > after]
    return np.asarray(times[inputs.allows(own, times)])


def tabulated(
    forecaster: Forecaster, own: Signal, bought: Mapping[str, Signal], times: Times
) -> Table:
    found, inputs = forecaster.forecast(own, bought, times), forecaster.reader.inputs
    quantiles = forecaster.alone.objective.quantiles
    names = np.array(list(forecaster.reader.supplies), str)
    lacking, kinds = list[str](), np.empty(len(times), np.intp)
    for rows, missing in patterns(~found.used & bool(forecaster.market)):
        kinds[rows] = len(lacking)
        lacking.append(" ".join(names[missing]))
    return {
        "time": shown_times(own, times),
        **({"target": np.full(len(times), inputs.label)} if inputs.label else {}),
        **({"horizon": np.full(len(times), inputs.horizon)} if inputs.horizon else {}),
        **({"issued": inputs.issued(own, times).astype("M8[us]")} if inputs.gate else {}),
        "forecast": found.market[:, 0],
        **{f"q{level:g}": found.market[:, at] for at, level in enumerate(quantiles, 1)},
        "actual": inputs.actual(own, times),
        "uses_bought_data": np.asarray(found.used.any(axis=1)),
        "without": np.array(lacking, str)[kinds],
        "alone": found.alone[:, 0],
    }


def in_order(parts: list[Table]) -> Table:
    """One table, by time and then in the order of the parts."""
    order = np.argsort(np.concatenate([part["time"] for part in parts]), kind="stable")
    return {key: np.concatenate([part[key] for part in parts])[order] for key in parts[0]}


def shown_times(own: Signal, times: Times) -> Any:
    """True instants. A date with no time of day is that date's midnight in UTC."""
    calendar = own.calendar
    return (calendar.wall if calendar.dates else calendar.instants)(times).astype("M8[us]")
