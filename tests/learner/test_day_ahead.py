"""Gates, the inputs that a model finds, bounds, a desk's own quantiles, and several targets."""

from datetime import UTC, datetime, time, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from pydantic import ValidationError

from peer.base.calendar import Gate
from peer.base.errors import InputError, ProtocolError
from peer.data.export import write_table
from peer.data.series import read_series
from peer.home.settings import LearnerSettings, SellerSettings
from peer.kinds.columns import wire
from peer.kinds.columns.forecaster import BoughtLags
from peer.kinds.columns.model import load
from peer.kinds.columns.stock import ColumnStock
from peer.kinds.columns.task import ColumnTask
from peer.report.page import write_home
from tests.column_market import HOUR, draft, listing, measure, series, train, wander

BERLIN = "Europe/Berlin"
HOURS = np.datetime64("2024-03-01T00", "us") + np.arange(24 * 250) * np.timedelta64(1, "h")
MICROS = HOURS.astype(np.int64)
LEVELS = [0.1, 0.5, 0.9]


def settings_of(folder, columns, times=HOURS, **keys):
    write_table({"time": times, **columns}, folder / "own.csv")
    return LearnerSettings(data=folder / "own.csv", **{"target": "y"} | keys)


def fitted(folder, settings, sellers=None):
    training = train(ColumnTask(settings), sellers or {}, 8.0)
    training.save(folder)
    return training, load(folder).predict(settings)


def seller_of(values, delay, start=MICROS[0]):
    return ColumnStock([draft(series(values, start=start)).draw()], 8.0, delay=delay)


def gates(times, at, zone=BERLIN):
    """By the standard library."""
    local = [each.replace(tzinfo=UTC).astimezone(ZoneInfo(zone)) for each in times.tolist()]
    found = [datetime.combine(t.date() - timedelta(1), time(at), ZoneInfo(zone)) for t in local]
    return np.array([each.astimezone(UTC).replace(tzinfo=None) for each in found], "M8[us]")


def test_a_gate_issues_whole_local_days_from_what_was_known_then(tmp_path):
    y, feature = np.random.default_rng(0).normal(size=(2, len(HOURS))).cumsum(axis=1)
    keys = {"gate": "9:00", "timezone": BERLIN, "features": ["f"]}
    _, before = fitted(tmp_path, settings_of(tmp_path, {"y": y, "f": feature}, **keys))
    assert (before["issued"] == gates(before["time"], 9)).all()
    issues, counts = np.unique(before["issued"], return_counts=True)
    assert sorted(counts[counts != 24]) == [23, 25]
    assert issues[-1] == np.datetime64("2024-11-06T08")  # the file ends at midnight of that day
    for gate in issues[counts != 24]:
        later = 0.5 * (gate < HOURS)
        changed = settings_of(tmp_path, {"y": y + later, "f": feature + later}, **keys)
        same = load(tmp_path).predict(changed)["forecast"] == before["forecast"]
        np.testing.assert_array_equal(same, before["issued"] <= gate)


def test_a_days_total_is_not_known_at_that_days_gate(tmp_path):
    days = np.arange("2020-01-01", "2024-01-01", dtype="M8[D]").astype(str)
    y = np.random.default_rng(0).normal(size=len(days)).cumsum()
    settings = settings_of(tmp_path, {"y": y}, days, gate="09:00", timezone="America/Chicago")
    training, table = fitted(tmp_path, settings)
    assert training.loss.alone == pytest.approx(2, rel=0.2)  # two steps of a random walk
    assert table["issued"][table["time"] == np.datetime64("2023-07-02")] == [
        np.datetime64("2023-07-01T14")
    ]
    assert table["time"][-1] == np.datetime64("2024-01-02")  # on 1 January, from 31 December


