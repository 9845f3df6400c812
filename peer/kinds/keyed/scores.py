"""Listings of one score, which is fitted privately to many columns."""

import secrets
from functools import cached_property

import numpy as np

from peer import ladder
from peer.base import limits, progress
from peer.base.errors import InputError
from peer.base.types import Floats
from peer.data.keyed import Keyed, read_keyed
from peer.home.settings import SellerSettings
from peer.kinds.keyed import labels, stock, wire
from peer.kinds.keyed.draft import KeyedDraft
from peer.kinds.selling import Block, Blocks
from peer.privacy import mechanisms, scorecard, slots
from peer.privacy.response import LEVELS
from peer.privacy.scorecard import UNKNOWN, Scorecard
from peer.privacy.slots import Codes
from peer.v1 import keyed_pb2

_ON_OUTCOME = 0.02  # of the fit's budget
_STRONGEST_SHOWN = 5


class ScoreDraft(KeyedDraft):
    """With `score_for`, its table's last column is the outcome, which is not itself for sale."""

    _CODING = wire.SCORE

    def _read(self, settings: SellerSettings) -> Keyed:
        if len(settings.columns) > scorecard.MOST_COLUMNS:
            raise InputError(f"a score reads at most {scorecard.MOST_COLUMNS} columns; name fewer")
        read = [each for each in (*settings.columns, settings.score_for) if each is not None]
        return read_keyed(settings, read, text=read)

    def _cells_summary(self) -> dict[str, str]:
        """Of a trial fit, or a seller could publish again and again to choose among the fits."""
        (sides, meaning), trial = self._sides, self._fit()
        true = trial.assign(self._table.values, self._text)
        cells = self._at_the_cap(true)
        known = sides != UNKNOWN
        ends = [sides[known & (cells == end)] for end in (cells.min(), cells.max())]
        low, high = (each.sum() / max(len(each), 1) for each in ends)
        strongest = np.argsort(-np.ptp(trial.points, axis=1))[:_STRONGEST_SHOWN]
        return self._guesses(true) | {
            "Score": (
                f"one number, which rises with the chance that {self.columns[-1]} is {meaning}. In "
                f"a trial fit, which is not kept, that went from {low:.0%} in its lowest cell to "
                f"{high:.0%} in its highest, and it leant most on "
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
    def _cells(self) -> Scorecard:
        return self._fit()

    def _fit(self) -> Scorecard:
        budget = self._budget * (1 - _ON_OUTCOME)
        return self._fitted(self._table.values[:, :-1], self._sides[0], budget)

    def _fitted(self, values: Floats, sides: Codes, budget: float) -> Scorecard:
        text = {at: names for at, names in self._text.items() if at < values.shape[1]}
        with progress.bar("Fitting the score"):
            return scorecard.fit(values, text, sides, budget, self.new_records)


class OfferDraft(ScoreDraft):
    """A listing that takes commissions. Only its count is drawn, and only ever once."""

    def __init__(self, settings: SellerSettings, top_rung: float, blocks: Blocks) -> None:
        self._most = settings.commissions
        super().__init__(settings, top_rung, blocks)

    def _repeats(self, last: Block) -> bool:
        return True

    def summary(self) -> dict[str, str]:
        cap, lines = self._top_rung, self._table.summary()
        if self.new_records:
            lines["Public"] = (
                f"to trusted peers: a noisy count of the ids ({self.new_records:,}), by which it "
                "is priced. Nothing else is drawn now"
            )
            lines |= self._changes_summary()
        return lines | {
            "Commissions": (
                f"up to {self._most}, each of which waits for `peer approve`. It reads the file as "
                "it is then, and draws a score for one learner, which sees its weights and your "
                f"columns' names. Each is a draw of its own at ε = {ladder.label(cap)}, and they "
                "add up"
            )
        }

    def draw(self) -> Block:
        edition = wire.Edition(
            salt=secrets.token_hex(limits.SALT_BYTES),
            first=0,
            records=self.new_records,
            width=self._width,
            names=Scorecard.names(self.columns),
            centres=np.zeros((1, LEVELS)),
            shares=np.full(LEVELS, 1 / LEVELS),
            coding=wire.COMMISSION,
        )
        return {**stock.stored(edition), "columns": np.array(self.columns, str)}


class CommissionDraft(ScoreDraft):
    """Its outcome is whatever a learner's table of labels shows for each id."""

    def __init__(
        self, settings: SellerSettings, offered: Block, table: keyed_pb2.LabelTable
    ) -> None:
        self.new_records, self._labels = stock.edition_of(offered).records, table
        super().__init__(settings, settings.top_rung, [])

    def _cells_summary(self) -> dict[str, str]:
        """It shows nothing of any fit, or the operator's choice to approve would tell of that."""
        even = (np.arange(len(self._table.keys)) % LEVELS).astype(np.uint8)
        return self._guesses(even) | {
            "Public": "nothing more. The score is shown to this learner alone",
            "Fit": (
                f"it takes {self._noise.cost:.2f} of each ε, with δ = {mechanisms.DELTA:g}, "
                "whatever labels the learner has sent"
            ),
        }

    def draw(self) -> Block:
        bins = map(self._cells.bins, range(len(self.columns)))
        columns = [
            keyed_pb2.ScoreColumn(name=name[: limits.MAX_TEXT_CHARS], bins=own, points=own.values())
            for name, own in zip(self.columns, bins, strict=True)
        ]
        listed = keyed_pb2.KeyedListing(scorecard=columns).SerializeToString()
        return {**super().draw(), stock.SCORECARD: np.frombuffer(listed, np.uint8)}

    def _fit(self) -> Scorecard:
        sides = labels.look_up(self._labels, self._table.keys)
        return self._fitted(self._table.values, sides, self._budget)
