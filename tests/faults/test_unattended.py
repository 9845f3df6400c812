"""Commands that run from a timer: each does all that it can, and says what it could not."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
from datetime import date, datetime

import numpy as np
import pyarrow as pa
import pytest

from peer import Peer, PeerError
from peer.data.export import write_table
from peer.data.table import parsing
from peer.seller import controls, publishing
from tests.faults.test_storage import OWN_MOUNTS
from tests.fixtures.test_upgrade import unpacked
from tests.keyed_markets import customers, written
from tests.support import COMMAND, ENVIRONMENT, HOURS, SIGNALS, TIMES, command, edit_settings

# It gets a signal as the archive takes its first member, when every copy has been made.
STOPPED = """
import os, sys, tarfile
from peer.cli.main import main
number = int(sys.argv.pop())
tarfile.TarFile.addfile = lambda *_: os.kill(os.getpid(), number)
main()
"""


def with_own_mounts(script, folder):
    """Run a shell script in which `peer` is the command. Its mounts are seen by nobody else."""
    trial = [*OWN_MOUNTS, "mount", "-t", "tmpfs", "none", folder]
    if not shutil.which("unshare") or subprocess.run(trial, check=False).returncode:
        pytest.skip("this machine allows no private mount")
    script = f'cd {folder}; peer() {{ {shlex.join(COMMAND)} "$@"; }}\n{script}'
    run = subprocess.run(
        [*OWN_MOUNTS, "sh", "-ec", script], env=ENVIRONMENT, capture_output=True, check=False
    )
    assert run.returncode == 0, run.stderr.decode()
    return (run.stdout + run.stderr).decode()


@pytest.mark.slow
def test_one_changed_table_holds_up_no_other_listing_and_is_drawn_again_alone(market, cli):
    seller, table = market.peer("farm"), market.folder / "people.csv"
    series = market.folder / "series.csv"
    seller.publish(data=written(table, customers(2000)), id="id", columns=["debt"], epsilon=4.1)
    write_table({"time": TIMES[:-24], "x": SIGNALS[0, :-24]}, series)
    seller.publish(data=series, columns=["x"], epsilon=4.1)
    written(table, customers(2000, seed=1))
    write_table({"time": TIMES, "x": SIGNALS[0]}, series)

    status, out, err = cli(seller, "publish", "--yes", "--json")
    assert status == 1
    assert [(x["listing"], x["drawn"], "error" in x) for x in json.loads(out)] == [
        ("people", 0, True),
        ("series", 24, False),
    ]
    assert "people was not published" in err
    assert "--name people --spend-again" in err
    assert "add --name" in cli(seller, "publish", "--yes", "--spend-again")[2]
    assert seller.home.ledger.count("drew") == 3
    assert cli(seller, "publish", "--yes", "--name", "people", "--spend-again")[0] == 0
    assert [e.subject for e in seller.home.ledger.entries("drew")][2:] == ["series", "people"]
    assert cli(seller, "publish", "--yes")[0] == 0


def test_running_out_of_memory_is_one_line(market, cli, monkeypatch):
    seller = market.seller("farm", serve=False)
    monkeypatch.setattr(publishing, "prepare", lambda *_, **__: np.empty(2**59))
    status, _, err = cli(seller, "publish", "--yes")
    assert (status, err.count("\n")) == (1, 1)
    assert "ran out of memory" in err


def test_running_out_of_memory_is_not_blamed_on_the_file():
    with pytest.raises(PeerError, match=r"^it ran out of memory"), parsing("Parquet"):
        pa.allocate_buffer(2**59)


def test_a_daemon_that_cannot_start_says_why_in_json(market, cli, monkeypatch):
    seller = market.seller("farm")
    status, _, err = cli(seller, "serve", "--json-logs")
    assert (status, json.loads(err)["level"]) == (1, "error")
    assert "another daemon" in json.loads(err)["message"]
    market.stop(seller)
    edit_settings(seller, "epsilon", "epsilom")
    lines = list(map(json.loads, cli(seller, "serve", "--json-logs")[2].splitlines()))
    assert "peer.toml is broken" in lines[0]["message"]
    monkeypatch.setattr(Peer, "serve", lambda _: 1 / 0)
    assert "ZeroDivision" in json.loads(cli(seller, "serve", "--json-logs")[2])["traceback"]


def test_python_takes_a_time_however_it_is_written(market):
    seller, day = market.seller("farm", serve=False), "2024-02-01"
    for end in (datetime.fromisoformat(day), day, f"{day}T01:00+01:00", date(2024, 2, 1)):
        seller.withdraw("x", np.datetime64("2024-01-05T00:00"), end)
    for wrong in ("", "February", 0):
        with pytest.raises(PeerError, match="is no time"):
            seller.withdraw("x", wrong)
    ranges = controls.withdrawals(seller.home.ledger, "x").ranges
    assert ranges == [(1_704_412_800 * 10**6, 1_706_745_600 * 10**6)] * 4
    with pytest.raises(PeerError, match="2999-01-01 is still to come"):
        seller.paid("deal", reference="bank", day="2999-01-01")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_backup_leaves_nothing_behind_for_long(market, number):
    home, shelf = market.learner.home.path, market.folder / "backups"
    market.learner.backup(shelf / "monday.tar")
    Peer(home).close()
    sound, files = (shelf / "monday.tar").read_bytes(), set(home.rglob("*"))
    arguments = ["backup", shelf / "monday.tar", "--home", home, str(int(number))]
    stopped = subprocess.run([sys.executable, "-c", STOPPED, *arguments], check=False)
    assert stopped.returncode == (130 if number == signal.SIGTERM else -number)
    assert (set(home.rglob("*")), (shelf / "monday.tar").read_bytes()) == (files, sound)
    if number == signal.SIGKILL:
        market.learner.backup(shelf / "tuesday.tar")
    assert {path.suffix for path in shelf.iterdir()} == {".tar"}


def test_a_killed_restore_leaves_no_second_copy_of_the_keys(market):
    archive, home = market.folder / "monday.tar", market.folder / "again"
    market.learner.backup(archive)
    killed = STOPPED.replace("tarfile.TarFile.addfile", "os.replace = os.rename")
    arguments = ["restore", archive, "--home", home, str(int(signal.SIGKILL))]
    subprocess.run([sys.executable, "-c", killed, *arguments], check=False)
    assert [path.name[:8] for path in home.iterdir()] == [".restore"]
    Peer.restore(archive, home).close()
    assert not list(home.glob(".*"))


def test_damage_to_any_stored_file_fails_a_check_and_spares_the_last_backup(market, cli):
    market.seller("farm")
    market.buy(data={"time": TIMES, "y": SIGNALS[0]})
    learner, archive = market.learner, market.folder / "home.tar"
    learner.backup(archive)
    sound, home = archive.read_bytes(), learner.home.path
    (model,), (frame,) = home.glob("purchases/*/model/*"), home.glob("frames/frame-*")
    for path in (model, frame, next(home.glob("purchases/*/*.transcript"))):
        whole, middle = path.read_bytes(), path.stat().st_size // 2
        for content in (
            b"",
            whole[:middle],
            whole[:middle] + b"damage" * 40 + whole[middle + 240 :],
        ):
            path.write_bytes(content)
            for words in (["verify"], ["backup", archive]):
                status, _, err = cli(learner, *words)
                assert (status, f"{path} is damaged" in err) == (1, True)
        path.write_bytes(whole)
    assert cli(learner, "verify")[0] == 0
    model.unlink()
    assert "has gone" in cli(learner, "verify")[2]
    assert archive.read_bytes() == sound
    with Peer.restore(f"{archive}.partial", market.folder / "again") as restored:
        assert restored.ledger() == learner.ledger()


@pytest.mark.slow
@pytest.mark.parametrize(
    "spoil", ["mount -o remount,ro disk", "cat /dev/zero > disk/filler 2>/dev/null || true"]
)
def test_a_home_that_cannot_be_written_can_be_read_and_backed_up(market, spoil):
    market.seller("farm")
    market.buy()
    learner, folder = market.learner, market.folder
    deals = learner.ledger()
    Peer(learner.home.path).close()
    learner.close()
    said = with_own_mounts(
        f"""
        mkdir disk; mount -t tmpfs -o size=8m none disk; cp -a learner disk; {spoil}
        export PEER_HOME=disk/learner
        peer ledger --json > ledger.json; peer verify; peer statement
        peer predict -o forecasts.csv; peer backup home.tar
        if peer untrust farm; then exit 1; fi
        """,
        folder,
    )
    assert ("read-only" if "remount" in spoil else "its disk is full") in said
    assert [x["deal"] for x in json.loads((folder / "ledger.json").read_text())] == [
        deal.deal for deal in deals
    ]
    assert (folder / "forecasts.csv").read_text().count("\n") > HOURS - 10
    with Peer.restore(folder / "home.tar", folder / "again") as restored:
        assert restored.ledger() == deals


@pytest.mark.slow
def test_an_old_releases_home_is_read_where_it_cannot_be_upgraded(tmp_path):
    home = next(unpacked(tmp_path).rglob("learner"))
    said = with_own_mounts(
        f"""
        mount --bind -o ro {home} {home}
        peer ledger --json --home {home} > ledger.json; peer backup home.tar --home {home}
        """,
        tmp_path,
    )
    assert "cannot be upgraded" in said
    upgraded = command("ledger", "--json", "--home", home).stdout
    assert (tmp_path / "ledger.json").read_text() == upgraded != "[]\n"
    with Peer.restore(tmp_path / "home.tar", tmp_path / "again") as restored:
        assert restored.holdings()


@pytest.mark.slow
def test_a_command_that_lacks_something_names_it_and_exits_with_3(market, cli):
    farm, shop = market.seller("farm", live=True), market.seller("shop", signal=1, serve=False)
    learner, signer = market.learner, market.peer("signer")
    task = [market.task["data"], "--target", "y", "--model", "linear", "--json"]
    buy = ["buy", *task, "--value", "10000", "--budget", "900", "--dry-run"]
    signer.roster(farm.card(), shop.card())
    for peer, words, missing in (
        (learner, ["browse", "--json"], "shop"),
        (learner, ["survey", *task], "shop"),
        (learner, [*buy, "--sellers", "farm,shop"], "shop"),
        (farm, ["append", "x", "2024-01-02T00:00Z", "1", "--json"], "Skipped"),
        (signer, ["roster", "--keep", "-o", market.folder / "roster", "--json"], "shop"),
    ):
        status, out, err = cli(peer, *words)
        assert (status, missing in err, bool(json.loads(out))) == (3, True, True)
    assert cli(learner, "browse", "farm")[0] == cli(learner, *buy)[0] == 0
    signer.roster(remove=["shop"])
    (card := market.folder / "shop.card").write_text(shop.card().to_json())
    farm.join(signer.roster(keep=True))
    assert cli(signer, "roster", "--keep", card, "-o", market.folder / "roster")[0] == 0
    status, _, err = cli(farm, "renew")
    assert (status, "learner shares no roster" in err) == (3, True)
