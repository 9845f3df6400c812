import subprocess
import sys
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from peer.base import limits
from peer.base.errors import InputError
from peer.data import delimited
from peer.data.series import read_series
from peer.data.source import Source

HOUR = 3_600_000_000
TIMES = [datetime(2024, 1, 12, 22, tzinfo=UTC) + timedelta(hours=hour) for hour in range(5)]
POWER = [1234.5, -0.25, np.nan, 7.0, 12.125]
CELLS = ["1234.5", "-0.25", "", "7", "12.125"]
BERLIN = ZoneInfo("Europe/Berlin")


def micros(times):
    return [round(time.timestamp() * 1e6) for time in times]


def text(time="%Y-%m-%d %H:%M", cells=CELLS, header="time,power,site", part=",", times=TIMES):
    spell = time if callable(time) else lambda t: t.strftime(time)
    rows = [part.join([spell(t), cell, "Zürich"]) for t, cell in zip(times, cells, strict=True)]
    return "\n".join([header.replace(",", part)] * bool(header) + rows) + "\n"


def local(times, spelling="%Y-%m-%d %H:%M"):
    return text(lambda t: t.astimezone(BERLIN).strftime(spelling), ["1"] * len(times), times=times)


@pytest.fixture
def read(tmp_path):
    def read(content, columns=("power",), growing=False, **settings):
        path = tmp_path / "farm.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_series(Source(data=path, **settings), columns, growing=growing)

    return read


def assert_clean(series):
    assert series.times.tolist() == micros(TIMES)
    np.testing.assert_array_equal(series.values, np.array([POWER]).T)
    assert series.step == HOUR


CLEAN = text()
LINES = CLEAN.splitlines(keepends=True)
COMMAS = [cell.replace(".", ",") for cell in CELLS]
PLACES = {"time": 1, "columns": [2]}
SAME = {
    "clean": (CLEAN, {}),
    "semicolons": (text(cells=COMMAS, part=";"), {}),
    "semicolons-no-header": (text(cells=COMMAS, part=";", header=""), PLACES),
    "tabs": (text(part="\t"), {}),
    "spaces": (text("%Y-%m-%dT%H:%M", [c or "NA" for c in CELLS], part=" "), {}),
    "padded": (text(part=" , "), {}),
    "quoted-commas": (text(cells=[f'"{cell}"' for cell in COMMAS]), {}),
    "thousands": (text(cells=['"1,234.5"', *CELLS[1:]]), {}),
    "thousands-points": (text(cells=["1.234,5", *COMMAS[1:]], part=";"), {}),
    "unicode-minus": (CLEAN.replace("-0.25", "−0.25"), {}),
    "bom-crlf": ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
    "bom-no-header": ("\ufeff" + text(header=""), PLACES),
    "cr": (CLEAN.replace("\n", "\r"), {}),
    "no-last-newline": (CLEAN.rstrip(), {}),
    "utf-16": (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
    "cp1252": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "title": ("Farm power, by time\nExported,2024-02-01\n\n" + CLEAN, {}),
    "title-by-position": ("Farm report 2024\nExported,2024-02-01\n\n" + CLEAN, PLACES),
    "title-no-header": ("Farm report\n\n" + text(header=""), PLACES),
    "title-is-a-name": ("Power,,\n" + CLEAN, {"time": 1}),
    "long-title": ("note\n" * 150 + CLEAN, {"header": 151}),
    "units": ("".join([LINES[0], "UTC,MW,\n", *LINES[1:]]), {}),
    "empty-rows": ("\n,,\n \n".join(LINES), {}),
    "footer": (CLEAN + "Total,1253.375,\nSource: the meter\n# end\n", {}),
    "trailing-commas": (LINES[0] + "".join(LINES[1:]).replace("\n", ",\n"), {}),
    "line-break-in-cell": (CLEAN.replace("Zürich", '"a,\nb"'), {}),
    "na": (text(cells=[cell or "N/A" for cell in CELLS]), {}),
    "sentinel": (text(cells=[cell or "-999.0" for cell in CELLS]), {"missing": ["-999"]}),
    "no-header": (text(header=""), PLACES),
    "letter-case": (text(header="TIME, Power ,site"), {}),
    "unsorted": ("".join(LINES[at] for at in (0, 3, 1, 5, 4, 2)), {}),
    "day-first": (text("%d.%m.%Y %H:%M:%S"), {}),
    "month-first": (text("%m/%d/%Y %I:%M %p"), {}),
    "month-name": (text("%a %d %B %Y %H:%M GMT"), {}),
    "compact": (text("%Y%m%d%H"), {}),
    "midnight-bare": (CLEAN.replace(" 00:00", ""), {}),
    "midnight-24": (CLEAN.replace("13 00:00", "12 24:00"), {}),
    "format": (text("%d/%m/%Y %H.%M"), {"time_format": "%d/%m/%Y %H.%M"}),
    "format-fraction": (text("%d/%m/%y %H:%M:%S.%f"), {"time_format": "%d/%m/%y %H:%M:%S.%f"}),
    "unix": (text(lambda t: f"{t.timestamp():.0f}"), {}),
    "unix-ms": (text(lambda t: f"{t.timestamp():.0f}000"), {}),
    "serial": (text(lambda t: f"{t.timestamp() / 86400 + 25569:.8f}"), {"time_format": "excel"}),
    "serial-no-longer": (CLEAN, {"time_format": "excel"}),
    "offset": (text(lambda t: t.astimezone(BERLIN).isoformat()), {"timezone": "Asia/Tokyo"}),
    "offset-west": (text(lambda t: f"{t - timedelta(hours=3.5):%Y/%m/%d %H:%M} -0330"), {}),
    "zone": (text(lambda t: f"{t.astimezone(BERLIN):%F %R}"), {"timezone": "Europe/Berlin"}),
    "fixed-zone": (text(lambda t: f"{t.astimezone(BERLIN):%F %R}"), {"timezone": "UTC+1"}),
    "two-parts": (text("%d/%m/%Y,%H:%M", header="day,time,power,x"), {"time": ["day", "time"]}),
    "four-parts": (
        text(lambda t: f"{t.hour},{t.day},{t.month},{t.year}", header="hour,day,month,year,power,"),
        {"time": ["hour", "day", "month", "year"]},
    ),
}


@pytest.mark.parametrize(("content", "settings"), SAME.values(), ids=SAME)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, content, settings):
    assert_clean(read(content, **settings))


