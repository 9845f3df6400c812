"""Each device of the codings keeps more of some kind of column than is kept with it turned off.

Both sides of a comparison get the same seeded noise, whatever `--noise` says.
"""

import random
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from peer.kinds.columns import codes
from peer.ladder import LN10, LN60
from peer.privacy import cells, frame, levels, mechanisms, response, shapes

RNG = np.random.default_rng(0)
A, B, C, D = RNG.normal(size=(4, 12_000))
COLUMNS = {
    "rare flag": (A > 2) * 1.0,
    "short pair": 1.0 + (A[:1_000] > 0.5),
    "rain": np.where(RNG.random(35_000) < 0.04, RNG.lognormal(-0.5, 1.4, 35_000).round(1), 0),
    "short rain": np.where(A > 1.3, np.exp(0.8 * B).round(1), 0)[:1_000],
    "heavy tail": np.exp(A),
    "short and positive": RNG.gamma(1.5, size=150),
    "short bell": A[:600],
    "counts": RNG.poisson(0.6, 12_000) * 1.0,
    "heat": A + 0.15 * A**2,
}
KIND = np.digitize(A + 0.3 * B, [-0.5, 0.5]) * 1.0
TABLES = {
    "linked": (np.column_stack([A, A + 0.5 * B, A + 0.5 * C, A + 0.5 * D]), {}),
    "short": (np.column_stack([A, A + 0.5 * B, C])[:1_500] * [1, 30, 500] + [3, 1_000, 20], {}),
    "curved": (np.column_stack([A, A**2 + 0.3 * B]), {}),
    "heavy tails": (np.exp(1.3 * np.column_stack([A, B, C, D])), {}),
    "text": (np.column_stack([np.digitize(D, [0, 1]) * 1.0, A, A + B, C]), {0: list("abc")}),
    "linked text": (np.column_stack([KIND, (A + 0.3 * C > 0) * 1.0, D]), {0: "abc", 1: "de"}),
}


def over_draws(figure, draws=10):
    """The mean of a figure over seeded draws."""
    found = []
    with pytest.MonkeyPatch.context() as patch:
        for seed in range(draws):
            patch.setattr(mechanisms, "os", SimpleNamespace(urandom=random.Random(seed).randbytes))
            found.append(figure())
    return np.mean(found)


def explained(truth, true_codes, found, noise, *, is_decoded=True):
    """The share of the variance [row, column] that is expected of an export, over three rungs."""
    shares = []
    for rung in (LN10, LN60, 8.0):
        count, keep = noise.channels[rung].levels, float(noise.channels[rung].keep)
        true = true_codes // (16 // count)
        z = (truth - truth.mean(axis=0)) / truth.std(axis=0)
        seen = keep * np.bincount(true, minlength=count) / len(z) + (1 - keep) / count
        pull = keep * np.array([np.bincount(true, each, count) for each in z.T]) / len(z)
        read = pull / seen
        if is_decoded:
            centres = np.atleast_2d(found.centres)
            book = codes.Codebook(
                centres, np.broadcast_to(found.shares, centres.shape), count, keep
            )
            came = np.random.default_rng(0).choice(count, (len(z), 1), p=seen).astype(np.uint8)
            book = book.refitted(came.repeat(len(centres), axis=1))
            read = (book.mean + book.deviation * book.scores.T - truth.mean(axis=0)).T
            read /= truth.std(axis=0)[:, None]
        shares.append(np.sum(2 * read * pull - read**2 * seen, axis=1).clip(min=0).mean())
    return np.mean(shares)


def kept_of_column(name):
    values = COLUMNS[name]
    noise = response.separate_noise(len(values), 1)
    # What a heat wave does to demand, and not the temperature itself.
    truth = np.maximum(values - 1.5, 0) ** 1.5 if name == "heat" else values

    def kept():
        found = levels.find_levels(values, noise.cost, len(values))
        true = levels.quantise(values, found.cuts)
        return explained(truth[:, None], true, found, noise, is_decoded=name != "heat")

    return over_draws(kept)


