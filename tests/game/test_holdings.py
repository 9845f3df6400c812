"""Shares of a scope, and what the negotiation makes of them."""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

from peer.game.beliefs import sample_worlds
from peer.game.negotiation import negotiate
from peer.game.offers import Offer, SellerType
from peer.game.terms import (
    Answer,
    Demand,
    Round,
    SellerProfile,
    highest_price,
    lowest_price,
    owed,
)
from peer.ladder import LADDER, LN10, LN60
from tests.game import markets
from tests.game.test_negotiation import both_mechanisms, checked_surplus


def test_a_share_is_the_rise_in_epsilon_over_the_whole():
    candidate = SellerProfile(1000, LN10, ((1.0, 0.5), (5.0, 0.3)))
    assert candidate.share(0.5) == 0.2
    assert candidate.share(3.0) == pytest.approx((500 * 2 + 200 * 3) / 3000)
    assert candidate.share(8.0) == pytest.approx((500 * 7 + 300 * 3 + 200 * 8) / 8000)
    assert SellerProfile(1000, LN10).share(3.0) == 1


def test_parts_that_make_up_the_whole_leave_nothing():
    candidate = SellerProfile(1000, LN10, tuple((rung, 0.1) for rung in LADDER[1:]))
    assert candidate.share(1.0) == candidate.price(Offer(1.0, 10**14, 1)) == 0


def test_a_price_is_rounded_up_and_no_further():
    for held in range(100):
        candidate = SellerProfile(100, LN10, ((LN60, held / 100),))
        for price in (0, 1, 7, 1000, 12_300, 10**14):
            exact = math.ceil(price * Fraction(100 - held, 100))
            assert candidate.price(Offer(LN60, price, 1)) == exact


def test_the_lowest_and_highest_prices_are_tight():
    rng = np.random.default_rng(0)
    shares = np.append(np.arange(1, 101) / 100, 10 ** rng.uniform(-6, 0, 100))
    amounts = rng.integers(1, 1000, (50, 200)).astype(float)
    prices = lowest_price(amounts, shares)
    assert np.all(owed(prices, shares) >= amounts)
    assert np.all(owed(prices - 1, shares) < amounts)
    price = highest_price(5_000, shares)
    assert owed(price, shares).sum() <= 5_000 < owed(price + 1, shares).sum()


def believed(candidates, rounds):
    return sample_worlds(candidates, rounds, 1000, 400, np.random.default_rng(0))


def test_a_seller_that_was_not_asked_teaches_nothing():
    candidates = [SellerProfile(1000, LN10, ((LN10, 1),))] * 3
    unasked = [Round(Offer(LN10, 10**9, 3), (False,) * 3)]
    before, after = (believed(candidates, past).least_prices([1, 5], [3]) for past in ([], unasked))
    assert np.array_equal(before, after)
    assert np.isinf(after[0]).all()
    assert np.isfinite(after[1]).any()


def test_a_price_that_was_rounded_up_does_not_make_sellers_look_cheap():
    """Each was offered 1 for a millionth of its scope: a million for the whole, and not 10."""
    candidates = [SellerProfile(10**6, LN10, ((LN10, 1 - 1e-6),))] * 3
    accepted = [Round(Offer(LN10, 10, 3), (True,) * 3)]
    assert 500 < np.median(believed(candidates, accepted).levels) < 2000


@both_mechanisms
def test_with_everything_held_no_offer_is_made(mechanism):
    market = markets.alike(0, 3).holding([((8.0, 1),)] * 3)
    assert market.play(0, mechanism) == ([], None, 0)
    fixed = markets.alike(0, 3).holding([((LN60, 1),)] * 3)
    assert replace(fixed, demand=Demand(10**6, 10**6, epsilon=LN60)).play(0, mechanism)[0] == []


