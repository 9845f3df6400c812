"""Files shaped like real exports, and the ways in which each could be misread."""

import re
import zipfile
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from peer.base.errors import InputError
from peer.data.series import check_unmoved, read_series
from peer.data.source import Source

HOUR = timedelta(hours=1)
START = datetime(2024, 1, 14, 20, tzinfo=UTC)
TIMES = [START + n * HOUR for n in range(30)]
VALUES = [round(3 + n * 0.37 % 5, 2) for n in range(30)]
BERLIN, NEW_YORK = ZoneInfo("Europe/Berlin"), ZoneInfo("America/New_York")


def micros(times):
    return [round(time.timestamp() * 1e6) for time in times]


def table(header, row, times=TIMES, values=VALUES):
    return header + "\n" + "".join(row(t, v) + "\n" for t, v in zip(times, values, strict=False))


def plain(t, v):
    return f"{t:%F %T},{v}"


@pytest.fixture
def read(tmp_path):
    def read(content, columns=("v",), name="export.csv", **settings):
        if content is not None:
            (tmp_path / name).write_text(content)
        return read_series(Source(data=tmp_path / name, **settings), columns)

    return read


def assert_clean(series):
    assert series.times.tolist() == micros(TIMES)
    assert series.values[:, 0].tolist() == VALUES


PARTS = {"time": ["date", "hour"]}
CLEAN = table("time,v", plain)
SAME = {
    "hour-range": (table("date,hour,v", lambda t, v: f"{t:%F,%R}-{t + HOUR:%R},{v}"), PARTS),
    "hour-range-short": (table("date,hour,v", lambda t, v: f"{t:%F,%H} - {t.hour + 1},{v}"), PARTS),
    "hour-range-in-one": (table("time,v", lambda t, v: f"{t:%F %R}-{t.hour}:59,{v}"), {}),
    **{
        f"range {clock}{to}": (
            table(
                "date,hour,v", lambda t, v, c=clock, to=to: f"{t:%F},{t:{c}}{to}{t + HOUR:{c}},{v}"
            ),
            PARTS,
        )
        for clock, to in (
            ("%H%M", "-"),
            ("%H.%M", " to "),
            ("%I:%M %p", " - "),
            ("%H", "\xa0-\xa0"),
        )
    },
    "colon-after-date": (table("time,v", lambda t, v: f"{t:%Y%m%d:%H%M},{v}"), {}),
    "offset-is-no-range": (table("time,v", lambda t, v: f"{t - 7 * HOUR:%F %R}-07:00,{v}"), {}),
    "interval": (table("time,v", lambda t, v: f"{t:%d.%m.%Y %R} - {t + HOUR:%d.%m.%Y %R},{v}"), {}),
    "interval-iso": (table("time,v", lambda t, v: f"{t:%FT%RZ}/{t + HOUR:%FT%RZ},{v}"), {}),
    "interval-format": (
        table("time,v", lambda t, v: f"{t:%d/%m/%y %R} to {t + HOUR:%d/%m/%y %R},{v}"),
        {"time_format": "%d/%m/%y %H:%M"},
    ),
    "dash-is-no-interval": (
        table("time,v", lambda t, v: f"{t:%d.%m.%Y - %R},{v}"),
        {"time_format": "%d.%m.%Y - %H:%M"},
    ),
    "periods": (
        table("date,hour,v", lambda t, v: f"{t:%d-%b-%Y},{t.hour + 1},{v}"),
        {**PARTS, "period_minutes": 60},
    ),
    "nanoseconds": (table("time,v", lambda t, v: f"{t.timestamp():.0f}000000000,{v}"), {}),
    "microseconds": (table("time,v", lambda t, v: f"{t.timestamp():.0f}000000,{v}"), {}),
    "abbreviation": (
        table("time,v", lambda t, v: f"{t.astimezone(NEW_YORK):%F %T %Z},{v}"),
        {"timezone": "America/New_York"},
    ),
    "aligned": (
        table("#Y   M  D  h      v\n#yr mo dy hr    m/s", lambda t, v: f"{t:%Y %m %d %H} {v:6}"),
        {"time": ["Y", "M", "D", "h"]},
    ),
    "right-aligned": (table(f"{'time':>22} {'v':>6}", lambda t, v: f"   {t:%FT%T} {v:6}"), {}),
    "footer": (CLEAN + "\nv: the wind speed (m/s)\nMade by us, all rights kept, 2001-2024\n", {}),
    "footer-as-wide": (CLEAN + "\nPVGIS (c) European Union, 2001-2024\n", {}),
    "two-unit-rows": (table('"TOA5","mast","1"\ntime,v\nTS,m/s\n,Avg', plain), {}),
    "values-above": (table("0,Town,-5,44.5\nStamp,v", plain), {"time": 1, "columns": [2]}),
    "names-above-values-above": (
        table("Source,Height\nus,44.5\nStamp,v", plain),
        {"time": 1, "columns": [2]},
    ),
    "dashes-in-a-format": (
        table("time,v", lambda t, v: f"{t:%Y %H %m-%d},{v}"),
        {"time_format": "%Y %H %m-%d"},
    ),
    "comma-in-name": (
        table('# time,"Speed, Max",Speed', lambda t, v: plain(t, v) + ",1"),
        {"columns": ["Speed", "Max"]},
    ),
    "where": (
        table("time,v,site,kind", lambda t, v: f'{plain(t, v)},"A, B",7.0\n{plain(t, 0)},C,7'),
        {"where": ["Site=A", "B", "kind=7"]},
    ),
    "unit-of-text": (table("time,v,site\nUTC,m/s,name", lambda t, v: plain(t, v) + ",roof"), {}),
    "spaces-round-a-gap": (table("time gap v", lambda t, v: f"{t:%FT%T}  {v}"), {}),
    "semicolons-in-text": (
        table("a,b,c", lambda t, v: f"{plain(t, v)},{'x;' * (1 + t.hour % 4)}"),
        {"time": 1, "columns": [2]},
    ),
    "ranges-that-overlap": (
        table("time,v", lambda t, v: f"{t:%F %R}-{t + HOUR * (2 if t == START else 1):%R},{v}"),
        {},
    ),
    "replaced-meter": (table("time,v,meter", lambda t, v: f"{plain(t, v)},{t.day}"), {}),
}


