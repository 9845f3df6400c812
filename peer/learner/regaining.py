"""Giving a restored learner its deals back: their records, their closing, and their data."""

import logging
from collections.abc import Iterable
from contextlib import closing

from peer import kinds
from peer.base import limits
from peer.base.errors import ProtocolError
from peer.home import reconciling
from peer.home.calling import ask_each
from peer.home.deals import Deal
from peer.home.holdings import Delivery
from peer.home.home import RUNS_FOLDER, Home
from peer.home.reconciling import Comparison, Recovered
from peer.learner.deal import Dealer
from peer.learner.evidence import Evidence
from peer.protocol.cards import Card
from peer.protocol.refusal import RefusalError
from peer.protocol.states import State, price_for
from peer.transport.client import Link
from peer.v1 import market_pb2 as pb

log = logging.getLogger("peer")

_FOLDER = "recovered"


def catch_up(home: Home, others: Iterable[Card], timeout: float = 0) -> list[Comparison]:
    """Reconcile with these peers, close what that shows open, and fetch what was paid for."""
    compared = reconciling.reconcile(home, others, timeout)
    for each in compared:
        for name in each.conflicts:
            log.warning(
                "%s holds another settlement of deal %s; compare `peer receipt` with its operator",
                each.peer,
                name[:12],
            )
    if recovered := {event.entry.subject: event for event in Recovered.read(home.ledger)}:
        wait = max(timeout, limits.TIMEOUT_SECONDS)
        _close_lost(home, recovered, wait)
        _fetch_paid(home, _own(home, recovered), wait)
    return compared


def after_restore(home: Home, timeout: float = 0) -> None:
    """It makes no call unless the home is a restored one that has still to catch up."""
    for each in catch_up(home, reconciling.unreconciled(home), timeout):
        if each.fault:
            log.info("%s may hold deals that this home has lost: %s", each.peer, each.fault)


def pay_on_delivery(home: Home, deal: Deal) -> bool:
    """Settle an open deal that was recovered, once its data is here. False for any other deal.

    The seller's word that it delivered is not enough: the deal may have lapsed since the backup.
    """
    if deal.is_live or not Recovered.read(home.ledger, subject=deal.id):
        return False
    with closing(home.dial(home.trust.find(deal.peer), limits.TIMEOUT_SECONDS)) as link:
        delivery = _fetched(home, link, deal)
    owed = pb.Settlement(outcome=pb.OUTCOME_SETTLED, amount=deal.contract.offer.price)
    home.deals.owe(deal, owed, delivery)
    return True


def _own(home: Home, names: Iterable[str]) -> list[Deal]:
    return [deal for deal in map(home.deals.get, names) if deal and deal.role == "learner"]


def _close_lost(home: Home, recovered: dict[str, Recovered], timeout: float) -> None:
    """No purchase or period here knows these deals, so none would ever close them."""
    lost = [deal for deal in _own(home, recovered) if not deal.purchase and not deal.is_closed]
    if not lost:
        return
    from peer.learner import recovery  # it loads the models, which a daemon may have no use for

    for deal in lost:
        if deal.is_live and (sent := recovered[deal.id].sent) is not None:
            ticks = min(sent, deal.contract.offer.rows)
            amount = price_for(deal.contract, ticks)
            owed = pb.Settlement(outcome=pb.OUTCOME_SETTLED, amount=amount, ticks=ticks)
            home.deals.owe(deal, owed)
    recovery.close_all(home, _own(home, (deal.id for deal in lost)), timeout=timeout)


def _fetch_paid(home: Home, deals: list[Deal], timeout: float) -> None:
    held = home.holdings.deals()
    lacking = [d for d in deals if d.state is State.SETTLED and not d.is_live and d.id not in held]

    def fetch(seller: Card) -> None:
        with closing(home.dial(seller, timeout)) as link:
            for deal in (deal for deal in lacking if deal.peer == seller.id):
                try:
                    delivery = _fetched(home, link, deal)
                except (ProtocolError, RefusalError) as error:
                    log.warning("the data of deal %s did not come again: %s", deal.id[:12], error)
                    continue
                with home.ledger.transaction():
                    if deal.id not in home.holdings.deals():
                        home.holdings.add(deal.peer, deal.id, delivery)

    owing = {deal.peer for deal in lacking}
    for seller, fault in ask_each(fetch, [c for c in home.trust.cards() if c.id in owing]):
        if fault:
            log.warning("%s has data that this home paid for and lost: %s", seller.name, fault)


def _fetched(home: Home, link: Link, deal: Deal) -> Delivery:
    offer = deal.contract.offer
    listing = pb.Commitment.FromString(deal.contract.commitment.body).listing
    if listing.name != offer.listing:
        catalog = link.call("Describe", pb.CatalogRequest(samples=True), pb.Catalog).reply.body
        listing = next((x for x in catalog.listings if x.name == offer.listing), pb.Listing())
    if (kind := kinds.of(listing)) is None:
        raise ProtocolError(f"{offer.listing} is no longer listed")
    evidence = Evidence(home, home.path / RUNS_FOLDER / _FOLDER)
    delivery = Dealer(home.deals, link).fetch(deal, evidence, kind, listing)
    evidence.discard_delivered(deal.id)  # fetching it again is free
    keys, each = kind.keys(delivery)
    if len(keys) * each != offer.rows or not delivery.spans.hold(keys).all():
        raise ProtocolError("the delivery is not the records of the contract")
    return delivery
