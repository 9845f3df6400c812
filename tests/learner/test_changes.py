"""Editions of changes: their bound on each person, what a learner makes of them, and updates."""

import math
from contextlib import suppress
from itertools import product
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from peer import Peer
from peer.base import clock, limits
from peer.base.errors import InputError, UnreachableError
from peer.conformance import run
from peer.conformance.trial import TrialOptions
from peer.home.holdings import Delivery, Holding
from peer.kinds.keyed import KIND
from peer.kinds.keyed.held import editions_of
from peer.ladder import LADDER
from peer.learner.deal import Dealer
from peer.learner.exchange import Exchange
from peer.privacy import slots
from peer.protocol.scopes import NOTHING
from peer.seller import repeats
from tests.keyed_markets import buying_from, selling, written
from tests.learner.test_scores import TABLE, TERMS, rival_of, seller_of, waits
from tests.support import command, edit_settings

CHANGES = {"release": "changes", "epsilon": 8, "columns": ["debt"]}


@pytest.fixture
def market(market):
    return buying_from(market, TABLE)


def shown_for(history, most):
    """One slot's true content in each edition."""
    reported, events, shown = np.array(history[:1], np.uint8), np.zeros(1, np.uint8), [history[0]]
    for now in history[1:]:
        content, reported, events = slots.changes(reported, events, np.array([now], np.uint8), most)
        shown.append(int(content[0]))
    return shown


@pytest.mark.parametrize("most", [1, 2])
def test_any_two_histories_of_a_slot_differ_by_no_more_than_the_stated_total(most):
    every = np.array([shown_for(each, most) for each in product((0, 9, slots.ABSENT), repeat=6)])
    for rung in LADDER[::5]:
        logs = np.log(slots.chances(slots.change_noise(False), rung, slots.LEFT))
        apart = (logs[:, None] - logs).max(axis=2)  # the most that one edition can tell
        assert apart.max() == pytest.approx(rung, abs=1e-4)
        worst = rung + apart[every[:, None, 1:], every[:, 1:]].sum(axis=2).max()
        stated = repeats.loss("x", rung, {"kind": "keyed", "release": "changes", "events": most})
        assert stated - 1e-3 < worst <= stated


class Year:
    """A listing of changes, with no home or network."""

    def __init__(self, path, **terms):
        self.settings, self.blocks = selling(path, ["x"], release="changes", **terms), []

    def publish(self, ids, x):
        written(self.settings.data, {"id": ids, "x": x})
        draft = KIND.draft(self.settings, self.settings.top_rung, self.blocks)
        self.blocks.append(draft.draw())

    def seen(self, ids):
        stock, rung = KIND.stock(self.blocks, self.settings, 0, NOTHING), self.settings.top_rung
        delivery = Delivery(stock.describe(), rung, list(stock.chunks(rung, stock.keys)))
        return editions_of(Holding("", [delivery]), ids)[0]


def test_an_edition_has_one_size_and_noises_changed_and_unchanged_alike(tmp_path):
    year, ids = Year(tmp_path / "a.csv", epsilon=3), np.arange(16_000).astype(str)
    x = np.tile([1, 9], 8000)
    year.publish(ids, x)
    year.publish(ids, np.where(np.arange(16_000) < 8000, 9, x))
    year.publish(ids[:500], x[:500])
    assert len({block["codes_4"].shape for block in year.blocks}) == 1
    codes = year.blocks[1]["codes_4"].ravel()[year.seen(None).slots_of(ids.tolist())]
    changed, kept = (np.bincount(codes[at:8000:2], minlength=5) / 4000 for at in (0, 1))
    assert math.exp(2.4) < (changed / kept).max() < math.exp(3.6)
    assert changed.min() > 0.02


def test_a_person_is_followed_for_only_so_many_events(tmp_path):
    year, ids = Year(tmp_path / "a.csv", epsilon=8, events=1), np.arange(2000).astype(str)
    for month in range(3):
        year.publish(ids, np.roll(np.tile([1, 9], 1000), month))
    own = year.seen(None).slots_of(ids.tolist())
    with_events = [np.mean(block["codes_10"].ravel()[own] < 16) for block in year.blocks[1:]]
    assert with_events == pytest.approx([1, 0], abs=0.03)


STATUS = np.tile(["good", "late", "arrears"], 2000)


@pytest.mark.parametrize("share", [1, 0.5])
def test_a_renamed_category_stops_an_edition_until_it_is_declared(tmp_path, share):
    year, ids = Year(tmp_path / "a.csv", epsilon=8), np.arange(6000)
    year.publish(ids, STATUS)
    renamed = np.where((STATUS == "arrears") & (ids < share * 6000), "In arrears", STATUS)
    with pytest.raises(InputError, match=r"'in arrears' in column 'x'.*`marks`"):
        year.publish(ids, renamed)
    for meant, events in (("arrears", 0), ("in arrears", 2000 * share)):
        year.settings = year.settings.model_copy(update={"marks": [f"in arrears={meant}"]})
        year.publish(ids[:-1], renamed[:-1])
        assert int(year.blocks[-1]["events"].sum()) == pytest.approx(events, rel=0.05, abs=1)


