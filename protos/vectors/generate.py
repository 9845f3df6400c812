"""Writes the test vectors into a folder: `python protos/vectors/generate.py protos/vectors`.

It follows docs/protocol.md and takes only the generated messages from the package, so that the
vectors test the package too. The keys are fixed, and so is every byte of the output.
"""

import base64
import hashlib
import json
import math
import struct
import sys
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

from peer.v1 import array_pb2, envelope_pb2, market_pb2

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


def cards():
    file = SELLER.card_file

    def certified(**changes):
        return file(certificate=SELLER.certificate(**changes))

    valid = {
        "seller": file(),
        "no address": LEARNER.card_file(),
        "IPv6 address": file(address="[2001:db8::1]:7401"),
        "64 characters beyond ASCII": file(name="𠮷é" * 32),
        "unknown field": file(extra=UNKNOWN_FIELD),
    }
    broken = {
        "signed by another key": file(key=OTHER.public_key),
        "short key": file(key=SELLER.public_key[:31]),
        "signed with the header's prefix": file(prefix=b"peer.v1.Header:"),
        "version 2": file(version=2),
        "empty name": file(name=""),
        "name of 65 characters": file(name="a" * 65),
        "name that ends in a newline": file(name="seller\n"),
        "name that starts with a dot": file(name=".seller"),
        "address of a local socket": file(address="unix:/run/peer.sock"),
        "port 65536": file(address="example.org:65536"),
        "no certificate": file(certificate=b""),
        "P-384 certificate": certified(key=SELLER.tls_key(ec.SECP384R1)),
        "certificate signed by another": certified(signer=OTHER.tls_key()),
        "another's subject": certified(subject=OTHER.id),
        "another's name as well": certified(names=[SELLER.id, OTHER.id]),
        "no keyUsage": certified(usage=None),
        "keyUsage not critical": certified(usage="not critical"),
        "certificate that can sign others": certified(usage="vouches"),
        "address edited in the file": file() | {"address": "example.com:7401"},
        "id edited in the file": file() | {"id": OTHER.id},
        "another format": file() | {"format": "peermarket card 2"},
        "extra key in the file": file() | {"verified": "yes"},
    }
    return {"cases": cases("file", valid, broken)}


def envelopes():
    def offer(**changes):
        return LEARNER.sign(SELLER, OFFER, **changes)

    def altered(field):
        signed = offer()
        setattr(signed, field, flipped(getattr(signed, field)))
        return signed

    by_reason = {
        "": {
            "plain": offer(),
            "version written last": offer(rewrite=lambda header: header[2:] + header[:2]),
            "unknown header field": offer(rewrite=lambda header: header + UNKNOWN_FIELD),
            "unknown body field": offer(body=UNKNOWN_FIELD + OFFER.SerializeToString()),
            "300 s old": offer(sent_at=NOW - 300 * SECOND),
            "300 s ahead": offer(sent_at=NOW + 300 * SECOND),
        },
        "REASON_MALFORMED": {
            "header does not parse": offer(rewrite=lambda _header: UNPARSABLE),
            "body does not parse": offer(body=UNPARSABLE),
            "short request id": offer(request_id=REQUEST_ID[:15]),
        },
        "REASON_UNSUPPORTED_VERSION": {
            "version 2": offer(version=2),
            "empty envelope": envelope_pb2.Signed(),
        },
        "REASON_WRONG_SENDER": {"from another peer": OTHER.sign(SELLER, OFFER)},
        "REASON_ALTERED": {
            "altered header": altered("header"),
            "altered body": altered("body"),
            "altered signature": altered("signature"),
            "signed by another key": OTHER.sign(SELLER, OFFER, sender=LEARNER.id),
            "signed with no prefix": offer(prefix=b""),
        },
        "REASON_WRONG_RECIPIENT": {"for another peer": LEARNER.sign(OTHER, OFFER)},
        "REASON_WRONG_TYPE": {"another type": offer(type="peer.v1.Query")},
        "REASON_TOO_LARGE": {"over 16 KiB": offer(body=UNKNOWN_FIELD * 5_400)},
        "REASON_STALE": {
            "too old": offer(sent_at=NOW - 300 * SECOND - 1),
            "too far ahead": offer(sent_at=NOW + 300 * SECOND + 1),
            "the earliest time": offer(sent_at=-(2**63)),
        },
    }
    return {
        "sender": LEARNER.card_file(),
        "sender_seed": encoded(LEARNER.seed),
        "recipient": SELLER.id,
        "now": NOW,
        "request_id": encoded(REQUEST_ID),
        "offer": encoded(OFFER),
        "cases": [
            {"name": name, "reason": reason, "signed": encoded(signed)}
            for reason, group in by_reason.items()
            for name, signed in group.items()
        ],
    }


