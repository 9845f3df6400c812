"""Every view of a table gives the same cells."""

import gzip
import uuid
from datetime import date, datetime, timedelta

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest

from peer.base.errors import InputError
from peer.data import frames
from peer.data.keyed import read_keyed
from peer.data.mixed import open_mixed, read_columns
from peer.data.series import read_series
from peer.data.source import Source

GAP = np.nan
DAYS = [(day - date(1899, 12, 30)).days for day in (date(2020, 1, 13), date(1999, 12, 2))]


def seen(path, view, **settings):
    """Column x, as numbers or as names, and the marks that a seller would have to declare."""
    if view == "rows":
        table = open_mixed(Source(data=path, ignore=["time"], **settings), "y")
        x = table.columns["x"]
        is_text = x.words > np.count_nonzero(~np.isnan(x.numbers[x.which]))
        return (x.texts if is_text else x.numbers)[x.which].tolist(), table.undeclared
    read, source = (read_series, {}) if view == "series" else (read_keyed, {"id": "id"})
    table = read(Source(data=path, **source, **settings), ["x", "y"], text=["x"])
    x, names = table.values[:, 0].tolist(), table.categories.get("x")
    return [names[int(at)] if at == at else "" for at in x] if names else x, table.undeclared


def frame(cells):
    count = len(cells)
    times = pd.date_range("2024-01-01", periods=count)
    return pd.DataFrame({"id": [f"c{n}" for n in range(count)], "time": times, "x": cells, "y": 1})


@pytest.fixture(params=["series", "keyed", "rows"])
def view(request):
    return request.param


@pytest.fixture
def read(tmp_path, view):
    def read(cells, **settings):
        frame(cells).to_csv(tmp_path / "a.csv", index=False)
        return seen(tmp_path / "a.csv", view, **settings)

    return read


WRITTEN = {
    "truths": (["TRUE", "false", "1", "0.0"], [1, 0, 1, 0]),
    "money": (["$1,200.50", "-$3", "$ -4", "US$5", "USD 6"], [1200.5, -3, -4, 5, 6]),
    "accounts": (["(1,200.50)", "($3.25)", "$ (4.00)", "5.50-"], [-1200.5, -3.25, -4, -5.5]),
    "euros": (["1.200,50 €", "−3,5\xa0€", "7,- €", "1 000,25 EUR"], [1200.5, -3.5, 7, 1000.25]),
    "regions": (
        ["1'200.50", "12,34,567.5", "1\u202f000", "\u0661\u0662\u066b\u0665"],
        [1200.5, 1234567.5, 1e3, 12.5],
    ),
    "shares": (["12%", "7.5 %", "(3%)", "0.2", "5‰"], [0.12, 0.075, -0.03, 0.2, 0.005]),
    "gaps": (["1", "NA", "?", "n.a.", "#N/A", "2"], [1, GAP, GAP, GAP, GAP, 2]),
    "iso": (["2020-01-13", "NaT", "1999-12-02T12:00"], [DAYS[0], GAP, DAYS[1] + 0.5]),
    "serial numbers": (["43843", "36496.5"], [DAYS[0], DAYS[1] + 0.5]),
    "open ends": (["9999-12-31", "2020-01-13"], [2_958_465, DAYS[0]]),
    "day first": (["13.01.2020", "02.12.1999"], DAYS),
    "month first": (["1/13/2020", "12/2/1999"], DAYS),
    "month names": (["13 Jan 2020", "2 December 1999"], DAYS),
    "durations": (
        ["1 days 06:00:00", "1 day, 6:00:00", "30:00", "P1DT6H", "-1 days +18:00:00", "-6:00:00"],
        [1.25, 1.25, 1.25, 1.25, -0.25, -0.25],
    ),
    "a date among words": (["soon", "01/02/2020", "late"], ["soon", "01/02/2020", "late"]),
    "words": (
        ["Clerk", "clerk.", " CLERK ", "Aa", "AA", "NA", "none", "FR1", "?", "N/A", "-"],
        ["clerk", "clerk", "clerk", "Aa", "AA", "NA", "none", "fr1", "", "", ""],
    ),
}


