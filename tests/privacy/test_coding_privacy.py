"""Each coding's privacy where it is spent: through `publish` and the live feed.

The allowances are worked out here from the protocol's text.
"""

import math
from fractions import Fraction

import numpy as np
import opendp.prelude as dp
import pytest

from peer.base import limits
from peer.kinds.columns.codes import SCHEMES
from peer.kinds.columns.coding import Coding
from peer.ladder import LADDER, LN60
from peer.live.feed import Feed
from peer.privacy import categories, cells, drift, levels, mechanisms
from peer.seller.shelf import Shelf
from tests.column_market import HOUR, START, draft, series
from tests.support import all_cells

SHORT_HISTORY, ROWS = 1_100, 12_000
RNG = np.random.default_rng(0)
every_coding = pytest.mark.parametrize("name", SCHEMES)


def stated(name, rows, columns):
    """The cost of the levels, and each rung's count of levels and keep."""
    if "cell" in name:
        cost, draws = min(0.45, max(0.1, 40 / math.sqrt(rows))), 1
    else:
        m, draws = rows / columns, columns
        cost = min(0.45, max(250 / m, min(0.1, 8 / math.sqrt(m))))
    keep, channels = 1, {}
    for rung in reversed(LADDER):
        b = (rung - cost) / draws
        at, limits = (rung, (1.5, 3, LN60)) if "cell" in name else (b, (2.5, 4.5, 6))
        k = 2 * 2 ** sum(at > limit for limit in limits)
        keep = min(keep, math.expm1(b) / (math.expm1(b) + k))
        channels[rung] = k, keep
    return cost, channels


class Farm:
    """A seller whose listing has a given coding, and two columns of given records."""

    def __init__(self, market, monkeypatch, name):
        self.peer, self.scheme = market.peer("farm"), SCHEMES[name]
        self.file, self.values = market.folder / "x.csv", np.zeros((1, 2))[: self.scheme.changes]
        monkeypatch.setattr("peer.kinds.columns.draft.newest", lambda **_: self.scheme)

    def _grow(self, records):
        added = self.values[-1] + records.cumsum(axis=0) if self.scheme.changes else records
        self.values = np.vstack([self.values, added])
        return START + HOUR * np.arange(len(self.values))

    def publish(self, records):
        stamps = self._grow(records).astype("M8[us]").astype("M8[m]")
        lines = (f"{t},{a},{b}\n" for t, (a, b) in zip(stamps, self.values.tolist(), strict=True))
        self.file.write_text("time,a,b\n" + "".join(lines))
        self.peer.publish(data=self.file, columns=["a", "b"], epsilon=8, live=True)
        self.feed = Feed(self.peer.home, Shelf(self.peer.home))

    def append(self, records):
        rows = slice(-len(records) - 1, None)  # the row before is needed for a change
        assert self.feed.append("x", (self._grow(records)[rows], self.values[rows])) == len(records)

    @property
    def stock(self):
        return Shelf(self.peer.home).items()["x"].stock


@pytest.fixture
def spent(monkeypatch):
    """Every noisy step: its true figures, their sensitivity, its ε and its result."""
    steps = []

    def spy(real):
        def step(figures, sensitivity, *rest):
            result = real(figures, sensitivity, *rest)
            steps.append((figures, sensitivity, rest[-1], result))
            return result

        return step

    for module in (levels, cells, categories, drift):
        monkeypatch.setattr(module, "noisy_counts", spy(mechanisms.noisy_counts))
    monkeypatch.setattr(levels, "noisy_max", spy(mechanisms.noisy_max))
    return steps


