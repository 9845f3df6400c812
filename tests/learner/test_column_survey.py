"""Measuring and appraising column listings."""

import numpy as np
import pytest

from peer.base.errors import InputError, ProtocolError
from peer.kinds.columns.stock import ColumnStock
from peer.ladder import LADDER, LN10, LN60
from peer.protocol.arrays import pack
from peer.v1 import market_pb2 as pb
from tests.column_market import (
    HOUR,
    START,
    holding,
    listing,
    measure,
    realised,
    series,
    stock,
    task,
    train,
    wander,
)

ROWS = 30_000
RNG = np.random.default_rng(0)
A, B, OTHER = (wander(RNG, ROWS, 0.5) for _ in range(3))
TARGET = A + 0.7 * B + 0.7 * RNG.normal(size=ROWS)


@pytest.fixture(scope="module")
def buyer(tmp_path_factory):
    return task(tmp_path_factory.mktemp("own"), series(TARGET), own_lags=[1], lags=[0, 1])


@pytest.fixture(scope="module")
def sellers():
    near = 0.9 * A + np.sqrt(0.19) * OTHER
    return {name: stock(series(x)) for name, x in {"a": A, "b": B, "near": near}.items()}


@pytest.mark.slow
def test_predicted_gains_are_those_of_the_purchase(buyer, sellers):
    appraisal = buyer.appraise([measure(buyer, seller) for seller in sellers.values()])
    for chosen in [(0,), (1,), (0, 1), (0, 2), (0, 1, 2)]:
        bought = dict(list(sellers.items())[place] for place in chosen)
        for rung in (1.0, LN60):
            gain = realised(train(buyer, bought, rung))
            assert appraisal.gain(dict.fromkeys(chosen, rung)) == pytest.approx(
                gain, abs=0.02 + 0.4 * gain
            )
    assert appraisal.gain(dict.fromkeys((), LN60)) == 0
    assert appraisal.gain(dict.fromkeys((0, 1), LN60)) > appraisal.gain(dict.fromkeys((0, 2), LN60))
    gains = [appraisal.gain(dict.fromkeys((0, 1, 2), rung)) for rung in LADDER]
    assert gains == sorted(gains)
    assert appraisal.similarity[0, 2] > 0.7
    assert abs(appraisal.similarity[0, 1]) < 0.3


def test_junk_is_not_useful_nor_accused_and_many_of_them_promise_nothing(buyer, sellers):
    block, rng = sellers["a"].blocks[0], np.random.default_rng(1)
    junk = [
        measure(buyer, ColumnStock([{**block, "codes": block["codes"][:, order]}], LN10))
        for order in (rng.permutation(ROWS) for _ in range(60))
    ]
    assert sum(found.verdict == "useful" for found in junk) <= 3
    assert not any(found.checks for found in junk)
    assert buyer.appraise(junk).gain(dict.fromkeys(tuple(range(60)), LN60)) < 0.05


def test_a_seasonal_neighbour_beats_its_dummies(tmp_path):
    day = np.sin(np.arange(6_000) * 2 * np.pi / 24)
    solar = task(tmp_path, series(day + 0.01 * A[:6_000]), lags=[0, 6], model="linear")
    assert measure(solar, stock(series(day + 0.01 * B[:6_000]))).verdict == "useful"


def test_a_distant_lag_is_found(tmp_path, sellers):
    late = task(tmp_path, series(np.roll(TARGET, 24)[:12_000]), lags=[0, 24, 168])
    found = measure(late, sellers["a"])
    assert found.verdict == "useful"
    assert 0.2 < late.appraise([found]).gain({0: LN60}) < 0.6


def test_many_lags_do_not_hide_the_gain(tmp_path, sellers):
    wide = task(tmp_path, series(TARGET[:12_000]), lags=list(range(40)))
    found = [measure(wide, sellers[name]) for name in "ab"]
    assert 0.4 < wide.appraise(found).gain(dict.fromkeys((0, 1), LN60)) < 0.8


def test_one_draw_is_one_seller_but_two_draws_are_two(buyer, sellers):
    block = sellers["a"].blocks[0]
    tweaked = block["codes"].copy()
    tweaked[:, ::40] ^= 1
    disguised = {**block, "codes": tweaked, "names": np.array(["q"])}
    disguised["shares"] = np.full((1, 16), 1 / 16)
    listed = [
        sellers["b"],
        sellers["a"],
        stock(series(A)),
        ColumnStock([block], LN10),
        ColumnStock([block], 0.5),
        ColumnStock([block], 8.0),
        ColumnStock([disguised], 3.0),
        stock(series(A), preview=8),
    ]
    appraisal = buyer.appraise([measure(buyer, seller) for seller in listed])
    assert appraisal.copy_of == {3: 1, 4: 1, 5: 1, 6: 1}


