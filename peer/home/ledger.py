"""The ledger: an append-only, hash-chained log in SQLite, with the arrays that entries store.

Invariants:
- an entry is durable before `append` or its transaction returns, and never changes;
- each entry's hash covers the hash before it, and the peer signs the newest, so that an edit or
  a removal shows, at the end too;
- an entry is checked against its hash whenever it is read;
- everything else that a peer knows (whom it trusts, its deals, its draws) is read from entries.
"""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from peer.base import clock
from peer.base.errors import StorageError, VerificationError
from peer.base.sqlite import DURABLE, Database

SCHEMA_VERSION = 1
_HEAD_CONTEXT = b"peer.v1.Ledger:"
_SELECT = """
SELECT seq, at, event, peer, subject, facts, evidence, hash,
    coalesce((SELECT hash FROM entries AS earlier WHERE earlier.seq = entries.seq - 1), x'')
FROM entries
"""
_ROW_TYPES = (int, int, str, str, str, str, bytes, bytes, bytes)
_RESTORE = "restore the home from a backup"
_SCHEMA = f"""
BEGIN;
CREATE TABLE entries (
    seq INTEGER PRIMARY KEY, at INTEGER NOT NULL, event TEXT NOT NULL, peer TEXT NOT NULL,
    subject TEXT NOT NULL, facts TEXT NOT NULL, evidence BLOB NOT NULL, hash BLOB NOT NULL
);
CREATE INDEX by_event ON entries (event);
CREATE INDEX by_subject ON entries (subject);
CREATE INDEX by_peer ON entries (peer, event, at);
CREATE TABLE attachments (digest TEXT PRIMARY KEY, content BLOB NOT NULL);
CREATE TABLE head (seq INTEGER NOT NULL, hash BLOB NOT NULL, signature BLOB NOT NULL);
INSERT INTO head VALUES (0, x'', x'');
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""


@dataclass(frozen=True)
class Entry:
    seq: int
    at: int
    event: str
    peer: str  # the other party's id, if there is one
    subject: str  # what the event happened to: a deal, a listing, an offer or a purchase
    facts_json: str
    evidence: bytes  # signed messages

    @cached_property
    def facts(self) -> dict[str, Any]:
        return dict(json.loads(self.facts_json))

    def chained(self, previous: bytes) -> bytes:
        fields = [self.seq, self.at, self.event, self.peer, self.subject, self.facts_json]
        content = previous + json.dumps(fields).encode() + self.evidence
        return hashlib.sha256(content).digest()


class Ledger(Database):
    """Other processes may hold the same ledger open."""

    def __init__(self, path: Path, sign: Callable[[bytes], bytes], *, create: bool = False) -> None:
        self._sign = sign
        if not create and not path.exists():
            raise StorageError(
                f"the ledger {path} is missing, and with it the record of what was drawn and "
                "owed; restore it from a backup"
            )
        super().__init__(path, DURABLE + _SCHEMA * create, f"the ledger {path}", _RESTORE)
        if (version := self._schema_version()) != SCHEMA_VERSION:
            remedy = "upgrade peermarket" if version else "restore it from a backup"
            raise StorageError(
                f"the ledger {path} has schema version {version}, not {SCHEMA_VERSION}; {remedy}"
            )

    def append(
        self,
        event: str,
        peer: str = "",
        subject: str = "",
        facts: Mapping[str, Any] | None = None,
        evidence: bytes = b"",
        attachments: Mapping[str, bytes] | None = None,
    ) -> Entry:
        """Add an entry. Its facts name each attachment's digest, under "attachments"."""
        digests = {
            name: hashlib.sha256(content).hexdigest()
            for name, content in (attachments or {}).items()
        }
        facts_json = json.dumps({**(facts or {}), **({"attachments": digests} if digests else {})})
        with self.transaction():
            for name, content in (attachments or {}).items():
                self._db.execute(
                    "INSERT OR IGNORE INTO attachments VALUES (?, ?)", (digests[name], content)
                )
            seq, previous = self._head()
            row = (seq + 1, clock.now(), event, peer, subject, facts_json, evidence)
            entry = Entry(*row)
            link = entry.chained(previous)
            self._db.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?)", (*row, link))
            self._db.execute(
                "UPDATE head SET seq = ?, hash = ?, signature = ?",
                (entry.seq, link, self._sign(_HEAD_CONTEXT + link)),
            )
        return entry

    def entries(
        self,
        *events: str,
        peer: str | None = None,
        subject: str | None = None,
        since: int | None = None,
        after: int | None = None,
        limit: int | None = None,
    ) -> list[Entry]:
        """Matching entries, oldest first. `since` is a time, and `after` a sequence number."""
        where, values = _conditions(events, peer, subject, since, after)
        if limit is not None:
            where, values = f"{where} ORDER BY seq LIMIT ?", [*values, limit]
        with self._guarded():
            rows = self._db.execute(f"{_SELECT} {where}", values).fetchall()
        return sorted(map(self._checked, rows), key=lambda entry: entry.seq)

    def _checked(self, row: Sequence[Any]) -> Entry:
        *fields, link, previous = row
        entry = Entry(*fields)
        if tuple(map(type, row)) != _ROW_TYPES or entry.chained(previous) != link:
            what = "was edited" if previous or entry.seq == 1 else "follows one that was removed"
            raise VerificationError(f"entry {entry.seq} of {self.path} {what}; {_RESTORE}")
        return entry

    def _head(self) -> tuple[int, bytes]:
        rows = self._db.execute("SELECT seq, hash FROM head").fetchall()
        if [tuple(map(type, row)) for row in rows] != [(int, bytes)]:
            raise self._damaged("it has no head")
        return rows[0][0], rows[0][1]

    def count(self, *events: str, peer: str | None = None, since: int | None = None) -> int:
        where, values = _conditions(events, peer, None, since, None)
        with self._guarded():
            (count,) = self._db.execute(f"SELECT count(*) FROM entries {where}", values).fetchone()
        return int(count)

    def latest(self, *events: str) -> int:
        """The sequence number of the newest such entry, or 0: a cheap test for change."""
        each = ", coalesce((SELECT max(seq) FROM entries WHERE event = ?), 0)" * len(events)
        with self._guarded():
            return int(self._db.execute(f"SELECT max(0{each})", events).fetchone()[0])

    def attachment(self, entry: Entry, name: str) -> bytes:
        wanted = entry.facts["attachments"][name]
        with self._guarded():
            row = self._db.execute(
                "SELECT content FROM attachments WHERE digest = ?", (wanted,)
            ).fetchone()
        if not (row and isinstance(row[0], bytes)) or hashlib.sha256(row[0]).hexdigest() != wanted:
            raise StorageError(
                f"the data stored with entry {entry.seq} ({entry.event} {entry.subject}) of "
                f"{self.path} is missing or damaged; restore the ledger from a backup"
            )
        return bytes(row[0])

    def checkpoint(self) -> None:
        """Move the entries from SQLite's log into the ledger's own file, which then holds them all.

        Without this, losing the log would roll the ledger back to an earlier, valid state.
        """
        with self._guarded():
            self._db.execute("PRAGMA wal_checkpoint(FULL)").fetchone()

    def copy_to(self, path: Path) -> None:
        """Write a consistent copy, whatever other processes are appending."""
        with self._guarded(), closing(sqlite3.connect(path)) as copy:
            self._db.backup(copy)

    def verify(self, *, attachments: bool = True) -> int:
        """Check the chain, its signed head and every attachment. Return the number of entries."""
        with self.transaction(writes=False):
            seq, link = 0, b""
            for seq, row in enumerate(self._db.execute(f"{_SELECT} ORDER BY seq"), 1):
                if row[0] != seq:
                    raise VerificationError(f"entry {seq} was removed from {self.path}; {_RESTORE}")
                entry, link = self._checked(row), row[-2]
                for name in entry.facts.get("attachments", ()) if attachments else ():
                    self.attachment(entry, name)
            head = self._db.execute("SELECT seq, hash, signature FROM head").fetchall()
            # A damaged index would hide a draw or a revocation that the chain still holds.
            if self._db.execute("PRAGMA integrity_check(entries)").fetchall() != [("ok",)]:
                raise self._damaged("an index disagrees with the entries")
        # Ed25519 is deterministic, so signing again gives the signature to expect.
        if not seq or head != [(seq, link, self._sign(_HEAD_CONTEXT + link))]:
            raise VerificationError(
                f"{self.path} does not end at its signed head: entries were removed or rewritten; "
                f"{_RESTORE}"
            )
        return seq


def _conditions(
    events: Sequence[str],
    peer: str | None,
    subject: str | None,
    since: int | None,
    after: int | None,
) -> tuple[str, list[str | int]]:
    given = {"peer = ?": peer, "subject = ?": subject, "at >= ?": since, "seq > ?": after}
    tests = [test for test, value in given.items() if value is not None]
    values = [value for value in given.values() if value is not None]
    if events:
        # The plus keeps SQLite on the subject's index, which is far more selective.
        column = "event" if subject is None else "+event"
        tests.append(f"{column} IN ({', '.join('?' * len(events))})")
        values += events
    return f"WHERE {' AND '.join(tests) or 1}", values
