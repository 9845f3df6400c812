import numpy as np

from peer.home import ledger as ledgers
from peer.home.ledger import Ledger
from peer.seller import live_draws


def test_bundles_give_the_same_blocks_as_the_draws_and_spare_reading_them(market, monkeypatch):
    monkeypatch.setattr(live_draws, "_ENTRIES_A_BUNDLE", 16)
    monkeypatch.setattr(ledgers, "_ENTRIES_A_SEAL", 32)
    seller = market.seller("farm", serve=False, live=True)
    ledger, follower = seller.home.ledger, live_draws.Draws(seller.home.ledger, "x")
    rungs = len(follower.blocks()[0]["codes"])
    for row in range(1, 75):
        codes = np.full((rungs, 1, 1), row, np.uint8)
        live_draws.store(ledger, "x", {"times": np.array([row]), "codes": codes})
        if row % 37 == 0:
            live_draws.store_window(ledger, "x", {"marker": np.array(row)})
        if row == 30:
            follower = live_draws.Draws(ledger, "x")
            follower.blocks()
    read, checked = [], Ledger._checked
    monkeypatch.setattr(Ledger, "_checked", lambda *given: read.append(1) or checked(*given))
    bundled = live_draws.Draws(ledger, "x").blocks()
    assert len(read) < 37
    assert live_draws.count(ledger, "x") == 74
    monkeypatch.setattr(live_draws, "_bundled_ticks", live_draws._ticks)
    for blocks in (live_draws.Draws(ledger, "x").blocks(), follower.blocks()):
        assert [len(block["times"]) for block in blocks] == [4000, 37, 0, 37, 0]
        for one, other in zip(bundled, blocks, strict=True):
            assert all(np.array_equal(one[key], other[key]) for key in ("times", "codes"))
