"""Horizons, an existing forecast, and publication delays."""

from dataclasses import replace

import numpy as np
import pytest

from peer.home.holdings import Delivery, Holding
from peer.kinds.columns.align import Signal
from peer.kinds.columns.inputs import Inputs
from peer.kinds.columns.model import load
from peer.kinds.columns.task import ColumnTask
from tests.column_market import (
    HOUR,
    START,
    learner,
    listing,
    measure,
    realised,
    series,
    stock,
    task,
    train,
)

ROWS = 8_000
UPWIND, NOISE, OWN = np.random.default_rng(0).normal(size=(3, ROWS))
TARGET = np.roll(UPWIND, 3) + 0.3 * NOISE


@pytest.fixture(scope="module")
def seller():
    return stock(series(UPWIND))


def test_what_lags_mean():
    own = Signal(np.arange(2), np.zeros((2, 1)), 10)
    plain, six = (Inputs(horizon=h, own_lags=(2, 1), lags=(0, 1, 3)) for h in (None, 6))
    assert (plain.ahead, plain.target_lags, plain.lags_of(own, own)) == (0, (1, 2), (0, 1, 3))
    assert (six.ahead, six.target_lags) == (6, (6, 7))
    assert [six.lags_of(replace(own, delay=delay), own) for delay in (0, 1, 20, 21)] == [
        (6, 8),
        (8,),
        (8,),
        (),
    ]
    assert [six.lags_of(replace(own, delay=-ahead), own) for ahead in (60, 45)] == [
        (0, 1, 3),
        (2, 3, 5),
    ]
    unset = Inputs(horizon=None, own_lags=(24, 48), lags=())
    assert [unset.lags_of(replace(own, delay=delay), own) for delay in (0, -240, -100)] == [
        (24,),
        (0,),
        (14,),
    ]


def test_horizons_are_valued_apart_and_paid_together(tmp_path, seller):
    options = {"own_lags": [1], "lags": [1], "horizons": [6, 3]}
    buyer = task(tmp_path, series(TARGET), **options)
    found = measure(buyer, seller)
    assert found.measures["gain_h3"] > 0.25 > 0.03 > found.measures["gain_h6"]
    model = train(buyer, {"s": seller}, 8.0)
    assert realised(model) == pytest.approx(0.44, abs=0.05)
    assert buyer.appraise([found]).gain({0: 8.0}) == pytest.approx(0.44, abs=0.15)
    assert model.shapley([["s"]])[0] == pytest.approx([realised(model)], abs=1e-8)
    model.save(tmp_path)
    table = load(tmp_path).predict(learner(tmp_path, series(TARGET)))
    steps = (table["time"].astype(np.int64) - START) // HOUR
    assert [steps[table["horizon"] == h].max() for h in (3, 6)] == [ROWS + 2, ROWS + 5]
    scored = (steps >= 6 + int(0.7 * (ROWS - 6))) & (steps < ROWS)
    errors = (table["forecast"] - table["actual"])[scored]
    assert np.mean(errors**2) == pytest.approx(model.loss.market)


def test_a_forecast_uses_nothing_from_after_it_is_made(tmp_path):
    own = np.cumsum(np.column_stack([TARGET, TARGET + OWN]), axis=0)
    task(tmp_path, series(own), own_lags=[1], horizons=[1, 4], model="linear").train({}).save(
        tmp_path
    )
    before = load(tmp_path).predict(learner(tmp_path, series(own)))
    own[101:] += 1
    after = load(tmp_path).predict(learner(tmp_path, series(own)))
    made = (before["time"].astype(np.int64) - START) // HOUR - before["horizon"]
    np.testing.assert_array_equal(before["forecast"] == after["forecast"], made <= 100)


def test_a_seller_is_not_paid_for_what_the_baseline_knows(tmp_path, seller):
    existing = 5 + np.roll(UPWIND, 3)
    existing[::10] = np.nan
    settings = learner(tmp_path, series(np.column_stack([TARGET, existing])), horizons=[3])
    settings = settings.model_copy(update={"features": [], "baseline": "y"})
    model = train(ColumnTask(settings), {"s": seller}, 8.0)
    assert model.loss.alone == pytest.approx(0.09, rel=0.1)
    assert realised(model) < 0.01
    model.save(tmp_path)
    assert len(load(tmp_path).predict(settings)["time"]) == 0.9 * ROWS - 2  # two have no past


@pytest.mark.parametrize(("delay", "helps"), [(2, True), (3, False)])
def test_only_lags_that_arrive_in_time_count(tmp_path, seller, delay, helps):
    buyer = task(tmp_path, series(TARGET), lags=[1, 3, 4])
    listed = listing(seller)
    listed.column_listing.delay = delay
    found = buyer.measure(listed, seller.measure)
    delivery = Delivery(listed, 8.0, list(seller.chunks(8.0, np.arange(ROWS))))
    checks = buyer.inspect(found, delivery)
    assert not any(check.verdict == "failed" for check in checks)
    model = buyer.train({"s": Holding("", [delivery])})
    model.save(tmp_path)
    table = load(tmp_path).predict(learner(tmp_path, series(TARGET)))
    error = np.nanmean((table["forecast"] - table["actual"]) ** 2)
    assert [found.score > 0.1, realised(model) > 0.1, error < 0.5] == [helps] * 3


def test_a_listing_that_is_always_late_names_the_lag_to_add(tmp_path, seller):
    listed = listing(seller)
    listed.column_listing.delay = 4
    assert "add 5 to `lags`" in task(tmp_path, series(TARGET), lags=[1, 2]).mismatch(listed)
    assert task(tmp_path, series(TARGET), lags=[1, 5]).mismatch(listed) is None
