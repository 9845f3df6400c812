"""Telling a retry, which is answered, from a replay, which is refused."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from peer.base import limits
from peer.base.errors import StorageError
from peer.protocol.refusal import RefusalError
from peer.v1 import envelope_pb2 as pb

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


class ReplayGuard:
    """Remembers each request until it would be refused as stale anyway.

    It is on disk so that it outlives a restart and takes no memory. It is not synced: whatever a
    request changes is made idempotent by the ledger.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._pruned_at = 0
        with self._guarded():
            path.touch(mode=0o600)
            self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._db.executescript(_SCHEMA)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except (sqlite3.DatabaseError, OSError) as error:
                raise StorageError(
                    f"cannot use {self._path}: {error}; check the disk's free space, or delete "
                    "the file, which holds only the ids of the last minutes' requests"
                ) from None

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

    def close(self) -> None:
        with self._lock:
            self._db.close()
