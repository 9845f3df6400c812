"""A link over gRPC. It is apart from the rest of a client, since gRPC takes a while to load."""

import re
import ssl
import threading
from collections.abc import Iterator
from contextlib import closing
from functools import cache
from http.client import HTTPException, HTTPSConnection
from typing import Any

import grpc
from cryptography import x509

from peer.base import clock
from peer.base.errors import PeerError, UnreachableError
from peer.base.text import plain
from peer.protocol.cards import Card, Identity, tls_name
from peer.protocol.envelope import Body, RefusalError, Verified
from peer.transport import channel, client
from peer.transport.client import DistrustedError, LateError, Link, RenewedError, UnservedError
from peer.v1 import envelope_pb2 as pb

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


class GrpcLink(Link):
    def __init__(
        self,
        identity: Identity,
        card: Card,
        timeout: float,
        service: str = client.SELLER_SERVICE,
        proxy: channel.Proxy | None = None,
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
        upload = client.seconds_for(len(content)) if len(content) > channel.ANNOUNCED_BYTES else 0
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
        replies: Any = rpc(request.SerializeToString())
        try:
            while (content := _next_within(timeout, replies)) is not None:
                yield self.verify_reply(content, reply, request)
        except grpc.RpcError as error:
            is_late = timeout is not None and replies.cancelled()
            raise self._late() if is_late else self.explain(error, request) from None
        finally:
            replies.cancel()

    def _late(self, coming: int = 0) -> LateError:
        return LateError(
            f"{self.card.name} at {self.card.address} did not answer in time; check that it is "
            "running, or raise `timeout`",
            coming,
        )

    def explain(self, error: grpc.RpcError, request: pb.Signed) -> PeerError:
        name, details = self.card.name, error.details() or ""
        trailers: dict[str, str | bytes] = dict(error.trailing_metadata() or ())  # type: ignore[arg-type]
        for early in channel.EARLY_REASONS:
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
        return self._unreachable(details)

    def _unreachable(self, details: str) -> UnreachableError:
        """Why no connection could be made, from gRPC's own words."""
        name, address, certificate = self.card.name, self.card.address, self.card.certificate
        since, until = certificate.not_valid_before_utc, certificate.not_valid_after_utc
        if not since <= clock.to_datetime(clock.now()) <= until:
            return UnreachableError(
                f"{name}'s certificate is for {since:%F} to {until:%F}, and this clock says "
                f"{clock.iso(clock.now())}; correct the clock, or have it run `peer renew`"
            )
        if "CERTIFICATE_VERIFY_FAILED" in details:
            return RenewedError(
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


def unverified_certificate(
    card: Card, timeout: float, proxy: channel.Proxy | None
) -> x509.Certificate:
    """The one that is shown at a card's address, by anyone. Nothing is sent under it."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        link = HTTPSConnection((proxy or card).address, timeout=timeout, context=context)
        with closing(link):
            if proxy:
                link.set_tunnel(card.address, headers=proxy.headers)
            link.connect()
            return x509.load_der_x509_certificate(link.sock.getpeercert(binary_form=True) or b"")
    except (OSError, ValueError, HTTPException):
        raise UnreachableError(f"no certificate can be had from {card.address}") from None


def _next_within(timeout: float | None, replies: Any) -> bytes | None:
    """A stream's next message, or None at its end. If none comes in time, the call is cancelled."""
    timer = threading.Timer(timeout or 0, replies.cancel)
    if timeout is not None:
        timer.daemon = True
        timer.start()
    try:
        return next(replies, None)
    finally:
        timer.cancel()
