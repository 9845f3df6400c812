from dataclasses import replace

import pytest

from peer.game.offers import SellerType
from peer.game.terms import Demand
from peer.ladder import LN60
from tests.game import markets
from tests.game.test_negotiation import both_mechanisms, checked_surplus


def useless(types, value=10**6, budget=10**5, gain=0.0, **terms):
    """Sellers of 1,000 rows that all must be bought."""
    demand = Demand(value, budget, must_buy=frozenset(range(len(types))), **terms)
    return markets.Market(types, [1000] * len(types), lambda sellers, rung: gain, demand)


def bought(market, mechanism="default"):
    rounds, choice, _ = market.play(0, mechanism)
    offer = rounds[choice.round].offer
    return choice.sellers, offer.epsilon, offer.price


@both_mechanisms
@pytest.mark.parametrize(("cap", "gain"), [(1.0, 0.0), (LN60, 0.0), (8.0, -0.01)])
def test_a_useless_seller_is_bought_at_its_cap_for_about_its_cost(mechanism, cap, gain):
    market = useless([SellerType(cap, 2, 0, 0)], gain=gain, min_gain=0.1)
    sellers, rung, price = bought(market, mechanism)
    assert (sellers, rung) == ((0,), cap)
    assert 200 * cap <= price <= 1.1 * 200 * cap


def test_a_budget_without_limit_does_not_raise_the_price():
    _, rung, price = bought(useless([SellerType(LN60, 2, 0, 0)], budget=10**14))
    assert rung == LN60
    assert price <= 1.1 * 200 * LN60


@pytest.mark.parametrize("value", [0, 10**6])
def test_a_seller_is_bought_if_it_takes_the_whole_budget(value):
    market = useless([SellerType(8, 0, 0, 1000)], value=value)
    assert bought(market) == ((0,), 8.0, 10**5)


def test_as_many_are_bought_as_the_budget_allows():
    types = [SellerType(8, 0, 0, minimum) for minimum in (450, 2000, 450)]
    sellers, _, price = bought(useless(types))
    assert sellers == (0, 2)
    assert 45_000 <= price <= 50_000


def test_one_that_is_beyond_the_budget_does_not_spoil_the_rest():
    market = markets.alike(0, 4)
    market.types[0] = SellerType(8, 1e9, 0, 0)
    market.demand = replace(market.demand, must_buy=frozenset({0}))
    assert checked_surplus(market) >= 0.95 * market.optimum()[0]


@both_mechanisms
def test_the_seller_that_would_be_left_out_is_bought_in_hard_markets(mechanism):
    for seed in range(3):
        market = markets.hard(seed, 5, hold=markets.most_rows)
        dearest = int(market.least_prices(0.5, 1).argmax())
        market.demand = replace(market.demand, must_buy=frozenset({dearest}))
        assert dearest in market.play(seed, mechanism)[1].sellers
