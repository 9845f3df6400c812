"""The signed messages that a learner keeps: to prove a lie, and to take up a broken purchase."""

import time
from collections.abc import Sequence
from pathlib import Path

from google.protobuf.message import Message

from peer.base import limits
from peer.base.errors import StorageError, UnreachableError, VerificationError
from peer.base.files import write_private, writing
from peer.home.home import Home
from peer.protocol import offers, receipts
from peer.protocol.cards import Card
from peer.protocol.envelope import Body
from peer.transport.client import Link
from peer.v1 import envelope_pb2
from peer.v1 import market_pb2 as pb


class Evidence:
    """The transcripts of one survey or purchase."""

    def __init__(self, home: Home, folder: Path) -> None:
        self._own_card = home.card()
        self._folder = folder

    def save(self, name: str, seller: Card, messages: Sequence[envelope_pb2.Signed]) -> Path:
        transcript = pb.Transcript(
            learner=self._own_card.signed, seller=seller.signed, messages=messages
        )
        write_private(self._path(name), transcript.SerializeToString())
        return self._path(name)

    def measured(self, seller: str) -> list[envelope_pb2.Signed]:
        return self._load(f"measured-{seller}")

    def delivered(self, deal: str) -> list[envelope_pb2.Signed]:
        return self._load(f"delivered-{deal[:32]}")

    def discard_delivered(self, deal: str) -> None:
        """For a sound delivery, once the holdings have it."""
        with writing(self._folder):
            self._path(f"delivered-{deal[:32]}").unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}{receipts.TRANSCRIPT_SUFFIX}"

    def _load(self, name: str) -> list[envelope_pb2.Signed]:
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


def chunks_in(messages: Sequence[envelope_pb2.Signed]) -> list[envelope_pb2.Signed]:
    is_chunk = pb.Chunk.DESCRIPTOR.full_name
    return [
        each for each in messages if envelope_pb2.Header.FromString(each.header).type == is_chunk
    ]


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