@pytest.mark.parametrize(("cells", "expected"), WRITTEN.values(), ids=WRITTEN)
def test_a_written_cell_has_one_value(read, cells, expected):
    np.testing.assert_equal(read(cells)[0], expected)


STORED = {
    "dates": ([date(2020, 1, 13), date(1999, 12, 2)], DAYS),
    "times": ([datetime(2020, 1, 13, 6), datetime(1999, 12, 2)], [DAYS[0] + 0.25, DAYS[1]]),
    "durations": ([timedelta(hours=30), timedelta(hours=6)], [1.25, 0.25]),
    "truths": ([True, False], [1, 0]),
}


@pytest.mark.parametrize(("cells", "expected"), STORED.values(), ids=STORED)
def test_a_stored_cell_is_the_same_whatever_wrote_it(tmp_path, view, cells, expected):
    table, book = frame(cells), openpyxl.Workbook()
    table.to_csv(tmp_path / "a.csv", index=False)
    for row in [[*table], *table.itertuples(index=False)]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    others = [table, pl.from_pandas(table)]
    if table.x.dtype.kind in "mM":
        others += [table.assign(x=table.x.dt.as_unit(unit)) for unit in ("s", "ns")]
    for path in [*tmp_path.iterdir(), *(frames.keep(other, tmp_path) for other in others)]:
        assert seen(path, view)[0] == expected, path


def test_a_percentage_is_the_same_in_a_workbook(tmp_path, view):
    book = openpyxl.Workbook()
    for row in [[*frame([])], *frame([0.12, 0.5]).itertuples(index=False)]:
        book.active.append(row)
    book.active["C2"].number_format = "0%"
    book.save(tmp_path / "a.xlsx")
    assert seen(tmp_path / "a.xlsx", view)[0] == [0.12, 0.5]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["01/02/2020", "03/04/2020"], "day or the month first"),
        (["$5", "€6"], "one currency"),
        (["$1,200", "$1,300"], "`decimal`"),
    ],
)
def test_a_doubtful_cell_is_refused(read, cells, cause):
    with pytest.raises(InputError, match=cause):
        read(cells)


def test_a_number_that_became_a_date_is_not_read_as_days(read, view):
    cells = ["1.4", "2024-05-01", "1.6"]
    if view == "rows":
        np.testing.assert_equal(read(cells)[0], [1.4, GAP, 1.6])
    else:
        with pytest.raises(InputError, match=r"line 3.*is not a number"):
            read(cells)


@pytest.mark.parametrize(
    ("cell", "mark"), [("-", "-"), (" $ -   ", "-"), ("NIL", "nil"), ("None", "none"), ("—", "—")]
)
def test_a_mark_is_empty_but_in_doubt_until_it_is_declared(read, cell, mark):
    cells = [cell, "4.5", cell, cell]
    values, (doubt,) = read(cells)
    np.testing.assert_equal(values, [GAP, 4.5, GAP, GAP])
    assert "line 2" in doubt.complaint
    assert f'"{mark}=0" to `marks`' in doubt.complaint
    assert read(cells, marks=[f"{mark}=0"]) == ([0, 4.5, 0, 0], ())
    for declared in ({"missing": [mark]}, {"marks": [f"{mark}="]}):
        np.testing.assert_equal(read(cells, **declared), ([GAP, 4.5, GAP, GAP], ()))


def test_a_mark_may_be_a_number_or_stand_for_a_category(read):
    assert read(["1,5", "-9", "T"], marks=["-9=0", "t=0.05"]) == ([1.5, 0, 0.05], ())
    assert read(["-9.9", "1,5", "2,5"], marks=["-9.9=0"]) == ([0, 1.5, 2.5], ())
    assert read(["+", "-", "+"], marks=["-=-"]) == (["+", "-", "+"], ())
    assert len(read(["+", "-", "+"])[1]) == 1


def test_a_blank_or_na_may_be_declared_to_be_a_value(read, tmp_path, view):
    assert read(["1", "", "NA"], marks=["=0", "NA=7"]) == ([1, 0, 7], ())
    assert seen(frames.keep(frame([1, None]), tmp_path), view, marks=["=0"])[0] == [1, 0]


