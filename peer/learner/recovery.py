"""Finishing what a crash, an absent seller or a restore left open.

A purchase that has no result is taken up as a whole. Any other deal is closed by `advance`.
"""

import logging
import threading
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from peer import kinds
from peer.base import limits
from peer.base.errors import InputError, PeerError, ProtocolError, UnreachableError
from peer.home import reconciling
from peer.home.deals import Deal
from peer.home.events import Received
from peer.home.holdings import Delivery
from peer.home.home import RUNS_FOLDER, Home
from peer.home.reconciling import Comparison, Recovered
from peer.learner import history
from peer.learner.candidate import at_once
from peer.learner.deal import Dealer, Evidence, whole_delivery
from peer.learner.history import Run
from peer.learner.results import Result
from peer.protocol.cards import Card
from peer.protocol.states import State, price_for
from peer.transport.client import Link
from peer.v1 import market_pb2 as pb

if TYPE_CHECKING:
    from peer.learner.purchase import Purchase

log = logging.getLogger("peer")

_ONE_AT_A_TIME = threading.Lock()  # each late delivery rewrites its purchase's model
_RECOVERED_FOLDER = "recovered"


def interrupted(home: Home) -> list[tuple[Run, list[Deal]]]:
    """The purchases that signed something, and have no result."""
    finished = {"", *history.finished(home)}
    by_purchase: dict[str, list[Deal]] = {}
    for deal in home.deals.all("learner"):
        if deal.purchase not in finished and not deal.is_live:
            by_purchase.setdefault(deal.purchase, []).append(deal)
    return [(history.load(home, run)[0], deals) for run, deals in by_purchase.items()]


def go_on(home: Home, run: Run, deals: Sequence[Deal]) -> Result:
    """Take a purchase up where it stopped. With only samples bought, it goes back to the market."""
    if not all(deal.opening.sample or deal.state is State.LAPSED for deal in deals):
        return _resume(home, run, deals)
    log.warning("going on with the unfinished purchase %s", run.id)
    with _purchase(home, run) as purchase:
        purchase.finish_samples(history.load(home, run.id)[1], deals)
        return purchase.buy(dry_run=False)


def settle(home: Home, *, timeout: float, give_up: bool = False) -> dict[str, str]:
    """Close every deal that can be closed. Return the rest by id, each with why it is open."""
    left_open: dict[str, str] = {}
    for run, deals in interrupted(home):
        try:
            if any(deal.is_open for deal in deals):
                spent = _resume(home, run.waiting(timeout), deals, give_up=give_up).spent
                log.warning("purchase %s cost %s", run.id, f"{spent:,.2f}")
        except InputError:
            pass  # its data is gone, so its deals can only be closed one by one
        except PeerError as error:
            left_open |= {deal.id: str(error) for deal in deals if not deal.is_closed}
    pending = [
        deal
        for deal in home.deals.all("learner")
        if not deal.is_closed
        and deal.id not in left_open
        and (not deal.is_live or history.is_period_over(home, deal.purchase))
    ]
    left_open |= close_all(home, pending, give_up=give_up, timeout=timeout)
    for deal_id, why in left_open.items():
        log.info("deal %s stays open: %s", deal_id[:12], why)
    return left_open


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
    recovered = dict.fromkeys(event.entry.subject for event in Recovered.read(home.ledger))
    # No purchase or period here knows the lost deals, so none would ever close them.
    unfinished = [
        deal
        for deal in filter(None, map(home.deals.get, recovered))
        if deal.role == "learner"
        and (not (deal.purchase or deal.is_closed) or _lacks_data(home, deal))
    ]
    for deal_id, why in _advance_all(home, unfinished, timeout, give_up=False).items():
        log.warning("deal %s was lost, and is not yet made good: %s", deal_id[:12], why)
    return compared


def after_restore(home: Home, timeout: float = 0) -> None:
    """It makes no call unless the home is a restored one that has still to catch up."""
    for each in catch_up(home, reconciling.unreconciled(home), timeout):
        if each.fault:
            log.info("%s may hold deals that this home has lost: %s", each.peer, each.fault)


def close_all(
    home: Home, deals: Sequence[Deal], *, give_up: bool = False, timeout: float = 0
) -> dict[str, str]:
    """Close deals whose purchases or periods are over. Return the rest, each with why."""
    left_open = _advance_all(home, deals, timeout, give_up=give_up)
    for purchase in {deal.purchase for deal in deals if not deal.is_live} - {""}:
        with home.ledger.transaction():
            run, result = history.load(home, purchase)
            now = history.money_of(history.deals_of(home, purchase))
            if result.reserved not in (0, now["reserved"]):
                history.record_end(home, run, result.model_copy(update=now))
    return left_open


