"""A bank's table, whether it buys rows or columns by id: honest losses, and a model to deploy."""

import pickle
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from scipy.special import expit
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import VotingClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import check_estimator

from peer.base.errors import InputError
from peer.home.holdings import Holding
from peer.home.settings import LearnerSettings
from peer.kinds import estimators, named
from tests import row_markets
from tests.keyed_markets import Listed, selling
from tests.row_markets import save_table

pytestmark = pytest.mark.filterwarnings("ignore:the model ignores")

KINDS = ["rows", "keyed"]
FEATURES = ["Age", "job"]


def people(count, start=0):
    """`spend` and `bad` follow `Age` and `job`, and `debt`, which only a keyed seller has."""
    rng = np.random.default_rng([count, start])
    age, debt, job = rng.normal(size=count), rng.normal(size=count), rng.integers(0, 4, count)
    signal = age + debt + 1.5 * (job == 2)
    return pd.DataFrame(
        {
            "id": np.arange(count) + start,
            "Age": age.round(4),
            "job": np.array(["cook", "clerk", "nurse", "smith"])[job],
            "debt": debt,
            "spend": signal + 0.3 * rng.normal(size=count),
            "bad": np.where(signal > rng.logistic(size=count), "yes", "no"),
        }
    )


EVERYONE = people(8000)
OWN, FRESH = {"rows": EVERYONE[:60], "keyed": EVERYONE[:1500]}, EVERYONE[4000:]


class Bank:
    def __init__(self, folder):
        self.folder, self._held = folder, {}

    def settings(self, kind, table, outcome, **more):
        terms = {"label" if outcome == "bad" else "target": outcome, "model": "linear"}
        if kind == "keyed":
            terms |= {"id": "id", "features": FEATURES}
        else:
            unused = {"debt", "bad", "spend"} & {*table} - {outcome}
            terms |= {"kind": "rows", "ignore": sorted(unused)}
        return LearnerSettings(data=save_table(self.folder, table), **terms | more)

    def task(self, kind, table, outcome, **more):
        return named(kind).task(self.settings(kind, table, outcome, **more), 0)

    def listed(self, table, columns=("debt",), **terms):
        return Listed(selling(save_table(self.folder, table), [*columns], **terms))

    def held(self, kind, outcome):
        if kind == "keyed":
            key = kind
            self._held[key] = self._held.get(key) or self.listed(EVERYONE).holding()
        elif (key := outcome) not in self._held:
            path = save_table(self.folder, people(8000, 10**6)[[*FEATURES, outcome]])
            terms = {"label": "bad"} if outcome == "bad" else {"target": outcome, "kind": kind}
            stock = row_markets.publish(path, **terms)
            self._held[key] = row_markets.buy(self.task(kind, OWN[kind], outcome), stock)[0]
        return {"s": self._held[key]}

    def train(self, kind, outcome, table=None, held=None, **more):
        """The loss, and the model as it is stored."""
        task = self.task(kind, OWN[kind] if table is None else table, outcome, **more)
        training = task.train(self.held(kind, outcome) if held is None else held)
        training.save(self.folder / "model")
        return training.loss, named(kind).model(self.folder / "model")

    def model(self, *given, **more):
        return estimators.estimator(self.train(*given, **more)[1])


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    return Bank(tmp_path_factory.mktemp("bank"))


def error(model, table=FRESH):
    return np.mean((model.predict(table) - table.spend) ** 2)


def visits(column):
    """Ten visits of each of 100 patients, which differ only a little."""
    table = EVERYONE[:100].loc[np.repeat(range(100), 10)]
    age = table.Age + 0.001 * np.random.default_rng(0).normal(size=1000)
    return table.assign(Age=age, **{"id": np.arange(1000), column: table.id})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("column", "terms"), [("patient_id", {}), ("case", {"person": "case"})])
def test_a_persons_rows_are_held_out_together(bank, kind, column, terms):
    loss, stored = bank.train(kind, "bad", visits(column), {}, model="auto", **terms)
    fresh = log_loss(FRESH.bad, estimators.estimator(stored).predict_proba(FRESH))
    assert fresh < 0.68
    assert loss.alone == pytest.approx(fresh, rel=0.25)


def test_errors_count_persons_and_a_linear_score_leaves_a_person_out(bank):
    by_person, by_row = (
        bank.train("keyed", "spend", EVERYONE.loc[np.repeat(range(1000), copies)])[0]
        for copies in (9, 1)
    )
    assert by_person.rows == 9 * by_row.rows
    assert by_person.gain_error == pytest.approx(by_row.gain_error, rel=0.25)
    rng = np.random.default_rng(0)
    x, y = (np.repeat(rng.normal(size=shape), 10, axis=0) for shape in ((30, 40), 30))
    path = row_markets.save(bank.folder, x, y, who=np.repeat(range(30), 10))
    loss = row_markets.learner(path, holdout=0.3, person="who").train({}).loss
    assert loss.alone > 0.7 * y.var()


