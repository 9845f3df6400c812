"""Whom a peer trusts: the cards that its owner gave it, and nobody else."""

import re
import threading
from collections.abc import Iterable, Mapping

from peer.base import clock, limits
from peer.base.errors import InputError
from peer.home.events import Trusted, Untrusted
from peer.home.ledger import Ledger
from peer.protocol import cards
from peer.protocol.cards import Card
from peer.v1 import envelope_pb2 as pb

_ID = re.compile("[0-9a-f]{32}")


def is_called(card: Card, name_or_id: str) -> bool:
    """What looks like an id is never taken for a name, or a peer could pose as another."""
    if _ID.fullmatch(name_or_id):
        return card.id == name_or_id
    return card.name.casefold() == name_or_id.casefold()


class Trust:
    """A view of the ledger that follows changes made by other processes."""

    def __init__(self, ledger: Ledger, owner: Card) -> None:
        self._ledger = ledger
        self._owner = owner
        self._lock = threading.Lock()
        self._seen = 0
        self._known: dict[str, Card] = {}  # the latest card of everyone ever trusted
        self._trusted: dict[str, Card] = {}
        self._by_certificate: Mapping[bytes, Card] = {owner.certificate_pem: owner}

    def _refresh(self) -> None:
        if self._ledger.latest(Trusted.name, Untrusted.name) == self._seen:
            return
        changes = self._ledger.entries(Trusted.name, Untrusted.name, after=self._seen)
        with self._lock:
            trusted, seen = dict(self._trusted), self._seen
            for entry in (entry for entry in changes if entry.seq > self._seen):
                if entry.event == Trusted.name:
                    card = cards.verify(pb.SignedCard.FromString(entry.evidence))
                    trusted[card.id] = self._known[card.id] = card
                else:
                    trusted.pop(entry.peer, None)
                seen = entry.seq
            callers = (self._owner, *trusted.values())
            self._by_certificate = {card.certificate_pem: card for card in callers}
            self._trusted, self._seen = trusted, seen

    def by_certificate(self) -> Mapping[bytes, Card]:
        """The trusted peers and the owner itself."""
        self._refresh()
        return self._by_certificate

    def cards(self) -> list[Card]:
        self._refresh()
        return list(self._trusted.values())

    def known(self, peer: str) -> Card | None:
        """The latest card of a peer that is trusted, or once was."""
        self._refresh()
        return self._known.get(peer)

    def find(self, name_or_id: str) -> Card:
        trusted = self.cards()
        matches = [card for card in trusted if is_called(card, name_or_id)]
        if len(matches) != 1:
            names = ", ".join(card.name for card in trusted[:20]) or "none yet; run `peer trust`"
            raise InputError(f"no one trusted peer is called {name_or_id}; trusted: {names}")
        return matches[0]

    def add(self, new_cards: Iterable[Card]) -> list[Card]:
        """Trust all of these cards or, on an error, none. The owner's own is passed over."""
        with self._ledger.transaction():
            holders = {card.name.casefold(): card.id for card in self.cards()}
            latest = dict(self._known)
            added = [card for card in new_cards if card.id != self._owner.id]
            for card in added:
                if card.certificate.not_valid_after_utc < clock.to_datetime(clock.now()):
                    raise InputError(f"{card.name}'s certificate has expired; ask for a new card")
                ahead = (card.issued_at - clock.now()) // limits.MICROS_PER_SECOND
                if ahead > limits.MAX_CLOCK_SKEW_SECONDS:  # it would outrank its successors
                    raise InputError(
                        f"{card.name}'s card is dated {ahead} s ahead of this clock; "
                        "synchronise both clocks, and ask for a new card"
                    )
                if holders.setdefault(card.name.casefold(), card.id) != card.id:
                    raise InputError(
                        f"another trusted peer is named {card.name}; "
                        f"if this card replaces it, first run `peer untrust {card.name}`"
                    )
                held = latest.get(card.id, card)
                same = (held.certificate, held.address) == (card.certificate, card.address)
                if card.issued_at < held.issued_at and not same:
                    raise InputError(f"a newer card of {card.name} is known; ask for a current one")
                latest[card.id] = card
                evidence = card.signed.SerializeToString()
                Trusted().record(self._ledger, card.id, card.name, evidence)
        return added

    def remove(self, name_or_id: str) -> Card:
        card = self.find(name_or_id)
        Untrusted().record(self._ledger, card.id, card.name)
        return card
