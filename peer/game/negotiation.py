"""The leader's side of the Stackelberg game, and the market paper's own leader (Algorithm 1)."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from peer import ladder
from peer.game import beliefs
from peer.game.choice import choose, utility
from peer.game.offers import Offer
from peer.game.planner import Planner
from peer.game.terms import (
    Demand,
    Gain,
    Mechanism,
    Post,
    Round,
    SellerProfile,
    highest_price,
    open_rungs,
)

_WORLDS = 64
_HALVINGS = 60
# The quantile of the believed cap that is tried. Above a half, so that ε climbs until refused.
_HOPE = 0.7


def negotiate(
    candidates: Sequence[SellerProfile],
    gain: Gain,
    demand: Demand,
    post: Post,
    rng: np.random.Generator,
    mechanism: Mechanism,
) -> list[Round]:
    """Post up to `demand.max_rounds` offers, and return them with their answers."""
    rounds: list[Round] = []
    if not open_rungs(candidates, demand):
        return rounds
    leader = (PaperLeader if mechanism == "paper" else Planner)(candidates, gain, demand, rng)
    gone: set[int] = set()
    while len(rounds) < demand.max_rounds and len(gone) < len(candidates):
        offer = leader.next_offer(rounds)
        if offer is None:
            break
        answers = tuple(
            None if i in gone else answer and candidates[i].share(offer.epsilon) > 0
            for i, answer in enumerate(post(offer))
        )
        gone = {i for i, answer in enumerate(answers) if answer is None}
        rounds.append(Round(offer, answers))
    return rounds


@dataclass(frozen=True)
class Followers:
    """The sellers as the paper models them. Costs are per unit of ε, in the price's own unit."""

    count: int
    cost: float
    leakage: float
    lowest: float  # the privacy preferences F are uniform from `lowest` to `highest`
    highest: float

    def tolerated(self, price: float, share: float) -> float:
        """ε(q): the ε at which `price` just covers the cost, if that share of sellers joins."""
        rate = self.cost + self.leakage * math.log1p(self.count * share)
        return price / rate if rate else math.inf

    def equilibrium(self, price: float) -> float:
        """Lemma 1's q* = F(ε(q*)). The right side falls as q rises, so they cross once."""
        span = self.highest - self.lowest
        return _last_true(lambda q: self.tolerated(price, q) >= self.lowest + q * span, 0, 1)


def _last_true(holds: Callable[[float], bool], low: float, high: float) -> float:
    """The highest point at which a condition that fails from there on still holds, or `low`."""
    if holds(high):
        return high
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


class PaperLeader:
    """The leader of Algorithm 1. The accuracy requirement ζ_ref is the demand's `min_gain`."""

    def __init__(
        self,
        candidates: Sequence[SellerProfile],
        gain: Gain,
        demand: Demand,
        rng: np.random.Generator,
    ) -> None:
        self._candidates, self._gain, self._demand, self._rng = candidates, cache(gain), demand, rng
        reference = min(ladder.LN10, max(candidate.least_cap for candidate in candidates))
        rungs = open_rungs(candidates, demand)
        self._rungs = [
            rung for rung in rungs if demand.epsilon or demand.must_buy or rung >= reference
        ]
        self._scout: Planner | None = None

    def next_offer(self, rounds: Sequence[Round]) -> Offer | None:
        """The offer to post after `rounds`, or None once ε and the participants have settled."""
        # The paper knows no seller that must be bought, so the planner finds the terms for those.
        if self._demand.must_buy:
            return self._feasible_offer(rounds)
        if not rounds:
            count, epsilon = len(self._candidates), self._rungs[0]
            return Offer(epsilon, self._highest_price(range(count), epsilon), count, count)
        deal = choose(rounds, self._gain, self._demand, "paper", candidates=self._candidates)
        if deal is None:
            return self._feasible_offer(rounds)
        if len(rounds) > 1 and deal.round >= len(rounds) - 2 and _is_settled(*rounds[-2:]):
            return None
        offer = self._respond(rounds, rounds[deal.round].offer, deal.sellers)
        posted = {(past.offer.epsilon, past.offer.price) for past in rounds}
        return None if (offer.epsilon, offer.price) in posted else offer

    def _shares(self, sellers: Iterable[int], epsilon: float) -> dict[int, float]:
        """Those of the sellers that have a share at this rung, with their shares."""
        return {i: share for i in sellers if (share := self._candidates[i].share(epsilon))}

    def _highest_price(self, sellers: Iterable[int], epsilon: float) -> int:
        shares = self._shares(sellers, epsilon)
        worth = self._demand.value * max(self._gain(tuple(shares), epsilon), 0)
        return highest_price(int(min(self._demand.budget, worth)), np.array([*shares.values()]))

    def _feasible_offer(self, rounds: Sequence[Round]) -> Offer | None:
        """The paper assumes a feasible start. Without one, the default planner looks for it."""
        floor = min(1, self._demand.budget)  # The paper's valuation is 0 at a price of 0.
        self._scout = self._scout or Planner(
            self._candidates, self._gain, self._demand, self._rng, self._rungs, floor
        )
        offer = self._scout.next_offer(rounds)
        return offer and replace(offer, expected_sellers=offer.max_sellers)

    def _respond(self, rounds: Sequence[Round], base: Offer, sellers: tuple[int, ...]) -> Offer:
        """One pass of the algorithm's loop, for the participants in the best deal so far."""
        followers = self._followers(rounds, base, sellers)
        count, ceiling = followers.count, followers.highest
        scopes = sum(self._shares(sellers, ceiling).values())

        # Line 6: the price that the leader likes best, if it keeps the participants in.
        def worth(price: float) -> float:
            offer, gain = Offer(ceiling, int(price), count), self._gain(sellers, ceiling)
            return utility(offer, scopes, gain, self._demand, "paper")

        highest = self._highest_price(sellers, ceiling)
        peak = _last_true(lambda price: worth(price + 1) > worth(price), 0, highest)
        lowest = math.ceil(base.epsilon / followers.tolerated(1, base.epsilon / ceiling))
        price = min(max(int(peak), lowest), highest)
        # Lemma 1, then Lemma 2.
        share = followers.equilibrium(price)
        tolerated = min(followers.tolerated(price, share), ceiling)
        return Offer(ladder.round_down(max(tolerated, self._rungs[0])), price, count, count * share)

    def _followers(
        self, rounds: Sequence[Round], base: Offer, sellers: tuple[int, ...]
    ) -> Followers:
        """The paper takes costs and F as known. Here the answers so far stand in for them.

        F ends at the participants' lowest cap. The cost is the dearest one's, and privacy and
        leakage weigh the same in it, as in the paper.
        """
        worlds = beliefs.sample_worlds(self._candidates, rounds, base.price / 4, _WORLDS, self._rng)
        caps = worlds.caps[:, list(sellers)].min(axis=1)
        ceiling = min(float(np.quantile(caps, _HOPE, method="lower")), self._rungs[-1])
        least = worlds.least_prices([base.epsilon], [base.crowd])[0, 0][:, list(sellers)]
        rate = float(np.median(least.max(axis=1))) / base.epsilon / (1 + math.log1p(base.crowd))
        return Followers(len(self._candidates), rate, rate, 0, ceiling)


def _is_settled(earlier: Round, later: Round) -> bool:
    return earlier.offer.epsilon == later.offer.epsilon and earlier.answers == later.answers
