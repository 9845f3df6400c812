"""Integer noise from the operating system: geometric for pure ε, and Gaussian. Nothing is seeded.

Statistics are exact integers and the noise is an integer drawn without sight of them, so no
rounding depends on the data. A discrete Gaussian this wide is a continuous one followed by a
random rounding, and the sum of two is again a discrete Gaussian, both to within factors of
1 ± 1e-100. The continuous mechanism's exact calibration therefore holds at every rung.
"""

import math
import os
from functools import cache

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats

Integers = NDArray[np.int64]

DELTA = 1e-6
MIN_SIGMA = 32  # grid steps

# Extra noise that pays for the rounding above and for the sampler, which gives each integer its
# probability to a relative 1e-13, apart from events of total probability under 1e-19. It
# also leaves over 2% of δ unspent at every rung, which the selection of class names relies on.
_MARGIN = 1.002
_TAIL_SIGMAS = 10
_SLOT_BITS = 16
_BATCH = 2**16


def random_words(count: int) -> NDArray[np.uint64]:
    """Uniform 64-bit words, as a read-only array."""
    return np.frombuffer(os.urandom(8 * count), dtype=np.uint64)


def noisy_counts(counts: Integers, sensitivity: int, epsilon: float) -> Integers:
    """One row moves these counts by at most `sensitivity` in all."""
    rate = epsilon / sensitivity
    noise = geometric(counts.size, rate) - geometric(counts.size, rate)
    return counts + noise.reshape(counts.shape)


def geometric(count: int, rate: float) -> Integers:
    """Integers from 0 up, each between exp(-rate) and 1 times as likely as the one before.

    The binary digits of such a number are independent, so each is one exact integer comparison.
    The digits above those repeat one coin, and the tail is never cut.
    """
    return _high_part(count, rate) + _low_part(count, rate)


def _digits(rate: float) -> tuple[float, int]:
    """The rate to draw at, and how many digits make the low part."""
    rate *= 1 - 1e-6  # far more than the rounding of the thresholds can take back
    return rate, max(0, math.ceil(-math.log2(rate)))


def _low_part(count: int, rate: float) -> Integers:
    rate, digits = _digits(rate)
    drawn = np.zeros(count, np.int64)
    for digit in range(digits):
        threshold = int(2**64 / (1 + math.exp(rate * 2**digit)))
        drawn[random_words(count) < threshold] += 2**digit
    return drawn


def _high_part(count: int, rate: float) -> Integers:
    rate, digits = _digits(rate)
    threshold = math.ceil(2**64 * math.exp(-rate * 2**digits))
    drawn, active = np.zeros(count, np.int64), np.arange(count)
    while active.size:
        active = active[random_words(active.size) < threshold]
        drawn[active] += 2**digits
    return drawn


def noisy_max(scores: Integers, sensitivity: int, log_prior: Floats, epsilon: float) -> int:
    """The index of the best score, where one value moves each score by at most `sensitivity`.

    Each gets geometric noise. Its low part is drawn only for those that it could still make best.
    """
    rate = epsilon / (2 * sensitivity)
    head_start = np.rint(log_prior / rate).astype(np.int64)
    rough = scores + head_start + _high_part(len(scores), rate)
    close = np.flatnonzero(rough > rough.max() - 2 ** _digits(rate)[1])
    return int(close[np.argmax(rough[close] + _low_part(len(close), rate))])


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