@pytest.mark.parametrize("kind", ["finer", "coarser", "offset"])
def test_another_step_is_valued_as_it_trains(buyer, kind):
    data = {
        "finer": series(np.repeat(A, 4), HOUR // 4, START - 3 * HOUR // 4),
        "coarser": series(A[::2], 2 * HOUR),
        "offset": series(A, start=START - HOUR // 3),
    }[kind]
    seller = stock(data)
    gain = realised(train(buyer, {"s": seller}, LN10))
    assert gain > 0.02
    predicted = buyer.appraise([measure(buyer, seller)]).gain({0: LN10})
    assert predicted == pytest.approx(gain, abs=0.03 + 0.3 * gain)


def test_values_stamped_later_are_not_used(tmp_path):
    white = np.random.default_rng(2).normal(size=5_000)
    model = train(task(tmp_path, series(white)), {"s": stock(series(white, start=START + 1))}, 8.0)
    assert realised(model) < 0.02


def test_no_times_in_common_names_both_ranges(buyer):
    reason = buyer.mismatch(listing(stock(series(A[:200], start=0))))
    assert "1970-01-01 00:00:00 to 1970-01-09" in reason
    assert "2015-08-19" in reason
    assert "held-out rows" in buyer.mismatch(listing(stock(series(A[:200]))))
    assert "holds rows" in buyer.mismatch(pb.Listing(row_listing={}))


def test_too_little_data_of_its_own_is_refused(tmp_path):
    with pytest.raises(InputError, match="rows to train on"):
        task(tmp_path, series(A[:20]))
    with pytest.raises(InputError, match="longer than"):
        task(tmp_path, series(A[:200]), own_lags=[10**15])


@pytest.mark.parametrize(
    "change",
    [
        {"step": -1},
        {"step": 2**62},
        {"first_time": -(2**63)},
        {"history_rows": 2**40},
        {"names": ["x"]},
        {"filled": [1]},
        {"centres": pack(-np.arange(16)[None], np.float64)},
        {"shares": pack(np.eye(16)[:1], np.float64)},
    ],
)
def test_a_malformed_listing_breaks_the_protocol(buyer, sellers, change):
    described = listing(sellers["a"])
    for field in change.keys() & {"centres", "shares"}:
        described.column_listing.ClearField(field)
    described.MergeFrom(pb.Listing(column_listing=change))
    with pytest.raises(ProtocolError):
        buyer.measure(described, sellers["a"].measure)


def test_a_preview_must_keep_to_its_runs_and_levels(buyer, sellers):
    shown = measure(buyer, sellers["a"]).cells
    for times, codes in [
        (shown.times + HOUR, shown.codes),
        (shown.times[::-1], shown.codes),
        (shown.times, shown.codes + 2),
        (shown.times[1:], shown.codes),
    ]:
        cells = {"times": pack(times, np.int64), "codes": pack(codes, np.uint8)}
        answer = pb.MeasurementResponse(columns={"cells": cells})
        with pytest.raises(ProtocolError):
            buyer.measure(listing(sellers["a"]), lambda _, answer=answer: answer)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(8))
def test_any_table_of_levels_gives_a_sound_gain(buyer, sellers, seed):
    rng = np.random.default_rng(seed)
    shares = rng.dirichlet(np.full(16, 0.05), 1) + 2e-9
    centres = np.sort(rng.standard_cauchy((1, 16)) ** 3) * [0, 1e-300, 1, 1e280][seed % 4]
    codes = sellers["a"].blocks[0]["codes"] * np.uint8(seed < 6)
    odd = {**sellers["a"].blocks[0], "shares": shares, "centres": centres, "codes": codes}
    found = [measure(buyer, s) for s in (ColumnStock([odd], 0.5 + seed % 2), sellers["b"])]
    assert np.isfinite([found[0].score, found[0].score_error]).all()
    assert all(
        0 <= buyer.appraise(found).gain(dict.fromkeys((0, 1), rung)) <= 1 for rung in (0.5, 8.0)
    )


def test_unrelated_sellers_whose_previews_seldom_meet_are_not_called_alike(tmp_path):
    rng, quarter = np.random.default_rng(0), HOUR // 4
    fine, coarse = rng.normal(size=6_000), rng.normal(size=1_500)
    buyer = task(tmp_path, series(fine + coarse.repeat(4), quarter))
    found = [measure(buyer, stock(data)) for data in (series(fine, quarter), series(coarse))]
    assert abs(buyer.appraise(found).similarity[0, 1]) < 0.45


def test_a_joint_code_is_worth_less_at_each_lower_rung(buyer):
    seller = stock(series(np.column_stack([A, B, OTHER, A * B])))
    gain = buyer.appraise([measure(buyer, seller)]).gain
    gains = [gain({0: rung}) for rung in (0.5, 1.0, 1.5, LN10)]
    assert gains == sorted(gains)
    assert gains[1] == pytest.approx(realised(train(buyer, {"s": seller}, 1.0)), abs=0.06)


def test_sellers_at_different_rungs_gain_what_lies_between_those_rungs(buyer):
    gain = buyer.appraise([measure(buyer, stock(series(x), preview=8)) for x in (A, B)]).gain
    low, high = gain({0: 1.0, 1: 1.0}), gain({0: 8.0, 1: 8.0})
    one, other = gain({0: 8.0, 1: 1.0}), gain({0: 1.0, 1: 8.0})
    assert low < other < one < high
    # The two series are unrelated, so their gains add up.
    assert one + other == pytest.approx(low + high, abs=0.03)


@pytest.mark.slow
def test_noisy_copies_of_what_is_held_in_the_clear_promise_nothing(tmp_path):
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(3, 4_000))
    buyer = task(tmp_path, series(factors.sum(axis=0) + 0.5 * rng.normal(size=4_000)))
    views = (factors[at % 3] + rng.uniform(0.3, 1) * rng.normal(size=4_000) for at in range(160))
    sellers = [stock(series(view), preview=8) for view in views]
    found = [measure(buyer, seller) for seller in sellers]
    found[:80] = [buyer.review(m, holding(s, 8)) for m, s in zip(found[:80], sellers, strict=False)]
    gain, held = buyer.appraise(found).gain, dict.fromkeys(range(80), 8.0)
    more = [gain(held | dict.fromkeys(range(80, 160), rung)) - gain(held) for rung in LADDER]
    assert max(more) <= more[-1] < 0.02
