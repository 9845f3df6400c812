"""The listings worth an offer, what each offer is for, and the Stackelberg game over the wire."""

import logging
from bisect import bisect
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from peer import ladder
from peer.base import clock, limits, money, progress
from peer.base.errors import InputError, ProtocolError
from peer.game.choice import choose
from peer.game.negotiation import negotiate
from peer.game.offers import Offer
from peer.game.pay import split_above
from peer.game.terms import Answer, Choice, Demand, Gain, Mechanism, Round, SellerProfile
from peer.home.events import Bargained
from peer.home.home import Home
from peer.home.ledger import Ledger
from peer.home.settings import LearnerSettings
from peer.home.trust import is_called
from peer.kinds.buying import Task
from peer.learner import history, survey
from peer.learner.candidate import Candidate, Subject, at_once
from peer.learner.results import ALL_HELD, Plan, RoundResult, Similarity
from peer.protocol import offers
from peer.protocol.scopes import HELD_AT, NOTHING, Scope, Spans
from peer.transport.client import Link
from peer.v1 import envelope_pb2
from peer.v1 import market_pb2 as pb

log = logging.getLogger("peer")

_VERDICTS = ("useful", "cannot tell", "useless")


def obstacle(candidate: Candidate, settings: LearnerSettings) -> str:
    """Why a sound listing cannot be bought, if it cannot."""
    if not candidate.listing.for_sale:
        return "it is not for sale to you"
    if terms := survey.unaccepted_terms(candidate.listing, settings.accept_terms):
        return terms
    if (least := candidate.listing.min_bonus) > 0 and (
        settings.bonus < least or settings.mechanism != "default"
    ):
        return f"it asks for a `bonus` of {least:g} or more, under the default `mechanism`"
    if candidate.held and not candidate.listing.scopes:
        return "you hold some of it, and its seller cannot sell only what is new; have it upgrade"
    return ""


def is_required(candidate: Candidate, settings: LearnerSettings) -> bool:
    return any(
        is_called(candidate.card, seller) and listing in ("", candidate.listing.name)
        for seller, _, listing in (name.partition("/") for name in settings.must_buy)
    )


