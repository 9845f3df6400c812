def test_publishing_turns_a_members_name_into_its_id(market):
    seller, lab = market.seller("farm"), market.peer("lab")
    seller.join(market.peer("signer").roster(seller.card(), lab.card()))
    for _ in range(2):
        seller.publish(data=market.task["data"], columns=["y"], epsilon=1, may_buy=["lab"])
    assert seller.home.settings.seller[-1].may_buy == [lab.card().id]
