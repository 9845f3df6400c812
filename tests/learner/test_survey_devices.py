"""Each device of the surveys, on the case that it is there for."""

from dataclasses import replace

import numpy as np
import pytest

from peer.kinds import evidence
from peer.kinds.columns import gain as column_gain
from peer.kinds.columns.stock import ColumnStock
from peer.kinds.keyed import effects
from peer.kinds.rows import survey as row_survey
from peer.ladder import LN10, LN60
from tests import keyed_markets as keyed
from tests import row_markets as rows
from tests.column_market import HOUR, START, measure, series, stock, task, wander

ROWS = 64_000
RNG = np.random.default_rng(0)
A, B, NOISE = RNG.normal(size=(3, ROWS))
SLOW = wander(RNG, ROWS, 0.98)


def survey(folder, target, sellers, rung=LN10, **settings):
    buyer = task(folder, series(target), **{"lags": [0], "model": "linear"} | settings)
    sellers = [series(each) if isinstance(each, np.ndarray) else each for each in sellers]
    found = [measure(buyer, stock(each, preview=rung)) for each in sellers]
    return found, buyer.appraise(found)


@pytest.mark.parametrize(
    ("beaten", "share_seen", "ceiling", "can_refute", "verdict"),
    [
        (500, 0.125, 0, False, "useful"),
        (499, 0.125, 0.1, True, "cannot tell"),
        (0, 0.125, 0.1, True, "cannot tell"),
        (499, 0.125, 0.009, True, "useless"),
        (199, 0.25, 0.1, True, "useless"),
        (200, 0.25, 0.1, True, "cannot tell"),
        (374, 0.5, 0.1, True, "useless"),
        (499, 1, 0.1, True, "useless"),
        (0, 1, 0, False, "cannot tell"),
    ],
)
def test_the_rule_for_a_verdict(beaten, share_seen, ceiling, can_refute, verdict):
    test = evidence.DummyTest(
        beaten=beaten, gain=0, ceiling=ceiling, share_seen=share_seen, can_refute=can_refute
    )
    assert test.verdict(least_gain=0.01) == verdict
    assert bool(test.note("it")) == (verdict != "useful")


def standing(found):
    """How far each statistic stands out from the dummies'."""
    roots = np.sqrt(found.findings[0].statistics)
    return (roots[0] - roots.mean(axis=0)) / (roots.std(axis=0) + 1e-9)


def test_two_unrelated_series_that_both_rise_are_not_linked(tmp_path):
    steps = np.arange(4_000) // 125.0
    (found,), _ = survey(tmp_path, steps + NOISE[:4_000], [steps + A[:4_000]], 8)
    assert found.measures["preview_gain"] < 0.05


def test_a_change_between_lags_is_found_though_neither_lag_shows_it(tmp_path):
    target = np.diff(SLOW, prepend=0) + NOISE
    (found,), _ = survey(tmp_path, target, [SLOW], 8, lags=[0, 1])
    *singly, jointly = standing(found)
    assert found.verdict == "useful"
    assert len(singly) == 6
    assert jointly > max(singly)


def test_many_lags_hide_neither_the_nearest_nor_a_curve(tmp_path):
    def found(target):
        return survey(tmp_path, (target + NOISE)[:16_000], [A[:16_000]], 8, lags=list(range(60)))[
            0
        ][0]

    faint = np.mean([standing(found(0.1 * A)) for _ in range(2)], axis=0)
    assert faint[:2].max() > faint[2:4].max()  # the nearest lags' statistics, and all lags'
    assert found(0.5 * A**2).verdict == "useful"


def gain_of(folder, target, sellers, rung=8.0, shown=LN10, **settings):
    found, appraisal = survey(folder, target, sellers, shown, **settings)
    assert {each.verdict for each in found} == {"useful"}
    return appraisal.gain(dict.fromkeys(range(len(sellers)), rung))


