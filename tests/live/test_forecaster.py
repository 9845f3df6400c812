import copy
from contextlib import closing
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest

from peer.kinds.columns.align import Signal
from peer.live.learning import AdaptiveForecaster
from peer.live.state import Pending, Progress, Tally, Usage
from peer.live.store import Store
from peer.models.objectives import Objective
from peer.models.shapley import coalitions
from tests.column_market import HOUR, series, wander
from tests.live.offline import Offline

LAGS = {"own_lags": [1, 2], "lags": [1, 2]}


def world(rows=1300, noise=None, seed=0, sellers="ab"):
    """A target that follows the sellers' series by one step."""
    rng = np.random.default_rng(seed)
    sold = {name: wander(rng, rows) for name in sellers}
    noise = 0.3 * rng.normal(size=rows) if noise is None else noise
    target = np.roll(sum(sold.values()), 1) + noise
    return series(target), {name: series(values) for name, values in sold.items()}


@pytest.mark.parametrize(
    ("step", "delay"), [(HOUR, 0), (HOUR, 1), (HOUR, -6), (HOUR // 4, 0), (3 * HOUR, 0)]
)
def test_a_tick_reads_from_its_last_rows_what_a_purchase_reads_from_all(step, delay):
    rng = np.random.default_rng(1)
    values = rng.normal(size=(400, 4))
    values[305:345, 0] = values[::7, 1] = np.nan
    own, sold = series(values), series(rng.normal(size=(1700, 2)), step)
    task = {"features": ["y", "z"], "known_ahead": ["z"], "baseline": "u", "horizons": [1, 6]}
    market = Offline(own, {"s": sold}, 300, delay=delay, own_lags=[1, 24], lags=[1, 2, 30], **task)
    whole = Signal(own.times, own.values, own.step)
    for row in range(300, 360):
        ahead = slice(row + 1, row + 7)
        market.forecaster.observe(own.times[ahead], own.values[ahead] * [np.nan, np.nan, 1, 1])
        market.run([row])
        for fitted, horizon in zip(market.models.horizons, market.progress.horizons, strict=True):
            made = horizon.pending[-1]
            x = fitted.forecaster.reader.read(whole, market.bought, np.array([made.time]))
            assert made.inputs == pytest.approx(fitted.standardised(x[0]), nan_ok=True)
    assert len(market.progress.own.times) < 50


def test_no_forecast_depends_on_anything_later():
    market = Offline(*world(), 1000, horizons=[1, 3], **LAGS)
    other = copy.deepcopy(market)
    for signal in (other.own, *other.bought.values()):
        signal.values[1020:] += 1
    for twin in (market, other):  # sellers that are ahead, even if the learner were to keep it all
        for key, signal in twin.bought.items():
            twin.forecaster.receive(key, signal.times[1000:1030], signal.values[1000:1030])
    ours, theirs = market.run(range(1000, 1021)), other.run(range(1000, 1021))
    assert ours[:-1] == theirs[:-1]
    assert ours[-1] != theirs[-1]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["linear", "trees"])
def test_an_outage_costs_only_the_seller_that_is_out(model):
    own, sellers = world()
    both = Offline(own, sellers, 1000, model=model, **LAGS)
    one = Offline(own, {"a": sellers["a"]}, 1000, model=model, **LAGS)
    assert both.run(range(1000, 1200), without="b")[-1][0].sellers == ["a"]
    one.run(range(1000, 1200))
    assert both.loss.market < min(1.25 * one.loss.market, 1.05 * both.loss.alone)
    (last,) = both.run(range(1200, 1203), without="ab")[-1]
    assert (last.value, last.sellers) == (last.alone, [])


@pytest.mark.slow
@pytest.mark.parametrize("task", [{}, {"model": "trees", "quantiles": [0.2, 0.8]}])
def test_shapley_values_sum_to_the_loss_removed_and_junk_gets_none(task):
    own, sellers = world(2300)
    junk = series(np.random.default_rng(9).normal(size=2300))
    market = Offline(own, sellers | {"junk": junk}, 2000, **LAGS, **task)
    market.run(range(2000, 2300))
    tally, values = (
        market.progress.tally,
        [usage.shapley for usage in market.progress.contracts.values()],
    )
    assert sum(values) == pytest.approx(tally.alone - tally.market)
    assert min(values[:2]) > 3 * abs(values[2])


def test_the_sampling_of_orders_adds_little_to_the_error_of_a_periods_values():
    sampled = Offline(*world(sellers="abcdef"), 1000, **LAGS)
    exact = copy.deepcopy(sampled)
    exact.forecaster.most_coalitions, sampled.forecaster._rng = 64, np.random.default_rng(0)
    found = []
    for market in (sampled, exact):
        market.run(range(1000, 1040))
        alone = market.progress.tally.alone
        found.append([usage.share(alone) for usage in market.progress.contracts.values()])
    (values, _), (truth, errors) = np.transpose(found, (0, 2, 1))
    assert (np.abs(values - truth) < errors / 2).all()


def test_the_values_are_of_the_forecast_that_was_made_when_a_row_is_far_out():
    market = Offline(*world(sellers="abcde"), 1000, **LAGS)
    market.run(range(1000, 1003))
    own, bought = market.arrivals(1003)
    bought["a"] = bought["a"][0], np.full_like(bought["a"][1], 300)
    market.tick(own, bought)
    made = market.progress.horizons[0].pending[-1]
    assert sum(made.shares[0]) == pytest.approx(made.outputs[1][0] - made.outputs[0][0])


def test_sampled_orders_sum_exactly_and_average_to_shapleys_values():
    rng, objective, players = np.random.default_rng(3), Objective("mae"), 5
    outcomes = rng.normal(size=2**players)
    losses, exact = np.abs(0.3 - outcomes), np.zeros(players)
    for order in permutations(range(players)):
        chain = np.r_[0, np.cumsum(1 << np.array(order))]
        exact[list(order)] -= np.diff(losses[chain]) / 120
    samples = []
    for _ in range(400):
        members, weights = coalitions(players, 16, rng)
        tried = outcomes[members @ (1 << np.arange(players)), None].tolist()
        pending = Pending(0, [], [], list("abcde"), weights.tolist(), tried)
        samples.append(list(pending.removed(objective, 0.3).values()))
    assert np.sum(samples, axis=1) == pytest.approx(losses[0] - losses[-1])
    assert (np.abs(np.mean(samples, axis=0) - exact) < 5 * np.std(samples, axis=0) / 20).all()


@pytest.mark.slow
def test_a_seller_of_the_time_of_day_earns_nothing():
    rng, hours = np.random.default_rng(4), np.arange(1300)
    sun = np.sin(hours * np.pi / 12).clip(0)
    own, sold = series(sun + 0.2 * rng.normal(size=1300)), series(sun + 0.01 * rng.random(1300))
    gains = {}
    for model in ("linear", "auto"):
        market = Offline(own, {"sun": sold}, 1000, model=model, lags=[0])
        for row in range(1000, 1300):
            market.run([row])
            market.forecaster.observe(*market.arrivals(row)[0])
        gains[model] = market.loss.gain
    assert gains["auto"] < 0.05 < 0.3 < gains["linear"]


def test_the_correction_follows_a_change_that_the_fitted_model_never_saw():
    own, sellers = world(1600, sellers="a")
    own.values[1000:] *= -1
    market = Offline(own, sellers, 1000, live={"forgetting": 0.99}, lags=[1])
    market.run(range(1000, 1400))
    market.progress.tally = Tally()
    market.run(range(1400, 1600))
    market.forecaster.mark_trace()
    # The fitted slope is 1. With a memory of 100 rows, the ridge holds the new one short of -1.
    assert market.loss.gain > 0.25
    assert -1.3 < market.progress.trace[-1].coefficients["a.x lag 1"] < -0.25


def test_a_forecast_goes_without_a_baseline_that_is_missing():
    own, sellers = world()
    values = np.column_stack(
        [own.values, own.values + 0.5 * wander(np.random.default_rng(5), 1300)]
    )
    market = Offline(series(values), sellers, 1000, baseline="y", **LAGS)
    market.run(range(1000, 1100))  # nothing is sent ahead
    assert market.loss.market < market.loss.alone < np.var(own.values)


@pytest.mark.slow
@pytest.mark.parametrize("coverage", [0.9, 0.6])
def test_intervals_cover_as_stated_when_errors_are_wild_and_their_size_changes(coverage):
    noise = np.random.default_rng(2).standard_t(2.5, 1800) * np.repeat([0.1, 1.5, 0.3], 600)
    own, sellers = world(1800, noise, sellers="a")
    market = Offline(own, sellers, 600, live={"coverage": coverage}, **LAGS)
    made = [forecasts[0] for forecasts in market.run(range(600, 1799))]
    held = [f.low <= y <= f.high for f, y in zip(made, own.values[601:, 0], strict=True)]
    assert np.mean(held) == pytest.approx(coverage, abs=0.03)


@pytest.mark.slow
def test_quantiles_never_cross_widen_with_the_conditions_and_are_never_negative():
    rng = np.random.default_rng(6)
    wind = wander(rng, 2400, 0.9)
    power = (np.roll(wind, 1) + 0.5).clip(0) * rng.gamma(8, 1 / 8, 2400)
    task = {"model": "auto", "quantiles": [0.1, 0.5, 0.9]}
    market = Offline(series(power), {"wind": series(wind)}, 2000, **LAGS, **task)
    made = [forecasts[0] for forecasts in market.run(range(2000, 2399))]
    bands = np.array([[q.value for q in forecast.quantiles] for forecast in made])
    assert (np.diff(bands) >= 0).all()
    assert min(bands.min(), *(forecast.low for forecast in made)) == 0
    assert all(forecast.low <= forecast.value <= forecast.high for forecast in made)
    calm, gusty = wind[2000:2399] < -0.5, wind[2000:2399] > 0.5
    for widths in (np.ptp(bands, axis=1), np.array([f.high - f.low for f in made])):
        assert widths[gusty].mean() > 2 * widths[calm].mean()
    over = power[2001:, None] - bands
    pinball = np.maximum(over * task["quantiles"], over * np.subtract(task["quantiles"], 1))
    assert market.loss.metric == "pinball loss"
    assert market.loss.market == pytest.approx(pinball[:-1].mean(), rel=0.02)


def test_the_error_of_a_periods_gain_is_that_of_its_gains_over_many_periods():
    rng, found = np.random.default_rng(7), []
    for _ in range(150):
        tally = Tally()
        for alone, market in np.repeat(rng.gamma(2, size=(30, 2)), 10, axis=0).tolist():
            tally.add("mse", {"mse": [alone, market]}, covered=True)
        found.append(tally.loss("mse"))
    assert len(tally.blocks) <= 64
    spread = np.std([loss.gain for loss in found])
    assert 0.8 * spread < np.mean([loss.gain_error for loss in found]) < 1.5 * spread


def test_the_error_of_a_sellers_share_is_that_of_its_shares_over_many_periods():
    rng, found, objective = np.random.default_rng(8), [], Objective()
    members, weights = coalitions(1, 2, rng)
    for _ in range(60):
        progress = Progress(0, None, None, [], contracts={"a": Usage()})
        for signal, noise in rng.normal(size=(40, 2)):
            made = Pending.of(0, [["a"]], members * [signal, 0, 0], weights, objective)
            progress.score(objective, [(made, signal + 0.4 * noise)], overlap=1)
        found.append(progress.contracts["a"].share(progress.tally.alone))
    shares, errors = np.transpose(found)
    assert 0.7 * shares.std() < errors.mean() < 1.4 * shares.std()


@pytest.mark.slow
def test_the_state_does_not_grow_and_survives_storing(tmp_path):
    own, sellers = world(1400)
    values = own.values.copy()
    values[1000::3] = np.nan  # forecasts that are never scored
    market = Offline(replace(own, values=values), sellers, 1000, model="trees", **LAGS)

    def size():
        progress = market.progress
        rows = sum(len(recent.times) for recent in (progress.own, *progress.bought.values()))
        return rows + len(progress.horizons[0].pending)

    market.run(range(1000, 1201))
    early = size()
    market.run(range(1201, 1390))
    assert size() == early
    twin = copy.copy(market)
    with closing(Store(tmp_path)) as store:
        store.save("", market.progress, market.setup)
        store.save_models(market.models)
        twin.forecaster = AdaptiveForecaster(
            *store.load(), store.models(), market.forecaster.settings
        )
    assert twin.run(range(1390, 1400)) == market.run(range(1390, 1400))
