import hashlib
from datetime import datetime

import numpy as np
import pytest

from peer import Peer
from peer.base import clock
from peer.base.errors import AwaitingApprovalError, InputError
from peer.protocol import receipts
from peer.seller import controls
from tests.support import command, edit_settings


def test_only_the_named_peers_may_measure_or_buy(market, refused):
    seller = market.seller("farm", may_measure=["learner", "looker"], may_buy=["learner"])
    looker, outsider = market.peer("looker"), market.peer("outsider")
    seller.trust(looker.card(), outsider.card())
    assert market.client(seller, outsider).listings() == []
    with refused("UNKNOWN_LISTING"):
        market.client(seller, outsider).preview()
    looking = market.client(seller, looker)
    assert looking.preview().HasField("columns")
    assert not looking.listings()[0].for_sale
    with refused("NOT_ALLOWED"):
        looking.offer(looking.terms())
    assert market.buy().sellers[0].bought


def test_whoever_may_not_buy_gets_no_preview_unless_named(market, refused):
    seller, looker = market.seller("farm", may_buy=["learner"]), market.peer("looker")
    seller.trust(looker.card())
    with refused("UNKNOWN_LISTING"):
        market.client(seller, looker).preview()
    assert market.client(seller).preview().HasField("columns")


def test_a_listing_with_no_preview_is_hidden_from_learners_that_need_one(market, refused):
    client = market.client(market.seller("farm", preview_epsilon=0))
    assert client.listings() == []
    with refused("NOT_ALLOWED", match="no free preview"):
        client.preview()


def test_a_low_bonus_rate_is_declined_and_the_learner_is_told(market, refused):
    seller = market.seller("farm", min_bonus=0.4, require_firm=False)
    assert "`bonus` of 0.4" in market.buy(bonus=0.3).headline
    client = market.client(seller)
    mean = client.terms()
    mean.bonus_rate = 0.3
    assert not client.offer(mean)[1]
    with refused("NOT_ALLOWED", match="a pledge"):
        client.agree()
    assert market.buy(bonus=0.4).sellers[0].bonus > 0


def test_a_restored_home_serves_nothing_until_its_operator_has_looked(market):
    seller = market.seller("farm", serve=False)
    seller.withdraw("x", datetime(2024, 2, 1), datetime(2024, 2, 2))
    seller.backup(market.folder / "backup")
    restored = market.stack.enter_context(
        Peer.restore(market.folder / "backup", market.folder / "again")
    )
    market.start(restored)
    assert market.client(restored).listings() == []
    asked = command("resume", "--home", restored.home.path)
    assert "learner" in asked.stdout
    assert "2024-02-01T00:00:00Z to" in " ".join(asked.stdout.split())
    assert (asked.returncode, market.client(restored).listings()) == (1, [])
    assert command("resume", "--yes", "--home", restored.home.path).returncode == 0
    assert len(market.client(restored).listings()) == 1


def test_a_peer_named_after_an_id_gains_nothing(market):
    own_id = market.learner.card().id
    seller = market.seller("farm", may_measure=[own_id])
    poser = market.peer(own_id)
    seller.trust(poser.card())
    assert market.client(seller, poser).listings() == []
    assert len(market.client(seller).listings()) == 1


def test_terms_are_signed_by_both_and_only_when_accepted(market, refused):
    terms = "Research use only.\nNo resale."
    digest = hashlib.sha256(terms.encode()).hexdigest()
    seller = market.seller("farm", terms=terms)
    result = market.buy()
    (unsigned,) = result.sellers
    assert "farm may help, but it has terms of use" in result.headline
    with pytest.raises(InputError, match="all 16 characters"):
        market.buy(accept_terms=[digest[:12]])
    assert (unsigned.bought, unsigned.score, unsigned.terms) == (False, None, terms)
    with refused("NOT_ALLOWED", match="terms of use"):
        market.client(seller).preview()
    assert f"--accept-terms {digest[:16]}" in unsigned.note
    assert market.buy(accept_terms=[digest[:16]]).sellers[0].bought
    assert receipts.verify(seller.receipt()).terms_digest == digest
    client = market.client(seller)
    old = client.terms()
    edit_settings(seller, "No resale", "No sharing")
    with refused("LISTING_CHANGED"):
        client.offer(old)


