"""The README's walk-through, command by command."""

import csv
import json
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from peer import Peer
from tests.support import COMMAND, ENVIRONMENT, command, free_port, wait_until_serving

README = (Path(__file__).parents[2] / "README.md").read_text()


def block(language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL))


@pytest.mark.slow
def test_the_walk_through_works_as_written(tmp_path):
    script = block("sh").replace("\\\n", "").replace("7401", str(free_port()))
    printed, daemon = {}, None
    try:
        for words in filter(
            None, (shlex.split(line, comments=True) for line in script.splitlines())
        ):
            if words[0] == "echo":
                subprocess.run(" ".join(words), shell=True, cwd=tmp_path, check=True)
                continue
            assert words[0] == "peer"
            if words[-1] == "&":
                daemon = subprocess.Popen([*COMMAND, *words[1:-1]], cwd=tmp_path, env=ENVIRONMENT)
                with Peer(tmp_path / "seller") as seller:
                    wait_until_serving(seller)
                continue
            done = command(*words[1:], cwd=tmp_path)
            assert done.returncode == 0, done.stderr
            printed[words[1]] = " ".join(done.stdout.split())
        last = json.loads((tmp_path / "receipt.json").read_text())["amount"]
        with Peer(tmp_path / "seller") as seller:
            owed = sum(deal.amount for deal in seller.ledger() if deal.state == "settled")
        snippet = subprocess.check_output([sys.executable, "-c", block("python")], cwd=tmp_path)
        daemon.send_signal(signal.SIGTERM)
        assert daemon.wait(30) == 0
    finally:
        if daemon:
            daemon.kill()
            daemon.wait()
    assert 0 < last < round(owed, 2) < 60  # "about 42"
    assert f"for {owed:,.2f} of a budget" in printed["buy"]
    assert f"is owed {owed:,.2f}" in printed["ledger"]
    assert printed["verify"].startswith("Valid.")
    assert "The model power" in printed["status"]
    (coming,) = csv.DictReader((tmp_path / "tomorrow.csv").read_text().splitlines())
    assert (coming["time"], coming["uses_bought_data"]) == ("2026-02-21T16:00:00Z", "True")
    assert b"Bought from 1 seller" in snippet
    rows = list(csv.DictReader((tmp_path / "forecast.csv").read_text().splitlines()))
    assert len(rows) == 10_000
    alone, market = (
        sum((float(row[column]) - float(row["actual"])) ** 2 for row in rows[-3_000:])
        for column in ("alone", "forecast")
    )
    assert 0.35 < 1 - market / alone < 0.48  # "about two fifths"
