"""The default mechanism: post the offer that is expected to improve most on the best deal so far.

This is backward induction over beliefs. In each sampled world the followers' answers to an offer
are known, and so is the set that the leader would then contract.
"""

from collections.abc import Sequence

import numpy as np

from peer.base.types import Floats
from peer.game.negotiation import beliefs
from peer.game.negotiation.choice import room_factor
from peer.game.negotiation.offers import Offer
from peer.game.negotiation.surrogate import Forecast, Indices, sizes_up_to
from peer.game.negotiation.terms import Candidate, Demand, Gain, Round

# Another round must be expected to add this share of the best deal's utility.
_WORTH_A_ROUND = 5e-4
# The first guess at a seller's least price, as a share of all that the data could be worth.
_GUESS = 0.03
# Large markets average out, so they need fewer worlds.
_SAMPLED_TYPES, _MOST_WORLDS, _FEWEST_WORLDS = 1024, 128, 6
_TRIALS_PER_WORLD = 40
# Further searches, over the whole negotiation, before it ends with no deal at all.
_PATIENCE = 10
_FINALISTS = 4
_SPARE_SEATS = 2
_PRICE_STEPS = np.exp([-0.5, -0.25, -0.12, -0.06, -0.03, 0, 0.03, 0.06, 0.12, 0.25, 0.5, 1])
# Each round may ask for the real gains of this many sets, this many times over.
_CHECKED_SETS, _CHECKS = 4, 4


