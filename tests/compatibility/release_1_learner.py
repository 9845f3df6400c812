"""A learner that knows only release 1's docs/protocol.md and protos, and imports nothing of `peer`.

It stands for the clients that others have written. When it fails, mend the seller, not this file.
"""

import base64
import hashlib
import json
import math
import os
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import grpc
import numpy as np
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from google.protobuf import descriptor_pb2, message_factory
from nacl.signing import SigningKey, VerifyKey

LADDER = (0.5, 1, 1.5, math.log(10), 3, 3.5, math.log(60), 5, 6, 7, 8)
EMPTY = 255
_DEADLINE_SECONDS = 60
_ELEMENT_TYPES = {"u1": 1, "<i8": 2, "<f4": 3, "<f8": 4}
_MESSAGES = message_factory.GetMessages(
    descriptor_pb2.FileDescriptorSet.FromString(
        Path(__file__).with_name("release_1.binpb").read_bytes()
    ).file
)


def message(kind, **fields):
    return _MESSAGES[f"peer.v1.{kind}"](**fields)


def _parse(kind, content):
    return message(kind).FromString(content)


def _sha256(content):
    return hashlib.sha256(content).digest()


def _id(key):
    return _sha256(key)[:16].hex()


def _now():
    return time.time_ns() // 1000


def _certificate(peer_id, key):
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, peer_id)])
    today, day = datetime.now(UTC), timedelta(days=1)
    return (
        x509.CertificateBuilder(
            name, name, key.public_key(), x509.random_serial_number(), today - day, today + day
        )
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(f"{peer_id}.peer")]), False)
        .add_extension(x509.KeyUsage(True, *[False] * 8), True)  # digitalSignature alone
        .sign(key, hashes.SHA256())
    )


class Learner:
    def __init__(self, name):
        self.name, self._key = name, SigningKey.generate()
        self.id = _id(bytes(self._key.verify_key))
        self._tls_key = ec.generate_private_key(ec.SECP256R1())
        self._certificate = _certificate(self.id, self._tls_key)

    def card(self):
        card = message(
            "Card",
            version=1,
            name=self.name,
            key=bytes(self._key.verify_key),
            certificate=self._certificate.public_bytes(serialization.Encoding.DER),
            issued_at=_now(),
        ).SerializeToString()
        signature = self._key.sign(b"peer.v1.Card:" + card).signature
        signed = message("SignedCard", card=card, signature=signature).SerializeToString()
        shown = {"format": "peermarket card 1", "name": self.name, "id": self.id, "address": ""}
        return json.dumps(shown | {"signed": base64.b64encode(signed).decode()})

    def dial(self, card_json):
        """Verify a seller's card, and return the channel that later calls use."""
        shown = json.loads(card_json)
        signed = _parse("SignedCard", base64.b64decode(shown.pop("signed")))
        card = _parse("Card", signed.card)
        self._seller_id, self._seller_key = _id(card.key), VerifyKey(card.key)
        self._seller_key.verify(b"peer.v1.Card:" + signed.card, signed.signature)
        assert card.version == 1
        assert shown == {
            "format": "peermarket card 1",
            "name": card.name,
            "id": self._seller_id,
            "address": card.address,
        }
        pem = serialization.Encoding.PEM
        credentials = grpc.ssl_channel_credentials(
            x509.load_der_x509_certificate(card.certificate).public_bytes(pem),
            self._tls_key.private_bytes(
                pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            ),
            self._certificate.public_bytes(pem),
        )
        options = {
            "grpc.ssl_target_name_override": f"{self._seller_id}.peer",
            "grpc.enable_retries": 0,
            "grpc.max_receive_message_length": 16 * 2**20,
        }
        self._channel = grpc.secure_channel(card.address, credentials, list(options.items()))
        return self._channel

    def describe(self):
        return self._call("Describe", self._sign(message("CatalogRequest")), "Catalog").listings

    def measure(self, listing, **kind):
        seen = {"preview_epsilon": listing.preview_epsilon, "edition": listing.edition}
        query = message("Query", listing=listing.name, **seen, **kind)
        return self._call("Measure", self._sign(query), "MeasurementResponse")

    def offer(self, listing, epsilon, price):
        """The contract for these terms, or None if the seller declines them."""
        offer = message(
            "PriceOffer",
            listing=listing.name,
            epsilon=epsilon,
            price=price,
            max_sellers=1,
            rows=listing.rows,
            terms_digest=_sha256(listing.terms.encode()) if listing.terms else b"",
            edition=listing.edition,
        )
        request = self._sign(offer)
        if not self._call("Offer", request, "OfferAnswer").accepted:
            return None
        offer_id = _parse("Header", request.header).request_id
        return message("Contract", offer_id=offer_id, offer=offer, nonce=os.urandom(32))

    def agree(self, contract):
        request = self._sign(contract)
        deal = self._call("Agree", request, "Acceptance").deal
        assert deal == _sha256(request.body).hex()
        return deal

    def deliver(self, deal):
        request = self._sign(message("DeliveryRequest", deal=deal))
        stream = self._channel.unary_stream("/peer.v1.SellerService/Deliver")
        replies = stream(request.SerializeToString(), timeout=_DEADLINE_SECONDS)
        chunks = [self._open(reply, request, "Chunk") for reply in replies]
        for index, chunk in enumerate(chunks):
            assert (chunk.deal, chunk.index, chunk.last) == (deal, index, index == len(chunks) - 1)
        return chunks

    def settle(self, deal, amount):
        request = self._sign(
            message("Settlement", deal=deal, outcome="OUTCOME_SETTLED", amount=amount)
        )
        reply = self._call("Settle", request, "Countersignature")
        assert reply.settlement_digest == _sha256(request.body)

    def _sign(self, request):
        body = request.SerializeToString()
        header = message(
            "Header",
            version=1,
            type=request.DESCRIPTOR.full_name,
            sender=self.id,
            recipient=self._seller_id,
            sent_at=_now(),
            request_id=os.urandom(16),
            body_digest=_sha256(body),
        ).SerializeToString()
        signature = self._key.sign(b"peer.v1.Header:" + header).signature
        return message("Signed", header=header, body=body, signature=signature)

    def _call(self, method, request, kind):
        call = self._channel.unary_unary(f"/peer.v1.SellerService/{method}")
        reply = call(request.SerializeToString(), timeout=_DEADLINE_SECONDS)
        return self._open(reply, request, kind)

    def _open(self, reply, request, kind):
        signed = _parse("Signed", reply)
        self._seller_key.verify(b"peer.v1.Header:" + signed.header, signed.signature)
        header = _parse("Header", signed.header)
        assert (header.version, header.type) == (1, f"peer.v1.{kind}")
        assert (header.sender, header.recipient) == (self._seller_id, self.id)
        assert header.body_digest == _sha256(signed.body)
        assert header.request_id == _parse("Header", request.header).request_id
        assert header.request_digest == _sha256(request.header)
        return _parse(kind, signed.body)


