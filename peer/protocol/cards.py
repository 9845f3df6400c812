"""A peer's secret keys, and the card on which it signs its name, address and certificate. No I/O.

It signs with Ed25519, and has a P-256 key for TLS, since gRPC refuses Ed25519.

Invariants of a `Card`:
- its own key signed it, and its id is that key's hash;
- its certificate names that id and nothing else, so it cannot shadow another peer's;
- its certificate cannot sign other certificates.
"""

import base64
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from google.protobuf.message import DecodeError, Message
from nacl.exceptions import CryptoError
from nacl.signing import SigningKey, VerifyKey

from peer.base import clock, text
from peer.base.errors import VerificationError
from peer.v1 import envelope_pb2 as pb

PROTOCOL_VERSION = 1
FILE_FORMAT = "peermarket card 1"
_CONTEXT = b"peer.v1.Card:"
_CERTIFICATE_LIFETIME = timedelta(days=3650)
_CLOCK_ALLOWANCE = timedelta(days=1)
# Anything more would let a pinned certificate vouch for others.
SIGNATURES_ONLY = x509.KeyUsage(
    digital_signature=True,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=False,
    crl_sign=False,
    encipher_only=False,
    decipher_only=False,
)

Signed = TypeVar("Signed", bound=Message)


def peer_id(public_key: bytes) -> str:
    return hashlib.sha256(public_key).hexdigest()[:32]


def is_signed(public_key: bytes, content: bytes, signature: bytes) -> bool:
    try:
        VerifyKey(public_key).verify(content, signature)
    except CryptoError:
        return False
    return True


def tls_name(peer: str) -> str:
    """The name that a peer's certificate carries, wherever the peer is dialled."""
    return f"{peer}.peer"


def tls_subject(peer: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, peer)])


def _private_pem(key: ed25519.Ed25519PrivateKey | ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def new_tls_pem(peer: str, now: int) -> bytes:
    """A fresh TLS key, followed by its self-signed certificate."""
    key = ec.generate_private_key(ec.SECP256R1())
    usages = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    certificate = (
        x509.CertificateBuilder()
        .subject_name(tls_subject(peer))
        .issuer_name(tls_subject(peer))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(clock.to_datetime(now) - _CLOCK_ALLOWANCE)
        .not_valid_after(clock.to_datetime(now) + _CERTIFICATE_LIFETIME)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(SIGNATURES_ONLY, critical=True)
        .add_extension(x509.ExtendedKeyUsage(usages), critical=False)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(tls_name(peer))]), critical=False)
        .sign(key, hashes.SHA256())
    )
    return _private_pem(key) + certificate.public_bytes(serialization.Encoding.PEM)


class Identity:
    def __init__(self, signing_pem: bytes, tls_pem: bytes) -> None:
        key = serialization.load_pem_private_key(signing_pem, password=None)
        if not isinstance(key, ed25519.Ed25519PrivateKey):
            raise ValueError("the signing key is not an Ed25519 key")
        self._key = SigningKey(key.private_bytes_raw())  # libsodium is twice as fast as OpenSSL
        self.signing_pem = signing_pem
        self.tls_pem = tls_pem
        self.public_key = key.public_key().public_bytes_raw()
        self.id = peer_id(self.public_key)
        self.certificate = x509.load_pem_x509_certificate(tls_pem)

    @classmethod
    def generate(cls, now: int) -> "Identity":
        key = ed25519.Ed25519PrivateKey.generate()
        peer = peer_id(key.public_key().public_bytes_raw())
        return cls(_private_pem(key), new_tls_pem(peer, now))

    @cached_property
    def certificate_pem(self) -> bytes:
        return self.certificate.public_bytes(serialization.Encoding.PEM)

    def sign(self, content: bytes) -> bytes:
        return self._key.sign(content).signature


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
    if not is_signed(key, _CONTEXT + signed.card, signed.signature):
        raise VerificationError("the card's signature does not match its content")
    if claimed.version != PROTOCOL_VERSION:
        raise VerificationError(f"the card is for protocol version {claimed.version}; upgrade")
    if not text.is_name(claimed.name):
        raise VerificationError(f"the card's name must be {text.NAME_RULE}")
    if claimed.address and not text.is_address(claimed.address):
        raise VerificationError("the card's address is not host:port")
    peer = peer_id(claimed.key)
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
    if not usage.critical or usage.value != SIGNATURES_ONLY:
        raise VerificationError(
            "the card's certificate could sign others: "
            "its keyUsage must be critical, and digitalSignature alone"
        )
    own_names = [x509.DNSName(tls_name(peer))]
    if subject != tls_subject(peer) or list(names.value) != own_names:
        raise VerificationError("the card's certificate must name the card's own id alone")
    return certificate
