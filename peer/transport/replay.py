"""Telling a retry, which is answered, from a replay, which is refused."""

from pathlib import Path

from peer.base import limits
from peer.base.sqlite import Database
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


class ReplayGuard(Database):
    """Remembers each request until it would be refused as stale anyway.

    It is on disk so that it outlives a restart and takes no memory. It is not synced: whatever a
    request changes is made idempotent by the ledger.
    """

    def __init__(self, path: Path) -> None:
        remedy = "delete it, as it holds only the ids of the last minutes' requests"
        super().__init__(path, _SCHEMA, str(path), remedy)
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
