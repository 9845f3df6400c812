"""A live market's state as release 1 stored it, in today's terms.

Its values were standardised, and it kept no listings. Its models are not read: they are fitted
again from the learner's rows and holdings, which are all still there.
"""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from peer import ladder
from peer.base import clock
from peer.kinds.columns import wire
from peer.learner.results import TracePoint
from peer.live.forecast.pace import Pace
from peer.live.forecast.state import (
    Horizon,
    LiveListing,
    Now,
    OwnSeries,
    Pending,
    Period,
    Recent,
    Setup,
    Tab,
    read_array,
)
from peer.live.forecast.tally import Tally

Stored = dict[str, Any]

_LATER_KEYS: Stored = {"known_ahead": [], "model": "auto", "metric": None, "quantiles": []}
_DEVIATIONS = 5  # from a column's mean, which stand for its range


def state(plan_json: bytes, now_json: bytes) -> tuple[Setup, Now]:
    """Damage raises LookupError, TypeError or ValueError."""
    (plan,), (now,) = json.loads(plan_json), json.loads(now_json)
    own, period = plan["own"], plan["period"] and Period(**plan["period"])
    listings = {key: _listing(old, own["step"]) for key, old in plan["supplies"].items()}
    task = json.loads(own["task"]) | _LATER_KEYS
    extremes = (own["centre"] + np.outer([-_DEVIATIONS, _DEVIATIONS], own["scale"])).tolist()
    series = OwnSeries(task, own["names"], own["step"], extremes=extremes)
    lag = period.began_at - period.after if period else clock.now() - now["time"]
    centre, scale = own["centre"][0], own["scale"][0]
    bought = {}
    for key, tracks in now["bought"].items():
        book = listings[key].book(plan["supplies"][key]["rung"])
        bought[key] = _recent(tracks, book.mean, book.deviation)
    return Setup(series, listings, period, plan["periods"], plan["rounds"]), Now(
        time=now["time"],
        pace=Pace(lag, lag),
        own=_recent(now["own"], own["centre"], own["scale"]),
        horizons=[
            Horizon(pending=[_pending(old, centre, scale) for old in model["pending"]])
            for model in now["models"]
        ],
        bought=bought,
        contracts={key: _tab(old, scale**2) for key, old in now["contracts"].items()},
        ticks=now["ticks"],
        tally=_tally(now["tally"], scale**2),
        traced=_tally(now["traced"], scale**2),
        trace=[TracePoint(**point) for point in now["trace"]],
    )


def _listing(old: Stored, own_step: int) -> LiveListing:
    """It is not marked `live`, which tells it from one that a seller described."""
    rows, step = old["history_rows"], old["step"]
    listing = wire.pack_description(
        wire.Description(
            names=tuple(old["columns"]),
            rows=rows,
            history_rows=rows,
            step=step,
            first_time=old["phase"] - rows * step,
            last_time=old["phase"],
            filled=np.full(len(old["columns"]), rows),
            centres=read_array(old["centres"]),
            shares=np.maximum(read_array(old["shares"]), 1e-9),
            delay=old["behind"],
        )
    )
    listing.name, listing.preview_epsilon = old["listing"], ladder.LADDER[0]
    return LiveListing(
        listed=listing.SerializeToString(),
        shares=read_array(old["shares"]),
        behind=old["behind"] // own_step,
        **{key: old[key] for key in ("name", "seller", "listed_in", "strikes", "rests_through")},
    )


def _recent(tracks: list[Stored], centres: Any, scales: Any) -> Recent:
    recent = Recent.none(len(tracks))
    for column, track in enumerate(tracks):
        values = np.full((len(track["times"]), len(tracks)), np.nan)
        values[:, column] = centres[column] + scales[column] * np.array(track["values"])
        recent = recent.updated(np.array(track["times"], np.int64), values)
    return recent


def _pending(old: Stored, centre: float, scale: float) -> Pending:
    alone, market = (centre + scale * old[key] for key in ("alone", "market"))
    return Pending(
        time=old["time"],
        outputs=[[alone], [market]],
        interval=[market - scale * old["radius"], market + scale * old["radius"]],
        players=old["players"],
        shares=(np.array(old["shares"]) * [[scale], [scale**2]]).tolist(),
    )


def _tab(old: Stored, unit: float) -> Tab:
    counts = {key: old[key] for key in ("deal", "cursor", "late_through", "ticks", "late")}
    variance = old["shapley_squares"] * unit**2
    return Tab(**counts, shapley=old["shapley"] * unit, shapley_variance=variance)


def _tally(old: Stored, unit: float) -> Tally:
    alone, market = old["alone"] * unit, old["market"] * unit
    return replace(Tally(**old), alone=alone, market=market, scores={"mse": [alone, market]})
