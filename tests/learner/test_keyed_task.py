from dataclasses import replace

import numpy as np
import pytest

from peer import ladder
from peer.base.errors import InputError, ProtocolError
from peer.home.holdings import Holding
from peer.home.settings import LearnerSettings
from peer.kinds.keyed import KIND, wire
from peer.protocol.arrays import pack
from peer.protocol.commitments import Due
from peer.testbed import liars
from peer.v1 import market_pb2 as pb
from tests.keyed_markets import Listed, customers, selling, task_of, written

COUNT = 12_000
TABLE = customers(COUNT)
OURS, THEIRS, FRESH = slice(9000), slice(2000, None), slice(9000, None)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keyed")
    parts = {"ours": OURS, "theirs": THEIRS, "fresh": FRESH}
    return {name: written(folder / f"{name}.csv", TABLE, rows) for name, rows in parts.items()}


@pytest.fixture(scope="module")
def task(files):
    return task_of(files["ours"], target="spend")


@pytest.fixture(scope="module")
def sellers(files):
    return {name: Listed(selling(files["theirs"], [name])) for name in ("debt", "plan", "junk")}


def failed(checks):
    return {check.name for check in checks if check.verdict == "failed"}


def predicted(training, folder, data, **settings):
    training.save(folder)
    return KIND.predict(
        folder, LearnerSettings(data=data, id="id", features=["age", "town"], **settings), {}
    )


def test_a_preview_foretells_the_gain_and_the_share_of_ids_that_meet(task, sellers):
    measured = [sellers[name].measured(task) for name in ("debt", "plan", "junk")]
    assert measured[0].verdict == "useful"
    assert measured[0].measures["your ids held"] == pytest.approx(7 / 9, abs=0.12)
    assert measured[2].score < 0.02 < measured[0].score
    gain = task.appraise(measured).gain
    assert gain({0: 1.0}) < gain({0: ladder.LN10}) < gain({0: ladder.LN60})
    real = task.train({"debt": sellers["debt"].holding()}).loss.gain
    assert real / 4 < gain({0: ladder.LN60}) < 2.5 * real
    held = task.review(measured[0], sellers["debt"].holding())
    assert task.appraise([held]).gain({0: ladder.LN60}) == pytest.approx(real, rel=0.2)


def test_a_second_draw_adds_less_than_the_first_and_a_resold_one_is_a_copy(files, task, sellers):
    listed = [sellers["debt"], Listed(selling(files["theirs"], ["debt"])), sellers["debt"]]
    appraisal = task.appraise([task.review(None, each.holding()) for each in listed])
    assert appraisal.copy_of == {2: 0}
    assert appraisal.similarity[0, 1] > 0.8
    one, both = (appraisal.gain(dict.fromkeys(range(n), ladder.LN60)) for n in (1, 2))
    assert one < both < 1.4 * one


def test_a_new_edition_is_worth_only_what_it_adds_to_the_held_one(files, task, sellers):
    measured = Listed(selling(files["theirs"], ["debt"])).measured(task)
    holding = task.review(measured, sellers["debt"].holding())
    fresh, added = (task.appraise([each]).gain({0: ladder.LN60}) for each in (measured, holding))
    assert holding.seen.share < 0.2
    assert added < 0.75 * fresh


def test_records_at_different_rungs_are_read_together(task, sellers):
    debt = sellers["debt"]
    mixed = Holding("seller", [debt.delivery(ladder.LN60, slice(5000)), debt.delivery(1.5)])
    gains = [
        task.train({"x": each}).loss.gain for each in (debt.holding(1.5), mixed, debt.holding())
    ]
    assert gains[0] + 0.05 < gains[1] < gains[2] - 0.05


def test_cells_that_hold_almost_nobody_do_not_spoil_a_fine_rung(files, task):
    """Three plans leave most of sixteen cells empty."""
    for _ in range(3):
        listed = Listed(selling(files["theirs"], ["plan"], epsilon=8))
        assert task.train({"plan": listed.holding(8.0)}).loss.gain > 0.06


def test_held_out_targets_play_no_part_in_any_choice(files, sellers, tmp_path):
    one, other = (task_of(files["ours"], target="spend") for _ in range(2))
    other._own.y[other._own.training :] = 0
    assert sellers["debt"].measured(one).score == sellers["debt"].measured(other).score
    shuffled = written(tmp_path / "a.csv", TABLE, np.random.default_rng(0).permutation(9000))
    holdings = {"debt": sellers["debt"].holding()}
    loss = one.train(holdings).loss
    assert task_of(shuffled, target="spend").train(holdings).loss == loss
    assert loss.rows == 2700


def test_classes_and_no_features(files, sellers):
    holdings = {"debt": sellers["debt"].holding(), "plan": sellers["plan"].holding()}
    task = task_of(files["ours"], label="plan", features=[])
    assert sellers["plan"].measured(task).verdict == "useful"
    assert task.train(holdings).loss.gain > 0.1


