"""A bonus, on figures that an auditor can recompute."""

import io
import json
import shutil
import zipfile
from dataclasses import replace

import pytest

import peer
from peer.base.errors import AwaitingApprovalError, InputError, VerificationError
from peer.home import holdings
from peer.home.events import Reckoned
from peer.learner import bonus
from peer.protocol import reckoning
from peer.v1 import market_pb2 as pb
from tests.support import command

TERMS = {"epsilon": 4.1, "budget": 10**5}


@pytest.fixture
def pack(market):
    for signal in range(2):
        market.seller(f"s{signal}", signal)
    market.buy(**TERMS)
    market.learner.audit_pack(market.folder / "pack.zip")
    return market.folder / "pack.zip"


def failed(pack, data):
    return {finding.check for finding in peer.audit(pack, data) if not finding.holds}


def rewritten(pack, edit):
    content = io.BytesIO()
    with zipfile.ZipFile(pack) as old, zipfile.ZipFile(content, "w") as new:
        for name in old.namelist():
            new.writestr(name, edit(name, old.read(name)))
    pack.write_bytes(content.getvalue())
    return pack


def test_an_auditor_with_no_home_finds_the_signed_figures(market, pack):
    done = command("audit", pack, market.task["data"], "--json", "--home", market.folder / "none")
    findings = json.loads(done.stdout)
    assert done.returncode == 0
    assert sum("is as signed" in finding["check"] for finding in findings) == 6
    assert sum("committed" in finding["check"] for finding in findings) == 4


def test_another_file_is_not_the_pledged_one(market, pack):
    other = market.folder / "other.csv"
    other.write_text(market.task["data"].read_text().rsplit("\n", 2)[0])
    assert failed(pack, other) == {"the file and the settings are those pledged"}


def test_spoilt_deliveries_are_not_what_was_committed(market, pack):
    def spoil(name, content):
        if not name.endswith(".delivery"):
            return content
        delivery = holdings.unpacked(content, 0)
        codes = delivery.chunks[0].columns.cells.codes
        codes.data = bytes(len(codes.data))
        return holdings.packed(delivery)

    found = failed(rewritten(pack, spoil), market.task["data"])
    assert found == {"its data is what the seller committed to"}


def test_a_pack_runs_no_code_unasked_and_a_broken_one_is_named(market, pack):
    def name_a_model(name, content):
        if name != "index.json":
            return content
        index = json.loads(content)
        settings = json.loads(index["pledged"]["settings"]) | {"model": "os:abort"}
        index["pledged"]["settings"] = json.dumps(settings)
        return json.dumps(index)

    with pytest.raises(InputError, match="--model"):
        peer.audit(rewritten(pack, name_a_model), market.task["data"])
    pack.write_bytes(pack.read_bytes()[:-50])
    with pytest.raises(VerificationError, match="damaged"):
        peer.audit(pack, market.task["data"])


def understate(monkeypatch):
    honest = bonus.claim

    def understated(*arguments):
        claim = honest(*arguments)
        return replace(claim, loss=claim.loss.model_copy(update={"market": 0.9 * claim.loss.alone}))

    monkeypatch.setattr(bonus, "claim", understated)


def audited(market):
    pack = market.folder / "pack.zip"
    return pack, market.learner.audit_pack(pack)


def test_an_understated_gain_passes_the_seller_but_not_the_auditor(market, monkeypatch):
    seller = market.seller("farm")
    understate(monkeypatch)
    market.buy(**TERMS)
    assert seller.ledger()[-1].countersigned
    assert failed(*audited(market)) == {"the gain is as signed"}


@pytest.mark.slow
def test_another_releases_figures_are_never_called_cheating(market, monkeypatch):
    market.seller("farm")
    with monkeypatch.context() as patch:
        understate(patch)
        patch.setattr(bonus, "VERSION", "0.2.9")
        market.buy(**TERMS)
    (unjudged,) = (finding for finding in peer.audit(*audited(market)) if not finding.judged)
    assert ("0.2.9" in unjudged.detail, failed(*audited(market))) == (True, set())
    done = command("audit", *audited(market))
    assert (done.returncode, "no sign of cheating" in done.stderr) == (1, True)