def arrays():
    def case(name, element, shape, data, values=None, sent_as=None):
        array = array_pb2.Array(
            element_type=f"ELEMENT_TYPE_{sent_as or element}", shape=shape, data=data
        )
        wanted = {"element_type": element, "shape": shape if values else [2]}
        return {"name": name, **wanted, "array": encoded(array), "values": values}

    def valid(element, code, shape, values):
        return case(element, element, shape, struct.pack(f"<{len(values)}{code}", *values), values)

    return {
        "cases": [
            valid("UINT8", "B", [2, 3], [0, 1, 2, 3, 15, 255]),
            valid("INT64", "q", [3], [-1, 0, NOW]),
            valid("FLOAT32", "f", [2], [0.5, -1.25]),
            valid("FLOAT64", "d", [1, 2], [0.1, -1e300]),
            case("another element type", "INT64", [2], bytes(16), sent_as="FLOAT64"),
            case("another length", "UINT8", [3], bytes(3)),
            case("another number of axes", "UINT8", [2, 1], bytes(2)),
            case("too few bytes", "INT64", [2], bytes(15)),
            case("too many bytes", "INT64", [2], bytes(24)),
            case("NaN", "FLOAT64", [2], struct.pack("<2d", 0, math.nan)),
            case("infinity", "FLOAT32", [2], struct.pack("<2f", math.inf, 0)),
        ]
    }


def channel(history_rows, columns):
    m = history_rows / columns
    cost = min(0.45, max(250 / m, min(0.1, 8 / math.sqrt(m))))
    levels, keeps = [], [1]
    for rung in reversed(LADDER):
        b = (rung - cost) / columns
        levels.append(2 ** (1 + sum(b > edge for edge in (2.5, 4.5, 6))))
        keeps.append(min(keeps[-1], math.expm1(b) / (math.expm1(b) + levels[-1])))
    return {
        "history_rows": history_rows,
        "columns": columns,
        "levels": levels[::-1],
        "keep": [round(keep, 12) for keep in keeps[:0:-1]],
    }


