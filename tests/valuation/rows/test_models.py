import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge

from peer.privacy.frame import unit_rows
from peer.valuation.rows import models
from peer.valuation.rows.models import Own, Sample, fit
from peer.valuation.rows.released import denoised
from tests.row_markets import clusters, slopes

CLASSES = tuple("abcd")


def balanced(rows, seed):
    x, y = clusters(8 * rows, seed)
    picked = np.concatenate([np.flatnonzero(y == label)[:rows] for label in range(4)])
    return unit_rows(x[picked]), y[picked]


def exact_sample(x, y):
    own = Own(x, y, CLASSES)
    return Sample(own.scatter / own.freedom, own.means, own.counts, np.zeros(4), own.freedom, 0)


def test_regression_and_its_left_out_errors_match_refitting():
    x, y = slopes(30, 0)
    own = Own(unit_rows(x), y, ())
    found, ridge = fit(own, [], 0.5, 1), Ridge(alpha=0.5 * own.scale * 30)
    assert np.allclose(found.model.outputs(own.x)[:, 0], ridge.fit(own.x, y).predict(own.x))
    for row, loss in zip(own.validated, found.losses, strict=True):
        ridge.fit(np.delete(own.x, row, axis=0), np.delete(y, row))
        assert loss == pytest.approx((ridge.predict(own.x[[row]])[0] - y[row]) ** 2)


def test_the_discriminant_matches_scikit_learn():
    (x, y), (fresh, _) = balanced(60, 0), balanced(100, 1)
    ours = fit(Own(x, y, CLASSES), [], 1e-9, 1).model.outputs(fresh).argmax(axis=1)
    assert np.array_equal(ours, LinearDiscriminantAnalysis().fit(x, y).predict(fresh))


def test_left_out_distances_match_refitting(monkeypatch):
    seen = []
    calibrated = models._calibrated
    monkeypatch.setattr(
        models, "_calibrated", lambda s, *rest: seen.append(s) or calibrated(s, *rest)
    )
    x, y = balanced(6, 0)
    own = Own(x, y, CLASSES)
    fit(own, [], 2, 1)
    direct, uncertainty = [], []
    for row in own.validated:
        rest = Own(np.delete(x, row, axis=0), np.delete(y, row), CLASSES)
        precision = np.linalg.inv(rest.scatter / own.freedom + 2 * own.scale * np.eye(x.shape[1]))
        direct.append(np.sum((x[row] - rest.means) @ precision * (x[row] - rest.means), axis=1))
        uncertainty.append(1 / rest.counts)
    # What is left is the allowance for uncertain means: one constant over each class's size.
    allowance = (np.array(direct) + 2 * seen[0]) / uncertainty
    assert np.allclose(allowance, allowance[0, 0])


def test_exact_moments_do_what_their_rows_would():
    (x, y), (more, labels), (fresh, _) = balanced(5, 0), balanced(200, 1), balanced(100, 2)
    pooled = fit(Own(x, y, CLASSES), [exact_sample(more, labels)], 1e-9, 1).model
    direct = LinearDiscriminantAnalysis().fit(np.r_[x, more], np.r_[y, labels])
    assert np.mean(pooled.outputs(fresh).argmax(axis=1) == direct.predict(fresh)) > 0.97


def test_denoising_comes_closer_than_dropping_negative_eigenvalues():
    truth = np.diag(1 / np.arange(1, 151))
    noise = np.random.default_rng(0).normal(0, 0.01, truth.shape)
    noisy = truth + (noise + noise.T) / np.sqrt(2)
    values, vectors = np.linalg.eigh(noisy)
    clipped = (vectors * np.maximum(values, 0)) @ vectors.T
    assert np.linalg.norm(denoised(noisy, 0.01) - truth) < 0.6 * np.linalg.norm(clipped - truth)
    assert np.allclose(denoised(truth, 0), truth)
