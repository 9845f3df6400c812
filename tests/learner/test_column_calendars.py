"""Calendars, from real files, and the rule that no forecast reads the future."""

import datetime as dt
from dataclasses import replace
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from peer.data.series import read_series
from peer.data.source import Source
from peer.home.settings import LearnerSettings
from peer.kinds.columns.model import load
from peer.kinds.columns.problem import Problem, signal_of
from peer.kinds.columns.task import ColumnTask
from tests.column_market import realised, stock, train

ZONES = ["UTC", "Europe/Berlin", "America/New_York", "Australia/Lord_Howe", "Asia/Kolkata"]
MINUTES = {"quarter hour": 15, "hour": 60, "six hours": 360}
STEPS = [*MINUTES, "day", "business day", "week", "month"]


def stamps(step, zone, minute, days):
    """True instants, from a spring that has a change of the clocks in every zone that has them."""
    first = dt.datetime(2019, 3, 1, tzinfo=ZoneInfo(zone)) + dt.timedelta(minutes=minute)
    if step in MINUTES:
        count = days * 1440 // MINUTES[step]
        return first.timestamp() + 60 * MINUTES[step] * np.arange(count)
    keeps = {
        "day": lambda _: True,
        "business day": lambda day: day.weekday() < 5,
        "week": lambda day: day.weekday() == 2,
        "month": lambda day: day.day == 15,
    }[step]
    local = (first + dt.timedelta(days=day) for day in range(days))
    return np.array([day.timestamp() for day in local if keeps(day)])


def write(path, times, values):
    path.write_text("time,x\n" + "".join(f"{t},{v}\n" for t, v in zip(times, values, strict=True)))
    return path


def spelt(seconds, zone):
    return [dt.datetime.fromtimestamp(each, ZoneInfo(zone)).isoformat() for each in seconds]


@pytest.mark.parametrize("seed", range(60))
def test_no_forecast_reads_a_value_published_after_it_is_made(tmp_path, seed):
    rng = np.random.default_rng(seed)
    place = int(rng.integers(len(STEPS)))
    steps = STEPS[place], STEPS[int(np.clip(place + rng.integers(-2, 3), 0, len(STEPS) - 1))]
    days = 1500 if "month" in steps else 400 if {"week", "business day"} & set(steps) else 60
    zones, minutes = (
        rng.choice(ZONES, 2).tolist(),
        rng.choice([300, 660, 690, 720, 721], 2).tolist(),
    )
    mine, theirs = (stamps(*each, days) for each in zip(steps, zones, minutes, strict=True))
    horizon, delay = int(rng.integers(1, 5)), int(rng.integers(-4, 3))
    kept, listed = (rng.random(len(each)) < 0.95 for each in (mine, theirs))
    listed[:5] = listed[-5:] = False
    path = write(tmp_path / "own.csv", spelt(mine[kept], zones[0]), np.flatnonzero(kept))
    settings = LearnerSettings(
        data=path,
        timezone=zones[0],
        target="x",
        own_lags=[1, 2],
        lags=[0, 2, 9],
        horizons=[horizon],
    )
    problem = Problem(settings)
    own, inputs = problem.own, problem.plan[0]
    path = write(tmp_path / "seller.csv", spelt(theirs[listed], zones[1]), np.flatnonzero(listed))
    seller = signal_of(read_series(Source(data=path, timezone=zones[1]), ["x"]))
    published = theirs[np.flatnonzero(listed) + delay]

    rows = np.flatnonzero(kept)
    times, rows = own.times[rows > 12], rows[rows > 12]
    assert (inputs.own(own, times)[:, 0] <= rows - horizon).all()
    read_any = False
    for at in rng.choice(len(rows), 25):
        too_late = published > mine[rows[at] - horizon]
        marked = replace(seller, values=too_late[:, None] * 1.0, delay=delay * seller.step)
        # Every lag is tried, whether or not the listing's delay allows it.
        read = inputs.bought(own, marked, [*range(12), 40], times[at : at + 1])
        assert not np.nansum(read)
        read_any |= not np.isnan(read).all()
    assert read_any or seller.step > 8 * own.step


def dates(kind):
    days = np.arange("1900-01-01", "2020-01-01", dtype="M8[D]")
    months = np.arange("1800-01", "2020-01", dtype="M8[M]")
    return {
        "business days": (days[np.is_busday(days)][-2_500:], "2020-01-01"),
        "months": (months.astype("M8[D]"), "2020-01-01"),
        "month ends": ((months + 1).astype("M8[D]") - 1, "2020-01-31"),
        "quarters": (months[::3].astype("M8[D]"), "2020-01-01"),
    }[kind]


@pytest.mark.parametrize("kind", ["business days", "months", "month ends", "quarters"])
def test_dates_meet_in_any_zone_and_lags_count_their_steps(tmp_path, kind):
    days, following = dates(kind)
    x, noise = np.random.default_rng(0).normal(size=(2, len(days)))
    sold = Source(data=write(tmp_path / "seller.csv", days, x), timezone="America/Los_Angeles")
    path = write(tmp_path / "own.csv", days, np.roll(x, 3) + 0.3 * noise)
    settings = LearnerSettings(
        data=path, timezone="Asia/Tokyo", target="x", own_lags=[1], lags=[3], model="linear"
    )
    model = train(ColumnTask(settings), {"s": stock(read_series(sold, ["x"]))}, 8.0)
    assert realised(model) > 0.6
    model.save(tmp_path)
    table = load(tmp_path).predict(settings)
    assert table["time"][-1] == np.datetime64(following)
    assert table["uses_bought_data"][3:].all()


def test_a_logger_s_jitter_is_not_a_delay(tmp_path):
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 3_000))
    hours = np.datetime64("2022-01-03T00:00:00") + np.arange(3_000) * 3_600
    mine, theirs = hours + rng.integers(-2, 3, (2, 3_000))
    seller = stock(read_series(Source(data=write(tmp_path / "seller.csv", theirs, x)), ["x"]))
    path = write(tmp_path / "own.csv", mine, np.roll(x, 1) + 0.3 * noise)
    buyer = ColumnTask(LearnerSettings(data=path, target="x", lags=[1], model="linear"))
    assert realised(train(buyer, {"s": seller}, 8.0)) > 0.8
