"""The one trainer, on a made-up model whose coalitions' losses are known."""

import numpy as np
import pytest

from peer.models import shapley
from peer.models.objectives import Objective
from peer.models.training import Training
from tests.game.test_shapley import by_definition

RNG = np.random.default_rng(0)


class Best(Training):
    """An airport game: a coalition's forecast is as good as its best member's."""

    def __init__(self, skills, *, ordered=False):
        self.skills, self.ordered = np.array(skills), ordered
        y = np.resize([1.0, -1.0], 640)
        super().__init__(Objective("mae"), y, [str(at) for at in range(len(skills))])

    def outputs(self, members):
        best = np.where(members, self.skills, -np.inf).max(axis=1)
        return (self.y * np.where(members.any(axis=1), best, 0))[:, None]

    def refitted(self):
        raise NotImplementedError


@pytest.mark.parametrize("players", range(7))
def test_a_small_games_weights_are_exact(players):
    worths = RNG.normal(size=2**players)
    members, weights = shapley.coalitions(players, 64, RNG)
    expected = by_definition(lambda some: worths[sum(1 << at for at in some)], players)
    found = worths[members @ (1 << np.arange(players))] @ weights
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_sampled_weights_share_the_whole_and_are_right_on_average():
    skills, estimates = np.arange(1, 8), []
    for _ in range(400):
        members, weights = shapley.coalitions(7, 16, RNG)
        assert (len(members) <= 16, members[0].any(), members[-1].all()) == (True, False, True)
        estimates.append((members * skills).max(axis=1) @ weights)
    assert np.sum(estimates, axis=1) == pytest.approx(7)
    misses = np.mean(estimates, axis=0) - np.cumsum(1 / skills[::-1])
    assert (np.abs(misses) < 5 * np.std(estimates, axis=0) / 20).all()


@pytest.mark.parametrize("ordered", [False, True])
def test_many_players_values_lie_within_their_errors(ordered):
    skills = np.arange(1, 10) / 10
    values, errors = Best(skills, ordered=ordered).shapley([[str(at)] for at in range(9)])
    misses = values - np.cumsum(0.1 / np.arange(9, 0, -1))
    assert sum(values) == pytest.approx(0.9)
    assert np.linalg.norm(misses) < 2.5 * np.linalg.norm(errors) < (0.1 if ordered else 0.5)


def test_a_holding_of_no_player_is_in_every_coalition():
    values, errors = Best([0.5, 0.2, 0.8]).shapley([["1"], ["absent"], ["2"]])
    assert values == pytest.approx([0, 0, 0.3])
    assert errors == pytest.approx([0, 0, 0])


def test_harm_falls_back_on_the_own_model_but_no_difference_does_not():
    harmful, idle = Best([-0.5]), Best([0.0])
    assert (harmful.falls_back, harmful.loss.gain) == (True, 0)
    assert harmful.shapley([["0"]]) == ([0], [0])
    assert not idle.falls_back
