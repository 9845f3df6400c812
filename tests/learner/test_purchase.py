import sys
from datetime import datetime

import numpy as np
import pytest

import peer
from peer.base import money
from peer.base.errors import InputError, UnreachableError
from peer.daemon.serve import serving
from peer.data.export import write_table
from peer.home import draws
from peer.home.deals import Deals
from peer.learner.deal import Dealer
from peer.learner.exchange import Exchange
from peer.learner.purchase import Purchase
from peer.protocol.envelope import RefusalError
from peer.seller.service import SellerService
from peer.seller.shelf import Shelf
from peer.testbed import liars
from peer.v1 import envelope_pb2
from tests.support import SIGNALS, TARGET, TIMES, free_port


def by_name(result):
    return {seller.name: seller for seller in result.sellers}


def assert_ledgers_agree(market, *sellers):
    own = {deal.deal: (deal.state, deal.amount) for deal in market.learner.ledger()}
    theirs = {deal.deal: (deal.state, deal.amount) for s in sellers for deal in s.ledger()}
    assert own == theirs


def start_turncoat(market, name, signal, require_firm=False):
    seller = market.seller(name, signal, serve=False, cost=0.01, require_firm=require_firm)
    shelf = Shelf(seller.home, lambda honest: liars.stock("switch", honest))
    market.start(seller, serving(seller.home, SellerService(seller.home, shelf)))
    return seller


@pytest.mark.parametrize("mechanism", ["default", "paper"])
def test_a_purchase_pays_at_least_the_price_within_the_budget(market, mechanism):
    sellers = [market.seller(f"s{signal}", signal) for signal in range(2)]
    result = market.buy(mechanism=mechanism)
    paid = [money.to_minor(seller.paid) for seller in result.sellers]
    assert result.loss.gain > 0.2
    assert min(paid) >= money.to_minor(result.price) > 0
    assert sum(paid) == money.to_minor(result.spent) <= money.to_minor(900)
    assert sum(seller.shapley for seller in result.sellers) == pytest.approx(result.loss.gain)
    assert market.learner.result() == result
    assert_ledgers_agree(market, *sellers)


def test_the_model_and_the_export_are_what_was_scored(market):
    market.seller("farm")
    result = market.buy()
    predicted = market.learner.predict()
    errors = (predicted["forecast"] - TARGET)[-1200:]
    assert np.mean(errors**2) == pytest.approx(result.loss.market)
    assert np.corrcoef(market.learner.export()["farm.x"], SIGNALS[0])[0, 1] > 0.6


def test_a_dry_run_signs_nothing(market):
    seller = market.seller("farm")
    result = market.buy(dry_run=True)
    assert result.plan.sellers == ["farm"]
    assert market.learner.ledger() == seller.ledger() == []


def test_buying_nothing_is_a_result(market):
    market.seller("dear", cost=10**6)
    result = market.buy()
    assert (result.spent, result.price, result.loss.market) == (0, None, result.loss.alone)
    assert "Nothing was bought" in result.headline


def test_a_seller_that_joins_three_times_is_paid_once(market):
    original = market.seller("first")
    (block,) = draws.blocks(original.home.ledger)
    for name in ("second", "third"):
        twin = market.peer(name, address=f"127.0.0.1:{free_port()}")
        twin.home.add_listing(original.home.settings.seller[0])
        draws.store(twin.home.ledger, "x", block, block.drew)
        twin.trust(market.learner.card())
        market.learner.trust(twin.card())
        market.start(twin)
    thrice = market.buy(epsilon=4.1, budget=10**5)
    assert sum(seller.bought for seller in thrice.sellers) == 1
    # The pay is the price, and half of the sure surplus above it: what a lone seller gets.
    sure = thrice.loss.gain - thrice.loss.gain_error
    assert thrice.spent == pytest.approx((thrice.price + 10_000 * sure) / 2, abs=0.02)
    # What is held of one of them is not bought from the others either.
    assert market.buy(epsilon=4.1, budget=10**5, again=True).spent == 0


def test_a_seller_with_two_listings_is_one_player(market):
    seller = market.seller("farm")
    write_table({"time": TIMES, "z": SIGNALS[1]}, market.folder / "z.csv")
    seller.publish(data=market.folder / "z.csv", columns=["z"], epsilon=4.1)
    result = market.buy()
    assert sorted(by_name(result)) == ["farm/x", "farm/z"]
    assert [seller.shapley for seller in result.sellers] == pytest.approx(
        [result.loss.gain / 2] * 2
    )


def test_a_turncoat_that_requires_a_firm_contract_earns_a_samples_price_at_most(market):
    """Its sample fails, or is doubted and shows too little of what the preview promised."""
    start_turncoat(market, "turncoat", 0, require_firm=True)
    result = market.buy(epsilon=4.1)
    assert (result.sellers[0].bought, result.spent < 0.3 * result.plan.cost) == (False, True)


