"""Promise 6: a learner pays for a record once."""

import json
from datetime import datetime

import numpy as np
import pytest

from peer import Peer, ladder
from peer.base.errors import InputError
from peer.daemon.serve import serving
from peer.data.export import write_table
from peer.protocol.scopes import Scope, Spans, level
from peer.seller.scoping import Accounts
from peer.seller.service import SellerService
from peer.seller.shelf import Shelf
from peer.v1 import market_pb2 as pb
from tests.faults import kill_trial
from tests.support import HOURS, SIGNALS, TARGET, TIMES, command, edit_settings

FIXED = {"epsilon": 4.1, "model": "linear"}


def owed(market):
    return sum(deal.amount for deal in market.learner.ledger())


def grow(market, seller, rows):
    write_table({"time": TIMES[:rows], "x": SIGNALS[0, :rows]}, market.folder / "growing.csv")
    seller.publish(data=market.folder / "growing.csv", name="x", columns=["x"], epsilon=4.1)
    write_table({"time": TIMES[:rows], "y": TARGET[:rows]}, market.task["data"])


def test_other_settings_or_a_blank_line_cost_nothing(market):
    market.seller("farm")
    first = market.buy(**FIXED)
    with market.task["data"].open("a") as file:
        file.write("\n")
    for settings in ({}, {"budget": 901}, {"lags": [0, 1]}, {"horizons": [1]}, {"again": True}):
        result = market.buy(**FIXED | settings)
        assert (result.spent, result.sellers[0].reused) == (0, HOURS)
        assert "4,000 rows that you hold" in result.headline
    assert result.loss == first.loss
    assert owed(market) == pytest.approx(first.spent)


def test_every_top_up_opens_on_known_terms_and_a_dry_run_changes_none(market, farm):
    grow(market, farm, 3_600)
    first = market.buy(bonus=0, model="linear")
    for rows in (3_624, 3_648, 3_672):
        grow(market, farm, rows)
        quote = market.buy(bonus=0, model="linear", dry_run=True)
        more = market.buy(bonus=0, model="linear")
        assert (more.negotiation[0].epsilon, more.negotiation[0].accepted) == (
            ladder.LN60,
            ["farm"],
        )
        assert more.negotiation == quote.negotiation
        assert 0 < more.spent <= first.spent * 24 / 3_600 + 0.01


def test_a_tenth_more_rows_cost_about_a_tenth_more(market, farm):
    grow(market, farm, 3600)
    first = market.buy(bonus=0, **FIXED).spent
    grow(market, farm, 3960)
    more = market.buy(bonus=0, **FIXED)
    assert more.sellers[0].reused == 3600
    assert 0.06 < more.spent / first < 0.13
    assert not np.isnan(market.learner.export()["farm.x"]).any()


def test_less_noise_costs_only_the_rise(market):
    market.seller("farm")
    market.buy(epsilon=3, bonus=0)
    risen = market.buy(bonus=0, **FIXED)
    assert risen.spent == pytest.approx(risen.price * (1 - 3 / ladder.LN60), abs=0.011)
    (held,) = market.learner.holdings()
    assert (held.epsilon, held.rows, held.paid) == (ladder.LN60, HOURS, pytest.approx(owed(market)))


def test_the_bonus_for_less_noise_is_for_what_that_adds(market):
    market.seller("farm", epsilon=8, cost=0.01)
    terms = {"budget": 100_000}
    before, after = (market.buy(epsilon=rung, **terms) for rung in (4.1, 8))
    assert after.spent < 0.5 * 10_000 * (after.loss.gain - before.loss.gain + 0.04)


def test_a_seller_that_repeats_a_held_one_earns_no_second_bonus(market):
    terms = {"budget": 100_000, "epsilon": 8}
    market.seller("farm", epsilon=8, cost=0.01)
    first = market.buy(**terms)
    market.seller("twin", epsilon=8, cost=0.01)
    second = market.buy(must_buy=["twin"], **terms)
    assert second.sellers[0].shapley == pytest.approx(first.loss.gain / 2, abs=0.03)
    added = max(second.loss.gain - first.loss.gain, 0)
    assert 0 < second.spent < second.price + 0.5 * 10_000 * added < 0.1 * first.spent
    market.seller("other", 1, epsilon=8, cost=0.01)
    third = market.buy(again=True, **terms)
    added = third.loss.gain - second.loss.gain
    assert third.spent == pytest.approx(0.5 * 10_000 * added, rel=0.1)


