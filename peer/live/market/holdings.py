"""Live rows as holdings: what a period adds to them, and the times that it must leave out."""

import copy
from contextlib import closing
from dataclasses import replace

import numpy as np

from peer.base.types import Times
from peer.home.deals import Deal
from peer.home.holdings import Delivery
from peer.home.home import Home
from peer.kinds.columns import KIND, wire
from peer.kinds.columns.codes import Cells
from peer.kinds.columns.model import Bought, bought_of
from peer.learner import held, history
from peer.learner.results import PeriodSeller
from peer.live.forecast.state import LiveListing, OwnSeries, Recent
from peer.live.market.store import FILE, Store
from peer.privacy.response import EMPTY
from peer.protocol.listings import outline
from peer.protocol.scopes import LEAST_KEY, NOTHING, Scope, Spans
from peer.protocol.states import State
from peer.v1 import market_pb2 as pb


def read(home: Home, sold: LiveListing) -> Bought | None:
    """What is held of a listing, decoded."""
    holding = home.holdings.of(sold.seller, sold.listing.name)
    if holding is None or KIND.draw_of(holding.listing) != KIND.draw_of(_listing(home, sold)):
        return None
    (found,) = bought_of({sold.name: holding}).values()
    return replace(found, signal=sold.signal(Recent(found.signal.times, found.signal.values)))


def taken(home: Home, sold: LiveListing) -> Spans:
    """The times that are held, paid for, or under an open deal."""
    name, listed = sold.listing.name, sold.description
    spans, published = NOTHING, Spans.of([(LEAST_KEY, listed.last_time + 1)])
    for deal in home.deals.all("learner", sold.seller):
        offer = deal.contract.offer
        if offer.listing != name:
            continue
        if deal.is_open:
            scope = Scope.of(offer).spans
            spans |= scope if deal.is_live else scope & published
        elif deal.is_live and deal.state is State.SETTLED:
            spans |= Scope.paid_for(offer, deal.settlement).spans
    if holding := held.of(home, sold.seller, name):
        spans |= spans_of(holding.records()[0], listed.step)
    return spans


def spans_of(times: Times, step: int) -> Spans:
    """A range for each run of rising times with no step missing."""
    runs = np.split(times, np.flatnonzero(2 * np.diff(times) >= 3 * step) + 1)
    return Spans.of((run[0], run[-1] + 1) for run in runs if len(run))


def counted(
    store: Store, own: OwnSeries, sold: LiveListing, deal: Deal, part: PeriodSeller
) -> Cells:
    """The rows that a live deal is paid for."""
    kept = store.rows(deal.id, len(sold.description.names))
    if len(kept.times) >= part.ticks:
        return kept
    shown = _shown(store, own, sold, deal, part.name)
    times, first = np.unique(np.r_[kept.times, shown.times], return_index=True)
    return Cells(times, np.vstack([kept.codes, shown.codes])[first])


def delivery(home: Home, sold: LiveListing, deal: Deal, cells: Cells) -> Delivery:
    """Its listing is the period's, grown by these rows."""
    listing = copy.deepcopy(_listing(home, sold))
    listed = outline(listing)
    new = cells.codes[cells.times > listed.last_time]
    listing.rows += len(new)
    listed.filled[:] = np.add(listed.filled[:], (new != EMPTY).sum(axis=0)).tolist()
    listed.last_time = max(listed.last_time, int(cells.times[-1]))
    chunk = pb.Chunk(deal=deal.id, last=True, columns={"cells": wire.pack_cells(cells)})
    return Delivery(listing, deal.contract.offer.epsilon, [chunk])


def adopt_release_1(home: Home) -> None:
    """Release 1 kept the rows of a settled period only as the decoded values of its ticks."""
    if not (home.path / FILE).exists():
        return
    known = home.holdings.deals()
    deals = [
        deal
        for deal in home.deals.all("learner")
        if deal.settlement.ticks and not deal.settlement.counted and deal.id not in known
    ]
    if not deals:
        return
    parts = {part.deal: part for period in history.periods(home) for part in period.sellers}
    with closing(Store(home.path)) as store:
        if (stored := store.load()) is None:
            return
        listings = {(each.seller, each.listing.name): each for each in stored[0].listings.values()}
        for deal in deals:
            part = parts.get(deal.id)
            if part and (sold := listings.get((part.id, part.listing))):
                cells = counted(store, stored[0].own, sold, deal, part)
                with home.ledger.transaction():
                    if len(cells.times) and deal.id not in home.holdings.deals():
                        home.holdings.add(deal.peer, deal.id, delivery(home, sold, deal, cells))


def _shown(store: Store, own: OwnSeries, sold: LiveListing, deal: Deal, name: str) -> Cells:
    """The codes behind the stored ticks' values, for a period that release 1 began."""
    live, book = deal.contract.offer.live, sold.book(deal.contract.offer.epsilon)
    places = {f"{name}.{column}": place for place, column in enumerate(sold.description.names)}
    rows: dict[int, list[int]] = {}
    for value in store.values(live.after, own.shift(live.through, sold.behind + 1)):
        if live.after < value.time <= live.through and value.column in places:
            place = places[value.column]
            score = (value.value - book.mean[place]) / book.deviation[place]
            code = int(np.abs(book.scores[place] - score).argmin())
            rows.setdefault(value.time, [EMPTY] * len(places))[place] = code
    times = sorted(rows)
    codes = np.array([rows[time] for time in times], np.uint8).reshape(-1, len(places))
    return Cells(np.array(times, np.int64), codes)


def _listing(home: Home, sold: LiveListing) -> pb.Listing:
    """Release 1 kept no listing, so one that came with bought history is the truer."""
    holding = None if sold.listing.live else home.holdings.of(sold.seller, sold.listing.name)
    return holding.listing if holding else sold.listing
