"""True rows of a series that arrive after its history."""

import numpy as np

from peer.base import clock, limits
from peer.base.errors import InputError
from peer.base.types import Floats, Times

_YEAR_1 = -62_135_596_800 * limits.MICROS_PER_SECOND

Rows = tuple[Times, Floats]


def check_rows(rows: Rows, newest: int, step: int, ahead: int = 0) -> None:
    """Refuse, before any is used, sorted rows that would spoil a series for good."""
    times, values = rows
    if (np.abs(values) > limits.MAX_LIVE_VALUE).any():
        raise InputError(f"a value is past ±{limits.MAX_LIVE_VALUE:g}; leave that cell empty")
    now, leap = clock.now() + ahead * step, limits.MAX_LEAP_SECONDS * limits.MICROS_PER_SECOND
    for time in times.tolist():
        if not _YEAR_1 <= time <= max(now, newest + step) + leap:
            raise InputError(
                f"a row's time is far past both the clock and the newest row, {clock.iso(newest)}, "
                "or before the year 1; correct it"
            )
        newest = max(newest, time)
