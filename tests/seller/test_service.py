import numpy as np
import pytest

from peer import ladder
from peer.base import clock, limits
from peer.protocol import envelope
from peer.protocol.scopes import Scope
from peer.v1 import market_pb2 as pb
from tests.support import edit_settings

DAY = 86_400 * limits.MICROS_PER_SECOND


@pytest.fixture
def seller(market):
    return market.seller("farm", cost=2, leakage=1, require_firm=False)


@pytest.fixture
def client(market, seller):
    return market.client(seller)


@pytest.fixture
def later(monkeypatch):
    real = clock.now
    return lambda micros: monkeypatch.setattr(clock, "now", lambda: real() + micros)


def test_a_seller_accepts_from_its_cost_up_and_within_its_cap(client):
    # 4,000 rows at ε = 1 cost 4 * (2 + ln 2) = 10.7726.
    assert not client.offer(client.terms(1077, 1.0))[1]
    assert client.offer(client.terms(1078, 1.0))[1]
    assert not client.offer(client.terms(10**9, 5.0))[1]


@pytest.mark.parametrize(
    "change",
    [
        {"epsilon": 2.0},
        {"epsilon": float("nan")},
        {"price": -1},
        {"bonus_rate": 2},
        {"max_sellers": 0},
        {"expected_sellers": 5},
        {"rows": 0},
        {"rows": 4001},
    ],
)
def test_an_offer_outside_its_ranges_is_refused(client, refused, change):
    terms = client.terms()
    for name, value in change.items():
        setattr(terms, name, value)
    with refused("MALFORMED"):
        client.offer(terms)


def test_offers_are_rationed_and_a_retry_is_free(market, refused, later):
    client = market.client(market.seller("shy", peer_settings={"offers_per_day": 2}))
    terms, request_id = client.terms(), envelope.new_request_id()
    for _ in range(3):
        client.link.send("Offer", client.link.sign(terms, request_id), pb.OfferAnswer)
    client.offer(terms)
    with refused("TOO_MANY_OFFERS"):
        client.offer(terms)
    later(DAY)
    assert client.offer(terms)[1]


def test_a_contract_needs_a_standing_accepted_offer(client, refused, later):
    declined, _ = client.offer(client.terms(price=1))
    cheaper, _ = client.offer(client.terms())
    cheaper.offer.price -= 1
    old, _ = client.offer(client.terms())
    for contract in (declined, cheaper):
        with refused("NO_STANDING_OFFER"):
            client.agree(contract)
    later(DAY)
    with refused("NO_STANDING_OFFER"):
        client.agree(old)


def test_an_accepted_offer_stands_for_one_contract(seller, client, refused):
    contract, _ = client.offer(client.terms())
    client.agree(contract)
    contract.nonce = b"another"
    with refused("NO_STANDING_OFFER"):
        client.agree(contract)
    assert len(seller.ledger()) == 1


def test_every_step_can_be_repeated_and_charges_once(market, seller, client):
    contract, _ = client.offer(client.terms())
    deal = client.agree(contract)
    chunks = client.fetch(deal)
    closing = client.settle(deal, amount=6000)
    market.stop(seller)
    market.start(seller)
    client = market.client(seller)
    assert client.agree(contract) == deal
    assert client.fetch(deal) == chunks
    assert client.settle(deal, amount=6000) == closing
    assert [(record.state, record.amount) for record in seller.ledger()] == [("settled", 60)]


def test_a_delivery_is_owed_at_least_its_price(client, refused):
    deal = client.agree()
    with refused("WRONG_STATE"):
        client.settle(deal, amount=5000)
    client.fetch(deal)
    with refused("WRONG_STATE"):
        client.settle(deal, pb.OUTCOME_LAPSED)
    with refused("UNDERPAID"):
        client.settle(deal, amount=4999)
    client.settle(deal, amount=5000)
    with refused("WRONG_STATE"):
        client.settle(deal, amount=5001)


