"""The package against the vectors that every implementation is tested with."""

import json
from base64 import b64decode
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from peer import kinds, ladder
from peer.base.errors import ProtocolError, VerificationError
from peer.conformance.probe import CALLS
from peer.data.mixed import read_columns
from peer.data.source import Source
from peer.home.holdings import Delivery, Holding
from peer.kinds.columns import held, wire
from peer.kinds.columns.audit import check_cells
from peer.kinds.columns.codes import SCHEMES, Cells, Runs
from peer.kinds.keyed import labels
from peer.kinds.keyed.wire import preview_records
from peer.privacy import slots
from peer.privacy.schema import Field, Schema
from peer.protocol import arrays, cards, envelope, offers, receipts, scopes
from peer.protocol.cards import Identity, new_tls_pem
from peer.protocol.commitments import Committed, label_digest
from peer.protocol.envelope import STATUS_OF, RefusalError
from peer.protocol.states import contract_in_force
from peer.seller import scoping
from peer.v1 import array_pb2, envelope_pb2, market_pb2
from peer.v1 import market_pb2 as pb
from peer.v1.keyed_pb2 import LabelTable
from peer.valuation.checks import Verdict

ROOT = Path(__file__).parents[1]


def load(name):
    return json.loads((ROOT / "protos" / "vectors" / f"{name}.json").read_text())


def each(name, key="cases"):
    return pytest.mark.parametrize("case", load(name)[key], ids=lambda case: case.get("name"))


@each("cards")
def test_cards(case):
    if case["valid"]:
        assert json.loads(cards.from_json(json.dumps(case["file"])).to_json()) == case["file"]
    else:
        with pytest.raises(VerificationError):
            cards.from_json(json.dumps(case["file"]))


@each("envelopes")
def test_envelopes(case):
    given = load("envelopes")
    sender = cards.from_json(json.dumps(given["sender"]))
    signed = envelope_pb2.Signed.FromString(b64decode(case["signed"]))
    try:
        request = envelope.verify(signed, market_pb2.PriceOffer, sender, given["recipient"])
        envelope.check_fresh(request.header, given["now"])
        reason = ""
    except RefusalError as refusal:
        reason = envelope_pb2.Reason.Name(refusal.reason)
    assert reason == case["reason"]


def test_signing_gives_the_plain_envelope():
    given = load("envelopes")
    pem = Ed25519PrivateKey.from_private_bytes(b64decode(given["sender_seed"])).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    signed = envelope.sign(
        Identity(pem, new_tls_pem(given["sender"]["id"], given["now"])),
        given["recipient"],
        market_pb2.PriceOffer.FromString(b64decode(given["offer"])),
        b64decode(given["request_id"]),
        given["now"],
    )
    assert signed.SerializeToString() == b64decode(given["cases"][0]["signed"])


@each("arrays")
def test_arrays(case):
    message = array_pb2.Array.FromString(b64decode(case["array"]))
    element = np.dtype(case["element_type"].lower()).type
    if case["values"] is None:
        with pytest.raises(ProtocolError):
            arrays.unpack(message, element, tuple(case["shape"]), "it")
    else:
        found = arrays.unpack(message, element, tuple(case["shape"]), "it")
        assert found.ravel().tolist() == case["values"]
        assert arrays.pack(found, element) == message


@pytest.mark.parametrize(
    ("coding", "case"),
    [
        (coding, case)
        for coding, scheme in SCHEMES.items()
        for case in load("columns")["cell_channels" if scheme.joint else "channels"]
    ],
)
def test_channels(coding, case):
    channels = SCHEMES[coding].noise(case["history_rows"], case["columns"]).channels
    found = [channels[rung] for rung in ladder.LADDER]
    assert [channel.levels for channel in found] == case["levels"]
    for channel, keep in zip(found, case["keep"], strict=True):
        assert keep - 1e-6 <= channel.keep <= keep + 1e-12


@each("columns", "previews")
def test_previews(case):
    times = case["first_time"] + case["stride"] * np.arange(len(case["shown"]))
    rows = Runs.of(case["step"], case["history_rows"]).preview_rows(times)
    assert rows.tolist() == [index for index, mark in enumerate(case["shown"]) if mark == "1"]
    assert len(rows)


