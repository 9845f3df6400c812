import csv
import io
import json
import re
from contextlib import closing
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pytest
from click.testing import CliRunner

import peer
from peer import Peer
from peer.base import clock, limits
from peer.base.errors import InputError, ProtocolError, UnreachableError
from peer.cli.main import cli
from peer.data.export import write_table
from peer.home import reconciling
from peer.home.deals import Deal
from peer.learner.purchase import Purchase
from peer.protocol import envelope, receipts
from peer.v1 import accounts_pb2, live_pb2
from peer.v1 import market_pb2 as pb
from tests.live.test_market import Live
from tests.market.test_rosters import run
from tests.support import SIGNALS, TIMES, edit_settings, free_port

DAY = 86_400 * limits.MICROS_PER_SECOND


def set_currency(party, currency):
    path = party.home.settings_path
    path.write_text(f'currency = "{currency}"\n{path.read_text()}')


def account(party):
    fields = ("deal", "state", "price", "amount", "countersigned", "due", "paid", "reference")
    return sorted(tuple(getattr(deal, name) for name in fields) for deal in party.ledger())


def trade(client, amount=5000):
    deal = client.agree()
    client.fetch(deal)
    client.settle(deal, amount=amount)
    return deal


def wait(monkeypatch, days):
    now = clock.now
    monkeypatch.setattr(clock, "now", lambda: now() + days * DAY)


def restored(market, name):
    return market.stack.enter_context(Peer.restore(market.folder / name, market.folder / "again"))


@pytest.fixture
def seller(market):
    return market.seller("farm", require_firm=False)


@pytest.mark.parametrize("own", ["", "USD"])
def test_two_currencies_do_not_trade_and_both_rules_say_so(market, refused, own):
    seller = market.seller("farm", require_firm=False, peer_settings={"currency": "EUR"})
    set_currency(market.learner, own)
    with pytest.raises(UnreachableError, match=r"counts money in EUR.*`currency`"):
        market.buy()
    assert "EUR" in market.learner.status().blocks[0].cause
    client = market.client(seller)
    terms = client.terms()
    terms.currency = own
    with refused("MISMATCH", match="EUR"):
        client.offer(terms)
    terms.currency, terms.due_days = "EUR", 0
    with refused("LISTING_CHANGED"):
        client.offer(terms)


def test_a_purchase_falls_due_is_paid_and_is_stated_alike_by_both(market, monkeypatch):
    seller = market.seller(
        "farm", require_firm=False, peer_settings={"currency": "EUR", "due_days": 14}
    )
    learner, today = market.learner, datetime.now(UTC).date()
    set_currency(learner, "EUR")
    spent = market.buy().spent
    assert {deal.due for deal in seller.ledger()} == {str(today + timedelta(14))}
    (market.folder / "receipt").write_text(learner.receipt())
    assert peer.verify(market.folder / "receipt").currency == "EUR"
    assert not learner.status().overdue

    wait(monkeypatch, 40)
    deals = [deal.deal for deal in seller.ledger()]
    assert [deal.deal for deal in learner.status().overdue] == deals
    for _ in range(2):
        run(seller, "paid", *deals, "--reference", "=INV 7")
    assert learner.status().peers[0].owed_to_it == spent
    assert learner.settle() == {}
    assert account(learner) == account(seller)
    assert (learner.status().peers[0].owed_to_it, seller.status().overdue) == (0, [])
    assert "owes 0.00 EUR" in run(learner, "ledger")

    first, second = learner.statements("farm")
    assert [first, second] == seller.statements("learner")
    assert (first.opening, first.charged, first.paid, first.closing) == (0, spent, 0, spent)
    assert (second.opening, second.charged, second.paid, second.closing) == (spent, 0, spent, 0)
    assert all(round(line.price + line.bonus, 2) == line.amount for line in first.lines)
    rows = list(csv.DictReader(io.StringIO(run(seller, "statement", "--csv"))))
    assert (float(rows[-1]["balance"]), rows[-1]["reference"]) == (0, "'=INV 7")
    assert "INV 7" in run(learner, "statement", "farm", "--month", second.month)
    assert json.loads(run(learner, "statement", "--month", "2001-01", "--json")) == []


