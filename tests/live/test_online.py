import numpy as np
import pytest

from peer.kinds.columns import online

TARGET = 2
INPUTS = np.array([0, 1, 3, 4])


def rows_of(rng, count, weights=(0.2, 0.4, -0.3, -0.6)):
    """[constant, own input, target, two bought inputs], of which the inputs are correlated."""
    inputs = np.column_stack(
        [np.ones(count), rng.normal(size=(count, 3)) + rng.normal(size=(count, 1))]
    )
    return np.insert(inputs, TARGET, inputs @ weights + 0.5 * rng.normal(size=count), axis=1)


def learnt(rows, forgetting, first=50):
    gram = rows[:first].T @ rows[:first]
    for row in rows[first:]:
        gram = online.learn(gram, row, forgetting)
    return gram


def test_with_no_forgetting_the_coefficients_are_those_of_least_squares():
    rows = rows_of(np.random.default_rng(0), 1500)
    batch = np.linalg.lstsq(rows[:, INPUTS], rows[:, TARGET])[0]
    assert online.fit(learnt(rows, 1), TARGET, INPUTS)[0] == pytest.approx(batch, rel=1e-10)


def test_the_coefficients_follow_a_step_change():
    rng, changed = np.random.default_rng(1), (0.2, -0.5, 0.7, 0.0)
    rows = np.vstack([rows_of(rng, 1000), rows_of(rng, 5000, changed)])
    weights = online.fit(online.penalised(learnt(rows, 0.999), TARGET), TARGET, INPUTS)[0]
    assert weights == pytest.approx(changed, abs=0.05)


def test_a_long_run_has_not_drifted_from_the_weighted_sums():
    rows = rows_of(np.random.default_rng(2), 10_000)
    weights = 0.999 ** np.minimum(np.arange(len(rows))[::-1], len(rows) - 50)
    assert learnt(rows, 0.999) == pytest.approx((rows.T * weights) @ rows, rel=1e-11, abs=1e-9)


def test_a_missing_input_harms_neither_the_models_without_it_nor_its_own():
    rows = rows_of(np.random.default_rng(3), 4000)
    gappy = rows.copy()
    gappy[1000:, 4] = np.nan
    whole, gram = learnt(rows, 0.995), learnt(gappy, 0.995)
    assert gram[:4, :4] == pytest.approx(whole[:4, :4], rel=1e-10)
    assert online.fit(gram, TARGET, INPUTS)[0][3] == pytest.approx(-0.6, abs=0.15)


def test_a_sentinel_value_does_not_spoil_the_model():
    rows = rows_of(np.random.default_rng(4), 1000)
    rows[500, TARGET] = rows[501, 1] = -9999
    weights = online.fit(learnt(rows, 1), TARGET, INPUTS)[0]
    assert weights == pytest.approx([0.2, 0.4, -0.3, -0.6], abs=0.07)