def test_a_reckoning_that_was_changed_afterwards_is_not_the_signed_one(market, pack):
    def lower(name, content):
        is_reckoning = name.endswith(".reckoning")
        return content + pb.Reckoning(share=0.5).SerializeToString() * is_reckoning

    found = failed(rewritten(pack, lower), market.task["data"])
    assert found == {"the reckoning is the one that was signed"}


def cheat_by(monkeypatch, cheat, *, shown):
    """A learner may show the seller its reckoning, as those of release 2 do."""
    honest = bonus.settlements

    def mean(home, *rest):
        owed = honest(home, *rest)
        for candidate, settlement in owed.items():
            settlement.amount -= 3 * (cheat == "amount")
            if shown:
                kept = Reckoned.read(home.ledger, subject=candidate.deal.id)[0].entry.evidence
                settlement.reckoning.ParseFromString(kept)
                settlement.reckoning.pledge += b"\x10\x01" * (cheat == "value")
        return owed

    monkeypatch.setattr(bonus, "settlements", mean)


def test_an_auditor_finds_an_amount_that_is_short_of_its_reckoning(market, monkeypatch):
    market.seller("farm")
    cheat_by(monkeypatch, "amount", shown=False)
    market.buy(**TERMS)
    assert failed(*audited(market)) == {"the amount follows from the reckoning"}


@pytest.mark.parametrize("cheat", ["amount", "value"])
def test_a_seller_refuses_a_bonus_that_breaks_the_pledge(market, monkeypatch, cheat):
    seller = market.seller("farm")
    cheat_by(monkeypatch, cheat, shown=True)
    market.buy(**TERMS)
    assert seller.ledger()[-1].state == "delivered"
    (why,) = market.learner.settle().values()
    assert ("its own reckoning" if cheat == "amount" else "another pledge") in why


@pytest.mark.parametrize("is_restored", [False, True])
def test_a_purchase_keeps_to_its_pledged_rows_though_the_file_grows(market, is_restored):
    seller, data = market.seller("farm", approval=True), market.task["data"]
    whole = data.read_text()
    market.task["must_buy"] = ["farm"]
    data.write_text(whole[: whole.index("\n", len(whole) // 2) + 1])
    pledged = data.read_bytes()
    with pytest.raises(AwaitingApprovalError):
        market.buy(**TERMS)
    seller.approve(seller.waiting()[0].deal)
    data.write_text(whole)
    if is_restored:  # a backup leaves the copy out
        shutil.rmtree(next(market.learner.home.path.rglob(".pledged")))
    assert market.buy(**TERMS).sellers[0].bonus > 0
    pack, file = audited(market)
    assert (file.read_bytes(), failed(pack, file)) == (pledged, set())


def test_no_copy_of_the_file_outlasts_a_purchase_with_no_bonus(market, caplog):
    market.seller("farm")
    market.buy(bonus=0)
    assert not list(market.learner.home.path.rglob("*.csv"))
    assert failed(*audited(market)) == set()
    assert "no copy" not in caplog.text
    market.task["data"].write_text("\n" + market.task["data"].read_text())
    audited(market)
    assert "this home has no copy" in caplog.text


def test_the_reckoning_is_the_formula_in_the_protocol():
    pledge = pb.Pledge(value=1_000_000, budget=300_000).SerializeToString()
    shared = {"pledge": pledge, "gain": 0.5, "gain_error": 0.1, "share": 0.5, "samples": 1_000}
    figures = pb.Reckoning(**shared, elsewhere=2_000)
    # The surplus is 200,000 - 1,000 - 9,000, and the room 150,000 - 9,000 - 2,000.
    assert reckoning.amounts(figures, 0.5, [4_000, 5_000], [3, 1]) == [75_250, 28_750]
    assert sum(reckoning.amounts(figures, 1, [4_000, 5_000], [3, 1])) == 148_000
