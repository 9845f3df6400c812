from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest

from peer.base import zones
from peer.base.calendar import Calendar
from peer.base.errors import InputError
from peer.base.zones import DAY
from peer.data.following import Follower
from peer.data.series import read_series
from peer.data.source import Source

HOUR = DAY // 24
ZONES = ["Europe/Berlin", "Europe/Dublin", "America/Sao_Paulo", "Australia/Lord_Howe", "Asia/Gaza"]


def micros(times):
    return np.asarray(times, "M8[us]").astype(np.int64)


@pytest.fixture
def read(tmp_path):
    def read(times, header="time", **settings):
        path = tmp_path / "a.csv"
        path.write_text(f"{header},v\n" + "".join(f"{t},{n}\n" for n, t in enumerate(times)))
        return read_series(Source(data=path, **settings), ["v"])

    return read


@pytest.mark.parametrize("zone", ZONES)
def test_zones_agree_with_python_on_every_half_hour_of_a_year_and_over_centuries(zone):
    rng = np.random.default_rng(0)
    year = micros("2018") + np.arange(17_520) * HOUR // 2
    times = np.r_[year, rng.integers(-(2 * 10**9), 4 * 10**9, 1_000) * 10**6]
    naive = times.astype("M8[us]").tolist()
    local = [t.replace(tzinfo=UTC).astimezone(ZoneInfo(zone)).replace(tzinfo=None) for t in naive]
    np.testing.assert_array_equal(zones.to_wall(times, zone), micros(local))
    for fold, found in enumerate(zones.from_wall(times, zone)):
        offsets = [t.replace(tzinfo=ZoneInfo(zone), fold=fold).utcoffset() for t in naive]
        np.testing.assert_array_equal(times - found, np.array(offsets, "m8[us]").astype(np.int64))


@pytest.mark.parametrize("zone", ["UTC", "Asia/Tokyo", "America/New_York"])
@pytest.mark.parametrize(
    ("frequency", "name"),
    [
        ("MS", "1 month"),
        ("ME", "1 month"),
        ("QS", "1 quarter"),
        ("QE", "1 quarter"),
        ("6MS", "6 months"),
        ("YS", "1 year"),
        ("YE", "1 year"),
        ("B", "1 business day (no Sat, Sun)"),
        (pd.offsets.CDay(weekmask="Sun Mon Tue Wed Thu"), "1 business day (no Fri, Sat)"),
        ("D", "1 day"),
        ("28D", "28 days"),
        ("30D", "30 days"),
    ],
)
def test_steps_land_on_the_dates_that_pandas_gives(read, frequency, name, zone):
    dates = pd.date_range("2003-02-10", periods=40, freq=frequency)
    series = read(dates.strftime("%F"), timezone=zone)
    calendar, times = series.calendar, series.times
    assert (series.summary()["Step"], calendar.dates) == (name, True)
    np.testing.assert_array_equal(calendar.wall(times), micros(dates))
    steps = np.array([-13, -1, 0, 1, 7])
    expected = times[np.arange(13, 33)[:, None] + steps]
    np.testing.assert_array_equal(calendar.shift(times[13:33, None], steps), expected)


@pytest.mark.parametrize(
    ("spell", "frequency"),
    [
        *((s, "M") for s in ("%Y-%m", "%Y%m", "%YM%m", "%m/%Y", "%b %Y", "%B-%Y", "%Y %b")),
        *((s, "Q") for s in ("%YQ%q", "%Y-Q%q", "Q%q %Y")),
        ("%Y", "Y"),
    ],
)
def test_a_period_is_read_as_its_first_day(read, spell, frequency):
    periods = pd.period_range("1998-01", periods=14, freq=frequency)
    np.testing.assert_array_equal(read(periods.strftime(spell)).times, micros(periods.start_time))


@pytest.mark.parametrize(("part", "last"), [("month", "03"), ("quarter", "07"), ("week", "01-15")])
def test_a_period_may_follow_its_year_in_another_column(read, part, last):
    series = read(["2024,1", "2024,2", "2024,3"], f"year,{part}", time=["year", part])
    assert series.times[-1] == micros(f"2024-{last}")


def test_last_business_days_are_monthly_and_holidays_are_gaps(read):
    assert read(pd.date_range("2020", periods=30, freq="BME")).calendar.months == 1
    days = pd.bdate_range("2024-01-01", periods=100).delete([20, 21, 64])
    assert read(days).summary()["Step"].startswith("1 business day (no Sat, Sun); longer gaps: 2")


