import csv
import json
import subprocess
import sys

import pytest

from peer.cli import main
from peer.data.export import write_table
from peer.v1 import market_pb2 as pb
from tests.support import HOURS, SIGNALS, TARGET, TIMES

BUY = "buy learner.csv --target y --value 9000 --budget 900 --home learner"


@pytest.fixture
def peer(market, monkeypatch, capsys):
    """Run a command in this process. Return its status, its output and its errors."""
    monkeypatch.chdir(market.folder)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["peer", *line.split()])
        with pytest.raises(SystemExit) as ended:
            main.main()
        return ended.value.code or 0, *capsys.readouterr()

    return run


@pytest.mark.parametrize("name", list(main._COMMANDS))
def test_every_command_has_help(peer, name):
    status, output, _ = peer(f"{name} --help")
    assert status == 0
    assert output.startswith(f"Usage: peer {name}")


@pytest.mark.parametrize(
    ("line", "cause", "remedy"),
    [
        (BUY.replace("learner.csv", "lerner.csv"), "no such file", "learner.csv"),
        (BUY.replace("--target y", "--target z"), "'z'", "y"),
        (BUY.replace("learner.csv", "old.csv"), "in common", "2024"),
        (BUY + " --sellers down", "not reachable", "peer serve"),
        (BUY + " --sellers nobody", "nobody", "farm"),
        (BUY + " --budgte 5", "--budgte", "--budget"),
        (BUY + " --holdout 2", "`holdout`", "between 0 and 1"),
        ("buy learner.csv --target y --home learner", "needs `value`", "set both"),
        ("buy --home nowhere", "no peer lives", "peer init"),
        ("init --name farm --home farm", "already lives", "--home"),
        ("init --name a/b --home new", "`name`", "letters"),
        ("trust learner.csv --home farm", "not a card", "peer card"),
        ("verify missing.json", "cannot read", "check the path"),
        ("predict --home learner", "nothing has been bought", "peer buy"),
        ("serve --home farm", "another daemon", "stop it"),
        ("serve --home learner", "no address", "peer.toml"),
        ("browse --timeout nan --home learner", "--timeout", "0 to 3,600"),
        ("card -o nowhere/card --home learner", "cannot write", "folder"),
        ("publish old.csv --columns y --epsilon 1 --home farm", "nothing was drawn", "--yes"),
        ("publish old.csv --columns y --epsilon 0.1 --home farm", "`epsilon`", "0.5"),
        ("publish old.csv --epsilon 1 --home farm", "`columns`", "name the"),
        ("testbed misspelt.toml", "unknown key `epsilom`", "`epsilon`"),
        ("testbed learner.csv", "not valid", "correct it"),
    ],
)
def test_a_mistake_gets_one_line_with_cause_and_remedy(market, peer, line, cause, remedy):
    market.seller("farm")
    if "down" in line:
        market.seller("down", 1, serve=False)
    write_table({"time": TIMES - 10 * HOURS, "y": TARGET}, market.folder / "old.csv")
    (market.folder / "misspelt.toml").write_text(
        '[learner]\ndata = "learner.csv"\ntarget = "y"\n'
        '[[seller]]\nname = "a"\ndata = "farm.csv"\ncolumns = ["x"]\nepsilom = 1\n'
    )
    status, _, errors = peer(line)
    assert status != 0
    assert errors.count("\n") == 1
    assert cause in errors
    assert remedy in errors


@pytest.mark.slow
def test_publish_explains_before_it_draws_and_its_flags_become_settings(market, peer):
    seller = market.peer("farm")
    write_table({"when": TIMES, "a": SIGNALS[0], "b": SIGNALS[1]}, market.folder / "farm.csv")
    line = "publish farm.csv --time when --columns 2,b --epsilon ln10 --may-buy lab --home farm"
    _, shown, _ = peer(f"{line} --dry-run")
    assert "ε = ln 10" in shown
    assert seller.home.ledger.count("drew") == 0
    for drawn in (HOURS, 0):
        assert json.loads(peer(f"{line} --yes --json")[1])[0]["drawn"] == drawn
    (listing,) = seller.home.settings.seller
    assert (listing.time, listing.columns, listing.may_buy) == ("when", [2, "b"], ["lab"])


def test_results_print_as_json(market, peer):
    market.seller("farm")
    bought = json.loads(peer(f"{BUY} --json")[1])
    assert bought["sellers"][0]["paid"] == bought["spent"] > 0
    deals = json.loads(peer("ledger --json --home farm")[1])
    assert sum(deal["amount"] for deal in deals) == pytest.approx(bought["spent"])
    assert len(json.loads(peer("predict --json --home learner")[1])["forecast"]) == HOURS
    assert json.loads(peer("export --json --home learner")[1])["time"][0].startswith("2024-01-01")
    assert json.loads(peer("verify --json --home learner")[1])["valid"]
    settled = json.loads(peer("settle --json --home learner")[1])
    assert settled == {"open": {}, "compared": ["farm"], "unreached": {}}


def test_a_peers_text_stays_text(market, peer):
    client = market.client(
        market.seller("farm", require_firm=False, terms="\x1b[2J[bold]Research only")
    )
    _, surveyed, _ = peer("survey learner.csv --target y --home learner")
    assert "\\x1b[2J[bold]Research only" in surveyed
    deal = client.agree()
    client.fetch(deal)
    complaint = pb.Settlement(deal=deal, outcome=pb.OUTCOME_DISPUTED, complaint="=1+1\x1b[2J")
    client.link.call("Settle", complaint, pb.Countersignature)
    (row,) = csv.DictReader(peer("ledger --csv --home farm")[1].splitlines())
    assert row["complaint"].startswith("'=1+1")
    peer("receipt -o receipt.json --home farm")
    assert "\x1b" not in row["complaint"] + surveyed + peer("verify receipt.json")[1]


def test_help_and_a_daemon_import_only_what_they_need(market):
    home = market.seller("farm", serve=False).home.path
    script = f"""
import sys
import peer.cli.main
assert not {{"numpy", "grpc", "pydantic"}} & set(sys.modules)
import peer.cli.selling
with peer.Peer({str(home)!r}) as seller, seller.serve():
    seller.health()
print(sorted({{"sklearn", "scipy", "pyarrow"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


_STOPPED_IN_AN_IMPORT = """
import signal
from peer.cli import main

def cli(**_):
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        raise {error}("initialization failed") from None

signal.signal(signal.SIGINT, signal.default_int_handler)  # the tests may be a background job
main.cli.main = cli
main.main()
"""


@pytest.mark.parametrize("error", ["ImportError", "OSError"])
def test_ctrl_c_is_a_stop_even_if_a_library_makes_another_error_of_it(error):
    program = [sys.executable, "-c", _STOPPED_IN_AN_IMPORT.format(error=error)]
    done = subprocess.run(program, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (130, "error: stopped\n")
