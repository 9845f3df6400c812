"""Samples, firm contracts, and what a third party makes of their disputes."""

from datetime import datetime

import numpy as np
import pytest

import peer
from peer.base import clock
from peer.daemon.serve import serving
from peer.home.events import Opening
from peer.kinds.columns.task import ColumnTask
from peer.learner.deal import Dealer
from peer.protocol import commitments, offers
from peer.protocol.envelope import RefusalError
from peer.protocol.scopes import EVERYTHING, Scope, Spans
from peer.seller import scoping
from peer.seller.service import SellerService
from peer.seller.shelf import Shelf
from peer.v1 import envelope_pb2
from peer.v1 import market_pb2 as pb
from peer.valuation.checks import Check, Verdict
from tests.faults import kill_trial
from tests.support import HOURS, edit_settings, free_port

FIXED = {"epsilon": 4.1, "model": "linear"}


def ruling(market, party, deal=None):
    path = market.folder / "receipt.json"
    path.write_text(party.receipt(deal))
    return peer.verify(path)


class Switcher(SellerService):
    """Passes each chunk of a firm contract through `alter`."""

    def __init__(self, home, alter):
        super().__init__(home, Shelf(home))
        self.alter = alter

    def deliver(self, call):
        is_firm = self._deals.get(call.body.deal).contract.firm
        for signed in super().deliver(call):
            yield call.reply(self.alter(pb.Chunk.FromString(signed.body))) if is_firm else signed


