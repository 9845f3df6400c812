"""A score's fit, on neighbouring tables and under outcomes that are chosen to tell most."""

import numpy as np
import pytest

from peer.privacy import frame, mechanisms, scorecard
from peer.privacy.scorecard import UNKNOWN

TEXT = {2: ["a", "b", "c", "lone"]}


def table(rows, seed=0):
    rng = np.random.default_rng(seed)
    values = np.column_stack(
        [rng.normal(2000, 9, rows), rng.poisson(0.4, rows), rng.integers(3, size=rows)]
        + [rng.lognormal(size=rows) for _ in range(3)]
    )
    values[::9, 0] = np.nan
    odds = np.nan_to_num(values[:, 0] - 2000) / 9 + values[:, 1] + 2 * (values[:, 2] == 1) - 2
    return values, (odds + rng.logistic(size=rows) > 0).astype(np.uint8), odds


class Replay:
    """Gives every run the first one's noisy results, and sums how far its true ones are off."""

    def __init__(self, monkeypatch):
        self.first, self.at, self.loss = [], 0, 0.0
        monkeypatch.setattr(scorecard, "noised_counts", self.counts)
        monkeypatch.setattr(scorecard, "noisy_median", self.median)

    def _step(self, true, fresh):
        if self.at == len(self.first):
            self.first.append((true, fresh()))
        self.at += 1
        return self.first[self.at - 1]

    def counts(self, counts, sigma):
        true, noisy = self._step(counts, lambda: frame.noised_counts(counts, sigma))
        # A name that only this table holds has no count in the other: that is what δ is for.
        self.loss += np.sum((counts[: len(true)] - true) ** 2) / sigma**2
        return np.r_[noisy, np.zeros(len(counts) - len(true))]

    def median(self, values, budget):
        self.loss += budget
        return self._step(None, lambda: frame.noisy_median(values, budget))[1]

    def fit(self, values, sides, budget):
        self.at, self.loss = 0, 0.0
        return scorecard.fit(values, TEXT, sides, budget, 3000)


@pytest.mark.parametrize("chosen", ["true", "all one side", "one person"])
def test_whatever_the_sides_one_person_spends_no_more_than_the_budget(monkeypatch, chosen):
    values, sides, _ = table(3000)
    if chosen != "true":
        sides[1:] = 1 if chosen == "all one side" else UNKNOWN
    values[0], sides[0] = [1990, 0, 0, 0.01, 0.01, 0.01], 0
    replay, losses = Replay(monkeypatch), []
    card = replay.fit(values, sides, 0.5)
    neighbours = [(values[1:], sides[1:])]
    for row in ([1e300] * 2 + [1] + [1e300] * 3, [np.nan] * 6, [2015, 3, 3, 9, 9, 9], values[5]):
        neighbours.append((np.vstack([row, values[1:]]), np.r_[1, sides[1:]].astype(np.uint8)))
        neighbours.append((np.vstack([row, values]), np.r_[0, sides].astype(np.uint8)))
    for neighbour in neighbours:
        other = replay.fit(*neighbour, 0.5)
        losses.append(replay.loss / 0.5)
        assert other.text == card.text
        for name in ("cuts", "points", "edges", "centres", "shares"):
            assert np.array_equal(getattr(other, name), getattr(card, name))
    assert 0.8 < max(losses) <= 1 + 1e-9


def test_the_moments_move_by_no_more_than_their_noise_allows_however_long_a_row_is(monkeypatch):
    seen = []
    monkeypatch.setattr(
        scorecard, "noised_counts", lambda sums, sigma: seen.append(sums / sigma) or sums
    )
    points = 50 * np.array([[1.0, (-1) ** at] for at in range(100)])
    for place in (0, 1):
        scorecard._noised_moments(points, np.full((1, 100), place), 1)
    assert 0.85 < np.linalg.norm(seen[0] - seen[1]) <= 1


def test_a_category_that_few_hold_is_not_named():
    values, sides, _ = table(3000)
    values[:3, 2] = 3
    assert sorted(scorecard.fit(values, TEXT, sides, 0.5, 3000).text[2]) == ["a", "b", "c"]


