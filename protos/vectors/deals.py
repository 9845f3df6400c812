"""Vectors on deals: the worked deal of docs/protocol.md, receipts, and firm disputes."""

import math
import struct
from datetime import UTC, datetime

from common import (
    HOUR,
    LEARNER,
    NOW,
    OFFER,
    OTHER,
    REQUEST_ID,
    SECOND,
    SELLER,
    cases,
    encoded,
    flipped,
    sha256,
)
from series import at_rung, decoded, preview

from peer.v1 import columns_pb2, envelope_pb2
from peer.v1 import market_pb2 as pb

ROWS, BLOCK_ROWS, EPSILON = 96, 16, 3
START = NOW - 160 * HOUR
TIMES = [START + row * HOUR for row in range(ROWS)]
CODES = [sha256(bytes([row]))[0] % 4 for row in range(ROWS)]
CENTRES, SHARES = [float(level) for level in range(16)], [1 / 16] * 16
SAMPLED, OTHERS = (1, 4), (0, 2, 3, 5)


def array(element, code, values, *shape):
    data = struct.pack(f"<{len(values)}{code}", *values)
    return {"element_type": f"ELEMENT_TYPE_{element}", "shape": shape, "data": data}


def cells(rows, codes=CODES):
    return {
        "times": array("INT64", "q", [TIMES[row] for row in rows], len(rows)),
        "codes": array("UINT8", "B", [codes[row] for row in rows], len(rows), 1),
    }


def rows_of(block):
    return range(block * BLOCK_ROWS, (block + 1) * BLOCK_ROWS)


def edge(block):
    return START + block * BLOCK_ROWS * HOUR


def sealed(block, content=None):
    sold = cells(rows_of(block))
    if block % 2:  # either form may be used in any chunk
        gaps = columns_pb2.TimeGaps(first=edge(block), unit=HOUR, gaps=[1], counts=[BLOCK_ROWS - 1])
        sold = {"time_gaps": gaps.SerializeToString(), "codes": sold["codes"]}
    data = pb.Chunk(columns={"cells": sold}).SerializeToString()
    return {"block": content or data, "salt": sha256(f"salt {block}".encode())[:16]}


def digest(chunk):
    return sha256(chunk["salt"] + chunk["block"])


LISTING = pb.Listing(
    name="wind",
    rows=ROWS,
    preview_epsilon=EPSILON,
    for_sale=True,
    scopes=True,
    column_listing={
        "names": ["speed"],
        "step": HOUR,
        "first_time": TIMES[0],
        "last_time": TIMES[-1],
        "history_rows": ROWS,
        "filled": [ROWS],
        "centres": array("FLOAT64", "d", CENTRES, 1, 16),
        "shares": array("FLOAT64", "d", SHARES, 1, 16),
    },
)


def terms(blocks, price):
    edges = [edge(b) for b in range(7) if (b in blocks) != (b - 1 in blocks)]
    return pb.PriceOffer(
        listing=LISTING.name,
        epsilon=EPSILON,
        price=price,
        bonus_rate=0.5,
        max_sellers=1,
        rows=BLOCK_ROWS * len(blocks),
        scope={"published": ROWS, "edges": edges},
    )


WHOLE = terms(range(6), 1_000)


def commitment(first=None):
    chunks = [sealed(0, first), *map(sealed, range(1, 6))]
    blocks = [
        {"start": edge(at), "end": edge(at + 1), "rows": BLOCK_ROWS, "digest": digest(chunk)}
        for at, chunk in enumerate(chunks)
    ]
    return pb.Commitment(listing=LISTING, offer=WHOLE, blocks=blocks)


def header_of(signed):
    return envelope_pb2.Header.FromString(signed.header)


def reply(request, answer):
    return SELLER.sign(
        LEARNER,
        answer,
        sent_at=NOW + 1_900_000,
        request_id=header_of(request).request_id,
        request_digest=sha256(request.header),
    )


def name_of(contract):
    return sha256(contract.SerializeToString()).hex()


