"""What a learner can ask for: a survey, a purchase, or the closing of its open deals."""

import logging
from contextlib import AbstractContextManager, closing

from peer import limits
from peer.deals import NEXT_STATES, Deal, State
from peer.errors import PeerError
from peer.home import Home
from peer.learner import history
from peer.learner.bargaining import demand_of
from peer.learner.dealing import Dealer
from peer.learner.lot import at_once
from peer.learner.purchase import Purchase
from peer.learner.results import Result
from peer.settings import LearnerSettings
from peer.store.lock import exclusive
from peer.v1 import market_pb2 as pb
from peer.wire.client import Link

log = logging.getLogger("peer")


def survey(home: Home, settings: LearnerSettings) -> Result:
    with Purchase(home, history.new_run(home, settings)) as purchase:
        return purchase.survey()


def buy(home: Home, settings: LearnerSettings, *, dry_run: bool = False) -> Result:
    """Buy, unless this same purchase was cut short: then finish that, so as not to pay twice."""
    demand_of(settings)
    run = history.new_run(home, settings)
    with _alone(home):
        if not dry_run:
            for earlier, deals in _interrupted(home):
                if earlier.settings == run.settings:
                    return _resume(home, earlier.id, deals)
            _settle(home)
        with Purchase(home, run) as purchase:
            return purchase.buy(dry_run=dry_run)


def settle(home: Home, *, give_up: bool = False) -> dict[str, str]:
    """Close every deal that can be closed. Return the rest by id, each with why it is open."""
    with _alone(home):
        return _settle(home, give_up=give_up)


def _alone(home: Home) -> AbstractContextManager[None]:
    complaint = f"another purchase is under way in {home.path}; wait for it to end"
    return exclusive(home.path / "learner.lock", complaint)


def _interrupted(home: Home) -> list[tuple[history.Run, list[Deal]]]:
    finished = {"", *history.finished(home)}
    by_purchase: dict[str, list[Deal]] = {}
    for deal in home.deals.all("learner"):
        if deal.facts["purchase"] not in finished:
            by_purchase.setdefault(deal.facts["purchase"], []).append(deal)
    return [(history.load(home, run)[0], deals) for run, deals in by_purchase.items()]


def _resume(home: Home, purchase_id: str, deals: list[Deal], *, give_up: bool = False) -> Result:
    log.warning("finishing the interrupted purchase %s", purchase_id)
    run, so_far = history.load(home, purchase_id)
    with Purchase(home, run) as purchase:
        return purchase.resume(so_far, deals, give_up=give_up)


def _settle(home: Home, *, give_up: bool = False) -> dict[str, str]:
    left_open: dict[str, str] = {}
    for run, deals in _interrupted(home):
        try:
            _resume(home, run.id, deals, give_up=give_up)
        except PeerError as error:
            left_open |= {deal.id: str(error) for deal in deals if not deal.is_closed}
    pending = [
        deal
        for deal in home.deals.all("learner")
        if not deal.is_closed and deal.id not in left_open
    ]
    for deal, why in zip(pending, at_once(lambda deal: _close(home, deal), pending), strict=True):
        if why:
            left_open[deal.id] = why
    for deal_id, why in left_open.items():
        log.info("deal %s stays open: %s", deal_id[:12], why)
    return left_open


def _close(home: Home, deal: Deal) -> str | None:
    """Close one deal of a finished purchase, or say why it stays open."""
    earlier = history.load(home, deal.facts["purchase"]) if deal.facts["purchase"] else None
    timeout = earlier[0].settings.timeout if earlier else limits.TIMEOUT_SECONDS
    try:
        seller = home.trust.find(deal.peer)
        with closing(Link(home.identity, seller, timeout)) as link:
            dealer = Dealer(home.deals, link)
            if State.LAPSED in NEXT_STATES[deal.state]:
                deal = dealer.lapse(deal)
            if earlier is None and NEXT_STATES[deal.state]:  # no task to check it by, so it earns
                owed = pb.Settlement(outcome=pb.OUTCOME_SETTLED, amount=deal.owed)
                deal = dealer.owe(home.deals.move(deal, State.DELIVERED), owed)
            if deal.evidence.HasField("settlement") and not deal.is_closed:
                deal = dealer.close(deal)
        if earlier and not deal.is_closed:
            with Purchase(home, earlier[0]) as purchase:
                purchase.settle_late(earlier[1], deal)
    except PeerError as error:
        return str(error)
    if (home.deals.get(deal.id) or deal).is_closed:
        return None
    return f"{seller.name} says that it delivered, but the deal could not be completed"
