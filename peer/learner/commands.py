"""What a learner can ask for: a survey, a purchase, a model of its holdings, or closed deals."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING

from peer import kinds
from peer.base import limits, process
from peer.base.errors import InputError, PeerError
from peer.base.files import exclusive
from peer.home import membership
from peer.home.deals import Deal
from peer.home.home import Home
from peer.home.reconciling import OpenDeals, counterparties
from peer.home.settings import LearnerSettings
from peer.learner import history, recovery
from peer.learner.labels import LabelBook
from peer.learner.negotiation import demand_of
from peer.learner.purchase import Purchase
from peer.learner.results import Result
from peer.protocol.states import State

if TYPE_CHECKING:
    from peer.models.loss import Backtest

log = logging.getLogger("peer")


@process.one_blas_thread()
def survey(home: Home, settings: LearnerSettings) -> Result:
    membership.refresh(home)
    with Purchase(home, history.new_run(home, settings)) as purchase:
        return purchase.survey()


@process.one_blas_thread()
def buy(
    home: Home, settings: LearnerSettings, *, dry_run: bool = False, again: bool = False
) -> Result:
    """Buy, and never pay twice for a retry: finish this same purchase, or repeat its result."""
    demand_of(settings)
    membership.refresh(home)
    for name in settings.must_buy:
        home.trust.find(name.partition("/")[0])
    run = history.new_run(home, settings)
    with alone(home):
        if not dry_run:
            recovery.after_restore(home, settings.timeout)
            for earlier, deals in recovery.interrupted(home):
                if earlier.asks_as(run):
                    return recovery.go_on(home, earlier.waiting(settings.timeout), deals)
            recovery.settle(home, timeout=settings.timeout)
            if not again and (found := _already_begun(home, run)):
                earlier, result, deals = found
                if not all(deal.opening.sample for deal in deals):
                    log.warning(
                        "this is the result of purchase %s; --again looks for more", earlier.id
                    )
                    return result
                # It may have broken off after its samples, which still count against its budget.
                run = earlier.waiting(settings.timeout)
            run = history.keep_file(run)
        with Purchase(home, run) as purchase:
            return purchase.buy(dry_run=dry_run)


def labels(home: Home, settings: LearnerSettings) -> dict[str, str]:
    if not settings.commission:
        return {}
    book = LabelBook(home, kinds.named(settings.kind_name).task(settings, 0), settings)
    return {} if book.is_drawn else book.summary()


@process.one_blas_thread()
def fit(home: Home, settings: LearnerSettings) -> Result:
    with Purchase(home, history.new_run(home, settings)) as purchase:
        return purchase.fit()


@process.one_blas_thread()
def backtest(home: Home, settings: LearnerSettings, origins: int) -> "Backtest":
    if not 1 <= origins <= limits.MAX_ORIGINS:
        raise InputError(f"`origins` cannot be {origins}; give 1 to {limits.MAX_ORIGINS:,}")
    with Purchase(home, history.new_run(home, settings)) as purchase:
        return purchase.backtest(origins)


@process.one_blas_thread()
def settle(home: Home, *, give_up: bool = False, timeout: float = 0) -> OpenDeals:
    """Close every deal that can be closed. Return the rest by id, each with why it is open."""
    membership.refresh(home)
    with alone(home):
        needed = counterparties(home)
        compared = recovery.catch_up(home, home.trust.cards(), timeout)
        left = OpenDeals(recovery.settle(home, give_up=give_up, timeout=timeout), compared, needed)
        left.failures += home.trust.lapses()
        return left


@contextmanager
def alone(home: Home) -> Iterator[None]:
    complaint = f"another purchase is under way in {home.path}; wait for it to end"
    with exclusive(home.path / "learner.lock", complaint):
        home.ledger.verify(attachments=False)  # a lost entry could hide a debt
        try:
            yield
        finally:
            with suppress(PeerError):  # the next purchase tries again
                history.discard_files(home)


def _already_begun(home: Home, run: history.Run) -> tuple[history.Run, Result, list[Deal]] | None:
    """The latest purchase with these settings and this very file that cost, or may yet.

    Otherwise a retry could spend the budget again, on whatever it had not stretched to.
    """
    digest = cache(lambda: history.digest_of(run.settings.data))
    costly: dict[str, list[Deal]] = {}
    for deal in home.deals.all("learner"):
        if deal.state not in (State.LAPSED, State.DISPUTED):
            costly.setdefault(deal.purchase, []).append(deal)
    for purchase in filter(costly.__contains__, reversed(history.finished(home))):
        earlier, result = history.load(home, purchase)
        if earlier.asks_as(run) and earlier.data_digest == digest():
            return earlier, result, costly[purchase]
    return None