def test_near_copies_add_no_more_than_their_common_signal(tmp_path):
    copies = [A + 0.05 * np.roll(B, shift) for shift in range(6)]
    assert gain_of(tmp_path, A + NOISE, copies) == pytest.approx(0.52, abs=0.1)
    # The signs of A, however many say so, hold 2 / π of it.
    assert gain_of(tmp_path, A + NOISE, copies, LN10) < 0.37


@pytest.mark.parametrize("correlation", [0.4, 0.7, 0.85])
def test_similarity_is_that_of_the_values_and_not_of_their_levels(tmp_path, correlation):
    other = correlation * A + np.sqrt(1 - correlation**2) * B
    _, appraisal = survey(tmp_path, A + NOISE, [A, other])
    assert appraisal.similarity[0, 1] == pytest.approx(correlation, abs=0.12)


def test_previews_that_meet_on_a_few_rows_are_not_called_alike(tmp_path):
    at = np.arange(6_000)
    odd, also = at // 2 % 2 == 1, at % 97 == 3
    apart = np.where(~odd | also, A[at], np.nan), np.where(odd, B[at], np.nan)
    assert all(
        abs(survey(tmp_path, (A + B)[at], apart)[1].similarity[0, 1]) < 0.25 for _ in range(3)
    )


def test_a_chance_difference_between_a_joint_codes_columns_is_discounted(tmp_path, monkeypatch):
    """The columns have one signal, which is half of the target."""
    like = np.column_stack([(A + 0.4 * np.roll(B, shift))[:6_000] for shift in range(6)])
    surveys = [survey(tmp_path, (A + NOISE)[:6_000], [like], lags=[0, 1, 2]) for _ in range(6)]

    def excess():
        return sum(max(appraisal.gain({0: 8.0}) - 0.4, 0) for _, appraisal in surveys)

    before = excess()
    monkeypatch.setattr(column_gain, "_RIDGE", 0)
    assert before < excess() or not excess()


def test_several_joint_codes_of_one_signal_promise_no_more_than_it_holds(tmp_path):
    """That is half. A mix of their columns with next to no variance would promise everything."""
    columns = np.column_stack([(A + 0.4 * np.roll(B, shift))[:3_000] for shift in range(18)])
    surveys = (survey(tmp_path, (A + NOISE)[:3_000], np.hsplit(columns, 3)) for _ in range(5))
    sets = [dict.fromkeys(range(3), rung) for rung in (3.0, LN60, 8.0)]
    assert np.median([max(map(appraisal.gain, sets)) for _, appraisal in surveys]) < 0.8


