import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge

from peer.kinds.rows.linear import OwnRows, SourceMoments, denoised, fits
from peer.kinds.rows.stacking import LinearScores
from peer.privacy.frame import unit_rows
from tests.row_markets import clusters, slopes

CLASSES = tuple("abcd")


def balanced(rows, seed):
    x, y = clusters(8 * rows, seed)
    picked = np.concatenate([np.flatnonzero(y == label)[:rows] for label in range(4)])
    return unit_rows(x[picked]), y[picked]


def exact_sample(x, y):
    own = OwnRows(x, y, CLASSES)
    return SourceMoments(
        own.scatter / own.freedom, own.means, own.counts, np.zeros(4), own.freedom, 0
    )


def fit(own, samples, ridge):
    return fits(own, samples, 1, [ridge])[0]


def test_regression_and_its_left_out_scores_match_refitting():
    x, y = slopes(30, 0)
    own = OwnRows(unit_rows(x), y, ())
    found, ridge = fit(own, [], 0.5), Ridge(alpha=0.5 * own.scale * 30)
    assert np.allclose(found.model.outputs(own.x)[:, 0], ridge.fit(own.x, y).predict(own.x))
    for row, score in enumerate(found.left_out):
        ridge.fit(np.delete(own.x, row, axis=0), np.delete(y, row))
        assert score == pytest.approx(ridge.predict(own.x[[row]]))


def test_the_discriminant_matches_scikit_learn():
    (x, y), (fresh, _) = balanced(60, 0), balanced(100, 1)
    ours = fit(OwnRows(x, y, CLASSES), [], 1e-9).model.outputs(fresh).argmax(axis=1)
    assert np.array_equal(ours, LinearDiscriminantAnalysis().fit(x, y).predict(fresh))


def test_left_out_distances_match_refitting():
    x, y = balanced(6, 0)
    own, direct, uncertainty = OwnRows(x, y, CLASSES), [], []
    for row in range(len(y)):
        rest = OwnRows(np.delete(x, row, axis=0), np.delete(y, row), CLASSES)
        precision = np.linalg.inv(rest.scatter / own.freedom + 2 * own.scale * np.eye(x.shape[1]))
        direct.append(np.sum((x[row] - rest.means) @ precision * (x[row] - rest.means), axis=1))
        uncertainty.append(1 / rest.counts)
    # What is left is the allowance for uncertain means: one constant over each class's size.
    left, uncertainty = (
        part - part.mean(axis=1, keepdims=True)
        for part in (np.array(direct) + 2 * fit(own, [], 2).left_out, np.array(uncertainty))
    )
    assert np.allclose(left / uncertainty, left[0, 0] / uncertainty[0, 0])


def test_exact_moments_do_what_their_rows_would():
    (x, y), (more, labels), (fresh, _) = balanced(5, 0), balanced(200, 1), balanced(100, 2)
    pooled = fit(OwnRows(x, y, CLASSES), [exact_sample(more, labels)], 1e-9).model
    direct = LinearDiscriminantAnalysis().fit(np.r_[x, more], np.r_[y, labels])
    assert np.mean(pooled.outputs(fresh).argmax(axis=1) == direct.predict(fresh)) > 0.97


def test_a_seller_that_does_harm_is_left_out_and_only_by_the_rows_that_have_a_say():
    (x, y), (more, labels) = balanced(25, 0), balanced(200, 1)
    samples = {"a": exact_sample(more, labels), "b": exact_sample(more, (labels + 1) % 4)}
    scores = LinearScores(OwnRows(x, y, CLASSES), samples)
    assert scores.trusted(("a", "b"), np.arange(100)) == ("a",)
    assert scores.trusted(("a", "b"), np.arange(0)) == ("a", "b")


def test_denoising_comes_closer_than_dropping_negative_eigenvalues():
    truth = np.diag(1 / np.arange(1, 151))
    noise = np.random.default_rng(0).normal(0, 0.01, truth.shape)
    noisy = truth + (noise + noise.T) / np.sqrt(2)
    values, vectors = np.linalg.eigh(noisy)
    clipped = (vectors * np.maximum(values, 0)) @ vectors.T
    assert np.linalg.norm(denoised(noisy, 0.01) - truth) < 0.6 * np.linalg.norm(clipped - truth)
    assert np.allclose(denoised(truth, 0), truth)
