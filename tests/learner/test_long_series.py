"""What only a long series meets: times that are sent as gaps."""

import numpy as np
import pytest

from peer.base import limits
from peer.base.errors import ProtocolError
from peer.home.holdings import Delivery
from peer.kinds.columns import KIND, held, wire
from peer.kinds.columns.codes import Cells
from tests import column_market as columns
from tests.column_market import HOUR, START
from tests.support import HOURS

RNG = np.random.default_rng(0)
EVEN = START + HOUR * np.arange(5_000)
SELLER = columns.stock(columns.series(RNG.normal(size=300)))
# Times, and the most bytes that a row of one column may then take.
SHAPES = {
    "even": (EVEN, 1.02),
    "a twentieth missing": (EVEN[RNG.random(len(EVEN)) > 0.05], 1.25),
    "half missing": (EVEN[RNG.random(len(EVEN)) > 0.5], 2.5),
    "a wandering clock": (EVEN + 1_000 * RNG.integers(2_000, size=len(EVEN)), 6.1),
    "months": (np.arange("1800", "2200", dtype="M8[M]").astype("M8[us]").astype(np.int64), 2.8),
    "scattered over the ages": (np.sort(RNG.integers(wire.YEAR_1, wire.YEAR_10000, 50)), 9.6),
    "falling": (EVEN[::-1], 9.01),
    "one row": (EVEN[:1], 30),
}


@pytest.mark.parametrize(("times", "most"), SHAPES.values(), ids=SHAPES)
def test_shortened_times_are_exact_and_never_longer(times, most):
    codes = (times[:, None] // HOUR % 2).astype(np.uint8)
    message = wire.pack_cells(Cells(times, codes))
    plain = message.ByteSize()
    wire.shorten(message)
    assert message.ByteSize() <= min(plain, most * len(times))
    found = wire.unpack_cells(message, SELLER.description.codebooks()[1.0], is_delivery=True)
    assert np.array_equal(found.times, times)
    assert np.array_equal(found.codes, codes)


def test_a_preview_or_a_stream_cannot_be_short():
    (chunk,) = map(KIND.shortened, SELLER.chunks(1.0, np.arange(300)))
    with pytest.raises(ProtocolError, match="only a delivery"):
        wire.unpack_cells(chunk.columns.cells, SELLER.description.codebooks()[1.0])


def test_a_delivery_is_counted_before_it_is_expanded():
    (chunk,) = map(KIND.shortened, SELLER.chunks(1.0, np.arange(300)))
    chunks = [chunk] * (limits.MAX_SERIES_ROWS // 300 + 1)
    with pytest.raises(ProtocolError, match="more than 20,000,000 rows"):
        held.cells(Delivery(SELLER.describe(), 1.0, chunks))


def test_a_purchase_is_sent_and_kept_with_no_time_for_each_row(market):
    seller = market.seller("farm")
    market.buy(epsilon=4.1, model="linear")
    holdings = market.learner.home.holdings
    holding = holdings.of(*holdings.listed()[0])
    sent = [chunk.columns.cells for each in holding.deliveries for chunk in each.chunks]
    assert not any(cells.HasField("times") for cells in sent)
    assert (
        len(held.Bought.of(holding).signal.times) == HOURS == sum(d.rows for d in seller.ledger())
    )
