import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize

from peer.valuation.rows.directions import count_components, real_directions


def unit_rows(rows, dimension):
    rng = np.random.default_rng(rows)
    return normalize(1 + rng.normal(size=(rows, dimension)) * rng.uniform(0.2, 2, dimension))


@pytest.mark.parametrize("rows", [40, 300])
def test_components_come_first_then_the_mean_then_the_class_means(rows):
    x, y = unit_rows(rows, 64), np.arange(rows) % 3 * 5
    directions = real_directions(x, y, 6)
    components = PCA(6, svd_solver="full").fit(x).components_
    assert np.abs((directions[:6] * components).sum(axis=1)) == pytest.approx(1)
    assert count_components(x, directions) == 6
    assert np.linalg.norm(directions[:7] @ x.mean(axis=0)) == pytest.approx(
        np.linalg.norm(x.mean(axis=0))
    )
    assert len(directions) == 9
    for label in (0, 5, 10):
        mean = x[y == label].mean(axis=0)
        assert directions.T @ directions @ mean == pytest.approx(mean)


@pytest.mark.parametrize(
    ("rows", "dimension", "classes", "k", "expected"),
    [
        (1, 64, 1, 10, 1),
        (4, 64, 2, 10, 4),
        (50, 64, 1, 10, 11),
        (300, 128, 150, 10, 40),
        (300, 128, 10, 50, 51),
        (100, 12, 10, 10, 6),
        (100, 3, 2, 10, 2),
        (100, 1, 2, "scree", 1),
    ],
)
def test_directions_are_orthonormal_and_leave_room_for_dummies(
    rows, dimension, classes, k, expected
):
    directions = real_directions(unit_rows(rows, dimension), np.arange(rows) % classes, k)
    assert directions @ directions.T == pytest.approx(np.eye(expected), abs=1e-9)


def test_copies_of_one_row_give_that_row_alone():
    row = unit_rows(1, 16)
    directions = real_directions(np.repeat(row, 30, axis=0), None, "scree")
    assert np.abs(directions) == pytest.approx(np.abs(row))


@pytest.mark.parametrize("rank", [1, 3, 8])
def test_the_scree_finds_a_planted_rank(rank):
    rng = np.random.default_rng(rank)
    scales = np.where(np.arange(64) < rank, 1, 0.05)
    x = normalize(3 + rng.normal(size=(200, 64)) * scales)
    assert count_components(x, real_directions(x, None, "scree")) == rank
