"""The default mechanism: post the offer that is expected to improve most on the best deal so far.

This is backward induction over beliefs. In each sampled world the followers' answers to an offer
are known, and so is the set that the leader would then contract.

Sellers that have answered before are first offered the best deal that they accepted then. Their old
answers guide at most half of the rounds. The rest go without, to find terms that have changed.
"""

from collections.abc import Sequence, Set
from dataclasses import replace
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from peer import ladder
from peer.base import limits
from peer.base.types import Floats
from peer.game import beliefs, terms
from peer.game.choice import room_worth
from peer.game.offers import Offer
from peer.game.terms import (
    Demand,
    Gain,
    Round,
    SellerProfile,
    highest_price,
    lowest_price,
    open_rungs,
    owed,
    shares_at,
)

Indices = NDArray[np.intp]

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
# Overlap is measured between this many of the best sellers, and the rest get the median. Without
# it, a dear seller that adds to several cheap copies of each other would never get an offer.
_PAIRED = 10
# A set estimated at this share of `min_gain` may reach it, so it is not yet ruled out.
_NEAR_MISS = 0.9
# A seller can add more to another than it gains alone, by cancelling that one's noise.
_MOST_SYNERGY = 4
_MAX_SET = 128
_LEAST_GAIN = 1e-9
# A seller also takes a seat, which counts as this much of a whole scope's price.
_SEAT = 0.05
# Puts a seller that must be bought ahead of any other.
_FIRST = 1e20


