"""The listings worth an offer, what each offer is for, and what they add to the holdings."""

from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

from peer import ladder
from peer.base import clock, limits, progress
from peer.base.errors import ProtocolError
from peer.home.home import Home
from peer.home.settings import LearnerSettings
from peer.home.trust import is_called
from peer.kinds.buying import Task
from peer.learner import history, survey
from peer.learner.lot import Lot, Subject
from peer.learner.results import Similarity
from peer.protocol import offers
from peer.protocol.scopes import HELD_AT, NOTHING, Count, Scope, Spans
from peer.v1 import market_pb2 as pb

_VERDICTS = ("useful", "cannot tell", "useless")


def obstacle(lot: Lot, settings: LearnerSettings) -> str:
    """Why a sound listing cannot be bought, if it cannot."""
    if not lot.listing.for_sale:
        return "it is not for sale to you"
    if terms := survey.unaccepted_terms(lot.listing, settings.accept_terms):
        return terms
    if (least := lot.listing.min_bonus) > 0 and (
        settings.bonus < least or settings.mechanism != "default"
    ):
        return f"it asks for a `bonus` of {least:g} or more, under the default `mechanism`"
    if lot.held and not lot.listing.scopes:
        return "you hold some of it, and its seller cannot sell only what is new; have it upgrade"
    return ""


def is_required(lot: Lot, settings: LearnerSettings) -> bool:
    return any(
        is_called(lot.card, seller) and listing in ("", lot.listing.name)
        for seller, _, listing in (name.partition("/") for name in settings.must_buy)
    )


def in_use(home: Home, lots: Sequence[Lot]) -> list[Lot]:
    """The lots whose holdings a model may read. A mere sample is read only if it proved useful."""
    samples = history.samples(home)
    return [
        lot
        for lot in lots
        if lot.held
        and not (lot.failed and lot.checks)
        and (lot.verdict == "useful" or not samples.issuperset(lot.held.holding.deals))
    ]


def wanted(task: Task[Any], settings: LearnerSettings, listing: pb.Listing) -> Spans:
    """`start` to `end`, or else what the task can use."""
    usable = task.wanted(listing)
    if not (usable and (settings.start or settings.end)):
        return usable
    start = settings.instant(settings.start) if settings.start else usable.edges[0]
    return Spans.of([(start, settings.instant(settings.end) if settings.end else usable.edges[-1])])


def aim(home: Home, lot: Lot, spans: Spans) -> None:
    """Have the lot's offers be for these records, less any that an open deal may yet bring."""
    listing, promised, now = lot.listing, NOTHING, clock.now()
    for deal in home.deals.outstanding("learner"):
        if deal.is_open and (deal.peer, deal.contract.offer.listing) == (lot.card.id, listing.name):
            promised |= Scope.of(deal.contract.offer).spans
    if not listing.scopes:
        whole = offers.subject(listing, 0 if promised else listing.rows)
        lot.subject = replace(Subject.unheld(whole), counted_at=now)
        return
    # Half of a scope's ranges are left for cutting it into a sample and the rest.
    most = limits.MAX_SPANS // 2
    spans = Spans((spans.fitted(most) - promised).edges[: 2 * most])
    billed, withdrawn = count(lot, spans)
    if lot.held and withdrawn:
        spans = Spans((spans - withdrawn).edges[: 2 * most])
        billed = count(lot, spans)[0]
    paid_for = billed.at_least(lot.held.count(spans)) if lot.held else billed
    offer = offers.subject(listing, paid_for.total, scope=Scope(listing.rows, spans))
    lot.subject = Subject(offer, paid_for, billed, now)


def count(lot: Lot, spans: Spans) -> tuple[Count, Spans]:
    """The seller's count of these records, and which of them it has withdrawn."""
    listing = lot.listing
    scope = Scope(listing.rows, spans).to_wire()
    request = pb.CountRequest(listing=listing.name, edition=listing.edition, scope=scope)
    reply = lot.link.call("Count", request, pb.RecordCount).reply.body
    if len(reply.rows) != len(HELD_AT) or sum(reply.rows) > listing.rows:
        raise ProtocolError(f"a count must be {len(HELD_AT)} numbers, within the listing's rows")
    return Count(tuple(reply.rows)), Spans.from_wire(reply.withdrawn)


