"""Decoding live codes, which may settle on a level that the history left empty.

One code of such a level is nearly always the channel's noise, and decodes to about the mean. A run
of them is not, and reads as the level itself. The test for a run is Page's cumulative sum.
"""

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats
from peer.kinds.columns.codes import SET_CODES, Codebook
from peer.models.model import FARTHEST_BOUGHT

_CODES = 256  # the last is an empty cell's
_RARE = 0.002  # a level with a smaller share counts as empty
_ALARM = 14.0  # the log odds of a run: noise reaches them once in a million rows, for each level


class Onsets:
    """One stream's decoder. It is given each row once, in order of time."""

    def __init__(self, book: Codebook) -> None:
        self._evidence = np.zeros((len(book.mean), _CODES))  # of a run of each code
        self.read_by(book)

    def read_by(self, book: Codebook) -> None:
        self._book = book
        self._shares, self._centres = np.ones((2, len(book.mean), _CODES))
        for number, each in enumerate((book, *book.later)):
            shares, sums = (
                fine.reshape(len(fine), book.levels, -1).sum(axis=2)
                for fine in (each.shares, each.shares * each.centres)
            )
            own = slice(number * SET_CODES, number * SET_CODES + book.levels)
            self._shares[:, own], self._centres[:, own] = shares, sums / shares
        self._is_empty = self._shares < _RARE

    def values(self, codes: NDArray[np.uint8]) -> tuple[Floats, Floats]:
        """[row, column] in the columns' own units: the likeliest, and what a model is shown."""
        book, columns = self._book, np.arange(codes.shape[1])
        plain = book.mean + book.deviation * book.decode(codes)
        if not (self._evidence.any() or self._is_empty[columns, codes].any()):
            return plain, plain
        values, chance = plain.copy(), (1 - book.keep) / book.levels
        for row, found in zip(codes, values, strict=True):
            usual = book.keep * self._shares[columns, row] + chance
            in_run = book.keep * (row[:, None] == np.arange(_CODES)) + chance
            step = np.log(in_run / usual[:, None]) * (row < _CODES - 1)[:, None] * self._is_empty
            self._evidence = (self._evidence + step).clip(0, 2 * _ALARM)
            is_on = self._evidence[columns, row] > _ALARM
            found[is_on] = self._centres[columns, row][is_on]
        # The correction at each tick has no bounds of its own.
        reach = FARTHEST_BOUGHT * book.deviation * np.sqrt(book.kept)
        return values, values.clip(plain - reach, plain + reach)
