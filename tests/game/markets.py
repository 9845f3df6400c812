"""Random markets with hidden types, and their full-information optimum by brute force."""

import math
from dataclasses import dataclass, replace

import numpy as np

from peer.game.choice import choose
from peer.game.negotiation import negotiate
from peer.game.offers import Portion, SellerType, accepts
from peer.game.terms import Demand, SellerProfile
from peer.ladder import LADDER, LN10, LN60, round_down, rungs_up_to

# The share of a column's variance that survives each rung.
KEPT = dict(
    zip(LADDER, [0.04, 0.13, 0.25, 0.42, 0.55, 0.65, 0.75, 0.85, 0.92, 0.96, 0.98], strict=True)
)


class Regression:
    """The R² of a target on noised columns that load on a few shared factors."""

    def __init__(self, rng, sellers, wobble=0):
        loads = rng.normal(size=(sellers + 1, 3)) + rng.uniform(0, 1.5)
        loads *= rng.uniform(0.55, 0.98, (sellers + 1, 1)) / np.linalg.norm(
            loads, axis=1, keepdims=True
        )
        self.cross, self.between = loads[1:] @ loads[0], loads[1:] @ loads[1:].T
        np.fill_diagonal(self.between, 1)
        # Sellers with several columns split ε between them, and so keep less.
        self.powers = rng.choice([1, 1, 1, 2], sellers)
        self.wobble, self.phases = wobble, rng.uniform(0, 1000, sellers)
        self.calls = 0

    def __call__(self, sellers, rung):
        self.calls += 1
        return float(self.of_sets(np.array([sellers], dtype=int), rung)[0])

    def of_sets(self, sets, rung):
        noise = (KEPT[rung] ** -self.powers.astype(float) - 1)[sets]
        gram = self.between[sets[:, :, None], sets[:, None]]
        gram = gram + noise[:, :, None] * np.eye(sets.shape[1])
        cross = self.cross[sets]
        gains = np.sum(cross * np.linalg.solve(gram, cross[..., None])[..., 0], axis=1)
        return gains * (1 + self.wobble * np.sin(self.phases[sets].sum(axis=1)))


class Beyond(Regression):
    """What a set adds to the holdings' R². A column keeps its rows' mean share of variance."""

    def __init__(self, regression, held):
        vars(self).update(vars(regression))
        self.held = held
        self.before = self._kept(0)
        self.base = self._r2(self.before[None])[0]

    def of_sets(self, sets, rung):
        kept = np.tile(self.before, (len(sets), 1))
        np.put_along_axis(kept, sets, self._kept(rung)[sets], axis=1)
        return self._r2(kept) - self.base

    def _kept(self, rung):
        def mean(held, power):
            parts = [*held, (0, 1 - sum(part for _, part in held))]
            return sum(part * KEPT.get(max(at, rung), 0) ** power for at, part in parts)

        return np.maximum([*map(mean, self.held, self.powers)], 0)

    def _r2(self, kept):
        scale = np.sqrt(kept)
        own = np.eye(kept.shape[1])
        gram = (self.between - own) * scale[:, :, None] * scale[:, None] + own
        cross = self.cross * scale
        return np.sum(cross * np.linalg.solve(gram, cross[..., None])[..., 0], axis=1)


