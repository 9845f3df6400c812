"""Building a testbed seller that acts as its scenario says."""

import os
import threading
from collections.abc import Iterator, Sequence
from importlib import import_module
from types import ModuleType

from peer.home.home import Home
from peer.home.settings import SellerSettings
from peer.kinds.selling import Blocks, Draft, Stock
from peer.seller import kinds, publishing
from peer.seller.service import SellerService
from peer.seller.shelf import Shelf
from peer.testbed.scenario import ScenarioSeller
from peer.transport.server import Call
from peer.v1 import envelope_pb2
from peer.v1 import market_pb2 as pb

_DATA_LIES = ("noise", "switch", "inflate", "tailor", "borrow")


class _Hanging(SellerService):
    def offer(self, call: Call[pb.PriceOffer]) -> envelope_pb2.Signed:
        threading.Event().wait()
        raise AssertionError("the event is never set")


class _Crashing(SellerService):
    def deliver(self, call: Call[pb.DeliveryRequest]) -> Iterator[envelope_pb2.Signed]:
        next(super().deliver(call))
        os._exit(1)


def publish_and_build(home: Home, seller: ScenarioSeller) -> SellerService:
    lies = seller.behaviour in _DATA_LIES

    def make_draft(
        settings: SellerSettings, top_rung: float, blocks: Blocks, _restored: int | None
    ) -> Draft:
        if not lies:
            return kinds.draft(settings, top_rung, blocks)
        draft: Draft = _liars(seller).draft(seller.behaviour, settings)
        return draft

    def make_stock(
        holds_rows: bool, blocks: Blocks, preview: float, withdrawn: Sequence[tuple[int, int]]
    ) -> Stock:
        stock = kinds.stock(holds_rows, blocks, preview, withdrawn)
        if lies:
            shown = [_shown(seller, preview)] if holds_rows else []
            stock = _liars(seller).stock(seller.behaviour, stock, *shown)
        return stock

    publishing.prepare(home, seller.listing, make_draft=make_draft).commit()
    shelf = Shelf(home, make_stock)
    shelf.items()
    return {"hang": _Hanging, "crash": _Crashing}.get(seller.behaviour, SellerService)(home, shelf)


def _liars(seller: ScenarioSeller) -> ModuleType:
    return import_module(f"peer.testbed.{'row' if seller.holds_rows else 'column'}_liars")


def _shown(seller: ScenarioSeller, preview: float) -> Stock | None:
    if seller.shows is None:
        return None
    borrowed = seller.listing.model_copy(update={"data": seller.shows})
    return kinds.stock(True, [kinds.draft(borrowed, seller.top_rung, []).draw()], preview)
