"""One testbed seller. Its standard input is a connection to the testbed, and it ends with that.

It takes its orders, and answers with its card or why it could not start. Each later message holds
new rows of a live listing.
"""

import os
import threading
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection

from peer.base.errors import PeerError
from peer.daemon.serve import serving
from peer.home.home import Home
from peer.live.feed import Feed
from peer.protocol import cards
from peer.testbed.behaviours import publish_and_build
from peer.testbed.processes import ANY_PORT, note_port

# A replay packs months of periods into seconds.
_OFFERS_PER_DAY = 10**6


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
