"""The operator's say over a running listing: approving contracts, and withdrawing records."""

from dataclasses import dataclass
from datetime import datetime

from peer.base import clock
from peer.base.errors import InputError
from peer.home import draws
from peer.home.deals import Deal
from peer.home.home import Home
from peer.home.ledger import Ledger
from peer.protocol.states import State

APPROVED, MEASURED, WITHDREW = "approved", "measured", "withdrew"
_EARLIEST, _LATEST = -(2**63), 2**63 - 1


@dataclass(frozen=True)
class Holder:
    """A peer that may already have some of the withdrawn records."""

    peer: str
    peer_id: str
    epsilon: float
    got: str  # "preview", or the id of the deal


@dataclass(frozen=True)
class Withdrawals:
    count: int
    whole: bool
    ranges: list[tuple[int, int]]  # half-open, in microseconds


def withdrawals(ledger: Ledger, listing: str) -> Withdrawals:
    ranges = [(e.facts["start"], e.facts["end"]) for e in ledger.entries(WITHDREW, subject=listing)]
    return Withdrawals(len(ranges), (_EARLIEST, _LATEST) in ranges, ranges)


def withdraw(
    home: Home, listing: str, start: datetime | None, end: datetime | None
) -> list[Holder]:
    """Stop all future release of a listing, or of its times from `start` up to `end`.

    The draw stays in the ledger, since forgetting it would allow a second one.
    """
    blocks = draws.blocks(home.ledger, listing)
    if not blocks:
        names = sorted({block.entry.subject for block in draws.blocks(home.ledger)})
        raise InputError(f"nothing was published as {listing}; use one of: {', '.join(names)}")
    reading = blocks[0].entry.facts["reading"]
    zone = reading.get("timezone", "UTC")
    span = (_micros(start, zone) if start else _EARLIEST, _micros(end, zone) if end else _LATEST)
    if span[0] >= span[1]:
        raise InputError("the range to withdraw ends before it starts; swap its ends")
    if span != (_EARLIEST, _LATEST) and reading["kind"] == "rows":
        raise InputError(f"{listing} holds rows, which have no times; withdraw it whole")
    with home.ledger.transaction():
        home.ledger.append(WITHDREW, subject=listing, facts={"start": span[0], "end": span[1]})
        deals = [d for d in home.deals.all("seller") if d.contract.offer.listing == listing]
        for deal in deals:
            if deal.state in (State.PROPOSED, State.AGREED):
                home.deals.move(deal, State.LAPSED)
        releases = [
            (entry.peer, entry.facts["epsilon"], "preview")
            for entry in home.ledger.entries(MEASURED, subject=listing)
        ]
    releases += [(d.peer, d.contract.offer.epsilon, d.id) for d in deals if d.was_delivered]
    return [Holder(home.name_of(release[0]), *release) for release in dict.fromkeys(releases)]


def _micros(time: datetime, zone: str) -> int:
    from peer.data.tables import zones  # it loads Arrow, which a daemon has no use for

    return clock.from_datetime(time if time.tzinfo else time.replace(tzinfo=zones.named(zone)))


def is_approved(ledger: Ledger, deal: Deal) -> bool:
    return bool(ledger.entries(APPROVED, subject=deal.id))


def waiting(home: Home) -> list[Deal]:
    proposed = [deal for deal in home.deals.all("seller") if deal.state is State.PROPOSED]
    return [deal for deal in proposed if not is_approved(home.ledger, deal)]


def decide(home: Home, deal_id: str, *, approve: bool) -> Deal:
    with home.ledger.transaction():
        deal = home.deals.find(deal_id)
        if deal.facts["role"] != "seller" or deal.state is not State.PROPOSED:
            raise InputError(f"deal {deal.id[:12]} is {deal.state}, and waits for no approval here")
        if not approve:
            return home.deals.move(deal, State.LAPSED)
        home.ledger.append(APPROVED, deal.peer, deal.id)
        return deal
