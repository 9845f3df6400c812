"""What a learner holds of each listing, record by record."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from peer import kinds
from peer.base import clock, money
from peer.base.errors import StorageError
from peer.base.types import Keys, union
from peer.home.holdings import Holding
from peer.home.home import Home
from peer.kinds.base import Kind
from peer.protocol import scopes
from peer.protocol.scopes import EVERYTHING, HELD_AT, Count, Spans
from peer.protocol.states import State


class Held:
    def __init__(self, holding: Holding) -> None:
        self.holding = holding

    @cached_property
    def kind(self) -> Kind:
        kind = kinds.of(self.holding.listing)
        if kind is None:
            raise StorageError("a held listing is of a newer peermarket's kind; upgrade it")
        return kind

    @property
    def records_a_key(self) -> int:
        return self._keys[-1][1]

    def count(self, spans: Spans = EVERYTHING, *, without: Collection[str] = ()) -> Count:
        """The held records within these spans, by rung, as they would be without some deals."""
        keys, levels = self.records(without)
        return Count.of(levels[spans.hold(keys)], self.records_a_key)

    def records(self, without: Collection[str] = ()) -> tuple[Keys, NDArray[np.uint8]]:
        """Each held key, rising, and the place in HELD_AT of its highest rung."""
        parts = zip(self.holding.deliveries, self.holding.deals, self._keys, strict=True)
        rated = [
            (keys, 0 if deal in without else scopes.level(delivery.epsilon))
            for delivery, deal, (keys, _) in parts
        ]
        known = union(*(keys for keys, _ in rated))
        levels = np.zeros(len(known), np.uint8)
        for keys, level in sorted(rated, key=lambda part: part[1]):
            levels[known.searchsorted(keys)] = level
        return known, levels

    @cached_property
    def _keys(self) -> list[tuple[Keys, int]]:
        return list(map(self.kind.keys, self.holding.deliveries))


def of(home: Home, seller: str, listing: str) -> Held | None:
    holding = home.holdings.of(seller, listing)
    return Held(holding) if holding else None


def everything(home: Home) -> list[Held]:
    return [held for pair in home.holdings.listed() if (held := of(home, *pair))]


@dataclass(frozen=True)
class HoldingRecord:
    """The records of one listing that are held at one rung. Money is in major units."""

    seller: str
    seller_id: str
    listing: str
    kind: str
    epsilon: float
    rows: int
    first: str | None  # the times of the earliest and the latest, if they have times
    last: str | None
    paid: float  # for these records, prices and bonuses together


def records(home: Home) -> list[HoldingRecord]:
    found = []
    settled = [deal for deal in home.deals.all("learner") if deal.state is State.SETTLED]
    for held in everything(home):
        seller, listing = held.holding.seller, held.holding.listing.name
        keys, levels = held.records()
        paid = dict.fromkeys(np.unique(levels).tolist(), 0)
        for deal in settled:
            if (deal.peer, deal.contract.offer.listing) == (seller, listing):
                # What was paid for a rung that has since been passed went towards the next.
                level = scopes.level(deal.contract.offer.epsilon)
                paid[min((at for at in paid if at >= level), default=max(paid))] += deal.owed
        for level, amount in paid.items():
            own = keys[levels == level]
            first, last = (
                clock.iso(int(key)) if held.kind.has_times else None for key in own[[0, -1]]
            )
            found.append(
                HoldingRecord(
                    seller=home.name_of(seller),
                    seller_id=seller,
                    listing=listing,
                    kind=held.kind.name,
                    epsilon=HELD_AT[level],
                    rows=len(own) * held.records_a_key,
                    first=first,
                    last=last,
                    paid=money.to_major(amount),
                )
            )
    return found
