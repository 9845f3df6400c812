"""The default mechanism: post the offer that is expected to improve most on the best deal so far.

This is backward induction over beliefs. In each sampled world the followers' answers to an offer
are known, and so is the set that the leader would then contract.

Sellers that have answered before are first offered the best deal that they accepted then. Their old
answers guide at most half of the rounds. The rest go without, to find terms that have changed.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from peer.base import limits
from peer.base.types import Floats
from peer.game.negotiation import beliefs, terms
from peer.game.negotiation.choice import room_worth
from peer.game.negotiation.offers import Offer
from peer.game.negotiation.surrogate import Indices, Surrogate, distinct, sizes_up_to
from peer.game.negotiation.terms import (
    Candidate,
    Demand,
    Gain,
    Round,
    highest_price,
    lowest_price,
    open_rungs,
    owed,
    shares_at,
)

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
        floor: int = 0,
    ) -> None:
        """It plans on these `rungs` only, if any are given, and on prices of at least `floor`."""
        self._floor = floor
        self._candidates, self._demand, self._rng = candidates, demand, rng
        self._rungs = rungs or open_rungs(candidates, demand)
        self._shares = shares_at(candidates, self._rungs)
        self._least_shares = self._shares.min(axis=1, where=self._shares > 0, initial=1)
        # The highest price at which the budget pays for each seller, by rung.
        beyond = lowest_price(np.array(demand.budget + 1.0), self._shares)
        self._ceilings = np.where(self._shares, np.minimum(beyond - 1, limits.MAX_MONEY_MINOR), 0)
        self._seats = np.array(sizes_up_to(len(candidates), 10))
        self._surrogate = Surrogate(gain, self._rungs, self._shares, demand.must_buy, rng)
        self._premiums = np.zeros(self._shares.shape)
        for seller in sorted(demand.must_buy):
            for rung in np.flatnonzero(self._shares[:, seller]).tolist():
                share, alone = self._shares[rung, seller], self._surrogate.ask([seller], rung)
                self._premiums[rung, seller] = terms.premium(
                    demand, self._rungs[rung], share, alone
                )
        self._worlds = min(max(_SAMPLED_TYPES // len(candidates), _FEWEST_WORLDS), _MOST_WORLDS)
        self._patience = _PATIENCE
        self._remembers = any(candidate.earlier for candidate in candidates)
        self._plan_keys = rng.integers(2**63, size=3)
        self._posted = np.empty((0, 3), dtype=np.int64)

    def next_offer(self, rounds: Sequence[Round]) -> Offer | None:
        """The offer to post after `rounds`, or None if no other is worth a round."""
        # The search is random, so one that finds nothing is no proof that nothing is left.
        plan = self._from_memory(rounds) or self._search(rounds) or self._search(rounds)
        while plan is None and self._patience and not self._best_so_far()[0]:
            self._patience -= 1
            plan = self._search(rounds)
        # Beliefs close in on a very dear seller slowly, and may run out of rounds.
        if self._demand.must_buy and (plan is None or 2 * len(rounds) >= self._demand.max_rounds):
            plan = self._last_resort() or plan
        if plan is None:
            return None
        self._posted = np.vstack([self._posted, plan])
        rung, seats, price = plan
        return Offer(self._rungs[rung], price, int(self._seats[seats]))

    def _last_resort(self) -> list[int] | None:
        """The easiest terms that the budget allows for one more seller that must be bought."""
        count = len(self._demand.must_buy & self._best_so_far()[2]) + 1
        for rung, shares in enumerate(self._shares[:, sorted(self._demand.must_buy)]):
            cheapest = np.sort(shares[shares > 0])[:count]
            if len(cheapest) == count:
                seats = int(np.searchsorted(self._seats, count))
                plan = [rung, seats, highest_price(self._demand.budget, cheapest)]
                return None if plan in self._posted.tolist() else plan
        return None

    def _from_memory(self, rounds: Sequence[Round]) -> list[int] | None:
        """An offer by the earlier answers, until they suggest none or have had their rounds."""
        plan = None
        if self._remembers and not rounds:
            sure = beliefs.accepted_prices(self._candidates, self._rungs, self._seats.tolist())
            plan = self._best_plan(np.repeat(sure[:, :, None], self._worlds, axis=2))
        if self._remembers and not plan and 2 * len(rounds) < self._demand.max_rounds:
            plan = self._search(rounds, remembering=True)
        self._remembers = plan is not None
        return plan

    def _search(self, rounds: Sequence[Round], *, remembering: bool = False) -> list[int] | None:
        candidates = [
            replace(each, earlier=each.answers(rounds, place) if remembering else ())
            for place, each in enumerate(self._candidates)
        ]
        worlds = beliefs.sample_worlds(candidates, rounds, self._guess(), self._worlds, self._rng)
        return self._best_plan(worlds.least_prices(self._rungs, self._seats.tolist()))

    def _best_plan(self, least_prices: Floats) -> list[int] | None:
        """The best in worlds with these prices, by rung, N, world and seller."""
        self._least = np.maximum(least_prices, self._floor, out=least_prices)
        best, surplus, _ = self._best_so_far()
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
        return plans[0].tolist() if expected[0] > _WORTH_A_ROUND * abs(surplus) else None

    def _guess(self) -> float:
        """A typical least price for a whole scope."""
        demand = self._demand
        worth = demand.value * self._surrogate.most
        if demand.must_buy:
            worth = max(worth, terms.stake(demand))
        return min(_GUESS * worth, demand.budget / 2) / float(self._shares[-1].mean())

    def _best_so_far(self) -> tuple[float, float, set[int]]:
        """The best deal's score, that score without premiums, and its sellers.

        Every world agrees with the answers to past offers, so any one of them will do.
        """
        if not len(self._posted):
            return 0, 0, set()
        while True:
            scores, orders, sizes = self._outcomes(self._posted, np.zeros(len(self._posted), int))
            best, asked = scores.argmax(), self._surrogate.asked
            if not scores[best]:
                return 0, 0, set()
            sellers, rung = orders[best, : sizes[best]], self._posted[best, 0]
            self._surrogate.ask(sellers, rung)
            if asked == self._surrogate.asked:
                premiums = self._premiums[rung, sellers].sum()
                return scores[best], scores[best] - premiums, set(sellers.tolist())

    def _best_in_each_world(self, best: float) -> Indices:
        """Try offers that some seller only just accepts, and keep each world's best."""
        trials = _TRIALS_PER_WORLD * self._worlds
        worlds = np.repeat(np.arange(self._worlds), _TRIALS_PER_WORLD)
        sellers = self._rng.integers(len(self._candidates), size=trials)
        seats = self._rng.integers(len(self._seats), size=trials)
        least = self._least[:, seats, worlds, sellers]
        allowed = np.sum(least <= self._ceilings[:, sellers], axis=0)
        # A seller's highest rung is far more often the best than any other.
        rungs = np.minimum(self._rng.random(trials) * allowed * 1.7, allowed - 1).astype(int)
        rungs = (rungs + np.sum(self._shares == 0, axis=0)[sellers]) % len(self._rungs)
        prices = np.minimum(least[rungs, np.arange(trials)], self._ceilings[rungs, sellers])
        plans = np.column_stack([rungs, seats, prices.astype(np.int64)])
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
        plans = np.array(nearby)
        plans[:, 1] = np.clip(plans[:, 1], 0, len(self._seats) - 1)
        plans[:, 2] = np.minimum(plans[:, 2], self._ceilings.max(axis=1)[plans[:, 0]])
        # Seats that the budget could never fill only raise the sellers' costs.
        usable = np.searchsorted(self._seats, self._affordable(plans) + _SPARE_SEATS)
        plans[:, 1] = np.minimum(plans[:, 1], usable)
        return np.unique(plans, axis=0)

    def _affordable(self, plans: Indices) -> Floats:
        """The most sellers that the budget could pay on each offer."""
        cheapest = owed(plans[:, 2], self._least_shares[plans[:, 0]])
        count = self._demand.budget // np.maximum(cheapest, 1)
        return np.where(cheapest, count, len(self._candidates))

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
        asked, total = self._surrogate.asked, sum(reliance.values())
        for sellers in sorted(reliance, key=reliance.__getitem__)[-_CHECKED_SETS:]:
            if reliance[sellers] > 0.1 * total:
                self._surrogate.ask(list(sellers), plan[0, 0])
        return self._surrogate.asked > asked

    def _outcomes(self, plans: Indices, worlds: Indices) -> tuple[Floats, Indices, Indices]:
        """Each offer's score in its world, the sellers in order of choice, and how many to take."""
        rungs, seats, prices = plans.T
        willing = self._least[rungs, seats, worlds] <= prices[:, None]
        # Most worlds answer an offer alike.
        first, case = distinct(self._surrogate.keys(willing) + plans @ self._plan_keys)
        scores, orders, sizes = self._best_deals(plans[first], willing[first])
        return scores[case], orders[case], sizes[case]

    def _best_deals(
        self, plans: Indices, willing: NDArray[np.bool_]
    ) -> tuple[Floats, Indices, Indices]:
        """As `_outcomes`, given who accepts each offer."""
        rungs, seats, prices = plans[:, 0], self._seats[plans[:, 1]], plans[:, 2:]
        demand = self._demand
        willing &= prices <= self._ceilings[rungs]
        most = int(np.minimum(seats, self._affordable(plans)).max())
        orders, gains, allowed = self._surrogate.best_sets(willing, rungs, most, demand.min_gain)
        costs = owed(prices, self._shares[rungs[:, None], orders]).cumsum(axis=1)
        allowed &= (costs <= demand.budget) & (np.arange(orders.shape[1]) < seats[:, None])
        scores = surplus = np.where(allowed, demand.value * gains - costs, -np.inf)
        if demand.must_buy:
            scores = surplus + self._premiums[rungs[:, None], orders].cumsum(axis=1)
        taken = np.arange(len(plans)), scores.argmax(axis=1)
        sizes = taken[1] + 1
        room = room_worth(surplus[taken], seats, sizes, len(self._candidates))
        return np.maximum(scores[taken] + room, 0), orders, sizes
