"""The Stackelberg game over the wire."""

import logging
from collections.abc import Sequence, Set
from dataclasses import replace
from functools import cache

import numpy as np

from peer import ladder
from peer.base import money, progress
from peer.base.errors import InputError, ProtocolError
from peer.game.negotiation.choice import choose
from peer.game.negotiation.offers import Offer
from peer.game.negotiation.rounds import negotiate
from peer.game.negotiation.terms import Answer, Candidate, Choice, Demand, Gain, Mechanism, Round
from peer.game.pay import split_above
from peer.home.events import Bargained
from peer.home.ledger import Ledger
from peer.home.settings import LearnerSettings
from peer.learner.lot import Lot, at_once
from peer.learner.results import ALL_HELD, Plan, RoundResult
from peer.protocol import offers
from peer.transport.client import Link
from peer.v1 import envelope_pb2
from peer.v1 import market_pb2 as pb

log = logging.getLogger("peer")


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


def ask(lot: Lot, offer: Offer, bonus_rate: float) -> pb.Contract | None:
    """Make one offer for the lot's `subject`. Return the contract that it allows, if accepted."""
    if lot.audit == "passed":
        with lot.at_fault():
            return post_offer(lot.link, offers.to_wire(offer, bonus_rate, lot.subject.offer))
    return None


def post_offer(link: Link, offer: pb.PriceOffer) -> pb.Contract | None:
    exchange = link.call("Offer", offer, pb.OfferAnswer)
    answer = exchange.reply.body
    if not 0 <= answer.floor <= offer.price * offer.HasField("live"):
        raise ProtocolError("only a live offer has a floor, which is within its price")
    offer_id = envelope_pb2.Header.FromString(exchange.request.header).request_id
    contract = pb.Contract(offer_id=offer_id, offer=offer, floor=answer.floor)
    return contract if answer.accepted else None


def _listing_id(lot: Lot) -> str:
    return f"{lot.card.id}/{lot.listing.name}"


def _candidate(lot: Lot, memory: Ledger | None) -> Candidate:
    last = memory.last(_listing_id(lot)) if memory else None
    earlier = tuple(Answer(*each) for each in Bargained.of(last).answers) if last else ()
    rows, held = lot.count.total, zip(ladder.LADDER, lot.count.rows[1:], strict=True)
    # Records that were paid for and lost are free, but must still be asked for.
    kept = 1 if lot.in_hand == lot.count else 1 - 1e-9
    # With no rows on offer, nothing is new at any rung.
    parts = (
        tuple((rung, kept * n / rows) for rung, n in held if n)
        if rows
        else ((ladder.LADDER[-1], 1),)
    )
    return Candidate(rows, max(lot.listing.preview_epsilon, ladder.LADDER[0]), parts, earlier)


class Bargain:
    """A finished negotiation for each lot's `subject`: its rounds, and the contracts they allow."""

    def __init__(
        self,
        lots: Sequence[Lot],
        gain: Gain,
        demand: Demand,
        mechanism: Mechanism,
        memory: Ledger | None = None,
    ) -> None:
        """It starts from the answers that `remember` has put into `memory`."""
        self.lots = lots
        self._gain, self._demand, self._mechanism = cache(gain), demand, mechanism
        self._candidates = [_candidate(lot, memory) for lot in lots]
        self._accepted: dict[tuple[Offer, Lot], pb.Contract] = {}
        self._signed_on: dict[int, int] = {}
        self.rounds: list[Round] = []
        self.has_anything_new = any(each.share(demand.rungs[-1]) for each in self._candidates)
        if self.has_anything_new:
            # A fixed seed, so that the same answers lead to the same deal.
            rng = np.random.default_rng(0)
            with progress.bar("Negotiating", demand.max_rounds) as self._advance:
                self.rounds = negotiate(
                    self._candidates, self._gain, demand, self._post, rng, mechanism
                )

    def _post(self, offer: Offer) -> list[bool | None]:
        answers = at_once(lambda index: self._ask(index, offer), range(len(self.lots)))
        log.info(
            "offered %.2f at ε = %s: %d accepted",
            money.to_major(offer.price),
            ladder.label(offer.epsilon),
            answers.count(True),
        )
        self._advance(1)
        return answers

    def _ask(self, index: int, offer: Offer) -> bool | None:
        lot, candidate = self.lots[index], self._candidates[index]
        if not candidate.share(offer.epsilon):
            return False
        price = candidate.price(offer) if lot.count.new(offer.epsilon) else 0
        if contract := ask(lot, replace(offer, price=price), self._demand.bonus):
            self._accepted[offer, lot] = contract
        return contract is not None if lot.audit == "passed" else None

    def remember(self, memory: Ledger) -> None:
        with memory.transaction():
            for place, (lot, candidate) in enumerate(zip(self.lots, self._candidates, strict=True)):
                if (answers := candidate.answers(self.rounds, place)) != candidate.earlier:
                    Bargained(list(map(list, answers))).record(
                        memory, lot.card.id, _listing_id(lot)
                    )

    def choose(
        self, excluded: Set[int] = frozenset(), kept: Choice | None = None, reserved: int = 0
    ) -> Choice | None:
        if not self.rounds:
            return None
        with progress.bar("Choosing sellers"):
            return choose(
                self.rounds,
                self._gain,
                self._demand,
                self._mechanism,
                candidates=self._candidates,
                excluded=excluded,
                kept=kept,
                reserved=reserved,
                signed_on=self._signed_on,
            )

    def contract(self, choice: Choice, lot: Lot) -> pb.Contract:
        """The contract to sign with this lot, which takes one of that offer's N seats."""
        self._signed_on[self.lots.index(lot)] = choice.round
        return self._accepted[self.rounds[choice.round].offer, lot]

    def plan(self, choice: Choice) -> Plan:
        offer = self.rounds[choice.round].offer
        cost = sum(self._accepted[offer, self.lots[i]].offer.price for i in choice.sellers)
        (pay,) = split_above([cost], [1], choice.gain, self._demand, self._mechanism)
        return Plan(
            round=choice.round + 1,
            sellers=[self.lots[index].name for index in choice.sellers],
            cost=money.to_major(cost),
            expected_bonus=money.to_major(pay - cost),
            predicted_gain=choice.gain,
            gain_by_epsilon=[(rung, self._gain(choice.sellers, rung)) for rung in ladder.LADDER],
        )

    def why_not(self, index: int, choice: Choice | None) -> str:
        """Why a listing is no part of the deal."""
        lot, candidate = self.lots[index], self._candidates[index]
        answers = [played.answers[index] for played in self.rounds]
        rung = self.rounds[choice.round].offer.epsilon if choice else self._demand.rungs[-1]
        if not candidate.rows:
            return "it has no rows in the times to buy, beyond any that an open deal covers"
        if not candidate.share(rung):
            return ALL_HELD
        if answers and not any(answers):
            return "it declined every offer" + " for more than you hold" * bool(lot.held)
        if choice and not answers[choice.round]:
            return "it declined the final offer"
        return "it would add too little for the price, or the deal had no room for it"

    def results(self) -> list[RoundResult]:
        def who(answers: tuple[bool | None, ...], said: bool) -> list[str]:
            pairs = zip(self.lots, answers, strict=True)
            return [lot.name for lot, answer in pairs if answer is said]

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
