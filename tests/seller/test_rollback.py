"""An old ledger that is written over a home's own is a restore."""

import pytest

from peer import Peer
from peer.base.errors import InputError
from peer.data.export import write_table
from peer.home.home import DRAWS_FILE, Home
from peer.live.feed import Feed
from peer.seller.shelf import Shelf
from tests.support import SIGNALS, TIMES, command


class Seller:
    """Each step opens the home anew, as a command does."""

    def __init__(self, folder, **terms):
        self.home, self.data = folder / "farm", folder / "farm.csv"
        Peer.init(self.home, name="farm").close()
        self.terms = {"data": self.data, "columns": ["x"], "epsilon": 3} | terms
        self.ledger = self.home / "ledger.sqlite"

    def publish(self, rows, **terms):
        write_table({"time": TIMES[:rows], "x": SIGNALS[0, :rows]}, self.data)
        with Peer(self.home) as peer:
            return peer.publish(**self.terms | terms).new_records

    def served(self):
        with Peer(self.home) as peer:
            return list(Shelf(peer.home).items())


@pytest.fixture
def seller(tmp_path):
    return Seller(tmp_path)


def test_rows_are_not_drawn_again_however_often_it_is_put_back(seller):
    seller.publish(1000)
    old = seller.ledger.read_bytes()
    assert seller.publish(2000) == 1000
    for _ in range(2):
        seller.ledger.write_bytes(old)
        with Peer(seller.home) as peer:
            assert peer.home.is_copy
            assert "`peer resume`" in peer.status().blocks[0].remedy
        assert (seller.publish(2000), seller.served()) == (0, [])
        with Peer(seller.home) as peer:
            peer.resume()
        assert (seller.publish(2000), seller.served()) == (0, ["farm"])
    assert seller.publish(2000, spend_again=True) == 1000


def test_the_command_says_what_it_left_out_and_fails(seller):
    seller.publish(1000)
    old = seller.ledger.read_bytes()
    seller.publish(2000)
    seller.ledger.write_bytes(old)
    done = command("publish", "--yes", "--home", seller.home)
    assert done.returncode == 1
    assert "1,000 rows of farm are left out" in done.stderr


def test_nor_is_a_first_draw(seller):
    old = seller.ledger.read_bytes()
    seller.publish(1000)
    seller.ledger.write_bytes(old)
    with pytest.raises(InputError, match="restored copy"):
        seller.publish(1000)


def test_nor_are_live_rows(tmp_path):
    seller = Seller(tmp_path, live=True)
    seller.publish(1000)
    old = seller.ledger.read_bytes()
    with Peer(seller.home) as peer:
        rows = TIMES[1000:1003].astype("M8[us]").astype("int64"), SIGNALS[0, 1000:1003, None]
        assert Feed(peer.home, Shelf(peer.home)).append("farm", rows) == 3
    seller.ledger.write_bytes(old)
    assert seller.publish(1003) == 0


def test_a_lost_withdrawal_pauses_the_home(seller):
    seller.publish(1000)
    old = seller.ledger.read_bytes()
    with Peer(seller.home) as peer:
        peer.withdraw("farm")
    seller.ledger.write_bytes(old)
    assert seller.served() == []


@pytest.mark.parametrize("how", ["killed", "from before the count"])
def test_a_count_that_is_behind_is_no_restore_and_catches_up_before_serving(seller, how):
    count = seller.home / DRAWS_FILE
    seller.publish(1000)
    old, behind = seller.ledger.read_bytes(), count.read_bytes()
    seller.publish(2000)
    count.write_bytes(behind) if how == "killed" else count.unlink()
    assert seller.served() == ["farm"]
    seller.ledger.write_bytes(old)
    assert seller.publish(2000) == 0


def test_a_damaged_count_is_taken_for_a_restore(seller):
    seller.publish(1000)
    (seller.home / DRAWS_FILE).write_bytes(b"\0" * 9)
    assert seller.publish(2000) == 0


def test_a_backup_restores_once_and_leaves_its_original_alone(seller, tmp_path):
    seller.publish(1000)
    with Peer(seller.home) as peer:
        peer.backup(tmp_path / "backup")
    assert seller.publish(2000) == 1000
    with Peer.restore(tmp_path / "backup", tmp_path / "again") as copy:
        restored_at = copy.home.restored_at()
        copy.resume()
        copy.publish(name="farm", spend_again=True)
    again = Home(tmp_path / "again")
    assert (again.restored_at(), again.is_rolled_back) == (restored_at, False)
    again.close()
