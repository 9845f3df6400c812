"""The one place that reads the time of day. Rules take the time as a parameter."""

import time
from datetime import UTC, date, datetime, timedelta

from peer.base.errors import InputError

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def now() -> int:
    """Microseconds since 1970 UTC."""
    return time.time_ns() // 1_000


def to_datetime(micros: int) -> datetime:
    return _EPOCH + timedelta(microseconds=micros)


def from_datetime(time: datetime) -> int:
    return (time - _EPOCH) // timedelta(microseconds=1)


def parsed(given: date | str) -> datetime:
    """A caller's time, as an object or in ISO 8601. It may lack a zone."""
    try:
        return given if isinstance(given, datetime) else datetime.fromisoformat(str(given))
    except ValueError:
        raise InputError(f"{given!r} is no time; write it as 2031-05-01T09:00") from None


def iso(micros: int) -> str:
    return to_datetime(micros).strftime("%Y-%m-%dT%H:%M:%SZ")