def test_a_failed_delivery_is_disputed_replaced_and_remembered(market):
    turncoat = start_turncoat(market, "turncoat", 0)
    honest = market.seller("honest", 1)
    result = by_name(market.buy())
    assert (result["turncoat"].audit, result["turncoat"].paid) == ("failed", 0)
    assert result["honest"].paid > 0
    assert {deal.state for deal in turncoat.ledger()} == {"disputed"}
    assert_ledgers_agree(market, turncoat, honest)
    kept = [peer.verify(path) for path in market.learner.home.path.rglob("*.transcript")]
    assert any(item.seller == "turncoat" and "Chunk" in item.messages for item in kept)
    assert "left out" in by_name(market.learner.survey(**market.task))["turncoat"].note
    assert by_name(market.learner.survey(**market.task, include_failed=True))["turncoat"].rank
    market.learner.clear("turncoat")
    assert by_name(market.learner.survey(**market.task))["turncoat"].rank


@pytest.mark.slow
def test_a_seller_that_is_down_does_not_stop_the_market(market):
    market.seller("down", 0, serve=False)
    with pytest.raises(UnreachableError, match="peer serve"):
        market.buy()
    market.seller("up", 1)
    result = by_name(market.buy())
    assert (result["down"].audit, result["up"].bought) == ("unreachable", True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "step"),
    [
        (Dealer, "agree"),
        (Dealer, "fetch"),
        (Purchase, "_conclude"),
        (Deals, "owe"),
        (Exchange, "await_approval"),
    ],
)
def test_an_interrupted_purchase_is_finished_and_not_repeated(market, monkeypatch, owner, step):
    sellers = [market.seller(f"s{signal}", signal) for signal in range(2)]

    def power_cut(*_arguments):
        raise SystemError

    with monkeypatch.context() as patch:
        patch.setattr(owner, step, power_cut)
        with pytest.raises(SystemError):
            market.buy()
    result = market.buy()
    assert {deal.state for deal in market.learner.ledger()} == {"settled"}
    assert [held.rows for held in market.learner.holdings()] == [len(TIMES)] * 2
    assert result.spent <= 900
    assert sum(deal.amount for deal in market.learner.ledger()) == pytest.approx(result.spent)
    assert_ledgers_agree(market, *sellers)


@pytest.mark.slow
@pytest.mark.parametrize(("sent", "ending"), [(True, "settled"), (False, "lapsed")])
def test_a_deal_that_its_seller_left_open_is_held_for_then_closed(
    market, monkeypatch, sent, ending
):
    seller, deliver = market.seller("flaky", serve=False), SellerService.deliver

    def failing(service, call):
        if sent:
            next(deliver(service, call))
        raise RefusalError(envelope_pb2.REASON_INTERNAL, "the disk failed")

    def unreachable(*_arguments):
        raise UnreachableError("gone")

    with monkeypatch.context() as patch:
        patch.setattr(SellerService, "deliver", failing)
        patch.setattr(Dealer, "lapse", unreachable)
        market.start(seller)
        result = market.buy()
    market.stop(seller)
    (deal,) = market.learner.ledger()
    assert (result.spent, result.reserved) == (0, deal.price)
    assert list(market.learner.settle()) == [deal.deal]
    market.start(seller)
    assert market.learner.settle() == {}
    (deal,) = market.learner.ledger()
    assert (deal.state, deal.amount) == (ending, deal.price if sent else 0)
    assert (market.learner.result().spent, market.learner.result().reserved) == (deal.amount, 0)
    assert_ledgers_agree(market, seller)


@pytest.fixture
def cut_short(market, monkeypatch):
    """A seller that has delivered to a learner, which then died."""
    seller = market.seller("farm")
    with monkeypatch.context() as patch:
        patch.setattr(Purchase, "_conclude", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            market.buy()
    return seller


def test_a_longer_timeout_makes_no_new_purchase(market, cut_short):
    assert market.buy(timeout=30) == market.buy(timeout=60)
    assert [deal.state for deal in cut_short.ledger()] == ["settled"] * 2


def test_changing_a_flag_of_an_interrupted_purchase_finishes_it_and_buys_nothing_twice(
    market, cut_short
):
    changed = market.buy(budget=500, epsilon=cut_short.ledger()[-1].epsilon)
    assert (changed.spent, changed.sellers[0].reused) == (0, len(TIMES))
    assert sum(deal.amount for deal in cut_short.ledger()) == pytest.approx(900)


def test_lost_measurements_accuse_no_seller_that_has_since_withdrawn_some_rows(market, cut_short):
    next(market.learner.home.path.rglob("measured-*")).unlink()
    cut_short.withdraw("x", datetime(2024, 2, 1), datetime(2024, 2, 2))
    market.learner.settle(give_up=True)
    deal = cut_short.ledger()[-1]
    assert (deal.state, deal.amount) == ("settled", deal.price)


def test_a_purchase_of_nothing_displaces_no_bought_model(market):
    market.seller("farm", min_price=50)
    market.buy()
    bought = market.learner.predict()
    assert market.buy(budget=10).epsilon is None
    np.testing.assert_equal(market.learner.predict(), bought)


def test_a_purchase_needs_its_value_and_budget(market):
    with pytest.raises(InputError, match="needs `value`"):
        market.learner.buy(data=market.task["data"], target="y")
