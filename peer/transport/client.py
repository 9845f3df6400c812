"""Calling other peers: signed requests out, verified replies back, always with a deadline."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from google.protobuf.message import Message

from peer.base import clock, limits
from peer.base.errors import PeerError, ProtocolError, UnreachableError
from peer.protocol import envelope
from peer.protocol.cards import Card, Identity
from peer.protocol.envelope import Body, RefusalError, Verified
from peer.v1 import envelope_pb2 as pb

SELLER_SERVICE = "peer.v1.SellerService"

# A fifth of the slowest link that is supported, since several sellers may share it.
SLOWEST_BYTES_PER_SECOND = 10_000
_FORGIVEN_CUTS, _AT_ONCE_SECONDS = 3, 0.5
_NOTICED_WITHIN_SECONDS = limits.KEEPALIVE_SECONDS + limits.KEEPALIVE_TIMEOUT_SECONDS
_RETRY_PAUSES_SECONDS = (0.15, 0.3, 0.6)
_BUSY_PAUSE_SECONDS = 0.2
# Only these earn time by their size, or a seller could hold up every round by padding its answer.
_MAY_BE_LARGE = {"Catalog", "MeasurementResponse", "Commitment", "Marks", "Records", "News"}

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class RoundTrip(Generic[Body]):
    request: pb.Signed
    reply: Verified[Body]


class UnservedError(UnreachableError):
    """The peer is running, but has no such call: it is an earlier release, or another program."""


class DistrustedError(UnreachableError):
    """The peer is running, and turned this peer's certificate away."""


class RenewedError(UnreachableError):
    """Whoever answers shows another certificate than the card's, as after a renewal."""


class LateError(UnreachableError):
    def __init__(self, message: str, coming: int) -> None:
        super().__init__(message)
        self.coming = coming  # the size of a reply that was on its way, or 0


class Link(ABC):
    """A connection to the peer on a card, and to no one else who answers at its address.

    Calls raise UnreachableError, RefusalError for a signed refusal, or ProtocolError.
    """

    def __init__(self, identity: Identity, card: Card, timeout: float) -> None:
        self.card = card
        self.identity = identity
        self.timeout = timeout

    @abstractmethod
    def close(self) -> None: ...

    def sign(self, body: Message, request_id: bytes | None = None) -> pb.Signed:
        request_id = request_id or envelope.new_request_id()
        return envelope.sign(self.identity, self.card.id, body, request_id, clock.now())

    def call(self, method: str, body: Message, reply: type[Body]) -> RoundTrip[Body]:
        """Send a request. Retry under the same id if the connection fails or the peer is busy.

        A large reply that was still on its way is asked for again, with time for its size.
        """
        request_id = envelope.new_request_id()
        deadline = time.monotonic() + self.timeout
        pauses = iter(_RETRY_PAUSES_SECONDS)
        may_be_large = reply.DESCRIPTOR.name in _MAY_BE_LARGE
        while True:
            request = self.sign(body, request_id)
            try:
                answer = self.send(method, request, reply, deadline - time.monotonic())
                return RoundTrip(request, answer)
            except (UnreachableError, RefusalError) as error:
                if isinstance(error, UnservedError):
                    raise
                if may_be_large and isinstance(error, LateError) and error.coming:
                    longest = (limits.INTERVIEW_TIMEOUTS - 1) * self.timeout
                    wait = min(self.timeout + seconds_for(error.coming), longest)
                    deadline, may_be_large = time.monotonic() + wait, False
                if isinstance(error, RefusalError):
                    pause = _BUSY_PAUSE_SECONDS if error.reason == pb.REASON_BUSY else None
                else:
                    pause = next(pauses, None)
                if pause is None or time.monotonic() + pause >= deadline:
                    raise
                time.sleep(pause)

    @abstractmethod
    def send(
        self, method: str, request: pb.Signed, reply: type[Body], timeout: float | None = None
    ) -> Verified[Body]:
        """Send these exact bytes, once."""

    @abstractmethod
    def stream(
        self, method: str, request: pb.Signed, reply: type[Body], timeout: float | None
    ) -> Iterator[Verified[Body]]:
        """Send these exact bytes, once. The timeout is for each reply."""

    def verify_reply(self, content: bytes, kind: type[Body], request: pb.Signed) -> Verified[Body]:
        """A reply needs no check of its time: it names the request, which is fresh."""
        try:
            signed = envelope.parse(pb.Signed, content)
            reply = envelope.verify(signed, kind, self.card, self.identity.id)
        except RefusalError as error:
            raise ProtocolError(f"{self.card.name} sent a bad reply: {error}") from None
        if reply.header.request_digest != envelope.digest(request.header):
            raise ProtocolError(f"{self.card.name} sent the reply to another request")
        return reply


class Dialer(Protocol):
    """What takes the place of gRPC in tests and simulations."""

    def open(self, identity: Identity, card: Card, timeout: float, service: str) -> Link:
        """A link to the peer on the card, which the caller closes. Opening it sends nothing."""


def seconds_for(size: int) -> float:
    return size / SLOWEST_BYTES_PER_SECOND


class Download:
    """The progress of at most `size` bytes, over any number of connections.

    gRPC hands over only whole messages, so each gets the caller's timeout plus the time that its
    bytes may take. A connection that carries nothing at all fails its keepalive sooner.
    """

    def __init__(self, timeout: float, size: int) -> None:
        self._timeout, self._size = timeout, size
        self._started = time.monotonic()
        self._received = self._cuts = 0
        self._cut_at: float | None = None

    @property
    def patience(self) -> float:
        """The seconds to wait for each further message."""
        return self._timeout + seconds_for(min(self._size, limits.MAX_CHUNK_BYTES))

    def advance(self, size: int) -> None:
        self._received += size
        self._cut_at = None

    def is_worth_resuming(self) -> bool:
        """After a failed connection: it is tried again until a timeout passes with nothing new."""
        if self._cut_at is None:
            self._cut_at, self._cuts = time.monotonic(), self._cuts + 1
        # Where the very first call fails at once, the peer is stopped rather than the link cut.
        had_begun = self._received or self._cut_at - self._started > _AT_ONCE_SECONDS
        wait = self._timeout if had_begun else min(self._timeout, _AT_ONCE_SECONDS)
        return time.monotonic() - self._cut_at < wait and not self.is_late

    @property
    def is_late(self) -> bool:
        """Padding earns no time, so `size` bounds the whole wait."""
        forgiven = min(self._cuts, _FORGIVEN_CUTS) * (_NOTICED_WITHIN_SECONDS + self._timeout)
        earned = seconds_for(min(self._received, self._size))
        return time.monotonic() - self._started > self._timeout + earned + forgiven


def ask_each(
    ask: Callable[[Card], Answer], cards: Sequence[Card]
) -> list[tuple[Card, Answer | PeerError]]:
    """Each card, with its peer's answer or fault. A fault of this home's own is raised."""

    def outcome(card: Card) -> Answer | PeerError:
        try:
            return ask(card)
        except (UnreachableError, RefusalError, ProtocolError) as error:
            return error

    with futures.ThreadPoolExecutor(limits.LEARNER_THREADS) as pool:
        return list(zip(cards, pool.map(outcome, cards), strict=True))
