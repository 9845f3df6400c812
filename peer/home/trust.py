"""Whom a peer trusts: the cards that its owner gave it, and the members of the rosters it joined.

Invariants:
- the owner's `untrust` outranks every roster, until the owner trusts that peer again;
- an older card or roster never replaces a newer one;
- no two trusted peers have one name here, and a name that the owner trusted stays that peer's;
- a guest, such as a roster's signer, may exchange rosters and cards, and nothing else.
"""

import logging
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache

from peer.base import clock, limits
from peer.base.errors import InputError, VerificationError
from peer.home.events import Event, Trusted, Untrusted
from peer.home.ledger import Entry, Ledger
from peer.protocol import cards
from peer.protocol.cards import Card, Identity
from peer.protocol.rosters import MAX_MEMBERS, Roster
from peer.v1 import envelope_pb2 as pb
from peer.v1.roster_pb2 import SignedRoster

log = logging.getLogger("peer")

_ID = re.compile("[0-9a-f]{32}")
_NEVER = 2**63
_CARDS_A_DAY = 24  # from each peer, or one could fill this ledger with them


class Introduced(Event, name="introduced"):
    """A card that came in a roster or from the network. By itself it gives no trust."""


class Rostered(Event, name="rostered"):
    """A version of a roster, which is the evidence. The entry's peer and subject name it."""

    number: int
    issued_at: int
    expires_at: int
    members: list[str]
    departed: list[str]  # since the version that was held before

    @property
    def key(self) -> tuple[str, str]:
        return self.entry.peer, self.entry.subject

    @property
    def signed(self) -> SignedRoster:
        return SignedRoster.FromString(self.entry.evidence)

    @property
    def parties(self) -> set[str]:
        """The departed are among them, so that they can learn that they are."""
        return {self.entry.peer, *self.members, *self.departed}


class Left(Event, name="left"):
    """The owner has stopped following a roster."""


_EVENTS = tuple(event.name for event in (Trusted, Untrusted, Introduced, Rostered, Left))


def is_called(card: Card, name_or_id: str) -> bool:
    """What looks like an id is never taken for a name, or a peer could pose as another."""
    if _ID.fullmatch(name_or_id):
        return card.id == name_or_id
    return card.name.casefold() == name_or_id.casefold()


def called(among: Iterable[Card], name_or_id: str) -> Card | None:
    """The one card that goes by it, unless none or several do."""
    matches = [card for card in among if is_called(card, name_or_id)]
    return matches[0] if len(matches) == 1 else None


def is_listed(card: Card, allowed: Iterable[str]) -> bool:
    """For an access list. A peer chooses its own name, so only one that the owner saw counts."""
    return any(
        entry == card.id or (card.is_named_by_owner and is_called(card, entry)) for entry in allowed
    )


@lru_cache(maxsize=2 * MAX_MEMBERS)  # each change reads every card again
def _card(evidence: bytes) -> Card:
    return cards.verify(pb.SignedCard.FromString(evidence))


class _View:
    """What the ledger's entries say of trust, while the clock stays between two expiries."""

    def __init__(self, entries: list[Entry], owner: str, now: int) -> None:
        self.seen = entries[-1].seq if entries else 0
        self.known: dict[str, Card] = {}  # everyone's latest card
        self.by_hand: dict[str, str] = {}  # the name that each was trusted under
        self.barred: set[str] = set()
        self.rosters: dict[tuple[str, str], Rostered] = {}
        for entry in entries:
            self._apply(entry)
        expiries = [roster.expires_at for roster in self.rosters.values()]
        self.since = max((at for at in expiries if at <= now), default=0)  # a clock may go back
        self.until = min((at for at in expiries if at > now), default=_NEVER)
        usable = self.known.keys() - self.barred - {owner}
        current = [r for r in self.rosters.values() if now < r.expires_at and owner in r.members]
        vouched = dict.fromkeys([*self.by_hand, *(peer for r in current for peer in r.members)])
        self.trusted = self._named(peer for peer in vouched if peer in usable)
        parties = {peer for roster in self.rosters.values() for peer in roster.parties}
        self.guests = {peer: self.known[peer] for peer in parties & usable - self.trusted.keys()}

    def _apply(self, entry: Entry) -> None:
        if entry.event in (Trusted.name, Introduced.name):
            self.known[entry.peer] = _card(entry.evidence)
        if entry.event == Trusted.name:
            self.by_hand.setdefault(entry.peer, self.known[entry.peer].name)
            self.barred.discard(entry.peer)
        elif entry.event == Untrusted.name:
            self.by_hand.pop(entry.peer, None)
            self.barred.add(entry.peer)
        elif entry.event == Rostered.name:
            self.rosters[entry.peer, entry.subject] = Rostered.of(entry)
        elif entry.event == Left.name:
            self.rosters.pop((entry.peer, entry.subject), None)

    def _named(self, peers: Iterable[str]) -> dict[str, Card]:
        """Their cards, by id. A name that is taken gains the start of its peer's id."""
        by_name: dict[str, Card] = {}
        for card in map(self.known.__getitem__, peers):
            name = card.name
            while name.casefold() in by_name:
                name += f"-{card.id[:8]}"
            is_named = self.by_hand.get(card.id, "").casefold() == name.casefold()
            by_name[name.casefold()] = replace(card, name=name, is_named_by_owner=is_named)
        return {card.id: card for card in by_name.values()}


