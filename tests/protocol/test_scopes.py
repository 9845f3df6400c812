import random

import numpy as np
import pytest

from peer.base import limits
from peer.base.errors import ProtocolError
from peer.ladder import LADDER
from peer.protocol.scopes import HELD_AT, Count, Scope, Spans
from peer.v1 import market_pb2 as pb

KEYS = np.arange(-2, 42)


def members(spans):
    assert list(spans.edges) == sorted(set(spans.edges))
    assert spans.hold(KEYS).tolist() == [key in spans for key in KEYS.tolist()]
    return {key for start, end in spans for key in range(start, end)}


def test_spans_are_sets_of_keys():
    rng = random.Random(0)
    for _ in range(300):
        ranges = [
            [(rng.randrange(40), rng.randrange(40)) for _ in range(rng.randrange(6))]
            for _ in range(2)
        ]
        a, b = map(Spans.of, ranges)
        x, y = ({key for start, end in each for key in range(start, end)} for each in ranges)
        assert [members(each) for each in (a, a | b, a & b, a - b)] == [x, x | y, x & y, x - y]
        assert bool(a) == bool(x)


def test_too_many_ranges_close_their_narrowest_gaps():
    assert Spans((0, 1, 5, 6, 7, 8, 20, 21)).fitted(3).edges == (0, 1, 5, 8, 20, 21)


@pytest.mark.parametrize("edges", [[1], [2, 1], [1, 1], range(2 * limits.MAX_SPANS + 2)])
def test_ranges_that_do_not_rise_or_are_too_many_are_refused(edges):
    with pytest.raises(ProtocolError):
        Spans.from_wire(list(edges))


def test_only_each_records_rise_is_new():
    levels = np.random.default_rng(0).integers(len(HELD_AT), size=500).astype(np.uint8)
    count = Count.of(levels, each=3)
    for rung in LADDER:
        rises = [max(rung - HELD_AT[level], 0) for level in levels]
        assert count.new(rung) == pytest.approx(3 * sum(rises))


def test_a_record_is_held_if_either_count_says_so():
    theirs, ours = (Count.of(np.array(each, np.uint8)) for each in ([0, 0, 2, 5], [3, 3, 3]))
    assert theirs.at_least(ours) == Count.of(np.array([0, 3, 3, 5], np.uint8))
    assert Count.unheld(2).at_least(ours) == Count.of(np.array([3, 3], np.uint8))


def test_a_live_deal_holds_the_rows_that_it_counted():
    offer = pb.PriceOffer(rows=10, live={"after": 100, "through": 200})
    counted = pb.Settlement(ticks=2, counted=[0, 111, 150, 151])
    assert Scope.paid_for(offer, counted).spans.edges == (101, 111, 150, 151)
    assert Scope.paid_for(offer, pb.Settlement(ticks=3)).spans.edges == (101, 131)
    assert not Scope.paid_for(offer, pb.Settlement()).spans
