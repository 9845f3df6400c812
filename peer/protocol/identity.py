"""A peer's secret keys: Ed25519 for signatures, and P-256 for TLS since gRPC refuses Ed25519."""

import hashlib
from datetime import timedelta
from functools import cached_property

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from nacl.exceptions import CryptoError
from nacl.signing import SigningKey, VerifyKey

from peer.base import clock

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
