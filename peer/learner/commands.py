"""What a learner can ask for: a survey, a purchase, or the closing of its open deals."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from peer.base import blas, limits, money
from peer.base.errors import InputError, PeerError
from peer.base.lock import exclusive
from peer.home.deals import Deal
from peer.home.home import Home
from peer.home.settings import LearnerSettings
from peer.learner import history
from peer.learner.dealing import Dealer
from peer.learner.lot import at_once
from peer.learner.negotiation import demand_of
from peer.learner.purchase import Purchase
from peer.learner.results import Result
from peer.protocol.states import NEXT_STATES, State, price_for
from peer.transport.client import Link
from peer.v1 import market_pb2 as pb

log = logging.getLogger("peer")
_ONE_AT_A_TIME = threading.Lock()  # each late delivery rewrites its purchase's model


@blas.one_thread()
def survey(home: Home, settings: LearnerSettings) -> Result:
    with Purchase(home, history.new_run(home, settings)) as purchase:
        return purchase.survey()


@blas.one_thread()
def buy(
    home: Home, settings: LearnerSettings, *, dry_run: bool = False, again: bool = False
) -> Result:
    """Buy, and never pay twice for a retry: finish this same purchase, or repeat its result."""
    demand_of(settings)
    run = replace(history.new_run(home, settings), data_digest=history.digest_of(settings.data))
    with _alone(home):
        if not dry_run:
            for earlier, deals in _interrupted(home):
                if earlier.asks_as(run):
                    return _resume(home, earlier.id, deals, timeout=settings.timeout)
                if earlier.predicts_as(run):
                    history.record_rival(home, earlier)
            _settle(home, timeout=settings.timeout)
            if not again and (bought := _already_bought(home, run)):
                log.warning("this is the result of purchase %s; --again buys anew", bought.purchase)
                return bought
            if not again:
                _refuse_beside_rivals(home, run)
        with Purchase(home, run) as purchase:
            return purchase.buy(dry_run=dry_run)


@blas.one_thread()
def settle(home: Home, *, give_up: bool = False, timeout: float = 0) -> dict[str, str]:
    """Close every deal that can be closed. Return the rest by id, each with why it is open."""
    with _alone(home):
        return _settle(home, give_up=give_up, timeout=timeout)


@contextmanager
def _alone(home: Home) -> Iterator[None]:
    complaint = f"another purchase is under way in {home.path}; wait for it to end"
    with exclusive(home.path / "learner.lock", complaint):
        home.ledger.verify(attachments=False)  # a lost entry could hide a debt
        yield


def _already_bought(home: Home, run: history.Run) -> Result | None:
    """The latest purchase with these settings and this very file that cost, or may yet."""
    void = (State.LAPSED, State.DISPUTED)
    costly = {d.facts["purchase"] for d in home.deals.all("learner") if d.state not in void}
    for purchase in reversed(history.finished(home)):
        if purchase in costly:
            earlier, result = history.load(home, purchase)
            if earlier.asks_as(run) and earlier.data_digest == run.data_digest:
                return result
    return None


def _refuse_beside_rivals(home: Home, run: history.Run) -> None:
    """Changing a flag of a purchase that was cut short must not buy the same data a second time."""
    for rival, result in history.rivals(home):
        if not rival.predicts_as(run):
            continue
        which = f"purchase {rival.id}, for this target with other settings, has signed contracts"
        if any(unfinished.id == rival.id for unfinished, _ in _interrupted(home)):
            raise InputError(
                f"{which} and is not finished; repeat it as it was, end it by "
                "`peer settle --give-up`, or buy a second time by --again"
            )
        if (cost := result.spent + result.reserved) and rival.data_digest == run.data_digest:
            raise InputError(
                f"{which} and is now finished, for {cost:,.2f}; use its model, or buy a second "
                "time by --again"
            )


def _interrupted(home: Home) -> list[tuple[history.Run, list[Deal]]]:
    finished = {"", *history.finished(home)}
    by_purchase: dict[str, list[Deal]] = {}
    for deal in home.deals.all("learner"):
        if deal.facts["purchase"] not in finished and not deal.is_live:
            by_purchase.setdefault(deal.facts["purchase"], []).append(deal)
    return [
        (history.load(home, run)[0], deals)
        for run, deals in by_purchase.items()
        if any(NEXT_STATES[deal.state] for deal in deals)
    ]


def _resume(
    home: Home, purchase_id: str, deals: list[Deal], *, timeout: float, give_up: bool = False
) -> Result:
    log.warning("finishing the interrupted purchase %s", purchase_id)
    run, so_far = history.load(home, purchase_id)
    with Purchase(home, run.waiting(timeout)) as purchase:
        return purchase.resume(so_far, deals, give_up=give_up)


def _settle(home: Home, *, timeout: float, give_up: bool = False) -> dict[str, str]:
    left_open: dict[str, str] = {}
    for run, deals in _interrupted(home):
        try:
            spent = _resume(home, run.id, deals, timeout=timeout, give_up=give_up).spent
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
        and (not deal.is_live or history.is_period_over(home, deal.facts["purchase"]))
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
    for purchase in {deal.facts["purchase"] for deal in deals if not deal.is_live} - {""}:
        _release(home, purchase)
    return {deal.id: why for deal, why in zip(deals, outcomes, strict=True) if why}


def _release(home: Home, purchase: str) -> None:
    """Bring a finished purchase's money up to date, as its held deals lapse or are paid."""
    with home.ledger.transaction():
        run, result = history.load(home, purchase)
        if result.reserved:
            deals = history.deals_of(home, purchase)
            spent = sum(deal.owed for deal in deals if deal.state is State.SETTLED)
            held = sum(deal.owed for deal in deals) - spent
            now = {"spent": money.to_major(spent), "reserved": money.to_major(held)}
            if now["reserved"] != result.reserved:
                history.record_end(home, run, result.model_copy(update=now))


