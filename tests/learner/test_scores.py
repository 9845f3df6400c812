"""Scores of wide tables, between real peers."""

import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from peer import Peer, api, ladder
from peer.base import clock, limits
from peer.base.errors import AwaitingApprovalError, InputError
from peer.conformance import run
from peer.conformance.trial import TrialOptions
from peer.home.events import DrewLabels
from peer.kinds.keyed import KIND
from peer.privacy import mechanisms, scorecard, slots
from peer.seller import commissions, scoping
from peer.transport.grpc_link import GrpcLink
from peer.v1 import market_pb2 as pb
from tests.keyed_markets import buying_from, customers, selling, serving, written
from tests.support import command, edit_settings

JUNK = {f"junk{at}": np.random.default_rng(at).normal(size=8000).round(2) for at in range(16)}
TABLE = customers(8000) | JUNK
WIDE = ["debt", "plan", *JUNK]
TERMS = {"name": "x", "id": "id", "columns": WIDE, "epsilon": 4.1, "price": 50}


@pytest.fixture
def market(market):
    return buying_from(market, TABLE)


def seller_of(market, rows=slice(None), name="seller", **terms):
    return serving(market, name, TABLE, rows, **TERMS | terms)


def test_a_score_for_the_sellers_own_outcome_is_bought_like_any_listing(market):
    seller = seller_of(market, score_for="lapsed")
    result, listing = market.buy(), market.client(seller).listings()[0]
    assert result.loss.gain > 0.35
    assert listing.keyed_listing.coding == "score/1"
    assert not any(name in listing.SerializeToString() for name in (b"debt", b"lapsed", b"gold"))
    score = market.learner.export()["seller.score"]
    known = ~np.isnan(score)
    assert abs(np.corrcoef(score[known], TABLE["debt"][known])[0, 1]) > 0.5
    with pytest.raises(InputError, match=r"other settings \(`score_for`"):
        seller.prepare(name="x", score_for="spend", spend_again=True)


def test_the_count_and_the_fit_spend_no_more_than_the_channel_leaves(tmp_path, monkeypatch):
    spent = []

    def spy(name, place):
        real = getattr(scorecard, name)
        monkeypatch.setattr(scorecard, name, lambda *a: spent.append(a[place]) or real(*a))

    spy("fit", 3)
    spy("sides_of", 2)
    data = written(tmp_path / "a.csv", TABLE)
    draft = KIND.draft(selling(data, ["debt", "plan"], score_for="spend"), 3.0, [])
    draft.draw()
    left = slots.noise(draft.new_records, True).cost - 2 * slots.COUNT_EPSILON
    assert 0.9e-6 < mechanisms.delta_at(left, sum(spent) ** 0.5) < 0.98e-6


def test_the_fit_that_a_seller_is_shown_is_not_the_one_that_is_drawn(tmp_path, monkeypatch):
    """Or it could publish again and again, and keep the best."""
    fits, real = [], scorecard.fit
    monkeypatch.setattr(scorecard, "fit", lambda *a: fits.append(real(*a)) or fits[-1])
    data = written(tmp_path / "a.csv", TABLE)
    draft = KIND.draft(selling(data, ["debt", "plan"], score_for="spend"), 3.0, [])
    assert "rises with the chance that spend is a" in draft.summary()["Score"]
    shown, centres = fits.copy(), draft.draw()["centres"]
    assert shown
    assert not any(np.array_equal(centres, each.centres) for each in shown)


def test_publish_says_when_more_columns_would_give_less_and_names_the_remedy(market):
    seller, terms = market.peer("seller"), TERMS | {"data": market.task["data"]}
    assert "Too many columns" not in seller.prepare(**terms | {"columns": WIDE[:2]}).summary
    assert (
        "`score_for`" in seller.prepare(**terms | {"columns": WIDE[:9]}).summary["Too many columns"]
    )
    with pytest.raises(InputError, match=r"at most 16 columns.*`score_for`"):
        seller.prepare(**terms)
    with pytest.raises(InputError, match="at most 200 columns"):
        seller.prepare(**terms | {"columns": [f"c{at}" for at in range(201)]}, score_for="spend")
    with pytest.raises(InputError, match="`score_for` is among the `columns`"):
        seller.prepare(**terms, score_for="debt")


