"""The market paper's own game: its Algorithm 1, played over the same offers and answers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from peer import ladder
from peer.game import beliefs
from peer.game.choice import choose, utility
from peer.game.offers import Offer
from peer.game.terms import Candidate, Demand, Gain, Round

_WORLDS = 64
_HALVINGS = 60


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
    def __init__(
        self, candidates: Sequence[Candidate], gain: Gain, demand: Demand, rng: np.random.Generator
    ) -> None:
        self._candidates, self._gain, self._demand, self._rng = candidates, cache(gain), demand, rng
        self._reference = demand.epsilon or min(ladder.LN10, max(c.least_cap for c in candidates))
        higher = [rung for rung in ladder.LADDER if rung > self._reference and not demand.epsilon]
        self._rungs = [self._reference, *higher]

    def next_offer(self, rounds: Sequence[Round]) -> Offer | None:
        """The offer to post after `rounds`, or None once ε and the participants have settled."""
        deal = choose(rounds, self._gain, self._demand, "paper")
        if deal is None:
            offer = self._search(rounds)
        elif len(rounds) > 1 and _is_settled(*rounds[-2:]) and deal.round >= len(rounds) - 2:
            offer = None
        else:
            offer = self._improve(rounds, deal.sellers)
        posted = {(past.offer.epsilon, past.offer.price) for past in rounds}
        return None if offer is None or (offer.epsilon, offer.price) in posted else offer

    def _search(self, rounds: Sequence[Round]) -> Offer | None:
        """Until some deal pays: the highest price for everyone, then for ever fewer sellers."""
        count = len(self._candidates)
        everyone = tuple(range(count))
        # The accuracy requirement may be out of reach at the reference ε.
        gains = ((rung, self._gain(everyone, rung)) for rung in self._rungs)
        reached = next((pair for pair in gains if pair[1] >= self._demand.min_gain), None)
        if reached is None:
            return None
        epsilon, gain = reached
        price = self._highest_price(gain, count)
        if rounds and any(rounds[-1].answers):
            price = (rounds[-1].offer.price + self._highest_refused(rounds)) // 2
        elif rounds:
            accepted = [past.offer.price for past in rounds if any(past.answers)]
            refused = rounds[-1].offer.price
            price = (refused + min(accepted)) // 2 if accepted else 2 * refused
        return Offer(epsilon, min(price, self._highest_price(gain, 1)), count, count)

    @staticmethod
    def _highest_refused(rounds: Sequence[Round]) -> int:
        return max((past.offer.price for past in rounds if not any(past.answers)), default=0)

    def _highest_price(self, gain: float, sellers: int) -> int:
        return max(0, int(min(self._demand.budget, self._demand.value * gain)) // sellers)

    def _improve(self, rounds: Sequence[Round], sellers: tuple[int, ...]) -> Offer:
        count, opening = len(self._candidates), rounds[0].offer
        worlds = beliefs.sample_worlds(
            self._candidates, rounds, opening.price / 4, _WORLDS, self._rng
        )
        # The paper takes costs and preferences as known. Here the answers so far stand in: the
        # participants' lowest cap, and the dearest one's cost, split evenly as in the paper.
        caps = worlds.caps[:, list(sellers)].min(axis=1)
        ceiling = min(max(np.quantile(caps, 0.7, method="lower"), self._rungs[0]), self._rungs[-1])
        least = worlds.least_prices([opening.epsilon], [count])[0, 0][:, list(sellers)]
        rate = float(np.median(least.max(axis=1))) / opening.epsilon / (1 + math.log1p(count))
        followers = Followers(count, rate, rate, 0, float(ceiling))

        # Line 6, within the constraint that the participants tolerate the reference ε.
        gain = self._gain(sellers, followers.highest)
        highest = self._highest_price(gain, len(sellers))
        lowest = math.ceil(np.median(least.max(axis=1)))

        def worth(price: float) -> float:
            offer = Offer(followers.highest, int(price), count)
            return utility(offer, len(sellers), gain, self._demand, "paper")

        peak = _last_true(lambda price: worth(price + 1) > worth(price), 0, highest)
        price = min(max(int(peak), lowest), highest)
        # Lemmas 1 and 2.
        share = followers.equilibrium(price)
        tolerated = min(followers.tolerated(price, share), followers.highest)
        epsilon = ladder.round_down(max(tolerated, opening.epsilon))
        return Offer(epsilon, price, count, count * share)


def _is_settled(earlier: Round, later: Round) -> bool:
    return earlier.offer.epsilon == later.offer.epsilon and earlier.answers == later.answers
