import os

import numpy as np
import pandas as pd
import polars as pl
import pytest

from peer.base.errors import InputError
from peer.data import frames
from peer.data.keyed import read_keyed
from peer.data.rows import open_rows
from peer.data.series import read_series
from peer.data.source import Source

TIMES = np.datetime64("2024-01-01T00", "h") + np.arange(3)
COLUMNS = {"time": TIMES.astype("M8[us]"), "v": [1.5, None, 3.0], "sky": ["sun", "rain", None]}
PANDAS = pd.DataFrame(COLUMNS)
FORMS = {
    "pandas": PANDAS,
    "pandas-index": PANDAS.set_index("time").rename_axis(None).tz_localize("UTC"),
    "pandas-types": PANDAS.astype({"v": "Float32", "sky": "category"}),
    "polars": pl.DataFrame(COLUMNS),
    "polars-categories": pl.DataFrame(COLUMNS).cast({"sky": pl.Categorical}),
    "dict": {**COLUMNS, "time": TIMES},
}


@pytest.mark.parametrize("frame", FORMS.values(), ids=FORMS)
def test_a_frame_reads_as_its_file_would(tmp_path, frame):
    source = Source(data=frames.keep(frame, tmp_path))
    series = read_series(source, ["v", "sky"], text=["sky"])
    assert series.times.tolist() == TIMES.astype("M8[us]").astype(np.int64).tolist()
    np.testing.assert_array_equal(series.values, [[1.5, 1], [np.nan, 0], [3, np.nan]])


@pytest.mark.parametrize("data", [PANDAS, np.eye(3)], ids=["frame", "array"])
def test_the_same_data_has_one_private_file(tmp_path, data):
    folder = tmp_path / "frames"
    path = frames.keep(data, folder)
    assert frames.keep(data.copy(), folder) == path
    assert [*folder.iterdir()] == [path]
    assert (folder.stat().st_mode | path.stat().st_mode) & 0o077 == 0
    assert frames.keep(data[:2], folder) != path
    assert frames.keep(str(path), tmp_path / "unused") == path


def test_only_old_copies_that_nothing_names_are_pruned(tmp_path):
    named, unnamed, recent = (frames.keep(PANDAS[:rows], tmp_path) for rows in (1, 2, 3))
    for path in (named, unnamed):
        os.utime(path, (0, 0))
    frames.prune(tmp_path, [named])
    assert {*tmp_path.iterdir()} == {named, recent}


def test_borrowed_data_leaves_nothing_behind(tmp_path):
    with frames.borrowed(PANDAS["v"], tmp_path) as path:
        assert path.is_file()
    assert not [*tmp_path.iterdir()]


def test_an_index_that_counts_still_gives_its_ids(tmp_path):
    frame = pd.DataFrame({"v": [1, 2]}, pd.RangeIndex(7, 9, name="customer"))
    source = Source(data=frames.keep(frame, tmp_path), id="customer")
    assert read_keyed(source, ["v"]).ids.tolist() == [7, 8]


@pytest.mark.parametrize("pack", [lambda x, y: (x, y), lambda x, y: {"X": x, "y": y}])
def test_a_matrix_and_its_labels_are_rows(tmp_path, pack):
    x, y = np.random.default_rng(0).random((4, 3), np.float32), pd.Series(list("abab"))
    rows = open_rows(Source(data=frames.keep(pack(x, y), tmp_path)))
    np.testing.assert_array_equal(rows.load()[0], x)
    assert [rows.classes[at] for at in rows.y] == list("abab")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "own name"),
        ({"a": [1], "b": [1, 2]}, "cannot be read"),
        (pl.DataFrame(COLUMNS).lazy(), "LazyFrame; give a path, a DataFrame"),
        ([[1], [1, 2]], "not a matrix"),
        (7, "int; give"),
    ],
)
def test_what_is_no_table_is_refused(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        frames.keep(data, tmp_path)