def test_none_is_a_category_in_new_rows_that_hold_no_other(tmp_path):
    frame(["None"]).to_csv(tmp_path / "a.csv", index=False)
    assert read_columns(Source(data=tmp_path / "a.csv"), ["x"])["x"].texts.tolist() == ["none"]


def test_a_suspect_number_is_declared_true_one_at_a_time(read):
    cells = [*map(str, range(12)), "-999", "-999"]
    assert read(cells, marks=["-999=-999"])[0][-1] == -999
    with pytest.raises(InputError, match="'-9999' in column 'x' looks like a mark"):
        read([*cells, "-9999"], marks=["-999=-999"])


ROWS = "".join(f"c{n},2024-01-{n + 1:02},{n},1\n" for n in range(12))
HEADER = "id,time,x,y\n"


@pytest.mark.parametrize(
    "text",
    [
        HEADER + ROWS.replace("c5,", HEADER + "c5,"),
        HEADER + ",UTC,kg,kg\n" + ROWS.replace("c5,", f"\ufeff{HEADER},UTC,kg,kg\nc5,"),
        HEADER + ",,-,-\n" + ROWS,
        HEADER + ROWS + "Total,Total,66,12\n",
    ],
)
def test_what_is_no_row_is_left_out(tmp_path, view, text):
    (tmp_path / "a.csv").write_text(text)
    assert seen(tmp_path / "a.csv", view)[0] == [*range(12)]


def targets(data, folder):
    if isinstance(data, str):
        (folder / "a.csv").write_text(data)
        data = folder / "a.csv"
    return open_mixed(Source(data=frames.keep(data, folder)), "y").contents.targets.tolist()


def test_a_total_of_rows_may_stand_in_any_first_cell_but_is_no_grade(tmp_path):
    rows = "n,grade,y\n1,good,1\n2,average,2\n3,poor,3\n"
    assert targets(rows + ",TOTAL:,6\n\nMade by us,,\n", tmp_path) == [1, 2, 3]
    assert targets(rows + ",average,4\n", tmp_path) == [1, 2, 3, 4]
    table = pd.DataFrame({"rooms": [1, 2], "y": [5, 6]})
    table.loc["Total"] = table.sum()
    assert targets(table, tmp_path) == targets(table.to_csv(), tmp_path) == [5, 6]


def grouped(closing, amount="{}"):
    rows = ["n,area,y"]
    for area in ("East", "West"):
        rows += [f'{n},{area},"{amount.format(100 * n)}"' for n in range(1, 13)]
        rows.append(f',{closing.format(area)},"{amount.format(7800)}"')
    return "\n".join(rows)


@pytest.mark.parametrize("end", ["", "\n,Grand Total,15600", "\n,Total,15600"])
@pytest.mark.parametrize("amount", ["{}", "${:,.2f}", "{},50"])
@pytest.mark.parametrize("closing", ["{} Total", "Total {}", "Sub-total", "Subtotal {}", "Total"])
def test_subtotals_are_refused(tmp_path, closing, amount, end):
    text = grouped(closing, amount).replace("7800,50", "7806,00") + end
    with pytest.raises(InputError, match=r"line 2[78]: .* in column 'area' is a subtotal"):
        targets(text, tmp_path)


@pytest.mark.parametrize("name", ["Total", "East Total", "total loss"])
def test_a_category_that_is_named_like_a_subtotal_is_data(tmp_path, name):
    rows = "".join(f"{n},{name if n % 12 == 11 else 'East'},{n % 5}\n" for n in range(24))
    assert len(targets("n,area,y\n" + rows, tmp_path)) == 24


@pytest.mark.parametrize("view", ["keyed", "rows"])
@pytest.mark.parametrize("total", [",,66,12", "All of 2024,,66,", ",,,12"])
def test_a_total_by_any_name_is_known_by_its_sum(tmp_path, view, total):
    (tmp_path / "a.csv").write_text(HEADER + ROWS + total)
    assert seen(tmp_path / "a.csv", view)[0] == [*range(12)]
    (tmp_path / "a.csv").write_text(HEADER + ROWS + "c12,,67,11")
    assert seen(tmp_path / "a.csv", view)[0] == [*range(12), 67]


