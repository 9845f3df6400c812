from dataclasses import replace

import numpy as np
import pytest

from peer.base import limits
from peer.base.errors import InputError, StorageError
from peer.kinds.columns import wire
from peer.kinds.columns.stock import ColumnStock
from peer.ladder import LN10, LN60
from peer.protocol.envelope import RefusalError
from peer.protocol.scopes import Spans
from peer.v1 import market_pb2 as pb
from tests.column_market import HOUR, START, draft, series, stock
from tests.support import all_cells

NORMAL = np.random.default_rng(0).normal(size=200_000)
QUERY = pb.Query(columns={})


def sold(seller, rung, rows=None):
    book = wire.unpack_description(seller.describe()).codebooks()[rung]
    chunks = seller.chunks(rung, np.arange(rows or len(seller.keys)))
    parts = [wire.unpack_cells(chunk.columns.cells, book) for chunk in chunks]
    return book.decode(np.vstack([part.codes for part in parts]))


def test_a_gaussian_column_keeps_its_share_of_variance_in_bounded_chunks():
    seller = stock(series(50 + 3 * NORMAL), epsilon=4.1)
    for rung, least in ((LN10, 0.40), (LN60, 0.72)):
        kept = np.corrcoef(sold(seller, rung)[:, 0], NORMAL)[0, 1] ** 2
        assert kept >= least
        assert seller.description.codebooks()[rung].kept[0] == pytest.approx(kept, abs=0.04)
    sizes = [chunk.ByteSize() for chunk in seller.chunks(LN60, np.arange(len(NORMAL)))]
    assert len(sizes) == 2
    assert max(sizes) <= limits.MAX_CHUNK_BYTES


def test_only_new_times_are_drawn():
    values = NORMAL[:600].copy()
    values[5] = np.nan
    first = draft(series(values[:500])).draw()
    edited = series(-np.nan_to_num(values, nan=1))
    second = draft(edited, blocks=[first])
    assert second.new_records == 100 + 1  # the row that had no value was never drawn
    assert "499" in second.summary()["Already drawn"]
    blocks = [first, second.draw()]
    assert draft(edited, blocks=blocks).new_records == 0
    before, after = ColumnStock([first], LN10), ColumnStock(blocks, LN10)
    assert list(after.chunks(LN60, np.arange(499))) == list(before.chunks(LN60, np.arange(499)))
    assert after.measure(QUERY) == before.measure(QUERY)
    assert after.describe().column_listing.filled == [600]
    assert np.corrcoef(sold(after, 8.0)[500:, 0], -values[500:])[0, 1] > 0.5


def test_many_single_rows_make_one_chunk():
    blocks = [draft(series(NORMAL[:300])).draw()]
    for row in range(300, 400):
        blocks.append(draft(series([0.0], start=START + row * HOUR), blocks=blocks).draw())
    seller = ColumnStock(blocks, LN10)
    assert len(list(seller.chunks(1.0, np.arange(400)))) == 1
    assert len(sold(seller, 1.0, rows=350)) == 350


def test_skipped_times_are_not_drawn_and_withdrawn_ones_are_empty():
    first = draft(series(NORMAL[:300])).draw()
    later = draft(series(NORMAL[:400]), blocks=[first], not_before=START + 390 * HOUR)
    assert (later.new_records, later.skipped_records) == (10, 90)
    seller = ColumnStock([first], LN10, Spans((START, START + 200 * HOUR)))
    assert np.array_equal(np.isnan(sold(seller, 3.0)[:, 0]), np.arange(300) < 200)
    assert seller.describe().column_listing.filled == [100]
    assert first["codes"].max() < 16


@pytest.mark.parametrize("ends", [(-(2**63), 5_000), (500, 5_000), (500, 2**63 - 1)])
def test_a_withdrawn_range_releases_no_times(ends):
    start, end = (edge if abs(edge) > 10**6 else START + edge * HOUR for edge in ends)
    block, seen = draft(series(NORMAL[:1_000])).draw(), []
    for gap in (600, 900):  # two histories that differ only within the range
        times = block["times"] + 100 * HOUR * (np.arange(1_000) >= gap)
        times[-1] += 9_000 * HOUR
        seller = ColumnStock([{**block, "times": times}], LN10, Spans((start, end)))
        wire.unpack_description(seller.describe())
        seen.append(
            [seller.describe(), seller.measure(QUERY), *seller.chunks(3.0, np.arange(1_000))]
        )
        assert len(set(all_cells(seller, 3.0).times)) == 1_000
    assert seen[0] == seen[1]


def test_the_summary_says_what_epsilon_means():
    lines = draft(series(NORMAL[:35_000]), epsilon=4.1).summary()
    assert "one of 4 levels" in lines["At the cap, ε = ln 60"]
    assert "released 95% of the time" in lines["At the cap, ε = ln 60"]
    assert "one of 2 levels" in lines["At the preview, ε = ln 10"]


def test_refusals():
    with pytest.raises(InputError, match=r"has 99 values.*once it has 100"):
        draft(series(NORMAL[:99]))
    data = series(NORMAL[:300])
    first = draft(data, epsilon=1).draw()
    with pytest.raises(InputError, match="was drawn from"):
        draft(replace(data, names=("other",)), blocks=[first])
    with pytest.raises(StorageError, match="newer"):
        ColumnStock([{**first, "version": np.array(3)}], 1.0).describe()
    with pytest.raises(RefusalError, match="holds columns"):
        ColumnStock([first], 1.0).measure(pb.Query(rows={}))
    with pytest.raises(RefusalError, match="not for sale"):
        list(ColumnStock([first], 1.0).chunks(1.5, np.arange(300)))
