"""Whether later rows have left the range of a listing's levels.

Every row pays for finding levels, at every rung. A later row's share is spent at most once, in one
window of rows: a part on this test, and the rest on new levels if the test says so. Nothing else
may decide a switch, since its moment is public.
"""

import math
from collections.abc import Sequence

import numpy as np

from peer.base.types import Floats
from peer.privacy.mechanisms import noisy_counts

TEST_SHARE = 0.2  # of a window's budget

_EVIDENCE = 200  # ε times the rows, for each column, that finding levels needs
_ALARM = 8  # times the noise: about one false alarm in 6,000 windows
_ALIKE = 0.8  # the overlap of two ranges at which one set of levels serves for both


def fewest_rows(epsilon: float, columns: int) -> int:
    return math.ceil(_EVIDENCE * columns / epsilon)


def outside(values: Floats, bounds: Floats) -> int:
    """How many rows have a value beyond its column's bounds. This is no private figure."""
    return int(((values < bounds[:, 0]) | (values > bounds[:, 1])).any(axis=1).sum())


def allowed_share(bounds: Floats) -> float:
    """Of rows that may lie outside, as some of the history did. Few sets of levels can be had."""
    return 0.03 + 0.02 * int(np.isfinite(bounds[:, 0]).sum())


def has_left(values: Floats, bounds: Floats, epsilon: float) -> bool:
    """ε-DP for a replaced row."""
    count = noisy_counts(np.array([outside(values, bounds)]), 1, epsilon)[0]
    return bool(count > allowed_share(bounds) * len(values) + _ALARM / epsilon)


def likest(known: Sequence[Floats], bounds: Floats) -> tuple[int, bool]:
    """Which known bounds are most like these, as when a season returns, and if that is enough."""
    numeric = np.isfinite(bounds[:, 0])
    ends = np.stack(np.broadcast_arrays(np.array(known), bounds))[:, :, numeric]
    low, high = ends[..., 0], ends[..., 1]
    both, either = high.min(axis=0) - low.max(axis=0), high.max(axis=0) - low.min(axis=0)
    overlap = (both / np.maximum(either, 1e-300)).min(axis=1, initial=1)
    return int(overlap.argmax()), bool(overlap.max() >= _ALIKE)