@pytest.mark.parametrize("step", [60, 600, 3_600, 86_400])
@pytest.mark.parametrize("unit", [1, 10**6])
def test_a_logger_a_few_seconds_off_has_a_round_step_and_keeps_its_stamps(read, step, unit):
    for seed in range(5):
        late = np.random.default_rng(seed).integers(0, 4 * 10**6 // unit, 60) * unit
        times = micros("2024") + np.arange(60) * step * 10**6 + late
        series = read(times.astype("M8[us]"))
        assert (series.step, series.times.tolist()) == (step * 10**6, times.tolist())


@pytest.mark.parametrize("zone", ZONES)
def test_daily_rows_keep_their_true_instants_through_daylight_saving(read, zone):
    noons = [datetime(2018, 1, 1, 12, tzinfo=ZoneInfo(zone)) + timedelta(n) for n in range(400)]
    series = read([noon.isoformat() for noon in noons], timezone=zone)
    true = np.array([noon.timestamp() * 10**6 for noon in noons], np.int64)
    assert (series.step, series.calendar.dates) == (DAY, False)
    np.testing.assert_array_equal(series.calendar.instants(series.times), true)
    assert (series.times >= true).all()


@pytest.mark.parametrize(
    "spelt", ["months=0", "months=2", "weekdays=0000000", "zone=Mars", "zone=../x", "ends", " "]
)
def test_a_calendar_from_another_peer_is_checked(spelt):
    with pytest.raises(ValueError, match=r"calendar|zone"):
        Calendar.parse(DAY, spelt)


def forecasts(path, issues):
    """Every 12 hours, 36 hours ahead. A value is the hour of its issue."""
    start = datetime(2024, 10, 25, tzinfo=UTC)

    def local(hour):
        return f"{(start + timedelta(hours=hour)).astimezone(ZoneInfo('Europe/Berlin')):%F %R}"

    rows = [f"{local(at)},{local(at + lead)},{at}\n" for at in issues for lead in range(1, 37)]
    path.write_text("issued,time,v\n" + "".join(rows))
    return Source(data=path, timezone="Europe/Berlin")


@pytest.mark.parametrize("ahead", [0, 1, 12, 24])
def test_each_time_takes_the_newest_forecast_that_is_early_enough(tmp_path, ahead):
    issues = [24, 0, 12, 36, 60]
    source = forecasts(tmp_path / "a.csv", issues)
    series = read_series(source, ["v"], issued="issued", ahead=ahead)
    hours = (series.times - micros("2024-10-25")) // HOUR
    early = {h: [at for at in issues if max(ahead, 1) <= h - at <= 36] for h in range(100)}
    expected = {hour: max(found) for hour, found in early.items() if found}
    assert dict(zip(hours.tolist(), series.values[:, 0].tolist(), strict=True)) == expected
    with pytest.raises(InputError, match="no forecast was issued 40 steps before"):
        read_series(source, ["v"], issued="issued", ahead=40)


def test_a_followed_time_waits_for_a_newer_forecast_that_can_still_come(tmp_path):
    source = forecasts(tmp_path / "a.csv", [0, 12])
    series = Follower(source, ["v"], HOUR, tmp_path, issued="issued", ahead=6).poll()
    assert series.times[-1] == micros("2024-10-25") + 29 * HOUR


def test_a_later_row_completes_or_corrects_for_a_learner_and_never_for_a_seller(tmp_path):
    source = Source(data=tmp_path / "a.csv")
    rows = "time,y,base\n2024-01-01,,5\n2024-01-02,,6\n2024-01-01,1,5\n"
    source.data.write_text(rows)
    assert read_series(source, ["y", "base"]).values[0].tolist() == [1, 5]
    source.data.write_text(rows + "2024-01-02,2,\n2024-01-01,3,\n")
    with pytest.raises(InputError, match=r"repeats the time.*update"):
        read_series(source, ["y", "base"])
    learner = Follower(source, ["y", "base"], DAY, tmp_path, corrections=True)
    assert learner.poll().values.tolist() == [[3, 5], [2, 6]]
    seller = Follower(source, ["y", "base"], DAY, tmp_path)
    np.testing.assert_array_equal(seller.poll().values, [[np.nan, 5], [np.nan, 6]])