def test_a_part_payment_and_its_undoing_reach_a_learners_daemon_at_once(market, seller):
    learner = market.peer("lab", address=f"127.0.0.1:{free_port()}")
    learner.trust(seller.card())
    seller.trust(learner.card())
    market.start(learner)
    deal = trade(market.client(seller, learner))
    seller.paid(deal, reference="a", amount=20.1)
    seller.paid(deal, reference="wrong", amount=-0.1)
    assert learner.ledger()[0].paid == 20
    assert learner.home.ledger.count("paid") == 2  # though the first was sent twice
    next_year = str(date.today().year + 1)
    assert seller.statements(month=f"{next_year}-06")[0].opening == 30
    for arguments, complaint in (
        ({"amount": 30.01}, "within that"),
        ({"amount": -21}, "within that"),
        ({"amount": float("nan")}, "one number"),
        ({"reference": "a\nb"}, "one line"),
        ({"day": date(int(next_year), 6, 1)}, "still to come"),
        ({"day": datetime.now(UTC).date() - timedelta(2)}, "is before deal"),
        ({"amount": 0.004}, "at least 0.01"),
        ({"reference": "a", "amount": 5}, "already, for 20.10"),
        ({"reference": "a"}, "already, for 20.10"),
    ):
        with pytest.raises(InputError, match=complaint):
            seller.paid(deal, **{"reference": "b"} | arguments)
    with pytest.raises(InputError, match="only the seller"):
        learner.paid(deal, reference="b")
    with pytest.raises(InputError, match="only a settled deal"):
        seller.paid(market.client(seller).agree(), reference="b")
    assert seller.paid(deal, reference="b")[0].paid == 50


@pytest.mark.slow
def test_a_statement_shows_the_records_that_were_new_or_raised(market, monkeypatch):
    file = market.folder / "grown.csv"
    seller = market.seller("farm")

    def bought(rows, epsilon):
        write_table({"time": TIMES[:rows], "x": SIGNALS[1, :rows]}, file)
        seller.publish(data=file, name="grown", columns=["x"], epsilon=4.1, cost=0.1)
        before = {deal.deal for deal in seller.ledger()}
        market.buy(epsilon=epsilon, must_buy=["farm/grown"], again=True)
        lines = [line for line in seller.statements()[0].lines if line.listing == "grown"]
        lines = [line for line in lines if line.deal not in before]
        return sum(line.rows for line in lines), sum(line.raised_rows for line in lines)

    market.learner.backup(market.folder / "early.tar")
    assert bought(3_900, 3) == (3_900, 0)
    assert bought(3_924, 3) == (24, 0)
    shown = re.findall(r"grown, ([\d,]+) new record", run(seller, "statement"))
    assert sum(int(rows.replace(",", "")) for rows in shown) == 3_924
    stated = seller.statements()
    with monkeypatch.context() as patch:  # as with a seller that signs no count
        patch.setattr(Deal, "held", [])
        assert seller.statements() == market.learner.statements() == stated
    assert bought(3_950, 4.1) == (3_950, 3_924)
    again = restored(market, "early.tar")
    again.settle()
    assert again.statements() == market.learner.statements() == seller.statements()


def test_a_batch_that_runs_twice_is_booked_once_to_the_nearest_hundredth(market, seller, caplog):
    deal = trade(market.client(seller))
    batch = {"A": 1.1 + 2.2 - 1e-9, "B": 10.005, "C": 10.005, "rest": None, "undone": -0.996}
    for _ in range(2):
        for reference, amount in batch.items():
            seller.paid(deal, reference=reference, amount=amount)
        lines = seller.statements()[0].lines
        assert [-line.amount for line in lines[1:]] == [3.3, 10.01, 10.01, 26.68, -1]
    assert caplog.text.count("nothing was added") == len(batch)


