"""A bonus that the seller can check, on figures that an auditor can recompute."""

import io
import json
import zipfile

import pytest

import peer
from peer.base.errors import InputError, VerificationError
from peer.home import holdings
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
    assert sum("as signed" in finding["check"] for finding in findings) == 6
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


def test_an_understated_gain_passes_the_seller_but_not_the_auditor(market, monkeypatch):
    seller, honest = market.seller("farm"), bonus.settlements

    def understated(task, run, pledge, training, *rest):
        class Poor:
            loss = training.loss.model_copy(update={"market": 0.9 * training.loss.alone})

        return honest(task, run, pledge, Poor, *rest)

    monkeypatch.setattr(bonus, "settlements", understated)
    market.buy(**TERMS)
    assert seller.ledger()[-1].countersigned
    market.learner.audit_pack(market.folder / "pack.zip")
    assert failed(market.folder / "pack.zip", market.task["data"]) == {"the gain is as signed"}


@pytest.mark.parametrize("cheat", ["amount", "value"])
def test_a_seller_refuses_a_bonus_that_breaks_the_pledge(market, monkeypatch, cheat):
    seller, honest = market.seller("farm"), bonus.settlements

    def mean(task, run, pledge, *rest):
        if cheat == "value":
            pledge += pb.Pledge(value=1).SerializeToString()
        owed = honest(task, run, pledge, *rest)
        for settlement in owed.values():
            settlement.amount -= 3 * (cheat == "amount")
        return owed

    monkeypatch.setattr(bonus, "settlements", mean)
    market.buy(**TERMS)
    assert seller.ledger()[-1].state == "delivered"
    (why,) = market.learner.settle().values()
    assert ("its own reckoning" if cheat == "amount" else "another pledge") in why


def test_the_reckoning_is_the_formula_in_the_protocol():
    pledge = pb.Pledge(value=1_000_000, budget=300_000).SerializeToString()
    shared = {"pledge": pledge, "gain": 0.5, "gain_error": 0.1, "share": 0.5, "samples": 1_000}
    figures = pb.Reckoning(**shared, elsewhere=2_000)
    # The surplus is 200,000 - 1,000 - 9,000, and the room 150,000 - 9,000 - 2,000.
    assert reckoning.amounts(figures, 0.5, [4_000, 5_000], [3, 1]) == [75_250, 28_750]
    assert sum(reckoning.amounts(figures, 1, [4_000, 5_000], [3, 1])) == 148_000