def pack(values, dtype):
    content = np.asarray(values, dtype).tobytes()
    return message("Array", element_type=_ELEMENT_TYPES[dtype], shape=values.shape, data=content)


def unpack(array, dtype):
    assert array.element_type == _ELEMENT_TYPES[dtype]
    values = np.frombuffer(array.data, dtype).reshape(tuple(array.shape))
    assert np.isfinite(values).all()
    return values


def cells(*parts):
    """The times and codes of some ColumnCells, joined."""
    times = np.concatenate([unpack(part.times, "<i8") for part in parts])
    return times, np.concatenate([unpack(part.codes, "u1") for part in parts])


def level_cost(listed):
    rows = listed.history_rows / len(listed.names)
    return min(0.45, max(250 / rows, min(0.1, 8 / math.sqrt(rows))))


def channel(listed, epsilon):
    """A rung's number of levels, and its chance of keeping the true one."""
    keep = 1
    for rung in reversed(LADDER[LADDER.index(epsilon) :]):
        budget = (rung - level_cost(listed)) / len(listed.names)
        levels = 2 if budget <= 2.5 else 4 if budget <= 4.5 else 8 if budget <= 6 else 16
        keep = min(keep, math.expm1(budget) / (math.expm1(budget) + levels))
    return levels, keep


def in_preview(listed, times):
    """Which of the history's times the preview holds, in a listing too short to be thinned."""
    units = [seconds * 10**6 for seconds in (1, 60, 3600, 86_400)]
    unit = next((unit for unit in units if unit >= listed.step), listed.step)
    if listed.history_rows * listed.step < 2048 * unit:
        unit = listed.step
    runs = [divmod(time // (16 * unit), 8) for time in times.tolist()]
    return np.array([run == (cycle**2 * 0x9E3779B97F4A7C15 % 2**64) >> 61 for cycle, run in runs])


def decode_columns(listed, epsilon, codes):
    """Each cell's expected value, or NaN if it is empty."""
    levels, keep = channel(listed, epsilon)
    shares = unpack(listed.shares, "<f8").reshape(len(listed.names), levels, -1)
    moments = (shares * unpack(listed.centres, "<f8").reshape(shares.shape)).sum(axis=2)
    chance = (1 - keep) / levels
    expected = keep * moments + chance * moments.sum(axis=1, keepdims=True)
    expected /= keep * shares.sum(axis=2) + chance
    filled = codes != EMPTY
    return np.where(filled, expected[np.arange(len(expected)), codes * filled], np.nan)


def decode_rows(listed, chunks):
    """The noised means of z, z z', t z' and t."""
    values = np.concatenate([unpack(chunk.rows.values, "<f4") for chunk in chunks])
    size, outputs = listed.dimension, len(listed.classes) or 1
    ends = np.cumsum([size, size * (size + 1) // 2, outputs * size])
    offset, triangle, cross, totals = np.split(values, ends)
    assert len(totals) == outputs
    second = np.zeros((size, size))
    second[np.triu_indices(size)] = triangle
    return offset, second + np.triu(second, 1).T, cross.reshape(outputs, size), totals