def kept_of_table(name):
    values, text = TABLES[name]
    noise = response.joint_noise(len(values))

    def kept():
        found = cells.find_cells(values, text, noise.cost, len(values), is_public=True)
        truth = found.outputs(values)
        if name == "heavy tails":  # what a model can use of them is their order
            truth = truth.argsort(axis=0).argsort(axis=0)
        return explained(
            truth, found.assign(values), found, noise, is_decoded=name != "heavy tails"
        )

    return over_draws(kept, 6)


def kept(name):
    return (kept_of_column if name in COLUMNS else kept_of_table)(name)


as_it_is = cache(kept)
DEVICES = [
    (levels, "_TIES_SHOW", np.inf, "rain"),
    (levels, "_SURE_PAIRS_BESIDE_A_TIE", 0, "rare flag"),
    (levels, "_FLAG_HEAD_START", 0, "rare flag"),
    (levels, "_SPREAD_KERNEL", np.ones(7, int), "rain"),
    (shapes, "_TAIL_WEIGHT", 0, "heat"),
    (shapes, "_STEEPENS", 1, "heavy tail"),
    (shapes, "_SLOWEST", ((50, 250), (0.87, 0.87)), "short pair"),
    (shapes, "_PLAIN_FURTHER", 0, "short bell"),
    (shapes, "_CARRY_OVER", 0, "short rain"),
    (shapes, "_BELOW_ZERO", 1, "short and positive"),
    (shapes, "_BREADTH", ((3, 10), (1, 1)), "rain"),
    (shapes, "_WIDTHS", {}, "counts"),
    (shapes, "_TAIL_WIDTH", 6, "heat"),
    (codes, "_FAINT", 0, "short pair"),
    (codes, "_LISTED_ERROR", 0, "short rain"),
    (cells, "_FARTHEST", np.inf, "heavy tails"),
    (cells, "_CATEGORY_SCALE", 1, "text"),
    (cells, "_ON_PAIRS", 1e-4, "linked"),
    (cells, "_ON_COLUMNS", (0.9, 0.9), "linked"),
    (cells, "_ON_COLUMNS", (0.45, 0.45), "short"),
    (cells, "_COUNT_ERROR", (1e6, 1e6), "short"),
    (cells, "_GUESS_ERROR", 1e6, "short"),
    (cells, "_GUESS_ERROR", 0, "curved"),
    (cells, "_ROUNDS", 1, "linked text"),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "device", "off", "case"), DEVICES, ids=[f"{row[1]}-{row[3]}" for row in DEVICES]
)
def test_a_coding_keeps_less_without_each_device(monkeypatch, module, device, off, case):
    before = as_it_is(case)
    monkeypatch.setattr(module, device, off)
    assert kept(case) < before - 0.005


def test_a_tail_is_followed_as_it_falls():
    assert as_it_is("heat") > 0.4


def test_values_beside_a_tie_at_zero_are_taken_to_be_positive_until_counts_say_otherwise():
    def share_above(below):
        bins = shapes.Bins.standing_out(10)
        noisy = np.zeros(len(bins.edges) + 1, np.int64)
        noisy[len(noisy) // 2 - 2 : len(noisy) // 2 + 1] = below, below, 10_000
        shape = bins.shape(noisy, 100, shapes.Prior(10_000, 400, 0, is_flag=False))
        return shape.masses[shape.points > 0].sum() / shape.masses[shape.points != 0].sum()

    assert share_above(0) > 0.8
    assert share_above(800) < 0.2


def test_links_are_those_of_the_values_and_not_of_their_halves():
    halves = np.column_stack([A > 0, 0.7 * A + 0.51**0.5 * B > 0]).astype(np.uint8) * 8
    links = cells.noisy_links(halves, np.full((2, 16), 1 / 16), 10, len(A))
    assert links[0, 1] == pytest.approx(0.7, abs=0.03)


def test_the_range_of_a_few_targets_does_not_run_away():
    def is_tight():
        low, high = frame.estimate_frame(np.ones((1_000, 2)), A[:1_000]).target_range
        return high - low < 10

    assert over_draws(is_tight, 40) > 0.9


def test_the_centre_of_a_few_rows_is_no_further_from_them_than_the_origin():
    rows = frame.unit_rows(RNG.normal(size=(300, 128)) + 1)

    def distance():
        return np.linalg.norm(rows - frame.estimate_frame(rows).centre, axis=1).mean()

    assert over_draws(distance, 4) < 1.02
