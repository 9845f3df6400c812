from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.metrics import log_loss
from sklearn.utils.estimator_checks import check_estimator

from peer.base.errors import InputError, ProtocolError
from peer.home.holdings import Delivery, Holding
from peer.home.settings import LearnerSettings
from peer.kinds.estimators import MarketClassifier, MarketRegressor, estimator
from peer.kinds.rows import KIND, stacking
from peer.kinds.rows.linear import as_sample
from peer.kinds.rows.wire import purchase
from peer.protocol.envelope import RefusalError
from peer.v1 import market_pb2 as pb
from tests.row_markets import (
    buy,
    clusters,
    failed,
    learner,
    measure,
    publish,
    save,
    save_table,
    slopes,
)

NAMES = np.array(["10", "9", "ant", "bee"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("rows")


@pytest.fixture(scope="module")
def own(folder):
    return save(folder, *clusters(4000, 0))


@pytest.fixture(scope="module")
def task(own):
    return learner(own, holdout=0.99)


@pytest.fixture(scope="module")
def shops(folder):
    return [publish(save(folder, *clusters(8000, seed))) for seed in (1, 2)]


@pytest.fixture(scope="module")
def stranger(folder):
    return publish(save(folder, *clusters(8000, 1, world=1)))


def test_a_purchase_pays_and_the_gain_is_shared_in_full(task, shops):
    training = task.train({"a": buy(task, shops[0])[0], "b": buy(task, shops[1])[0]})
    gain = 1 - training.loss.market / training.loss.alone
    values, errors = training.shapley([["a"], ["b"], ["absent"]])
    assert gain > 0.2
    assert sum(values) == pytest.approx(gain)
    assert min(values[:2]) > 0.05
    assert values[2] == errors[2] == 0
    assert 0 < min(errors[:2]) <= max(errors[:2]) < training.loss.gain_error < 0.05


def test_a_good_seller_that_tuning_leaves_out_keeps_its_share(task, shops, monkeypatch):
    monkeypatch.setattr(stacking.LinearScores, "trusted", lambda _self, members, _rows: members[:1])
    training = task.train({"a": buy(task, shops[0])[0], "b": buy(task, shops[1])[0]})
    values, _ = training.shapley([["a"], ["b"]])
    assert sum(values) == pytest.approx(1 - training.loss.market / training.loss.alone)
    assert min(values) > 0.05


def test_predicted_gain_grows_with_sellers_and_rung_and_is_zero_for_strangers(
    task, shops, stranger
):
    found = [measure(task, stock) for stock in (*shops, stranger, shops[0])]
    appraisal = task.appraise(found)
    gain = appraisal.gain
    assert 0 == gain({}) == gain({2: 5.0}) < gain({0: 0.5}) < gain({0: 5.0})
    assert gain({0: 5.0}) < gain({0: 5.0, 1: 5.0}) < 1
    assert found[0].score > found[2].score
    assert appraisal.copy_of == {3: 0}
    assert appraisal.similarity[0, 1] > appraisal.similarity[0, 2]


@pytest.mark.parametrize(
    ("behaviour", "check"),
    [
        ("inflate", "dummy level"),
        ("tailor", "overlap"),
        ("borrow", "delivery"),
        ("noise", "labels"),
    ],
)
def test_each_liar_fails_its_check_first(folder, own, shops, behaviour, check):
    task, path = learner(own, holdout=0.9), save(folder, *clusters(8000, 3))
    # Shuffled labels agree by luck about once in 4,000 draws.
    draws = (failed(buy(task, publish(path, behaviour, shops[0]))[1])[:1] for _ in range(2))
    assert [check] in draws


@pytest.mark.parametrize("rung", [0.5, 3.0, 5.0])
def test_honest_deliveries_pass_at_any_rung(task, shops, rung):
    assert [] in (failed(buy(task, shop, rung)[1]) for shop in shops)


def test_a_stranger_with_the_same_class_names_is_neither_accused_nor_used(own, stranger):
    task = learner(own, holdout=0.9)
    delivery, checks = buy(task, stranger)
    assert "labels" not in failed(checks)
    training = task.train({"stranger": delivery})
    assert 0 <= training.loss.gain < 0.01


def test_classes_are_matched_by_name(tmp_path):
    x, y = clusters(4000, 0)
    task = learner(save(tmp_path, x[y < 3], NAMES[y[y < 3]]), holdout=0.99)
    deliveries = {}
    for seed, held in ((1, [0, 3]), (2, [1, 2, 3])):
        x, y = clusters(12_000, seed)
        kept = np.isin(y, held)
        deliveries[str(seed)] = buy(task, publish(save(tmp_path, x[kept], NAMES[y[kept]])))[0]
    sample = as_sample(purchase(deliveries["1"]).bought, ("9", "10", "ant"))
    assert (sample.counts > 0).tolist() == [False, True, False]
    training = task.train(deliveries)
    assert training.loss.market < 0.85 * training.loss.alone


def test_claiming_more_rows_earns_bounded_weight(task, shops):
    bought = purchase(buy(task, shops[0])[0]).bought
    more, most = (
        as_sample(replace(bought, rows=claim, cross_noise=1 / claim), bought.classes)
        for claim in (10**6, 10**15)
    )
    assert np.allclose(more.counts, most.counts)
    assert np.allclose(more.noise, most.noise, atol=0)


def test_the_shipped_model_has_seen_all_rows_whatever_the_hold_out(tmp_path, shops):
    path, (fresh, _) = save(tmp_path, *clusters(200, 0)), clusters(50, 1)
    for holdout in (0.3, 0.9):
        task = learner(path, holdout=holdout)
        task.train({"a": buy(task, shops[0])[0]}).save(tmp_path / str(holdout))
    first, second = (estimator(KIND.model(tmp_path / name)) for name in ("0.3", "0.9"))
    assert np.array_equal(first.predict_proba(fresh), second.predict_proba(fresh))


@pytest.mark.slow
def test_a_cross_fitted_gain_is_the_gain_on_fresh_rows(tmp_path, shops):
    (fresh, labels), misses, ratios = clusters(4000, 99), [], []
    for seed in range(10, 18):
        task, losses = learner(save(tmp_path, *clusters(80, seed)), holdout=0.3), []
        for held in ({}, {"a": buy(task, shops[0])[0]}):
            training = task.train(held)
            training.save(tmp_path / "model")
            losses.append(
                log_loss(labels, estimator(KIND.model(tmp_path / "model")).predict_proba(fresh))
            )
        misses.append((training.loss.gain - 1 + losses[1] / losses[0]) / training.loss.gain_error)
        ratios.append(training.loss.alone / losses[0])
    assert np.mean(ratios) == pytest.approx(1, abs=0.1)
    assert abs(np.mean(misses)) < 1.2
    assert 0.3 < np.sqrt(np.mean(np.square(misses))) < 1.8


def test_the_only_row_of_a_class_trains_but_is_not_scored(tmp_path):
    x, y = clusters(60, 0, classes=3)
    y[:3] = 3, 4, 5
    training = learner(save(tmp_path, x, y), holdout=0.3).train({})
    training.save(tmp_path / "model")
    assert training.loss.rows == 57
    assert estimator(KIND.model(tmp_path / "model")).classes_.tolist() == list(range(6))


def test_the_seed_fixes_the_queries(own, shops):
    def queries(seed):
        asked, listing = [], shops[0].describe()
        listing.preview_epsilon = 3
        learner(own, seed).measure(listing, lambda q: asked.append(q) or shops[0].measure(q))
        return asked

    assert queries(2**200) == queries(2**200) != queries(1)


@pytest.mark.parametrize("values", [NAMES, np.array([-1, 2, 10, 30])])
def test_the_stored_classifier_predicts_the_users_labels(tmp_path, values):
    x, y = clusters(1000, 0)
    more, labels = clusters(8000, 1)
    task = learner(save(tmp_path, x, values[y]))
    training = task.train({"shop": buy(task, publish(save(tmp_path, more, values[labels])))[0]})
    training.save(tmp_path / "model")
    model = estimator(KIND.model(tmp_path / "model"))
    assert model.classes_.tolist() == sorted(values)
    assert 1 - model.score(more, values[labels]) <= training.loss.scores["error"].market + 0.04
    table = KIND.predict(tmp_path / "model", LearnerSettings(data=save(tmp_path, x), label="y"), {})
    assert np.array_equal(table["prediction"], model.predict(x))
    assert np.allclose(table["probability"], model.predict_proba(x).max(axis=1))
    for name, column in zip(model.classes_, model.predict_proba(x).T, strict=True):
        assert np.allclose(table[f"probability_{name}"], column)
    mixed = save(tmp_path, np.r_[x[:2], more[:3]])
    marks = KIND.predict(tmp_path / "model", LearnerSettings(data=mixed), {})["in_sample"]
    assert marks.tolist() == [True, True, False, False, False]
    assert KIND.export(tmp_path / "model", {})["shop/cross"].shape == (5, x.shape[1])
    few = x[:30], values[y[:30]]
    assert model.fit(*few).score(x, values[y]) > MarketClassifier().fit(*few).score(x, values[y])
    with pytest.raises(InputError, match="5 features, not 24"):
        KIND.predict(tmp_path / "model", LearnerSettings(data=save(tmp_path, x[:, :5])), {})


def test_a_numeric_target_is_bought_and_predicted(tmp_path, shops):
    x, y = slopes(1000, 0)
    task, shop = (
        learner(save(tmp_path, x, y), holdout=0.97),
        publish(save(tmp_path, *slopes(20_000, 1))),
    )
    gain = task.appraise([measure(task, shop), measure(task, shops[0])]).gain
    assert gain({0: 5.0}) > gain({1: 5.0}) == 0
    training = task.train({"shop": buy(task, shop)[0], "classes": buy(task, shops[0])[0]})
    assert training.loss.market < 0.7 * training.loss.alone
    training.save(tmp_path / "model")
    error = np.mean((estimator(KIND.model(tmp_path / "model")).predict(x) - y) ** 2)
    unit = x / np.linalg.norm(x, axis=1, keepdims=True)
    best = np.mean((LinearRegression().fit(unit, y).predict(unit) - y) ** 2)
    assert error == pytest.approx(best, rel=0.1)


def test_a_learner_without_labels_can_only_measure(tmp_path, shops, stranger):
    task = learner(save(tmp_path, clusters(200, 0)[0]))
    found = [measure(task, shops[0]), measure(task, stranger)]
    assert found[0].score > found[1].score
    assert task.appraise(found).gain({0: 5.0}) == 0
    with pytest.raises(InputError, match="no labels"):
        task.train({})


def test_unsuitable_listings_are_explained(tmp_path, task):
    assert "columns" in task.mismatch(pb.Listing())
    narrow = publish(save(tmp_path, *clusters(50, 0, dimension=5)))
    assert "5 features, not 24" in task.mismatch(narrow.describe())


@pytest.mark.parametrize("radius", [0, 2, float("nan")])
def test_an_impossible_radius_breaks_the_protocol(task, shops, radius):
    listing = shops[0].describe()
    listing.preview_epsilon, listing.row_listing.radius = 3, radius
    with pytest.raises(ProtocolError, match="radius"):
        task.measure(listing, shops[0].measure)


def test_a_short_delivery_breaks_the_protocol(task, shops):
    with pytest.raises(ProtocolError, match="0 values"):
        task.inspect(
            measure(task, shops[0]), replace(buy(task, shops[0])[0].deliveries[0], chunks=[])
        )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "unbought", [MarketClassifier(model="linear"), MarketRegressor(model="linear")]
)
def test_the_estimators_pass_scikit_learns_checks(unbought):
    results = check_estimator(unbought, on_fail=None)
    assert len(results) > 40
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


def houses(count, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform([30, 1, 0], [250, 8, 80], (count, 3))
    return x, x @ [2000, 5000, -300] + 9000 * rng.standard_normal(count)


def test_the_own_model_keeps_what_unit_length_loses(folder, tmp_path):
    x, y = houses(100, 0)
    buyer = learner(save(folder, x, y), holdout=0.3)
    buyer.train({"shop": buy(buyer, publish(save(folder, *houses(5000, 1))))[0]}).save(tmp_path)
    new, _ = houses(50, 2)
    oracle, model = LinearRegression().fit(x, y).predict(new), estimator(KIND.model(tmp_path))
    np.testing.assert_allclose(model.predict(new), oracle, atol=9000)
    np.testing.assert_allclose(clone(model).fit(x, y).predict(new), oracle, atol=9000)


@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [
        (lambda y: y, lambda y: y + 1, "numbers them 1 to 4, and you 0 to 3"),
        (lambda y: y, lambda y: (y + 1) % 4, "numbers your classes in another order"),
        (lambda y: y, lambda y: np.array([1, 0, 3, 2])[y], "in another order"),
        (lambda y: y, lambda y: NAMES[2 + y % 2], "none of your classes"),
        (lambda y: y, lambda y: y / 2, "it predicts a number"),
    ],
)
def test_other_names_for_the_classes_are_a_mismatch_and_accuse_nobody(folder, ours, theirs, words):
    (x, y), (more, labels) = clusters(400, 0), clusters(8000, 1)
    task, shop = (
        learner(save(folder, x, ours(y)), 0, 0.3),
        publish(save(folder, more, theirs(labels))),
    )
    holding, checks = buy(task, shop, 3.0)
    assert not {"labels"} & set(failed(checks))
    for measured in (measure(task, shop), None):
        reviewed = task.review(measured, holding)
        assert reviewed.verdict == "useless"
        assert words in reviewed.note


def test_truth_values_trade_with_0_and_1(folder):
    (x, y), (more, labels) = clusters(40, 0, classes=2), clusters(8000, 1, classes=2)
    for ours, theirs in ((y > 0, labels), (y, labels > 0)):
        task, shop = learner(save(folder, x, ours), 0, 0.3), publish(save(folder, more, theirs))
        assert measure(task, shop).verdict == "useful"
        assert task.train({"shop": buy(task, shop)[0]}).loss.gain > 0.1


def test_a_sample_settles_what_a_preview_cannot_tell(folder, own, stranger):
    (x, y), (other, labels) = clusters(3000, 1), clusters(5000, 1, world=1)
    task, shop = learner(own, holdout=0.9), publish(save(folder, np.r_[x, other], np.r_[y, labels]))
    measured, (holding, _) = measure(task, shop), buy(task, shop, 3.0)
    assert measured.verdict == "cannot tell"
    assert task.next_sample(measured, None).gain(1.5) > 0
    assert task.next_sample(measured, holding) is None
    reviewed = task.review(measured, holding)
    assert (reviewed.verdict, reviewed.purity) == ("useful", 0.5)
    useless = measure(task, stranger)
    assert (useless.verdict, "resemble yours" in useless.note) == ("useless", True)


def test_a_preview_that_is_mostly_noise_calls_no_seller_useless(folder, task):
    path = save(folder, *clusters(60, 1))
    found = [measure(task, publish(path, preview_epsilon=0.5), 0.5) for _ in range(12)]
    assert min(each.purity for each in found) < 0.25
    assert "useless" not in [each.verdict for each in found]


def test_a_listing_with_no_preview_is_judged_and_audited_by_its_sample(folder, own):
    task, path = learner(own, holdout=0.9), save(folder, *clusters(8000, 1))
    for behaviour, complaints in (("inflate", ["dummy level"]), ("honest", [])):
        shop = publish(path, behaviour, preview_epsilon=0)
        measured = measure(task, shop, 0)
        delivery = Delivery(shop.describe(), 3.0, list(shop.chunks(3.0, [0])))
        assert (measured.verdict, measured.note) == ("cannot tell", "it has no preview")
        assert failed(task.inspect(measured, delivery)) == complaints
    assert task.next_sample(measured, None).gain(1.5) > 0
    assert task.appraise([measured, measured]).copy_of == {}
    assert task.review(measured, Holding("", [delivery])).verdict == "useful"
    with pytest.raises(RefusalError, match="no preview"):
        measure(task, shop)


def test_a_rung_sold_as_another_contradicts_the_sample(shops):
    listing = shops[0].describe()
    listing.preview_epsilon = 3

    def rung(said, true, shop=shops[0]):
        return SimpleNamespace(epsilon=said, chunk=next(shop.chunks(true, [0])))

    assert KIND.contradiction(listing, 0, rung(3.0, 3.0), rung(5.0, 5.0)) is None
    for lie in (rung(5.0, 3.0), rung(5.0, 5.0, shops[1])):
        assert "times the noise" in KIND.contradiction(listing, 0, rung(3.0, 3.0), lie)


@pytest.mark.parametrize("model", ["auto", "lightgbm:LGBMRegressor"])
def test_any_family_gives_quantiles_that_hold_their_share(tmp_path, model):
    shop, (fresh, y) = publish(save(tmp_path, *slopes(20_000, 1))), slopes(2000, 2)
    task = learner(save(tmp_path, *slopes(150, 0)), 0, 0.3, model=model, quantiles=[0.1, 0.9])
    training = task.train({"shop": buy(task, shop)[0]})
    training.save(tmp_path / "model")
    table = KIND.predict(tmp_path / "model", LearnerSettings(data=save(tmp_path, fresh)), {})
    assert training.loss.gain > 0
    assert 0.7 < np.mean((table["q0.1"] < y) & (y < table["q0.9"])) < 0.92


def test_few_rows_get_the_quantiles_of_the_mix_and_not_the_own_models(tmp_path):
    """The noise has two sharp peaks. The own model's errors blur them, and would overreach."""

    def peaked(count, seed):
        x, rng = slopes(count, seed)[0], np.random.default_rng(seed)
        signal = x @ np.linspace(-1, 1, x.shape[1]) / np.linalg.norm(x, axis=1)
        return x, 10 * signal + rng.choice([-1, 1], count)

    shop, held = publish(save(tmp_path, *peaked(20_000, 0))), []
    for seed in range(1, 7):
        task = learner(save(tmp_path, *peaked(1000, seed)), 0, 0.88, quantiles=[0.1, 0.9])
        held.append(task.train({"shop": buy(task, shop)[0]}).loss.scores["coverage"].market)
    assert np.mean(held) == pytest.approx(0.8, abs=0.05)


def test_a_class_that_only_the_held_out_rows_have_spoils_no_prediction(tmp_path, shops, stranger):
    x, y = clusters(300, 0)
    rows = pd.DataFrame(x).add_prefix("e").assign(y=y, time=np.datetime64("2024-01-01") + y)
    task = learner(save_table(tmp_path, rows), 0, "2024-01-04", label="y", vector=[*rows][:24])
    gain = task.appraise([measure(task, shops[0]), measure(task, stranger)]).gain
    assert 0 == gain({}) == gain({1: 5.0}) < gain({0: 5.0})


def test_a_large_seller_that_adds_little_is_not_needed_if_the_curve_is_nearly_flat(folder):
    def rows(count, seed):
        x, y = clusters(count, seed, dimension=64)
        return save(folder, x + 3 * np.random.default_rng(seed + 9).normal(size=x.shape), y)

    task = learner(rows(1200, 0), holdout=0.3)
    small, large = (measure(task, publish(rows(count, 1))) for count in (1000, 1300))
    assert "enough rows" not in small.note
    assert "enough rows" in large.note


def test_classes_in_another_letter_case_are_named(folder):
    x, y = clusters(4000, 0)
    names = np.array(["ant", "bee", "cat", "dog"])
    shop = publish(save(folder, x, np.char.title(names)[y]))
    assert "'Ant'; rename 'ant'" in measure(learner(save(folder, x, names[y])), shop).note
