"""Buying samples of listings that a survey cannot judge, while they are worth their price."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from peer.base import progress
from peer.game.negotiation.offers import Offer
from peer.home.home import Home
from peer.home.settings import LearnerSettings
from peer.kinds.buying import Sample, Task
from peer.learner import shortlist
from peer.learner.exchange import Exchange
from peer.learner.lot import Lot, at_once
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

    def explore(self, lots: Sequence[Lot], owed: int) -> None:
        """`owed` is what this run has already signed for."""
        if allowed := self.most_for(lots, owed):
            with progress.bar("Sampling"):
                self._buy(self._undecided(lots), allowed)
        for lot in filter(self._is_open, lots):
            why = self._hindrance(lot) or "no further sample was worth its price within `explore`"
            lot.note = f"{lot.note or 'the evidence is open'}; {why}; `must_buy` buys it regardless"

    def most_for(self, lots: Sequence[Lot], owed: int = 0) -> int:
        """The most that samples of these lots may yet cost."""
        if not (self._most_rounds and self._undecided(lots)):
            return 0
        allowed = math.floor(self._settings.explore * self._demand.budget) - owed
        return max(min(allowed, self._home.deals.room()), 0)

    def _undecided(self, lots: Sequence[Lot]) -> list[Lot]:
        return [lot for lot in lots if self._is_open(lot) and not self._hindrance(lot)]

    def _is_open(self, lot: Lot) -> bool:
        is_asked = (
            lot.audit == "passed" and lot.interview is not None and not lot.listing.commission
        )
        return (
            is_asked
            and lot.verdict == "cannot tell"
            and not shortlist.is_required(lot, self._settings)
        )

    def _hindrance(self, lot: Lot) -> str:
        if not lot.listing.scopes or lot.listing.needs_approval:
            return "its seller sells no samples"
        return shortlist.obstacle(lot, self._settings)

    def _buy(self, lots: Sequence[Lot], allowed: int) -> None:
        contracts = self._negotiated(self._next(lots), allowed)
        while contracts:
            allowed -= sum(contract.offer.price for contract in contracts.values())
            at_once(lambda pair: self._exchange.buy_sample(*pair), list(contracts.items()))
            if self.rounds >= self._most_rounds:
                return
            contracts = self._at_their_rates(self._next(list(contracts)), allowed)

    def _next(self, lots: Sequence[Lot]) -> dict[Lot, Sample]:
        """The samples that the task asks for. Each lot is aimed at its own."""

        def aimed(lot: Lot) -> Sample | None:
            if self._is_open(lot):
                sample = self._task.next_sample(
                    lot.measurement, lot.held.holding if lot.held else None
                )
                with lot.at_fault():
                    if sample:
                        wanted = shortlist.wanted(self._task, self._settings, lot.listing)
                        shortlist.aim(self._home, lot, sample.spans & wanted)
                    return sample if lot.count.total else None
            return None

        return {
            lot: sample for lot, sample in zip(lots, at_once(aimed, lots), strict=True) if sample
        }

    def _negotiated(self, samples: dict[Lot, Sample], allowed: int) -> dict[Lot, pb.Contract]:
        lots, gains = list(samples), [sample.gain for sample in samples.values()]

        def gain(sellers: tuple[int, ...], rung: float) -> float:
            return 1 - math.prod(1 - gains[index](rung) for index in sellers)

        rounds = min(_ROUNDS, -(-self._most_rounds // 2))
        demand = replace(self._demand, budget=allowed, min_gain=0, max_rounds=rounds)
        if demand.epsilon:  # which is fixed for the purchase, and may be too high for a sample
            top = min(sample.top_rung for sample in samples.values())
            demand = replace(demand, epsilon=min(demand.epsilon, top))
        bargain = Bargain(lots, gain, demand, "default")
        choice, self.rounds = bargain.choose(), len(bargain.rounds)
        return (
            {lots[i]: bargain.contract(choice, lots[i]) for i in choice.sellers} if choice else {}
        )

    def _at_their_rates(self, samples: dict[Lot, Sample], allowed: int) -> dict[Lot, pb.Contract]:
        """The most promising first, for as long as the money lasts."""
        wishes: dict[Lot, Offer] = {}
        for lot in sorted(
            samples, key=lambda lot: -samples[lot].gain(lot.deal.contract.offer.epsilon)
        ):
            last = offers.from_wire(lot.deal.contract.offer)
            new = lot.count.new(last.epsilon)
            price = math.ceil(last.price * new / (lot.deal.opening.new or new or 1))
            if new and price <= min(allowed, self._demand.value * samples[lot].gain(last.epsilon)):
                wishes[lot] = replace(last, price=price)
                allowed -= price
        self.rounds += bool(wishes)
        answers = at_once(lambda lot: ask(lot, wishes[lot], self._demand.bonus), wishes)
        return {lot: contract for lot, contract in zip(wishes, answers, strict=True) if contract}
