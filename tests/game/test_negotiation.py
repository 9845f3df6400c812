import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.stats import uniform

from peer.base.limits import MAX_MONEY_MINOR
from peer.game.choice import choose, valuation
from peer.game.negotiation import Followers, negotiate
from peer.game.offers import SellerType
from peer.game.terms import Demand
from peer.ladder import LADDER, LN10, LN60
from tests.game import markets

both_mechanisms = pytest.mark.parametrize("mechanism", ["default", "paper"])


def checked_surplus(market, seed=0, mechanism="default"):
    """Play a market, and check every rule that holds in all of them."""
    rounds, choice, surplus = market.play(seed, mechanism)
    assert len(rounds) <= market.demand.max_rounds
    assert len({past.offer for past in rounds}) == len(rounds)
    for offer in (past.offer for past in rounds):
        assert offer.epsilon in market.demand.rungs
        assert type(offer.price) is type(offer.max_sellers) is int
        prices = [each.price(offer) for each in market.candidates if each.share(offer.epsilon)]
        assert 0 <= min(prices) <= market.demand.budget
        assert offer.price <= MAX_MONEY_MINOR
        assert (offer.expected_sellers is None) == (mechanism == "default")
        assert 0 <= offer.crowd <= offer.max_sellers <= len(market.types)
    if choice:
        offer, sellers = rounds[choice.round].offer, list(choice.sellers)
        assert len(sellers) <= offer.max_sellers
        prices = np.array([each.price(offer) for each in market.candidates])[sellers]
        assert prices.sum() <= market.demand.budget
        assert all(prices >= market.least_prices(offer.epsilon, offer.crowd)[sellers])
        if not market.demand.must_buy:
            assert choice.gain >= market.demand.min_gain
            assert surplus > 0
    return surplus


def share_of_optimum(generator, seeds):
    played = [(market, market.optimum()[0]) for market in map(generator, seeds)]
    shares = [checked_surplus(market) / best for market, best in played if best]
    assert max(shares) <= 1 + 1e-9
    return np.mean(shares)


@pytest.mark.slow
def test_hard_markets_end_near_the_optimum():
    """scripts/benchmarks/negotiation.py plays all 200."""
    assert share_of_optimum(markets.hard, range(25)) >= 0.95


@pytest.mark.slow
def test_hard_markets_end_near_the_optimum_with_holdings():
    """scripts/benchmarks/negotiation.py plays 200 of each kind."""
    kinds = markets.WITH_HOLDINGS.values()
    shares = [share_of_optimum(kind, range(8)) for kind in kinds]
    assert np.mean(shares) >= 0.95
    assert min(shares) >= 0.9
    for kind in kinds:
        checked_surplus(kind(0), mechanism="paper")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in list(markets.GENERATORS)[1:] if name not in markets.WITH_HOLDINGS]
)
def test_other_markets_keep_the_rules_and_most_of_the_optimum(name):
    assert share_of_optimum(markets.GENERATORS[name], range(2)) >= 0.7
    checked_surplus(markets.GENERATORS[name](0), mechanism="paper")


def test_a_dear_seller_that_adds_to_cheap_copies_is_found():
    assert share_of_optimum(markets.near_copies, range(3)) >= 0.98


def test_a_deal_is_judged_by_its_real_gain_when_min_gain_is_near():
    assert share_of_optimum(markets.demanding, range(4)) >= 0.7


def test_cheap_markets_end_early_near_the_optimum_with_seats_to_spare():
    lengths = []
    for market in map(markets.alike, range(5)):
        rounds, choice, surplus = market.play()
        assert surplus >= 0.98 * market.optimum()[0]
        assert rounds[choice.round].offer.max_sellers >= min(len(choice.sellers) + 1, 8)
        lengths.append(len(rounds))
    assert np.mean(lengths) < 13


