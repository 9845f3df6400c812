"""Signing, verifying and refusing messages. No I/O; the time is a parameter.

`verify` checks, in this order, and refuses each failure with a reason of its own:
1. the header parses, and its version is ours;
2. its sender is the expected peer, whose key signed those exact bytes;
3. the body is the one that the header's digest names;
4. it is addressed to the expected recipient, and has the expected type;
5. a message that ledgers keep is small, and the body parses.
`check_fresh` adds the time, which matters on a connection but not in a receipt.
"""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

from google.protobuf.message import DecodeError, Message

from peer.base import limits
from peer.base.errors import PeerError
from peer.base.text import plain
from peer.protocol.cards import PROTOCOL_VERSION, Card, Identity, is_signed
from peer.v1 import envelope_pb2 as pb

_CONTEXT = b"peer.v1.Header:"
REQUEST_ID_BYTES = 16
# Unknown fields would let the sender pad these, and fill the other party's disk and memory.
_KEPT_IN_LEDGERS = {
    "PriceOffer",
    "Contract",
    "Acceptance",
    "Settlement",
    "Countersignature",
    "Payment",
}

# The gRPC status that goes with each reason for a refusal.
_REASONS_BY_STATUS = {
    "PERMISSION_DENIED": (
        pb.REASON_UNTRUSTED,
        pb.REASON_WRONG_RECIPIENT,
        pb.REASON_CREDIT_LIMIT,
        pb.REASON_NOT_ALLOWED,
    ),
    "INVALID_ARGUMENT": (
        pb.REASON_MALFORMED,
        pb.REASON_WRONG_TYPE,
        pb.REASON_MISMATCH,
        pb.REASON_UNDERPAID,
    ),
    "UNAUTHENTICATED": (pb.REASON_ALTERED, pb.REASON_WRONG_SENDER),
    "UNIMPLEMENTED": (pb.REASON_UNSUPPORTED_VERSION,),
    "FAILED_PRECONDITION": (
        pb.REASON_STALE,
        pb.REASON_NO_STANDING_OFFER,
        pb.REASON_WRONG_STATE,
        pb.REASON_NOT_FOR_SALE,
        pb.REASON_LISTING_CHANGED,
        pb.REASON_AWAITING_APPROVAL,
    ),
    "ALREADY_EXISTS": (pb.REASON_REPLAYED, pb.REASON_REQUEST_ID_REUSED),
    "NOT_FOUND": (pb.REASON_UNKNOWN_LISTING, pb.REASON_UNKNOWN_DEAL),
    "RESOURCE_EXHAUSTED": (pb.REASON_TOO_LARGE, pb.REASON_TOO_MANY_OFFERS, pb.REASON_BUSY),
    "INTERNAL": (pb.REASON_INTERNAL,),
}
STATUS_OF = {reason: status for status, reasons in _REASONS_BY_STATUS.items() for reason in reasons}

Body = TypeVar("Body", bound=Message)


class RefusalError(PeerError):
    """Raised by the peer that refuses a message, and again by the caller that hears of it."""

    def __init__(self, reason: pb.Reason, detail: str, evidence: Sequence[pb.Signed] = ()) -> None:
        super().__init__(detail)
        self.reason = reason
        self.evidence = evidence  # for a caller: its request, and the signed refusal


@dataclass(frozen=True)
class Verified(Generic[Body]):
    signed: pb.Signed
    header: pb.Header
    body: Body


def digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def new_request_id() -> bytes:
    return os.urandom(REQUEST_ID_BYTES)


def signed_at(signed: pb.Signed) -> int:
    return pb.Header.FromString(signed.header).sent_at


def sign(
    identity: Identity,
    recipient: str,
    body: Message,
    request_id: bytes,
    now: int,
    request_digest: bytes = b"",
) -> pb.Signed:
    content = body.SerializeToString()
    header = pb.Header(
        version=PROTOCOL_VERSION,
        type=body.DESCRIPTOR.full_name,
        sender=identity.id,
        recipient=recipient,
        sent_at=now,
        request_id=request_id,
        body_digest=digest(content),
        request_digest=request_digest,
    )
    return sign_header(identity, header, content)


