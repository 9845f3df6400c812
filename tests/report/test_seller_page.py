import shutil
from datetime import UTC, datetime

import pytest

from peer import Peer, ladder
from peer.data.export import write_table
from peer.report.page import write_home
from peer.report.selling import SellingSummary
from peer.v1 import market_pb2 as pb
from tests.report.reading import Page
from tests.support import SIGNALS, TIMES


def deliver(client, price, epsilon):
    deal = client.agree(client.offer(client.terms(price, epsilon))[0])
    client.fetch(deal)
    return deal


def test_the_guarantee_is_the_highest_rung_that_left(market):
    seller = market.seller("farm", epsilon=6, require_firm=False)
    client = market.client(seller)
    assert SellingSummary(seller.home).guarantee == ladder.LADDER[0]
    client.preview()
    assert SellingSummary(seller.home).guarantee == ladder.LN10
    client.agree(client.offer(client.terms(5000, 5.0))[0])
    assert SellingSummary(seller.home).guarantee == ladder.LN10  # signed, but never fetched
    deliver(client, 5000, 3.5)
    deliver(client, 5000, 3.0)
    (listing,) = SellingSummary(seller.home).listings
    assert (listing.guarantee, listing.drawn, listing.odds) == (3.5, 6, 33.2)


@pytest.mark.parametrize("key", ["time", "id"])
@pytest.mark.parametrize(("columns", "delta"), [(["x"], 0), (["x", "y"], 0), (["x", "sky"], 1e-8)])
def test_only_a_listing_with_text_has_a_delta(market, key, columns, delta):
    keys = TIMES if key == "time" else [f"c{at}" for at in range(len(TIMES))]
    table = {key: keys, "x": SIGNALS[0], "y": SIGNALS[1], "sky": ["wet", "dry"] * (len(TIMES) // 2)}
    write_table(table, market.folder / "mixed.csv")
    seller = market.peer("farm")
    seller.publish(data=market.folder / "mixed.csv", columns=columns, epsilon=3, **{key: key})
    assert SellingSummary(seller.home).listings[0].delta == delta


@pytest.mark.parametrize("terms", [{}, {"epsilon": 1}, {"preview_epsilon": 0}], ids=str)
def test_a_seller_of_a_mixed_table_gets_its_page(market, tmp_path, terms):
    table = {"a": SIGNALS[0], "job": ["clerk", "cook"] * 2000, "y": (SIGNALS[1] > 0) * 1}
    write_table(table, tmp_path / "table.csv")
    seller = market.peer("farm")
    seller.publish(data=tmp_path / "table.csv", label="y", price=75, **{"epsilon": 4.1} | terms)
    write_home(seller, tmp_path / "page.html")
    assert "75.00 for the whole table" in Page(tmp_path / "page.html").text


def test_a_second_draw_counts_for_both_listings(market):
    seller = market.seller("farm", serve=False, epsilon=3)
    again = {"data": market.folder / "farm.csv", "name": "copy", "columns": ["x"], "epsilon": 1.5}
    seller.publish(**again, spend_again=True)
    assert [listing.guarantee for listing in SellingSummary(seller.home).listings] == [4.5, 4.5]


def test_the_page_shows_releases_debts_and_withdrawals_but_no_costs(market, tmp_path):
    seller = market.seller("farm", cost=1.2345, leakage=0.6789, min_price=43.21, require_firm=False)
    client, other = market.client(seller), market.peer("insurer")
    seller.trust(other.card())
    market.client(seller, other).preview()
    assert not client.offer(client.terms(1717))[1]
    deals = [deliver(client, price, 3.0) for price in (5000, 6000, 7000)]
    client.settle(deals[0], amount=8000)
    client.settle(deals[1], pb.OUTCOME_DISPUTED)
    seller.withdraw("x", start=datetime(2024, 2, 1, tzinfo=UTC))

    write_home(seller, tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert page.headlines == ["Noised data went to 2 peers, within ε = 3, and you are owed 150.00."]
    for fact in (
        f"insurer {other.card().id[:12]} x Free preview ln 10",
        "x Sale of 4,000 rows 3",
        "70.00 awaits its final amount",
        "Disputed 60.00",
        "Records from 2024-02-01 00:00 UTC",
        "Some may already be with insurer and learner.",
    ):
        assert fact in page.text
    for secret in ("1.23", "0.67", "0.68", "43.21", "17.17", str(market.folder), "is a copy"):
        assert secret not in page.text


def test_a_copy_warns_and_is_left_as_it_was(market, tmp_path):
    seller = market.seller("farm", serve=False)
    shutil.copytree(seller.home.path, tmp_path / "copy")
    with Peer(tmp_path / "copy") as copy:
        entries = copy.verify_ledger()
        write_home(copy, tmp_path / "page.html")
        assert copy.verify_ledger() == entries
    page = Page(tmp_path / "page.html")
    assert page.headlines == ["Nobody has measured or bought your data yet."]
    assert "Its original may have released more" in page.text


def test_a_home_with_both_roles_gets_both_parts(market, tmp_path):
    market.seller("farm", min_price=5000)
    market.buy(max_rounds=2)
    market.learner.publish(data=market.task["data"], name="own", columns=["y"], epsilon=1)
    write_home(market.learner, tmp_path / "page.html")
    assert Page(tmp_path / "page.html").headlines == [
        "Nothing was bought: no offer that was accepted would pay.",
        "Nobody has measured or bought your data yet.",
    ]
