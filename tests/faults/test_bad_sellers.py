"""A seller's replies are input like any other, however well they are signed."""

import random
import time
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count

import pytest

import peer
from peer.base import limits
from peer.daemon.serve import serving
from peer.protocol.envelope import RefusalError
from peer.seller.service import SellerService
from peer.seller.shelf import Shelf
from peer.transport.server import Call
from peer.v1 import envelope_pb2
from peer.v1 import market_pb2 as pb
from tests.faults import kill_trial, mutations
from tests.support import edit_settings, free_port


class Forger(SellerService):
    """Passes each reply through `forge` before it signs."""

    def __init__(self, home):
        super().__init__(home, Shelf(home))
        self.forge = lambda body: body
        self.instead = {}  # handlers, by method

    def routes(self):
        class Forging(Call):
            def reply(call, body):  # noqa: N805
                return super().reply(self.forge(body))

        def forged(route):
            return lambda call: self.instead.get(route.method, route.handler)(Forging(**vars(call)))

        return [replace(route, handler=forged(route)) for route in super().routes()]


class Stage:
    """An honest seller and a forger, for one fresh learner after another."""

    def __init__(self, market, kind):
        self.market, self.kind, self.learners = market, kind, count()
        kill_trial.write_data(market.folder)
        self.honest, self.bad = self._seller("honest", "a"), self._seller("bad", "b")
        self.forger = Forger(self.bad.home)
        market.start(self.honest)
        market.start(self.bad, serving(self.bad.home, self.forger))

    def _seller(self, name, listing):
        seller = self.market.peer(name, address=f"127.0.0.1:{free_port()}")
        seller.publish(**kill_trial.listing(self.kind, self.market.folder, listing))
        return seller

    def buy(self, **settings):
        """Check that the market went on, and return how the forger fared."""
        name = f"learner{next(self.learners)}"
        with peer.Peer.init(self.market.folder / name, name=name) as learner:
            for seller in (self.honest, self.bad):
                seller.trust(learner.card())
                learner.trust(seller.card())
            result = learner.buy(**kill_trial.task(self.kind, self.market.folder) | settings)
            learner.settle()
            assert learner.result().spent + learner.result().reserved <= kill_trial.BUDGET
            self.home = learner.home.path
        for seller in (self.honest, self.bad):
            seller.untrust(name)
        honest, bad = result.sellers[0], result.sellers[1]
        assert (honest.audit, honest.rank is None) == ("passed", False), honest.note
        assert result.loss.market <= 1.2 * result.loss.alone
        return bad


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", ["columns", "rows"])
def test_no_field_of_any_reply_stops_the_market(market, kind):
    stage, seen = Stage(market, kind), {}
    stage.forger.forge = lambda body: seen.setdefault(type(body), body) and body
    assert stage.buy().bought
    assert len(seen) == 8
    rng, problems, audits = random.Random(0), [], Counter()
    for reply, sample in seen.items():
        edits = list(mutations.edits(sample))
        share = (1 + len(edits) // 30) * mutations.EFFORT
        for edit in rng.sample(edits, min(share, len(edits))):
            mutations.apply(sample, *edit)  # or an edit that fails would pass for a refusal
            stage.forger.forge = lambda body, reply=reply, edit=edit: (
                mutations.apply(body, *edit) if isinstance(body, reply) else body
            )
            try:
                audits[stage.buy().audit] += 1
            except Exception as error:
                problems.append(f"{reply.__name__} {edit!r:.150}: {error!r:.200}")
    assert not problems, "\n".join(problems)
    assert audits["failed"] >= 3, audits


@pytest.fixture
def stage(market):
    return Stage(market, "columns")


def test_a_reply_of_another_type_fails_its_seller(stage):
    stage.forger.forge = lambda body: pb.Catalog() if isinstance(body, pb.Acceptance) else body
    assert "expected a peer.v1.Acceptance" in stage.buy().note


def test_an_endless_delivery_stops_at_the_listings_size_and_is_kept_as_evidence(stage):
    def endless(call):
        first = pb.Chunk.FromString(next(stage.forger.deliver(call)).body)
        for first.index in count():
            first.last = False
            yield call.reply(first)

    stage.forger.instead["Deliver"] = endless
    bad = stage.buy()
    assert (bad.audit, bad.paid) == ("failed", 0)
    assert [deal.state for deal in stage.bad.ledger()] == ["disputed"]
    (kept,) = stage.home.rglob("broken-*")
    assert peer.verify(kept).messages["Chunk"] == 2


@pytest.mark.slow
def test_a_slow_drip_is_given_up_and_accuses_nobody(stage, monkeypatch):
    def drip(call):
        for index in count(call.body.first_chunk):
            yield call.reply(pb.Chunk(deal=call.body.deal, index=index))
            time.sleep(0.1)

    def without_commitments(body):
        if isinstance(body, pb.Catalog):
            body.listings[0].scopes = False
        return body

    edit_settings(stage.bad, "[[seller]]", "[[seller]]\nrequire_firm = false")
    stage.forger.forge = without_commitments
    stage.forger.instead["Deliver"] = drip
    assert stage.buy(timeout=4).audit == "unreachable"
    assert [deal.state for deal in stage.bad.ledger()] == ["lapsed"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "value"), [("INTERVIEW_TIMEOUTS", 0.1), ("MAX_INTERVIEW_BYTES", 10**5)]
)
def test_many_listings_buy_a_seller_no_more_time_or_memory(stage, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    asked = []

    def many(body):
        if isinstance(body, pb.Catalog):
            for number in range(limits.MAX_LISTINGS - 1):
                body.listings.add().CopyFrom(body.listings[0])
                body.listings[-1].name = str(number)
        return body

    def measure(call):
        asked.append(call)
        time.sleep(1.1 if limit == "INTERVIEW_TIMEOUTS" else 0)
        padded = pb.MeasurementResponse(columns={"cells": {"codes": {"data": bytes(60_000)}}})
        return call.reply(padded)

    stage.forger.forge, stage.forger.instead["Measure"] = many, measure
    stage.buy(timeout=20)
    assert len(asked) <= 2


def test_a_delivery_withdrawn_halfway_is_disputed_and_accuses_nobody(stage):
    def withdrawn(call):
        next(stage.forger.deliver(call))
        raise RefusalError(envelope_pb2.REASON_LISTING_CHANGED, "records were withdrawn")

    stage.forger.instead["Deliver"] = withdrawn
    assert stage.buy().audit == "unreachable"
    assert [(d.state, d.countersigned) for d in stage.bad.ledger()] == [("disputed", True)]


@pytest.mark.parametrize("change", ["preview", "withdrawal"])
def test_a_listing_that_changes_before_it_is_measured_accuses_nobody(stage, change):
    def measure(call):
        if change == "preview":
            edit_settings(stage.bad, "[[seller]]", "[[seller]]\npreview_epsilon = 0.5")
        else:
            stage.bad.withdraw(call.body.listing, end=datetime(2024, 1, 20, tzinfo=UTC))
        return stage.forger.measure(call)

    stage.forger.instead["Measure"] = measure
    bad = stage.buy()
    assert bad.audit == "unreachable"
    assert "measure it again" in bad.note


def test_a_busy_seller_is_asked_again(stage):
    def busy_once(call):
        del stage.forger.instead["Deliver"]
        raise RefusalError(envelope_pb2.REASON_BUSY, "later")

    stage.forger.instead["Deliver"] = busy_once
    assert stage.buy().paid > 0
