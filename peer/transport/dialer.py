"""How a peer reaches another. Tests and simulations bring a dialer of their own."""

from typing import TYPE_CHECKING, Protocol

from peer.protocol.cards import Card
from peer.protocol.identity import Identity

if TYPE_CHECKING:
    from peer.transport.client import Link

SELLER_SERVICE = "peer.v1.SellerService"


class Dialer(Protocol):
    def open(self, identity: Identity, card: Card, timeout: float, service: str) -> "Link":
        """A link to the peer on the card, which the caller closes. Opening it sends nothing."""


class GrpcDialer:
    def open(self, identity: Identity, card: Card, timeout: float, service: str) -> "Link":
        from peer.transport.client import GrpcLink  # gRPC takes a while to load

        return GrpcLink(identity, card, timeout, service)
