"""Each command on a file system that is really full, with a little more room at each attempt.

Run it with two empty folders, of which the first is a small file system of its own.
"""

import json
import os
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

from peer import Peer
from peer.base.errors import PeerError
from tests.faults import kill_trial
from tests.support import free_port

small, roomy = map(Path, sys.argv[1:])
filler, failures = small / "filler", Counter()


def squeezed(name, action, step=16_384):
    with suppress(OSError), filler.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(2**16))
    while True:
        try:
            done = action()
        except PeerError as error:
            if "free space" not in str(error) and "its log says why" not in str(error):
                raise
            failures[name] += 1
            done = None
        if done:
            filler.unlink()
            return done
        os.truncate(filler, filler.stat().st_size - step)


def check_one_purchase(seller, learner):
    deals = [
        [(d.deal, d.amount, d.countersigned) for d in peer.ledger() if d.state != "lapsed"]
        for peer in (seller, learner)
    ]
    assert deals[0] == deals[1]
    assert all(countersigned for *_, countersigned in deals[0])
    assert round(sum(amount for _, amount, _ in deals[0]), 2) == learner.result().spent > 0
    assert seller.verify_ledger()
    assert learner.verify_ledger()


def trade(name, seller, learner):
    seller.trust(learner.card())
    learner.trust(seller.card())

    def buy():
        result = learner.buy(**kill_trial.task("columns", roomy))
        if result.spent and not learner.settle():
            return result
        failures[name] += 1
        return None

    with seller.serve():
        # A failed attempt leaves its offers in the ledger, so each step must free more than that.
        squeezed(name, buy, step=131_072)
    check_one_purchase(seller, learner)


def new_seller(folder):
    return Peer.init(
        folder / "seller", name="seller", address=f"127.0.0.1:{free_port()}", offers_per_day=10**4
    )


kill_trial.write_data(roomy)
listing = kill_trial.listing("columns", roomy, "a")
cramped = squeezed("init", lambda: new_seller(small), step=4_096)
squeezed("publish", lambda: cramped.publish(**listing))
assert cramped.home.ledger.count("drew") == 1
trade("sell", cramped, Peer.init(roomy / "learner", name="learner"))

seller, learner = new_seller(roomy), Peer.init(small / "learner", name="learner")
seller.publish(**listing)
trade("buy", seller, learner)
squeezed("backup", lambda: learner.backup(small / "backup") or True, step=32_768)
restored = squeezed("restore", lambda: Peer.restore(small / "backup", small / "again"), 32_768)
assert restored.ledger() == learner.ledger()
print(json.dumps(failures))