EARLY = [time - timedelta(days=10) for time in TIMES]
DMY = {"time_format": "%d/%m/%Y %H:%M"}
IN_BERLIN = {"timezone": "Europe/Berlin"}
REFUSED = {
    "day-or-month": (
        text("%d/%m/%Y %H:%M", times=EARLY),
        {},
        "line 2: '02/01/2024.*%d/%m/%Y %H:%M",
    ),
    "two-digit-year": (text("%d/%m/%y %H:%M"), {}, "line 2.*two-digit year.*`time_format`"),
    "century": ("time,power\n1/1/61,1\n2/1/61,2\n", {"time_format": "%d/%m/%y"}, "century"),
    "31-april": (text("%d/%m/%Y %H:%M").replace("13/01", "31/04"), DMY, "line 4: '31/04"),
    "30-february": (CLEAN.replace("01-13", "02-30"), {}, "line 4: '2024-02-30"),
    "short-year": (text("%d/%m/%y %H:%M"), DMY, "line 2.*does not fit"),
    "zone-name": (text("%Y-%m-%d %H:%M IST"), {}, "line 2.*`timezone`"),
    "only-a-clock": (text("%H:%M"), {}, "line 2.*no date"),
    "serial": (text(lambda t: f"45303.{t.hour}"), {}, 'line 2.*`time_format` to .*"excel"'),
    "serial-and-clock": (
        text("45303,%H:%M", header="day,time,power,x"),
        {"time": ["day", "time"], "time_format": "excel"},
        "line 2.*serial number; format that column as dates",
    ),
    "half-hours": ("time,power\n2024-01-13 1.00,1\n2024-01-13 1.50,2\n", {}, "line 3.*half past"),
    "point": (text(cells=["1.234"] * 5, part=";"), {}, "line 2: '1.234'.*`decimal`"),
    "comma": (text(cells=['"1,234"'] * 5), {}, "line 2: '1,234'.*`decimal`"),
    "both-marks": (text(cells=["0,5", "0.5", *"123"], part=";"), {}, "line 3: '0.5'.*`decimal`"),
    "text": ("\n \n".join(LINES).replace(",7,", ",off,"), {}, "line 13: 'off'.*`missing`"),
    "text-in-first-row": (text(header="").replace("1234.5", "off"), PLACES, "line 1: 'off'"),
    "infinite": (CLEAN.replace(",7,", ",1e999,"), {}, "line 5.*not finite"),
    "no-time": (CLEAN.replace("2024-01-13 01:00", ""), {}, "line 5.*is empty"),
    "repeat": (CLEAN + LINES[2], {}, "line 7: '2024-01-12 23:00'.*line 3.*`repeats`"),
    "cut-short": (CLEAN[:-10], {}, "line 6.*cut short"),
    "bare-decimal-comma": (CLEAN.replace("-0.25", "-0,25"), {}, "line 3.*3 cells"),
    "bare-decimal-commas": ("time,power\n2024-01-01,1,5\n2024-01-02,2,5\n", {}, "names 2 columns"),
    "open-quote": (CLEAN.replace("7,Z", '7,"Z'), {}, "line 5.*quote"),
    "skipped-hour": (CLEAN.replace("01-13", "03-31"), IN_BERLIN, "line 6.*not exist.*`timezone`"),
    "unknown-zone": (CLEAN, {"timezone": "Berlin"}, "not a time zone"),
    "encoding": (CLEAN.encode("cp1252"), {}, "`encoding`"),
    "utf-16": (CLEAN.encode("utf-16-le"), {}, "`encoding`"),
    "unknown-encoding": (CLEAN, {"encoding": "ansi-1"}, "not an encoding"),
    "column": (CLEAN, {"columns": ["powr"]}, "did you mean 'power'.*'time', 'power', 'site'"),
    "position": (CLEAN, {"columns": [0]}, "from 1 to 3"),
    "same-name": (text(header="time,power,power"), {}, "columns 2 and 3"),
    "twice": (CLEAN, {"columns": ["power", 2]}, "named twice"),
    "empty": ("", {}, "empty"),
    "header-only": (LINES[0], {}, "no rows"),
    "one-row": ("".join(LINES[:2]), {}, "only one time"),
}


