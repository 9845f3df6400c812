"""The Stackelberg game over the wire."""

import logging
from collections.abc import Mapping, Set

import numpy as np

from peer import ladder
from peer.base import money, progress
from peer.base.errors import InputError
from peer.game.negotiation.offers import Offer
from peer.game.negotiation.rounds import choose, negotiate
from peer.game.negotiation.terms import Candidate, Choice, Demand, Round
from peer.game.pay import split_above
from peer.home.settings import LearnerSettings
from peer.learner.lot import Lot, at_once
from peer.learner.results import Plan, RoundResult
from peer.learner.survey import Shortlist
from peer.protocol import offers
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


class Bargain:
    """A finished negotiation: its rounds, and the contracts that they allow."""

    def __init__(
        self,
        shortlist: Shortlist,
        settings: LearnerSettings,
        spans: Mapping[Lot, pb.LiveTerms] | None = None,
    ) -> None:
        """With `spans`, it is for each listing's rows of one live period, not for its history."""
        self._spans = spans or {}
        self._shortlist = shortlist
        self._demand = demand_of(settings)
        self._mechanism = settings.mechanism
        self._accepted: dict[tuple[Offer, Lot], pb.Contract] = {}
        self._signed_on: dict[int, int] = {}
        self.rounds: list[Round] = []
        if not shortlist.lots:
            return
        candidates = [
            Candidate(
                offers.rows_on_offer(lot.listing, self._spans.get(lot)), lot.listing.preview_epsilon
            )
            for lot in shortlist.lots
        ]
        with progress.bar("Negotiating", settings.max_rounds) as self._advance:
            self.rounds = negotiate(
                candidates,
                shortlist.gain,
                self._demand,
                self._post,
                np.random.default_rng(),
                self._mechanism,
            )

    def _post(self, offer: Offer) -> list[bool | None]:
        answers = at_once(lambda lot: self._ask(lot, offer), self._shortlist.lots)
        log.info(
            "offered %.2f at ε = %s: %d accepted",
            money.to_major(offer.price),
            ladder.label(offer.epsilon),
            answers.count(True),
        )
        self._advance(1)
        return answers

    def _ask(self, lot: Lot, offer: Offer) -> bool | None:
        if lot.audit == "passed":
            with lot.at_fault():
                message = offers.to_wire(
                    offer, self._demand.bonus, lot.listing, self._spans.get(lot)
                )
                exchange = lot.link.call("Offer", message, pb.OfferAnswer)
                if exchange.reply.body.accepted:
                    offer_id = envelope_pb2.Header.FromString(exchange.request.header).request_id
                    self._accepted[offer, lot] = pb.Contract(offer_id=offer_id, offer=message)
                return exchange.reply.body.accepted
        return None

    def choose(
        self, excluded: Set[int] = frozenset(), kept: Choice | None = None, reserved: int = 0
    ) -> Choice | None:
        if not self.rounds:
            return None
        shortlist = self._shortlist
        with progress.bar("Choosing sellers"):
            choice = choose(
                self.rounds,
                shortlist.gain,
                self._demand,
                self._mechanism,
                excluded=excluded,
                kept=kept,
                reserved=reserved,
                signed_on=self._signed_on,
            )
        if choice is None:
            return None
        sellers = shortlist.distinct([*(kept.sellers if kept else ()), *choice.sellers])
        return Choice(choice.round, tuple(sorted(sellers)), choice.gain)

    def contract(self, choice: Choice, lot: Lot) -> pb.Contract:
        """The contract to sign with this lot, which takes one of that offer's N seats."""
        self._signed_on[self._shortlist.lots.index(lot)] = choice.round
        return self._accepted[self.rounds[choice.round].offer, lot]

    def plan(self, choice: Choice) -> Plan:
        gain = self._shortlist.gain
        cost = self.rounds[choice.round].offer.price * len(choice.sellers)
        (pay,) = split_above([cost], [1], choice.gain, self._demand, self._mechanism)
        return Plan(
            round=choice.round + 1,
            sellers=[self._shortlist.lots[index].name for index in choice.sellers],
            cost=money.to_major(cost),
            expected_bonus=money.to_major(pay - cost),
            predicted_gain=choice.gain,
            gain_by_epsilon=[(rung, gain(choice.sellers, rung)) for rung in ladder.LADDER],
        )

    def results(self) -> list[RoundResult]:
        def who(answers: tuple[bool | None, ...], said: bool) -> list[str]:
            pairs = zip(self._shortlist.lots, answers, strict=True)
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
