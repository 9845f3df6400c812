import io

import numpy as np
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy.signal import lfilter
from sklearn import linear_model, metrics
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from peer.base.archive import from_arrays, to_arrays
from peer.base.errors import InputError
from peer.models import estimators
from peer.models.linear import Ridge
from peer.models.model import Design
from peer.models.objectives import Objective, gain
from peer.models.trees import Forest
from peer.models.tuning import fit


def curved(rows, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 4))
    return x, x[:, 0] + np.abs(2 * x[:, 1]) + 0.3 * rng.normal(size=rows)


def reopened(model):
    file = io.BytesIO()
    np.savez(file, **to_arrays(model, "model"))
    file.seek(0)
    return from_arrays(np.load(file, allow_pickle=False), "model")


def test_scores_are_scikit_learns():
    rng = np.random.default_rng(0)
    y, p = rng.integers(0, 3, 200), rng.dirichlet([1, 1, 1], 200)
    assert Objective.of(None, 3).scores(y, p) == pytest.approx(
        {
            "log_loss": metrics.log_loss(y, p),
            "error": 1 - metrics.accuracy_score(y, p.argmax(axis=1)),
            "auc": metrics.roc_auc_score(y, p, multi_class="ovr"),
        }
    )
    scores = Objective.of(None, quantiles=(0.2, 0.9)).scores(y, p)
    pinballs = [metrics.mean_pinball_loss(y, p[:, i], alpha=q) for i, q in ((1, 0.2), (2, 0.9))]
    assert scores["pinball"] == pytest.approx(np.mean(pinballs))
    assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(y, p[:, 0]))
    with pytest.raises(InputError, match="no `quantiles`"):
        Objective.of("pinball")


@pytest.mark.parametrize("memory", [0, 0.97])
def test_a_gains_error_covers_its_spread(memory):
    rng, found = np.random.default_rng(0), []
    for _ in range(300):
        a, b = lfilter([1], [1, -memory], rng.normal(size=(2, 3000)))
        found.append(gain((a + b) ** 2, b**2, ordered=bool(memory)))
    gains, errors = np.transpose(found)
    assert np.mean(np.abs(gains - 0.5) < 2 * errors) > 0.91
    assert errors.mean() < 1.4 * gains.std()


def test_a_ridge_predicts_as_if_refitted_without_missing_inputs():
    x, y = curved(300)
    x[:, 2] += x[:, 0]
    ridge = Ridge.fit(x, y, np.full(4, 0.1))
    for kept in ([0, 1, 2, 3], [1, 2, 3], [2]):
        oracle = make_pipeline(StandardScaler(), linear_model.Ridge(30)).fit(x[:, kept], y)
        holed = np.where(np.isin(np.arange(4), kept), x, np.nan)
        assert ridge.predict(holed) == pytest.approx(oracle.predict(x[:, kept]))


def test_an_outage_in_training_does_not_shrink_a_weight():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 1)) + 0.5 * rng.normal(size=(20_000, 3))
    y = x @ [1, 2, -1] + 0.1 * rng.normal(size=20_000)
    holed = x.copy()
    holed[:12_000, 1] = holed[rng.random(20_000) < 0.1, 2] = np.nan
    assert np.std(Ridge.fit(holed, y, np.zeros(3)).predict(x) - y) < 0.13


def test_stored_trees_predict_as_scikit_learns_do():
    x, y = curved(2000)
    x[y > 3, 2] = x[::7, 1] = np.nan
    options = {"max_leaf_nodes": 16, "min_samples_leaf": 40, "max_bins": 127, "max_iter": 30}
    oracle = HistGradientBoostingRegressor(**options).fit(x, y)
    new = curved(500, 1)[0]
    new[np.random.default_rng(0).random(new.shape) < 0.2] = np.nan
    assert Forest.grow(x, y, "squared_error", 30).predict(new)[:, 0] == pytest.approx(
        oracle.predict(new)
    )


@pytest.mark.parametrize(
    ("family", "low", "high"),
    [
        ("linear", 1.2, 1.9),
        ("auto", 0.08, 0.2),
        ("trees", 0.08, 0.2),
        ("sklearn.linear_model:Ridge", 1.2, 1.9),
        (LGBMRegressor(verbose=-1, n_jobs=1, n_estimators=50), 0.08, 0.2),
    ],
)
def test_each_family_fits_numbers_and_is_stored_whole(family, low, high):
    family = family if isinstance(family, str) else estimators.describe(family)
    model, (x, y) = fit(family, Objective(), *curved(1500)), curved(1000, 1)
    assert low < Objective().losses(y, model.predict(x)).mean() < high
    estimators._GIVEN.clear()
    x[::3, 0] = np.nan
    assert reopened(model).predict(x) == pytest.approx(model.predict(x))


