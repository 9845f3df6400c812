"""Forecasts at a gate, for two targets, from cron and from the daemon."""

from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

from peer.base import clock
from peer.cli.main import cli
from peer.data.export import write_table
from tests.live.test_seller import wait_for
from tests.support import free_port

# Berlin's 31 March has 23 hours. The history ends with 28 March, and the gate is at 08:00 UTC.
HOURS = np.datetime64("2024-01-31T23") + np.arange(24 * 70)
X, *NOISE = np.random.default_rng(0).normal(size=(3, len(HOURS))).round(3)
OWN = np.column_stack([X + 0.3 * NOISE[0], 100 * (0.3 * NOISE[1] - X)])
ZONE = {"timezone": "Europe/Berlin"}
TASK = {"target": ["north", "south"], "gate": "09:00", "quantiles": [0.1, 0.9], **ZONE}
TASK |= {"own_lags": [1]}
TASK |= {"model": "linear", "value": 100_000, "budget": 2000, "epsilon": 4.1, "max_rounds": 6}
# By the day of each gate: the first and the last hour that it forecasts, and the gate itself.
DAYS = [
    ("2024-03-29T23", "2024-03-30T22", "2024-03-29T08"),
    ("2024-03-30T23", "2024-03-31T21", "2024-03-30T08"),
    ("2024-03-31T22", "2024-04-01T21", "2024-03-31T07"),
]


def upto(time):
    return slice(HOURS.searchsorted(np.datetime64(time), "right"))


def write(folder, own, sold):
    own, sold = upto(own), upto(sold)
    columns = dict(zip(TASK["target"], OWN[own].T, strict=True))
    write_table({"time": HOURS[own].astype("M8[us]"), **columns}, folder / "own.csv")
    write_table({"time": HOURS[sold].astype("M8[us]"), "x": X[sold]}, folder / "x.csv")


def begin(market, terms, **settings):
    write(market.folder, "2024-03-28T22", "2024-03-29T22")
    market.learner = market.peer("desk", listen=f"127.0.0.1:{free_port()}", **settings)
    seller = market.seller("s", data=market.folder / "x.csv", gate="06:00", **ZONE, **terms)
    market.learner.buy(data=market.folder / "own.csv", name="load", **TASK)
    return market.learner, seller


@pytest.mark.parametrize("late", [0, 5])
@pytest.mark.slow
def test_an_update_forecasts_the_next_day_even_if_the_meter_is_late(market, late):
    me, seller = begin(market, {"price": 30})
    for first, last, gate in DAYS:
        write(market.folder, np.datetime64(gate) - late, last)
        seller.publish(name="x")
        update = me.update()
        assert ([gap.seller for gap in update.gaps], update.notes) == (["desk"] * bool(late), [])
        assert all("short of the gate at 09:00" in gap.message for gap in update.gaps)
        whole, fresh = me.predict(), update["issued"] == np.datetime64(gate)
        day = np.arange(np.datetime64(first), np.datetime64(last) + 1)
        np.testing.assert_array_equal(update["time"][fresh], day.repeat(2))
        assert update["forecast"] == pytest.approx(whole["forecast"][-len(fresh) :])
    write(market.folder, gate, last)
    again = me.update()
    assert (again.gaps, bool(again.notes)) == ([], not late)  # unless it has grown, it says so
    shown = CliRunner().invoke(cli, ["forecast", "--purchase", "load", "--home", str(me.home.path)])
    assert [line.split()[1] for line in shown.stdout.splitlines()[-2:]] == TASK["target"]
    assert me.settle(give_up=True) == {}
    assert me.status().subscriptions[0].loss.gain > 0.25


@pytest.mark.parametrize("is_open_at_night", [True, False])
@pytest.mark.parametrize("plan", ["known_ahead", "baseline"])
def test_an_update_says_when_the_file_lacks_tomorrows_inputs(market, plan, is_open_at_night):
    file, (first, last, gate) = market.folder / "own.csv", DAYS[0]
    hour = (HOURS.astype(int) + 1) % 24  # in Berlin
    is_open = is_open_at_night | ((hour > 6) & (hour < 20))

    def grow(known, planned, rows):
        columns = {"north": (OWN[:, 0], known), "plan": (NOISE[0], planned)}
        table = {"time": HOURS.astype("M8[us]")}
        for name, (values, through) in columns.items():
            table[name] = np.where(np.datetime64(through) >= HOURS, values, np.nan)
        write_table({k: v[upto(rows)][is_open[upto(rows)]] for k, v in table.items()}, file)

    write(market.folder, first, last)
    market.seller("s", data=market.folder / "x.csv", gate="06:00", price=30, **ZONE)
    grow(*["2024-03-28T22"] * 3)
    named = {"baseline": "plan"} if plan == "baseline" else {"features": ["plan"], plan: ["plan"]}
    market.learner.buy(data=file, **TASK | {"target": "north", "quantiles": []} | named)
    today, noon = np.datetime64(first) - 1, np.datetime64(first) + 12
    for planned, rows, is_short in [
        (today, today, True),
        (noon, noon, True),
        (today, last, True),
        (last, last, False),
    ]:
        grow(gate, planned, rows)
        gaps = market.learner.update().gaps
        assert ["no inputs for" in gap.message for gap in gaps] == [True] * is_short