@both_mechanisms
def test_nothing_is_bought_from_sellers_that_are_too_dear(mechanism):
    market = markets.alike(0)
    market.types = [SellerType(8, 1e9, 0, 0)] * 8
    rounds, choice, _ = market.play(0, mechanism)
    assert choice is None
    assert len(rounds) < 16


@both_mechanisms
@pytest.mark.parametrize("gain", [0.0, -0.1])
def test_nothing_is_bought_from_useless_sellers(mechanism, gain):
    market = replace(markets.alike(0), gain=lambda sellers, rung: gain)
    rounds, choice, _ = market.play(0, mechanism)
    assert choice is None
    assert len(rounds) <= 1


@both_mechanisms
@pytest.mark.parametrize("budget", [0, 1, 10**14])
def test_free_data_is_bought_on_any_budget(mechanism, budget):
    market = replace(markets.alike(0, 3), demand=Demand(10**14, budget))
    market.types = [SellerType(5, 0, 0, 0)] * 3
    # The paper's valuation is 0 at a price of 0.
    assert checked_surplus(market, 0, mechanism) > 0 or (mechanism == "paper" and not budget)


@both_mechanisms
def test_sellers_that_leave_or_answer_at_random_do_no_harm(mechanism):
    market, rng, posted = markets.alike(1), np.random.default_rng(0), []

    def post(offer):
        posted.append(offer)
        _, _, *others = market.post(offer)
        return [None if len(posted) == 2 else True, bool(rng.random() < 0.5), *others]

    rounds = negotiate(market.candidates, market.gain, market.demand, post, rng, mechanism)
    assert all(past.answers[0] is None for past in rounds[1:])
    assert 0 not in choose(rounds, market.gain, market.demand, mechanism).sellers


@both_mechanisms
def test_talks_end_when_nobody_is_left(mechanism):
    market, rng = markets.alike(0), np.random.default_rng(0)
    terms = market.gain, market.demand, lambda offer: [None] * 8, rng, mechanism
    assert len(negotiate(market.candidates, *terms)) == 1
    assert negotiate([], *terms) == []


@both_mechanisms
def test_a_large_market_asks_for_few_gains(mechanism):
    market = markets.mixed(0, 100)
    assert checked_surplus(market, 0, mechanism) > 0
    assert market.gain.calls < 5_000


@both_mechanisms
def test_the_same_inputs_and_seed_give_the_same_rounds(mechanism):
    first, again = (markets.hard(1, 4, hold=markets.all_ways).play(7, mechanism) for _ in range(2))
    assert first[1] is not None
    assert first == again


def test_the_followers_equilibrium_matches_a_root_finder():
    rng, interior = np.random.default_rng(0), 0
    for _ in range(150):
        count, (cost, leakage) = int(rng.integers(1, 50)), 10 ** rng.uniform(-1, 1, 2)
        lowest, span, price = rng.uniform(0, 2), rng.uniform(0.5, 6), 10 ** rng.uniform(0, 2)

        def excess(q, count=count, terms=(cost, leakage, price, lowest, span)):
            cost, leakage, price, *support = terms
            return uniform.cdf(price / (cost + leakage * math.log(1 + count * q)), *support) - q

        root = brentq(excess, 0, 1, xtol=1e-14)
        found = Followers(count, cost, leakage, lowest, lowest + span).equilibrium(price)
        assert found == pytest.approx(root, abs=1e-10)
        interior += 0 < root < 1
    assert interior > 35


def test_the_papers_valuation():
    assert valuation(LN10, 10) == pytest.approx(math.log(0.45 * LN10 * 10 + 1) ** 0.4)


@pytest.mark.parametrize("cap", [1.0, LN10, LN60, LADDER[-1]])
def test_the_papers_game_climbs_to_a_common_cap_and_ends(cap):
    market = markets.alike(2, 3)
    market.types = [SellerType(cap, 0.1, 0.1, 0)] * 3
    rounds, choice, _ = market.play(0, "paper")
    assert len(rounds) < 16
    assert rounds[choice.round].offer.epsilon == cap
