import itertools
import math

import numpy as np
import pytest
from sklearn.preprocessing import normalize

from peer.valuation.rows import ranking
from peer.valuation.rows.directions import real_directions
from peer.valuation.rows.ranking import Ranker, with_counts

DIMENSION = 48


class World:
    """Six classes of unit rows. The learner has the first three."""

    def __init__(self, labelled=True, common=1.0, rows=60):
        self.rng = np.random.default_rng(0)
        self.centres = self.rng.normal(size=(6, DIMENSION)) + common * 1.5
        x, y = self.sample([rows] * 3)
        y = y if labelled else None
        self.directions = real_directions(x, y, 10)
        self.ranker = Ranker(x, y, self.directions)

    def sample(self, counts):
        y = np.repeat(np.arange(len(counts)), counts)
        return normalize(self.centres[y] + 0.5 * self.rng.normal(size=(len(y), DIMENSION))), y

    def moments(self, counts):
        projected = self.sample(counts)[0] @ self.directions.T
        return projected.mean(axis=0), np.cov(projected.T, bias=True), sum(counts)

    def score(self, counts, noise=(0, 0)):
        return self.ranker.score(*self.moments(counts), noise)

    def noised(self, moments, noise):
        mean, covariance, rows = moments
        square = self.rng.normal(0, noise[1] / math.sqrt(2), covariance.shape)
        mean = mean + self.rng.normal(0, noise[0], len(mean))
        return self.ranker.score(mean, covariance + square + square.T, rows, noise)


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("common", [0, 1])
def test_sellers_rank_by_how_well_they_hold_all_of_the_learners_classes(labelled, common):
    world = World(labelled, common)
    best_first = [[400, 400, 400], [200] * 6, [600, 600], [1200], [0, 0, 0, 400, 400, 400]]
    bounds = [world.score(counts).lower_bound for counts in best_first]
    assert bounds == sorted(bounds, reverse=True)


@pytest.mark.parametrize("counts", [[400, 400, 400, 0], [900, 300, 0, 0], [100, 0, 500, 600]])
def test_a_learner_with_many_rows_recovers_the_sellers_class_shares(counts):
    score = World(rows=1000).score(counts)
    assert score.shares == pytest.approx(np.array(counts[:3]) / 1200, abs=0.06)
    assert score.relevant == pytest.approx(sum(counts[:3]) / 1200, abs=0.1)


def test_classes_on_opposite_sides_of_the_origin_are_told_apart():
    world = World(common=0)
    world.centres[1] = -world.centres[0]
    x, y = world.sample([1000, 1000])
    world.directions = real_directions(x, y, 10)
    world.ranker = Ranker(x, y, world.directions)
    assert world.score([800, 200]).shares == pytest.approx([0.8, 0.2], abs=0.1)


def test_no_row_count_lifts_an_unrelated_seller_over_a_small_related_one():
    world = World()
    mean, covariance, _ = world.moments([0, 0, 0, 400, 400, 400])
    unrelated = world.ranker.score(mean, covariance, 10**15, (0, 0))
    assert unrelated.relevant < 0.1
    assert unrelated.lower_bound < world.score([30, 30, 30]).lower_bound


def test_more_rows_of_the_same_kind_rank_higher():
    world = World()
    mean, covariance, _ = world.moments([400, 400, 400])
    values = [world.ranker.score(mean, covariance, n, (0, 0)).value for n in (10, 100, 10_000)]
    assert values[0] < values[1] < values[2]


@pytest.mark.parametrize("counts", [[400, 400, 400], [1200], [0, 0, 0, 1200]])
def test_stating_more_noise_only_lowers_the_bound(counts):
    world = World()
    moments = world.moments(counts)
    levels = [0, 1e-4, 1e-2, 1, 1e300]
    bounds = np.reshape(
        [world.ranker.score(*moments, n).lower_bound for n in itertools.product(levels, levels)],
        (5, 5),
    )
    assert bounds[0, 0] == world.ranker.score(*moments, (0, 0)).value
    assert (np.diff(bounds, axis=0) <= 0).all()
    assert (np.diff(bounds, axis=1) <= 0).all()
    assert bounds[2, 2] < bounds[1, 1] < bounds[0, 0]


