import json
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from peer.base import clock
from peer.base.errors import InputError, VerificationError
from peer.protocol import cards, rosters
from peer.protocol.cards import Identity

OWNER = Identity.generate(clock.now())
CAN_SIGN_CERTIFICATES = x509.KeyUsage(True, False, False, False, False, True, False, False, False)


def card_with(subject=OWNER.id, name=OWNER.id, usage=cards.SIGNATURES_ONLY, critical=True, days=9):
    key, today = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    builder = (
        x509.CertificateBuilder()
        .subject_name(cards.tls_subject(subject))
        .issuer_name(cards.tls_subject(subject))
        .public_key(key.public_key())
        .serial_number(1)
        .not_valid_before(today - timedelta(days=10))
        .not_valid_after(today + timedelta(days=days))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(cards.tls_name(name))]), False)
    )
    if usage:
        builder = builder.add_extension(usage, critical)
    pem = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    return cards.issue(Identity(OWNER.signing_pem, pem), "farm", "example.org:1", clock.now())


def test_a_card_survives_its_file_however_it_is_saved():
    card = card_with()
    assert cards.from_json(card.to_json()) == card
    assert cards.from_json(card.to_json().replace("\n", "\r\n").encode("utf-16")) == card


@pytest.mark.parametrize(
    ("defect", "complaint"),
    [
        ({"usage": None}, "keyUsage"),
        ({"critical": False}, "could sign others"),
        ({"usage": CAN_SIGN_CERTIFICATES}, "could sign others"),
        ({"subject": "0" * 32}, "own id alone"),
        ({"name": "0" * 32}, "own id alone"),
    ],
)
def test_a_certificate_that_could_harm_other_peers_is_refused(defect, complaint):
    with pytest.raises(VerificationError, match=complaint):
        card_with(**defect)


@pytest.mark.parametrize("key", ["name", "id", "address"])
def test_an_edited_card_is_refused(key):
    document = json.loads(card_with().to_json()) | {key: "other:1"}
    with pytest.raises(VerificationError, match="edited"):
        cards.from_json(json.dumps(document))


@pytest.mark.parametrize(
    ("name", "address"), [("a\x1b[2J", ""), ("../a", ""), ("a\n", ""), ("a", "unix:/run/a.sock")]
)
def test_a_card_holds_only_a_plain_name_and_a_network_address(name, address):
    with pytest.raises(VerificationError):
        cards.issue(OWNER, name, address, 0)


def test_cards_are_trusted_all_or_none(market):
    good = market.peer("good").card()
    with pytest.raises(InputError, match="expired"):
        market.learner.trust(good, card_with(days=-1))
    assert market.learner.trusted() == []


def test_a_second_peer_cannot_take_a_trusted_name(market):
    market.learner.trust(market.peer("Farm").card())
    with pytest.raises(InputError, match="another trusted peer is named"):
        market.learner.trust(card_with())


def test_a_file_cannot_show_one_id_and_hold_another(market):
    own = market.learner
    for kind, file in ((cards, own.card()), (rosters, own.roster(own.card()))):
        assert kind.from_json(file.to_json()) == file
        with pytest.raises(VerificationError):
            kind.from_json(file.to_json().replace('"id":', '"id": "another", "id":', 1))
