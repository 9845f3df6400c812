"""Buying more rows of a mixed table."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from click.testing import CliRunner
from sklearn.base import clone
from sklearn.metrics import log_loss, roc_auc_score

from peer import ladder
from peer.base.errors import InputError, ProtocolError
from peer.cli.main import cli
from peer.home.settings import LearnerSettings
from peer.kinds.estimators import estimator
from peer.kinds.rows import KIND
from tests.row_markets import (
    buy,
    clusters,
    customers,
    failed,
    learner,
    measure,
    publish,
    save,
    save_table,
)
from tests.support import free_port

CLASSES = {"label": "default", "ignore": ["spend"]}
NUMBER = {"target": "spend", "ignore": ["default"], "kind": "rows"}
FRESH = customers(4000, 99)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


def buyer(folder, rows, terms=CLASSES):
    return learner(save_table(folder, rows), 0, 0.3, **terms)


def shop(folder, rows, terms=CLASSES, behaviour="honest", shown=None):
    return publish(save_table(folder, rows), behaviour, shown, **terms)


@pytest.fixture(scope="module")
def task(folder):
    return buyer(folder, customers(120, 0))


@pytest.fixture(scope="module")
def honest(folder):
    return shop(folder, customers(8000, 1))


def fresh_loss(folder, task, stocks, fresh=FRESH):
    task.train({str(at): buy(task, stock)[0] for at, stock in enumerate(stocks)}).save(folder / "m")
    model = estimator(KIND.model(folder / "m"))
    if hasattr(model, "classes_"):
        return log_loss(fresh["default"], model.predict_proba(fresh))
    return np.mean((model.predict(fresh) - fresh["spend"]) ** 2)


def test_a_table_is_bought_as_it_is_and_helps_on_fresh_rows(folder):
    task, seller = buyer(folder, customers(100, 0)), shop(folder, customers(8000, 1))
    measured = measure(task, seller)
    assert measured.verdict == "useful"
    assert task.appraise([measured]).gain({0: 5.0}) > 0.01
    tasks = [task, *(buyer(folder, customers(100, seed)) for seed in (2, 3))]
    market, alone = (sum(fresh_loss(folder, t, held) for t in tasks) for held in ([seller], []))
    assert market < 0.94 * alone


def test_columns_meet_by_name_whatever_each_seller_has(folder, task):
    first = customers(8000, 1).drop(columns=["job"]).assign(height=np.arange(8000) % 50)
    second = customers(8000, 2).drop(columns=["age"]).iloc[:, ::-1]
    second = second.assign(job=second["job"].str.lower()).rename(columns={"job": " JOB"})
    sellers = [shop(folder, rows) for rows in (first, second)]
    one, both = (fresh_loss(folder, task, sellers[:count]) for count in (1, 2))
    assert both < 0.98 * one
    assert both < 0.95 * fresh_loss(folder, task, [])


def test_a_class_too_rare_to_name_is_still_learnt(folder):
    rows = customers(4000, 1)
    seller = shop(folder, rows, CLASSES | {"classes": ["no"]})
    task = buyer(folder, customers(100, 0))
    assert fresh_loss(folder, task, [seller]) < 0.96 * fresh_loss(folder, task, [])


@pytest.mark.parametrize("terms", [CLASSES, NUMBER])
def test_a_useless_seller_does_next_to_no_harm(folder, terms):
    rows, task = customers(8000, 1), buyer(folder, customers(300, 0), terms)
    rows[["default", "spend"]] = customers(8000, 2)[["default", "spend"]]
    assert fresh_loss(folder, task, [shop(folder, rows, terms)]) < 1.01 * fresh_loss(
        folder, task, []
    )


@pytest.mark.parametrize(
    ("behaviour", "check"),
    [
        ("inflate", "dummy level"),
        ("tailor", "overlap"),
        ("borrow", "delivery"),
        ("noise", "labels"),
    ],
)
def test_each_liar_is_caught_by_a_sample(folder, honest, behaviour, check):
    task, rows = buyer(folder, customers(400, 0)), customers(8000, 3)
    rung = KIND.sample_rung(5.0)
    # Shuffled labels agree by luck about once in 4,000 draws.
    draws = (buy(task, shop(folder, rows, CLASSES, behaviour, honest), rung) for _ in range(2))
    assert [check] in (failed(checks)[:1] for _, checks in draws)


def test_a_seller_of_weak_columns_or_another_outcome_is_not_accused(folder):
    task, rows = buyer(folder, customers(400, 0)), customers(8000, 1)
    weak = shop(folder, rows[["owner", "default", "spend"]])
    other = rows.assign(churn=customers(8000, 2)["default"]).drop(columns="default")
    other = shop(folder, other, {"label": "churn", "ignore": ["spend"]})
    opposite = shop(folder, rows.assign(default=rows["default"].map({"yes": "no", "no": "yes"})))
    assert not any("labels" in failed(buy(task, seller)[1]) for seller in (weak, other, opposite))
    measured = measure(task, other)
    assert (measured.verdict, measured.note) == (
        "cannot tell",
        "it predicts 'churn', and you 'default'",
    )


def test_a_seller_that_shares_only_an_idle_column_is_useless(folder):
    own, theirs = (customers(n, n).assign(shoe=np.arange(n) % 7) for n in (900, 4000))
    measured = measure(buyer(folder, own), shop(folder, theirs[["shoe", "default", "spend"]]))
    assert (measured.verdict, "say little" in measured.note) == ("useless", True)


def test_listings_that_cannot_meet_say_why(folder, task, honest):
    def why(task, stock):
        listing = stock.describe()
        listing.preview_epsilon = 3
        return task.mismatch(listing)

    embeddings = save(folder, *clusters(500, 0))
    assert "lists embeddings" in why(task, publish(embeddings))
    assert "lists a mixed table" in why(learner(embeddings), honest)
    renamed = customers(2000, 1)[["age", "default", "spend"]].rename(columns={"age": "years"})
    assert "none of your columns, but 'years'" in why(task, shop(folder, renamed))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda table: table.columns[0].knots.reverse(), "do not rise"),
        (lambda table: table.columns[0].knots.append(float("nan")), "do not rise"),
        (lambda table: table.columns[0].categories.append("a"), "both"),
        (lambda table: table.columns[2].categories.append("z"), "dimension"),
        (lambda table: table.columns.add(name="age"), "named apart"),
        (lambda table: setattr(table, "schema_budget", 1), "spent more"),
        (lambda table: setattr(table, "schema_budget", float("nan")), "spent more"),
    ],
)
def test_a_broken_table_listing_breaks_the_protocol(task, honest, spoil, words):
    listing = honest.describe()
    listing.preview_epsilon = 3
    spoil(listing.table_listing)
    with pytest.raises(ProtocolError, match=words):
        task.measure(listing, honest.measure)


def test_files_and_frames_are_read_by_name_and_alike(folder, task, honest):
    task.train({"shop": buy(task, honest)[0]}).save(folder / "named")
    model, new = (
        estimator(KIND.model(folder / "named")),
        FRESH[:50].drop(columns=["default", "spend"]),
    )
    new.loc[0, "job"] = "one that nobody has"
    expected = model.predict_proba(new)
    settings = LearnerSettings(data=save_table(folder, new.iloc[:, ::-1]), **CLASSES)
    assert np.allclose(
        KIND.predict(folder / "named", settings, {})["probability_yes"], expected[:, 1]
    )
    assert np.allclose(model.predict_proba(pl.from_pandas(new.iloc[:, ::-1])), expected)
    assert np.allclose(model.predict_proba(new.astype({"job": "category"})[7:8]), expected[7:8])
    with pytest.raises(InputError, match="one column named each of 'age'"):
        model.predict(new.drop(columns="age"))
    with pytest.raises(InputError, match="by name"):
        model.predict(new.to_numpy())
    few = customers(40, 5)
    with pytest.warns(UserWarning, match="ignores 'customer_id', 'default', 'spend'"):
        assert clone(model).fit(few, few["default"]).score(FRESH, FRESH["default"]) > 0.7
    exported = KIND.export(folder / "named", {})
    assert len(exported["shop/slots"]) == len(exported["shop/mean"])
    assert "job=a" in exported["shop/slots"]


def test_a_model_of_embeddings_checks_a_frames_column_names(folder):
    x, y = clusters(60, 0, dimension=5)
    rows = pd.DataFrame(x, columns=[f"e{at}" for at in range(5)])
    learner(save_table(folder, rows.assign(y=y)), 0, 0.3, label="y").train({}).save(folder / "e")
    model = estimator(KIND.model(folder / "e"))
    assert np.allclose(model.predict_proba(rows.iloc[:, ::-1]), model.predict_proba(x))
    with pytest.raises(InputError, match="'e4'"):
        model.predict(rows.rename(columns={"e4": "e5"}))


@pytest.mark.parametrize(("preview", "epsilon"), [(ladder.LN10, None), (0, None), (0, 5)])
def test_a_table_market_runs_from_raw_files_to_predictions(market, preview, epsilon):
    seller = market.peer("bank", address=f"127.0.0.1:{free_port()}")
    listing = {"name": "x", "epsilon": 5, "preview_epsilon": preview, "cost": 0.1}
    seller.publish(data=save_table(market.folder, customers(8000, 1)), **CLASSES, **listing)
    seller.trust(market.learner.card())
    market.learner.trust(seller.card())
    market.start(seller)
    own = save_table(market.folder, customers(200, 0))
    terms = {"model": "linear", "value": 1e5, "budget": 5e3, "epsilon": epsilon}
    result = market.learner.buy(data=own, **CLASSES, **terms)
    assert (result.sellers[0].verdict, result.sellers[0].bought) == ("useful", True)
    assert (result.loss.metric, result.loss.rows) == ("log loss", 200)
    assert market.learner.predict()["in_sample"].all()
    risk = market.learner.predict(save_table(market.folder, FRESH))["probability_yes"]
    assert roc_auc_score(FRESH["default"], risk) > 0.77
    broken, scores = save_table(market.folder, FRESH.assign(age="old")), market.folder / "out.csv"
    words = ["predict", broken, "--home", market.learner.home.path, "-o", scores]
    ran = CliRunner().invoke(cli, [*map(str, words)])
    assert (ran.exit_code, len(pd.read_csv(scores))) == (3, len(FRESH))
    assert "column 'age' does not read as it did in training" in ran.stderr
