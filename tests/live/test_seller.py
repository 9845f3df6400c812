import shutil
import time
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from peer import Peer, ladder, live
from peer.base import clock, limits
from peer.base.errors import InputError
from peer.daemon.serve import serving
from peer.data import following
from peer.data.export import write_table
from peer.data.source import Source
from peer.game.offers import Offer
from peer.live.feed import Feed, Streams
from peer.protocol import offers
from peer.seller import live_draws
from peer.seller.service import SellerService
from peer.seller.shelf import Shelf
from peer.transport.grpc_link import GrpcLink
from peer.v1 import live_pb2
from peer.v1 import market_pb2 as pb
from tests.support import HOURS, SIGNALS, TIMES, edit_settings, free_port

HOUR = 3_600_000_000
LAST = int(TIMES[-1].astype("M8[us]").astype(np.int64))


def hours(*counts):
    return TIMES[-1] + np.array(counts)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def drawn(seller):
    times = live_draws.times_after(seller.home.ledger, "x", 0)
    return ((times - LAST) // HOUR).tolist()


class Subscriber:
    """A live deal for the hours after the history."""

    def __init__(self, market, seller, rows=10, caller=None, epsilon=ladder.LN60, after=0):
        self.client = client = market.client(seller, caller)
        span = pb.LiveTerms(after=LAST + after * HOUR, through=LAST + (after + rows) * HOUR)
        subject = offers.subject(client.listings()[0], rows, live=span)
        self.terms = offers.to_wire(Offer(epsilon, 1000 * rows, 1), 0, subject)
        self.deal = client.agree(client.offer(self.terms)[0])
        link = GrpcLink(client.link.identity, seller.card(), 20, live.LIVE_SERVICE)
        self._link = market.stack.enter_context(closing(link))

    def rows(self, after=0):
        request = self._link.sign(live_pb2.Subscription(deal=self.deal, after=LAST + after * HOUR))
        for reply in self._link.stream("Subscribe", request, live_pb2.LiveRows, 600):
            cells = reply.body.cells
            times = (np.frombuffer(cells.times.data, np.int64) - LAST) // HOUR
            yield from zip(times.tolist(), cells.codes.data, strict=True)

    def settle(self, ticks, amount):
        owed = pb.Settlement(deal=self.deal, outcome=pb.OUTCOME_SETTLED, amount=amount, ticks=ticks)
        self.client.link.call("Settle", owed, pb.Countersignature)


@pytest.fixture
def seller(market):
    return market.seller("farm", live=True, require_firm=False)


@pytest.fixture
def owner(market, seller):
    return market.stack.enter_context(seller.daemon())


def test_each_time_is_drawn_once_whatever_order_rows_come_in(market, seller, owner):
    assert owner.append("x", hours(2, 1, 2), [0.1, 0.2, 0.3]) == 2  # out of order, and repeated
    assert owner.append("x", hours(2), [9.0]) == 0  # corrected
    assert owner.append("x", hours(5, 6), [0.5, None]) == 2  # after a gap, and empty
    assert owner.append("x", hours(4, 0), [0.4, 0.0]) == 0  # late
    assert owner.append("x", hours(10), [1.0]) == 1
    subscriber = Subscriber(market, seller)
    first = list(subscriber.rows())
    assert [hour for hour, _ in first] == drawn(seller) == [1, 2, 5, 6, 10]
    assert [code == 255 for _, code in first] == [False, False, False, True, False]
    market.stop(seller)
    market.start(seller)
    wait_for(lambda: owner.append("x", hours(10), [1.0]) == 0)
    assert list(Subscriber(market, seller).rows(after=2)) == first[2:]


def test_live_rows_join_the_history_and_publishing_draws_only_the_late_one(market, seller, owner):
    owner.append("x", hours(1, 3), [0.1, 0.3])
    with (market.folder / "farm.csv").open("a") as file:
        file.writelines(f"{hour}:00:00Z,0.5\n" for hour in hours(1, 2, 3))
    assert seller.publish(name="x").new_records == 1
    client = market.client(seller)
    cells = client.fetch(client.agree())[0].columns.cells
    times = np.frombuffer(cells.times.data, np.int64)
    assert ((times[HOURS:] - LAST) // HOUR).tolist() == [1, 3, 2]


def test_a_row_is_not_drawn_by_both_the_daemon_and_publish(market):
    seller = market.seller("farm", live=True, serve=False)
    with (market.folder / "farm.csv").open("a") as file:
        file.write(f"{hours(1)[0]}:00:00Z,0.5\n")
    publication = seller.prepare(name="x")
    market.start(seller)
    wait_for(lambda: drawn(seller) == [1])
    with pytest.raises(ValueError, match="the daemon drew"):
        publication.commit()


def test_a_copy_of_rows_that_were_only_drawn_live_is_recognised(market, seller, owner):
    times = hours(*range(1, 601))
    for start in range(0, 600, 20):
        owner.append("x", times[start : start + 20], SIGNALS[1, start : start + 20])
    copy = {"data": market.folder / "copy.csv", "name": "copy", "columns": ["z"], "epsilon": 3}
    write_table({"time": TIMES[:560], "z": SIGNALS[1, 40:600]}, copy["data"])
    with pytest.raises(ValueError, match=r"already drawn for the listing x.*4\.09 to 7\.09"):
        seller.publish(**copy)
    write_table({"time": times, "z": SIGNALS[2, :600]}, copy["data"])
    assert seller.publish(**copy).new_records == 600


def test_a_second_listing_of_a_column_goes_live_only_by_spending_again(market, seller):
    twin = {"data": market.folder / "farm.csv", "name": "twin", "columns": ["x"], "epsilon": 3}
    seller.publish(**twin, spend_again=True)
    edit_settings(seller, 'name = "twin"', 'name = "twin"\nlive = true')
    with pytest.raises(ValueError, match="--spend-again"):
        seller.publish(name="twin")
    assert seller.publish(name="twin", spend_again=True).consent


def test_a_full_listing_draws_no_more(seller, owner, refused, monkeypatch):
    """It would not count rows past the limit as drawn, and so draw them again at each start."""
    monkeypatch.setattr(limits, "MAX_SERIES_ROWS", HOURS + 2)
    assert owner.append("x", hours(1, 2), [1, 2]) == 2
    with refused("MALFORMED", "is full"):
        owner.append("x", hours(3), [3])
    assert drawn(seller) == [1, 2]


def test_following_outlasts_an_unforeseen_fault_and_logs_no_value(market, monkeypatch, caplog):
    def fails_once(*_arguments, **_options):
        monkeypatch.undo()
        raise ArithmeticError(value)

    seller, value = market.seller("farm", live=True, serve=False), "0.54321"
    with (market.folder / "farm.csv").open("a") as file:
        file.write(f"{hours(1)[0]}:00:00Z,{value}\n")
    monkeypatch.setattr(following, "read_series", fails_once)
    market.start(seller)
    wait_for(lambda: drawn(seller) == [1])
    assert "ArithmeticError" in caplog.text
    assert value not in caplog.text


def test_a_live_listing_is_not_published_with_a_mistyped_year(market):
    seller = market.seller("farm", live=True, serve=False)
    with (market.folder / "farm.csv").open("a") as file:
        file.write("2204-06-16T00:00:00Z,1\n")
    with pytest.raises(InputError, match="far past"):
        seller.publish(name="x")


def test_bad_rows_are_refused_whole(market, seller, owner, refused):
    for times, values, why in [
        (hours(1, 24 * 365 * 200), [1, 1], "far past"),
        (hours(1, 2), [1, np.inf], "past ±"),
        (hours(1), [[1, 2]], "one value for each of: x"),
    ]:
        with refused("MALFORMED", why):
            owner.append("x", times, values)
    stranger = GrpcLink(market.learner.home.identity, seller.card(), 20, live.FEED_SERVICE)
    with closing(stranger), refused("NOT_ALLOWED"):
        stranger.call("Append", live_pb2.NewRows(listing="x"), live_pb2.Appended)
    assert drawn(seller) == []


def test_nothing_is_drawn_live_until_the_owner_publishes_so(market, refused):
    seller = market.seller("farm")
    edit_settings(seller, "[[seller]]", "[[seller]]\nlive = true")
    with seller.daemon() as owner:
        with refused("NOT_FOR_SALE", "peer publish"):
            owner.append("x", hours(1), [1])
        assert not market.client(seller).listings()[0].live
        assert "without asking" in seller.publish(name="x").summary["Live"]
        assert owner.append("x", hours(1), [1]) == 1


def test_a_restored_home_draws_nothing_that_its_original_may_have(market, seller, refused):
    market.stop(seller)
    seller.home.ledger.checkpoint()
    shutil.copytree(seller.home.path, market.folder / "copy")
    with Peer(market.folder / "copy") as copy, copy.serve(), copy.daemon() as owner:
        with refused("NOT_FOR_SALE"):
            owner.append("x", hours(1), [1])
        copy.publish(name="x")
        assert owner.append("x", hours(1), [1]) == 0
        assert owner.append("x", [clock.to_datetime(clock.now())], [1]) == 1


@pytest.mark.parametrize(
    ("reason", "act"),
    [
        ("LISTING_CHANGED", lambda s: edit_settings(s, "epsilon = 4.1", "epsilon = 3")),
        ("UNKNOWN_LISTING", lambda s: edit_settings(s, "live = true", "live = true\nmay_buy = []")),
        ("UNTRUSTED", lambda s: (s.untrust("learner"), s.daemon().append("x", hours(2), [1]))),
    ],
)
def test_the_owners_controls_cut_a_stream(market, seller, owner, refused, reason, act):
    rows = Subscriber(market, seller).rows()
    owner.append("x", hours(1), [1])
    assert next(rows)[0] == 1
    act(seller)
    with refused(reason):
        next(rows)


def test_withdrawn_times_are_not_streamed(market, seller, owner):
    seller.withdraw("x", *(clock.to_datetime(LAST + hour * HOUR) for hour in (2, 3)))
    owner.append("x", hours(1, 2, 3), [1, 2, 3])
    assert [hour for hour, _ in Subscriber(market, seller, 3).rows()] == [1, 3]


def test_the_price_is_owed_pro_rata_and_a_short_count_stops_credit(market, seller, owner, refused):
    fair, mean = Subscriber(market, seller), Subscriber(market, seller)
    for hour in range(1, 11):
        owner.append("x", hours(hour), [1])
    assert len(list(fair.rows())) == len(list(mean.rows())) == 10
    with refused("WRONG_STATE"):
        fair.client.fetch(fair.deal)
    with refused("UNDERPAID"):
        fair.settle(9, 8999)
    with refused("MALFORMED"):
        fair.settle(11, 20_000)
    fair.settle(9, 9000)
    fair.terms.rows = 1
    with refused("MALFORMED"):
        fair.client.offer(fair.terms)
    mean.settle(0, 0)
    with refused("CREDIT_LIMIT"):
        mean.client.offer(mean.terms)


def test_contracts_of_one_row_are_not_free_for_ever(market, seller, owner, refused, monkeypatch):
    monkeypatch.setattr(limits, "UNCOUNTED_ROWS_FORGIVEN", 2)
    for hour, counted in enumerate([0, 1, 0, 0, 0]):
        subscriber = Subscriber(market, seller, 1, after=hour)
        owner.append("x", hours(hour + 1), [1])
        assert len(list(subscriber.rows(hour))) == 1
        subscriber.settle(counted, 1000 * counted)
    with refused("CREDIT_LIMIT"):
        subscriber.client.offer(subscriber.terms)
    seller.clear(market.learner.card().id)
    subscriber.client.offer(subscriber.terms)


def test_a_small_bad_debt_does_not_hide_the_short_contracts(market, refused, monkeypatch):
    monkeypatch.setattr(limits, "UNCOUNTED_ROWS_FORGIVEN", 2)
    seller = market.seller("farm", live=True, peer_settings={"credit_limit": 45})
    owner = market.stack.enter_context(seller.daemon())
    for after, rows in ((0, 4), (4, 1)):
        subscriber = Subscriber(market, seller, rows, after=after)
        for hour in range(after, after + rows):
            owner.append("x", hours(hour + 1), [1])
        assert len(list(subscriber.rows(after))) == rows
        subscriber.settle(0, 0)
    with refused("CREDIT_LIMIT"):
        subscriber.client.offer(subscriber.terms)


def test_a_change_that_comes_before_the_file_is_read_is_not_lost(market, monkeypatch):
    monkeypatch.setattr(Feed, "_follow", lambda _: None)
    seller = market.seller("farm", live=True, release="changes")
    with seller.daemon() as owner:
        owner.append("x", hours(1, 2), [0.5, 1.0])
    rows = list(Subscriber(market, seller, 2).rows())
    assert [code != 255 for _, code in rows] == [True, True]


def test_a_sellers_own_backlog_is_not_held_against_the_learner(market, seller, owner):
    subscriber = Subscriber(market, seller)
    owner.append("x", hours(*range(1, 11)), np.ones(10))
    assert len(list(subscriber.rows())) == 10
    subscriber.settle(0, 0)
    assert subscriber.client.offer(subscriber.terms)[1]


def test_a_file_of_one_row_is_followed_and_a_stuck_one_shows_in_the_status(market, seller):
    path = market.folder / "farm.csv"
    path.write_text(f"time,x\n{hours(1)[0]}:00,1.5\n")
    wait_for(lambda: drawn(seller) == [1])
    assert seller.status().listings[0].fault is None
    path.write_text(f"time,x\n{hours(2)[0]}:00,1.5\n{hours(3)[0]}:00,high\n")
    assert "'high'" in seller.status().listings[0].fault


@pytest.mark.parametrize("how", ["followed", "published"])
def test_one_seasons_days_are_not_drawn_again_an_hour_off(market, how):
    seller, path = market.peer("farm", address=f"127.0.0.1:{free_port()}"), market.folder / "d.csv"
    days = np.datetime64("2023-06-01", "s") + np.arange(402) * np.timedelta64(1, "D")
    write_table({"time": days[:400], "x": SIGNALS[0, :400]}, path)
    terms = {"columns": ["x"], "epsilon": 4.1, "timezone": "Europe/Berlin", "live": True}
    seller.publish(data=path, name="x", **terms)
    write_table({"time": days[-7:], "x": SIGNALS[0, 395:402]}, path)
    if how == "published":
        seller.publish(name="x")
    else:
        market.start(seller)
        wait_for(lambda: drawn(seller))
    (listing,) = seller.status().listings
    assert (listing.rows, listing.newest) == (402, f"{days[-1]}Z")


def test_a_lone_local_day_is_read_at_the_time_that_it_keeps(tmp_path):
    path = tmp_path / "daily.csv"
    source = Source(data=path, timezone="Europe/Berlin")
    follower = following.Follower(source, ["x"], 24 * HOUR, tmp_path)
    path.write_text("time,x\n2024-07-20,1\n")
    (alone,) = follower.poll().times
    path.write_text("time,x\n2024-07-20,1\n2024-07-21,2\n")
    assert follower.poll().times.tolist() == [alone, alone + 24 * HOUR]


def test_a_deal_is_not_overdue_while_its_period_runs(market, seller, owner):
    owner.append("x", hours(1), [1])
    subscriber = Subscriber(market, seller, 168)
    next(subscriber.rows())
    deal = seller.home.deals.get(subscriber.deal)
    assert [deal.is_bad_debt(clock.now() + days * 24 * HOUR) for days in (7, 9)] == [False, True]


def test_a_stalled_subscriber_holds_up_nobody_and_has_no_queue(market):
    seller = market.seller("farm", live=True, serve=False, cost=0)
    service = SellerService(seller.home, Shelf(seller.home))
    feed = Feed(seller.home, service.shelf)
    market.start(seller, serving(seller.home, service, feed=feed))
    reader, stalled = Subscriber(market, seller, 200), Subscriber(market, seller, 200)
    # What gRPC does once a caller's window is full: it stops asking the handler for more.
    asked = live_pb2.Subscription(deal=stalled.deal, after=LAST)
    call = SimpleNamespace(caller=market.learner.card(), body=asked, reply=lambda body: body)
    call.is_active = lambda: True
    handler = Streams(seller.home, service.shelf, feed).subscribe(call)
    rows = reader.rows()
    for hour in range(1, 201):
        feed.append("x", (np.array([LAST + hour * HOUR]), np.ones((1, 1))))
        assert next(rows)[0] == hour
        if hour == 1:
            next(handler)
    assert len(feed._tapes["x"].recent) == 64
    assert [part.cells.times.shape[0] for part in handler] == [199]


@pytest.mark.parametrize(
    ("day", "clock_hours"),
    [("2024-03-31", [0, 1, *range(3, 24)]), ("2024-10-27", [0, 1, 2, *range(2, 24)])],
)
def test_a_followed_file_has_23_and_25_hour_days(tmp_path, day, clock_hours):
    path = tmp_path / "local.csv"
    eve = np.datetime64(day) - 1
    path.write_text("time,x\n" + "".join(f"{eve} {hour:02}:00,1\n" for hour in range(24)))
    follower = following.Follower(
        Source(data=path, timezone="Europe/Berlin"), ["x"], HOUR, tmp_path
    )
    newest = [follower.poll().times[-1]]
    for hour in clock_hours:
        with path.open("a") as file:
            file.write(f"{day} {hour:02}:00,2\n")
        newest.append(follower.poll().times[-1])
    assert np.diff(newest).tolist() == [HOUR] * len(clock_hours)


def test_following_reads_only_the_end_and_survives_corrections_and_half_lines(tmp_path):
    path, times = tmp_path / "long.csv", np.datetime64("2020-01-01T00:00") + np.arange(30_003)
    path.write_text("time,x\n" + "".join(f"{time},1\n" for time in times[:-3]))
    follower = following.Follower(Source(data=path), ["x"], HOUR, tmp_path)
    assert len(follower.poll().times) == 30_000
    assert follower.poll() is None
    with path.open("a") as file:
        file.write(f"{times[-3]},2\n{times[-3]},7\n{times[-2]},3\n{times[-1]},4")
    series = follower.poll()
    assert len(series.times) < 4000
    assert series.values[-3:, 0].tolist() == [1, 2, 3]
    path.write_text(path.read_text().replace(",1\n", ",5\n") + "0\n")
    assert follower.poll().values[[0, -1], 0].tolist() == [5, 40]


@pytest.mark.parametrize("ahead", [0, 24])
def test_rows_that_are_still_empty_are_drawn_once_they_are_filled_in(market, ahead):
    seller = market.seller("farm", live=True, ahead=ahead)
    for later, expected in (([1, np.nan, np.nan], [1]), ([1, 2, np.nan], [1, 2])):
        rows = {"time": np.r_[TIMES, hours(1, 2, 3)], "x": np.r_[SIGNALS[0], later]}
        write_table(rows, market.folder / "farm.csv")
        wait_for(lambda wanted=expected: len(drawn(seller)) >= len(wanted))
        assert drawn(seller) == expected
