"""A learner's holdings: what its settled deals gave it, as the ledger keeps them."""

import io
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from google.protobuf import proto

from peer.home.events import Received
from peer.home.ledger import Ledger
from peer.protocol.scopes import EVERYTHING, Spans
from peer.v1 import market_pb2 as pb

_CONTENT = "delivery"


@dataclass(frozen=True)
class Delivery:
    """What one deal brought. The listing is as it was then, and says how to decode it."""

    listing: pb.Listing
    epsilon: float
    chunks: Sequence[pb.Chunk]
    spans: Spans = EVERYTHING  # that were asked for; for checking it, and not stored


@dataclass(frozen=True)
class Holding:
    """All that is held of one listing, oldest first. Its records may be at different rungs."""

    seller: str  # its id
    deliveries: Sequence[Delivery]
    deals: Sequence[str] = ()  # the id of each delivery's

    @property
    def listing(self) -> pb.Listing:
        return self.deliveries[-1].listing

    @cached_property
    def epsilon(self) -> float:
        """The highest at which any record is held."""
        return max(delivery.epsilon for delivery in self.deliveries)

    def __add__(self, later: "Holding") -> "Holding":
        deliveries = [*self.deliveries, *later.deliveries]
        return Holding(self.seller, deliveries, [*self.deals, *later.deals])

    def without(self, deals: Collection[str]) -> "Holding":
        kept = [at for at, deal in enumerate(self.deals) if deal not in deals]
        deliveries = [self.deliveries[at] for at in kept]
        return Holding(self.seller, deliveries, [self.deals[at] for at in kept])


# What open live contracts have brought so far, by seller's id and listing. It is not yet held.
Unsettled = dict[tuple[str, str], Holding]


def packed(delivery: Delivery) -> bytes:
    content = io.BytesIO()
    proto.serialize_length_prefixed(delivery.listing, content)
    for chunk in delivery.chunks:
        proto.serialize_length_prefixed(chunk, content)
    return content.getvalue()


def unpacked(content: bytes, epsilon: float) -> Delivery:
    stream = io.BytesIO(content)
    listing = proto.parse_length_prefixed(pb.Listing, stream) or pb.Listing()
    chunks = list(iter(lambda: proto.parse_length_prefixed(pb.Chunk, stream), None))
    return Delivery(listing, epsilon, chunks)


class Holdings:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def add(self, seller: str, deal: str, delivery: Delivery) -> None:
        event = Received(delivery.listing.name, delivery.epsilon)
        event.record(self._ledger, seller, deal, attachments={_CONTENT: packed(delivery)})

    def content(self, deal: str) -> bytes:
        """A held deal's delivery, packed."""
        return self._ledger.attachment(Received.read(self._ledger, subject=deal)[0].entry, _CONTENT)

    def deals(self) -> set[str]:
        """The ids of the deals whose data is here."""
        return {event.entry.subject for event in Received.read(self._ledger)}

    def listed(self, after: int = 0, without: Collection[str] = ()) -> list[tuple[str, str]]:
        """The seller and name of each listing with data from after a ledger entry, oldest first."""
        events = Received.read(self._ledger, after=after)
        events = [event for event in events if event.entry.subject not in without]
        return list(dict.fromkeys((event.entry.peer, event.listing) for event in events))

    def of(self, seller: str, listing: str) -> Holding | None:
        events = [e for e in Received.read(self._ledger, peer=seller) if e.listing == listing]
        deals = [event.entry.subject for event in events]
        return Holding(seller, list(map(self._delivery, events)), deals) if events else None

    def _delivery(self, event: Received) -> Delivery:
        return unpacked(self._ledger.attachment(event.entry, _CONTENT), event.epsilon)
