"""Vectors on a keyed listing: its slots, its channel and its preview."""

import hashlib
import math

from common import LADDER, encoded


def slot(salt, key, records, width):
    word = int.from_bytes(hashlib.sha256(salt + key.encode()).digest()[:8], "little")
    return {"salt": encoded(salt), "id": key, "records": records, "width": width} | {
        "slot": word % (records * width)
    }


def channel(coding, records):
    scale, coarse, middle = {"slots/1": (40, 3, math.log(60)), "score/1": (100, 5, 7)}[coding]
    cost = min(0.45, max(0.1, scale / math.sqrt(records)))
    levels = [5 if rung <= coarse else 10 if rung <= middle else 20 for rung in LADDER]
    odds = [math.expm1(rung - cost) for rung in LADDER]
    own = [each / (each + k) for each, k in zip(odds, levels, strict=True)]
    keep = [round(min(own[at:]), 12) for at in range(len(own))]
    found = {"levels": levels, "keep": keep, "previewed": math.ceil(records / 8)}
    return {"coding": coding, "records": records} | found


def keyed():
    ids = ["1234", "C06585151", "c06585151", "ana@example.org", "Zoë 𠮷"]
    tables = [(bytes(range(16)), 24_013, 64), (bytes([255] * 16), 4_999_999, 16)]
    return {
        "slots": [slot(salt, key, *size) for salt, *size in tables for key in ids],
        "channels": [
            channel(coding, records)
            for coding in ("slots/1", "score/1")
            for records in (501, 24_013, 90_000, 1_000_000)
        ],
    }