class Trust:
    """A view of the ledger that follows changes made by other processes."""

    def __init__(
        self, ledger: Ledger, identity: Callable[[], Identity], own_card: Callable[[], Card]
    ) -> None:
        self._ledger = ledger
        self._identity, self._own_card, self._owner = identity, own_card, identity().id
        self._view = _View([], self._owner, clock.now())
        self._callers: tuple[_View, Identity, Mapping[bytes, Card]] | None = None

    def _current(self) -> _View:
        view, now = self._view, clock.now()
        if self._ledger.latest(*_EVENTS) != view.seen or not view.since <= now < view.until:
            with self._ledger.transaction(writes=False):  # so that no older view replaces this one
                view = self._view = _View(self._ledger.entries(*_EVENTS), self._owner, now)
        return view

    def by_certificate(self) -> Mapping[bytes, Card]:
        """The trusted peers, the guests and the owner itself."""
        view, identity, built = self._current(), self._identity(), self._callers
        if built is None or built[0] is not view or built[1] is not identity:
            own = replace(self._own_card(), is_named_by_owner=True)
            callers = (own, *view.trusted.values(), *view.guests.values())
            built = self._callers = view, identity, {card.certificate_pem: card for card in callers}
        return built[2]

    def is_guest(self, peer: str) -> bool:
        """Of a caller that `by_certificate` has just given."""
        return peer != self._owner and peer not in self._view.trusted

    def cards(self) -> list[Card]:
        return list(self._current().trusted.values())

    def guests(self) -> list[Card]:
        return list(self._current().guests.values())

    def rosters(self) -> list[Rostered]:
        """The newest version of each that this peer has joined or signed, expired or not."""
        return list(self._current().rosters.values())

    def lapse(self, held: Rostered) -> tuple[str, str] | None:
        """Why a roster that this peer holds gives it no trust, and the remedy."""
        title, signer = f"the roster {held.entry.subject}", self.known(held.entry.peer)
        name = (signer or self._own_card()).name
        if self._owner not in (held.entry.peer, *held.members):
            cause = f"this peer is not on version {held.number} of {title}"
            return cause, f"ask {name} to add it, or run `peer leave`"
        if held.expires_at <= clock.now():
            cause = f"{title} expired at {clock.iso(held.expires_at)}"
            remedy = f"{name} runs `peer roster --keep`, or this peer `peer leave`"
            return f"{cause}, so its members are not trusted", remedy
        return None

    def lapses(self) -> list[str]:
        return ["; ".join(lapse) for lapse in map(self.lapse, self.rosters()) if lapse]

    def sellers(self, names: Iterable[str] = ()) -> list[Card]:
        """The peers of these names, or else every trusted peer that can be dialled."""
        named = {card.id: card for card in map(self.find, names)}
        for card in named.values():
            if not card.address:
                raise InputError(f"{card.name}'s card has no address; ask it for one that has")
        if named:
            return list(named.values())
        found, lapses = [card for card in self.cards() if card.address], self.lapses()
        if not found:
            advice = "no seller is trusted yet; run `peer trust` on a seller's card, or `peer join`"
            raise InputError("; also, ".join(lapses) or advice)
        for lapse in lapses:
            log.warning("%s", lapse)
        return found

    def as_ids(self, allowed: list[str] | None) -> list[str] | None:
        """An access list, with each trusted peer's name replaced by its id."""
        trusted = self.cards()
        return allowed and [card.id if (card := called(trusted, x)) else x for x in allowed]

    def known(self, peer: str) -> Card | None:
        """The latest card of a peer that is trusted, or once was, or is on a roster."""
        view = self._current()
        return view.trusted.get(peer) or view.known.get(peer)

    def find(self, name_or_id: str) -> Card:
        trusted = self.cards()
        if found := called(trusted, name_or_id):
            return found
        for held in self.rosters():
            members = filter(None, map(self.known, held.members))
            if (lapse := self.lapse(held)) and called(members, name_or_id):
                raise InputError("; ".join(lapse))
        names = ", ".join(card.name for card in trusted[:20]) or "none yet; run `peer trust`"
        raise InputError(f"no one trusted peer is called {name_or_id}; trusted: {names}")

    def add(self, new_cards: Iterable[Card]) -> list[Card]:
        """Trust all of these cards or, on an error, none. The owner's own is passed over."""
        with self._ledger.transaction():
            holders = {card.name.casefold(): card.id for card in self.cards()}
            latest = dict(self._current().known)
            added = [card for card in new_cards if card.id != self._owner]
            for card in added:
                check_usable(card)
                if holders.setdefault(card.name.casefold(), card.id) != card.id:
                    raise InputError(
                        f"another trusted peer is named {card.name}; "
                        f"if this card replaces it, first run `peer untrust {card.name}`"
                    )
                held = latest.get(card.id, card)
                if card.issued_at < held.issued_at and not _is_alike(card, held):
                    raise InputError(f"a newer card of {card.name} is known; ask for a current one")
                latest[card.id] = card
                evidence = card.signed.SerializeToString()
                Trusted().record(self._ledger, card.id, card.name, evidence)
        return added

    def remember(self, card: Card) -> None:
        """Keep a card, for the ledger and its receipts. Its peer is neither trusted nor barred."""
        check_usable(card)
        if not self.known(card.id):
            self._introduce(self._current(), card)

    def remove(self, name_or_id: str) -> Card:
        guest = None if called(self.cards(), name_or_id) else called(self.guests(), name_or_id)
        card = guest or self.find(name_or_id)
        Untrusted().record(self._ledger, card.id, card.name)
        return card

    def renew(self, card: Card) -> bool:
        """Take a later certificate or address of a peer that is let in. Say if it was news."""
        with self._ledger.transaction():
            view = self._current()
            if card.id not in view.trusted and card.id not in view.guests:
                return False
            today = self._ledger.count(
                Introduced.name, peer=card.id, since=clock.now() - limits.MICROS_PER_DAY
            )
            is_same_name = card.name == view.known[card.id].name
            return is_same_name and today < _CARDS_A_DAY and self._introduce(view, card)

    def check_adoptable(self, roster: Roster) -> None:
        roster.check_current(clock.now())
        held = self.newest(roster.signer.id, roster.name)
        if held and (roster.version, roster.issued_at) < (held.number, held.issued_at):
            raise VerificationError(
                f"{roster.title} is rolled back: this peer has had the newer version {held.number}"
            )

    def adopt(self, roster: Roster) -> bool:
        """Hold this version of a roster from now on. Say if it was news."""
        key, rank = (roster.signer.id, roster.name), (roster.version, roster.issued_at)
        with self._ledger.transaction():
            self.check_adoptable(roster)
            view, held = self._current(), self.newest(*key)
            if held and rank == (held.number, held.issued_at) and key in view.rosters:
                return False
            for card in {card.id: card for card in (*roster.members, roster.signer)}.values():
                self._introduce(view, card)
            members = [card.id for card in roster.members]
            departed = sorted({*held.members} - {*members}) if held else []
            event = Rostered(*rank, roster.expires_at, members, departed)
            event.record(self._ledger, *key, roster.signed.SerializeToString())
        return True

    def newest(self, signer: str, name: str) -> Rostered | None:
        """Of all the versions ever held, so that leaving a roster does not forget them."""
        held = self._current().rosters.get((signer, name))
        return held or next(reversed(Rostered.read(self._ledger, peer=signer, subject=name)), None)

    def leave(self, roster: Rostered) -> None:
        Left().record(self._ledger, *roster.key)

    def _introduce(self, view: _View, card: Card) -> bool:
        held = view.known.get(card.id)
        if held and (
            card.issued_at <= held.issued_at
            or (_is_alike(card, held) if card.name == held.name else card.id in view.by_hand)
        ):
            return False
        if card.id == self._owner or _fault(card):
            return False
        Introduced().record(self._ledger, card.id, card.name, card.signed.SerializeToString())
        return True


def check_usable(card: Card) -> None:
    if fault := _fault(card):
        raise InputError(fault)


def _fault(card: Card) -> str | None:
    if card.certificate.not_valid_after_utc < clock.to_datetime(clock.now()):
        return f"{card.name}'s certificate has expired; ask for a new card"
    ahead = (card.issued_at - clock.now()) // limits.MICROS_PER_SECOND
    if ahead > limits.MAX_CLOCK_SKEW_SECONDS:  # it would outrank its successors
        return (
            f"{card.name}'s card is dated {ahead} s ahead of this clock; "
            "synchronise both clocks, and ask for a new card"
        )
    return None


def _is_alike(card: Card, other: Card) -> bool:
    return (card.certificate, card.address) == (other.certificate, other.address)
