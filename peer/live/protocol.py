"""The services of a live market, and the true rows that pass between a daemon and its owner."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from peer.base import limits
from peer.base.errors import ProtocolError
from peer.data import spelling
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


def pack_row(time: int, cells: Sequence[Any]) -> pb.Row:
    """Each cell is a number, a category's text, or None."""
    texts = {place: cell for place, cell in enumerate(cells) if isinstance(cell, str)}
    values = [math.nan if cell is None or isinstance(cell, str) else float(cell) for cell in cells]
    return pb.Row(time=time, values=values, texts=texts)


def unpack_rows(
    rows: Sequence[pb.Row],
    names: Sequence[str],
    categories: Mapping[str, Sequence[str]] | None = None,
) -> Rows:
    """Sorted by time. Of rows with one time, the first is kept."""
    if len(rows) > limits.MAX_ROWS_AT_ONCE:
        raise RefusalError(
            envelope_pb2.REASON_TOO_LARGE, f"send at most {limits.MAX_ROWS_AT_ONCE:,} rows at once"
        )
    if any(len(row.values) != len(names) for row in rows):
        raise ProtocolError(f"each row needs one value for each of: {', '.join(names)}")
    first = {row.time: _cells(row, names, categories or {}) for row in reversed(rows)}
    times = sorted(first)
    values = np.array([first[time] for time in times]).reshape(len(times), len(names))
    return np.array(times, np.int64), values


def _cells(
    row: pb.Row, names: Sequence[str], categories: Mapping[str, Sequence[str]]
) -> list[float]:
    """A category is its place among its column's."""
    cells = row.values[:]
    for place, name in enumerate(names):
        text, known = row.texts.get(place), categories.get(name)
        if known is None and text is not None:
            try:
                cells[place] = float(text or "nan")
            except ValueError:
                raise ProtocolError(f"write each value of {name} as a number, or nan") from None
        elif known is not None:
            spelt = [spelling.category(each) for each in known]
            found = spelling.category(cells[place] if text is None else text)
            cells[place] = spelt.index(found) if found in spelt else math.nan
    return cells
