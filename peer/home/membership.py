"""Signing and joining rosters, and passing newer rosters and cards from peer to peer."""

import logging
import random
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from google.protobuf.message import DecodeError

from peer.base import clock, limits
from peer.base.errors import InputError, PeerError, VerificationError
from peer.home import trust
from peer.home.home import Home
from peer.protocol import cards, rosters
from peer.protocol.cards import Card, Identity, peer_id
from peer.protocol.rosters import Roster
from peer.transport.channel import parse_proxy
from peer.transport.client import DistrustedError, RenewedError, ask_each
from peer.v1 import envelope_pb2
from peer.v1 import roster_pb2 as pb

log = logging.getLogger("peer")

SERVICE = "peer.v1.RosterService"
_TIMEOUT_SECONDS = 3
_ASKED_AT_ONCE = 4
_LONGEST_DAYS = 3_660


@dataclass(frozen=True)
class RosterRecord:
    name: str
    version: int
    signer: str
    signer_id: str
    expires: str
    members: int
    is_member: bool


def records(home: Home) -> list[RosterRecord]:
    return [
        RosterRecord(
            held.entry.subject,
            held.number,
            home.name_of(held.entry.peer),
            held.entry.peer,
            clock.iso(held.expires_at),
            len(held.members),
            home.identity.id in held.members,
        )
        for held in home.trust.rosters()
    ]


def sign(
    home: Home,
    given: Sequence[Card],
    name: str,
    days: float,
    *,
    keep: bool = False,
    remove: Sequence[str] = (),
) -> Roster:
    """Sign the next version of a roster. With `keep` or `remove`, it starts from the last one."""
    if not 0 < days <= _LONGEST_DAYS:
        raise InputError(f"a roster lasts over 0 and up to {_LONGEST_DAYS:,} days")
    refresh(home)  # a restored signer has forgotten its latest versions
    own = home.card()
    last = home.trust.newest(own.id, name)
    if (keep or remove) and not last:
        raise InputError(f"this peer has signed no roster named {name}; name every member's card")
    kept = rosters.verify(last.signed).members if last and (keep or remove) else ()
    members: dict[str, Card] = {}
    for card in (*kept, *given):
        # The card on file may have been renewed since.
        known = own if card.id == own.id else home.trust.known(card.id)
        versions = (card, members.get(card.id, card), cards.verify((known or card).signed))
        members[card.id] = max(versions, key=lambda version: version.issued_at)
    for leaver in remove:
        if not (leaving := trust.called(members.values(), leaver)):
            raise InputError(f"no one member is called {leaver}; give a member's name or id")
        del members[leaving.id]
    for card in members.values():
        trust.check_usable(card)
    now = clock.now()
    content = pb.Roster(
        name=name,
        version=last.number + 1 if last else 1,
        issued_at=now,
        expires_at=now + int(days * limits.MICROS_PER_DAY),
        signer=own.signed,
        members=[card.signed for card in members.values()],
    )
    roster = rosters.issue(home.identity, content)
    home.trust.adopt(roster)
    return roster


def check_joinable(home: Home, roster: Roster) -> None:
    home.trust.check_adoptable(roster)
    own = home.identity.id
    is_party = own in (roster.signer.id, *(card.id for card in roster.members))
    if not is_party and not home.trust.newest(roster.signer.id, roster.name):
        raise InputError(
            f"this peer is not on {roster.title}, so its members would refuse it; "
            "send its signer your `peer card`"
        )


def join(home: Home, roster: Roster) -> None:
    check_joinable(home, roster)
    home.trust.adopt(roster)


def leave(home: Home, name: str) -> RosterRecord:
    """By the roster's name, or its signer's id."""
    held = zip(home.trust.rosters(), records(home), strict=True)
    matches = [pair for pair in held if name in (*pair[0].key, "/".join(pair[0].key))]
    if len(matches) != 1:
        names = ", ".join("/".join(roster.key) for roster in home.trust.rosters()) or "none"
        raise InputError(f"no one roster is called {name}; this peer holds: {names}")
    home.trust.leave(matches[0][0])
    return matches[0][1]


def audience(home: Home) -> list[Card]:
    """Who may have news for this peer, or lack its own."""
    parties = {peer for roster in home.trust.rosters() for peer in roster.parties}
    has_renewed = bool(home.retired_identities())
    let_in = (*home.trust.cards(), *home.trust.guests())
    return [card for card in let_in if has_renewed or card.id in parties]


