import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from peer.base import clock
from peer.base.errors import InputError, UnreachableError
from peer.cli import interop
from peer.conformance import arms, offer_rules, run, wire_rules
from peer.conformance.probe import CALLS, SCOPED_CALLS
from peer.conformance.trial import TrialOptions
from peer.home.holdings import Holdings
from peer.kinds.columns import wire as columns
from peer.kinds.columns.codes import SCHEMES
from peer.kinds.columns.wire import shorten
from peer.protocol import offers
from peer.v1 import envelope_pb2 as wire
from peer.v1 import market_pb2 as pb
from tests.conformance import broken
from tests.conformance.broken import edits, never, refuses, sets
from tests.support import SIGNALS, TIMES, Market, write_table

ROOT = Path(__file__).parents[2]


def between(first, last):
    names = [rule.__name__ for rule in run.RULES]
    return run.RULES[names.index(first) : names.index(last) + 1]


ON_SCOPES = between("counts", "beyond_sample") + between("holdings", "reckoning")
GROUPS = (
    between("replies", "request_id") + between("refusals", "refusals"),
    between("catalog", "one_draw"),
    between("offer_ranges", "one_settlement"),
    ON_SCOPES,
)


def conform(learner, card, price=100, **options):
    return run.run(learner.home, card, TrialOptions(price, **options), 20, lambda _finding: None)


def rules(report, verdict):
    return {
        finding.rule: finding.detail for finding in report.findings if finding.verdict == verdict
    }