def test_a_score_follows_the_true_odds_at_the_budget_of_a_real_listing():
    values, sides, odds = table(20_000)
    card = scorecard.fit(values, TEXT, sides, mechanisms.budget(0.41), 20_000)
    values, _, odds = table(20_000, seed=1)
    cells = card.assign(values, TEXT)
    assert np.corrcoef(card.centres[0, cells], odds)[0, 1] > 0.85
    assert (
        np.abs(np.bincount(cells // 4) / len(cells) - card.shares.reshape(4, 4).sum(1)).max() < 0.15
    )


def test_a_weak_column_keeps_its_part_beside_a_strong_one_and_its_copies():
    rng = np.random.default_rng(0)
    strong, weak = rng.integers(2, size=(2, 40_000))
    sides = (1.2 * strong + 0.6 * weak + rng.logistic(size=40_000) > 0.9).astype(np.uint8)

    def ratio(copies):
        values = np.column_stack([weak, *[strong] * copies])
        card = scorecard.fit(values, dict.fromkeys(range(1 + copies), "ny"), sides, 1, 40_000)
        alone, *others = np.ptp(card.points[:, :2], axis=1)
        return alone / sum(others)

    assert ratio(1) == pytest.approx(0.5, abs=0.15)
    assert ratio(6) > 0.11  # equal weights give 0.07


def test_sparse_bins_follow_their_neighbours_and_junk_gets_few_points():
    outcome, sizes = np.array([-1.0, 1, 0]), np.r_[np.full(7, 500), 0, np.full(7, 500), 0]

    def shape(chances):
        counts = np.column_stack([1 - chances, chances, 0 * chances]) * sizes[:, None]
        return scorecard._shape(counts, outcome, 1, 100, is_ordered=True)[0]

    rising = shape(np.linspace(0.1, 0.6, 16) ** 2)
    assert rising[6] < rising[7] < rising[8]
    junk = 0.5 + 0.025 * np.random.default_rng(0).normal(size=16)
    assert shape(junk).std() < 0.45 * np.std(2 * junk)


def test_a_tail_of_scores_gets_cells_of_its_own_and_noise_gets_none():
    scores = np.random.default_rng(0).exponential(size=4000) - 1
    found = [scorecard._cells(scores, 2 / 15**2, 4000) for _ in range(200)]
    assert np.median([shares[12:].sum() for _, _, shares in found]) < 0.2
    assert np.median([shares @ (centres[0] < -1.2) for _, centres, shares in found]) < 0.011


def test_each_bin_is_named_by_the_values_that_it_holds():
    values, sides, _ = table(20_000)
    card = scorecard.fit(values, TEXT, sides, 0.5, 20_000)
    counts, years = card.bins(1), card.bins(0)
    for value, name in enumerate(["= 0", "(0.5, 1]", "(1, 2]"]):
        row = np.array([[np.nan, value, 0, 1, 1, 1]])
        assert (
            card.points[1, scorecard._binned(row, TEXT, card.cuts, card.text)[0, 1]] == counts[name]
        )
    assert len(years) == np.isfinite(card.cuts[0]).sum() + 2


@pytest.mark.parametrize("cell", [np.nan, 0, 1e308, -1e-300])
def test_a_fit_cannot_fail(cell):
    values = np.full((200, 6), cell, float)
    values[:, 2] = np.nan
    card = scorecard.fit(values, TEXT, np.full(200, UNKNOWN, np.uint8), 1e-3, 500)
    assert np.isfinite(card.points).all()
    assert (card.shares > 0).all()
    assert len(set(card.assign(values, TEXT))) == 1


@pytest.mark.parametrize(
    ("column", "names", "upper"),
    [
        (np.arange(4000.0), None, 0.5),
        (np.repeat([0.0, 7], [3200, 800]), None, 0.2),
        (np.repeat([0.0, 1], [800, 3200]), None, 0.8),
        (np.repeat([0.0, 1, 2], [1000, 2400, 600]), "abc", 0.4),
    ],
)
def test_an_outcome_is_split_as_evenly_as_its_ties_allow(column, names, upper):
    sides, _ = scorecard.sides_of(np.r_[np.nan, column], names, 0.01)
    assert sides[0] == UNKNOWN
    assert sides[1:].mean() == pytest.approx(upper, abs=0.08)