class Buyer:
    """A learner that has an accepted offer for a whole listing, and the seller's commitment."""

    def __init__(self, market, seller, price=40_000):
        self.home, self.client = market.learner.home, market.client(seller)
        self.dealer = Dealer(self.home.deals, self.client.link)
        terms = self.client.terms(price)
        terms.scope.CopyFrom(Scope(terms.rows, EVERYTHING).to_wire())
        self.whole, accepted = self.client.offer(terms)
        assert accepted
        request = pb.CommitmentRequest(offer_id=self.whole.offer_id)
        self.commitment = self.client.link.call("Commit", request, pb.Commitment).reply

    def part(self, first, last, *, firm=False, **changes):
        blocks, whole = self.commitment.body.blocks[first:last], self.whole.offer
        rows = sum(block.rows for block in blocks)
        fair = {"spans": Spans((blocks[0].start, blocks[-1].end)), "epsilon": whole.epsilon}
        fair |= {"rows": rows, "price": whole.price * rows // whole.rows}
        offer = offers.part_of(whole, **fair | changes)
        signed = self.commitment.signed
        return pb.Contract(offer_id=self.whole.offer_id, offer=offer, commitment=signed, firm=firm)

    def sign(self, contract):
        seller = self.client.link.card.id
        return self.dealer.agree(self.home.deals.propose(seller, contract, Opening("learner")))

    def chunks(self, deal):
        request = self.client.link.sign(pb.DeliveryRequest(deal=deal.id))
        return [reply.signed for reply in self.client.link.stream("Deliver", request, pb.Chunk, 20)]

    def dispute(self, deal, proof):
        owed = pb.Settlement(outcome=pb.OUTCOME_DISPUTED, complaint="junk", proof=proof)
        self.dealer.close(self.home.deals.owe(deal, owed))


def test_a_quarter_is_sampled_and_the_rest_is_firm(market):
    seller = market.seller("farm")
    result = market.buy(**FIXED)
    sample, rest = seller.ledger()
    assert (sample.firm, rest.firm, sample.rows + rest.rows) == (False, True, HOURS)
    assert sample.rows == pytest.approx(HOURS / 4, abs=64)
    assert sample.price + rest.price == pytest.approx(result.price)
    assert (
        sample.amount == sample.price == pytest.approx(result.price * sample.rows / HOURS, abs=0.01)
    )
    assert (ruling(market, seller).firm, ruling(market, seller).at_fault) == (True, "")
    assert not list(market.learner.home.path.rglob("delivered-*"))


def another_block(chunk):
    chunk.block = chunk.block[:-1] + bytes([chunk.block[-1] ^ 1])
    return chunk


def cut_short(chunk):
    chunk.last = True
    return chunk


@pytest.mark.parametrize("alter", [another_block, cut_short])
def test_a_seller_that_delivers_other_blocks_is_shown_to_be_at_fault(market, alter):
    seller = market.seller("farm", serve=False)
    market.start(seller, serving(seller.home, Switcher(seller.home, alter)))
    (lot,) = market.buy(**FIXED).sellers
    sample, rest = market.learner.ledger()
    assert (lot.audit, lot.paid, rest.state) == ("failed", sample.price, "disputed")
    for party in (market.learner, seller):
        found = ruling(market, party)
        assert (found.at_fault, "committed" in found.finding) == ("seller", True)


def test_a_seller_at_fault_cannot_escape_by_not_countersigning(market):
    class Sulking(Switcher):
        def settle(self, call):
            if call.body.proof:
                raise peer.PeerError("no")
            return super().settle(call)

    seller = market.seller("farm", serve=False)
    market.start(seller, serving(seller.home, Sulking(seller.home, another_block)))
    market.buy(**FIXED)
    assert not market.learner.ledger()[-1].countersigned
    assert ruling(market, market.learner).at_fault == "seller"


def test_a_top_rung_that_contradicts_its_sample_is_shown_to_be_the_sellers_fault(market):
    class TwoFaced:
        def __init__(self, honest):
            self.honest = honest
            self.describe, self.measure, self.keys = honest.describe, honest.measure, honest.keys

        def chunks(self, epsilon, places):
            for chunk in self.honest.chunks(epsilon, places):
                if epsilon == 5:
                    chunk.rows.values.data = (
                        -np.frombuffer(chunk.rows.values.data, "<f4")
                    ).tobytes()
                yield chunk

    kill_trial.write_data(market.folder)
    seller = market.peer("shop", address=f"127.0.0.1:{free_port()}")
    seller.publish(**kill_trial.listing("rows", market.folder, "a"))
    seller.trust(market.learner.card())
    market.learner.trust(seller.card())
    shelf = Shelf(seller.home, TwoFaced)
    market.start(seller, serving(seller.home, SellerService(seller.home, shelf)))
    market.learner.buy(**kill_trial.task("rows", market.folder), epsilon=5, must_buy=["shop"])
    assert [(d.epsilon, d.state) for d in seller.ledger()] == [(3, "settled"), (5, "disputed")]
    found = ruling(market, seller)
    assert (found.at_fault, "two rungs differ" in found.finding) == ("seller", True)


@pytest.mark.parametrize("proof", ["none", "a sound chunk", "another deal's chunk", "a forgery"])
def test_a_learner_that_disputes_a_sound_firm_delivery_is_shown_to_be_at_fault(market, proof):
    seller = market.seller("farm")
    buyer = Buyer(market, seller)
    other = buyer.chunks(buyer.sign(buyer.part(0, 8)))[0]
    deal = buyer.sign(buyer.part(8, None, firm=True))
    sound = buyer.chunks(deal)[0]
    forged = envelope_pb2.Signed(header=sound.header, signature=sound.signature)
    forged.body = another_block(pb.Chunk.FromString(sound.body)).SerializeToString()
    shown = {"none": [], "a sound chunk": [sound], "another deal's chunk": [other]}
    buyer.dispute(deal, shown.get(proof, [forged]))
    assert ruling(market, seller, deal.id).at_fault == "learner"
    assert seller.home.deals.get(deal.id).is_bad_debt(clock.now())


@pytest.mark.parametrize("fails_on", ["sample", "rest"])
def test_a_complaint_that_only_the_learner_can_check_voids_only_the_sample(
    market, monkeypatch, fails_on
):
    def inspect(_task, _measured, delivery):
        is_sample = len(delivery.chunks) < 32
        failed = is_sample == (fails_on == "sample")
        return [Check("own data", Verdict.FAILED if failed else Verdict.PASSED, "It does not fit.")]

    monkeypatch.setattr(ColumnTask, "inspect", inspect)
    seller = market.seller("farm")
    result = market.buy(**FIXED)
    states = [deal.state for deal in seller.ledger()]
    assert states == (["disputed"] if fails_on == "sample" else ["settled", "settled"])
    assert result.spent == pytest.approx(
        sum(deal.price for deal in seller.ledger()) * (fails_on == "rest")
    )
    assert (result.sellers[0].audit, result.loss.gain) == ("failed", 0)


@pytest.mark.parametrize("ending", ["settled", "disputed"])
def test_a_sample_that_leaves_doubt_is_judged_with_the_rest(market, monkeypatch, ending):
    def inspect(_task, _measured, delivery):
        fails = len(delivery.chunks) == 64 and ending == "disputed"
        verdict = Verdict.FAILED if fails else Verdict.PASSED
        return [Check("own data", verdict, "It hardly fits.", {"share of alarm": 0.8})]

    monkeypatch.setattr(ColumnTask, "inspect", inspect)
    seller = market.seller("farm", require_firm=False)
    market.buy(**FIXED)
    assert [(deal.state, deal.firm) for deal in seller.ledger()] == [(ending, False)] * 2
    assert [held.rows for held in market.learner.holdings()] == [HOURS] * (ending == "settled")


def test_a_seller_cannot_load_its_price_on_the_sample(market):
    class Greedy(SellerService):
        def count(self, call):
            return call.reply(pb.RecordCount(rows=[HOURS] + [0] * 11))

    seller = market.seller("farm", serve=False)
    market.start(seller, serving(seller.home, Greedy(seller.home, Shelf(seller.home))))
    assert (market.buy(**FIXED).sellers[0].audit, market.learner.ledger()) == ("failed", [])


def test_a_learner_cannot_frame_a_seller_that_bars_it_after_delivering(market):
    seller = market.seller("farm")
    buyer = Buyer(market, seller)
    deal = buyer.sign(buyer.part(0, None, firm=True))
    buyer.chunks(deal)
    edit_settings(seller, "[[seller]]", "[[seller]]\nmay_buy = []")
    with pytest.raises(RefusalError) as refusal:
        buyer.chunks(deal)
    buyer.dispute(deal, refusal.value.evidence)
    assert ruling(market, seller).at_fault == "learner"
    assert seller.home.deals.get(deal.id).is_bad_debt(clock.now())


def test_a_seller_that_withholds_a_firm_delivery_and_will_not_let_it_lapse_is_at_fault(market):
    def withhold(chunk):
        if chunk.index == 3:
            raise RefusalError(envelope_pb2.REASON_LISTING_CHANGED, "not today")
        return chunk

    seller = market.seller("farm", serve=False)
    market.start(seller, serving(seller.home, Switcher(seller.home, withhold)))
    market.buy(**FIXED)
    assert ruling(market, seller).finding == "it refused to deliver"


def test_a_firm_delivery_that_never_comes_can_be_given_up(market):
    def fail(_chunk):
        raise RefusalError(envelope_pb2.REASON_INTERNAL, "the disk failed")

    seller = market.seller("farm", serve=False)
    market.start(seller, serving(seller.home, Switcher(seller.home, fail)))
    assert market.buy(**FIXED).reserved == market.learner.ledger()[-1].price
    assert len(market.learner.settle()) == 1
    assert market.learner.settle(give_up=True) == {}
    assert (market.learner.result().reserved, seller.ledger()[-1].state) == (0, "disputed")


def test_a_part_of_an_offer_is_held_to_its_rate_and_its_blocks(market, refused):
    buyer = Buyer(market, market.seller("farm"))
    fair = buyer.part(0, 8).offer
    start, end = fair.scope.edges
    for reason, contract in [
        ("NO_STANDING_OFFER", buyer.part(0, 8, price=fair.price - 2)),
        ("NO_STANDING_OFFER", buyer.part(0, 8, epsilon=3, price=10**6)),
        ("MALFORMED", buyer.part(0, 8, rows=fair.rows - 1)),
        ("MALFORMED", buyer.part(0, 8, spans=Spans((start + 1, end)), rows=fair.rows - 1)),
        ("MALFORMED", buyer.part(0, 8, epsilon=1, firm=True)),
    ]:
        with refused(reason):
            buyer.client.agree(contract)
    for first, firm in ((0, False), (8, True)):
        buyer.client.agree(buyer.part(first, first + 8, firm=firm))
    with refused("NO_STANDING_OFFER"):
        buyer.client.agree(buyer.part(16, 24, firm=True))


def test_a_commitment_tells_nothing_of_a_block_that_was_not_bought(market):
    seller = market.seller("farm")
    buyer, item = Buyer(market, seller), Shelf(seller.home).items()["x"]
    salts = [pb.Chunk.FromString(c.body).salt for c in buyer.chunks(buyer.sign(buyer.part(0, 8)))]
    assert len(set(salts)) == 8
    start, learner = buyer.commitment.body.blocks[0].start, market.learner.card().id

    def sealed(*hours):
        offer = pb.PriceOffer.FromString(buyer.whole.offer.SerializeToString())
        offer.scope.edges[:] = [start + hour * 3_600 * 10**6 for hour in hours]
        offer.rows = sum(hours[1::2]) - sum(hours[::2])
        commitment = scoping.commit(seller.home, learner, item, offer)
        contract = pb.Contract(offer=offer, commitment={"body": commitment.SerializeToString()})
        (block,), (chunk,) = commitment.blocks, scoping.chunks(seller.home, learner, item, contract)
        assert block.digest == commitments.digest(chunk.salt, chunk.block)
        return (block.start, block.end), chunk.salt

    # The same range, less one row inside it, must not be hashed with a salt that is known.
    (span, salt), (same_span, other_salt) = sealed(0, 8), sealed(0, 1, 2, 8)
    assert span == same_span
    assert salt != other_salt


@pytest.mark.parametrize("change", ["withdrawal", "lower cap", "whole withdrawal"])
def test_taking_data_back_in_mid_delivery_ends_the_deal_with_no_dispute(market, change):
    seller = market.seller("farm", serve=False)

    def take_back(chunk):
        if chunk.index == 3 and service.alter is take_back:
            service.alter = lambda chunk: chunk
            if change == "lower cap":
                edit_settings(seller, "epsilon = 4.1", "epsilon = 3.0")
            else:
                span = (
                    (datetime(2024, 3, 1), datetime(2024, 4, 1)) if change == "withdrawal" else ()
                )
                seller.withdraw("x", *span)
        return chunk

    service = Switcher(seller.home, take_back)
    market.start(seller, serving(seller.home, service))
    result = market.buy(**FIXED)
    for party in (seller, market.learner):
        assert [deal.state for deal in party.ledger()] == ["settled", "lapsed"]
    assert (result.spent, result.reserved) == (seller.ledger()[0].price, 0)
    assert result.sellers[0].audit != "failed"
    assert seller.home.deals.bad_debts(market.learner.card().id, clock.now()) == []
    if change != "whole withdrawal":
        (lot,) = market.buy().sellers
        assert lot.bought, lot.note


def test_a_withdrawal_frees_no_learner_that_has_its_whole_delivery(market, refused):
    seller = market.seller("farm", require_firm=False)
    client = market.client(seller)
    deal = client.agree()
    client.fetch(deal)
    seller.withdraw("x")
    with refused("WRONG_STATE"):
        client.settle(deal, pb.OUTCOME_LAPSED)


def test_withdrawing_other_times_leaves_a_deal_alone(market):
    seller = market.seller("farm")
    buyer = Buyer(market, seller)
    deal = buyer.sign(buyer.part(0, 8, firm=True))
    assert [h.got for h in seller.withdraw("x", datetime(2024, 5, 1), datetime(2024, 6, 1))] == []
    committed = commitments.Committed(deal.contract)
    for signed in buyer.chunks(deal):
        assert committed.opened(pb.Chunk.FromString(signed.body), peer.kinds.named("columns"))
    assert seller.home.deals.get(deal.id).state == "delivered"
