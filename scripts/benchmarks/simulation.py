"""A market too large for one process a seller: real peers, with memory in place of the network.

Every message is still signed, serialised and verified, and every ledger is on disk. Only gRPC, TLS
and the guard against replays are left out. The sellers answer one at a time, since they share an
interpreter, and would otherwise spend as long on handing it over as on their work.
"""

import resource
import threading
from contextlib import ExitStack, closing, contextmanager

import numpy as np

from peer.data.export import write_table
from peer.home.home import Home
from peer.protocol import envelope
from peer.testbed.scenario import ScenarioSeller
from peer.testbed.seller_process import publish_and_build
from peer.transport.client import Link
from peer.transport.server import Call
from peer.v1 import envelope_pb2

_FACTORS = 3
_NEVER_DIALLED = "127.0.0.1:1"
_FILES_A_HOME = 3
_TURN = threading.Lock()


def write_market(folder, sellers, rows, columns=1):
    """Write a learner's and its sellers' series, and return the tables of their settings.

    The target is a sum of hidden factors, and each column for sale a noisy view of one of them.
    """
    rng = np.random.default_rng(0)
    times = np.datetime64("2000-01-01", "us") + np.arange(rows) * np.timedelta64(10, "m")
    factors = rng.normal(size=(_FACTORS, rows))
    names = [f"x{column}" for column in range(columns)]
    folder.mkdir(parents=True, exist_ok=True)

    def written(name, values):
        path = folder / f"{name}.parquet"
        write_table({"time": times, **values}, path)
        return str(path)

    target = factors.sum(axis=0) + 0.5 * rng.normal(size=rows)
    learner = {"data": written("own", {"y": target}), "target": "y", "own_lags": [1], "lags": [0]}
    listings = [
        {
            "name": f"s{number}",
            "data": written(
                f"s{number}",
                {
                    name: factors[number % _FACTORS] + rng.uniform(0.3, 1) * rng.normal(size=rows)
                    for name in names
                },
            ),
            "columns": names,
            "epsilon": 8,
            "preview_epsilon": 8,
            "cost": float(rng.lognormal(0, 0.5)) * 100 / rows,
        }
        for number in range(sellers)
    ]
    return learner | {"value": 100_000, "budget": 50_000}, listings


class Network:
    """A learner's dialer, through which it reaches sellers in this process."""

    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        self.sellers = {}

    def open(self, identity, card, timeout, service):
        return MemoryLink(self.sellers, identity, card, timeout)

    def add(self, learner, listings):
        cards = []
        for listing in listings:
            name = listing["name"]
            home = Home.create(self._folder / name, name=name, address=_NEVER_DIALLED)
            self._stack.enter_context(closing(home))
            home.trust.add([learner.card()])
            service = publish_and_build(home, ScenarioSeller(**listing))
            home.trust.by_certificate()  # as a server does when it starts
            self.sellers[home.identity.id] = home, {r.method: r for r in service.routes()}
            cards.append(home.card())
        learner.trust(*cards)


class MemoryLink(Link):
    def __init__(self, sellers, identity, card, timeout):
        super().__init__(identity, card, timeout)
        self._home, self._routes = sellers[card.id]

    def close(self):
        pass

    def send(self, method, request, reply, timeout=None):
        return self.verify_reply(self._handled(method, request).SerializeToString(), reply, request)

    def stream(self, method, request, reply, timeout):
        for answer in self._handled(method, request):
            yield self.verify_reply(answer.SerializeToString(), reply, request)

    def _handled(self, method, request):
        home, route = self._home, self._routes[method]
        with _TURN:
            caller = home.trust.by_certificate()[self.identity.certificate_pem]
            signed = envelope.parse(envelope_pb2.Signed, request.SerializeToString())
            verified = envelope.verify(signed, route.request, caller, home.identity.id)
            answer = route.handler(Call(caller, verified, home.identity, lambda: True))
            return list(answer) if route.streams else answer


@contextmanager
def network(folder, most):
    """Room for `most` sellers, each with its home in `folder`."""
    allowed, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, _FILES_A_HOME * most + 512), ceiling))
    with ExitStack() as stack:
        yield Network(folder, stack)
