"""The checks alone, on seeded noise."""

from dataclasses import replace

import numpy as np
import pytest

from peer.base import limits
from peer.kinds.rows import audit, gain
from peer.kinds.rows.linear import OwnRows, SourceMoments, as_sample
from peer.kinds.rows.released import DeliveredMoments, View
from peer.kinds.rows.survey import blind
from peer.privacy.frame import unit_rows
from peer.valuation.checks import Verdict
from tests.row_markets import clusters, slopes

CLASSES = tuple("abcd")
SIZE = 48


def exact(x):
    centre = x.mean(axis=0) * 0.9
    z = x - centre
    return View(centre, 1, z.mean(axis=0), z.T @ z / len(z), 0, 0)


def noised(view, level, rng):
    """`view` taken down to a rung whose second moments have this much noise."""
    added, size = np.sqrt(level**2 - view.second_noise**2), len(view.offset)
    noise = rng.normal(0, added / np.sqrt(2), (size, size))
    offset = view.offset + rng.normal(0, 5 * added, size)
    return View(view.centre, 1, offset, view.second + noise + noise.T, 5 * level, level)


def bought(view, x=None, y=None):
    if x is None:
        return DeliveredMoments(
            1000, view, np.zeros((1, SIZE)), np.zeros(1), 1e-3, 1e-3, (), (0, 1)
        )
    t = np.eye(4)[y]
    cross = t.T @ (x - view.centre) / len(x)
    return DeliveredMoments(len(x), view, cross, t.mean(axis=0), 1e-6, 1e-6, CLASSES, None)


@pytest.fixture(scope="module")
def truth():
    return exact(unit_rows(clusters(2000, 0, dimension=SIZE)[0]))


def consistent(shown, view):
    return audit.consistency(shown, bought(view), np.eye(SIZE), 5, 0).verdict is Verdict.PASSED


def test_honest_sellers_pass(truth):
    rng, accused = np.random.default_rng(0), 0
    for _ in range(400):
        top = noised(truth, 1e-3, rng)
        shown = noised(top, 3e-3, rng)
        checks = audit.dummy_level(shown, 5, SIZE, 0), audit.feasibility(shown)
        accused += any(check.verdict is not Verdict.PASSED for check in checks)
        accused += not (consistent(shown, top) and consistent(top, shown) and consistent(top, top))
    assert accused <= 1


def test_dummies_stand_in_for_a_space_too_large_to_ask_about(monkeypatch):
    monkeypatch.setattr(limits, "MAX_DIRECTIONS", 128)
    rng, x = np.random.default_rng(0), unit_rows(clusters(1000, 0, dimension=300)[0])
    view, real = exact(x), np.linalg.svd(x, full_matrices=False)[2][:5]
    doubled = replace(view, second=2 * view.second)
    for _ in range(20):
        basis = blind(real, rng).basis
        verdicts = [
            audit.dummy_level(noised(seller.along(basis), 3e-4, rng), 5, 300, 0).verdict
            for seller in (view, doubled)
        ]
        assert verdicts == [Verdict.PASSED, Verdict.FAILED]


def test_heavy_noise_is_reported_as_no_power(truth):
    view = noised(truth, 0.05, np.random.default_rng(0))
    assert audit.dummy_level(view, 5, SIZE, 0).verdict is Verdict.NO_POWER


def test_impossible_moments_fail(truth):
    view = noised(truth, 0.02, np.random.default_rng(0))
    for lie in (
        replace(view, second_noise=0.005),
        replace(view, second=np.triu(view.second)),
        replace(view, offset=view.offset + 1),
    ):
        assert audit.feasibility(lie).verdict is Verdict.FAILED
    narrow = replace(noised(truth, 1e-4, np.random.default_rng(0)), radius=0.3)
    assert audit.dummy_level(narrow, 5, SIZE, 0).verdict is Verdict.FAILED


def test_the_rows_own_variances_do_not_hide_a_disguise(truth):
    for rng in map(np.random.default_rng, range(10)):
        middle = noised(truth, 2.5e-4, rng)
        lie = noised(middle, np.sqrt(2 * 2.5e-4**2 - 1e-4**2), rng)
        shown = noised(middle, 3e-4, rng)
        assert not consistent(shown, replace(lie, offset_noise=5e-4, second_noise=1e-4))


def test_a_noisier_delivery_fails_however_it_is_disguised(truth):
    rng = np.random.default_rng(0)
    middle = noised(truth, 2.5e-3, rng)
    shown = noised(middle, 3e-3, rng)
    # This one is exactly as far from the measurement as an honest delivery.
    disguised = noised(middle, np.sqrt(2 * 2.5e-3**2 - 1e-3**2), rng)
    for lie in (shown, middle, disguised, noised(truth, 1e-3, rng)):
        assert not consistent(shown, replace(lie, offset_noise=5e-3, second_noise=1e-3))


