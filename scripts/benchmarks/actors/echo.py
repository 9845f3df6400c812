"""A bare gRPC call of a query's sizes, over mutual TLS: echo.py {server,client} HOME PORT [least]

With `least`, each end also does the arithmetic that no signed query can do without.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

from peer.transport import channel  # noqa: F401  # isort: skip
import grpc
import numpy as np

from peer import Peer
from peer.kinds.rows.stock import _PANEL
from peer.protocol.cards import is_signed, tls_name
from peer.protocol.envelope import digest
from scripts.benchmarks.actors import orders
from scripts.benchmarks.actors.orders import DIMENSION, DIRECTIONS, HOST

QUESTION = os.urandom(4 * DIRECTIONS * DIMENSION)
ANSWER = os.urandom(4 * DIRECTIONS * DIRECTIONS)


def sign_and_check(identity):
    signed = digest(QUESTION) + digest(ANSWER)
    assert is_signed(identity.public_key, signed, identity.sign(signed))


def server(identity, port, least):
    directions = np.ones((DIRECTIONS, DIMENSION), np.float32)
    panels = [np.ones((end, _PANEL), np.float32) for end in range(_PANEL, DIMENSION + 1, _PANEL)]

    def answer(_request, _context):
        if least:
            sign_and_check(identity)
            np.hstack([directions[:, : len(panel)] @ panel for panel in panels]) @ directions.T
        return ANSWER

    echo = grpc.server(ThreadPoolExecutor(8))
    handler = grpc.unary_unary_rpc_method_handler(answer)
    echo.add_registered_method_handlers("Echo", {"Call": handler})
    certificate = identity.certificate_pem
    tls = grpc.ssl_server_credentials([(identity.tls_pem, certificate)], certificate, True)
    echo.add_secure_port(f"{HOST}:{port}", tls)
    echo.start()
    echo.wait_for_termination()


def client(identity, port, least):
    certificate = identity.certificate_pem
    tls = grpc.ssl_channel_credentials(certificate, identity.tls_pem, certificate)
    options = [("grpc.ssl_target_name_override", tls_name(identity.id))]
    orders.wait_for(port)
    with grpc.secure_channel(
        f"{HOST}:{port}", tls, [*options, ("grpc.enable_http_proxy", 0)]
    ) as to:
        rpc = to.unary_unary("/Echo/Call")

        def call():
            if least:
                sign_and_check(identity)
            rpc(QUESTION)

        for count, threads in orders.orders():
            orders.answer(orders.calls_a_second(call, count, threads))


if __name__ == "__main__":
    with Peer(sys.argv[2]) as peer:
        end = {"server": server, "client": client}[sys.argv[1]]
        end(peer.home.identity, int(sys.argv[3]), "least" in sys.argv[4:])
