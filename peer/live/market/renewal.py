"""A period's market: the usual survey and negotiation, valued by what the live models know."""

import hashlib
import logging
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from peer.base import limits
from peer.base.errors import StorageError
from peer.game.negotiation.terms import Gain
from peer.home.home import RUNS_FOLDER, Home
from peer.home.settings import LearnerSettings
from peer.kinds.columns.model import export, level_shares
from peer.kinds.columns.task import ColumnMeasurement, ColumnTask
from peer.learner import history, survey
from peer.learner.evidence import Evidence, Interview
from peer.learner.lot import Lot
from peer.learner.negotiation import Bargain, demand_of
from peer.learner.shortlist import Shortlist
from peer.live.forecast import models
from peer.live.forecast.forecaster import places
from peer.live.forecast.models import Sample
from peer.live.forecast.state import Plan, Supply
from peer.protocol import offers
from peer.protocol.cards import Card
from peer.protocol.scopes import Count
from peer.v1 import market_pb2 as pb
from peer.valuation.columns import online
from peer.valuation.columns.align import Signal

log = logging.getLogger("peer")

# What was learnt of a listing is kept for this many periods after it was last on the shortlist.
_REMEMBERED_PERIODS = 12


@dataclass(frozen=True)
class Terms:
    """What a renewal ends on. Nothing has been signed."""

    plan: Plan
    contracts: dict[str, tuple[str, pb.Contract]]  # by supply, each with its seller, in their order
    bought: dict[str, Signal]  # the bought history of the supplies that entered


class Renewal:
    def __init__(
        self, home: Home, settings: LearnerSettings, sellers: Sequence[Card], plan: Plan, after: int
    ) -> None:
        """`plan` is a copy that this may change. The contracts start after the tick `after`."""
        assert plan.period is not None
        self._home, self._plan, self._period, self._after = home, plan, plan.period, after
        money = {"value": plan.period.value, "budget": plan.period.budget}
        self._settings = settings.model_copy(update=money)
        self._links = [home.dial(card, settings.timeout) for card in sellers]

    def close(self) -> None:
        """From another thread, this cuts the renewal short."""
        for link in self._links:
            link.close()

    def run(self, own: Signal) -> Terms:
        plan, settings, number = self._plan, self._settings, self._period.number
        task = ColumnTask(settings, plan.own.seed, (own, tuple(plan.own.names)))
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
        known = {lot: plan.supplies.get(keys[lot], supply) for lot, supply in supplies.items()}
        spans = {lot: span for lot in known if (span := self._span(known[lot])) is not None}
        shortlist = Shortlist(task, list(spans), settings)

        newcomers = {keys[lot]: supplies[lot] for lot in shortlist.lots}
        newcomers = {key: supply for key, supply in newcomers.items() if key not in plan.supplies}
        entering = {lot: supplies[lot] for lot in shortlist.lots if keys[lot] in newcomers}
        known = {lot: entering.get(lot) or plan.supplies[keys[lot]] for lot in shortlist.lots}
        bought = self._bought(known, entering) if newcomers else {}
        if newcomers:
            samples = {keys[lot]: bought.get(lot) or _preview(lot) for lot in shortlist.lots}
            plan = models.admit(plan, newcomers, samples, own)
        for lot in shortlist.lots:
            supply = plan.supplies[keys[lot]]
            supply.name, supply.phase, supply.listed_in = lot.name, supplies[lot].phase, number
        recent = number - _REMEMBERED_PERIODS
        newest = {
            (s.seller, s.listing): k for k, s in plan.supplies.items() if s.listed_in > recent
        }
        plan = models.narrowed(plan, list(newest.values()))

        for lot in shortlist.lots:
            rows = offers.period_rows(lot.listing, spans[lot])
            lot.subject, lot.count = (
                offers.subject(lot.listing, rows, live=spans[lot]),
                Count.unheld(rows),
            )
        learnt = _learnt_gain(plan, [keys[lot] for lot in shortlist.lots])
        bargain = Bargain(
            shortlist.lots,
            lambda sellers, rung: learnt(shortlist.distinct(sellers), rung),
            demand_of(settings),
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
        entered = {keys[lot]: found[0] for lot, found in bought.items() if keys[lot] in newcomers}
        return Terms(replace(plan, rounds=len(bargain.rounds)), contracts, entered)

    def _span(self, supply: Supply) -> pb.LiveTerms | None:
        """The rows to ask for, none of which was paid for before."""
        after, through = self._after - supply.behind, self._period.through - supply.behind
        if supply.paid_through is not None:
            after = max(after, supply.paid_through)
        if supply.rests_through >= self._period.number or after >= through:
            return None
        return pb.LiveTerms(after=after, through=through)

    def _obstacle(self, lot: Lot) -> str | None:
        if not lot.listing.live or lot.audit != "passed":
            return lot.note or "its listing is not live"
        listed = _measured(lot).description
        if len(listed.names) * self._plan.own.step > limits.MAX_VALUES_PER_TICK * listed.step:
            return f"it has over {limits.MAX_VALUES_PER_TICK:,} values for each tick"
        return None

    def _supply(self, lot: Lot) -> Supply:
        """However a listing has changed, what it was paid for and how it behaved still count."""
        listed = _measured(lot).description
        new = models.supply_of(self._plan.own, lot.name, lot.card.id, lot.listing.name, listed)
        for old in self._plan.supplies.values():
            if (old.seller, old.listing) == (new.seller, new.listing):
                new.paid_through = old.paid_through
                new.strikes, new.rests_through = old.strikes, old.rests_through
        return new

    def _bought(self, supplies: Mapping[Lot, Supply], new: Container[Lot]) -> dict[Lot, Sample]:
        """The history that the latest purchase for this file brought, as decoded scores.

        A new supply takes on that history's shares, so that its live rows are decoded alike.
        """
        purchases = (history.load(self._home, run) for run in history.finished(self._home)[::-1])
        fitting = (p for p in purchases if p[0].settings.data == self._settings.data)
        run, result = next((p for p in fitting if p[1].epsilon is not None), (None, None))
        if run is None or result is None:
            return {}
        try:
            table, shares = export(run.model_folder, {}), level_shares(run.model_folder)
        except StorageError:  # its folder was cleared away, and previews will do
            return {}
        sold = {(seller.id, seller.listing): seller for seller in result.sellers}
        found = {}
        for lot, supply in supplies.items():
            seller, measured = sold.get((lot.card.id, lot.listing.name)), _measured(lot)
            deal = self._home.deals.get(seller.deal) if seller and seller.deal else None
            names = [f"{seller and seller.name}.{name}" for name in measured.description.names]
            if seller and deal and all(name in table for name in names):
                if lot in new:
                    supply.shares = shares[seller.name]
                book = supply.books()[supply.rung]
                values = np.column_stack([table[name] for name in names])
                scores = (values - book.mean) / book.deviation
                signal = Signal(table["time"].astype(np.int64), scores, self._plan.own.step)
                found[lot] = signal, deal.contract.offer.epsilon
        return found


def _measured(lot: Lot) -> ColumnMeasurement:
    assert isinstance(lot.measurement, ColumnMeasurement)
    return lot.measurement


def _preview(lot: Lot) -> Sample:
    found = _measured(lot)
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
