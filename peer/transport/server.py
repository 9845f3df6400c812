"""A gRPC server on which every call is mutually authenticated, signed and fresh."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Generic, Protocol

from peer.transport import channel  # isort: skip
import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from peer.base import clock, limits, process
from peer.base.errors import InputError, PeerError, ProtocolError
from peer.base.text import plain
from peer.protocol import envelope
from peer.protocol.cards import Card
from peer.protocol.envelope import Body, Verified
from peer.protocol.identity import Identity
from peer.protocol.refusal import STATUS_OF, RefusalError
from peer.transport.admission import ReplayGuard, Throttle
from peer.v1 import envelope_pb2 as pb

log = logging.getLogger("peer")
_MAX_DETAIL_CHARS = 300  # a refusal must fit in gRPC's trailers
_QUIET_SECONDS = 10

# Told of each call: its method, "OK" or the reason for refusing it, and the seconds that it took.
Observer = Callable[[str, str, float], None]


class Callers(Protocol):
    def by_certificate(self) -> Mapping[bytes, Card]:
        """Who may call now, by exact PEM certificate. The same object until that changes."""

    def is_guest(self, peer: str) -> bool:
        """Whether this caller is let in only for the routes that are open to guests."""


@dataclass(frozen=True)
class Call(Generic[Body]):
    """A request that has passed every check of the wire."""

    caller: Card
    request: Verified[Body]
    _identity: Identity
    is_active: Callable[[], bool]  # false once the caller has gone, or the server stops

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
    for_guests: bool = False


class Server:
    def __init__(
        self,
        identity: Callable[[], Identity],
        callers: Callers,
        guard: ReplayGuard,
        services: Mapping[str, Sequence[Route]],
        listen: str,
        observe: Observer | None = None,
    ) -> None:
        """`identity` gives the keys as they are now, so that a renewal needs no restart."""
        process.share_one_heap()
        self._observe = observe or (lambda _method, _outcome, _seconds: None)
        self._throttle = Throttle()
        self._logged: dict[tuple[str, ...], float] = {}
        self._credentials = identity
        self._identity = identity()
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
        _add_standard_services(self._grpc, list(services), self._share)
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
        """Called before each handshake, so that a new card or certificate needs no restart."""
        callers, identity = self._callers.by_certificate(), self._credentials()
        if callers is self._pinned and identity is self._identity:
            return None
        self._pinned, self._identity = callers, identity
        return self._tls()

    def _handler(self, route: Route) -> "grpc.RpcMethodHandler[bytes, bytes]":
        """Take each request as a stream, so that a caller is checked before its message is read.

        Otherwise calls that never send one would hold every thread, and be charged to nobody.
        """

        def unary(requests: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
            with self._admitted(route, requests, context) as call:
                reply: pb.Signed = route.handler(call)
                content = reply.SerializeToString()
                if len(content) > channel.ANNOUNCED_BYTES:
                    context.send_initial_metadata(((channel.SIZE_HEADER, str(len(content))),))
                return content

        def stream(requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
            with self._admitted(route, requests, context) as call:
                for reply in route.handler(call):
                    # A stream can outlive the trust that opened it.
                    self._trusted(call.caller.certificate_pem, route.for_guests)
                    yield reply.SerializeToString()

        if route.streams:
            return grpc.stream_stream_rpc_method_handler(stream)
        return grpc.stream_unary_rpc_method_handler(unary)

    def _caller(self, context: grpc.ServicerContext, for_guests: bool = False) -> Card:
        shown: Any = context.auth_context().get("x509_pem_cert", [b""])
        return self._trusted(shown[0], for_guests)

    def _trusted(self, certificate: bytes, for_guests: bool) -> Card:
        caller = self._callers.by_certificate().get(certificate)
        if caller is None or (not for_guests and self._callers.is_guest(caller.id)):
            raise RefusalError(
                pb.REASON_UNTRUSTED, "your card is not trusted here; ask for `peer trust` of it"
            )
        return caller

    @contextmanager
    def _share(self, context: grpc.ServicerContext) -> Iterator[None]:
        """Trust and limits alone, for the services that sign nothing."""
        try:
            with self._throttle.slot(self._caller(context).id, streams=False):
                yield
        except RefusalError as refusal:
            context.abort(grpc.StatusCode[STATUS_OF[refusal.reason]], str(refusal))

    @contextmanager
    def _admitted(
        self, route: Route, requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[Call[Any]]:
        """Check a request, and turn whatever it or its handler raises into a signed refusal."""
        caller, signed, started = None, pb.Signed(), time.perf_counter()
        try:
            caller = self._caller(context, route.for_guests)
            with (
                self._throttle.slot(caller.id, streams=route.streams),
                self._throttle.reading(caller.id, requests) as content,
            ):
                signed = envelope.parse(pb.Signed, content)
                # The call may have been opened long before its message.
                self._trusted(caller.certificate_pem, route.for_guests)
                request = envelope.verify(signed, route.request, caller, self._identity.id)
                now = clock.now()
                envelope.check_fresh(request.header, now)
                self._guard.admit(request.header, now)
                yield Call(caller, request, self._identity, context.is_active)
            self._observe(route.method, "OK", time.perf_counter() - started)
            return
        except grpc.RpcError:  # the caller hung up, or passed the limit on size
            raise
        except RefusalError as error:
            reason, detail = error.reason, str(error)
        except ProtocolError as error:
            reason, detail = pb.REASON_MALFORMED, str(error)
        except Exception as error:
            if self._is_news(route.method, type(error).__name__):
                expected = isinstance(error, PeerError)
                log.error("%s failed: %s", route.method, error, exc_info=not expected)
            reason, detail = pb.REASON_INTERNAL, "it failed, and its log says why; try again later"
        name = pb.Reason.Name(reason)
        self._observe(route.method, name, time.perf_counter() - started)
        who = caller.name if caller else "an untrusted peer"
        if self._is_news(route.method, who, name):
            log.info("refused %s from %s: %s", route.method, who, name)
        refusal = pb.Refusal(reason=reason, detail=plain(detail)[:_MAX_DETAIL_CHARS])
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
                (channel.REASON_TRAILER, name),
                (channel.REFUSAL_TRAILER, evidence.SerializeToString()),
            )
        )
        context.abort(grpc.StatusCode[STATUS_OF[reason]], refusal.detail)

    def _is_news(self, *event: str) -> bool:
        """Whether to log an event. A flood must not fill the disk with one repeated line."""
        now = time.monotonic()
        if now < self._logged.get(event, now):
            return False
        self._logged[event] = now + _QUIET_SECONDS
        return True


def _claimed_request_id(unverified: pb.Signed) -> bytes:
    """The id to repeat in a refusal, or zeros where the request has none that can be read."""
    try:
        claimed = envelope.parse(pb.Header, unverified.header).request_id
    except RefusalError:
        claimed = b""
    return claimed[: envelope.REQUEST_ID_BYTES].ljust(envelope.REQUEST_ID_BYTES, b"\0")


def _add_standard_services(
    server: grpc.Server,
    service_names: Sequence[str],
    admit: Callable[[grpc.ServicerContext], AbstractContextManager[None]],
) -> None:
    """gRPC's health and reflection services, for tools such as grpcurl.

    They are unsigned, and tell nothing that is not public: that the daemon is up, and the protos.
    They are for trusted callers, and count towards each one's limits like any other call.
    """
    reflector = reflection.ReflectionServicer(
        [*service_names, health.SERVICE_NAME, reflection.SERVICE_NAME]
    )

    def check(requests: Iterator[Any], context: grpc.ServicerContext) -> Any:
        with admit(context):
            service = next(requests, health_pb2.HealthCheckRequest()).service
        if service and service not in service_names:
            context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
        return health_pb2.HealthCheckResponse(status=health_pb2.HealthCheckResponse.SERVING)

    def reflect(requests: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:
        with admit(context):
            yield from reflector.ServerReflectionInfo(requests, context)

    checking = grpc.stream_unary_rpc_method_handler(
        check,
        health_pb2.HealthCheckRequest.FromString,
        health_pb2.HealthCheckResponse.SerializeToString,
    )
    reflecting = grpc.stream_stream_rpc_method_handler(
        reflect,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    server.add_generic_rpc_handlers(
        [
            grpc.method_handlers_generic_handler(health.SERVICE_NAME, {"Check": checking}),
            grpc.method_handlers_generic_handler(
                reflection.SERVICE_NAME, {"ServerReflectionInfo": reflecting}
            ),
        ]
    )