@pytest.mark.parametrize(("content", "settings"), SAME.values(), ids=SAME)
def test_an_export_reads_as_the_clean_file(read, content, settings):
    assert_clean(read(content, **settings))


def two_sensors(name, late):
    return table(f"time,v,{name}", lambda t, v: f"{plain(t, v)},a\n{plain(t + late, 900 + v)},b")


def with_cell(cell):
    return table("time,v", plain, values=[*VALUES[:4], cell, cell, *VALUES[6:]])


SECONDS = timedelta(seconds=7)
IN_BLOCKS = table("time,v,x", lambda t, v: plain(t, v) + ",a") + table(
    "", lambda t, v: plain(t + HOUR / 2, v) + ",b"
)
REFUSED = {
    "long": (two_sensors("x", 0 * HOUR), {}, "'x' parts the rows into 2 series.*'x=a'"),
    "long-staggered": (two_sensors("x", SECONDS), {}, "'x=a'"),
    "long-and-alike": (two_sensors("x", SECONDS).replace(",90", ","), {}, "'x=a'"),
    "long-alternating": (two_sensors("sensor_id", HOUR / 2), {}, "'sensor_id=a'"),
    "long-irregular": (
        table(
            "time,v,x",
            lambda t, v: f"{plain(t, v)},a\n{plain(t + SECONDS, 900 + v)},b",
            [START + n * n * HOUR for n in range(30)],
        ),
        {},
        "'x=a'",
    ),
    "long-in-blocks": (IN_BLOCKS, {}, "'x=a'"),
    "where-finds-none": (two_sensors("x", SECONDS), {"where": "x=c"}, "no row where.*'a', 'b'"),
    "where-unclear": (CLEAN, {"where": "a"}, "column=value"),
    **{
        f"mark{mark}": (with_cell(mark), {}, f'line 6.*add "{re.escape(mark)}" to `missing`')
        for mark in (
            "-999",
            "-9999",
            "-99.9",
            "9999",
            "999.9",
            "-32768",
            "99",
            "-200",
            "9.96921e+36",
        )
    },
    "value-and-flag": (table("time,v", lambda t, v: plain(t, f'"+00{t.hour},1"')), {}, "flag"),
    "bare-and-flag": (table("time,v", lambda t, v: plain(t, f'"10{t.hour},1"')), {}, "flag"),
    "both-ends": (SAME["interval"][0], {"time_format": "%d.%m.%Y %H - %d.%m.%Y %H"}, "twice"),
    "periods": ("date,hour,v\n2024-01-15,24,1\n2024-01-15,25,2\n", PARTS, "`period_minutes`"),
    "too-many-periods": (SAME["periods"][0], {**PARTS, "period_minutes": 90}, "end of its day"),
    "abbreviation": (SAME["abbreviation"][0], {}, "abbreviation.*`timezone`"),
    "foreign-abbreviation": (SAME["abbreviation"][0], {"timezone": "Asia/Tokyo"}, "abbreviation"),
    "mistyped-last-time": (CLEAN + "next day,4\n", {}, "line 32"),
    "other-format": (CLEAN, {"name": "export.nc"}, r"the \.nc format"),
}