@pytest.mark.parametrize("kind", KINDS)
def test_a_date_holds_out_the_later_rows(bank, kind):
    table = EVERYONE[:400].assign(time=np.datetime64("2024-01-01") + np.arange(400))
    table["spend"] += 10 * (table.time >= "2024-12-01")
    loss = bank.train(kind, "spend", table[::-1], {}, holdout="2024-12-01")[0]
    assert loss.rows == 65
    assert loss.alone > 80
    with pytest.raises(InputError, match="`holdout`"):
        bank.task(kind, table, "spend", holdout="2030-01-01")


def test_strangers_are_scored_as_by_the_own_model_and_a_loyal_buyer_as_a_new_one(bank):
    """Every training id is in each edition. Only the newest has `joined`, and none `strangers`."""
    joined, strangers = EVERYONE[2000:5000], EVERYONE[5000:]
    sizes = 2000, 2000, 5000
    deliveries = [bank.listed(EVERYONE[:size]).delivery() for size in sizes]
    own, new, loyal = (
        bank.train("keyed", "spend", held={"s": Holding("s", held)} if held else {})[1]
        for held in ([], deliveries[-1:], deliveries)
    )
    models = [estimators.estimator(each) for each in (own, new, loyal)]
    alone, _, market = (error(model, strangers) for model in models)
    assert market < 1.1 * alone
    alone, newcomer, market = (error(model, joined) for model in models)
    assert market < 1.04 * newcomer < 0.7 * alone
    _, newcomer, market = (error(model, EVERYONE[1500:2000]) for model in models)
    assert market < 0.9 * newcomer
    listed = loyal.predict(bank.settings("keyed", EVERYONE, "spend"))["listed"]
    assert listed[5000:].mean() < 0.3 < 0.7 < listed[:5000].mean()


def test_an_edition_is_valued_on_the_ids_to_score(bank):
    table = EVERYONE[:6000].assign(spend=EVERYONE.spend[:1500])
    task = bank.task("keyed", table, "spend")
    old, new = (bank.listed(EVERYONE[:size], epsilon=8).holding(8.0) for size in (1500, 6000))
    reviewed = [task.review(None, each) for each in (old, new)]
    assert [each.measures["ids to score held"] for each in reviewed] == pytest.approx(
        [0, 1], abs=0.05
    )
    few, every = (task.appraise([each]).gain({0: 8.0}) for each in reviewed)
    assert few == pytest.approx(every / 4, rel=0.25)
    assert task.appraise([task.review(reviewed[1], old)]).gain({0: 8.0}) > 0.6 * every


def test_a_seller_of_few_of_the_ids_is_sampled_and_useful(bank):
    table = people(20_000)
    table["spend"] = 3 * table.debt * (table.id < 1000) + table.Age.to_numpy()[::-1]
    task = bank.task("keyed", table, "spend")
    listed = bank.listed(pd.concat([table[:1000], people(4000, 10**6)]), epsilon=8)
    assert listed.measured(task).verdict != "useless"
    assert task.review(None, listed.holding(8.0)).verdict == "useful"


def test_a_column_of_many_categories_uses_every_cell(bank):
    table = people(12_000).assign(district=lambda t: [f"d{at % 15}x" for at in t.id])
    table["spend"] = np.sin(table.id % 15 * 2.0)
    held = {"s": bank.listed(table, ["district"], epsilon=8).holding(8.0)}
    assert bank.train("keyed", "spend", table, held)[0].gain > 0.85


def test_a_learner_with_enough_rows_is_told_so_for_free(bank):
    path = save_table(bank.folder, people(8000, 10**6)[[*FEATURES, "bad"]])
    stock = row_markets.publish(path, label="bad")
    few, many = (
        row_markets.measure(bank.task("rows", EVERYONE[:n], "bad"), stock) for n in (60, 2000)
    )
    assert (few.verdict, many.verdict) == ("useful", "useless")
    assert many.note.startswith("you already have enough rows")
    table = EVERYONE[:300].assign(score=EVERYONE.spend)
    scored = row_markets.measure(bank.task("rows", table, "bad", baseline="score"), stock)
    assert scored.note.startswith("you already have enough rows")


