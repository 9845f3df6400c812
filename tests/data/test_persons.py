"""Finding whose each row is, whatever the column is called."""

import numpy as np
import pytest

from peer.base.errors import InputError
from peer.data.formats import open_table
from peer.data.persons import owner_columns
from peer.data.source import Source
from peer.home.settings import LearnerSettings
from peer.kinds.rows.space import Examples
from tests.row_markets import customers, publish, save_table

WHO = np.random.default_rng(0).permutation(np.repeat(range(100), 6))
ROWS = customers(600, 0).drop(columns="customer_id")  # which have nothing in common
VISITS = ROWS.iloc[WHO].assign(spend=ROWS.spend.to_numpy()).drop(columns="income")


def spelt(pattern):
    return [pattern.format(each) for each in WHO]


def read(folder, table, **more):
    data = save_table(folder, table)
    return Examples.read(LearnerSettings(data=data, label="default", **more))


@pytest.mark.parametrize(
    ("table", "name", "values"),
    [
        (ROWS, "customer", WHO),
        (ROWS, "account_no", WHO + 10**7),
        (ROWS, "CustomerNumber", spelt("c{}")),
        (ROWS, "Kunde", spelt("K-{:05}")),
        (ROWS, "login", spelt("n{}@example.org")),
        (VISITS, "who", spelt("Ann {}")),
    ],
)
def test_both_sides_find_a_column_of_persons(tmp_path, table, name, values):
    table = table.assign(**{name: values})
    own = read(tmp_path, table)
    assert (own.persons.column, len({*own.persons.hashes})) == (name, 100)
    assert own.space.names == [*table.columns.drop([name, "default"])]
    assert read(tmp_path, table, person="").persons is None
    with pytest.raises(InputError, match=f"up to 6 rows share one '{name}'"):
        publish(save_table(tmp_path, table), label="default")


def test_numbers_that_tell_persons_apart_stay_a_feature(tmp_path):
    own = read(tmp_path, VISITS.assign(pay=20_000 + 37 * WHO))
    assert own.persons.column == "pay"
    assert "pay" in own.space.names


@pytest.mark.parametrize(
    "columns",
    [
        {"Beruf": spelt("trade {}")},
        {"occupation": spelt("SOC{:04}")},
        {"PLZ": spelt("0{:04}"), "Ort": WHO // 3, "Land": WHO // 20},
        {"PostcodeArea": spelt("A{}"), "town": WHO // 3, "county": WHO // 9, "north": WHO < 50},
        {"opened": np.datetime64("2024-01-01") + WHO, "a": WHO % 7, "b": WHO % 5, "c": WHO % 3},
        {"account": WHO % 3},
    ],
)
def test_an_ordinary_category_is_no_person(tmp_path, columns):
    assert read(tmp_path, ROWS.assign(**columns)).persons is None


def test_an_unreadable_column_hides_no_person(tmp_path):
    path = tmp_path / "a.csv"
    path.write_bytes(b"note,x,customer\n" + b"ok,1,\n" * 200_000)
    with path.open("ab") as file:
        file.writelines(b"\xff,1,%d\n" % each for each in WHO)
    assert [*owner_columns(open_table(Source(data=path), ["x"]), ["x"])] == [2]
