import math

import numpy as np
import pytest

from peer import ladder
from peer.privacy import frame as frames
from peer.privacy import moments
from peer.privacy.frame import FRAME_BUDGET, Frame, estimate_frame, grid_steps, unit_rows
from peer.privacy.mechanisms import budget
from peer.privacy.sums import pilot_rows, slots_filled, sum_rows
from tests.row_markets import clusters

CLASSES = 3


def flat(sums):
    return np.concatenate([sums.first, moments.upper(sums.second), sums.cross.ravel(), sums.totals])


def sigmas_drawn(monkeypatch, sums, rung, group=1):
    """The noise that each stored value really gets, seen by standing in for the sampler."""
    monkeypatch.setattr(moments, "discrete_gaussian", lambda sigma, n: np.full(n, int(sigma)))
    return next(moments.draw_rungs(sums, rung, group))[1] - flat(sums)


def some_frame(rng, dimension, numeric):
    centre = rng.standard_normal(dimension) * rng.choice([0, 0.2]) / math.sqrt(dimension)
    return Frame(centre.astype(np.float32), rng.uniform(0.3, 1), (-1, 3) if numeric else None)


def some_labels(rng, count, numeric):
    return (
        rng.choice([-1e30, -1, 0.3, 3, 50], count) if numeric else rng.integers(CLASSES, size=count)
    )


@pytest.mark.parametrize("numeric", [False, True])
@pytest.mark.parametrize("dimension", [1, 2, 9, 130])
def test_replacing_a_row_stays_within_the_budget(monkeypatch, dimension, numeric):
    rng, spent = np.random.default_rng(dimension), []
    for _ in range(150):
        frame = some_frame(rng, dimension, numeric)
        x = rng.standard_normal((3, dimension)) * 10.0 ** rng.choice([-300, -25, 0, 0, 25, 300])
        x[2] += rng.uniform(-2, 2) * x[1]
        y = some_labels(rng, 3, numeric)
        before, after = (sum_rows(frame, x[rows], y[rows], CLASSES) for rows in ([0, 1], [0, 2]))
        moved = (flat(after) - flat(before)) / sigmas_drawn(monkeypatch, before, 1.0)
        spent.append((moved @ moved + FRAME_BUDGET) / budget(1.0))
    assert 0.7 < max(spent) <= 1


@pytest.mark.parametrize("slots", [1, 3, 8])
def test_replacing_a_person_stays_within_the_budget(monkeypatch, slots):
    rng, spent = np.random.default_rng(slots), []

    def sums_of(frame, x, y, persons):
        counted = np.repeat(np.arange(len(x)), slots_filled(persons, slots))
        return sum_rows(frame, x[counted], y[counted], CLASSES)

    for _ in range(60):
        frame = some_frame(rng, 4, numeric=False)
        x, y = rng.standard_normal((20, 4)), some_labels(rng, 20, numeric=False)
        others = rng.permutation(np.arange(20) % 6)
        neighbours = []
        for _ in range(2):
            places, number = rng.integers(21, size=rng.integers(1, 30)), rng.integers(7)
            own = rng.standard_normal(4) + 0.1 * rng.standard_normal((len(places), 4))
            persons = np.insert(others + (others >= number), places, number)
            rows, labels = np.insert(x, places, own, axis=0), np.insert(y, places, y[number])
            neighbours.append(sums_of(frame, rows, labels, persons))
        before, after = neighbours
        assert before.rows == after.rows == 7 * slots
        moved = (flat(after) - flat(before)) / sigmas_drawn(monkeypatch, before, 1.0, slots)
        spent.append((moved @ moved + FRAME_BUDGET) / budget(1.0))
    assert 0.7 < max(spent) <= 1


def test_the_pilot_has_one_row_from_a_person():
    persons = np.random.default_rng(0).permutation(np.repeat(np.arange(30), np.arange(1, 31)))
    assert len(set(persons[pilot_rows(len(persons), persons, 20)])) == 20
    assert sorted(persons[pilot_rows(len(persons), persons, 99)]) == list(range(30))


@pytest.mark.parametrize("targets", [None, np.arange(50.0)])
def test_the_frame_spends_its_budget_and_no_more(monkeypatch, targets):
    spent = []

    def sampler(sigma, count):
        # The mean moves by at most twice a row's length, and a count by one.
        spent.append(((2 if count > 1 else 1) * 2**14 / sigma) ** 2)
        return np.zeros(count, np.int64)

    monkeypatch.setattr(frames, "discrete_gaussian", sampler)
    estimate_frame(clusters(50, 0)[0], targets)
    assert sum(spent) == pytest.approx(FRAME_BUDGET)


@pytest.mark.parametrize(("middle", "spread"), [(0, 1), (2000, 5), (-1e-4, 1e-5), (3e9, 1e9)])
def test_the_target_range_is_found_at_any_scale(middle, spread):
    y = np.random.default_rng(0).normal(middle, spread, 20_000)
    low, high = estimate_frame(np.ones((len(y), 2)), y).target_range
    assert -4 < (low - middle) / spread < -1.5
    assert 1.5 < (high - middle) / spread < 4


def test_sums_are_exact_whatever_the_chunks():
    x, y = clusters(20_000, 0, dimension=3, classes=CLASSES)
    frame = estimate_frame(x)
    whole = sum_rows(frame, x, y, CLASSES)
    assert whole.second.max() > 2**24
    parts = [
        sum_rows(frame, x[at : at + 700], y[at : at + 700], CLASSES) for at in range(0, len(x), 700)
    ]
    assert np.array_equal(flat(whole), flat(sum(parts[1:], parts[0])))


def test_no_rounded_row_passes_the_radius():
    rng = np.random.default_rng(0)
    frame = Frame(np.zeros(2000, np.float32), 0.5)
    # Equal entries all round the same way, which is the worst case.
    for width in rng.integers(1, 2000, 3):
        row = (np.arange(2000) < width)[None].astype(float)
        first = sum_rows(frame, row, None, 0).first
        assert 0.8 * grid_steps(2000) ** 2 < first @ first <= grid_steps(2000) ** 2


def test_each_rung_has_its_stated_noise_and_derives_from_the_one_above():
    x, y = clusters(3000, 0, dimension=100, classes=40)
    frame = estimate_frame(x)
    sums = sum_rows(frame, x, y, 40)
    truth = moments.to_means(flat(sums), frame, len(x))
    above, rungs = None, []
    for rung, noised in moments.draw_rungs(sums, 3.0):
        rungs.append(rung)
        error = moments.to_means(noised, frame, len(x)) - truth
        stated = moments.noise_levels(rung, len(x), frame.radius)
        for part, sigma in zip(moments.split(error, 100), stated, strict=True):
            assert abs(np.sqrt(np.mean(part**2)) / sigma - 1) < 0.01 + 4.2 / math.sqrt(len(part))
        triangle = moments.split(error, 100)[1]
        if above is not None:
            assert triangle @ above / (above @ above) == pytest.approx(1, abs=0.16)
        above = triangle
    assert rungs == list(reversed(ladder.rungs_up_to(3.0)))


def test_released_moments_estimate_the_rows():
    x, y = clusters(60_000, 0)
    released, rows = moments.release(x, 8.0, y, 4), unit_rows(x)
    assert np.allclose(released.mean, rows.mean(axis=0), atol=5e-3)
    assert np.allclose(released.covariance, np.cov(rows.T), atol=5e-3)
    means = released.frame.centre + released.cross / released.totals[:, None]
    assert np.allclose(means, [rows[y == label].mean(axis=0) for label in range(4)], atol=0.01)