def waits(market, learner=None, **settings):
    with pytest.raises(AwaitingApprovalError):
        (learner or market.learner).buy(**market.task | {"commission": 4.1} | settings)


def catalog(market, seller, caller=None):
    request = pb.CatalogRequest(samples=True)
    return (
        market.client(seller, caller).link.call("Describe", request, pb.Catalog).reply.body.listings
    )


def rival_of(market, seller):
    rival = market.peer("rival")
    rival.trust(seller.card())
    seller.trust(rival.card())
    return rival


@pytest.mark.slow
def test_a_commission_is_quoted_approved_and_paid_for_once(market, monkeypatch, tmp_path):
    sent, sign = [], GrpcLink.sign

    def spy(link, message, *rest, **options):
        sent.append(message.SerializeToString())
        return sign(link, message, *rest, **options)

    monkeypatch.setattr(GrpcLink, "sign", spy)
    seller, learner = seller_of(market, commissions=1), market.learner
    market.task |= {"commission": 4.1, "bonus": 0}
    quote = market.buy(dry_run=True)
    assert "their label's side 9" in quote.reading["A seller recovers"]
    assert not DrewLabels.read(learner.home.ledger)
    for _ in range(2):
        waits(market)
    assert seller.home.ledger.count("drew") == 1
    listed = command("approve", "--home", seller.home.path).stdout
    assert "is a commission, and takes each person to ε = 4.09" in listed
    (deal,) = seller.waiting()
    seller.approve(deal.deal)
    result = market.buy()
    assert result.spent == quote.plan.cost == seller.ledger()[0].amount
    assert result.loss.gain > 0.35
    points = result.sellers[0].scorecard
    assert max(points, key=lambda name: np.ptp([*points[name].values()])) == "debt"
    assert points["plan"]["= gold"] > points["plan"]["= basic"]
    assert not any(b"customer-" in each for each in sent)
    assert len(DrewLabels.read(learner.home.ledger)) == 1
    assert not any((seller.home.path / "labels").iterdir())
    (path := tmp_path / "receipt.json").write_text(learner.receipt())
    assert api.verify(path).firm
    assert path.stat().st_size < 50_000  # so it holds no labels
    assert market.buy(again=True).spent == 0
    assert seller.home.ledger.count("drew") == 2

    (shown,) = catalog(market, seller, rival_of(market, seller))
    assert (shown.commission, shown.for_sale) == (True, False)
    assert not shown.keyed_listing.scorecard
    assert shown.keyed_listing.salt != catalog(market, seller)[0].keyed_listing.salt
    with pytest.raises(InputError, match=r"set it to 0\.3 or less"):
        learner.fit(**market.task, holdout=0.4)
    del market.task["commission"]
    assert "only if `commission` is set" in learner.fit(**market.task).headline


def test_a_commission_that_is_never_fetched_is_a_bad_debt_and_no_charge(market, monkeypatch, cli):
    seller = seller_of(market, commissions=1)
    waits(market)
    (deal,) = seller.waiting()
    assert f"{deal.price:.2f}, which is owed" in seller.commission(deal.deal).summary["Price"]
    assert seller.approve(deal.deal).state == "delivered"
    later = clock.now() + 30 * limits.MICROS_PER_DAY
    monkeypatch.setattr(clock, "now", lambda: later)
    assert [(each.state, each.price) for each in seller.ledger()] == [("overdue", deal.price)]
    assert seller.home.deals.all()[0].is_bad_debt(later)
    assert not seller.statements()
    assert f"is owed {deal.price:.2f}" in cli(seller, "ledger")[1]


