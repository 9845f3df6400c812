"""What release 1 kept in its purchases' folders: deliveries as transcripts, and models by kind."""

import logging
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer import kinds
from peer.base.archive import read_npz
from peer.base.errors import ProtocolError, StorageError
from peer.home.deals import Deal
from peer.home.holdings import Delivery
from peer.home.home import RUNS_FOLDER, Home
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
from peer.learner.deal import Evidence, chunks_in
from peer.models import stored
from peer.models.linear import Ridge
from peer.models.model import Model
from peer.models.objectives import Objective
from peer.v1 import market_pb2 as pb

log = logging.getLogger("peer")


def hold_deliveries(home: Home, deals: Sequence[Deal]) -> bool:
    """Hold the data of these settled deals. False if a damaged transcript may yet be restored."""
    is_finished = True
    for deal in deals:
        try:
            delivery = _transcribed(home, deal)
        except StorageError as error:
            log.warning("the data of deal %s cannot be read: %s", deal.id[:12], error)
            is_finished = False
        except ProtocolError as error:
            log.warning("the data of deal %s is not held: %s", deal.id[:12], error)
        else:
            home.holdings.add(deal.peer, deal.id, delivery)
    return is_finished


def _transcribed(home: Home, deal: Deal) -> Delivery:
    folder, offer = home.path / RUNS_FOLDER / deal.purchase, deal.contract.offer
    evidence = Evidence(home, folder)
    chunks = [pb.Chunk.FromString(each.body) for each in chunks_in(evidence.delivered(deal.id))]
    interview = evidence.measured(deal.peer) if chunks else []
    for listing in pb.Catalog.FromString(interview[1].body).listings if interview else ():
        if listing.name == offer.listing and (kind := kinds.of(listing)):
            delivery = Delivery(listing, offer.epsilon, chunks)
            kind.keys(delivery)  # one that was paid for unchecked may not even parse
            return delivery
    raise ProtocolError(f"{folder} has no transcript of it")


def rewrite_models(files: Sequence[Path]) -> bool:
    """Write today's file beside each. False if a damaged one may yet be restored."""
    is_finished = True
    for path in files:
        try:
            old = read_npz(path.read_bytes())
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
