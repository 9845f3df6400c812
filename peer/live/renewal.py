"""The adaptive market's contracts: a purchase's survey and negotiation, for rows to come."""

import hashlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from peer.base import limits, money
from peer.base.zones import DAY
from peer.home.home import RUNS_FOLDER, Home
from peer.home.settings import LearnerSettings
from peer.kinds.columns import KIND
from peer.kinds.columns.forecaster import lags_read
from peer.kinds.columns.held import Bought
from peer.kinds.columns.task import ColumnMeasurement, ColumnTask
from peer.learner import negotiation, survey
from peer.learner.candidate import Candidate, Subject, at_once
from peer.learner.deal import Evidence, Interview
from peer.learner.negotiation import Bargain, ask, demand_of
from peer.live import pay
from peer.live.state import LONGEST_PERIOD, LiveListing, Negotiated, Recent, Setup
from peer.protocol import offers
from peer.transport.client import Link
from peer.v1 import market_pb2 as pb

log = logging.getLogger("peer")

# How a listing behaved is kept for this many periods after it was last on the shortlist.
_REMEMBERED_PERIODS = 12
# Until then a period offers the last terms again, since a seller answers only so many a day.
_NEGOTIATED_EVERY = DAY // 6


@dataclass(frozen=True)
class Renewed:
    """What a renewal ends on. Nothing has been signed."""

    setup: Setup
    contracts: dict[str, pb.Contract]  # by the key of the listing
    held: dict[str, Bought]  # of each listing that the period reads
    known: dict[str, Bought]  # the same, and its preview where nothing is held


