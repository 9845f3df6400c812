"""What a learner has seen of an edition, and looking its own ids up there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from peer import ladder
from peer.base.archive import archived
from peer.base.types import Floats, Keys
from peer.data.spelling import in_case
from peer.home.holdings import Holding
from peer.kinds.keyed import wire
from peer.kinds.keyed.readings import SYMBOLS, UNSEEN, Readings, Symbols, first_symbol, rungs_of
from peer.kinds.keyed.wire import Edition, Records
from peer.privacy import slots
from peer.privacy.response import Noise

_MOST_EDITIONS = 3  # of one listing that a model reads, the newest


@archived("Seen")
@dataclass(frozen=True, eq=False)
class Seen:
    edition: Edition
    keys: Keys  # rising
    symbols: Symbols  # [record, slot], each at the highest rung seen

    @classmethod
    def nothing(cls, edition: Edition) -> Self:
        return cls(edition, np.empty(0, np.int64), np.empty((0, edition.width), np.uint8))

    def plus(self, records: Records) -> "Seen":
        """Records of other editions are passed over."""
        own = self.edition.span.hold(records.keys)
        symbols = records.codes[own] + np.uint8(first_symbol(records.rung))
        return self | Seen(self.edition, records.keys[own], symbols)

    def __or__(self, other: "Seen") -> "Seen":
        keys = np.unique(np.concatenate([self.keys, other.keys]), return_counts=True)[0]
        symbols = np.zeros((len(keys), self.edition.width), np.uint8)
        symbols[keys.searchsorted(self.keys)] = self.symbols
        places = keys.searchsorted(other.keys)
        symbols[places] = np.maximum(symbols[places], other.symbols)
        return Seen(self.edition, keys, symbols)

    @property
    def share(self) -> float:
        return len(self.keys) / self.edition.records

    @property
    def rung(self) -> float:
        """That of the middle record."""
        rungs = np.sort(rungs_of(self.symbols[:, 0]))
        return float(rungs[len(rungs) // 2]) if len(rungs) else ladder.LN10

    def look_up(self, ids: Sequence[str]) -> Symbols:
        edition = self.edition
        hashed = slots.hashes(bytes.fromhex(edition.salt), in_case(ids, edition.id_case))
        found = slots.slots_of(hashed, edition.records * edition.width)
        records, within = np.divmod(found, edition.width)
        places = np.full(edition.records, -1, np.int32)
        places[self.keys - edition.first] = np.arange(len(self.keys))
        held, symbols = places[records] >= 0, np.full(len(ids), UNSEEN, np.uint8)
        symbols[held] = self.symbols[places[records[held]], within[held]]
        return symbols

    def readings(self, ids: Sequence[str]) -> Readings:
        edition = self.edition
        outline = edition.shares, edition.centres, slots.occupied(1 / edition.width)
        return Readings(self.look_up(ids), _chances(edition.noise), *outline)


def _chances(noise: Noise) -> Floats:
    chances = np.zeros((slots.ABSENT + 1, SYMBOLS))
    chances[:, UNSEEN] = 1
    for rung in ladder.LADDER:
        start = first_symbol(rung)
        chances[:, start : start + noise.channels[rung].levels] = slots.chances(noise, rung)
    return chances


def editions_of(holding: Holding) -> list[Seen]:
    """Oldest first. Each is a draw of its own, and is read only with its own salt and cells."""
    found: dict[object, Seen] = {}
    for delivery in holding.deliveries:
        edition = Edition.of(delivery.listing)
        had = found.get(edition.draw) or Seen.nothing(edition)
        found[edition.draw] = had.plus(wire.delivered(delivery))
    return list(found.values())[-_MOST_EDITIONS:]
