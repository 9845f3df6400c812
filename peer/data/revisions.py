"""Keep a listing that release 1 drew from being drawn again at other times.

A draw knows its records by their times. Release 1 read a few kinds of file to the wrong ones.
"""

import numpy as np

from peer.base import zones
from peer.base.errors import InputError
from peer.base.types import Times
from peer.data.series import Series
from peer.data.source import Source


def check_unmoved(source: Source, series: Series) -> None:
    """Refuse a series that release 1 would have read to other times. What it drew stays on sale."""
    cause = series.revision
    if not cause and series.local and _arrow_errs(series.times, source.timezone):
        cause = f"the rules of {source.timezone} were misapplied"
    if cause:
        raise InputError(
            f"{source.data}: it was drawn by an earlier release at other times, as {cause}; to "
            "sell newer rows, put them in a file of their own and publish it under a new name"
        )


def _arrow_errs(times: Times, zone: str) -> bool:
    """Whether Arrow's rules, which release 1 used, differ here from those of `zoneinfo`."""
    import pyarrow as pa
    import pyarrow.compute as pc

    from peer.data.tables import arrow

    if zones.fixed_offset(zone) is not None:
        return False
    try:
        local = pc.local_timestamp(arrow.numbers(times).cast(pa.timestamp("us", zone)))
    except pa.ArrowInvalid:  # release 1 could not have read the file on this machine
        return False
    return not np.array_equal(arrow.to_numpy(local.cast(pa.int64())), zones.to_wall(times, zone))
