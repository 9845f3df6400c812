"""Whom to contract, given the answers so far."""

import heapq
import math
from collections.abc import Sequence, Set
from functools import cache

from peer import money
from peer.game.offers import Offer
from peer.game.terms import Choice, Demand, Gain, Mechanism, Round

ALPHA = 0.45
BETA = -0.4

# What unlimited seats for replacements add to a deal's worth. Each seat adds half of what is left.
ROOM_WORTH = 0.01
# Exchanges of one seller for another are quadratic, so only this many of each are tried.
_EXCHANGES = 4


def valuation(epsilon: float, price: float, alpha: float = ALPHA, beta: float = BETA) -> float:
    """The market paper's U = ln(αεp + 1)^(−β), with the price in major units."""
    return math.pow(math.log1p(alpha * epsilon * price), -beta)


def utility(offer: Offer, sellers: int, gain: float, demand: Demand, mechanism: Mechanism) -> float:
    """What the learner maximises, in minor units."""
    benefit = demand.value * gain
    if mechanism == "paper":
        benefit *= valuation(offer.epsilon, money.to_major(offer.price))
    return benefit - offer.price * sellers


def reachable(rounds: Sequence[Round], candidates: int) -> list[bool]:
    return [all(past.answers[i] is not None for past in rounds) for i in range(candidates)]


def choose(
    rounds: Sequence[Round],
    gain: Gain,
    demand: Demand,
    mechanism: Mechanism,
    *,
    excluded: Set[int] = frozenset(),
    kept: Choice | None = None,
    reserved: int = 0,
) -> Choice | None:
    """The best accepted offer and set of sellers, or None when nothing pays.

    `excluded` sellers failed. Each that accepted an offer may have signed a contract on it, so it
    still takes one of that offer's seats. If `kept` has sellers, the result is its round with
    them and any replacements that pay. `reserved` is money held for other deals.
    """
    if not rounds:
        return None
    gain = cache(gain)
    alive = reachable(rounds, len(rounds[0].answers))
    held = kept.sellers if kept else ()
    best, best_score = None, -math.inf
    searched: list[tuple[Offer, list[int], int]] = []
    numbers = [kept.round] if kept and held else range(len(rounds))
    for number in sorted(numbers, key=lambda number: rounds[number].offer.price):
        offer, answers = rounds[number].offer, rounds[number].answers
        willing = [i for i, yes in enumerate(answers) if yes and i not in held]
        seats = offer.max_sellers - sum(i in excluded for i in willing)
        pool = [i for i in willing if alive[i] and i not in excluded]
        if mechanism == "default" and any(
            cheaper.epsilon == offer.epsilon and more >= seats and set(others) >= set(pool)
            for cheaper, others, more in searched
        ):
            continue
        searched.append((offer, pool, seats))
        affordable = (demand.budget - reserved) // offer.price if offer.price else seats
        sellers = _Search(offer, gain, demand, mechanism, held).run(pool, min(seats, affordable))
        if not sellers:
            continue
        found = Choice(number, sellers, gain(sellers, offer.epsilon))
        score = score_of(found, offer, demand, mechanism)
        if score > best_score:
            best, best_score = found, score
    return best


def score_of(choice: Choice, offer: Offer, demand: Demand, mechanism: Mechanism) -> float:
    """A deal's utility, with a little more for seats that are left for replacements."""
    sellers = len(choice.sellers)
    room = ROOM_WORTH * (1 - 0.5 ** (offer.max_sellers - sellers))
    return utility(offer, sellers, choice.gain, demand, mechanism) * (1 + room)


class _Search:
    """The best set on one offer, by greedy growth and then single changes."""

    def __init__(
        self, offer: Offer, gain: Gain, demand: Demand, mechanism: Mechanism, held: tuple[int, ...]
    ) -> None:
        self._offer, self._demand, self._mechanism, self._held = offer, demand, mechanism, held
        self._gain_at = gain

    def run(self, pool: list[int], seats: int) -> tuple[int, ...]:
        best = max(self._chain(pool, seats), key=self._merit)
        while (better := max(self._near(best, pool, seats), key=self._merit)) != best:
            best = better
        return tuple(sorted(best)) if self._held or self._merit(best)[0] else ()

    def _gain(self, sellers: Set[int]) -> float:
        return self._gain_at(tuple(sorted(sellers)), self._offer.epsilon) if sellers else 0

    def _merit(self, sellers: Set[int]) -> tuple[bool, float]:
        """Whether the set is worth buying at all, then its utility."""
        gain, demand = self._gain(sellers), self._demand
        worth = utility(self._offer, len(sellers), gain, demand, self._mechanism)
        # The paper's valuation can pass the loss's real worth. Held sellers are paid regardless.
        added = gain - self._gain(set(self._held))
        pays = demand.value * added > self._offer.price * (len(sellers) - len(self._held))
        return pays and worth > self._worth_held() and gain >= demand.min_gain, worth

    def _worth_held(self) -> float:
        gain = self._gain(set(self._held))
        return utility(self._offer, len(self._held), gain, self._demand, self._mechanism)

    def _chain(self, pool: list[int], seats: int) -> list[frozenset[int]]:
        """Ever larger sets. A seller is valued again only when its last value leads the rest."""
        chain = [frozenset(self._held)]
        queue = [(-math.inf, i, 0) for i in pool]
        while queue and len(chain[-1]) < seats:
            _, seller, valued_at = heapq.heappop(queue)
            grown = chain[-1] | {seller}
            if valued_at == len(chain):
                chain.append(grown)
            else:
                loss = self._gain(chain[-1]) - self._gain(grown)
                heapq.heappush(queue, (loss, seller, len(chain)))
        return chain

    def _near(self, sellers: frozenset[int], pool: list[int], seats: int) -> list[frozenset[int]]:
        return [sellers]