@pytest.fixture
def held(market):
    """A purchase from two sellers, one of whose operators has yet to decide."""
    careful, quick = market.seller("careful", 0, approval=True), market.seller("quick", 1)
    for _ in range(2):
        with pytest.raises(AwaitingApprovalError, match="careful"):
            market.buy()
    assert [deal.state for deal in careful.ledger()] == ["proposed"]
    assert [deal.state for deal in quick.ledger()] == ["settled", "agreed"]
    return careful


def test_an_approved_contract_goes_on_where_it_stopped(market, held):
    held.approve(held.waiting()[0].deal)
    assert held.waiting() == []
    assert [seller.bought for seller in market.buy().sellers] == [True, True]
    assert [deal.state for deal in market.learner.ledger()] == ["settled"] * 3


def test_an_approved_contract_counts_once_towards_its_offer(market, held):
    approved = held.approve(held.waiting()[0].deal)
    market.buy()
    opened = held.home.deals.opened_since(approved.peer_id, 0)
    assert [deal.id for deal in opened] == [approved.deal]


def test_the_other_contracts_outlast_a_slow_approval(market, held, monkeypatch):
    now = clock.now
    monkeypatch.setattr(clock, "now", lambda: now() + 2 * 3600 * 10**6)
    held.approve(held.waiting()[0].deal)
    assert [seller.bought for seller in market.buy().sellers] == [True, True]


def test_other_settings_sign_no_second_contract_while_one_waits(market, held):
    assert "an open deal" in market.buy(budget=500).sellers[0].note
    assert len(held.waiting()) == 1


@pytest.mark.parametrize("zone", ["+01:00", "UTC+1", "Etc/GMT-1"])
def test_a_withdrawal_is_in_the_listings_zone(market, zone):
    seller = market.seller("farm", serve=False, timezone=zone)
    seller.withdraw("x", datetime(2024, 2, 1), datetime(2024, 2, 2))
    ((start, _),) = controls.withdrawals(seller.home.ledger, "x").ranges
    assert clock.iso(start) == "2024-01-31T23:00:00Z"


@pytest.mark.parametrize("who_ends_it", ["seller", "learner"])
def test_a_contract_that_is_not_approved_lapses_in_both_ledgers(market, held, who_ends_it):
    if who_ends_it == "seller":
        held.approve(held.waiting()[0].deal, reject=True)
    assert market.learner.settle(give_up=who_ends_it == "learner") == {}
    assert [seller.bought for seller in market.learner.result().sellers] == [False, True]
    assert {deal.peer: deal.state for deal in market.learner.ledger()}["careful"] == "lapsed"
    assert [deal.state for deal in held.ledger()] == ["lapsed"]


def test_a_withdrawn_range_is_never_released_and_its_holders_are_listed(market, refused):
    seller = market.seller("farm", require_firm=False)
    client = market.client(seller)
    client.preview()
    deal = client.agree(client.offer(client.terms(epsilon=0.5))[0])
    client.fetch(deal)
    undelivered = client.agree()
    holders = seller.withdraw("x", datetime(2024, 2, 1), datetime(2024, 3, 1))
    assert [(holder.peer, holder.got) for holder in holders] == [
        ("learner", "preview"),
        ("learner", deal),
    ]
    for earlier in (deal, undelivered):
        with refused("LISTING_CHANGED"):
            client.fetch(earlier)
    assert market.buy().sellers[0].audit == "passed"
    bought = market.learner.export()
    february = bought["time"].astype("M8[M]") == np.datetime64("2024-02")
    assert (np.isnan(bought["farm.x"]) == february).all()
    assert market.learner.holdings()[0].rows == np.sum(~february)


def test_a_withdrawn_listing_is_gone_and_is_not_drawn_again(market):
    seller = market.seller("farm")
    assert seller.withdraw("x") == []
    assert market.client(seller).listings() == []
    with pytest.raises(InputError, match="withdrawn"):
        seller.publish(name="x")
    with pytest.raises(InputError, match="already drawn"):
        seller.publish(data=market.folder / "farm.csv", columns=["x"], epsilon=1)
