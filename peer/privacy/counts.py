"""Integer noise for counts, and for choosing the greatest of some scores. Both are pure ε."""

import math

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats
from peer.privacy.entropy import random_words

Integers = NDArray[np.int64]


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
