"""Later editions that hold only the slots whose content has changed, on the seller's side.

Invariants:
- the salt, the size and the cells stay as they were first drawn, so a person stays in one slot;
- every slot is noised in every edition, and shows nobody unless it has an event;
- a slot has at most `events` of those, and is then no longer followed.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from peer.base import progress
from peer.base.archive import from_arrays
from peer.data.keyed import Keyed, read_keyed
from peer.home.settings import SellerSettings
from peer.kinds.keyed import stock
from peer.kinds.keyed.draft import CELLS, KeyedDraft, this_month
from peer.kinds.selling import Block, Blocks
from peer.privacy import slots
from peer.privacy.cells import JointCells, recoded
from peer.privacy.scorecard import Scorecard
from peer.privacy.slots import Codes


class ChangesDraft(KeyedDraft):
    """It draws if the table differs at all, and in each new month even if it does not.

    So that a monthly edition is there says nothing of the table.
    """

    is_agreed = True

    def __init__(self, settings: SellerSettings, top_rung: float, blocks: Blocks) -> None:
        self._edition = stock.edition_of(first := blocks[0])
        self._first_cells: Scorecard | JointCells
        if self._edition.is_score:
            self._first_cells = from_arrays(first, CELLS)
        else:
            own = {key.removeprefix(CELLS): first[key] for key in first if key.startswith(CELLS)}
            self._first_cells = JointCells.of(own)
        super().__init__(settings, top_rung, blocks)

    def _read(self, settings: SellerSettings) -> Keyed:
        """The columns of text are those that were at first."""
        text = [settings.columns[at] for at in self._first_cells.text]
        return read_keyed(
            settings.model_copy(update={"categorical": text}), settings.columns, text=text
        )

    def _repeats(self, last: Block) -> bool:
        return super()._repeats(last) and self.is_early

    @property
    def is_early(self) -> bool:
        return str(self._blocks[-1]["month"]) == this_month()

    @cached_property
    def new_records(self) -> int:
        return 0 if self._is_drawn else self._edition.records

    def summary(self) -> dict[str, str]:
        if not self.new_records:
            return super().summary()
        shown, _, events = self._step
        return self._table.summary() | {
            "Edition": (
                f"{len(self._blocks) + 1}, of changes: {np.sum(shown < slots.ABSENT):,} joined or "
                f"changed their cell, and {np.sum(shown == slots.LEFT):,} left. Those counts stay "
                "here, as every edition has one size. It is within the total that you agreed to"
            ),
            "No longer followed": (
                f"{np.sum(events >= self._events):,}, who have had their {self._events} `events`. "
                "Learners keep what they last saw of them"
            ),
        }

    def draw(self) -> Block:
        shown, reported, events = self._step
        with progress.bar("Drawing noise"):
            drawn = slots.respond(self._edition.change_noise, shown, self._top_rung)
        first = len(self._blocks) * self.new_records
        edition = replace(self._edition, first=first)
        return self._block(edition, drawn) | self._followed(reported, events)

    @cached_property
    def _true(self) -> Codes:
        cells, values = self._first_cells, self._table.values
        if isinstance(cells, Scorecard):
            return cells.assign(values, self._text)
        return cells.assign(recoded(values, self._text, cells.text))

    @cached_property
    def _step(self) -> tuple[Codes, Codes, Codes]:
        now, last = self.contents(bytes.fromhex(self._edition.salt)), self._blocks[-1]
        return slots.changes(last["reported"], last["events"], now, self._events)