@pytest.mark.parametrize("kind", KINDS)
def test_a_column_that_reads_otherwise_is_named(bank, kind):
    model, new = bank.model(kind, "spend"), FRESH[:200]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.predict(new.assign(job=["judge", *new.job[1:]]))
    for name, cells in [("job", "J" + new.job), ("Age", np.nan), ("Age", new.Age + 2000)]:
        with pytest.warns(UserWarning, match=f"column '{name}'"):
            model.predict(new.assign(**{name: cells}))
    told = (
        pytest.warns(match="'Age'") if kind == "rows" else pytest.raises(InputError, match="'Age'")
    )
    with told:
        model.predict(new[:1].assign(Age="R3"))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [100, 300, 1_000, 8_000])
def test_a_column_of_many_categories_raises_no_false_alarm(bank, kind, count):
    places = np.random.default_rng(0).permutation(len(EVERYONE)) % count
    table = EVERYONE.assign(job=[f"trade {at}" for at in places])
    model = bank.model(kind, "spend", table[: 200 if kind == "rows" else 4000], {}, person="")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.predict(table[4000:])


def test_a_seller_gains_nothing_by_what_the_learners_own_postcodes_tell(bank):
    postcode = EVERYONE.id % 200
    wealth = np.random.default_rng(0).normal(size=200)[postcode]
    table = EVERYONE.assign(job=[f"N{at}" for at in postcode], wealth=wealth)
    table["spend"] = 2 * wealth + EVERYONE.debt
    held = {"s": bank.listed(table, ["wealth"]).holding()}
    loss = bank.train("keyed", "spend", table, held, person="")[0]
    assert (loss.alone, loss.gain) == pytest.approx((1.03, 0), abs=0.12)


def test_rows_that_share_an_id_get_a_score_each(bank):
    orders = FRESH[:1].loc[[4000, 4000]].assign(Age=[0.0, 1.0])
    scores = bank.train("keyed", "spend")[1].predict(bank.settings("keyed", orders, "spend"))
    assert np.diff(scores["prediction"]) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("kind", KINDS)
def test_a_target_that_is_never_negative_is_never_predicted_so(bank, kind):
    table = OWN[kind].assign(spend=OWN[kind].spend.clip(lower=0))
    assert bank.model(kind, "spend", table).predict(FRESH.assign(Age=FRESH.Age - 2)).min() == 0


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("outcome", ["spend", "bad"])
def test_nothing_is_gained_over_a_baseline_that_knows_it_all(bank, kind, outcome):
    table = OWN[kind]
    signal = table.Age + table.debt + 1.5 * (table.job == "nurse")
    table = table.assign(score=signal if outcome == "spend" else expit(-signal))
    loss = bank.train(kind, outcome, table, baseline="score")[0]
    assert loss.gain < 0.02 + 2 * loss.gain_error
    assert loss.alone < 1.1 * loss.baseline
    if kind == "rows":
        known = log_loss(table.bad, expit(signal)), np.mean((table.spend - signal) ** 2)
        assert loss.baseline == pytest.approx(known[outcome == "spend"])


def test_the_features_join_a_pipeline_by_name(bank):
    features = estimators.transformer(bank.train("keyed", "bad")[1])
    assert features.get_feature_names_out().tolist() == ["s.(listed)", "s.debt"]
    columns = ColumnTransformer([("own", "passthrough", ["Age"]), ("bought", features, "id")])
    pipeline = make_pipeline(columns, LogisticRegression()).set_output(transform="pandas")
    own = OWN["keyed"]
    risk = clone(pipeline).fit(own, own.bad).predict_proba(FRESH)[:, 1]
    assert roc_auc_score(FRESH.bad, risk) > roc_auc_score(FRESH.bad, FRESH.Age) + 0.03
    found = features.set_output(transform="pandas").transform(FRESH)
    assert found.index.equals(FRESH.index)
    assert found["s.debt"].corr(FRESH.debt) > 0.65
    assert features.transform(people(500, 10**6))["s.(listed)"].mean() < 0.3


def test_a_row_sellers_score_holds_none_of_the_learners_targets(bank):
    shuffled = OWN["rows"].assign(spend=OWN["rows"].spend.to_numpy()[::-1])
    for table in (OWN["rows"], shuffled):
        features = estimators.transformer(bank.train("rows", "spend", table)[1])
        score = features.set_output(transform="pandas").fit_transform(FRESH)["s.score"]
        assert score.corr(FRESH.Age + 1.5 * (FRESH.job == "nurse")) > 0.8


