"""What samples decide: whether a listing that a survey cannot judge helps, and if the rest pays."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from peer import kinds
from peer.base import money, progress
from peer.game.offers import Offer
from peer.game.terms import Choice
from peer.home.home import Home
from peer.home.settings import LearnerSettings
from peer.kinds.buying import Sample, Task
from peer.learner import negotiation
from peer.learner.candidate import Candidate, at_once, each_found
from peer.learner.exchange import Exchange
from peer.learner.negotiation import Bargain, Shortlist, ask, demand_of
from peer.protocol import offers
from peer.v1 import market_pb2 as pb

# Only the first sample is negotiated, briefly. The later ones are offered its rate.
_ROUNDS = 6
_NOT_WORTH = "no further sample was worth its price within `explore`"
# Of the previewed gain. With half of the link, a sample lies midway between junk and honest data.
_LEAST_OF_PREVIEW = 0.25
_MOST_UNSAMPLED = 7 / 8  # of the records on offer; beyond it, a listing has outgrown its sample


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
            found = candidate.note or "the evidence is open"
            why = self._hindrance(candidate) or _NOT_WORTH
            candidate.note = f"{found}; {why}; `must_buy` buys it regardless"

    def most_for(self, candidates: Sequence[Candidate], owed: int = 0) -> int:
        """The most that samples of these candidates may yet cost."""
        if not (self._most_rounds and self._undecided(candidates)):
            return 0
        allowed = math.floor(self._settings.explore * self._demand.budget) - owed
        return max(min(allowed, self._home.deals.room()), 0)

    def was_sampled(self, candidate: Candidate, epsilon: float) -> bool:
        """Whether its last deal was a sample that no rest followed, and is still of use as one."""
        is_free_again = kinds.named(self._settings.kind_name).sample_rung(epsilon) < epsilon
        if is_free_again or not candidate.held:
            return False
        last = self._home.deals.get(candidate.held.holding.deals[-1])
        is_enough = candidate.in_hand.rows[0] <= _MOST_UNSAMPLED * candidate.in_hand.total
        return bool(
            is_enough and last and last.opening.sample and last.contract.HasField("commitment")
        )

    def stops(
        self,
        listed: Shortlist,
        choice: Choice,
        candidate: Candidate,
        offer: pb.PriceOffer,
        *,
        is_earlier: bool = False,
    ) -> bool:
        """Whether the gain that its sample shows, carried to the whole, is under its price."""
        if not candidate.held or negotiation.is_required(candidate, self._settings):
            return False
        if candidate.verdict == "useless":
            return True
        epsilon, price, holding = offer.epsilon, offer.price, candidate.held.holding
        # A preview vouches for nothing if the sample has nearly contradicted it.
        # The checks of an earlier purchase's sample are not kept, so that one is always doubted.
        is_doubted = is_earlier or any(check.is_doubtful for check in candidate.checks)
        reviewed = self._task.review(None, holding) if is_doubted else candidate.measurement
        shown = self._task.shown_gain(reviewed, holding, epsilon)
        index = listed.candidates.index(candidate)
        promised = listed.alone(index, epsilon)
        if is_doubted and shown < _LEAST_OF_PREVIEW * promised:
            candidate.note = (
                f"its sample shows a gain of {shown:.1%}, where its preview promised "
                f"{promised:.1%}; `must_buy` buys the rest regardless"
            )
            return True
        borne_out = shown / promised if promised > 0 else 1
        enough = (price + 1) / max(borne_out * self._demand.value, 1e-9)
        gain = max(listed.part_of(index, choice.sellers, epsilon, enough) * borne_out, 0)
        worth = math.floor(gain * self._demand.value)
        if worth < price:
            candidate.note = (
                f"by its sample, it would remove {gain:.1%} of the loss, which is worth "
                f"{money.to_major(worth):,.2f} and costs {money.to_major(price):,.2f}; "
                "`must_buy` buys the rest regardless"
            )
        return worth < price

    def _undecided(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        return [each for each in candidates if self._is_open(each) and not self._hindrance(each)]

    def _is_open(self, candidate: Candidate) -> bool:
        return (
            (candidate.audit, candidate.verdict) == ("passed", "cannot tell")
            and candidate.interview is not None
            and not candidate.listing.commission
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
            holding = candidate.held.holding if candidate.held else None
            if sample := self._task.next_sample(candidate.measurement, holding):
                with candidate.at_fault():
                    wanted = negotiation.wanted(self._task, self._settings, candidate.listing)
                    negotiation.aim(self._home, candidate, sample.spans & wanted)
                    return sample if candidate.count.total else None
            return None

        return each_found(aimed, filter(self._is_open, candidates))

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
        return bargain.contracts(choice, choice.sellers) if choice else {}

    def _at_their_rates(
        self, samples: dict[Candidate, Sample], allowed: int
    ) -> dict[Candidate, pb.Contract]:
        """The most promising first, for as long as the money lasts."""
        wishes: dict[Candidate, Offer] = {}
        gains = {each: samples[each].gain(each.deal.contract.offer.epsilon) for each in samples}
        for candidate in sorted(gains, key=gains.__getitem__, reverse=True):
            last = offers.from_wire(candidate.deal.contract.offer)
            new = candidate.count.new(last.epsilon)
            price = math.ceil(last.price * new / (candidate.deal.opening.new or new or 1))
            if new and price <= min(allowed, self._demand.value * gains[candidate]):
                wishes[candidate] = replace(last, price=price)
                allowed -= price
        self.rounds += bool(wishes)
        return each_found(lambda each: ask(each, wishes[each], self._demand.bonus), wishes)
