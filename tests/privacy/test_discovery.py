import math
from statistics import NormalDist

import numpy as np
import pytest

from peer import ladder
from peer.privacy import discovery, frame, moments
from peer.privacy.discovery import find_fields
from peer.privacy.frame import FRAME_BUDGET, noised_counts
from peer.privacy.mechanisms import DELTA, budget, delta_at
from peer.privacy.schema import Field, Schema, Values
from peer.privacy.sums import sum_rows
from tests.privacy.test_moments import flat

BUDGET = 0.06


def column(cells):
    texts, which = np.unique([str(cell) for cell in cells], return_inverse=True)
    numbers = [float(text) if text[-1:].isdigit() else np.nan for text in texts]
    return Values(texts.astype(object), np.array(numbers), which)


def found(cells, spend=BUDGET):
    return find_fields({"x": column(cells)}, spend, 100)[0]


def test_every_row_has_unit_length_and_keeps_its_number():
    schema = Schema((Field("n", knots=(0, 10, 30)), Field("c", categories=("", "a"))))
    columns = {"n": column([-5, 4, 25, 99, "", "x"]), "c": column(["a", "", "b", "a", "a", 1])}
    rows = schema.encode(columns)
    assert np.allclose(np.linalg.norm(rows, axis=1), 1)
    numbers, categories = (rows[:, run] / schema.scale for run in schema.runs())
    assert np.allclose(numbers @ [0, 10, 30, -1], [0, 4, 25, 30, -1, -1])
    assert categories.argmax(axis=1).tolist() == [1, 0, 2, 1, 1, 2]


@pytest.mark.parametrize(("middle", "spread"), [(0, 1), (2000, 5), (-1e-4, 1e-5), (3e9, 1e9)])
def test_knots_span_the_numbers_at_any_scale(middle, spread):
    knots = found(np.random.default_rng(0).normal(middle, spread, 5000)).knots
    low, *_, high = (np.array(knots) - middle) / spread
    assert len(knots) >= 4
    assert -4.5 < low < -1 < 1 < high < 4.5


def test_a_column_that_is_mostly_zero_keeps_knots_for_the_rest():
    rng = np.random.default_rng(0)
    knots = found(np.where(rng.random(5000) < 0.9, 0, rng.uniform(1000, 8000, 5000))).knots
    assert 0 in knots
    assert sum(500 < knot < 9000 for knot in knots) >= 2


def test_only_common_categories_are_named_and_one_cell_changes_no_type():
    cells = ["a"] * 500 + [""] * 300 + [f"person {chr(200 + n)}" for n in range(300)] + [7]
    assert found(cells) == Field("x", categories=("", "a"))
    assert found([*range(1000), "a secret"]).categories == ()


def test_the_fields_fit_their_slots():
    columns = {name: column([f"{n}x" for n in range(30)] * 300) for name in "ab"}
    assert [field.slots for field in find_fields(columns, 1, 21)] == [10, 10]


@pytest.mark.parametrize(
    ("cells", "old", "new"),
    [
        (list(range(400)), 5, 390),
        (list(range(400)), 5, "word"),
        (list(range(400)), "", -1e15),
        (["a", "b", "", 3] * 100 + ["a"] * 50, "a", "b"),
        (["a", "b", "", 3] * 100 + ["a"] * 50, "a", 3),
    ],
)
def test_replacing_a_cell_stays_within_the_budget(monkeypatch, cells, old, new):
    """The neighbour is given the first table's answers, so that both ask the same questions."""
    answers, middles, spent = [], [], []

    def counts(true, sigma):
        if replaying:
            first = answers.pop(0)
            spent.append(np.sum((true - first) ** 2) / sigma**2)
            return first
        answers.append(true)
        return true

    def median(numbers, budget):
        spent.append(budget * replaying)
        middles.append(np.median(numbers))
        return middles[0]

    monkeypatch.setattr(discovery, "noised_counts", counts)
    monkeypatch.setattr(discovery, "noisy_median", median)
    for replaying, cell in ((False, old), (True, new)):  # noqa: B007
        find_fields({name: column([*cells, cell]) for name in "xy"}, BUDGET, 100)
    assert 0.6 < sum(spent) / BUDGET <= 1 + 1e-12