def one_column(history_rows, centres=range(16), shares=(1 / 16,) * 16):
    listed = {
        "names": ["x"],
        "step": 1,
        "last_time": history_rows,
        "history_rows": history_rows,
        "filled": [history_rows],
        "centres": arrays.pack(np.array([centres], float), np.float64),
        "shares": arrays.pack(np.array([shares]), np.float64),
    }
    return market_pb2.Listing(rows=history_rows, column_listing=listed)


def cells_of(codes):
    return Cells(np.arange(len(codes)), np.array(codes, np.uint8)[:, None])


def exported(*deliveries):
    """As `peer export` writes them."""
    found = held.Bought.of(Holding("seller", deliveries))
    return found.signal.values.ravel()


@each("times")
def test_times(case):
    cells = market_pb2.Chunk.FromString(b64decode(case["chunk"])).columns.cells
    book = wire.unpack_description(one_column(9, range(16), [1 / 16] * 16)).codebooks()[1.0]
    if case["times"]:
        assert (
            list(map(str, wire.unpack_cells(cells, book, is_delivery=True).times)) == case["times"]
        )
    else:
        with pytest.raises(ProtocolError):
            wire.unpack_cells(cells, book, is_delivery=True)


@each("columns", "decodings")
def test_decodings(case):
    codes = np.repeat(np.arange(len(case["counts"])), case["counts"])
    chunk = market_pb2.Chunk(columns={"cells": wire.pack_cells(cells_of(codes))})
    listing = one_column(case["history_rows"], case["centres"], case["shares"])
    found = exported(Delivery(listing, case["epsilon"], [chunk]))
    assert found == pytest.approx(np.array(case["values"])[codes], rel=1e-3)


@each("columns", "agreements")
def test_agreements(case):
    books = wire.unpack_description(one_column(case["history_rows"])).codebooks()
    shown, sold, size = books[case["preview_epsilon"]], books[case["epsilon"]], case["cells"]

    def passes(agreed):
        came = cells_of([0] * agreed + [sold.levels - 1] * (size - agreed))
        return check_cells(cells_of([0] * size), shown, came, sold).verdict != Verdict.FAILED

    assert passes(case["fewest"])
    assert passes(case["most"])
    assert not passes(case["fewest"] - 1)
    assert case["most"] == size or not passes(case["most"] + 1)


@each("scopes", "counts")
def test_counts(case):
    keys = np.array(case["keys"])

    def within(published, edges):
        return scopes.Spans.from_wire(edges).hold(keys) & (np.arange(len(keys)) < published)

    levels = np.zeros(len(keys), np.uint8)
    for deal in sorted(case["settled"], key=lambda deal: deal["epsilon"]):
        levels[within(deal["published"], deal["edges"])] = scopes.level(deal["epsilon"])
    count = scopes.Count.of(levels[within(**case["scope"])])
    assert list(count.rows) == case["rows"]
    assert count.new(case["epsilon"]) == pytest.approx(case["new"])


@each("scopes", "samples")
def test_samples(case):
    def offer(deal):
        scope = market_pb2.Scope(published=case["records"], edges=deal["edges"])
        return market_pb2.PriceOffer(epsilon=deal["epsilon"], scope=scope)

    keys, paid = np.arange(case["records"]), np.zeros(case["records"], np.uint8)
    for deal in case["settled"]:
        paid[slice(*deal["edges"])] = scopes.level(deal["epsilon"])
    new, *others = (
        scoping.rising(keys, paid, offer(deal), len(keys))
        for deal in (case["contract"], *case["disputable"])
    )
    assert scoping.is_within_sample(new, others, len(keys)) == case["sample"]


def test_the_worked_deal():
    given, calls = load("deal"), {}
    learner, seller = (cards.from_json(json.dumps(given[who])) for who in ("learner", "seller"))
    for call in given["calls"]:
        asked, answered = CALLS[call["call"]]
        request, *replies = (
            envelope_pb2.Signed.FromString(b64decode(each))
            for each in (call["request"], *call["replies"])
        )
        bodies = [envelope.verify(each, answered, seller, learner.id).body for each in replies]
        body = envelope.verify(request, asked, learner, seller.id).body
        calls.setdefault(call["call"], []).append((body, bodies))
    listing, whole = calls["Describe"][0][1][0].listings[0], calls["Offer"][0][0]
    contracts, deliveries = [contract for contract, _ in calls["Agree"]], []
    for contract, (_, chunks), (paid, _) in zip(
        contracts, calls["Deliver"], calls["Settle"], strict=True
    ):
        assert offers.is_part(contract.offer, whole)
        receipts.check_settlement(contract, paid)
        data = [Committed(contract).opened(chunk, kinds.of(listing)) for chunk in chunks]
        deliveries.append(Delivery(listing, whole.epsilon, data))
    assert [scopes.Count(tuple(count.rows)).new(3) for _, (count,) in calls["Count"]] == [240, 80]
    assert [(each.offer.price, each.firm) for each in contracts] == [(334, False), (666, True)]
    assert calls["Measure"][0][1][0].columns.cells.times.shape == [16]
    assert exported(*deliveries) == pytest.approx(given["values"], rel=1e-3)