def test_a_delivery_cannot_inflate_the_directions_that_were_not_measured(truth):
    view, basis = noised(truth, 1e-4, np.random.default_rng(0)), np.eye(SIZE)[:20]
    inflated = replace(view, second=view.second + np.diag(np.arange(SIZE) >= 20) / 100)
    checks = [
        audit.consistency(view.along(basis), bought(sold), basis, 5, 0) for sold in (view, inflated)
    ]
    assert [check.verdict for check in checks] == [Verdict.PASSED, Verdict.FAILED]


def test_a_delivery_of_like_rows_with_the_same_noise_shows_along_the_real_directions(truth):
    rng = np.random.default_rng(0)
    top = noised(truth, 1e-3, rng)
    shown = noised(top, 3e-3, rng)
    other = replace(top, second=top.second + np.diag(np.arange(SIZE) < 5) * 0.018)
    check = audit.consistency(shown, bought(other), np.eye(SIZE), 5, 0)
    assert (check.verdict, "the real directions" in check.evidence) == (Verdict.FAILED, True)
    assert audit.consistency(shown, bought(other), np.eye(SIZE), SIZE, 0).verdict is Verdict.PASSED


def test_a_large_seller_does_not_pass_with_nearly_all_its_labels_shuffled():
    (x, y), (rows, labels) = clusters(200_000, 0), clusters(400, 1)
    x, y[10_000:] = unit_rows(x), np.random.default_rng(0).permutation(y[10_000:])
    sample = as_sample(bought(exact(x), x, y), CLASSES)
    own = OwnRows(unit_rows(rows), labels, CLASSES)
    assert audit.labels(own, sample, None, alike=True).verdict is Verdict.FAILED


def test_a_seller_is_not_blamed_for_the_range_to_which_its_targets_were_clipped():
    (x, y), (rows, targets) = slopes(5000, 0), slopes(300, 1)
    low, high = np.quantile(y, [0.48, 0.52])
    theirs, own = (
        OwnRows(unit_rows(x), y.clip(low, high), ()),
        OwnRows(unit_rows(rows), targets, ()),
    )
    cross = theirs.residuals.T @ theirs.y / 5000
    sample = SourceMoments(theirs.scatter / 5000, cross[None], theirs.counts, np.zeros(1), 5000, 0)
    assert audit.labels(own, sample, (low, high), alike=True).verdict is Verdict.PASSED


def test_a_handful_of_rows_that_agree_by_luck_blame_nobody():
    rng, (x, y) = np.random.default_rng(0), clusters(3000, 0)
    sample = as_sample(bought(exact(x := unit_rows(x)), x, rng.permutation(y)), CLASSES)
    owners = (OwnRows(x[at : at + 4], np.arange(4) % 2, CLASSES) for at in range(0, 3000, 4))
    assert Verdict.FAILED not in [audit.labels(own, sample, None, True).verdict for own in owners]


def test_a_rare_class_that_stands_apart_shows_shuffled_labels():
    rng, (x, y) = np.random.default_rng(0), clusters(3000, 0, classes=2)
    sample = as_sample(bought(exact(unit_rows(x)), unit_rows(x), rng.permutation(y)), CLASSES)
    labels = (np.arange(100) < 5).astype(np.intp)
    own = OwnRows(unit_rows(x[:100] + 4 * labels[:, None]), labels, CLASSES)
    assert audit.labels(own, sample, None, alike=True).verdict is Verdict.FAILED


def label_verdicts(own_signal, seller_signal, runs):
    rng, x, y = np.random.default_rng(0), *clusters(3000, 0)
    x = unit_rows(x)
    view, verdicts = exact(x), []
    for seed in range(1, runs + 1):
        rows, labels = clusters(int(rng.integers(20, 60) if not own_signal else 200), seed)
        own = OwnRows(unit_rows(rows), labels if own_signal else rng.permutation(labels), CLASSES)
        sample = as_sample(bought(view, x, y if seller_signal else rng.permutation(y)), CLASSES)
        verdicts.append(audit.labels(own, sample, None, alike=True).verdict)
    return verdicts


def test_labels_are_blamed_only_where_the_learner_shows_that_they_matter():
    assert set(label_verdicts(True, True, 50)) == {Verdict.PASSED}
    assert label_verdicts(True, False, 100).count(Verdict.FAILED) >= 99
    assert Verdict.FAILED not in label_verdicts(False, False, 400)


def test_queries_hold_the_real_directions_and_do_not_show_them():
    real = np.eye(200)[:6]
    blinding = blind(real, np.random.default_rng(0))
    assert np.allclose((blinding.mixing.T @ blinding.query)[:6], real)
    for query in (blinding.query, blinding.check_query):
        assert np.allclose(query @ query.T, np.eye(len(query)))
        assert np.mean(query[:, :6] ** 2) == pytest.approx(1 / 200, rel=0.25)


def test_copies_are_found_and_cannot_be_invented():
    rng, view = np.random.default_rng(0), exact(unit_rows(clusters(500, 0, dimension=80)[0]))
    first, second = noised(view, 1e-3, rng), noised(view, 1e-3, rng)
    framer = replace(noised(view, 1e-4, rng), second_noise=5e-3)
    assert gain.copies([framer, first, second, first, noised(second, 1.3e-3, rng)]) == {3: 1, 4: 2}
