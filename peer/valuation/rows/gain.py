"""What the learner can expect of sellers before it buys, and which of them resell one draw."""

import math
from collections.abc import Sequence

import numpy as np

from peer.base.types import Floats
from peer.valuation.rows.audit import ROUNDING, squares_range
from peer.valuation.rows.models import Own, fit
from peer.valuation.rows.released import View
from peer.valuation.rows.tuning import Tuned

# The loss that more rows could remove is taken to fall as the square root of their number.
_DECAY = 0.5
_HEADROOM_DOUBT = 0.15
_HALVINGS = 2
_SKETCH_DIRECTIONS = 128


def headroom(own: Own, alone: Tuned) -> float:
    """The share of the loss that unlimited rows would remove, from what half the rows lose."""
    # Few rows measure that poorly, so it is blended with what is usual at this many rows a class.
    usual = 0.7 / math.sqrt(1 + len(own.y) / (len(own.classes) or 4) / 6)
    full = np.full(len(own.y), np.nan)
    full[own.validated] = alone.fit.losses
    halved = np.full((_HALVINGS, len(own.y)), np.nan)
    rng = np.random.default_rng(0)
    for losses in halved if len(own.y) >= 8 else ():
        by_class = np.lexsort((rng.random(len(own.y)), own.groups))
        for rows in (np.sort(by_class[start::2]) for start in (0, 1)):
            half = Own(own.x[rows], own.y[rows], own.classes)
            losses[rows[half.validated]] = fit(half, [], alone.ridge, 1).losses
    both = np.isfinite(halved + full).all(axis=0)
    if both.sum() < 2:
        return usual
    if not alone.fit.loss:
        return 0.0
    shares = (halved.mean(axis=0) - full)[both] / (alone.fit.loss * (2**_DECAY - 1))
    doubt = float(shares.var(ddof=1)) / len(shares)
    belief = _HEADROOM_DOUBT**2 / (_HEADROOM_DOUBT**2 + doubt)
    return min(max(belief * float(shares.mean()) + (1 - belief) * usual, 0), 0.9)


def expected_gain(room: float, own_counts: Floats, bought_counts: Floats) -> float:
    """The share of the loss removed by adding, to each class, the worth of so many true rows."""
    left = (own_counts / (own_counts + bought_counts)) ** _DECAY
    return room * (1 - float(own_counts @ left) / float(own_counts.sum()))


def similarity(views: Sequence[View], real: int) -> Floats:
    """The cosine between sellers' covariances along the real directions."""
    flat = np.array([view.leading(real).covariance.ravel() for view in views])
    flat /= np.maximum(np.linalg.norm(flat, axis=1, keepdims=True), 1e-300)
    return np.asarray(np.clip(flat @ flat.T, -1, 1))


def copies(views: Sequence[View]) -> dict[int, int]:
    """Each view that lies closer to an earlier one than its own noise would let it, to that one.

    Only the later view's noise counts, so a seller cannot frame a rival by overstating its own.
    """
    size = min(len(views[0].offset), _SKETCH_DIRECTIONS)
    flat = np.array([view.leading(size).covariance.ravel() for view in views]) / math.sqrt(2)
    products = flat @ flat.T
    squares = np.diagonal(products)
    least = squares_range(size * (size + 1) // 2)[0]
    copy_of: dict[int, int] = {}
    for later, view in enumerate(views):
        gaps = squares[later] + squares[:later] - 2 * products[later, :later]
        limit = max(least * view.second_noise**2, (ROUNDING / 10) ** 2 * squares[later])
        if len(close := np.flatnonzero(gaps <= limit)):
            copy_of[later] = copy_of.get(int(close[0]), int(close[0]))
    return copy_of
