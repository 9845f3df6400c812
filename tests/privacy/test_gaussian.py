import math

import numpy as np
import pytest
from scipy import stats

from peer.ladder import LADDER
from peer.privacy.mechanisms import DELTA, budget, delta_at, discrete_gaussian


@pytest.mark.parametrize("rung", LADDER)
def test_calibration_is_safe_and_nearly_tight_by_integration(rung):
    mu = math.sqrt(budget(rung))
    x = np.linspace(-12, 14, 400_001)
    excess = np.maximum(stats.norm.pdf(x, mu) - math.exp(rung) * stats.norm.pdf(x), 0)
    assert 0.9 * DELTA < np.trapezoid(excess, x) < 0.99 * DELTA
    assert np.trapezoid(excess, x) == pytest.approx(delta_at(rung, mu), rel=1e-4)


@pytest.mark.parametrize("rung", LADDER)
def test_calibration_agrees_with_opendp(rung):
    dp = pytest.importorskip("opendp.prelude")
    dp.enable_features("contrib")
    sensitivity = 1000
    space = dp.vector_domain(dp.atom_domain(T=int)), dp.l2_distance(T=int)
    gaussian = dp.m.make_gaussian(*space, scale=sensitivity / math.sqrt(budget(rung)))
    assert 2 * gaussian.map(sensitivity) == pytest.approx(budget(rung))
    # OpenDP converts from zCDP, which is an upper bound: a little above the exact curve.
    bound = dp.c.make_zCDP_to_approxDP(gaussian).map(sensitivity).epsilon(DELTA)
    assert rung < bound < 1.1 * rung


@pytest.mark.parametrize("sigma", [32, 63.9, 1e6 / 3])
def test_noise_is_gaussian(sigma):
    noise = discrete_gaussian(sigma, 400_000)
    edges = np.floor(np.linspace(-3.5, 3.5, 225) * sigma) + 0.5
    expected = np.diff(stats.norm.cdf([-np.inf, *edges, np.inf], scale=sigma)) * len(noise)
    seen = np.bincount(np.searchsorted(edges, noise), minlength=len(expected))
    assert stats.chisquare(seen, expected).pvalue > 1e-8
    assert stats.chisquare(np.bincount(noise % 16)).pvalue > 1e-8


def test_noise_ignores_numpy_seeds():
    def draw():
        np.random.seed(0)  # noqa: NPY002
        return discrete_gaussian(1e6, 8).tolist()

    assert draw() != draw()


def test_a_coarse_grid_is_refused():
    with pytest.raises(ValueError, match="grid steps"):
        discrete_gaussian(3, 1)
