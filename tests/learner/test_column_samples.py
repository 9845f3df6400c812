"""Three verdicts, and the samples that settle an open one."""

import numpy as np
import pytest

from peer.home.holdings import Delivery, Holding
from peer.ladder import LN10, LN60
from peer.protocol.scopes import Spans
from peer.testbed import liars
from tests.column_market import HOUR, START, listing, measure, series, stock, task, wander

ROWS = 12_000
RNG = np.random.default_rng(0)
X, OTHER, NOISE = (wander(RNG, ROWS) for _ in range(3))


def deliver(seller, spans, rung=LN60):
    rows = np.flatnonzero(spans.hold(seller.keys))
    return Delivery(listing(seller), rung, list(seller.chunks(rung, rows)), spans)


def explore(buyer, seller, found, rung=LN60):
    """The last measurement, and the deliveries that led to it."""
    held = []
    while found.verdict == "cannot tell":
        sample = buyer.next_sample(found, Holding("", held) if held else None)
        if not sample or not sample.gain(rung):
            break
        held.append(deliver(seller, sample.spans, rung))
        assert len(held) <= 4
        found = buyer.review(found, Holding("", list(held)))
    return found, held


@pytest.fixture(scope="module")
def buyer(tmp_path_factory):
    return task(tmp_path_factory.mktemp("own"), series(X**2 + 0.5 * NOISE), model="linear")


def test_a_curve_that_a_preview_cannot_show_is_found_by_a_sample(buyer):
    seller = stock(series(X))
    shown = buyer.measure(seller.describe(), None)
    assert (shown.verdict, shown.note) == ("cannot tell", "it shows no preview")
    sample = buyer.next_sample(shown, None)
    assert sample.gain(LN60) > 5 * sample.gain(LN10) > 0
    assert sample.spans == buyer.next_sample(shown, None).spans
    assert sample.spans.hold(buyer.problem.training).mean() == pytest.approx(0.25, abs=0.01)
    assert not sample.spans.hold(buyer.problem.held_out).any()
    found, held = explore(buyer, seller, shown)
    assert found.verdict == "useful"
    assert not any(check.verdict == "failed" for check in buyer.inspect(shown, held[0]))
    gain = buyer.appraise([found]).gain
    assert gain({0: LN60}) > 0.2 > 0.1 > gain({0: LN10})
    assert buyer.review(None, Holding("", held)).verdict == "useful"


def test_junk_is_given_up_only_once_finer_levels_were_seen(buyer):
    verdicts = []
    for shift in range(1_000, 6_000, 1_000):
        seller = stock(series(np.roll(OTHER, shift)))
        shown = measure(buyer, seller)
        verdicts.append([explore(buyer, seller, shown, rung)[0].verdict for rung in (LN10, LN60)])
    assert verdicts.count(["cannot tell", "useless"]) >= 3


def test_a_sample_is_worth_more_after_a_near_miss(tmp_path):
    noise = np.random.default_rng(0).normal(size=(41, 3_000))
    buyer = task(tmp_path, series(noise[0]), model="linear")
    shown = [measure(buyer, stock(series(0.15 * noise[0] + each))) for each in noise[1:]]
    untold = [each for each in shown if each.verdict == "cannot tell"]
    far, *_, near = sorted(untold, key=lambda each: each.measures["dummies_beaten"])
    assert buyer.next_sample(near, None).gain(LN60) > 3 * buyer.next_sample(far, None).gain(LN60)


def test_unrelated_walks_are_not_useful(tmp_path):
    rng, useful = np.random.default_rng(1), 0
    for _ in range(4):
        buyer = task(tmp_path, series(rng.normal(size=3_000).cumsum()), model="linear")
        sellers = (stock(series(rng.normal(size=3_000).cumsum()), preview=8) for _ in range(5))
        useful += sum(measure(buyer, seller).verdict == "useful" for seller in sellers)
    assert useful <= 2


def test_one_good_lag_is_found_among_256(tmp_path):
    white, noise = np.random.default_rng(2).normal(size=(2, 8_000))
    own = series(np.roll(white, 100) + noise)
    found = measure(
        task(tmp_path, own, lags=list(range(256)), model="linear"), stock(series(white))
    )
    assert found.verdict == "useful"
    assert 0.1 < found.score < 0.35


def test_a_stray_old_row_changes_no_gain(tmp_path):
    buyer, data = task(tmp_path, series(X + NOISE), model="linear"), series(X)
    data.times[0] = 0
    assert measure(buyer, stock(data)).score > 0.12


def test_a_series_stamped_early_shows_in_its_gain_a_step_later(tmp_path):
    white = np.random.default_rng(3).normal(size=ROWS)
    found = measure(task(tmp_path, series(white + 0.3 * X), model="linear"), stock(series(white)))
    assert found.measures["gain_on_time"] > 0.25 > 0.03 > found.measures["gain_one_step_late"]


def test_a_switch_is_caught_on_a_quarter_of_the_rows(tmp_path):
    buyer, seller = task(tmp_path, series(X + 0.5 * NOISE), model="linear"), stock(series(X))
    starts = START + HOUR * np.arange(0, ROWS, 750)
    quarter = Spans.of((start, start + 187 * HOUR) for start in starts)
    found = measure(buyer, seller)
    for rung in (1.5, LN60):
        verdicts = [
            buyer.inspect(found, deliver(each, quarter, rung))[-1].verdict
            for each in (seller, liars.stock("switch", seller))
        ]
        assert verdicts == ["passed", "failed"]
