from itertools import combinations

import numpy as np
import pytest

from peer.game.choice import choose
from peer.game.offers import Offer
from peer.game.terms import Choice, Demand, Round, SellerProfile
from tests.game.markets import Regression

DEMAND = Demand(value=10_000, budget=1_000)
YES = (True,) * 4


def gain(sellers, rung):
    return sum([0.4, 0.3, 0.2, 0.005][i] for i in sellers)


def chosen(rounds, demand=DEMAND, **state):
    choice = choose(rounds, gain, demand, "default", **state)
    return choice and (choice.round, choice.sellers)


def offered(price, seats, answers=YES):
    return Round(Offer(1.0, price, seats), answers)


def test_only_sellers_that_pay_are_taken_within_seats_and_budget():
    assert chosen([offered(100, 4)]) == (0, (0, 1, 2))
    assert chosen([offered(100, 2)]) == (0, (0, 1))
    assert chosen([offered(600, 4)]) == (0, (0,))
    assert chosen([offered(300, 4)], reserved=101) == (0, (0, 1))
    assert chosen([offered(0, 4)], Demand(10_000, 0)) == (0, (0, 1, 2, 3))


def test_nothing_is_bought_when_nothing_pays():
    assert chosen([]) is None
    assert chosen([offered(1_001, 4)]) is None
    assert chosen([offered(100, 4, (False, False, False, True))]) is None
    assert chosen([offered(100, 4)], Demand(10_000, 1_000, min_gain=0.95)) is None


def test_min_gain_can_need_a_seller_that_does_not_pay_for_itself():
    assert chosen([offered(100, 4)], Demand(10_000, 1_000, min_gain=0.903)) == (0, (0, 1, 2, 3))


def test_an_unreachable_sellers_acceptance_is_void():
    assert chosen([offered(100, 4), offered(1, 4, (None, False, False, False))]) == (0, (1, 2))


def test_a_spare_seat_is_worth_a_slightly_higher_price():
    assert chosen([offered(100, 3), offered(101, 4)]) == (1, (0, 1, 2))
    assert chosen([offered(100, 3), offered(300, 4)]) == (0, (0, 1, 2))


def test_a_failed_contract_keeps_its_seat_and_its_reserve():
    state = {"excluded": {0}, "kept": Choice(1, (1,), 0.3)}
    assert chosen([offered(1, 4), offered(400, 3)], **state) == (1, (1, 2))
    assert chosen([offered(1, 4), offered(400, 2)], **state) == (1, (1,))
    assert chosen([offered(1, 4), offered(400, 3)], reserved=400, **state) == (1, (1,))


def test_with_nothing_kept_another_round_can_serve():
    rounds = [offered(100, 1), offered(200, 1)]
    assert chosen(rounds, excluded={0}, signed_on={0: 0}) == (1, (1,))
    assert chosen(rounds, excluded={0}) is None


def holding(*parts):
    return [SellerProfile(1000, 1.0, ((1.0, part),)) for part in parts]


def test_each_seller_costs_its_share_of_the_price():
    candidates = holding(0, 0.9, 0.9, 0.999)
    assert chosen([offered(3_000, 4)], candidates=candidates) == (0, (1, 2, 3))
    assert chosen([offered(3_000, 4)], candidates=candidates, reserved=398) == (0, (1, 2))
    assert chosen([offered(3_000, 1)], candidates=candidates) == (0, (1,))


def test_a_seller_with_nothing_new_is_never_chosen():
    demand = Demand(10_000, 1_000, must_buy=frozenset({0}))
    assert chosen([offered(100, 4)], demand, candidates=holding(1, 0, 0, 0)) == (0, (1, 2))


def test_a_seller_that_must_be_bought_comes_first_within_seats_and_budget():
    demand = Demand(10_000, 1_000, must_buy=frozenset({3}))
    without = offered(1, 4, (True, True, True, False))
    assert chosen([without, offered(400, 4)], demand) == (1, (0, 3))
    assert chosen([without, offered(400, 1)], demand) == (1, (3,))
    assert chosen([without, offered(1_001, 4)], demand) == (0, (0, 1, 2))
    assert chosen([without, offered(400, 4)], demand, excluded={3}) == (0, (0, 1, 2))


def test_min_gain_does_not_bar_a_seller_that_must_be_bought():
    demand = Demand(10_000, 1_000, min_gain=0.95, must_buy=frozenset({3}))
    assert chosen([offered(100, 4)], demand) == (0, (3,))


def test_the_greedy_search_is_near_brute_force_with_unequal_costs():
    shares = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        parts = rng.integers(0, 100, 9)
        real, seats = Regression(rng, 9), int(rng.integers(2, 10))
        costs, demand = 3 * (100 - parts), Demand(10_000, int(rng.integers(200, 800)))
        sets = [s for size in range(1, seats + 1) for s in map(list, combinations(range(9), size))]
        worths = {
            tuple(s): 10_000 * real(s, 1.0) - costs[s].sum()
            for s in sets
            if costs[s].sum() <= demand.budget
        }
        rounds, candidates = [offered(300, seats, (True,) * 9)], holding(*parts / 100)
        choice = choose(rounds, real, demand, "default", candidates=candidates)
        best = max(worths.values())
        shares.append(worths[choice.sellers] / best if choice else best <= 0)
    assert np.mean(shares) > 0.99


def test_the_papers_valuation_never_buys_at_a_real_loss():
    rounds = [offered(500_000, 1)]
    assert choose(rounds, gain, Demand(10**6, 10**6), "paper") is None


def test_the_greedy_search_is_near_brute_force():
    shares = []
    members = (np.arange(1, 1 << 9)[:, None] >> np.arange(9)) & 1
    for seed in range(15):
        real = Regression(np.random.default_rng(seed), 9, wobble=0.01)
        best = max(10_000 * real(np.flatnonzero(row), 5.0) - 30 * row.sum() for row in members)
        choice = choose([Round(Offer(5.0, 30, 9), (True,) * 9)], real, DEMAND, "default")
        assert choice.gain == pytest.approx(real(choice.sellers, 5.0))
        shares.append((10_000 * choice.gain - 30 * len(choice.sellers)) / best)
    assert np.mean(shares) > 0.995


def test_a_large_market_is_searched_beyond_the_sellers_that_are_best_alone():
    asked = []

    def two_kinds(sellers, rung):
        asked.append(sellers)
        return 0.5 * (min(sellers) < 900) + 0.3 * (max(sellers) >= 900)

    choice = choose([offered(100, 5, (True,) * 1000)], two_kinds, DEMAND, "default")
    assert (len(choice.sellers), choice.gain) == (2, 0.8)
    assert len(asked) < 3000


def test_a_long_tail_of_sellers_that_add_next_to_nothing_is_left_unbought():
    def averaging(sellers, rung):
        return len(sellers) / (len(sellers) + 1)

    choice = choose([offered(1, 300, (True,) * 300)], averaging, Demand(10**7, 10**7), "default")
    assert len(choice.sellers) < 120
    assert choice.gain > 0.99 * averaging(range(300), 1)