@every_coding
@pytest.mark.parametrize(("rows", "columns"), [(200, 2), (17_000, 4), (20_000_000, 16)])
def test_each_coding_is_within_epsilon_with_its_levels_counted(name, rows, columns):
    dp.enable_features("contrib")
    noise = SCHEMES[name].noise(rows, columns)
    cost, channels = stated(name, rows, columns)
    table = np.eye(16, dtype=int).astype(object)
    for rung, channel in noise.channels.items():
        copy, k, above = Fraction(channel.threshold, 2**28), channel.levels, table.shape[1]
        step = [
            [copy * (i * k // above == j) + (1 - copy) / k for j in range(k)] for i in range(above)
        ]
        table = table @ np.array(step)
        exact = math.log(max(table.max(axis=0) / table.min(axis=0)))
        oracle = dp.m.make_randomized_response(list(range(k)), channel.truthful).map(1)
        draws = 1 if "cell" in name else columns
        assert cost + draws * exact <= rung
        assert noise.privacy(rung) == pytest.approx(cost + draws * oracle)
        assert (k, float(channel.keep)) == pytest.approx(channels[rung], abs=1e-6)


@every_coding
@pytest.mark.parametrize("arrival", ["first", "later", "live"])
def test_every_row_of_each_coding_gets_the_stated_channel(market, monkeypatch, name, arrival):
    farm, alike = Farm(market, monkeypatch, name), np.full((ROWS, 2), 64.0)
    farm.publish(alike if arrival == "first" else RNG.normal(size=(SHORT_HISTORY, 2)).round(3))
    history_rows = len(farm.values)
    if arrival != "first":
        farm.values = farm.values.round()  # so that equal changes are exactly so
        (farm.publish if arrival == "later" else farm.append)(alike)
    stock = farm.stock
    assert stock.description.scheme.name == name
    for rung, (k, keep) in stated(name, history_rows, 2)[1].items():
        assert Coding.load(stock.blocks).noise.privacy(rung) <= rung
        codes = all_cells(stock, rung).codes[1 - ROWS :]
        sets, own = np.divmod(codes, 16)
        # The rows are alike, so the commonest code of each set of levels is the true one.
        for column, groups in zip(own.T, sets.T, strict=True):
            true = sum(np.bincount(column[groups == group]).max() for group in set(groups.tolist()))
            assert column.max() < k
            assert true / ROWS == pytest.approx(keep + (1 - keep) / k, abs=4 / math.sqrt(ROWS))
        assert np.array_equal(*codes.T) == ("cell" in name)


@every_coding
def test_a_row_pays_for_levels_once_and_no_more_than_its_share(market, monkeypatch, spent, name):
    farm = Farm(market, monkeypatch, name)
    farm.publish(RNG.normal(size=(SHORT_HISTORY, 2)))
    cost = stated(name, len(farm.values), 2)[0]
    assert sum(step[2] for step in spent) == pytest.approx(cost)

    window, watched, real = Coding.load(farm.stock.blocks).window, [], Coding._watched

    def watch(coding, rows):
        spent.clear()
        found = real(coding, rows)
        assert sum(step[2] for step in spent) <= cost * (1 + 1e-12)
        watched.extend(rows[:, 0].tolist())
        return found

    monkeypatch.setattr(Coding, "_watched", watch)
    arrivals = ("append", "publish", "publish", "append", "append", "publish", *["append"] * 4)
    for turn, arrive in enumerate(arrivals):
        getattr(farm, arrive)(40 * turn + RNG.normal(size=(window * 2 // 3, 2)))
    for turn, arrive in enumerate((farm.publish, farm.append)):  # batches of several windows
        arrive(-400 * turn + RNG.normal(size=(min(6 * window, limits.MAX_ROWS_AT_ONCE - 1), 2)))
    assert len(set(watched)) == len(watched)
    assert len(watched) >= 10 * window if farm.scheme.drifts else not watched
    assert bool(farm.stock.description.later) == farm.scheme.drifts


def mixed(rows):
    values = RNG.normal(size=(rows, 4))
    values[:, 1], values[:, 3] = RNG.integers(3, size=rows), np.maximum(values[:, 3], 1.2)
    values[RNG.random(values.shape) < 0.05] = np.nan
    return values


@pytest.mark.parametrize("is_public", [False, True])
@pytest.mark.parametrize("other", [[9e9, 2, -9e9, 7], [-3, 0, 3, 1.2], [np.nan] * 4, None])
def test_one_row_moves_each_reading_by_no_more_than_its_sensitivity(
    monkeypatch, spent, other, is_public
):
    """A neighbouring table is given the same noisy results, and so takes the same steps."""
    monkeypatch.setattr(levels, "random_words", np.arange)
    values, text = np.vstack([mixed(9_000), [3, 1, -3, 2]]), {1: "abc"}
    cells.find_cells(values, text, 0.4, 9_000, is_public=is_public)
    assert sum(step[2] for step in spent) == pytest.approx(0.4)

    def replay(norm):
        def step(figures, sensitivity, *rest):
            before, *same, result = spent.pop(0)
            assert [sensitivity, rest[-1]] == same
            assert norm(np.abs(figures - before)) <= sensitivity
            return result

        return step

    for module in (levels, cells, categories):
        monkeypatch.setattr(module, "noisy_counts", replay(np.sum))
    monkeypatch.setattr(levels, "noisy_max", replay(np.max))
    neighbour = np.vstack([values[:-1], *([other] if other else [])])
    cells.find_cells(neighbour, text, 0.4, 9_000, is_public=is_public)
    assert not spent


def test_a_count_has_the_noise_that_opendp_requires(monkeypatch):
    rates = []
    monkeypatch.setattr(
        mechanisms, "geometric", lambda n, rate: rates.append(rate) or np.zeros(n, int)
    )
    mechanisms.noisy_counts(np.arange(5), 6, 0.03)
    dp.enable_features("contrib")
    space = dp.vector_domain(dp.atom_domain(T=int)), dp.l1_distance(T=int)
    assert rates[0] == rates[1]
    assert dp.m.make_laplace(*space, scale=1 / rates[0]).map(6) == pytest.approx(0.03)


def test_the_test_for_drift_is_noisy_at_its_edge():
    bounds, values = np.array([[0.0, 1.0]]), np.zeros((1_000, 1))
    values[: round(1_000 * drift.allowed_share(bounds) + 8 / 0.05) - 20] = 2
    alarms = np.mean([drift.has_left(values, bounds, 0.05) for _ in range(1_500)])
    assert alarms == pytest.approx(math.exp(-1) / 2, abs=0.06)


def test_a_name_that_one_row_holds_passes_no_more_often_than_stated():
    names = [f"name {number}" for number in range(100_000)]
    passed = categories.select(np.arange(len(names), dtype=float), names, 0.5, 0.01, len(names))[0]
    assert 0.002 < len(passed) / len(names) < 0.01


def test_the_columns_of_text_share_one_small_chance(monkeypatch):
    chances, real = [], categories.threshold
    monkeypatch.setattr(categories, "threshold", lambda e, p: chances.append(p) or real(e, p))
    cells.find_cells(np.zeros((300, 2)), {0: "a", 1: "b"}, 0.4, 300)
    assert sum(chances) == pytest.approx(1e-8, abs=0)


def test_values_are_paired_at_random():
    """Or a row that is removed near the top would change every pair."""
    assert np.median(levels._gaps(np.arange(1_000.0))) > 100


def test_changes_hide_a_shift_of_the_whole_series(monkeypatch):
    monkeypatch.setattr("peer.kinds.columns.draft.newest", lambda **_: SCHEMES["level-changes/1"])
    walk = RNG.integers(-9, 10, 500).cumsum()
    coding = Coding.load([draft(series(walk)).draw()])
    before, after = (coding.records(series(walk + 1e6 * (np.arange(500) >= at))) for at in (0, 200))
    assert np.flatnonzero(before[1:] != after[1:]).tolist() == [199]
