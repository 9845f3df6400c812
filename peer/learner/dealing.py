"""The learner's steps in one deal. Each is in the ledger before it is sent, and can be repeated."""

import os
import time

from peer.base import limits
from peer.base.errors import ProtocolError, UnreachableError
from peer.home.deals import Deal, Deals
from peer.learner.evidence import Evidence
from peer.privacy.moments import value_count
from peer.protocol import envelope
from peer.protocol.refusal import RefusalError
from peer.protocol.states import STATE_OF_OUTCOME, State
from peer.transport.client import Link
from peer.v1 import envelope_pb2 as wire
from peer.v1 import market_pb2 as pb

_FRUITLESS_FETCHES = 2
_REFETCH_PAUSE_SECONDS = 0.3


def _data_bytes(listing: pb.Listing) -> int:
    """How much data a delivery of the whole listing holds."""
    if listing.HasField("row_listing"):
        rows = listing.row_listing
        size = 4 * value_count(rows.dimension, max(len(rows.classes), 1))
    else:
        size = listing.rows * (8 + len(listing.column_listing.names))
    return min(size, limits.MAX_DELIVERY_BYTES)


class Dealer:
    def __init__(self, deals: Deals, link: Link) -> None:
        self._deals = deals
        self._link = link

    def propose(self, contract: pb.Contract, purchase: str) -> Deal:
        """Sign a contract. `purchase` is empty for a deal that is part of none."""
        contract.nonce = os.urandom(limits.MAX_NONCE_BYTES)
        evidence = pb.Receipt(contract=self._link.sign(contract))
        return self._deals.open("learner", self._link.card.id, evidence, purchase=purchase)

    def agree(self, deal: Deal) -> Deal:
        if deal.state is not State.PROPOSED:
            return deal
        reply = self._link.call("Agree", deal.contract, pb.Acceptance).reply
        if reply.body.deal != deal.id:
            raise ProtocolError("it accepted another contract than the one sent")
        return self._deals.move(deal, State.AGREED, pb.Receipt(acceptance=reply.signed))

    def fetch(self, deal: Deal, evidence: Evidence, listing: pb.Listing) -> list[pb.Chunk]:
        """The whole delivery, from disk if it is there. It is on disk when this returns."""
        name = f"delivered-{deal.id[:32]}"
        if stored := evidence.load(name):
            is_chunk = pb.Chunk.DESCRIPTOR.full_name
            chunks = [m for m in stored if wire.Header.FromString(m.header).type == is_chunk]
            return [pb.Chunk.FromString(signed.body) for signed in chunks]
        messages: list[wire.Signed] = []
        try:
            received = self._download(deal, _data_bytes(listing), messages)
        except ProtocolError:
            evidence.save(f"broken-{deal.id[:32]}", self._link.card, messages)
            raise
        evidence.save(name, self._link.card, messages)
        return received

    def _download(self, deal: Deal, data_bytes: int, messages: list[wire.Signed]) -> list[pb.Chunk]:
        """Take up a cut stream where it stopped, for as long as data comes at a usable rate."""
        chunks: list[pb.Chunk] = []
        size, fruitless, started = 0, 0, time.monotonic()
        while True:
            request = self._link.sign(pb.DeliveryRequest(deal=deal.id, first_chunk=len(chunks)))
            messages.append(request)
            had = len(chunks)
            try:
                for reply in self._link.stream("Deliver", request, pb.Chunk, self._link.timeout):
                    messages.append(reply.signed)
                    size += reply.signed.ByteSize()
                    if (reply.body.deal, reply.body.index) != (deal.id, len(chunks)):
                        raise ProtocolError("it sent a chunk out of order, or of another deal")
                    chunks.append(reply.body)
                    room = data_bytes + len(chunks) * limits.CHUNK_OVERHEAD_BYTES
                    if size > room or len(chunks) > limits.MAX_CHUNKS:
                        raise ProtocolError("its delivery is larger than its listing")
                    if reply.body.last:
                        return chunks
                raise ProtocolError("its delivery ended before the last chunk")
            except RefusalError as refusal:
                if refusal.reason != wire.REASON_BUSY or self._is_late(started, size, data_bytes):
                    raise
            except UnreachableError:
                fruitless = fruitless + 1 if len(chunks) == had else 0
                if fruitless > _FRUITLESS_FETCHES or self._is_late(started, size, data_bytes):
                    raise
            time.sleep(_REFETCH_PAUSE_SECONDS)

    def _is_late(self, started: float, size: int, data_bytes: int) -> bool:
        """Padding earns no time, so the listing's size bounds the wait."""
        earned = min(size, data_bytes) / limits.SLOWEST_DELIVERY_BYTES_PER_SECOND
        return time.monotonic() - started > self._link.timeout + earned

    def owe(self, deal: Deal, settlement: pb.Settlement) -> Deal:
        """Record what is owed. From here on the amount cannot change, so it is never paid twice."""
        settlement.deal = deal.id
        evidence = pb.Receipt(settlement=self._link.sign(settlement))
        return self._deals.move(deal, STATE_OF_OUTCOME[settlement.outcome], evidence)

    def close(self, deal: Deal) -> Deal:
        """Have the recorded settlement countersigned."""
        return self._deals.countersign(deal, self._countersigned(deal.settlement))

    def lapse(self, deal: Deal) -> Deal:
        """Call the deal off. It stays as it is if the seller says that it has delivered."""
        try:
            evidence = self._countersigned(pb.Settlement(deal=deal.id, outcome=pb.OUTCOME_LAPSED))
        except RefusalError as refusal:
            if refusal.reason == wire.REASON_WRONG_STATE:
                return deal
            if refusal.reason != wire.REASON_UNKNOWN_DEAL:
                raise
            evidence = pb.Receipt()
        return self._deals.move(deal, State.LAPSED, evidence)

    def _countersigned(self, settlement: pb.Settlement) -> pb.Receipt:
        exchange = self._link.call("Settle", settlement, pb.Countersignature)
        if exchange.reply.body.settlement_digest != envelope.digest(exchange.request.body):
            raise ProtocolError("it countersigned another settlement than the one sent")
        return pb.Receipt(settlement=exchange.request, countersignature=exchange.reply.signed)
