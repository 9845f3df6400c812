"""What the learner can expect of sellers before it buys, and which of them resell one draw."""

import math
from collections.abc import Sequence

import numpy as np

from peer.base.types import Floats
from peer.kinds.rows.audit import ROUNDING
from peer.kinds.rows.linear import OwnRows
from peer.kinds.rows.released import View, squares_range
from peer.kinds.rows.stacking import LinearScores, row_losses
from peer.models.training import held_out

# The loss that more rows could remove is taken to fall as the square root of their number.
_DECAY = 0.5
# The headroom that is usual for a learner with no rows, and the rows a class that lower it by √2.
_USUAL_HEADROOM, _USUAL_ROWS = 0.9, 3
_CLASSES_OF_A_NUMBER = 4  # that a numeric target counts for
_HEADROOM_DOUBT = 0.05  # the standard error of the usual headroom, beside the measured one's
_LEAST_OF_USUAL = 0.1
_HALVINGS = 2
_SKETCH_DIRECTIONS = 128


class LearningCurve:
    """How the loss of the learner's linear score falls with its rows."""

    def __init__(self, own: OwnRows) -> None:
        self._own = own
        self.left_out, self.losses = _left_out(own)

    def headroom(self) -> float:
        """The share of the loss that unlimited rows would remove, by what half of them lose.

        A hundred rows can make that anything from none to most, so it is blended with what is
        usual at this many rows a class.
        """
        own, full = self._own, self.losses
        per_class = len(own.y) / own.design_effect / (len(own.classes) or _CLASSES_OF_A_NUMBER)
        usual = _USUAL_HEADROOM / math.sqrt(1 + per_class / _USUAL_ROWS)
        if len(own.y) < 8 * own.design_effect:
            return usual
        halved = np.empty((_HALVINGS, len(own.y)))
        rng = np.random.default_rng(0)
        persons = np.arange(len(own.y)) if own.persons is None else own.persons
        for losses in halved:
            is_half = held_out(own.groups, 0.5, rng.permutation(len(own.y))[persons])
            for rows in map(np.flatnonzero, (is_half, ~is_half)):
                losses[rows] = _left_out(own.part(rows))[1]
        both = np.isfinite(halved + full).all(axis=0)
        if both.sum() < 2:
            return usual
        if not full[both].any():
            return 0.0
        shares = (halved.mean(axis=0) - full)[both] / (full[both].mean() * (2**_DECAY - 1))
        doubt = float(shares.var(ddof=1)) / len(shares) * own.design_effect
        belief = _HEADROOM_DOUBT**2 / (_HEADROOM_DOUBT**2 + doubt)
        measured = belief * float(shares.mean()) + (1 - belief) * usual
        return min(max(measured, _LEAST_OF_USUAL * usual), _USUAL_HEADROOM)

    def explained(self, part: OwnRows) -> float:
        """The share of what the learner's features explain that `part` of them does too."""
        own = self._own
        blank = OwnRows(np.zeros((len(own.y), 1)), own.y, own.classes, own.persons)
        unaided, partly = (_left_out(rows)[1] for rows in (blank, part))
        whole, some = (unaided - self.losses)[own.judges], (unaided - partly)[own.judges]
        # The part gets the benefit of the doubt, of which little is left near none or near all.
        error = 2 / math.sqrt(len(whole) / own.design_effect)
        if whole.mean() <= error * (whole - some).std():
            return 1.0
        most = some.mean() + error * min(some.std(), (whole - some).std())
        return float(np.clip(most / whole.mean(), 0, 1))

    def covered(self, worths: Sequence[Floats]) -> float:
        """The share of the headroom that goes if each class gains the worth of so many rows."""
        counts = self._own.counts / self._own.design_effect
        left = (counts / np.maximum(counts + sum(worths), 1e-300)) ** _DECAY
        return 1 - float(counts @ left) / float(counts.sum())


def _left_out(own: OwnRows) -> tuple[Floats, Floats]:
    """Each row's linear score from the others, and its loss, which is NaN unless it is a judge."""
    scores = LinearScores(own, {}).blend((), own.judges).left_out
    losses = np.full(len(own.y), np.nan)
    losses[own.judges] = row_losses(own, scores[own.judges], own.judges)
    return scores, losses


def similarity(covariances: Sequence[Floats]) -> Floats:
    """The cosine between sellers' covariances along the same directions."""
    flat = np.array([covariance.ravel() for covariance in covariances])
    flat /= np.maximum(np.linalg.norm(flat, axis=1, keepdims=True), 1e-300)
    return np.asarray(np.clip(flat @ flat.T, -1, 1))


def copies(views: Sequence[View | None]) -> dict[int, int]:
    """Each view that lies closer to an earlier one than its own noise would let it, to that one.

    Only the later view's noise counts, so a seller cannot frame a rival by overstating its own.
    """
    sketches: dict[int, Floats] = {}
    copy_of: dict[int, int] = {}
    for later, view in enumerate(views):
        if view is None:
            continue
        size = min(len(view.offset), _SKETCH_DIRECTIONS)
        flat = view.leading(size).covariance.ravel() / math.sqrt(2)
        least = squares_range(size * (size + 1) // 2)[0] * view.second_noise**2
        limit = max(least, (ROUNDING / 10) ** 2 * float(flat @ flat))
        for earlier, other in sketches.items():
            if len(other) == len(flat) and np.sum((flat - other) ** 2) <= limit:
                copy_of[later] = copy_of.get(earlier, earlier)
                break
        sketches[later] = flat
    return copy_of
