"""The guard against second draws of a series."""

import numpy as np
import pytest

from peer.base.errors import InputError
from peer.data.export import write_table
from peer.kinds.columns.fingerprints import are_followed, directions_of, fingerprints
from peer.live.feed import Feed
from peer.protocol.envelope import RefusalError
from peer.seller.shelf import Shelf
from tests.column_market import HOUR, START, wander

RNG = np.random.default_rng(0)
ROWS = 9_000
TIMES = START + HOUR * np.arange(200_000)
NORMAL = RNG.normal(size=200_000)
POWER = 50 + 10 * wander(RNG, ROWS)
SHIFT = (np.arange(ROWS) % 24 >= 8) * 1.0


def prints(values, first_row=0):
    return fingerprints(TIMES[first_row:][: len(values)], values)


@pytest.mark.parametrize(
    "coarsen", [np.asarray, np.round, np.sign, np.cumsum, lambda x: np.maximum(np.round(x), 1)]
)
def test_fingerprints_match_the_same_series_only(coarsen):
    values = coarsen(NORMAL)
    own = prints(values[:100_000])
    assert len(own) > 100
    assert np.isin(prints(values[777:90_000], 777), own).mean() > 0.99
    assert not np.isin(prints(values[100_000:]), own).any()


@pytest.mark.parametrize(
    "disguise",
    [lambda x: 32 + 1.8 * x, np.negative, np.log, np.float32, lambda x: x.round(1), np.cumsum],
)
def test_fingerprints_see_through_units_rounding_and_times(disguise):
    assert np.isin(prints(disguise(POWER).astype(float), 5_000), prints(POWER)).sum() > 5


@pytest.mark.parametrize("values", [POWER, POWER.round(-1), SHIFT])
def test_a_row_that_is_added_is_not_taken_for_a_copy_of_those_before(values):
    for rows in range(900, 1_100):
        added = fingerprints(TIMES[: rows + 1], values[: rows + 1], np.arange(rows + 1) == rows)
        assert not np.isin(added, prints(values[:rows])).any()


def test_a_neighbour_is_no_copy():
    assert not np.isin(prints(POWER + 3 * wander(RNG, ROWS)), prints(POWER)).any()


def test_a_schedule_is_known_at_its_own_times_only():
    assert np.isin(prints(5 * SHIFT), prints(SHIFT)).all()
    assert len(prints(SHIFT)) > 10
    assert not np.isin(prints(SHIFT, 2), prints(SHIFT)).any()
    assert not len(prints(np.zeros(ROWS)))