def test_asking_past_the_end_delivers_nothing(seller, client, refused):
    with refused("MALFORMED"):
        client.fetch(client.agree(), first_chunk=9)
    assert seller.ledger()[0].state == "agreed"


def test_a_row_listing_is_priced_whole(market, refused):
    rows = np.random.default_rng(0).normal(size=(500, 8))
    np.savez(market.folder / "rows.npz", X=rows, y=np.arange(500) % 2)
    client = market.client(market.seller("lab", data=market.folder / "rows.npz", columns=[]))
    terms = client.terms()
    terms.rows = 1
    with refused("MALFORMED"):
        client.offer(terms)


def test_a_lapsed_deal_delivers_nothing(client, refused, later):
    called_off, forgotten = client.agree(), client.agree()
    client.settle(called_off, pb.OUTCOME_LAPSED)
    later(8 * DAY)
    for deal in (called_off, forgotten):
        with refused("WRONG_STATE"):
            client.fetch(deal)


def test_a_deal_is_its_learners_alone(market, seller, client, refused):
    contract, _ = client.offer(client.terms())
    deal = client.agree(contract)
    other = market.peer("other")
    seller.trust(other.card())
    intruder = market.client(seller, other)
    with refused("UNKNOWN_DEAL"):
        intruder.agree(contract)
    with refused("UNKNOWN_DEAL"):
        intruder.fetch(deal)


def test_a_dispute_stops_credit_until_the_operator_clears_it(seller, client, refused):
    deal = client.agree()
    client.fetch(deal)
    client.settle(deal, pb.OUTCOME_DISPUTED)
    with refused("CREDIT_LIMIT"):
        client.agree()
    seller.clear("learner")
    assert client.agree()


def test_an_overdue_debt_stops_credit_until_it_is_settled(seller, client, refused, later):
    deal = client.agree()
    client.fetch(deal)
    later(2 * DAY)
    assert seller.ledger()[0].state == "overdue"
    with refused("CREDIT_LIMIT"):
        client.agree()
    client.settle(deal, amount=5000)
    assert client.agree()


def test_a_lowered_cap_holds_at_once(seller, client, refused):
    deal = client.agree(client.offer(client.terms(epsilon=ladder.LN60))[0])
    edit_settings(seller, "epsilon = 4.1", "epsilon = 1")
    assert client.listings()[0].preview_epsilon == 1
    with refused("LISTING_CHANGED"):
        client.fetch(deal)


def test_a_raised_cap_sells_no_rung_that_was_not_drawn(seller, client):
    edit_settings(seller, "epsilon = 4.1", "epsilon = 8")
    assert not client.offer(client.terms(10**9, 5.0))[1]


def test_broken_settings_serve_nothing_and_stay_out_of_the_log(seller, client, refused, caplog):
    edit_settings(seller, "cost = 2.0", 'cost = "2,75"')
    with refused("INTERNAL"):
        client.preview()
    assert "peer.toml is broken" in caplog.text
    assert "2,75" not in caplog.text


def test_what_was_paid_for_counts_for_its_own_learner_listing_and_scope(market, seller, client):
    """The seller keeps its latest counts, so each question follows one that differs in one part."""
    seller.publish(data=market.folder / "learner.csv", name="y", columns=["y"], epsilon=4.1)
    other = market.peer("other")
    seller.trust(other.card())

    def held(asker, listing="x", published=4_000):
        scope = Scope(published).to_wire()
        asked = pb.CountRequest(listing=listing, scope=scope)
        return sum(asker.link.call("Count", asked, pb.RecordCount).reply.body.rows[1:])

    assert held(client) == 0
    deal = client.agree()
    client.fetch(deal)
    client.settle(deal, amount=5000)
    assert held(client) == 4_000
    assert held(market.client(seller, other)) == 0
    assert held(client, "y") == 0
    assert held(client, published=100) == 100
