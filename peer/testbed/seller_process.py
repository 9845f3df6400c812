"""One testbed seller. It reads its orders from standard input, and lives until that closes.

It answers with one line of JSON: its card, or why it could not start. Each later line of its input
holds new rows of a live listing.
"""

import json
import os
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

import numpy as np

from peer.base.errors import PeerError
from peer.daemon.serve import serving
from peer.home.home import Home
from peer.live.feed import Feed
from peer.protocol import cards
from peer.testbed.behaviours import publish_and_build
from peer.testbed.processes import ANY_PORT, note_port
from peer.testbed.scenario import ScenarioSeller

# A replay packs months of periods into seconds.
_OFFERS_PER_DAY = 10**6


def _take_rows(feed: Future[Feed], listing: str) -> None:
    with suppress(ConnectionError):
        for line in sys.stdin:
            times, values = json.loads(line)
            feed.result().append(listing, (np.array(times), np.array(values)))
    os._exit(0)


def _answer(**facts: str) -> None:
    with suppress(ConnectionError):
        print(json.dumps(facts), flush=True)


def main() -> None:
    if not (line := sys.stdin.readline()):
        return
    orders = json.loads(line)
    seller = ScenarioSeller.model_validate(orders["seller"])
    feed: Future[Feed] = Future()
    watcher = threading.Thread(target=_take_rows, args=(feed, seller.name), daemon=True)
    watcher.start()
    pace = {"offers_per_day": _OFFERS_PER_DAY} if seller.live else {}
    try:
        home = Home.create(Path(orders["home"]), name=seller.name, address=ANY_PORT, **pace)
        home.trust.add([cards.from_json(orders["learner"])])
        service = publish_and_build(home, seller)
        feed.set_result(Feed(home, service.shelf))
        with serving(home, service, feed=feed.result()) as server:
            note_port(home, server.port)
            _answer(card=home.card().to_json())
            watcher.join()
    except PeerError as error:
        _answer(error=str(error))
        watcher.join()


if __name__ == "__main__":
    main()
