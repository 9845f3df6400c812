"""Reaching a peer through an HTTP proxy, which carries the TLS connection and cannot read it."""

import base64
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from peer.base import text


@dataclass(frozen=True)
class Proxy:
    address: str
    login: str = field(repr=False)  # "user:password", or empty

    def options(self, target: str) -> list[tuple[str, str]]:
        """For a channel to the proxy's address.

        gRPC's own `grpc.http_proxy` would let $no_proxy overrule the setting.
        """
        options = [("grpc.http_connect_server", target)]
        if self.login:
            token = base64.b64encode(self.login.encode()).decode()
            options.append(("grpc.http_connect_headers", f"Proxy-Authorization:Basic {token}"))
        return options


def parse(url: str) -> Proxy:
    parts = urlsplit(url)
    login, _, address = parts.netloc.rpartition("@")
    if parts.scheme != "http" or not text.is_address(address) or parts.path not in ("", "/"):
        raise ValueError("a proxy is http://host:port, or http://user:password@host:port")
    return Proxy(address, unquote(login))
