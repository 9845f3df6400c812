"""The gRPC settings of both ends, in one place so that they cannot disagree, and any proxy."""

import base64
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from peer.base import limits, text
from peer.v1 import envelope_pb2 as pb

# These refusals may come before the request is read, so their signature cannot name it.
EARLY_REASONS = (pb.REASON_UNTRUSTED, pb.REASON_BUSY)
REASON_TRAILER = "peer-reason"
REFUSAL_TRAILER = "peer-refusal-bin"
# A reply over this size is announced in a header, so that a caller on a slow link can wait for it.
SIZE_HEADER, ANNOUNCED_BYTES = "peer-reply-bytes", 32 * 2**10

_KEEPALIVE_MS = limits.KEEPALIVE_SECONDS * 1_000
_PING_TIMEOUT_MS = limits.KEEPALIVE_TIMEOUT_SECONDS * 1_000
_READ_AHEAD_BYTES = 256 * 2**10
# A server's ping queues behind the reply that it is sending, which may take this long to arrive.
_QUEUED_MS = 1_000 * (limits.MAX_CHUNK_BYTES + _READ_AHEAD_BYTES) // 50_000
_BOTH = (
    ("grpc.max_receive_message_length", limits.MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", limits.MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", _KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", _PING_TIMEOUT_MS),
    # Its pings would wait behind a slow link's data, and time out. On a server it would also have
    # gRPC buffer whole requests that nobody has asked for.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.max_pings_without_data", 0),
)
# Room for a check query, 64 × 512 float32, to arrive in one frame with no wait for a larger window.
_UNASKED_BYTES = 144 * 2**10
SERVER_OPTIONS = (
    *_BOTH,
    ("grpc.so_reuseport", 0),  # or a second daemon would silently share the port
    ("grpc.max_concurrent_streams", 2 * limits.MAX_OPEN_CALLS),
    ("grpc.http2.ping_timeout_ms", _PING_TIMEOUT_MS + _QUEUED_MS),
    ("grpc.http2.lookahead_bytes", _UNASKED_BYTES),
    ("grpc.http2.max_frame_size", _UNASKED_BYTES),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", _KEEPALIVE_MS // 2),
)
CLIENT_OPTIONS = (
    *_BOTH,
    ("grpc.http2.ping_timeout_ms", _PING_TIMEOUT_MS),  # gRPC waits for this, not the keepalive's
    ("grpc.http2.lookahead_bytes", _READ_AHEAD_BYTES),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),  # the same bytes sent twice would be refused as a replay
    ("grpc.service_config_disable_resolution", 1),
)


@dataclass(frozen=True)
class Proxy:
    """An HTTP proxy, which carries the TLS connection and cannot read it."""

    address: str
    login: str = field(repr=False)  # "user:password", or empty

    def options(self, target: str) -> list[tuple[str, str]]:
        """For a channel to the proxy's address.

        gRPC's own `grpc.http_proxy` would let $no_proxy overrule the setting.
        """
        login = [("grpc.http_connect_headers", ":".join(each)) for each in self.headers.items()]
        return [("grpc.http_connect_server", target), *login]

    @property
    def headers(self) -> dict[str, str]:
        token = base64.b64encode(self.login.encode()).decode()
        return {"Proxy-Authorization": f"Basic {token}"} if self.login else {}


def parse_proxy(url: str) -> Proxy | None:
    if not url:
        return None
    parts = urlsplit(url)
    login, _, address = parts.netloc.rpartition("@")
    if parts.scheme != "http" or not text.is_address(address) or parts.path not in ("", "/"):
        raise ValueError("a proxy is http://host:port, or http://user:password@host:port")
    return Proxy(address, unquote(login))
