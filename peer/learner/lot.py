"""One listing as a learner follows it, from measurement to pay."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from peer.base import limits, money
from peer.base.errors import ProtocolError, UnreachableError
from peer.home.deals import Deal
from peer.home.holdings import Delivery
from peer.kinds.buying import Measurement, Usefulness
from peer.learner.evidence import Interview
from peer.learner.held import Held
from peer.learner.results import Audit, SellerResult
from peer.protocol.cards import Card
from peer.protocol.refusal import RefusalError
from peer.protocol.scopes import Count, Scope
from peer.protocol.states import State
from peer.transport.client import Link
from peer.v1 import market_pb2 as pb
from peer.valuation.checks import Check, Verdict

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

# Threads are kept for the next round. No two rounds share a pool, so none can starve another.
_IDLE_POOLS: list[ThreadPoolExecutor] = []


def at_once(work: Callable[[Item], Outcome], items: Iterable[Item]) -> list[Outcome]:
    """Work on every item side by side, so that a round takes one deadline, not one each."""
    try:
        pool = _IDLE_POOLS.pop()
    except IndexError:
        pool = ThreadPoolExecutor(limits.LEARNER_THREADS)
    try:
        outcomes = list(pool.map(work, items))
    except KeyboardInterrupt:
        # Closing the links ends the calls under way; waiting here would take their deadlines.
        pool.shutdown(wait=False, cancel_futures=True)
        raise
    except Exception:
        pool.shutdown(cancel_futures=True)
        raise
    _IDLE_POOLS.append(pool)
    return outcomes


@dataclass(eq=False)
class Lot:
    name: str
    card: Card
    interview: Interview | None = None  # None for a listing that is only held
    listing: pb.Listing = field(default_factory=pb.Listing)
    audit: Audit = "passed"
    note: str = ""
    checks: list[Check] = field(default_factory=list)
    measurement: Measurement | None = None
    rank: int | None = None
    predicted_gain: float | None = None
    held: Held | None = None
    reused: int = 0  # the usable records that were held before this run
    # What its offers are for, and how much of that is held.
    subject: pb.PriceOffer = field(default_factory=pb.PriceOffer)
    count: Count = field(default_factory=lambda: Count.unheld(0))
    aimed_at: int = 0
    billed: Count = field(default_factory=lambda: Count.unheld(0))  # as its seller has it
    deals: list[Deal] = field(default_factory=list)  # of this run: samples, then the rest
    delivery: Delivery | None = None  # of the last deal, checked and not yet paid for
    shapley: float = 0
    shapley_error: float = 0

    @property
    def link(self) -> Link:
        assert self.interview is not None
        return self.interview.link

    @property
    def deal(self) -> Deal:
        return self.deals[-1]

    @deal.setter
    def deal(self, deal: Deal) -> None:
        self.deals[-1] = deal

    @property
    def in_hand(self) -> Count:
        """As `count`, less what only the seller's ledger knows of, as after a restore."""
        lacking = Count.unheld(self.count.total)
        return (
            lacking.at_least(self.held.count(Scope.of(self.subject).spans))
            if self.held
            else lacking
        )

    @property
    def verdict(self) -> Usefulness | None:
        return self.measurement.verdict if self.measurement else None

    @property
    def failed(self) -> bool:
        return self.audit == "failed"

    def add_checks(self, checks: Iterable[Check]) -> None:
        for check in checks:
            self.checks.append(check)
            if check.verdict is Verdict.FAILED and not self.failed:
                self.audit, self.note = "failed", f"{check.name}: {check.evidence}"

    def lose(self, why: str) -> None:
        """Go on without this listing, and accuse its seller of nothing."""
        if not self.failed:
            self.audit, self.note = "unreachable", why

    @contextmanager
    def at_fault(self) -> Iterator[None]:
        """Charge what a seller does wrong to its own lot, so that the market goes on."""
        try:
            yield
        except ProtocolError as error:
            self.add_checks([Check("protocol", Verdict.FAILED, str(error))])
        except (UnreachableError, RefusalError) as error:
            self.lose(str(error))

    def result(self) -> SellerResult:
        measured = self.measurement
        settled = [deal for deal in self.deals if deal.state is State.SETTLED]
        paid = sum(deal.owed for deal in settled)
        came = [deal.opening.sample for deal in self.deals if deal.was_delivered]
        return SellerResult(
            name=self.name,
            id=self.card.id,
            listing=self.listing.name or None,
            terms=self.listing.terms,
            rank=self.rank,
            audit=self.audit,
            note=self.note,
            score=measured.score if measured else None,
            score_error=measured.score_error if measured else None,
            measures=measured.measures if measured else {},
            checks=self.checks,
            predicted_gain=self.predicted_gain,
            verdict=self.verdict,
            sampled=True in came,
            bought=False in came,
            reused=self.reused,
            deal=self.deal.id if self.deals else None,
            shapley=self.shapley,
            shapley_error=self.shapley_error,
            paid=money.to_major(paid),
            bonus=money.to_major(paid - sum(deal.contract.offer.price for deal in settled)),
        )
