"""Prometheus metrics: counts, times, names and debts, and no data value, key or term of a listing.

Times are given as ages, so that the rules in deploy/alerts.yaml need no clock of their own.
"""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import prometheus_client
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from peer.base import clock, limits, money
from peer.base.errors import InputError, PeerError
from peer.daemon import status
from peer.home import obstacles
from peer.home.home import Home
from peer.home.obstacles import Obstacle
from peer.protocol.states import State
from peer.seller.shelf import Shelf
from peer.transport.server import Observer

_GAUGES = {
    "ready": "1 if `peer health` would pass.",
    "deals": "Deals in the ledger.",
    "trusted": "Trusted peers.",
    "overdue_amount": "Money that is unpaid past its due date.",
    "comparison_age_seconds": "Since records last agreed with a peer that this one has dealt with.",
    "backup_age_seconds": "Since the last whole backup, or else since the home was made.",
    "roster_remaining_seconds": "Until a roster expires.",
    "certificate_remaining_seconds": "Until this peer's certificate expires.",
    "disk_free_bytes": "Free space on the home's disk.",
    "disk_size_bytes": "The size of the home's disk.",
    "feed_age_seconds": "Since a listing that grows, or a model, last took new rows.",
    "feed_interval_seconds": "How long that feed usually waits for them.",
    "subscription_cover_seconds": "How far a listing's contract reaches past its last row.",
    "subscription_gap": "1 if a model's latest forecasts lacked a listing.",
}
Sample = tuple[str, dict[str, str], float]


class _HomeCollector(Collector):
    def __init__(self, home: Home, shelf: Shelf, faults: Callable[[], list[Obstacle]]) -> None:
        self._home, self._shelf, self._faults = home, shelf, faults

    def collect(self) -> Iterator[GaugeMetricFamily]:
        home = self._home
        gauges = {name: GaugeMetricFamily(f"peer_{name}", text) for name, text in _GAUGES.items()}
        samples = [*self._serving(), *_upkeep(home), *_accounts(home), *_subscriptions(home)]
        for name, labels, value in samples:
            unit = limits.MICROS_PER_SECOND if name.endswith("_seconds") else 1
            gauges[name].add_sample(f"peer_{name}", labels, value / unit)
        yield from gauges.values()

    def _serving(self) -> Iterator[Sample]:
        try:
            is_ready, items = not self._faults(), self._shelf.items(with_ticks=False)
        except PeerError:  # such as a broken peer.toml
            is_ready, items = False, {}
        yield "ready", {}, is_ready
        for item in items.values():
            if age := status.listing_age(self._home, item):
                yield from _feed(age)


def _feed(age: obstacles.FeedAge) -> Iterator[Sample]:
    yield "feed_age_seconds", {"feed": age.name}, clock.now() - age.last
    yield "feed_interval_seconds", {"feed": age.name}, age.interval


def _upkeep(home: Home) -> Iterator[Sample]:
    now, disk = clock.now(), shutil.disk_usage(home.path)
    backed_up = home.last_success("backup") or home.ledger.entries(limit=1)[0].at
    yield "backup_age_seconds", {}, now - backed_up
    yield "disk_free_bytes", {}, disk.free
    yield "disk_size_bytes", {}, disk.total
    yield "certificate_remaining_seconds", {}, obstacles.certificate_left(home)
    yield "trusted", {}, len(home.trust.cards())
    for held in home.trust.rosters():
        labels = {"roster": held.entry.subject, "signer": home.name_of(held.entry.peer)}
        yield "roster_remaining_seconds", labels, held.expires_at - now


def _accounts(home: Home) -> Iterator[Sample]:
    now, deals = clock.now(), home.deals.all()
    counts = Counter((deal.role, deal.state) for deal in deals)
    for role in ("learner", "seller"):
        for state in State:
            yield "deals", {"role": role, "state": state}, counts[role, state]
    overdue = Counter[tuple[str, str, str]]()
    for deal in deals:
        if deal.is_in_arrears(now):
            overdue[deal.role, home.name_of(deal.peer), deal.contract.offer.currency] += deal.unpaid
    for (side, peer, currency), left in overdue.items():
        labels = {"role": side, "peer": peer, "currency": currency}
        yield "overdue_amount", labels, money.to_major(left)
    first_dealt = {deal.peer: deal.entries[0].at for deal in reversed(deals)}
    for card in home.trust.cards():
        if card.address and card.id in first_dealt:
            compared = home.last_success(f"comparison-{card.id}") or first_dealt[card.id]
            yield "comparison_age_seconds", {"peer": card.name}, now - compared


def _subscriptions(home: Home) -> Iterator[Sample]:
    for setup, progress in status.markets(home):
        yield from _feed(progress.age(setup))
        for key in progress.contracts.keys() & setup.listings.keys():
            usage = progress.contracts[key]
            name, deal = setup.listings[key].name, home.deals.get(usage.deal)
            labels = {"model": setup.model, "seller": name}
            through = deal.contract.offer.live.through if deal and deal.is_open else usage.cursor
            yield "subscription_cover_seconds", labels, through - usage.cursor
            yield "subscription_gap", labels, name in progress.gaps


@contextmanager
def exporting(home: Home, shelf: Shelf, faults: Callable[[], list[Obstacle]]) -> Iterator[Observer]:
    """Serve /metrics over HTTP until the block ends. Yield the function that records a call."""
    address, registry = home.settings.metrics, prometheus_client.CollectorRegistry()
    registry.register(_HomeCollector(home, shelf, faults))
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
