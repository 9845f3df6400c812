import json
import subprocess
import threading
from contextlib import closing, suppress
from dataclasses import replace
from datetime import UTC, datetime
from unittest import mock

import numpy as np
import pytest
import tomli_w
from click.testing import CliRunner

import peer
from peer import PeerError, live
from peer.base import limits
from peer.base.errors import StorageError
from peer.cli.main import cli
from peer.data.export import write_table
from peer.home import config
from peer.learner import history, survey
from peer.live import loop, pay
from peer.live.store import Store
from peer.seller import live_draws
from peer.testbed.run import run
from peer.testbed.scenario import Scenario
from peer.v1 import live_pb2
from tests.live.test_seller import wait_for
from tests.support import HOURS, SIGNALS, TIMES, edit_settings, free_port

# The target is made of the sellers' signals of one step before.
X = np.hstack([SIGNALS, np.random.default_rng(3).standard_normal((4, 400))])
Y = np.roll(X[0] + X[1], 1) + 0.3 * X[3]
TASK = {"target": "y", "own_lags": [1], "lags": [1], "max_rounds": 6, "epsilon": 4.1}
TASK |= {"model": "linear", "bonus": 0.5}


def at(*ticks):
    return TIMES[-1] + np.array(ticks)


class Live:
    """Tick 1 is the first hour after the history."""

    def __init__(self, market, task=None, shift=0, **terms):
        self.market, self.sellers, self.owners = market, {}, {}
        write_table({"time": TIMES, "y": np.roll(Y, shift)[:HOURS]}, market.folder / "own.csv")
        task = TASK | {"data": str(market.folder / "own.csv")} | (task or {})
        terms = {"period": 10, "value": 1000, "budget": 100, "deadline": 60} | terms
        listen = f"127.0.0.1:{free_port()}"
        market.learner = self.learner = market.peer("live", listen=listen, learner=task, live=terms)
        self.daemon = market.stack.enter_context(self.learner.daemon())

    def add(self, name, signal, **terms):
        seller = self.market.seller(name, signal, live=True, cost=0.01, **terms)
        self.sellers[name] = seller
        self.owners[name] = self.market.stack.enter_context(seller.daemon()), signal
        return seller

    def start(self):
        with mock.patch.object(loop, "MarketLoop", self._noting(loop.MarketLoop)):
            self.market.start(self.learner)

    def _noting(self, make):
        def made(*arguments):
            self._loop = make(*arguments)
            return self._loop

        return made

    @property
    def running(self):
        return self._loop.market

    def receivers(self):
        return {each.intake.sold.name: each for each in list(self.running.receivers.values())}

    def set_deadline(self, seconds):
        self.running.terms = self.running.terms.model_copy(update={"deadline": seconds})

    def hear(self, name, tick):
        """Wait until the learner has this seller's row for a tick."""
        time = int(at(tick).astype("M8[us]").astype(int)[0])
        wait_for(lambda: (found := self.receivers().get(name)) and found.intake.has_answered(time))

    def feed(self, tick, *names):
        for name in names or self.owners:
            owner, signal = self.owners[name]
            owner.append("x", at(tick), [X[signal, HOURS - 1 + tick]])

    def observe(self, tick):
        return self.daemon.observe(at(tick), [Y[HOURS - 1 + tick]])

    def play(self, first, last, *names):
        made = []
        for tick in range(first, last + 1):
            self.feed(tick, *names)
            made.append(self.observe(tick).latest)
        return made

    def finish(self):
        self.market.stop(self.learner)
        assert self.learner.settle(give_up=True) == {}
        own = {deal.deal: (deal.state, deal.amount) for deal in self.learner.ledger()}
        theirs = {d.deal: (d.state, d.amount) for s in self.sellers.values() for d in s.ledger()}
        assert {d: v for d, v in own.items() if d in theirs or v[0] != "lapsed"} == theirs
        return self.learner.result()

    def ticks(self):
        periods = self.finish().live.periods
        return [{seller.name: seller.ticks for seller in period.sellers} for period in periods]


@pytest.mark.slow
def test_periods_pay_by_receipt_within_the_budget_as_sellers_come_and_go(market):
    game = Live(market, period=20)
    game.add("a", 0)
    game.add("junk", 2)
    bought = game.learner.buy(value=10_000, budget=500)
    game.start()
    made = game.play(1, 1)
    game.add("b", 1)
    made += game.play(2, 40)
    result = game.finish()
    first, second = result.live.periods
    assert [sorted(tick.forecasts[0].sellers) for tick in made] == [["a"]] * 20 + [["a", "b"]] * 20
    assert {seller.name: seller.ticks for seller in result.sellers} == {"a": 40, "junk": 0, "b": 20}
    errors = np.array([tick.forecasts[0].value for tick in made[19:39]]) - Y[HOURS + 20 :][:20]
    assert second.loss.market == pytest.approx(np.mean(errors**2))
    assert 0 < first.spent <= 100
    assert 0 < second.spent <= 100
    assert result.spent == pytest.approx(bought.spent + first.spent + second.spent)
    assert result.spent == pytest.approx(sum(deal.amount for deal in game.learner.ledger()))
    assert second.trace[-1].coefficients["b.x lag 1"] == pytest.approx(1, abs=0.4)
    receipt = market.folder / "receipt.json"
    deal = next(seller.deal for seller in second.sellers if seller.name == "b")
    receipt.write_text(game.sellers["b"].receipt(deal))
    assert peer.verify(receipt).amount >= second.price


