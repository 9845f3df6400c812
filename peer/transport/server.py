"""A gRPC server on which every call is mutually authenticated, signed and fresh."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NoReturn, Protocol

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from peer.base import clock, limits, process
from peer.base.errors import InputError, PeerError, ProtocolError
from peer.base.sqlite import Database
from peer.base.text import plain
from peer.protocol import envelope
from peer.protocol.cards import Card, Identity
from peer.protocol.envelope import STATUS_OF, Body, RefusalError, Verified
from peer.transport import channel
from peer.v1 import envelope_pb2 as pb

log = logging.getLogger("peer")
_MAX_DETAIL_CHARS = 300  # a refusal must fit in gRPC's trailers
_QUIET_SECONDS = 10
_WINDOW = limits.MAX_CLOCK_SKEW_SECONDS * limits.MICROS_PER_SECOND
_PRUNE_EVERY = 10 * limits.MICROS_PER_SECOND
_SEEN_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS seen (
    sender TEXT, request_id BLOB, sent_at INTEGER, body_digest BLOB,
    PRIMARY KEY (sender, request_id, sent_at)
) WITHOUT ROWID;
"""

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


@dataclass
class _Share:
    calls: int = 0
    streams: int = 0
    tokens: float = limits.MAX_CALLS_PER_SECOND
    refilled_at: float = field(default_factory=time.monotonic)
    turns: threading.Semaphore = field(
        default_factory=lambda: threading.Semaphore(limits.MAX_LARGE_REQUESTS)
    )


class Throttle:
    """Each caller's share of a server, so that one peer cannot starve the others."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._shares: defaultdict[str, _Share] = defaultdict(_Share)
        self._streams = 0

    @contextmanager
    def slot(self, caller: str, *, streams: bool) -> Iterator[None]:
        """One open call's part of its caller's share."""
        rate = limits.MAX_CALLS_PER_SECOND
        with self._lock:
            share = self._shares[caller]
            now = time.monotonic()
            share.tokens = min(rate, share.tokens + (now - share.refilled_at) * rate)
            share.refilled_at = now
            if share.calls >= limits.MAX_OPEN_CALLS:
                raise _busy(f"{limits.MAX_OPEN_CALLS} calls open")
            if streams and share.streams >= limits.MAX_OPEN_STREAMS:
                raise _busy(f"{limits.MAX_OPEN_STREAMS} streams open")
            if streams and self._streams >= limits.SERVER_STREAMS:
                raise RefusalError(
                    pb.REASON_BUSY, f"it serves {limits.SERVER_STREAMS} streams; retry later"
                )
            if share.tokens < 1:
                raise _busy(f"{rate} calls a second")
            share.tokens -= 1
            share.calls += 1
            share.streams += streams
            self._streams += streams
        try:
            yield
        finally:
            with self._lock:
                share.calls -= 1
                share.streams -= streams
                self._streams -= streams

    @contextmanager
    def reading(self, caller: str, requests: Iterator[bytes]) -> Iterator[bytes]:
        """A call needs a turn to read its request, and keeps it if that turns out to be large."""
        with ExitStack() as turn:
            turn.enter_context(self._shares[caller].turns)
            content = next(requests, b"")
            if len(content) <= limits.MAX_CHUNK_BYTES:
                turn.close()
            yield content


def _busy(limit: str) -> RefusalError:
    return RefusalError(pb.REASON_BUSY, f"a peer may have {limit}; slow down and retry")


class ReplayGuard(Database):
    """Remembers each request until it would be refused as stale anyway.

    It is on disk so that it outlives a restart and takes no memory. It is not synced: whatever a
    request changes is made idempotent by the ledger.
    """

    def __init__(self, path: Path) -> None:
        remedy = "delete it, as it holds only the ids of the last minutes' requests"
        super().__init__(path, "", str(path), remedy, _SEEN_SCHEMA)
        self._pruned_at = 0

    def admit(self, header: pb.Header, now: int) -> None:
        request = (header.sender, header.request_id)
        with self._guarded():
            earlier = self._db.execute(
                "SELECT body_digest FROM seen WHERE sender = ? AND request_id = ? LIMIT 1", request
            ).fetchone()
            if earlier and earlier[0] != header.body_digest:
                raise RefusalError(
                    pb.REASON_REQUEST_ID_REUSED, "this request id was used for another message"
                )
            added = self._db.execute(
                "INSERT OR IGNORE INTO seen VALUES (?, ?, ?, ?)",
                (*request, header.sent_at, header.body_digest),
            )
            if not added.rowcount:
                raise RefusalError(
                    pb.REASON_REPLAYED, "this message was already received; sign a retry anew"
                )
            if abs(now - self._pruned_at) > _PRUNE_EVERY:
                self._db.execute("DELETE FROM seen WHERE sent_at < ?", (now - _WINDOW,))
                self._pruned_at = now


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
        handlers = self._standard_services(list(services))
        for service, routes in services.items():
            handlers[service] = {route.method: self._handler(route) for route in routes}
        self._grpc.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(*each) for each in handlers.items()]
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

    def _standard_services(self, served: Sequence[str]) -> dict[str, dict[str, Any]]:
        """gRPC's health and reflection services, for tools such as grpcurl.

        They are unsigned, and tell nothing that is not public: that the daemon is up, and the
        protos. They are for trusted callers, and count towards each one's limits like other calls.
        """
        names = [*served, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflector = reflection.ReflectionServicer(names)

        def check(requests: Iterator[Any], context: grpc.ServicerContext) -> Any:
            with self._share(context):
                service = next(requests, health_pb2.HealthCheckRequest()).service
            if service and service not in served:
                context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
            return health_pb2.HealthCheckResponse(status=health_pb2.HealthCheckResponse.SERVING)

        def reflect(requests: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:
            with self._share(context):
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
        return {
            health.SERVICE_NAME: {"Check": checking},
            reflection.SERVICE_NAME: {"ServerReflectionInfo": reflecting},
        }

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
        self._refuse(context, caller.id if caller else "", signed, refusal)

    def _refuse(
        self, context: grpc.ServicerContext, caller: str, request: pb.Signed, refusal: pb.Refusal
    ) -> NoReturn:
        request_id, answered = _claimed_request_id(request), envelope.digest(request.header)
        evidence = envelope.sign(self._identity, caller, refusal, request_id, clock.now(), answered)
        named = channel.REASON_TRAILER, pb.Reason.Name(refusal.reason)
        signed = channel.REFUSAL_TRAILER, evidence.SerializeToString()
        context.set_trailing_metadata((named, signed))
        context.abort(grpc.StatusCode[STATUS_OF[refusal.reason]], refusal.detail)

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