class Shortlist:
    """`lots` are those worth an offer, best first. The game knows each by its place there."""

    def __init__(
        self,
        task: Task[Any],
        lots: Sequence[Lot],
        settings: LearnerSettings,
        used: Sequence[Lot] = (),
    ) -> None:
        """`used` are the lots whose holdings the model reads, whether or not more is bought."""
        standings = {
            lot: (_VERDICTS.index(lot.measurement.verdict), -lot.measurement.score)
            for lot in lots
            if lot.audit == "passed" and lot.interview and lot.measurement
        }
        self.lots: list[Lot] = []
        self.ranked = sorted(standings, key=standings.__getitem__)
        self.predicted: dict[Lot, float] = {}  # each one's gain alone, at its preview's ε
        for lot in self.ranked:
            if lot.verdict == "useful" or lot.listing.commission or is_required(lot, settings):
                lot.note = obstacle(lot, settings)
                self.lots += [] if lot.note else [lot]
        self.similarity = Similarity(names=[], matrix=[])
        if not self.lots:
            return
        self._valued = self.lots + [lot for lot in used if lot.measurement and lot not in self.lots]
        self._ends = cache(self._layout)
        self._used = {index for index, lot in enumerate(self._valued) if lot in used}
        with progress.bar("Comparing sellers"):
            appraisal = task.appraise([lot.measurement for lot in self._valued])
            self._copy_of = appraisal.copy_of
            self._total = cache(lambda rungs: appraisal.gain(dict(rungs)) if rungs else 0.0)
            for index, lot in enumerate(self.lots):
                rung = lot.listing.preview_epsilon or ladder.LN10
                self.predicted[lot] = self.alone(index, rung)
        names, size = [lot.name for lot in self._valued], len(self.lots)
        matrix = appraisal.similarity[:size, :size].round(4).tolist()
        self.similarity = Similarity(names=names[:size], matrix=matrix)
        for copy, original in appraisal.copy_of.items():
            self._valued[copy].note = f"it shows the same draw as {names[original]}"

    def distinct(self, sellers: Sequence[int]) -> tuple[int, ...]:
        """The first seller of each draw. Its copies stay on the list only to stand in for it."""
        first: dict[int, int] = {}
        for index in sellers:
            first.setdefault(self._copy_of.get(index, index), index)
        return tuple(first.values())

    def gain(self, sellers: tuple[int, ...], epsilon: float) -> float:
        """The share of the loss that these sellers' scopes would remove, beyond what is held.

        Each scope is laid out from its unheld rows to its best held, and the scopes are taken to
        line up, as they do when every listing has grown by the same month.
        """
        ends = {index: self._ends(index) for index in {*self._used, *sellers}}
        edges = sorted({0.0, 1.0, *(end for index in sellers for end in ends[index])})
        added = 0.0
        for start, end in pairwise(edges):
            had = {index: HELD_AT[bisect(own, (start + end) / 2)] for index, own in ends.items()}
            then = had | {index: max(had[index], epsilon) for index in sellers}
            added += (end - start) * (self._gain_of(then) - self._gain_of(had))
        return added

    def alone(self, index: int, epsilon: float) -> float:
        """The share of the loss that all of one listing would remove, with nothing else held."""
        return self._gain_of({index: epsilon})

    def part_of(self, index: int, sellers: tuple[int, ...], epsilon: float, shown: float) -> float:
        """One seller's part of their `gain`, now that all of its listing has `shown` a gain alone.

        They share in proportion to what each adds alone, and none gets less than it adds last.
        """
        together = self.gain(sellers, epsilon)
        adds = {each: self.gain((each,), epsilon) for each in sellers}
        last = together - self.gain(tuple(each for each in sellers if each != index), epsilon)
        part = max(together * adds[index] / (sum(adds.values()) or 1), last)
        predicted = self.alone(index, epsilon)
        return part * shown / predicted if predicted > 0 else part

    def _layout(self, index: int) -> tuple[float, ...]:
        """Where each rung's part of a scope ends, from 0 to 1, once the lot has been aimed."""
        lot = self._valued[index]
        own = lot.held.count() if lot.held and not lot.count.total else lot.in_hand
        return tuple(rows / own.total for rows in accumulate(own.rows)) if own.total else (1.0,)

    def _gain_of(self, rungs: Mapping[int, float]) -> float:
        draws: dict[int, float] = {}
        for index, rung in rungs.items():
            draw = self._copy_of.get(index, index)
            draws[draw] = max(rung, draws.get(draw, 0))
        return self._total(tuple(sorted(pair for pair in draws.items() if pair[1])))