@pytest.mark.parametrize("kind", KINDS)
def test_a_users_estimator_gets_the_users_columns(bank, kind):
    columns = [("a", "passthrough", ["Age"]), ("b", OneHotEncoder(), ["job"])]
    by_name = make_pipeline(ColumnTransformer(columns), LinearRegression())
    for given in (by_name, LinearRegression()):
        found = error(bank.model(kind, "spend", model=given))
        assert found < (0.7 if kind == "keyed" else 1.3)
    if kind == "keyed":
        falling = LGBMRegressor(monotone_constraints=[-1, 0], n_estimators=20, verbose=-1, n_jobs=1)
        model = bank.model(kind, "spend", model=falling)
        assert (model.predict(FRESH.assign(Age=1)) <= model.predict(FRESH.assign(Age=-1))).all()


@pytest.mark.parametrize("kind", KINDS)
def test_an_estimator_names_its_inputs_and_weighs_rows(bank, kind):
    model = bank.model(kind, "spend")
    assert model.feature_names_in_.tolist() == ["id"] * (kind == "keyed") + FEATURES
    effects = dict(zip(model.coef_names_, model.coef_[0], strict=True))
    assert effects["job=nurse"] - effects["job=cook"] == pytest.approx(1.5, abs=0.4)
    table, is_high = EVERYONE[:600], np.arange(600) % 2
    model.fit(table, table.spend + 10 * is_high, sample_weight=0.1 + 0.8 * is_high)
    assert np.mean(model.predict(FRESH) - FRESH.spend) == pytest.approx(9, abs=0.2)


@pytest.mark.parametrize("kind", KINDS)
def test_a_voting_classifier_keeps_the_bought_data(bank, kind):
    model, own = bank.model(kind, "bad"), OWN[kind]
    votes = VotingClassifier([("market", model)], voting="soft").fit(own, own.bad)
    direct = clone(model).fit(own, own.bad)
    assert np.allclose(votes.predict_proba(FRESH), direct.predict_proba(FRESH))
    if kind == "rows":
        with pytest.warns(match="bought data is not used"):
            model.fit(own, own.bad.map({"yes": "late", "no": "paid"}))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the bought data is not used")
@pytest.mark.parametrize(("kind", "outcome"), [("rows", "bad"), ("keyed", "spend")])
@pytest.mark.parametrize("make", [estimators.estimator, estimators.transformer])
def test_what_was_bought_passes_scikit_learns_checks(bank, kind, outcome, make):
    results = check_estimator(make(bank.train(kind, outcome)[1]), on_fail=None)
    assert len(results) > 40
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


@pytest.mark.slow
def test_a_pickle_predicts_with_no_home_and_no_network_code(bank, tmp_path):
    stored, new = [bank.train(kind, "spend")[1] for kind in KINDS], FRESH[:5].to_dict("list")
    models = [*map(estimators.estimator, stored)]
    pickled = models, [*map(estimators.transformer, stored)], new
    (tmp_path / "model").write_bytes(pickle.dumps(pickled))
    program = (
        "import pickle, sys; models, features, new = pickle.load(open(sys.argv[1], 'rb'));"
        "[each.transform(new) for each in features];"
        "print([each.predict(new).tolist() for each in models], end='');"
        "assert not {'grpc', 'cryptography', 'nacl'} & {*sys.modules}"
    )
    ran = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "model"], capture_output=True, text=True
    )
    assert (ran.stderr, ran.stdout) == ("", str([each.predict(new).tolist() for each in models]))


def test_the_choices_of_ample_rows_serve_a_model_of_them_all(bank):
    table = people(15_000)
    loss, stored = bank.train("rows", "spend", table)
    assert (loss.rows, stored.stack.rows) == (4500, 15_000)
    assert error(estimators.estimator(stored)) == pytest.approx(1.09, abs=0.08)


def vectors(table):
    """The table with numbered columns as its only features, which makes it an embedding."""
    return table[["id", "spend"]].assign(f0=table.Age, f1=table.debt)


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
@pytest.mark.parametrize("kind", [*KINDS, "embeddings"])
def test_a_prediction_keeps_its_rows_place_when_others_are_left_out(bank, caplog, kind, suffix):
    table = EVERYONE[:408].assign(part=["sme", "retail", "retail", "retail"] * 102)
    if kind == "embeddings":
        kind, table = "rows", vectors(table).assign(part=table.part)
    terms = {"where": "part=retail", "ignore": sorted({"part", "debt", "bad"} & {*table})}
    stored = bank.train(kind, "spend", table, {}, **terms)[1]
    settings = bank.settings(kind, table, "spend", **terms)
    everyone = stored.predict(settings)["prediction"]
    new, path = table[:9].reindex([0, 1, -1, 2, 3, 4, 5, 8]), bank.folder / f"new{suffix}"
    getattr(new, f"to_{suffix[1:].replace('xlsx', 'excel')}")(path, index=False)
    found = stored.predict(settings.model_copy(update={"data": path}))
    assert found["prediction"] == pytest.approx(everyone[:4])
    if kind == "rows":
        assert found["row"].tolist() == [2, 4, 5, 7]
    assert "4 of 8 rows have no prediction: they are outside `where`" in caplog.text


