import math
from fractions import Fraction

import numpy as np
import opendp.prelude as dp
import pytest
from scipy.stats import chisquare

from peer.ladder import LADDER
from peer.privacy.response import EMPTY, LEVELS, level_cost, separate_noise

SHAPES = [(100, 1), (300, 2), (1_600, 16), (6_574, 1), (35_000, 3), (20_000_000, 1), (10**6, 16)]


def channels(rows, columns):
    return separate_noise(rows, columns).channels


def steps(rows, columns):
    """Each rung's exact matrix from the rung above, built from the sampler's thresholds alone."""
    above = LEVELS
    for rung, channel in channels(rows, columns).items():
        copy, k = Fraction(channel.threshold, 2**28), channel.levels
        matrix = [
            [copy * (i * k // above == j) + (1 - copy) / k for j in range(k)] for i in range(above)
        ]
        yield rung, np.array(matrix)
        above = k


def joint(rows, columns, top):
    """P(codes at `top` and at every rung below | true level), one column for each outcome."""
    table, last = np.eye(LEVELS), None
    for rung, step in steps(rows, columns):
        step = step.astype(float)
        if rung >= top:
            table = table @ step
        else:
            table = (table[:, :, None] * step[last]).reshape(LEVELS, -1)
        last = np.arange(table.shape[1]) % step.shape[1]
    return table


@pytest.mark.parametrize(("rows", "columns"), SHAPES)
def test_each_rung_is_within_epsilon_in_exact_arithmetic(rows, columns):
    table = np.eye(LEVELS, dtype=int).astype(object)
    for rung, step in steps(rows, columns):
        table = table @ step
        ratio = max(table.max(axis=0) / table.min(axis=0))
        assert ratio > 1
        assert columns * math.log(ratio) + level_cost(rows, columns) <= rung


@pytest.mark.parametrize(("rows", "columns"), [(300, 2), (6_574, 1), (35_000, 3)])
def test_all_the_rungs_below_add_nothing(rows, columns):
    for top in LADDER[:9]:
        table = joint(rows, columns, top)
        assert np.allclose(table.sum(axis=1), 1)
        table = table[:, table.max(axis=0) > 0]
        loss = np.log(table.max(axis=0) / table.min(axis=0)).max()
        assert columns * loss + level_cost(rows, columns) <= top


@pytest.mark.parametrize(("rows", "columns"), SHAPES)
def test_opendp_agrees_and_the_stated_rule_holds(rows, columns):
    dp.enable_features("contrib")
    above = 1
    for rung, channel in channels(rows, columns).items():
        budget = (rung - level_cost(rows, columns)) / columns
        oracle = dp.m.make_randomized_response(list(range(channel.levels)), channel.truthful)
        assert oracle.map(1) <= budget + 1e-9
        above = min(above, math.expm1(budget) / (math.expm1(budget) + channel.levels))
        assert above - 1e-6 <= channel.keep <= above


@pytest.mark.parametrize("top", [LADDER[0], LADDER[4]])
def test_samples_follow_the_joint_channel(top):
    count, level = 200_000, 11
    codes = separate_noise(5_000, 1).respond(np.full((count, 1), level, np.uint8), top)[::-1, :, 0]
    shape = [c.levels for rung, c in channels(5_000, 1).items() if rung <= top]
    expected = joint(5_000, 1, top)[level] * count
    seen = np.bincount(np.ravel_multi_index(tuple(codes), shape), minlength=len(expected))
    common = expected > 20
    pooled = [np.r_[x[common], x[~common].sum() + 20] for x in (seen, expected)]
    assert chisquare(*pooled).pvalue > 1e-8


def test_every_rung_shows_the_truth_as_often_as_stated_and_keeps_empty_cells():
    true = np.random.default_rng(0).integers(LEVELS, size=(100_001, 1), dtype=np.uint8)
    true[::10] = EMPTY
    present = true != EMPTY
    for rung, codes in zip(LADDER, separate_noise(5_000, 1).respond(true, 8.0), strict=True):
        channel = channels(5_000, 1)[rung]
        assert np.array_equal(codes != EMPTY, present)
        share = np.mean((codes == true // (LEVELS // channel.levels))[present])
        error = math.sqrt(channel.truthful * (1 - channel.truthful) / present.sum())
        assert abs(share - channel.truthful) < 6 * error
