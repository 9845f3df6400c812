import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from peer.base.errors import InputError
from peer.data import delimited
from peer.data.rows import open_rows
from peer.data.source import Source

X = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
Y = np.array([10, 2, 3, 2] * 5)
FEATURES = dict(zip("abc", X.T, strict=True))


@pytest.fixture
def save(tmp_path):
    def save(name, columns, **settings):
        path = tmp_path / name
        if path.suffix == ".npz":
            (np.savez_compressed if "packed" in name else np.savez)(path, **columns)
        elif path.suffix == ".npy":
            np.save(path, columns["X"])
        elif path.suffix == ".parquet":
            pq.write_table(pa.table(columns), path, row_group_size=7)
        else:
            rows = [columns, *zip(*columns.values(), strict=True)]
            path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows), "utf-8")
        return Source(data=path, **settings)

    return save


def changed(values, at, value):
    values = values.copy()
    values[at] = value
    return values


LABEL = {"label": "kind"}
SAME = {
    "npz": ("r.npz", {"X": X, "y": Y, "split": Y}, {}),
    "packed": ("packed.npz", {"X": X.astype(">f8"), "y": Y[:, None]}, {}),
    "by-column": ("packed.npz", {"X": np.asfortranarray(X), "y": Y.astype(str)}, {}),
    "float-labels": ("r.npz", {"x": X, "kind": Y.astype(float)}, LABEL),
    "wide": ("r.parquet", {**FEATURES, "kind": Y * 1.0, "__index_level_0__": Y}, LABEL),
    "lists": ("r.parquet", {"age": Y, "embedding": list(X), "kind": Y}, LABEL),
    "csv": ("r.csv", {"Kind": Y, **FEATURES}, LABEL),
    "spellings": ("r.csv", {**FEATURES, "kind": ["10", "2.0", '"3"', " 2"] * 5}, LABEL),
    "ids": ("r.csv", {"": range(20), "patientId": Y, **FEATURES, "kind": Y}, LABEL),
    "names": ("r.csv", {"file": [f"p{n}.png" for n in range(20)], **FEATURES, "kind": Y}, LABEL),
    "numbered": ("r.csv", {"f10": X[:, 2], "f1": X[:, 0], "f2": X[:, 1], "kind": Y}, LABEL),
    "pandas": ("r.csv", {"0": X[:, 0], "1": X[:, 1], "2": X[:, 2], "kind": Y}, {"label": 4}),
    "ignore": ("r.csv", {"n": range(20), **FEATURES, "kind": Y}, LABEL | {"ignore": ["n"]}),
    "vector": ("r.csv", {"kind": Y, "n": Y, **FEATURES}, LABEL | {"vector": ["a", "b", 5]}),
}


@pytest.mark.parametrize(("name", "columns", "settings"), SAME.values(), ids=SAME)
def test_every_form_gives_the_same_rows_on_every_pass(save, monkeypatch, name, columns, settings):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 512)
    file = open_rows(save(name, columns, **settings))
    assert (file.rows, file.dimension, file.classes) == (20, 3, ("2", "3", "10"))
    assert not file.has_target
    assert file.space == ("columns a, b, c (ea7fb08b7a2d)" if "a" in columns else None)
    batches = list(file.batches(6))
    assert max(len(vectors) for vectors, _ in batches) == 6
    for vectors, labels in (file.load(), map(np.concatenate, zip(*batches, strict=True))):
        np.testing.assert_array_equal(vectors, X, strict=True)
        np.testing.assert_array_equal(labels, [2, 0, 1, 0] * 5, strict=True)
    assert file.summary()["Rows a class"] == "5 to 10"


@pytest.mark.parametrize(
    ("name", "columns", "target"),
    [
        ("r.npz", {"X": X, "y": Y * 1.0}, None),
        ("r.npz", {"X": X, "y": Y}, "y"),
        ("r.csv", {**FEATURES, "price": Y}, "price"),
    ],
)
def test_a_numeric_target(save, name, columns, target):
    file = open_rows(save(name, columns), target)
    assert (file.has_target, file.classes, file.dimension) == (True, None, 3)
    np.testing.assert_array_equal(file.load()[1], Y * 1.0, strict=True)


@pytest.mark.parametrize(
    ("name", "columns"),
    [("r.npy", {"X": X}), ("r.npy", {"X": np.asfortranarray(X)}), ("r.csv", FEATURES)],
)
def test_no_labels(save, name, columns):
    file = open_rows(save(name, columns, space="mine"))
    assert (file.has_target, file.classes, file.space) == (False, None, "mine")
    np.testing.assert_array_equal(np.concatenate([rows for rows, _ in file.batches(7)]), X)
    assert file.load()[1] is None


@pytest.mark.parametrize(("name", "total"), [("Total", 0), ("", Y.sum())])
def test_a_closing_total_is_no_row(save, monkeypatch, name, total):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 512)
    totalled = {f"x{n}": [*x, x.sum()] for n, x in enumerate(X.T)} | {"y": [*Y, total]}
    file = open_rows(save("r.csv", {"id": [*range(20), name], **totalled}), "y")
    np.testing.assert_equal(file.load(), (X, Y))
    assert file.summary()["Closing rows"].startswith("1 left out")


def test_a_file_with_no_header_keeps_its_first_row(tmp_path):
    np.savetxt(tmp_path / "r.csv", np.c_[X, Y], delimiter=",")
    file = open_rows(Source(data=tmp_path / "r.csv", label=4))
    assert file.classes == ("2", "3", "10")
    np.testing.assert_array_equal(file.load()[0], X)