class PeriodSurvey:
    """It fills in a copy of the market's `setup`. The contracts start after the tick `after`."""

    def __init__(
        self, home: Home, settings: LearnerSettings, task: ColumnTask, setup: Setup, after: int
    ) -> None:
        assert setup.period is not None
        self._home, self._settings, self._task, self._setup = home, settings, task, setup
        self._period, self._after = setup.period, after

    def run(self, links: Sequence[Link]) -> Renewed:
        sold = {each: self._listing(each) for each in self._measure(links)}
        wanted = [each for each in sold if self._span(sold[each])]
        # What is held up to the period's end is read for nothing.
        used = [each for each in negotiation.in_use(self._home, list(sold)) if each not in wanted]
        awake = [each for each in wanted if not self._rests(each, sold[each])]
        listed = negotiation.Shortlist(self._task, awake, self._settings, used)
        self._shorten(each.listing for each in listed.candidates)
        for each in listed.candidates:
            if span := self._span(sold[each]):
                each.subject = Subject.unheld(pay.subject(each.listing, span))
        candidates = {self._key(each): each for each in (*listed.candidates, *used)}
        if (contracts := self._repeat(listed)) is None:
            contracts = self._negotiate(listed)

        listings, held, known = {key: sold[each] for key, each in candidates.items()}, {}, {}
        for key in (*contracts, *map(self._key, used)):
            if found := held_rows(self._home, listings[key]):
                held[key], listings[key] = found, replace(listings[key], shares=found.shares)
            known[key] = _with_preview(_measured(candidates[key]), listings[key], found)
        self._setup.period, self._setup.listings = self._period, self._remembered(listings)
        return Renewed(self._setup, contracts, held, known)

    def _measure(self, links: Sequence[Link]) -> Iterator[Candidate]:
        home, settings = self._home, self._settings
        evidence = Evidence(home, home.path / RUNS_FOLDER / self._period.id)
        candidates = survey.measure_all(
            home,
            self._task,
            [Interview(link, evidence) for link in links],
            include_failed=settings.include_failed,
            accept_terms=settings.accept_terms,
        )
        for candidate in survey.with_holdings(home, self._task, settings, candidates):
            if why := self._obstacle(candidate):
                log.info("%s is left out: %s", candidate.name, why)
            else:
                yield candidate

    def _repeat(self, listed: negotiation.Shortlist) -> dict[str, pb.Contract] | None:
        """The last terms, if they are recent, fit this period, and every seller takes them."""
        negotiated, period = self._setup.negotiated, self._period
        candidates = {self._key(each): each for each in listed.candidates}
        if (
            negotiated is None
            or period.after - negotiated.period.after >= _NEGOTIATED_EVERY
            or (period.value, period.budget) != (negotiated.period.value, negotiated.period.budget)
        ):
            return None
        last = {key: pb.PriceOffer.FromString(each) for key, each in negotiated.offers.items()}
        if any(k not in candidates or candidates[k].count.total != last[k].rows for k in last):
            return None
        bonus, self._setup.rounds = self._settings.bonus, 1
        answers = at_once(
            lambda key: ask(candidates[key], offers.from_wire(last[key]), bonus), last
        )
        taken = {key: terms for key, terms in zip(last, answers, strict=True) if terms}
        return taken if len(taken) == len(last) else None

    def _negotiate(self, listed: negotiation.Shortlist) -> dict[str, pb.Contract]:
        settings, candidates = self._settings, listed.candidates
        budget = min(self._period.budget, money.to_major(self._home.deals.room()))
        purse = {"value": self._period.value, "budget": budget}
        required = (i for i, c in enumerate(candidates) if negotiation.is_required(c, settings))
        demand = replace(demand_of(settings.model_copy(update=purse)), must_buy=frozenset(required))
        bargain, contracts = Bargain(candidates, listed.gain, demand, settings.mechanism), {}
        if choice := bargain.choose():
            chosen = [candidates[index] for index in listed.distinct(choice.sellers)]
            contracts = {self._key(each): bargain.contract(choice, each) for each in chosen}
        signed = {key: terms.offer.SerializeToString() for key, terms in contracts.items()}
        self._setup.rounds = len(bargain.rounds)
        self._setup.negotiated = Negotiated(self._period, signed)
        return contracts

    def _span(self, sold: LiveListing) -> pb.LiveTerms | None:
        own = self._setup.own
        after, through = map(sold.timetable(own).due, (self._after, self._period.through))
        after = pay.untaken_after(self._home, own, sold, after, through)
        return pb.LiveTerms(after=after, through=through) if after < through else None

    def _rests(self, candidate: Candidate, sold: LiveListing) -> bool:
        is_required = negotiation.is_required(candidate, self._settings)
        return sold.rests_through >= self._period.number and not is_required

    def _shorten(self, listings: Iterable[pb.Listing]) -> None:
        """End the period when the first of these listings must. Its money shrinks in step."""
        period, own = self._period, self._setup.own
        longest = min(map(pay.longest_period, listings), default=LONGEST_PERIOD)
        through = min(period.through, own.last_within(self._after, longest))
        share = (through - period.after) / period.length
        value, budget = (
            money.to_major(int(money.to_minor(whole) * share))
            for whole in (period.value, period.budget)
        )
        self._period = replace(period, through=through, value=value, budget=budget)

    def _obstacle(self, candidate: Candidate) -> str | None:
        is_measured = candidate.audit == "passed" and candidate.interview and candidate.measurement
        if not (candidate.listing.live and is_measured):
            return candidate.note or "its listing is not live"
        listed, step = _measured(candidate).description, self._setup.own.step
        if len(listed.names) * step > limits.MAX_VALUES_PER_TICK * listed.step:
            return f"it has over {limits.MAX_VALUES_PER_TICK:,} values for each tick"
        # Or one seller could have every other renegotiate at each tick.
        longest = max(pay.longest_period(candidate.listing), listed.step)
        if longest < min(self._period.length, max(DAY, step)):
            return "its `longest_period` is under a day, or under one tick"
        return None

    def _listing(self, candidate: Candidate) -> LiveListing:
        """However a listing has changed, how it behaved still counts."""
        listed, problem = _measured(candidate).description, self._task.problem
        behind = min(
            inputs.behind(listed, problem.own, lags)
            for inputs in problem.plan
            if (lags := lags_read(inputs, problem.own, listed))
        )
        content, number = candidate.listing.SerializeToString(), self._period.number
        new = LiveListing(candidate.name, candidate.card.id, content, listed.shares, behind, number)
        for old in self._setup.listings.values():
            if _is_same(old, new):
                new = replace(new, strikes=old.strikes, rests_through=old.rests_through)
        return new

    def _key(self, candidate: Candidate) -> str:
        """A listing whose inputs have changed, as with a new delay, is another to the models."""
        listed, problem = _measured(candidate).description, self._task.problem
        lags = [inputs.lags_of(listed, problem.own) for inputs in problem.plan]
        digest = hashlib.sha256(repr(lags).encode() + KIND.draw_of(candidate.listing)).hexdigest()
        return f"{candidate.card.id}/{candidate.listing.name}/{digest[:8]}"

    def _remembered(self, fresh: dict[str, LiveListing]) -> dict[str, LiveListing]:
        return fresh | {
            key: old
            for key, old in self._setup.listings.items()
            if old.listed_in > self._period.number - _REMEMBERED_PERIODS
            and not any(_is_same(old, new) for new in fresh.values())
        }


def held_rows(home: Home, sold: LiveListing) -> Bought | None:
    """What is held of a listing, decoded."""
    holding = home.holdings.of(sold.seller, sold.listing.name)
    if holding is None or KIND.draw_of(holding.listing) != KIND.draw_of(sold.listing):
        return None
    found = Bought.of(holding)
    return replace(found, signal=sold.signal(Recent(found.signal.times, found.signal.values)))


def _is_same(one: LiveListing, other: LiveListing) -> bool:
    return (one.seller, one.listing.name) == (other.seller, other.listing.name)


def _measured(candidate: Candidate) -> ColumnMeasurement:
    assert isinstance(candidate.measurement, ColumnMeasurement)
    return candidate.measurement


def _with_preview(measured: ColumnMeasurement, sold: LiveListing, held: Bought | None) -> Bought:
    book, cells = measured.book, measured.cells
    rows = Recent(cells.times, book.mean + book.deviation * book.decode(cells.codes))
    if held:
        rows = rows.updated(held.signal.times, held.signal.values)
    return Bought(sold.description.names, sold.signal(rows), sold.shares)
