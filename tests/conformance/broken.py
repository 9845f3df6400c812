"""Sellers that are broken on purpose: an honest daemon behind a relay with one fault.

The relay holds both parties' keys, so each broken answer is still truly signed by the seller.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import grpc
import numpy as np

from peer.base import clock
from peer.conformance.probe import CALLS
from peer.protocol import cards, envelope
from peer.protocol.envelope import STATUS_OF, RefusalError
from peer.transport import channel
from peer.transport.client import SELLER_SERVICE
from peer.v1 import envelope_pb2 as wire
from peer.v1 import market_pb2 as pb


@dataclass
class Answer:
    """The honest daemon's answer to one call, for a fault to change."""

    method: str
    request: wire.Signed
    bodies: list = field(default_factory=list)
    reason: int = 0
    status: str = ""
    names_request: bool = True
    repeated: bool = False  # this body was answered before

    @property
    def asked(self):
        return CALLS[self.method][0].FromString(self.request.body)

    def refuse(self, reason):
        self.bodies, self.reason = [], wire.Reason.Value(f"REASON_{reason}")


@contextmanager
def relay(seller, learner, fault, *, any_certificate=False, receives=2**24, calls=CALLS):
    """Yield the card of a seller that answers as `seller` does, but for `fault`."""
    identity, seen = seller.home.identity, set()

    def ask(method, request):
        answer = Answer(method, request, repeated=(method, request.body) in seen)
        try:
            replies = link.stream(method, request, CALLS[method][1], 20)
            answer.bodies = [reply.body for reply in replies]
            seen.add((method, request.body))
        except RefusalError as refusal:
            answer.reason = refusal.reason
        return answer

    def serve(method):
        def handle(request, context):
            answer = ask(method, request)
            fault(answer)
            try:
                request_id = envelope.parse(wire.Header, request.header).request_id
            except RefusalError:
                request_id = b""
            named = envelope.digest(request.header if answer.names_request else b"")

            def signed(body):
                return envelope.sign(
                    identity, link.identity.id, body, request_id.ljust(16), clock.now(), named
                ).SerializeToString()

            if answer.reason:
                refusal = signed(wire.Refusal(reason=answer.reason))
                name = wire.Reason.Name(answer.reason)
                context.set_trailing_metadata(
                    ((channel.REASON_TRAILER, name), (channel.REFUSAL_TRAILER, refusal))
                )
                context.abort(grpc.StatusCode[answer.status or STATUS_OF[answer.reason]], name)
            yield from map(signed, answer.bodies)

        return grpc.unary_stream_rpc_method_handler(handle, wire.Signed.FromString)

    handlers = grpc.method_handlers_generic_handler(SELLER_SERVICE, {m: serve(m) for m in calls})
    options = [("grpc.max_receive_message_length", receives)]
    with (
        closing(learner.home.dial(seller.card(), 20)) as link,
        ThreadPoolExecutor(2) as threads,
    ):
        server = grpc.server(threads, [handlers], options=options)
        tls = grpc.ssl_server_credentials(
            [(identity.tls_pem, identity.certificate_pem)],
            link.identity.certificate_pem,
            require_client_auth=not any_certificate,
        )
        port = server.add_secure_port("127.0.0.1:0", tls)
        server.start()
        try:
            yield cards.issue(identity, seller.card().name, f"127.0.0.1:{port}", clock.now())
        finally:
            server.stop(None).wait()


def never(reason, method=None, when=None):
    """It answers what it should refuse for this reason."""

    def fault(answer):
        refused = answer.reason == wire.Reason.Value(f"REASON_{reason}")
        if refused and method in (None, answer.method) and (not when or when(answer.asked)):
            answer.reason, answer.bodies = 0, [CALLS[answer.method][1]()]

    return fault


def refuses(reason, when):
    """It refuses what it should answer."""

    def fault(answer):
        if not answer.reason and when(answer):
            answer.refuse(reason)

    return fault


def edits(method, edit, *, repeated=False):
    """It changes each reply of one call, or only those to a repeated request."""

    def fault(answer):
        if answer.method == method and (answer.repeated or not repeated):
            for body in answer.bodies:
                edit(body)

    return fault


def sets(**values):
    """It makes every answer with another `status`, or one that does not name its request."""
    return lambda answer: vars(answer).update(values)


def unseals(edit):
    """It edits the data of every block, in deliveries alone."""

    def change(chunk):
        if chunk.block:
            data = pb.Chunk.FromString(chunk.block)
            edit(data)
            chunk.block = data.SerializeToString()

    return edits("Deliver", change)


def flip_codes(cells):
    cells.codes.data = (np.frombuffer(cells.codes.data, np.uint8) ^ 1).tobytes()


def shift_times(cells):
    cells.times.data = (np.frombuffer(cells.times.data, "<i8") + 3_600_000_000).tobytes()


def add_noise(array, seed=None, size=0.01):
    values = np.frombuffer(array.data, "<f4")
    noise = np.random.default_rng(seed).normal(0, size, len(values))
    array.data = (values + noise).astype("<f4").tobytes()
