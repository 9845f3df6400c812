"""What only a long series meets: work in blocks of rows, and times that are sent as gaps."""

import numpy as np
import pytest

from peer.base import limits, rowwise, sorted_keys
from peer.base.errors import ProtocolError
from peer.data.series import Series
from peer.home.holdings import Delivery, Holding
from peer.kinds.columns import KIND, held, model, wire
from peer.valuation.columns.codes import Cells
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
    assert len(held.decoded(holding).signal.times) == HOURS == sum(d.rows for d in seller.ledger())


@pytest.mark.parametrize("seed", range(20))
def test_sorted_keys_agree_with_numpy(seed):
    rng = np.random.default_rng(seed)
    parts = [rng.integers(-9, 30, rng.integers(12)) for _ in range(rng.integers(1, 4))]
    before = [part.copy() for part in parts]
    known, others = sorted_keys.united(parts), np.unique(rng.integers(-20, 40, 15))
    assert np.array_equal(known, np.unique(np.concatenate(parts)))
    assert all(map(np.array_equal, parts, before))
    for keys in (*parts, known[1:4]):
        assert np.array_equal(known[sorted_keys.places(known, keys)], keys)
    assert np.array_equal(known[sorted_keys.shared(known, others)], np.intersect1d(known, others))


@pytest.mark.parametrize("wander", [0, 3_000_000])
def test_no_figure_depends_on_how_many_rows_are_worked_at_once(tmp_path, monkeypatch, wander):
    rng, rows = np.random.default_rng(1), 3_000
    x, feature = columns.wander(rng, rows), rng.normal(size=rows)
    own = np.column_stack([x + feature + rng.normal(size=rows), feature])
    sold = np.column_stack([x, x + rng.normal(size=rows)])
    own[rng.random(own.shape) < 0.03] = sold[rng.random(sold.shape) < 0.05] = np.nan
    kept = rng.random(rows) > 0.1
    times = EVEN[:rows] + rng.integers(wander + 1, size=rows)
    seller = columns.stock(Series(times[kept], sold[kept], ("x", "y"), HOUR))
    parts = {8.0: np.arange(1_500), 5.0: np.arange(1_000, kept.sum())}
    listing = columns.listing(seller)
    holding = Holding("", [Delivery(listing, e, [*seller.chunks(e, p)]) for e, p in parts.items()])

    def figures():
        buyer = columns.task(tmp_path, columns.series(own), lags=[0, 1], model="linear")
        measured = columns.measure(buyer, seller)
        checks = buyer.inspect(measured, columns.deliver(seller, 8.0))
        trained = buyer.train({"s": holding})
        trained.save(tmp_path)
        table = model.predict(tmp_path, buyer.problem.settings)
        return buyer.summary(), [
            buyer.review(measured, holding).score,
            *checks[-1].figures.values(),
            trained.loss.market,
            *trained.shapley([["s"]])[0],
            *table["forecast"],
        ]

    summary, whole = figures()
    monkeypatch.setattr(rowwise, "ROWS_AT_ONCE", 173)
    assert figures() == (summary, pytest.approx(whole, rel=1e-7))
