"""A gRPC server on which every call is mutually authenticated, signed and fresh."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, Protocol

from peer.wire import channel  # isort: skip
import grpc
from google.protobuf.message import Message

from peer import clock, limits
from peer.errors import InputError, ProtocolError
from peer.text import plain
from peer.v1 import envelope_pb2 as pb
from peer.wire import envelope
from peer.wire.cards import Card
from peer.wire.envelope import Body, Verified
from peer.wire.identity import Identity
from peer.wire.refusal import STATUS_OF, RefusalError
from peer.wire.replay import ReplayGuard

log = logging.getLogger("peer")
_MAX_DETAIL_CHARS = 500  # a refusal must fit in gRPC's trailers


class Callers(Protocol):
    def by_certificate(self) -> Mapping[bytes, Card]:
        """Who may call now, by exact PEM certificate. The same object until that changes."""


@dataclass(frozen=True)
class Call(Generic[Body]):
    """A request that has passed every check of the wire."""

    caller: Card
    request: Verified[Body]
    _identity: Identity

    @property
    def body(self) -> Body:
        return self.request.body

    def reply(self, body: Message) -> pb.Signed:
        return envelope.sign(
            self._identity,
            self.caller.id,
            body,
            self.request.header.request_id,
            clock.now(),
            envelope.digest(self.request.signed.header),
        )


@dataclass(frozen=True)
class Route:
    """One RPC. A streaming handler yields its replies."""

    method: str
    request: type[Message]
    handler: Callable[[Call[Any]], Any]
    streams: bool = False


class Server:
    def __init__(
        self,
        identity: Identity,
        callers: Callers,
        guard: ReplayGuard,
        services: Mapping[str, Sequence[Route]],
        listen: str,
    ) -> None:
        self._identity = identity
        self._callers = callers
        self._guard = guard
        self._pinned = callers.by_certificate()
        self._workers = ThreadPoolExecutor(limits.SERVER_THREADS)
        self._grpc = grpc.server(self._workers, options=channel.SERVER_OPTIONS)
        for service, routes in services.items():
            handlers = {route.method: self._handler(route) for route in routes}
            self._grpc.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(service, handlers)]
            )
        credentials = grpc.dynamic_ssl_server_credentials(
            self._tls(),
            self._tls_if_changed,  # type: ignore[arg-type]  # the stubs omit None for "unchanged"
            require_client_authentication=True,
        )
        try:
            self.port = self._grpc.add_secure_port(listen, credentials)
        except RuntimeError:
            raise InputError(
                f"cannot listen on {listen}: the port is in use, or the host is not this "
                "machine's; free the port, or set `listen` in peer.toml"
            ) from None
        self._grpc.start()

    def stop(self, grace_seconds: float) -> None:
        self._grpc.stop(grace_seconds).wait()
        self._workers.shutdown()

    def _tls(self) -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration(
            [(self._identity.tls_pem, self._identity.certificate_pem)], b"".join(self._pinned)
        )

    def _tls_if_changed(self) -> grpc.ServerCertificateConfiguration | None:
        """Called before each handshake, so that trusting a card needs no restart."""
        callers = self._callers.by_certificate()
        if callers is self._pinned:
            return None
        self._pinned = callers
        return self._tls()

    def _handler(self, route: Route) -> "grpc.RpcMethodHandler[bytes, bytes]":
        def unary(content: bytes, context: grpc.ServicerContext) -> bytes:
            with self._admitted(route, content, context) as call:
                reply: pb.Signed = route.handler(call)
                return reply.SerializeToString()

        def stream(content: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
            with self._admitted(route, content, context) as call:
                for reply in route.handler(call):
                    self._caller(context)  # a stream can outlive the trust that opened it
                    yield reply.SerializeToString()

        if route.streams:
            return grpc.unary_stream_rpc_method_handler(stream)
        return grpc.unary_unary_rpc_method_handler(unary)

    def _caller(self, context: grpc.ServicerContext) -> Card:
        shown: Any = context.auth_context().get("x509_pem_cert", [b""])
        caller = self._callers.by_certificate().get(shown[0])
        if caller is None:
            raise RefusalError(
                pb.REASON_UNTRUSTED, "your card is not trusted here; ask for `peer trust` of it"
            )
        return caller

    @contextmanager
    def _admitted(
        self, route: Route, content: bytes, context: grpc.ServicerContext
    ) -> Iterator[Call[Any]]:
        """Check a request, and turn whatever it or its handler raises into a signed refusal."""
        caller, signed = None, pb.Signed()
        try:
            signed = envelope.parse(pb.Signed, content)
            caller = self._caller(context)
            request = envelope.verify(signed, route.request, caller, self._identity.id)
            now = clock.now()
            envelope.check_fresh(request.header, now)
            self._guard.admit(request.header, now)
            yield Call(caller, request, self._identity)
            return
        except RefusalError as error:
            refusal = pb.Refusal(reason=error.reason, detail=str(error))
        except ProtocolError as error:
            refusal = pb.Refusal(reason=pb.REASON_MALFORMED, detail=str(error))
        except Exception:
            log.exception("%s failed", route.method)
            refusal = pb.Refusal(
                reason=pb.REASON_INTERNAL, detail="the peer failed; its log says why"
            )
        refusal.detail = plain(refusal.detail)[:_MAX_DETAIL_CHARS]
        reason = pb.Reason.Name(refusal.reason)
        log.info("refused %s from %s: %s", route.method, caller.name if caller else "?", reason)
        evidence = envelope.sign(
            self._identity,
            caller.id if caller else "",
            refusal,
            _claimed_request_id(signed),
            clock.now(),
            envelope.digest(signed.header),
        )
        context.set_trailing_metadata(
            (
                (channel.REASON_TRAILER, reason),
                (channel.REFUSAL_TRAILER, evidence.SerializeToString()),
            )
        )
        context.abort(grpc.StatusCode[STATUS_OF[refusal.reason]], refusal.detail)


def _claimed_request_id(unverified: pb.Signed) -> bytes:
    """The id to repeat in a refusal, or zeros where the request has none that can be read."""
    try:
        claimed = envelope.parse(pb.Header, unverified.header).request_id
    except RefusalError:
        claimed = b""
    return claimed[: envelope.REQUEST_ID_BYTES].ljust(envelope.REQUEST_ID_BYTES, b"\0")
