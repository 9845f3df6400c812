"""Forecasting as it is practised: any model, quantiles, values known ahead, outages, backtests."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from lightgbm import LGBMRegressor
from pydantic import ValidationError

from peer.base.errors import InputError
from peer.game.shapley import from_worths
from peer.home.settings import LearnerSettings
from peer.kinds.columns.held import Bought
from peer.kinds.columns.model import load
from peer.kinds.columns.problem import Problem, signal_of
from peer.kinds.columns.task import ColumnTask
from peer.kinds.columns.training import ColumnTraining, backtest
from peer.report.page import write_backtest
from tests.column_market import HOUR, learner, series, wander
from tests.report.reading import Page

ROWS = 3_000
RNG = np.random.default_rng(0)
A, B, C, NOISE = (wander(RNG, ROWS, 0.5) for _ in range(4))
STEPS = np.arange(ROWS)


def bought(values, ahead=0):
    return Bought(("x",), replace(signal_of(series(values)), delay=-ahead * HOUR), np.ones((1, 1)))


def trained(folder, own, sellers, **options):
    """The training, and its forecasts for the same file."""
    settings = learner(folder, series(own), **options)
    model = ColumnTraining(Problem(settings), sellers)
    model.save(folder)
    return model, load(folder).predict(settings)


def test_a_seller_is_not_paid_for_the_calendar(tmp_path):
    busy = (STEPS % 24 > 8) * 2.0
    gains = [
        trained(tmp_path, busy + 0.5 * NOISE, {"s": bought(busy)}, model=model)[0].loss.gain
        for model in ("linear", "auto")
    ]
    assert gains[0] > 0.7
    assert gains[1] < 0.08


@pytest.mark.parametrize("model", ["auto", "trees", LGBMRegressor(verbose=-1, n_jobs=1)])
def test_in_an_outage_the_forecast_does_without_the_seller(tmp_path, model):
    out = (STEPS >= 2_400) & (STEPS < 2_800)
    gone = STEPS >= 2_600
    sellers = {"a": bought(np.where(out, np.nan, A)), "b": bought(B[~gone])}
    target = A + np.abs(2 * B) + 0.2 * NOISE
    training, table = trained(tmp_path, target, sellers, model=model)
    assert training.loss.gain > 0.3
    assert table["without"][[2_300, 2_500, 2_700, 2_900]].tolist() == ["", "a", "a b", "b"]
    np.testing.assert_array_equal(table["uses_bought_data"], ~(out & gone))
    np.testing.assert_array_equal(table["forecast"][out & gone], table["alone"][out & gone])
    errors = (table["forecast"] - target) ** 2
    assert errors[out & ~gone].mean() < 1.4 * np.var(A[out & ~gone])
    assert errors[~table["in_sample"]].mean() == pytest.approx(training.loss.market)


def test_the_shipped_model_has_learnt_from_the_hold_out(tmp_path):
    target = np.where(STEPS < 1_000, 0, 10) + 0.1 * NOISE
    trained(tmp_path, target[:2_000], {}, holdout=0.5, model="linear")
    table = load(tmp_path).predict(learner(tmp_path, series(target)))
    assert table["forecast"][[0, 1_500, 2_500]] == pytest.approx([5, 0, 5], abs=0.1)
    np.testing.assert_array_equal(table["in_sample"], STEPS < 1_000)


@pytest.mark.slow
def test_shapley_values_of_trees_are_near_those_of_refitting(tmp_path):
    sellers = {"a": bought(A), "b": bought(B), "near": bought(A + 0.5 * C)}
    problem = Problem(learner(tmp_path, series(A + np.abs(B) + 0.3 * NOISE)))
    worths = [
        ColumnTraining(problem, dict(itertools.compress(sellers.items(), bits[::-1]))).loss.gain
        for bits in itertools.product((0, 1), repeat=3)
    ]
    training = ColumnTraining(problem, sellers)
    values, errors = training.shapley([[name] for name in sellers])
    assert values == pytest.approx(from_worths(np.array(worths)).values, abs=0.05 * worths[-1])
    assert sum(values) == pytest.approx(worths[-1])
    assert min(errors) > 0
    # With many players, orders are sampled. Those that hold nothing change no value.
    many, errors = training.shapley([[name] for name in (*sellers, *"wxyz")])
    assert many == pytest.approx([*values, 0, 0, 0, 0], abs=0.03)
    assert sum(many) == pytest.approx(worths[-1])


def test_values_known_ahead_are_read_at_the_predicted_time(tmp_path):
    own, day = np.column_stack([A + B + 0.3 * NOISE, B]), {"horizons": [24], "model": "linear"}
    losses = [
        trained(tmp_path, own, {"s": bought(A, ahead)}, known_ahead=known, **day)[0].loss.market
        for ahead, known in ((0, []), (24, []), (24, ["y"]), (23, ["y"]))
    ]
    assert losses == pytest.approx([2.09, 1.09, 0.09, 0.84], rel=0.2)
    with pytest.raises(InputError, match="not in `features`"):
        trained(tmp_path, own, {}, known_ahead=["z"])


def test_bought_columns_are_not_read_at_the_predicted_time_by_default(tmp_path):
    model, _ = trained(tmp_path, A, {"s": bought(A)}, own_lags=[6], model="linear")
    assert model.loss.gain < 0.02


def test_quantiles_price_the_deal(tmp_path):
    target = np.maximum(1 + A + (0.1 + 0.6 * (B > 0)) * NOISE, 0)
    sellers = {"a": bought(A), "b": bought(B)}
    model, table = trained(tmp_path, target, sellers, quantiles=[0.9, 0.1, 0.5])
    assert model.loss.metric == "pinball loss"
    assert model.loss.gain > 0.5
    assert 0.74 < model.loss.scores["coverage"].market < 0.9
    low, middle, high = (table[f"q{level}"] for level in (0.1, 0.5, 0.9))
    assert ((low >= 0) & (low <= middle) & (middle <= high)).all()
    assert (high - low)[B > 0].mean() > 2 * (high - low)[B <= 0].mean()


def test_each_horizon_has_its_baseline_and_none_is_shipped_worse(tmp_path):
    # The existing forecasts had a bias, which was mended just before the hold-out.
    bias = 3 * (STEPS < 2_100)
    own = series(np.column_stack([A, A + bias + 0.1 * B, A + bias + 0.3 * C]))
    update = {"features": [], "baseline": ["z", "y"]}
    settings = learner(tmp_path, own, horizons=[6, 1], model="linear").model_copy(update=update)
    model = ColumnTask(settings).train({})
    assert model.loss.alone == model.loss.baseline == pytest.approx(0.05, rel=0.2)
    model.save(tmp_path)
    table = load(tmp_path).predict(settings)
    np.testing.assert_allclose(table["forecast"], own.values[:, 1:].ravel())


def test_features_may_be_text_have_gaps_or_go_astray(tmp_path):
    kinds = np.digitize(A, [-0.5, 0.5])
    target = np.array([3, -2, 1])[kinds] + B + 0.1 * NOISE
    text = np.where(STEPS % 500 < 20, "", np.array(["low", "mid", "high"])[kinds])
    point = 20 + 1e-4 * C + (STEPS >= 2_500)
    times = series(A).times.astype("M8[us]").astype("M8[s]")

    def settings(words, rows=slice(None)):
        cells = zip(times[rows], target[rows], words[rows], B[rows], point[rows], strict=True)
        lines = ["time,y,kind,b,point", *(",".join(map(str, row)) for row in cells)]
        (path := tmp_path / "own.csv").write_text("\n".join(lines))
        features = ["kind", "b", "point"]
        return LearnerSettings(data=path, target="y", features=features, model="linear")

    model = ColumnTask(settings(text)).train({})
    assert model.loss.alone < 0.3
    model.save(tmp_path)
    table = load(tmp_path).predict(
        settings(np.where(text == "high", "new", text), slice(2_100, 2_400))
    )
    known = kinds[2_100:2_400] < 2
    assert np.abs(table["forecast"] - table["actual"])[known].max() < 0.5
    assert np.isfinite(table["forecast"]).all()


def test_a_backtest_refits_at_each_origin_and_never_looks_ahead(tmp_path):
    first = series(A).times[2_000].astype("M8[us]").item()
    options = {"own_lags": [1], "horizons": [1, 3], "holdout": str(first), "model": "linear"}
    target, sellers = np.roll(A, 3) + 0.3 * NOISE, {"s": bought(A)}

    def run(values):
        return backtest(Problem(learner(tmp_path, series(values), **options)), sellers, 4)

    found, changed = run(target), run(np.where(STEPS < 2_600, target, 2 * target))
    table = found.forecasts
    assert len(np.unique(table["origin"])) == len(found.origins) == 4
    assert table["time"][0] == np.datetime64(first) + np.timedelta64(2, "h")
    assert np.mean((table["forecast"] - table["actual"]) ** 2) == pytest.approx(found.loss.market)
    assert found.loss.gain > 0.3
    made = table["time"].astype(np.int64) - table["horizon"] * HOUR
    same = table["forecast"] == changed.forecasts["forecast"]
    assert same[made < series(A).times[2_600]].all()
    assert not same[-100:].any()
    write_backtest(found, tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert page.charts == ["latest_forecasts"]
    assert f"cut the loss by {found.loss.gain:.1%}" in page.headlines[0]


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ({"model": "forest"}, "module:factory"),
        ({"model": object()}, "scikit-learn estimator"),
        ({"holdout": 1.5}, "between 0 and 1"),
        ({"baseline": ["a", "b"], "horizons": [1]}, "one for each"),
        ({"quantiles": [10]}, "less than 1"),
    ],
)
def test_bad_settings_are_named(key, cause):
    with pytest.raises(ValidationError, match=cause):
        LearnerSettings(data="own.csv", target="y", **key)


def test_a_gain_that_only_the_hold_out_s_season_has_gets_a_wide_error(tmp_path):
    steady, seasonal = (
        trained(tmp_path, weight * A + NOISE, {"s": bought(A)}, model="linear")[0].loss
        for weight in (1, np.where(STEPS < 2_100, 0.5, 2))
    )
    assert steady.gain_error < 0.06
    assert seasonal.gain_error > 0.08


def test_distant_lags_bring_the_means_between_them(tmp_path):
    target = np.convolve(A, np.ones(24))[:ROWS] + 0.5 * NOISE
    model, _ = trained(tmp_path, target, {"s": bought(A)}, lags=[0, 23])
    assert model.loss.market == pytest.approx(0.25, rel=0.3)
