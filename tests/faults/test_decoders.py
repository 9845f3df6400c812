"""Each decoder gives the truth or an error of ours, whatever is done to its input.

Ledgers and backups are in test_storage.py.
"""

import random
from contextlib import suppress

import numpy as np
import pytest
from cryptography.hazmat.primitives.serialization import Encoding

from peer.base.errors import InputError, ProtocolError, VerificationError
from peer.home import config
from peer.home.settings import LearnerSettings, PeerSettings, SellerSettings
from peer.protocol import arrays, cards, envelope, receipts
from peer.protocol.envelope import RefusalError
from peer.v1 import array_pb2, envelope_pb2
from peer.v1 import market_pb2 as pb
from tests.faults.mutations import EFFORT, apply, damaged, edits
from tests.support import Market


@pytest.fixture(scope="module")
def learner(tmp_path_factory):
    market = Market(tmp_path_factory.mktemp("decoders"))
    with market.stack:
        market.seller("farm")
        market.buy()
        yield market.learner


def check(decode, sound, error, count=300):
    truth, refusals = decode(sound), 0
    for content in damaged(sound, count):
        try:
            assert decode(content) == truth
        except error:
            refusals += 1
    assert refusals > count / 2


def test_cards(learner):
    check(cards.from_json, learner.card().to_json().encode(), VerificationError)


def test_cards_that_are_well_signed_but_wrong(learner):
    own = learner.home.identity
    sound = envelope_pb2.Card.FromString(learner.card().signed.card)
    wrong = [apply(sound, *edit) for edit in edits(sound)]
    wrong += [
        apply(sound, ["certificate"], ["set", der]) for der in damaged(sound.certificate, 300)
    ]
    for card in wrong:
        content = card.SerializeToString()
        signed = envelope_pb2.SignedCard(
            card=content, signature=own.sign(b"peer.v1.Card:" + content)
        )
        with suppress(VerificationError):
            accepted = cards.verify(signed)
            assert accepted.certificate.public_bytes(Encoding.DER) == sound.certificate


def test_receipts(learner):
    check(receipts.verify, learner.receipt().encode(), VerificationError, 200)


def test_transcripts(learner):
    def seller_of(content):  # a transcript that is cut between messages is still a true one
        return receipts.verify_transcript(content).seller_id

    sound = next(learner.home.path.rglob("measured-*")).read_bytes()
    check(seller_of, sound, VerificationError, 200)


def test_envelopes(learner):
    own, card = learner.home.identity, learner.card()
    sound = envelope.sign(own, own.id, pb.Acceptance(deal="d" * 64), bytes(16), 0)

    def decode(content):
        signed = envelope.parse(envelope_pb2.Signed, content)
        return envelope.verify(signed, pb.Acceptance, card, own.id).body

    check(decode, sound.SerializeToString(), RefusalError)


def test_arrays():
    rng, decoded = random.Random(0), 0
    for _ in range(2_000 * EFFORT):
        shape = rng.choices([0, 1, 2, 3, 2**31, 2**32 - 1], k=rng.randrange(4))
        data = rng.randbytes(rng.choice([0, 1, 4, 8, 12, 16, 24]))
        message = array_pb2.Array(element_type=rng.randrange(6), shape=shape, data=data)
        element = rng.choice([np.uint8, np.int64, np.float32, np.float64])
        with suppress(ProtocolError):
            array = arrays.unpack(message, element, (None,) * len(shape), "it")
            assert np.isfinite(array).all()
            assert arrays.pack(array, element) == message
            decoded += 1
    assert decoded > 20


SETTINGS = """name = "farm"
[[seller]]
name = "x"
data = "x.csv"
columns = ["x"]
epsilon = 4.1
{seller}
[learner]
data = "y.csv"
target = "y"
{learner}
"""
ODD_VALUES = [
    *("nan", "inf", "-1", "0", "1e308", "9" * 30, "true", "1979-05-27", "[]", "[[]]", "[nan, 1]"),
    *('""', '"\\u0001"', '"~/x"', '"../.."', "{}", "{a = 1}", "[{}]"),
    *('"\\u0000"', '"~no-such-user/x"'),
]


@pytest.mark.slow
def test_settings(tmp_path):
    path = tmp_path / "peer.toml"
    plain = SETTINGS.format(seller="", learner="")
    cases = list(damaged(plain.encode(), 100))
    for table, model in (
        ("seller", SellerSettings),
        ("learner", LearnerSettings),
        ("", PeerSettings),
    ):
        for key in model.model_fields:
            others = "\n".join(row for row in SETTINGS.split("\n") if not row.startswith(f"{key} "))
            for value in ODD_VALUES:
                lines = {"seller": "", "learner": "", "": "", table: f"{key} = {value}\n"}
                cases.append((lines.pop("") + others.format(**lines)).encode())
    complaints = []
    for content in cases:
        path.write_bytes(content)
        try:
            config.load(PeerSettings, path)
        except InputError as error:
            complaints.append(str(error))
    assert len(complaints) > len(cases) / 2
    assert all(str(path) in complaint for complaint in complaints)
