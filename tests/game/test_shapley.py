import itertools
import math

import numpy as np
import pytest
from sklearn.preprocessing import StandardScaler

from peer.base.errors import InputError
from peer.game import shapley as module
from peer.game.shapley import from_worths, regression_shapley, shapley


def by_definition(worth, players):
    values = np.zeros(players)
    for size in range(players):
        for others in itertools.combinations(range(players), size):
            for i in set(range(players)) - set(others):
                added = worth(tuple(sorted((*others, i)))) - worth(others)
                values[i] += added / (players * math.comb(players - 1, size))
    return values


def by_refits(train, test, base, groups, ridge):
    penalty = np.diag(np.sqrt(np.broadcast_to(ridge, train.shape[1] - 1)))
    x, y = np.vstack([train[:, :-1], penalty]), np.append(train[:, -1], np.zeros(len(penalty)))
    errors = {}
    for size in range(len(groups) + 1):
        for members in itertools.combinations(range(len(groups)), size):
            columns = [*base, *(column for i in members for column in groups[i])]
            slopes = np.linalg.lstsq(x[:, columns], y, rcond=1e-10)[0]
            errors[members] = np.sum((test[:, -1] - test[:, columns] @ slopes) ** 2)
    return by_definition(lambda members: 1 - errors[members] / errors[()], len(groups))


