"""A link that sends what no honest learner would, and notes how each refusal is made."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from google.protobuf.message import Message

from peer.base import limits
from peer.base.errors import PeerError, ProtocolError
from peer.protocol import envelope
from peer.protocol.envelope import STATUS_OF, Body, RefusalError, Verified
from peer.transport import channel
from peer.transport.grpc_link import GrpcLink
from peer.v1 import array_pb2
from peer.v1 import envelope_pb2 as wire
from peer.v1 import market_pb2 as pb

if TYPE_CHECKING:  # peer.transport must be the first to load it
    import grpc

Answer = TypeVar("Answer")
Calls = dict[str, tuple[type[Message], type[Message]]]

# Only a seller that announces `scopes` need serve these.
SCOPED_CALLS: Calls = {
    "Count": (pb.CountRequest, pb.RecordCount),
    "Commit": (pb.CommitmentRequest, pb.Commitment),
}
CALLS: Calls = {
    "Describe": (pb.CatalogRequest, pb.Catalog),
    "Measure": (pb.Query, pb.MeasurementResponse),
    "Offer": (pb.PriceOffer, pb.OfferAnswer),
    "Agree": (pb.Contract, pb.Acceptance),
    "Deliver": (pb.DeliveryRequest, pb.Chunk),
    "Settle": (pb.Settlement, pb.Countersignature),
    **SCOPED_CALLS,
}
_BUSY_PAUSES_SECONDS = (0.25, 0.5, 1, 2, 4)
# Any call may meet these, and they say nothing of the rule being tried.
OBSTACLES = (wire.REASON_BUSY, wire.REASON_TOO_MANY_OFFERS, wire.REASON_CREDIT_LIMIT)


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ProtocolError(otherwise)


def changed(message: Body, **fields: Any) -> Body:
    """A copy, with other values in some fields."""
    return type(message)(**{field.name: value for field, value in message.ListFields()} | fields)


@contextmanager
def refused(reason: wire.Reason, what: str) -> Iterator[None]:
    """The block must end in this refusal. `what` names the request, for the report."""
    wanted = wire.Reason.Name(reason)
    try:
        yield
    except RefusalError as refusal:
        if refusal.reason in OBSTACLES:
            raise
        found = wire.Reason.Name(refusal.reason)
        require(refusal.reason == reason, f"{what} got {found}, not {wanted}")
    else:
        raise ProtocolError(f"{what} was answered, not refused with {wanted}")


class Probe(GrpcLink):
    bad_refusal = ""  # what was wrong with the first refusal that was badly made

    def forge(self, message: Message, body: bytes | None = None, **changes: Any) -> wire.Signed:
        """A request with another body or other header fields, and a true signature."""
        signed = self.sign(message)
        body = signed.body if body is None else body
        header = changed(wire.Header.FromString(signed.header), body_digest=envelope.digest(body))
        return envelope.sign_header(self.identity, changed(header, **changes), body)

    def send(
        self, method: str, request: wire.Signed, reply: type[Body], timeout: float | None = None
    ) -> Verified[Body]:
        send = super().send
        return _patiently(lambda: send(method, request, reply, timeout))

    def attempt(self, method: str, request: wire.Signed) -> object:
        if method == "Deliver":
            return self._download(request)
        return self.send(method, request, CALLS[method][1])

    def fetch(self, deal: str, first_chunk: int = 0) -> list[pb.Chunk]:
        return self._download(self.sign(pb.DeliveryRequest(deal=deal, first_chunk=first_chunk)))

    def _download(self, request: wire.Signed) -> list[pb.Chunk]:
        def once() -> list[pb.Chunk]:
            chunks, size = [], 0
            for reply in self.stream("Deliver", request, pb.Chunk, self.timeout):
                chunks.append(reply.body)
                size += reply.signed.ByteSize()
                data = _array_bytes(reply.body) + len(reply.body.block)
                padding = reply.signed.ByteSize() - data
                require(padding <= limits.CHUNK_OVERHEAD_BYTES, "a chunk has 1 KiB besides data")
                require(
                    size <= limits.MAX_DELIVERY_BYTES and len(chunks) <= limits.MAX_CHUNKS,
                    "the delivery is past the limit on size",
                )
            return chunks

        return _patiently(once)

    def explain(self, error: "grpc.RpcError", request: wire.Signed) -> PeerError:
        """Go by the named reason, so that a badly made refusal fails one rule and not all."""
        trailers: dict[str, Any] = dict(error.trailing_metadata() or ())  # type: ignore[arg-type]
        name = trailers.get(channel.REASON_TRAILER)
        if name is None:
            return super().explain(error, request)
        reason = next((known for known in STATUS_OF if wire.Reason.Name(known) == name), None)
        if reason is None:
            return ProtocolError(f"it refused with {name!r}, which is no reason")
        status = error.code().name
        try:
            require(status == STATUS_OF[reason], f"its status is {status}, not {STATUS_OF[reason]}")
            if reason not in channel.EARLY_REASONS:
                evidence = trailers.get(channel.REFUSAL_TRAILER, b"")
                require(evidence, f"it has no {channel.REFUSAL_TRAILER} trailer")
                signed = self.verify_reply(evidence, wire.Refusal, request)
                require(signed.body.reason == reason, "it is signed with another reason")
        except ProtocolError as fault:
            self.bad_refusal = self.bad_refusal or f"{name}: {fault}"
        return RefusalError(reason, f"it refused with {name}: {error.details()}")


def _array_bytes(message: object) -> int:
    if isinstance(message, array_pb2.Array):
        return len(message.data)
    fields = message.ListFields() if isinstance(message, Message) else ()
    return sum(_array_bytes(value) for _, value in fields)


def _patiently(call: Callable[[], Answer]) -> Answer:
    """BUSY comes before a request is remembered, so the same bytes can be sent again."""
    for pause in _BUSY_PAUSES_SECONDS:
        try:
            return call()
        except RefusalError as refusal:
            if refusal.reason != wire.REASON_BUSY:
                raise
        time.sleep(pause)
    return call()