def sign_header(identity: Identity, header: pb.Header, body: bytes) -> pb.Signed:
    content = header.SerializeToString()
    return pb.Signed(header=content, body=body, signature=identity.sign(_CONTEXT + content))


def parse(kind: type[Body], content: bytes) -> Body:
    try:
        return kind.FromString(content)
    except DecodeError:
        name = kind.DESCRIPTOR.name
        raise RefusalError(pb.REASON_MALFORMED, f"the {name} does not parse") from None


def verify(signed: pb.Signed, kind: type[Body], sender: Card, recipient: str) -> Verified[Body]:
    header_bytes, body_bytes = signed.header, signed.body
    header = parse(pb.Header, header_bytes)
    if header.version != PROTOCOL_VERSION:
        raise RefusalError(
            pb.REASON_UNSUPPORTED_VERSION,
            f"protocol version {header.version} is not spoken here; use {PROTOCOL_VERSION}",
        )
    if header.sender != sender.id:
        raise RefusalError(
            pb.REASON_WRONG_SENDER, f"the message names another sender than {sender.name}"
        )
    if not is_signed(sender.key, _CONTEXT + header_bytes, signed.signature):
        raise RefusalError(pb.REASON_ALTERED, "the signature does not match the header")
    if header.body_digest != digest(body_bytes):
        raise RefusalError(pb.REASON_ALTERED, "the body is not the one that was signed")
    if header.recipient != recipient:
        raise RefusalError(pb.REASON_WRONG_RECIPIENT, "the message is meant for another peer")
    if header.type != kind.DESCRIPTOR.full_name:
        raise RefusalError(
            pb.REASON_WRONG_TYPE,
            f"expected a {kind.DESCRIPTOR.full_name}, not a {plain(header.type[:80])}",
        )
    if len(header.request_id) != REQUEST_ID_BYTES:
        raise RefusalError(pb.REASON_MALFORMED, f"a request id has {REQUEST_ID_BYTES} bytes")
    if kind.DESCRIPTOR.name in _KEPT_IN_LEDGERS and signed.ByteSize() > limits.MAX_RECORD_BYTES:
        _check_quotes_the_rest(signed, kind)
    return Verified(signed, header, parse(kind, body_bytes))


def _check_quotes_the_rest(signed: pb.Signed, kind: type[Message]) -> None:
    """Only a commitment or a proof may take a message past the limit, and only so far."""
    quoted: list[Message] = []
    if signed.ByteSize() <= limits.MAX_RECORD_BYTES + limits.MAX_QUOTED_BYTES:
        with suppress(DecodeError):
            body = kind.FromString(signed.body)
            quoted = [getattr(body, "commitment", pb.Signed()), *getattr(body, "proof", ())]
    sizes = (len(each.body) if isinstance(each, pb.Signed) else each.ByteSize() for each in quoted)
    if signed.ByteSize() - sum(sizes) > limits.MAX_RECORD_BYTES:
        raise RefusalError(
            pb.REASON_TOO_LARGE,
            f"a signed {kind.DESCRIPTOR.name} has at most {limits.MAX_RECORD_BYTES} bytes",
        )


def check_fresh(header: pb.Header, now: int) -> None:
    ahead = (header.sent_at - now) / limits.MICROS_PER_SECOND
    if abs(ahead) > limits.MAX_CLOCK_SKEW_SECONDS:
        raise RefusalError(
            pb.REASON_STALE,
            f"the message is dated {abs(ahead):.0f} s {'ahead of' if ahead > 0 else 'behind'} the "
            f"receiver's clock, and {limits.MAX_CLOCK_SKEW_SECONDS} s of clock skew is allowed; "
            "synchronise both clocks",
        )
