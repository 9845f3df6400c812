"""What `publish` says that a buyer would recover, against a smoother that is known to be best."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter

from peer.data.export import write_table
from peer.kinds.columns import exposure
from peer.ladder import LN10
from tests.column_market import draft, series, stock, wander
from tests.support import all_cells, command

RNG = np.random.default_rng(0)
SLOW = wander(RNG, 9_000, memory=0.98)


@pytest.mark.slow
def test_the_figure_is_what_a_wiener_smoother_gets_of_a_real_draw():
    seller = stock(series(SLOW), epsilon=LN10)
    seen = seller.description.codebooks()[LN10].decode(all_cells(seller, LN10).codes)[:, 0]
    best = max(
        np.corrcoef(
            lfilter([1], [1, -a], seen) + lfilter([a], [1, -a], np.r_[0, seen[:0:-1]])[::-1], SLOW
        )[0, 1]
        ** 2
        for a in np.linspace(0.5, 0.98, 13)
    )
    exposure = draft(series(SLOW), epsilon=LN10).exposure()
    (column,) = exposure.columns
    assert best > 0.7
    assert column.cap.shares["values"] == pytest.approx(best, abs=0.07)
    assert column.cap.shares["daily means"] > column.cap.shares["values"]
    assert column.preview.shares["values"] < best / 2
    assert exposure.as_changes.cap.shares["daily means"] < 0.55
    assert "changes" in exposure.lines()["To hide more"]
    assert "Warning" not in exposure.lines()


@pytest.mark.slow
def test_a_daily_shape_is_seen_to_show_through_the_preview():
    sun = np.maximum(np.sin(np.arange(9_000) * np.pi / 12), 0) * (1 + 0.1 * SLOW)
    (column,) = draft(series(sun), epsilon=LN10).exposure().columns
    assert column.preview.shares["values"] > 0.75


@pytest.mark.slow
def test_noise_gives_back_no_more_than_its_codes_hold():
    (column,) = draft(series(RNG.normal(size=1_400)), epsilon=1).exposure().columns
    assert column.cap.shares["values"] < 0.2
    assert "monthly means" not in column.cap.shares


@pytest.mark.slow
def test_publish_warns_of_raw_data_and_plots_it_without_drawing(market):
    farm, name = market.peer("farm"), "<b>power"
    data, page = market.folder / "x.csv", market.folder / "x.html"
    write_table({"time": series(SLOW[:1_400]).times.astype("M8[us]"), name: SLOW[:1_400]}, data)
    flags = ["--columns", name, "--epsilon", 8, "--dry-run", "--report", page]
    done = command("publish", data, *flags, "--home", farm.home.path)
    assert "practically your raw data" in " ".join(done.stdout.split())
    assert page.read_text().count("<svg") == 3
    assert name not in page.read_text()
    assert farm.home.ledger.count("drew") == 0


@pytest.mark.slow
def test_changes_show_the_middle_trial_and_the_worst_where_that_is_far_above(monkeypatch):
    trials = iter(zip([0.1, 0.6, 0.0, 0.2, 0.3], [0.5, 0.52, 0.51, 0.4, 0.55], strict=True))
    keys = "monthly means", "values"
    monkeypatch.setattr(exposure, "_shares", lambda *_: dict(zip(keys, next(trials), strict=True)))
    drafted = draft(series(SLOW[:600]), terms={"release": "changes", "preview_epsilon": 0})
    assert str(drafted.exposure().columns[0].cap) == (
        "20% of its monthly means (60% in the worst trial), 51% of its values"
    )


@pytest.mark.parametrize("has_rows", [True, False])
def test_gaps_that_stand_for_zeros_are_counted_as_given_away(has_rows):
    rng = np.random.default_rng(1)
    is_on = rng.random(4_000) < 0.3
    truth = is_on * rng.lognormal(4, 0.3, 4_000)
    data = series(np.where(is_on, truth, np.nan))
    if not has_rows:
        data = replace(data, times=data.times[is_on], values=data.values[is_on])
    exposure = draft(data, epsilon=0.5).exposure()
    (column,) = exposure.columns
    pattern_alone = np.corrcoef(is_on, truth)[0, 1] ** 2
    assert column.cap.shares["values"] < 0.1
    assert column.cap.with_gaps == pytest.approx(pattern_alone, abs=0.02)
    assert "if its gaps stand for 0" in str(column.cap)
    assert "Gaps" in exposure.lines()


def test_a_gap_is_seen_to_give_away_the_value_before_it():
    values = np.random.default_rng(2).normal(size=4_000)
    is_off = np.r_[False, values[:-1] > 0]  # as a sensor that trips
    (column,) = draft(series(np.where(is_off, np.nan, values)), epsilon=0.5).exposure().columns
    assert column.cap.shares["values"] == pytest.approx(2 / np.pi, abs=0.06)