def test_a_seller_with_gaps_counts_for_the_rows_that_it_fills(tmp_path):
    gaps = np.where(np.arange(ROWS) // 50 % 2, A, np.nan)
    assert gain_of(tmp_path, A + NOISE, [gaps]) == pytest.approx(0.25, abs=0.08)


def test_a_finer_step_averages_its_noise_away(tmp_path):
    target = (A + NOISE)[:32_000]
    finer = series(np.repeat(A[:32_000], 8), HOUR // 8, START - 7 * HOUR // 8)
    assert gain_of(tmp_path, target, [finer], 1.0, 1.0) == pytest.approx(0.21, abs=0.06)
    assert gain_of(tmp_path, target, [finer], 8.0, 1.0) == pytest.approx(0.5, abs=0.12)


def test_what_the_own_inputs_explain_is_not_bought_again(tmp_path):
    own = series(np.column_stack([A + 0.5 * NOISE, 0.8 * A + 0.6 * B]))
    buyer = task(tmp_path, own, lags=[0], model="linear")
    gain = buyer.appraise([measure(buyer, stock(series(A), preview=8))]).gain({0: 8.0})
    assert gain == pytest.approx(0.52, abs=0.1)  # 0.36 / 0.61, less what the levels lose


def test_a_forged_table_of_levels_promises_at_most_four_times_its_preview(tmp_path):
    buyer, block = task(tmp_path, series(0.3 * A + NOISE), lags=[0]), stock(series(A)).blocks[0]
    centres, shares = np.r_[-50, np.linspace(-1, 1, 14), 50], np.r_[0.002, [0.996 / 14] * 14, 0.002]
    forged = ColumnStock([{**block, "centres": centres[None], "shares": shares[None]}], LN10)
    gain = buyer.appraise([measure(buyer, forged)]).gain
    assert 0 < gain({0: 8.0}) < 4 * gain({0: LN10}) / 0.8**2


def test_a_curve_is_worth_what_levels_beyond_two_keep(tmp_path):
    target = 0.7 * A**2 + NOISE
    _, appraisal = survey(tmp_path, target, [A], 3.0)
    two, four, sixteen = (appraisal.gain({0: rung}) for rung in (LN10, 3.0, 8.0))
    assert two < 0.02
    assert 0.1 < four < sixteen <= 1.55 * four


def test_distant_lags_each_count_as_if_they_met_every_row(tmp_path):
    target = 0.7 * A**2 + NOISE
    near, far = (gain_of(tmp_path, target, [A], shown=8, lags=lags) for lags in ([0], [0, 40, 168]))
    assert far == pytest.approx(near, abs=0.06)


@pytest.mark.slow
def test_a_few_of_many_like_sellers_promise_well_under_all_of_them(tmp_path):
    """Three factors explain half. Four noisy views of them hold 0.82 as much as sixty do."""
    ratios = []
    for rng in map(np.random.default_rng, range(3)):
        factors = rng.normal(size=(3, 4_000))
        target = factors.sum(axis=0) + 3**0.5 * rng.normal(size=4_000)
        buyer = task(tmp_path, series(target), lags=[0], model="linear")
        views = (factors[at % 3] + 0.5 * rng.normal(size=4_000) for at in range(60))
        found = [replace(measure(buyer, stock(series(view))), verdict="useful") for view in views]
        gain = buyer.appraise(found).gain
        gains = [gain(dict.fromkeys(range(count), 8.0)) for count in range(61)]
        assert np.diff(gains).min() > -1e-9  # impossible moments would make some sets leap
        ratios.append(gains[4] / gains[60])
    assert np.mean(ratios) == pytest.approx(0.82, abs=0.1)


def test_the_best_of_many_weak_sellers_is_not_overrated(tmp_path):
    """Each explains 0.7%, and all together 29%."""
    columns = np.random.default_rng(1).normal(size=(40, 4_000))
    buyer = task(
        tmp_path, series(columns.sum(axis=0) + 10 * NOISE[:4_000]), lags=[0], model="linear"
    )
    found = [measure(buyer, stock(series(column))) for column in columns]
    gain = buyer.appraise([replace(each, verdict="useful") for each in found]).gain
    assert max(gain({seller: 8.0}) for seller in range(40)) < 0.05
    assert gain(dict.fromkeys(range(40), 8.0)) < 0.5


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """Effects on a learner with many ids or few, of `debt` twice and of `junk`."""
    folder, everyone = tmp_path_factory.mktemp("keyed"), keyed.customers(12_000)
    theirs = keyed.written(folder / "theirs.csv", everyone)
    listed = [keyed.Listed(keyed.selling(theirs, [name])) for name in ("debt", "debt", "junk")]

    def found(count):
        ours = keyed.written(folder / "ours.csv", everyone, slice(count))
        buyer = keyed.task_of(ours, target="spend")
        return [each.measured(buyer) for each in listed]

    return found(12_000), found(400)


def test_every_kind_counts_its_dummies_alike(tmp_path, tables):
    (column,), _ = survey(tmp_path, A + NOISE, [A])
    for found in (column, tables[0][0]):
        assert found.measures["dummies_beaten"] == evidence.DUMMIES
        assert found.measures["preview_gain"] > 0.05


def test_a_table_of_junk_is_discounted_by_its_chance(tables):
    junk = tables[0][2].effects
    assert junk.chance < 0.9
    assert junk.gain(8.0) <= junk.chance * max(junk._gains[8.0][0] @ junk._weights, 0)


def test_a_table_is_worth_less_to_a_learner_with_too_few_rows_to_fit_it(tables):
    known = tables[0][0].effects
    ample = known._gains_at(LN10)[0]
    known._rows, rows_before = 5, known._rows
    assert known._weights @ known._gains_at(LN10)[0] < 0.7 * known._weights @ ample
    known._rows = rows_before


def test_tables_that_hardly_share_a_person_are_taken_to_be_somewhat_alike(tables):
    few = [each.effects for each in tables[1]]
    assert effects.JointEffects(few[1:], [LN10] * 2).likeness[0, 1] == pytest.approx(0.3, abs=0.15)


def test_a_weak_table_beside_its_like_is_not_subtracted_from_it(tables):
    joint = effects.JointEffects([each.effects for each in tables[0][::2]], [LN10] * 2)
    joint.likeness[:] = [[1, 0.99], [0.99, 1]]
    assert joint.gain({0: 8.0, 1: 8.0}) == pytest.approx(joint.gain({0: 8.0}))


def rows_gain(folder, shuffled):
    x, y = rows.clusters(400, 1)
    y = np.random.default_rng(0).permutation(y) if shuffled else y
    buyer = rows.learner(rows.save(folder, x, y), holdout=0.2)
    seller = rows.publish(rows.save(folder, *rows.clusters(5_000, 2)))
    return buyer.appraise([replace(rows.measure(buyer, seller), purity=1)]).gain({0: 5.0})


def test_labels_that_no_rows_could_explain_promise_little(tmp_path):
    assert rows_gain(tmp_path, shuffled=True) < 0.03 < rows_gain(tmp_path, shuffled=False)


@pytest.mark.parametrize(
    ("own", "sold", "rung", "slack"), [(100, 8_000, 5.0, 0.25), (200, 1_500, 1.5, 0.055)]
)
def test_embeddings_promise_what_they_bring(tmp_path, own, sold, rung, slack):
    """Few rows misjudge their own learning curve, and a noisy covariance spoils a small seller."""
    seller, excess = rows.publish(rows.save(tmp_path, *rows.clusters(sold, 0))), []
    for seed in range(1, 5):
        buyer = rows.learner(rows.save(tmp_path, *rows.clusters(10 * own, seed)), holdout=0.9)
        promised = buyer.appraise([replace(rows.measure(buyer, seller), purity=1)]).gain({0: rung})
        excess.append(promised - buyer.train({"s": rows.buy(buyer, seller, rung)[0]}).loss.gain)
    assert abs(np.mean(excess)) < slack


@pytest.mark.parametrize("device", ["_TABLE_REACH", "_COVARIANCE_NOISE", "_NUMERIC_NOISE"])
def test_each_allowance_keeps_a_noisy_tables_promise_low(tmp_path, monkeypatch, device):
    def table(count, seed):
        people = rows.customers(count, seed).drop(columns=["default", "customer_id"])
        return rows.save_table(tmp_path, people)

    def predicted():
        buyer = rows.learner(ours, holdout=0.2, **terms)
        return buyer.appraise([rows.measure(buyer, seller)]).gain({0: 1.5})

    terms = {"kind": "rows", "target": "spend"}
    ours, seller = table(300, 1), rows.publish(table(3_000, 2), epsilon=8, **terms)
    buyer = rows.learner(ours, holdout=0.2, **terms)
    loss, before = buyer.train({"s": rows.buy(buyer, seller, 1.5)[0]}).loss, predicted()
    assert before < loss.gain + 3 * loss.gain_error + 0.01
    monkeypatch.setattr(row_survey, device, 1)
    assert predicted() > 1.5 * before
