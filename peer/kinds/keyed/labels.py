"""A learner's labels for a commission: a table of slots, which a seller looks its own ids up in.

Invariants:
- the table's size is fixed, so it tells nothing, not even a count;
- whether a person is held out depends on their id alone, and those who are take no part;
- given the private median or class, one person moves one slot, and every slot is noised alike.
"""

import secrets
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from peer import ladder
from peer.base import limits
from peer.base.errors import InputError
from peer.data.keyed import Keyed
from peer.data.spelling import in_case
from peer.privacy import mechanisms, response, scorecard, slots
from peer.privacy.response import Noise
from peer.privacy.scorecard import UNKNOWN
from peer.privacy.slots import Codes, Hashes
from peer.v1 import keyed_pb2

_SIDES_COST = 0.2  # of ε, for the median or the commonest class
_WIDTH = 64
_FEWEST_LABELS = 500


def channels() -> Noise:
    return replace(response.noise(_SIDES_COST, 1, lambda *_: UNKNOWN + 1), finest=UNKNOWN + 1)


def is_held_out(keys: Sequence[str], share: float) -> NDArray[np.bool_]:
    """A split that is balanced by label would let one person's label move others in or out."""
    return np.asarray(_hashes(b"", keys) / 2.0**64 < share)


def _hashes(salt: bytes, keys: Sequence[str]) -> Hashes:
    return slots.hashes(salt, in_case(keys, "lower"))


def look_up(table: keyed_pb2.LabelTable, keys: Sequence[str]) -> Codes:
    """Each id's side, whatever the table holds."""
    codes = np.frombuffer(table.codes, np.uint8)
    return np.minimum(codes[slots.slots_of(_hashes(table.salt, keys), len(codes))], UNKNOWN)


class KeyedLabels:
    """Those of a table's last column, for the persons in the given rows."""

    def __init__(self, table: Keyed, rows: NDArray[np.intp]) -> None:
        self.name = table.names[-1]
        self._keys = [table.keys[at] for at in rows.tolist()]
        self._values, self._classes = table.values[rows, -1], table.categories.get(self.name)
        if len(rows) < _FEWEST_LABELS:
            raise InputError(
                f"{len(rows):,} labels to train on are too few to fit a score to in private; it "
                f"takes {_FEWEST_LABELS}, so remove `commission`"
            )

    def fingerprints(self) -> Hashes:
        return np.sort(_hashes(b"", self._keys))

    def summary(self, rung: float) -> dict[str, str]:
        right = channels().channels[rung].truthful
        load = len(self._keys) / limits.LABEL_SLOTS
        keeps_slot, wrong = slots.occupied(load) / load, (1 - right) / 2
        side = 0.5 + keeps_slot * (right - wrong) / 2
        member = 0.5 + (1 - slots.occupied(load)) * (right - wrong) / 2
        split = "is its commonest class" if self._classes else "is above its median"
        return {
            "What leaves": (
                f"whether {self.name} {split}, for the {len(self._keys):,} persons that you train "
                f"on, noised once at ε = {ladder.label(rung)} with δ = {mechanisms.DELTA:g}. No "
                "id, feature or held-out label leaves"
            ),
            "A seller recovers": (
                f"of anyone whose id it knows or can guess: whether you train on them {member:.0%} "
                f"of the time, and if so their label's side {side:.0%} of the time. A blind guess "
                "between even odds gets 50%"
            ),
        }

    def draw(self, rung: float) -> keyed_pb2.LabelTable:
        salt = secrets.token_bytes(limits.SALT_BYTES)
        noised = slots.respond(channels(), self.contents(salt), rung)[-1]
        return keyed_pb2.LabelTable(salt=salt, codes=noised.tobytes())

    def contents(self, salt: bytes) -> Codes:
        """The true slots."""
        sides, _ = scorecard.sides_of(self._values, self._classes, mechanisms.budget(_SIDES_COST))
        true = slots.filled(_hashes(salt, self._keys), sides, limits.LABEL_SLOTS // _WIDTH, _WIDTH)
        return np.minimum(true, UNKNOWN)
