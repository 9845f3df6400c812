"""Live markets as forecasters run them: values known ahead, text, calendars and other codings."""

import numpy as np
import pytest
import tomli_w

from peer.base import clock
from peer.data.export import write_table
from peer.home import config
from peer.kinds.columns import held
from peer.testbed.run import run
from peer.testbed.scenario import Scenario
from tests.column_market import wander
from tests.live.test_market import Live, X, Y, at
from tests.live.test_seller import HOUR, LAST, wait_for
from tests.support import HOURS, TIMES


def replayed(folder, learner, seller, **live):
    """The seller's process draws real noise. At a lower ε, a few ticks can lose by chance."""
    scenario = {
        "learner": {"data": "own.csv", "target": "y", "value": 100_000, "budget": 8000} | learner,
        "live": {"value": 1000, "budget": 100, "deadline": 60} | live,
        "seller": [{"name": "s", "data": "sold.csv", "columns": ["x"], "epsilon": 8} | seller],
    }
    (folder / "live.toml").write_text(tomli_w.dumps(scenario))
    return run(config.load(Scenario, folder / "live.toml"))


@pytest.mark.slow
def test_a_later_row_of_a_followed_file_completes_one_that_was_sent_ahead(market):
    shifts = np.array(["day", "night"])[np.arange(HOURS + 9) // 3 % 2]
    y = Y[: HOURS + 9] + 5 * (shifts == "night")
    ours = Y[: HOURS + 9] + X[2, : HOURS + 9]
    task = {"features": ["shift"], "known_ahead": ["shift"], "baseline": "ours"}
    game, path = Live(market, task | {"horizons": [1]}, period=6), market.folder / "own.csv"
    write_table(
        {"time": TIMES, "y": y[:HOURS], "shift": shifts[:HOURS], "ours": ours[:HOURS]}, path
    )
    game.add("a", 0)
    game.start()
    for tick in range(1, 7):
        game.feed(tick)
        now, soon = (f"{time}:00:00Z" for time in at(tick, tick + 1))
        with path.open("a") as file:
            file.write(f"{soon},,{shifts[HOURS + tick]},{ours[HOURS + tick]}\n")
            file.write(f"{now},{y[HOURS - 1 + tick]},,\n")
        wait_for(lambda tick=tick: next(game.daemon.ticks()).time == LAST + tick * HOUR)
    made = [tick.forecasts[0].value for tick in game.daemon.ticks(clock.to_datetime(LAST))]
    assert made == pytest.approx(y[HOURS + 1 : HOURS + 7], abs=2.5)
    assert game.ticks() == [{"a": 6}]


@pytest.mark.slow
def test_issued_forecasts_whose_effect_only_a_sample_shows_are_bought_live(tmp_path):
    rng, rows = np.random.default_rng(0), 3000
    weather, days = wander(rng, rows), rng.choice(["work", "rest"], rows)
    y = np.minimum(weather**2, 2) + 2 * (days == "work") + 0.2 * rng.random(rows)
    write_table({"time": TIMES[:rows], "y": y, "day": days}, tmp_path / "own.csv")
    times, leads = np.repeat(TIMES[:rows], 2), np.tile([6, 1], rows)
    # The issue that comes too late to be sold is of no use.
    values = np.where(leads == 6, np.repeat(weather, 2), 0)
    write_table({"issued": times - leads, "time": times, "x": values}, tmp_path / "sold.csv")
    task = {"features": ["day"], "known_ahead": ["day"], "horizons": [6], "lags": [0]}
    task |= {"quantiles": [0.1, 0.5, 0.9], "max_rounds": 6}
    sold = {"issued": "issued", "ahead": 6, "cost": 0.01}
    result = replayed(tmp_path, task, sold, ticks=160, period=80)
    assert [period.sellers[0].ticks for period in result.live.periods] == [80, 74]
    assert result.loss.metric == "pinball loss"
    assert result.loss.gain > 0.4
    assert result.loss.alone < 0.24  # it is 0.3 without the kind of day


@pytest.mark.slow
@pytest.mark.parametrize(
    "dates",
    [
        np.arange("1900-01", "2000-01", dtype="M8[M]").astype("M8[D]"),
        np.busday_offset("2001-01-01", np.arange(1200)),
    ],
    ids=["months", "business days"],
)
def test_ticks_and_periods_follow_a_calendar(tmp_path, dates):
    x = np.random.default_rng(1).normal(size=len(dates))
    write_table({"time": dates.astype(str), "y": np.roll(x, 1)}, tmp_path / "own.csv")
    write_table({"time": dates.astype(str), "x": x}, tmp_path / "sold.csv")
    task = {"lags": [1], "model": "linear", "max_rounds": 4, "timezone": "Europe/Berlin"}
    sold = {"cost": 0.01, "longest_period": 366, "timezone": "America/New_York"}
    result = replayed(tmp_path, task, sold, ticks=21, period=7)
    periods = result.live.periods
    assert [(p.ticks, p.scored, p.sellers[0].ticks) for p in periods] == [(7, 7, 7)] * 3
    errors = result.loss.scores["mae"]  # one noised tick can outweigh the rest when squared
    assert errors.market < 0.7 * errors.alone


@pytest.mark.slow
def test_changes_are_read_live(tmp_path):
    steps = np.random.default_rng(2).normal(size=2000)
    write_table({"time": TIMES[:2000], "y": np.roll(steps, 1)}, tmp_path / "own.csv")
    write_table({"time": TIMES[:2000], "x": steps.cumsum()}, tmp_path / "sold.csv")
    task = {"lags": [1], "model": "linear", "max_rounds": 4}
    result = replayed(tmp_path, task, {"release": "changes", "cost": 0.01}, ticks=300, period=150)
    assert result.sellers[0].ticks == 300
    assert result.loss.gain > 0.3


def test_levels_that_a_listing_gains_in_mid_period_are_decoded_and_held(market):
    game = Live(market, period=3000)
    seller = game.add("a", 0, longest_period=366)
    game.start()
    game.play(1, 1)
    for ticks in (range(2, 2900), range(2900, 3001)):
        drifted = 100 + np.random.default_rng(3).normal(size=len(ticks))
        game.owners["a"][0].append("x", at(*ticks), drifted)
    game.hear("a", 3000)
    assert game.ticks() == [{"a": 3000}]
    found = held.Bought.of(game.learner.home.holdings.of(seller.card().id, "x"))
    assert found.signal.values[-100:].mean() > 50


def test_a_required_seller_is_bought_whatever_the_survey_says(market):
    game = Live(market, {"must_buy": ["junk"]}, period=2)
    game.add("junk", 2)
    game.add("other", 2)
    game.start()
    game.play(1, 4)
    assert game.ticks() == [{"junk": 2}] * 2