def test_a_late_value_is_neither_used_nor_paid_and_silence_costs_one_deadline(market):
    game = Live(market, period=8)
    game.add("a", 0)
    game.add("b", 1)
    game.start()
    game.play(1, 2)
    game.feed(3, "a")
    game.hear("a", 3)
    game.set_deadline(0.01)
    silent = [game.observe(3).latest]
    game.set_deadline(3600)  # which no later tick waits for
    silent += game.play(4, 6, "a")
    assert [tick.forecasts[0].sellers for tick in silent] == [["a"]] * 4
    # Tick 6 did not wait, but its deadline has not passed, so that value is paid for.
    game.owners["b"][0].append("x", at(3, 4, 5, 6, 7), [9, 9, 9, 9, 0])
    game.hear("b", 7)
    back = game.play(7, 8)
    assert [len(tick.values) for tick in back] == [3, 2]
    assert [tick.forecasts[0].sellers for tick in back].count(["a"]) == 0
    (period,) = game.finish().live.periods
    late = next(seller for seller in period.sellers if seller.name == "b")
    assert (late.ticks, late.late) == (5, 3)
    assert late.paid - late.bonus == pytest.approx(period.price * 5 / 8, abs=0.011)


def test_a_seller_that_turns_harmful_or_sends_nothing_sits_out(market):
    game = Live(market, period=150)
    game.add("a", 0)
    game.add("turncoat", 1)
    game.start()
    game.owners["a"][0].append("x", at(*range(1, 151)), np.full(150, np.nan))
    game.owners["turncoat"][0].append("x", at(*range(1, 151)), -X[1, HOURS : HOURS + 150])
    game.daemon.observe(at(*range(1, 152)), Y[HOURS : HOURS + 151])
    assert game.ticks() == [{"a": 0, "turncoat": 150}, {}]


def test_the_learners_own_repeats_gaps_late_rows_and_corrections(market):
    game = Live(market, period=10)
    game.add("a", 0)
    game.start()
    game.owners["a"][0].append("x", at(*range(1, 26)), X[0, HOURS : HOURS + 25])
    assert game.daemon.observe(at(2, 1, 2), [0.2, 0.1, 9]).ticks == 2  # out of order, and repeated
    assert game.daemon.observe(at(3), [None]).ticks == 1  # empty, and still forecast from
    before = game.daemon.observe(at(6), [0.6]).latest  # after a gap
    assert game.learner.status().period.scored == 2
    late = game.daemon.observe(at(2, 3, 4), [5, 0.3, 0.4])  # one corrected, and two late
    assert (late.ticks, late.latest) == (0, before)
    assert game.learner.status().period.scored == 4
    assert game.observe(25).latest.forecasts[0].sellers == ["a"]  # past the period's end
    times = [tick.time for tick in game.daemon.ticks(datetime(2020, 1, 1, tzinfo=UTC))]
    assert times == at(0, 1, 2, 3, 6, 25).astype("M8[us]").astype(int).tolist()
    assert game.ticks() == [{"a": 10}, {"a": 1}]


