import math

import numpy as np
import pytest
from scipy import stats

from peer.privacy import levels, mechanisms
from peer.privacy.response import level_cost

RNG = np.random.default_rng(0)
NORMAL = RNG.normal(size=40_000)
COLUMNS = {
    "pressure": 101_325 + 800 * NORMAL,
    "tiny": 1e-9 * (3 + NORMAL),
    "far from zero": 1e9 + NORMAL,
    "huge": -1e200 * NORMAL,
    "mostly zero": np.maximum(NORMAL - 0.5, 0),
    "standby": np.where(NORMAL > 1, 2000 + 300 * NORMAL[::-1], 5 + 0.1 * NORMAL),
    "heavy tail": np.exp(NORMAL),
    "rain": np.where(NORMAL > 1.5, np.exp(0.8 * NORMAL[::-1]).round(1), 0),
    "rare flag": (NORMAL > 2.3) * 1.0,
    "binary": (NORMAL > 0.5) * 1.0,
    "mostly one": (NORMAL > -1) * 1.0,
}


def correlation(values, found):
    decoded = found.centres[levels.quantise(values, found.cuts)]
    if np.ptp(decoded) == 0:
        return 0
    return stats.pearsonr(values / np.ptp(values), decoded / np.ptp(decoded))[0]


@pytest.mark.parametrize("name", COLUMNS)
def test_levels_fit_any_scale(name):
    values = COLUMNS[name]
    found = [levels.find_levels(values, level_cost(len(values), 1), len(values)) for _ in range(2)]
    assert max(correlation(values, each) for each in found) > 0.9


@pytest.mark.parametrize("name", ["pressure", "tiny"])
def test_a_few_hundred_values_are_enough(name):
    values = COLUMNS[name][:300]
    found = [levels.find_levels(values, level_cost(300, 1), 300) for _ in range(7)]
    assert np.median([correlation(values, each) for each in found]) > 0.85


@pytest.mark.parametrize(
    "values", [[0.0], [5.0] * 500, [1.7e308, -1.7e308] * 99, [5e-324, 0] * 99, [np.inf, np.nan, 1]]
)
def test_no_data_makes_the_search_fail(values):
    found = levels.find_levels(np.array(values), 0.1, len(values))
    assert np.isfinite([*found.cuts, *found.centres]).all()
    assert (np.diff(found.centres) >= 0).all()
    assert found.shares.min() > 1e-9
    assert found.shares.sum() == pytest.approx(1)


@pytest.mark.parametrize("count", [4_000, 8_000, 40_000])
@pytest.mark.parametrize("name", ["pressure", "far from zero", "standby", "binary", "rain"])
def test_the_steps_spend_no_more_than_epsilon(name, count, monkeypatch):
    spent = []
    for step in ("noisy_counts", "noisy_max"):
        real = getattr(levels, step)
        monkeypatch.setattr(levels, step, lambda *a, real=real: spent.append(a[-1]) or real(*a))
    levels.find_levels(COLUMNS[name][:count], 0.05, count)
    assert min(spent) > 0
    assert sum(spent) == pytest.approx(0.05, rel=1e-12)


@pytest.mark.parametrize("rate", [0.001, 0.07, 0.9])
def test_geometric_noise_has_its_law(rate):
    drawn = mechanisms.geometric(100_000, rate)
    edges = np.unique(np.rint(np.linspace(0, 6, 30) / rate))
    expected = -np.diff(np.exp(-rate * edges), append=0) * len(drawn)
    assert stats.chisquare(np.histogram(drawn, [*edges, np.inf])[0], expected).pvalue > 1e-8


def test_a_noisy_maximum_is_within_epsilon_on_its_worst_neighbours():
    def wins(scores):
        return np.mean([mechanisms.noisy_max(scores, 1, np.zeros(2), 1.0) for _ in range(4_000)])

    loss = math.log(wins(np.array([1, 1])) / wins(np.array([2, 0])))
    assert 0.6 < loss < 1.4


@pytest.mark.parametrize("usual", [0, 1])
def test_a_rare_flag_in_a_short_series_is_parted_at_the_coarsest_cut(usual):
    values = np.where(np.arange(2191) % 33, usual, 1.0 - usual)
    found = (levels.find_levels(values, 250 / 2191, 2191) for _ in range(60))
    halves = [(levels.quantise(np.array([0.0, 1.0]), each.cuts) // 8).tolist() for each in found]
    assert halves.count([0, 1]) >= 50  # about 59 are, and a search for levels parts about 30


def test_a_column_that_is_mostly_0_spends_little_on_showing_that_it_is_no_flag(monkeypatch):
    """Months in arrears are such a column, and their cells are poor with a rougher histogram."""
    values, left, real = np.resize([0.0, 0, 0, -1, 2], 24_000), [], levels.noisy_shape
    monkeypatch.setattr(levels, "noisy_shape", lambda *a: left.append(60 * a[-1]) or real(*a))
    for _ in range(15):
        levels.find_levels(values, 1 / 60, 24_000)
    assert np.median(left) > 0.4
