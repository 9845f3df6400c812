"""What the learner can expect of sellers before it buys, and which of them resell one draw."""

import math
from collections.abc import Sequence

import numpy as np

from peer.base.types import Floats
from peer.kinds.rows.audit import ROUNDING, squares_range
from peer.kinds.rows.linear import OwnRows
from peer.kinds.rows.released import View
from peer.kinds.rows.stacking import LinearScores
from peer.models.training import held_out

# The loss that more rows could remove is taken to fall as the square root of their number.
_DECAY = 0.5
# The headroom that is usual for a learner with no rows, and the rows a class that lower it by √2.
_USUAL_HEADROOM, _USUAL_ROWS = 0.7, 6
_CLASSES_OF_A_NUMBER = 4  # that a numeric target counts for
_HEADROOM_DOUBT = 0.15  # the standard error of the usual headroom, beside the measured one's
_LEAST_OF_USUAL = 0.1
_HALVINGS = 2
_SKETCH_DIRECTIONS = 128


def left_out_losses(own: OwnRows) -> Floats:
    """Each judge's log loss or squared error under the own linear score, and NaN elsewhere."""
    scores, losses = LinearScores(own, []), np.full(len(own.y), np.nan)
    losses[own.judges] = scores.losses(scores.blend((), own.judges).left_out)[own.judges]
    return losses


def headroom(own: OwnRows, full: Floats) -> float:
    """The share of the `full` losses that unlimited rows would remove, by what half lose."""
    # Few rows measure that poorly, so it is blended with what is usual at this many rows a class.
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
            losses[rows] = left_out_losses(own.part(rows))
    both = np.isfinite(halved + full).all(axis=0)
    if both.sum() < 2:
        return usual
    if not full[both].any():
        return 0.0
    shares = (halved.mean(axis=0) - full)[both] / (full[both].mean() * (2**_DECAY - 1))
    doubt = float(shares.var(ddof=1)) / len(shares) * own.design_effect
    belief = _HEADROOM_DOUBT**2 / (_HEADROOM_DOUBT**2 + doubt)
    measured = belief * float(shares.mean()) + (1 - belief) * usual
    return min(max(measured, _LEAST_OF_USUAL * usual), 0.9)


def explained(own: OwnRows, full: Floats, part: OwnRows) -> float:
    """The share of what the learner's features explain that `part` of them does too."""
    unaided = left_out_losses(OwnRows(np.zeros((len(own.y), 1)), own.y, own.classes, own.persons))
    whole, some = (unaided - full)[own.judges], (unaided - left_out_losses(part))[own.judges]
    # Where the rows show little either way, the part gets the benefit of the doubt.
    doubt = 2 * float((whole - some).std()) / math.sqrt(len(whole) / own.design_effect)
    return min(max(some.mean() + doubt, 0) / whole.mean(), 1) if whole.mean() > doubt else 1.0


def expected_gain(room: float, own_counts: Floats, bought_counts: Floats) -> float:
    """The share of the loss removed by adding, to each class, the worth of so many true rows."""
    left = (own_counts / (own_counts + bought_counts)) ** _DECAY
    return room * (1 - float(own_counts @ left) / float(own_counts.sum()))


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
