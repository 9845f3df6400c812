"""A stored model's subscription, as a desk runs it from cron."""

import json
import threading
from datetime import UTC, datetime

import numpy as np
import pytest
from click.testing import CliRunner

from peer import Peer
from peer.base import clock
from peer.base.errors import InputError
from peer.cli.main import cli
from peer.data.export import write_table
from peer.home.deals import Deals
from peer.learner.deal import Dealer
from peer.report.page import write_home
from tests.live.test_seller import wait_for
from tests.support import edit_settings, free_port

# The history ends with 26 March, so day 6 is 1 April.
HISTORY, DAYS = 86, 100
HOURS = np.datetime64("2024-01-01T00") + np.arange(24 * (HISTORY + DAYS))
SOLD = dict(zip("ab", np.random.default_rng(1).normal(size=(2, len(HOURS))).round(3), strict=True))
SOLD["a"] *= 2
NOISE = 0.3 * np.random.default_rng(2).normal(size=len(HOURS))
TASK = {"target": "y", "horizons": [24], "lags": [1], "model": "linear", "name": "load"}
TASK |= {"value": 100_000, "budget": 2000, "epsilon": 4.1, "max_rounds": 6}


class Desk:
    """Each day it forecasts the next, whose target follows the sellers' values of this one."""

    def __init__(self, market, names="ab", task=None, terms=None, start=HOURS[0], **settings):
        self.market, self.times = market, HOURS + (start - HOURS[0])
        self.sold = {name: SOLD[name].copy() for name in names}
        self.y = np.roll(sum(self.sold.values()), 24) + NOISE
        self.me = market.learner = market.peer("desk", **settings)
        self.file, self.sellers = market.folder / "own.csv", {}
        for name in names:
            seller = self.sellers[name] = market.peer(name, address=f"127.0.0.1:{free_port()}")
            listed = {"name": "x", "columns": ["x"], "epsilon": 4.1, "price": 30} | (terms or {})
            seller.publish(data=self._write(name, 0), **listed)
            seller.trust(self.me.card())
            self.me.trust(seller.card())
            market.start(seller)
        self.task = TASK | {"data": self.file} | (task or {})
        self.observe(0)
        self.bought = self.me.buy(**self.task)
        last = self.me.home.deals.all()[-1]  # a round's offer has one rate for every seller
        self.daily = 24 * last.contract.offer.price / 100 / last.opening.new * self.bought.epsilon

    def _write(self, name, day):
        rows, path = slice(24 * (HISTORY + day)), self.market.folder / f"{name}.csv"
        write_table({"time": self.times[rows], "x": self.sold[name][rows]}, path)
        return path

    def observe(self, day):
        rows = slice(24 * (HISTORY + day))
        write_table({"time": self.times[rows], "y": self.y[rows]}, self.file)

    def publish(self, day, *names):
        for name in names or self.sellers:
            self._write(name, day)
            self.sellers[name].publish(name="x")

    def day(self, day, *names, **options):
        self.publish(day, *names)
        self.observe(day)
        return self.me.update(**{"purchase": "load"} | options)

    def periods(self, name):
        return [d for d in self.me.home.deals.all(peer=self.sellers[name].card().id) if d.is_live]

    def finish(self):
        """End the open period. Both sides' ledgers agree, and no seller bears a grudge."""
        assert self.me.settle(give_up=True) == {}
        own = {d.deal: (d.state, d.amount) for d in self.me.ledger() if d.state != "lapsed"}
        theirs = [d for seller in self.sellers.values() for d in seller.ledger()]
        assert own == {d.deal: (d.state, d.amount) for d in theirs if d.state != "lapsed"}
        for seller in self.sellers.values():
            assert not seller.home.deals.bad_debts(self.me.card().id, clock.now())
        return self.me.status().subscriptions

    def held(self):
        return {record.seller: record.rows // 24 - HISTORY for record in self.me.holdings()}

    def run(self, *words):
        return CliRunner().invoke(cli, [*map(str, words), "--home", str(self.me.home.path)])


def causes(update):
    return {gap.seller: gap.cause for gap in update.gaps}


@pytest.mark.slow
def test_updates_equal_predict_and_cost_one_deal_a_month_at_the_agreed_rate(market):
    desk, made = Desk(market), {}
    for day in (1, 2, 5, 6, 7, 20, 36):
        update = made[day] = desk.day(day)
        assert (update.gaps, update.notes) == ([], [])
        assert (update["time"] == HOURS[24 * (HISTORY + day) :][:24]).all()
    whole = desk.me.predict(purchase="load")  # with the rows of the open period
    assert list(whole) == list(update)
    for update in made.values():
        same = np.isin(whole["time"], update["time"])
        assert whole["forecast"][same] == pytest.approx(update["forecast"], abs=1e-12)
    (found,) = desk.finish()
    assert desk.held() == {"a": 36, "b": 36}
    assert [len(desk.periods(name)) for name in "ab"] == [3, 3]
    assert found.spent == pytest.approx(2 * 36 * desk.daily, rel=0.002)

    scored = np.concatenate([HOURS.searchsorted(made[day]["time"]) for day in (1, 2, 5, 6, 7, 20)])
    forecasts = np.concatenate([made[day]["forecast"] for day in (1, 2, 5, 6, 7, 20)])
    assert found.loss.market == pytest.approx(np.mean((forecasts - desk.y[scored]) ** 2))
    for period in found.periods[:2]:
        assert sum(part.shapley for part in period.sellers) == pytest.approx(period.loss.gain)
    ticks = desk.me.recorded("load", datetime(2024, 1, 1, tzinfo=UTC))
    assert [[f.value for f in tick.forecasts] for tick in ticks] == [
        pytest.approx(update["forecast"]) for update in made.values()
    ]


@pytest.mark.slow
def test_a_gap_names_its_seller_and_cause_and_is_caught_up(market):
    desk = Desk(market)
    desk.day(1)
    market.stop(desk.sellers["b"])
    desk.publish(2), desk.observe(2)
    output = market.folder / "out.csv"
    result = desk.run("update", "--purchase", "load", "-o", output)
    assert result.exit_code == 3
    assert "The forecasts lack b: " in result.stderr
    assert len(output.read_text().splitlines()) == 25
    assert causes(desk.day(7)) == {"b": "unreachable"}  # over the month's end
    market.start(desk.sellers["b"])
    late = desk.day(8, "b")
    assert causes(late) == {"a": "late"}
    assert "newest row is of 2024-04-02T23:00:00Z" in str(late.gaps[0])
    assert set(late["without"]) == {"a"}
    desk.publish(8)
    assert desk.run("update", "-o", output).exit_code == 0
    assert causes(desk.day(36)) == {}  # b's contract began in March, and so ends before April does
    desk.finish()
    assert desk.held() == {"a": 36, "b": 36}


@pytest.mark.slow
def test_a_price_that_rises_is_bargained_within_the_budget(market):
    desk = Desk(market)
    desk.day(1)
    edit_settings(desk.sellers["a"], "price = 30", "price = 1200")
    assert causes(desk.day(5)) == {}  # the contract stands
    refused = desk.day(6)
    assert causes(refused) == {"a": "price"}
    assert "that the period's `budget` allows" in str(refused.gaps[0])
    agreed = desk.day(7, budget=1800)
    assert causes(agreed) == {}
    assert "which the budget allows" in agreed.notes[0]
    assert 120_000 <= desk.periods("a")[-1].contract.offer.price <= 120_000 * 1.006
    assert desk.day(36).notes == []  # the new rate is now the agreed one
    desk.finish()
    assert desk.held() == {"a": 36, "b": 36}


def test_a_lower_cap_ends_the_contract_and_a_new_purchase_goes_on_at_that_rung(market):
    desk = Desk(market, "a")
    desk.day(1)
    edit_settings(desk.sellers["a"], "epsilon = 4.1", "epsilon = 3")
    update = desk.day(2)
    assert causes(update) == {"a": "cap"}
    assert "to ε = 3," in str(update.gaps[0])
    desk.me.buy(**desk.task | {"epsilon": 3})
    assert causes(desk.day(3)) == {}
    assert desk.periods("a")[-1].contract.offer.epsilon == 3
    desk.finish()


def test_withdrawals_of_rows_and_of_the_listing_are_told(market):
    desk = Desk(market)
    desk.day(1)
    desk.sellers["a"].withdraw("x", *(datetime(2024, 3, day, tzinfo=UTC) for day in (28, 29)))
    assert causes(desk.day(2)) == {"a": "withdrawn"}
    assert causes(desk.day(3)) == {}
    desk.sellers["b"].withdraw("x")
    assert causes(desk.day(4, "a")) == causes(desk.day(5, "a")) == {"b": "withdrawn"}
    desk.finish()
    assert desk.held() == {"a": 4, "b": 3}


def test_a_budget_is_never_passed_and_what_it_left_out_is_told(market):
    desk = Desk(market, monthly_budget=10_000)
    desk.day(5)
    update = desk.day(6, budget=45 * desk.daily)
    assert list(causes(update).values()) == ["budget"]
    assert "of the period's `budget` is left" in str(update.gaps[0])
    room = desk.me.home.deals.room() / 100
    edit_settings(desk.me, "monthly_budget = 10000", f"monthly_budget = {10_000 - room + 1:.2f}")
    assert "1.00 of `monthly_budget`" in str(desk.day(7, budget=60 * desk.daily).gaps[0])
    edit_settings(desk.me, "monthly_budget = ", "monthly_budget = 1")
    update = desk.day(
        25, budget=45 * desk.daily
    )  # the rest of the month fits, but not the missed days
    assert (causes(update), "do not fit the budget" in update.notes[0]) == ({}, True)
    assert sum(desk.periods(name)[-1].owed for name in "ab") <= 4500 * desk.daily


def test_either_side_can_end_it_at_the_end_of_a_period(market):
    desk = Desk(market)
    desk.day(1)
    edit_settings(desk.sellers["a"], "price = 30", "longest_period = 0\nprice = 30")
    assert set(desk.day(5, without=["b"])["without"]) == {""}
    update = desk.day(6, without=["b"])
    assert causes(update) == {"a": "refused"}
    assert "sells no further period" in str(update.gaps[0])
    assert update.notes == ["The forecasts go without b, as you asked."]
    assert [d.state for name in "ab" for d in desk.periods(name)] == ["settled"] * 2


def test_changed_terms_of_use_are_not_signed_unread(market):
    desk = Desk(market, "a")
    edit_settings(desk.sellers["a"], "price = 30", 'terms = "No resale."\nprice = 30')
    assert causes(desk.day(1)) == {"a": "terms"}
    assert desk.periods("a") == []


@pytest.mark.slow
def test_a_seller_that_stops_paying_is_named(market):
    desk = Desk(market)
    desk.sold["b"][24 * HISTORY :] *= -1  # five days are too few to be sure of mere noise
    for day in range(1, 6):
        desk.day(day)
    assert desk.day(6).notes[0].startswith("b no longer pays for itself")
    shown = desk.run("status").stdout
    assert all(word in shown for word in ("2024-03", "Claimed", "b no longer pays"))


def test_a_period_that_ends_early_is_worth_only_the_days_that_were_forecast(market):
    desk = Desk(market, "a")
    for day in range(6, 10):
        desk.day(day)
    april = desk.finish()[0].periods[-1]
    assert (april.start[:7], april.scored) == ("2024-04", 3 * 24)
    assert april.value == pytest.approx(TASK["value"] * 3 / HISTORY, rel=0.02)


def test_models_are_trained_and_tested_on_the_rows_of_an_open_period(market):
    desk = Desk(market, "a")
    desk.day(6), desk.day(34)

    def gains():
        task = desk.task | {"name": "other"}
        fitted, bought = desk.me.fit(**task), desk.me.buy(**task, again=True)
        tested = desk.me.backtest(**task, origins=2)
        return [fitted.loss.gain, bought.loss.gain, tested.loss.gain, fitted.sellers[0].reused]

    while_open = gains()
    desk.finish()
    assert while_open == pytest.approx(gains())
    assert min(while_open) > 0.1


@pytest.mark.parametrize("finish", ["buy", "settle"])
def test_a_purchase_that_broke_off_reads_an_open_periods_rows_too(market, monkeypatch, finish):
    desk = Desk(market, "a")
    desk.day(6), desk.day(34)
    other = market.peer("b", address=f"127.0.0.1:{free_port()}")
    table = {"time": desk.times[: 24 * (HISTORY + 34)], "x": SOLD["b"][: 24 * (HISTORY + 34)]}
    other.publish(data=table, name="x", columns=["x"], epsilon=4.1, price=1)
    other.trust(desk.me.card()), desk.me.trust(other.card()), market.start(other)
    task = desk.task | {"name": "other", "must_buy": ["b"]}

    def power_cut(*_arguments):
        raise SystemError

    with monkeypatch.context() as patch:
        patch.setattr(Deals, "owe", power_cut)
        with pytest.raises(SystemError):
            desk.me.buy(**task)
    desk.me.buy(**task) if finish == "buy" else desk.me.settle()
    reused = {seller.name: seller.reused for seller in desk.me.result("other").sellers}
    assert reused["a"] == 24 * (HISTORY + 34)


def test_a_file_of_another_form_is_read_by_the_settings_given_with_it(market):
    desk = Desk(market, "a")
    plain, other = desk.day(1), market.folder / "other.csv"
    other.write_text(desk.file.read_text().replace(",", ";").replace(".", ","), "utf-16")
    form = {"encoding": "utf-16", "decimal": ","}
    assert desk.me.update(other, **form)["forecast"] == pytest.approx(plain["forecast"])
    for command in ("predict", "update"):
        printed = desk.run(command, other, "--encoding", "utf-16", "--json").stdout
        assert json.loads(printed)["forecast"][-24:] == pytest.approx(plain["forecast"])
    with pytest.raises(InputError, match="`target` cannot differ"):
        desk.me.predict(target="x")


@pytest.mark.slow
def test_the_bonus_is_on_the_realised_gain(market):
    # At this rung hardly a value is noised, so that five days tell the same story every time.
    desk = Desk(market, task={"bonus": 0.001, "epsilon": 8}, terms={"epsilon": 8})
    desk.sold["b"][24 * HISTORY :] *= -0.4  # surely harmful, and yet the whole gain is clear
    for day in range(1, 7):
        desk.day(day)
    (found,) = desk.finish()
    march = found.periods[0]
    good, bad = march.sellers
    good, bad = (good, bad) if good.name == "a" else (bad, good)
    assert (bad.bonus, bad.shapley < 0) == (0, True)
    assert march.value == pytest.approx(100_000 * 5 / HISTORY, rel=0.01)
    sure = march.loss.gain - march.loss.gain_error
    assert good.bonus == pytest.approx(0.001 * (march.value * sure - 10 * desk.daily), abs=0.011)
    assert good.bonus > 0
    assert json.loads(desk.run("status", "--json").stdout)["subscriptions"][0]["model"] == "load"
    write_home(desk.me, page := market.folder / "page.html")
    assert "b no longer pays" in page.read_text()


def test_a_forecast_whose_period_was_ended_by_hand_is_scored_in_the_next(market):
    desk = Desk(market, "a")
    desk.day(1)
    desk.finish()
    desk.day(2)
    (found,) = desk.finish()
    assert [period.scored for period in found.periods] == [0, 24]
    assert found.periods[1].sellers[0].shapley == pytest.approx(found.loss.gain)


@pytest.mark.slow
def test_two_models_and_a_refit_share_one_contract(market):
    desk = Desk(market, "a")
    desk.me.fit(**desk.task | {"name": "other", "quantiles": [0.1, 0.9]})
    for day, order in ((1, "load other"), (2, "other load"), (5, "other"), (6, "other load")):
        desk.publish(day), desk.observe(day)
        for name in order.split():
            assert desk.me.update(purchase=name).gaps == []
    newer = desk.me.fit(**desk.task)
    assert desk.me.result("load").purchase == newer.purchase
    assert desk.day(7).gaps == []
    assert sum(found.spent for found in desk.finish()) == pytest.approx(7 * desk.daily, abs=0.03)
    assert (desk.held(), len(desk.periods("a"))) == ({"a": 7}, 2)
    with pytest.raises(InputError, match="the models are load, other"):
        desk.me.update(purchase="lode")


@pytest.mark.parametrize("terms", [{}, {"longest_period": 7}], ids=["a sample", "a week"])
def test_a_replay_of_rows_that_are_all_published_reads_none_early(market, terms):
    desk = Desk(market, "a", terms=terms)
    desk.publish(DAYS)
    for day in (1, 10, 30, 40):
        desk.observe(day)
        update = desk.me.update()
        assert (update.gaps, len(update["time"])) == ([], 24)
    desk.finish()
    assert 40 <= desk.held()["a"] <= 66
    assert desk.me.holdings()[0].paid - desk.bought.spent == pytest.approx(
        desk.held()["a"] * desk.daily, abs=0.2
    )
    desk.observe(3)
    with pytest.raises(InputError, match="an earlier update had one of 2024-05-05"):
        desk.me.update()


def test_a_contract_that_was_never_sent_is_replaced_once_its_offer_has_expired(market, monkeypatch):
    desk = Desk(market, "a")
    with monkeypatch.context() as patch:
        patch.setattr(Dealer, "agree", lambda *_: (_ for _ in ()).throw(InputError("cut off")))
        assert causes(desk.day(1)) == {"a": "refused"}
    with monkeypatch.context() as patch:
        now = clock.now
        patch.setattr(clock, "now", lambda: now() + 2 * 3_600_000_000)
        assert causes(desk.day(2)) == {}
        assert [deal.state for deal in desk.periods("a")] == ["lapsed", "delivered"]


def test_a_lost_store_fetches_the_open_contracts_rows_again_for_nothing(market):
    desk = Desk(market, "a")
    desk.day(2)
    (desk.me.home.path / "live.sqlite").unlink()
    assert desk.day(3).gaps == desk.day(6).gaps == []
    desk.finish()
    assert desk.held() == {"a": 6}
    assert sum(deal.owed for deal in desk.periods("a")) == pytest.approx(600 * desk.daily, abs=2)


def test_rows_that_are_called_ahead_earn_nothing_for_times_that_have_passed(market):
    today = np.datetime64(clock.now(), "us").astype("M8[D]").astype("M8[h]")
    task = {"horizons": [], "lags": [0], "bonus": 0.5}
    start = today - 24 * (HISTORY + 6)
    desk = Desk.__new__(Desk)
    desk.observe = lambda day: write_table(
        {"time": desk.times[: (n := 24 * (HISTORY + day)) + 24 * bool(day)]}
        | {"y": np.r_[SOLD["a"][:n] + NOISE[:n], np.full(24 * bool(day), np.nan)]},
        desk.file,
    )
    desk.__init__(market, "a", task, {"ahead": 48}, start)
    for day in (1, 2, 3):
        desk.publish(day + 1), desk.observe(day)
        assert desk.me.update().gaps == []
    assert desk.bought.plan.expected_bonus == 0
    lead = desk.me.survey(**desk.task).sellers[0].lead
    assert (lead.claimed, -73.1 < lead.real < -48.9) == (48, True)
    assert "claims 48 h; its newest row is" in desk.run("browse").stdout
    assert json.loads(desk.run("browse", "--json").stdout)["listings"][0]["lead"]["real"] < 0
    (found,) = desk.finish()
    assert found.loss is None
    assert all(deal.bonus == 0 for deal in desk.periods("a"))


@pytest.mark.slow
def test_the_daemon_serves_a_named_model_with_the_same_forecasts(market):
    live = {"purchase": "load", "deadline": 60}
    desk = Desk(market, "a", terms={"live": True}, listen=f"127.0.0.1:{free_port()}", live=live)
    market.start(desk.me)
    with desk.me.daemon() as daemon, desk.sellers["a"].daemon() as seller:
        wait_for(lambda: list(daemon.ticks()))
        for day in (1, 2, 6):
            rows = slice(24 * HISTORY, 24 * (HISTORY + day))
            feeding = threading.Timer(0.1, seller.append, ["x", HOURS[rows], SOLD["a"][rows]])
            feeding.start()
            tick = daemon.observe(HOURS[rows], desk.y[rows]).latest
            feeding.join()
            assert [forecast.sellers for forecast in tick.forecasts] == [["a"]] * 24
        with pytest.raises(InputError, match="a daemon or another `peer update` is serving load"):
            desk.me.update()
        assert ["a daemon" in why for why in desk.me.settle(give_up=True).values()] == [True]
        desk.observe(6)
        assert [f.value for f in tick.forecasts] == pytest.approx(
            desk.me.predict()["forecast"][-24:]
        )
        newer = desk.me.fit(**desk.task).purchase
        desk.observe(7)
        seller.append("x", HOURS[24 * HISTORY :][: 24 * 7], SOLD["a"][24 * HISTORY :][: 24 * 7])
        wait_for(lambda: next(daemon.ticks()).time > tick.time)
        wait_for(lambda: desk.me.status().subscriptions[0].periods[-1].purchase == newer)
    market.stop(desk.me)
    (found,) = desk.finish()
    assert (desk.held(), found.loss.gain > 0.5) == ({"a": 7}, True)


def test_a_rise_past_a_sellers_worth_needs_a_budget_of_the_learners_own(market):
    desk = Desk(market, task={"value": 5000, "budget": 100_000})
    desk.day(5)
    edit_settings(desk.sellers["b"], "price = 30", "price = 1200")
    assert "it is worth at your `value`" in str(desk.day(6).gaps[0])
    assert desk.day(7, budget=1500).gaps == []
    with pytest.raises(InputError, match="load reads no seller named c"):
        desk.me.update(without=["c"])


def test_a_minimum_price_is_paid_for_each_period_and_raises_no_rate(market):
    desk = Desk(market, "a", terms={"min_price": 20})
    assert "`min_price`, 20.00" in desk.day(5).notes[0]
    desk.day(6)
    desk.me.fit(**desk.task)
    desk.day(36)
    prices = [deal.contract.offer.price / 100 for deal in desk.periods("a")]
    assert prices == pytest.approx([20, 30 * desk.daily, 31 * desk.daily], abs=0.11)


@pytest.mark.parametrize(
    "dates",
    [
        np.arange("1970-01", "2020-01", dtype="M8[M]").astype("M8[D]"),
        np.busday_offset("2001-01-01", np.arange(1000)),
    ],
    ids=["months", "business days"],
)
def test_updates_follow_a_calendar_and_need_the_inputs_that_are_known_ahead(market, dates):
    x, plan = np.random.default_rng(4).normal(size=(2, len(dates))).round(3)
    y, sold, own = np.roll(x, 2) + plan, market.folder / "sold.csv", market.folder / "own.csv"

    def grow(rows, ahead=1):
        write_table({"time": dates[: rows - 1].astype(str), "x": x[: rows - 1]}, sold)
        target = np.r_[y[:rows], [np.nan] * ahead]
        table = {"time": dates.astype(str), "y": target, "plan": plan}
        write_table({name: column[: rows + ahead] for name, column in table.items()}, own)

    first = len(dates) - 40
    grow(first)
    listed = {"data": sold, "price": 30, "delay": 1, "timezone": "America/New_York"}
    seller, me = market.seller("a", **listed), market.learner
    task = {"features": ["plan"], "known_ahead": ["plan"], "horizons": [1], "lags": [2]}
    me.buy(**TASK | task | {"data": own, "timezone": "Europe/Berlin"})
    for rows in first + np.array([1, 2, 3, 4, 30, 31]):
        grow(rows)
        seller.publish(name="x")
        update = me.update()
        assert (update.gaps, update["time"].astype("M8[D]").tolist()) == ([], [dates[rows]])
        assert update["forecast"] == pytest.approx(me.predict()["forecast"][-1:])
    grow(rows + 1, ahead=0)
    with pytest.raises(InputError, match="no forecast can be made"):
        me.update()


def test_a_model_with_no_horizon_fails_once_its_file_has_no_time_to_forecast(market):
    market.seller("a")
    market.learner.buy(
        **TASK | {"data": market.folder / "learner.csv", "horizons": [], "lags": [0]}
    )
    with pytest.raises(InputError, match="add a row for each coming time"):
        market.learner.update()


@pytest.mark.parametrize("lost_days", [0, 1])
def test_a_restored_home_pays_for_no_row_twice_and_goes_on(market, lost_days):
    desk = Desk(market, "a")
    desk.sold["a"][24 * (HISTORY + 6) :][: 24 * lost_days] = np.nan
    desk.day(2)
    desk.me.backup(backup := market.folder / "backup")
    desk.day(8)
    desk.me = market.stack.enter_context(Peer.restore(backup, market.folder / "restored"))
    assert desk.day(9).gaps == []
    desk.finish()
    assert sum(deal.settlement.ticks for deal in desk.periods("a")) == (9 - lost_days) * 24


def test_a_debt_that_fell_overdue_while_cron_stood_still_is_settled_first(market, monkeypatch):
    desk = Desk(market, "a")
    desk.day(2)
    now = clock.now
    monkeypatch.setattr(clock, "now", lambda: now() + 20 * 86_400_000_000)
    assert desk.sellers["a"].home.deals.bad_debts(desk.me.card().id, clock.now())
    assert desk.day(22).gaps == []
