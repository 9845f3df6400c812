"""Columns by id, between real peers."""

import hashlib
import math

import numpy as np
import pytest

from peer import ladder
from peer.base.errors import InputError
from peer.privacy import slots
from peer.seller.shelf import Shelf
from peer.transport.grpc_link import GrpcLink
from tests.keyed_markets import buying_from, customers, serving, written

TABLE = customers(6000)
TERMS = {"name": "x", "id": "id", "columns": ["debt"], "epsilon": 4.1, "cost": 0.5}


@pytest.fixture
def market(market):
    return buying_from(market, TABLE)


def seller_of(market, rows=slice(None), **terms):
    return serving(market, "seller", TABLE, rows, **TERMS | terms)


def test_a_purchase_sends_no_id_pays_by_the_noisy_count_and_pays_once(market, monkeypatch):
    sent, sign = [], GrpcLink.sign

    def spy(link, message, *rest, **options):
        sent.append(message.SerializeToString())
        return sign(link, message, *rest, **options)

    monkeypatch.setattr(GrpcLink, "sign", spy)
    seller = seller_of(market)
    result, listing = market.buy(), market.client(seller).listings()[0]
    assert result.sellers[0].bought
    assert result.loss.gain > 0.2
    wire, salt, ids = b"".join(sent), listing.keyed_listing.salt, TABLE["id"][:500].tolist()
    hashes = [hashlib.sha256(s + each.encode()).digest()[:6] for s in (b"", salt) for each in ids]
    assert len(sent) > 8
    assert not any(each in wire for each in (b"customer-", *hashes))
    assert abs(listing.rows - 6000) < 20 / slots.COUNT_EPSILON
    assert [held.rows for held in market.learner.holdings()] == [listing.rows]
    least = 0.5 * listing.rows / 1000 * ladder.LN60
    assert least <= result.sellers[0].paid - result.sellers[0].bonus < 8 * least
    assert market.buy(bonus=0.4).spent == 0
    market.stop(seller)
    found = market.learner.predict(written(market.folder / "new.csv", TABLE, slice(3)))
    assert found["id"].tolist() == ids[:3]
    assert market.learner.fit(**market.task).loss == result.loss


@pytest.mark.slow
def test_more_customers_are_a_new_edition_which_holdings_tell_from_the_old(market, refused):
    seller, data = seller_of(market, slice(3000)), market.folder / "seller.csv"
    first, old = market.buy(), market.client(seller).listings()[0]
    written(data, TABLE, slice(2999, None, -1))
    assert seller.publish(data=data, **TERMS).new_records == 0
    written(data, TABLE)
    with pytest.raises(InputError, match=r"from 4\.09 to 8\.19"):
        seller.publish(data=data, **TERMS)
    assert (
        "2. The table has changed"
        in seller.publish(data=data, spend_again=True, **TERMS).summary["Edition"]
    )
    second, new = market.buy(bonus=0.4), Shelf(seller.home).items()["x"].listing
    assert (old.preview_epsilon, new.preview_epsilon) == (ladder.LN10, 0)
    with refused("NOT_ALLOWED", match="no free preview"):
        market.client(seller).preview()
    assert new.keyed_listing.first == old.rows
    assert second.sellers[0].reused == 0
    assert second.loss.gain > first.loss.gain + 0.1
    assert sum(held.rows for held in market.learner.holdings()) == new.rows
    assert np.isnan(market.learner.export()["seller.debt"][3000:]).mean() < 0.3
    written(data, customers(3000, start=10**6))
    third = seller.prepare(data=data, spend_again=True, **TERMS)
    assert third.total_epsilon == pytest.approx(3 * math.log(60))


def test_the_same_persons_under_other_columns_add_to_the_total(market):
    seller, copy = seller_of(market), written(market.folder / "copy.csv", TABLE, slice(1000, 4000))
    with pytest.raises(InputError, match="already drawn for the listing x"):
        seller.publish(data=copy, **TERMS | {"name": "y", "columns": ["plan"]})


def test_publish_shows_what_a_buyer_can_guess_and_refuses_what_cannot_be_hidden(market):
    seller, data = market.peer("seller"), market.folder / "seller.csv"
    summary = seller.prepare(data=written(data, TABLE), **TERMS | {"columns": ["plan"]}).summary
    assert "plan=gold" in summary["Public categories"]
    assert "from a stranger's 8" in summary["At the cap, ε = ln 60"]
    with pytest.raises(InputError, match="`person` is not for"):
        seller.prepare(data=data, **TERMS, person="town")
    lone = TABLE | {"debt": np.where(np.arange(6000) == 7, "positive", "")}
    with pytest.raises(InputError, match="'debt' has 1 values"):
        seller.prepare(data=written(data, lone), **TERMS)
    with pytest.raises(InputError, match="repeats the id"):
        seller.prepare(data=written(data, TABLE, [*range(2000), 5]), **TERMS)
    wide = {f"c{at}": TABLE["debt"] + at for at in range(16)}
    with pytest.raises(InputError, match="ids are too few"):
        seller.prepare(
            data=written(data, TABLE | wide, slice(200)), **TERMS | {"columns": list(wide)}
        )