def deal():
    """The learner already holds the first 48 rows at ε = 1."""
    calls = []

    def call(method, message, *answers):
        request = LEARNER.sign(SELLER, message, request_id=bytes([len(calls) + 1] * 16))
        replies = [reply(request, answer) for answer in answers]
        calls.append(
            {"call": method, "request": encoded(request), "replies": list(map(encoded, replies))}
        )
        return request, *replies

    def count(scope, half):
        request = pb.CountRequest(listing=LISTING.name, scope=scope)
        call("Count", request, pb.RecordCount(rows=[half, 0, half] + [0] * 9))

    def buy(blocks, price, bonus, shapley):
        contract = pb.Contract(
            offer_id=header_of(offer).request_id,
            offer=terms(blocks, price),
            nonce=sha256(bytes(blocks)),
            commitment=committed,
            firm=blocks is OTHERS,
        )
        name = name_of(contract)
        call("Agree", contract, pb.Acceptance(deal=name))
        chunks = [
            pb.Chunk(deal=name, index=index, last=block == blocks[-1], **sealed(block))
            for index, block in enumerate(blocks)
        ]
        call("Deliver", pb.DeliveryRequest(deal=name), *chunks)
        paid = pb.Settlement(
            deal=name, outcome=pb.OUTCOME_SETTLED, amount=price + bonus, shapley=shapley
        )
        call(
            "Settle", paid, pb.Countersignature(settlement_digest=sha256(paid.SerializeToString()))
        )

    marks = preview("", HOUR, ROWS, START, HOUR)["shown"][:ROWS]
    shown = cells([row for row, mark in enumerate(marks) if mark == "1"])
    call("Describe", pb.CatalogRequest(), pb.Catalog(listings=[LISTING]))
    query = pb.Query(listing=LISTING.name, columns={}, preview_epsilon=EPSILON, edition=0)
    call("Measure", query, pb.MeasurementResponse(columns={"cells": shown}))
    count(WHOLE.scope, 48)
    offer, _ = call("Offer", WHOLE, pb.OfferAnswer(accepted=True))
    _, committed = call(
        "Commit", pb.CommitmentRequest(offer_id=header_of(offer).request_id), commitment()
    )
    count(terms(SAMPLED, 0).scope, 16)
    first_price = math.ceil(WHOLE.price * (16 * 3 + 16 * 2) / (48 * 3 + 48 * 2))
    buy(SAMPLED, first_price, 0, 0)
    buy(OTHERS, WHOLE.price - first_price, 150, 0.061)
    k, keep = at_rung(ROWS, 1, EPSILON)
    values = decoded(CENTRES, SHARES, keep, [CODES.count(code) for code in range(k)])
    return {
        "learner": LEARNER.card_file(),
        "seller": SELLER.card_file(),
        "calls": calls,
        "values": [values[code] for code in CODES],
    }


PLAIN = pb.Contract(offer_id=REQUEST_ID, offer=OFFER)


def receipt(outcome="settled", amount=1775, contract=PLAIN, says=None, **parts):
    signed, name, offer = LEARNER.sign(SELLER, contract), name_of(contract), contract.offer
    fields = {"deal": name, "outcome": f"OUTCOME_{outcome.upper()}", "amount": amount}
    stated = pb.Settlement(**fields | {"shapley": 0.061} | (says or {}))
    settlement = LEARNER.sign(SELLER, stated)
    evidence = {
        "learner": LEARNER.card(),
        "seller": SELLER.card(),
        "contract": signed,
        "acceptance": reply(signed, pb.Acceptance(deal=name)),
        "settlement": settlement,
        "countersignature": reply(
            settlement, pb.Countersignature(settlement_digest=sha256(settlement.body))
        ),
    } | parts
    closed_at = header_of(evidence["countersignature"] or settlement).sent_at
    return {
        "format": "peermarket receipt 1",
        "deal": name,
        "learner": LEARNER.name,
        "learner_id": LEARNER.id,
        "seller": SELLER.name,
        "seller_id": SELLER.id,
        "listing": offer.listing,
        "rows": offer.rows,
        "epsilon": offer.epsilon,
        "price": offer.price / 100,
        "terms_digest": offer.terms_digest.hex(),
        "outcome": outcome,
        "amount": amount / 100,
        "shapley": stated.shapley,
        "complaint": stated.complaint,
        "signed_at": f"{datetime.fromtimestamp(closed_at // SECOND, UTC):%Y-%m-%dT%H:%M:%SZ}",
        "signed": encoded(pb.Receipt(**evidence)),
    }


def firm(committed=None, signer=SELLER):
    quoted = signer.sign(LEARNER, committed or commitment())
    return pb.Contract(offer_id=REQUEST_ID, offer=terms(OTHERS, 666), commitment=quoted, firm=True)