BY_POSITION = {
    "keyed": {"id": 1, "features": [2, 3], "baseline": 4, "target": 5},
    "rows": {"categorical": [3], "baseline": 4, "target": 5, "ignore": [6]},
    "vector": {"vector": [3, 4], "target": 2},
    "embeddings": {"target": 2},
}


@pytest.mark.parametrize("case", BY_POSITION)
def test_a_model_reads_by_name_what_it_was_given_by_position(bank, case):
    kind, terms = "keyed" if case == "keyed" else "rows", BY_POSITION[case]
    table = EVERYONE[:300] if case in KINDS else vectors(EVERYONE[:300])
    stored = bank.train(kind, "spend", table, {}, **terms)[1]
    moved = table.copy()
    moved.insert(0, "f9", np.linspace(0, 1, 300))
    before, after = (
        stored.predict(bank.settings(kind, t, "spend", **terms)) for t in (table, moved)
    )
    np.testing.assert_equal(after, before)
    renamed = table.rename(columns={"Age": "height", "f0": "f7"})
    with pytest.raises(InputError, match=r"(?i)'(age|f0)'"):
        stored.predict(bank.settings(kind, renamed, "spend", **terms))


def test_a_model_finds_an_id_column_that_has_no_name(bank):
    table = EVERYONE[:300].rename(columns={"id": ""})
    stored = bank.train("keyed", "spend", table, {}, id=1)[1]
    found = stored.predict(bank.settings("keyed", table, "spend", id=1))
    assert found["column 1"].tolist() == [*map(str, range(300))]


@pytest.mark.parametrize(("name", "count"), [("Total", 1), ("Total", 5), ("Everyone", 20)])
def test_a_closing_total_is_not_scored(bank, caplog, name, count):
    new = FRESH[:count].assign(Age=FRESH.Age.abs())
    new = pd.concat([new, pd.DataFrame([{"id": name, "Age": new.Age.sum()}])])
    found = bank.train("rows", "spend", held={})[1].predict(bank.settings("rows", new, "spend"))
    assert found["row"].tolist() == [*range(1, count + 1)]
    assert f"1 of {count + 1} rows have no prediction" in caplog.text


def test_a_closing_total_of_embeddings_is_not_scored(bank):
    stored = bank.train("rows", "spend", vectors(EVERYONE[:100]), {})[1]
    new = vectors(FRESH[:3]).assign(id=["a", "b", "Total"]).drop(columns="spend")
    assert stored.predict(bank.settings("rows", new, "spend"))["row"].tolist() == [1, 2]


def test_a_last_row_whose_category_sounds_like_a_total_is_scored(bank):
    table = EVERYONE[:100][["job", "Age", "spend"]].replace("cook", "Average")
    stored = bank.train("rows", "spend", table, {})[1]
    new = table[:3].assign(job=["clerk", "nurse", "Average"])
    assert stored.predict(bank.settings("rows", new, "spend"))["row"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("zeros", [0, 0.6])
def test_a_column_in_thousands_is_named_but_a_poorer_or_small_batch_is_not(bank, kind, zeros):
    income = np.exp(10 + EVERYONE.Age / 2).where(EVERYONE.id % 10 >= 10 * zeros, 0)
    table = EVERYONE.assign(Age=income)
    model, new = bank.model(kind, "spend", table[:300], {}), table[4000:]
    for rows in (new, new[:20]):
        with pytest.warns(UserWarning, match=r"column 'Age'.* another unit"):
            model.predict(rows.assign(Age=rows.Age / 1000))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for rows in (new.assign(Age=new.Age / 5), new.nsmallest(20, "Age"), new[:2].assign(Age=1)):
            model.predict(rows)


@pytest.mark.parametrize("kind", KINDS)
def test_fitting_again_names_a_column_that_it_ignores(bank, kind):
    model, own = bank.model(kind, "spend"), OWN[kind]
    x = own[model.feature_names_in_]
    with pytest.warns(UserWarning, match="the model ignores 'debt', as"):
        model.fit(x.assign(debt=own.debt), own.spend)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.fit(x.assign(patient_id=own.id // 2), own.spend)
