"""The parties and constants that all vectors share."""

import base64
import hashlib
import math
from datetime import datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

from peer.v1 import envelope_pb2, market_pb2

SECOND = 1_000_000
HOUR = 3_600 * SECOND
NOW = 1_735_689_600 * SECOND  # 2025-01-01T00:00:00Z
LADDER = (0.5, 1, 1.5, math.log(10), 3, 3.5, math.log(60), 5, 6, 7, 8)
REQUEST_ID = bytes(range(16))
UNKNOWN_FIELD = b"\xf8\x07\x01"  # field 127, the varint 1
UNPARSABLE = b"\xfa\x07\x7f"  # field 127, which claims more bytes than follow


def sha256(content):
    return hashlib.sha256(content).digest()


def encoded(content):
    raw = content if isinstance(content, bytes) else content.SerializeToString()
    return base64.b64encode(raw).decode()


def flipped(content):
    return content[:-1] + bytes([content[-1] ^ 1])


def common_name(text):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


class Party:
    def __init__(self, name, address=""):
        self.name, self.address = name, address
        self.seed = sha256(name.encode())
        self.key = ed25519.Ed25519PrivateKey.from_private_bytes(self.seed)
        self.public_key = self.key.public_key().public_bytes_raw()
        self.id = sha256(self.public_key)[:16].hex()

    def tls_key(self, curve=ec.SECP256R1):
        return ec.derive_private_key(int.from_bytes(sha256(self.seed)[:24]), curve())

    def certificate(self, key=None, signer=None, subject=None, names=None, usage="signs"):
        key, subject = key or self.tls_key(), common_name(subject or self.id)
        alternatives = [x509.DNSName(f"{name}.peer") for name in names or [self.id]]
        builder = x509.CertificateBuilder(
            subject, subject, key.public_key(), 1, datetime(2020, 1, 1), datetime(2120, 1, 1)
        ).add_extension(x509.SubjectAlternativeName(alternatives), critical=False)
        if usage:
            uses = x509.KeyUsage(True, *[False] * 4, usage == "vouches", *[False] * 3)
            builder = builder.add_extension(uses, critical=usage != "not critical")
        signed = builder.sign(signer or key, hashes.SHA256(), ecdsa_deterministic=True)
        return signed.public_bytes(serialization.Encoding.DER)

    def card(self, prefix=b"peer.v1.Card:", extra=b"", **changes):
        fields = {
            "version": 1,
            "name": self.name,
            "address": self.address,
            "key": self.public_key,
            "certificate": self.certificate(),
            "issued_at": NOW,
        }
        content = envelope_pb2.Card(**fields | changes).SerializeToString() + extra
        return envelope_pb2.SignedCard(card=content, signature=self.key.sign(prefix + content))

    def card_file(self, **changes):
        signed = self.card(**changes)
        card = envelope_pb2.Card.FromString(signed.card)
        shown = {"name": card.name, "id": self.id, "address": card.address}
        return {"format": "peermarket card 1", **shown, "signed": encoded(signed)}

    def sign(self, to, message, body=None, prefix=b"peer.v1.Header:", rewrite=bytes, **changes):
        body = message.SerializeToString() if body is None else body
        fields = {
            "version": 1,
            "type": message.DESCRIPTOR.full_name,
            "sender": self.id,
            "recipient": to.id,
            "sent_at": NOW,
            "request_id": REQUEST_ID,
            "body_digest": sha256(body),
        }
        header = rewrite(envelope_pb2.Header(**fields | changes).SerializeToString())
        signature = self.key.sign(prefix + header)
        return envelope_pb2.Signed(header=header, body=body, signature=signature)


LEARNER, SELLER, OTHER = Party("learner"), Party("seller", "example.org:7401"), Party("other")
OFFER = market_pb2.PriceOffer(
    listing="wind",
    epsilon=math.log(10),
    price=1250,
    bonus_rate=0.5,
    max_sellers=2,
    rows=8760,
    terms_digest=sha256(b"No resale."),
)


def cases(key, valid, broken):
    return [
        {"name": name, "valid": group is valid, key: value}
        for group in (valid, broken)
        for name, value in group.items()
    ]
