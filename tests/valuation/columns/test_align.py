import numpy as np
import pytest

from peer.kinds.columns.align import Signal
from peer.kinds.columns.codes import Runs

HOUR = 3_600_000_000
DAY = 24 * HOUR


def signal(times, values, step):
    return Signal(np.array(times, np.int64), np.array(values, float)[:, None], step)


def test_a_finer_signal_is_averaged_over_the_step_just_ended():
    fine = signal(np.arange(8), [0, 1, 2, np.nan, 4, 5, 6, 7], 1)
    read = fine.read(np.array([-1, 0, 4, 8, 12]), signal([], [], 4))[:, 0]
    np.testing.assert_allclose(read, [np.nan, 0, 7 / 3, 6, np.nan])


def test_a_coarser_signal_holds_for_its_own_step():
    read = signal([1, 4, 10], [1, 2, 3], 3).read(np.arange(9), signal([], [], 1))[:, 0]
    np.testing.assert_array_equal(read, [np.nan, 1, 1, 1, 2, 2, 2, np.nan, np.nan])


def test_a_mean_does_not_depend_on_the_rows_before_it():
    values = np.random.default_rng(0).choice([0.1, 0.7, 1.3], 5_000)
    whole, late = (signal(np.arange(n, 5_000), values[n:], 1) for n in (0, 4_900))
    start = np.arange(90)
    means = late.mean(start, start + 3)
    np.testing.assert_array_equal(means, whole.mean(start + 4_900, start + 4_903))
    np.testing.assert_allclose(means[0], values[4_900:4_903].mean())


def test_a_gap_is_missing():
    read = signal([0, 1, 5], [1, np.nan, 2], 1).read(np.arange(6), signal([], [], 1))[:, 0]
    np.testing.assert_array_equal(read, [1, np.nan, np.nan, np.nan, np.nan, 2])


@pytest.mark.parametrize("step", [1, 7, 10, 13, 45])
def test_nothing_later_is_read(step):
    rng = np.random.default_rng(step)
    times = 3 + step * np.flatnonzero(rng.random(900 // step) < 0.8)
    values = rng.normal(size=len(times))
    moments = np.arange(0, 401, 10)
    changed = np.where(times > 400, 99, values)
    np.testing.assert_array_equal(
        signal(times, values, step).read(moments, signal([], [], 10)),
        signal(times, changed, step).read(moments, signal([], [], 10)),
    )


def test_lags_count_time_and_follow_months():
    gappy = signal([0, 10, 40, 50], np.zeros(4), 10)
    assert gappy.moments_before(np.array([40]), [0, 1, 3]).tolist() == [[40, 30, 10]]
    months = np.arange("2020-01", "2023-01", dtype="M8[M]").astype("M8[us]").astype(np.int64)
    back = signal(months, np.zeros(36), 31 * DAY).moments_before(months[12:], [1, 12])
    np.testing.assert_array_equal(back, np.column_stack([months[11:-1], months[:-12]]))


def test_the_preview_follows_the_rule_in_the_protocol():
    times = np.arange(-4_096, 4_096) * HOUR

    def shown(time):
        run = time // (16 * HOUR)
        return run % 8 == ((run // 8) ** 2 * 0x9E3779B97F4A7C15 % 2**64) >> 61

    rows = Runs.of(HOUR, len(times)).preview_rows(times)
    assert rows.tolist() == [row for row, time in enumerate(times.tolist()) if shown(time)]
    assert len(rows) == len(times) // 8


def test_previews_line_up_across_steps_and_stay_bounded():
    assert Runs.of(HOUR // 6, 60_000) == Runs.of(HOUR, 10_000)
    assert Runs.of(HOUR // 6, 1_000).length == 16 * HOUR // 6
    assert Runs.of(7 * DAY, 1_000).length == 16 * 7 * DAY
    assert [Runs.of(HOUR, rows).thin for rows in (524_288, 524_289, 20_000_000)] == [1, 2, 64]