def states(peer):
    return sorted(deal.state for deal in peer.ledger())


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One learner, and a seller with a listing of each kind."""
    market = Market(tmp_path_factory.mktemp("conformance"))
    with market.stack:
        seller = market.seller("seller", cost=0.01, peer_settings={"offers_per_day": 10_000})
        rng = np.random.default_rng(0)
        np.savez(market.folder / "rows.npz", X=rng.normal(size=(2000, 12)), y=np.arange(2000) % 3)
        seller.publish(data=market.folder / "rows.npz", epsilon=5, cost=0.01)
        table = {"time": TIMES, "u": SIGNALS[1], "v": SIGNALS[2]}
        write_table(table, market.folder / "pair.csv")
        seller.publish(data=market.folder / "pair.csv", columns=["u", "v"], epsilon=3, cost=0.01)
        ages = rng.integers(18, 80, 3000)
        people = {"age": ages, "hours": rng.integers(60, size=3000), "senior": (ages > 50) * 1}
        write_table(people, market.folder / "table.csv")
        seller.publish(data=market.folder / "table.csv", label="senior", epsilon=5, cost=0.01)
        write_table(
            {"id": np.arange(3000), "spent": rng.normal(size=3000)}, market.folder / "by.csv"
        )
        seller.publish(
            data=market.folder / "by.csv", id="id", columns=["spent"], epsilon=3, cost=0.01
        )
        yield market.learner, seller


@pytest.mark.parametrize("listing", ["x", "rows", "pair", "table", "by"])
def test_the_python_seller_passes_every_rule(shared, listing):
    learner, seller = shared
    report = conform(learner, seller.card(), listing=listing)
    assert (rules(report, "failed"), rules(report, "skipped")) == ({}, {})
    assert len(report.findings) == len(run.RULES)


def header(answer):
    return wire.Header.FromString(answer.request.header)


def outcome_is(outcome, shapley=0):
    return lambda asked: (asked.outcome, asked.shapley) == (outcome, shapley)


def second_use_of_an_id():
    seen = set()

    def when(answer):
        used = header(answer).request_id in seen
        seen.add(header(answer).request_id)
        return used and answer.method == "Describe"

    return when


def declines_retries():
    seen = set()

    def fault(answer):
        if answer.method == "Offer" and answer.bodies:
            answer.bodies[0].accepted &= header(answer).request_id not in seen
            seen.add(header(answer).request_id)

    return fault


def skips_the_digest(answer):
    if answer.reason == wire.REASON_ALTERED and answer.request.body:
        never("ALTERED")(answer)


def drops_a_row(chunk):
    cells = chunk.columns.cells
    cells.times.shape[0] = cells.codes.shape[0] = cells.times.shape[0] - 1
    cells.times.data, cells.codes.data = cells.times.data[:-8], cells.codes.data[:-1]


def counts_one_more(count):
    count.rows[0] += 1


def forgets_payments():
    called = set()

    def fault(answer):
        called.add(answer.method)
        if answer.method == "Count" and "Settle" in called:
            for count in answer.bodies:
                count.rows[:] = [sum(count.rows)] + [0] * 11

    return fault


def charges_again(answer):
    if answer.method == "Offer" and answer.bodies and not answer.asked.price:
        answer.bodies[0].accepted = False


def uncommitted(asked):
    return not asked.HasField("commitment")


def noisier_samples():
    samples = set()

    def fault(answer):
        if answer.method == "Agree" and not uncommitted(answer.asked) and not answer.asked.firm:
            samples.update(body.deal for body in answer.bodies)
        if answer.method == "Deliver" and answer.asked.deal in samples:
            broken.add_noise(answer.bodies[0].rows.values, seed=0, size=0.5)

    return fault


COLUMN_FAULTS = {
    "replies": sets(names_request=False),
    "malformed": never("MALFORMED", "Describe"),
    "version": never("UNSUPPORTED_VERSION"),
    "sender": never("WRONG_SENDER"),
    "signature": never("ALTERED", "Deliver"),
    "body-digest": skips_the_digest,
    "recipient": never("WRONG_RECIPIENT"),
    "message-type": never("WRONG_TYPE"),
    "exact-bytes": refuses("ALTERED", lambda a: header(a).SerializeToString() != a.request.header),
    "record-size": never("TOO_LARGE", "Settle"),
    "skew": refuses("STALE", lambda a: header(a).sent_at > clock.now() + 60_000_000),
    "stale": never("STALE"),
    "replay": never("REPLAYED"),
    "retry": refuses("REPLAYED", second_use_of_an_id()),
    "request-id": never("REQUEST_ID_REUSED"),
    "catalog": edits("Describe", lambda c: c.listings[0].column_listing.ClearField("step")),
    "previews": edits("Describe", lambda c: c.listings[1].ClearField("preview_epsilon")),
    "unknown-listing": never("UNKNOWN_LISTING"),
    "bad-queries": never("MISMATCH"),
    "measurement": edits("Measure", lambda m: broken.shift_times(m.columns.cells)),
    "one-draw": edits("Measure", lambda m: broken.flip_codes(m.columns.cells), repeated=True),
    "offer-ranges": never("MALFORMED", "Offer", lambda offer: offer.price < 0),
    "listing-changed": never("LISTING_CHANGED"),
    "offer-retry": declines_retries(),
    "standing-offer": never("NO_STANDING_OFFER", "Agree", lambda asked: not asked.offer.price),
    "unknown-deal": never("UNKNOWN_DEAL", "Deliver"),
    "agreement": edits("Agree", lambda acceptance: acceptance.Clear(), repeated=True),
    "one-contract": never("NO_STANDING_OFFER", "Agree", lambda asked: asked.offer.price),
    "lapse": never("WRONG_STATE", "Deliver"),
    "first-chunk": never("MALFORMED", "Deliver"),
    "early-settlement": never("WRONG_STATE", "Settle", outcome_is(pb.OUTCOME_SETTLED)),
    "chunks": edits("Deliver", lambda chunk: chunk.ClearField("last")),
    "delivery": edits("Deliver", drops_a_row),
    "same-draw": edits("Deliver", lambda chunk: broken.flip_codes(chunk.columns.cells)),
    "fetch-again": edits("Deliver", lambda c: broken.flip_codes(c.columns.cells), repeated=True),
    "late-lapse": never("WRONG_STATE", "Settle", outcome_is(pb.OUTCOME_LAPSED)),
    "underpaid": never("UNDERPAID"),
    "settlement": refuses("WRONG_STATE", lambda a: a.method == "Settle" and a.repeated),
    "one-settlement": never("WRONG_STATE", "Settle", outcome_is(pb.OUTCOME_SETTLED, shapley=1)),
    "counts": edits("Count", counts_one_more),
    "scope-ranges": never("MALFORMED", "Count"),
    "scoped-rows": never("MALFORMED", "Offer"),
    "currency": never("MISMATCH", "Offer"),
    "commitment": edits("Commit", lambda c: c.blocks[0].ClearField("digest"), repeated=True),
    "commit-standing": never("NO_STANDING_OFFER", "Commit"),
    "parts": never("NO_STANDING_OFFER", "Agree", lambda c: c.offer.scope.edges and uncommitted(c)),
    "firm-terms": never("MALFORMED", "Agree", lambda asked: not uncommitted(asked)),
    "beyond-sample": never("NOT_ALLOWED", "Agree"),
    "holdings": forgets_payments(),
    "pay-once": charges_again,
    "sample": broken.unseals(lambda chunk: broken.flip_codes(chunk.columns.cells)),
    "firm": refuses("NO_STANDING_OFFER", lambda a: a.method == "Agree" and a.asked.firm),
    "two-contracts": never("NO_STANDING_OFFER", "Agree", lambda asked: asked.firm),
    "settlement-ranges": never("MALFORMED", "Settle", lambda asked: asked.counted),
    "reckoning": never("UNDERPAID"),
    "refusals": sets(status="UNKNOWN"),
}
GAPS_WITH_NO_SCOPE = {
    "measurement": edits("Measure", lambda m: shorten(m.columns.cells)),
    "delivery": edits("Deliver", lambda chunk: shorten(chunk.columns.cells)),
}
ROW_FAULTS = {
    "bad-queries": never("TOO_LARGE"),
    "offer-ranges": never("MALFORMED", "Offer", lambda offer: offer.rows == 1999),
    "same-draw": edits("Deliver", lambda chunk: broken.add_noise(chunk.rows.values, seed=0)),
    "firm-terms": never("MALFORMED", "Agree"),
    "firm": noisier_samples(),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("listing", "rule", "fault"),
    [
        pytest.param(listing, rule, fault, id=f"{listing}-{rule}")
        for listing, faults in (
            ("x", COLUMN_FAULTS),
            ("x", GAPS_WITH_NO_SCOPE),
            ("rows", ROW_FAULTS),
        )
        for rule, fault in faults.items()
    ],
)
def test_a_broken_seller_fails_the_right_rule(shared, monkeypatch, listing, rule, fault):
    learner, seller = shared
    # To keep the suite quick: the rules that make the same kind of call, less the slowest.
    slow = (wire_rules.large_message, wire_rules.strangers, wire_rules.exact_certificate)
    group = next(each for each in GROUPS if rule.replace("-", "_") in (r.__name__ for r in each))
    monkeypatch.setattr(run, "RULES", [r for r in group if r not in slow])
    with broken.relay(seller, learner, fault) as card:
        report = conform(learner, card, listing=listing)
    assert list(rules(report, "failed")) == [rule]
    assert not report.open_deals
    assert report.paid <= 1


def test_every_rule_has_a_broken_seller():
    below = {"strangers", "exact-certificate", "large-message"}
    assert {rule.__name__.replace("_", "-") for rule in run.RULES} == {*COLUMN_FAULTS, *below}


def test_a_seller_that_takes_any_certificate_and_no_large_message(shared):
    learner, seller = shared
    with broken.relay(
        seller, learner, lambda _: None, any_certificate=True, receives=2**22
    ) as card:
        failed = rules(conform(learner, card), "failed")
    assert list(failed) == ["strangers", "exact-certificate", "large-message"]


def test_a_seller_without_scopes_passes_by_skipping(shared):
    learner, seller = shared
    fault = edits("Describe", lambda c: [each.ClearField("scopes") for each in c.listings])
    with broken.relay(seller, learner, fault, calls=CALLS.keys() - SCOPED_CALLS) as card:
        report = conform(learner, card)
    assert rules(report, "failed") == {}
    assert len(rules(report, "skipped")) == len(ON_SCOPES)
    assert set(rules(report, "skipped").values()) == {"the listing does not announce scopes"}


def test_a_listing_of_an_unknown_arm_is_skipped(shared, monkeypatch):
    learner, seller = shared
    monkeypatch.delitem(arms.ARMS, "column_listing")
    monkeypatch.setattr(run, "RULES", between("catalog", "reckoning"))
    report = conform(learner, seller.card(), listing="x")
    assert (rules(report, "failed"), report.paid) == ({}, 0)
    assert "no known kind" in rules(report, "skipped")["delivery"]
    assert not rules(conform(learner, seller.card()), "skipped")  # it prefers one that it knows


def test_a_seller_that_takes_less_than_its_rate_for_a_part(market, monkeypatch):
    seller = market.seller("seller")
    monkeypatch.setattr(run, "RULES", [offer_rules.parts])
    fault = never("NO_STANDING_OFFER", "Agree", lambda asked: asked.offer.price == 98)
    with broken.relay(seller, market.learner, fault) as card:
        assert "two hundredths short" in rules(conform(market.learner, card), "failed")["parts"]


def test_a_row_seller_with_fresh_noise_for_each_query(shared):
    learner, seller = shared
    fault = edits("Measure", lambda answer: broken.add_noise(answer.rows.offset))
    with broken.relay(seller, learner, fault) as card:
        failed = rules(conform(learner, card, listing="rows"), "failed")
    assert list(failed) == ["one-draw", "same-draw", "firm"]


def test_the_command_says_its_cost_first_and_both_ledgers_agree(market):
    seller = market.seller("seller")
    card = market.folder / "card.json"
    card.write_text(seller.card().to_json())
    arguments = [str(card), "--home", str(market.learner.home.path)]
    lines = CliRunner().invoke(interop.conformance, arguments).stdout.splitlines()
    assert lines[0].startswith("This costs the seller")
    assert [line[:4] for line in lines[1:-1]] == ["pass"] * len(run.RULES)
    assert lines[-1].endswith("0 failed, 0 skipped. You owe seller 1.00.")
    assert states(seller) == ["lapsed", "settled", "settled", "settled"]
    assert len(seller.home.ledger.entries("answered")) == 6
    assert Holdings(market.learner.home.ledger).of(seller.card().id, "x").epsilon == pytest.approx(
        np.log(10)
    )
    assert set(states(market.learner)) == {"lapsed", "settled"}
    assert sum(deal.amount for deal in market.learner.ledger()) == 1
    assert market.learner.settle() == {}
    assert market.buy().sellers[0].bought


def test_a_failure_is_exit_status_1_with_json_alone_on_stdout(shared, tmp_path):
    learner, seller = shared
    with broken.relay(seller, learner, never("REPLAYED")) as card:
        (tmp_path / "card.json").write_text(card.to_json())
        arguments = [str(tmp_path / "card.json"), "--home", str(learner.home.path), "--json"]
        result = CliRunner().invoke(interop.conformance, arguments)
    document = json.loads(result.stdout)
    assert (result.exit_code, document["failed"]) == (1, 1)
    assert [f["rule"] for f in document["findings"] if f["verdict"] == "failed"] == ["replay"]


def test_it_signs_no_contract_past_the_price_or_on_unaccepted_terms(market):
    seller = market.seller("seller", min_price=5, terms="No resale.")
    report = conform(market.learner, seller.card())
    assert "raise --price" in rules(report, "skipped")["agreement"]
    report = conform(market.learner, seller.card(), price=500)
    assert (report.unsigned_terms, market.learner.ledger()) == ("No resale.", [])
    accepted = [offers.terms_digest("No resale.").hex()]
    report = conform(market.learner, seller.card(), price=500, accept_terms=accepted)
    assert (rules(report, "failed"), rules(report, "skipped"), report.paid) == ({}, {}, 5)


def test_a_seller_with_every_condition_passes_every_rule(market):
    seller = market.seller("seller", require_firm=True, min_bonus=0.9)
    seller.withdraw("x", end=TIMES[40].item())
    report = conform(market.learner, seller.card())
    assert (rules(report, "failed"), rules(report, "skipped"), report.paid) == ({}, {}, 1)


@pytest.mark.parametrize(
    ("coding", "shift", "failed"),
    [("level-changes/1", 0, []), ("level-changes/1", 0.1, ["catalog"]), ("new/9", 0.1, [])],
)
def test_a_known_codings_decoded_values_are_checked(shared, monkeypatch, coding, shift, failed):
    learner, seller = shared
    monkeypatch.setattr(run, "RULES", [offer_rules.catalog])

    def recode(catalog):
        listing = next(each for each in catalog.listings if each.name == "x")
        listed = replace(columns.unpack_description(listing), scheme=SCHEMES["level-changes/1"])
        coded = columns.pack_description(listed).coded_listing
        coded.decoded.data = (np.frombuffer(coded.decoded.data) + shift).tobytes()
        coded.coding = coding
        listing.coded_listing.CopyFrom(coded)

    with broken.relay(seller, learner, edits("Describe", recode)) as card:
        assert list(rules(conform(learner, card), "failed")) == failed


def test_rows_whose_preview_is_more_than_a_sample_are_not_bought(shared, market):
    rows = {"data": shared[0].home.path.parent / "rows.npz", "columns": [], "cost": 0.01}
    report = conform(market.learner, market.seller("seller", **rows, epsilon=3).card())
    assert (rules(report, "failed"), report.paid, report.open_deals) == ({}, 0, [])
    assert "more than a sample" in rules(report, "skipped")["delivery"]


def test_it_owes_nothing_in_a_currency_that_is_not_its_own(market):
    seller = market.seller("seller", peer_settings={"currency": "EUR"})
    report = conform(market.learner, seller.card())
    assert (rules(report, "failed"), market.learner.ledger()) == ({}, [])
    assert "sells in EUR" in rules(report, "skipped")["agreement"]


def test_a_contract_that_waits_for_approval_is_lapsed(market):
    seller = market.seller("seller", approval=True)
    report = conform(market.learner, seller.card())
    assert not rules(report, "failed")
    assert "waits for" in rules(report, "skipped")["delivery"]
    assert states(seller) == ["lapsed"]


def test_trying_a_seller_does_not_trust_it(market):
    seller, tester = market.seller("seller"), market.peer("tester")
    with pytest.raises(UnreachableError, match="does not trust you"):
        conform(tester, seller.card())
    seller.trust(tester.card())
    assert not rules(conform(tester, seller.card()), "failed")
    assert tester.trusted() == []
    paid = next(deal for deal in tester.home.deals.all() if deal.owed)
    assert json.loads(tester.receipt(paid.id))["seller"] == "seller"
    with pytest.raises(InputError, match="it lists x"):
        conform(tester, seller.card(), listing="y")
    with pytest.raises(InputError, match="itself"):
        conform(seller, seller.card())


def test_trying_a_seller_does_not_bar_it_from_a_later_roster(market, monkeypatch):
    seller, tester = market.seller("seller"), market.peer("tester")
    seller.trust(tester.card())
    monkeypatch.setattr(run, "RULES", [offer_rules.catalog])
    conform(tester, seller.card())
    tester.join(seller.roster(seller.card(), tester.card()))
    assert [card.name for card in tester.trusted()] == ["seller"]


def test_settling_does_not_fail_for_a_seller_that_compares_no_records(market):
    seller, learner = market.seller("seller", require_firm=False), market.learner
    market.client(seller).agree()
    learner.settle()
    with broken.relay(seller, learner, lambda _: None) as card:
        learner.trust(card)
        left = learner.settle()
    assert (learner.ledger()[0].peer, left.failures) == ("seller", [])
    assert "does not serve" in left.unreached["seller"]


def test_an_interrupted_run_closes_its_deals(market):
    seller = market.seller("seller")

    def interrupt(finding):
        if finding.rule == "delivery":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run.run(market.learner.home, seller.card(), TrialOptions(100), 20, interrupt)
    assert states(seller) == ["lapsed", "settled"]


def test_protos_writes_the_protos(tmp_path):
    assert CliRunner().invoke(interop.protos, [str(tmp_path)]).exit_code == 0
    written, sources = (
        {path.name: path.read_bytes() for path in (root / "peer" / "v1").iterdir()}
        for root in (tmp_path, ROOT / "protos")
    )
    assert written == sources
