"""What a table's noised slots say of the learner's own persons.

A slot's content is one of the cells or, last, nobody. A symbol is a code together with its rung.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from peer import ladder
from peer.base.types import Floats

Symbols = NDArray[np.uint8]

CODES = 20  # at the most, at one rung
UNSEEN = 0  # the symbol of a slot that is not held. A higher rung has higher symbols.
SYMBOLS = CODES * (len(ladder.LADDER) + 1)
_FEWEST_PERSONS = 8


def first_symbol(rung: float) -> int:
    return CODES * (ladder.LADDER.index(rung) + 1)


def rungs_of(symbols: Symbols) -> Floats:
    """0 for a slot that is not held."""
    return np.array([0, *ladder.LADDER])[symbols // CODES]


@dataclass(frozen=True, eq=False)
class Readings:
    symbols: Symbols  # [person]
    chances: Floats  # [content, symbol]: they sum to 1 within each rung, and are 1 for UNSEEN
    shares: Floats  # [cell]
    centres: Floats  # [name, cell]
    filled: float  # the chance that a stranger's slot holds someone

    @cached_property
    def seen(self) -> NDArray[np.bool_]:
        return np.asarray(self.symbols != UNSEEN)

    @cached_property
    def _likelihoods(self) -> tuple[Floats, Floats]:
        member = self.shares @ self.chances[:-1]
        return member, self.filled * member + (1 - self.filled) * self.chances[-1]

    @cached_property
    def odds(self) -> Floats:
        """[symbol]: how much likelier it is for one of the seller's ids than for a stranger."""
        member, stranger = self._likelihoods
        return (member + 1e-300) / (stranger + 1e-300)

    @cached_property
    def values(self) -> Floats:
        """[symbol, name]: the mean for one of the seller's ids."""
        cells = (self.chances[:-1].T + 1e-300) * self.shares
        return np.asarray(cells / cells.sum(axis=1, keepdims=True) @ self.centres.T)

    @cached_property
    def overlap(self) -> tuple[float, float]:
        """The share of the persons that the seller has, unbiased, and its standard error."""
        (member, stranger), nobody = self._likelihoods, self.chances[-1]
        # Only whether a code is a cell's is counted, since the persons' cells may be unusual ones.
        is_cell = (member > nobody + 1e-12).reshape(-1, CODES)
        low, high = ((each.reshape(-1, CODES) * is_cell).sum(axis=1) for each in (stranger, member))
        rungs = self.symbols // CODES
        weights = (high - low)[rungs]
        if not (total := float(weights @ weights)):
            return 0.5, np.inf
        found = weights @ (is_cell.ravel()[self.symbols] - low[rungs]) / total
        return float(found), 0.5 / total**0.5

    @property
    def members(self) -> float:
        """The overlap, as a chance that leaves room for evidence either way."""
        return float(np.clip(self.overlap[0], 0.01, 0.99))

    @cached_property
    def prior(self) -> Floats:
        """[content]"""
        occupied = self.members + (1 - self.members) * self.filled
        return np.append(occupied * self.shares, 1 - occupied)

    @cached_property
    def posterior(self) -> Floats:
        """[symbol, content]"""
        joint = (self.chances.T + 1e-300) * self.prior + 1e-300
        return np.asarray(joint / joint.sum(axis=1, keepdims=True))

    def spread(self, rung: float) -> Floats:
        """The covariance [content, content] of the posteriors of persons who are read at a rung."""
        own = slice(first_symbol(rung), first_symbol(rung) + CODES)
        centred = self.posterior[own] - self.prior
        return np.asarray(centred.T * (self.prior @ self.chances[:, own]) @ centred)

    def features(self, cells: int, training: int) -> Floats:
        """[symbol, feature]: the chance of each of so many merged cells, and of nobody.

        Each keeps to the range that enough of the first persons cover. A model would stretch a
        nearly empty cell's, and be wild on the next person in that cell.
        """
        merged = self.posterior[:, :-1].reshape(SYMBOLS, cells, -1).sum(axis=2)
        table = np.column_stack([merged, self.posterior[:, -1]])
        seen = np.sort(table[self.symbols[:training]], axis=0)
        fewest = min(_FEWEST_PERSONS, -(-len(seen) // 2))
        return np.asarray(table.clip(seen[fewest - 1], seen[-fewest]))

    def listed(self, share: float) -> Floats:
        """[symbol]: the chance that the seller has such an id, if it has this share of all."""
        return share * self.odds / (share * self.odds + 1 - share)

    def decoded(self) -> tuple[Floats, Floats]:
        """Each person's chance of being the seller's, and mean values [person, name] if so."""
        listed = np.where(self.seen, self.listed(self.members)[self.symbols], np.nan)
        return listed, np.where(listed[:, None] >= 0.5, self.values[self.symbols], np.nan)
