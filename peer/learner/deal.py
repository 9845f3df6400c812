"""The learner's calls to one seller, and the signed messages that it keeps of them.

The messages prove a lie, and let a broken purchase be taken up. Each call in a deal is in the
ledger before it is sent, and can be repeated.
"""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from google.protobuf.message import Message

from peer.base import limits
from peer.base.errors import ProtocolError, StorageError, UnreachableError, VerificationError
from peer.base.files import write_private, writing
from peer.base.types import union
from peer.home.deals import Deal, Deals
from peer.home.events import Countersigned
from peer.home.holdings import Delivery
from peer.home.home import Home
from peer.kinds.base import Kind
from peer.protocol import envelope, offers, receipts
from peer.protocol.cards import Card
from peer.protocol.commitments import Committed, Rung
from peer.protocol.envelope import Body, RefusalError
from peer.protocol.scopes import Scope
from peer.protocol.states import State
from peer.transport.client import Download, Link
from peer.v1 import envelope_pb2 as wire
from peer.v1 import market_pb2 as pb

_REFETCH_PAUSE_SECONDS = 0.3


class Evidence:
    """The transcripts of one survey or purchase."""

    def __init__(self, home: Home, folder: Path) -> None:
        self._own_card = home.card()
        self._folder = folder

    def save(self, name: str, seller: Card, messages: Sequence[wire.Signed]) -> Path:
        transcript = pb.Transcript(
            learner=self._own_card.signed, seller=seller.signed, messages=messages
        )
        write_private(self._path(name), transcript.SerializeToString())
        return self._path(name)

    def measured(self, seller: str) -> list[wire.Signed]:
        return self._load(f"measured-{seller}")

    def delivered(self, deal: str) -> list[wire.Signed]:
        return self._load(f"delivered-{deal[:32]}")

    def discard_delivered(self, deal: str) -> None:
        """For a sound delivery, once the holdings have it."""
        with writing(self._folder):
            self._path(f"delivered-{deal[:32]}").unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}{receipts.TRANSCRIPT_SUFFIX}"

    def _load(self, name: str) -> list[wire.Signed]:
        path = self._path(name)
        if not path.exists():
            return []
        content = path.read_bytes()
        # Or a fault of our own disk would be blamed on the seller.
        try:
            receipts.verify_transcript(content)
        except VerificationError as error:
            raise StorageError(f"{path} is damaged ({error}); restore or delete it") from None
        return list(pb.Transcript.FromString(content).messages)


def chunks_in(messages: Sequence[wire.Signed]) -> list[wire.Signed]:
    is_chunk = pb.Chunk.DESCRIPTOR.full_name
    return [each for each in messages if wire.Header.FromString(each.header).type == is_chunk]


class Interview:
    """The questions put to one seller: for its catalog, and then for its previews.

    If it `recalls`, those on disk are not asked again.
    """

    def __init__(self, link: Link, evidence: Evidence, *, recalls: bool = False) -> None:
        self.link = link
        self._evidence = evidence
        self._messages = evidence.measured(link.card.id) if recalls else []
        self._seconds_left = limits.INTERVIEW_TIMEOUTS * link.timeout
        self._bytes_left = limits.MAX_INTERVIEW_BYTES

    def catalog(self) -> pb.Catalog:
        if self._messages:
            return pb.Catalog.FromString(self._messages[1].body)
        return self._ask("Describe", pb.CatalogRequest(samples=True), pb.Catalog)

    def measure(self, listing: pb.Listing, query: pb.Query) -> pb.MeasurementResponse:
        query.listing, query.edition = listing.name, listing.edition
        query.preview_epsilon = listing.preview_epsilon
        query.terms_digest = offers.terms_digest(listing.terms)
        for request, answer in zip(self._messages[2::2], self._messages[3::2], strict=True):
            asked = pb.Query.FromString(request.body)
            asked.terms_digest = query.terms_digest  # which has no bearing on the answer
            if asked == query:
                return pb.MeasurementResponse.FromString(answer.body)
        return self._ask("Measure", query, pb.MeasurementResponse)

    def keep(self) -> Path:
        card = self.link.card
        return self._evidence.save(f"measured-{card.id}", card, self._messages)

    def _ask(self, method: str, question: Message, reply: type[Body]) -> Body:
        if self._seconds_left <= 0 or self._bytes_left <= 0:
            raise UnreachableError(
                f"{self.link.card.name}'s other listings took all the "
                + ("time; raise `timeout`" if self._bytes_left > 0 else "room for one seller")
            )
        started = time.monotonic()
        try:
            exchange = self.link.call(method, question, reply)
        finally:
            self._seconds_left -= time.monotonic() - started
        self._bytes_left -= exchange.reply.signed.ByteSize()
        self._messages += [exchange.request, exchange.reply.signed]
        return exchange.reply.body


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
