"""Pruning frees what nothing needs, and changes nothing that a learner can still ask for."""

import json
import shutil

import pytest

from peer import PeerError, audit, verify
from peer.base import clock, limits
from peer.home.events import Accused
from tests.market.test_rosters import run
from tests.support import TARGET, TIMES


@pytest.fixture
def later(monkeypatch):
    now = clock.now
    return lambda days: monkeypatch.setattr(
        clock, "now", lambda: now() + days * limits.MICROS_PER_DAY
    )


def folders(peer):
    return {path.name for path in (peer.home.path / "purchases").iterdir()}


def test_only_what_is_old_and_unneeded_goes(market, later):
    market.seller("farm")
    learner, task = market.learner, market.task
    bought = market.buy(bonus=0).purchase
    named = [learner.fit(**task, name="load").purchase for _ in range(2)]
    old = learner.fit(**task | {"data": {"time": TIMES, "y": TARGET}}).purchase
    latest = learner.fit(**task).purchase
    (left := learner.home.path / ".abcd1234").mkdir()
    shutil.copy(learner.home.ledger.path, left)
    (learner.home.path / "notes.txt").touch()

    def answers():
        forecasts = [learner.predict(purchase=each)["forecast"] for each in (None, *named)]
        (receipt := market.folder / "receipt.json").write_text(learner.receipt())
        return [list(f) for f in forecasts], verify(receipt), learner.holdings(), learner.ledger()

    before, everything = answers(), folders(learner)
    later(29)
    assert learner.prune() == {}
    later(31)
    listed = json.loads(run(learner, "prune", "--dry-run", "--json"))
    assert folders(learner) == everything
    assert "Deleted 4 items" in run(learner, "prune")
    assert len(listed) == 4
    assert folders(learner) == {*named, latest} == everything - {bought, old}
    assert not left.exists()
    assert not any((learner.home.path / "frames").iterdir())
    assert (learner.home.path / "notes.txt").exists()
    assert answers() == before
    assert learner.verify()
    assert learner.result(bought).spent > 0
    with pytest.raises(PeerError, match=r"pruned.*peer fit"):
        learner.predict(purchase=bought)


def test_what_an_audit_or_an_open_deal_needs_stays(market, later):
    market.seller("farm")
    learner = market.learner
    bonus = market.buy().purchase
    accusing = learner.fit(**market.task).purchase
    Accused("it lied", f"purchases/{accusing}/measured.transcript").record(learner.home.ledger)
    market.seller("shop", signal=1, approval=True)
    with pytest.raises(PeerError, match="approv"):
        market.buy(again=True, bonus=0, timeout=1, must_buy=["shop"])
    learner.fit(**market.task)
    assert len(folders(learner)) == 4
    later(400)
    assert {path.parent.name for path in learner.prune()} == {bonus}
    market.task["data"].unlink()
    data = learner.audit_pack(market.folder / "pack.zip", purchase=bonus)
    assert {finding.holds for finding in audit(market.folder / "pack.zip", data)} == {True}


@pytest.mark.parametrize("days", [0, -1, float("nan")])
def test_a_running_commands_files_cannot_be_pruned(market, days):
    with pytest.raises(PeerError, match="at least 1 day"):
        market.learner.prune(days=days)
