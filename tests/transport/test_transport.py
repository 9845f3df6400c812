import grpc
import pytest

from peer.base import clock, limits
from peer.base.errors import InputError, UnreachableError
from peer.protocol import envelope
from peer.protocol.envelope import STATUS_OF
from peer.v1 import envelope_pb2
from peer.v1 import market_pb2 as pb

QUERY = pb.Query(listing="x", columns={})


@pytest.fixture
def seller(market):
    return market.seller("farm")


@pytest.fixture
def link(market, seller):
    return market.client(seller).link


def measure(link, signed):
    return link.send("Measure", signed, pb.MeasurementResponse).body


def resigned(link, **header_fields):
    signed = link.sign(QUERY)
    header = envelope_pb2.Header.FromString(signed.header)
    for name, value in header_fields.items():
        setattr(header, name, value)
    return envelope.sign_header(link.identity, header, signed.body)


@pytest.mark.parametrize("part", ["body", "signature", "header"])
def test_an_altered_message_is_refused(link, refused, part):
    signed = link.sign(QUERY)
    content = getattr(signed, part)
    setattr(signed, part, content[:-1] + bytes([content[-1] ^ 1]))
    with refused("ALTERED"):
        measure(link, signed)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"recipient": "0" * 32}, "WRONG_RECIPIENT"),
        ({"sender": "0" * 32}, "WRONG_SENDER"),
        ({"version": 2}, "UNSUPPORTED_VERSION"),
        ({"type": "peer.v1.PriceOffer"}, "WRONG_TYPE"),
        ({"request_id": b"short"}, "MALFORMED"),
    ],
)
def test_each_wrong_header_has_its_own_reason(link, refused, change, reason):
    with refused(reason):
        measure(link, resigned(link, **change))


@pytest.mark.parametrize(("sign", "side"), [(1, "ahead of"), (-1, "behind")])
def test_clock_skew_is_tolerated_both_ways_and_named(link, refused, sign, side):
    def skewed(seconds):
        return resigned(link, sent_at=clock.now() + sign * seconds * limits.MICROS_PER_SECOND)

    assert measure(link, skewed(200)).HasField("columns")
    with refused("STALE", match=f"{side} the receiver's clock.*clock skew"):
        measure(link, skewed(400))


def test_a_replay_is_refused_even_after_a_restart(market, seller, link, refused):
    signed = link.sign(QUERY)
    measure(link, signed)
    with refused("REPLAYED"):
        measure(link, signed)
    market.stop(seller)
    market.start(seller)
    with refused("REPLAYED"):
        measure(market.client(seller).link, signed)


def test_a_retry_is_answered_alike_but_its_id_serves_no_other_message(link, refused):
    request_id = envelope.new_request_id()
    first = measure(link, link.sign(QUERY, request_id))
    assert measure(link, link.sign(QUERY, request_id)) == first
    with refused("REQUEST_ID_REUSED"):
        measure(link, link.sign(pb.Query(listing="y"), request_id))


def test_one_trusted_peer_cannot_pass_on_anothers_message(market, seller, link, refused):
    other = market.peer("other")
    seller.trust(other.card())
    with refused("WRONG_SENDER"):
        measure(market.client(seller, other).link, link.sign(QUERY))


def test_a_stranger_is_turned_away_until_trusted_with_no_restart(market, seller):
    stranger = market.peer("stranger")
    with pytest.raises(UnreachableError, match="does not trust you"):
        market.client(seller, stranger).listings()
    seller.trust(stranger.card())
    assert len(market.client(seller, stranger).listings()) == 1


def test_untrust_bites_on_an_open_connection(market, seller, refused):
    client = market.client(seller)
    client.listings()
    seller.untrust("learner")
    with refused("UNTRUSTED"):
        client.listings()


def test_another_peer_at_the_address_is_not_taken_for_the_seller(market, seller):
    impostor = market.peer("impostor", address=seller.card().address)
    with pytest.raises(UnreachableError, match="does not hold the certificate"):
        market.client(impostor).listings()


def test_there_is_no_plaintext_mode(seller):
    with grpc.insecure_channel(seller.card().address) as channel:
        call = channel.unary_unary("/peer.v1.SellerService/Describe")
        with pytest.raises(grpc.RpcError) as caught:
            call(b"", timeout=20)
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE


def test_a_renewed_certificate_keeps_the_identity(market, seller):
    before = seller.card()
    market.stop(seller)
    after = seller.renew()
    assert after.id == before.id
    assert after.certificate != before.certificate
    market.start(seller)
    market.learner.trust(after)
    assert market.buy().sellers[0].bought
    with pytest.raises(InputError, match="a newer card"):
        market.learner.trust(before)


def test_every_reason_has_a_status():
    assert set(STATUS_OF) == set(envelope_pb2.Reason.values()) - {envelope_pb2.REASON_UNSPECIFIED}
