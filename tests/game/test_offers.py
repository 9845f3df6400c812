import math

import numpy as np

from peer.game.offers import Offer, Portion, SellerType, accepts, least_price
from peer.ladder import LADDER, LN10


def takes(seller, offer, rows):
    return accepts(seller, offer, Portion(rows * offer.epsilon))


def test_the_cheapest_accepted_price_just_covers_the_cost():
    rng = np.random.default_rng(0)
    for _ in range(500):
        cost, leakage, gamma, psi = 10 ** rng.uniform(-2, 2, 4)
        rows, crowd = rng.integers(1, [10**6, 50]).tolist()
        epsilon = rng.choice(LADDER)
        seller = SellerType(8, cost, leakage, 0, gamma, psi)
        least = rows / 10 * epsilon * (psi * cost + leakage * math.log(1 + crowd)) / gamma
        assert takes(seller, Offer(epsilon, math.ceil(least), crowd), rows)
        assert not takes(seller, Offer(epsilon, math.ceil(least) - 1, crowd), rows)


def test_decimals_count_as_written():
    assert takes(SellerType(3, 0.1, 0, 0), Offer(3.0, 30, 1), 1000)
    assert takes(SellerType(3, 0, 0, 0.07), Offer(3.0, 7, 1), 1000)
    assert not takes(SellerType(3, 0, 0, 0.071), Offer(3.0, 7, 1), 1000)


def test_no_price_buys_more_than_the_cap():
    assert takes(SellerType(LN10, 0, 0, 0), Offer(LN10, 0, 1), 10)
    assert not takes(SellerType(2.3, 0, 0, 0), Offer(LN10, 10**14, 1), 10)
    assert not takes(SellerType(0.1, 0, 0, 0), Offer(0.5, 10**14, 1), 10)


def test_expected_sellers_stand_for_the_most():
    seller = SellerType(1, 0, 1, 0)
    assert not takes(seller, Offer(1.0, 100, 8), 1000)
    assert takes(seller, Offer(1.0, 100, 8, expected_sellers=1.5), 1000)
    assert takes(seller, Offer(1.0, 0, 8, expected_sellers=0), 1000)


def test_nothing_new_costs_nothing():
    assert least_price(SellerType(8, 5, 1, 20), 3, Portion(0, 1000.0, 0)) == 0


def test_the_minimum_is_charged_once():
    seller = SellerType(8, 1, 0, 5)
    assert least_price(seller, 1, Portion(1000)) == 500
    assert least_price(seller, 1, Portion(1000, held=1000, paid=500)) == 0
    assert least_price(seller, 1, Portion(6000, held=1000, paid=500)) == 200
    assert least_price(seller, 1, Portion(1000, held=1000, paid=300)) == 200


def test_paying_over_the_cost_earns_no_credit():
    assert least_price(SellerType(8, 1, 0, 5), 1, Portion(1000, held=9000, paid=10**6)) == 100


def test_pieces_sum_to_the_whole():
    rng = np.random.default_rng(0)
    for _ in range(200):
        cost, leakage, gamma, psi, minimum = 10 ** rng.uniform(-1, 2, 5)
        seller = SellerType(8, cost, leakage, minimum, gamma, psi)
        pieces = (rng.integers(1, 500, rng.integers(1, 8)) * rng.choice(LADDER)).tolist()
        held = paid = 0
        for new in pieces:
            paid += least_price(seller, 3, Portion(new, held, paid))
            held += new
            assert paid >= 100 * minimum
        whole = max(100 * minimum, held / 10 * (psi * cost + leakage * math.log(4)) / gamma)
        assert whole - 1e-6 <= paid < whole + len(pieces)