@dataclass
class Market:
    types: list[SellerType]
    rows: list[int]
    gain: Regression
    demand: Demand
    held: list | None = None  # as in SellerProfile, for each seller; each has been paid its minimum
    earlier: list | None = None  # as in SellerProfile, for each seller

    def holding(self, held):
        return replace(self, held=held, gain=Beyond(self.gain, held))

    @property
    def candidates(self):
        earlier = self.earlier or [()] * len(self.rows)
        return [
            SellerProfile(rows, round_down(min(LN10, seller.cap)), held, answers)
            for (seller, rows, held), answers in zip(self._sellers(), earlier, strict=True)
        ]

    def next_day(self, growth=0.003):
        """After a purchase, whose answers are remembered, and with a few more rows."""
        rounds, choice, _ = self.play()
        rows, held = [int(each * (1 + growth)) for each in self.rows], [()] * len(self.rows)
        for at in choice.sellers if choice else ():
            held[at] = ((rounds[choice.round].offer.epsilon, self.rows[at] / rows[at]),)
        earlier = [each.answers(rounds, at) for at, each in enumerate(self.candidates)]
        return replace(self, rows=rows, earlier=earlier).holding(held)

    def _sellers(self):
        return zip(self.types, self.rows, self.held or [()] * len(self.rows), strict=True)

    def portions(self, rung):
        """Each seller's ledger, worked out apart from `SellerProfile.share`."""
        portions = []
        for seller, rows, held in self._sellers():
            counts = [(at, round(rows * part)) for at, part in held]
            counts.append((0, rows - sum(count for _, count in counts)))
            new = sum(count * max(rung - at, 0) for at, count in counts)
            old = sum(count * at for at, count in counts)
            portions.append(Portion(new, old, math.ceil(100 * seller.min_price) if old else 0))
        return portions

    def post(self, offer):
        asked = zip(self.types, self.candidates, self.portions(offer.epsilon), strict=True)
        return [
            portion.new > 0 and accepts(seller, replace(offer, price=each.price(offer)), portion)
            for seller, each, portion in asked
        ]

    def play(self, seed=0, mechanism="default"):
        """The rounds, the choice and the learner's surplus."""
        rng, candidates = np.random.default_rng(seed), self.candidates
        rounds = negotiate(candidates, self.gain, self.demand, self.post, rng, mechanism)
        choice = choose(rounds, self.gain, self.demand, mechanism, candidates=candidates)
        if choice is None:
            return rounds, None, 0
        paid = sum(candidates[i].price(rounds[choice.round].offer) for i in choice.sellers)
        return rounds, choice, self.demand.value * choice.gain - paid

    def least_prices(self, rung, crowd):
        """Each seller's own, in minor units, worked out apart from `accepts`."""
        prices = []
        for s, portion in zip(self.types, self.portions(rung), strict=True):
            unit = (s.cost + s.leakage * math.log(1 + crowd)) / 1000
            before = max(s.min_price, unit * portion.held) if portion.held else 0
            after = max(s.min_price, unit * (portion.held + portion.new))
            prices.append(after - before if rung <= s.cap and portion.new else math.inf)
        return np.ceil(100 * np.array(prices) - 1e-9)

    def _costs(self, sets, rung):
        """What each set is owed at the lowest round's price that all of it accepts."""
        shares = np.array([portion.new for portion in self.portions(rung)]) / self.rows / rung
        shares = np.maximum(shares, 1e-12)
        enough = np.floor((self.least_prices(rung, sets.shape[1]) - 1) / shares + 1e-6) + 1
        prices = np.maximum(enough, 0)[sets].max(axis=1, keepdims=True)
        return np.ceil(prices * shares[sets] - 1e-9).sum(axis=1)

    def deals(self):
        """The gain of every set at every rung, and the least that a uniform offer pays for it."""
        count = len(self.types)
        members = (np.arange(1 << count)[:, None] >> np.arange(count)) & 1
        gains, costs = [], []
        for size in range(1, count + 1):
            sets = np.nonzero(members[members.sum(axis=1) == size])[1].reshape(-1, size)
            for rung in self.demand.rungs:
                gains.append(self.gain.of_sets(sets, rung))
                costs.append(self._costs(sets, rung))
        return np.concatenate(gains), np.concatenate(costs)

    def optimum(self, deals=None):
        """The best surplus of any uniform offer, and what that deal pays."""
        gains, costs = deals or self.deals()
        allowed = (costs <= self.demand.budget) & (gains >= self.demand.min_gain)
        surplus = np.where(allowed, self.demand.value * gains - costs, 0)
        best = surplus.argmax()
        return (surplus[best], costs[best]) if surplus[best] > 0 else (0, 0)


