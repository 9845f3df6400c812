import os
import socket

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from peer import Peer
from peer.base import limits
from peer.base.errors import InputError, UnreachableError
from peer.kinds.rows import indexing
from peer.kinds.rows.draft import RowDraft
from peer.kinds.rows.stock import RowStock
from peer.privacy.frame import estimate_frame
from peer.privacy.sums import slots_filled, sum_rows
from tests.row_markets import clusters, seller_settings

ENDS = (0, 90, 90, 200, 330)  # one shard is empty
NAMES = np.array(["ant", "bee", "cat", "dog"])


@pytest.fixture(scope="module")
def cluster():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_port": 0}
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        **options,
    ) as running:
        yield running


@pytest.fixture(params=["here", "dask"])
def where(request):
    if request.param == "here":
        return {}
    return {"scheduler": request.getfixturevalue("cluster").scheduler_address}


def rows():
    """Sorted by class, so that no shard has every class. Persons cross the shards."""
    x, y = clusters(ENDS[-1], 0)
    order = np.argsort(-y)
    return x[order], y[order], np.arange(ENDS[-1]) % 100


def write(path, x, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    vectors = pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1])
    pyarrow.parquet.write_table(pa.table({"vector": vectors, **columns}), path)


def shards(folder, x, **columns):
    for number, part in enumerate(map(slice, ENDS, ENDS[1:])):
        # Writers differ in the order of their columns.
        names = sorted(columns, reverse=number % 2)
        own = {name: columns[name][part] for name in names}
        write(folder / "shards" / f"part-{number}.parquet", x[part], **own)
    (folder / "shards" / "_SUCCESS").touch()
    return folder / "shards"


def draft(path, **terms):
    return RowDraft(seller_settings(path, kind="rows", **terms), 5.0)


def assert_equal(sums, expected):
    for part, value in vars(expected).items():
        np.testing.assert_array_equal(getattr(sums, part), value)


def test_shards_sum_to_the_very_same_integers(tmp_path, where):
    x, y, _ = rows()
    folder = shards(tmp_path, x, kind=NAMES[y], id=np.arange(len(x)))
    sharded = draft(folder, label="kind", classes=list(NAMES), **where)
    frame, sums = sharded.index()
    assert_equal(sums, sum_rows(frame, x, y, len(NAMES) + 1))
    assert RowStock([sharded.draw()], 3.0).description.classes == (*NAMES, "")
    np.savez(tmp_path / "whole.npz", X=x, y=y)
    whole = draft(tmp_path / "whole.npz", classes=[0])
    np.testing.assert_array_equal(sharded.fingerprints(), whole.fingerprints())
    assert "4 Parquet shards" in sharded.summary()["File"]


def test_a_person_is_bounded_across_shards(tmp_path, where):
    x, y, persons = rows()
    folder = shards(tmp_path, x, amount=1.5 * y, who=persons)
    sharded = draft(folder, target="amount", person="who", rows_per_person=2, **where)
    frame, sums = sharded.index()
    assert (sharded.new_records, sums.rows) == (100, 200)
    counted = np.repeat(np.arange(len(x)), slots_filled(persons, 2))
    assert_equal(sums, sum_rows(frame, x[counted], 1.5 * y[counted], 0))


@pytest.mark.parametrize(
    ("defect", "message"),
    [
        ("nan", r"part-2.parquet: row 11: feature 1 is empty or not a finite"),
        ("zeros", r"part-2.parquet: row 11 is all zeros"),
        ("no label", r"shards: part-2.parquet row 11 has no label"),
        ("slip", r"shards: part-2.parquet row 11: label 'Ant' is spelt 'ant'"),
        ("narrow", r"z.parquet: its rows have 5 features, and those of part-0.parquet have 24"),
        ("other column", r"z.parquet: it has the column 'extra', unlike part-0.parquet"),
        ("damaged", r"z.parquet: it is damaged"),
    ],
)
def test_a_bad_row_or_shard_is_named(tmp_path, where, defect, message):
    x, y, _ = rows()
    labels, other = NAMES[y], tmp_path / "shards" / "z" / "z.parquet"
    x[100] = {"nan": np.nan, "zeros": 0}.get(defect, x[100])
    labels[100] = {"no label": "", "slip": "Ant"}.get(defect, labels[100])
    folder = shards(tmp_path, x, kind=labels)
    extra = {"extra": y[:9]} if defect == "other column" else {}
    write(other, x[:9, : 5 if defect == "narrow" else None], kind=labels[:9], **extra)
    if defect == "damaged":
        other.write_bytes(b"PAR1")
    with pytest.raises(InputError, match=message):
        draft(folder, label="kind", **where)


