import re
import subprocess
import sys
from pathlib import Path

import pytest

from peer import Peer
from peer.cli.main import cli
from peer.home.settings import LearnerSettings, LiveSettings, PeerSettings, SellerSettings
from peer.testbed.demos import DEMOS
from tests.support import ENVIRONMENT, free_port

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "docs" / "reference"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_commands_and_flags_shown_exist(page):
    text = re.sub(r" # .*|\\\n", "", page.read_text())  # comments, and continued lines
    blocks = re.findall(r"```(?:sh|console)\n(.*?)```", text, re.DOTALL)
    quoted = re.findall(r"`(peer [^`]+)`", text)
    for name, rest in re.findall(r"(?<![.\w])peer ([a-z]+)([^&|\n]*)", "\n".join(blocks + quoted)):
        command = cli.get_command(None, name)
        assert command, name
        flags = {flag for option in command.params for flag in option.opts}
        assert set(re.findall(r" (--?[a-z][a-z-]*)", rest)) <= flags | {"--help"}, name


def test_the_files_that_a_developer_is_sent_to_exist():
    page = (ROOT / "docs" / "development.md").read_text()
    for path in re.findall(r"[`\s]([\w/]+\.py)`", page):
        assert (ROOT / "peer" / path).exists() or (ROOT / path).exists(), path


def test_every_setting_is_documented():
    pages = [(REFERENCE / f"{name}.md").read_text() for name in ("settings", "files")]
    documented = set(re.findall(r"`\[*(\w+)\]*`", "".join(pages)))
    for model in (PeerSettings, SellerSettings, LearnerSettings, LiveSettings):
        assert set(model.model_fields) - documented == set()


def test_every_method_is_documented():
    documented = set(re.findall(r"(\w+)\(", (REFERENCE / "python.md").read_text()))
    assert {name for name in vars(Peer) if not name.startswith("_")} - documented == set()


def test_the_ranking_runs_by_itself():
    page = (ROOT / "docs" / "methods" / "rows.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    assert names["score"].relevant > 0.5  # the seller's digits are like the learner's


@pytest.mark.slow
def test_the_python_example_runs(tmp_path):
    (tmp_path / "data").mkdir()
    DEMOS["columns"].write(tmp_path / "data")
    example = re.findall(r"```python\n(.*?)```", (REFERENCE / "python.md").read_text(), re.DOTALL)[
        0
    ]
    command = [sys.executable, "-c", example.replace("7401", str(free_port()))]
    printed = subprocess.check_output(command, cwd=tmp_path, env=ENVIRONMENT, text=True)
    gain, spent = map(float, printed.splitlines()[-1].split())
    assert gain > 0.2
    assert 0 < spent <= 800
