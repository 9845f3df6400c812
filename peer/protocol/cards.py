"""Cards: a peer's signed statement of its name, address, key and certificate. No I/O.

Invariants of a `Card`:
- its own key signed it, and its id is that key's hash;
- its certificate names that id and nothing else, so it cannot shadow another peer's;
- its certificate cannot sign other certificates.
"""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from google.protobuf.message import DecodeError, Message

from peer.base import text
from peer.base.errors import VerificationError
from peer.protocol import identity as keys
from peer.protocol.identity import Identity
from peer.v1 import envelope_pb2 as pb

PROTOCOL_VERSION = 1
FILE_FORMAT = "peermarket card 1"
_CONTEXT = b"peer.v1.Card:"

Signed = TypeVar("Signed", bound=Message)


@dataclass(frozen=True)
class Card:
    id: str
    name: str
    address: str
    issued_at: int
    key: bytes = field(repr=False, compare=False)
    certificate: x509.Certificate = field(repr=False)
    signed: pb.SignedCard = field(repr=False, compare=False)
    # Whether the reader's owner trusted it under this name, rather than a roster bringing it.
    is_named_by_owner: bool = field(default=False, repr=False, compare=False)

    @cached_property
    def certificate_pem(self) -> bytes:
        return self.certificate.public_bytes(serialization.Encoding.PEM)

    def summary(self) -> dict[str, str]:
        return {"name": self.name, "id": self.id, "address": self.address}

    def to_json(self) -> str:
        """The card as it is handed to other peers."""
        return file_text(FILE_FORMAT, self.summary(), self.signed)


def file_text(file_format: str, summary: Mapping[str, Any], signed: Message) -> str:
    """A card, roster or receipt as a file: a summary for people, and the signed bytes."""
    content = base64.b64encode(signed.SerializeToString()).decode()
    return json.dumps({"format": file_format, **summary, "signed": content}, indent=2) + "\n"


def parse_file(content: str | bytes, kind: type[Signed], complaint: str) -> tuple[Any, Signed]:
    """All that such a file says, and its signed part. Neither is verified."""
    try:
        document = json.loads(content, object_pairs_hook=_without_repeats)
        return document, kind.FromString(base64.b64decode(document["signed"]))
    except (ValueError, KeyError, TypeError, DecodeError, RecursionError):
        raise VerificationError(complaint) from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """A repeated key would show a reader one id or amount, and the parser another."""
    if len(dict(pairs)) != len(pairs):
        raise ValueError("repeated key")
    return dict(pairs)


def issue(identity: Identity, name: str, address: str, now: int) -> Card:
    content = pb.Card(
        version=PROTOCOL_VERSION,
        name=name,
        address=address,
        key=identity.public_key,
        certificate=identity.certificate.public_bytes(serialization.Encoding.DER),
        issued_at=now,
    ).SerializeToString()
    return verify(pb.SignedCard(card=content, signature=identity.sign(_CONTEXT + content)))


def from_json(content: str | bytes) -> Card:
    complaint = "it is not a card; make one with `peer card`"
    document, signed = parse_file(content, pb.SignedCard, complaint)
    card = verify(signed)
    if document != json.loads(card.to_json()):
        raise VerificationError("the card was edited after signing; ask its peer for a new one")
    return card


def verify(signed: pb.SignedCard) -> Card:
    try:
        claimed = pb.Card.FromString(signed.card)
    except DecodeError:
        claimed = pb.Card()
    key = claimed.key
    if not keys.is_signed(key, _CONTEXT + signed.card, signed.signature):
        raise VerificationError("the card's signature does not match its content")
    if claimed.version != PROTOCOL_VERSION:
        raise VerificationError(f"the card is for protocol version {claimed.version}; upgrade")
    if not text.is_name(claimed.name):
        raise VerificationError(f"the card's name must be {text.NAME_RULE}")
    if claimed.address and not text.is_address(claimed.address):
        raise VerificationError("the card's address is not host:port")
    peer = keys.peer_id(claimed.key)
    certificate = _verify_certificate(claimed.certificate, peer)
    return Card(peer, claimed.name, claimed.address, claimed.issued_at, key, certificate, signed)


def _verify_certificate(der: bytes, peer: str) -> x509.Certificate:
    try:
        certificate = x509.load_der_x509_certificate(der)
        certificate.verify_directly_issued_by(certificate)
        key = certificate.public_key()
        usage = certificate.extensions.get_extension_for_class(x509.KeyUsage)
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)
        subject = certificate.subject
    except (
        ValueError,
        TypeError,
        InvalidSignature,
        UnsupportedAlgorithm,
        x509.InvalidVersion,
        x509.ExtensionNotFound,
        x509.DuplicateExtension,
        x509.UnsupportedGeneralNameType,
    ):
        raise VerificationError(
            "the card's certificate must be self-signed, with keyUsage and subjectAltName"
        ) from None
    if not isinstance(key, ec.EllipticCurvePublicKey) or key.curve.name != "secp256r1":
        raise VerificationError("the card's certificate must have a P-256 key")
    if not usage.critical or usage.value != keys.SIGNATURES_ONLY:
        raise VerificationError(
            "the card's certificate could sign others: "
            "its keyUsage must be critical, and digitalSignature alone"
        )
    own_names = [x509.DNSName(keys.tls_name(peer))]
    if subject != keys.tls_subject(peer) or list(names.value) != own_names:
        raise VerificationError("the card's certificate must name the card's own id alone")
    return certificate
