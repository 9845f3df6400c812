"""The learner's calls in one deal. Each is in the ledger before it is sent, and can be repeated."""

import time
from collections.abc import Callable, Sequence

from peer.base import limits
from peer.base.errors import ProtocolError, UnreachableError
from peer.base.types import union
from peer.home.deals import Deal, Deals
from peer.home.events import Countersigned
from peer.home.holdings import Delivery
from peer.kinds.base import Kind
from peer.learner.evidence import Evidence, chunks_in
from peer.protocol import envelope
from peer.protocol.commitments import Committed, Rung
from peer.protocol.refusal import RefusalError
from peer.protocol.scopes import Scope
from peer.protocol.states import State
from peer.transport.client import Download, Link
from peer.v1 import envelope_pb2 as wire
from peer.v1 import market_pb2 as pb

_REFETCH_PAUSE_SECONDS = 0.3


class ProvenError(ProtocolError):
    """A fault in a delivery that the seller's own signed messages show to anyone."""

    def __init__(self, fault: str, proof: Sequence[wire.Signed]) -> None:
        super().__init__(fault)
        self.proof = proof


class Dealer:
    def __init__(self, deals: Deals, link: Link) -> None:
        self._deals = deals
        self._link = link

    def agree(self, deal: Deal) -> Deal:
        if deal.state is not State.PROPOSED:
            return deal
        reply = self._link.call("Agree", deal.contract, pb.Acceptance).reply
        if reply.body.deal != deal.id:
            raise ProtocolError("it accepted another contract than the one sent")
        return self._deals.move(deal, State.AGREED, pb.Receipt(acceptance=reply.signed))

    def fetch(
        self,
        deal: Deal,
        evidence: Evidence,
        kind: Kind,
        listing: pb.Listing,
        sample: Deal | None = None,
    ) -> Delivery:
        """The whole delivery, from disk if it is there. It is on disk when this returns.

        `sample` is the deal that came before a firm one.
        """
        offer, chunks = deal.contract.offer, list[pb.Chunk]()
        opened = _opener(deal, evidence, kind, sample)
        if deal.contract.HasField("commission"):
            listing = Committed(deal.contract).commitment.listing
        if stored := evidence.delivered(deal.id):
            chunks += map(opened, chunks_in(stored))
        else:
            messages: list[wire.Signed] = []
            size = min(kind.delivery_bytes(listing, offer.rows), limits.MAX_DELIVERY_BYTES)
            try:
                self._download(deal, size, messages, lambda signed: chunks.append(opened(signed)))
            except ProtocolError:
                evidence.save(f"broken-{deal.id[:32]}", self._link.card, messages)
                raise
            evidence.save(f"delivered-{deal.id[:32]}", self._link.card, messages)
        return Delivery(listing, offer.epsilon, chunks, Scope.of(offer).spans)

    def _download(
        self,
        deal: Deal,
        data_bytes: int,
        messages: list[wire.Signed],
        take: Callable[[wire.Signed], None],
    ) -> None:
        """Take up a cut stream where it stopped, for as long as data comes at a usable rate."""
        count, size, download = 0, 0, Download(self._link.timeout, data_bytes)
        while True:
            request = self._link.sign(pb.DeliveryRequest(deal=deal.id, first_chunk=count))
            messages.append(request)
            try:
                for reply in self._link.stream("Deliver", request, pb.Chunk, download.patience):
                    messages.append(reply.signed)
                    size += reply.signed.ByteSize()
                    if (reply.body.deal, reply.body.index) != (deal.id, count):
                        raise ProtocolError("it sent a chunk out of order, or of another deal")
                    take(reply.signed)
                    count += 1
                    room = data_bytes + count * limits.CHUNK_OVERHEAD_BYTES
                    if size > room or count > limits.MAX_CHUNKS:
                        raise ProtocolError("its delivery is larger than its listing")
                    if reply.body.last:
                        return
                    download.advance(reply.signed.ByteSize())
                    if download.is_late:
                        break
                else:
                    raise ProtocolError("its delivery ended before the last chunk")
            except RefusalError as refusal:
                if refusal.reason != wire.REASON_BUSY or download.is_late:
                    raise
            except UnreachableError:
                if not download.is_worth_resuming():
                    raise
            else:
                raise UnreachableError("it delivers too slowly; raise `timeout`")
            time.sleep(_REFETCH_PAUSE_SECONDS)

    def close(self, deal: Deal) -> Deal:
        """Have the recorded settlement countersigned, if there is one that is not yet."""
        if deal.is_closed or not deal.evidence.HasField("settlement"):
            return deal
        return self._deals.note(deal, Countersigned(), self._countersigned(deal.settlement))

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


def whole_delivery(kind: Kind, delivery: Delivery, deal: Deal) -> Delivery:
    (keys, each), rows = kind.keys(delivery), deal.contract.offer.rows
    if (
        not len(keys) * each == len(union(keys)) * each == rows
        or not delivery.spans.hold(keys).all()
    ):
        raise ProtocolError(
            f"the delivery does not hold each of the contract's {rows:,} records once"
        )
    return delivery


def _opener(
    deal: Deal, evidence: Evidence, kind: Kind, sample: Deal | None
) -> Callable[[wire.Signed], pb.Chunk]:
    """What turns a signed chunk into its data, by the same checks as a third party's."""
    if not deal.contract.HasField("commitment"):
        return lambda signed: pb.Chunk.FromString(signed.body)
    try:
        committed = Committed(deal.contract)
    except ProtocolError as error:  # only a commission's is not checked before it is signed
        raise ProvenError(str(error), [deal.evidence.acceptance]) from None
    is_lower = sample and sample.contract.offer.epsilon < committed.epsilon
    lower = chunks_in(evidence.delivered(sample.id)) if sample and is_lower else []

    def opened(signed: wire.Signed) -> pb.Chunk:
        chunk, proof = pb.Chunk.FromString(signed.body), [signed]
        try:
            data = committed.opened(chunk, kind)
            if sample and chunk.index < len(lower):
                proof += [sample.evidence.contract, lower[chunk.index]]
                earlier = Rung(sample.contract.offer.epsilon, pb.Chunk.FromString(proof[-1].body))
                committed.check_against(chunk, earlier, kind)
        except ProtocolError as error:
            # A chunk that is too large to quote breaks the protocol, but proves nothing.
            if sum(message.ByteSize() for message in proof) > limits.MAX_QUOTED_BYTES:
                raise
            raise ProvenError(str(error), proof) from None
        return data

    return opened
