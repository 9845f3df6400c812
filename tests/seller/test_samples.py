"""Under `require_firm`, a learner that disputes all that it can keeps only a sample."""

import numpy as np
import pytest

from peer import ladder
from peer.data.export import write_table
from peer.home import events
from peer.protocol.envelope import RefusalError
from peer.protocol.scopes import Scope, Spans, most_in_sample
from peer.seller.shelf import Shelf
from peer.v1 import market_pb2 as pb
from tests.support import HOURS, SIGNALS, TIMES, command, edit_settings

KEYS = TIMES.astype("M8[us]").astype(np.int64).tolist()
HOUR = KEYS[1] - KEYS[0]
LENIENT = {"credit_limit": 1e9}


def rows(client, start, end, epsilon=ladder.LN10, offered=None):
    """Sign for these rows, as a part of an offer at the same ε or another."""
    terms = client.terms(10**6, offered or epsilon)
    terms.scope.CopyFrom(Scope(HOURS, Spans((KEYS[start], KEYS[end - 1] + 1))).to_wire())
    terms.rows = end - start
    contract = client.offer(terms)[0]
    contract.offer.epsilon = epsilon
    return client.agree(contract)


@pytest.mark.parametrize("epsilon", [0.5, ladder.LN10, 8])
def test_no_rung_gives_more_than_three_rows_in_ten(market, refused, epsilon):
    client = market.client(market.seller("farm", epsilon=8))
    for end in (HOURS, 1201):
        with refused("NOT_ALLOWED", match="a firm contract"):
            rows(client, 0, end, epsilon, offered=8)
    assert client.fetch(rows(client, 0, 1200, epsilon, offered=8))


def test_open_and_disputed_deals_count_until_they_are_paid_or_forgiven(market, refused):
    seller = market.seller("farm", peer_settings=LENIENT)
    client = market.client(seller)
    first = rows(client, 0, 1000)
    for step in (lambda: client.fetch(first), lambda: client.settle(first, pb.OUTCOME_DISPUTED)):
        step()
        with refused("NOT_ALLOWED"):
            rows(client, 1000, 2000)
    seller.clear("learner")
    for start in (1000, 2000, 3000):
        client.fetch(deal := rows(client, start, start + 1000))
        client.settle(deal, amount=10**6)
    assert client.fetch(rows(client, 1000, HOURS))  # what is paid for is at no risk
    with refused("NOT_ALLOWED"):
        rows(client, 1000, HOURS, epsilon=3)


@pytest.mark.slow
def test_whatever_a_client_signs_and_disputes_it_keeps_a_sample_unpaid(market):
    client = market.client(market.seller("farm", peer_settings=LENIENT))
    rng, taken, paid = np.random.default_rng(0), np.zeros(HOURS), np.zeros(HOURS)
    for _ in range(60):
        start, epsilon = int(rng.integers(HOURS - 500)), float(rng.choice([1, 3]))
        part = slice(start, start + int(rng.integers(1, 500)))
        wished = taken.copy()
        wished[part] = np.maximum(taken[part], epsilon)
        try:
            client.fetch(deal := rows(client, part.start, part.stop, epsilon))
        except RefusalError:
            assert (wished > paid).sum() > 1200
            continue
        taken, ending = wished, rng.choice(["open", "disputed", "settled"])
        assert (taken > paid).sum() <= 1200
        if ending == "settled":
            client.settle(deal, amount=10**6)
            paid[part] = np.maximum(paid[part], epsilon)
        elif ending == "disputed":
            client.settle(deal, pb.OUTCOME_DISPUTED)
    assert (taken > paid).sum() > 900


def test_a_simple_client_buys_a_series_in_steps_that_it_settles(market):
    client = market.client(market.seller("farm"))
    for count in (1000, 2000, 3000, HOURS):
        terms = client.terms(price=231)  # only the new thousand are priced
        terms.rows = count
        chunks = client.fetch(deal := client.agree(client.offer(terms)[0]))
        client.settle(deal, amount=231)
    assert sum(chunk.columns.cells.codes.shape[0] for chunk in chunks) == HOURS


def test_a_live_period_is_no_way_to_the_history(market, refused):
    client = market.client(market.seller("farm", live=True))

    def period(start):
        terms = client.terms(10**6)
        terms.live.after = KEYS[0] + (start - 1) * HOUR
        terms.live.through, terms.rows = terms.live.after + 700 * HOUR, 700
        return client.agree(client.offer(terms)[0])

    period(0)
    with refused("NOT_ALLOWED"):
        period(700)
    assert period(HOURS) != period(HOURS + 700)


@pytest.mark.parametrize(("cap", "most"), [(8, ladder.LN60), (ladder.LN60, ladder.LN10), (1, 0.5)])
def test_a_sample_of_a_row_listing_is_a_lower_rung(market, refused, cap, most):
    np.savez(market.folder / "rows.npz", X=SIGNALS.T, y=np.arange(HOURS) % 2)
    seller = market.seller("lab", data=market.folder / "rows.npz", columns=[], epsilon=cap)
    client, higher = market.client(seller), ladder.LADDER[ladder.LADDER.index(most) + 1]
    with refused("NOT_ALLOWED"):
        client.agree(client.offer(client.terms(epsilon=higher))[0])
    assert client.fetch(client.agree(client.offer(client.terms(epsilon=most))[0]))


def test_a_quarter_of_the_blocks_of_any_listing_is_a_sample():
    for records in range(17, 5000):
        size = max(-(-records // 64), 16)
        assert -(-records // (4 * size)) * size <= most_in_sample(records)


def test_a_short_series_is_sampled_and_topped_up(market):
    data = market.folder / "short.csv"
    write_table({"time": TIMES[2700:2900], "x": SIGNALS[0, 2700:2900]}, data)
    seller = market.seller("farm", data=data, epsilon=8)
    market.buy(must_buy=["farm"], epsilon=8)
    write_table({"time": TIMES, "x": SIGNALS[0]}, data)
    seller.publish(name="x")
    market.buy(must_buy=["farm"], epsilon=8, again=True)
    assert [(d.firm, d.state) for d in seller.ledger()] == [
        (False, "settled"),
        (True, "settled"),
    ] * 2


def test_a_listing_from_before_the_default_keeps_its_own(market, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(events.Drew, "version", 2)
        seller = market.seller("farm", serve=False)

    def is_firm():
        return Shelf(seller.home).items()["x"].listing.require_firm

    assert "unless you set" in seller.publish(name="x").summary["Disputes"]
    assert not is_firm()
    edit_settings(seller, "[[seller]]", "[[seller]]\nrequire_firm = true")
    assert is_firm()


@pytest.mark.slow
def test_a_flag_turns_it_off(market):
    seller, data = market.peer("farm"), market.task["data"]
    flags = ["--columns", "y", "--epsilon", "1", "--no-require-firm", "--yes"]
    assert command("publish", data, *flags, "--home", seller.home.path).returncode == 0
    assert not Shelf(seller.home).items()["learner"].listing.require_firm
