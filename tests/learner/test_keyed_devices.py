"""Each device of the keyed survey, model and audit, on the case that it is there for."""

import numpy as np
import pytest

from peer.kinds.keyed import audit
from peer.kinds.keyed.effects import Effects, Errors, whitened
from peer.kinds.keyed.held import Seen
from peer.kinds.keyed.wire import Edition, Records
from peer.ladder import LN10, LN60
from peer.privacy import slots
from tests.keyed_markets import Listed, customers, selling, task_of, written

NOISE = slots.noise(20_000)
STEP = slots.step(NOISE, LN60, LN10)


def drawn(rng, chances):
    return (chances.cumsum(axis=1)[:, :-1] < rng.random((len(chances), 1))).sum(axis=1)


def readings_of(contents):
    """Those of a table that shows the persons' true contents."""
    ids = np.arange(len(contents)).astype(str).tolist()
    edition = Edition("", 0, 20_000, 64, ("x",), np.zeros((1, 16)), np.full(16, 1 / 16))
    codes = slots.filled(slots.hashes(b"", ids), contents, 20_000, 64)
    seen = Seen.nothing(edition).plus(Records(8.0, np.arange(20_000), codes))
    return seen.readings(ids)


def effects_of(contents, errors):
    return Effects(readings_of(contents), Errors(whitened(errors[:, None], 1), 1))


def test_an_effect_that_nested_cells_share_is_believed_sooner_than_one_that_they_do_not():
    cells, noise = np.arange(640) % 16, np.repeat(np.random.default_rng(0).normal(size=40), 16)
    shared, apart = (effects_of(cells, 0.3 * upper + noise) for upper in (cells // 8, cells % 2))
    assert shared.gain(8.0) > 3 * apart.gain(8.0)


def test_a_table_may_be_useful_only_by_whom_it_lists():
    rng = np.random.default_rng(0)
    listed = rng.random(1000) < 0.5
    contents = np.where(listed, rng.integers(16, size=1000), slots.ABSENT)
    found = effects_of(contents, listed + 0.5 * rng.normal(size=1000))
    assert found.gain(8.0) == pytest.approx(0.5, abs=0.1)


def test_a_cell_of_a_few_persons_gets_no_feature_that_a_model_could_stretch():
    readings = readings_of(np.r_[np.arange(997) % 2, 5, 5, 5])
    spans = np.ptp(readings.features(16, 1000), axis=0)
    assert spans[5] < 0.05 < 0.9 < spans[0]


@pytest.mark.parametrize(("count", "cells"), [(400, 4), (2000, 16)])
def test_a_model_reads_only_as_many_cells_as_its_persons_can_tell_apart(tmp_path, count, cells):
    data = written(tmp_path / "a.csv", customers(2000))
    held = {"x": Listed(selling(data, ["debt"], epsilon=8)).holding(8.0)}
    task = task_of(written(data, customers(2000), slice(count)), target="spend")
    assert task.train(held).refitted().bought[0].features.shape[1] == cells + 1


def alarms(count, target, bought, lie="", trials=11):
    """Shares of the alarm, for a preview of the first eighth and a delivery of this stretch."""
    rng = np.random.default_rng(0)
    signal = rng.normal(size=count)
    x = np.column_stack([0.5 * signal + 0.87 * rng.normal(size=count), rng.normal(size=count)])
    z = 0.7 * signal + rng.normal(size=count)
    if target == "heavy":
        traits = audit.traits_of(np.exp(1.5 * x), np.exp(1.3 * z), 0)
    else:
        traits = audit.traits_of(x, 1 * (z > (2.5 if target == "rare" else 0)), 2)
    true = np.where(rng.random(count) < 0.8, signal.argsort().argsort() * 16 // count, slots.ABSENT)
    found = []
    for _ in range(trials):
        place, cells = rng.random(count), true.copy()
        shown, came = place < 1 / 8, (bought[0] <= place) & (place < bought[1])
        hidden = ~shown & (true != slots.ABSENT)
        if lie == "switch":
            cells[hidden] = rng.permutation(cells[hidden])
        elif lie == "other ids":
            cells[hidden & (rng.random(count) < 0.5)] = slots.ABSENT
        later = STEP[drawn(rng, slots.chances(NOISE, LN60)[cells])]
        before = np.eye(5)[drawn(rng, later)] * shown[:, None]
        check = audit.compare(before, later * came[:, None], came, traits)
        found.append(check.figures.get("share of alarm", 0))
    return np.array(found)


@pytest.mark.parametrize("bought", [(0, 1), (0, 1 / 4)])
def test_an_honest_table_stays_far_from_the_alarm_with_a_few_positives(bought):
    assert alarms(450, "rare", bought, trials=150).max() < 0.7


@pytest.mark.parametrize(
    ("count", "target", "bought", "lie"),
    [
        (3500, "even", (0, 1), "switch"),  # by the finer codes of what was shown
        (12_000, "rare", (3 / 4, 1), "switch"),  # by what the own features say of the target
        (12_000, "heavy", (3 / 4, 1), "switch"),  # once outliers are clipped
        (2500, "rare", (3 / 4, 1), "other ids"),  # by the codes alone
    ],
)
def test_a_lie_is_caught_among_few_ids(count, target, bought, lie):
    assert np.median(alarms(count, target, bought, lie)) > 1