@both_mechanisms
def test_a_seller_with_nothing_new_is_not_valued_and_cannot_accept(mechanism):
    market = markets.alike(0, 3).holding([((8.0, 1),), ((LN60, 1),), ()])
    candidates, rng = market.candidates, np.random.default_rng(0)

    def gain(sellers, rung):
        assert all(candidates[i].share(rung) for i in sellers)
        return market.gain(sellers, rung)

    rounds = negotiate(candidates, gain, market.demand, lambda offer: [True] * 3, rng, mechanism)
    assert rounds
    assert all(past.answers == (False, past.offer.epsilon > LN60, True) for past in rounds)


@both_mechanisms
def test_a_rounds_price_passes_the_budget_when_shares_are_small(mechanism):
    market = markets.alike(0, 3)
    market.types, market.rows = [SellerType(LN10, 100, 0, 0)] * 3, [10_000] * 3
    market = replace(market.holding([((LN10, 0.99),)] * 3), demand=Demand(10**9, 10_000))
    assert checked_surplus(market, 0, mechanism) > 0
    rounds, choice, _ = market.play(0, mechanism)
    assert (choice.sellers, rounds[choice.round].offer.epsilon) == ((0, 1, 2), LN10)
    assert rounds[choice.round].offer.price > 20 * market.demand.budget


def _farm(cap=4.1, cost=2):
    """A day's rows are worth little beside a higher rung of all the others."""
    gain = markets.Regression(np.random.default_rng(0), 1)
    return markets.Market([SellerType(cap, cost, 0, 0)], [8_000], gain, Demand(10**7, 10**7))


def test_a_top_up_opens_with_the_rung_and_rate_that_were_accepted():
    market = _farm().next_day()
    rounds, choice, surplus = market.play()
    assert (rounds[0].offer.epsilon, rounds[0].answers) == (LN60, (True,))
    assert surplus > 0.97 * market.optimum()[0]
    assert rounds[choice.round].offer.epsilon == LN60


def test_a_known_deal_is_not_lost_to_the_hope_of_a_cap_that_was_never_tried():
    market = _farm()
    market = replace(market, demand=replace(market.demand, epsilon=LN60)).next_day()
    market.demand = replace(market.demand, epsilon=None, max_rounds=4)
    assert market.play()[2] > 0.97 * market.optimum()[0]


@pytest.mark.parametrize("terms", [{"cap": 8}, {"cost": 0.2}, {"cost": 3}])
def test_a_top_up_finds_terms_that_have_changed(terms):
    market = _farm().next_day()
    market.types = _farm(**terms).types
    assert market.play()[2] > 0.97 * market.optimum()[0]


def test_a_known_refusal_shapes_the_beliefs():
    earlier = Answer(LN60, 1, 0.21, True), Answer(LN60, 1, 0.19, False), Answer(5.0, 1, 1e4, False)
    candidates = [SellerProfile(1_000, LN10, earlier=earlier)]
    worlds = sample_worlds(candidates, [], 1e5, 200, np.random.default_rng(0))
    assert np.mean(worlds.caps == LN60) > 0.95
    rates = worlds.least_prices([LN60], [1]) / (1_000 * LN60)
    assert np.all((rates > 0.185) & (rates < 0.215))


def test_answers_are_forgotten_only_when_implied_or_belied():
    def after(*rounds):
        played = [Round(Offer(rung, price, 1), (said,)) for rung, price, said in rounds]
        return set(SellerProfile(100, LN10, earlier=(yes, no)).answers(played, 0))

    yes, no = Answer(3.0, 1, 2.0, True), Answer(5.0, 1, 9.0, False)
    assert after((3.0, 900, True), (8.0, 80, False), (1.0, 1, None)) == {yes, no}
    assert after((3.0, 300, True)) == {Answer(3.0, 1, 1.0, True), no}
    assert after((3.0, 900, False)) == {Answer(3.0, 1, 3.0, False)}
    # A minimum price refuses a low rung at a rate that a high one gets.
    assert after((8.0, 800, True), (1.0, 150, False)) == {Answer(8.0, 1, 1.0, True)}
