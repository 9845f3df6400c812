"""A stored series model, and the rows of its listings that were bought after it was trained."""

from dataclasses import replace

import numpy as np
import pytest

from peer.home.holdings import Delivery, Holding
from peer.kinds.columns.model import load
from peer.kinds.columns.stock import ColumnStock
from peer.ladder import LN10, LN60
from tests.column_market import HOUR, START, draft, learner, listing, series, stock, task, wander

ROWS, TRAINED = 6_000, 4_000
RNG = np.random.default_rng(0)
A, B = wander(RNG, ROWS), wander(RNG, ROWS)
TARGET = np.roll(A, 1) + 0.5 * np.roll(B, 1) + 0.1 * RNG.normal(size=ROWS)


def part(seller, rung, start, end):
    return Delivery(listing(seller), rung, list(seller.chunks(rung, np.arange(start, end))))


def held(*deliveries):
    return Holding("", deliveries)


@pytest.fixture(scope="module")
def sellers():
    return {"a": stock(series(A)), "b": stock(series(B))}


def trained(folder, sellers, rung=LN60, **settings):
    """The stored model, and the learner's file once it has grown."""
    settings = {"lags": [1], "model": "linear"} | settings
    holdings = {name: held(part(each, rung, 0, TRAINED)) for name, each in sellers.items()}
    task(folder, series(TARGET[:TRAINED]), **settings).train(holdings).save(folder)
    return load(folder), learner(folder, series(TARGET))


def later_error(table):
    return np.nanmean((table["forecast"] - table["actual"])[TRAINED:] ** 2)


@pytest.mark.parametrize("family", ["linear", "trees"])
def test_later_rows_help_at_any_rung_and_change_no_earlier_forecast(tmp_path, sellers, family):
    model, grown = trained(tmp_path, sellers, model=family)
    before, errors = model.predict(grown), []
    for rung in (LN10, LN60, 8.0):
        later = {name: held(part(each, rung, 0, ROWS)) for name, each in sellers.items()}
        table = model.reading(later).predict(grown)
        assert np.array_equal(table["forecast"][: TRAINED - 1], before["forecast"][: TRAINED - 1])
        errors.append(later_error(table))
    assert later_error(before) > errors[0] > errors[1] > errors[2]
    assert errors[1] < 0.5 * later_error(before)


def test_a_row_is_decoded_as_in_training_whatever_came_with_it(tmp_path, sellers):
    model, seller = trained(tmp_path, sellers)[0], sellers["a"]
    whole = model.reading({"a": held(part(seller, LN60, 0, ROWS))}).signals["a"].values
    pieces = held(part(seller, LN10, TRAINED, 4_030), part(seller, LN60, TRAINED, 4_030))
    assert np.array_equal(model.reading({"a": pieces}).signals["a"].values, whole[:4_030])
    assert set(whole[TRAINED:, 0].round(9)) == set(whole[:TRAINED, 0].round(9))


def test_rows_of_new_levels_are_read_in_the_columns_own_units(tmp_path):
    drifting, blocks = A + 20 * (np.arange(ROWS) >= TRAINED), []
    for end in (TRAINED, 4_700, 5_400, ROWS):
        blocks.append(draft(series(drifting[:end]), blocks=blocks).draw())
    first, last = (ColumnStock(some, LN10) for some in (blocks[:1], blocks))
    model = trained(tmp_path, {"a": first}, 8.0)[0]
    values = model.reading({"a": held(part(last, 8.0, TRAINED, ROWS))}).signals["a"].values
    assert np.median(np.abs(values[5_400:, 0] - drifting[5_400:])) < 0.5


def test_a_name_that_has_passed_to_other_columns_is_not_read(tmp_path, sellers):
    model = trained(tmp_path, sellers)[0]
    other = stock(replace(series(B), names=("other",)))
    assert len(model.reading({"a": held(part(other, LN60, 0, ROWS))}).signals["a"].times) == TRAINED


@pytest.mark.parametrize("settings", [{"lags": [1, 24]}, {"horizons": [1, 2]}, {"own_lags": [24]}])
def test_predict_names_a_listing_that_the_newest_forecasts_lack(
    tmp_path, sellers, caplog, settings
):
    model, grown = trained(tmp_path, sellers, **settings)
    ends = {"a": ROWS, "b": ROWS - 3}
    model = model.reading({n: held(part(sellers[n], LN60, TRAINED, ends[n])) for n in ends})
    assert model.lacking(model.read_own(grown)) == {"b": START + (ROWS - 4) * HOUR}
    model.predict(grown)
    assert ["lack b," in line for line in caplog.messages] == [True]