def in_use(home: Home, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Those whose holdings a model may read. A mere sample is read only if it proved useful."""
    samples = history.samples(home)
    return [
        each
        for each in candidates
        if each.held
        and not (each.failed and each.checks)
        and (each.verdict == "useful" or not samples.issuperset(each.held.holding.deals))
    ]


def wanted(task: Task[Any], settings: LearnerSettings, listing: pb.Listing) -> Spans:
    """`start` to `end`, or else what the task can use."""
    usable = task.wanted(listing)
    if not (usable and (settings.start or settings.end)):
        return usable
    start = settings.instant(settings.start) if settings.start else usable.edges[0]
    return Spans.of([(start, settings.instant(settings.end) if settings.end else usable.edges[-1])])


def aim(home: Home, candidate: Candidate, spans: Spans) -> None:
    """Have its offers be for these records, less any that an open deal may yet bring."""
    listing, promised, now = candidate.listing, NOTHING, clock.now()
    for deal in home.deals.outstanding("learner"):
        if deal.is_open and candidate.is_sold_by(deal):
            promised |= Scope.of(deal.contract.offer).spans
    if not listing.scopes:
        whole = offers.subject(listing, 0 if promised else listing.rows)
        candidate.subject = replace(Subject.unheld(whole), counted_at=now)
        return
    # Half of a scope's ranges are left for cutting it into a sample and the rest.
    most = limits.MAX_SPANS // 2
    spans = Spans((spans.fitted(most) - promised).edges[: 2 * most])
    billed, withdrawn = candidate.counted(spans)
    if candidate.held and withdrawn:
        spans = Spans((spans - withdrawn).edges[: 2 * most])
        billed = candidate.counted(spans)[0]
    paid_for = billed.at_least(candidate.held.count(spans)) if candidate.held else billed
    offer = offers.subject(listing, paid_for.total, scope=Scope(listing.rows, spans))
    candidate.subject = Subject(offer, paid_for, billed, now)


class Shortlist:
    """The `candidates` worth an offer, best first. The game knows each by its place there."""

    def __init__(
        self,
        task: Task[Any],
        candidates: Sequence[Candidate],
        settings: LearnerSettings,
        used: Sequence[Candidate] = (),
    ) -> None:
        """`used` are those whose holdings the model reads, whether or not more is bought."""
        standings = {
            each: (_VERDICTS.index(each.measurement.verdict), -each.measurement.score)
            for each in candidates
            if each.audit == "passed" and each.interview and each.measurement
        }
        self.candidates: list[Candidate] = []
        self.ranked = sorted(standings, key=standings.__getitem__)
        self.predicted: dict[Candidate, float] = {}  # each one's gain alone, at its preview's ε
        for candidate in self.ranked:
            may_help = candidate.verdict == "useful" or candidate.listing.commission
            if may_help or is_required(candidate, settings):
                candidate.note = obstacle(candidate, settings)
                self.candidates += [] if candidate.note else [candidate]
        self.similarity = Similarity(names=[], matrix=[])
        self._ends, self.gain = cache(self._layout), cache(self._gain)
        if not self.candidates:
            return
        measured = [each for each in used if each.measurement]
        self._valued = list(dict.fromkeys([*self.candidates, *measured]))
        self._used = {index for index, each in enumerate(self._valued) if each in used}
        with progress.bar("Comparing sellers"):
            appraisal = task.appraise([each.measurement for each in self._valued])
            self._copy_of = appraisal.copy_of
            self._total = cache(lambda rungs: appraisal.gain(dict(rungs)) if rungs else 0.0)
            for index, candidate in enumerate(self.candidates):
                rung = candidate.listing.preview_epsilon or ladder.LN10
                self.predicted[candidate] = self.alone(index, rung)
        names, size = [each.name for each in self._valued], len(self.candidates)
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

    def _gain(self, sellers: tuple[int, ...], epsilon: float) -> float:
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

    def part_of(self, index: int, sellers: tuple[int, ...], epsilon: float, enough: float) -> float:
        """One seller's part of their `gain`, in proportion to what each adds alone.

        If that is not `enough`, what it adds last counts instead, where that is more.
        """
        together = self.gain(sellers, epsilon)
        adds = {each: self.gain((each,), epsilon) for each in sellers}
        part = together * adds[index] / (sum(adds.values()) or 1)
        if part >= enough:
            return part
        others = tuple(each for each in sellers if each != index)
        return max(part, together - self.gain(others, epsilon))

    def _layout(self, index: int) -> tuple[float, ...]:
        """Where each rung's part of a scope ends, from 0 to 1, once it has been aimed."""
        candidate = self._valued[index]
        own = candidate.in_hand
        if candidate.held and not own.total:
            own = candidate.held.count()
        return tuple(rows / own.total for rows in accumulate(own.rows)) if own.total else (1.0,)

    def _gain_of(self, rungs: Mapping[int, float]) -> float:
        draws: dict[int, float] = {}
        for index, rung in rungs.items():
            draw = self._copy_of.get(index, index)
            draws[draw] = max(rung, draws.get(draw, 0))
        return self._total(tuple(sorted(pair for pair in draws.items() if pair[1])))


def demand_of(settings: LearnerSettings) -> Demand:
    if settings.value is None or settings.budget is None:
        raise InputError(
            "a purchase needs `value`, what removing all the loss is worth, and `budget`, "
            "the most to pay; set both"
        )
    return Demand(
        value=money.to_minor(settings.value),
        budget=money.to_minor(settings.budget),
        min_gain=settings.min_gain,
        bonus=settings.bonus,
        epsilon=ladder.round_down(settings.epsilon) if settings.epsilon else None,
        max_rounds=settings.max_rounds,
    )


def ask(candidate: Candidate, offer: Offer, bonus_rate: float) -> pb.Contract | None:
    """Make one offer for its `subject`. Return the contract that it allows, if accepted."""
    if candidate.audit == "passed":
        with candidate.at_fault():
            message = offers.to_wire(offer, bonus_rate, candidate.subject.offer)
            return post_offer(candidate.link, message)
    return None


def post_offer(link: Link, offer: pb.PriceOffer) -> pb.Contract | None:
    exchange = link.call("Offer", offer, pb.OfferAnswer)
    answer = exchange.reply.body
    if not 0 <= answer.floor <= offer.price * offer.HasField("live"):
        raise ProtocolError("only a live offer has a floor, which is within its price")
    offer_id = envelope_pb2.Header.FromString(exchange.request.header).request_id
    contract = pb.Contract(offer_id=offer_id, offer=offer, floor=answer.floor)
    return contract if answer.accepted else None


def _listing_id(candidate: Candidate) -> str:
    return f"{candidate.card.id}/{candidate.listing.name}"


def _profile(candidate: Candidate, memory: Ledger | None) -> SellerProfile:
    last = memory.last(_listing_id(candidate)) if memory else None
    earlier = tuple(Answer(*each) for each in Bargained.of(last).answers) if last else ()
    rows, held = candidate.count.total, zip(ladder.LADDER, candidate.count.rows[1:], strict=True)
    # Records that were paid for and lost are free, but must still be asked for.
    kept = 1 if candidate.in_hand == candidate.count else 1 - 1e-9
    parts = tuple((rung, kept * n / rows) for rung, n in held if n)
    if not rows:  # so nothing is new at any rung
        parts = ((ladder.LADDER[-1], 1),)
    least_cap = max(candidate.listing.preview_epsilon, ladder.LADDER[0])
    return SellerProfile(rows, least_cap, parts, earlier)


class Bargain:
    """A finished negotiation for the candidates' subjects, and the contracts that it allows."""

    def __init__(
        self,
        candidates: Sequence[Candidate],
        gain: Gain,
        demand: Demand,
        mechanism: Mechanism,
        memory: Ledger | None = None,
    ) -> None:
        """It starts from the answers that `remember` has put into `memory`."""
        self.candidates = candidates
        self._gain, self._demand, self._mechanism = cache(gain), demand, mechanism
        self._profiles = [_profile(each, memory) for each in candidates]
        self._accepted: dict[tuple[Offer, Candidate], pb.Contract] = {}
        self._signed_on: dict[int, int] = {}
        self.rounds: list[Round] = []
        self.has_anything_new = any(each.share(demand.rungs[-1]) for each in self._profiles)
        if self.has_anything_new:
            # A fixed seed, so that the same answers lead to the same deal.
            rng = np.random.default_rng(0)
            with progress.bar("Negotiating", demand.max_rounds) as self._advance:
                self.rounds = negotiate(
                    self._profiles, self._gain, demand, self._post, rng, mechanism
                )

    def _post(self, offer: Offer) -> list[bool | None]:
        answers = at_once(lambda index: self._ask(index, offer), range(len(self.candidates)))
        log.info(
            "offered %.2f at ε = %s: %d accepted",
            money.to_major(offer.price),
            ladder.label(offer.epsilon),
            answers.count(True),
        )
        self._advance(1)
        return answers

    def _ask(self, index: int, offer: Offer) -> bool | None:
        candidate, profile = self.candidates[index], self._profiles[index]
        if not profile.share(offer.epsilon):
            return False
        price = profile.price(offer) if candidate.count.new(offer.epsilon) else 0
        if contract := ask(candidate, replace(offer, price=price), self._demand.bonus):
            self._accepted[offer, candidate] = contract
        return contract is not None if candidate.audit == "passed" else None

    def remember(self, memory: Ledger) -> None:
        with memory.transaction():
            for place, candidate in enumerate(self.candidates):
                profile = self._profiles[place]
                if (answers := profile.answers(self.rounds, place)) != profile.earlier:
                    event = Bargained(list(map(list, answers)))
                    event.record(memory, candidate.card.id, _listing_id(candidate))

    def choose(
        self, excluded: Set[int] = frozenset(), kept: Choice | None = None, reserved: int = 0
    ) -> Choice | None:
        with progress.bar("Choosing sellers"):
            return choose(
                self.rounds,
                self._gain,
                self._demand,
                self._mechanism,
                candidates=self._profiles,
                excluded=excluded,
                kept=kept,
                reserved=reserved,
                signed_on=self._signed_on,
            )

    def contract(self, choice: Choice, candidate: Candidate) -> pb.Contract:
        """The contract to sign with this candidate, which takes one of that offer's N seats."""
        self._signed_on[self.candidates.index(candidate)] = choice.round
        return self._accepted[self.rounds[choice.round].offer, candidate]

    def contracts(self, choice: Choice, sellers: Sequence[int]) -> dict[Candidate, pb.Contract]:
        return {self.candidates[i]: self.contract(choice, self.candidates[i]) for i in sellers}

    def plan(self, choice: Choice) -> Plan:
        offer = self.rounds[choice.round].offer
        cost = sum(self._accepted[offer, self.candidates[i]].offer.price for i in choice.sellers)
        earns = any(not offers.is_ahead(self.candidates[i].listing) for i in choice.sellers)
        (pay,) = split_above([cost], [1], choice.gain * earns, self._demand, self._mechanism)
        return Plan(
            round=choice.round + 1,
            sellers=[self.candidates[index].name for index in choice.sellers],
            cost=money.to_major(cost),
            expected_bonus=money.to_major(pay - cost),
            predicted_gain=choice.gain,
            gain_by_epsilon=[(rung, self._gain(choice.sellers, rung)) for rung in ladder.LADDER],
        )

    def why_not(self, index: int, choice: Choice | None) -> str:
        """Why a listing is no part of the deal."""
        candidate, profile = self.candidates[index], self._profiles[index]
        answers = [played.answers[index] for played in self.rounds]
        rung = self.rounds[choice.round].offer.epsilon if choice else self._demand.rungs[-1]
        if not profile.rows:
            return "it has no rows in the times to buy, beyond any that an open deal covers"
        if not profile.share(rung):
            return ALL_HELD
        if answers and not any(answers):
            return "it declined every offer" + " for more than you hold" * bool(candidate.held)
        if choice and not answers[choice.round]:
            return "it declined the final offer"
        return "it would add too little for the price, or the deal had no room for it"

    def results(self) -> list[RoundResult]:
        def who(answers: tuple[bool | None, ...], said: bool) -> list[str]:
            pairs = zip(self.candidates, answers, strict=True)
            return [each.name for each, answer in pairs if answer is said]

        return [
            RoundResult(
                epsilon=played.offer.epsilon,
                price=money.to_major(played.offer.price),
                max_sellers=played.offer.max_sellers,
                accepted=who(played.answers, True),
                declined=who(played.answers, False),
            )
            for played in self.rounds
        ]