def preview(name, step, history_rows, first_time, stride):
    unit = min((u for u in (SECOND, 60 * SECOND, HOUR, 24 * HOUR) if u >= step), default=step)
    unit = step if history_rows * step < 2048 * unit else unit
    thin = next(2**power for power in range(64) if history_rows <= 524_288 * 2**power)
    shown = ""
    for index in range(256):
        cycle, place = divmod((first_time + index * stride) // (16 * unit), 8)
        chosen = cycle**2 * 0x9E3779B97F4A7C15 % 2**64 >> 61
        shown += "1" if cycle % thin == 0 and place == chosen else "0"
    given = {"step": step, "history_rows": history_rows, "first_time": first_time}
    return {"name": name, **given, "stride": stride, "shown": shown}


def columns():
    shapes = ((100, 1), (1_000, 1), (5_000, 1), (8_760, 1), (8_760, 3), (20_000_000, 16))
    return {
        "channels": [channel(*shape) for shape in shapes],
        "previews": [
            preview("hourly", HOUR, 8_760, NOW, 5 * HOUR),
            preview("ten minutes, in runs of hours", HOUR // 6, 52_560, NOW, 5 * HOUR),
            preview("too short for runs of hours", HOUR // 6, 12_287, NOW, HOUR),
            preview("weekly", 168 * HOUR, 1_000, 0, 840 * HOUR),
            preview("across 1970", HOUR, 8_760, -600 * HOUR - 1, 5 * HOUR),
            preview("thinned", SECOND, 524_289, NOW, 9 * SECOND),
            preview("thinned, before 1970", SECOND, 2_000_000, -NOW, 16 * SECOND),
            preview("microseconds", 1, 5_000, NOW, 5),
        ],
    }


def receipt(
    outcome="settled", amount=1775, complaint="", settles=None, live=False, ticks=0, **parts
):
    terms = market_pb2.Contract(offer_id=REQUEST_ID, offer=OFFER)
    if live:
        terms.offer.live.after, terms.offer.live.through = NOW, NOW + OFFER.rows * HOUR
    contract = LEARNER.sign(SELLER, terms)
    deal = sha256(contract.body).hex()
    stated = {"shapley": 0.061, "complaint": complaint}
    message = market_pb2.Settlement(
        deal=settles or deal,
        outcome=f"OUTCOME_{outcome.upper()}",
        amount=amount,
        ticks=ticks,
        **stated,
    )
    settlement = LEARNER.sign(SELLER, message)

    def reply(request, answer):
        later = {"sent_at": NOW + 1_900_000, "request_digest": sha256(request.header)}
        return SELLER.sign(LEARNER, answer, **later)

    evidence = {
        "learner": LEARNER.card(),
        "seller": SELLER.card(),
        "contract": contract,
        "acceptance": reply(contract, market_pb2.Acceptance(deal=deal)),
        "settlement": settlement,
        "countersignature": reply(
            settlement, market_pb2.Countersignature(settlement_digest=sha256(settlement.body))
        ),
    }
    return {
        "format": "peermarket receipt 1",
        "deal": deal,
        "learner": LEARNER.name,
        "learner_id": LEARNER.id,
        "seller": SELLER.name,
        "seller_id": SELLER.id,
        "listing": OFFER.listing,
        "rows": OFFER.rows,
        "epsilon": OFFER.epsilon,
        "price": OFFER.price / 100,
        "terms_digest": OFFER.terms_digest.hex(),
        "outcome": outcome,
        "amount": amount / 100,
        **stated,
        "signed_at": f"{datetime.fromtimestamp(NOW // SECOND + 1, UTC):%Y-%m-%dT%H:%M:%SZ}",
        "signed": encoded(market_pb2.Receipt(**evidence | parts)),
    }


def receipts():
    accepted = market_pb2.Acceptance(deal=receipt()["deal"])
    valid = {
        "settled": receipt(),
        "disputed": receipt("disputed", 0, "rows are missing"),
        "lapsed": receipt("lapsed", 0),
        "live, paid for 1,000 of 8,760 ticks": receipt(amount=143, live=True, ticks=1_000),
    }
    broken = {
        "amount edited in the file": receipt() | {"amount": 1.0},
        "extra key in the file": receipt() | {"paid": True},
        "underpaid": receipt(amount=OFFER.price - 1),
        "live, rounded down": receipt(amount=142, live=True, ticks=1_000),
        "ticks in a deal that is not live": receipt(ticks=1),
        "dispute with an amount": receipt("disputed"),
        "no outcome": receipt("unspecified", 0),
        "settlement of another deal": receipt(settles="0" * 64),
        "acceptance of another deal": receipt(
            acceptance=SELLER.sign(LEARNER, market_pb2.Acceptance(deal="0" * 64))
        ),
        "acceptance for another peer": receipt(acceptance=SELLER.sign(OTHER, accepted)),
        "countersignature of something else": receipt(
            countersignature=SELLER.sign(LEARNER, market_pb2.Countersignature())
        ),
        "no countersignature": receipt(countersignature=None),
        "another seller's card": receipt(seller=OTHER.card()),
    }
    return {"cases": cases("file", valid, broken)}


if __name__ == "__main__":
    for make in (cards, envelopes, arrays, columns, receipts):
        Path(sys.argv[1], f"{make.__name__}.json").write_text(json.dumps(make(), indent=2) + "\n")
