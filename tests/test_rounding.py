"""Which way money rounds: never past a budget, and never under a price."""

import pytest

from peer.base import money
from peer.protocol.states import price_for
from peer.v1 import market_pb2 as pb


@pytest.mark.parametrize(("major", "minor"), [(0.29, 29), (0.019, 1), (99.999, 9_999), (7, 700)])
def test_an_amount_rounds_down_from_the_decimal_as_written(major, minor):
    assert money.to_minor(major) == minor


def test_a_live_price_is_pro_rata_and_rounds_up():
    offer = pb.PriceOffer(price=100, rows=3, live={"after": 0, "through": 3})
    assert [price_for(pb.Contract(offer=offer), ticks) for ticks in range(4)] == [0, 34, 67, 100]