def test_the_summary_of_a_keyed_table_counts_the_rows_that_it_left_out(tmp_path):
    (tmp_path / "a.csv").write_text(HEADER + ROWS + "All of 2024,,66,")
    table = read_keyed(Source(data=tmp_path / "a.csv", id="id"), ["x"])
    assert table.summary()["Closing rows"].startswith("1 left out")


@pytest.mark.parametrize("target", [4, "2022"])
def test_columns_may_be_named_by_years(tmp_path, target):
    (tmp_path / "a.csv").write_text("name,2020,2021,2022\nAnn,1,2,3\nBob,2,3,4\nEve,2,3,5\n")
    assert open_mixed(Source(data=tmp_path / "a.csv"), target).encoded().y.tolist() == [3, 4, 5]


def test_a_quote_left_open_in_a_column_of_text_loses_no_rows(tmp_path, view):
    rows = "".join(f"c{n},2024-01-{n + 1:02},1,sun\n" for n in range(12))
    (tmp_path / "a.csv").write_text("id,time,y,x\n" + rows.replace("09,1,", '09,1,"'))
    with pytest.raises(InputError, match="line 10: a quote is never closed"):
        seen(tmp_path / "a.csv", view)


@pytest.mark.parametrize("first", ["$1200", "(3)", "12%", "-", "true", "unknown"])
def test_a_first_row_is_not_taken_for_units(tmp_path, first):
    path = tmp_path / "a.csv"
    path.write_text(f"name,pay,ok\nAnn,{first},no\n" + "".join(f"n{n},{n},yes\n" for n in range(9)))
    assert open_mixed(Source(data=path, label="ok"), None).contents.rows == 10
    assert read_keyed(Source(data=path, id="name"), []).keys[0] == "Ann"


def test_a_suffix_in_capitals_is_still_unpacked(tmp_path, view):
    (tmp_path / "A.CSV.GZ").write_bytes(gzip.compress((HEADER + ROWS).encode()))
    assert seen(tmp_path / "A.CSV.GZ", view)[0] == [*range(12)]


def test_no_columns_type_stops_a_frame(tmp_path, view):
    table = frame([1.5, 2.5]).assign(
        both=[1, "a"],
        token=[uuid.UUID(int=2**127 + n) for n in (1, 2)],
        band=pd.cut([1, 9], [0, 5, 10]),
        thing=[object(), {}],
        wave=[1j, 2j],
        tags=[["a"], []],
        parts=[{"a": 1}, {"a": 2}],
        blob=[b"\xff", b"\xfe"],
        half=np.ones(2, np.float16),
        sparse=pd.arrays.SparseArray([0, 1]),
    )
    assert seen(frames.keep(table, tmp_path), view)[0] == [1.5, 2.5]
    other = pl.from_pandas(frame([1.5, 2.5])).with_columns(
        thing=pl.Series([{1}, {2}], dtype=pl.Object)
    )
    assert seen(frames.keep(other, tmp_path), view)[0] == [1.5, 2.5]


def test_release_2s_rules_stay_for_what_was_made_with_them(tmp_path):
    cells = ["true", "Aa", "clerk.", "-", "NA", "12%", "(5)", "2020-01-13"]
    frame(cells).to_csv(tmp_path / "a.csv", index=False)
    x = read_columns(Source(data=tmp_path / "a.csv", spelling=2), ["x"])["x"]
    assert x.texts[x.which].tolist() == ["true", "aa", "clerk.", "-", "", "12", "(5)", "2020-01-13"]
    names = seen(tmp_path / "a.csv", "keyed", spelling=2)[0]
    assert names == ["true", "Aa", "clerk", "-", "", "12%", "(5)", "2020-01-13"]


def test_a_model_keeps_the_categories_that_it_was_trained_on(tmp_path):
    frame(["TRUE", "-", "2020-01-13", "Straße", "NA"]).to_csv(tmp_path / "a.csv", index=False)
    known = {"x": ("true", "-", "2020-01-13", "straße")}
    table = read_keyed(Source(data=tmp_path / "a.csv", id="id"), ["x"], categories=known)
    np.testing.assert_equal(table.values[:, 0], [0, 1, 2, 3, GAP])


