"""A trusted caller that floods, stalls or pads hurts nobody else."""

import logging
import threading
from collections import Counter
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

from peer.base import limits
from peer.base.errors import UnreachableError
from peer.protocol import receipts
from peer.protocol.arrays import pack
from peer.protocol.envelope import RefusalError
from peer.transport import channel
from peer.transport.client import SELLER_SERVICE
from peer.transport.server import Throttle
from peer.v1 import envelope_pb2
from peer.v1 import market_pb2 as pb
from tests.faults import kill_trial, mutations

UNKNOWN_FIELD = b"\xfa\x7f"  # number 2047, of bytes


def method(link, name):
    return link._channel.stream_unary(f"/{SELLER_SERVICE}/{name}")


def reason(call):
    return dict(call.trailing_metadata()).get(channel.REASON_TRAILER, call.code().name)


def held_open(market, link, count, then=b""):
    """Calls that send their message only once the event is set. It returns when all are in."""
    release, refused = threading.Event(), threading.Semaphore(0)
    market.stack.callback(release.set)

    def later():
        release.wait()
        yield then

    calls = [method(link, "Describe").future(later(), timeout=120) for _ in range(count)]
    for call in calls:
        call.add_done_callback(lambda _: refused.release())
    assert all(refused.acquire(timeout=60) for _ in range(count - limits.MAX_OPEN_CALLS))
    return release, [call for call in calls if not call.done()]


def test_calls_held_open_starve_nobody_and_do_not_outlive_trust(market, monkeypatch):
    monkeypatch.setattr(limits, "SERVER_THREADS", limits.MAX_OPEN_CALLS + 2)
    seller, hog = market.seller("farm"), market.peer("hog")
    seller.trust(hog.card())
    link = market.client(seller, hog).link
    request = link.sign(pb.CatalogRequest()).SerializeToString()
    release, calls = held_open(market, link, 100, then=request)
    assert len(calls) == limits.MAX_OPEN_CALLS
    assert market.buy().sellers[0].bought
    seller.untrust("hog")
    release.set()
    assert {reason(call) for call in calls} == {"REASON_UNTRUSTED"}


def test_streams_leave_threads_for_short_calls(refused):
    throttle = Throttle()
    with ExitStack() as held:
        for caller in range(limits.SERVER_STREAMS):
            held.enter_context(throttle.slot(str(caller), streams=True))
        with refused("BUSY"):
            held.enter_context(throttle.slot("late", streams=True))
        held.enter_context(throttle.slot("late", streams=False))
    with throttle.slot("late", streams=True):
        assert limits.SERVER_STREAMS < limits.SERVER_THREADS


def test_calls_past_the_rate_are_refused_and_logged_once(market, monkeypatch, caplog):
    monkeypatch.setattr(limits, "MAX_CALLS_PER_SECOND", 2)
    monkeypatch.setattr("peer.transport.server._QUIET_SECONDS", 600)
    caplog.set_level(logging.INFO, "peer")
    seller = market.seller("farm")
    describe = method(market.client(seller).link, "Describe")
    reasons = Counter(reason(describe.future(iter([b"\xff"]), timeout=20)) for _ in range(60))
    assert set(reasons) == {"REASON_MALFORMED", "REASON_BUSY"}
    assert len(caplog.records) == 2
    seller.health()


@pytest.mark.slow
def test_a_flood_of_garbage_leaves_a_real_daemon_its_size(market):
    seller = market.seller("farm", serve=False)
    daemon = psutil.Process(market.spawn(seller).pid)
    link = market.client(seller).link
    sound = link.sign(pb.Query(listing="x", columns={})).SerializeToString()

    def flood(seed):
        garbage = [*mutations.damaged(sound, 200, seed), *[bytes(2**22)] * 10]
        reasons = Counter()
        for start in range(0, len(garbage), 10):
            burst = garbage[start : start + 10]
            calls = [method(link, "Measure").future(iter([one]), timeout=60) for one in burst]
            reasons.update(map(reason, calls))
        return reasons

    flood(0)
    warm = daemon.memory_info().rss
    reasons = sum(map(flood, range(1, 5)), Counter())
    assert {"REASON_MALFORMED", "REASON_ALTERED"} <= set(reasons)
    assert not {"REASON_INTERNAL", "UNKNOWN", "UNAVAILABLE"} & set(reasons)
    assert daemon.memory_info().rss - warm < 60 * 2**20  # 160 MiB were sent
    seller.health()


def test_an_oversize_message_is_refused_unread(market, monkeypatch):
    seller = market.seller("farm")
    options = dict(channel.CLIENT_OPTIONS) | {"grpc.max_send_message_length": -1}
    monkeypatch.setattr(channel, "CLIENT_OPTIONS", tuple(options.items()))
    client = market.client(seller)
    huge = envelope_pb2.Signed(body=bytes(limits.MAX_MESSAGE_BYTES))
    with pytest.raises(UnreachableError, match="RESOURCE_EXHAUSTED"):
        client.link.send("Measure", huge, pb.MeasurementResponse)
    assert client.listings()


def test_padding_neither_fills_the_ledger_nor_voids_a_receipt(market, refused, monkeypatch):
    seller = market.seller("farm", require_firm=False)
    client = market.client(seller)
    terms = client.terms()
    terms.MergeFromString(UNKNOWN_FIELD + b"\x80\x80\x04" + bytes(2**16))
    with refused("TOO_LARGE"):
        client.offer(terms)
    sign = client.link.sign

    def sign_and_pad(*arguments):
        signed = sign(*arguments)
        signed.MergeFromString(UNKNOWN_FIELD + b"\x01x")
        return signed

    monkeypatch.setattr(client.link, "sign", sign_and_pad)
    deal = client.agree()
    client.fetch(deal)
    client.settle(deal, amount=5000)
    assert receipts.verify(seller.receipt()).amount == 50


def test_no_field_of_any_request_makes_a_seller_fail(market):
    seller = market.seller("farm", require_firm=False, peer_settings={"offers_per_day": 10**6})
    kill_trial.write_data(market.folder)
    seller.publish(**kill_trial.listing("rows", market.folder, "a"))
    client = market.client(seller)
    contract, _ = client.offer(client.terms())
    deal = client.agree()
    client.fetch(deal)
    rows = pb.Query(listing="a", rows={"directions": pack(np.eye(24), np.float32)})
    requests = [
        ("Measure", pb.Query(listing="x", columns={}), pb.MeasurementResponse),
        ("Measure", rows, pb.MeasurementResponse),
        ("Offer", client.terms(), pb.OfferAnswer),
        ("Agree", contract, pb.Acceptance),
        ("Deliver", pb.DeliveryRequest(deal=deal), pb.Chunk),
        ("Settle", pb.Settlement(deal=deal, outcome=pb.OUTCOME_SETTLED), pb.Countersignature),
    ]
    reasons = Counter()
    for name, request, reply in requests:
        for edit in mutations.edits(request):
            signed = client.link.sign(mutations.apply(request, *edit))
            try:
                list(client.link.stream(name, signed, reply, 20))
            except RefusalError as refusal:
                reasons[envelope_pb2.Reason.Name(refusal.reason)] += 1
    assert reasons["REASON_MALFORMED"] > 30
    assert "REASON_INTERNAL" not in reasons
    assert all(deal.amount >= deal.price for deal in seller.ledger() if deal.state == "settled")