@pytest.mark.slow
def test_no_one_person_decides_that_stop_and_usual_changes_pass(tmp_path):
    year, ids = Year(tmp_path / "a.csv", epsilon=8), np.arange(6000)
    year.publish(ids, STATUS)

    def stops(status):
        written(year.settings.data, {"id": ids, "x": status})
        with suppress(InputError):
            return not KIND.draft(year.settings, 8, year.blocks)
        return True

    def renamed(count):
        return np.where((STATUS == "arrears") & (ids < 3 * count), "in arrears", STATUS)

    assert not any(map(stops, [np.roll(STATUS, 1), renamed(1), renamed(20)]))
    assert {stops(renamed(188)) for _ in range(60)} == {False, True}


@pytest.mark.slow
def test_a_learner_follows_joins_changes_and_leaves_through_a_year(tmp_path):
    rng, year = np.random.default_rng(0), Year(tmp_path / "a.csv", epsilon=8)
    ids, x = np.arange(48_000).astype(str), rng.normal(size=48_000).round(3)
    at_first = rng.random(48_000) < 0.5
    member = at_first.copy()
    for _ in range(9):
        year.publish(ids[member], x[member])
        true = np.where(member, x, 0)
        member ^= rng.random(48_000) < 0.02
        x = np.where(rng.random(48_000) < 0.04, rng.normal(size=48_000).round(3), x)

    def known(seen, rows):
        listed, values = seen.readings(ids.tolist()).decoded()
        return (
            1 - np.mean((listed * np.nan_to_num(values[:, 0]) - true)[rows] ** 2) / true[rows].var()
        )

    now, stale = year.seen(ids.tolist()), year.seen(None)
    assert known(now, slice(None)) > 0.75 > 0.5 > known(stale, slice(None))
    assert known(now, ~at_first & (true != 0)) > 0.7


def republished(market, seller, rows):
    written(market.folder / "seller.csv", TABLE, rows)
    return seller.publish(name="x")


def test_changes_need_no_second_consent_and_come_monthly_whatever_the_table(market, monkeypatch):
    seller, data = market.peer("seller"), written(market.folder / "seller.csv", TABLE, slice(2000))
    low = seller.prepare(data=data, **TERMS | CHANGES | {"epsilon": 4.1}).summary
    assert "8% of those that it then takes for newcomers are. So changes need" in low["Newcomers"]
    first = seller.publish(data=data, **TERMS | CHANGES)
    assert "ε = 40.00 for ever" in first.summary["Changes"]
    assert not seller.publish(name="x").new_records  # or a retry would be sold twice
    nightly = command("publish", "--yes", "--home", seller.home.path)
    assert "x has this month's edition" in nightly.stderr
    assert seller.home.ledger.count("drew") == 1
    seller.backup(market.folder / "backup")
    second = republished(market, seller, slice(10, 2100))
    assert (second.new_records, second.total_epsilon) == (first.new_records, 40)
    later = clock.now() + 32 * limits.MICROS_PER_DAY
    monkeypatch.setattr(clock, "now", lambda: later)
    assert not seller.prepare(name="x").is_early
    assert ": 0 joined or changed" in seller.publish(name="x").summary["Edition"]
    with pytest.raises(InputError, match=r"from 40\.00 to 44\.09"):
        seller.prepare(data=data, **TERMS | {"name": "y", "columns": ["plan"]})
    with (
        Peer.restore(market.folder / "backup", market.folder / "copy") as copy,
        pytest.raises(InputError, match="may have drawn later changes"),
    ):
        copy.publish(name="x")
    edit_settings(seller, 'release = "changes"', 'release = "changes"\nevents = 3')
    with pytest.raises(InputError, match="`events` was 2"):
        seller.publish(name="x")


def fits_newcomers(table):
    return np.corrcoef(
        table["prediction"][4000:] - 0.6 * TABLE["age"][4000:], TABLE["debt"][4000:]
    )[0, 1]


