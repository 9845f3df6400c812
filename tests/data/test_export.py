import csv
from datetime import UTC, datetime

import numpy as np
import pyarrow.parquet as pq
import pytest

from peer.base.errors import InputError
from peer.data.export import write_table
from peer.data.series import read_series
from peer.data.source import Source

TIMES = np.array(["2024-01-01T00", "2024-01-01T01"], "M8[us]")


def test_csv_goes_to_standard_output(capsys):
    small = np.array([0.1, np.nan], np.float32)
    write_table({"time": TIMES, "a": small, "b": [-3, None], "c": ["x,y", "-1.50"]}, None)
    assert capsys.readouterr().out.splitlines() == [
        "time,a,b,c",
        '2024-01-01T00:00:00Z,0.1,-3,"x,y"',
        "2024-01-01T01:00:00Z,,,-1.50",
    ]


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "\r=1"])
def test_a_formula_stays_text(tmp_path, text):
    write_table({text: [text], "b": np.array([text])}, tmp_path / "t.csv")
    with (tmp_path / "t.csv").open(newline="") as file:
        (header, _), cells = csv.reader(file)
    assert all(cell.startswith("'") and cell.endswith(text.strip()) for cell in (header, *cells))


def test_text_cannot_start_a_cell_of_its_own_or_steer_a_terminal(capsys):
    write_table({"a": ["x;=1", "\x1b[2J"]}, None)
    assert capsys.readouterr().out == "a\nx;'=1\n\ufffd[2J\n"


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_a_series_comes_back_exactly(tmp_path, name):
    times, values = TIMES + np.array([0, 7], "m8[us]"), np.array([-1 / 3, np.nan])
    write_table({"time": times, "a": values}, tmp_path / name)
    series = read_series(Source(data=tmp_path / name), ["a"])
    np.testing.assert_array_equal(series.times, times.astype(np.int64))
    np.testing.assert_array_equal(series.values[:, 0], values)


def test_parquet_keeps_text_as_it_is_and_times_in_utc(tmp_path):
    write_table({"time": TIMES[:1], "a": ["=1"]}, tmp_path / "t.parquet")
    expected = {"time": datetime(2024, 1, 1, tzinfo=UTC), "a": "=1"}
    assert pq.read_table(tmp_path / "t.parquet").to_pylist() == [expected]


def test_a_failed_write_leaves_the_old_file_alone(tmp_path):
    class Interrupting:
        def __str__(self):
            raise KeyboardInterrupt

    path = tmp_path / "t.csv"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_table({"a": [1, Interrupting()]}, path)
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]


@pytest.mark.parametrize(("name", "cause"), [("t.doc", ".csv or"), ("no/t.csv", "No such")])
def test_a_bad_path_is_explained(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        write_table({"a": [1]}, tmp_path / name)
