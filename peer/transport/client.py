"""Calling one other peer: signed requests out, verified replies back, always with a deadline."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from typing import Generic

from peer.transport.dialer import SELLER_SERVICE, DistrustedError, UnservedError

from peer.transport import channel  # isort: skip
import grpc
from google.protobuf.message import Message

from peer.base import clock, limits
from peer.base.errors import PeerError, ProtocolError, UnreachableError
from peer.base.text import plain
from peer.protocol import envelope
from peer.protocol.cards import Card
from peer.protocol.envelope import Body, Verified
from peer.protocol.identity import Identity, tls_name
from peer.protocol.refusal import RefusalError
from peer.transport import pace
from peer.transport.channel import Proxy
from peer.v1 import envelope_pb2 as pb

_RETRY_PAUSES_SECONDS = (0.15, 0.3, 0.6)
_BUSY_PAUSE_SECONDS = 0.2
# Only these earn time by their size, or a seller could hold up every round by padding its answer.
_MAY_BE_LARGE = {"Catalog", "MeasurementResponse", "Commitment", "Marks", "Records", "News"}


@dataclass(frozen=True)
class Exchange(Generic[Body]):
    request: pb.Signed
    reply: Verified[Body]


class LateError(UnreachableError):
    def __init__(self, message: str, coming: int) -> None:
        super().__init__(message)
        self.coming = coming  # the size of a reply that was on its way, or 0


class Link(ABC):
    """A connection to the peer on a card, and to no one else who answers at its address.

    Calls raise UnreachableError, RefusalError for a signed refusal, or ProtocolError.
    """

    def __init__(self, identity: Identity, card: Card, timeout: float) -> None:
        self.card = card
        self.identity = identity
        self.timeout = timeout

    @abstractmethod
    def close(self) -> None: ...

    def sign(self, body: Message, request_id: bytes | None = None) -> pb.Signed:
        request_id = request_id or envelope.new_request_id()
        return envelope.sign(self.identity, self.card.id, body, request_id, clock.now())

    def call(self, method: str, body: Message, reply: type[Body]) -> Exchange[Body]:
        """Send a request. Retry under the same id if the connection fails or the peer is busy.

        A large reply that was still on its way is asked for again, with time for its size.
        """
        request_id = envelope.new_request_id()
        deadline = time.monotonic() + self.timeout
        pauses = iter(_RETRY_PAUSES_SECONDS)
        may_be_large = reply.DESCRIPTOR.name in _MAY_BE_LARGE
        while True:
            request = self.sign(body, request_id)
            try:
                answer = self.send(method, request, reply, deadline - time.monotonic())
                return Exchange(request, answer)
            except (UnreachableError, RefusalError) as error:
                if isinstance(error, UnservedError):
                    raise
                if may_be_large and isinstance(error, LateError) and error.coming:
                    longest = (limits.INTERVIEW_TIMEOUTS - 1) * self.timeout
                    wait = min(self.timeout + pace.seconds_for(error.coming), longest)
                    deadline, may_be_large = time.monotonic() + wait, False
                if isinstance(error, RefusalError):
                    pause = _BUSY_PAUSE_SECONDS if error.reason == pb.REASON_BUSY else None
                else:
                    pause = next(pauses, None)
                if pause is None or time.monotonic() + pause >= deadline:
                    raise
                time.sleep(pause)

    @abstractmethod
    def send(
        self, method: str, request: pb.Signed, reply: type[Body], timeout: float | None = None
    ) -> Verified[Body]:
        """Send these exact bytes, once."""

    @abstractmethod
    def stream(
        self, method: str, request: pb.Signed, reply: type[Body], timeout: float | None
    ) -> Iterator[Verified[Body]]:
        """Send these exact bytes, once. The timeout is for each reply."""

    def verify_reply(self, content: bytes, kind: type[Body], request: pb.Signed) -> Verified[Body]:
        """A reply needs no check of its time: it names the request, which is fresh."""
        try:
            signed = envelope.parse(pb.Signed, content)
            reply = envelope.verify(signed, kind, self.card, self.identity.id)
        except RefusalError as error:
            raise ProtocolError(f"{self.card.name} sent a bad reply: {error}") from None
        if reply.header.request_digest != envelope.digest(request.header):
            raise ProtocolError(f"{self.card.name} sent the reply to another request")
        return reply


class GrpcLink(Link):
    def __init__(
        self,
        identity: Identity,
        card: Card,
        timeout: float,
        service: str = SELLER_SERVICE,
        proxy: Proxy | None = None,
    ) -> None:
        super().__init__(identity, card, timeout)
        self._service, self._proxy = service, proxy
        credentials = grpc.ssl_channel_credentials(
            card.certificate_pem, identity.tls_pem, identity.certificate_pem
        )
        options = [*channel.CLIENT_OPTIONS, ("grpc.ssl_target_name_override", tls_name(card.id))]
        options += proxy.options(card.address) if proxy else []
        self._channel = grpc.secure_channel(
            f"dns:///{(proxy or card).address}", credentials, options
        )
        self._unary = cache(self._channel.unary_unary)

    def close(self) -> None:
        self._channel.close()

    def send(
        self, method: str, request: pb.Signed, reply: type[Body], timeout: float | None = None
    ) -> Verified[Body]:
        rpc: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._unary(f"/{self._service}/{method}")
        content = request.SerializeToString()
        upload = pace.seconds_for(len(content)) if len(content) > channel.ANNOUNCED_BYTES else 0
        try:
            content = rpc(content, timeout=(timeout or self.timeout) + upload)
        except grpc.RpcError as error:
            raise self.explain(error, request) from None
        return self.verify_reply(content, reply, request)

    def stream(
        self, method: str, request: pb.Signed, reply: type[Body], timeout: float | None
    ) -> Iterator[Verified[Body]]:
        rpc: grpc.UnaryStreamMultiCallable[bytes, bytes]
        rpc = self._channel.unary_stream(f"/{self._service}/{method}")
        replies = rpc(request.SerializeToString())
        with closing(pace.Watchdog(timeout, replies.cancel)) as watchdog:
            try:
                while True:
                    with watchdog.waiting():
                        content = next(replies, None)
                    if content is None:
                        return
                    yield self.verify_reply(content, reply, request)
            except grpc.RpcError as error:
                raise self._late() if watchdog.has_fired else self.explain(error, request) from None
            finally:
                replies.cancel()

    def _late(self, coming: int = 0) -> "LateError":
        return LateError(
            f"{self.card.name} at {self.card.address} did not answer in time; check that it is "
            "running, or raise `timeout`",
            coming,
        )

    def explain(self, error: grpc.RpcError, request: pb.Signed) -> PeerError:
        name, address = self.card.name, self.card.address
        trailers: dict[str, str | bytes] = dict(error.trailing_metadata() or ())  # type: ignore[arg-type]
        details = error.details() or ""
        # These come before the request is read, so their signature cannot name it.
        for early in (pb.REASON_UNTRUSTED, pb.REASON_BUSY):
            if trailers.get(channel.REASON_TRAILER) == pb.Reason.Name(early):
                return RefusalError(early, f"{name} refused: {plain(details)}")
        if isinstance(evidence := trailers.get(channel.REFUSAL_TRAILER), bytes):
            refusal = self.verify_reply(evidence, pb.Refusal, request)
            detail = f"{name} refused: {plain(refusal.body.detail)}"
            return RefusalError(refusal.body.reason, detail, (request, refusal.signed))
        if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            headers = dict(error.initial_metadata() or ())  # type: ignore[attr-defined]
            size = headers.get(channel.SIZE_HEADER, "")[:9]
            return self._late(int(size) if size.isdecimal() else 0)
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            return UnservedError(f"{name} does not serve this call; have it upgrade peermarket")
        if error.code() != grpc.StatusCode.UNAVAILABLE:
            return UnreachableError(f"{name} failed with {error.code().name}: {plain(details)}")
        since, until = (
            self.card.certificate.not_valid_before_utc,
            self.card.certificate.not_valid_after_utc,
        )
        if not since <= clock.to_datetime(clock.now()) <= until:
            return UnreachableError(
                f"{name}'s certificate is for {since:%F} to {until:%F}, and this clock says "
                f"{clock.iso(clock.now())}; correct the clock, or have it run `peer renew`"
            )
        if "CERTIFICATE_VERIFY_FAILED" in details:
            return UnreachableError(
                f"the peer at {address} does not hold the certificate on {name}'s card; "
                "ask for its current card"
            )
        if self._proxy and (answer := re.search(r"proxy returned response code (\d+)", details)):
            return UnreachableError(
                f"the proxy at {self._proxy.address} answered {answer[1]} when asked for {name} at "
                f"{address}; check `proxy`, that the proxy allows this port, and that {name} runs"
            )
        was_hung_up = "failed to connect" in details and any(hint in details for hint in _HUNG_UP)
        if was_hung_up and "Handshake" in details and "ALERT" not in details:
            return UnreachableError(
                f"{name} is not reachable at {address}: a tunnel or proxy took the connection, but "
                "no peer answered behind it; check that `peer serve` is running there"
            )
        if was_hung_up:
            return DistrustedError(
                f"{name} at {address} hung up on your certificate, so it does not trust you; "
                "have it run `peer trust` on your current card, or ask your roster's signer"
            )
        if self._proxy:
            return UnreachableError(
                f"{name} is not reachable at {address} through the proxy at {self._proxy.address}; "
                "check `proxy`, and that `peer serve` is running there"
            )
        return UnreachableError(
            f"{name} is not reachable at {address}; check that `peer serve` is running there"
        )


# TLS turns an untrusted caller away before any call, so only the socket's fate can tell. A peer
# does so after it has shown its own certificate, and a tunnel that leads nowhere before.
_HUNG_UP = (
    "Socket closed",
    "Connection reset",
    "Broken pipe",
    "End of TCP stream",
    "Unwrap failed",
    "ALERT",
)
