"""Which calls a server lets in: none past its caller's share, and none that is a replay."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from peer.base import limits
from peer.base.sqlite import Database
from peer.protocol.refusal import RefusalError
from peer.v1 import envelope_pb2 as pb


@dataclass
class _Share:
    calls: int = 0
    streams: int = 0
    tokens: float = limits.MAX_CALLS_PER_SECOND
    refilled_at: float = field(default_factory=time.monotonic)
    turns: threading.Semaphore = field(
        default_factory=lambda: threading.Semaphore(limits.MAX_LARGE_REQUESTS)
    )


class Throttle:
    """Each caller's share of a server, so that one peer cannot starve the others."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._shares: defaultdict[str, _Share] = defaultdict(_Share)
        self._streams = 0

    @contextmanager
    def slot(self, caller: str, *, streams: bool) -> Iterator[None]:
        """One open call's part of its caller's share."""
        rate = limits.MAX_CALLS_PER_SECOND
        with self._lock:
            share = self._shares[caller]
            now = time.monotonic()
            share.tokens = min(rate, share.tokens + (now - share.refilled_at) * rate)
            share.refilled_at = now
            if share.calls >= limits.MAX_OPEN_CALLS:
                raise _busy(f"{limits.MAX_OPEN_CALLS} calls open")
            if streams and share.streams >= limits.MAX_OPEN_STREAMS:
                raise _busy(f"{limits.MAX_OPEN_STREAMS} streams open")
            if streams and self._streams >= limits.SERVER_STREAMS:
                raise RefusalError(
                    pb.REASON_BUSY, f"it serves {limits.SERVER_STREAMS} streams; retry later"
                )
            if share.tokens < 1:
                raise _busy(f"{rate} calls a second")
            share.tokens -= 1
            share.calls += 1
            share.streams += streams
            self._streams += streams
        try:
            yield
        finally:
            with self._lock:
                share.calls -= 1
                share.streams -= streams
                self._streams -= streams

    @contextmanager
    def reading(self, caller: str, requests: Iterator[bytes]) -> Iterator[bytes]:
        """A call needs a turn to read its request, and keeps it if that turns out to be large."""
        with ExitStack() as turn:
            turn.enter_context(self._shares[caller].turns)
            content = next(requests, b"")
            if len(content) <= limits.MAX_CHUNK_BYTES:
                turn.close()
            yield content


def _busy(limit: str) -> RefusalError:
    return RefusalError(pb.REASON_BUSY, f"a peer may have {limit}; slow down and retry")


_WINDOW = limits.MAX_CLOCK_SKEW_SECONDS * limits.MICROS_PER_SECOND
_PRUNE_EVERY = 10 * limits.MICROS_PER_SECOND
_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS seen (
    sender TEXT, request_id BLOB, sent_at INTEGER, body_digest BLOB,
    PRIMARY KEY (sender, request_id, sent_at)
) WITHOUT ROWID;
"""


class ReplayGuard(Database):
    """Remembers each request until it would be refused as stale anyway.

    It is on disk so that it outlives a restart and takes no memory. It is not synced: whatever a
    request changes is made idempotent by the ledger.
    """

    def __init__(self, path: Path) -> None:
        remedy = "delete it, as it holds only the ids of the last minutes' requests"
        super().__init__(path, "", str(path), remedy, _SCHEMA)
        self._pruned_at = 0

    def admit(self, header: pb.Header, now: int) -> None:
        request = (header.sender, header.request_id)
        with self._guarded():
            earlier = self._db.execute(
                "SELECT body_digest FROM seen WHERE sender = ? AND request_id = ? LIMIT 1", request
            ).fetchone()
            if earlier and earlier[0] != header.body_digest:
                raise RefusalError(
                    pb.REASON_REQUEST_ID_REUSED, "this request id was used for another message"
                )
            added = self._db.execute(
                "INSERT OR IGNORE INTO seen VALUES (?, ?, ?, ?)",
                (*request, header.sent_at, header.body_digest),
            )
            if not added.rowcount:
                raise RefusalError(
                    pb.REASON_REPLAYED, "this message was already received; sign a retry anew"
                )
            if abs(now - self._pruned_at) > _PRUNE_EVERY:
                self._db.execute("DELETE FROM seen WHERE sent_at < ?", (now - _WINDOW,))
                self._pruned_at = now
