"""Vectors on a column listing: its channel, its preview, decoding and counting."""

import math

from common import HOUR, LADDER, NOW, SECOND


def channel(history_rows, columns, coding="levels/1"):
    m, joint = history_rows / columns, coding == "cells/1"
    cost = min(0.45, max(250 / m, min(0.1, 8 / math.sqrt(m))))
    cost = min(0.45, max(0.1, 40 / math.sqrt(history_rows))) if joint else cost
    levels, keeps = [], [1]
    for rung in reversed(LADDER):
        b = (rung - cost) / (1 if joint else columns)
        passed = (
            [rung > e for e in (1.5, 3, math.log(60))] if joint else [b > e for e in (2.5, 4.5, 6)]
        )
        levels.append(2 ** (1 + sum(passed)))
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


def at_rung(history_rows, columns, epsilon):
    chain, rung = channel(history_rows, columns), LADDER.index(epsilon)
    return chain["levels"][rung], chain["keep"][rung]


def merged(fine, k):
    return [sum(fine[j * 16 // k : (j + 1) * 16 // k]) for j in range(k)]


def refitted(shares, keep, counts):
    k, total = len(counts), sum(counts) + len(counts) / 2
    ratios = []
    for count, listed in zip(counts, merged(shares, k), strict=True):
        seen = (count + 0.5) / total
        variance = seen * (1 - seen) / (total * keep**2)
        found = max(seen - (1 - keep) / k, 1e-12) / keep
        found = max(found - 4 * variance / found, 0)
        weight = variance / (variance + min(listed, 0.01) ** 2)
        ratios.append(weight + (1 - weight) * found / listed)
    scaled = [share * ratios[level * k // 16] for level, share in enumerate(shares)]
    return [share / sum(scaled) for share in scaled]


def decoded(centres, shares, keep, counts):
    k, shares = len(counts), refitted(shares, keep, counts)
    v = merged([share * centre for share, centre in zip(shares, centres, strict=True)], k)
    s, chance = merged(shares, k), (1 - keep) / k
    return [round((keep * v[j] + chance * sum(v)) / (keep * s[j] + chance), 9) for j in range(k)]


def decoding(name, history_rows, epsilon, centres, weights, counts):
    shares = [weight / sum(weights) for weight in weights]
    k, keep = at_rung(history_rows, 1, epsilon)
    assert k == len(counts)
    given = {"history_rows": history_rows, "epsilon": epsilon, "centres": centres, "shares": shares}
    values = decoded(centres, shares, keep, counts)
    return {"name": name, **given, "counts": counts, "values": values}


def decodings():
    even, skewed = [float(level) for level in range(16)], [1.5**level for level in range(16)]
    return [
        decoding("two levels", 8_760, math.log(10), even, [1] * 16, [4_300, 4_460]),
        decoding("shares that have drifted", 8_760, 3, even, [1] * 16, [200, 300, 900, 1_600]),
        decoding("a few rows", 8_760, 3, skewed, range(16, 0, -1), [5, 2, 0, 1]),
        decoding(
            "far levels that hold no value",
            8_760,
            8,
            skewed,
            [120] * 8 + [4] * 8,
            [1_092] * 8 + [3, 4, 2, 3, 5, 1, 3, 3],
        ),
    ]


def agreements(history_rows, preview_epsilon, epsilon, cells):
    """The fewest and the most agreeing cells that pass."""
    (k, low), (_, high) = (
        at_rung(history_rows, 1, rung) for rung in sorted((preview_epsilon, epsilon))
    )
    due = cells * min(low / high + (1 - low / high) / k, 1 - 1e-15)

    def surprise(agreed):
        pairs = ((agreed, due), (cells - agreed, cells - due))
        return sum(seen * math.log(seen / expected) for seen, expected in pairs if seen)

    passing = [agreed for agreed in range(cells + 1) if surprise(agreed) <= math.log(2 / 1e-5)]
    given = {"history_rows": history_rows, "preview_epsilon": preview_epsilon, "epsilon": epsilon}
    return {**given, "cells": cells, "fewest": passing[0], "most": passing[-1]}


def columns():
    shapes = ((100, 1), (1_000, 1), (5_000, 1), (8_760, 1), (8_760, 3), (20_000_000, 16))
    return {
        "channels": [channel(*shape) for shape in shapes],
        "cell_channels": [channel(rows, 3, "cells/1") for rows in (1_000, 20_000, 1_000_000)],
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
        "decodings": decodings(),
        "agreements": [
            agreements(8_760, math.log(10), epsilon, cells)
            for epsilon, cells in ((5, 1_088), (3, 272), (1, 1_088), (math.log(10), 1_088))
        ],
    }


def count(name, keys, settled, published, edges, epsilon):
    def has(place, published, edges):
        return place < published and sum(edge <= keys[place] for edge in edges) % 2

    rows, held_at = [0] * 12, (0, *LADDER)
    for place in range(len(keys)):
        if has(place, published, edges):
            held = [rung for rung, *scope in settled if has(place, *scope)]
            rows[held_at.index(max(held, default=0))] += 1
    new = sum(n * max(epsilon - held, 0) for n, held in zip(rows, held_at, strict=True))
    return {
        "name": name,
        "keys": keys,
        "settled": [dict(zip(("epsilon", "published", "edges"), d, strict=True)) for d in settled],
        "scope": {"published": published, "edges": edges},
        "rows": rows,
        "epsilon": epsilon,
        "new": round(new, 9),
    }


def sample(name, records, contract, *, settled=(), disputable=()):
    """Each deal is an ε, its first key and the key past its last. The keys run from 0."""

    def highest(key, deals):
        return max((rung for rung, start, end in deals if start <= key < end), default=0)

    def unpaid(deals):
        return sum(highest(key, deals) > highest(key, settled) for key in range(records))

    def spelt(deals):
        return [{"epsilon": rung, "edges": edges} for rung, *edges in deals]

    most = max(records * 3 // 10, records // 4 + 16)
    return {
        "name": name,
        "records": records,
        "settled": spelt(settled),
        "disputable": spelt(disputable),
        "contract": spelt([contract])[0],
        "sample": not unpaid([contract]) or unpaid([*disputable, contract]) <= most,
    }


def scopes():
    rising, late = list(range(0, 100, 10)), [50, 60, 70, 80, 0, 10, 90]
    return {
        "counts": [
            count("nothing held", rising, [], 10, [0, 91], 3),
            count("a range lacks its end", rising, [], 10, [10, 30, 35, 50], 1),
            count("only what was published", rising, [], 4, [-5, 1_000], 1),
            count("no range", rising, [], 10, [], 1),
            count("a grown listing", rising, [(3, 8, [0, 1_000])], 10, [0, 1_000], 3),
            count("the highest rung", rising, [(5, 10, [0, 30]), (1, 10, [0, 60])], 10, [0, 91], 3),
            count("earlier times published later", late, [(3, 4, [0, 75])], 7, [0, 85], 3.5),
        ],
        "samples": [
            sample("three in ten", 1_000, (3, 0, 300)),
            sample("one more", 1_000, (3, 0, 301)),
            sample("all at the lowest rung", 1_000, (0.5, 0, 1_000)),
            sample("a quarter and a block", 200, (3, 0, 66)),
            sample("one more than that", 200, (3, 0, 67)),
            sample("a second, unpaid", 1_000, (3, 250, 500), disputable=[(1, 0, 250)]),
            sample("the same records again", 1_000, (3, 0, 250), disputable=[(1, 0, 250)]),
            sample("a second, once paid", 1_000, (3, 0, 500), settled=[(3, 0, 250)]),
            sample("a rise of paid records", 1_000, (3, 0, 500), settled=[(1, 0, 500)]),
            sample("nothing new", 1_000, (1, 0, 9), settled=[(3, 0, 9)], disputable=[(3, 0, 999)]),
        ],
    }
