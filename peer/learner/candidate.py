"""One listing as a learner follows it, from measurement to pay."""

import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

from peer.base import limits, money
from peer.base.errors import ProtocolError, UnreachableError
from peer.home.deals import Deal
from peer.home.events import Accused
from peer.home.holdings import Delivery
from peer.home.home import Home
from peer.kinds.buying import Measurement, Task
from peer.kinds.evidence import Usefulness
from peer.learner.deal import Interview
from peer.learner.held import Held
from peer.learner.results import Audit, Lead, SellerResult
from peer.protocol.cards import Card
from peer.protocol.envelope import RefusalError
from peer.protocol.scopes import HELD_AT, Count, Scope, Spans
from peer.protocol.states import State
from peer.transport.client import Link
from peer.v1 import market_pb2 as pb
from peer.valuation.checks import Check, Verdict

log = logging.getLogger("peer")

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


def each_found(
    work: Callable[[Item], Outcome | None], items: Iterable[Item]
) -> dict[Item, Outcome]:
    """As `at_once`, by item, less those for which the work gives nothing."""
    outcomes = at_once(lambda item: (item, work(item)), items)
    return {item: outcome for item, outcome in outcomes if outcome}


@dataclass(frozen=True)
class Subject:
    """The records that a candidate's offers are for."""

    offer: pb.PriceOffer  # with no terms yet
    count: Count  # by the rung at which either party's ledger says that they were paid for
    billed: Count  # as the seller's ledger has it
    counted_at: int = 0

    @classmethod
    def unheld(cls, offer: pb.PriceOffer) -> Self:
        return cls(offer, Count.unheld(offer.rows), Count.unheld(offer.rows))


@dataclass(eq=False)
class Candidate:
    """Each step adds its own part: the survey, then the subject of its offers, then the deals."""

    name: str
    card: Card
    interview: Interview | None = None  # None for a listing that is only held
    listing: pb.Listing = field(default_factory=pb.Listing)
    audit: Audit = "passed"
    note: str = ""
    checks: list[Check] = field(default_factory=list)
    measurement: Measurement | None = None
    held: Held | None = None
    subject: Subject = field(default_factory=lambda: Subject.unheld(pb.PriceOffer()))
    deals: list[Deal] = field(default_factory=list)  # of this run: samples, then the rest
    delivery: Delivery | None = None  # of the last deal, checked and not yet paid for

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
    def count(self) -> Count:
        return self.subject.count

    @property
    def in_hand(self) -> Count:
        """As `count`, less what only the seller's ledger knows of, as after a restore."""
        lacking, spans = Count.unheld(self.count.total), Scope.of(self.subject.offer).spans
        return lacking.at_least(self.held.count(spans)) if self.held else lacking

    @property
    def verdict(self) -> Usefulness | None:
        return self.measurement.verdict if self.measurement else None

    @property
    def failed(self) -> bool:
        return self.audit == "failed"

    def is_sold_by(self, deal: Deal) -> bool:
        return (deal.peer, deal.contract.offer.listing) == (self.card.id, self.listing.name)

    def counted(self, spans: Spans) -> tuple[Count, Spans]:
        """The seller's count of these records, and which of them it has withdrawn."""
        listing, scope = self.listing, Scope(self.listing.rows, spans).to_wire()
        request = pb.CountRequest(listing=listing.name, edition=listing.edition, scope=scope)
        reply = self.link.call("Count", request, pb.RecordCount).reply.body
        if len(reply.rows) != len(HELD_AT) or sum(reply.rows) > listing.rows:
            raise ProtocolError(
                f"a count must be {len(HELD_AT)} numbers, within the listing's rows"
            )
        return Count(tuple(reply.rows)), Spans.from_wire(reply.withdrawn)

    def review(self, task: Task[Any] | None) -> None:
        """Judge it again, by what is held of it."""
        if task and self.held and not self.failed:
            shown = self.measurement
            self.measurement = task.review(shown, self.held.holding)
            if shown and self.measurement and self.audit == "passed":
                self.note = self.measurement.note

    def keep_answers(self) -> Path:
        assert self.interview is not None
        return self.interview.keep()

    def accuse(self, home: Home) -> None:
        """Keep the signed messages, and remember to leave this seller out next time."""
        evidence = str(self.keep_answers().relative_to(home.path))
        Accused(self.note, evidence).record(home.ledger, self.card.id, self.listing.name)
        log.info("%s failed its audit", self.name)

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
        """Charge what a seller does wrong to its own listing, so that the market goes on."""
        try:
            yield
        except ProtocolError as error:
            self.add_checks([Check("protocol", Verdict.FAILED, str(error))])
        except (UnreachableError, RefusalError) as error:
            self.lose(str(error))

    def _scorecard(self) -> dict[str, dict[str, float]]:
        columns = self.held.holding.listing.keyed_listing.scorecard if self.held else ()
        return {each.name: dict(zip(each.bins, each.points, strict=True)) for each in columns}

    def result(self, earlier: SellerResult | None = None) -> SellerResult:
        """Where it stands. What it does not know itself stays as it was `earlier`."""
        measured = self.measurement
        settled = [deal for deal in self.deals if deal.state is State.SETTLED]
        came = [deal.opening.sample for deal in self.deals if deal.was_delivered]
        known = {
            "name": self.name,
            "id": self.card.id,
            "listing": self.listing.name or None,
            "terms": self.listing.terms,
            "audit": self.audit,
            "note": self.note,
            "score": measured.score if measured else None,
            "score_error": measured.score_error if measured else None,
            "measures": measured.measures if measured else {},
            "scorecard": self._scorecard(),
            "checks": self.checks,
            "verdict": self.verdict,
            "lead": Lead.of(self.listing) if self.interview else None,
            "sampled": True in came,
            "bought": False in came,
            "deal": self.deal.id if self.deals else None,
            "paid": money.to_major(sum(deal.owed for deal in settled)),
            "bonus": money.to_major(sum(deal.bonus for deal in settled)),
        }
        return SellerResult.model_validate(dict(earlier or ()) | known)
