"""Building a testbed seller that acts as its scenario says."""

import os
import threading
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType

from peer import kinds
from peer.home.home import Home
from peer.home.settings import SellerSettings
from peer.kinds.selling import Draft, Stock
from peer.protocol.scopes import NOTHING
from peer.seller import publishing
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
    def make_draft(settings: SellerSettings, *_honest: object) -> Draft:
        draft: Draft = _liars(seller).draft(seller.behaviour, settings)
        return draft

    def disguise(honest: Stock) -> Stock:
        stock: Stock = _liars(seller).stock(seller.behaviour, honest, _shown(seller))
        return stock

    lies = seller.behaviour in _DATA_LIES
    publishing.prepare(home, seller.listing, make_draft=make_draft if lies else None).commit()
    shelf = Shelf(home, disguise if lies else None)
    shelf.items()
    return {"hang": _Hanging, "crash": _Crashing}.get(seller.behaviour, SellerService)(home, shelf)


def _liars(seller: ScenarioSeller) -> ModuleType:
    return import_module(f"peer.testbed.{seller.kind_name.removesuffix('s')}_liars")


def _shown(seller: ScenarioSeller) -> Stock | None:
    if seller.shows is None:
        return None
    kind = kinds.named(seller.kind_name)
    borrowed = seller.listing.model_copy(update={"data": seller.shows})
    block = kind.draft(borrowed, seller.top_rung, []).draw()
    return kind.stock([block], borrowed, seller.preview_rung, NOTHING)
