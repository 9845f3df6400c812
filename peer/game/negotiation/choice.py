"""Whom to contract, given the answers so far."""

import heapq
import math
from collections.abc import Mapping, Sequence, Set
from functools import cache
from itertools import combinations

import numpy as np
from numpy.typing import ArrayLike

from peer.base import money
from peer.base.types import Floats
from peer.game.negotiation.offers import Offer
from peer.game.negotiation.terms import Choice, Demand, Gain, Mechanism, Round

ALPHA = 0.45
BETA = -0.4

# What unlimited seats for replacements add to a deal's worth. Each seat adds half of what is left.
_ROOM_WORTH = 0.02
# Every set is tried if there are no more than this. Otherwise the search is greedy.
_ALL_SETS = 32
# The greedy search looks at this many sellers beyond those it can seat, the best alone first.
_SPARE_SELLERS = 32
# Exchanges of one seller for another are quadratic, so only the likeliest few of each are tried.
_EXCHANGES = 3


def valuation(epsilon: float, price: float, alpha: float = ALPHA, beta: float = BETA) -> float:
    """The market paper's U = ln(αεp + 1)^(−β), with the price in major units."""
    return math.pow(math.log1p(alpha * epsilon * price), -beta)


def utility(offer: Offer, sellers: int, gain: float, demand: Demand, mechanism: Mechanism) -> float:
    """What the learner maximises, in minor units."""
    benefit = demand.value * gain
    if mechanism == "paper":
        benefit *= valuation(offer.epsilon, money.to_major(offer.price))
    return benefit - offer.price * sellers


def room_factor(seats: ArrayLike, taken: ArrayLike, candidates: int) -> Floats:
    """The slight preference for an offer that leaves seats for replacing sellers that fail."""
    lacking = np.less(seats, candidates) * np.exp2(np.subtract(taken, seats))
    factor: Floats = 1 + _ROOM_WORTH * (1 - lacking)
    return factor


def choose(
    rounds: Sequence[Round],
    gain: Gain,
    demand: Demand,
    mechanism: Mechanism,
    *,
    excluded: Set[int] = frozenset(),
    kept: Choice | None = None,
    reserved: int = 0,
    signed_on: Mapping[int, int] | None = None,
) -> Choice | None:
    """The best accepted offer and set of sellers, or None when nothing pays.

    If `kept` has sellers, the result is never None: it is that round, with them and any
    replacements that pay. `reserved` is money held for other deals.

    `excluded` sellers failed, but their contracts still count towards the offer's N. `signed_on`
    gives the round of every contract so far, by seller. Without it, an excluded seller takes a
    seat on every offer that it accepted.
    """
    gain = cache(gain)
    gone = {i for past in rounds for i, answer in enumerate(past.answers) if answer is None}
    held = frozenset(kept.sellers if kept else ())
    numbers = [kept.round] if kept and held else range(len(rounds))
    best, best_score = None, -math.inf
    for number in numbers:
        offer, answers = rounds[number].offer, rounds[number].answers
        willing = {i for i, accepted in enumerate(answers) if accepted} - held
        failed = [i for i in willing & excluded if signed_on is None or signed_on.get(i) == number]
        seats = offer.max_sellers - len(failed)
        affordable = (demand.budget - reserved) // offer.price if offer.price else seats
        search = _Search(offer, gain, demand, mechanism, held)
        sellers = search.run(sorted(willing - excluded - gone), min(seats, affordable))
        if not sellers:
            continue
        found = Choice(number, sellers, gain(sellers, offer.epsilon))
        score = utility(offer, len(sellers), found.gain, demand, mechanism)
        score *= float(room_factor(seats, len(sellers), len(answers) - len(excluded)))
        if score > best_score:
            best, best_score = found, score
    return best


class _Search:
    """The best set on one offer that includes the held sellers."""

    def __init__(
        self, offer: Offer, gain: Gain, demand: Demand, mechanism: Mechanism, held: frozenset[int]
    ) -> None:
        self._offer, self._demand, self._mechanism, self._held = offer, demand, mechanism, held
        self._gain_at = gain
        self._held_gain = self._gain(held)

    def run(self, pool: list[int], seats: int) -> tuple[int, ...]:
        sizes = range(max(0, min(seats - len(self._held), len(pool))) + 1)
        if sum(math.comb(len(pool), size) for size in sizes[:_ALL_SETS]) <= _ALL_SETS:
            sets = (self._held.union(more) for size in sizes for more in combinations(pool, size))
            best = max(sets, key=self._merit)
        else:
            pool = sorted(pool, key=lambda i: -self._gain(self._held | {i}))
            pool = pool[: seats + _SPARE_SELLERS]
            best = max(self._chain(pool, seats), key=self._merit)
            while (better := max(self._near(best, pool, seats), key=self._merit)) != best:
                best = better
        return tuple(sorted(best if self._merit(best)[0] else self._held))

    def _gain(self, sellers: Set[int]) -> float:
        return self._gain_at(tuple(sorted(sellers)), self._offer.epsilon) if sellers else 0

    def _merit(self, sellers: Set[int]) -> tuple[bool, float]:
        """Whether the sellers beyond those held are worth buying at all, then what they add."""
        gain, demand = self._gain(sellers), self._demand
        count, added = len(sellers) - len(self._held), gain - self._held_gain
        worth = utility(self._offer, count, added, demand, self._mechanism)
        # The paper's valuation can exceed what the gain is really worth.
        pays = worth > 0 and demand.value * added > self._offer.price * count
        return pays and gain >= demand.min_gain, worth

    def _chain(self, pool: list[int], seats: int) -> list[frozenset[int]]:
        """Ever larger sets. A seller is valued again only when its last value leads the rest."""
        chain = [self._held]
        queue = [(-math.inf, i, 0) for i in sorted(pool)]
        while queue and len(chain[-1]) < seats and not self._is_past_its_best(chain):
            _, seller, valued_at = heapq.heappop(queue)
            grown = chain[-1] | {seller}
            if valued_at == len(chain):
                chain.append(grown)
            else:
                loss = self._gain(chain[-1]) - self._gain(grown)
                heapq.heappush(queue, (loss, seller, len(chain)))
        return chain

    def _is_past_its_best(self, chain: list[frozenset[int]]) -> bool:
        if len(chain) < 4 or self._gain(chain[-1]) < self._demand.min_gain:
            return False
        return self._merit(chain[-3]) > max(map(self._merit, chain[-2:]))

    def _near(self, sellers: frozenset[int], pool: list[int], seats: int) -> list[frozenset[int]]:
        """The set itself, then sets with one seller dropped, added or exchanged."""
        fewer = [sellers - {i} for i in sorted(sellers - self._held)]
        others = sorted(set(pool) - sellers, key=lambda i: -self._gain(sellers | {i}))[:_EXCHANGES]
        fewer = sorted(fewer, key=self._gain, reverse=True)[:_EXCHANGES]
        bases = [*fewer, sellers] if len(sellers) < seats else fewer
        return [sellers, *fewer, *(base | {i} for base in bases for i in others)]