@pytest.mark.parametrize("hold", [1, 2])
def test_neighbours_that_rise_and_fall_together_every_day_are_no_copies(hold):
    rng, day = np.random.default_rng(0), np.sin(np.arange(ROWS // hold) * np.pi / 6 + 0.1)
    first, second = (scale * (day + 0.02 * rng.normal(size=len(day))) for scale in (20, 25))
    if hold == 1:  # few states, which change at every step
        first, second = first.round(), second.round()
    assert not np.isin(prints(first.repeat(hold)), prints(second.repeat(hold))).any()


def test_a_working_week_is_no_copy_of_anothers_at_other_times():
    week = SHIFT * (np.arange(ROWS) // 24 % 7 < 5)
    assert not np.isin(prints(week), prints(week, 20_000)).any()


def test_a_meter_is_known_in_other_units_though_its_steps_are_often_equal():
    meter = (POWER / 5).round().cumsum()
    assert np.isin(prints(1.1 * meter), prints(meter)).mean() > 0.25


def test_directions_know_a_corrected_copy_and_tell_two_meters_apart():
    def follows(first, second):
        new = np.ones(ROWS, bool)
        stored = directions_of(TIMES[:ROWS], first[:, None], new)
        return are_followed(stored, TIMES[:ROWS], second[:, None], new)

    assert follows(POWER, np.where(np.arange(ROWS) % 600, POWER, 0))
    assert not follows(POWER.cumsum(), POWER[::-1].cumsum())


@pytest.fixture
def sell(market):
    def sell(name, table, file=None, **settings):
        rows = len(next(iter(table.values())))
        data = market.folder / f"{file or name}.csv"
        write_table({"time": TIMES[:rows].astype("M8[us]"), **table}, data)
        return sell.farm.publish(
            **{"name": name, "data": data, "columns": ["x"], "epsilon": 3} | settings
        )

    sell.farm = market.peer("farm")
    return sell


@pytest.mark.parametrize(
    ("first", "second"),
    [(POWER, 1000 * POWER), (SHIFT, SHIFT), (POWER, (POWER / 10).round()), (POWER // 8, -POWER)],
)
@pytest.mark.parametrize("release", ["values", "changes"])
def test_a_copy_in_another_file_is_refused(sell, first, second, release):
    sell("a", {"x": first})
    with pytest.raises(InputError, match="already drawn for the listing a"):
        sell("b", {"x": second}, release=release)


def test_a_copy_at_other_times_is_refused_even_under_its_own_name(sell):
    sell("a", {"x": POWER})
    later = {"time": TIMES[ROWS : 2 * ROWS].astype("M8[us]"), "x": 1000 * POWER}
    for name in "ba":
        with pytest.raises(InputError, match="already drawn for the listing a"):
            sell(name, later)


def test_rows_that_fill_gaps_are_not_taken_for_their_listings_own(sell):
    table, gaps = {"time": TIMES[:ROWS].astype("M8[us]"), "x": POWER}, np.arange(ROWS) % 170 == 99
    sell("a", {name: column[~gaps] for name, column in table.items()})
    assert sell("a", table).new_records == gaps.sum()


@pytest.mark.parametrize("hours", [1, 8, -8, 24])
@pytest.mark.parametrize("nights", ["empty", "absent", "filled"])
def test_a_file_whose_times_were_moved_is_refused(sell, hours, nights):
    is_day, times = (SHIFT > 0) | (nights == "filled"), TIMES[:ROWS].astype("M8[us]")
    rows = is_day | (nights == "empty")
    table = {"time": times[rows], "x": np.where(is_day, POWER, np.nan)[rows]}
    sell("a", table)
    with pytest.raises(InputError, match="already drawn for the listing a"):
        sell("a", table | {"time": table["time"] + np.timedelta64(hours, "h")})


def test_a_file_whose_latest_values_were_revised_may_grow(sell):
    provisional = POWER + (np.arange(ROWS) > 3_000) * np.random.default_rng(0).normal(size=ROWS)
    sell("a", {"x": provisional[:-24]})
    assert sell("a", {"x": POWER}).new_records == 24


def test_a_meters_file_may_keep_only_its_latest_rows(sell):
    times, readings = TIMES[:ROWS].astype("M8[us]"), np.cumsum(np.abs(POWER) + 1)
    sell("a", {"time": times[:-300], "x": readings[:-300]})
    assert sell("a", {"time": times[-500:], "x": readings[-500:]}).new_records == 300


def test_gaps_may_be_filled_in_twice(sell):
    places = np.arange(ROWS)
    many, few = (places < 4_000) & (places % 3 == 1), places % 900 == 600
    for gaps, new in ((many | few, (~(many | few)).sum()), (few, many.sum()), (False, few.sum())):
        assert sell("a", {"x": np.where(gaps, np.nan, POWER)}).new_records == new


def test_a_later_file_with_no_value_is_refused(sell):
    sell("a", {"x": POWER})
    later = {"time": TIMES[ROWS : ROWS + 24].astype("M8[us]"), "x": np.full(24, np.nan)}
    with pytest.raises(InputError, match="no value for sale in any row"):
        sell("a", later)


def test_a_close_neighbour_is_published(sell):
    sell("a", {"x": POWER})
    assert (
        sell("b", {"x": POWER + 1.5 * wander(RNG, ROWS)[::-1] + NORMAL[:ROWS]}).total_epsilon == 3
    )


def test_a_column_is_known_by_position_and_a_files_rows_add_up(sell):
    table = {"x": np.arange(120.0), "y": -np.arange(120.0)}  # too plain for fingerprints
    sell("a", table)
    with pytest.raises(InputError, match="already drawn for the listing a"):
        sell("b", table, "a", columns=[2])
    assert "ε = 6.00" in sell("b", table, "a", columns=[3]).summary["Total on each row"]


@pytest.mark.slow
def test_a_row_counts_twice_in_a_listing_of_changes(sell):
    assert (
        "ε = 6.00" in sell("a", {"x": POWER[:200]}, release="changes").summary["Total on each row"]
    )
    assert sell("b", {"x": POWER[:200]}, "a", spend_again=True).total_epsilon == 9


def test_the_series_of_a_long_table_are_other_records(sell):
    times = np.repeat(TIMES[:500], 2).astype("M8[us]")
    table = {"time": times, "site": np.tile(["n", "s"], 500), "x": POWER[:1_000]}
    sell("north", table, "sites", where="site=n")
    assert sell("south", table, "sites", where="site=s").total_epsilon == 3


def test_a_live_listing_that_is_fed_anothers_rows_stops_until_the_owner_agrees(sell):
    for name, history in (("a", NORMAL[:300]), ("b", NORMAL[300:600])):
        sell(name, {"x": history}, live=True)
    feed = Feed(sell.farm.home, Shelf(sell.farm.home))

    def feed_both(start, stop):
        for rows in (slice(row, row + 20) for row in range(start, stop, 20)):
            for name, unit in (("a", 1), ("b", 1000)):
                feed.append(name, (TIMES[rows], unit * POWER[rows, None]))

    with pytest.raises(InputError, match="b is fed records that a has drawn"):
        feed_both(300, 700)
    with pytest.raises(RefusalError, match="b is not live"):
        feed_both(700, 720)
    with pytest.raises(InputError, match="already drawn for the listing a"):
        sell.farm.publish(name="b")
    sell.farm.publish(name="b", spend_again=True)
    feed_both(720, 1_500)
    assert Shelf(sell.farm.home).items()["b"].stock.keys.max() == TIMES[1_499]
