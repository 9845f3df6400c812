import numpy as np
import pytest

from peer.game.pay import apportion, split_above
from peer.game.terms import Demand

DEMAND = Demand(value=10_000, budget=5_000)


def test_the_largest_remainders_get_the_odd_units():
    assert apportion(10, [1, 1, 1]) == [4, 3, 3]
    assert apportion(7, np.array([0.1, 0, 0.55, 0.35])) == [1, 0, 4, 2]
    assert apportion(10**14 + 1, [1e-300, 1e-300]) == [5 * 10**13 + 1, 5 * 10**13]
    assert apportion(0, [0, 0]) == [0, 0]


@pytest.mark.parametrize(("total", "weights"), [(1, []), (1, [0]), (1, [2, -1]), (-1, [1])])
def test_a_split_that_cannot_sum_is_refused(total, weights):
    with pytest.raises(ValueError, match="cannot split"):
        apportion(total, weights)


def test_by_default_the_bonus_follows_positive_shapley_values():
    pay = split_above([200, 70, 30], [0.375, 0.125, -0.25], 0.25, DEMAND, "default")
    assert pay == [200 + 825, 70 + 275, 30]


def test_in_the_papers_game_the_whole_pot_does_as_far_as_the_prices_allow():
    assert split_above([100] * 3, [0.5, 0.25, 0.25], 0.25, DEMAND, "paper") == [700, 350, 350]
    assert split_above([150, 50, 100], [0.75, 0.25, 0.01], 0.25, DEMAND, "paper") == [975, 325, 100]


@pytest.mark.parametrize("mechanism", ["default", "paper"])
def test_pay_keeps_the_price_and_the_budget(mechanism):
    rng = np.random.default_rng(0)
    for _ in range(500):
        prices = rng.integers(0, 200, rng.integers(1, 7)).tolist()
        shapley = rng.normal(0.02, 0.05, len(prices)) * (rng.random(len(prices)) < 0.9)
        owed, reserved, gain = sum(prices), int(rng.integers(300)), shapley.sum()
        demand = Demand(10_000, owed + reserved + int(rng.integers(900)), bonus=rng.random())
        pay = split_above(prices, shapley, gain, demand, mechanism, reserved)
        assert all(paid >= price for paid, price in zip(pay, prices, strict=True))
        bonus = max(0, int(demand.bonus * (10_000 * gain - owed))) * any(shapley > 0)
        assert sum(pay) == min(owed + bonus, demand.budget - reserved)


def test_contracts_past_the_budget_are_never_paid_quietly():
    with pytest.raises(ValueError, match="pass the budget by 50"):
        split_above([100], [0.1], 0.1, DEMAND, "default", reserved=4_950)
