import shutil

import numpy as np
import pytest

from peer import Peer, ladder
from peer.base import limits
from peer.base.errors import InputError
from peer.data.export import write_table
from peer.protocol.arrays import unpack
from tests.support import HOURS, SIGNALS, TIMES, edit_settings


@pytest.fixture
def seller(market):
    return market.seller("farm", require_firm=False)


def released(market, seller):
    """Everything that a buyer can get at the top rung."""
    client = market.client(seller)
    chunks = client.fetch(client.agree(client.offer(client.terms(epsilon=ladder.LN60))[0]))
    codes = [unpack(chunk.columns.cells.codes, np.uint8, (None, 1), "codes") for chunk in chunks]
    return client.preview(), np.concatenate(codes).tolist()


def test_asking_restarting_and_editing_never_draw_again(market, seller):
    first = released(market, seller)
    assert released(market, seller) == first
    market.stop(seller)
    write_table({"time": TIMES, "x": -SIGNALS[1]}, market.folder / "farm.csv")
    assert seller.publish(name="x").new_records == 0
    market.start(seller)
    assert released(market, seller) == first


def test_a_grown_file_draws_its_new_times_alone_with_no_restart(market, seller):
    preview, codes = released(market, seller)
    times = np.concatenate([TIMES, TIMES[-1] + 1 + np.arange(10)])
    write_table(
        {"time": times, "x": np.append(SIGNALS[1], np.ones(10))}, market.folder / "farm.csv"
    )
    assert seller.publish(name="x").new_records == 10
    later_preview, later_codes = released(market, seller)
    assert (later_preview, later_codes[:HOURS], len(later_codes)) == (preview, codes, HOURS + 10)


def test_rows_with_no_value_wait_until_they_have_one(market):
    seller, file = market.peer("patient"), market.folder / "a.csv"
    places = np.arange(HOURS)
    is_blank = (places % 100 == 50) | (places >= HOURS - 48)
    write_table({"time": TIMES, "x": np.where(is_blank, np.nan, SIGNALS[0])}, file)
    first = seller.publish(data=file, columns=["x"], epsilon=1)
    assert first.new_records == HOURS - is_blank.sum()
    assert first.summary["Empty"].startswith(f"{is_blank.sum()} more rows")
    write_table({"time": TIMES, "x": SIGNALS[0]}, file)
    assert seller.publish(data=file).new_records == is_blank.sum()  # by its stored settings
    assert seller.publish(name="a").new_records == 0


def test_nothing_is_drawn_or_listed_before_commit(market):
    seller = market.peer("careful")
    write_table({"time": TIMES, "x": SIGNALS[0]}, market.folder / "a.csv")
    publication = seller.prepare(data=market.folder / "a.csv", columns=["x"], epsilon=1)
    assert publication.new_records == HOURS
    assert (seller.home.ledger.count("drew"), seller.home.settings.seller) == (0, [])


def test_two_publishers_at_once_make_one_draw(market):
    seller = market.peer("twice")
    write_table({"time": TIMES, "x": SIGNALS[0]}, market.folder / "a.csv")
    settings = {"data": market.folder / "a.csv", "columns": ["x"], "epsilon": 1}
    first, second = seller.prepare(**settings), seller.prepare(**settings)
    first.commit()
    with pytest.raises(InputError, match="meanwhile"):
        second.commit()
    assert seller.home.ledger.count("drew") == 1


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        ('epsilon = 4.1\ntimezone = "Asia/Tokyo"', "`timezone` was 'UTC'"),
        ("epsilon = 8", "a higher cap needs a second draw"),
    ],
)
def test_settings_are_pinned_by_the_first_draw(seller, edit, complaint):
    edit_settings(seller, "epsilon = 4.1", edit)
    with pytest.raises(InputError, match=complaint):
        seller.publish(name="x")


