"""The model that a column purchase trains: fitting, storing, forecasting and exporting."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.base.errors import InputError, StorageError
from peer.base.files import write_private
from peer.base.types import Floats, Table, Times
from peer.data.series import read_series
from peer.game.shapley.values import regression_shapley
from peer.home.holdings import Holding
from peer.home.settings import LearnerSettings
from peer.kinds.columns.held import Decoded, decoded
from peer.valuation.columns import ridge
from peer.valuation.columns.align import Signal
from peer.valuation.columns.baseline import Baseline
from peer.valuation.columns.design import Design, centre_and_scale
from peer.valuation.columns.lags import Lags
from peer.valuation.loss import Loss

_FILE = "columns.npz"
_VERSION = 1
_LAG_KEYS = ("own_lags", "lags", "horizons")


def _standardised(bought: Decoded, until: int) -> Decoded:
    centre, scale = centre_and_scale(bought.signal, until)
    signal = replace(bought.signal, values=(bought.signal.values - centre) / scale)
    centre, scale = bought.centre + bought.scale * centre, bought.scale * scale
    return replace(bought, signal=signal, centre=centre, scale=scale)


def read_own(settings: LearnerSettings) -> tuple[Signal, tuple[str, ...]]:
    """The learner's target, features and any existing forecast, and their names."""
    if settings.target is None:
        raise InputError("name the `target` column to predict")
    existing = [] if settings.baseline is None else [settings.baseline]
    series = read_series(settings, [settings.target, *settings.features, *existing])
    return Signal(series.times, series.values, series.step), series.names


def plan_lags(settings: LearnerSettings) -> list[Lags]:
    """Each horizon's inputs, nearest first. With no horizons there is one model."""
    return _plan(settings.own_lags, settings.lags, settings.horizons, settings.baseline is not None)


def _plan(
    own_lags: Sequence[int], lags: Sequence[int], horizons: Sequence[int], has_baseline: bool
) -> list[Lags]:
    ahead: Sequence[int | None] = sorted(set(horizons)) or [None]
    return [Lags.of(own_lags, lags, horizon, has_baseline) for horizon in ahead]


class _Fit:
    """One horizon's ridge regression."""

    def __init__(self, baseline: Baseline, held_out: Times, bought: Sequence[Signal]) -> None:
        design = baseline.design
        folds = ridge.fold_grams(design, baseline.times, bought)
        self.penalty = ridge.extend_penalty(folds, baseline.penalty)
        self.train, self._test = folds.sum(axis=0), ridge.gram(design, held_out, bought)
        widths = [design.own_width, *map(design.width, bought)]
        self._owners = np.repeat(np.arange(-1, len(bought)), widths)
        self.loss_alone, self.loss_market = (
            ridge.squared_error(self._test, ridge.solve(self.train, self.penalty, used))
            * float(design.scale[0] ** 2 / len(held_out))
            for used in (self._owners < 0, None)
        )

    def shapley(self, players: Sequence[Sequence[int]]) -> Floats:
        """Values and their errors [2, player], in units of the loss."""
        used = np.isfinite(self.penalty)
        base, *groups = (
            np.flatnonzero(used & np.isin(self._owners, members)).tolist()
            for members in ([-1], *players)
        )
        penalty = np.where(used, self.penalty, 0)
        found = regression_shapley(self.train, self._test, base, groups, penalty)
        return np.array([found.values, found.errors]) * self.loss_alone


class ColumnTraining:
    """A model for each horizon, tuned on the training rows. Losses are their hold-out means."""

    def __init__(
        self,
        settings: LearnerSettings,
        baselines: Sequence[Baseline],
        held_out: Times,
        own_names: Sequence[str],
        deliveries: Mapping[str, Decoded],
    ) -> None:
        self._settings = settings
        self._design = baselines[0].design
        self._own_names = own_names
        until = baselines[0].times[-1]
        self._bought = {name: _standardised(found, until) for name, found in deliveries.items()}
        signals = [delivery.signal for delivery in self._bought.values()]
        self._fits = [_Fit(baseline, held_out, signals) for baseline in baselines]
        self.loss = Loss(
            alone=fmean(fit.loss_alone for fit in self._fits),
            market=fmean(fit.loss_market for fit in self._fits),
        )

    def shapley(self, players: Sequence[Sequence[str]]) -> tuple[list[float], list[float]]:
        places = {name: place for place, name in enumerate(self._bought)}
        members = [[places[name] for name in player] for player in players]
        removed = np.mean([fit.shapley(members) for fit in self._fits], axis=0)
        values, errors = (removed / (self.loss.alone or 1)).tolist()
        return values, errors

    def save(self, folder: Path) -> None:
        design = self._design
        arrays: dict[str, Any] = {
            "version": _VERSION,
            "own_names": self._own_names,
            "own_times": design.own.times,
            "step": design.own.step,
            **{key: np.array(getattr(self._settings, key), np.int64) for key in _LAG_KEYS},
            "has_baseline": design.lags.has_baseline,
            "centre": design.centre,
            "scale": design.scale,
            "grams": [fit.train for fit in self._fits],
            "penalties": [fit.penalty for fit in self._fits],
            "deliveries": np.array(list(self._bought), str),
        }
        for place, delivery in enumerate(self._bought.values()):
            arrays |= {
                f"{place}.names": delivery.names,
                f"{place}.times": delivery.signal.times,
                f"{place}.values": delivery.signal.values,
                f"{place}.pace": (delivery.signal.step, delivery.signal.delay),
                f"{place}.centre": delivery.centre,
                f"{place}.scale": delivery.scale,
                f"{place}.shares": delivery.shares,
            }
        archive = io.BytesIO()
        np.savez(archive, **arrays)
        write_private(folder / _FILE, archive.getvalue())


