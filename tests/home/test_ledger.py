import shutil
import sqlite3
import stat
import tomllib
from contextlib import closing
from pathlib import Path

import pytest

from peer import Peer
from peer.base import clock, limits
from peer.base.errors import InputError, StorageError, VerificationError
from peer.home.ledger import RELEASE
from tests.support import SIGNALS, TIMES


@pytest.fixture
def seller(market):
    seller = market.seller("farm")
    market.buy()
    return seller


def tamper(peer, script):
    with closing(sqlite3.connect(peer.home.ledger.path)) as database:
        database.executescript(script)


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("UPDATE entries SET at = at + 1 WHERE seq = 3", "entry 3 .* edited"),
        ("UPDATE entries SET event = 'lapsed' WHERE event = 'settled'", "edited"),
        ("UPDATE entries SET evidence = x'00' WHERE event = 'agreed'", "edited"),
        ("DELETE FROM entries WHERE seq = 2", "entry 2 was removed"),
        ("DELETE FROM entries WHERE seq > 3", "signed head"),
        (
            "DELETE FROM entries WHERE seq > 3;"
            "UPDATE head SET seq = 3, hash = (SELECT hash FROM entries WHERE seq = 3)",
            "signed head",
        ),
    ],
)
def test_verify_finds_an_edit_or_a_removal(seller, script, complaint):
    assert seller.verify_ledger() > 5
    tamper(seller, script)
    with pytest.raises(VerificationError, match=complaint):
        seller.verify_ledger()


def test_missing_draws_are_never_made_again(seller):
    tamper(seller, "DELETE FROM attachments")
    for attempt in (seller.verify_ledger, lambda: seller.publish(name="x")):
        with pytest.raises(StorageError, match="missing or damaged"):
            attempt()


@pytest.mark.parametrize("event", ["drew", "untrusted", "withdrew"])
def test_a_ledger_that_lost_an_entry_neither_draws_nor_serves(market, seller, event):
    market.stop(seller)
    seller.untrust("learner")
    seller.withdraw("x")
    tamper(seller, f"DELETE FROM entries WHERE event = '{event}'")
    for attempt in (lambda: seller.publish(name="x"), lambda: market.start(seller)):
        with pytest.raises(VerificationError, match="removed"):
            attempt()


def test_a_missing_ledger_is_not_started_afresh(market):
    path = market.peer("farm").home.path
    (path / "ledger.sqlite").unlink()
    with pytest.raises(StorageError, match="restore it from a backup"):
        Peer(path)
    with pytest.raises(InputError, match="already lives"):
        Peer.init(path, name="farm")


def test_a_newer_releases_home_is_left_alone_and_the_way_back_is_told(market):
    tamper(market.learner, f"PRAGMA user_version = {RELEASE + 1}")
    with pytest.raises(StorageError, match=rf"release {RELEASE + 1} .*roll back: `peer restore`"):
        Peer(market.learner.home.path)


def test_a_home_that_this_release_has_opened_bears_its_number(market):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["version"].startswith(f"0.{RELEASE}.")
    tamper(market.learner, "PRAGMA user_version = 1")  # all that releases 1 and 2 will open
    Peer(market.learner.home.path).close()
    with closing(sqlite3.connect(market.learner.home.ledger.path)) as ledger:
        assert ledger.execute("PRAGMA user_version").fetchone() == (RELEASE,)


def test_a_failed_transaction_leaves_nothing(market):
    ledger = market.learner.home.ledger

    def half_done():
        with ledger.transaction():
            ledger.append("first", attachments={"a": b"1"})
            raise KeyError

    with pytest.raises(KeyError):
        half_done()
    assert ledger.entries("first") == []
    assert ledger.verify() == 1


def test_a_backup_brings_back_a_learner_whole(market, seller):
    market.learner.backup(market.folder / "learner.tar")
    with Peer.restore(market.folder / "learner.tar", market.folder / "again") as restored:
        assert restored.ledger() == market.learner.ledger()
        assert (restored.predict()["forecast"] == market.learner.predict()["forecast"]).all()
    with pytest.raises(InputError, match="not empty"):
        Peer.restore(market.folder / "learner.tar", market.folder / "again")


def test_a_home_that_is_restored_elsewhere_finds_and_keeps_its_frames(market, monkeypatch):
    market.seller("farm")
    frame = {"time": TIMES, "y": SIGNALS[0]}
    first = market.buy(data=frame).purchase
    expected = market.learner.predict()["forecast"]
    market.learner.backup(market.folder / "learner.tar")
    shutil.rmtree(market.learner.home.path / "frames")
    now = clock.now
    monkeypatch.setattr(clock, "now", lambda: now() + limits.MICROS_PER_DAY)
    with Peer.restore(market.folder / "learner.tar", market.folder / "again") as restored:
        restored.fit(**market.task | {"data": frame | {"y": SIGNALS[0] + 1}})  # it prunes frames
        assert (restored.predict(purchase=first)["forecast"] == expected).all()


def test_only_the_owner_can_read_a_home_or_its_backup(market, seller):
    backup = market.folder / "farm.tar"
    backup.touch(0o644)
    seller.backup(backup)
    homes = (seller.home.path, market.learner.home.path)
    for path in [backup, *homes, *(file for home in homes for file in home.rglob("*"))]:
        assert path.is_dir() or stat.S_IMODE(path.stat().st_mode) == 0o600, path
    assert all(stat.S_IMODE(home.stat().st_mode) == 0o700 for home in homes)
