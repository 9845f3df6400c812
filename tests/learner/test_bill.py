"""Promise 9, the bill is the quote; a gain earns its bonus once; and what a seller is not told."""

import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

from peer import Peer
from peer.base import clock
from peer.base.errors import BudgetError
from peer.data.export import write_table
from peer.home.events import Opening
from peer.learner.negotiation import Shortlist
from peer.learner.sampling import Sampler
from peer.v1 import market_pb2 as pb
from tests import keyed_markets, row_markets
from tests.support import SIGNALS, TARGET, TIMES, command, edit_settings

AMPLE = {"epsilon": 4.1, "budget": 10**5}
MONTH = 31 * 86_400 * 10**6


def limit_month(market, most):
    edit_settings(market.learner, 'name = "learner"', f'name = "learner"\nmonthly_budget = {most}')


def signed_for(market):
    return sum(deal.amount for deal in market.learner.ledger())


@pytest.mark.parametrize("kind", ["columns", "rows", "keyed"])
def test_by_default_the_quote_is_the_bill(market, farm, kind):
    if kind == "rows":
        theirs, own = (row_markets.customers(rows, rows) for rows in (6000, 200))
        listing = task = {"label": "default"}
    else:
        theirs = own = pd.DataFrame(
            {"key": TIMES.astype("M8[s]").astype(str), "x": SIGNALS[0], "y": TARGET}
        )
        key = {"time" if kind == "columns" else "id": "key"}
        listing, task = key | {"columns": ["x"]}, key | {"target": "y"}
    farm.publish(data=theirs, name="x", epsilon=4.1, **listing)
    task = task | {"data": own, "value": 10_000, "budget": 900, "model": "linear"}
    quote = market.learner.buy(dry_run=True, **task)
    bought = market.learner.buy(**task)
    assert 0 < quote.plan.cost == bought.spent == pytest.approx(signed_for(market))
    assert f"for {bought.spent:,.2f}, to" in quote.headline
    assert bought.sellers[0].shapley == pytest.approx(bought.loss.gain)


@pytest.mark.parametrize("true_rows", [20, 6000])
def test_an_invented_table_earns_only_its_samples_price(market, farm, true_rows):
    theirs = row_markets.customers(true_rows, 1).sample(6000, replace=True, random_state=0)
    listing = {"label": "default", "ignore": ["customer_id", "spend"]}
    farm.publish(data=theirs, name="x", epsilon=4.1, per_row=True, cost=2, **listing)
    task = {"data": row_markets.customers(150, 2), "value": 10_000, "budget": 900} | listing
    result = market.learner.buy(model="linear", **task)
    (seller,) = result.sellers
    assert (seller.sampled, seller.bought) == (True, true_rows == 6000)
    if not seller.bought:
        assert ("by its sample" in seller.note, result.spent < 0.6 * result.plan.cost) == (
            True,
            True,
        )
        forced = market.learner.buy(model="linear", must_buy=["farm"], **task)
        assert forced.sellers[0].bought


@pytest.mark.slow
def test_a_sample_that_did_not_pay_is_not_followed_by_another(market, monkeypatch):
    market.seller("farm", cost=10)
    with monkeypatch.context() as patch:
        patch.setattr(Shortlist, "part_of", lambda *_: 0)
        first = market.buy()
        assert "by its sample" in market.buy().sellers[0].note
        assert "by its sample" in market.buy(again=True).sellers[0].note
    assert 0 < signed_for(market) == first.spent
    assert market.buy(again=True).sellers[0].bought


def test_an_earlier_sample_counts_for_what_it_shows_though_a_dummy_ties_with_it(
    market, monkeypatch
):
    """With rows in few stretches, some dummy turns over all of them or none."""

    def two_clumps(parts):
        picked = parts.stretches[:5] + parts.stretches[39:44]
        return picked, [each for each in parts.stretches if each not in picked]

    market.seller("farm")
    with monkeypatch.context() as patch:
        patch.setattr("peer.learner.exchange._Parts.split", two_clumps)
        patch.setattr(Sampler, "stops", lambda *_: True)
        assert not market.buy().sellers[0].bought
    (seller,) = market.buy().sellers
    assert seller.bought, seller.note


def test_a_quote_says_what_samples_could_add_to_it(market):
    market.seller("farm", preview_epsilon=0)
    assert "up to 45.00 on samples" in market.buy(dry_run=True).headline
    assert market.buy(dry_run=True, explore=0).samples_at_most == 0


@pytest.mark.parametrize("bonus", [0, 0.5])
def test_a_seller_is_sent_neither_value_nor_budget_nor_gain(market, bonus):
    seller = market.seller("farm")
    result = market.buy(value=12_345.67, budget=98_765.43, bonus=bonus)
    assert (result.sellers[0].bonus > 0) == bool(bonus)
    kept = b"".join(entry.evidence for entry in seller.home.ledger.entries())
    figures = result.loss.gain, result.loss.gain_error, result.sellers[0].shapley
    secrets = [struct.pack("<d", figure) for figure in figures]
    secrets += [pb.Pledge(value=1_234_567).SerializeToString()]
    secrets += [pb.Pledge(budget=9_876_543).SerializeToString()]
    assert [secret in kept for secret in secrets] == [False] * 5


