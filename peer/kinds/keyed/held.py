"""What a learner has seen of an edition and of its later changes, and looking its ids up there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np

from peer import ladder
from peer.base.archive import archived
from peer.base.types import Floats, Keys, Places, union
from peer.data.spelling import in_case
from peer.home.holdings import Holding
from peer.kinds.keyed import wire
from peer.kinds.keyed.readings import (
    CODES,
    SYMBOLS,
    UNSEEN,
    Readings,
    Symbols,
    first_symbol,
    rungs_of,
)
from peer.kinds.keyed.wire import Edition, Records
from peer.privacy import slots
from peer.privacy.response import Noise
from peer.privacy.slots import ABSENT, LEFT

_MOST_EDITIONS = 3  # of one listing that a model reads, the newest
_USUAL_RATE = 0.01  # of each kind of event in an edition, with the weight of one event
_STEPS = 25  # of expectation-maximisation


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
        keys = union(self.keys, other.keys)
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
        records, places = np.divmod(self.slots_of(ids), self.edition.width)
        keys, symbols = records + self.edition.first, np.full(len(ids), UNSEEN, np.uint8)
        starts, ends = self.keys.searchsorted([keys, keys + 1])
        is_held = starts < ends
        symbols[is_held] = self.symbols[starts[is_held], places[is_held]]
        return symbols

    def readings(self, ids: Sequence[str]) -> Readings:
        edition = self.edition
        outline = edition.shares, edition.centres, slots.occupied(1 / edition.width)
        return Readings(self.look_up(ids), _chances(edition.noise), *outline)


def _chances(noise: Noise, last: int = ABSENT) -> Floats:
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
    """For each slot, the first edition's symbol that says most nearly what all say of it now.

    So the result is read as a fresh table is. Each edition of changes is weighed by Bayes' rule.
    Slots with the same history share their chances, so the work follows the number of histories.
    """
    seen = _gathered(edition, parts)
    last = max(part.keys.max(initial=0) for part in parts) // edition.records
    if not (edition.has_changes and last):
        return seen
    first, own = seen.readings(ids), seen.slots_of(ids)
    chances = _chances(edition.change_noise, LEFT)
    history, beliefs = seen.dense().astype(np.intp), first.posterior
    for later in range(1, last + 1):
        shown = _gathered(edition, parts, later).dense()
        pairs, history = np.unique(history * SYMBOLS + shown, return_inverse=True)
        before, likelihood = beliefs[pairs // SYMBOLS], chances.T[pairs % SYMBOLS]
        rows, persons = np.unique(history[own], return_counts=True)
        rates = _rates(before[rows], likelihood[rows], first.shares, persons)
        beliefs = _paths(before, likelihood, first.shares, rates).sum(axis=0)
    is_no_higher = np.arange(SYMBOLS) // CODES <= seen.symbols.max(initial=0) // CODES
    usable = np.flatnonzero(first.chances.any(axis=0) & is_no_higher)
    said = first.posterior[usable]
    nearest = usable[np.argmin(np.sum(said**2, axis=1) - 2 * beliefs @ said.T, axis=1)]
    now = nearest.astype(np.uint8)[history].reshape(-1, edition.width)
    return Seen(edition, seen.keys, now[seen.keys])


def _paths(before: Floats, likelihood: Floats, shares: Floats, rates: Floats) -> Floats:
    """The chances [way, history, content], by no event, a join, a change and a leave."""
    join, change, leave = rates
    cells, nobody = before[:, :ABSENT], before[:, ABSENT:]
    member, arrived = cells.sum(axis=1, keepdims=True), shares * likelihood[:, :ABSENT]
    paths = np.zeros((4, *before.shape))
    paths[0] = (
        np.hstack([cells * (1 - change - leave), nobody * (1 - join)]) * likelihood[:, [ABSENT]]
    )
    paths[1, :, :ABSENT] = join * nobody * arrived
    paths[2, :, :ABSENT] = change * (member - cells) * arrived
    paths[3, :, ABSENT:] = leave * member * likelihood[:, [LEFT]]
    paths += 1e-300
    return np.asarray(paths / paths.sum(axis=(0, 2), keepdims=True))


def _rates(before: Floats, likelihood: Floats, shares: Floats, persons: Places) -> Floats:
    """How often the learner's own persons joined, changed and left in this edition."""
    strangers = persons @ before[:, ABSENT]
    at_risk = np.array([strangers, *[persons.sum() - strangers] * 2])
    rates = np.full(3, _USUAL_RATE)
    for _ in range(_STEPS):
        events = _paths(before, likelihood, shares, rates)[1:].sum(axis=2) @ persons
        rates = (events + 1) / (at_risk + 1 / _USUAL_RATE)
        rates /= max(1.01 * rates[0], 1.01 * rates[1:].sum(), 1)
    return rates
