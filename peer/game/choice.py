"""Whom to contract, given the answers so far."""

import math
from collections.abc import Callable, Mapping, Sequence, Set
from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from peer.base import money
from peer.base.types import Floats
from peer.game import terms
from peer.game.offers import Offer
from peer.game.terms import Choice, Demand, Gain, Mechanism, Round, SellerProfile, owed

ALPHA = 0.45
BETA = -0.4

# What unlimited seats for replacements add to a deal's worth. Each seat adds half of what is left.
_ROOM_WORTH = 0.02
# Every set is tried if there are no more than this. Otherwise the search is greedy.
_ALL_SETS = 32
# As a set grows, each choice matters less and each gain costs more, so fewer sellers are valued.
_FIRST_LOOKS, _FEWEST_LOOKS = 2**14, 8
# The search ends once so many sellers in a row add under this share of the worth. So fine a
# difference is within a measured gain's error, and training and pay slow down with each seller.
_LAST_SELLERS, _WORTH_A_STEP = 16, 2e-3
_NOTHING_HELD = SellerProfile(rows=1, least_cap=0)

# Ranks a seller by the gain that it adds and what it costs.
_Appeal = Callable[[float, float], float]


def valuation(epsilon: float, price: float, alpha: float = ALPHA, beta: float = BETA) -> float:
    """The market paper's U = ln(αεp + 1)^(−β), with the price in major units."""
    return math.pow(math.log1p(alpha * epsilon * price), -beta)


def benefit(offer: Offer, gain: float, demand: Demand, mechanism: Mechanism) -> float:
    """What the gain is worth to the learner, in minor units."""
    if mechanism == "paper":
        return demand.value * gain * valuation(offer.epsilon, money.to_major(offer.price))
    return demand.value * gain


def utility(
    offer: Offer, scopes: float, gain: float, demand: Demand, mechanism: Mechanism
) -> float:
    """What the learner maximises, before prices are rounded. `scopes` sums the sellers' shares."""
    return benefit(offer, gain, demand, mechanism) - offer.price * scopes


def room_worth(surplus: ArrayLike, seats: ArrayLike, taken: ArrayLike, candidates: int) -> Floats:
    """The slight preference for an offer that leaves seats for replacing sellers that fail."""
    lacking = np.less(seats, candidates) * np.exp2(np.minimum(np.subtract(taken, seats), 0))
    worth: Floats = np.maximum(surplus, 0) * _ROOM_WORTH * (1 - lacking)
    return worth


def choose(
    rounds: Sequence[Round],
    gain: Gain,
    demand: Demand,
    mechanism: Mechanism,
    *,
    candidates: Sequence[SellerProfile] = (),
    excluded: Set[int] = frozenset(),
    kept: Choice | None = None,
    reserved: int = 0,
    signed_on: Mapping[int, int] | None = None,
) -> Choice | None:
    """The best accepted offer and set of sellers, or None when nothing pays.

    `candidates` are those of the negotiation. Without them, nothing is held. The result has as many
    of `demand.must_buy` as any round allows, whether or not they pay or reach `min_gain`.

    If `kept` has sellers, the result is never None: it is that round, with them and any
    replacements that pay. `reserved` is money held for other deals.

    `excluded` sellers failed, but their contracts still count towards the offer's N. `signed_on`
    gives the round of every contract so far, by seller. Without it, an excluded seller takes a
    seat on every offer that it accepted.
    """
    gain = cache(gain)
    gone = {i for past in rounds for i, answer in enumerate(past.answers) if answer is None}
    signed = frozenset(kept.sellers if kept else ())
    numbers = [kept.round] if kept and signed else range(len(rounds))
    best, best_score = None, -math.inf
    for number in numbers:
        offer, answers = rounds[number].offer, rounds[number].answers
        listed = candidates or [_NOTHING_HELD] * len(answers)
        shares = [candidate.share(offer.epsilon) for candidate in listed]
        willing = {i for i, accepted in enumerate(answers) if accepted and shares[i]} - signed
        failed = [i for i in willing & excluded if signed_on is None or signed_on.get(i) == number]
        seats = offer.max_sellers - len(failed)
        costs = owed(offer.price, shares).tolist()
        search = _Search(offer, gain, demand, mechanism, costs, seats, demand.budget - reserved)
        sellers = search.run(signed, sorted(willing - excluded - gone))
        if not sellers:
            continue
        found = Choice(number, sellers, gain(sellers, offer.epsilon))
        score = benefit(offer, found.gain, demand, mechanism) - sum(costs[i] for i in sellers)
        score += float(room_worth(score, seats, len(sellers), len(answers) - len(excluded)))
        for i in sorted(demand.must_buy.intersection(sellers)):
            score += terms.premium(demand, offer.epsilon, shares[i], gain((i,), offer.epsilon))
        if score > best_score:
            best, best_score = found, score
    return best