def predict(folder: Path, settings: LearnerSettings) -> Table:
    """Forecasts for the times in the learner's file, and for the later steps that lags allow.

    Where bought data has run out, a forecast comes from the model fitted without it.
    """
    stored, bought = _load(folder)
    own, names = read_own(settings)
    if [n.casefold() for n in names] != [n.casefold() for n in stored["own_names"].tolist()]:
        raise InputError(
            f"the model was trained on {stored['own_names'].tolist()}, but the settings name "
            f"{list(names)}; restore `target`, `features` and `baseline`, or buy again"
        )
    own = replace(own, step=int(stored["step"]))
    if np.isnan(own.values[:, 0]).all():
        raise InputError(f"{settings.data} has no value of {names[0]!r}; add its latest values")
    own_lags, lags, horizons = (stored[key].tolist() for key in _LAG_KEYS)
    plan = _plan(own_lags, lags, horizons, bool(stored["has_baseline"]))
    signals = [delivery.signal for delivery in bought.values()]
    parts = []
    for reads, gram, penalty in zip(plan, stored["grams"], stored["penalties"], strict=True):
        design = Design(own, reads, stored["centre"], stored["scale"])
        ahead = np.arange(1, min(reads.target or reads.bought) + 1)
        times = np.r_[own.times, own.times[-1] + own.step * ahead]
        for part in ridge.batches(times[design.allows(times)], len(gram)):
            forecast, market = _forecast(design, part, signals, gram, penalty)
            parts.append(
                {
                    "time": part.astype("datetime64[us]"),
                    **({"horizon": np.full(len(part), reads.ahead)} if horizons else {}),
                    "forecast": forecast * design.scale[0] + design.centre[0],
                    "actual": own.latest(part, within=1)[:, 0],
                    "uses_bought_data": market,
                }
            )
    order = np.argsort(np.concatenate([part["time"] for part in parts]), kind="stable")
    return {key: np.concatenate([part[key] for part in parts])[order] for key in parts[0]}


def export(folder: Path, grown: Mapping[str, Holding]) -> Table:
    """The bought columns at the learner's times, in their own units. NaN marks a gap."""
    stored, bought = _load(folder)
    bought |= {name: decoded(holding) for name, holding in grown.items()}
    times, step = stored["own_times"], int(stored["step"])
    # Rows that came live run on past the file that the model was trained on.
    newest = max((bought[name].signal.times[-1] for name in grown), default=times[-1])
    times = np.r_[times, np.arange(times[-1] + step, newest + step, step)]
    table = {"time": times.astype("datetime64[us]")}
    for name, delivery in bought.items():
        values = delivery.centre + delivery.scale * delivery.signal.read(times, step)
        table |= {f"{name}.{c}": v for c, v in zip(delivery.names, values.T, strict=True)}
    return table


def level_shares(folder: Path) -> dict[str, Floats]:
    return {name: delivery.shares for name, delivery in _load(folder)[1].items()}


def _forecast(
    design: Design, times: Times, bought: Sequence[Signal], gram: Floats, penalty: Floats
) -> tuple[Floats, NDArray[np.bool_]]:
    """Standardised forecasts, each from the inputs whose deliveries reach its time."""
    reaches = [np.ones((len(times), design.own_width), np.bool_)]
    for signal in bought:
        moments = design.moments(times, signal.delay)
        end = signal.times[-1] + max(signal.step, design.own.step)
        within = (moments >= signal.times[0]) & (moments < end)
        reaches.append(np.repeat(within, signal.values.shape[1], axis=1))
    used = np.hstack(reaches) & np.isfinite(penalty)
    inputs = design.inputs(times, bought)
    forecast = np.empty(len(times))
    changes = np.flatnonzero((used[1:] != used[:-1]).any(axis=1)) + 1
    for rows in np.split(np.arange(len(times)), changes):
        if len(rows):
            forecast[rows] = inputs[rows] @ ridge.solve(gram, penalty, used[rows[0]])
    return forecast, np.asarray(used[:, design.own_width :].any(axis=1))


def _load(folder: Path) -> tuple[Table, dict[str, Decoded]]:
    try:
        with np.load(folder / _FILE) as archive:
            stored = dict(archive)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise StorageError(f"cannot read the model in {folder} ({error}); buy again") from error
    if stored.get("version") != _VERSION:
        raise StorageError(f"the model in {folder} is from another version; upgrade peermarket")
    bought = {
        name: Decoded(
            tuple(stored[f"{i}.names"].tolist()),
            Signal(stored[f"{i}.times"], stored[f"{i}.values"], *stored[f"{i}.pace"].tolist()),
            stored[f"{i}.centre"],
            stored[f"{i}.scale"],
            stored[f"{i}.shares"],
        )
        for i, name in enumerate(stored["deliveries"].tolist())
    }
    return stored, bought