def hard(seed, sellers=8, alter=None, wobble=0, hold=None, **terms):
    """Costs span two orders of magnitude, and the optimum pays 20-60% of its benefit."""
    rng = np.random.default_rng(seed)
    while True:
        scale = 10 ** rng.uniform(-0.5, 1.5)
        types = [
            SellerType(
                cap=rng.uniform(1, 8.5),
                cost=scale * 10 ** rng.uniform(-0.5, 0.5),
                leakage=scale * rng.uniform(0, 1),
                min_price=0,
            )
            for _ in range(sellers)
        ]
        if alter:
            types = [alter(seller, scale, rng) for seller in types]
        rows = rng.integers(2_000, 8_000, sellers).tolist()
        market = Market(types, rows, Regression(rng, sellers, wobble), Demand(0, 0, **terms))
        if hold:
            market = market.holding(hold(market, rng))
        deals = market.deals()
        for _ in range(20):
            value = int(scale * 10 ** rng.uniform(3.5, 6.5))
            market.demand = replace(market.demand, value=value, budget=value)
            surplus, paid = market.optimum(deals)
            if surplus and 0.2 <= paid / (surplus + paid) <= 0.6:
                return market


def tight_budget(seed, hold=None):
    market = hard(seed, hold=hold)
    market.demand = replace(market.demand, budget=int(0.6 * market.optimum()[1]))
    return market


def demanding(seed):
    market = hard(seed)
    surplus, paid = market.optimum()
    market.demand = replace(market.demand, min_gain=1.05 * (surplus + paid) / market.demand.value)
    return market


def alike(seed, sellers=8):
    """Cheap sellers that all kept the same settings."""
    rng = np.random.default_rng(seed)
    seller = SellerType(rng.uniform(1, 8.5), 10 ** rng.uniform(-1, 0.7), 0, 0)
    demand = Demand(100 * int(rng.uniform(20_000, 100_000)), 100 * int(rng.uniform(5_000, 8_000)))
    rows = [int(rng.uniform(5_000, 26_000))] * sellers
    return Market([seller] * sellers, rows, Regression(rng, sellers), demand)


def mixed(seed, sellers=8):
    """Sellers that each chose their own settings, most of them cheap."""
    market, rng = alike(seed, sellers), np.random.default_rng([seed, 1])
    costs = 10 ** rng.uniform(-1, np.where(rng.random(sellers) < 0.2, 3.7, 1))
    market.types = [SellerType(rng.uniform(1, 8.5), cost, rng.uniform(0, 3), 0) for cost in costs]
    return market


def near_copies(seed):
    """Six near copies, which are each the best alone, and two dearer sellers that add to them."""
    market, rng = alike(seed), np.random.default_rng([seed, 2])
    loads = np.array([[0.75, 0.45, 0.4], *[[0.98, 0, 0]] * 6, [0, 0.95, 0], [0, 0, 0.95]])
    gain = market.gain
    gain.cross, gain.between, gain.powers = (
        loads[1:] @ loads[0],
        loads[1:] @ loads[1:].T,
        np.ones(8),
    )
    np.fill_diagonal(gain.between, 1)
    costs = np.append(rng.uniform(1, 2, 6), rng.uniform(4, 12, 2))
    market.types = [SellerType(8, cost, 0, 0) for cost in costs]
    return market


def some_wholly(market, rng):
    """A third of the sellers have nothing more to sell."""
    return [((round_down(s.cap), 1),) if rng.random() < 1 / 3 else () for s in market.types]


def some_lower(market, rng):
    """Half of the sellers are held wholly, below their caps."""
    lower = [float(rng.choice(rungs_up_to(s.cap)[:-1])) for s in market.types]
    return [((rung, 1),) if rng.random() < 0.5 else () for rung in lower]


def most_rows(market, rng, missing=(0.02, 0.3)):
    """An earlier purchase took everyone, at one rung or at their caps, and rows have come since."""
    rung = rng.choice(LADDER[3:])
    return [
        ((round_down(min(rung, s.cap)), 1 - math.ceil(rows * rng.uniform(*missing)) / rows),)
        for s, rows in zip(market.types, market.rows, strict=True)
    ]


