import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from peer.base.errors import InputError
from peer.data.keyed import read_keyed
from peer.data.series import read_series
from peer.data.source import Source

PEOPLE = (
    "id,job,age,zip,bad\nA-1,nurse,30,1010,1\nb 2, cook ,,1020,0.0\n3,,41.5,1010,\n4,cook,NA,,1\n"
)


@pytest.fixture
def read(tmp_path):
    def read(content, columns=(), text=(), categories=None, **settings):
        (tmp_path / "a.csv").write_text(content)
        source = Source(data=tmp_path / "a.csv", id="id", **settings)
        return read_keyed(source, columns, text=text, categories=categories)

    return read


def ids(*cells):
    return "id,v\n" + "".join(f'"{cell}",1\n' for cell in cells)


def test_numbers_text_and_classes_with_gaps(read):
    names = ["job", "age", "zip", "bad"]
    table = read(PEOPLE, names, names[:3], label="bad", categorical=["zip"])
    assert table.keys == ["A-1", "b 2", "3", "4"]
    assert table.categories == {
        "job": ("cook", "nurse"),
        "zip": ("1010", "1020"),
        "bad": ("0", "1"),
    }
    gap = np.nan
    expected = [[1, 30, 0, 1], [0, gap, 1, 0], [gap, 41.5, 0, gap], [0, gap, gap, 1]]
    np.testing.assert_array_equal(table.values, expected)
    assert table.summary()["Column 'job'"].startswith("text with 2 categories")


def test_a_category_is_one_however_it_was_typed_but_a_label_is_checked(read):
    content = "id,v\n1,Light rain\n2,LIGHT  RAIN\n3,light rain.\n4,Aa\n5,AA\n"
    table = read(content, ["v"], ["v"])
    assert table.categories == {"v": ("AA", "Aa", "light rain")}
    assert table.values[:, 0].tolist() == [2, 2, 2, 1, 0]
    with pytest.raises(InputError, match="spell it one way"):
        read(content, ["v"], label="v")


def test_a_second_file_takes_the_categories_of_the_first(read):
    table = read("id,JOB\n1,Nurse\n2,pilot\n3,7\n", ["job"], categories={"job": ("7", "nurse")})
    np.testing.assert_array_equal(table.values[:, 0], [1, np.nan, 0])


def test_spoilt_numbers_do_not_pass_as_categories(read):
    with pytest.raises(InputError, match="is not a number"):
        read("id,v\n1,1\n2,2\n3,many\n", ["v"], ["v"])


def test_a_series_takes_text_only_where_it_is_allowed(tmp_path):
    source = Source(data=tmp_path / "a.csv")
    source.data.write_text("time,sky,open\n2024-01-02,rain,TRUE\n2024-01-01,sun,false\n")
    series = read_series(source, ["sky", "open"], text=["sky", "open"])
    assert series.values.tolist() == [[1, 0], [0, 1]]
    assert series.categories == {"sky": ("rain", "sun")}
    with pytest.raises(InputError, match="'rain' in column 'sky' is not a number"):
        read_series(source, ["sky"])


@pytest.mark.parametrize(
    "cell",
    [" 100000 ", "100000.0", "100000,00", "00100000", "'100000", "100,000", "100\xa0000", "1e+05"],
)
def test_ids_meet_however_a_spreadsheet_saved_them(read, cell):
    table = read(ids(cell, "x"))
    assert (table.keys, table.ids[0]) == (["100000", "x"], cell)


def test_ids_that_truly_differ_stay_apart(read):
    cells = ["ab", "AB", "12e3", "12000", "1.5", "1.50", "9007199254740993", "9007199254740992"]
    assert read(ids(*cells)).keys == cells


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["7", "8", "7.0"], "line 4: '7.0' in column 'id' repeats the id of line 2"),
        (["7", " ", "8"], "line 3.*is no id"),
        *(
            (["7", lost], "line 3.*lost digits")
            for lost in ("1.23457E+15", "1.23457E+09", "1.2E+06")
        ),
        (["ann@a.org", "Ann@A.org"], "line 3.*repeats the id of line 2"),
    ],
)
def test_a_bad_id_is_refused_by_name(read, cells, message):
    with pytest.raises(InputError, match=message):
        read(ids(*cells))


def test_a_workbook_keeps_a_long_id_only_as_text(tmp_path):
    def keys(*cells):
        book = openpyxl.Workbook()
        for cell in ("id", *cells):
            book.active.append([cell, "v" if cell == "id" else 1])
        book.save(tmp_path / "a.xlsx")
        return read_keyed(Source(data=tmp_path / "a.xlsx", id="id"), ["v"]).keys

    assert keys(10**15 - 1, "123456789012345678") == ["999999999999999", "123456789012345678"]
    for rounded in (123456789012345678, 4111111111111110):
        with pytest.raises(InputError, match=r"row 3.*lost digits"):
            keys(7, rounded)


def test_stored_numbers_meet_written_ones(tmp_path):
    source = Source(data=tmp_path / "a.parquet", id="id")
    pq.write_table(pa.table({"id": [1e15, 7.0]}), source.data)
    assert read_keyed(source, []).keys == ["1000000000000000", "7"]
    pq.write_table(pa.table({"id": [1e17, 7.0]}), source.data)
    with pytest.raises(InputError, match="lost digits"):
        read_keyed(source, [])


@pytest.mark.parametrize("odd", ["1,5", "1.5"])
def test_one_row_does_not_pick_the_decimal_mark_for_all(tmp_path, odd):
    def pay(*first):
        lines = (f"{at};{cell};{cell}\n" for at, cell in enumerate([*first, *["45,000"] * 30]))
        (tmp_path / "pay.csv").write_text("id;a;b\n" + "".join(lines))
        return read_keyed(Source(data=tmp_path / "pay.csv", id="id"), ["a", "b"]).values[-1, 0]

    with pytest.raises(InputError, match="set `decimal`"):
        pay(odd)
    assert pay(odd, odd) == (45 if odd == "1,5" else 45_000)


def test_a_first_row_with_no_number_is_not_taken_for_units(tmp_path):
    (tmp_path / "a.csv").write_text(
        "id,n,job\nx,?,cook\n" + "".join(f"c{n},{n},cook\n" for n in range(9))
    )
    assert len(read_keyed(Source(data=tmp_path / "a.csv", id="id"), ["n"]).keys) == 10
