"""Finishing what a crash or an absent seller left open."""

import logging
import threading
from collections.abc import Sequence
from contextlib import closing

from peer.base import limits
from peer.base.errors import InputError, PeerError
from peer.home.deals import Deal
from peer.home.home import Home
from peer.learner import history, regaining
from peer.learner.deal import Dealer
from peer.learner.history import Run
from peer.learner.lot import at_once
from peer.learner.purchase import Purchase
from peer.learner.results import Result
from peer.protocol.states import State, price_for
from peer.v1 import market_pb2 as pb

log = logging.getLogger("peer")

_ONE_AT_A_TIME = threading.Lock()  # each late delivery rewrites its purchase's model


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
    log.warning("going on with the interrupted purchase %s", run.id)
    with Purchase(home, run) as purchase:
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


def close_all(
    home: Home, deals: Sequence[Deal], *, give_up: bool = False, timeout: float = 0
) -> dict[str, str]:
    """Close deals whose purchases or periods are over. Return the rest, each with why."""
    outcomes = at_once(lambda deal: _close(home, deal, timeout, give_up=give_up), deals)
    for purchase in {deal.purchase for deal in deals if not deal.is_live} - {""}:
        _release(home, purchase)
    return {deal.id: why for deal, why in zip(deals, outcomes, strict=True) if why}


def _resume(home: Home, run: Run, deals: Sequence[Deal], *, give_up: bool = False) -> Result:
    log.warning("finishing the interrupted purchase %s", run.id)
    with Purchase(home, run) as purchase:
        return purchase.resume(history.load(home, run.id)[1], deals, give_up=give_up)


def _release(home: Home, purchase: str) -> None:
    """Bring a finished purchase's money up to date, as its held deals lapse or are paid."""
    with home.ledger.transaction():
        run, result = history.load(home, purchase)
        now = history.money_of(history.deals_of(home, purchase))
        if result.reserved not in (0, now["reserved"]):
            history.record_end(home, run, result.model_copy(update=now))


def _close(home: Home, deal: Deal, timeout: float, *, give_up: bool) -> str | None:
    """Close one deal of a purchase that is over, or say why it stays open."""
    is_batch = deal.purchase and not deal.is_live
    run = history.load(home, deal.purchase)[0].waiting(timeout) if is_batch else None
    timeout = run.settings.timeout if run else max(timeout, limits.TIMEOUT_SECONDS)
    try:
        seller = home.trust.find(deal.peer)
        with closing(home.dial(seller, timeout)) as link:
            dealer = Dealer(home.deals, link)
            if deal.is_open and not deal.was_delivered:
                deal = dealer.lapse(deal)
            if deal.is_open and not _take_late(home, deal, run, give_up=give_up):
                # An ended period has settled with all who had ticks. One that was lost counts all.
                is_lost = deal.is_live and not history.is_period_over(home, deal.purchase)
                ticks = deal.contract.offer.rows if is_lost else 0
                amount = price_for(deal.contract, ticks)
                owed = pb.Settlement(outcome=pb.OUTCOME_SETTLED, amount=amount, ticks=ticks)
                home.deals.owe(dealer.agree(deal), owed)
            deal = home.deals.get(deal.id) or deal
            if give_up and deal.state is State.AGREED and deal.contract.firm:
                complaint = "the seller says that it delivered, and no whole delivery came"
                owed = pb.Settlement(outcome=pb.OUTCOME_DISPUTED, complaint=complaint)
                deal = home.deals.owe(deal, owed)
            deal = dealer.close(deal)
    except PeerError as error:
        return str(error)
    if deal.is_closed:
        return None
    return f"{seller.name} says that it delivered, but the deal could not be completed"


def _take_late(home: Home, deal: Deal, run: Run | None, *, give_up: bool) -> bool:
    """False if there is nothing to check the delivery by, so that it earns its price unchecked."""
    if run is None:
        return not give_up and regaining.pay_on_delivery(home, deal)
    try:
        with _ONE_AT_A_TIME, Purchase(home, run) as purchase:
            purchase.settle_late(history.load(home, run.id)[1], deal)
    except InputError as error:
        if not give_up:
            raise InputError(f"{error}, or pay unchecked by `peer settle --give-up`") from None
        return False
    return True
