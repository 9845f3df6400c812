"""Writes the test vectors into a folder: `python protos/vectors/generate.py protos/vectors`.

It follows docs/protocol.md and takes only the generated messages from the package, so that the
vectors test the package too. The keys are fixed, and so is every byte of the output.
"""

import json
import math
import struct
import sys
from pathlib import Path

from common import (
    LEARNER,
    NOW,
    OFFER,
    OTHER,
    REQUEST_ID,
    SECOND,
    SELLER,
    UNKNOWN_FIELD,
    UNPARSABLE,
    cases,
    encoded,
    flipped,
)
from cryptography.hazmat.primitives.asymmetric import ec
from deals import array, deal, disputes, receipts
from series import columns, scopes
from slots import keyed
from tables import tables

from peer.v1 import array_pb2, columns_pb2, envelope_pb2, market_pb2


def cards():
    file = SELLER.card_file

    def certified(**changes):
        return file(certificate=SELLER.certificate(**changes))

    valid = {
        "seller": file(),
        "no address": LEARNER.card_file(),
        "IPv6 address": file(address="[2001:db8::1]:7401"),
        "64 characters beyond ASCII": file(name="𠮷é" * 32),
        "name with combining marks": file(name="किसान"),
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
        "name that is not in NFC": file(name="cafe\u0301"),
        "name with a mark that shows nothing": file(name="seller\ufe0f"),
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


def times():
    year_1, year_10000 = -62_135_596_800 * SECOND, 253_402_300_800 * SECOND

    def case(name, rows, first, unit, gaps, counts, offsets=None, **more):
        short = columns_pb2.TimeGaps(first=first, unit=unit, gaps=gaps, counts=counts)
        codes = array("UINT8", "B", [0] * rows, rows, 1)
        cells = {"time_gaps": short.SerializeToString(), "codes": codes, **more}
        chunk = encoded(market_pb2.Chunk(columns={"cells": cells}))
        return {
            "name": name,
            "chunk": chunk,
            "times": offsets and [str(first + o) for o in offsets],
        }

    widest = year_10000 - year_1 - 1
    return {
        "cases": [
            case("evenly spaced", 4, NOW, 60, [1], [3], [0, 60, 120, 180]),
            case("with an outage", 5, NOW, 60, [1, 5, 1], [2, 1, 1], [0, 60, 120, 420, 480]),
            case("across 1970", 3, -7, 1, [6, 3], [1, 1], [0, 6, 9]),
            case("one row", 1, NOW, 1, [], [], [0]),
            case("the first moment and the last", 2, year_1, 1, [widest], [1], [0, widest]),
            case("before the year 1", 2, year_1 - 1, 1, [1], [1]),
            case("past the year 9999", 2, year_1, 1, [widest + 1], [1]),
            case("a product that overflows", 2, NOW, 2**32, [2**32 + 1], [1]),
            case("a sum that overflows", 5, NOW, 1, [2**62], [4]),
            case("more times than codes", 2, NOW, 1, [1], [2**32 - 1]),
            case("fewer times than codes", 3, NOW, 1, [1], [1]),
            case("no rows", 0, NOW, 1, [], []),
            case("a unit of 0", 2, NOW, 0, [1], [1]),
            case("a gap of 0", 2, NOW, 1, [0], [1]),
            case("a count of 0", 3, NOW, 1, [1, 2], [2, 0]),
            case("a gap with no count", 3, NOW, 1, [1, 2], [2]),
            case("gaps that do not parse", 1, NOW, 1, [], [], time_gaps=UNPARSABLE),
            case("both forms", 1, NOW, 1, [], [], times=array("INT64", "q", [NOW], 1)),
        ]
    }


if __name__ == "__main__":
    for make in (
        cards,
        envelopes,
        arrays,
        columns,
        times,
        keyed,
        tables,
        scopes,
        deal,
        receipts,
        disputes,
    ):
        Path(sys.argv[1], f"{make.__name__}.json").write_text(json.dumps(make(), indent=2) + "\n")