@pytest.mark.slow
def test_commissions_add_up_on_each_person_and_stop_at_the_sellers_limit(market):
    seller = seller_of(market, commissions=2)
    waits(market)
    waits(market, rival_of(market, seller))
    first, second = (each.deal for each in seller.waiting())
    early = seller.commission(second)
    seller.approve(first)
    with pytest.raises(InputError, match="published meanwhile"):
        early.commit()
    assert seller.commission(second).total_epsilon == pytest.approx(2 * ladder.LN60)
    edit_settings(seller, "commissions = 2", "commissions = 1")
    with pytest.raises(InputError, match="all of its 1 `commissions`"):
        seller.approve(second)
    with pytest.raises(InputError, match=r"from 4\.13 to 8\.23"):  # with the count
        seller.prepare(**TERMS | {"data": market.task["data"], "name": "y", "columns": ["debt"]})


@pytest.mark.slow
def test_a_learner_has_one_draw_and_cannot_call_it_off_once_it_is_made(market, refused):
    seller = seller_of(market, commissions=3)
    waits(market, epsilon=3)
    client, deal = market.client(seller), market.learner.home.deals.all()[0]
    twin = client.offer(deal.contract.offer)[0]
    twin.firm = True
    twin.commission.CopyFrom(deal.contract.commission)
    with refused("AWAITING_APPROVAL"):
        client.agree(twin)
    with refused("WRONG_STATE"):
        client.fetch(deal.id)
    seller.approve(deal.id)
    with pytest.raises(InputError, match="would be a second draw"):
        seller.approve(seller.waiting()[0].deal)
    with refused("WRONG_STATE", match="cannot lapse"):
        client.settle(deal.id, pb.OUTCOME_LAPSED)
    assert not market.learner.settle(give_up=True)
    market.buy(commission=4.1, value=10**6)  # a higher rung of the same draw is an ordinary deal
    assert [held.epsilon for held in market.learner.holdings()] == [ladder.LN60]
    assert seller.home.ledger.count("drew") == 2


@pytest.mark.slow
def test_labels_are_drawn_once_for_all_sellers_and_within_their_cap(market):
    sellers = [seller_of(market, name=name, commissions=1) for name in ("one", "two")]
    for seller in sellers:
        waits(market, sellers=[seller.card().name])
    deals = market.learner.home.deals.all()
    assert len({deal.contract.commission.labels_digest for deal in deals}) == 1
    assert len(deals) == 2
    other = market.task | {"target": None, "label": "lapsed"}
    with pytest.raises(InputError, match=r"drawn before, at ε = 4\.09"):
        market.learner.labels(**other, commission=4.1)
    emails = {"id": np.char.add(TABLE["id"], "@example.org")}  # the same persons
    renamed = market.task | {"data": written(market.folder / "emails.csv", TABLE | emails)}
    with pytest.raises(InputError, match=r"drawn before, at ε = 4\.09"):
        market.learner.labels(**renamed, commission=4.1)
    assert "ε = 7.09 on each" in market.learner.labels(**other, commission=7.2)["Your labels"]
    for seller in sellers:
        seller.approve(seller.waiting()[0].deal, reject=True)
        assert seller.home.ledger.count("drew") == 1
    assert not market.learner.settle()
    assert [(deal.state, deal.amount) for deal in market.learner.ledger()] == [("lapsed", 0)] * 2


def test_no_label_leaves_without_the_setting_or_past_the_monthly_budget(market):
    seller_of(market, commissions=1)
    with pytest.raises(api.PeerError, match="set `commission`"):
        market.buy()
    edit_settings(market.learner, 'name = "learner"', 'name = "learner"\nmonthly_budget = 20')
    with pytest.raises(api.PeerError, match="monthly_budget"):
        market.buy(commission=4.1)
    assert not DrewLabels.read(market.learner.home.ledger)


@pytest.mark.parametrize("fault", ["another offer", "another digest"])
def test_a_seller_that_breaks_its_acceptance_is_proved_at_fault(market, monkeypatch, fault):
    def commit(*given, honest=scoping.commit):
        commitment = honest(*given)
        commitment.offer.price += fault == "another offer"
        commitment.blocks[3].digest = bytes(32)
        return commitment

    seller = seller_of(market, commissions=1)
    waits(market)
    monkeypatch.setattr(scoping, "commit", commit)
    seller.approve(seller.waiting()[0].deal)
    assert market.buy(commission=4.1).spent == 0
    (path := market.folder / "receipt.json").write_text(market.learner.receipt())
    assert api.verify(path).at_fault == "seller"