def test_a_median_spends_its_budget(monkeypatch):
    spent = []
    monkeypatch.setattr(frame, "discrete_gaussian", lambda s, n: spent.append(2**14 / s) or [0])
    assert frame.noisy_median(np.arange(101.0), BUDGET) == pytest.approx(50, abs=1)
    assert np.sum(np.square(spent)) == pytest.approx(BUDGET)


def test_counts_get_their_stated_noise():
    noise = noised_counts(np.full(40_000, 7), 12.5) - 7
    assert (noise.mean(), noise.std()) == pytest.approx((0, 12.5), abs=0.35)


def test_a_lone_category_needs_noise_that_delta_has_room_for(monkeypatch):
    def named(luck):
        monkeypatch.setattr(discovery, "noised_counts", lambda counts, sigma: counts + luck * sigma)
        fields = find_fields({name: column(["a"] * 10**4 + ["b"]) for name in "xy"}, BUDGET, 100)
        return "b" in fields[0].categories

    needed = -NormalDist().inv_cdf(discovery.LONE_CATEGORY_CHANCE / 2)
    assert (named(needed), named(needed + 0.05)) == (False, True)
    lone = 2 * (discovery.LONE_CATEGORY_CHANCE + discovery.LONE_NAME_CHANCE)
    assert all(delta_at(rung, math.sqrt(budget(rung))) + lone <= DELTA for rung in ladder.LADDER)


@pytest.mark.parametrize("preview", [0.5, ladder.LN10, 8.0])
def test_schema_and_moments_together_stay_within_each_rung_from_the_preview_up(
    monkeypatch, preview
):
    monkeypatch.setattr(moments, "discrete_gaussian", lambda sigma, n: np.full(n, int(sigma)))
    schema, spend = Schema((Field("x", categories=("a", "b")),)), moments.schema_allowance(preview)
    within = frame.Frame(np.zeros(schema.dimension, np.float32), 1)
    before, after = (
        sum_rows(within, schema.encode({"x": column([cell])}), np.array([label]), 2)
        for label, cell in enumerate("ab")
    )
    for rung in ladder.LADDER:
        sigmas = next(moments.draw_rungs(before, rung, 1, spend))[1] - flat(before)
        used = np.sum(((flat(after) - flat(before)) / sigmas) ** 2) + FRAME_BUDGET
        assert moments.covers_schema(rung, spend) or rung < preview
        assert used + spend * moments.covers_schema(rung, spend) <= budget(rung)
        assert rung < preview or used + spend > 0.85 * budget(rung)


def test_sampled_draws_tell_neighbouring_tables_apart_no_better_than_the_budget_allows():
    """The best test between two Gaussians parts their means by μ standard deviations."""
    schema, spend = Schema((Field("x", categories=("a", "b")),)), moments.schema_allowance(8.0)
    within, draws = frame.Frame(np.zeros(schema.dimension, np.float32), 1), 150
    tables = [
        sum_rows(within, schema.encode({"x": column([cell])}), np.array([label]), 2)
        for label, cell in enumerate("ab")
    ]
    first, second = (
        np.array([next(moments.draw_rungs(sums, 8.0, 1, spend))[1] for _ in range(draws)])
        for sums in tables
    )
    best = (flat(tables[1]) - flat(tables[0])) / (first.var(axis=0) + second.var(axis=0))
    parted = np.mean(second @ best - first @ best) / np.std(first @ best)
    assert parted == pytest.approx(math.sqrt(budget(8.0) - FRAME_BUDGET - spend), abs=0.7)