@pytest.mark.parametrize("counts", [[600, 400, 200], [1200], [0, 0, 0, 1200]])
def test_adding_noise_does_not_raise_the_expected_bound(counts):
    world = World()
    moments = world.moments(counts)
    truth = world.ranker.score(*moments, (0, 0)).value
    for size in (1e-3, 1e-2, 1e-1):
        bounds = [world.noised(moments, (5 * size, size)).lower_bound for _ in range(40)]
        assert np.mean(bounds) < truth


@pytest.mark.parametrize("noise", [(1e-3, 0), (0, 2e-4)])
def test_the_error_has_the_size_of_the_scatter_that_noise_causes(noise):
    world = World()
    mixes = world.rng.dirichlet([0.5] * 3, 20)
    misses = []
    for moments in (world.moments(world.rng.multinomial(600, mix)) for mix in mixes):
        truth = world.ranker.score(*moments, (0, 0)).value
        scores = [world.noised(moments, noise) for _ in range(10)]
        misses += [(score.value - truth) / score.error for score in scores]
    assert 1 / 3 < np.std(misses) < 3


@pytest.mark.parametrize(
    ("rows", "dimension", "classes"), [(1, 8, 1), (2, 8, 2), (30, 1, 2), (5, 64, 1), (90, 16, 90)]
)
@pytest.mark.parametrize("size", [0, 1, 1e300])
def test_any_finite_moments_get_a_finite_score_from_any_learner(rows, dimension, classes, size):
    rng = np.random.default_rng(0)
    x, y = normalize(rng.normal(size=(rows, dimension))), np.arange(rows) % classes
    directions = real_directions(x, y, 10)
    mean, *covariance = size * rng.normal(size=(len(directions) + 1, len(directions)))
    score = Ranker(x, y, directions).score(mean, np.array(covariance), 1, (0.1, 0.1))
    assert np.isfinite([score.lower_bound, *score.measures.values()]).all()
    assert score.shares.shape == (classes,)
    assert 0 <= score.relevant <= 1 + 1e-12


def test_balance_outweighs_size_unless_a_seller_is_tiny():
    world = World()
    even, skewed, tiny = (world.score(c) for c in ([100] * 3, [1300, 100, 100], [2] * 3))
    assert even.lower_bound > max(skewed.lower_bound, tiny.lower_bound)


def test_a_samples_counts_part_sellers_that_the_preview_cannot():
    score = World().score([100] * 3)
    even, skewed, lacking = (
        with_counts(score, np.array(counts), 300).lower_bound
        for counts in ([100, 100, 100], [200, 50, 50], [150, 150, -20])
    )
    assert even > skewed > lacking


def test_without_labels_clusters_tell_a_seller_of_every_class_from_a_like_blur():
    world = World(labelled=False, common=0)
    mean, covariance, rows = world.moments([400, 400, 400])
    assert world.ranker.score(mean, covariance, rows, (0, 0)).relevant > 0.85
    assert world.score([1200]).relevant > 0.7


def test_a_noisy_mean_is_leant_on_less_than_the_second_moment(monkeypatch):
    def relevant():
        world = World(rows=20)
        moments = world.moments([400, 400, 400])
        return np.mean([world.noised(moments, (0.03, 0.003)).relevant for _ in range(40)])

    blurred = relevant()
    monkeypatch.setattr(ranking, "_BLUR", 0.01)
    assert relevant() < blurred - 0.03


def test_a_samples_counts_neither_outweigh_the_preview_nor_trust_their_noise():
    world = World()
    related, unrelated = world.score([400, 400, 400]), world.score([0, 0, 0, 400, 400, 400])
    even = np.full(3, 400.0)
    # One class's count has been noised below 0.
    noised = with_counts(related, np.array([600.0, 620.0, -20.0]), 1200)
    assert noised.value > with_counts(unrelated, even, 1200).value
    assert with_counts(related, 4 * even, 4800).value > with_counts(related, even, 1200).value + 0.1