@pytest.mark.slow
def test_update_buys_each_edition_once_at_the_agreed_rate(market, monkeypatch):
    seller, learner = seller_of(market, slice(4000), **CHANGES), market.learner
    bought = market.buy(epsilon=8, bonus=0)
    # A preview that cannot tell is followed by a sample at a rate of its own, before these two.
    *explored, sample, rest = learner.home.deals.all()
    assert not learner.update().notes
    assert abs(fits_newcomers(learner.predict())) < 0.1
    republished(market, seller, slice(None))
    with monkeypatch.context() as patched:  # a delivery that is owed is a gap until it comes
        patched.setattr(Dealer, "fetch", mock.Mock(side_effect=UnreachableError("cut off")))
        assert [learner.update().gaps[0].cause for _ in range(2)] == ["unreachable"] * 2
    with monkeypatch.context() as patched:  # it dies with the delivery on disk, and nothing paid
        patched.setattr(Exchange, "pay", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            learner.update()
    made = learner.update()
    assert not made.gaps
    assert fits_newcomers(made) > 0.8
    (edition,) = seller.ledger()[len(explored) + 2 :]
    rate = (sample.owed + rest.owed) / (sample.opening.new + rest.opening.new)
    records = market.client(seller).listings()[0].rows / 2
    assert edition.amount == pytest.approx(rate * records * 8 / 100, abs=0.02)
    assert sum(deal.amount for deal in seller.ledger()) == pytest.approx(
        bought.spent + edition.amount
    )
    frame = {name: TABLE[name] for name in ("id", "age", "town")}
    assert learner.model().predict(pd.DataFrame(frame)) == pytest.approx(made["prediction"])
    assert np.array_equal(learner.predict()["prediction"], made["prediction"])

    republished(market, seller, slice(7000))
    edit_settings(seller, "price = 50", "price = 100")
    done = command("update", "--home", learner.home.path, "-o", market.folder / "out.csv")
    assert (done.returncode, "its price has risen" in done.stderr) == (3, True)
    assert [gap.cause for gap in learner.update(budget=20).gaps] == ["budget"]
    assert not learner.update(budget=150).gaps
    assert 100 <= seller.ledger()[-1].amount <= 150
    assert {deal.state for deal in learner.ledger()} == {"settled"}
    market.stop(seller)
    assert [gap.cause for gap in learner.update().gaps] == ["unreachable"]


@pytest.mark.slow
def test_a_lower_price_is_had_by_buying_again_and_updates_then_keep_it(market):
    seller, learner = seller_of(market, slice(4000), **CHANGES), market.learner
    market.buy(epsilon=8, bonus=0)
    edit_settings(seller, "price = 50", "price = 5")

    def paid_for_edition(rows, fetch):
        republished(market, seller, slice(rows))
        before = len(learner.ledger())
        fetch()
        return sum(deal.amount for deal in learner.ledger()[before:])

    assert paid_for_edition(4100, learner.update) > 45
    assert 0 < paid_for_edition(8000, lambda: market.buy(epsilon=8, bonus=0, again=True)) < 10
    assert 0 < paid_for_edition(7900, learner.update) < 10


@pytest.mark.slow
def test_a_commissioned_score_follows_its_table_too(market):
    seller = seller_of(
        market, slice(4000), **CHANGES | {"columns": ["debt", "junk0"]}, commissions=1
    )
    waits(market, epsilon=8)
    assert seller.commission(seller.waiting()[0].deal).total_epsilon == 40
    seller.approve(seller.waiting()[0].deal)
    market.buy(epsilon=8, commission=4.1)
    republished(market, seller, slice(None))
    assert fits_newcomers(market.learner.update()) > 0.7


@pytest.mark.slow
def test_editions_of_changes_add_nothing_to_a_total_and_a_lost_score_counts_whole(market):
    seller = seller_of(market, slice(2000), **CHANGES, commissions=2)
    rival, third = rival_of(market, seller), market.peer("third")
    third.trust(seller.card())
    seller.trust(third.card())
    seller.backup(market.folder / "backup")
    for learner in (market.learner, rival):
        waits(market, learner, epsilon=8)
        seller.approve(seller.waiting()[0].deal)
    republished(market, seller, slice(2100))
    with pytest.raises(InputError, match=r"from 80\.04 to 84\.13"):  # with the count
        seller.prepare(data=market.task["data"], **TERMS | {"name": "y", "columns": ["plan"]})
    market.buy(epsilon=8, commission=4.1)
    market.stop(seller)
    seller = market.stack.enter_context(Peer.restore(market.folder / "backup", market.folder / "b"))
    seller.resume()
    market.start(seller)
    market.learner.settle()
    waits(market, third, epsilon=8)
    assert seller.commission(seller.waiting()[0].deal).total_epsilon == 80


@pytest.mark.slow
def test_a_new_learner_buys_the_first_edition_with_all_its_changes(market):
    seller = seller_of(market, slice(4000), **CHANGES, score_for="spend")
    assert not seller.publish(name="x").new_records
    republished(market, seller, slice(None))
    assert market.buy(epsilon=8).loss.gain > 0.55
    assert market.client(seller).listings()[0].keyed_listing.coding == "score-changes/1"
    report = run.run(market.learner.home, seller.card(), TrialOptions(5000), 20, lambda _: None)
    assert not [each for each in report.findings if each.verdict == "failed"]
