"""What a learner has seen of an edition, and looking its own ids up there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np

from peer import ladder
from peer.base.archive import archived
from peer.base.types import Floats, Keys, Places
from peer.data.spelling import in_case
from peer.home.holdings import Holding
from peer.kinds.keyed import following, wire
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

    def dense(self) -> Symbols:
        """A symbol for each of the edition's slots."""
        symbols = np.full((self.edition.records, self.edition.width), UNSEEN, np.uint8)
        symbols[self.keys - self.edition.first] = self.symbols
        return symbols.ravel()

    def slots_of(self, ids: Sequence[str]) -> Places:
        edition = self.edition
        hashed = slots.hashes(bytes.fromhex(edition.salt), in_case(ids, edition.id_case))
        return slots.slots_of(hashed, edition.records * edition.width)

    def look_up(self, ids: Sequence[str]) -> Symbols:
        return self.dense()[self.slots_of(ids)]

    def readings(self, ids: Sequence[str]) -> Readings:
        edition = self.edition
        outline = edition.shares, edition.centres, slots.occupied(1 / edition.width)
        return Readings(self.look_up(ids), _chances(edition.noise), *outline)


def _chances(noise: Noise, last: int = slots.ABSENT) -> Floats:
    chances = np.zeros((last + 1, SYMBOLS))
    chances[:, UNSEEN] = 1
    for rung in ladder.LADDER:
        start = first_symbol(rung)
        chances[:, start : start + noise.channels[rung].levels] = slots.chances(noise, rung, last)
    return chances


def editions_of(holding: Holding, ids: Sequence[str] | None = None) -> list[Seen]:
    """Oldest first. Each is a draw of its own, and is read only with its own salt and cells.

    Given the learner's `ids`, an edition comes with its later changes folded in.
    """
    found: dict[object, tuple[Edition, list[Records]]] = {}
    for delivery in holding.deliveries:
        edition = Edition.of(delivery.listing)
        found.setdefault(edition.draw, (edition, []))[1].append(wire.delivered(delivery))
    newest = list(found.values())[-_MOST_EDITIONS:]
    return [_up_to_date(*each, ids) if ids else _gathered(*each) for each in newest]


def _gathered(edition: Edition, parts: Sequence[Records], changes: int = 0) -> Seen:
    """The edition itself, or else one of its editions of changes, under the same keys."""
    moved = (replace(part, keys=part.keys - changes * edition.records) for part in parts)
    return reduce(Seen.plus, moved, Seen.nothing(edition))


def _up_to_date(edition: Edition, parts: Sequence[Records], ids: Sequence[str]) -> Seen:
    first = _gathered(edition, parts)
    last = max(part.keys.max(initial=0) for part in parts) // edition.records
    if not (edition.has_changes and last):
        return first
    changes = (_gathered(edition, parts, at).dense() for at in range(1, last + 1))
    chances = _chances(edition.change_noise, slots.LEFT)
    now = following.latest(
        first.readings(ids), first.dense(), changes, chances, first.slots_of(ids)
    )
    return Seen(edition, first.keys, now.reshape(-1, edition.width)[first.keys])