def test_a_twin_of_a_held_seller_takes_none_of_a_newcomers_bonus(market):
    terms = {"budget": 100_000, "epsilon": 8}
    market.seller("farm", epsilon=8, cost=0.01)
    market.buy(**terms)
    market.seller("twin", epsilon=8, cost=0.01)
    market.seller("other", 1, epsilon=8, cost=0.01)
    _, twin, other = market.buy(must_buy=["twin"], **terms).sellers
    assert twin.shapley > 0.5 * other.shapley
    assert twin.bonus < 0.1 * other.bonus


def test_nor_does_it_when_it_is_bought_in_pieces(market):
    terms = {"budget": 100_000, "epsilon": 8}
    market.seller("farm", epsilon=8, cost=0.01)
    market.buy(**terms)
    market.seller("twin", epsilon=8, cost=0.01)
    market.buy(must_buy=["twin"], start=f"{TIMES[1600]}:00:00Z", **terms)
    rest = market.buy(must_buy=["twin"], again=True, **terms)
    (twin,) = (seller for seller in rest.sellers if seller.bought)
    assert twin.shapley * 10_000 * 0.4 * 0.5 > 300  # what its new share of that would earn
    assert twin.bonus < 0.5 * 10_000 * 0.02


def test_bought_data_is_not_sold_on_by_accident(market):
    market.seller("farm")
    market.buy(**FIXED)
    table, data = market.learner.export(), market.folder / "export.csv"
    own = {"renamed": 32 + 1.8 * table["farm.x"], "y": TARGET}
    write_table(table | own | {"farm.yield": SIGNALS[1]}, data)
    for column in ("farm.x", "renamed"):
        with pytest.raises(InputError, match="bought of farm's listing x"):
            market.learner.prepare(data=data, columns=["y", column], epsilon=3)
    with pytest.raises(InputError, match="bought of farm's listing x"):
        market.learner.prepare(data=data, kind="rows", target="y", ignore=["time"], epsilon=8)
    assert market.learner.prepare(data=data, columns=["farm.yield"], epsilon=3).new_records
    market.learner.publish(data=data, name="own", columns=["y"], epsilon=3)
    with pytest.raises(InputError, match=r"ε from 3.00 to 6.00; also, .* bought of farm's"):
        market.learner.prepare(data=data, columns=["y", "farm.x"], epsilon=3)
    assert market.learner.publish(data=data, columns=["renamed"], epsilon=3, spend_again=True)


def test_only_the_times_that_the_task_can_use_are_bought(market):
    market.seller("farm")
    write_table({"time": TIMES[1000:3000], "y": TARGET[1000:3000]}, market.task["data"])
    market.buy(**FIXED)
    (held,) = market.learner.holdings()
    assert 2000 <= held.rows < 2010


def test_start_and_end_bound_a_purchase_in_the_files_zone(market):
    market.seller("farm")
    span = {"start": "2024-02-01", "end": datetime(2024, 6, 1), "timezone": "+01:00"}
    market.buy(must_buy=["farm"], **span | FIXED)
    (held,) = market.learner.holdings()
    assert (held.first, held.last) == ("2024-01-31T23:00:00Z", "2024-05-31T22:00:00Z")


@pytest.mark.slow
def test_holdings_serve_another_target_offline_for_nothing(market):
    seller = market.seller("farm")
    market.buy(**FIXED)
    market.stop(seller)
    spent, other = owed(market), market.folder / "other.csv"
    write_table({"time": TIMES, "z": np.roll(SIGNALS[0], 2) + 0.2 * SIGNALS[3]}, other)
    home = ("--home", market.learner.home.path, "--json")
    fitted = json.loads(command("fit", other, "--target", "z", "--lags", "2", *home).stdout)
    assert fitted["loss"]["market"] < 0.5 * fitted["loss"]["alone"]
    assert (fitted["spent"], owed(market)) == (0, spent)
    table = market.learner.predict()
    assert np.nanmean((table["forecast"] - table["actual"]) ** 2) < 0.5
    (held,) = json.loads(command("holdings", *home).stdout)
    assert (held["seller"], held["listing"], held["rows"]) == ("farm", "x", HOURS)


