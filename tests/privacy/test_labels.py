"""A commission's labels: what they tell a seller, and what any table of them gets a learner."""

import math

import numpy as np
import opendp.prelude as dp
import pytest
from scipy.stats import beta

from peer.base import limits
from peer.base.errors import InputError
from peer.kinds.keyed import KIND, labels, stock
from peer.kinds.keyed.held import Seen
from peer.kinds.keyed.wire import Records
from peer.ladder import LADDER
from peer.privacy import mechanisms, scorecard, slots
from peer.v1.keyed_pb2 import LabelTable
from tests.keyed_markets import customers, selling, task_of, written

SALT = bytes(16)


def labels_of(path, table, rows=slice(None)):
    return task_of(written(path, table, rows), label="lapsed", commission=3).labels()


def surest_loss(groups):
    """The most that the codes of these groups surely tell of which group one is in."""
    seen = np.array([np.bincount(group, minlength=20) for group in groups])
    count = len(groups[0])
    least = np.nan_to_num(beta.ppf(1e-9, seen.max(axis=0), count - seen.max(axis=0) + 1))
    most = beta.isf(1e-9, seen.min(axis=0) + 1, count - seen.min(axis=0))
    return math.log((least / most).max())


def test_the_sides_and_the_slots_are_together_within_epsilon(tmp_path, monkeypatch):
    dp.enable_features("contrib")
    spent, real = [], scorecard.sides_of
    monkeypatch.setattr(scorecard, "sides_of", lambda *a: spent.append(a[-1]) or real(*a))
    labels_of(tmp_path / "a.csv", customers(1000)).contents(SALT)
    for rung in LADDER:
        channel = labels.channels().channels[rung]
        loss = dp.m.make_randomized_response([0, 1, 2], channel.truthful).map(1)
        assert 0.9e-6 < mechanisms.delta_at(rung - loss, sum(spent) ** 0.5) < 0.98e-6


def test_one_person_moves_at_most_one_slot_and_one_who_is_held_out_moves_none(tmp_path):
    table = customers(3000)
    table["lapsed"] = np.where(np.arange(3000) % 4, "no", "yes")
    true, moved = labels_of(tmp_path / "a.csv", table).contents(SALT), []
    for at in range(12):
        flipped = table["lapsed"].copy()
        flipped[at] = "no" if flipped[at] == "yes" else "yes"
        others = (table | {"lapsed": flipped},), (table, np.arange(3000) != at)
        counts = {np.sum(labels_of(tmp_path / "a.csv", *o).contents(SALT) != true) for o in others}
        moved.append(counts)
    ids = table["id"][:12].tolist()
    assert moved == [{0} if held else {1} for held in labels.is_held_out(ids, 0.3)]
    assert {0} in moved


def test_an_email_address_is_one_person_in_any_case(tmp_path):
    table, path = customers(2000), tmp_path / "a.csv"
    lower = np.char.add(table["id"], "@example.org")
    upper = np.char.upper(lower)
    sent = [labels_of(path, table | {"id": ids}).fingerprints() for ids in (lower, upper)]
    assert np.array_equal(*sent)
    with pytest.raises(InputError, match="one label for each id"):
        labels_of(path, table | {"id": np.r_[lower[:-1], upper[:1]]})


def test_sampled_labels_are_within_epsilon_and_as_recoverable_as_their_owner_is_told(tmp_path):
    table = customers(30_000)
    table["lapsed"] = np.where(np.arange(30_000) % 5 < 2, "yes", "no")
    own = labels_of(tmp_path / "a.csv", table)
    codes = labels.look_up(own.draw(3.0), table["id"].tolist())
    held = labels.is_held_out(table["id"].tolist(), 0.3)
    no, yes = (codes[~held & (table["lapsed"] == each)][:8000] for each in ("no", "yes"))
    assert 2.1 < surest_loss([no, yes, codes[held][:8000]]) <= 2.8
    side = (np.mean(no == 0) + np.mean(yes != 0)) / 2
    told = own.summary(3.0)["A seller recovers"].partition("side ")[2]
    assert int(told[:2]) / 100 == pytest.approx(side, abs=0.02)


@pytest.mark.parametrize("codes", ["by the secret", "any bytes"])
def test_whatever_table_a_learner_sends_a_person_is_within_epsilon(tmp_path, codes):
    """Even labels that make the score the secret itself leave each slot to randomised response."""
    count, rng = 8000, np.random.default_rng(0)
    ids = np.arange(3 * count).astype(str)
    data = written(tmp_path / "a.csv", {"id": ids[: 2 * count], "x": np.repeat([1, 9], count)})
    settings = selling(data, ["x"], epsilon=3, commissions=1)
    sent = rng.integers(256, size=limits.LABEL_SLOTS, dtype=np.uint8)
    if codes == "by the secret":
        places = slots.slots_of(slots.hashes(SALT, ids.tolist()), len(sent))
        sent[places] = np.arange(3 * count) // count
    offered = KIND.draft(settings, 3.0, []).draw()
    block = KIND.commissioned(settings, offered, LabelTable(salt=SALT, codes=sent.tobytes())).draw()
    edition = stock.edition_of(block)
    seen = Seen.nothing(edition).plus(Records(3.0, np.arange(edition.end), block["codes_4"]))
    allowed = 3 - edition.noise.cost
    assert allowed - 0.8 < surest_loss(seen.look_up(ids.tolist()).reshape(3, -1) % 20) <= allowed
    assert edition.records == stock.edition_of(offered).records


def test_a_commissions_fit_spends_no_more_than_the_channel_leaves(tmp_path, monkeypatch):
    spent, real = [], scorecard.fit
    monkeypatch.setattr(scorecard, "fit", lambda *a: spent.append(a[3]) or real(*a))
    settings = selling(written(tmp_path / "a.csv", customers(2000)), ["debt"], commissions=1)
    offered = KIND.draft(settings, settings.top_rung, []).draw()
    score = KIND.commissioned(settings, offered, LabelTable(salt=SALT, codes=bytes(64)))
    score.summary()
    assert not spent  # so an approval cannot depend on the fit
    left = stock.edition_of(score.draw()).noise.cost - 0.04
    assert 0.9e-6 < mechanisms.delta_at(left, sum(spent) ** 0.5) < 0.98e-6


@pytest.mark.parametrize(("upper", "case"), [(1, "lower"), (4000, "upper")])
def test_one_id_does_not_decide_the_listed_case(tmp_path, upper, case):
    ids = [f"P{at}@EXAMPLE.ORG" if at < upper else str(at) for at in range(4000)]
    data = written(tmp_path / "a.csv", customers(4000) | {"id": np.array(ids)})
    assert stock.edition_of(KIND.draft(selling(data, ["debt"]), 3.0, []).draw()).id_case == case
