"""How a peer reaches another. Tests and simulations bring a dialer of their own."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from peer.base.errors import UnreachableError
from peer.protocol.cards import Card
from peer.protocol.identity import Identity
from peer.transport import channel

if TYPE_CHECKING:
    from peer.transport.client import Link

SELLER_SERVICE = "peer.v1.SellerService"


class UnservedError(UnreachableError):
    """The peer is running, but has no such call: it is an earlier release, or another program."""


class DistrustedError(UnreachableError):
    """The peer is running, and turned this peer's certificate away."""


class Dialer(Protocol):
    def open(self, identity: Identity, card: Card, timeout: float, service: str) -> "Link":
        """A link to the peer on the card, which the caller closes. Opening it sends nothing."""


class GrpcDialer:
    def __init__(self, proxy: Callable[[], str] = str) -> None:
        """`proxy` gives the URL of the HTTP proxy to use now, or nothing."""
        self._proxy = proxy

    def open(self, identity: Identity, card: Card, timeout: float, service: str) -> "Link":
        from peer.transport.client import GrpcLink  # gRPC takes a while to load

        url = "" if card.id == identity.id else self._proxy()  # its own daemon is on this machine
        return GrpcLink(identity, card, timeout, service, channel.parse_proxy(url) if url else None)
