"""The operator's say over a running listing: approving contracts, and withdrawing records."""

from dataclasses import dataclass
from datetime import datetime

from peer import kinds, ladder
from peer.base import clock, zones
from peer.base.errors import InputError
from peer.home import draws
from peer.home.deals import Deal
from peer.home.draws import StoredBlock
from peer.home.events import Answered, Approved, Copied, Measured, Resumed, Withdrew
from peer.home.home import Home
from peer.home.ledger import Ledger
from peer.home.settings import SellerSettings
from peer.protocol.scopes import EVERYTHING, GREATEST_KEY, LEAST_KEY, Scope, Spans
from peer.protocol.states import State


@dataclass(frozen=True)
class Holder:
    """A peer that may already have some of the withdrawn records."""

    peer: str
    peer_id: str
    epsilon: float
    got: str  # "preview", or the id of the deal


@dataclass(frozen=True)
class Withdrawals:
    whole: bool
    ranges: list[tuple[int, int]]  # half-open, in microseconds


def as_drawn(settings: SellerSettings, first: StoredBlock) -> SellerSettings:
    """A listing keeps the spelling of its first draw, and that draw's default of `require_firm`."""
    kept = {"spelling": first.drew.reading.get("spelling", 2)}
    if "require_firm" not in settings.model_fields_set and not first.drew.firm_by_default:
        kept["require_firm"] = False
    return settings.model_copy(update=kept)


def withdrawals(ledger: Ledger, listing: str) -> Withdrawals:
    ranges = [(event.start, event.end) for event in Withdrew.read(ledger, subject=listing)]
    return Withdrawals(EVERYTHING.edges in ranges, ranges)


def withdraw(
    home: Home, listing: str, start: datetime | str | None, end: datetime | str | None
) -> list[Holder]:
    """Stop all future release of a listing, or of its times from `start` up to `end`.

    The draw stays in the ledger, since forgetting it would allow a second one.
    """
    blocks = draws.blocks(home.ledger, listing)
    if not blocks:
        names = sorted({b.entry.subject.partition("/")[0] for b in draws.blocks(home.ledger)})
        raise InputError(f"nothing was published as {listing}; use one of: {', '.join(names)}")
    reading = blocks[0].drew.reading
    zone = reading["timezone"]
    span = (
        LEAST_KEY if start is None else _micros(start, zone),
        GREATEST_KEY if end is None else _micros(end, zone),
    )
    if span[0] >= span[1]:
        raise InputError("the range to withdraw ends before it starts; swap its ends")
    if span != EVERYTHING.edges and not kinds.named(reading["kind"]).has_times:
        raise InputError(
            f"{listing} holds {reading['kind']}, which have no times; withdraw it whole"
        )
    with home.ledger.transaction():
        Withdrew(*span).record(home.ledger, subject=listing)
        deals = [d for d in home.deals.all("seller") if d.contract.offer.listing == listing]
        deals = [deal for deal in deals if Scope.of(deal.contract.offer).spans & Spans(span)]
        for deal in deals:
            # A live stream goes on, with the withdrawn rows empty.
            if (
                deal.is_open
                and not deal.was_delivered
                and (span == EVERYTHING.edges or not deal.is_live)
            ):
                home.deals.move(deal, State.LAPSED)
        releases = [
            (event.entry.peer, event.epsilon, "preview")
            for event in Measured.read(home.ledger, subject=listing)
        ]
    home.mark_draws()
    releases += [(d.peer, d.contract.offer.epsilon, d.id) for d in deals if d.was_released]
    return [Holder(home.name_of(release[0]), *release) for release in dict.fromkeys(releases)]


def _micros(given: datetime | str, zone: str) -> int:
    time = clock.parsed(given)
    return clock.from_datetime(time if time.tzinfo else time.replace(tzinfo=zones.named(zone)))


def is_approved(ledger: Ledger, deal: Deal) -> bool:
    return bool(Approved.read(ledger, subject=deal.id))


def waiting(home: Home) -> list[Deal]:
    proposed = [deal for deal in home.deals.all("seller") if deal.state is State.PROPOSED]
    return [deal for deal in proposed if not is_approved(home.ledger, deal)]


def decide(home: Home, deal_id: str, *, approve: bool) -> Deal:
    with home.ledger.transaction():
        deal = home.deals.find(deal_id)
        if deal.role != "seller" or deal.state is not State.PROPOSED:
            raise InputError(f"deal {deal.id[:12]} is {deal.state}, and waits for no approval here")
        if not approve:
            if deal.contract.HasField("commission") and is_approved(home.ledger, deal):
                raise InputError(
                    f"the score of deal {deal.id[:12]} has been drawn, and is owed for"
                )
            return home.deals.move(deal, State.LAPSED)
        Approved().record(home.ledger, deal.peer, deal.id)
        return deal


def is_paused(home: Home) -> bool:
    """Whether the ledger came from a backup, and has neither been resumed nor served since."""
    used = home.ledger.latest(Resumed.name, Measured.name, Answered.name)
    return home.ledger.latest(Copied.name) > used or home.is_rolled_back


def known_at_backup(home: Home) -> dict[str, str]:
    """What a restored home would go on by. Empty for one that has nothing to resume."""
    labels = {"Labels": "a commission draws them again, if the original's draw is not known here"}
    if not is_paused(home):
        return labels if home.is_unresumed else {}
    home.mark_draws()
    (last,) = home.ledger.entries(after=home.ledger.latest(Copied.name) - 2, limit=1)

    def spelt(span: tuple[int, int]) -> str:
        ends = (clock.iso(end) if abs(end) < 2**62 else "any time" for end in span)
        return "all of it" if span == EVERYTHING.edges else " to ".join(ends)

    lines = {
        "Backed up": f"with the ledger's entries up to {clock.iso(last.at)}",
        "Trusted": ", ".join(card.name for card in home.trust.cards()) or "nobody",
    }
    for listing in home.settings.seller:
        withdrawn = "; ".join(map(spelt, withdrawals(home.ledger, listing.name).ranges))
        lines[f"Listing {listing.name}"] = (
            f"up to ε = {ladder.label(listing.top_rung)}; withdrawn: {withdrawn or 'nothing'}"
        )
    return lines | labels


def resume(home: Home) -> None:
    if home.is_unresumed or is_paused(home):
        home.mark_draws()
        Resumed().record(home.ledger)
