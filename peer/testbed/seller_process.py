"""One testbed seller. It reads its orders from standard input, and lives until that closes.

It answers with one line of JSON: its card, or why it could not start. A pipe closes however the
testbed ends, so no seller outlives it.
"""

import json
import os
import sys
import threading
from pathlib import Path

from peer.errors import PeerError
from peer.home import Home
from peer.seller.daemon import serving
from peer.testbed.behaviours import publish_and_build
from peer.testbed.processes import ANY_PORT, note_port
from peer.testbed.scenario import ScenarioSeller
from peer.wire import cards

# A replay packs months of periods into seconds.
_OFFERS_PER_DAY = 10**6


def _exit_with_parent() -> None:
    sys.stdin.read()
    os._exit(0)


def main() -> None:
    orders = json.loads(sys.stdin.readline())
    watcher = threading.Thread(target=_exit_with_parent, daemon=True)
    watcher.start()
    seller = ScenarioSeller.model_validate(orders["seller"])
    pace = {"offers_per_day": _OFFERS_PER_DAY} if seller.live else {}
    try:
        home = Home.create(Path(orders["home"]), name=seller.name, address=ANY_PORT, **pace)
        home.trust.add([cards.from_json(orders["learner"])])
        with serving(home, publish_and_build(home, seller)) as server:
            note_port(home, server.port)
            print(json.dumps({"card": home.card().to_json()}), flush=True)
            watcher.join()
    except PeerError as error:
        print(json.dumps({"error": str(error)}), flush=True)


if __name__ == "__main__":
    main()