@pytest.mark.parametrize("own", [{"gate": "09:00"}, {"horizons": [30]}])
@pytest.mark.parametrize("delay", [Gate("06:00", BERLIN), Gate("11:00", BERLIN), -20, 0, 3])
def test_no_bought_value_is_read_before_it_is_published(tmp_path, own, delay):
    y = np.random.default_rng(0).normal(size=len(HOURS))
    problem = ColumnTask(settings_of(tmp_path, {"y": y}, timezone=BERLIN, **own)).problem
    (inputs,), rows = problem.plan, np.arange(72, len(HOURS) - 72)
    # Each value is its own row's number.
    signal = seller_of(y, delay).description.signal(MICROS, np.arange(len(HOURS))[:, None] * 1.0)
    read = BoughtLags.of(inputs, problem.own, signal).read(
        inputs, problem.own, signal, MICROS[rows]
    )
    is_gate = isinstance(delay, Gate)
    out = gates(HOURS, int(delay.at[:2])) if is_gate else HOURS + np.timedelta64(delay, "h")
    made = gates(HOURS[rows], 9) if inputs.gate else HOURS[rows - 30]
    newest = out.searchsorted(made, "right") - 1
    assert (read <= newest[:, None]).all()
    np.testing.assert_array_equal(read[:, 0], np.minimum(rows, newest))


def test_a_reader_that_knows_no_gate_is_told_a_lead_that_always_holds():
    listed = listing(seller_of(np.arange(500) % 7, Gate("01:00", BERLIN)))
    leads = (HOURS - gates(HOURS, 1)) // np.timedelta64(1, "h")
    assert listed.column_listing.ahead == leads.min() == 22
    assert wire.unpack_description(listed).gate == Gate("01:00", BERLIN)
    for change in ({"ahead": 30}, {"gate": "25:00"}, {"gate_zone": "Mars/Olympus"}):
        broken = type(listed).FromString(listed.SerializeToString())
        broken.column_listing.MergeFrom(type(listed.column_listing)(**change))
        with pytest.raises(ProtocolError, match="gate"):
            wire.unpack_description(broken)


def test_the_survey_says_when_a_sellers_gate_comes_too_late(tmp_path):
    x = np.random.default_rng(0).normal(size=len(HOURS))
    task = ColumnTask(settings_of(tmp_path, {"y": x}, gate="09:00", model="linear"))
    assert measure(task, seller_of(x, Gate("09:00", "UTC"))).verdict == "useful"
    late = measure(task, seller_of(x, Gate("09:01", "UTC")))
    assert late.verdict == "useful" or "after the learner's gate" in late.note
    assert late.score < 0.02


def test_the_newest_run_by_the_gate_is_sold(tmp_path):
    runs, leads = np.meshgrid(HOURS[: 24 * 40 : 6], np.arange(1, 61) * np.timedelta64(1, "h"))
    hours = (runs - HOURS[0]).ravel() / np.timedelta64(1, "h")
    write_table(
        {"time": (runs + leads).ravel(), "run": runs.ravel(), "x": hours}, tmp_path / "r.csv"
    )
    source = LearnerSettings(data=tmp_path / "r.csv", target="x")
    found = read_series(source, ["x"], issued="run", ahead=Gate("07:30", "UTC"))
    days = (found.times - MICROS[0]) // (24 * HOUR)
    assert np.bincount(days)[1:41].tolist() == [24] * 40
    np.testing.assert_array_equal(found.values[days <= 40, 0], 24 * (days[days <= 40] - 1) + 6)


def test_no_gain_is_claimed_that_the_same_hour_of_an_earlier_day_gives(tmp_path):
    rng, turn = np.random.default_rng(0), np.arange(len(HOURS)) * np.pi / 12
    y = sum(wander(rng, 250, 0.98).repeat(24) * wave for wave in (np.sin(turn), np.cos(2 * turn)))
    y += 0.1 * rng.normal(size=len(y))
    settings = settings_of(tmp_path, {"y": y}, own_lags=[1], horizons=[36])
    training, _ = fitted(tmp_path, settings, {"naive": seller_of(np.roll(y, 48), -48)})
    assert training.loss.alone < 1.05 * np.mean((y - np.roll(y, 48))[-training.loss.rows :] ** 2)
    assert training.loss.gain < 0.02


def test_a_late_meter_leaves_the_next_day_its_shape(tmp_path):
    rng = np.random.default_rng(0)
    y = np.tile(rng.normal(size=24), 250) + 0.1 * rng.normal(size=len(HOURS))
    fitted(tmp_path, settings_of(tmp_path, {"y": y}, gate="09:00"))
    errors = []
    for day in range(200, 245, 5):  # the file ends nine hours before the gate
        rows = slice(24 * day + 1)
        table = load(tmp_path).predict(settings_of(tmp_path, {"y": y[rows]}, HOURS[rows]))
        errors.append(table["forecast"][-24:] - y[24 * (day + 1) :][:24])
    assert np.mean(np.square(errors)) < 0.03  # the noise alone gives 0.01


