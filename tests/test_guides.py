"""Each guide, run from its own page. The README's test uses real processes; these share one."""

import csv
import re
import shlex
import signal
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import pytest
from click.testing import CliRunner

from peer import Peer, PeerError
from peer.cli import logs
from peer.cli.main import cli
from tests.support import free_port

GUIDES = Path(__file__).parents[1] / "docs" / "guides"


def wording(text):
    """The text without its layout, or the figures that change with each draw."""
    return " ".join(re.sub(r"(ln )?\d+([.,]\d+)*", "#", text).split())


class Reader:
    """Does what a page says, block by block. `console` blocks need a download, and are left out."""

    def __init__(self, capsys):
        self.capsys = capsys
        self.daemons = ExitStack()
        self.printed = defaultdict(list)
        self.screen = ""

    def follow(self, name):
        ports = defaultdict(free_port)
        page = (GUIDES / f"{name}.md").read_text()
        page = re.sub(r"127\.0\.0\.1:(\d+)", lambda found: f"127.0.0.1:{ports[found[1]]}", page)
        with self.daemons:
            for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
                if language != "console":
                    getattr(self, language)(block)
        return self.printed

    def sh(self, block):
        self.screen, earlier = "", self.screen
        for line in filter(None, block.replace("\\\n", "").splitlines()):
            if "DEAL" in line:
                line = line.replace("DEAL", re.findall(r"\b[0-9a-f]{12}\b", earlier)[-1])
            match shlex.split(line, comments=True):
                case ["peer", "serve", "--home", home, "&"]:
                    self.daemons.enter_context(self.daemons.enter_context(Peer(home)).serve())
                case ["kill", *_]:
                    self.daemons.close()
                case ["peer", *words] if line.endswith("# refused"):
                    with pytest.raises(PeerError) as refusal:
                        self.peer(words)
                    self.printed["refused"].append(str(refusal.value))
                case ["peer", *words]:
                    self.peer(words)
                case _:
                    pytest.fail(f"cannot run {line}")

    def peer(self, words):
        done = CliRunner().invoke(cli, words, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        self.printed[words[0]].append(" ".join(done.stdout.split()))
        self.screen += done.stdout

    def toml(self, block):
        with Path(block.splitlines()[0].removeprefix("# ")).open("a") as settings:
            settings.write(block)

    def python(self, block):
        exec(block, {})
        self.printed["python"].append(self.capsys.readouterr().out)

    def text(self, block):
        assert wording(block) in wording(self.screen)


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    # A command takes over its process's signals and logging, which here are pytest's.
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(logs, "start", lambda **_: None)
    return Reader(capsys).follow


def rows(name):
    return list(csv.DictReader(Path(name).read_text().splitlines()))


def percentages(text):
    return [float(figure) for figure in re.findall(r"([\d.]+)%", text)]


def test_every_guide_has_a_test():
    for page in GUIDES.glob("*.md"):
        assert f'follow("{page.stem}")' in Path(__file__).read_text()


@pytest.mark.slow
def test_improve_a_forecast(follow):
    printed = follow("forecast")
    assert "useful" in printed["survey"][0]
    held_out = [row for row in rows("forecast.csv") if row["actual"]][-2_000:]
    alone, market = (
        sum(abs(float(row[column]) - float(row["actual"])) for row in held_out)
        for column in ("alone", "forecast")
    )
    assert market < 0.85 * alone
    assert all(float(row["q0.1"]) < float(row["q0.9"]) for row in held_out)
    assert "Over 3 origins" in printed["backtest"][0]
    assert sum(bool(row["weather.x3"]) for row in rows("bought.csv")) > 9_900
    assert "for nothing" in printed["fit"][0]


@pytest.mark.slow
def test_improve_a_table(follow):
    printed = follow("table")
    scores, truth = rows("scores.csv"), rows("data/applicants.csv")
    right = sum(a["prediction"] == b["defaulted"] for a, b in zip(scores, truth, strict=True))
    assert percentages(printed["python"][0]) == [pytest.approx(right / 5, abs=0.5)]
    assert right / len(truth) > 0.765
    assert "Bought from 1 seller" in printed["buy"][1]
    churn, truth = rows("churn.csv"), rows("data/shop.csv")
    left = {row["customer"]: row["left"] for row in truth}
    assert "risk" in printed["python"][1]
    assert sum(row["prediction"] == left[row["customer"]] for row in churn) > 0.6 * len(truth)


def test_improve_a_classifier(follow):
    printed = follow("classifier")
    assert "Bought from 1 seller" in printed["buy"][0]
    alone, market = percentages(printed["python"][0])
    assert market > alone
    assert len(rows("labels.csv")) == 747


@pytest.mark.slow
def test_sell_safely(follow):
    printed = follow("sell")
    low, high = (percentages(text.split("Recovered of")[1])[0] for text in printed["publish"][:2])
    assert low < 30 < 60 < high
    assert "--spend-again" in printed["refused"][0]
    with Peer("farm") as farm:
        deals = farm.ledger()
        assert not farm.trusted()
    assert [deal.firm for deal in deals] == [False, True]
    assert sum(deal.price for deal in deals) > 81.8
    assert printed["verify"][0].startswith("Valid.")
    assert "lab" in printed["withdraw"][0]


@pytest.mark.slow
def test_run_a_market(follow):
    printed = follow("market")
    assert "Bought from 2 sellers" in printed["buy"][0]
    before, after = printed["browse"]
    assert "North site" in before
    assert "South site" in before
    assert "North site" in after
    assert "South site" not in after
    with Peer("north") as north, Peer("trader") as trader:
        (statement,) = north.statements("trader")
        assert trader.statements("north") == [statement]
    assert 0 < statement.paid < statement.charged