@pytest.mark.parametrize(("content", "settings", "message"), REFUSED.values(), ids=REFUSED)
def test_a_doubtful_export_is_refused_by_its_cause(read, content, settings, message):
    with pytest.raises(InputError, match=message):
        read(content, **settings)


def test_settings_overrule_each_suspicion(read):
    assert np.isnan(read(with_cell("-999"), missing=["-999"]).values).sum() == 2
    assert read(with_cell("-999"), missing=["none"]).values.min() == -999
    assert len(read(two_sensors("x", SECONDS), ignore=["x"]).times) == 60
    assert read(REFUSED["value-and-flag"][0], decimal=",").values[0, 0] == 20.1


def test_a_true_999_and_a_column_of_weekdays_raise_no_suspicion(read):
    assert read(table("time,v", plain, values=[*range(700, 990, 10), 999])).values.max() == 999
    days = [day for n in range(60) if (day := START + 24 * n * HOUR).weekday() in (0, 1, 3)]
    assert len(read(table("time,v,day", lambda t, v: f"{plain(t, v)},{t:%a}", days)).times) == 26


@pytest.mark.parametrize("day", [date(2024, 3, 31), date(2024, 10, 27)])
def test_settlement_periods_count_through_a_change_of_the_clocks(read, day):
    start = datetime(day.year, day.month, day.day, tzinfo=ZoneInfo("Europe/London")).astimezone(UTC)
    count = 46 if day.month == 3 else 50
    rows = [f"{day},{n + 1},1" for n in range(count)] + [f"{day + 24 * HOUR},1,1"]
    settings = {**PARTS, "period_minutes": 30, "timezone": "Europe/London"}
    series = read("date,hour,v\n" + "\n".join(rows), **settings)
    assert series.times.tolist() == micros(start + n * HOUR / 2 for n in range(count + 1))


def test_an_empty_row_for_the_skipped_hour_is_left_out(read):
    content = "time,v\n2024-03-31 01:00,1\n2024-03-31 02:00,\n2024-03-31 03:00,2\n"
    series = read(content, timezone="Europe/Berlin")
    assert series.times.tolist() == micros(datetime(2024, 3, 31, h, tzinfo=UTC) for h in (0, 1))


def test_abbreviations_tell_the_two_passes_of_an_hour_apart(read):
    times = [datetime(2024, 10, 27, hour, tzinfo=UTC) for hour in (1, 5, 0)]
    content = table("time,v", lambda t, v: f"{t.astimezone(BERLIN):%d/%m/%Y %T (%Z)},{v}", times)
    assert read(content, timezone="Europe/Berlin").times.tolist() == sorted(micros(times))


