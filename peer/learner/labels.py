"""The one draw of a learner's labels, which all of its commissions for a target share.

Invariants:
- a draw is in the ledger before its digest is signed, and is never made again;
- all of a home's draws are together within `commission`, since other ids may be the same persons;
- a restored home, whose original may have drawn, draws only once its owner has resumed it;
- nobody whose label may have left is later held out.
"""

from functools import cached_property
from typing import Any

import numpy as np

from peer import ladder
from peer.base.errors import InputError
from peer.home.events import DrewLabels
from peer.home.home import Home
from peer.home.settings import LearnerSettings
from peer.kinds.buying import Labels, Task
from peer.protocol.commitments import label_digest
from peer.v1 import keyed_pb2
from peer.v1 import market_pb2 as pb

_TABLE, _SKETCH = "labels", "sketch"
_SKETCHED = 2**16  # of the least hashes of its ids


def table_of(home: Home, contract: pb.Contract) -> keyed_pb2.LabelTable:
    """Empty, if a restore has lost it."""
    drawn = DrewLabels.read(home.ledger, subject=contract.commission.labels_digest.hex())
    content = home.ledger.attachment(drawn[0].entry, _TABLE) if drawn else b""
    return keyed_pb2.LabelTable.FromString(content)


class LabelBook:
    """What has been drawn of one task's labels, and what may be."""

    def __init__(self, home: Home, task: Task[Any], settings: LearnerSettings) -> None:
        self._home, self._task, self._settings = home, task, settings

    @property
    def is_drawn(self) -> bool:
        return self._earlier()[0] is not None

    def check_holdout(self) -> None:
        for drew, _ in self._overlaps():
            if drew.holdout < self._settings.holdout_share:
                raise InputError(
                    "a commissioned score was fitted to labels that this `holdout` would score it "
                    f"on; set it to {drew.holdout:g} or less"
                )

    def summary(self) -> dict[str, str]:
        drew, spent = self._earlier()
        rung = self._rung(drew, spent)
        total = f"ε = {spent + (0 if drew else rung):.2f} on each person at most"
        return self._labels.summary(rung) | {
            "Your labels": (
                f"were drawn before, and the same table serves again: {total}"
                if drew
                else f"are drawn when a commission is signed, for every seller alike: {total}"
            ),
            "A commission": (
                "has no preview or sample, so its predicted gain is a guess. Once its seller "
                "approves, the price is owed whatever the score gains"
            ),
        }

    def terms(self) -> pb.Commission:
        """Draw the labels, unless that has been done."""
        ledger, labels = self._home.ledger, self._labels
        with ledger.transaction():
            drew, spent = self._earlier()
            rung = self._rung(drew, spent)
            if drew:
                return pb.Commission(labels_digest=bytes.fromhex(drew.entry.subject), epsilon=rung)
            table = labels.draw(rung)
            stored = {_TABLE: table.SerializeToString(), _SKETCH: self._ids[:_SKETCHED].tobytes()}
            DrewLabels(labels.name, rung, self._settings.holdout_share).record(
                ledger, subject=label_digest(table).hex(), attachments=stored
            )
        self._home.mark_draws()
        return pb.Commission(labels_digest=label_digest(table), epsilon=rung)

    @cached_property
    def _labels(self) -> Labels:
        return self._task.labels()

    @cached_property
    def _ids(self) -> np.ndarray:
        return self._labels.fingerprints()

    def _overlaps(self) -> list[tuple[DrewLabels, float]]:
        """The draws that cover some of these persons, each with the share of its own that are."""
        ledger, found = self._home.ledger, []
        for drew in DrewLabels.read(ledger):
            theirs = np.frombuffer(ledger.attachment(drew.entry, _SKETCH), "<u8")
            found.append((drew, float(np.isin(theirs, self._ids).mean())))
        return [(drew, share) for drew, share in found if share]

    def _earlier(self) -> tuple[DrewLabels | None, float]:
        """The draw that serves this task, and all that this home has spent on labels."""
        overlaps, drawn = self._overlaps(), DrewLabels.read(self._home.ledger)
        same = [
            drew for drew, share in overlaps if drew.target == self._labels.name and share > 0.5
        ]
        # A restored home learns from its deals of the draws that it has lost.
        known = {drew.entry.subject for drew in drawn}
        signed = (deal.contract.commission for deal in self._home.deals.all("learner"))
        lost = {c.labels_digest: c.epsilon for c in signed if c.labels_digest.hex() not in known}
        spent = sum(drew.epsilon for drew in drawn) + sum(lost.values())
        return next(reversed(same), None), spent

    def _rung(self, drew: DrewLabels | None, spent: float) -> float:
        allowed = self._settings.commission or 0
        if drew and drew.epsilon in ladder.rungs_up_to(allowed):
            return drew.epsilon
        if drew or not ladder.rungs_up_to(allowed - spent):
            raise InputError(
                f"your labels were drawn before, at ε = {spent:.2f} in all, and "
                f"`commission` caps their total; raise it past {spent + (0 if drew else 0.5):.2f} "
                "if you accept that"
            )
        if self._home.is_unresumed:
            raise InputError(
                "this home is a restored copy, and its original may have drawn these labels; if "
                "it did not, or you accept a second draw, run `peer resume`"
            )
        return ladder.round_down(allowed - spent)