def test_a_tick_reads_nothing_from_sellers_that_are_ahead(market):
    game = Live(market, {"horizons": [1, 2], "lags": [1, 2], "must_buy": ["a"]}, shift=1)
    game.add("a", 0, delay=1)
    game.start()
    game.owners["a"][0].append("x", at(*range(1, 11)), np.ones(10))
    game.observe(1)
    for tick in (game.observe(number).latest for number in (2, 3, 4)):
        assert [value.time for value in tick.values] == [tick.time - 3_600_000_000]
        assert [(f.time - tick.time) // 3_600_000_000 for f in tick.forecasts] == [1, 2]


def test_a_new_delay_does_not_sell_a_row_twice(market):
    game = Live(market, {"lags": [1, 2]}, shift=1, period=3)
    seller = game.add("a", 0)
    game.start()
    game.play(1, 2)
    edit_settings(seller, "live = true", "live = true\ndelay = 1")
    game.play(3, 6)
    assert game.ticks() == [{"a": 3}, {"a": 2}]


def test_the_largest_value_allowed_stops_no_tick(market):
    game = Live(market, period=5)
    game.add("a", 0)
    game.start()
    game.owners["a"][0].append("x", at(*range(1, 11)), X[0, HOURS : HOURS + 10])
    made = game.daemon.observe(at(*range(1, 11)), [0, limits.MAX_LIVE_VALUE, *np.zeros(8)])
    assert abs(made.latest.forecasts[0].value) < 10
    assert game.ticks() == [{"a": 5}, {"a": 5}]


def test_terms_and_approval_bind_a_live_contract(market):
    game = Live(market, deadline=0.3)
    game.add("terms", 0, terms="No resale.")
    careful = game.add("careful", 1, approval=True)
    game.start()
    assert game.play(1, 1)[0].forecasts[0].sellers == []
    wait_for(careful.waiting)
    careful.approve(careful.waiting()[0].deal)
    wait_for(lambda: careful.ledger()[0].state == "delivered")
    game.feed(2)
    game.hear("careful", 2)
    assert game.observe(2).latest.forecasts[0].sellers == ["careful"]
    assert game.sellers["terms"].ledger() == []


@pytest.mark.slow
@pytest.mark.parametrize("step", ["save", "record_period"])
def test_a_failure_at_any_write_loses_no_tick_and_pays_none_twice(market, monkeypatch, step):
    game = Live(market, period=2)
    game.add("a", 0)
    game.start()
    owner = Store if step == "save" else history
    real, seen = getattr(owner, step), set()

    def fails_once(*arguments, **options):
        now = arguments[2 if step == "save" else 1]
        place = (now.time, len(arguments), bool(now.contracts)) if step == "save" else now
        if place not in seen:
            seen.add(place)
            raise StorageError("the disk is full")
        return real(*arguments, **options)

    monkeypatch.setattr(owner, step, fails_once)
    for tick in range(1, 5):
        game.feed(tick)
        for _ in range(8):
            with suppress(PeerError):
                game.observe(tick)
    monkeypatch.undo()
    assert seen
    assert game.ticks() == [{"a": 2}, {"a": 2}]


@pytest.mark.slow
def test_killing_either_side_loses_no_tick_and_pays_and_draws_none_twice(market):
    game = Live(market, period=6)
    seller = game.add("a", 0, serve=False)
    quiet = {"stderr": subprocess.DEVNULL}
    processes = {side: market.spawn(side, **quiet) for side in (seller, game.learner)}

    def insist(act):
        def worked():
            with suppress(PeerError):
                return act() or True

        wait_for(worked)

    def restart(side):
        processes[side].kill()
        processes[side].wait()
        processes[side] = market.spawn(side, **quiet)

    for tick in range(1, 13):
        if victim := {3: seller, 6: game.learner, 9: game.learner}.get(tick):
            killer = threading.Timer(0.004, restart, [victim])  # somewhere within the tick
            killer.start()
        insist(lambda tick=tick: game.play(tick, tick))
        if victim:
            killer.join()
    processes[game.learner].kill()
    processes[game.learner].wait()
    assert game.learner.settle(give_up=True) == {}
    result = game.learner.result()
    assert [(p.ticks, p.scored, p.sellers[0].ticks) for p in result.live.periods] == [(6, 6, 6)] * 2
    assert sum(deal.amount for deal in seller.ledger()) == pytest.approx(result.spent)
    assert live_draws.count(seller.home.ledger, "x") == 12


def test_a_period_that_ended_early_is_not_bought_again(market, monkeypatch):
    game = Live(market)
    game.add("a", 0)
    game.start()
    game.owners["a"][0].append("x", at(*range(1, 13)), np.ones(12))
    game.observe(1)
    game.hear("a", 10)
    monkeypatch.setattr(pay, "STALLED_SECONDS", -(10**6))
    wait_for(lambda: not game.running.setup.period)
    monkeypatch.undo()
    game.daemon.observe(at(*range(2, 12)), np.zeros(10))
    assert game.ticks() == [{"a": 10}, {"a": 1}]


def test_a_daemon_whose_live_table_is_gone_settles_its_open_period(market):
    game = Live(market)
    game.add("a", 0)
    game.start()
    game.play(1, 3)
    market.stop(game.learner)
    path = game.learner.home.settings_path
    path.write_text(path.read_text().partition("[live]")[0])
    game.start()
    assert [(deal.state, deal.ticks) for deal in game.sellers["a"].ledger()] == [("settled", 3)]


def test_a_period_whose_state_is_lost_is_paid_in_full(market):
    game = Live(market)
    game.add("a", 0)
    game.start()
    game.play(1, 2)
    market.stop(game.learner)
    (game.learner.home.path / "live.sqlite").unlink()
    assert game.learner.settle(give_up=True) == {}
    (deal,) = game.sellers["a"].ledger()
    assert (deal.amount, deal.ticks) == (deal.price, 10)


def test_the_owner_alone_runs_jobs_and_reads_forecasts(market, refused, monkeypatch):
    game = Live(market)
    seller = game.add("a", 0)
    game.start()
    held, describe = threading.Event(), survey.measure_seller
    monkeypatch.setattr(survey, "measure_seller", lambda *given: held.wait() and describe(*given))
    job = game.daemon.start("purchase", value=10_000, budget=500)
    watched = game.daemon.watch(job)
    assert "Measuring sellers" in (update.step for update in watched)
    with refused("WRONG_STATE", "under way"):
        game.daemon.start("survey")
    held.set()
    updates = list(watched)
    assert updates[-1].result_json
    assert game.daemon.wait(job).spent == game.learner.result().spent > 0
    with pytest.raises(PeerError, match="needs `value`"):
        game.daemon.wait(game.daemon.start("dry run"))
    with refused("MALFORMED", "unknown key"):
        game.daemon.start("survey", budgte=1)
    listen = game.learner.home.settings.listen
    card = replace(game.learner.card(), address=listen)
    with closing(seller.home.dial(card, 20, live.LEARNER_SERVICE)) as link:
        for method, body in [
            ("Start", live_pb2.JobRequest(kind=1)),
            ("Watch", live_pb2.JobQuery(id=job)),
            ("Observe", live_pb2.Observations()),
            ("Ticks", live_pb2.TickQuery()),
        ]:
            with refused("NOT_ALLOWED"):
                next(link.stream(method, link.sign(body), live_pb2.Job, 20))


def test_the_commands_and_a_followed_file(market):
    game = Live(market)
    seller = game.add("a", 0)
    game.start()

    def output(home, *words):
        result = CliRunner().invoke(cli, [*map(str, words), "--home", str(home.home.path)])
        assert result.exit_code == 0, result.exception
        return result.stdout

    first, second = (f"{time}:00:00Z" for time in at(1, 2))
    assert output(seller, "append", "x", first, -2.5) == "Drawn.\n"
    assert output(game.learner, "observe", first, -0.5).startswith(second)
    stream = game.daemon.ticks(follow=True)
    next(stream)
    for name in ("a", "own"):
        with (market.folder / f"{name}.csv").open("a") as file:
            file.write(f"{second},0.25\n")
    tick = next(stream)
    made = json.loads(output(game.learner, "forecast", "--json"))
    assert (made["tick"], made["forecast"], made["sellers"]) == (
        second,
        tick.forecasts[0].value,
        ["a"],
    )
    assert made["low"] < made["forecast"] < made["high"]
    assert output(game.learner, "values", "--after", first).startswith(f"{second}  a.x  ")
    assert "2 ticks so far" in output(game.learner, "status")
    assert "has no address" in output(market.peer("unreachable"), "status")
    status = json.loads(output(seller, "status", "--json"))
    listed = {"name": "x", "rows": HOURS + 2, "live": True, "newest": second, "fault": None}
    assert status["listings"][0].items() >= listed.items()
    assert [deal["state"] for deal in status["contracts"]] == ["delivered"]


@pytest.mark.slow
def test_the_testbed_replays_ticks_and_a_seller_leaves(tmp_path):
    rows = np.delete(np.arange(HOURS), HOURS - 30)
    write_table({"time": TIMES, "y": Y[:HOURS], "ours": 0.3 * X[3, :HOURS]}, tmp_path / "own.csv")
    write_table({"time": TIMES[rows], "a": X[0, rows], "b": X[1, rows]}, tmp_path / "sold.csv")
    terms = {"data": "sold.csv", "epsilon": 8, "cost": 0.01}
    task = TASK | {"data": "own.csv", "baseline": "ours", "epsilon": 8}
    scenario = {
        "learner": task | {"value": 10_000, "budget": 500},
        "live": {"ticks": 120, "period": 60, "value": 1000, "budget": 100},
        "seller": [
            terms | {"name": "stays", "columns": ["a"]},
            terms | {"name": "leaves", "columns": ["b"], "behaviour": "leave"},
        ],
    }
    (tmp_path / "live.toml").write_text(tomli_w.dumps(scenario))
    result = run(config.load(Scenario, tmp_path / "live.toml"))
    assert {seller.name: seller.ticks for seller in result.sellers} == {"stays": 119, "leaves": 60}
    assert [period.scored for period in result.live.periods] == [60, 60]
    assert result.loss.gain > 0.2
    assert result.live.periods[1].trace[-1].coefficients["ours lag 0"] == pytest.approx(1, abs=0.4)
    assert result.spent == pytest.approx(sum(seller.paid for seller in result.sellers))
