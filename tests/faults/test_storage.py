"""Full disks, damaged ledgers, lost files, and backups."""

import json
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from peer import Peer, PeerError
from peer.base.errors import InputError, StorageError, VerificationError
from peer.data.export import write_table
from peer.learner.purchase import Purchase
from tests.faults.mutations import damaged
from tests.support import ENVIRONMENT, SIGNALS, TIMES, command

OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]


@pytest.mark.slow
def test_every_command_survives_a_file_system_that_is_really_full(tmp_path):
    small, roomy = tmp_path / "small", tmp_path / "roomy"
    small.mkdir()
    roomy.mkdir()
    mount = 'mount -t tmpfs -o size=12m none "$0" && exec "$@"'
    within = [*OWN_MOUNTS, "sh", "-c", mount, small]
    if not shutil.which("unshare") or subprocess.run([*within, "true"], check=False).returncode:
        pytest.skip("this machine allows no private mount")
    run = subprocess.run(
        [*within, sys.executable, "-m", "tests.faults.full_disk", small, roomy],
        cwd=Path(__file__).parents[2],
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=280,
        check=False,
    )
    assert run.returncode == 0, run.stderr
    assert "Traceback" not in run.stderr
    assert set(json.loads(run.stdout)) == {"init", "publish", "sell", "buy", "backup", "restore"}


def test_a_seller_that_cannot_record_a_step_does_not_take_it(market, refused, caplog):
    seller = market.seller("farm", require_firm=False)
    client = market.client(seller)
    deal = client.agree()
    database = seller.home.ledger._db
    database.execute("PRAGMA query_only = ON")
    with refused("INTERNAL"):
        client.fetch(deal)
    assert "free space" in caplog.text
    assert "Traceback" not in caplog.text
    database.execute("PRAGMA query_only = OFF")
    assert seller.ledger()[0].state == "agreed"
    assert client.fetch(deal)[-1].last


def test_a_damaged_ledger_gives_an_error_or_the_truth(market):
    seller = market.seller("farm", require_firm=False, epsilon=0.5)
    client = market.client(seller)
    deal = client.agree(client.offer(client.terms(epsilon=0.5))[0])
    client.fetch(deal)
    client.settle(deal, amount=5000)
    market.stop(seller)
    seller.untrust("learner")

    def view(peer):
        draws = peer.home.ledger.entries("drew", subject="x")
        return peer.ledger(), peer.trusted(), draws, peer.home.ledger.count("answered")

    truth, path = view(seller), seller.home.ledger.path
    seller.close()
    sound, caught = path.read_bytes(), 0
    # Half of the cases hit the ends of pages, where SQLite keeps the few rows that there are.
    cases = list(damaged(sound, 60))
    for start in range(0, len(sound), 4096):
        if sound[start] in (10, 13):
            stop = start + 4096
            tails = damaged(sound[stop - 120 : stop], 8, start)
            cases += [sound[: stop - 120] + tail + sound[stop:] for tail in tails]
    for content in cases:
        path.write_bytes(content)
        try:
            with Peer(path.parent) as peer:
                peer.home.ledger.entries()
                peer.verify_ledger()
                assert view(peer) == truth
        except (StorageError, VerificationError):
            caught += 1
    assert caught > len(cases) / 3


def test_a_learner_that_lost_an_entry_buys_nothing(market):
    market.seller("farm")
    market.buy()
    with closing(sqlite3.connect(market.learner.home.ledger.path)) as database:
        database.executescript("DELETE FROM entries WHERE event = 'purchased'")
    with pytest.raises(VerificationError, match=r"removed.*backup"):
        market.buy()


def test_a_draw_does_not_depend_on_sqlites_log(market):
    seller = market.seller("farm", serve=False)
    alone = market.folder / "alone"
    shutil.copytree(seller.home.path, alone, ignore=shutil.ignore_patterns("*-wal", "*-shm"))
    with Peer(alone) as peer:
        assert peer.home.ledger.count("drew") == 1


def test_a_copy_put_in_its_originals_place_is_known_and_a_moved_home_is_not(market):
    original = market.peer("farm")
    original.close()
    home, moved = original.home.path, market.folder / "moved"
    home.rename(moved)
    with Peer(moved) as peer:
        assert not peer.home.is_copy
    ledger = moved / "ledger.sqlite"
    content = ledger.read_bytes()
    ledger.unlink()
    ledger.write_bytes(content)  # on most file systems, with the same inode
    with Peer(moved) as peer:
        assert peer.home.is_copy
        with pytest.raises(InputError, match=r"restored copy.*--spend-again"):
            peer.publish(data=market.task["data"], columns=["y"], epsilon=1)