def test_a_target_that_follows_a_columns_mean_needs_no_lags(tmp_path):
    x, noise = np.random.default_rng(0).normal(size=(2, len(HOURS)))
    y = np.convolve(x, np.ones(24) / 24**0.5)[: len(x)] + 0.3 * noise
    seller = seller_of(x, Gate("06:00", "UTC"))
    training, _ = fitted(tmp_path, settings_of(tmp_path, {"y": y}, gate="09:00"), {"s": seller})
    assert training.loss.gain > 0.8


@pytest.mark.parametrize(("ahead", "is_known"), [(48, True), (24, False)])
def test_a_daily_total_reads_its_own_hours_if_they_are_known_in_time(tmp_path, ahead, is_known):
    days = np.arange("2024-03-01", "2026-03-01", dtype="M8[D]").astype(str)
    x = np.random.default_rng(0).normal(size=24 * len(days))
    settings = settings_of(tmp_path, {"y": x.reshape(-1, 24).sum(axis=1)}, days, own_lags=[1])
    gain = fitted(tmp_path, settings, {"s": seller_of(x, -ahead)})[0].loss.gain
    assert gain > 0.95 if is_known else gain < 0.1


@pytest.mark.parametrize("model", ["auto", "linear"])
def test_bounds_hold_for_every_forecast(tmp_path, model):
    y = (0.7 + wander(np.random.default_rng(0), len(HOURS), 0.98)).clip(-1, 1)
    keys = {"horizons": [3], "own_lags": [1], "quantiles": LEVELS, "model": model}
    _, table = fitted(tmp_path, settings_of(tmp_path, {"y": y}, bounds=[-1, 1], **keys))
    found = np.array([table[key] for key in ("forecast", "alone", "q0.1", "q0.5", "q0.9")])
    assert (found.min(), found.max()) == (-1, 1)


def test_a_desks_own_quantiles_are_the_baseline(tmp_path):
    rng = np.random.default_rng(0)
    middle, width = rng.normal(size=len(HOURS)), np.exp(rng.normal(size=len(HOURS)))
    y = middle + width * rng.normal(size=len(HOURS))
    band = {"high": middle + 1.2816 * width, "low": middle - 1.2816 * width, "mid": middle}
    keys = {"gate": "09:00", "quantiles": [0.9, 0.1, 0.5], "baseline": list(band)}
    settings = settings_of(tmp_path, {"y": y, **band}, **keys)
    loss = fitted(tmp_path, settings, {"width": seller_of(np.log(width), -48)})[0].loss
    over = (y - np.array(list(band.values()))).T[-loss.rows :]
    assert loss.baseline == pytest.approx(np.mean(over * (keys["quantiles"] - (over < 0) * 1.0)))
    assert loss.alone <= loss.baseline
    assert loss.gain < 0.01  # the desk knew the width already


def test_errors_that_grow_with_the_level_keep_their_intervals(tmp_path):
    rng, steps = np.random.default_rng(0), np.arange(1500)
    y = 100 * 8 ** (steps / 1500) * (1 + 0.2 * (steps % 7 > 4)) * rng.lognormal(0, 0.1, 1500)
    days = (np.datetime64("2020-01-01") + steps).astype(str)
    settings = settings_of(tmp_path, {"y": y}, days, horizons=[1], quantiles=LEVELS)
    assert fitted(tmp_path, settings)[0].loss.scores["coverage"].alone == pytest.approx(
        0.8, abs=0.07
    )


def test_intervals_widen_in_a_season_rougher_than_any_before(tmp_path):
    days = np.arange("2020-01-01", "2023-01-01", dtype="M8[D]").astype(str)
    noise = np.random.default_rng(0).normal(size=len(days))
    y = 50 + noise * np.where(np.arange(len(days)) < 780, 1, 3)
    settings = settings_of(tmp_path, {"y": y}, days, horizons=[1], quantiles=LEVELS)
    # A band of the earlier width would hold a third.
    assert fitted(tmp_path, settings)[0].loss.scores["coverage"].alone > 0.55