def table(seed, features, rows=300):
    """Correlated columns and a target. Column 0 is the intercept."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, features)) + rng.normal(size=(rows, 1)) + rng.normal(size=features)
    x[:, 0] = 1
    return np.column_stack([x, x @ rng.normal(size=features) + rng.normal(size=rows)])


def solve(data, base, groups, ridge):
    train, test = data[:200], data[200:]
    return regression_shapley(train.T @ train, test.T @ test, base, groups, ridge)


GROUPS = [[2], [3, 4], [5, 6, 7, 8, 9, 10], [], [11, 12, 13], [14], [15, 16, 17, 18, 19]]


def awkward_table():
    data = table(1, 20)
    data[:, 2] = 7.3
    data[:, 4] = data[:, 6] = data[:, 7] = data[:, 14]
    data[:, 8] = 0
    data[:, 11] = data[:, 1] - 2 * data[:, 15]
    data[:, 12] *= 1e4
    return data


@pytest.mark.parametrize("ridge", [0, 3.0, np.linspace(0, 9, 20)])
@pytest.mark.parametrize("data", [table(0, 20), awkward_table()])
def test_exact_values_match_refits(data, ridge):
    found = solve(data, [0, 1], GROUPS, ridge)
    expected = by_refits(data[:200], data[200:], [0, 1], GROUPS, ridge)
    np.testing.assert_allclose(found.values, expected, rtol=0, atol=1e-9)
    assert not found.errors.any()


def test_splitting_the_stack_to_save_memory_changes_nothing(monkeypatch):
    whole = solve(table(2, 20), [0], GROUPS, 1.0)
    monkeypatch.setattr(module, "_STACK_ENTRIES", 50)
    np.testing.assert_allclose(solve(table(2, 20), [0], GROUPS, 1.0).values, whole.values)


def test_twelve_nearly_collinear_sellers_match_refits(monkeypatch):
    monkeypatch.setattr(module, "_STACK_ENTRIES", 2_000)
    data, groups = table(6, 13), [[column] for column in range(1, 13)]
    data[:, 1:-1] = data[:, 1:2] + 0.01 * data[:, 1:-1]
    expected = by_refits(data[:200], data[200:], [0], groups, 0)
    np.testing.assert_allclose(solve(data, [0], groups, 0).values, expected, rtol=0, atol=1e-8)


def test_copies_inside_one_player_earn_nothing_more():
    data = table(3, 6)
    data[:, 4] = data[:, 5] = data[:, 3]
    once, thrice = (solve(data, [0], [[1], [2], own], 0) for own in ([3], [3, 4, 5]))
    np.testing.assert_allclose(thrice.values, once.values, atol=1e-10)


def test_a_perfect_base_model_leaves_nothing_to_share():
    data = table(4, 4)
    data[:, -1] = 3 * data[:, 1]
    assert not solve(data, [0, 1], [[2], [3]], 0).values.any()


def test_no_groups():
    assert solve(table(4, 4), [0], [], 0).values.shape == (0,)


@pytest.mark.parametrize("orders", [60, 600])
def test_sampled_values_have_honest_error_bars(monkeypatch, orders):
    groups = [[1, 2], *([column] for column in range(3, 14))]
    exact = [solve(table(seed, 14), [0], groups, 0) for seed in range(20)]
    monkeypatch.setattr(module, "_EXACT_GROUPS", 0)
    monkeypatch.setattr(module, "_MAX_ORDERS", orders)
    scores = []
    for seed, truth in enumerate(exact):
        found = solve(table(seed, 14), [0], groups, 0)
        assert found.values.sum() == pytest.approx(truth.values.sum())
        scores.append((found.values - truth.values) / found.errors)
    assert 0.75 < np.sqrt(np.mean(np.square(scores))) < 1.35


def test_sampling_survives_constant_and_duplicate_columns(monkeypatch):
    exact = solve(awkward_table(), [0, 1], GROUPS, 0)
    monkeypatch.setattr(module, "_EXACT_GROUPS", 0)
    found = solve(awkward_table(), [0, 1], GROUPS, 0)
    assert np.all(np.abs(found.values - exact.values) < 5 * found.errors + 1e-6)
    assert found.errors.max() < 0.002


@pytest.mark.parametrize("players", range(8))
def test_any_small_game_is_exact(players):
    worths = np.random.default_rng(players).normal(size=1 << players)

    def worth(members):
        return worths[sum(1 << i for i in members)]

    expected = by_definition(worth, players)
    np.testing.assert_allclose(from_worths(worths).values, expected, atol=1e-12)


def test_a_table_of_the_wrong_size_is_refused():
    with pytest.raises(ValueError, match="2\\^n"):
        from_worths(np.zeros(6))


@pytest.mark.parametrize("groups", [None, [[4, 0], [1], [2, 3]]])
@pytest.mark.parametrize(
    ("offset", "has_constant"), [(0, False), (8, False), (0, True), (1e6, True)]
)
def test_the_public_function_fits_an_intercept(groups, offset, has_constant):
    data = table(5, 6)
    data[:, 3] = 0.1 if has_constant else data[:, 1] - data[:, 2]
    players = [[column + 1 for column in group] for group in groups or [[i] for i in range(5)]]
    expected = by_refits(data[:200], data[200:], [0], players, 0)
    x, y = data[:, 1:-1] + offset, data[:, -1]
    found = shapley(x[:200], y[:200], x[200:].tolist(), y[200:, None], groups)
    np.testing.assert_allclose(found.values, expected, atol=1e-8)


def tied(kind):
    """Training and held-out rows on which fits that tie in training predict differently."""
    rng = np.random.default_rng(7)
    rows = 6 if kind == "more columns than rows" else 100
    x = rng.normal(size=(rows + 100, 9)) + rng.normal(size=(rows + 100, 1))
    if kind == "copies":
        x[:rows, 1] = x[:rows, 7] = x[:rows, 0]
        x[:, 3] = x[:, 2]
    elif kind == "collinear":
        x[:rows, 6:8] = x[:rows, :6] @ rng.normal(size=(6, 2))
    elif kind == "unseen level":
        x[:, 3:7] = np.eye(4)[np.append(rng.integers(0, 3, rows), rng.integers(0, 4, 100))]
    y = x @ rng.normal(size=9) + rng.normal(size=len(x))
    return x[:rows], y[:rows], x[rows:], y[rows:]


def by_least_norm_refits(x_train, y_train, x_test, y_test, groups):
    scaled = StandardScaler().fit(x_train).transform
    train, test = (
        np.column_stack([scaled(x), y - y_train.mean()])
        for x, y in ((x_train, y_train), (x_test, y_test))
    )
    return by_refits(train, test, [], groups, 0)


TIES = ["copies", "collinear", "unseen level", "more columns than rows"]
SINGLES = [[column] for column in range(9)]


@pytest.mark.parametrize("kind", TIES)
@pytest.mark.parametrize("groups", [SINGLES, [[0, 2, 3, 4, 5], [1, 6], [7], [8]]])
@pytest.mark.parametrize("sampled", [False, True])
def test_a_fit_that_is_not_unique_has_the_least_norm(monkeypatch, kind, groups, sampled):
    if sampled:
        monkeypatch.setattr(module, "_EXACT_GROUPS", 0)
        monkeypatch.setattr(module, "_MAX_ORDERS", 4_000)
    found, expected = shapley(*tied(kind), groups), by_least_norm_refits(*tied(kind), groups)
    assert found.errors.any() == sampled
    assert found.values.sum() == pytest.approx(expected.sum(), abs=1e-6)
    assert np.all(np.abs(found.values - expected) < 5 * found.errors + 1e-8 * abs(expected).max())


@pytest.mark.parametrize("kind", TIES)
@pytest.mark.parametrize("exact_groups", [23, 0])
def test_the_order_and_units_of_columns_change_nothing(monkeypatch, kind, exact_groups):
    monkeypatch.setattr(module, "_EXACT_GROUPS", exact_groups)
    monkeypatch.setattr(module, "_MAX_ORDERS", 200)
    x_train, y_train, x_test, y_test = tied(kind)
    x_test[:, 3] *= 2  # Sampling cannot tell exact copies apart.
    expected = shapley(x_train, y_train, x_test, y_test).values
    rng = np.random.default_rng(0)
    for _ in range(5):
        order, units = rng.permutation(9), 10.0 ** rng.integers(-6, 7, 9)
        found = shapley(x_train[:, order] * units, y_train, x_test[:, order] * units, y_test)
        np.testing.assert_allclose(found.values, expected[order], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("exact_groups", [23, 0])
def test_a_tie_with_the_base_columns_has_the_least_norm(monkeypatch, exact_groups):
    monkeypatch.setattr(module, "_EXACT_GROUPS", exact_groups)
    data, groups = table(8, 6), [[2], [3, 4], [5]]
    data[:200, 2] = data[:200, 1]
    data[:200, 3] = data[:200, 1] - data[:200, 5]
    data /= np.linalg.norm(data[:200], axis=0)
    found = solve(data, [0, 1], groups, 0)
    expected = by_refits(data[:200], data[200:], [0, 1], groups, 0)
    assert np.all(np.abs(found.values - expected) < 5 * found.errors + 1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x_train": np.ones(4)}, "x_train has the shape"),
        ({"x_test": np.ones((0, 2))}, "x_test has the shape"),
        ({"x_test": np.ones((4, 3))}, "same columns"),
        ({"y_train": [1, 2]}, "each of the 4 rows"),
        ({"y_test": [1, 2, np.nan, 4]}, "y_test has missing"),
        ({"x_train": [["a", "b"]] * 4}, "x_train is not an array of numbers"),
        ({"x_train": np.full((4, 2), np.inf)}, "x_train has missing or infinite"),
        ({"x_test": np.full((4, 2), 1e200)}, "too large to square"),
        ({"y_test": [2.5] * 4}, "undefined"),
        ({"groups": [0, 1]}, "not lists of column numbers"),
        ({"groups": [[0], [2]]}, "not lists of column numbers"),
        ({"groups": [[0], [0, 1]]}, "column 0 2 times"),
        ({"groups": [[0]]}, "column 1 0 times"),
        ({"groups": []}, "column 0 0 times"),
    ],
)
def test_the_public_function_names_a_mistake(change, message):
    x, y = np.arange(8.0).reshape(4, 2), [1, 2, 3, 4]
    with pytest.raises(InputError, match=message):
        shapley(**{"x_train": x, "y_train": y, "x_test": x, "y_test": y} | change)
