"""Rosters: a signed, versioned list of a market's members, which expires. No I/O.

Invariants of a `Roster`:
- the key on its signer's card signed it, and each member's card is signed by its own key;
- no two members have one id or one name.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.message import DecodeError

from peer.base import clock, limits, text
from peer.base.errors import VerificationError
from peer.protocol import cards
from peer.protocol.cards import Card, Identity, is_signed
from peer.v1 import roster_pb2 as pb

FILE_FORMAT = "peermarket roster 1"
MAX_MEMBERS = 2_000
_CONTEXT = b"peer.v1.Roster:"


@dataclass(frozen=True)
class Roster:
    name: str
    version: int
    issued_at: int
    expires_at: int
    signer: Card
    members: tuple[Card, ...]
    signed: pb.SignedRoster = field(repr=False, compare=False)

    @property
    def title(self) -> str:
        return f"version {self.version} of {self.signer.name}'s roster {self.name}"

    def check_current(self, now: int) -> None:
        if now >= self.expires_at:
            raise VerificationError(
                f"{self.title} expired at {clock.iso(self.expires_at)}; ask for a newer one"
            )
        if self.issued_at > now + limits.MAX_CLOCK_SKEW_SECONDS * limits.MICROS_PER_SECOND:
            raise VerificationError(f"{self.title} is dated ahead of this clock; synchronise both")

    def to_json(self) -> str:
        return cards.file_text(FILE_FORMAT, self.summary(), self.signed)

    def summary(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "version": self.version,
            "expires": clock.iso(self.expires_at),
            "signer": self.signer.summary(),
            "members": [card.summary() for card in self.members],
        }


def issue(identity: Identity, roster: pb.Roster) -> Roster:
    content = roster.SerializeToString()
    return verify(pb.SignedRoster(roster=content, signature=identity.sign(_CONTEXT + content)))


def from_json(content: str | bytes) -> Roster:
    complaint = "it is not a roster; its signer makes one with `peer roster`"
    document, signed = cards.parse_file(content, pb.SignedRoster, complaint)
    if document.get("format") != FILE_FORMAT:
        raise VerificationError(complaint)
    roster = verify(signed)
    if document != json.loads(roster.to_json()):
        raise VerificationError(f"{roster.title} is forged: it was edited after signing")
    return roster


def verify(signed: pb.SignedRoster) -> Roster:
    try:
        claimed = pb.Roster.FromString(signed.roster)
        signer = cards.verify(claimed.signer)
    except (DecodeError, VerificationError):
        raise VerificationError("the roster is forged or damaged: it names no signer") from None
    if not is_signed(signer.key, _CONTEXT + signed.roster, signed.signature):
        raise VerificationError(
            f"the roster {text.plain(claimed.name[: limits.MAX_NAME_CHARS])} is forged: "
            f"{signer.name} did not sign it"
        )
    if not text.is_name(claimed.name):
        raise VerificationError(f"a roster's name must be {text.NAME_RULE}")
    if not claimed.version or not 0 <= claimed.issued_at < claimed.expires_at < 2**57:
        raise VerificationError("a roster needs a version, and an expiry after its signing")
    if not 0 < len(claimed.members) <= MAX_MEMBERS:
        raise VerificationError(f"a roster has 1 to {MAX_MEMBERS:,} members")
    members = tuple(map(cards.verify, claimed.members))
    names: dict[str, Card] = {}
    for card in members:
        if (other := names.setdefault(card.name.casefold(), card)) is not card:
            raise VerificationError(
                f"two members are named {card.name} (ids {other.id} and {card.id}); "
                "have one change its `name`"
            )
    if len({card.id for card in members}) < len(members):
        raise VerificationError("the roster holds two cards of one peer")
    times = claimed.issued_at, claimed.expires_at
    return Roster(claimed.name, claimed.version, *times, signer, members, signed)