@pytest.mark.parametrize(("days", "amount"), [(0, 20), (2, 20), (2, 21)])
def test_a_payment_that_a_restored_seller_enters_again_counts_once(
    market, seller, monkeypatch, days, amount
):
    deal = trade(market.client(seller))
    seller.backup(market.folder / "early.tar")
    seller.paid(deal, reference="A", amount=20)
    market.learner.settle()
    market.stop(seller)
    wait(monkeypatch, days)
    again = restored(market, "early.tar")
    again.paid(deal, reference="A", amount=amount)
    again.paid(deal, reference="B", amount=5)
    market.start(again)
    market.learner.settle()
    assert [side.ledger()[0].paid for side in (again, market.learner)] == [25, 25]
    assert again.statements() == market.learner.statements()


def test_payments_that_were_signed_with_a_nonce_count_whatever_their_reference(market, seller):
    deal = seller.home.deals.get(trade(market.client(seller)))
    for nonce, amount in ((b"1", 1000), (b"2", 1000), (b"3", -1000)):
        body = accounts_pb2.Payment(deal=deal.id, amount=amount, reference="A", nonce=nonce)
        signed = envelope.sign(seller.home.identity, deal.peer, body, bytes(16), clock.now())
        seller.home.deals.add_payments(deal, [signed])
    assert seller.paid(deal.id, reference="A", amount=10)[0].paid == 10


@pytest.mark.slow
def test_settle_fails_when_a_record_may_be_missing_and_names_the_peer(market, seller):
    def settle(party):
        done = CliRunner().invoke(cli, ["settle", "--home", str(party.home.path)])
        return " ".join(done.stdout.split()), str(done.exception or "")

    market.learner.backup(market.folder / "early.tar")
    market.stop(seller)
    said, error = settle(market.learner)
    assert "compared" not in said
    assert "not compared with farm: farm is not reachable" in error

    other = market.seller("mill", require_firm=False)
    said, error = settle(market.learner)  # it has never dealt with the farm
    assert "compared with mill. Not reached: farm." in said
    assert not error
    assert "no records were compared" in settle(other)[0]
    again = restored(market, "early.tar")
    again.trust(other.card())
    assert "not compared with farm" in settle(again)[1]

    market.start(seller)
    trade(market.client(seller))
    assert not settle(market.learner)[1]
    market.stop(seller)
    assert "not compared with farm" in settle(market.learner)[1]
    left = market.learner.settle()
    assert (left, left.compared, list(left.unreached)) == ({}, ["mill"], ["farm"])


@pytest.mark.parametrize("first", ["settle", "buy"])
def test_a_restored_learner_gets_its_deals_and_data_back_and_pays_once(market, seller, first):
    market.learner.backup(market.folder / "early.tar")
    market.buy()
    before, again = account(seller), restored(market, "early.tar")
    assert "peer settle" in again.status().blocks[0].remedy
    if first == "settle":
        assert again.settle() == {}
        assert again.holdings() == market.learner.holdings()
        assert again.fit(**market.task).loss == market.learner.fit(**market.task).loss
    else:
        result = again.buy(**market.task, epsilon=market.learner.result().epsilon)
        assert (result.spent, result.loss.gain > 0.1) == (0, True)
    assert account(again) == account(seller) == before
    assert again.status().blocks == []


