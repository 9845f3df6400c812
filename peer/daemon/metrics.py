"""Prometheus metrics. They hold counts and times: no data value, key or term of a listing."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import prometheus_client
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from peer.base.errors import InputError
from peer.home.home import Home
from peer.protocol.states import State
from peer.transport.server import Observer


class _LedgerCollector(Collector):
    def __init__(self, home: Home) -> None:
        self._home = home

    def collect(self) -> Iterator[GaugeMetricFamily]:
        counts = Counter((deal.role, deal.state) for deal in self._home.deals.all())
        deals = GaugeMetricFamily("peer_deals", "Deals in the ledger.", labels=["role", "state"])
        for role in ("learner", "seller"):
            for state in State:
                deals.add_metric([role, state], counts[role, state])
        yield deals
        yield GaugeMetricFamily("peer_trusted", "Trusted peers.", len(self._home.trust.cards()))


@contextmanager
def exporting(home: Home, address: str) -> Iterator[Observer]:
    """Serve /metrics over HTTP until the block ends. Yield the function that records a call."""
    registry = prometheus_client.CollectorRegistry()
    registry.register(_LedgerCollector(home))
    prometheus_client.ProcessCollector(registry=registry)
    calls = prometheus_client.Histogram(
        "peer_call_seconds", "Calls served.", ["method", "outcome"], registry=registry
    )
    host, _, port = address.rpartition(":")
    try:
        server, _ = prometheus_client.start_http_server(int(port), host.strip("[]"), registry)
    except OSError as error:
        raise InputError(
            f"cannot serve metrics on {address}: {error.strerror}; change `metrics` in peer.toml"
        ) from None
    try:
        yield lambda method, outcome, seconds: calls.labels(method, outcome).observe(seconds)
    finally:
        server.shutdown()
        server.server_close()
