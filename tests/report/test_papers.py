"""The market paper's scripts, on their smallest cases, against closed forms."""

import numpy as np
import pytest

from peer.ladder import LN10
from scripts.papers import market_games, market_online
from scripts.papers.common import repeatable
from scripts.papers.market_model import COEFFICIENTS, HISTORY, INTERCEPT, sample


def test_the_replay_finds_the_model_and_pays_a_leaver_nothing(monkeypatch):
    monkeypatch.setattr(market_online, "TICKS", 500)
    x, y = sample(np.random.default_rng(0), HISTORY + 500)
    x[HISTORY + 250 :, 3] = np.nan
    played = market_online.replay(x[:, 0], y, x[:, 1:])
    assert played.coefficients[200] == pytest.approx([INTERCEPT, *COEFFICIENTS], abs=0.04)
    assert played.shapley.sum(axis=1) == pytest.approx(played.alone - played.market)
    before, after = market_online.settled_shares(played, ~np.isnan(x[HISTORY:, 1:]), 100)
    assert before[2] > 0 == after[2]


def test_a_seeded_market_repeats_itself():
    def play():
        with repeatable():
            return next(market_games.markets(np.random.default_rng(0), 1)).utilities(LN10)

    first = play()
    assert first == play()
    assert first["Case I"]["Sellers"] == 3