def test_a_restored_learner_closes_the_debt_that_locked_it_out(
    market, seller, monkeypatch, refused
):
    market.learner.backup(market.folder / "early.tar")
    with monkeypatch.context() as patch:
        patch.setattr(Purchase, "_conclude", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            market.buy()
    again = restored(market, "early.tar")
    wait(monkeypatch, 3)
    client = market.client(seller, again)
    with refused("CREDIT_LIMIT", match="peer settle"):
        client.agree()
    for side in (again, seller):
        block = side.status().blocks[-1]
        assert "delivered, and never settled" in block.cause
        assert block.remedy == "learner runs `peer settle`"
    assert again.settle() == {}
    assert account(again) == account(seller)
    assert all(deal.amount == deal.price for deal in again.ledger())
    assert sum(held.rows for held in again.holdings()) == sum(d.rows for d in seller.ledger())
    assert client.agree()


def test_a_backup_from_mid_purchase_yields_to_what_both_signed_later(market, seller, monkeypatch):
    conclude = Purchase._conclude

    def backed_up(*arguments):
        market.learner.backup(market.folder / "mid.tar")
        return conclude(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Purchase, "_conclude", backed_up)
        spent = market.buy().spent
    again = restored(market, "mid.tar")
    assert again.buy(**market.task).spent == spent
    assert account(again) == account(seller)
    assert again.holdings() == market.learner.holdings()


def test_a_restored_live_learner_pays_for_the_rows_that_it_was_sent(market):
    seller = market.seller("farm", live=True)
    client, hour = market.client(seller), 3_600 * limits.MICROS_PER_SECOND
    terms = client.terms(price=1000)
    last = client.listings()[0].column_listing.last_time
    terms.rows, terms.live.after, terms.live.through = 10, last, last + 10 * hour
    deal = client.agree(client.offer(terms)[0])

    link = market.learner.home.dial(seller.card(), 20, "peer.v1.LiveService")
    with closing(link), seller.daemon() as owner:
        request = link.sign(live_pb2.Subscription(deal=deal, after=last))
        rows = link.stream("Subscribe", request, live_pb2.LiveRows, 20)
        for step in (1, 2, 3):
            owner.append("x", np.array([last + step * hour], "M8[us]"), [1])
            next(rows)
        assert market.learner.settle() == {}
    assert [(d.state, d.ticks, d.amount) for d in seller.ledger()] == [("settled", 3, 3)]
    assert account(market.learner) == account(seller)
    assert seller.status().blocks == []


def test_a_restored_seller_gets_its_deals_and_payments_back(market, seller):
    seller.backup(market.folder / "early.tar")
    market.buy()
    seller.paid(seller.ledger()[-1].deal, reference="7")
    market.learner.settle()
    market.stop(seller)
    again = restored(market, "early.tar")
    market.start(again)
    market.learner.settle()
    assert account(again) == account(seller)
    assert again.statements() == seller.statements()


def test_many_deals_reconcile_in_pages_and_then_in_one_call(market, seller, monkeypatch):
    monkeypatch.setattr(reconciling, "_RECORDS_AT_ONCE", 2)
    client = market.client(seller)
    deals = {trade(client) for _ in range(5)}
    (first,) = reconciling.reconcile(market.learner.home, [seller.card()])
    assert set(first.taken) == deals
    monkeypatch.setattr(reconciling.Book, "page", None)
    (second,) = reconciling.reconcile(market.learner.home, [seller.card()])
    assert (second.taken, second.fault) == ([], None)


def test_nobody_is_given_a_step_that_it_did_not_sign_or_anothers_record(market, seller, refused):
    learner, other = market.learner, market.peer("other")
    seller.trust(other.card())
    deal = trade(market.client(seller))
    (true,) = reconciling.Book(seller.home, learner.card()).page([deal])

    def signed(signer, recipient, body):
        identity, request_id = signer.home.identity, envelope.new_request_id()
        return envelope.sign(identity, recipient.card().id, body, request_id, clock.now())

    def changed(payments=(), **parts):
        evidence = {field.name: part for field, part in true.evidence.ListFields()} | parts
        return accounts_pb2.DealRecord(evidence=pb.Receipt(**evidence), payments=payments)

    dearer = pb.Settlement(deal=deal, outcome=pb.OUTCOME_SETTLED, amount=9000)
    payment = accounts_pb2.Payment(deal=deal, amount=5000, reference="trust me")
    stray = accounts_pb2.Payment(deal="0" * 64, amount=5000, reference="another deal's")
    contract = pb.Contract.FromString(true.evidence.contract.body)
    settled = pb.Settlement.FromString(true.evidence.settlement.body)
    forgeries = [
        changed(settlement=signed(seller, learner, dearer)),
        changed(settlement=signed(learner, seller, dearer)),
        changed(settlement=signed(learner, seller, settled)),  # the same words, at another time
        changed(contract=signed(seller, learner, contract)),
        changed(acceptance=None, countersignature=None),
        changed([signed(learner, seller, payment)]),
        changed([signed(seller, learner, stray)]),
        changed([signed(seller, learner, payment)], countersignature=None),
    ]
    assert receipts.verify_record(
        changed([signed(seller, learner, payment)]), seller.card(), learner.card()
    )
    for forgery in forgeries:
        with pytest.raises(ProtocolError):
            receipts.verify_record(forgery, seller.card(), learner.card())
    with closing(other.home.dial(seller.card(), 20, reconciling.SERVICE)) as link:
        asked = link.call("Exchange", accounts_pb2.Records(wanted=[deal]), accounts_pb2.Records)
        assert not asked.reply.body.records
        with refused("MALFORMED"):
            link.call("Exchange", accounts_pb2.Records(records=[true]), accounts_pb2.Records)


def test_status_on_both_sides_names_a_block_until_its_remedy_is_applied(market, seller):
    client = market.client(seller)
    deal = client.agree()
    client.fetch(deal)
    client.settle(deal, pb.OUTCOME_DISPUTED)
    for side in (market.learner, seller):
        shown = " ".join(run(side, "status").split())
        assert f"deal {deal[:12]} was disputed" in shown
        assert f"farm runs `peer clear {market.learner.card().id}`" in shown
    seller.clear("learner")
    assert market.learner.status().blocks == seller.status().blocks == []
    edit_settings(seller, 'name = "farm"', 'name = "farm"\noffers_per_day = 1')
    assert "offers_per_day" in market.learner.status().blocks[0].remedy
    seller.untrust("learner")
    assert "does not trust you" in market.learner.status().peers[0].fault


def test_a_backup_holds_the_live_state(market):
    live = Live(market)
    live.add("farm", 0)
    live.start()
    latest = live.play(1, 3)[-1]
    live.learner.backup(market.folder / "live.tar")
    live.play(4, 25)
    live.finish()
    again = restored(market, "live.tar")
    market.start(again)
    with again.daemon() as daemon:
        assert list(daemon.ticks()) == [latest]
    market.stop(again)
    assert again.settle(give_up=True) == {}
    settled = [deal for deal in account(live.sellers["farm"]) if deal[1] == "settled"]
    assert [deal for deal in account(again) if deal[1] != "lapsed"] == settled
    assert len(settled) >= 3
    assert live.sellers["farm"].status().blocks == []


def test_a_retry_on_another_day_agrees_on_the_date_and_clears_no_debt(market, seller, monkeypatch):
    midnight = clock.now() // DAY * DAY + DAY
    offset, now = [midnight + 100 * limits.MICROS_PER_SECOND - clock.now()], clock.now
    monkeypatch.setattr(clock, "now", lambda: now() + offset[0])
    client = market.client(seller)
    deal = client.agree()
    client.fetch(deal)
    client.settle(deal, pb.OUTCOME_DISPUTED)
    offset[0] -= 200 * limits.MICROS_PER_SECOND
    settlement = pb.Settlement(deal=deal, outcome=pb.OUTCOME_DISPUTED)
    retry = client.link.call("Settle", settlement, pb.Countersignature)
    book = reconciling.Book(seller.home, market.learner.card())
    (record,) = book.page([deal])
    record.evidence.MergeFrom(
        pb.Receipt(settlement=retry.request, countersignature=retry.reply.signed)
    )
    book.take([record], reconciling.Comparison("", ""))
    assert seller.home.deals.get(deal).evidence == record.evidence
    assert "was disputed" in seller.status().blocks[0].cause


def test_arrears_block_a_learner_once_the_seller_records_payments(
    market, seller, monkeypatch, refused
):
    client = market.client(seller)
    first, second = trade(client), trade(client)
    wait(monkeypatch, 31)
    assert client.offer(client.terms())[1]
    seller.paid(first, reference="1")
    seller.paid(second, reference="2", amount=49)
    with refused("CREDIT_LIMIT", match="1.00 unpaid past its due date"):
        client.offer(client.terms())
    assert "`peer paid`" in market.learner.status().blocks[0].remedy
    seller.paid(second, reference="3")
    trade(client)
    wait(monkeypatch, 30)
    assert seller.status().blocks == []
    wait(monkeypatch, 1)
    assert len(seller.status().blocks) == 1
    seller.clear("learner")
    assert client.offer(client.terms())[1]