def _close(home: Home, deal: Deal, timeout: float, *, give_up: bool) -> str | None:
    """Close one deal of a purchase that is over, or say why it stays open."""
    purchase = deal.facts["purchase"]
    is_batch = purchase and not deal.is_live
    run = history.load(home, purchase)[0].waiting(timeout) if is_batch else None
    timeout = run.settings.timeout if run else max(timeout, limits.TIMEOUT_SECONDS)
    try:
        seller = home.trust.find(deal.peer)
        with closing(Link(home.identity, seller, timeout)) as link:
            dealer = Dealer(home.deals, link)
            if State.LAPSED in NEXT_STATES[deal.state]:
                deal = dealer.lapse(deal)
            if NEXT_STATES[deal.state] and not _take_late(home, deal, run, give_up=give_up):
                # An ended period has settled with all who had ticks. One that was lost counts all.
                is_lost = deal.is_live and not history.is_period_over(home, purchase)
                ticks = deal.contract.offer.rows if is_lost else 0
                amount = price_for(deal.contract.offer, ticks)
                owed = pb.Settlement(outcome=pb.OUTCOME_SETTLED, amount=amount, ticks=ticks)
                dealer.owe(home.deals.move(dealer.agree(deal), State.DELIVERED), owed)
            deal = home.deals.get(deal.id) or deal
            if deal.evidence.HasField("settlement") and not deal.is_closed:
                deal = dealer.close(deal)
    except PeerError as error:
        return str(error)
    if deal.is_closed:
        return None
    return f"{seller.name} says that it delivered, but the deal could not be completed"


def _take_late(home: Home, deal: Deal, run: history.Run | None, *, give_up: bool) -> bool:
    """False if there is nothing to check the delivery by, so that it earns its price unchecked."""
    if run is None:
        return False
    try:
        with _ONE_AT_A_TIME, Purchase(home, run) as purchase:
            purchase.settle_late(history.load(home, run.id)[1], deal)
    except InputError as error:
        if not give_up:
            raise InputError(f"{error}, or pay unchecked by `peer settle --give-up`") from None
        return False
    return True