def test_a_shard_that_changes_after_its_check_is_refused(tmp_path, where):
    x, y, _ = rows()
    checked = draft(folder := shards(tmp_path, x, kind=y), label="kind", classes=[0], **where)
    os.utime(folder / "part-3.parquet", (0, 0))
    with pytest.raises(InputError, match=r"part-3.parquet: it changed"):
        checked.draw()


def test_a_folder_is_published_once_under_any_name(tmp_path, where):
    x, y, _ = rows()
    write(tmp_path / "some.parquet", x[150:250], kind=y[150:250])
    with Peer.init(tmp_path / "home", name="shop") as seller:
        terms = {"label": "kind", "classes": [0, 1, 2, 3], "epsilon": 2}
        assert seller.publish(data=shards(tmp_path, x, kind=y), **terms, **where).new_records == 330
        with pytest.raises(InputError, match="already drawn for the listing shards"):
            seller.publish(data=tmp_path / "some.parquet", **terms)


def test_a_folder_without_shards_is_refused(tmp_path):
    (tmp_path / "rows.csv").touch()
    with pytest.raises(InputError, match=r"holds no .parquet file"):
        draft(tmp_path)


def test_a_scheduler_needs_a_folder(tmp_path):
    np.save(tmp_path / "rows.npy", rows()[0])
    with pytest.raises(InputError, match="`scheduler` is for a folder"):
        draft(tmp_path / "rows.npy", scheduler="tcp://unused")


def test_the_workers_read_and_the_seller_adds_the_noise(tmp_path, cluster, monkeypatch):
    x, y, _ = rows()
    checked = draft(
        shards(tmp_path, x, kind=y), label="kind", classes=[0], scheduler=cluster.scheduler_address
    )
    monkeypatch.setattr("peer.data.rows.reading", None)  # so that this process cannot read
    with cluster.get_client() as client:
        assert int(checked.draw()["rows"]) == len(x)
        done = client.run(lambda dask_worker: dask_worker.state.executed_count)
        drew = client.run(lambda: "peer.privacy.moments" in __import__("sys").modules)
    assert len(done) == 2
    assert all(done.values())
    assert not any(drew.values())


def test_a_worker_with_another_version_is_refused(tmp_path, cluster, monkeypatch):
    here = os.getpid()
    monkeypatch.setattr(indexing, "version", lambda _name: "1" if os.getpid() == here else "2")
    with pytest.raises(InputError, match="has peermarket 2; install 1"):
        draft(shards(tmp_path, rows()[0]), scheduler=cluster.scheduler_address)


def test_a_scheduler_that_does_not_answer_is_named(tmp_path, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(limits, "TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(UnreachableError, match=f"no Dask scheduler answers at {address}"):
            draft(shards(tmp_path, rows()[0]), scheduler=address)


def test_threads_give_the_sums_of_one_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(indexing, "BLOCK_ROWS", 7)
    monkeypatch.setattr(indexing, "_SCAN_VALUES", 100)
    x, y, _ = rows()
    np.savez(tmp_path / "rows.npz", X=x, y=y)
    file = indexing.open_listing(seller_settings(tmp_path / "rows.npz"))
    picked, frame = np.array([0, 3, 4, 329]), estimate_frame(x)
    np.testing.assert_array_equal(indexing.scan(file, picked, None)[1], x[picked])
    assert_equal(indexing.sum_all(file, frame, y, 4, None, None), sum_rows(frame, x, y, 4))


def test_one_changed_bit_in_an_archive_is_found(tmp_path):
    np.savez(path := tmp_path / "rows.npz", X=rows()[0])
    content = bytearray(path.read_bytes())
    content[content.index(rows()[0][200].tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"damaged.*CRC"):
        draft(path)
