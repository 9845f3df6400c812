"""The codings by name: what both sides know of each, from the protocol alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from peer.base import limits
from peer.base.types import Floats
from peer.kinds.columns.codes import Codebook
from peer.privacy import response

FIRST_CODING = "levels/1"  # of a block or listing that names none
MOST_JOINT_COLUMNS = 2 * limits.MAX_COLUMNS  # a column of text is listed once for each category
_MOST_SETS = 15  # of levels; the codes of one more would reach an empty cell's
_MOST_LISTED_SETS = 64  # over all columns, which bounds a listing's size


@dataclass(frozen=True)
class Scheme:
    name: str
    joint: bool = False  # a row gets one code, and not one for each column
    changes: bool = False  # the record is the change since the step before
    drifts: bool = True  # later rows may get new levels

    @property
    def most_columns(self) -> int:
        return MOST_JOINT_COLUMNS if self.joint else limits.MAX_COLUMNS

    def most_sets(self, columns: int) -> int:
        """How many sets of levels a listing may come to have."""
        return min(_MOST_SETS, _MOST_LISTED_SETS // columns) if self.drifts else 1

    def noise(self, history_rows: int, columns: int) -> response.Noise:
        if self.joint:
            return response.joint_noise(history_rows)
        return response.separate_noise(history_rows, columns)

    def decoders(
        self, history_rows: int, sets: Sequence[tuple[Floats, Floats]]
    ) -> dict[float, Codebook]:
        """How each rung's codes are read, given each set of levels as its centres and shares."""
        books = {}
        for rung, channel in self.noise(history_rows, len(sets[0][0])).channels.items():
            first, *later = (
                Codebook(centres, shares, channel.levels, float(channel.keep), self.joint)
                for centres, shares in sets
            )
            books[rung] = replace(first, later=tuple(later))
        return books


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme(FIRST_CODING, drifts=False),
        Scheme("levels/2"),
        Scheme("cells/1", joint=True),
        Scheme("level-changes/1", changes=True),
        Scheme("cell-changes/1", joint=True, changes=True),
    )
}


def newest(*, joint: bool, changes: bool) -> Scheme:
    """The coding of a first draw."""
    return [s for s in SCHEMES.values() if (s.joint, s.changes) == (joint, changes)][-1]
