"""Listings of one score, which is fitted privately to many columns."""

from functools import cached_property

import numpy as np

from peer.base import progress
from peer.base.errors import InputError
from peer.base.types import Floats
from peer.data.keyed import Keyed, read_keyed
from peer.home.settings import SellerSettings
from peer.kinds.keyed.draft import KeyedDraft
from peer.privacy import mechanisms, scorecard, slots
from peer.privacy.response import LEVELS
from peer.privacy.scorecard import UNKNOWN, Scorecard
from peer.privacy.slots import Codes

_ON_OUTCOME = 0.02  # of the fit's budget
_STRONGEST_SHOWN = 5


class ScoreDraft(KeyedDraft):
    """Its table's last column is the outcome, which is not itself for sale."""

    _IS_SCORE = True

    def _read(self, settings: SellerSettings) -> Keyed:
        if len(settings.columns) > scorecard.MOST_COLUMNS:
            raise InputError(f"a score reads at most {scorecard.MOST_COLUMNS} columns; name fewer")
        read = [each for each in (*settings.columns, settings.score_for) if each is not None]
        return read_keyed(settings, read, text=read)

    def _coding_summary(self) -> dict[str, str]:
        sides, meaning = self._sides
        cells = self._true // (LEVELS // slots.cells_at(self._noise, self._top_rung))
        known = sides != UNKNOWN
        ends = [sides[known & (cells == end)] for end in (cells.min(), cells.max())]
        low, high = (each.sum() / max(len(each), 1) for each in ends)
        strongest = np.argsort(-np.ptp(self._card.points, axis=1))[:_STRONGEST_SHOWN]
        return {
            "Score": (
                f"one number, which rises with the chance that {self.columns[-1]} is {meaning}: "
                f"from {low:.0%} in its lowest cell to {high:.0%} in its highest. It leans most on "
                f"{', '.join(self.columns[at] for at in strongest)}. Neither its weights nor any "
                "column's name is listed, so say in `description` what it is"
            ),
            "Fit": (
                f"it takes {self._noise.cost:.2f} of each ε, with δ = {mechanisms.DELTA:g}, and "
                f"covers {self.columns[-1]} too"
            ),
        }

    @property
    def _budget(self) -> float:
        return mechanisms.budget(slots.cell_epsilon(self._noise))

    @cached_property
    def _sides(self) -> tuple[Codes, str]:
        names = self._text.get(len(self.columns) - 1)
        return scorecard.sides_of(self._table.values[:, -1], names, self._budget * _ON_OUTCOME)

    @cached_property
    def _card(self) -> Scorecard:
        values, budget = self._table.values[:, :-1], self._budget * (1 - _ON_OUTCOME)
        text = {at: names for at, names in self._text.items() if at < values.shape[1]}
        with progress.bar("Fitting the score"):
            return scorecard.fit(values, text, self._sides[0], budget, self.new_records)

    @property
    def _outline(self) -> tuple[tuple[str, ...], Floats, Floats]:
        return ("score",), self._card.centres, self._card.shares

    @cached_property
    def _true(self) -> Codes:
        return self._card.assign(self._table.values, self._text)
