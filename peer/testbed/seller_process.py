"""One testbed seller. Its standard input is a connection to the testbed, and it ends with that.

It takes its orders, and answers with its card or why it could not start. Each later message holds
new rows of a live listing.
"""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection

from peer import kinds
from peer.base.errors import PeerError
from peer.daemon.serve import serving
from peer.home.home import Home
from peer.kinds.selling import Stock
from peer.live.feed import Feed
from peer.protocol import cards
from peer.protocol.scopes import NOTHING
from peer.seller import publishing
from peer.seller.service import SellerService
from peer.seller.shelf import Shelf
from peer.testbed.processes import ANY_PORT, note_port
from peer.testbed.scenario import ScenarioSeller
from peer.transport.server import Call
from peer.v1 import envelope_pb2
from peer.v1 import market_pb2 as pb

_DATA_LIES = ("noise", "switch", "inflate", "tailor", "borrow")
_OFFERS_PER_DAY = 10**6  # a replay packs months of periods into seconds


class _Hanging(SellerService):
    def offer(self, call: Call[pb.PriceOffer]) -> envelope_pb2.Signed:
        threading.Event().wait()
        raise AssertionError("the event is never set")


class _Crashing(SellerService):
    def deliver(self, call: Call[pb.DeliveryRequest]) -> Iterator[envelope_pb2.Signed]:
        next(super().deliver(call))
        os._exit(1)


def publish_and_build(home: Home, seller: ScenarioSeller) -> SellerService:
    """The service of a seller that acts as its scenario says."""
    if seller.behaviour in _DATA_LIES:
        from peer.testbed import liars  # it loads every kind

        lie, shown = seller.behaviour, _shown(seller)
        publishing.prepare(home, seller.listing, draft=liars.draft(lie, seller.listing)).commit()
        shelf = Shelf(home, lambda honest: liars.stock(lie, honest, shown))
    else:
        publishing.prepare(home, seller.listing).commit()
        shelf = Shelf(home)
    shelf.items()
    return {"hang": _Hanging, "crash": _Crashing}.get(seller.behaviour, SellerService)(home, shelf)


def _shown(seller: ScenarioSeller) -> Stock | None:
    if seller.shows is None:
        return None
    kind = kinds.named(seller.kind_name)
    borrowed = seller.listing.model_copy(update={"data": seller.shows})
    block = kind.draft(borrowed, seller.top_rung, []).draw()
    return kind.stock([block], borrowed, seller.preview_rung, NOTHING)


def _take_rows(line: Connection, feed: Future[Feed], listing: str) -> None:
    with suppress(EOFError, ConnectionError):
        while rows := line.recv():
            feed.result().append(listing, rows)
    os._exit(0)


def main(line: Connection) -> None:
    folder, seller, learner = line.recv()
    feed: Future[Feed] = Future()
    watcher = threading.Thread(target=_take_rows, args=(line, feed, seller.name), daemon=True)
    watcher.start()
    pace = {"offers_per_day": _OFFERS_PER_DAY} if seller.live else {}
    try:
        home = Home.create(folder, name=seller.name, address=ANY_PORT, **pace)
        home.trust.add([cards.from_json(learner)])
        service = publish_and_build(home, seller)
        feed.set_result(Feed(home, service.shelf))
        with serving(home, service, feed=feed.result()) as server:
            note_port(home, server.port)
            line.send((home.card().to_json(), None))
            watcher.join()
    except PeerError as error:
        line.send((None, str(error)))
        watcher.join()


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):  # the testbed has ended
        main(Connection(0))
