"""Homes, data and daemons for tests that cross the wire."""

import atexit
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import numpy as np

from peer import Peer, PeerError, ladder
from peer.base.files import write_private
from peer.data.export import write_table
from peer.game.offers import Offer
from peer.protocol import offers
from peer.protocol.states import deal_id
from peer.transport.grpc_link import GrpcLink
from peer.v1 import envelope_pb2
from peer.v1 import market_pb2 as pb

HOURS = 4000
TIMES = np.datetime64("2024-01-01T00") + np.arange(HOURS)
# Three independent signals, of which the target is made.
SIGNALS = np.random.default_rng(7).standard_normal((4, HOURS)).round(4)
TARGET = (SIGNALS[0] + 0.8 * SIGNALS[1] + 0.7 * SIGNALS[2] + 0.3 * SIGNALS[3]).round(4)
COMMAND = [sys.executable, "-m", "peer"]
ENVIRONMENT = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
_RESERVED, _MOST_RESERVED = [], 128


def free_port():
    """A port that stays reserved, so that no other process is given it before a daemon binds it.

    Its socket never listens, so callers are refused, and a server with SO_REUSEADDR can share it.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1" if sys.platform == "linux" else "", 0))  # BSD shares only a wildcard
    _RESERVED.append(holder)
    if len(_RESERVED) > _MOST_RESERVED:
        _RESERVED.pop(0).close()
    return holder.getsockname()[1]


@atexit.register
def _release_ports():
    for holder in _RESERVED:
        holder.close()


def command(*arguments, **options):
    """Run `peer` as a user does."""
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=120,
        env=ENVIRONMENT,
        stdin=subprocess.DEVNULL,
        check=False,
        **options,
    )


def wait_until_serving(peer):
    deadline = time.monotonic() + 60
    while True:
        try:
            return peer.health(alive=True)
        except PeerError:
            if time.monotonic() > deadline:
                raise


def all_cells(stock, rung):
    """Every row of a series' stock, in the order in which they were published."""
    return stock.cells_at(rung, np.arange(len(stock.keys)))


def edit_settings(peer, old, new):
    path = peer.home.settings_path
    assert old in path.read_text()
    write_private(path, path.read_text().replace(old, new).encode())  # a daemon may be reading


class Market:
    """A learner, and sellers that it trusts and that trust it, each in a home of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.stack = ExitStack()
        self._daemons = {}
        write_table({"time": TIMES, "y": TARGET}, folder / "learner.csv")
        self.task = {"data": folder / "learner.csv", "target": "y", "value": 10_000, "budget": 900}
        self.task["bonus"] = 0.5  # so that every deal also tries the dividing of pay
        self.task["model"] = "linear"  # the signals are linear, and trees would only take longer
        self.learner = self.peer("learner")

    def peer(self, name, **settings):
        return self.stack.enter_context(Peer.init(self.folder / name, name=name, **settings))

    def seller(self, name, signal=0, *, serve=True, peer_settings=None, **terms):
        """A seller whose listing `x` is one of the target's signals."""
        seller = self.peer(name, address=f"127.0.0.1:{free_port()}", **(peer_settings or {}))
        data = self.folder / f"{name}.csv"
        write_table({"time": TIMES, "x": SIGNALS[signal]}, data)
        seller.publish(**{"data": data, "name": "x", "columns": ["x"], "epsilon": 4.1} | terms)
        seller.trust(self.learner.card())
        self.learner.trust(seller.card())
        if serve:
            self.start(seller)
        return seller

    def start(self, seller, daemon=None):
        """Serve from threads of this process."""
        self._daemons[seller] = self.stack.enter_context(ExitStack())
        self._daemons[seller].enter_context(daemon or seller.serve())

    def stop(self, seller):
        self._daemons.pop(seller).close()

    def spawn(self, seller, *arguments, **options):
        """Serve from a real process, which the caller may end sooner."""
        process = subprocess.Popen(
            [*COMMAND, "serve", "--home", seller.home.path, *arguments], env=ENVIRONMENT, **options
        )
        self.stack.callback(process.communicate)
        self.stack.callback(process.kill)
        wait_until_serving(seller)
        return process

    def buy(self, **settings):
        return self.learner.buy(**self.task | settings)

    def client(self, seller, caller=None):
        identity = (caller or self.learner).home.identity
        return Client(self.stack.enter_context(closing(GrpcLink(identity, seller.card(), 20))))


class Client:
    """A learner that takes the protocol's steps one at a time."""

    def __init__(self, link):
        self.link = link

    def listings(self):
        return list(self.link.call("Describe", pb.CatalogRequest(), pb.Catalog).reply.body.listings)

    def preview(self, listing="x"):
        query = pb.Query(listing=listing, columns={})
        return self.link.call("Measure", query, pb.MeasurementResponse).reply.body

    def terms(self, price=5000, epsilon=ladder.LN10):
        listing = self.listings()[0]
        return offers.to_wire(Offer(epsilon, price, 1), 0.5, offers.subject(listing, listing.rows))

    def offer(self, terms):
        """The contract for these terms, and whether the seller would sign it."""
        exchange = self.link.call("Offer", terms, pb.OfferAnswer)
        offer_id = envelope_pb2.Header.FromString(exchange.request.header).request_id
        return pb.Contract(offer_id=offer_id, offer=terms), exchange.reply.body.accepted

    def agree(self, contract=None):
        contract = contract or self.offer(self.terms())[0]
        exchange = self.link.call("Agree", contract, pb.Acceptance)
        assert exchange.reply.body.deal == deal_id(exchange.request)
        return exchange.reply.body.deal

    def fetch(self, deal, first_chunk=0):
        request = self.link.sign(pb.DeliveryRequest(deal=deal, first_chunk=first_chunk))
        return [reply.body for reply in self.link.stream("Deliver", request, pb.Chunk, 20)]

    def settle(self, deal, outcome=pb.OUTCOME_SETTLED, amount=0):
        settlement = pb.Settlement(deal=deal, outcome=outcome, amount=amount)
        return self.link.call("Settle", settlement, pb.Countersignature).reply.body