@pytest.mark.parametrize(("content", "settings", "message"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_read_for_sure_is_named_in_one_line(read, content, settings, message):
    with pytest.raises(InputError, match=f"farm.csv: .*{message}") as refusal:
        read(content, **settings)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(("mark", "value"), [(".", 1.234), (",", 1234)])
def test_decimal_settles_a_doubtful_number(read, mark, value):
    assert read(text(cells=["1.234"] * 5, part=";"), decimal=mark).values[0, 0] == value


@pytest.mark.parametrize(("keep", "value"), [("first", 7), ("last", 9), ("mean", 8)])
def test_repeats_settles_a_repeated_time(read, keep, value):
    series = read(CLEAN + "2024-01-13 01:00,9,\n", repeats=keep)
    np.testing.assert_array_equal(series.values[:, 0], [*POWER[:3], value, POWER[4]])


def test_a_logger_may_leave_out_the_zeros_of_its_clock(read):
    rows = "".join(f"2024-01-13,{clock},1\n" for clock in (0, 20, 40, 100, 1000))
    times = read("day,clock,power\n" + rows, time=["day", "clock"]).times
    assert ((times - times[0]) * 60 // HOUR).tolist() == [0, 20, 40, 60, 600]


AUTUMN = [datetime(2024, 10, 26, 22, tzinfo=UTC) + timedelta(minutes=30 * n) for n in range(12)]


@pytest.mark.parametrize("times", [AUTUMN, AUTUMN[::-1], AUTUMN[::2], AUTUMN[:5], AUTUMN[:7]])
def test_the_order_of_rows_settles_the_hour_that_comes_twice(read, times):
    assert read(local(times), **IN_BERLIN).times.tolist() == sorted(micros(times))


def test_a_lone_time_in_the_hour_that_comes_twice_needs_a_setting(read):
    times = [AUTUMN[0], AUTUMN[6], AUTUMN[10]]
    with pytest.raises(InputError, match=r"line 3: '2024-10-27 02:00'.*`ambiguous_times`"):
        read(local(times), **IN_BERLIN)
    assert read(local(times), **IN_BERLIN, ambiguous_times="later").times.tolist() == micros(times)


def test_local_days_stay_a_day_apart_and_do_not_move_as_the_file_grows(read):
    days = [datetime(2024, 10, 24, tzinfo=BERLIN) + timedelta(days=n) for n in range(8)]
    expected = micros(datetime(2024, 10, 23 + n, 23, tzinfo=UTC) for n in range(8))
    with_offsets = local(days, "%Y-%m-%dT%H:%M%z")
    assert read(local(days, "%Y-%m-%d"), **IN_BERLIN).times.tolist() == expected
    assert read(local(days[:2], "%Y-%m-%d"), **IN_BERLIN).times.tolist() == expected[:2]
    assert read(with_offsets, **IN_BERLIN).times.tolist() == expected
    as_stated = read(with_offsets)
    assert (as_stated.times.tolist(), as_stated.step) == (micros(days), 24 * HOUR)


@pytest.mark.parametrize("spelling", ["%d/%m/%Y %H.%M", "%b %d %Y %I:%M:%S %p", "%Y%m%d %H%M"])
def test_random_times_agree_with_python(read, spelling):
    minutes = np.unique(np.random.default_rng(0).integers(-(10**7), 3 * 10**7, 2_000))
    times = [datetime.fromtimestamp(60 * minute, UTC) for minute in minutes.tolist()]
    content = text(spelling, ["1"] * len(times), times=times)
    assert read(content).times.tolist() == micros(times)
    assert read(content, time_format=spelling).times.tolist() == micros(times)


def test_lines_are_counted_across_blocks(read, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 256)
    rows = "".join(f"{1_700_000_000 + n},{n}\n# note\n\n" for n in range(100))
    with pytest.raises(InputError, match="line 242: 'x'"):
        read("time,power\n" + rows.replace(",80\n", ",x\n"))


def test_a_growing_file_is_read_up_to_its_last_whole_line(read):
    for cut in range(1, 20):
        assert_clean(read(CLEAN + "2024-01-13 03:00,125,x"[: cut + 2], growing=True))


def test_damage_gives_a_result_or_a_clear_error(read):
    rng = np.random.default_rng(1)
    outcomes = set()
    for _ in range(200):
        content = bytearray(CLEAN.encode())
        for at in rng.integers(len(content), size=rng.integers(1, 4)):
            content[at] = rng.choice(list(b'\n\r\t\0",;.-:# 09ez\xff'))
        try:
            outcomes.add(bool((np.diff(read(bytes(content)).times) > 0).all()))
        except InputError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_too_many_rows_are_refused(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SERIES_ROWS", 4)
    with pytest.raises(InputError, match="limit of 4 rows"):
        read(CLEAN)


def test_a_missing_file_gets_the_near_name(read, tmp_path):
    read(CLEAN)
    with pytest.raises(InputError, match=r"no such file \(did you mean 'farm.csv'"):
        read_series(Source(data=tmp_path / "farms.csv"), ["power"])


def test_the_summary_shows_the_reading_and_no_other_column(read):
    summary = read(text("%d.%m.%Y %H:%M", COMMAS, "", ";"), [2], time=1).summary()
    assert "semicolons, no header" in summary["File"]
    assert "day-month-year" in summary["Times"]
    assert summary["Range"] == "2024-01-12T22:00:00Z to 2024-01-13T02:00:00Z"
    assert summary["Column 'column 2'"].startswith("starts 1234.5, -0.25, empty")
    assert "Zürich" not in str(summary)


@pytest.mark.parametrize(
    "times",
    [
        pa.array(TIMES, pa.timestamp("ns", "Asia/Tokyo")),
        pa.array(TIMES, pa.timestamp("ms")),
        pa.array([time.isoformat() for time in TIMES]).dictionary_encode(),
        pa.array([time.timestamp() for time in TIMES]),
    ],
)
def test_parquet(tmp_path, times):
    path = tmp_path / "farm.parquet"
    power = pa.array(POWER, pa.float32(), from_pandas=True)
    pq.write_table(pa.table({"Power": power, "time": times}), path, row_group_size=2)
    assert_clean(read_series(Source(data=path), ["power"]))


def test_a_workbook_is_read_from_the_sheet_that_has_the_columns(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "farm.xlsx"
    book.active.append(["About this report"])
    sheet = book.create_sheet("Data")
    for row in (["Farm"], [], [None, "Time", "Power"]):
        sheet.append(row)
    for time, power in zip(TIMES, POWER, strict=True):
        sheet.append([None, time.replace(tzinfo=None), None if np.isnan(power) else power])
    book.save(path)
    assert_clean(read_series(Source(data=path), ["power"]))
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(InputError, match="`sheet` to one of 'Data', 'Data Copy'"):
        read_series(Source(data=path), ["power"])
    assert_clean(read_series(Source(data=path, sheet="data", time=2), [3]))


@pytest.mark.parametrize("name", ["farm.parquet", "farm.xlsx", "farm.csv.gz"])
def test_a_file_that_is_not_what_its_name_says(tmp_path, name):
    (tmp_path / name).write_text(CLEAN)
    with pytest.raises(InputError, match=r"damaged|cannot be read"):
        read_series(Source(data=tmp_path / name), ["power"])


def test_arrow_loads_only_to_read_and_pandas_never(tmp_path):
    (tmp_path / "pandas.py").write_text("import os; os._exit(3)")
    (tmp_path / "farm.csv").write_text(text("%d/%m/%Y;%H:%M", COMMAS, "a,b,power,c", ";"))
    script = f"""
import sys
from peer.data import export
from peer.data.series import Source, read_series
assert "pyarrow" not in sys.modules
sys.path.insert(0, {str(tmp_path)!r})
for spelling in (None, "%d/%m/%Y %H:%M"):
    settings = dict(time=[1, 2], time_format=spelling, timezone="Europe/Berlin")
    read_series(Source(data={str(tmp_path / "farm.csv")!r}, **settings), ["power"])
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_a_parquet_column_may_outgrow_the_read_buffer(tmp_path):
    """pyarrow 18 refuses such a file."""
    times, values = HOUR * np.arange(8_000), np.random.default_rng(0).random(8_000)
    pq.write_table(pa.table({"time": times.astype("M8[us]"), "x": values}), tmp_path / "a.parquet")
    found = read_series(Source(data=tmp_path / "a.parquet"), ["x"])
    assert np.array_equal(found.values[:, 0], values)
