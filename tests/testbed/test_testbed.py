import json
import signal
import subprocess
import time

import psutil
import pytest
import tomli_w

from peer import Peer
from peer.data.export import write_table
from peer.home import draws
from tests.support import COMMAND, ENVIRONMENT, SIGNALS, TARGET, TIMES, command


def scenario(folder, behaviours, **learner):
    columns = {f"x{index}": signal for index, signal in enumerate(SIGNALS)}
    write_table({"time": TIMES, "y": TARGET, **columns}, folder / "data.csv")
    task = {"data": "data.csv", "target": "y", "value": 10_000, "budget": 900, **learner}
    sellers = [
        {"name": name, "data": "data.csv", "columns": [f"x{i}"], "epsilon": 4.1, "behaviour": name}
        for i, name in enumerate(behaviours)
    ]
    (folder / "market.toml").write_text(tomli_w.dumps({"learner": task, "seller": sellers}))
    return folder / "market.toml"


@pytest.mark.slow
def test_a_market_outlives_sellers_that_crash_and_hang(tmp_path):
    path = scenario(tmp_path, ["honest", "crash", "hang"], timeout=4)
    done = command("testbed", path, "--json", "--keep", tmp_path / "homes")
    result = json.loads(done.stdout)
    outcomes = [(s["name"], s["audit"], s["bought"], s["paid"] > 0) for s in result["sellers"]]
    assert outcomes == [
        ("honest", "passed", True, True),
        ("crash", "unreachable", False, False),
        ("hang", "unreachable", False, False),
    ]
    assert result["spent"] + result["reserved"] <= 900
    with Peer(tmp_path / "homes/crash") as crashed, crashed.serve():
        settled = command("settle", "--json", "--home", tmp_path / "homes/learner")
        assert settled.returncode == 1  # the other sellers have stopped
        assert json.loads(settled.stdout)["compared"] == ["crash"]
        (sample,) = crashed.ledger()
        assert (sample.state, sample.amount) == ("settled", sample.price)
        assert 0 < sample.price < result["price"]


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_testbed(tmp_path, ending):
    path = scenario(tmp_path, ["hang"], timeout=600)
    homes = tmp_path / "homes"
    with subprocess.Popen(
        [*COMMAND, "testbed", path, "--keep", homes], env=ENVIRONMENT, stderr=subprocess.PIPE
    ) as testbed:
        while not (homes / "hang/requests.sqlite").exists():
            assert testbed.poll() is None
            time.sleep(0.05)
        children = psutil.Process(testbed.pid).children(recursive=True)
        testbed.send_signal(ending)
        # The sellers share this pipe, so it ends only when the last of them has.
        try:
            errors = testbed.communicate(timeout=60)[1]
        finally:
            testbed.kill()
    assert children
    assert b"Traceback" not in errors


@pytest.mark.slow
def test_forked_sellers_share_no_key_and_no_noise(tmp_path):
    path = scenario(tmp_path, ["honest", "crash"], value=0)
    path.write_text(path.read_text().replace("x1", "x0"))
    assert command("testbed", path, "--keep", tmp_path / "homes").returncode == 0
    with Peer(tmp_path / "homes/honest") as one, Peer(tmp_path / "homes/crash") as other:
        assert one.card().id != other.card().id
        assert one.card().certificate.public_key() != other.card().certificate.public_key()
        first, second = (draws.blocks(peer.home.ledger)[0]["codes"] for peer in (one, other))
    # At the lowest rung, independent draws of one column agree little more than coins do.
    assert (first[0] == second[0]).mean() < 0.7


@pytest.mark.slow
def test_a_seller_that_cannot_start_is_named(tmp_path):
    path = scenario(tmp_path, ["honest", "noise"])
    path.write_text(path.read_text().replace("x1", "x9"))
    done = command("testbed", path, "--json")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert done.stderr.startswith("error: seller noise:")
    assert "x9" in done.stderr


@pytest.mark.slow
def test_the_demo_buys_in_each_market_and_catches_its_liar():
    results = json.loads(command("demo", "--json").stdout)
    assert results["columns"]["loss"]["market"] < 0.7 * results["columns"]["loss"]["alone"]
    assert results["rows"]["loss"]["market"] < results["rows"]["loss"]["alone"]
    assert any(seller["bought"] for seller in results["table"]["sellers"])
    audits = {seller["name"]: seller["audit"] for seller in results["rows"]["sellers"]}
    assert audits["liar"] == "failed"
