"""What a seller has released and is owed, from its ledger alone."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from peer import kinds, ladder
from peer.base import money
from peer.base.text import counted
from peer.home import draws
from peer.home.deals import Deal
from peer.home.events import Drew, Measured, Withdrew
from peer.home.home import Home
from peer.home.ledger import Entry
from peer.home.settings import SellerSettings
from peer.kinds.base import Kind
from peer.kinds.selling import Block
from peer.protocol.scopes import NOTHING
from peer.protocol.states import State, price_for
from peer.report import wording
from peer.seller import controls, live_draws, prices
from peer.seller.prices import OfferTally, Tariff
from peer.v1 import market_pb2 as pb


@dataclass(frozen=True)
class Release:
    at: int
    peer: str
    peer_id: str
    listing: str
    epsilon: float
    what: str
    sold: bool


@dataclass(frozen=True)
class Withdrawal:
    at: int
    start: int | None
    end: int | None


@dataclass(frozen=True)
class Listing:
    name: str
    kind: Kind
    unit: str  # what ε protects
    records: int
    tariff: Tariff | None  # if it is still in peer.toml
    listed_at: float  # any trusted peer may read the listing, unrecorded
    own_delta: float  # of one draw
    drawn: float  # no later sale can pass this
    repeated: float | None  # the total over several draws of the same records, if there were
    releases: list[Release]
    withdrawals: list[Withdrawal]
    withdrawn: bool

    @property
    def guarantee(self) -> float:
        """What all peers together can have learnt of one record."""
        return self.repeated or max([self.listed_at, *(r.epsilon for r in self.releases)])

    @property
    def odds(self) -> float:
        return math.ceil(10 * math.exp(min(self.guarantee, 700)) - 1e-6) / 10

    @property
    def delta(self) -> float:
        """Two draws add their δ, and each is at the lowest rung or above."""
        if not self.repeated:
            return self.own_delta
        return self.kind.delta * math.floor(self.repeated / ladder.LADDER[0])


@dataclass
class Debt:
    """What one learner owes, in minor units."""

    peer: str
    prices: int = 0
    bonuses: int = 0
    unsettled: int = 0  # the prices of deliveries, to which a bonus may be added
    accruing: int = 0  # the whole prices of live periods under way
    disputed: int = 0  # prices that the learner refuses to pay

    @property
    def owed(self) -> int:
        return self.prices + self.bonuses + self.unsettled


class SellingSummary:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._draws = Drew.read(home.ledger)
        self._delivered = [deal for deal in home.deals.all("seller") if deal.was_released]
        self.is_copy = home.is_copy

    @cached_property
    def releases(self) -> list[Release]:
        """Oldest first."""
        previews = [
            self._release(seen.entry, seen.entry.subject, seen.epsilon, "Free preview", sold=False)
            for seen in Measured.read(self._home.ledger)
        ]
        sales: dict[object, list[Deal]] = {}
        for deal in self._delivered:
            offer = deal.contract.offer
            stream = deal.peer, offer.listing, offer.epsilon
            sales.setdefault(stream if deal.is_live else deal.id, []).append(deal)
        return sorted([*previews, *map(self._sale, sales.values())], key=lambda found: found.at)

    @cached_property
    def listings(self) -> list[Listing]:
        names = dict.fromkeys(draw.entry.subject.partition("/")[0] for draw in self._draws)
        return list(map(self._listing, names))

    @cached_property
    def debts(self) -> list[Debt]:
        """The largest first."""
        debts: dict[str, Debt] = {}
        for deal in self._delivered:
            debt = debts.setdefault(deal.peer, Debt(self._home.name_of(deal.peer)))
            if deal.state is State.DISPUTED:
                debt.disputed += deal.contract.offer.price
            elif deal.state is State.SETTLED:
                price = price_for(deal.contract, deal.settlement.ticks)
                debt.prices += price
                debt.bonuses += deal.owed - price
            elif deal.is_live:
                debt.accruing += deal.owed
            elif deal.is_open:
                debt.unsettled += deal.owed
        return sorted(debts.values(), key=lambda debt: (-debt.owed, -debt.disputed))

    @cached_property
    def offers(self) -> list[OfferTally]:
        return prices.offer_tallies(self._home)

    def total(self, part: str) -> float:
        return money.to_major(sum(getattr(debt, part) for debt in self.debts))

    @property
    def guarantee(self) -> float:
        return max(listing.guarantee for listing in self.listings)

    @property
    def peers(self) -> int:
        return len({release.peer_id for release in self.releases})

    @property
    def outcome(self) -> str:
        if not self.releases:
            return "Nobody has measured or bought your data yet."
        limit = f"within ε = {wording.epsilon(self.guarantee)}"
        limit += " for each listing" * (len(self.listings) > 1)
        owed = wording.money(self.total("owed")) if self.total("owed") else "nothing"
        return (
            f"Noised data went to {counted(self.peers, 'peer')}, {limit}, and you are owed {owed}."
        )

    def _sale(self, deals: list[Deal]) -> Release:
        """One deal, or all the live periods of one stream."""
        first, rows = deals[0], counted(sum(d.contract.offer.rows for d in deals), "row")
        periods = counted(len(deals), "period")
        what = f"Live: up to {rows} in {periods}" if first.is_live else f"Sale of {rows}"
        entry = next(entry for entry in first.entries if entry.event == State.DELIVERED)
        offer = first.contract.offer
        return self._release(entry, offer.listing, offer.epsilon, what, sold=True)

    def _release(
        self, entry: Entry, listing: str, epsilon: float, what: str, *, sold: bool
    ) -> Release:
        name = self._home.name_of(entry.peer)
        return Release(entry.at, name, entry.peer, listing, epsilon, what, sold)

    def _listing(self, name: str) -> Listing:
        own = [draw for draw in self._draws if draw.entry.subject == name]
        reading = own[0].reading
        kind, blocks = kinds.named(reading["kind"]), draws.blocks(self._home.ledger, name)
        outlined = blocks if kind.has_editions else blocks[:1]
        stock = kind.stock(blocks[:1], SellerSettings.model_construct(), own[0].epsilon, NOTHING)
        described = pb.Listing(preview_epsilon=own[0].epsilon)
        described.MergeFrom(stock.describe())
        listed = [each for each in self._home.settings.seller if each.name == name]
        # A second draw does not record whose records it repeats, so it counts for all before it.
        totals = [
            draw.total_epsilon
            for draw in self._draws
            if draw.entry.seq >= own[0].entry.seq and draw.total_epsilon > draw.epsilon
        ]
        held = own[-1:] if kind.has_editions else own
        return Listing(
            name=name,
            kind=kind,
            tariff=Tariff.of(listed[0], blocks) if listed else None,
            listed_at=kind.least_rung(described),
            unit="person" if reading["person"] or kind.name == "keyed" else "row",
            records=sum(draw.records for draw in held) + live_draws.count(self._home.ledger, name),
            own_delta=0 if all(map(_is_numeric, outlined)) else kind.delta_of(blocks[0]),
            drawn=own[0].epsilon,
            repeated=max([own[0].epsilon, *totals]) if totals else None,
            releases=[release for release in self.releases if release.listing == name],
            withdrawals=[
                Withdrawal(event.entry.at, _bound(event.start), _bound(event.end))
                for event in Withdrew.read(self._home.ledger, subject=name)
            ],
            withdrawn=controls.withdrawals(self._home.ledger, name).whole,
        )


def _is_numeric(block: Block) -> bool:
    """Whether a draw lists its columns under their own names, and so has selected no category."""
    return "names" in block and np.array_equal(block["names"], block.get("columns", block["names"]))


def _bound(micros: int) -> int | None:
    """An open end is stored as the least or the greatest 64-bit time."""
    return micros if abs(micros) < 2**62 else None