def spread(home: Home) -> dict[str, str]:
    """Exchange news with everyone. Return those who were not reached, each with why."""
    everyone = audience(home)
    missed = _sync_each(home, [card for card in everyone if card.address])
    return missed | {card.name: "it has no address" for card in everyone if not card.address}


def refresh(home: Home) -> None:
    """Exchange news with a few others at a time, until one of them answers.

    Two are the next by id, so that news goes round everyone, and the rest are random, for speed.
    """
    own = home.identity.id
    ring = sorted((c for c in audience(home) if c.address), key=lambda c: (c.id < own, c.id))
    waiting = [*ring[:2], *random.sample(ring[2:], len(ring[2:]))]
    for few in (waiting[:_ASKED_AT_ONCE], waiting[_ASKED_AT_ONCE : 8 * _ASKED_AT_ONCE]):
        if len(_sync_each(home, few)) < len(few):
            return


def news_for(home: Home, peer: str, theirs: Iterable[pb.HeldRoster] = ()) -> pb.News:
    ranks = {(held.signer, held.name): (held.version, held.issued_at) for held in theirs}
    news = pb.News(cards=[home.card().signed])
    for held in home.trust.rosters():
        if peer not in held.parties:
            continue
        (signer, name), rank = held.key, (held.number, held.issued_at)
        news.held.add(signer=signer, name=name, version=held.number, issued_at=held.issued_at)
        signed = held.signed
        if ranks.get(held.key, rank) < rank and clock.now() < held.expires_at:
            news.rosters.append(signed)
        listed = pb.Roster.FromString(signed.roster)
        for card in (listed.signer, *listed.members):
            claimed = envelope_pb2.Card.FromString(card.card)
            known = home.trust.known(peer_id(claimed.key))
            if known and known.issued_at > claimed.issued_at:
                news.cards.append(known.signed)
    return news


def absorb(home: Home, sender: Card, news: pb.News) -> None:
    """Take what is signed and newer. The rest is logged, and spoils nothing else."""
    joined = {roster.key for roster in home.trust.rosters()}
    for signed in news.rosters[: len(joined)]:
        try:
            roster = rosters.verify(signed)
            if (roster.signer.id, roster.name) in joined and home.trust.adopt(roster):
                log.info("%s passed on %s", sender.name, roster.title)
        except VerificationError as error:
            log.warning("refused a roster from %s: %s", sender.name, error)
    for card in news.cards[: rosters.MAX_MEMBERS + 2]:
        with suppress(DecodeError, VerificationError):
            claimed = envelope_pb2.Card.FromString(card.card)
            known = home.trust.known(peer_id(claimed.key))
            is_later = known and claimed.issued_at > known.issued_at
            if is_later and home.trust.renew(cards.verify(card)):
                log.info("%s has a new certificate or address", claimed.name)


def _sync_each(home: Home, others: Sequence[Card]) -> dict[str, str]:
    outcomes = ask_each(lambda card: _sync(home, card), others)
    return {card.name: str(why) for card, why in outcomes if isinstance(why, PeerError)}


def _sync(home: Home, card: Card) -> None:
    try:
        heard = _tell(home, card, news_for(home, card.id))
    except RenewedError:
        if (renewed := _renewed(home, card)).certificate == card.certificate:
            raise
        card, heard = renewed, _tell(home, renewed, news_for(home, card.id))
    absorb(home, card, heard)
    if (news := news_for(home, card.id, heard.held)).rosters:
        _tell(home, card, news)


def _renewed(home: Home, card: Card) -> Card:
    """Ask for a peer's new card, which it cannot bring to a peer that has no address.

    Whoever answers is told nothing, and is believed only in what the peer's own key has signed.
    """
    from peer.transport.grpc_link import unverified_certificate

    proxy = parse_proxy(home.settings.proxy)
    with suppress(PeerError):
        shown = unverified_certificate(card, _TIMEOUT_SECONDS, proxy)
        absorb(home, card, _tell(home, replace(card, certificate=shown), pb.News()))
    return home.trust.known(card.id) or card


def _tell(home: Home, card: Card, news: pb.News) -> pb.News:
    def call(identity: Identity) -> pb.News:
        with closing(home.dial(card, _TIMEOUT_SECONDS, SERVICE, identity=identity)) as link:
            return link.call("Sync", news, pb.News).reply.body

    # A peer that has not heard of a renewal lets in only an earlier certificate.
    *newer, oldest = home.identity, *home.retired_identities()
    for identity in newer:
        with suppress(DistrustedError):
            return call(identity)
    return call(oldest)