@pytest.mark.slow
def test_restored_homes_know_from_their_deals_of_the_draws_that_they_lost(market):
    seller, folder = seller_of(market, commissions=2), market.folder
    rival = rival_of(market, seller)
    for peer in (seller, market.learner):
        peer.backup(folder / f"{peer.card().name}.backup")
    waits(market)
    seller.approve(seller.waiting()[0].deal)
    market.buy(commission=4.1)
    with Peer.restore(folder / "learner.backup", folder / "learner again") as learner:
        learner.settle()
        assert learner.holdings()
        with pytest.raises(InputError, match="drawn before"):
            learner.labels(**market.task, commission=4.1)
    market.stop(seller)
    seller = market.stack.enter_context(Peer.restore(folder / "seller.backup", folder / "again"))
    seller.resume()
    market.start(seller)
    market.learner.settle()
    client, earlier = market.client(seller), market.learner.home.deals.all()[0].contract
    again = client.offer(earlier.offer)[0]
    again.firm = True
    again.commission.CopyFrom(earlier.commission)
    with pytest.raises(api.PeerError, match="approval"):
        client.agree(again)
    with pytest.raises(InputError, match="would be a second draw"):
        seller.approve(seller.waiting()[0].deal)
    seller.approve(seller.waiting()[0].deal, reject=True)
    waits(market, rival)
    total = seller.commission(seller.waiting()[0].deal).total_epsilon
    assert total == pytest.approx(2 * ladder.LN60)


@pytest.mark.parametrize("how", ["restored", "copied", "rolled back"])
def test_a_copy_of_a_learner_draws_no_labels_until_it_is_resumed(market, how):
    """No seller tells it of a commission that was never accepted, whose labels have left."""
    learner, folder = market.learner, market.folder
    seller_of(market, commissions=1)
    learner.backup(folder / "backup")
    learner.home.ledger.checkpoint()
    shutil.copytree(learner.home.path, folder / "copied")
    waits(market)
    if how == "restored":
        learner = market.stack.enter_context(Peer.restore(folder / "backup", folder / how))
    elif how == "copied":
        learner = market.stack.enter_context(Peer(folder / how))
    else:
        paths = folder / "copied" / "ledger.sqlite", learner.home.ledger.path
        with closing(sqlite3.connect(paths[0])) as old, closing(sqlite3.connect(paths[1])) as new:
            old.backup(new)
    with pytest.raises(InputError, match="its original may have drawn these labels"):
        learner.buy(**market.task, commission=4.1)
    assert not DrewLabels.read(learner.home.ledger)
    assert "draws them again" in command("resume", "--yes", "--home", learner.home.path).stdout
    assert learner.labels(**market.task, commission=4.1)


@pytest.mark.parametrize(
    ("broken", "failed"),
    [(None, []), ("check_contract", ["commission-only"]), ("keep_labels", ["commission-waits"])],
)
def test_conformance_tries_a_commission_and_has_no_score_drawn(market, monkeypatch, broken, failed):
    seller = seller_of(market, commissions=1)
    if broken:
        monkeypatch.setattr(commissions, broken, lambda *_: None)
    report = run.run(market.learner.home, seller.card(), TrialOptions(5000), 20, lambda _: None)
    assert [each.rule for each in report.findings if each.verdict == "failed"][:1] == failed
    assert "skipped" not in [each.verdict for each in report.findings[:3]]
    assert (report.paid, report.open_deals, seller.waiting()) == (0, [], [])
    assert seller.home.ledger.count("drew") == 1


@pytest.mark.slow
def test_the_commands_show_each_side_what_it_gives_away_before_it_does(market):
    seller, home = seller_of(market, commissions=1), market.learner.home.path
    flags = "--id id --target spend --value 9000 --budget 900 --commission 3 --model linear"
    waiting = command("buy", market.task["data"], "--home", home, *flags.split())
    assert "A seller recovers" in waiting.stdout
    assert (waiting.returncode, "waits for approval" in waiting.stderr) == (1, True)
    approved = command("approve", seller.waiting()[0].deal, "--home", seller.home.path)
    assert "ε = 4.09, once you approve" in approved.stdout
