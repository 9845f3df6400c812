"""What a live period costs, and what it leaves the learner holding."""

import threading
import time
from datetime import UTC, datetime

import numpy as np
import pytest

from peer import ladder
from peer.base import clock
from peer.base.errors import UnreachableError
from peer.kinds.columns import held
from peer.live import receiver
from peer.live.feed import Streams
from peer.live.receiver import Receiver
from peer.live.state import Pace
from peer.protocol.scopes import Scope
from peer.seller.shelf import Shelf
from tests.live.test_market import Live, X, Y, at
from tests.live.test_seller import HOUR, LAST, Subscriber, hours, wait_for
from tests.support import HOURS, all_cells

DAY = 24 * HOUR


def held_hours(game, name="a"):
    holding = game.learner.home.holdings.of(game.sellers[name].card().id, "x")
    times = np.concatenate([held.cells(delivery).times for delivery in holding.deliveries])
    return sorted(((times[times > LAST] - LAST) // HOUR).tolist())


def add_to_file(game, first, last):
    with (game.market.folder / "own.csv").open("a") as file:
        ticks = range(first, last + 1)
        file.write("".join(f"{at(t)[0]}:00:00Z,{Y[HOURS - 1 + t]}\n" for t in ticks))


def feed(game, first, last, name="a"):
    for tick in range(first, last + 1):
        game.feed(tick, name)


def bad_debts(game, name="a"):
    return game.sellers[name].home.deals.bad_debts(game.learner.card().id, clock.now())


@pytest.mark.slow
def test_rows_paid_for_live_are_held_through_a_restart_and_never_sold_again(market):
    game = Live(market, period=6)
    seller = game.add("a", 0)
    game.learner.buy(value=10_000, budget=500)
    game.start()
    game.play(1, 2)
    game.owners["a"][0].append("x", at(3), [None])
    game.observe(3)
    market.stop(game.learner)
    game.start()
    game.play(4, 8)
    assert game.ticks() == [{"a": 5}, {"a": 2}]
    assert held_hours(game) == [1, 2, 4, 5, 6, 7, 8]

    holding = game.learner.home.holdings.of(seller.card().id, "x")
    assert holding.listing.column_listing.last_time == LAST + 8 * HOUR
    drawn = all_cells(Shelf(seller.home).items()["x"].stock, ladder.LN60)
    cells, _ = held.merged(holding.deliveries)
    assert (cells.codes == drawn.codes[np.isin(drawn.times, cells.times)]).all()
    deal = seller.home.deals.all()[-2]
    spans = Scope.paid_for(deal.contract.offer, deal.settlement).spans
    assert [hour for hour in range(9) if LAST + hour * HOUR in spans] == [1, 2, 4, 5, 6]

    assert [record.rows for record in game.learner.holdings()] == [HOURS + 7]
    assert np.isfinite(game.learner.export()["a.x"][-5:]).all()
    add_to_file(game, 1, 8)
    assert game.learner.fit().sellers[0].reused == HOURS + 7
    assert game.learner.buy(value=10_000, budget=500, again=True).spent < 0.2  # the empty row


def test_a_period_leaves_out_held_rows_and_reads_them_from_the_holdings(market):
    game = Live(market, period=8)
    game.add("a", 0)
    feed(game, 1, 3)
    game.learner.buy(value=10_000, budget=500, end=clock.to_datetime(LAST + 4 * HOUR))
    game.start()
    made = [game.observe(tick).latest for tick in (1, 2, 3)] + game.play(4, 8)
    assert [tick.forecasts[0].sellers for tick in made] == [["a"]] * 8
    assert game.ticks() == [{"a": 5}]
    assert held_hours(game) == list(range(1, 9))


@pytest.mark.slow
def test_a_backlog_signs_nothing_and_earns_no_bonus(market):
    game = Live(market, period=12, budget=10_000)
    seller = game.add("a", 0)
    game.start()
    game.play(1, 2)
    market.stop(game.learner)
    feed(game, 3, 60)
    add_to_file(game, 3, 60)
    game.start()
    game.hear("a", 60)
    wait_for(lambda: next(game.daemon.ticks()).time == LAST + 60 * HOUR)
    ticks = list(game.daemon.ticks(clock.to_datetime(LAST)))
    assert [tick.backlog for tick in ticks] == [False] * 2 + [True] * 57 + [False]
    first, second = game.finish().live.periods
    # The contract that was open is honoured, but only its timely ticks count for the bonus.
    assert (first.ticks, first.scored, first.sellers[0].ticks) == (2, 3, 12)
    assert first.sellers[0].bonus <= 1000 * 2 / 12 / 2
    assert (second.ticks, len(seller.ledger())) == (1, 2)
    assert not bad_debts(game)
    assert held_hours(game) == [*range(1, 13), 60]
    game.learner.buy(value=100_000, budget=5000)
    assert set(held_hours(game)) == set(range(1, 61))


def timely(lags, usual):
    pace, found = Pace(usual, usual), []
    for lag in lags:
        found.append(pace.keeps_up(lag, HOUR, HOUR))
        pace.note(lag, is_timely=found[-1])
    return found


@pytest.mark.parametrize("usual", [0, 2 * DAY])
def test_rows_sent_one_by_one_after_an_outage_are_a_backlog(usual):
    catching_up = [usual + behind * HOUR for behind in range(40 * 24, -1, -1)]
    assert timely(catching_up, usual) == [False] * (40 * 24) + [True]


def test_a_feed_that_stays_later_and_a_paused_replay_are_timely():
    assert timely([0, 5 * HOUR, 5 * HOUR, 5 * HOUR + 10**8], 0) == [True, False, True, True]
    assert all(timely([900 * DAY - HOUR, 903 * DAY, 903 * DAY - HOUR], 900 * DAY))


def test_a_market_that_kept_up_with_the_clock_takes_no_old_rows_for_a_replay(market, monkeypatch):
    game = Live(market, period=3)
    seller = game.add("a", 0)
    feed(game, 1, 12)
    game.start()
    game.observe(1)
    lag = clock.now() - LAST - 12 * HOUR
    game.running.progress.pace = Pace(lag, lag)
    monkeypatch.setattr("peer.live.state._REPLAY_LAG", 2**62)
    made = [game.observe(tick).latest for tick in range(2, 13)]
    assert [tick.backlog for tick in made] == [True] * 10 + [False]
    game.finish()
    assert len(seller.ledger()) == 2


def test_a_period_is_no_longer_than_a_seller_allows_and_quitting_pays_the_floor(market):
    game = Live(market, period=8784, value=1_000_000, budget=36_600)
    seller = game.add("a", 0, longest_period=10, min_price=40)
    game.add("brief", 1, longest_period=0.1)
    game.start()
    game.play(1, 1)
    (period,) = game.finish().live.periods
    assert (period.end, period.budget) == (clock.iso(LAST + 10 * DAY), 1000)
    (paid,) = period.sellers
    assert period.price / 240 < paid.paid - paid.bonus == 40
    assert seller.ledger()[0].amount == paid.paid
    assert not bad_debts(game)


def test_a_seller_declines_a_longer_period_and_refuses_less_than_its_floor(market, refused):
    seller = market.seller("farm", live=True, longest_period=1, min_price=50)
    with refused("NO_STANDING_OFFER"):
        Subscriber(market, seller, rows=25)
    subscriber = Subscriber(market, seller, rows=24)
    with seller.daemon() as owner:
        owner.append("x", hours(1), [1])
    next(subscriber.rows())
    subscriber.settle(1, 1000)  # its contract left the floor out, as release 1's do
    with refused("CREDIT_LIMIT"):
        subscriber.client.offer(subscriber.terms)


def test_the_count_of_rows_sent_outlasts_a_restart_and_counts_no_row_twice(market, refused):
    seller = market.seller("farm", live=True)
    fair, mean = Subscriber(market, seller), Subscriber(market, seller)
    with seller.daemon() as owner:
        for hour in range(1, 11):
            owner.append("x", hours(hour), [1])
    for subscriber in (fair, fair, fair, mean):
        assert len(list(subscriber.rows())) == 10
    market.stop(seller)
    market.start(seller)
    fair.client = mean.client = market.client(seller)
    fair.settle(4, 4000)
    assert fair.client.offer(fair.terms)[1]
    mean.settle(3, 3000)
    with refused("CREDIT_LIMIT"):
        mean.client.offer(mean.terms)


def test_a_seller_whose_every_row_is_late_sends_none_and_holds_no_grudge(market):
    game = Live(market, period=6)
    game.add("a", 0)
    game.start()
    game.play(1, 1)
    game.set_deadline(0.01)
    stream = game.receivers()["a"]
    for tick in range(2, 6):
        game.observe(tick)
        wait_for(lambda tick=tick: (stream._asked_after or 0) >= LAST + tick * HOUR)
        game.feed(tick)
    (period,) = game.finish().live.periods
    assert (period.sellers[0].ticks, period.sellers[0].late) == (1, 4)
    assert not bad_debts(game)


@pytest.mark.slow
@pytest.mark.parametrize("in_time", [0, 1])
def test_a_link_slower_than_the_deadline_makes_no_bad_debtor(market, monkeypatch, in_time):
    game, met, subscribed, subscribe = Live(market, period=12), [], [], Streams.subscribe

    def noting(streams, call):
        subscribed.append(call.body.after)
        return subscribe(streams, call)

    monkeypatch.setattr(Streams, "subscribe", noting)
    game.add("a", 0)
    game.start()
    game.owners["a"][0].append("x", at(1), [1.0 if in_time else None])
    game.observe(1)
    game.set_deadline(0.01)
    stream = game.receivers()["a"]

    def on_its_way(*_):
        met.append("row")
        wait_for(lambda: stream._is_outdated or stream._stopped.is_set())
        raise UnreachableError("the learner has hung up")

    monkeypatch.setattr(stream, "_accept", on_its_way)
    monkeypatch.setattr(receiver.log, "info", lambda *told: met.append(str(told)))
    for tick in range(2, 9):
        wait_for(lambda tick=tick: subscribed[-1] >= LAST + (tick - 1) * HOUR or tick == 2)
        game.feed(tick)
        wait_for(lambda tick=tick: met.count("row") == tick - 1 or "too late" in str(met))
        game.observe(tick)
    (period,) = game.finish().live.periods
    assert (period.sellers[0].ticks, met.count("row")) == (in_time, in_time + 3)
    assert not bad_debts(game)


def test_rows_that_came_with_no_tick_are_paid_for_when_the_learner_gives_up(market):
    game = Live(market)
    game.add("a", 0)
    game.start()
    game.play(1, 1)
    feed(game, 2, 8)
    game.hear("a", 8)
    assert game.ticks() == [{"a": 8}]
    assert not bad_debts(game)


def test_a_contract_signed_at_its_periods_last_tick_still_takes_its_rows(market, monkeypatch):
    game = Live(market, period=3, deadline=0.01)
    game.add("a", 0)
    may_listen, listen = threading.Event(), Receiver._listen
    monkeypatch.setattr(Receiver, "_listen", lambda stream: may_listen.wait() and listen(stream))
    game.start()
    game.play(1, 1)
    wait_for(game.receivers)
    # As if it had been signed while each tick waited.
    game.receivers()["a"].intake.started = time.monotonic() + 60
    game.play(2, 2)
    threading.Timer(0.2, may_listen.set).start()
    game.play(3, 3)
    assert game.ticks() == [{"a": 3}]
    assert not bad_debts(game)


def test_short_periods_repeat_their_terms_and_negotiate_now_and_then(market):
    game = Live(market, period=1)
    game.add("a", 0)
    game.start()
    game.play(1, 6)
    periods = game.finish().live.periods
    assert [period.rounds > 1 for period in periods] == [True, False, False, False, True, False]
    assert len({period.price for period in periods[:4]}) == 1
    assert [period.sellers[0].ticks for period in periods] == [1] * 6


def test_the_last_row_of_the_history_is_not_scored_when_it_is_read_again(market):
    game = Live(market, {"own_lags": [], "lags": [0]}, period=4)
    game.add("a", 0)
    game.start()
    feed(game, 1, 4)
    game.daemon.observe(at(1), [0.1])
    game.daemon.observe(at(0, 2, 3, 4), [0.5, 0.2, 0.3, 0.4])
    (period,) = game.finish().live.periods
    assert (period.ticks, period.scored) == (4, 4)


def test_a_mark_for_no_value_is_neither_scored_nor_read(market):
    game = Live(market, period=4)
    game.add("a", 0)
    game.start()
    feed(game, 1, 4)
    made = game.daemon.observe(at(1, 2, 3, 4), [0.1, -999, 0.3, 9999]).latest
    assert abs(made.forecasts[0].value) < 5
    (period,) = game.finish().live.periods
    assert (period.ticks, period.scored) == (4, 2)


def test_withdrawing_an_old_range_does_not_cut_a_stream(market):
    game = Live(market, period=4)
    seller = game.add("a", 0)
    game.start()
    game.play(1, 2)
    seller.withdraw("x", *(datetime(2024, 1, day, tzinfo=UTC) for day in (2, 3)))
    made = game.play(3, 6)
    assert [tick.forecasts[0].sellers for tick in made] == [["a"]] * 4
    assert game.ticks() == [{"a": 4}, {"a": 2}]


@pytest.mark.slow
def test_the_bonus_is_for_the_gain_less_its_standard_error(market):
    game = Live(market, period=300, budget=10_000)
    game.add("a", 0)
    game.owners["a"][0].append("x", at(*range(1, 301)), X[0, HOURS : HOURS + 300])
    game.learner.buy(value=10_000, budget=500, end=clock.to_datetime(LAST + 31 * HOUR))
    game.start()
    game.daemon.observe(at(*range(1, 301)), Y[HOURS : HOURS + 300])
    (period,) = game.finish().live.periods
    loss, (seller,) = period.loss, period.sellers
    assert 0.01 < loss.gain_error < loss.gain / 2
    sure = min(loss.gain, 0.9 * seller.shapley) - loss.gain_error  # a tenth of the rows were held
    assert seller.bonus == pytest.approx((1000 * sure - period.price) / 2, abs=0.011)


def test_a_seller_that_no_longer_earns_its_price_sits_out(market):
    game = Live(market, period=300, value=300, forgetting=0.9)
    game.add("a", 0, min_price=30)
    game.start()
    game.owners["a"][0].append("x", at(*range(1, 302)), np.random.default_rng(0).normal(size=301))
    game.daemon.observe(at(*range(1, 302)), Y[HOURS : HOURS + 301])
    assert game.ticks() == [{"a": 300}, {}]
