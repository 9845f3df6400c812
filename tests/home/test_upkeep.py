"""A ledger that has grown large, and one that other processes read."""

import sqlite3
from contextlib import closing

import pytest

from peer import Peer
from peer.base import sqlite
from peer.base.errors import VerificationError
from peer.home import ledger as ledgers
from peer.home.ledger import Ledger
from tests.home.test_ledger import tamper


@pytest.fixture
def grown(market, monkeypatch):
    """An `untrusted` entry, then 500 live ones, with a seal after every 32."""
    monkeypatch.setattr(ledgers, "_ENTRIES_A_SEAL", 32)
    market.learner.trust(market.peer("farm").card())
    market.learner.untrust("farm")
    ledger = market.learner.home.ledger
    with ledger.transaction():
        for _ in range(500):
            ledger.append("ticked", subject="x/live")
    return market.learner


def test_the_quick_check_reads_only_the_entries_since_the_last_seal(grown, monkeypatch):
    read, checked = [], Ledger._checked
    monkeypatch.setattr(Ledger, "_checked", lambda *given: read.append(1) or checked(*given))
    count = grown.home.ledger.verify(attachments=False)
    assert len(read) <= 33
    assert count == grown.verify_ledger() > 500
    assert len(read) > 500


@pytest.mark.parametrize(
    "script",
    [
        "DELETE FROM entries WHERE event = 'untrusted'",
        "UPDATE entries SET event = 'ticked' WHERE event = 'untrusted'",
        "DELETE FROM entries WHERE seq = (SELECT max(seq) FROM entries WHERE event = 'ticked')",
        "DELETE FROM entries WHERE event IN ('sealed', 'untrusted')",
        "UPDATE entries SET facts = replace(facts, 'untrusted\": 1', 'untrusted\": 0')",
    ],
)
def test_the_quick_check_misses_no_lost_revocation_or_latest_draw(grown, script):
    tamper(grown, script)
    with pytest.raises(VerificationError):
        grown.home.ledger.verify(attachments=False)


def test_a_whole_check_finds_an_edit_behind_a_seal(grown):
    tamper(grown, "UPDATE entries SET at = 0 WHERE seq = 10")
    with pytest.raises(VerificationError, match=r"entry 10 .* edited"):
        grown.verify_ledger()


def test_a_reader_holds_up_no_checkpoint_and_is_reported(market, monkeypatch, caplog):
    monkeypatch.setattr(sqlite, "_LOCK_WAIT_SECONDS", 3_600)  # any wait would never end
    with (
        Peer(market.learner.home.path) as peer,
        closing(sqlite3.connect(peer.home.ledger.path, isolation_level=None)) as reader,
    ):
        ledger = peer.home.ledger
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM entries").fetchall()
        ledger.append("later")
        assert (ledger.checkpoint(), ledger.checkpoint()) == (False, False)
        assert caplog.text.count("another process is reading") == 1
        reader.execute("COMMIT")
        assert ledger.checkpoint()


def test_an_upgrade_seals_a_long_ledger_that_has_no_seal(market, monkeypatch):
    seller = market.seller("farm", serve=False)
    for _ in range(40):
        seller.home.ledger.append("ticked", subject="other/live")
    monkeypatch.setattr(ledgers, "_ENTRIES_A_SEAL", 64)
    Peer(seller.home.path).close()
    assert seller.home.ledger.count("sealed") == 1
    assert seller.verify_ledger() == seller.home.ledger.verify(attachments=False)