class Planner:
    """Plans are arrays with a row per offer: the index of its rung, that of its N, its price."""

    def __init__(
        self,
        candidates: Sequence[Candidate],
        gain: Gain,
        demand: Demand,
        rng: np.random.Generator,
        rungs: Sequence[float] = (),
    ) -> None:
        self._candidates, self._demand, self._rng = candidates, demand, rng
        self._rungs = rungs or demand.rungs
        self._seats = np.array(sizes_up_to(len(candidates), 10))
        self._forecast = Forecast(gain, len(candidates), self._rungs, rng)
        self._worlds = min(max(_SAMPLED_TYPES // len(candidates), _FEWEST_WORLDS), _MOST_WORLDS)
        self._patience = _PATIENCE
        self._posted = np.empty((0, 3), dtype=np.int64)

    def next_offer(self, rounds: Sequence[Round]) -> Offer | None:
        """The offer to post after `rounds`, or None if no other is worth a round."""
        # The search is random, so one that finds nothing is no proof that nothing is left.
        offer = self._search(rounds) or self._search(rounds)
        while offer is None and self._patience and not self._best_so_far():
            self._patience -= 1
            offer = self._search(rounds)
        return offer

    def _search(self, rounds: Sequence[Round]) -> Offer | None:
        guess = min(_GUESS * self._demand.value * self._forecast.most, self._demand.budget / 2)
        worlds = beliefs.sample_worlds(self._candidates, rounds, guess, self._worlds, self._rng)
        self._least = worlds.least_prices(self._rungs, self._seats.tolist())
        best = self._best_so_far()
        plans = self._best_in_each_world(best)
        if not len(plans):
            return None
        plans = self._around(self._ranked(plans, best)[0][:_FINALISTS])
        for _ in range(_CHECKS):
            plans, expected = self._ranked(plans, best)
            plans = plans[: 4 * _FINALISTS]
            if not self._check(plans[:1], best):
                break
        else:
            plans, expected = self._ranked(plans, best)
        if expected[0] <= _WORTH_A_ROUND * best:
            return None
        self._posted = np.vstack([self._posted, plans[0]])
        rung, seats, price = plans[0].tolist()
        return Offer(self._rungs[rung], price, int(self._seats[seats]))

    def _best_so_far(self) -> float:
        """Every world agrees with the answers to past offers, so any one of them will do."""
        if not len(self._posted):
            return 0
        while True:
            scores, orders, sizes = self._outcomes(self._posted, np.zeros(len(self._posted), int))
            best, asked = scores.argmax(), self._forecast.asked
            self._forecast.ask(orders[best, : sizes[best]], self._posted[best, 0])
            if asked == self._forecast.asked:
                return float(scores[best])

    def _best_in_each_world(self, best: float) -> Indices:
        """Try offers that some seller only just accepts, and keep each world's best."""
        trials = _TRIALS_PER_WORLD * self._worlds
        worlds = np.repeat(np.arange(self._worlds), _TRIALS_PER_WORLD)
        sellers = self._rng.integers(len(self._candidates), size=trials)
        seats = self._rng.integers(len(self._seats), size=trials)
        allowed = np.sum(self._least[:, seats, worlds, sellers] <= self._demand.budget, axis=0)
        # A seller's highest rung is far more often the best than any other.
        rungs = np.minimum(self._rng.random(trials) * allowed * 1.7, allowed - 1).astype(int)
        prices = np.minimum(self._least[rungs, seats, worlds, sellers], self._demand.budget)
        plans = np.column_stack([rungs % len(self._rungs), seats, prices.astype(np.int64)])
        scores = self._outcomes(plans, worlds)[0].reshape(self._worlds, -1)
        kept = max(1, 48 // self._worlds)
        top = np.argsort(-scores)[:, :kept] + _TRIALS_PER_WORLD * np.arange(self._worlds)[:, None]
        improving: Indices = plans[top[scores.ravel()[top] > best]]
        return improving

    def _around(self, plans: Indices) -> Indices:
        """These offers at nearby prices, and with other numbers of seats."""
        nearby = []
        for rung, seats, price in plans.tolist():
            nearby += [(rung, seats, round(price * step)) for step in _PRICE_STEPS]
            nearby += [(rung, other, price) for other in (seats - 1, seats + 1, len(self._seats))]
        highest = len(self._rungs), len(self._seats) - 1, self._demand.budget
        plans = np.clip(nearby, 0, highest)
        # Seats that the budget could never fill only raise the sellers' costs.
        usable = np.searchsorted(self._seats, self._affordable(plans[:, 2]) + _SPARE_SEATS)
        plans[:, 1] = np.minimum(plans[:, 1], usable)
        return np.unique(plans, axis=0)

    def _affordable(self, prices: Indices) -> Indices:
        return np.where(prices, self._demand.budget // np.maximum(prices, 1), len(self._candidates))

    def _in_all_worlds(self, plans: Indices) -> tuple[Floats, Indices, Indices]:
        worlds = np.tile(np.arange(self._worlds), len(plans))
        return self._outcomes(np.repeat(plans, self._worlds, axis=0), worlds)

    def _ranked(self, plans: Indices, best: float) -> tuple[Indices, Floats]:
        """The offers by their expected improvement on `best`, and that improvement."""
        scores = self._in_all_worlds(plans)[0].reshape(len(plans), -1)
        expected = np.maximum(scores - best, 0).mean(axis=1)
        order = np.argsort(-expected)
        return plans[order], expected[order]

    def _check(self, plan: Indices, best: float) -> bool:
        """Ask for the real gains of the sets that a plan most relies on. Were any of them new?"""
        scores, orders, sizes = self._in_all_worlds(plan)
        reliance: dict[tuple[int, ...], float] = {}
        for world in np.flatnonzero(scores > best):
            sellers = tuple(orders[world, : sizes[world]].tolist())
            reliance[sellers] = reliance.get(sellers, 0) + scores[world] - best
        asked, total = self._forecast.asked, sum(reliance.values())
        for sellers in sorted(reliance, key=reliance.__getitem__)[-_CHECKED_SETS:]:
            if reliance[sellers] > 0.1 * total:
                self._forecast.ask(list(sellers), plan[0, 0])
        return self._forecast.asked > asked

    def _outcomes(self, plans: Indices, worlds: Indices) -> tuple[Floats, Indices, Indices]:
        """Each offer's score in its world, the sellers in order of choice, and how many to take."""
        rungs, seats, prices = plans.T
        demand, willing = self._demand, self._least[rungs, seats, worlds] <= prices[:, None]
        most = np.minimum(self._seats[seats], self._affordable(prices))
        orders, gains, case = self._forecast.best_sets(
            willing, rungs, int(most.max()), demand.min_gain
        )
        benefits = demand.value * gains
        counts = np.arange(1.0, gains.shape[1] + 1)
        utilities = (benefits[case] - prices[:, None] * counts) * (counts <= most[:, None])
        sizes = utilities.argmax(axis=1) + 1
        scores = np.maximum(utilities[np.arange(len(plans)), sizes - 1], 0)
        room = room_factor(self._seats[seats], sizes, len(self._candidates))
        return scores * room, orders[case], sizes
