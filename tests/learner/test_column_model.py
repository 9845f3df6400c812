"""Training on bought columns, forecasting and exporting."""

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

from peer.base.errors import InputError
from peer.data.series import Series
from peer.kinds.columns.model import load
from peer.kinds.columns.problem import signal_of
from peer.ladder import LN60
from tests.column_market import HOUR, inspect, learner, realised, series, stock, task, train, wander
from tests.support import all_cells

ROWS = 6_000
RNG = np.random.default_rng(0)
A, B, OWN = (wander(RNG, ROWS + 100) for _ in range(3))
TARGET = 500 + 10 * (np.roll(A, 2) + np.roll(B, 2) + OWN + 0.3 * RNG.normal(size=ROWS + 100))
LAGS = {"own_lags": [2, 3], "lags": [2, 3], "model": "linear"}


@pytest.fixture(scope="module")
def sellers():
    gappy = np.where(np.arange(ROWS) % 50 < 5, np.nan, 1e5 + 300 * A[:ROWS])
    pair = np.column_stack([B[:ROWS], np.full(ROWS, 7)])
    return {"a": stock(series(gappy)), "b": stock(series(pair))}


def test_the_own_model_is_least_squares_on_lags_in_time(tmp_path):
    kept = np.r_[:1_000, 1_100:ROWS]
    data = series(np.column_stack([TARGET, OWN]))
    gappy = Series(data.times[kept], data.values[kept], data.names, HOUR)
    model = task(tmp_path, gappy, own_lags=[2], model="linear").train({})
    rows = kept[2:]
    lagged = np.where((rows - 2 >= 1_000) & (rows - 2 < 1_100), 999, rows - 2)
    inputs, split = np.column_stack([TARGET[lagged], OWN[rows]]), int(0.7 * len(rows))
    oracle = LinearRegression().fit(inputs[:split], TARGET[rows[:split]])
    loss = np.mean((oracle.predict(inputs[split:]) - TARGET[rows[split:]]) ** 2)
    assert model.loss.alone == model.loss.market == pytest.approx(loss, rel=2e-3)


def test_gaps_change_no_rows_and_shapley_values_sum_to_the_gain(tmp_path, sellers):
    buyer = task(tmp_path, series(TARGET[:ROWS]), **LAGS)
    model = train(buyer, {**sellers, "again": sellers["a"]}, 8.0)
    assert model.loss.alone == pytest.approx(buyer.train({}).loss.alone, rel=1e-10)
    assert realised(model) > 0.15
    values, errors = model.shapley([["a"], ["b"], ["again"]])
    assert sum(values) == pytest.approx(realised(model), abs=1e-8)
    assert values[0] == pytest.approx(values[2], abs=1e-8)
    assert errors == [0, 0, 0]
    assert sum(model.shapley([["a", "again"], ["b"]])[0]) == pytest.approx(sum(values), abs=1e-8)


def test_data_that_fails_across_the_training_rows_is_left_out(tmp_path):
    flipping = np.where(np.arange(ROWS) // 840 % 2, 1, -1) * A[:ROWS]
    model = train(
        task(tmp_path, series(A[:ROWS]), model="linear"), {"s": stock(series(flipping))}, 8.0
    )
    assert model.loss.market == model.loss.alone
    assert model.shapley([["s"]]) == ([0], [0])


def test_the_hold_out_takes_no_part_in_any_choice(tmp_path, sellers):
    results = []
    for held_out in (TARGET[4_300:ROWS], -1e3 * OWN[4_300:ROWS]):
        buyer = task(tmp_path, series(np.r_[TARGET[:4_300], held_out]), **LAGS)
        verdicts = inspect(buyer, sellers["a"], LN60)[1]
        training = train(buyer, {"a": sellers["a"]}, LN60)
        own, signals = signal_of(series(TARGET[:ROWS])), training.refitted().signals
        found = training.scored[0].forecaster.forecast(own, signals, own.times[4_300:])
        results.append((verdicts, found.market.tolist()))
    assert results[0] == results[1]


def test_forecasts_match_the_score_and_run_on_as_the_file_grows(tmp_path, sellers):
    buyer = task(tmp_path, series(TARGET[:ROWS]), **LAGS)
    model = train(buyer, sellers, 8.0)
    model.save(tmp_path / "market")
    buyer.train({}).save(tmp_path / "alone")
    table = load(tmp_path / "market").predict(learner(tmp_path, series(TARGET[:ROWS])))
    assert table["time"][-1] == series(TARGET).times[ROWS + 1].astype("M8[us]")
    assert np.isnan(table["actual"][-2:]).all()
    assert table["uses_bought_data"].all()
    errors = (table["forecast"] - table["actual"])[int(0.7 * (ROWS - 3)) : -2]
    assert np.mean(errors**2) == pytest.approx(model.loss.market)

    grown = learner(tmp_path, series(TARGET))
    table, alone = (load(tmp_path / name).predict(grown) for name in ("market", "alone"))
    beyond = ~table["uses_bought_data"]
    assert beyond.sum() == 99
    np.testing.assert_allclose(table["forecast"][beyond], alone["forecast"][beyond])


def test_the_export_is_decoded_and_aligned(tmp_path, sellers):
    train(task(tmp_path, series(TARGET), **LAGS), sellers, 8.0).save(tmp_path)
    table = load(tmp_path).export({})
    assert list(table) == ["time", "a.x", "b.x", "b.y"]
    rows = np.arange(len(TARGET))
    np.testing.assert_array_equal(np.isnan(table["a.x"]), (rows % 50 < 5) | (rows >= ROWS))
    assert np.nanmedian(np.abs(table["a.x"] - (1e5 + 300 * A))) < 100


@pytest.mark.filterwarnings("error")
def test_a_constant_target_needs_nothing(tmp_path, sellers):
    model = train(task(tmp_path, series(np.full(ROWS, 0.1)), **LAGS), sellers, LN60)
    assert model.loss.market == pytest.approx(0, abs=1e-20)
    assert model.shapley([["a"], ["b"]])[0] == [0, 0]


def test_a_rare_flag_decodes_as_well_as_its_codes_allow(tmp_path):
    flag = (np.random.default_rng(0).random(20_000) < 0.05) * 1.0
    buyer, seller = (
        task(tmp_path, series(flag + 0.04 * np.resize(A, len(flag)))),
        stock(series(flag)),
    )
    decoded = inspect(buyer, seller, 6.0)[0].signal.values[:, 0]
    codes = all_cells(seller, 6.0).codes[:, 0]
    best = (np.bincount(codes, flag) / np.bincount(codes))[codes]
    assert np.corrcoef(decoded, flag)[0, 1] > np.corrcoef(best, flag)[0, 1] - 0.03


def test_other_columns_are_named(tmp_path):
    task(tmp_path, series(TARGET[:200])).train({}).save(tmp_path)
    with pytest.raises(InputError, match="was trained on"):
        load(tmp_path).predict(learner(tmp_path, series(np.ones((9, 2)))))