def last_rows(market, rng):
    """So few rows are new that rounding matters."""
    return most_rows(market, rng, (0, 0.002))


def all_ways(market, rng):
    ways = [hold(market, rng) for hold in (some_wholly, some_lower, most_rows)]
    return [ways[rng.integers(3)][i] for i in range(len(market.rows))]


def _some(share, change):
    return lambda s, scale, rng: replace(s, **change(scale, rng)) if rng.random() < share else s


_MINIMUM = _some(0.7, lambda scale, rng: {"min_price": scale * rng.uniform(0, 120)})
_DEAR = _some(0.4, lambda scale, rng: {"cost": scale * 10 ** rng.uniform(2, 4)})
_FREE = _some(0.3, lambda scale, rng: {"cost": 0, "leakage": 0})
_SCATTERED = _some(1, lambda scale, rng: {"cost": scale * 10 ** rng.normal(), "leakage": 0})
_CAMPS = _some(0.5, lambda scale, rng: {"cost": scale / 8, "leakage": 0, "cap": rng.uniform(1, 3)})
_LEAKY = _some(1, lambda scale, rng: {"cost": 0, "leakage": scale * rng.exponential()})

GENERATORS = {
    "hard": hard,
    "minimum prices": lambda seed: hard(seed, alter=_MINIMUM),
    "very dear sellers": lambda seed: hard(seed, alter=_DEAR),
    "free sellers": lambda seed: hard(seed, alter=_FREE),
    "scattered costs": lambda seed: hard(seed, alter=_SCATTERED),
    "uneven gains": lambda seed: hard(seed, wobble=0.03),
    "tight budget": tight_budget,
    "high min_gain": demanding,
    "fixed ε": lambda seed: hard(seed, epsilon=LN60),
    "one seller": lambda seed: hard(seed, sellers=1),
    "12 sellers": lambda seed: hard(seed, sellers=12),
    "cheap and alike": alike,
    "two camps": lambda seed: hard(seed, alter=_CAMPS),
    "leakage only": lambda seed: hard(seed, alter=_LEAKY),
    "one cap": lambda seed: hard(seed, alter=_some(1, lambda *_: {"cap": 1 + seed % 7})),
    "cheap and mixed": mixed,
    "near copies": near_copies,
}
WITH_HOLDINGS = {
    "some held wholly": lambda seed: hard(seed, hold=some_wholly),
    "some held at a lower rung": lambda seed: hard(seed, hold=some_lower),
    "most rows of all held": lambda seed: hard(seed, hold=most_rows),
    "held in all three ways": lambda seed: hard(seed, hold=all_ways),
}
GENERATORS |= WITH_HOLDINGS | {
    "all but a few rows held": lambda seed: hard(seed, hold=last_rows),
    "held, minimum prices": lambda seed: hard(seed, alter=_MINIMUM, hold=all_ways),
    "held, tight budget": lambda seed: tight_budget(seed, hold=all_ways),
}

CHANGES = {
    "the same terms": lambda s: s,
    "half as dear again": lambda s: replace(s, cost=1.5 * s.cost, leakage=1.5 * s.leakage),
    "a third of the price": lambda s: replace(s, cost=s.cost / 3, leakage=s.leakage / 3),
    "caps 2 higher": lambda s: replace(s, cap=s.cap + 2),
    "caps 1.5 lower": lambda s: replace(s, cap=max(s.cap - 1.5, 0.5)),
}


def top_up(seed, change, *, remembers=True):
    """1, 3 or 6 sellers, of which some have a minimum price. Half of the learners are rich."""
    first = hard(seed, (1, 3, 6)[seed % 3], _MINIMUM if seed % 4 == 3 else None)
    value = first.demand.value * (1, 20)[seed % 2]
    market = replace(first, demand=Demand(value, value)).next_day()
    market.types = list(map(CHANGES[change], market.types))
    return market if remembers else replace(market, earlier=None)
