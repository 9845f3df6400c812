"""A bought column that takes a value which its history never had."""

import numpy as np
import pytest

from peer.data.export import write_table
from peer.kinds.columns.codes import Codebook
from peer.kinds.columns.held import Onsets
from tests.live.test_market import Live, at
from tests.support import HOURS, TIMES

KEEP = 0.93


def flag_book(rare):
    shares = np.full(16, rare / 12)
    shares[4:8] = (1 - rare) / 4
    return Codebook(np.repeat([-1.0, 0, 0.5, 1], 4)[None], shares[None], 4, KEEP)


def noised(levels):
    rng = np.random.default_rng(0)
    codes = np.where(rng.random(len(levels)) < KEEP, levels, rng.integers(0, 4, len(levels)))
    return codes.astype(np.uint8)[:, None]


def test_noise_alone_starts_no_run():
    told, read = Onsets(flag_book(1e-3)).values(noised(np.full(10_000, 1)))
    assert np.abs(told).max() < 0.05
    assert np.array_equal(told, read)


@pytest.mark.parametrize("pieces", [1, 40])
def test_a_run_reads_as_its_level_from_its_fourth_row_to_its_last(pieces):
    codes = np.repeat(np.array([1, 3, 255, 3, 1], np.uint8), [5, 10, 1, 10, 14])[:, None]
    onsets = Onsets(flag_book(1e-3))
    told = np.vstack([onsets.values(part)[0] for part in np.split(codes, pieces)])[:, 0]
    expected = np.repeat([0, 1, np.nan, 1, 0], [8, 7, 1, 10, 14])
    assert told == pytest.approx(expected, abs=0.05, nan_ok=True)


def test_levels_that_the_history_had_decode_as_a_purchase_does():
    book, codes = flag_book(0.3), noised(np.full(50, 3))
    for values in Onsets(book).values(codes):
        assert np.array_equal(values, book.mean + book.deviation * book.decode(codes))


@pytest.mark.slow
def test_a_flag_that_is_first_set_live_is_told_and_wrecks_no_forecast(market):
    game = Live(market, period=30, task={"must_buy": ["a"], "epsilon": 8})
    write_table({"time": TIMES, "x": np.arange(HOURS) == 7}, market.folder / "flag.csv")
    game.add("a", 0, data=market.folder / "flag.csv", epsilon=8)
    game.learner.buy(value=10_000, budget=500)
    game.start()
    made = []
    for tick in range(1, 46):
        game.owners["a"][0].append("x", at(tick), [float(tick > 10)])
        made.append(game.observe(tick).latest)
    told = np.array([tick.values[-1].value for tick in made])
    assert np.median(told[:10]) == pytest.approx(0, abs=0.1)
    assert np.median(told[14:30]) == pytest.approx(1, abs=0.3)
    assert max(abs(tick.forecasts[0].value - tick.forecasts[0].alone) for tick in made) < 4
    assert game.running.forecaster.models.rows[next(iter(game.running.receivers))] > HOURS
