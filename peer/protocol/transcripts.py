"""Verifying a transcript: the signed messages that a learner keeps as evidence. No I/O."""

from collections import Counter
from dataclasses import dataclass

from google.protobuf import message_factory
from google.protobuf.message import DecodeError

from peer.base.errors import VerificationError
from peer.protocol import cards, envelope
from peer.protocol.refusal import RefusalError
from peer.v1 import envelope_pb2
from peer.v1 import market_pb2 as pb

SUFFIX = ".transcript"


@dataclass(frozen=True)
class Transcript:
    learner: str
    learner_id: str
    seller: str
    seller_id: str
    messages: dict[str, int]  # how many of each type


def verify(content: bytes) -> Transcript:
    """Check each signature, and that each of the seller's messages answers the request before."""
    try:
        stored = pb.Transcript.FromString(content)
        learner, seller = cards.verify(stored.learner), cards.verify(stored.seller)
        counts: Counter[str] = Counter()
        request_digest = None
        for signed in stored.messages:
            claimed = envelope_pb2.Header.FromString(signed.header)
            descriptor = pb.DESCRIPTOR.pool.FindMessageTypeByName(claimed.type)
            kind = message_factory.GetMessageClass(descriptor)
            if claimed.sender == learner.id:
                envelope.verify(signed, kind, learner, seller.id)
                request_digest = envelope.digest(signed.header)
            elif envelope.verify(signed, kind, seller, learner.id).header.request_digest != (
                request_digest
            ):
                raise VerificationError("the transcript pairs a reply with another request")
            counts[descriptor.name] += 1
    except (DecodeError, KeyError, RefusalError) as error:
        raise VerificationError(f"the transcript is not valid: {error}") from None
    return Transcript(learner.name, learner.id, seller.name, seller.id, dict(counts))
