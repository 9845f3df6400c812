"""The adaptive market's contracts: a purchase's survey and negotiation, for rows to come."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from peer.base import limits, money
from peer.base.zones import DAY
from peer.home.home import RUNS_FOLDER, Home
from peer.home.settings import LearnerSettings
from peer.kinds.columns import KIND
from peer.kinds.columns.forecaster import lags_read
from peer.kinds.columns.model import Bought, bought_of
from peer.kinds.columns.task import ColumnMeasurement, ColumnTask
from peer.learner import negotiation, survey
from peer.learner.candidate import Candidate, Subject, at_once
from peer.learner.evidence import Evidence, Interview
from peer.learner.negotiation import Bargain, ask, demand_of
from peer.live import pay
from peer.live.state import LONGEST_PERIOD, LiveListing, Negotiated, Recent, Setup
from peer.protocol import offers
from peer.protocol.scopes import Spans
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
    def __init__(
        self,
        home: Home,
        settings: LearnerSettings,
        links: Sequence[Link],
        setup: Setup,
        after: int,
    ) -> None:
        """The contracts start after the tick `after`."""
        assert setup.period is not None
        self._home, self._settings, self._setup = home, settings, setup
        self._period, self._after = setup.period, after
        self._links = links

    def run(self, task: ColumnTask) -> Renewed:
        home, settings = self._home, self._settings
        evidence = Evidence(home, home.path / RUNS_FOLDER / self._period.id)
        interviews = [Interview(link, evidence) for link in self._links]
        candidates = survey.measure_all(
            home,
            task,
            interviews,
            include_failed=settings.include_failed,
            accept_terms=settings.accept_terms,
        )
        sold = {}
        for candidate in survey.with_holdings(home, task, settings, candidates):
            if why := self._obstacle(candidate):
                log.info("%s is left out: %s", candidate.name, why)
            else:
                sold[candidate] = self._listing(task, candidate)
        wanted = [candidate for candidate in sold if self._span(sold[candidate])]
        # What is held up to the period's end is read for nothing.
        used = [
            candidate
            for candidate in negotiation.in_use(home, list(sold))
            if candidate not in wanted
        ]
        awake = [candidate for candidate in wanted if not self._rests(candidate, sold[candidate])]
        listed = negotiation.Shortlist(task, awake, settings, used)
        self._shorten(listed.candidates)
        keys = {candidate: _key(task, candidate) for candidate in (*listed.candidates, *used)}
        for candidate in listed.candidates:
            if span := self._span(sold[candidate]):
                rows = offers.period_rows(candidate.listing, span)
                candidate.subject = Subject.unheld(
                    offers.subject(candidate.listing, rows, live=span)
                )
        negotiated = self._setup.negotiated
        rounds, chosen = (
            1,
            self._repeat({keys[candidate]: candidate for candidate in listed.candidates}),
        )
        if chosen is None:
            rounds, chosen = self._negotiate(listed)
            signed = {
                keys[candidate]: terms.offer.SerializeToString()
                for candidate, terms in chosen.items()
            }
            negotiated = Negotiated(self._period, signed)

        held, known = {}, {}
        for candidate in (*chosen, *used):
            if found := held_rows(home, sold[candidate]):
                held[keys[candidate]], sold[candidate] = (
                    found,
                    replace(sold[candidate], shares=found.shares),
                )
            known[keys[candidate]] = _with_preview(_measured(candidate), sold[candidate], found)
        fresh = {keys[candidate]: sold[candidate] for candidate in keys}
        setup = replace(
            self._setup,
            listings=self._remembered(fresh),
            period=self._period,
            rounds=rounds,
            negotiated=negotiated,
        )
        return Renewed(
            setup, {keys[candidate]: terms for candidate, terms in chosen.items()}, held, known
        )

    def _repeat(self, candidates: dict[str, Candidate]) -> dict[Candidate, pb.Contract] | None:
        """The last terms, if they are recent, fit this period, and every seller takes them."""
        negotiated, period = self._setup.negotiated, self._period
        if (
            negotiated is None
            or period.after - negotiated.period.after >= _NEGOTIATED_EVERY
            or (period.value, period.budget) != (negotiated.period.value, negotiated.period.budget)
            or not negotiated.offers.keys() <= candidates.keys()
        ):
            return None
        last = {
            candidates[key]: pb.PriceOffer.FromString(each)
            for key, each in negotiated.offers.items()
        }
        if any(candidate.count.total != offer.rows for candidate, offer in last.items()):
            return None
        bonus = self._settings.bonus
        answers = at_once(
            lambda candidate: ask(candidate, offers.from_wire(last[candidate]), bonus), last
        )
        taken = {candidate: terms for candidate, terms in zip(last, answers, strict=True) if terms}
        return taken if len(taken) == len(last) else None

    def _negotiate(self, listed: negotiation.Shortlist) -> tuple[int, dict[Candidate, pb.Contract]]:
        """The rounds that it took, and the contracts to sign."""
        settings, candidates = self._settings, listed.candidates
        budget = min(self._period.budget, money.to_major(self._home.deals.room()))
        purse = {"value": self._period.value, "budget": budget}
        required = (
            i
            for i, candidate in enumerate(candidates)
            if negotiation.is_required(candidate, settings)
        )
        demand = replace(demand_of(settings.model_copy(update=purse)), must_buy=frozenset(required))
        bargain = Bargain(candidates, listed.gain, demand, settings.mechanism)
        choice = bargain.choose()
        if choice is None:
            return len(bargain.rounds), {}
        chosen = [candidates[index] for index in listed.distinct(choice.sellers)]
        return len(bargain.rounds), {
            candidate: bargain.contract(choice, candidate) for candidate in chosen
        }

    def _span(self, sold: LiveListing) -> pb.LiveTerms | None:
        """The rows to ask for, which follow any that are held or under another deal."""
        timetable = sold.timetable(self._setup.own)
        after, through = map(timetable.due, (self._after, self._period.through))
        wanted = Spans.of([(after + 1, through + 1)])
        if taken := wanted & pay.taken(self._home, sold):
            after = taken.edges[-1] - 1 + timetable.slack
        return pb.LiveTerms(after=after, through=through) if after < through else None

    def _rests(self, candidate: Candidate, sold: LiveListing) -> bool:
        is_required = negotiation.is_required(candidate, self._settings)
        return sold.rests_through >= self._period.number and not is_required

    def _shorten(self, candidates: Sequence[Candidate]) -> None:
        """End the period when the first of these listings must. Its money shrinks in step."""
        period, own = self._period, self._setup.own
        longest = min(
            (candidate.listing.longest_period or LONGEST_PERIOD for candidate in candidates),
            default=LONGEST_PERIOD,
        )
        through = min(period.through, own.last_within(self._after, longest))
        share = (through - period.after) / period.length
        value, budget = (
            money.to_major(int(money.to_minor(whole) * share))
            for whole in (period.value, period.budget)
        )
        self._period = replace(period, through=through, value=value, budget=budget)

    def _obstacle(self, candidate: Candidate) -> str | None:
        if (
            not candidate.listing.live
            or candidate.audit != "passed"
            or not (candidate.interview and candidate.measurement)
        ):
            return candidate.note or "its listing is not live"
        listed, step = _measured(candidate).description, self._setup.own.step
        if len(listed.names) * step > limits.MAX_VALUES_PER_TICK * listed.step:
            return f"it has over {limits.MAX_VALUES_PER_TICK:,} values for each tick"
        period, longest = self._period, candidate.listing.longest_period or LONGEST_PERIOD
        # Or one seller could have every other renegotiate at each tick.
        if max(longest, listed.step) < min(period.length, max(DAY, step)):
            return "its `longest_period` is under a day, or under one tick"
        return None

    def _listing(self, task: ColumnTask, candidate: Candidate) -> LiveListing:
        """However a listing has changed, how it behaved still counts."""
        listed, problem = _measured(candidate).description, task.problem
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
    (found,) = bought_of({sold.name: holding}).values()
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


def _key(task: ColumnTask, candidate: Candidate) -> str:
    """A listing whose inputs have changed, as with a new delay, is another one to the models."""
    listed, problem = _measured(candidate).description, task.problem
    lags = [inputs.lags_of(listed, problem.own) for inputs in problem.plan]
    content = repr(lags).encode() + KIND.draw_of(candidate.listing)
    return f"{candidate.card.id}/{candidate.listing.name}/{hashlib.sha256(content).hexdigest()[:8]}"