SHOP_HOURS = np.isin(
    (HOURS + (np.datetime64("2024-03-29T00") < HOURS)).astype(int) % 24, range(8, 18)
)
EVERY_HOUR = np.ones(len(HOURS), bool)


@pytest.mark.parametrize(
    ("has_row", "is_planned"),
    [
        pytest.param(EVERY_HOUR, SHOP_HOURS, id="empty nights, and the hours move"),
        pytest.param(SHOP_HOURS, EVERY_HOUR, id="no nights, and the hours move"),
        pytest.param(np.datetime64("2024-03-30T11") != HOURS, EVERY_HOUR, id="a skipped hour"),
    ],
)
def test_times_that_a_file_goes_without_are_no_gap(market, has_row, is_planned):
    file, (first, last, gate) = market.folder / "own.csv", DAYS[0]

    def grow(known, rows):
        north = np.where(is_planned & (np.datetime64(known) >= HOURS), OWN[:, 0], np.nan)
        plan = np.where(is_planned, NOISE[0], np.nan)
        table = {"time": HOURS.astype("M8[us]"), "north": north, "plan": plan}
        write_table({k: v[upto(rows)][has_row[upto(rows)]] for k, v in table.items()}, file)

    write(market.folder, first, last)
    market.seller("s", data=market.folder / "x.csv", gate="06:00", price=30, **ZONE)
    grow(*["2024-03-28T22"] * 2)
    market.learner.buy(data=file, **TASK | {"target": "north", "quantiles": [], "baseline": "plan"})
    grow(gate, last)
    assert market.learner.update().gaps == []


def test_an_update_says_when_the_clock_has_passed_a_gate_that_the_file_has_not(market, monkeypatch):
    me, seller = begin(market, {"price": 30})
    _, last, gate = DAYS[0]
    write(market.folder, np.datetime64(gate) + 3, last)
    seller.publish(name="x")
    for hours, expected in ((23, []), (24, ["late"])):
        now = int((np.datetime64(gate) + hours).astype("M8[us]").astype(np.int64))
        stopped = SimpleNamespace(now=lambda now=now: now, iso=clock.iso)
        monkeypatch.setattr("peer.live.forecasting.clock", stopped)
        assert [gap.cause for gap in me.update().gaps] == expected


@pytest.mark.parametrize("is_adaptive", [False, True])
@pytest.mark.slow
def test_the_daemon_forecasts_a_day_at_each_gate(market, is_adaptive):
    terms = {"value": 10_000, "budget": 900} if is_adaptive else {"purchase": "load"}
    learner = TASK | {"data": str(market.folder / "own.csv")}
    me, seller = begin(market, {"live": True}, live={"deadline": 30} | terms, learner=learner)
    market.start(me)
    pairs = []
    with me.daemon() as daemon, seller.daemon() as feed:
        wait_for(lambda: list(daemon.ticks()))
        for first, last, gate in DAYS:
            sold, own = (slice(upto(time).stop - 30, upto(time).stop) for time in (last, gate))
            feed.append("x", HOURS[sold], X[sold])
            early = daemon.observe(HOURS[own][:-1], OWN[own][:-1]).latest
            start = np.datetime64(first, "us").astype(np.int64)
            assert all(each.time < start for each in early.forecasts)
            tick = daemon.observe(HOURS[own][-1:], OWN[own][-1:]).latest
            made = [each for each in tick.forecasts if each.time >= start]
            rows = slice(upto(first).stop - 1, upto(last).stop)
            assert all(each.sellers == ["s"] for each in made)
            values = [[f.value for f in made if f.target == name] for name in TASK["target"]]
            pairs.append([np.transpose(values) / [1, 100], OWN[rows] / [1, 100]])
    forecast, actual = np.concatenate(pairs, axis=1)
    assert np.corrcoef(forecast.ravel(), actual.ravel())[0, 1] > 0.3