def live(amount, floor=0, **says):
    contract = pb.Contract(offer_id=REQUEST_ID, offer=OFFER, floor=floor)
    contract.offer.live.after, contract.offer.live.through = NOW, NOW + OFFER.rows * HOUR
    return receipt(amount=amount, contract=contract, says=says)


def reckoned(amount, budget=200_000, **changes):
    """With no changes the surplus is 100,000 * 0.125 * 0.5 - 250 - 2,000, and the bonus 1,500."""
    pledge = pb.Pledge(salt=bytes(16), value=100_000, budget=budget).SerializeToString()
    contract = pb.Contract(offer_id=REQUEST_ID, offer=OFFER, pledge=sha256(pledge))
    shares = {"gain": 0.25, "gain_error": 0.125, "share": 0.5, "weight": 0.75}
    money = {"prices": 2_000, "samples": 250, "elsewhere": 400}
    reckoning = {"pledge": pledge, **shares, **money} | changes
    return receipt(amount=amount, contract=contract, says={"reckoning": reckoning})


def receipts():
    accepted, proof = pb.Acceptance(deal=receipt()["deal"]), [LEARNER.sign(SELLER, OFFER)]
    valid = {
        "settled": receipt(),
        "disputed": receipt("disputed", 0, says={"complaint": "rows are missing"}),
        "lapsed": receipt("lapsed", 0),
        "live, paid for 1,000 of 8,760 ticks": live(143, ticks=1_000),
        "live, paid its floor": live(500, 500, ticks=1_000),
        "live, no tick and so no floor": live(0, 500),
        "live, with its counted times": live(1, ticks=2, counted=[NOW + 1, NOW + 2 * HOUR + 1]),
        "reckoned, less 2 for rounding": reckoned(OFFER.price + 1_498),
        "reckoned, within the budget": reckoned(OFFER.price + 448, budget=6_000),
        "reckoned, with no surplus": reckoned(OFFER.price, gain=-0.5),
        "firm": receipt(contract=firm()),
        "firm dispute, not countersigned": receipt("disputed", 0, firm(), countersignature=None),
    }
    broken = {
        "amount edited in the file": receipt() | {"amount": 1.0},
        "extra key in the file": receipt() | {"paid": True},
        "underpaid": receipt(amount=OFFER.price - 1),
        "live, rounded down": live(142, ticks=1_000),
        "live, under its floor": live(499, 500, ticks=1_000),
        "live, counted times with no ticks": live(0, counted=[NOW + 1, NOW + HOUR]),
        "live, counted times that fall": live(1, ticks=1, counted=[NOW + HOUR, NOW + 1]),
        "ticks in a deal that is not live": receipt(says={"ticks": 1}),
        "dispute with an amount": receipt("disputed"),
        "proof in a dispute that is not firm": receipt("disputed", 0, says={"proof": proof}),
        "proof with no dispute": receipt(contract=firm(), says={"proof": proof}),
        "proof of four messages": receipt("disputed", 0, firm(), {"proof": proof * 4}),
        "short of its reckoning": reckoned(OFFER.price + 1_497),
        "short of what the budget allows": reckoned(OFFER.price + 447, budget=6_000),
        "reckoning with another pledge": reckoned(9_000, pledge=b""),
        "reckoning with less than its own price": reckoned(9_000, prices=OFFER.price - 1),
        "reckoning with a weight over 1": reckoned(9_000, weight=1.5),
        "no outcome": receipt("unspecified", 0),
        "settlement of another deal": receipt(says={"deal": "0" * 64}),
        "acceptance of another deal": receipt(
            acceptance=SELLER.sign(LEARNER, pb.Acceptance(deal="0" * 64))
        ),
        "acceptance for another peer": receipt(acceptance=SELLER.sign(OTHER, accepted)),
        "countersignature of something else": receipt(
            countersignature=SELLER.sign(LEARNER, pb.Countersignature())
        ),
        "no countersignature": receipt(countersignature=None),
        "dispute that is not firm, not countersigned": receipt(
            "disputed", 0, countersignature=None
        ),
        "firm and settled, not countersigned": receipt(contract=firm(), countersignature=None),
        "another seller's card": receipt(seller=OTHER.card()),
    }
    return {"cases": cases("file", valid, broken)}