def test_export_decodes_values_and_membership(task, sellers, tmp_path):
    task.train({"a": sellers["debt"].holding()}).save(tmp_path)
    table = KIND.export(tmp_path, {"b": sellers["plan"].holding()})
    assert table["id"].tolist() == TABLE["id"][OURS].tolist()
    assert table["a.(listed)"][:2000].mean() < 0.35 < 0.85 < table["a.(listed)"][2000:].mean()
    for name, truth in (("a.debt", TABLE["debt"]), ("b.plan=gold", TABLE["plan"] == "gold")):
        known = np.flatnonzero(~np.isnan(table[name][2000:])) + 2000
        assert np.corrcoef(table[name][known], truth[known])[0, 1] > 0.6


def test_ids_that_meet_none_are_called_so(task, tmp_path):
    strangers = written(tmp_path / "a.csv", customers(3000, start=10**6))
    measured = task.review(None, Listed(selling(strangers, ["debt"])).holding())
    assert measured.verdict == "useless"
    assert "meet none of yours" in measured.note


def test_ids_meet_however_a_spreadsheet_saved_them(tmp_path):
    numbers = np.arange(COUNT) + 1
    ours = written(tmp_path / "a.csv", TABLE | {"id": np.array([f" {n}.0" for n in numbers])})
    listed = Listed(selling(written(tmp_path / "b.csv", TABLE | {"id": numbers}), ["debt"]))
    assert listed.measured(task_of(ours, target="spend")).measures["your ids held"] > 0.85


def test_samples_and_scopes_do_not_depend_on_the_learners_ids(files, task):
    listed = Listed(selling(files["theirs"], ["debt"], preview_epsilon=0))
    tasks = task, task_of(files["fresh"], label="lapsed")
    measured = [listed.measured(each) for each in tasks]
    assert [each.verdict for each in measured] == ["cannot tell"] * 2
    first, other = (t.next_sample(m, None) for t, m in zip(tasks, measured, strict=True))
    assert first.spans == other.spans
    assert first.gain(ladder.LN60) > 0
    assert {each.wanted(listed.listing).edges for each in tasks} == {(0, listed.listing.rows)}
    assert (
        task.review(measured[0], listed.holding(places=slice(*first.spans.edges))).verdict
        == "useful"
    )


@pytest.mark.parametrize("rung", [0.5, ladder.LN10, ladder.LN60])
def test_an_honest_delivery_passes(task, sellers, rung):
    measured = sellers["debt"].measured(task)
    checks = task.inspect(measured, sellers["debt"].delivery(rung))
    assert not failed([*measured.checks, *checks])


@pytest.mark.parametrize(("lie", "check"), [("switch", "as shown"), ("inflate", "occupancy")])
def test_liars_are_caught_on_a_sample(files, task, lie, check):
    settings = selling(files["theirs"], ["debt"])
    liar = Listed(settings, liars.draft(lie, settings))
    quarter = liar.delivery(places=slice(-liar.listing.rows // 4, None))
    assert failed(task.inspect(liar.measured(task), quarter)) == {check}


def test_another_draw_or_a_noisier_rung_is_caught(files, task, sellers):
    debt = sellers["debt"]
    other = Listed(selling(files["theirs"], ["debt"])).delivery(places=slice(2000))
    assert "one draw" in failed(task.inspect(debt.measured(task), other))
    noisier = replace(debt.delivery(3.5, slice(5000, None)), epsilon=ladder.LN60)
    assert failed(task.inspect(debt.measured(task), noisier)) == {"occupancy"}


BROKEN = {
    "salts": lambda listed: setattr(listed, "salt", b"short"),
    "width": lambda listed: setattr(listed, "width", 0),
    "slots": lambda listed: setattr(listed, "first", 2**63),
    "names": lambda listed: listed.names.append("debt"),
    "shares": lambda listed: listed.shares.CopyFrom(pack(np.eye(16)[0], np.float64)),
    "centres": lambda listed: listed.centres.CopyFrom(pack(np.zeros((1, 8)), np.float64)),
}


@pytest.mark.parametrize("part", BROKEN)
def test_a_broken_listing_is_the_sellers_fault(task, sellers, part):
    listing = pb.Listing.FromString(sellers["debt"].listing.SerializeToString())
    BROKEN[part](listing.keyed_listing)
    with pytest.raises(ProtocolError, match=part):
        task.measure(listing, sellers["debt"].stock.measure)


@pytest.mark.parametrize(
    ("keys", "code", "why"),
    [([4, 5, 9], 0, "were due"), ([4, 5], 0, "committed"), ([4, 5, 7], 10, "below 10")],
)
def test_a_block_must_be_the_one_that_is_due(sellers, keys, code, why):
    def check(keys, code):
        chunk = pb.Chunk(keyed=wire.pack_records(np.array(keys), np.full((len(keys), 64), code)))
        due = Due(pb.Block(start=4, end=8, rows=3), 0, 1)
        KIND.check_block(sellers["debt"].listing, ladder.LN60, due, chunk)

    check([4, 5, 7], 9)
    with pytest.raises(ProtocolError, match=why):
        check(keys, code)


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({}, "name either"),
        ({"target": "spend", "label": "lapsed"}, "name either"),
        ({"target": "spend", "own_lags": [1]}, "`own_lags` is for a time series"),
        ({"label": "spend"}, "name it as `target`"),
        ({"target": "spend", "holdout": 0.001}, "in the `holdout`"),
    ],
)
def test_bad_tasks_are_refused(files, settings, why):
    with pytest.raises((InputError, ValueError), match=why):
        task_of(files["fresh"], **settings)
