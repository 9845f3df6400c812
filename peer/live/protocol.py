"""The services of a live market, and the true rows that pass between a daemon and its owner."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from peer.base import limits
from peer.base.errors import ProtocolError
from peer.kinds.columns.arrivals import Rows
from peer.protocol.refusal import RefusalError
from peer.v1 import envelope_pb2
from peer.v1 import live_pb2 as pb

if TYPE_CHECKING:
    from peer.transport.server import Call

LIVE_SERVICE = "peer.v1.LiveService"
FEED_SERVICE = "peer.v1.FeedService"
LEARNER_SERVICE = "peer.v1.LearnerService"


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
