"""An owner's calls to its own running daemon."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from datetime import datetime
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from peer import live
from peer.base import clock, limits
from peer.base.errors import InputError, PeerError, UnreachableError
from peer.home.home import Home
from peer.learner.results import Result
from peer.v1 import live_pb2 as pb

_KINDS = {
    "survey": pb.JOB_KIND_SURVEY,
    "dry run": pb.JOB_KIND_DRY_RUN,
    "purchase": pb.JOB_KIND_PURCHASE,
}
_TICKS_AT_ONCE = 100


class Daemon:
    """Times are datetimes with a zone, or NumPy's in UTC. An empty cell is NaN or None."""

    def __init__(self, home: Home) -> None:
        settings = home.settings
        self._stack = ExitStack()
        # A row may wait for its own deadline, and behind another's.
        patience = 6 * limits.TIMEOUT_SECONDS + 2 * (settings.live.deadline if settings.live else 0)
        self._feed, self._learner = (
            self._stack.enter_context(closing(home.dial_own(patience, service)))
            for service in (live.FEED_SERVICE, live.LEARNER_SERVICE)
        )

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def append(self, listing: str, times: ArrayLike | Sequence[datetime], values: ArrayLike) -> int:
        """Add rows to a live listing. Return how many were new, and so drawn."""
        return sum(
            self._feed.call(
                "Append", pb.NewRows(listing=listing, rows=rows), pb.Appended
            ).reply.body.drawn
            for rows in _batches(times, values, limits.MAX_ROWS_AT_ONCE)
        )

    def observe(self, times: ArrayLike | Sequence[datetime], values: ArrayLike) -> pb.Observed:
        """Add rows of the target, the features and any baseline. Each new time is a tick."""
        observed = pb.Observed()
        for rows in _batches(times, values, _TICKS_AT_ONCE):
            part = self._learner.call("Observe", pb.Observations(rows=rows), pb.Observed).reply.body
            observed = pb.Observed(ticks=observed.ticks + part.ticks, latest=part.latest)
        return observed

    def ticks(self, after: datetime | None = None, *, follow: bool = False) -> Iterator[pb.Tick]:
        """Forecasts and decoded values, from past a time or else from the newest tick."""
        query = pb.TickQuery(after=_micros([after])[0] if after else None, follow=follow)
        for reply in self._learner.stream("Ticks", self._learner.sign(query), pb.Tick, None):
            yield reply.body
        if follow:
            raise UnreachableError("the daemon stopped; start it, and follow from the last tick")

    def start(self, kind: Literal["survey", "dry run", "purchase"], **settings: Any) -> str:
        """Start a job in the daemon, and return its id. Settings override those of [learner]."""
        request = pb.JobRequest(kind=_KINDS[kind], settings_json=json.dumps(settings, default=str))
        return self._learner.call("Start", request, pb.Job).reply.body.id

    def watch(self, job: str) -> Iterator[pb.Job]:
        request = self._learner.sign(pb.JobQuery(id=job))
        return (reply.body for reply in self._learner.stream("Watch", request, pb.Job, None))

    def wait(self, job: str) -> Result:
        *_, last = pb.Job(), *self.watch(job)
        if not last.result_json:
            raise PeerError(last.error or "the daemon stopped first; start the job again")
        return Result.model_validate_json(last.result_json)


def _batches(times: Any, values: ArrayLike, size: int) -> Iterator[list[pb.Row]]:
    micros = _micros(times)
    try:
        cells = np.asarray(values, object)
        table = (cells[:, None] if cells.ndim == 1 else cells).tolist()
        rows = [_row(time, row) for time, row in zip(micros, table, strict=True)]
    except (TypeError, ValueError):
        raise InputError("give one number, or one row of numbers, for each time") from None
    rows.sort(key=lambda row: row.time)
    for start in range(0, max(len(rows), 1), size):
        yield rows[start : start + size]


def _row(time: int, cells: Sequence[Any]) -> pb.Row:
    """Each cell is a number, a category's text, or None."""
    texts = {place: cell for place, cell in enumerate(cells) if isinstance(cell, str)}
    values = [math.nan if cell is None or isinstance(cell, str) else float(cell) for cell in cells]
    return pb.Row(time=time, values=values, texts=texts)


def _micros(times: Any) -> list[int]:
    given = np.asarray(times)
    if given.ndim == 1 and given.dtype.kind == "M":
        return list(given.astype("M8[us]").astype(np.int64).tolist())
    if given.ndim != 1 or not all(isinstance(t, datetime) and t.tzinfo for t in given):
        raise InputError("give a list of times, each a datetime with a zone or a NumPy datetime64")
    return [clock.from_datetime(time) for time in given]
