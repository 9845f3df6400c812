"""The services of a live market, and the true rows that pass between a daemon and its owner."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from peer.base import clock, limits
from peer.base.errors import InputError, ProtocolError
from peer.protocol.refusal import RefusalError
from peer.v1 import envelope_pb2
from peer.v1 import live_pb2 as pb

if TYPE_CHECKING:
    from peer.transport.server import Call

LIVE_SERVICE = "peer.v1.LiveService"
FEED_SERVICE = "peer.v1.FeedService"
LEARNER_SERVICE = "peer.v1.LearnerService"
_YEAR_1 = -62_135_596_800 * limits.MICROS_PER_SECOND

Rows = tuple[NDArray[np.int64], NDArray[np.float64]]


def check_owner(call: "Call[Any]", owner: str) -> None:
    if call.caller.id != owner:
        raise RefusalError(envelope_pb2.REASON_NOT_ALLOWED, "only the daemon's owner may ask this")


def unpack_rows(rows: Sequence[pb.Row], names: Sequence[str]) -> Rows:
    """Sorted by time. Of rows with one time, the first is kept."""
    if len(rows) > limits.MAX_ROWS_AT_ONCE:
        raise RefusalError(
            envelope_pb2.REASON_TOO_LARGE, f"send at most {limits.MAX_ROWS_AT_ONCE:,} rows at once"
        )
    if any(len(row.values) != len(names) for row in rows):
        raise ProtocolError(f"each row needs one value for each of: {', '.join(names)}")
    first = {row.time: row.values for row in reversed(rows)}
    times = sorted(first)
    values = np.array([first[time][:] for time in times]).reshape(len(times), len(names))
    return np.array(times, np.int64), values


def check_rows(rows: Rows, newest: int, step: int) -> None:
    """Refuse, before any is used, sorted rows that would spoil a series for good."""
    times, values = rows
    if (np.abs(values) > limits.MAX_LIVE_VALUE).any():
        raise InputError(f"a value is past ±{limits.MAX_LIVE_VALUE:g}; leave that cell empty")
    now, leap = clock.now(), limits.MAX_LEAP_SECONDS * limits.MICROS_PER_SECOND
    for time in times.tolist():
        if not _YEAR_1 <= time <= max(now, newest + step) + leap:
            raise InputError(
                f"a row's time is far past both the clock and the newest row, {clock.iso(newest)}, "
                "or before the year 1; correct it"
            )
        newest = max(newest, time)
