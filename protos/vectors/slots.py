"""Vectors on a keyed listing: its slots, its channel, its preview, and commissions."""

import hashlib
import math

from common import LADDER, encoded

from peer.v1 import market_pb2 as pb


def slot(salt, key, records, width):
    word = int.from_bytes(hashlib.sha256(salt + key.encode()).digest()[:8], "little")
    return {"salt": encoded(salt), "id": key, "records": records, "width": width} | {
        "slot": word % (records * width)
    }


def channel(coding, records, most_cost=0.45):
    scale, coarse, middle = {"slots/1": (40, 3, math.log(60)), "score/1": (100, 5, 7)}[coding]
    cost = min(most_cost, max(0.1, scale / math.sqrt(records)))
    levels = [5 if rung <= coarse else 10 if rung <= middle else 20 for rung in LADDER]
    odds = [math.expm1(rung - cost) for rung in LADDER]
    own = [each / (each + k) for each, k in zip(odds, levels, strict=True)]
    keep = [round(min(own[at:]), 12) for at in range(len(own))]
    found = {"levels": levels, "keep": keep, "previewed": math.ceil(records / 8)}
    return {"coding": coding, "records": records} | found


def labels(rung):
    """The table's codes are 0, 1, 2, 0, 1, 2 and so on."""
    salt, codes = bytes(range(16)), (bytes(range(3)) * 2**19)[: 2**20]
    found = slot(salt, "ana@example.org", 2**20, 1)["slot"]
    return {
        "salt": encoded(salt),
        "digest": encoded(hashlib.sha256(salt + codes).digest()),
        "id": "Ana@Example.org",
        "side": codes[found],
        "epsilon": rung,
        "keep": round(math.expm1(rung - 0.2) / (math.expm1(rung - 0.2) + 3), 12),
    }


def acceptance(name, sound, price=500, rows=32, listing="risk", scorecard=("debt",)):
    scope = {"published": 32, "edges": [0, 32]}
    offer = {"listing": "risk", "epsilon": 3, "price": 500, "rows": 32, "scope": scope}
    contract = pb.Contract(offer=offer, firm=True, commission={"labels_digest": bytes(32)})
    columns = [{"name": each, "bins": ["empty"], "points": [0]} for each in scorecard]
    commitment = {
        "listing": {"name": listing, "rows": 32, "keyed_listing": {"scorecard": columns}},
        "offer": offer | {"price": price},
        "blocks": [{"start": 0, "end": 32, "rows": rows, "digest": bytes(32)}],
    }
    bodies = {"contract": contract, "acceptance": pb.Acceptance(commitment=commitment)}
    return {"name": name, "sound": sound} | {
        key: encoded(body.SerializeToString()) for key, body in bodies.items()
    }


def keyed():
    ids = ["1234", "C06585151", "c06585151", "ana@example.org", "Zoë 𠮷"]
    tables = [(bytes(range(16)), 24_013, 64), (bytes([255] * 16), 4_999_999, 16)]
    return {
        "slots": [slot(salt, key, *size) for salt, *size in tables for key in ids],
        "changes": [
            {"coding": coding, "keep": channel(coding.replace("-changes", ""), 1, 0)["keep"]}
            for coding in ("slots-changes/1", "score-changes/1")
        ],
        "labels": [labels(rung) for rung in (0.5, 3, 8)],
        "commissions": [
            acceptance("a sound acceptance", True),
            acceptance("under another offer", False, price=501),
            acceptance("of another listing", False, listing="other"),
            acceptance("with too few records", False, rows=31),
            acceptance("with no scorecard", False, scorecard=()),
        ],
        "channels": [
            channel(coding, records)
            for coding in ("slots/1", "score/1")
            for records in (501, 24_013, 90_000, 1_000_000)
        ],
    }
