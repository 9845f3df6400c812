"""A period's market: the usual survey and negotiation, valued by what the live models know."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from peer.base import limits, money
from peer.data.series import Series
from peer.game.negotiation.terms import Gain
from peer.home.home import RUNS_FOLDER, Home
from peer.home.settings import LearnerSettings
from peer.kinds.columns import KIND, held
from peer.kinds.columns.task import ColumnMeasurement, ColumnTask
from peer.learner import survey
from peer.learner.evidence import Evidence, Interview
from peer.learner.lot import Lot
from peer.learner.negotiation import Bargain, demand_of
from peer.learner.shortlist import Shortlist
from peer.live.forecast import models
from peer.live.forecast.forecaster import places
from peer.live.forecast.models import Sample
from peer.live.forecast.state import Plan, Supply
from peer.live.market import holdings
from peer.protocol import offers
from peer.protocol.cards import Card
from peer.protocol.scopes import Count, Spans
from peer.v1 import market_pb2 as pb
from peer.valuation.columns import online
from peer.valuation.columns.align import Signal

log = logging.getLogger("peer")

# What was learnt of a listing is kept for this many periods after it was last on the shortlist.
_REMEMBERED_PERIODS = 12
_DAY = 86_400 * limits.MICROS_PER_SECOND
_FOR_EVER = limits.MAX_PERIOD_DAYS * _DAY


@dataclass(frozen=True)
class Terms:
    """What a renewal ends on. Nothing has been signed."""

    plan: Plan
    contracts: dict[str, tuple[str, pb.Contract]]  # by supply, each with its seller, in their order
    bought: dict[str, Signal]  # what is held of each supply


class Renewal:
    def __init__(
        self, home: Home, settings: LearnerSettings, sellers: Sequence[Card], plan: Plan, after: int
    ) -> None:
        """`plan` is a copy that this may change. The contracts start after the tick `after`."""
        assert plan.period is not None
        self._home, self._plan, self._period, self._after = home, plan, plan.period, after
        self._settings = settings
        self._links = [home.dial(card, settings.timeout) for card in sellers]

    def close(self) -> None:
        """From another thread, this cuts the renewal short."""
        for link in self._links:
            link.close()

    def run(self, own: Signal) -> Terms:
        plan, settings, number = self._plan, self._settings, self._period.number
        task = ColumnTask(settings, Series(own.times, own.values, tuple(plan.own.names), own.step))
        evidence = Evidence(self._home, self._home.path / RUNS_FOLDER / self._period.id)
        interviews = [Interview(link, evidence) for link in self._links]
        lots = survey.measure_all(
            self._home, task, interviews, include_failed=settings.include_failed
        )
        supplies = {}
        for lot in lots:
            if why := self._obstacle(lot):
                log.info("%s is left out: %s", lot.name, why)
            else:
                supplies[lot] = self._supply(lot)
        keys = {lot: _key(supply) for lot, supply in supplies.items()}
        shortlist = Shortlist(task, [lot for lot in keys if self._span(supplies[lot])], settings)
        self._shorten(shortlist.lots)
        purse = {"value": self._period.value, "budget": self._period.budget}

        newcomers = {keys[lot]: supplies[lot] for lot in shortlist.lots}
        newcomers = {key: supply for key, supply in newcomers.items() if key not in plan.supplies}
        entering = {lot: supplies[lot] for lot in shortlist.lots if keys[lot] in newcomers}
        known = {lot: entering.get(lot) or plan.supplies[keys[lot]] for lot in shortlist.lots}
        bought = {
            lot: sample
            for lot, supply in known.items()
            if (sample := self._held(supply, is_new=lot in entering))
        }
        if newcomers:
            samples = {keys[lot]: _fuller(bought.get(lot), lot) for lot in shortlist.lots}
            plan = models.admit(plan, newcomers, samples, own)
        for lot in shortlist.lots:
            supply = plan.supplies[keys[lot]]
            supply.name, supply.phase, supply.listed_in = lot.name, supplies[lot].phase, number
            supply.listed = supplies[lot].listed
        recent = number - _REMEMBERED_PERIODS
        newest = {
            (s.seller, s.listing): k for k, s in plan.supplies.items() if s.listed_in > recent
        }
        plan = models.narrowed(plan, list(newest.values()))

        for lot in shortlist.lots:
            if span := self._span(supplies[lot]):
                lot.count = Count.unheld(offers.period_rows(lot.listing, span))
                lot.subject = offers.subject(lot.listing, lot.count.total, live=span)
        learnt = _learnt_gain(plan, [keys[lot] for lot in shortlist.lots])
        bargain = Bargain(
            shortlist.lots,
            lambda sellers, rung: learnt(shortlist.distinct(sellers), rung),
            demand_of(settings.model_copy(update=purse)),
            settings.mechanism,
        )
        contracts = {}
        if choice := bargain.choose():
            for lot in sorted(
                (shortlist.lots[i] for i in shortlist.distinct(choice.sellers)),
                key=lambda x: x.card.id,
            ):
                contracts[keys[lot]] = lot.card.id, bargain.contract(choice, lot)
            rung = bargain.rounds[choice.round].offer.epsilon
            plan = models.retuned(plan, dict.fromkeys(contracts, rung))
        plan = replace(plan, period=self._period, rounds=len(bargain.rounds))
        return Terms(plan, contracts, {keys[lot]: found[0] for lot, found in bought.items()})

    def _span(self, supply: Supply) -> pb.LiveTerms | None:
        """The rows to ask for, which follow any that are held or under another deal."""
        after, through = self._after - supply.behind, self._period.through - supply.behind
        wanted = Spans.of([(after + 1, through + 1)])
        if taken := wanted & holdings.taken(self._home, supply.seller, supply.as_listed):
            after = taken.edges[-1] - 1
        if supply.rests_through >= self._period.number or after >= through:
            return None
        return pb.LiveTerms(after=after, through=through)

    def _shorten(self, lots: Sequence[Lot]) -> None:
        """End the period when the first of these listings must. Its money shrinks in step."""
        period, step = self._period, self._plan.own.step
        longest = min((lot.listing.longest_period or _FOR_EVER for lot in lots), default=_FOR_EVER)
        through = min(period.through, self._after + max(longest // step, 1) * step)
        share = (through - period.after) / (period.through - period.after)
        value, budget = (
            money.to_major(int(money.to_minor(whole) * share))
            for whole in (period.value, period.budget)
        )
        self._period = replace(period, through=through, value=value, budget=budget)

    def _obstacle(self, lot: Lot) -> str | None:
        if not lot.listing.live or lot.audit != "passed":
            return lot.note or "its listing is not live"
        listed = _measured(lot).description
        if len(listed.names) * self._plan.own.step > limits.MAX_VALUES_PER_TICK * listed.step:
            return f"it has over {limits.MAX_VALUES_PER_TICK:,} values for each tick"
        period, longest = self._period, lot.listing.longest_period or _FOR_EVER
        step = self._plan.own.step
        # Or one seller could have every other renegotiate at each tick.
        if max(longest, listed.step) < min(period.through - period.after, max(_DAY, step)):
            return "its `longest_period` is under a day, or under one tick"
        return None

    def _supply(self, lot: Lot) -> Supply:
        """However a listing has changed, how it behaved still counts."""
        listed = _measured(lot).description
        new = models.supply_of(self._plan.own, lot.name, lot.card.id, lot.listing.name, listed)
        new.listed = lot.listing.SerializeToString()
        for old in self._plan.supplies.values():
            if (old.seller, old.listing) == (new.seller, new.listing):
                new.strikes, new.rests_through = old.strikes, old.rests_through
        return new

    def _held(self, supply: Supply, *, is_new: bool) -> Sample | None:
        """The listing's held rows, as decoded scores.

        A new supply takes on their shares, so that its live rows are decoded alike.
        """
        holding = self._home.holdings.of(supply.seller, supply.listing)
        if holding is None or KIND.draw_of(holding.listing) != KIND.draw_of(supply.as_listed):
            return None
        found, rungs = held.decoded(holding), held.by_rung(holding)
        if is_new:
            supply.shares = found.shares
        book = supply.books()[supply.rung]
        scores = (found.centre - book.mean + found.scale * found.signal.values) / book.deviation
        rung = max(rungs, key=lambda rung: len(rungs[rung].times))
        return replace(found.signal, values=scores), rung


def _measured(lot: Lot) -> ColumnMeasurement:
    assert isinstance(lot.measurement, ColumnMeasurement)
    return lot.measurement


def _fuller(bought: Sample | None, lot: Lot) -> Sample:
    """What is held, unless the preview has more rows."""
    found = _measured(lot)
    if bought and len(bought[0].times) >= len(found.cells.times):
        return bought
    signal = Signal(found.cells.times, found.book.decode(found.cells.codes), found.description.step)
    return signal, lot.listing.preview_epsilon


def _key(supply: Supply) -> str:
    """A listing whose inputs have changed, as with a new delay, is another supply."""
    shape = (supply.columns, supply.step, supply.lags, supply.history_rows)
    content = repr(shape).encode() + supply.centres.tobytes() + supply.shares.tobytes()
    return f"{supply.seller}/{supply.listing}/{hashlib.sha256(content).hexdigest()[:8]}"


def _learnt_gain(plan: Plan, keys: Sequence[str]) -> Gain:
    """The share of the loss over all horizons that a set of these supplies removes at a rung."""
    plan = models.narrowed(plan, keys)
    pairs = zip(plan.moments, plan.own.horizons, strict=True)
    losses = [online.own_error(gram, horizon.target) for gram, horizon in pairs]

    @cache
    def at(rung: float) -> list[Callable[[Sequence[int]], float]]:
        moments = models.retuned(plan, dict.fromkeys(keys, rung)).moments
        return [
            online.gains(moments[place], horizon.target, list(places(plan, place).values()))
            for place, horizon in enumerate(plan.own.horizons)
        ]

    return lambda sellers, rung: (
        float(np.dot([gain(sellers) for gain in at(rung)], losses)) / sum(losses)
    )