@pytest.mark.slow
def test_a_seller_that_is_down_still_counts_in_a_purchase(market):
    first = market.seller("first")
    alone = market.buy(**FIXED).loss
    market.stop(first)
    market.seller("second", 1)
    result = market.buy(again=True, timeout=2, **FIXED)
    assert [(s.name, s.reused, s.bought) for s in result.sellers] == [
        ("first", HOURS, False),
        ("second", 0, True),
    ]
    assert result.loss.market < 0.85 * alone.market
    assert sum(seller.shapley for seller in result.sellers) == pytest.approx(result.loss.gain)


@pytest.mark.slow
def test_moments_are_paid_for_once_too(market, farm):
    kill_trial.write_data(market.folder)
    farm.publish(**kill_trial.listing("rows", market.folder, "a"))
    task = kill_trial.task("rows", market.folder) | {"epsilon": 5, "must_buy": ["farm"]}
    first = market.learner.buy(**task)
    again = market.learner.buy(**task | {"budget": 901})
    assert (first.spent > 0, again.spent, again.loss) == (True, 0, first.loss)
    assert market.learner.fit(**task).loss == first.loss


@pytest.mark.slow
def test_a_large_holdout_earns_a_bonus_only_on_what_the_stored_model_gains(market, farm):
    kill_trial.write_data(market.folder)
    farm.publish(**kill_trial.listing("rows", market.folder, "a"))
    task = kill_trial.task("rows", market.folder) | {"epsilon": 5, "must_buy": ["farm"]}
    few = market.learner.buy(**task | {"value": 10**6, "budget": 10**6})
    whole = market.learner.fit(**task | {"holdout": 0.3})
    assert few.loss.gain - few.loss.gain_error > 2 * whole.loss.gain
    assert few.sellers[0].bonus <= 0.5 * 10**6 * whole.loss.gain


def test_a_restored_learner_is_not_charged_for_what_its_seller_remembers(market):
    seller = market.seller("farm")
    market.learner.backup(market.folder / "before.backup")
    first = market.buy(**FIXED)
    with Peer.restore(market.folder / "before.backup", market.folder / "restored") as restored:
        result = restored.buy(**market.task | FIXED)
    assert (result.spent, result.loss) == (0, first.loss)
    assert sum(deal.amount for deal in seller.ledger()) == pytest.approx(first.spent)


def test_a_seller_counts_what_it_has_sold_at_its_rung(market):
    seller = market.seller("farm")
    market.buy(**FIXED)
    (held,), item = market.learner.holdings(), Shelf(seller.home).items()["x"]
    everything = Scope(item.listing.rows, Spans.of([(0, 2**62)]))
    rows = Accounts(seller.home).of(market.learner.card().id, item, everything, 0).scope.rows
    assert rows[level(ladder.round_down(FIXED["epsilon"]))] == held.rows > 0
    assert sum(rows) == item.listing.rows


def test_a_first_purchase_pays_the_whole_minimum_and_a_later_one_none_of_it(market, farm):
    grow(market, farm, 3600)
    edit_settings(farm, "[[seller]]", "[[seller]]\nmin_price = 200")
    assert market.buy(bonus=0, **FIXED).spent >= 200
    write_table({"time": TIMES, "x": SIGNALS[0]}, market.folder / "growing.csv")
    write_table({"time": TIMES, "y": TARGET}, market.task["data"])
    farm.publish(name="x")
    assert 0 <= market.buy(bonus=0, **FIXED).spent < 20
    assert market.learner.holdings()[0].rows > 3600


def test_a_seller_without_scopes_is_bought_whole_and_only_once(market):
    class Release1(SellerService):
        def describe(self, call):
            catalog = pb.Catalog.FromString(super().describe(call).body)
            catalog.listings[0].scopes = False
            return call.reply(catalog)

        def routes(self):
            return [route for route in super().routes() if route.method not in ("Count", "Commit")]

    seller = market.seller("farm", serve=False, require_firm=False)
    market.start(seller, serving(seller.home, Release1(seller.home, Shelf(seller.home))))
    market.buy(epsilon=3)
    again = market.buy(**FIXED)
    assert [(deal.rows, deal.firm) for deal in seller.ledger()] == [(HOURS, False)]
    assert "cannot sell only what is new" in again.sellers[0].note