@pytest.mark.parametrize(
    "family", ["auto", "trees", make_pipeline(LGBMClassifier(verbose=-1, n_jobs=1, max_depth=2))]
)
def test_classes_get_probabilities_though_one_is_absent_and_one_is_rare(family):
    family = family if isinstance(family, str) else estimators.describe(family)
    (x, y), (new, truth) = curved(400), curved(500, 1)
    labels = np.where(y > 1.5, 3, 1)
    labels[0] = 2
    found = reopened(fit(family, Objective.of(None, 4), x, labels)).predict(new)
    assert found.sum(axis=1) == pytest.approx(1)
    assert found.min() > 0
    assert metrics.roc_auc_score(truth > 1.5, found[:, 3]) > 0.93


@pytest.mark.parametrize("family", ["auto", "trees"])
@pytest.mark.parametrize("classes", [0, 2])
@pytest.mark.parametrize("width", [0, 2])
def test_three_rows_are_enough(family, classes, width):
    x = np.array([[0, np.nan], [1, np.nan], [2, np.nan]])[:, :width]
    model = fit(family, Objective.of(None, classes), x, np.array([0, 0, 1]))
    assert np.isfinite(model.predict(x)).all()


def test_quantiles_hold_their_share_widen_and_keep_to_the_floor():
    rng = np.random.default_rng(0)
    x = rng.random((9000, 2))
    y = np.maximum(4 * x[:, 0] + (0.1 + x[:, 1]) * rng.normal(size=9000), 0)
    objective = Objective.of(None, quantiles=(0.1, 0.5, 0.9))
    found = fit("linear", objective, x[:5000], y[:5000], Design(floor=0)).predict(x[5000:])
    assert (np.diff(found[:, 1:]) >= 0).all()
    assert found.min() == 0
    assert objective.scores(y[5000:], found)["coverage"] == pytest.approx(0.81, abs=0.04)
    width, wild = found[:, 3] - found[:, 1], x[5000:, 1] > 0.5
    assert width[wild].mean() > 1.8 * width[~wild].mean()


@pytest.mark.parametrize(
    ("text", "cause"),
    [("nowhere:model", "No module"), ("sklearn.svm:SVC", "must be a regressor"), ("os:getcwd", "")],
)
def test_a_bad_estimator_is_named(text, cause):
    with pytest.raises(InputError, match=f"`model`.*{cause}"):
        fit(text, Objective(), *curved(50))


def forecast_error(family, x, y, known=300):
    model = fit(family, Objective("mse"), x[:known], y[:known], Design(ordered=True))
    return np.mean((model.point(x[known:]) - y[known:]) ** 2)


@pytest.mark.parametrize("sign", [1, -1])
def test_auto_carries_no_passing_dip_into_the_future_of_a_trend(sign):
    steps = np.arange(412)
    dip = 8 * np.exp(-(((steps - 305) / 15) ** 2))
    series = sign * (steps - dip + 0.3 * np.random.default_rng(0).normal(size=len(steps)))
    x, y = series[:-12, None], series[12:]
    assert forecast_error("auto", x, y, 292) < 1.05 * forecast_error("linear", x, y, 292)


def test_auto_still_finds_a_curve_beside_a_trend():
    rng = np.random.default_rng(0)
    x = np.column_stack([np.arange(400) + rng.normal(size=400), rng.normal(size=400)])
    y = x[:, 0] + 6 * np.abs(x[:, 1]) + rng.normal(size=400)
    assert forecast_error("auto", x, y) < 0.25 * forecast_error("linear", x, y)


def test_a_bought_column_that_was_only_noise_cannot_wreck_a_forecast_by_waking():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 3)) * [1, 1, 1e-3]
    y = x[:, 0] + x[:, 1] + rng.normal(size=4000)
    layout = Design(ordered=True, sellers=np.array([-1, 0, 1]))
    model = reopened(fit("linear", Objective("mse"), x, y, layout))
    found = model.point(np.array([[0, 0, 1], [100, 10, 0], [1, np.nan, np.nan]]))
    assert found == pytest.approx([0, 110, 1], abs=1, rel=0.05)
    assert abs(fit("linear", Objective("mse"), x, y).point(np.array([[0.0, 0, 1]]))[0]) > 5


def test_trees_grown_on_the_ranks_of_categories_read_them_one_hot():
    rng = np.random.default_rng(0)
    kind, number = rng.integers(12, size=2_500), rng.normal(size=2_500)
    y = np.cos(3 * kind) + (number > 0) * (kind % 2)
    number[::9] = np.nan
    x, origins = np.column_stack([number, np.eye(12)[kind]]), np.r_[0, [1] * 12]
    means = np.bincount(kind, y, 12) + y.mean()
    by_rank = np.column_stack(
        [number, np.argsort(np.argsort(means / (np.bincount(kind) + 1)))[kind]]
    )
    forest = Forest.grow_ranked(x, y, "squared_error", 20, None, origins)
    expected = Forest.grow(by_rank, y, "squared_error", 20).predict(by_rank)
    assert forest.predict(x) == pytest.approx(expected)
