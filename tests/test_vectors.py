"""The package against the vectors that every implementation is tested with."""

import json
from base64 import b64decode
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from peer import ladder
from peer.base.errors import ProtocolError, VerificationError
from peer.privacy.response import channels
from peer.protocol import arrays, cards, envelope, receipts
from peer.protocol.identity import Identity, new_tls_pem
from peer.protocol.refusal import STATUS_OF, RefusalError
from peer.v1 import array_pb2, envelope_pb2, market_pb2
from peer.valuation.columns.runs import Runs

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


@each("columns", "channels")
def test_channels(case):
    found = [channels(case["history_rows"], case["columns"])[rung] for rung in ladder.LADDER]
    assert [channel.levels for channel in found] == case["levels"]
    for channel, keep in zip(found, case["keep"], strict=True):
        assert keep - 1e-6 <= channel.keep <= keep + 1e-12


@each("columns", "previews")
def test_previews(case):
    times = case["first_time"] + case["stride"] * np.arange(len(case["shown"]))
    rows = Runs.of(case["step"], case["history_rows"]).preview_rows(times)
    assert rows.tolist() == [index for index, mark in enumerate(case["shown"]) if mark == "1"]
    assert len(rows)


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
