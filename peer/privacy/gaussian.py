"""The Gaussian mechanism on the integers.

Statistics are exact integers and the noise is an integer drawn without sight of them, so no
rounding depends on the data. A discrete Gaussian this wide is a continuous one followed by a
random rounding, and the sum of two is again a discrete Gaussian, both to within factors of
1 ± 1e-100. The continuous mechanism's exact calibration therefore holds at every rung.
"""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

from peer.privacy.entropy import random_words

DELTA = 1e-6
MIN_SIGMA = 32  # grid steps

# Extra noise that pays for the rounding above and for the sampler, which gives each integer its
# probability to a relative 1e-13, apart from events of total probability under 1e-19. It
# also leaves over 2% of δ unspent at every rung, which the selection of class names relies on.
_MARGIN = 1.002
_TAIL_SIGMAS = 10
_SLOT_BITS = 16
_BATCH = 2**16


def delta_at(epsilon: float, mu: float) -> float:
    """The least δ at which noise of standard deviation sensitivity / mu is (ε, δ)-private."""
    near, far = (math.erfc((epsilon / mu + side * mu / 2) / math.sqrt(2)) / 2 for side in (-1, 1))
    return near - math.exp(epsilon) * far


@cache
def budget(epsilon: float) -> float:
    """What ε allows the squares of sensitivity / sigma to add up to, over all releases."""
    low, high = 0.0, 16.0
    for _ in range(60):
        mu = (low + high) / 2
        low, high = (mu, high) if delta_at(epsilon, mu) <= DELTA else (low, mu)
    return (low / _MARGIN) ** 2


def discrete_gaussian(sigma: float, count: int) -> NDArray[np.int64]:
    """Integers k with probability proportional to exp(-k² / 2σ²), by rejection from a staircase."""
    if not MIN_SIGMA <= sigma <= 2**48:
        raise ValueError(f"sigma must be from {MIN_SIGMA} to 2^48 grid steps, not {sigma:g}")
    width = 2 ** int(math.log2(sigma / 16))
    reach = math.ceil(_TAIL_SIGMAS * sigma / width)
    starts = np.arange(-reach, reach) * width
    peaks = np.exp(-0.5 * (np.clip(0, starts, starts + width - 1) / sigma) ** 2)
    # A stair gets whole slots of a table, rounded up; the chance of keeping a draw corrects that.
    slots_per_unit = (2**_SLOT_BITS - len(starts)) / peaks.sum()
    slots = np.ceil(peaks * slots_per_unit).astype(np.int64)
    stairs = np.repeat(np.arange(len(starts)), slots)
    start_of, odds_of = np.zeros(2**_SLOT_BITS, np.int64), np.zeros(2**_SLOT_BITS)
    start_of[: len(stairs)] = starts[stairs]
    odds_of[: len(stairs)] = (2.0**64 * slots_per_unit / slots)[stairs]

    drawn = np.empty(count, np.int64)
    filled = 0
    while filled < count:
        size = min(_BATCH, (count - filled) * 9 // 8 + 8)
        picks, coins = random_words(2 * size).reshape(2, size)
        slot = (picks >> np.uint64(64 - _SLOT_BITS)).view(np.int64)
        values = start_of[slot] + (picks.view(np.int64) & (width - 1))
        kept = values[coins < odds_of[slot] * np.exp(-0.5 * (values / sigma) ** 2)]
        kept = kept[: count - filled]
        drawn[filled : filled + len(kept)] = kept
        filled += len(kept)
    return drawn
