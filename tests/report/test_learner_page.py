import json

import numpy as np
import pytest
from click.testing import CliRunner

from peer.base.errors import InputError, PeerError
from peer.cli.buying import buy, survey
from peer.cli.markets import testbed as run_testbed
from peer.cli.report import report
from peer.learner.results import Similarity
from peer.models.loss import Loss
from peer.report.buying import BuyingSummary, Outcome
from peer.report.page import write_result
from tests.report import made_up
from tests.report.reading import Page
from tests.row_markets import learner, save


def run(command, *arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


def buying(market):
    task = [market.task["data"], "--target", "y", "--value", 10_000, "--budget", 900]
    return [*task, "--home", market.learner.home.path]


@pytest.mark.slow
def test_a_purchase_s_page_agrees_with_its_json(market, tmp_path):
    market.seller("north", 0)
    market.seller("south", 1)
    market.seller("dear", 0, min_price=5000)
    path = tmp_path / "new folder" / "deal.html"
    result = json.loads(run(buy, *buying(market), "--json", "--report", path).stdout)

    page, gain = Page(path), 1 - result["loss"]["market"] / result["loss"]["alone"]
    assert page.headlines[0].startswith("Bought from 2 sellers")
    assert f"for {result['spent']:,.2f} of a budget" in page.headlines[0]
    assert f"{gain:.1%} ±" in page.text
    assert page.charts == ["loss", "pay", "relevance", "similarity", "negotiation", "gain_and_cost"]
    for seller in result["sellers"][:2]:
        pay = [seller["paid"] - seller["bonus"], seller["bonus"], seller["paid"]]
        assert " ".join(f"{amount:,.2f}" for amount in pay) in page.text
        assert seller["checks"]
        assert all(check["evidence"] in page.text for check in seller["checks"])
    assert "Not bought useful it declined every offer" in page.text
    assert path.stat().st_mode & 0o077 == 0


def test_a_page_credits_the_data_that_is_already_held(market, tmp_path):
    market.seller("north")
    market.buy(epsilon=4.1)
    again = [*buying(market), "--epsilon", 4.1, "--again", "--report", tmp_path / "a.html"]
    loss = json.loads(run(buy, *again, "--json").stdout)["loss"]
    page, gain = Page(tmp_path / "a.html"), 1 - loss["market"] / loss["alone"]
    assert page.headlines == ["Nothing new was bought: you hold all that would help."]
    assert f"{gain:.1%} ±" in page.text
    assert "loss" in page.charts
    assert "Already held" in page.text
    assert "stays as it was" not in page.text


def test_the_terminal_keeps_rounds_and_measures_for_verbose(market):
    market.seller("north")
    told = run(buy, *buying(market), "--model", "linear").stdout
    in_full = run(buy, *buying(market), "--model", "linear", "--verbose").stdout
    for always in ("Your data", "north", "Shapley value", "Bought from 1 seller"):
        assert always in told
    for detail in ("Accepted by", "dummies", "The audit"):
        assert (detail in told, detail in in_full) == (False, True)


def test_a_survey_of_one_seller_has_a_page(market, tmp_path):
    market.seller("north")
    run(survey, *buying(market), "--report", tmp_path / "survey.html")
    page = Page(tmp_path / "survey.html")
    assert page.headlines == ["1 of 1 sellers would help."]
    assert page.charts == []  # there is nobody to compare it with


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("learner.csv", "end it with .html"), ("learner.csv/page.html", "cannot write")],
)
def test_a_page_that_cannot_be_written_stops_the_command_first(market, tmp_path, name, complaint):
    market.seller("north")
    data = market.task["data"].read_bytes()
    for command, arguments in ((buy, buying(market)), (run_testbed, ["missing.toml"])):
        with pytest.raises(PeerError, match=complaint):
            run(command, *arguments, "--report", tmp_path / name)
    assert market.learner.ledger() == []
    assert market.task["data"].read_bytes() == data


def test_a_home_with_nothing_to_show_says_what_to_run(market, tmp_path):
    with pytest.raises(InputError, match="peer survey --report"):
        run(report, market.learner.home.path, "-o", tmp_path / "page.html")
    assert not (tmp_path / "page.html").exists()


def test_a_dry_run_counts_the_bonus_in_its_cost(tmp_path):
    write_result(made_up.dry_run(["only"], 1), tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert "for 10.00 plus a bonus of up to about 25.00, to remove about 40.0%" in page.headlines[0]
    assert "10.00 in prices, the rest a bonus; at most 2,000.00" in page.text
    assert "pay" not in page.charts


def test_nothing_bought_is_a_page_too(tmp_path):
    nothing = {
        "stage": "purchase",
        "loss": Loss(alone=0.25, market=0.25, metric="error rate"),
        "sellers": [made_up.seller("gone", None, audit="unreachable", note="it did not answer")],
        "similarity": Similarity(names=[], matrix=[]),
    }
    write_result(made_up.survey(["gone"]).model_copy(update=nothing), tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert page.headlines == ["Nothing was bought: no seller has data that would help."]
    assert "a loss of 25.0%" in page.text
    assert "Unavailable it did not answer" in page.text


def test_a_purchase_that_did_harm_says_so():
    harm = made_up.purchase(["a"], 1).model_copy(update={"loss": Loss(alone=2, market=2.1)})
    assert harm.headline.endswith("went from 2 to 2.1, 5.0% higher.")


def test_the_deal_is_the_round_that_replaced_a_failed_plan():
    result = made_up.dry_run(["a", "b"], 1)
    sellers = [
        made_up.seller("a", 1, audit="failed", bought=True, deal="d"),
        made_up.seller("b", 2, bought=True, deal="e", paid=400),
    ]
    first = result.negotiation[0]
    update = {"stage": "purchase", "sellers": sellers, "epsilon": first.epsilon, "price": 400}
    summary = BuyingSummary(result.model_copy(update=update))
    assert (result.plan.round, summary.final_round) == (2, 1)
    assert [each.outcome for each in summary.outcomes] == [Outcome.FAILED, Outcome.BOUGHT]


@pytest.mark.parametrize(("step", "metric"), [(1, "log loss"), (0.3, "mean squared error")])
def test_the_loss_is_named_by_what_was_scored(tmp_path, step, metric):
    x, y = np.random.default_rng(0).normal(size=(60, 4)), step * (np.arange(60) % 3)
    assert learner(save(tmp_path, x, y), holdout=0.5).train({}).loss.metric == metric
