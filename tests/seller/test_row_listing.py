import subprocess
import sys

import numpy as np
import pytest

from peer.base import limits
from peer.base.errors import InputError, ProtocolError
from peer.kinds.rows import KIND
from peer.kinds.rows.draft import RowDraft
from peer.kinds.rows.stock import RowStock
from peer.kinds.rows.wire import from_chunks
from peer.protocol.arrays import pack, unpack
from peer.protocol.envelope import RefusalError
from peer.v1 import envelope_pb2, rows_pb2
from peer.v1 import market_pb2 as pb
from tests.row_markets import clusters, publish, save, seller_settings, slopes

WIDE = 200


def query(directions, space=""):
    return pb.Query(rows=rows_pb2.RowQuery(directions=pack(directions, np.float32), space=space))


def delivered(stock, rung):
    return from_chunks(list(stock.chunks(rung, [0])), stock.description, rung)


def draft(path, **terms):
    return RowDraft(seller_settings(path, **terms), 5.0)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    return publish(save(folder, *clusters(500, 0, dimension=WIDE), space="toy"))


def test_any_query_is_a_projection_of_the_preview_rung(stock):
    directions = np.random.default_rng(0).uniform(-1, 1, (7, WIDE))
    directions[1], directions[2] = directions[0], 1e-40
    answer, preview = stock.measure(query(directions)).rows, delivered(stock, 3.0)
    second = unpack(answer.second, np.float32, (7, 7), "")
    assert np.allclose(second, directions @ preview.second @ directions.T, atol=1e-5)
    offset = unpack(answer.offset, np.float32, (7,), "")
    assert np.allclose(offset, directions @ preview.offset, atol=1e-5)


@pytest.mark.parametrize(
    ("bad", "reason", "words"),
    [
        (query(np.eye(5)), envelope_pb2.REASON_MISMATCH, "200 features, not 5"),
        (query(np.eye(WIDE), "other"), envelope_pb2.REASON_MISMATCH, "'toy', not 'other'"),
        (pb.Query(), envelope_pb2.REASON_MISMATCH, "holds rows"),
        (query(np.zeros((limits.MAX_DIRECTIONS + 1, WIDE))), envelope_pb2.REASON_TOO_LARGE, "512"),
        (query(np.zeros((0, WIDE))), envelope_pb2.REASON_MALFORMED, "one or more"),
        (query(1e30 * np.eye(WIDE)), envelope_pb2.REASON_MALFORMED, "-1 to 1"),
    ],
)
def test_bad_queries_are_refused(stock, bad, reason, words):
    with pytest.raises(RefusalError, match=words) as refusal:
        stock.measure(bad)
    assert refusal.value.reason == reason


@pytest.mark.parametrize(("bad", "words"), [(np.full((1, WIDE), np.nan), "NaN"), ([1], "shape")])
def test_malformed_arrays_are_refused(stock, bad, words):
    with pytest.raises(ProtocolError, match=words):
        stock.measure(query(bad))


def test_bad_files_are_refused_before_any_draw(tmp_path):
    x, y = clusters(50, 0)
    with pytest.raises(InputError, match="no rows"):
        draft(save(tmp_path, x[:0], y[:0]))
    with pytest.raises(InputError, match="target_range"):
        draft(save(tmp_path, x, y), target_range=(0, 1))
    with pytest.raises(InputError, match="person"):
        draft(save(tmp_path, x, y), rows_per_person=2)
    x[41, 3] = np.inf
    with pytest.raises(InputError, match="row 42"):
        draft(save(tmp_path, x, y))


def test_a_listing_is_frozen_whole(tmp_path):
    path = save(tmp_path, *clusters(50, 0))
    block = draft(path, classes=[0, 1]).draw()
    path.unlink()
    assert KIND.draft(seller_settings(path), 5.0, [block]).new_records == 0
    first, again = (list(RowStock([block], 3.0).chunks(5.0, [0])) for _ in range(2))
    assert first == again


def test_class_counts_are_noised(stock):
    counts = delivered(stock, 5.0).totals[:-1] * 500
    assert not np.allclose(counts, np.bincount(clusters(500, 0, dimension=WIDE)[1]), atol=0.05)


def test_rows_without_labels_are_not_for_sale(tmp_path):
    assert not publish(save(tmp_path, clusters(50, 0)[0])).describe().for_sale


def test_a_declared_range_clips_the_target(tmp_path):
    x, y = slopes(20_000, 0)
    y[::2] = 1e9
    moments = delivered(publish(save(tmp_path, x, y), target_range=(400, 600)), 5.0)
    assert moments.frame.target_range == (400, 600)
    assert 500 + 100 * moments.totals[0] == pytest.approx(np.minimum(y, 600).mean(), abs=0.5)


@pytest.mark.parametrize("dimension", [5, 6])
def test_fingerprints_follow_the_rows_not_their_order(tmp_path, dimension):
    x, y = clusters(300, 0, dimension=dimension)
    whole, part = (
        draft(save(tmp_path, x[r], y[r]), classes=[0]) for r in (slice(None), slice(200, 9, -1))
    )
    assert len(set(whole.fingerprints())) == 300
    assert set(part.fingerprints()) < set(whole.fingerprints())


def test_persons_count_equally_and_only_their_number_is_public(tmp_path):
    x, _ = clusters(12_000, 0)
    persons = np.maximum(np.arange(12_000), 5_000)
    path = save(tmp_path, x, (persons == 5_000).astype(int), patient=persons)
    terms = {"person": "patient", "rows_per_person": 3}
    assert "for each person" in draft(path, **terms).summary()["Privacy"]
    stock = publish(path, **terms)
    assert stock.describe().rows == 7_000
    moments = delivered(stock, 5.0)
    assert np.allclose(moments.totals, [1, 0, 0], atol=6 * moments.noise.totals + 1 / 7_000)


def test_serving_needs_neither_scipy_nor_the_file_readers():
    code = (
        "import sys, peer.kinds.rows.stock; print({'scipy', 'sklearn', 'pyarrow'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