def test_the_same_records_in_disguise_spend_again_only_when_told(market, seller):
    disguised = market.folder / "other.csv"
    write_table({"time": TIMES + 10_000, "z": SIGNALS[0]}, disguised)
    settings = {"data": disguised, "columns": ["z"], "epsilon": 1}
    with pytest.raises(InputError, match=r"already drawn .* from 4\.09 to 5\.09"):
        seller.publish(**settings)
    again = seller.publish(**settings, spend_again=True)
    assert again.total_epsilon == pytest.approx(ladder.LN60 + 1)
    assert "5.09" in again.summary["Running total"]


def test_shifting_the_files_own_times_is_no_way_to_a_second_draw(market, seller):
    write_table({"time": TIMES + HOURS, "x": SIGNALS[0]}, market.folder / "farm.csv")
    with pytest.raises(InputError, match="already drawn"):
        seller.publish(name="x")


def test_rows_published_a_day_at_a_time_are_known_in_a_copy(market):
    seller, path = market.peer("farm"), market.folder / "farm.csv"
    for rows in range(1000, 1500, 24):
        write_table({"time": TIMES[:rows], "x": SIGNALS[0, :rows]}, path)
        seller.publish(data=path, columns=["x"], epsilon=4.1)
    write_table({"time": TIMES[1000:1300], "x": SIGNALS[0, 1000:1300]}, market.folder / "new.csv")
    with pytest.raises(InputError, match="already drawn"):
        seller.prepare(data=market.folder / "new.csv", columns=["x"], epsilon=4.1)


def test_a_column_that_cycles_does_not_stop_a_routine_publish(market):
    seller, path = market.peer("farm"), market.folder / "farm.csv"
    columns = {"time": TIMES, "x": SIGNALS[0], "hour": np.arange(HOURS) % 24}
    for rows, new in ((1000, 1000), (1024, 24), (1192, 168)):
        write_table({name: values[:rows] for name, values in columns.items()}, path)
        assert seller.publish(data=path, columns=["x", "hour"], epsilon=4.1).new_records == new


def test_every_month_of_a_long_listing_is_known_in_a_copy(market):
    seller, path = market.peer("farm"), market.folder / "month.csv"
    times = TIMES[0] + np.arange(100_000)
    columns = dict(zip("abcdefgh", np.random.default_rng(0).random((8, len(times))), strict=True))
    write_table({"time": times, **columns}, market.folder / "all.parquet")
    seller.publish(data=market.folder / "all.parquet", columns=list(columns), epsilon=4.1)
    for month in np.arange(720 * 20).reshape(20, -1):
        write_table({"time": times[month], "a": columns["a"][month]}, path)
        with pytest.raises(InputError, match="already drawn"):
            seller.prepare(data=path, columns=["a"], epsilon=4.1)


def test_a_listing_past_the_limit_is_refused_before_its_draw(market, seller, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LISTINGS", 1)
    with pytest.raises(InputError, match="at most 1 listings"):
        seller.prepare(data=market.task["data"], columns=["y"], epsilon=1)
    assert seller.publish(name="x").new_records == 0


def test_other_records_are_no_second_draw(market, seller):
    write_table({"time": TIMES, "x": SIGNALS[1]}, market.folder / "other.csv")
    other = seller.publish(data=market.folder / "other.csv", columns=["x"], epsilon=1)
    assert other.total_epsilon == 1


@pytest.mark.parametrize("how", ["backup", "copy"])
def test_a_restored_seller_draws_nothing_from_before_unless_told(market, seller, how):
    place = market.folder / "restored"
    if how == "backup":
        seller.backup(market.folder / "farm.tar")
        Peer.restore(market.folder / "farm.tar", place).close()
    else:
        shutil.copytree(seller.home.path, place)
    before = released(market, seller)
    times = np.concatenate([TIMES, TIMES[-1] + 1 + np.arange(10)])
    write_table(
        {"time": times, "x": np.append(SIGNALS[0], np.ones(10))}, market.folder / "farm.csv"
    )
    assert seller.publish(name="x").new_records == 10
    market.stop(seller)
    restored = market.stack.enter_context(Peer(place))
    restored.resume()
    market.start(restored)
    assert restored.publish(name="x").new_records == 0
    assert released(market, restored) == before
    assert restored.publish(name="x", spend_again=True).new_records == 10
