import math

import numpy as np

from peer.game.negotiation.offers import Offer, SellerType, accepts
from peer.ladder import LADDER, LN10


def test_the_cheapest_accepted_price_just_covers_the_cost():
    rng = np.random.default_rng(0)
    for _ in range(500):
        cost, leakage, gamma, psi = 10 ** rng.uniform(-2, 2, 4)
        rows, crowd = rng.integers(1, [10**6, 50]).tolist()
        epsilon = rng.choice(LADDER)
        seller = SellerType(8, cost, leakage, 0, gamma, psi)
        least = rows / 10 * epsilon * (psi * cost + leakage * math.log(1 + crowd)) / gamma
        assert accepts(seller, Offer(epsilon, math.ceil(least), crowd), rows)
        assert not accepts(seller, Offer(epsilon, math.ceil(least) - 1, crowd), rows)


def test_decimals_count_as_written():
    assert accepts(SellerType(3, 0.1, 0, 0), Offer(3.0, 30, 1), 1000)
    assert accepts(SellerType(3, 0, 0, 0.07), Offer(3.0, 7, 1), 1000)
    assert not accepts(SellerType(3, 0, 0, 0.071), Offer(3.0, 7, 1), 1000)


def test_no_price_buys_more_than_the_cap():
    assert accepts(SellerType(LN10, 0, 0, 0), Offer(LN10, 0, 1), 10)
    assert not accepts(SellerType(2.3, 0, 0, 0), Offer(LN10, 10**14, 1), 10)
    assert not accepts(SellerType(0.1, 0, 0, 0), Offer(0.5, 10**14, 1), 10)


def test_expected_sellers_stand_for_the_most():
    seller = SellerType(1, 0, 1, 0)
    assert not accepts(seller, Offer(1.0, 100, 8), 1000)
    assert accepts(seller, Offer(1.0, 100, 8, expected_sellers=1.5), 1000)
    assert accepts(seller, Offer(1.0, 0, 8, expected_sellers=0), 1000)
