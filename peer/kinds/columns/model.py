"""A column purchase's stored model, and what is made from it: forecasts and exports."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from peer.base.archive import archived, from_arrays
from peer.base.errors import InputError
from peer.base.types import Floats, Table, Times
from peer.home.holdings import Holding
from peer.home.settings import LearnerSettings
from peer.kinds.columns import held, problem
from peer.kinds.columns.align import Signal
from peer.kinds.columns.alone import target_at
from peer.kinds.columns.forecaster import Forecaster, Reader, Supply
from peer.kinds.columns.inputs import Feature, Inputs
from peer.kinds.model_files import model_arrays, write_model
from peer.models.linear import Ridge, patterns
from peer.models.model import Model
from peer.models.objectives import Objective

_FILE = "columns.npz"
_VERSION = 2


@archived("columns.Bought")
@dataclass(frozen=True)
class Bought:
    """What is held of a listing, decoded to the columns' own units."""

    names: tuple[str, ...]
    signal: Signal
    shares: Floats  # of the levels, by which it was decoded


@archived("columns.Stored")
@dataclass(frozen=True, kw_only=True)
class Stored:
    """Each tuple has a forecaster for each horizon, fitted to the rows up to its `through`."""

    names: tuple[str, ...]  # of the learner's columns
    categories: Mapping[str, tuple[str, ...]]
    own: Signal  # the learner's times, with no values
    bought: Mapping[str, Bought]
    shipped: tuple[Forecaster, ...]
    shipped_through: int
    scored: tuple[Forecaster, ...]  # these gave the loss
    scored_through: int


def bought_of(holdings: Mapping[str, Holding]) -> dict[str, Bought]:
    return {name: _in_own_units(held.decoded(holding)) for name, holding in holdings.items()}


def _in_own_units(decoded: held.Decoded) -> Bought:
    values = decoded.signal.values  # changed in place, since they may be many
    values *= decoded.scale
    values += decoded.centre
    return Bought(decoded.names, decoded.signal, decoded.shares)


def write(folder: Path, stored: Stored) -> None:
    write_model(folder / _FILE, _VERSION, stored)


def load(folder: Path) -> Stored:
    with model_arrays(folder / _FILE, 1, _VERSION) as arrays:
        is_old = arrays["version"] == 1
        stored: Stored = (
            _from_version_1(arrays) if is_old else from_arrays(arrays, "model", "columns")
        )
    return stored


def predict(
    folder: Path, settings: LearnerSettings, grown: Mapping[str, Holding] | None = None
) -> Table:
    """Forecasts for the times in the learner's file, and for the later steps that lags allow.

    The hold-out's rows get the forecasts that were scored. Earlier rows are marked `in_sample`.
    """
    stored = load(folder)
    series = problem.read_own(settings, stored.categories, stored.own.step, stored.own.spacing)
    if [n.casefold() for n in series.names] != [n.casefold() for n in stored.names]:
        raise InputError(
            f"the model was trained on {list(stored.names)}, but the settings name "
            f"{list(series.names)}; restore `target`, `features` and `baseline`, or buy again"
        )
    own = problem.signal_of(series)
    if np.isnan(own.values[:, 0]).all():
        raise InputError(
            f"{settings.data} has no value of {stored.names[0]!r}; add its latest values"
        )
    bought = {name: b.signal for name, b in {**stored.bought, **bought_of(grown or {})}.items()}
    parts = []
    for shipped, scored in zip(stored.shipped, stored.scored, strict=True):
        inputs = shipped.reader.inputs
        ahead = np.arange(1, min(inputs.target_lags, default=inputs.ahead) + 1)
        times = np.r_[own.times, own.calendar.shift(own.times[-1:], ahead)]
        times = times[inputs.allows(own, times)]
        edges = times.searchsorted([stored.scored_through, stored.shipped_through], "right")
        for forecaster, some in zip(
            (shipped, scored, shipped), np.split(times, edges), strict=True
        ):
            table = tabulated(forecaster, own, bought, some)
            parts.append(table | {"in_sample": some <= stored.scored_through})
    return in_order(parts)


