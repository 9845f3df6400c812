from peer.seller import scoping


def test_a_recovered_deal_is_not_paid_for_until_its_data_comes(market, monkeypatch):
    client = market.client(market.seller("farm", require_firm=False))
    deal = client.agree()
    client.fetch(deal)
    with monkeypatch.context() as patch:
        patch.setattr(scoping, "chunks", lambda *_: iter(()))
        assert list(market.learner.settle()) == [deal]
    assert [(d.state, d.amount) for d in market.learner.ledger()] == [("agreed", 0)]
    assert market.learner.settle() == {}
    assert [held.paid for held in market.learner.holdings()] == [50]
