import copy
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from peer.kinds.columns.model import plan_lags
from peer.live.market.store import Store
from peer.valuation.columns import online, ridge
from peer.valuation.columns.design import Design
from tests.column_market import HOUR, series, wander
from tests.live.offline import Offline

LAGS = {"own_lags": [1, 2], "lags": [1, 2]}


def world(rows=1400, noise=None, seed=0):
    """A target that follows two sellers' series by one step."""
    rng = np.random.default_rng(seed)
    a, b = wander(rng, rows), wander(rng, rows)
    noise = 0.3 * rng.normal(size=rows) if noise is None else noise
    return series(np.roll(a + b, 1) + noise), {"a": series(a), "b": series(b)}


def design_of(market, horizon=0):
    own = market.plan.own
    lags = plan_lags(market.settings)[horizon]
    return Design(market.own, lags, np.array(own.centre), np.array(own.scale))


def test_with_no_forgetting_the_live_model_is_the_batch_model_of_all_rows():
    market = Offline(*world(), 1000, live={"forgetting": 1}, **LAGS)
    market.run(range(1000, 1400))
    batch = ridge.gram(design_of(market), market.own.times[2:], list(market.bought.values()))
    system = online.penalised(market.now.models[0].gram, 3)
    inputs = np.delete(np.arange(8), 3)
    penalty = (system - market.now.models[0].gram).diagonal()[inputs]
    assert online.fit(system, 3, inputs)[0] == pytest.approx(ridge.solve(batch, penalty), abs=1e-7)


@pytest.mark.parametrize(("step", "delay"), [(HOUR, 0), (HOUR, 1), (HOUR // 4, 0), (3 * HOUR, 0)])
def test_a_tick_reads_the_inputs_that_a_purchase_trains_on(step, delay):
    rng = np.random.default_rng(1)
    own, sold = series(rng.normal(size=(700, 3))), series(rng.normal(size=(3000, 2)), step)
    task = {"features": ["f"], "baseline": "b", "horizons": [1, 6], "own_lags": [1, 24]}
    market = Offline(own, {"s": sold}, 600, delay=delay, lags=[1, 2, 30], **task)
    for row in range(600, 680):
        time, values, bought = market.arrivals(row)
        for ahead in range(row + 1, row + 7):
            market.forecaster.observe(own.times[ahead], [np.nan, np.nan, own.values[ahead, 2]])
        market.tick(time, values, bought)
    market.forecaster.forecast(time, {"s"})
    for horizon, model in enumerate(market.now.models):
        made = model.pending[-1]
        expected = design_of(market, horizon).inputs(np.array([made.time]), [market.bought["s"]])
        assert made.time == time + (1, 6)[horizon] * HOUR
        assert [1, *made.own, *made.bought["s"]] == pytest.approx(expected[0])


def test_no_forecast_depends_on_anything_later():
    market = Offline(*world(), 1000, horizons=[1, 3], **LAGS)
    other = copy.deepcopy(market)
    for signal in (other.own, *other.bought.values()):
        signal.values[1050:] += 1
    for twin in (market, other):  # sellers that are ahead, even if the learner were to keep it all
        for key, signal in twin.bought.items():
            for row in range(1000, 1060):
                twin.forecaster.receive(key, int(signal.times[row]), signal.values[row].tolist())
    ours, theirs = market.run(range(1000, 1051)), other.run(range(1000, 1051))
    assert ours[:-1] == theirs[:-1]
    assert ours[-1] != theirs[-1]


def test_without_a_seller_the_forecast_is_that_of_the_model_without_it():
    own, sellers = world()
    both = Offline(own, sellers, 1000, **LAGS)
    one = copy.deepcopy(both)
    del one.now.contracts["b"]
    one.forecaster.focus()
    for row in range(1000, 1100):
        time, values, bought = both.arrivals(row)
        ours, theirs = (m.tick(time, values, bought[:1])[0] for m in (both, one))
        assert (ours.value, ours.sellers) == (pytest.approx(theirs.value), ["a"])


def test_shapley_values_sum_to_the_error_removed_and_junk_gets_none():
    own, sellers = world()
    junk = series(np.random.default_rng(9).normal(size=1400))
    market = Offline(own, sellers | {"junk": junk}, 1000, **LAGS)
    market.run(range(1000, 1400))
    tally, values = market.now.tally, [c.shapley for c in market.now.contracts.values()]
    assert sum(values) == pytest.approx(tally.alone - tally.market)
    assert min(values[:2]) > 5 * abs(values[2])


@pytest.mark.parametrize("coverage", [0.9, 0.6])
def test_intervals_cover_as_stated_when_errors_are_wild_and_their_size_changes(coverage):
    noise = np.random.default_rng(2).standard_t(2.5, 3000) * np.repeat([0.1, 1.5, 0.3], 1000)
    own, sellers = world(3000, noise)
    market = Offline(own, sellers, 1000, live={"coverage": coverage}, **LAGS)
    made = [forecasts[0] for forecasts in market.run(range(1000, 2999))]
    held = [f.low <= y <= f.high for f, y in zip(made, own.values[1001:, 0], strict=True)]
    assert np.mean(held) == pytest.approx(coverage, abs=0.02)


def test_the_state_does_not_grow_and_survives_storing(tmp_path):
    own, sellers = world()
    values = own.values.copy()
    values[1000::3] = np.nan  # forecasts that are never scored
    market = Offline(replace(own, values=values), sellers, 1000, **LAGS)

    def size():
        now = market.now
        tracks = [*now.own, *(track for some in now.bought.values() for track in some)]
        return sum(len(track.times) for track in tracks) + len(now.models[0].pending)

    market.run(range(1000, 1201))
    early = size()
    market.run(range(1201, 1390))
    assert size() == early
    twin = copy.deepcopy(market)
    with closing(Store(tmp_path)) as store:
        store.save(market.now, plan=market.plan)
        twin.forecaster.plan, twin.forecaster.now = store.load()
    assert twin.run(range(1390, 1400)) == market.run(range(1390, 1400))
