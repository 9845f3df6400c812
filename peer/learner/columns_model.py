"""The model that a column purchase trains: fitting, storing, forecasting and exporting."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.data.series import read_series
from peer.errors import InputError, StorageError
from peer.files import write_private
from peer.game.shapley import regression_shapley
from peer.settings import LearnerSettings
from peer.valuation.columns import ridge
from peer.valuation.columns.align import Signal
from peer.valuation.columns.baseline import Baseline
from peer.valuation.columns.codes import Floats, Times
from peer.valuation.columns.design import Design, centre_and_scale

Table = dict[str, NDArray[Any]]

_FILE = "columns.npz"
_VERSION = 1


@dataclass(frozen=True)
class Delivery:
    """Bought columns. A value, in its own unit, is `centre + scale * signal`."""

    names: tuple[str, ...]
    signal: Signal
    centre: Floats
    scale: Floats

    def standardised(self, until: int) -> "Delivery":
        centre, scale = centre_and_scale(self.signal, until)
        signal = replace(self.signal, values=(self.signal.values - centre) / scale)
        return Delivery(self.names, signal, self.centre + self.scale * centre, self.scale * scale)


def read_own(settings: LearnerSettings) -> tuple[Signal, tuple[str, ...]]:
    """The learner's target and features, and their names."""
    if settings.target is None:
        raise InputError("name the `target` column to predict")
    series = read_series(settings, [settings.target, *settings.features])
    return Signal(series.times, series.values, series.step), series.names


class ColumnTraining:
    """Ridge regression, fitted and tuned on the training rows and scored on the hold-out."""

    def __init__(
        self,
        baseline: Baseline,
        held_out: Times,
        own_names: Sequence[str],
        deliveries: Mapping[str, Delivery],
    ) -> None:
        self._design = design = baseline.design
        self._own_names = own_names
        self._bought = {
            name: delivery.standardised(baseline.times[-1]) for name, delivery in deliveries.items()
        }
        signals = [delivery.signal for delivery in self._bought.values()]
        folds = ridge.fold_grams(design, baseline.times, signals)
        self._penalty = ridge.extend_penalty(folds, baseline.penalty)
        self._train, self._test = folds.sum(axis=0), ridge.gram(design, held_out, signals)
        own = np.arange(len(self._penalty)) < design.own_width
        self.loss_alone, self.loss_market = (
            ridge.squared_error(self._test, ridge.solve(self._train, self._penalty, used))
            * float(design.scale[0] ** 2 / len(held_out))
            for used in (own, None)
        )

    def shapley(self, players: Sequence[Sequence[str]]) -> tuple[list[float], list[float]]:
        widths = [len(self._design.lags) * len(found.names) for found in self._bought.values()]
        owners = np.repeat(np.arange(-1, len(widths)), [self._design.own_width, *widths])
        used = np.isfinite(self._penalty)
        places = {name: place for place, name in enumerate(self._bought)}
        base, *groups = (
            np.flatnonzero(used & np.isin(owners, members)).tolist()
            for members in ([-1], *([places[name] for name in player] for player in players))
        )
        penalty = np.where(used, self._penalty, 0)
        found = regression_shapley(self._train, self._test, base, groups, penalty)
        return found.values.tolist(), found.errors.tolist()

    def save(self, folder: Path) -> None:
        design = self._design
        arrays: dict[str, Any] = {
            "version": _VERSION,
            "own_names": self._own_names,
            "own_times": design.own.times,
            "step": design.own.step,
            "own_lags": np.array(design.own_lags, np.int64),
            "lags": design.lags,
            "centre": design.centre,
            "scale": design.scale,
            "gram": self._train,
            "penalty": self._penalty,
            "deliveries": np.array(list(self._bought), str),
        }
        for place, delivery in enumerate(self._bought.values()):
            arrays |= {
                f"{place}.names": delivery.names,
                f"{place}.times": delivery.signal.times,
                f"{place}.values": delivery.signal.values,
                f"{place}.step": delivery.signal.step,
                f"{place}.centre": delivery.centre,
                f"{place}.scale": delivery.scale,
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
            f"{list(names)}; restore `target` and `features`, or buy again"
        )
    own = replace(own, step=int(stored["step"]))
    lags = stored["own_lags"].tolist(), stored["lags"].tolist()
    design = Design(own, *lags, stored["centre"], stored["scale"])
    if not len(design.known_times):
        raise InputError(f"{settings.data} has no value of {names[0]!r}; add its latest values")
    signals = [delivery.signal for delivery in bought.values()]
    ahead = np.arange(1, min(design.own_lags or design.lags) + 1)
    times = np.r_[own.times, own.times[-1] + own.step * ahead]
    times = times[design.allows(times)]
    forecast, market = zip(
        *(
            _forecast(design, part, signals, stored["gram"], stored["penalty"])
            for part in ridge.batches(times, len(stored["gram"]))
        ),
        strict=True,
    )
    return {
        "time": times.astype("datetime64[us]"),
        "forecast": np.concatenate(forecast) * design.scale[0] + design.centre[0],
        "actual": own.latest(times, within=1)[:, 0],
        "uses_bought_data": np.concatenate(market),
    }


def export(folder: Path) -> Table:
    """The bought columns at the learner's times, in their own units. NaN marks a gap."""
    stored, bought = _load(folder)
    times = stored["own_times"]
    table = {"time": times.astype("datetime64[us]")}
    for name, delivery in bought.items():
        values = delivery.centre + delivery.scale * delivery.signal.read(times, int(stored["step"]))
        table |= {f"{name}.{c}": v for c, v in zip(delivery.names, values.T, strict=True)}
    return table


def _forecast(
    design: Design, times: Times, bought: Sequence[Signal], gram: Floats, penalty: Floats
) -> tuple[Floats, NDArray[np.bool_]]:
    """Standardised forecasts, each from the inputs whose deliveries reach its time."""
    moments = design.moments(times)
    reaches = [np.ones((len(times), design.own_width), np.bool_)]
    for signal in bought:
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


def _load(folder: Path) -> tuple[Table, dict[str, Delivery]]:
    try:
        with np.load(folder / _FILE) as archive:
            stored = dict(archive)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise StorageError(f"cannot read the model in {folder} ({error}); buy again") from error
    if stored.get("version") != _VERSION:
        raise StorageError(f"the model in {folder} is from another version; upgrade peermarket")
    bought = {
        name: Delivery(
            tuple(stored[f"{i}.names"].tolist()),
            Signal(stored[f"{i}.times"], stored[f"{i}.values"], int(stored[f"{i}.step"])),
            stored[f"{i}.centre"],
            stored[f"{i}.scale"],
        )
        for i, name in enumerate(stored["deliveries"].tolist())
    }
    return stored, bought
