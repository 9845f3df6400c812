"""Checking deliveries of columns."""

import numpy as np
import pytest

from peer.kinds.columns import audit
from peer.kinds.columns.stock import ColumnStock
from peer.ladder import LADDER, LN10, LN60
from peer.protocol.scopes import Spans
from peer.testbed import liars
from tests.column_market import HOUR, START, inspect, series, stock, task, wander

ROWS = 30_000
RNG = np.random.default_rng(0)
# Heavy tails, and a link that comes and goes.
DRIVER = np.exp(0.7 * wander(RNG, ROWS)) * (1.5 + np.sin(np.arange(ROWS) / 700))
RUNGS = (1.0, LN10, LN60, 8.0)


@pytest.fixture(scope="module")
def buyer(tmp_path_factory):
    target = DRIVER + 0.5 * RNG.normal(size=ROWS)
    return task(tmp_path_factory.mktemp("own"), series(target), own_lags=[1])


@pytest.fixture(scope="module")
def seller():
    return stock(series(np.where(np.arange(ROWS) % 97 < 3, np.nan, DRIVER)))


def altered(seller, **arrays):
    return ColumnStock([{**seller.blocks[0], **arrays}], seller.preview_rung)


@pytest.mark.parametrize("rung", RUNGS)
def test_an_honest_seller_passes_and_a_switch_fails(buyer, seller, rung):
    assert set(inspect(buyer, seller, rung)[1].values()) == {"passed"}
    verdicts = inspect(buyer, liars.stock("switch", seller), rung)[1]
    assert list(verdicts.values()) == ["passed", "passed", "failed"]


def test_a_few_preview_runs_that_happen_to_be_alike_accuse_nobody():
    shown, sizes = np.arange(40) % 8 == 0, np.ones(40)
    sums = np.random.default_rng(0).normal(1, 1, (3_000, 40))
    worst = max(audit._contrast(shown, each, sizes, 1).shortfall for each in sums)
    assert worst < 0.85


def test_a_withdrawal_is_no_lie(buyer, seller):
    partial = ColumnStock(seller.blocks, LN10, Spans((START + 999 * HOUR, START + 3_000 * HOUR)))
    assert set(inspect(buyer, partial, LN60)[1].values()) == {"passed"}


def test_an_emptied_delivery_fails(buyer, seller):
    emptied = ColumnStock(seller.blocks, LN10, Spans((START + 50 * HOUR, START + 51 * HOUR)))
    assert inspect(buyer, seller, LN60, emptied)[1] == {"delivered rows": "failed"}


@pytest.mark.parametrize(("agreed", "sent"), [(1.5, 1.0), (LN10, 1.5), (LN60, 3.0), (LN60, LN10)])
def test_a_noisier_rung_fails(buyer, seller, agreed, sent):
    codes = seller.blocks[0]["codes"].copy()
    noisier = codes[LADDER.index(sent)]
    codes[LADDER.index(agreed)] = np.where(
        noisier == 255, 255, noisier * (2 if sent == LN10 else 1)
    )
    verdicts = inspect(buyer, seller, agreed, altered(seller, codes=codes))[1]
    assert verdicts["delivered cells"] == "failed"


def test_another_draw_fails(buyer, seller):
    again = stock(series(np.where(np.arange(ROWS) % 97 < 3, np.nan, DRIVER)))
    assert inspect(buyer, seller, LN10, again)[1]["delivered cells"] == "failed"


def test_a_check_that_cannot_tell_says_so(buyer):
    junk = stock(series(np.random.default_rng(1).normal(size=ROWS)))
    assert inspect(buyer, junk, LN60)[1]["delivered signal"] == "no power"
    assert inspect(buyer, stock(series(DRIVER[:200])), LN60)[1]["delivered signal"] == "no power"
