def test_an_accepted_offer_stands_for_one_contract(market, refused):
    seller = market.seller("farm")
    client = market.client(seller)
    contract, _ = client.offer(client.terms())
    client.agree(contract)
    contract.nonce = b"another"
    with refused("NO_STANDING_OFFER"):
        client.agree(contract)
    assert len(seller.ledger()) == 1