def _sizes_up_to(most: int, every: int) -> list[int]:
    """Each size up to `every`, then sizes that grow by half, then `most`."""
    sizes = list(range(1, min(every, most) + 1))
    while sizes[-1] < most:
        sizes.append(min(sizes[-1] * 3 // 2, most))
    return sizes


def _distinct(keys: Indices) -> tuple[Indices, Indices]:
    """A position of each distinct key, and which of those each key is."""
    return np.unique(keys, return_index=True, return_inverse=True)[1:]


class Surrogate:
    """A cheap stand-in for the gain of any set, since planning weighs thousands of sets a round.

    Sellers' gains alone and in pairs give each set an index. A few real gains at each rung turn the
    index into a gain. Wherever the real gain has been asked for, it replaces the estimate.
    Sets grow by the seller that adds most for its share of the price.
    """

    def __init__(
        self,
        gain: Gain,
        rungs: Sequence[float],
        shares: Floats,
        must_buy: Set[int],
        rng: np.random.Generator,
    ) -> None:
        """`shares` has a row for each rung, none of them all 0, and a column for each seller."""
        self._gain, self._rungs = gain, rungs
        sellers = len(shares[0])
        # A set at a rung is known by the wrapping sum of random keys.
        self._keys = rng.integers(2**63, size=sellers)
        self._rung_keys = rng.integers(2**63, size=len(rungs))
        self._known: dict[int, float] = {}
        on_sale = shares > 0
        from_usual = np.abs(np.array(rungs) - ladder.LN60)
        usual = int(np.lexsort((from_usual, -on_sale.sum(axis=1)))[0])
        self._alone = self._measure_alone(shares, usual)
        self._overlap = self._measure_overlap(usual, on_sale[usual])
        self._required = np.isin(np.arange(sellers), list(must_buy))
        self._bias = np.where(self._required, _FIRST, 1) * np.sqrt((1 + _SEAT) / (shares + _SEAT))
        self._curves = []
        orders, indices = self._chains(on_sale, np.arange(len(rungs)), sellers)
        for rung, (order, index) in enumerate(zip(orders, indices, strict=True)):
            sizes = _sizes_up_to(int(np.count_nonzero(index)), 4)
            gains = [0, *(self.ask(order[:size], rung) for size in sizes)]
            self._curves.append((np.append(0, index[np.array(sizes) - 1]), np.array(gains)))

    @property
    def most(self) -> float:
        """About the highest gain that any set reaches."""
        return max(float(gains.max()) for _, gains in self._curves)

    @property
    def asked(self) -> int:
        return len(self._known)

    def ask(self, sellers: Sequence[int] | Indices, rung: int) -> float:
        """The real gain at the rung with this index."""
        key = int(np.append(self._keys[sellers], self._rung_keys[rung]).sum())
        if key not in self._known:
            self._known[key] = self._gain(tuple(sorted(map(int, sellers))), self._rungs[rung])
        return self._known[key]

    def keys(self, sets: NDArray[np.bool_]) -> Indices:
        """A number for each row of members, equal only for equal rows."""
        return sets @ self._keys

    def best_sets(
        self, willing: NDArray[np.bool_], rungs: Indices, most: int, min_gain: float
    ) -> tuple[Indices, Floats, NDArray[np.bool_]]:
        """For rows of willing sellers: the order in which to add them, the gain after each, and
        whether the set so far may be bought.

        It may not where the willing have run out, or where it falls short of `min_gain` and has a
        seller that need not be bought.
        """
        first, case = _distinct(self.keys(willing) + self._rung_keys[rungs])
        rungs = rungs[first]
        order, index = self._chains(willing[first], rungs, most)
        gains = np.empty_like(index)
        for rung, curve in enumerate(self._curves):
            gains[rungs == rung] = np.interp(index[rungs == rung], *curve)
        keys = np.cumsum(self._keys[order], axis=1) + self._rung_keys[rungs, None]
        known, real = map(np.array, zip(*sorted(self._known.items()), strict=True))
        place = np.searchsorted(known, keys) % len(known)
        is_real = known[place] == keys
        gains = np.where(is_real, real[place], gains)
        enough = gains >= min_gain * np.where(is_real, 1, _NEAR_MISS)
        allowed = (enough | self._required[order]) & (index > 0)
        return order[case], gains[case], allowed[case]

    def _measure_alone(self, shares: Floats, usual: int) -> Floats:
        """Each seller's gain by itself, by rung. Within a rung, only their ratios matter.

        Sellers of which nothing is held keep their ratios from rung to rung, so one stands for all.
        """
        alone, fresh = np.zeros(shares.shape), (shares == 1).all(axis=0)
        alone[:, fresh] = [self.ask([i], usual) for i in np.flatnonzero(fresh).tolist()]
        best = int(alone[usual].argmax())
        if not fresh.all() and alone[usual, best] > 0:
            growth = [max(self.ask([best], rung), 0) for rung in range(len(shares))]
            alone *= np.array(growth)[:, None] / growth[usual]
        for rung, seller in np.argwhere((shares > 0) & ~fresh):
            alone[rung, seller] = self.ask([seller], rung)
        return np.maximum(alone, _LEAST_GAIN)

    def _measure_overlap(self, rung: int, on_sale: NDArray[np.bool_]) -> Floats:
        """How far each pair repeats itself: 0 if their gains add up, and large for copies."""
        alone = self._alone[rung]
        best = [i for i in np.argsort(-alone, kind="stable") if on_sale[i]][:_PAIRED]
        measured = {}
        for better, worse in combinations(best, 2):
            added = self.ask([better, worse], rung) - alone[better]
            measured[better, worse] = np.clip(added / alone[worse], 1e-3, _MOST_SYNERGY) ** -0.5 - 1
        overlap = np.full((len(alone),) * 2, np.median(list(measured.values()) or 0))
        for (better, worse), value in measured.items():
            overlap[better, worse] = overlap[worse, better] = value
        return overlap

    def _chains(
        self, willing: NDArray[np.bool_], rungs: Indices, most: int
    ) -> tuple[Indices, Floats]:
        """Add the best seller for the money, again and again: the order, and each set's index."""
        steps = max(1, min(most, _MAX_SET, willing.sum(axis=1).max()))
        order, added = np.empty((steps, len(willing)), np.intp), np.empty((steps, len(willing)))
        left = willing * (np.sqrt(self._alone) * self._bias)[rungs]
        rows, crowding = np.arange(len(willing)), np.ones(willing.shape)
        for step in range(steps):
            roots = left / np.maximum(crowding, _MOST_SYNERGY**-0.5)
            order[step] = best = roots.argmax(axis=1)
            added[step] = roots[rows, best]
            left[rows, best] = 0
            crowding += self._overlap[best]
        added = (added / self._bias[rungs, order]) ** 2
        return order.T, np.where(added > 0, np.cumsum(added, axis=0), 0).T


class Planner:
    """Plans are arrays with a row per offer: the index of its rung, that of its N, its price."""

    def __init__(
        self,
        candidates: Sequence[SellerProfile],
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
        self._seats = np.array(_sizes_up_to(len(candidates), 10))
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
        plans, expected = self._ranked(plans, best)
        for _ in range(_CHECKS):
            if not self._check(plans[:1], best):
                break
            plans, expected = self._ranked(plans[: 4 * _FINALISTS], best)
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
        """These offers at nearby prices, which reach minimum prices, and with other seats."""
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
        """Ask for the real gains of the sets that a plan most relies on. Were any of them new?

        Otherwise rounds are spent on sets that only seem to reach `min_gain`.
        """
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
        first, case = _distinct(self._surrogate.keys(willing) + plans @ self._plan_keys)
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