def tabulated(
    forecaster: Forecaster, own: Signal, bought: Mapping[str, Signal], times: Times
) -> Table:
    found, horizon = forecaster.forecast(own, bought, times), forecaster.reader.inputs.horizon
    quantiles = forecaster.alone.objective.quantiles
    names = np.array(list(forecaster.reader.supplies), str)
    lacking, kinds = list[str](), np.empty(len(times), np.intp)
    for rows, missing in patterns(~found.used & bool(forecaster.market)):
        kinds[rows] = len(lacking)
        lacking.append(" ".join(names[missing]))
    return {
        "time": shown_times(own, times),
        **({"horizon": np.full(len(times), horizon)} if horizon else {}),
        "forecast": found.market[:, 0],
        **{f"q{level:g}": found.market[:, at] for at, level in enumerate(quantiles, 1)},
        "actual": target_at(own, times),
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


def export(folder: Path, grown: Mapping[str, Holding]) -> Table:
    """The bought columns at the learner's times, in their own units. NaN marks a gap."""
    stored = load(folder)
    own, bought = stored.own, {**stored.bought, **bought_of(grown)}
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


def _from_version_1(old: Mapping[str, Any]) -> Stored:
    """That format kept a Gram matrix of [1, standardised inputs, target] for each horizon."""
    own = Signal(old["own_times"], np.zeros((len(old["own_times"]), 0)), int(old["step"]))
    bought = {}
    for at, name in enumerate(old["deliveries"].tolist()):
        values = old[f"{at}.centre"] + old[f"{at}.scale"] * old[f"{at}.values"]
        signal = Signal(old[f"{at}.times"], values, *old[f"{at}.pace"].tolist())
        bought[name] = Bought(tuple(old[f"{at}.names"].tolist()), signal, old[f"{at}.shares"])
    count = len(old["centre"]) - int(old["has_baseline"])
    forecasters = []
    horizons = np.unique(old["horizons"]).tolist() or [None]
    for horizon, gram, penalty in zip(horizons, old["grams"], old["penalties"], strict=True):
        inputs = Inputs(
            horizon=horizon,
            own_lags=tuple(old["own_lags"].tolist()),
            lags=tuple(old["lags"].tolist()),
            features=tuple(Feature(column, (horizon or 0,), None) for column in range(1, count)),
            baseline=count if old["has_baseline"] else None,
        )
        supplies = {
            name: Supply(inputs.lags_of(each.signal.delay, own), len(each.names))
            for name, each in bought.items()
        }
        columns = [0] * len(inputs.target_lags) + list(range(1, len(old["centre"])))
        centre, scale = (
            np.concatenate(
                [
                    old[key][columns],
                    *(
                        np.tile(old[f"{i}.{key}"], len(s.lags))
                        for i, s in enumerate(supplies.values())
                    ),
                    old[key][:1],
                ]
            )
            for key in ("centre", "scale")
        )
        mean = gram[0, 1:] / gram[0, 0]
        moments = gram[1:, 1:] / gram[0, 0] - np.outer(mean, mean)
        ridge = Ridge(centre + mean * scale, scale, moments, penalty[1:] / gram[0, 0])
        market = Model(Objective(), ridge=ridge)
        alone = Model(Objective(), ridge=ridge.first(len(columns)))
        limits = np.array([[-np.inf], [np.inf]])
        helped = np.isfinite(ridge.penalty[len(columns) :]).any()
        forecasters.append(
            Forecaster(Reader(inputs, supplies), alone, market if helped else None, limits)
        )
    through = int(own.times[-1])
    return Stored(
        names=tuple(old["own_names"].tolist()),
        categories={},
        own=own,
        bought=bought,
        shipped=tuple(forecasters),
        shipped_through=through,
        scored=tuple(forecasters),
        scored_through=through,
    )
