"""The live market of releases 1 and 2, as today's store keeps it.

Release 2 had one market. Release 1 also standardised its values, and kept no listings, and no rows
but the decoded values of its ticks. Its models are not read: they are fitted again from the
learner's rows and holdings, which are all still there.
"""

import json
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from peer import ladder
from peer.base import clock
from peer.base.files import exclusive
from peer.home.deals import Deal
from peer.home.home import DAEMON_LOCK, Home
from peer.kinds.columns import open_rows, wire
from peer.kinds.columns.codes import Cells
from peer.learner import history
from peer.learner.results import TracePoint
from peer.live import store
from peer.live.state import (
    Horizon,
    LiveListing,
    OwnSeries,
    Pace,
    Pending,
    Period,
    Progress,
    Recent,
    Setup,
    State,
    Tally,
    Usage,
    read_array,
)
from peer.privacy.response import EMPTY

Json = dict[str, Any]

_LATER_KEYS: Json = {"known_ahead": [], "model": "auto", "metric": None, "quantiles": []}
_DEVIATIONS = 5  # from a column's mean, which stand for its range


def upgrade(home: Home) -> None:
    complaint = f"a daemon of an earlier release is serving {home.path}; stop it first"
    with closing(_OldStore(home.path)) as old:
        if old.is_current:
            return
        with exclusive(home.path / DAEMON_LOCK, complaint), old.transaction():
            if state := old.convert():
                setup, progress = state
                for key, usage in progress.contracts.items():
                    _keep_open(home, old, setup.own, setup.listings[key], usage)
                _hold_settled(home, old, setup)
                setup.listings = {key: _listed(home, sold) for key, sold in setup.listings.items()}
                old.save("", progress, setup)


class _OldStore(store.Store):
    @property
    def is_current(self) -> bool:
        return self._schema_version() == open_rows.VERSION

    def convert(self) -> State | None:
        """Move the one market into today's tables, and return its state if it has any."""
        for statement in store.SCHEMA:
            self._query(statement)
        self._query("INSERT INTO forecasts SELECT '', time, content FROM ticks")
        parts = dict(self._query("SELECT name, content FROM state"))
        for table in ("ticks", "state"):
            self._query(f"DROP TABLE {table}")
        if "plan" in parts:
            try:
                return _from_release_1(parts["plan"], parts["now"])
            except (LookupError, TypeError, ValueError):
                raise self._damaged("its state does not parse") from None
        for part, content in parts.items():
            self._put("", part, content)
        return self.load()


def _keep_open(
    home: Home, old: store.Store, own: OwnSeries, sold: LiveListing, usage: Usage
) -> None:
    """Store an open contract's listing, and any of its rows that release 1 took."""
    listed = _listed(home, sold).listed
    old.save_rows(usage.deal, listed, [])
    kept, deal = old.rows(usage.deal), home.deals.get(usage.deal)
    times = set(kept[1].times.tolist() if kept else ())
    if deal and len(times) < usage.ticks:
        shown = _shown(old, own, sold, deal, sold.name)
        rows = zip(shown.times.tolist(), shown.codes.tolist(), strict=True)
        old.save_rows(deal.id, listed, [row for row in rows if row[0] not in times])


def _hold_settled(home: Home, old: store.Store, setup: Setup) -> None:
    """Release 1 held no rows of its settled periods."""
    known = home.holdings.deals()
    listings = {(each.seller, each.listing.name): each for each in setup.listings.values()}
    for part in (part for period in history.periods(home) for part in period.sellers):
        deal, sold = home.deals.get(part.deal), listings.get((part.id, part.listing))
        if deal and sold and part.ticks and deal.id not in known:
            cells = _shown(old, setup.own, sold, deal, part.name)
            if len(cells.times):
                rows = open_rows.delivery(deal, _listed(home, sold).listing, cells)
                home.holdings.add(deal.peer, deal.id, rows)


def _listed(home: Home, sold: LiveListing) -> LiveListing:
    """A listing that came with bought history is truer than one that was made up here."""
    holding = None if sold.listing.live else home.holdings.of(sold.seller, sold.listing.name)
    return sold.relisted(holding.listing) if holding else sold


def _shown(old: store.Store, own: OwnSeries, sold: LiveListing, deal: Deal, name: str) -> Cells:
    """The codes behind the stored ticks' values."""
    live, book = deal.contract.offer.live, sold.book(deal.contract.offer.epsilon)
    places = {f"{name}.{column}": place for place, column in enumerate(sold.description.names)}
    rows: dict[int, list[int]] = {}
    after, through = live.after, own.shift(live.through, sold.behind + 1)
    while after < through and (ticks := old.ticks("", after)):
        after = ticks[-1].time
        for value in (value for tick in ticks for value in tick.values):
            if live.after < value.time <= live.through and value.column in places:
                place = places[value.column]
                score = (value.value - book.mean[place]) / book.deviation[place]
                code = int(np.abs(book.scores[place] - score).argmin())
                rows.setdefault(value.time, [EMPTY] * len(places))[place] = code
    times = sorted(rows)
    codes = np.array([rows[time] for time in times], np.uint8).reshape(-1, len(places))
    return Cells(np.array(times, np.int64), codes)


def _from_release_1(plan_json: bytes, now_json: bytes) -> State:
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
    return Setup(series, listings, period, plan["periods"], plan["rounds"]), Progress(
        time=now["time"],
        pace=Pace(lag, lag),
        own=_recent(now["own"], own["centre"], own["scale"]),
        horizons=[
            Horizon(pending=[_pending(old, centre, scale) for old in model["pending"]])
            for model in now["models"]
        ],
        bought=bought,
        contracts={key: _usage(old, scale**2) for key, old in now["contracts"].items()},
        ticks=now["ticks"],
        tally=_tally(now["tally"], scale**2),
        traced=_tally(now["traced"], scale**2),
        trace=[TracePoint(**point) for point in now["trace"]],
    )


def _listing(old: Json, own_step: int) -> LiveListing:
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


def _recent(tracks: list[Json], centres: Any, scales: Any) -> Recent:
    recent = Recent.none(len(tracks))
    for column, track in enumerate(tracks):
        values = np.full((len(track["times"]), len(tracks)), np.nan)
        values[:, column] = centres[column] + scales[column] * np.array(track["values"])
        recent = recent.updated(np.array(track["times"], np.int64), values)
    return recent


def _pending(old: Json, centre: float, scale: float) -> Pending:
    alone, market = (centre + scale * old[key] for key in ("alone", "market"))
    return Pending(
        time=old["time"],
        outputs=[[alone], [market]],
        interval=[market - scale * old["radius"], market + scale * old["radius"]],
        players=old["players"],
        shares=(np.array(old["shares"]) * [[scale], [scale**2]]).tolist(),
    )


def _usage(old: Json, unit: float) -> Usage:
    counts = {key: old[key] for key in ("deal", "cursor", "late_through", "ticks", "late")}
    variance = old["shapley_squares"] * unit**2
    return Usage(**counts, shapley=old["shapley"] * unit, shapley_variance=variance)


def _tally(old: Json, unit: float) -> Tally:
    alone, market = old["alone"] * unit, old["market"] * unit
    return replace(Tally(**old), alone=alone, market=market, scores={"mse": [alone, market]})