@each("keyed", "slots")
def test_slots(case):
    hashed = slots.hashes(b64decode(case["salt"]), [case["id"]])
    assert slots.slots_of(hashed, case["records"] * case["width"]).tolist() == [case["slot"]]


@each("keyed", "channels")
def test_keyed_channels(case):
    channels = [
        slots.noise(case["records"], case["coding"] == "score/1").channels[rung]
        for rung in ladder.LADDER
    ]
    assert [channel.levels for channel in channels] == case["levels"]
    assert [float(channel.keep) for channel in channels] == pytest.approx(case["keep"], abs=1e-6)
    assert preview_records(case["records"]) == case["previewed"]


@each("keyed", "changes")
def test_channels_of_changes(case):
    channels = slots.change_noise(case["coding"] == "score-changes/1").channels
    keeps = [float(channels[rung].keep) for rung in ladder.LADDER]
    assert keeps == pytest.approx(case["keep"], abs=1e-6)


@each("keyed", "labels")
def test_labels(case):
    table = LabelTable(salt=b64decode(case["salt"]), codes=(bytes(range(3)) * 2**19)[: 2**20])
    assert label_digest(table) == b64decode(case["digest"])
    assert labels.look_up(table, [case["id"]]).tolist() == [case["side"]]
    assert labels.channels().channels[case["epsilon"]].keep == pytest.approx(case["keep"], abs=1e-6)


@each("keyed", "commissions")
def test_commissions(case):
    bodies = {key: {"body": b64decode(case[key])} for key in ("contract", "acceptance")}
    with nullcontext() if case["sound"] else pytest.raises(ProtocolError):
        assert len(Committed(contract_in_force(pb.Receipt(**bodies))).due) == 1


@each("tables")
def test_table_encodings(case, tmp_path):
    columns = load("tables")["columns"]
    names = [column["name"] for column in columns]
    lines = [[*names, "y"], *[[1, "a", 1]] * 3, [*case["row"], 1]]
    (path := tmp_path / "a.csv").write_text("".join(f"{a},{b},{y}\n" for a, b, y in lines), "utf-8")
    fields = (
        Field(c["name"], tuple(c.get("knots", ())), tuple(c.get("categories", ()))) for c in columns
    )
    found = Schema(tuple(fields)).encode(read_columns(Source(data=path), names))[-1]
    assert found == pytest.approx(case["vector"], abs=1e-6)


@each("disputes")
def test_disputes(case):
    assert receipts.verify(json.dumps(case["file"]), kinds.of).at_fault == case["at_fault"]


@each("receipts")
def test_receipts(case):
    if case["valid"]:
        assert receipts.verify(json.dumps(case["file"])).outcome == case["file"]["outcome"]
        evidence = market_pb2.Receipt.FromString(b64decode(case["file"]["signed"]))
        assert json.loads(receipts.to_json(evidence)) == case["file"]
    else:
        with pytest.raises(VerificationError):
            receipts.verify(json.dumps(case["file"]))


@pytest.mark.parametrize("name", envelope_pb2.Reason.keys()[1:])
def test_the_spec_and_the_proto_give_each_reason_its_status(name):
    status = STATUS_OF[envelope_pb2.Reason.Value(name)]
    spec = (ROOT / "docs" / "protocol.md").read_text("utf-8").splitlines()
    row = next(line for line in spec if line.startswith(f"| `{status}` |"))
    assert f"`{name.removeprefix('REASON_')}`" in row.split("|")[2]
    proto = (ROOT / "protos" / "peer" / "v1" / "envelope.proto").read_text("utf-8")
    assert proto.split(f"  {name} =")[0].rsplit(";", 1)[1].lstrip().startswith(f"// {status}:")