@pytest.mark.parametrize("model", ["auto", "linear"])
def test_several_targets_count_alike_and_each_keeps_its_own_rows(tmp_path, model):
    x, z, *noise = np.random.default_rng(0).normal(size=(4, len(HOURS)))
    columns = {"big": 1000 * (z + noise[0]), "small": x + 0.3 * noise[1]}
    columns["small"][:1000] = columns["big"][5000:5200] = np.nan
    keys = {"gate": "09:00", "model": model, "holdout": "2024-09-01"}
    sellers = {"x": seller_of(x, -48), "z": seller_of(z, -48)}
    settings = settings_of(tmp_path, columns, target=list(columns), **keys)
    training, table = fitted(tmp_path, settings, sellers)
    gains = []
    for name, score in training.loss.targets.items():
        own = train(ColumnTask(settings.model_copy(update={"target": name})), sellers, 8.0).loss
        assert (score.alone, score.market) == pytest.approx((own.alone, own.market), rel=0.01)
        scored = (table["target"] == name) & ~table["in_sample"]
        errors = (table["forecast"] - table["actual"])[scored]
        assert np.nanmean(errors**2) == pytest.approx(score.market)
        gains.append(1 - score.market / score.alone)
    assert training.loss.gain == pytest.approx(np.mean(gains))
    assert training.shapley([["z"], ["x"]])[0] == pytest.approx(np.divide(gains, 2), abs=0.01)
    task = ColumnTask(settings)
    assert [measure(task, each).verdict for each in sellers.values()] == ["useful"] * 2
    tested = task.backtest({}, 2)
    assert set(tested.forecasts["target"]) == set(tested.loss.targets) == set(columns)


def test_a_list_of_targets_is_one_bill_and_no_way_round_the_bonus_mark(market):
    x, *noise = np.random.default_rng(0).normal(size=(3, len(HOURS)))
    task = settings_of(market.folder, {"y": x + noise[0], "z": x + noise[1]}).data
    for name in ("first", "second"):
        write_table({"time": HOURS, "x": x}, data := market.folder / f"{name}-x.csv")
        market.seller(name, data=data)
    both = market.buy(data=task, target=["y", "z"], sellers=["first"], epsilon=4.1)
    assert [record.rows for record in market.learner.holdings()] == [len(HOURS)]
    assert both.sellers[0].bonus > 0
    write_home(market.learner, page := market.folder / "report.html")
    assert "gain is the mean of these" in page.read_text()
    assert both.loss.sure_gain_of("Z") == pytest.approx(both.loss.sure_gain, abs=0.05)
    one = market.buy(data=task, target="z", sellers=["second"], must_buy=["second"], epsilon=4.1)
    assert sum(seller.bonus for seller in one.sellers) < 0.3 * both.sellers[0].bonus


def test_horizons_take_ranges():
    found = LearnerSettings(data="x", target="y", horizons=[1, "25-27"]).horizons
    assert found == [1, 25, 26, 27]
    assert LearnerSettings(data="x", target="y", horizons="2-3").horizons == [2, 3]


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"gate": "24:00"}, "time of day"),
        ({"gate": "09:00", "horizons": [1]}, "takes the place"),
        ({"gate": "09:00", "id": "id"}, "only for columns"),
        ({"horizons": ["48-25"]}, "must rise"),
        ({"horizons": ["1-99999999999"]}, "must rise"),
        ({"bounds": [1, 0]}, "swap"),
        ({"target": ["y", "z"], "id": "id"}, "several targets"),
        ({"target": ["y", "z"], "baseline": "b"}, "each target"),
        ({"quantiles": LEVELS, "baseline": ["a", "b"]}, "`quantiles`"),
    ],
)
def test_a_task_that_cannot_be_meant_is_refused(keys, complaint):
    with pytest.raises(ValidationError, match=complaint):
        LearnerSettings(data="x", **{"target": "y"} | keys)


def test_a_gate_needs_steps_of_a_day_at_most(tmp_path):
    with pytest.raises(InputError, match="step of 7 days"):
        ColumnTask(settings_of(tmp_path, {"y": np.arange(36)}, HOURS[::168], gate="09:00"))
    with pytest.raises(ValidationError, match="keep one"):
        SellerSettings(data="x", name="x", columns=["x"], epsilon=1, gate="06:00", ahead=3)
