"""The signed messages that a learner keeps: to prove a lie, and to take up a broken purchase."""

import time
from collections.abc import Sequence
from pathlib import Path

from google.protobuf.message import Message

from peer.base import limits
from peer.base.errors import StorageError, UnreachableError, VerificationError
from peer.base.files import write_private, writing
from peer.home.home import Home
from peer.protocol import receipts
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

    def path(self, name: str) -> Path:
        return self._folder / f"{name}{receipts.TRANSCRIPT_SUFFIX}"

    def save(self, name: str, seller: Card, messages: Sequence[envelope_pb2.Signed]) -> None:
        transcript = pb.Transcript(
            learner=self._own_card.signed, seller=seller.signed, messages=messages
        )
        write_private(self.path(name), transcript.SerializeToString())

    def save_delivered(
        self, deal: str, seller: Card, messages: Sequence[envelope_pb2.Signed]
    ) -> None:
        self.save(_delivered(deal), seller, messages)

    def delivered(self, deal: str) -> list[envelope_pb2.Signed]:
        return self.load(_delivered(deal))

    def discard_delivered(self, deal: str) -> None:
        """For a sound delivery, once the holdings have it."""
        with writing(self._folder):
            self.path(_delivered(deal)).unlink(missing_ok=True)

    def measured(self, seller: str) -> list[envelope_pb2.Signed]:
        return self.load(_measured(seller))

    def load(self, name: str) -> list[envelope_pb2.Signed]:
        path = self.path(name)
        if not path.exists():
            return []
        content = path.read_bytes()
        # Or a fault of our own disk would be blamed on the seller.
        try:
            receipts.verify_transcript(content)
        except VerificationError as error:
            raise StorageError(f"{path} is damaged ({error}); restore or delete it") from None
        return list(pb.Transcript.FromString(content).messages)


def _delivered(deal: str) -> str:
    return f"delivered-{deal[:32]}"


def _measured(seller: str) -> str:
    return f"measured-{seller}"


def chunks_in(messages: Sequence[envelope_pb2.Signed]) -> list[envelope_pb2.Signed]:
    is_chunk = pb.Chunk.DESCRIPTOR.full_name
    return [
        each for each in messages if envelope_pb2.Header.FromString(each.header).type == is_chunk
    ]


def _as_in_release_1(question: Message) -> bytes:
    shorter = type(question)()
    shorter.CopyFrom(question)
    shorter.ClearField("terms_digest" if isinstance(question, pb.Query) else "samples")
    return shorter.SerializeToString()


class Interview:
    """The questions put to one seller. If it `recalls`, those on disk are not asked again."""

    def __init__(self, link: Link, evidence: Evidence, *, recalls: bool = False) -> None:
        self.link = link
        self._evidence = evidence
        self._name = _measured(link.card.id)
        self._messages = evidence.load(self._name) if recalls else []
        self._seconds_left = limits.INTERVIEW_TIMEOUTS * link.timeout
        self._bytes_left = limits.MAX_INTERVIEW_BYTES

    @property
    def path(self) -> Path:
        return self._evidence.path(self._name)

    def ask(self, method: str, question: Message, reply: type[Body]) -> Body:
        content = question.SerializeToString()
        for request, answer in zip(self._messages[::2], self._messages[1::2], strict=True):
            # A purchase that release 1 left open has its questions on disk in fewer words.
            if request.body == content or request.body == _as_in_release_1(question):
                return reply.FromString(answer.body)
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

    def keep(self) -> None:
        self._evidence.save(self._name, self.link.card, self._messages)