def dispute(contract, *proof):
    says = {"complaint": "the delivery is at fault", "proof": proof}
    return receipt("disputed", 0, contract, says, countersignature=None)


def column_disputes():
    def chunk(contract=None, signer=SELLER, **changes):
        contract = contract or firm()
        message = pb.Chunk(**{"deal": name_of(contract), **sealed(0)} | changes)
        return dispute(contract, signer.sign(LEARNER, message))

    def as_committed(content):
        return chunk(firm(commitment(content)), block=content)

    def holding(rows, codes=CODES):
        return as_committed(pb.Chunk(columns={"cells": cells(rows, codes)}).SerializeToString())

    def refusal(reason, deal=None, answers=True):
        request = LEARNER.sign(SELLER, pb.DeliveryRequest(deal=deal or name_of(firm())))
        answered = request if answers else LEARNER.sign(SELLER, OFFER)
        return dispute(firm(), request, reply(answered, envelope_pb2.Refusal(reason=reason)))

    changed = envelope_pb2.REASON_LISTING_CHANGED
    return {
        "seller": {
            "another block": chunk(block=flipped(sealed(0)["block"])),
            "another salt": chunk(salt=bytes(16)),
            "a block out of its place": chunk(index=1),
            "ends early": chunk(last=True),
            "a block too many": chunk(index=4, last=True),
            "committed to a row too few": holding(range(15)),
            "committed to other times": holding(range(1, 17)),
            "committed to a time twice": holding([0, *range(15)]),
            "committed to codes past the rung's levels": holding(range(16), [4] * 16),
            "committed to what does not parse": as_committed(b"\xff"),
            "withheld": refusal(changed),
        },
        "learner": {
            "no proof": dispute(firm()),
            "a sound chunk": chunk(),
            "a sound last chunk": chunk(index=3, last=True, **sealed(5)),
            "a chunk of another deal": chunk(deal="0" * 64, salt=bytes(16)),
            "a chunk that the seller did not sign": chunk(signer=OTHER, salt=bytes(16)),
            "a commitment that the seller did not sign": chunk(firm(signer=OTHER), salt=bytes(16)),
            "a refusal that withholds nothing": refusal(envelope_pb2.REASON_WRONG_STATE),
            "a refusal for another deal": refusal(changed, deal="0" * 64),
            "a refusal of another request": refusal(changed, answers=False),
        },
    }


def row_disputes():
    """16 features and two classes make 186 values. A gap of 1 is far past any noise."""
    centre = array("FLOAT32", "f", [0] * 16, 16)
    listed = {"dimension": 16, "classes": ["a", "b"], "centre": centre, "radius": 1}
    listing = pb.Listing(
        name="rows", rows=5_000, preview_epsilon=1, scopes=True, row_listing=listed
    )
    whole = {"listing": "rows", "max_sellers": 1, "rows": 5_000, "epsilon": 3}
    whole["scope"] = {"published": 5_000, "edges": [0, 1]}

    def data(value):
        return {"rows": {"values": array("FLOAT32", "f", [value] * 186, 186)}}

    block = sealed(0, pb.Chunk(**data(0)).SerializeToString())
    blocks = [{"start": 0, "end": 1, "rows": 5_000, "digest": digest(block)}]
    quoted = SELLER.sign(LEARNER, pb.Commitment(listing=listing, offer=whole, blocks=blocks))
    contract = pb.Contract(offer=whole, commitment=quoted, firm=True)
    sample = pb.Contract(offer=whole | {"epsilon": 1.5}, commitment=quoted)

    def against(deal, value=1):
        return dispute(
            contract,
            SELLER.sign(LEARNER, pb.Chunk(deal=name_of(contract), last=True, **block)),
            LEARNER.sign(SELLER, sample),
            SELLER.sign(LEARNER, pb.Chunk(deal=deal, last=True, **data(value))),
        )

    return {
        "seller": {
            "rungs of two draws": against(name_of(sample)),
            "one rung sold as two": against(name_of(sample), 0),
        },
        "learner": {"a lower rung of another deal": against("0" * 64)},
    }


def disputes():
    return {
        "cases": [
            {"name": name, "kind": kind, "at_fault": at_fault, "file": file}
            for kind, groups in (("columns", column_disputes()), ("rows", row_disputes()))
            for at_fault, group in groups.items()
            for name, file in group.items()
        ]
    }
