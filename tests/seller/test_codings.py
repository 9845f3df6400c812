"""What a learner gets of joint cells, changes, drifting series and forecasts."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from peer import Peer
from peer.base import clock
from peer.base.errors import InputError, ProtocolError
from peer.data.export import write_table
from peer.home.holdings import Holding
from peer.kinds.columns import KIND, held, wire
from peer.kinds.columns.codes import newest
from peer.kinds.columns.coding import Coding
from peer.ladder import LADDER, LN60
from peer.live.feed import Feed
from peer.privacy import cells
from peer.privacy.response import EMPTY
from peer.protocol.arrays import unpack
from peer.protocol.offers import outline
from peer.seller.shelf import Shelf
from tests.column_market import HOUR, START, deliver, series, wander
from tests.support import all_cells

RNG = np.random.default_rng(0)
ROWS = 12_000
TIMES = START + HOUR * np.arange(2 * ROWS)
WARMTH = wander(RNG, 2 * ROWS)
SKY = np.where(WARMTH + RNG.normal(size=2 * ROWS) / 2 > 0, "clear", "rain").astype("U20")


@pytest.fixture
def farm(market):
    return market.peer("farm")


def publish(farm, table, rows=None, **settings):
    file = farm.home.path.parent / "x.csv"
    length = rows or len(next(iter(table.values())))
    whole = {"time": TIMES.astype("M8[us]"), **table}
    write_table({name: column[:length] for name, column in whole.items()}, file)
    return farm.publish(**{"data": file, "columns": list(table), "epsilon": 8} | settings)


def stock(farm):
    return Shelf(farm.home).items()["x"].stock


def bought(*deliveries):
    found = held.Bought.of(Holding("", deliveries))
    return dict(zip(found.names, found.signal.values.T, strict=True))


def kept(decoded, true):
    return 1 - np.nanmean((decoded - true) ** 2) / np.nanvar(true)


def test_joint_cells_keep_what_split_columns_lose(market):
    table = {name: WARMTH[:ROWS] + RNG.normal(size=ROWS) / 2 for name in "abcd"}
    shares = []
    for separate in (False, True):
        publish(farm := market.peer(f"farm{separate}"), table, separate=separate)
        delivery = deliver(stock(farm), LN60)
        assert delivery.listing.HasField("column_listing") == separate
        shares.append(np.mean([kept(c, table[name]) for name, c in bought(delivery).items()]))
    assert shares[0] > 0.45 > 0.2 > shares[1]


def test_text_is_sold_by_its_common_categories_and_a_rare_one_leaves_no_trace(farm):
    sky, warmth = SKY.copy(), WARMTH.copy()
    sky[[7, ROWS + 7]], sky[9], warmth[11] = "a secret", "", np.nan
    publish(farm, {"sky": sky, "warmth": warmth}, ROWS)
    sky[ROWS:][sky[ROWS:] == "clear"] = "bright"  # a later file has other categories
    publish(farm, {"sky": sky, "warmth": warmth}, ROWS + 500)
    delivery = deliver(stock(farm), 8.0)
    columns = bought(delivery)
    assert set(columns) == {"sky=clear", "sky=rain", "warmth"}
    assert b"secret" not in delivery.listing.SerializeToString()
    assert np.flatnonzero(np.isnan(columns["sky=rain"])).tolist() == [9]
    assert np.flatnonzero(np.isnan(columns["warmth"])).tolist() == [11]
    assert kept(columns["sky=rain"], sky[: ROWS + 500] == "rain") > 0.7
    assert kept(columns["warmth"], warmth[: ROWS + 500]) > 0.6


@pytest.mark.parametrize(
    "values", [[[0.0, 0]], [[5.0, 1]] * 30, [[1.7e308, np.nan], [-1.7e308, 0]] * 99]
)
def test_no_table_makes_the_search_for_cells_fail(values):
    found = cells.find_cells(np.array(values), {1: ["a", "b"]}, 0.3, len(values))
    assert np.isfinite(found.centres).all()
    assert found.shares.min() > 1e-9
    assert cells.JointCells.of(found.arrays()).names("xy") == ("x", "y=(other)")


def test_changes_are_sold_across_batches_and_ticks_but_not_across_a_gap(farm):
    level = 1e4 + WARMTH.cumsum()
    level[100] = np.nan
    for rows in (ROWS, ROWS + 100):
        publish(farm, {"x": level}, rows, release="changes", live=True)
    feed = Feed(farm.home, Shelf(farm.home))
    for row in (*range(ROWS + 99, ROWS + 150), ROWS + 151):
        feed.append("x", (TIMES[[row]], level[[row], None]))
    changes = bought(deliver(stock(farm), 8.0))["x"]
    changes = np.insert(changes, 100, np.nan)  # a row with no value is not listed
    assert np.flatnonzero(np.isnan(changes)).tolist() == [0, 100, 101, ROWS + 150]
    assert kept(changes[:-1], WARMTH[: ROWS + 150]) > 0.9
    assert np.median(np.abs(changes[ROWS:-1] - WARMTH[ROWS : ROWS + 150])) < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("names", ["x", "xy"])
def test_a_series_that_leaves_its_range_gets_new_levels(farm, names):
    table = {name: np.repeat([1, 3], ROWS) * (50 + 10 * WARMTH) for name in names}
    publish(farm, table, ROWS)
    before = deliver(stock(farm), LN60)
    assert "of the new rows lie outside the levels' range" in publish(farm, table).summary["Drift"]
    after = deliver(stock(farm), 6.0)
    assert KIND.draw_of(before.listing) == KIND.draw_of(after.listing)
    assert after.listing.HasField("coded_listing")
    for deliveries in ((before, after), (after, before)):
        assert kept(bought(*deliveries)["x"][ROWS:], table["x"][ROWS:]) > 0.6

    # A reader that knows only the first levels sees an outage, and a client needs only the table.
    (chunk,) = after.chunks
    first = unpack(chunk.columns.cells.codes, np.uint8, (None, None), "")
    assert (first[ROWS:] == EMPTY).all()
    codes = held.cells(after).codes
    assert not wire.unpack_description(before.listing).codebooks()[6.0].knows(codes)
    table_of_values = unpack(outline(after.listing).decoded, np.float64, (11, len(names), None), "")
    assert kept(table_of_values[LADDER.index(6.0), 0, codes[:, 0]], table["x"]) > 0.85
    with pytest.raises(ProtocolError, match="levels that its listing lacks"):
        held.cells(replace(after, listing=before.listing))


def test_live_rows_get_new_levels_and_a_restart_keeps_them(farm):
    price = np.where(np.arange(2 * ROWS) < 1_000, 1, 3) * (50 + 10 * WARMTH)
    publish(farm, {"x": price}, 1_000, live=True)
    for starts in (range(1_000, 3_400, 100), range(3_400, 4_000, 100)):
        feed = Feed(farm.home, Shelf(farm.home))
        for rows in (slice(start, start + 100) for start in starts):
            feed.append("x", (TIMES[rows], price[rows, None]))
    assert np.mean(bought(deliver(stock(farm), 8.0))["x"][3_400:]) == pytest.approx(150, rel=0.15)


def test_a_season_that_returns_gets_its_old_levels():
    rows = np.arange(78_000)
    values = (np.random.default_rng(0).normal(size=len(rows)) + 8 * (rows // 6_000 % 2))[:, None]
    coding = Coding.found(newest(joint=False, changes=False), series(values[:6_000]))
    for window in np.split(values[6_000:], 12):
        coding = coding.after(coding.draw_later(window[:0], window, 1.0)[1])
    assert 2 <= len(coding.sets) <= 8


def test_a_steady_series_stays_readable_by_any_learner(farm):
    publish(farm, {"x": WARMTH}, ROWS)
    publish(farm, {"x": WARMTH})
    assert stock(farm).describe().HasField("column_listing")


def test_a_listing_in_the_wrong_arm_or_with_parted_cells_is_refused(farm):
    publish(farm, {"x": WARMTH, "y": -WARMTH}, 1_000)
    listing, sold = stock(farm).describe(), all_cells(stock(farm), 8.0)
    sold.codes[5] = 0, 1
    with pytest.raises(ProtocolError, match="its cell's code"):
        wire.unpack_cells(wire.pack_cells(sold), wire.unpack_description(listing).codebooks()[8.0])
    moved = type(listing)(rows=listing.rows, column_listing=listing.coded_listing)
    with pytest.raises(ProtocolError, match="must be a coded_listing"):
        wire.unpack_description(moved)
    listing.coded_listing.coding = "cells/9"
    with pytest.raises(ProtocolError, match="unknown"):
        wire.unpack_description(listing)


def test_a_file_of_forecasts_sells_the_newest_that_is_early_enough(farm):
    issued, lead = np.repeat(np.arange(2_000), 3), np.tile([1, 2, 3], 2_000)
    table = {
        "time": TIMES[issued + lead].astype("M8[us]"),
        "issued": TIMES[issued].astype("M8[us]"),
        "x": np.where(lead == 2, 1, -1) * WARMTH[issued + lead],
    }
    settings = {"columns": ["x"], "issued": "issued", "ahead": 2}
    publish(farm, table, **settings)
    assert wire.unpack_description(stock(farm).describe()).delay == -2 * HOUR
    assert kept(bought(deliver(stock(farm), 8.0))["x"][:-1], WARMTH[2:2_002]) > 0.8
    farm.home.settings_path.write_text(
        farm.home.settings_path.read_text().replace("ahead = 2", "ahead = 1")
    )
    with pytest.raises(InputError, match="`ahead` was 2"):
        farm.publish(name="x")


def test_a_restored_copy_leaves_the_forecasts_that_its_original_may_have_drawn(farm, tmp_path):
    times = (clock.now() // HOUR * HOUR + HOUR * np.arange(-500, 100)).astype("M8[us]")
    table = {"time": times, "x": WARMTH[:600]}
    publish(farm, table, 480, columns=["x"], ahead=24)
    farm.home.ledger.checkpoint()
    shutil.copytree(farm.home.path, tmp_path / "copy")
    publish(farm, table, columns=["x"], ahead=24)
    with Peer(tmp_path / "copy") as copy:
        assert copy.publish(name="x").new_records in (73, 74)  # the hour may just have turned


def test_rows_that_come_at_withdrawn_times_are_neither_counted_nor_streamed(farm):
    publish(farm, {"x": WARMTH}, 600, live=True)
    farm.withdraw("x", *(clock.to_datetime(int(TIMES[row])) for row in (590, 620)))
    assert publish(farm, {"x": WARMTH}, 610, live=True).new_records == 0
    feed = Feed(farm.home, shelf := Shelf(farm.home))
    assert feed.append("x", (TIMES[610:625], WARMTH[610:625, None])) == 5
    assert stock(farm).describe().rows == 605
    sent, _ = feed.rows(shelf.items()["x"], 8.0, int(TIMES[587]), int(TIMES[621]), 99)
    assert sent.times.tolist() == TIMES[[588, 589, 620, 621]].tolist()


@pytest.mark.parametrize("release", ["values", "changes"])
def test_no_live_value_becomes_an_empty_cell_by_its_size(farm, caplog, release):
    publish(farm, {"x": 50 + 10 * WARMTH}, 3_000, live=True, release=release)
    values = np.array([[50], [-999], [55], [99], [-998], [9999]])
    Feed(farm.home, Shelf(farm.home)).append("x", (TIMES[3_000:3_006], values))
    empty = np.flatnonzero(all_cells(stock(farm), 8.0).codes[3_000:] == EMPTY).tolist()
    assert empty == []
    assert "mark for no value" in caplog.text
    assert "999" not in caplog.text


def test_a_monthly_series_of_a_few_hundred_rows_lists_its_calendar(farm):
    months = (np.datetime64("1990-01") + np.arange(360)).astype("M8[D]")
    publish(farm, {"time": months.astype(str), "x": WARMTH[:360]}, columns=["x"])
    assert wire.unpack_description(stock(farm).describe()).spacing == "months=1 dates"