@pytest.mark.parametrize(("other", "classes"), [("EU", ("EU", "NA")), ("yes", ("yes",))])
def test_na_is_a_class_only_among_codes(tmp_path, other, classes):
    frame(["NA", other]).to_csv(tmp_path / "a.csv", index=False)
    table = read_keyed(Source(data=tmp_path / "a.csv", id="id", label="x"), ["x"])
    assert table.categories["x"] == classes


@pytest.mark.parametrize("mark", [".", ","])
def test_a_column_in_doubt_takes_its_decimal_mark_from_the_others(tmp_path, mark):
    names = [f"c{at}" for at in range(18)]
    rows = [
        [at, f"{at + 1}{mark}250", "ab"[at % 2], *[at] * 8, *[f"{at}{mark}5"] * 8]
        for at in range(30)
    ]
    path = tmp_path / "a.csv"
    path.write_text("".join(";".join(map(str, row)) + "\n" for row in [["id", *names], *rows]))
    values = read_keyed(Source(data=path, id="id"), names, text=names).values
    assert values[1, [0, 1, 2, 17]].tolist() == [2.25, 1, 1, 1.5]


@pytest.mark.parametrize("view", ["series", "keyed"])
@pytest.mark.parametrize("marks", [["<0.1"], ["< 0.1", "<0.2", ">50"], ["calm", "CALM"]])
def test_measurements_are_not_text_because_most_of_them_are_marks(read, marks):
    cells = ["0.3", "1.7", *marks * 4]
    with pytest.raises(InputError, match=f"line 4: '{marks[0]}'.*`marks`.*`categorical`"):
        read(cells)
    assert read(cells, marks=[f"{mark}=0.05" for mark in marks])[0][:3] == [0.3, 1.7, 0.05]
    assert read(cells, categorical=["x"])[0] == [cell.lower() for cell in cells]


@pytest.mark.parametrize("view", ["series", "keyed"])
def test_measurements_are_not_text_because_each_has_its_unit(read):
    with pytest.raises(InputError, match=r"line 2: '0\.5 kW' in column 'x' is not a number"):
        read([f"{n}.5 kW" for n in range(30)])


@pytest.mark.parametrize("cells", [["<=50k", ">50k", ">50k"], ["<25", "25-34", "7", ">65", "old"]])
def test_bands_are_categories(read, cells):
    assert read(cells)[0] == cells


def as_stored(table, folder):
    """In a workbook, and as the Parquet file that a frame is kept in."""
    table.to_excel(folder / "a.xlsx", index=False)
    return folder / "a.xlsx", frames.keep(table, folder)


@pytest.mark.parametrize(
    ("cells", "settings", "expected"),
    [
        ([28.125, 1.375], {"decimal": ","}, [28.125, 1.375]),
        ([28.125, 1.375], {"decimal": ",", "where": "y=1"}, [28.125, 1.375]),
        ([28.125, 1.375], {"decimal": ",", "spelling": 2}, [28.125, 1.375]),
        ([-15.34, 1.5e-7, "n/a", 3], {"decimal": ","}, [-15.34, 1.5e-7, GAP, 3]),
        ([28.125, "28.125", "1,5"], {"decimal": ","}, [28.125, 28125, 1.5]),
        ([28.125, "1,5", "2,5", 0.5], {}, [28.125, 1.5, 2.5, 0.5]),
        ([28.125, -99.9, "1,5"], {"decimal": ",", "missing": ["-99.9"]}, [28.125, GAP, 1.5]),
    ],
)
def test_a_stored_number_has_no_decimal_mark(tmp_path, view, cells, settings, expected):
    for path in as_stored(frame(cells), tmp_path):
        np.testing.assert_equal(seen(path, view, **settings)[0], expected, str(path))


@pytest.mark.parametrize("time_format", ["%Y-%d-%m", "%d/%m/%Y"])
@pytest.mark.parametrize(("time", "clock"), [("time", ""), (["time", "hour"], " %H")])
def test_a_stored_date_has_no_time_format(tmp_path, time_format, time, clock):
    for path in as_stored(frame([1, 2, 3]).assign(hour=0), tmp_path):
        read = read_series(Source(data=path, time=time, time_format=time_format + clock), ["x"])
        assert read.times.tolist() == [(19_723 + day) * 86_400 * 10**6 for day in range(3)]
