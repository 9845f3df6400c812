"""Release 1's models, which had a layout for each kind, as today's model file."""

import logging
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.kinds.columns.align import Signal
from peer.kinds.columns.forecaster import BoughtLags, Forecaster, Regressors
from peer.kinds.columns.held import Bought
from peer.kinds.columns.inputs import Feature, Inputs
from peer.kinds.columns.model import SeriesModel
from peer.kinds.rows.linear import Linear
from peer.kinds.rows.model import RowModel
from peer.kinds.rows.released import DeliveredMoments, HeldMoments, View
from peer.kinds.rows.space import Space
from peer.kinds.rows.stacking import Stack
from peer.models import stored
from peer.models.linear import Ridge
from peer.models.model import Model
from peer.models.objectives import Objective

log = logging.getLogger("peer")


def upgrade(files: Sequence[Path]) -> bool:
    """Write today's file beside each. False if a damaged one may yet be restored."""
    is_finished = True
    for path in files:
        try:
            with np.load(path, allow_pickle=False) as old:
                model = _series_model(old) if path.stem == "columns" else _row_model(old)
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            log.warning("the model %s is damaged (%s); restore or delete it", path, error)
            is_finished = False
        else:
            stored.write(path.parent, model)
    return is_finished


def _series_model(old: Mapping[str, Any]) -> SeriesModel:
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
            name: BoughtLags(inputs.lags_of(each.signal, own), len(each.names))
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
            Forecaster(Regressors(inputs, supplies), alone, market if helped else None, limits)
        )
    through = int(own.times[-1])
    return SeriesModel(
        names=tuple(old["own_names"].tolist()),
        categories={},
        own=own,
        bought=bought,
        shipped=tuple(forecasters),
        shipped_through=through,
        scored=tuple(forecasters),
        scored_through=through,
    )


def _row_model(file: Mapping[str, NDArray[Any]]) -> RowModel:
    def moments_at(place: int) -> HeldMoments:
        part = {
            key.removeprefix(f"{place}."): file[key] for key in file if key.startswith(f"{place}.")
        }
        noise, second = part["noise"].tolist(), part["second"].astype(np.float64)
        view = View(part["centre"], float(part["radius"]), part["offset"], second, *noise[:2])
        labels = tuple(part["classes"].tolist()), tuple(part["target_range"].tolist()) or None
        moments = part["cross"], part["totals"], noise[2], noise[3]
        return HeldMoments(DeliveredMoments(int(part["rows"]), view, *moments, *labels), None)

    linear = Linear(file["weights"], file["intercepts"])
    space = Space(linear.weights.shape[1], str(file["space"]), unit=bool(file["unit"]))
    purchases = {name: moments_at(at) for at, name in enumerate(file["sellers"].tolist())}
    return RowModel(Stack(linear), space, tuple(file["classes"].tolist()), purchases)
