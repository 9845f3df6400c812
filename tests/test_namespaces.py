"""A deal between two hosts: network namespaces joined by a virtual cable."""

import json
import os
import shutil
import subprocess

import pytest

from peer.data.export import write_table
from tests.support import COMMAND, ENVIRONMENT, SIGNALS, TIMES

ADDRESSES = {"seller": "192.0.2.1", "learner": "192.0.2.2"}


def ip(line):
    return subprocess.run(["ip", *line.split()], capture_output=True, check=False).returncode == 0


@pytest.fixture
def hosts():
    names = {role: f"peer-{role}-{os.getpid()}" for role in ADDRESSES}
    if not shutil.which("ip"):
        pytest.skip("iproute2 is not installed")
    try:
        if not all(ip(f"netns add {name}") for name in names.values()):
            pytest.skip("this user cannot make network namespaces")
        assert ip(
            f"-n {names['seller']} link add eth0 type veth peer eth0 netns {names['learner']}"
        )
        for role, name in names.items():
            assert ip(f"-n {name} address add {ADDRESSES[role]}/30 dev eth0")
            assert ip(f"-n {name} link set eth0 up")
        yield {role: ["ip", "netns", "exec", name, *COMMAND] for role, name in names.items()}
    finally:
        for name in names.values():
            ip(f"netns delete {name}")


@pytest.mark.slow
def test_a_deal_crosses_a_network(market, hosts):
    seller = market.peer("farm", address=f"{ADDRESSES['seller']}:7401", listen="0.0.0.0:7401")
    write_table({"time": TIMES, "x": SIGNALS[0]}, market.folder / "farm.csv")
    seller.publish(data=market.folder / "farm.csv", columns=["x"], epsilon=4.1)
    seller.trust(market.learner.card())
    market.learner.trust(seller.card())
    buy = "buy learner.csv --target y --value 9000 --budget 900 --home learner --json"
    options = {"cwd": market.folder, "env": ENVIRONMENT, "text": True}
    serve = [*hosts["seller"], "serve", "--home", "farm"]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, **options) as daemon:
        try:
            assert "is serving" in daemon.stderr.readline()
            result = json.loads(subprocess.check_output(hosts["learner"] + buy.split(), **options))
        finally:
            daemon.kill()
    assert sum(deal.amount for deal in seller.ledger()) == pytest.approx(result["spent"])
    assert result["spent"] > 0