def advance(home: Home, deal: Deal, timeout: float, *, give_up: bool) -> None:
    """Take a deal through the states that are left to it, or raise what stops it."""
    is_batch = deal.purchase and not deal.is_live
    run = history.load(home, deal.purchase)[0].waiting(timeout) if is_batch else None
    timeout = run.settings.timeout if run else max(timeout, limits.TIMEOUT_SECONDS)
    seller = home.trust.find(deal.peer)
    with closing(home.dial(seller, timeout)) as link:
        dealer = Dealer(home.deals, link)
        if deal.state in (State.PROPOSED, State.AGREED):
            deal = dealer.lapse(deal)
        if deal.is_open:  # the seller says that it delivered
            _pay_late(home, link, deal, run, give_up=give_up)
            deal = home.deals.get(deal.id) or deal
        if deal.state is State.AGREED and deal.contract.firm and give_up:
            complaint = "the seller says that it delivered, and no whole delivery came"
            owed = pb.Settlement(outcome=pb.OUTCOME_DISPUTED, complaint=complaint)
            deal = home.deals.owe(deal, owed)
        if not dealer.close(deal).is_closed:
            raise PeerError(
                f"{seller.name} says that it delivered, but the deal could not be completed"
            )
        if _lacks_data(home, deal) and not give_up:
            delivery = _fetched_again(home, link, deal)
            with home.ledger.transaction():
                if _lacks_data(home, deal):
                    home.holdings.add(deal.peer, deal.id, delivery)


def _advance_all(
    home: Home, deals: Sequence[Deal], timeout: float, *, give_up: bool
) -> dict[str, str]:
    """Sellers side by side, and each one's deals in their order, as holdings keep it."""
    left_open: dict[str, str] = {}

    def with_seller(seller: str) -> None:
        own = [deal for deal in deals if deal.peer == seller]
        for at, deal in enumerate(own):
            try:
                advance(home, deal, timeout, give_up=give_up)
            except UnreachableError as error:
                left_open.update({later.id: str(error) for later in own[at:]})
                return
            except PeerError as error:
                left_open[deal.id] = str(error)

    at_once(with_seller, dict.fromkeys(deal.peer for deal in deals))
    return left_open


def _pay_late(home: Home, link: Link, deal: Deal, run: Run | None, *, give_up: bool) -> None:
    """A delivery is checked by its purchase, if that can be done. It earns no bonus."""
    if run:
        try:
            with _ONE_AT_A_TIME, _purchase(home, run) as purchase:
                purchase.settle_late(history.load(home, run.id)[1], deal)
            return
        except InputError as error:
            if not give_up:
                raise InputError(f"{error}, or pay unchecked by `peer settle --give-up`") from None
    recovered, delivery = Recovered.read(home.ledger, subject=deal.id), None
    owed, offer = pb.Settlement(outcome=pb.OUTCOME_SETTLED), deal.contract.offer
    if deal.is_live and not history.is_period_over(home, deal.purchase):
        # An ended period has settled with all who had ticks. One that was lost counts all sent.
        told = recovered[-1] if recovered else Recovered(None)
        owed.ticks = offer.rows if told.sent is None else min(told.sent, offer.rows)
        last = told.sent_through
        if last is not None and offer.live.after < last <= offer.live.through:
            owed.counted[:] = offer.live.after + 1, last + 1
    elif (recovered or deal.contract.firm) and not (deal.is_live or give_up):
        # The seller's word is not enough: the deal may have lapsed since the backup.
        delivery = _fetched_again(home, link, deal)
    owed.amount = price_for(deal.contract, owed.ticks)
    home.deals.owe(Dealer(home.deals, link).agree(deal), owed, delivery)


def _lacks_data(home: Home, deal: Deal) -> bool:
    """Whether it was paid for, and its data then lost with the home."""
    return (
        deal.state is State.SETTLED
        and not deal.is_live
        and bool(Recovered.read(home.ledger, subject=deal.id))
        and not Received.read(home.ledger, subject=deal.id)
    )


def _fetched_again(home: Home, link: Link, deal: Deal) -> Delivery:
    offer = deal.contract.offer
    listing = pb.Commitment.FromString(deal.contract.commitment.body).listing
    if listing.name != offer.listing:
        catalog = link.call("Describe", pb.CatalogRequest(samples=True), pb.Catalog).reply.body
        listing = next((x for x in catalog.listings if x.name == offer.listing), pb.Listing())
    if (kind := kinds.of(listing)) is None:
        raise ProtocolError(f"{offer.listing} is no longer listed")
    evidence = Evidence(home, home.path / RUNS_FOLDER / _RECOVERED_FOLDER)
    delivery = Dealer(home.deals, link).fetch(deal, evidence, kind, listing)
    evidence.discard_delivered(deal.id)  # fetching it again is free
    return whole_delivery(kind, delivery, deal)


def _resume(home: Home, run: Run, deals: Sequence[Deal], *, give_up: bool = False) -> Result:
    log.warning("going on with the unfinished purchase %s", run.id)
    with _purchase(home, run) as purchase:
        return purchase.resume(history.load(home, run.id)[1], deals, give_up=give_up)


def _purchase(home: Home, run: Run) -> "Purchase":
    from peer.learner.purchase import Purchase  # it loads the models, which a seller does without

    return Purchase(home, run, history.file_of(run))
