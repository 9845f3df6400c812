"""A bare gRPC call of a query's sizes, over mutual TLS: echo.py {server,client} HOME PORT"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from peer.transport import channel  # noqa: F401  # isort: skip
import grpc

from peer import Peer
from peer.protocol.identity import tls_name
from scripts.benchmarks.actors import orders
from scripts.benchmarks.actors.orders import DIMENSION, DIRECTIONS, HOST

QUESTION = os.urandom(4 * DIRECTIONS * DIMENSION)
ANSWER = os.urandom(4 * DIRECTIONS * DIRECTIONS)


def server(identity, port):
    echo = grpc.server(ThreadPoolExecutor(8))
    handler = grpc.unary_unary_rpc_method_handler(lambda _request, _context: ANSWER)
    echo.add_registered_method_handlers("Echo", {"Call": handler})
    certificate = identity.certificate_pem
    tls = grpc.ssl_server_credentials([(identity.tls_pem, certificate)], certificate, True)
    echo.add_secure_port(f"{HOST}:{port}", tls)
    echo.start()
    echo.wait_for_termination()


def client(identity, port):
    certificate = identity.certificate_pem
    tls = grpc.ssl_channel_credentials(certificate, identity.tls_pem, certificate)
    options = [("grpc.ssl_target_name_override", tls_name(identity.id))]
    orders.wait_for(port)
    with grpc.secure_channel(
        f"{HOST}:{port}", tls, [*options, ("grpc.enable_http_proxy", 0)]
    ) as to:
        call = partial(to.unary_unary("/Echo/Call"), QUESTION)
        for count, threads in orders.orders():
            orders.answer(orders.calls_a_second(call, count, threads))


if __name__ == "__main__":
    with Peer(sys.argv[2]) as peer:
        {"server": server, "client": client}[sys.argv[1]](peer.home.identity, int(sys.argv[3]))
