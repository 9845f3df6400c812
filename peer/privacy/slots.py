"""A table of slots, in which ε covers whether an id is there as well as its values.

Invariants:
- an id's slot depends on nothing but the id, the salt and the noisy count;
- a slot's content depends only on the ids that fall in it, so one person moves one slot;
- every slot is noised alike, empty or not.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from peer import ladder
from peer.base.types import Floats, Places
from peer.privacy import response
from peer.privacy.mechanisms import noisy_counts
from peer.privacy.response import LEVELS, Noise

Hashes = NDArray[np.uint64]
Codes = NDArray[np.uint8]

# A record is so many slots, and a table has a record for each id. Wide ones lose fewer ids to
# collisions, and are taken for as long as the table stays small.
WIDTHS = (16, 32, 64)
_SMALL_SLOTS = 2**21
ABSENT = LEVELS  # the content of an empty slot, after the cells
# Codes merge in pairs down the ladder. Three that are never true keep ABSENT apart from every cell.
_FINEST = 20
LEFT = 18  # in an edition of changes: the slot has become empty. At 5 codes it merges with ABSENT.
COUNT_EPSILON = 0.02
# A seller that is told that its table is too small may count again, which can double the loss.
COUNT_COST = 2 * COUNT_EPSILON
_RECORDS_AT_ONCE = 2**11


def noisy_records(persons: int) -> int:
    return int(noisy_counts(np.array([persons]), 1, COUNT_EPSILON)[0])


def width_for(records: int) -> int:
    return max((width for width in WIDTHS if width * records <= _SMALL_SLOTS), default=WIDTHS[0])


def occupied(load: float) -> float:
    """The share of the slots that hold someone, when there are so many ids for each slot."""
    return -math.expm1(-load)


def hashes(salt: bytes, ids: Sequence[str]) -> Hashes:
    sha256 = hashlib.sha256
    digests = (sha256(salt + each.encode()).digest() for each in ids)
    return np.fromiter(digests, "S8", len(ids)).view("<u8")


def slots_of(hashed: Hashes, count: int) -> Places:
    return (hashed % np.uint64(count)).astype(np.intp)


def filled(hashed: Hashes, cells: Codes, records: int, width: int) -> Codes:
    """True contents [record, slot]. Of the ids that share a slot, the least hash has it."""
    order = np.argsort(hashed)
    slots, first = np.unique(slots_of(hashed[order], records * width), return_index=True)
    table = np.full(records * width, ABSENT, np.uint8)
    table[slots] = cells[order[first]]
    return table.reshape(records, width)


@lru_cache(maxsize=256)
def noise(records: int, is_score: bool = False) -> Noise:
    """At each rung, the cells' codes come first, and then a quarter as many for nobody.

    A score needs more ε to fit than joint cells do to find, and keeps most with fewer cells.
    """
    cost = response.score_cost(records) if is_score else response.cell_cost(records)
    last_of_4, last_of_8 = (5, 7) if is_score else (3, ladder.LN60)

    def levels(rung: float, _budget: float) -> int:
        return 5 if rung <= last_of_4 else 10 if rung <= last_of_8 else _FINEST

    return replace(response.noise(cost, 1, levels), finest=_FINEST)


@lru_cache(maxsize=2)
def change_noise(is_score: bool) -> Noise:
    """An edition of changes finds no count or cells, so its slots have the whole of each rung."""
    first = noise(1, is_score).channels
    return replace(response.noise(0, 1, lambda rung, _: first[rung].levels), finest=_FINEST)


def changes(reported: Codes, events: Codes, now: Codes, most: int) -> tuple[Codes, Codes, Codes]:
    """The true slots of an edition of changes, and what `reported` and `events` then become."""
    is_event = (now != reported) & (events < most)
    shown = np.full_like(now, ABSENT)
    shown[is_event] = np.where(now[is_event] == ABSENT, LEFT, now[is_event])
    return shown, np.where(is_event, now, reported), events + is_event


def true_newcomers(channels: Noise, rung: float, rate: float) -> float:
    """Of the strangers that an edition of changes shows as new, the share that are."""
    new, none = chances(channels, rung)[[0, ABSENT], : cells_at(channels, rung)].sum(axis=1)
    return float(rate * new / (rate * new + (1 - rate) * none))


def cells_at(channels: Noise, rung: float) -> int:
    return channels.channels[rung].levels * LEVELS // _FINEST


def cell_epsilon(channels: Noise) -> float:
    """What the count leaves for finding the cells."""
    return channels.cost - COUNT_COST


def respond(channels: Noise, true: Codes, top_rung: float) -> list[Codes]:
    """Codes [record, slot] at each rung, lowest first."""
    codes = [np.empty_like(true) for _ in ladder.rungs_up_to(top_rung)]
    for start in range(0, len(true), _RECORDS_AT_ONCE):
        part = slice(start, start + _RECORDS_AT_ONCE)
        drawn = channels.respond(true[part].reshape(-1, 1), top_rung)
        for own, rung in zip(codes, drawn, strict=True):
            own[part] = rung.reshape(-1, true.shape[1])
    return codes


def chances(channels: Noise, rung: float, last: int = ABSENT) -> Floats:
    """Of each code at a rung, given a slot's true content: [content, code]."""
    channel = channels.channels[rung]
    return _kept(_FINEST, channel.levels, float(channel.keep))[: last + 1]


def step(channels: Noise, higher: float, lower: float) -> Floats:
    """The chances of a slot's code at one rung, given its code at one no lower: [higher, lower]."""
    above, below = (channels.channels[rung] for rung in (higher, lower))
    return _kept(above.levels, below.levels, float(below.keep / above.keep))


def _kept(above: int, below: int, keep: float) -> Floats:
    return keep * np.repeat(np.eye(below), above // below, axis=0) + (1 - keep) / below


def _contents(shares: Floats, full: float) -> Floats:
    """The chance of each true content, for slots of which this share holds someone."""
    return np.append(full * shares, 1 - full)


def guesses(
    channels: Noise, cells: Codes, slots: int, rung: float
) -> tuple[float, float, float, int]:
    """How often the best guess about a known id is right, for a table with these true cells.

    They are: a member or a stranger, at even odds; a member's cell; that cell with no look-up;
    and last, how many cells the rung has.
    """
    shares, shown = np.bincount(cells, minlength=LEVELS) / len(cells), chances(channels, rung)
    load = len(cells) / slots
    anyone = _contents(shares, 1) @ shown
    membership = (1 + np.abs(anyone - _contents(shares, occupied(load)) @ shown).sum() / 2) / 2
    has_its_slot = occupied(load) / load
    joint = shares[:, None] * (has_its_slot * shown[:ABSENT] + (1 - has_its_slot) * anyone)
    count = cells_at(channels, rung)
    joint = joint.reshape(count, LEVELS // count, -1).sum(axis=1)
    return float(membership), float(joint.max(axis=0).sum()), float(joint.sum(axis=1).max()), count