@pytest.mark.parametrize(("name", "columns"), [("r.npz", {"X": X}), ("r.csv", FEATURES)])
def test_persons_are_numbered_and_are_no_feature(save, name, columns):
    file = open_rows(save(name, columns | {"who": ["b", "a"] * 10}), person="who")
    assert (file.dimension, file.persons.tolist()) == (3, [1, 0] * 10)


def test_the_space_is_the_files_own(save):
    assert open_rows(save("r.npz", {"X": X, "space": "one"})).space == "one"


PETS = np.array(["cat", "dog"] * 10)
REFUSED = {
    "no-rows": ("r.npz", {"X": X[:0], "y": Y[:0]}, {}, "no rows"),
    "no-table-rows": ("r.parquet", {"a": X[:0, 0]}, {}, "no rows"),
    "nan": ("r.npz", {"X": changed(X, (12, 1), np.nan)}, {}, r"row 13 \(index 12\): feature 2"),
    "overflow": ("r.npy", {"X": changed(X.astype(float), 3, 1e60)}, {}, "row 4 .*finite"),
    "zeros": ("r.npy", {"X": changed(X, 19, 0)}, {}, "row 20 .*all zeros"),
    "images": ("r.npy", {"X": np.ones((4, 8, 8))}, {}, r"shape \(4, 8, 8\)"),
    "too-wide": ("r.npy", {"X": np.ones((2, 5_000))}, {}, "5,000 features"),
    "pickle": ("r.npz", {"X": X, "y": PETS.astype(object)}, {}, "pickled.*astype"),
    "other-names": ("r.npz", {"rows": X, "y": Y}, {}, "no array 'X', only 'rows', 'y'"),
    "few-labels": ("r.npz", {"X": X, "y": Y[1:]}, {}, "each of the 20 rows"),
    "no-target": ("r.npz", {"X": X, "y": changed(Y * 1.0, 5, np.nan)}, {}, "row 6 .*target"),
    "space": ("r.npz", {"X": X, "space": "one"}, {"space": "two"}, "'one', not 'two'"),
    "no-label": ("r.csv", {**FEATURES, "kind": changed(PETS, 4, "")}, LABEL, "line 6 has no label"),
    "null-label": ("r.parquet", {**FEATURES, "kind": [*Y[1:], None]}, LABEL, "row 20 has no"),
    "slip": ("r.csv", {**FEATURES, "kind": changed(PETS, 0, "CAT")}, LABEL, "line 2.*'CAT'.*'cat'"),
    "empty-row": ("r.csv", {"a": ["1", "", "2"], "kind": PETS[:3]}, LABEL, "line 3: feature 1"),
    "uneven": ("r.parquet", {"v": [*X[:9], X[9, :2]]}, {}, "row 10.*3 features"),
    "two-lists": ("r.parquet", {"v": list(X), "w": list(X)}, {}, "`vector` to one of 'v', 'w'"),
    "counter": ("r.csv", {"n": range(20), **FEATURES}, {}, "'n' looks like an id"),
    "shuffled-ids": ("r.csv", {**FEATURES, "n": np.arange(20) * 37 % 101}, {}, "'n' looks like"),
    "unnamed-label": ("r.csv", {**FEATURES, "label": Y}, {}, "'label' holds labels"),
    "unnamed-text": ("r.csv", {**FEATURES, "pet": PETS}, {}, "'pet' holds labels"),
}


@pytest.mark.parametrize(("name", "columns", "settings", "message"), REFUSED.values(), ids=REFUSED)
def test_bad_rows_are_named(save, name, columns, settings, message):
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        list(open_rows(save(name, columns, **settings)).batches(8))


def test_tiny_and_huge_rows_are_sound(save):
    rows = np.array([[1e-30, 0], [1e30, 1e30]], np.float32)
    np.testing.assert_array_equal(open_rows(save("r.npy", {"X": rows})).load()[0], rows)


@pytest.mark.parametrize("name", ["r.npy", "r.npz", "packed.npz"])
def test_a_file_cut_short_is_refused(save, name):
    source = save(name, {"X": X})
    whole = source.data.read_bytes()
    for length in range(0, len(whole), 23):
        source.data.write_bytes(whole[:length])
        with pytest.raises(InputError, match="damaged"):
            open_rows(source).load()


def test_a_file_that_changes_between_passes_is_refused(save):
    file = open_rows(save("r.npz", {"X": X, "y": Y}))
    save("r.npz", {"X": X[1:], "y": Y[1:]})
    with pytest.raises(InputError, match="changed while"):
        file.load()


@pytest.mark.parametrize("name", ["r.npy", "packed.npz"])
def test_memory_follows_the_batch_and_not_the_file(save, name):
    rows = np.ones((40_000, 128), np.float32)
    source = save(name, {"X": rows})
    tracemalloc.start()
    count = sum(len(batch) for batch, _ in open_rows(source).batches(500))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == len(rows)
    assert peak < rows.nbytes / 5


def test_named_features_in_another_order_are_another_space(save):
    backwards = dict(reversed(FEATURES.items()))
    space = open_rows(save("first.csv", FEATURES)).space
    assert open_rows(save("second.csv", backwards)).space != space
    assert open_rows(save("second.csv", backwards, vector=["A", "b", "c"])).space == space
    assert open_rows(save("numbered.csv", {"f1": X[:, 0], "f2": X[:, 1]})).space is None


def test_a_frames_index_is_no_feature(tmp_path):
    import pandas as pd

    rows = np.random.default_rng(0).normal(size=(20, 3))
    frame = pd.DataFrame(rows, columns=["a", "b", "depth"]).set_index("depth").assign(label="x")
    frame.iloc[10:, -1] = "y"
    frame.to_parquet(tmp_path / "rows.parquet")
    read = open_rows(Source(data=tmp_path / "rows.parquet", label="label"))
    np.testing.assert_allclose(read.load()[0], rows[:, :2], rtol=1e-6)