@pytest.mark.slow
def test_top_ups_together_earn_at_most_the_bonus_on_the_best_gain(market, farm):
    results = []
    for rows in range(2000, 4001, 400):
        write_table({"time": TIMES[:rows], "x": SIGNALS[0, :rows]}, market.folder / "x.csv")
        write_table({"time": TIMES[:rows], "y": TARGET[:rows]}, market.task["data"])
        farm.publish(data=market.folder / "x.csv", columns=["x"], epsilon=4.1, cost=0.01)
        results.append(market.buy(**AMPLE))
    best = max(result.loss.gain - result.loss.gain_error for result in results)
    assert 0.8 < sum(result.sellers[0].bonus for result in results) / (5_000 * best) <= 1


@pytest.mark.slow
def test_so_do_editions_and_a_gain_that_the_price_alone_paid_for(market, farm):
    table, results = keyed_markets.customers(3000), []
    task = {"data": keyed_markets.written(market.folder / "own.csv", table), "id": "id"}
    for edition, bonus in enumerate((0, 0.5, 0.5)):
        data = keyed_markets.written(market.folder / "theirs.csv", table, slice(edition, None))
        listing = {"id": "id", "columns": ["debt"], "epsilon": 4.1, "cost": 0.01}
        farm.publish(data=data, spend_again=True, **listing)
        terms = {"target": "spend", "bonus": bonus, "must_buy": ["farm"], "again": True}
        results.append(market.buy(**task | terms | AMPLE))
    sure = [result.loss.gain - result.loss.gain_error for result in results]
    assert 0 < sum(result.sellers[0].bonus for result in results) <= 5_000 * (max(sure) - sure[0])


def test_data_that_was_held_for_another_target_earns_no_bonus_with_a_top_up(market):
    market.seller("farm")
    market.buy(end=f"{TIMES[-24]}:00:00Z", **AMPLE)
    write_table({"time": TIMES, "z": TARGET}, market.task["data"])
    result = market.buy(target="z", **AMPLE)
    assert result.sellers[0].bought
    assert result.sellers[0].bonus < 5_000 * 0.02 < 5_000 * result.loss.gain / 10


def test_a_gain_that_cannot_be_told_from_none_earns_no_bonus(market):
    """Among targets that the column helps less and less, one gains between one error and two."""
    seller = market.seller("farm", cost=0.001)
    market.buy(bonus=0, **AMPLE)
    for weight in np.geomspace(0.2, 0.02, 12):
        write_table({"time": TIMES, "z": weight * SIGNALS[0] + SIGNALS[1]}, market.task["data"])
        loss = market.learner.fit(**market.task | {"target": "z"}).loss
        if 1.2 < loss.gain / loss.gain_error < 1.8:
            break
    other = market.peer("other")
    seller.trust(other.card())
    other.trust(seller.card())
    result = other.buy(**market.task | AMPLE | {"target": "z", "must_buy": ["farm"]})
    assert result.loss.gain > result.loss.gain_error
    assert ("cannot be told" in result.headline, result.sellers[0].bonus) == (True, 0)


def test_a_history_that_is_said_to_be_known_ahead_earns_no_bonus(market):
    market.seller("early", ahead=48)
    market.seller("farm", 1)
    result = market.buy(**AMPLE)
    early, farm = result.sellers
    assert (early.bought, early.bonus) == (True, 0)
    assert 0.5 < farm.bonus / (5_000 * farm.shapley) < 1.1


def test_the_monthly_budget_caps_prices_and_bonuses_until_the_next_month(market, monkeypatch):
    market.seller("first")
    limit_month(market, 120)
    result = market.buy()
    assert (result.spent, "120.00 of `monthly_budget`" in result.headline) == (120, True)
    market.seller("second", 1)
    with pytest.raises(BudgetError, match=r"0\.00 that is left of `monthly_budget`"):
        market.buy(again=True)
    assert signed_for(market) == pytest.approx(120)
    now = clock.now
    monkeypatch.setattr(clock, "now", lambda: now() + MONTH)
    assert market.learner.home.deals.room() == 12_000


def test_the_month_is_not_blamed_for_data_that_is_worth_less_than_is_left(market):
    market.seller("dear", min_price=5_000)
    limit_month(market, 800)
    result = market.buy(value=100)
    assert (result.spent, result.sellers[0].note) == (0, "it declined every offer")


def test_a_spent_month_is_a_failure_of_the_command(market):
    market.seller("farm", min_price=50)
    limit_month(market, 40)
    flags = ("--target", "y", "--value", 10_000, "--budget", 900, "--model", "linear")
    done = command("buy", market.task["data"], *flags, "--home", market.learner.home.path)
    assert (done.returncode, "monthly_budget" in done.stderr) == (1, True)


@pytest.mark.parametrize("most", [500, 3_000])
def test_a_later_bonus_gets_what_is_left_of_the_month(market, most):
    limit_month(market, most)
    market.seller("first")
    market.buy(bonus=0, **AMPLE)
    market.seller("second", 1)
    result = market.buy(**AMPLE)
    assert result.sellers[1].bonus > 400
    assert (signed_for(market) == pytest.approx(most)) == (most == 500)


def test_commands_that_sign_at_once_share_one_monthly_budget(market):
    limit_month(market, 100)

    def sign_until_refused(_):
        with Peer(market.learner.home.path) as own, suppress(BudgetError):
            for _ in range(20):
                contract = pb.Contract(offer={"price": 700})
                own.home.deals.propose("0" * 32, contract, Opening("learner"))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(sign_until_refused, range(4)))
    assert len(market.learner.home.deals.all()) == 100 // 7
