"""Buying samples of listings that a survey cannot judge, while they are worth their price."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from peer.base import progress
from peer.game.offers import Offer
from peer.home.home import Home
from peer.home.settings import LearnerSettings
from peer.kinds.buying import Sample, Task
from peer.learner import negotiation
from peer.learner.candidate import Candidate, at_once
from peer.learner.exchange import Exchange
from peer.learner.negotiation import Bargain, ask, demand_of
from peer.protocol import offers
from peer.v1 import market_pb2 as pb

# Only the first sample is negotiated, briefly. The later ones are offered its rate.
_ROUNDS = 6


class Sampler:
    def __init__(
        self, home: Home, task: Task[Any], settings: LearnerSettings, exchange: Exchange
    ) -> None:
        self._home, self._task, self._settings, self._exchange = home, task, settings, exchange
        self._demand = demand_of(settings)
        self.rounds = 0  # of offers, so far
        self._most_rounds = self._demand.max_rounds * 3 // 4

    def explore(self, candidates: Sequence[Candidate], owed: int) -> None:
        """`owed` is what this run has already signed for."""
        if allowed := self.most_for(candidates, owed):
            with progress.bar("Sampling"):
                self._buy(self._undecided(candidates), allowed)
        for candidate in filter(self._is_open, candidates):
            why = (
                self._hindrance(candidate)
                or "no further sample was worth its price within `explore`"
            )
            candidate.note = (
                f"{candidate.note or 'the evidence is open'}; {why}; `must_buy` buys it regardless"
            )

    def most_for(self, candidates: Sequence[Candidate], owed: int = 0) -> int:
        """The most that samples of these candidates may yet cost."""
        if not (self._most_rounds and self._undecided(candidates)):
            return 0
        allowed = math.floor(self._settings.explore * self._demand.budget) - owed
        return max(min(allowed, self._home.deals.room()), 0)

    def _undecided(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        return [
            candidate
            for candidate in candidates
            if self._is_open(candidate) and not self._hindrance(candidate)
        ]

    def _is_open(self, candidate: Candidate) -> bool:
        is_asked = (
            candidate.audit == "passed"
            and candidate.interview is not None
            and not candidate.listing.commission
        )
        return (
            is_asked
            and candidate.verdict == "cannot tell"
            and not negotiation.is_required(candidate, self._settings)
        )

    def _hindrance(self, candidate: Candidate) -> str:
        if not candidate.listing.scopes or candidate.listing.needs_approval:
            return "its seller sells no samples"
        return negotiation.obstacle(candidate, self._settings)

    def _buy(self, candidates: Sequence[Candidate], allowed: int) -> None:
        contracts = self._negotiated(self._next(candidates), allowed)
        while contracts:
            allowed -= sum(contract.offer.price for contract in contracts.values())
            at_once(lambda pair: self._exchange.buy_sample(*pair), list(contracts.items()))
            if self.rounds >= self._most_rounds:
                return
            contracts = self._at_their_rates(self._next(list(contracts)), allowed)

    def _next(self, candidates: Sequence[Candidate]) -> dict[Candidate, Sample]:
        """The samples that the task asks for. Each candidate is aimed at its own."""

        def aimed(candidate: Candidate) -> Sample | None:
            if self._is_open(candidate):
                sample = self._task.next_sample(
                    candidate.measurement, candidate.held.holding if candidate.held else None
                )
                with candidate.at_fault():
                    if sample:
                        wanted = negotiation.wanted(self._task, self._settings, candidate.listing)
                        negotiation.aim(self._home, candidate, sample.spans & wanted)
                    return sample if candidate.count.total else None
            return None

        return {
            candidate: sample
            for candidate, sample in zip(candidates, at_once(aimed, candidates), strict=True)
            if sample
        }

    def _negotiated(
        self, samples: dict[Candidate, Sample], allowed: int
    ) -> dict[Candidate, pb.Contract]:
        candidates, gains = list(samples), [sample.gain for sample in samples.values()]

        def gain(sellers: tuple[int, ...], rung: float) -> float:
            return 1 - math.prod(1 - gains[index](rung) for index in sellers)

        rounds = min(_ROUNDS, -(-self._most_rounds // 2))
        demand = replace(self._demand, budget=allowed, min_gain=0, max_rounds=rounds)
        if demand.epsilon:  # which is fixed for the purchase, and may be too high for a sample
            top = min(sample.top_rung for sample in samples.values())
            demand = replace(demand, epsilon=min(demand.epsilon, top))
        bargain = Bargain(candidates, gain, demand, "default")
        choice, self.rounds = bargain.choose(), len(bargain.rounds)
        return (
            {candidates[i]: bargain.contract(choice, candidates[i]) for i in choice.sellers}
            if choice
            else {}
        )

    def _at_their_rates(
        self, samples: dict[Candidate, Sample], allowed: int
    ) -> dict[Candidate, pb.Contract]:
        """The most promising first, for as long as the money lasts."""
        wishes: dict[Candidate, Offer] = {}
        for candidate in sorted(
            samples,
            key=lambda candidate: -samples[candidate].gain(candidate.deal.contract.offer.epsilon),
        ):
            last = offers.from_wire(candidate.deal.contract.offer)
            new = candidate.count.new(last.epsilon)
            price = math.ceil(last.price * new / (candidate.deal.opening.new or new or 1))
            if new and price <= min(
                allowed, self._demand.value * samples[candidate].gain(last.epsilon)
            ):
                wishes[candidate] = replace(last, price=price)
                allowed -= price
        self.rounds += bool(wishes)
        answers = at_once(
            lambda candidate: ask(candidate, wishes[candidate], self._demand.bonus), wishes
        )
        return {
            candidate: contract
            for candidate, contract in zip(wishes, answers, strict=True)
            if contract
        }
