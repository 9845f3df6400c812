"""Randomness from the operating system. Nothing here takes a seed."""

import os

import numpy as np
from numpy.typing import NDArray


def random_words(count: int) -> NDArray[np.uint64]:
    """Uniform 64-bit words, as a read-only array."""
    return np.frombuffer(os.urandom(8 * count), dtype=np.uint64)