def test_archives_and_stored_types(read, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("in/a.csv", CLEAN)
        archive.writestr("__MACOSX/._a.csv", "")
    stored = pa.table({"time": pa.array(TIMES, pa.timestamp("ns", "UTC")), "v": VALUES})
    pyarrow.feather.write_feather(stored, tmp_path / "a.feather")
    pq.write_table(stored, tmp_path / "a.parquet", flavor="spark", store_schema=False)
    for name in ("a.zip", "a.feather"):
        assert_clean(read(None, name=name))
    assert_clean(read(None, name="a.parquet", timezone="Europe/Berlin"))
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as archive:
        archive.writestr("b.csv", CLEAN)
    with pytest.raises(InputError, match=r"zip archive of 'in/a\.csv', 'b\.csv'"):
        read(None, name="a.zip")


@pytest.mark.parametrize("frequency", ["15min", "h", "D", "W", "M", "Q", "Y"])
def test_pandas_periods_are_read_at_their_starts(read, tmp_path, frequency):
    periods = pd.period_range("2001-01-01", periods=5, freq=frequency, name="period")
    pd.DataFrame({"v": range(5)}, periods).to_parquet(tmp_path / "a.parquet")
    starts = periods.start_time.to_numpy("M8[us]").astype(np.int64)
    assert read(None, name="a.parquet").times.tolist() == starts.tolist()


def save_sheet(path, rows):
    book = openpyxl.Workbook()
    book.active.append(["=1+1", "=1+1", "=1+1"])
    sheet = book.create_sheet("Data")
    for row in rows:
        sheet.append(row)
    book.save(path)


def test_a_sheet_may_end_its_day_at_24_00(read, tmp_path):
    hours = [((t - HOUR).date(), ((t - HOUR).hour + 1) * HOUR) for t in TIMES]
    rows = [[*hour, value] for hour, value in zip(hours, VALUES, strict=True)]
    save_sheet(tmp_path / "a.xlsx", [["date", "hour", "v"], *rows])
    assert_clean(read(None, name="a.xlsx", **PARTS))


def test_a_sheet_may_hold_an_hour_as_a_moment_before_it(read, tmp_path):
    times = [t.replace(tzinfo=None) - timedelta(milliseconds=t.hour % 2) for t in TIMES]
    save_sheet(tmp_path / "a.xlsx", [["time", "v"], *zip(times, VALUES, strict=True)])
    assert_clean(read(None, name="a.xlsx"))


@pytest.mark.parametrize("error", ["#DIV/0!", "#VALUE!", "#REF!", "#N/A", "#NUM!", "#NAME?"])
def test_an_error_cell_is_empty_in_a_sheet_and_in_its_csv(read, tmp_path, error):
    values = [*VALUES[:4], error, error, *VALUES[6:]]
    rows = [[f"{t:%F %T}", v] for t, v in zip(TIMES, values, strict=True)]
    save_sheet(tmp_path / "a.xlsx", [["time", "v"], *rows])
    expected = np.array([[np.nan if v == error else v for v in values]]).T
    np.testing.assert_array_equal(read(None, name="a.xlsx").values, expected)
    np.testing.assert_array_equal(read(with_cell(error)).values, expected)


def test_a_formula_with_no_result_is_no_gap(read, tmp_path):
    rows = [["time", "v", "w"], ["2024-01-01", 1, 1], ["2024-01-02", "=B2+1", None]]
    save_sheet(tmp_path / "a.xlsx", rows)
    with pytest.raises(InputError, match="row 3: the formula in column 'v' has no saved result"):
        read(None, name="a.xlsx")
    assert len(read(None, ["w"], name="a.xlsx").times) == 2


def test_a_file_that_release_1_read_to_other_times_is_not_drawn_again(read, tmp_path):
    source = Source(data=tmp_path, timezone="Europe/Berlin")
    check_unmoved(source, read(CLEAN, timezone=source.timezone))
    with pytest.raises(InputError, match="at other times, as its times are intervals"):
        check_unmoved(source, read(SAME["hour-range"][0], **PARTS))
    stored = pa.table({"time": pa.array(TIMES, pa.timestamp("ns")), "v": VALUES})
    pq.write_table(stored, tmp_path / "a.parquet", flavor="spark")
    check_unmoved(Source(data=tmp_path), read(None, name="a.parquet"))
    with pytest.raises(InputError, match="UTC instants"):
        check_unmoved(source, read(None, name="a.parquet", timezone=source.timezone))
