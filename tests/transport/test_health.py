import threading

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from peer.base import limits
from peer.protocol.cards import tls_name
from peer.transport.client import SELLER_SERVICE


def connect(market, caller, seller):
    own, card = caller.home.identity, seller.card()
    tls = grpc.ssl_channel_credentials(card.certificate_pem, own.tls_pem, own.certificate_pem)
    options = [
        ("grpc.ssl_target_name_override", tls_name(card.id)),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", 0),
    ]
    return market.stack.enter_context(grpc.secure_channel(card.address, tls, options))


def check(channel, service=""):
    request = health_pb2.HealthCheckRequest(service=service)
    try:
        reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=20)
    except grpc.RpcError as error:
        return error.code().name
    return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)


def test_a_trusted_peer_sees_health_and_the_protos_and_a_stranger_does_not(market):
    seller = market.seller("seller")
    channel = connect(market, market.learner, seller)
    answers = [check(channel, service) for service in ("", SELLER_SERVICE, "other")]
    assert answers == ["SERVING", "SERVING", "NOT_FOUND"]
    protos = ProtoReflectionDescriptorDatabase(channel)
    assert SELLER_SERVICE in protos.get_services()
    assert protos.FindFileContainingSymbol("peer.v1.PriceOffer").name == "peer/v1/market.proto"
    assert check(connect(market, market.peer("stranger"), seller)) == "UNAVAILABLE"


def test_idle_reflection_streams_use_up_their_own_callers_share_alone(market, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_CALLS", 3)
    seller, done = market.seller("seller"), threading.Event()
    stub = reflection_pb2_grpc.ServerReflectionStub(connect(market, market.learner, seller))

    def idle():
        yield reflection_pb2.ServerReflectionRequest(list_services="")
        done.wait()

    market.stack.callback(done.set)
    streams = [stub.ServerReflectionInfo(idle(), timeout=60) for _ in range(3)]
    assert all(next(stream).list_services_response.service for stream in streams)
    assert check(connect(market, market.learner, seller)) == "RESOURCE_EXHAUSTED"
    assert check(connect(market, seller, seller)) == "SERVING"
