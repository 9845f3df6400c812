"""Scores of wide tables, between real peers."""

import numpy as np
import pytest

from peer.base.errors import InputError
from peer.kinds.keyed import KIND
from peer.privacy import mechanisms, scorecard, slots
from tests.keyed_markets import customers, selling, written
from tests.support import Market, free_port

JUNK = {f"junk{at}": np.random.default_rng(at).normal(size=8000).round(2) for at in range(16)}
TABLE = customers(8000) | JUNK
WIDE = ["debt", "plan", *JUNK]
TERMS = {"name": "x", "id": "id", "columns": WIDE, "epsilon": 4.1, "price": 50}


@pytest.fixture
def market(tmp_path):
    market = Market(tmp_path)
    with market.stack:
        market.task |= {"data": written(tmp_path / "ours.csv", TABLE), "target": "spend"}
        market.task |= {"id": "id", "features": ["age", "town"], "epsilon": 4.1}
        yield market


def seller_of(market, rows=slice(None), name="seller", **terms):
    seller = market.peer(name, address=f"127.0.0.1:{free_port()}")
    seller.publish(data=written(market.folder / f"{name}.csv", TABLE, rows), **TERMS | terms)
    seller.trust(market.learner.card())
    market.learner.trust(seller.card())
    market.start(seller)
    return seller


def test_a_score_for_the_sellers_own_outcome_is_bought_like_any_listing(market):
    seller = seller_of(market, score_for="lapsed")
    result, listing = market.buy(), market.client(seller).listings()[0]
    assert result.loss.gain > 0.35
    assert listing.keyed_listing.coding == "score/1"
    assert not any(name in listing.SerializeToString() for name in (b"debt", b"lapsed", b"gold"))
    score = market.learner.export()["seller.score"]
    known = ~np.isnan(score)
    assert abs(np.corrcoef(score[known], TABLE["debt"][known])[0, 1]) > 0.5
    with pytest.raises(InputError, match=r"other settings \(`score_for`"):
        seller.prepare(name="x", score_for="spend", spend_again=True)


def test_the_count_and_the_fit_spend_no_more_than_the_channel_leaves(tmp_path, monkeypatch):
    spent = []

    def spy(name, place):
        real = getattr(scorecard, name)
        monkeypatch.setattr(scorecard, name, lambda *a: spent.append(a[place]) or real(*a))

    spy("fit", 3)
    spy("sides_of", 2)
    data = written(tmp_path / "a.csv", TABLE)
    draft = KIND.draft(selling(data, ["debt", "plan"], score_for="spend"), 3.0, [])
    assert "rises with the chance that spend is at least" in draft.summary()["Score"]
    draft.draw()
    left = slots.noise(draft.new_records, True).cost - 2 * slots.COUNT_EPSILON
    assert 0.9e-6 < mechanisms.delta_at(left, sum(spent) ** 0.5) < 0.98e-6


def test_publish_says_when_more_columns_would_give_less_and_names_the_remedy(market):
    seller, terms = market.peer("seller"), TERMS | {"data": market.task["data"]}
    assert "Too many columns" not in seller.prepare(**terms | {"columns": WIDE[:2]}).summary
    assert (
        "`score_for`" in seller.prepare(**terms | {"columns": WIDE[:9]}).summary["Too many columns"]
    )
    with pytest.raises(InputError, match=r"at most 16 columns.*`score_for`"):
        seller.prepare(**terms)
    with pytest.raises(InputError, match="at most 200 columns"):
        seller.prepare(**terms | {"columns": [f"c{at}" for at in range(201)]}, score_for="spend")
    with pytest.raises(InputError, match="`score_for` is among the `columns`"):
        seller.prepare(**terms, score_for="debt")