def test_a_backup_under_load_is_a_ledger_that_once_was(market):
    seller = market.seller("farm", require_firm=False, peer_settings={"offers_per_day": 10**6})
    client, done, traded = market.client(seller), threading.Event(), threading.Semaphore(0)

    def trade():
        while not done.is_set():
            deal = client.agree()
            client.fetch(deal)
            client.settle(deal, amount=5000)
            traded.release()

    trader = threading.Thread(target=trade)
    trader.start()
    market.stack.callback(done.set)
    with Peer(seller.home.path) as operator:
        for number in range(3):
            assert traded.acquire(timeout=60)
            operator.backup(market.folder / f"{number}.tar")
    done.set()
    trader.join()
    whole = seller.home.ledger.entries()
    for number in range(3):
        with Peer.restore(market.folder / f"{number}.tar", market.folder / f"{number}") as copy:
            *kept, copied, restored = copy.home.ledger.entries()
            assert kept == whole[: len(kept)]
            assert (copied.event, restored.event) == ("copied", "restored")
            assert len(copy.ledger()) > number


def test_a_damaged_backup_restores_nothing_or_everything(market):
    (market.learner.home.path / "purchases").mkdir()
    (market.learner.home.path / "purchases" / "model").write_bytes(bytes(range(256)) * 100)
    archive, place = market.folder / "backup.tar", market.folder / "restored"
    market.learner.backup(archive)

    def restored_files():
        Peer.restore(archive, place).close()
        files = {
            p: p.read_bytes()
            for p in place.rglob("*")
            if p.suffix not in (".sqlite", ".count") and p.is_file()
        }
        shutil.rmtree(place)
        return files

    truth, sound, refused = restored_files(), archive.read_bytes(), 0
    manifest = sound.rindex(b"MANIFEST.json")
    cases = [*damaged(sound, 25), *(head + sound[512:] for head in damaged(sound[:512], 10))]
    cases += [sound[:manifest] + tail for tail in damaged(sound[manifest : manifest + 1536], 15)]
    for content in cases:
        archive.write_bytes(content)
        try:
            assert restored_files() == truth
        except PeerError:
            refused += 1
            assert not list(place.iterdir())
    assert refused > len(cases) / 2


def test_a_backup_overwrites_no_part_of_its_home(market):
    others = ("draws.count", "frames/frame-1.parquet", "labels/1.npz")
    for path in (market.learner.home.path / name for name in others):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    for name in ("ledger.sqlite", "ledger.sqlite-wal", "identity.pem", *others):
        with pytest.raises(InputError, match="part of the home"):
            market.learner.backup(market.learner.home.path / name)


@pytest.mark.slow
def test_no_output_replaces_a_data_file(market):
    seller = market.seller("farm")
    market.buy()
    own, sold, new = market.task["data"], market.folder / "farm.csv", market.folder / "new.csv"
    shutil.copy(own, new)
    before = [path.read_bytes() for path in (own, sold, new)]
    for peer, *arguments in (
        (market.learner, "export", "-o", own),
        (market.learner, "predict", new, "-o", new),
        (seller, "backup", sold),
        (seller, "card", "-o", sold),
        (seller, "receipt", "-o", sold),
    ):
        assert "is your data" in command(*arguments, "--home", peer.home.path).stderr
    assert [path.read_bytes() for path in (own, sold, new)] == before


def test_a_backup_holds_no_data_that_is_kept_in_the_home(market):
    (folder := market.learner.home.path / "data").mkdir()
    shutil.copy(market.task["data"], folder)
    market.learner.backup(market.folder / "home.tar")
    with tarfile.open(market.folder / "home.tar") as archive:
        assert not [name for name in archive.getnames() if name.endswith(".csv")]


@pytest.mark.parametrize("lost", ["data", "measurements"])
def test_a_delivery_that_can_no_longer_be_checked_still_earns_its_price(market, monkeypatch, lost):
    seller = market.seller("farm")
    with monkeypatch.context() as patch:
        patch.setattr(Purchase, "_conclude", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            market.buy()
    if lost == "data":
        market.task["data"].unlink()
        shutil.rmtree(next(market.learner.home.path.rglob(".pledged")))
    else:
        next(market.learner.home.path.rglob("measured-*")).unlink()
        grown = {"time": np.append(TIMES, TIMES[-1] + 1), "x": np.append(SIGNALS[0], 0)}
        write_table(grown, market.folder / "farm.csv")
        assert seller.publish(name="x").new_records == 1
    (why,) = market.learner.settle().values()
    assert "--give-up" in why
    assert market.learner.settle(give_up=True) == {}
    deal = seller.ledger()[-1]
    assert (deal.state, deal.amount) == ("settled", deal.price)


def test_a_repeated_purchase_is_not_run_until_the_file_changes_or_it_is_asked_for(market):
    market.seller("farm")
    first = market.buy()
    assert market.buy() == first
    data = market.task["data"]
    data.write_text(data.read_text().rsplit("\n", 2)[0])
    assert len({first.purchase, market.buy().purchase, market.buy(again=True).purchase}) == 3