class _Merit(NamedTuple):
    """Sets are ranked by these, in this order."""

    fits: bool  # the seats and the funds
    pays: bool  # for its sellers beyond the base
    worth: float  # that those add, less their cost


class _Search:
    """The best set on one offer, within its seats and the funds. `costs` are by candidate."""

    def __init__(
        self,
        offer: Offer,
        gain: Gain,
        demand: Demand,
        mechanism: Mechanism,
        costs: Sequence[float],
        seats: int,
        funds: int,
    ) -> None:
        self._offer, self._gain_at, self._demand, self._mechanism = offer, gain, demand, mechanism
        self._costs, self._seats, self._funds = costs, seats, funds
        self._base: frozenset[int] = frozenset()

    def run(self, signed: frozenset[int], pool: list[int]) -> tuple[int, ...]:
        """The signed sellers, those that must be bought, and the best of the rest of the pool."""
        required = [i for i in pool if i in self._demand.must_buy]
        required.sort(key=lambda i: (self._costs[i], -self._gain({i})))
        self._base = base = self._filled(signed, required)
        spare = self._funds - self._cost(base)
        pool = [i for i in pool if i not in base and self._costs[i] <= spare]
        room = len(self._filled(base, sorted(pool, key=self._costs.__getitem__))) - len(base)
        sizes = range(room + 1)
        if sum(math.comb(len(pool), size) for size in sizes[:_ALL_SETS]) <= _ALL_SETS:
            sets = (base.union(more) for size in sizes for more in combinations(pool, size))
            best = max(sets, key=self._merit)
        else:
            best = self._greedy(pool, len(base) + room)
        merit = self._merit(best)
        return tuple(sorted(best if merit.fits and merit.pays else base))

    def _filled(self, sellers: frozenset[int], cheapest_first: list[int]) -> frozenset[int]:
        """The set with as many of these as fit."""
        spent = np.cumsum([self._costs[i] for i in cheapest_first]) + self._cost(sellers)
        count = min(int(np.sum(spent <= self._funds)), max(self._seats - len(sellers), 0))
        return sellers.union(cheapest_first[:count])

    def _gain(self, sellers: Set[int]) -> float:
        return self._gain_at(tuple(sorted(sellers)), self._offer.epsilon) if sellers else 0

    def _cost(self, sellers: Set[int]) -> float:
        return sum(map(self._costs.__getitem__, sellers))

    def _merit(self, sellers: Set[int]) -> _Merit:
        gain, total, demand = self._gain(sellers), self._cost(sellers), self._demand
        cost, added = total - self._cost(self._base), gain - self._gain(self._base)
        worth = benefit(self._offer, added, demand, self._mechanism) - cost
        # The paper's valuation can exceed what the gain is really worth.
        pays = worth > 0 and demand.value * added > cost and gain >= demand.min_gain
        return _Merit(len(sellers) <= self._seats and total <= self._funds, pays, worth)

    def _greedy(self, pool: list[int], most: int) -> frozenset[int]:
        """Grow a set by surplus, which suits few seats, and by gain per cost, for few funds."""
        chain = self._chain(pool, most, lambda added, cost: self._demand.value * added - cost)
        if len({self._costs[i] for i in pool}) > 1:
            chain += self._chain(pool, most, lambda added, cost: added / cost)
        return max(chain, key=self._merit)

    def _chain(self, pool: list[int], most: int, appeal: _Appeal) -> list[frozenset[int]]:
        """Ever larger sets. A seller is valued again only when its last value leads the rest."""
        chain, appeals = [self._base], dict.fromkeys(pool, math.inf)
        while len(chain[-1]) < most and not self._is_past_its_best(chain):
            spare, had = self._funds - self._cost(chain[-1]), self._gain(chain[-1])
            waiting = sorted(appeals, key=appeals.__getitem__, reverse=True)
            if not (waiting := [i for i in waiting if self._costs[i] <= spare]):
                break
            leader = waiting[0]
            for seller in waiting[: max(_FIRST_LOOKS // len(chain) ** 2, _FEWEST_LOOKS)]:
                if seller != leader and appeals[leader] >= appeals[seller]:
                    break
                added = self._gain(chain[-1] | {seller}) - had
                appeals[seller] = appeal(added, self._costs[seller])
                leader = max(leader, seller, key=appeals.__getitem__)
            chain.append(chain[-1] | {leader})
            del appeals[leader]
        return chain

    def _is_past_its_best(self, chain: list[frozenset[int]]) -> bool:
        if len(chain) < 4 or self._gain(chain[-1]) < self._demand.min_gain:
            return False
        if len(chain) > _LAST_SELLERS:
            earlier = self._merit(chain[-_LAST_SELLERS - 1])
            enough = earlier._replace(worth=earlier.worth + _WORTH_A_STEP * abs(earlier.worth))
            if self._merit(chain[-1]) <= enough:
                return True
        return self._merit(chain[-3]) > max(map(self._merit, chain[-2:]))
