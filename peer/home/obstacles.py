"""What stops two peers from trading, each with its cause and its remedy.

The words name both parties, so that either's operator can read them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from peer.base import clock, limits, money
from peer.base.files import disk_fault
from peer.base.text import counted
from peer.home import reconciling
from peer.home.deals import Deal
from peer.home.events import Accused, Answered, Cleared, Countersigned, Paid
from peer.home.home import Home
from peer.home.trust import is_called, is_listed
from peer.protocol.cards import Card
from peer.protocol.states import State

_NOTICE_MICROS = 14 * limits.MICROS_PER_DAY
_DEBTS_NAMED = 3
_LEEWAY, _GRACE_MICROS = 1.5, 600 * limits.MICROS_PER_SECOND  # as in deploy/alerts.yaml


@dataclass(frozen=True)
class Obstacle:
    peer: str  # the other party's name, or empty
    cause: str
    remedy: str


@dataclass(frozen=True)
class FeedAge:
    """Of a listing that grows, or of a model's updates."""

    name: str
    last: int  # by the clock, when it last gained a row
    interval: int  # how long it usually waits for one

    @property
    def has_stopped(self) -> bool:
        return clock.now() - self.last > _LEEWAY * self.interval + _GRACE_MICROS


def credit(home: Home, learner: Card) -> Obstacle | None:
    """The obstacle on a learner whose bad debts and arrears pass this seller's credit limit."""
    debts = home.deals.bad_debts(learner.id, clock.now())
    late = [deal for deal in _arrears(home, learner.id) if deal.id not in {d.id for d in debts}]
    # A dispute over a free deal still counts, hence at least one minor unit each.
    total = sum(max(deal.contract.offer.price, 1) for deal in debts)
    if total + sum(deal.unpaid for deal in late) <= money.to_minor(home.settings.credit_limit):
        return None
    seller, name = home.settings.name, learner.name
    causes = [f"deal {deal.id[:12]} {_why_bad(deal)}" for deal in debts]
    causes += [
        f"deal {deal.id[:12]} has {money.to_major(deal.unpaid):,.2f} unpaid past its due date"
        for deal in late
    ]
    remedy = f"{seller} runs `peer clear {learner.id}`, or raises `credit_limit`"
    if not debts:
        remedy = f"{name} pays, and {seller} records that with `peer paid`"
    elif all(deal.is_open for deal in debts):
        remedy = f"{name} runs `peer settle`"
    elif any(deal.is_live and deal.state is State.SETTLED for deal in debts):
        remedy += f"; if rows come late, {name} raises `deadline`, or {seller} declares a `delay`"
    debts_named = counted(len(causes), "overdue or disputed debt")
    cause = f"{seller} refuses {name}'s offers over {debts_named}"
    return Obstacle(name, f"{cause}: {'; '.join(causes[:_DEBTS_NAMED])}", remedy)


def _arrears(home: Home, learner: str) -> list[Deal]:
    as_of = home.ledger.latest(Paid.name, Countersigned.name, Cleared.name)
    return [deal for deal in _unpaid(home, learner, as_of) if deal.is_in_arrears(clock.now())]


@lru_cache(maxsize=64)  # each round of a negotiation asks the same
def _unpaid(home: Home, learner: str, _as_of: int) -> list[Deal]:
    if home.identity.id not in home.deals.payment_signers():
        return []
    deals, cleared = home.deals.all("seller", learner), home.deals.cleared_through(learner)
    return [deal for deal in deals if deal.unpaid and deal.entries[-1].seq > cleared]


def _why_bad(deal: Deal) -> str:
    closed, paid = deal.latest(Countersigned), deal.settlement
    if deal.state is State.DISPUTED:
        return f"was disputed ({paid.complaint[:100]})"
    if closed is None:
        return "was delivered, and never settled"
    return (
        f"paid {money.to_major(paid.amount):,.2f} for {paid.ticks:,} live rows, "
        f"though {closed.sent:,} were sent in time"
    )


def currencies(own: str, other: str, theirs: str) -> Obstacle | None:
    if own == theirs:
        return None
    cause = f"{other} counts money in {theirs or 'no named currency'}"
    remedy = "set one `currency` in both peer.toml files"
    return Obstacle(other, f"{cause}, and this peer in {own or 'no named currency'}", remedy)


def against(home: Home, other: Card) -> Iterator[Obstacle]:
    """Why this peer will not trade with another. The other may be told all of it."""
    own, name = home.settings.name, other.name
    if obstacle := credit(home, other):
        yield obstacle
    allowance, day_ago = home.settings.offers_per_day, clock.now() - limits.MICROS_PER_DAY
    if home.ledger.count(Answered.name, peer=other.id, since=day_ago) >= allowance:
        cause = f"{own} has answered {name}'s {allowance} offers of the last day"
        yield Obstacle(name, cause, f"wait, or {own} raises `offers_per_day`")
    cleared = home.deals.cleared_through(other.id)
    if accused := Accused.read(home.ledger, peer=other.id, after=cleared):
        when = clock.iso(accused[-1].entry.at)
        cause = f"{own} leaves {name} out, for failing an audit at {when}"
        remedy = f"{own} runs `peer clear {other.id}`, or passes --include-failed"
        yield Obstacle(name, cause, remedy)


def faults(home: Home) -> Iterator[Obstacle]:
    """What keeps this home from trading at all, or with a whole market."""
    if fault := disk_fault(home.path):
        cause = f"nothing can be recorded in {home.path}, as {fault}"
        yield Obstacle("", cause, "make room, as `peer prune` does, or let it be written to")
    if certificate_left(home) <= 0:
        yield Obstacle("", "this peer's certificate has expired", "run `peer renew`")
    for held in home.trust.rosters():
        if lapse := home.trust.lapse(held):
            yield Obstacle(home.name_of(held.entry.peer), *lapse)


def certificate_left(home: Home) -> int:
    return clock.from_datetime(home.identity.certificate.not_valid_after_utc) - clock.now()


def own(home: Home) -> Iterator[Obstacle]:
    """What is amiss in this home itself, or soon will be."""
    yield from faults(home)
    yield from _expiries(home)
    yield from _of_access_lists(home)
    for card in reconciling.unreconciled(home):
        cause = f"this home was restored, and {card.name} may hold deals that it has lost"
        yield Obstacle(card.name, cause, f"run `peer settle` while {card.name} is serving")


def _expiries(home: Home) -> Iterator[Obstacle]:
    if 0 < certificate_left(home) < _NOTICE_MICROS:
        yield Obstacle("", "this peer's certificate expires within 14 days", "run `peer renew`")
    for held in home.trust.rosters():
        notice = min(_NOTICE_MICROS, (held.expires_at - held.issued_at) // 4)
        if held.expires_at - clock.now() < notice and not home.trust.lapse(held):
            signer = home.name_of(held.entry.peer)
            cause = f"the roster {held.entry.subject} expires at {clock.iso(held.expires_at)}"
            yield Obstacle(signer, cause, f"{signer} runs `peer roster --keep`")


def _of_access_lists(home: Home) -> Iterator[Obstacle]:
    for listing in home.settings.seller:
        for key in ("may_measure", "may_buy"):
            allowed = getattr(listing, key) or ()
            for card in home.trust.cards():
                is_named = any(is_called(card, entry) for entry in allowed)
                if is_named and not is_listed(card, allowed):
                    cause = (
                        f"`{key}` of {listing.name} holds the name {card.name}, which lets in only "
                        "a peer that you trusted under that name yourself"
                    )
                    remedy = f"if you mean that peer, write its id {card.id}"
                    yield Obstacle(card.name, cause, remedy)
