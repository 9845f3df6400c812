"""The ledger: an append-only, hash-chained log in SQLite, with the arrays that entries store.

Invariants:
- an entry is durable before `append` or its transaction returns, and never changes;
- each entry's hash covers the hash before it, and the peer signs the newest, so that an edit or
  a removal shows, at the end too;
- an entry is checked against its hash whenever it is read;
- every so often a seal signs the count of each kind of entry so far, so that a check need not read
  a year of live draws to know that nothing else has gone;
- everything else that a peer knows (whom it trusts, its deals, its draws) is read from entries.
"""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from peer.base import clock
from peer.base.errors import StorageError, VerificationError
from peer.base.sqlite import DURABLE, Database

log = logging.getLogger("peer")

# The newest release that has written to a home. Every release refuses a later one than its own.
RELEASE = 3
_SEALED, _SEAL_CONTEXT, _ENTRIES_A_SEAL = "sealed", b"peer.v1.Seal:", 1_024
# These come with every live row. Before the last seal, only a whole check reads them.
_BULK = ("ticked", "sketched", _SEALED)
# A damaged index would hide a draw or a revocation that the chain still holds.
_COUNT_INDEXED = """
SELECT count(*) FROM entries AS e INDEXED BY by_event WHERE event = ? AND seq > ?
AND EXISTS (SELECT 1 FROM entries INDEXED BY by_subject WHERE subject = e.subject AND seq = e.seq)
AND EXISTS (
    SELECT 1 FROM entries INDEXED BY by_peer
    WHERE peer = e.peer AND event = e.event AND at = e.at AND seq = e.seq
)
"""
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
PRAGMA user_version = {RELEASE};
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
        self._is_behind = False
        if not create and not path.exists():
            raise StorageError(
                f"the ledger {path} is missing, and with it the record of what was drawn and "
                "owed; restore it from a backup"
            )
        super().__init__(path, DURABLE, f"the ledger {path}", _RESTORE, _SCHEMA * create)
        if not 0 < (release := self._schema_version()) <= RELEASE:
            self.close()
            if release <= 0:
                raise self._damaged("it has no version")
            raise StorageError(
                f"release {release} of peermarket has written to {path.parent}, and this is "
                f"release {RELEASE}; upgrade peermarket, or roll back: `peer restore` a backup "
                "from before the upgrade into an empty folder"
            )
        self.is_current = release == RELEASE

    def claim(self) -> None:
        """Shut out earlier releases, before anything is stored that they would misread."""
        with self.transaction():
            self._db.execute(f"PRAGMA user_version = {max(RELEASE, self._schema_version())}")
        self.is_current = True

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
        attachments = attachments or {}
        digests = {name: _digest(content) for name, content in attachments.items()}
        facts_json = json.dumps({**(facts or {}), **({"attachments": digests} if digests else {})})
        with self.transaction():
            stored = [(digests[name], content) for name, content in attachments.items()]
            self._db.executemany("INSERT OR IGNORE INTO attachments VALUES (?, ?)", stored)
            seq, previous = self._head()
            row = (seq + 1, clock.now(), event, peer, subject, facts_json, evidence)
            entry = Entry(*row)
            link = entry.chained(previous)
            self._db.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?)", (*row, link))
            self._db.execute(
                "UPDATE head SET seq = ?, hash = ?, signature = ?",
                (entry.seq, link, self._sign(_HEAD_CONTEXT + link)),
            )
            if not entry.seq % _ENTRIES_A_SEAL:
                self.seal()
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
        rows = self._rows(f"{_SELECT} {where}", values)
        return sorted(map(self._checked, rows), key=lambda entry: entry.seq)

    def last(self, subject: str) -> Entry | None:
        return next(iter(self.newest(1, subject)), None)

    def newest(self, count: int, subject: str, *events: str) -> list[Entry]:
        where, values = _conditions(events, subject=subject)
        rows = self._rows(f"{_SELECT} {where} ORDER BY seq DESC LIMIT ?", [*values, count])
        return list(map(self._checked, rows))

    def _rows(self, query: str, values: Sequence[str | int] = ()) -> list[Any]:
        with self._guarded():
            return self._db.execute(query, values).fetchall()

    def _checked(self, row: Sequence[Any]) -> Entry:
        *fields, link, previous = row
        entry = Entry(*fields)
        if tuple(map(type, row)) != _ROW_TYPES or entry.chained(previous) != link:
            what = "was edited" if previous or entry.seq == 1 else "follows one that was removed"
            raise VerificationError(f"entry {entry.seq} of {self.path} {what}; {_RESTORE}")
        return entry

    def _head(self) -> tuple[int, bytes]:
        rows = self._rows("SELECT seq, hash FROM head")
        if [tuple(map(type, row)) for row in rows] != [(int, bytes)]:
            raise self._damaged("it has no head")
        return rows[0][0], rows[0][1]

    def count(self, *events: str, peer: str | None = None, since: int | None = None) -> int:
        where, values = _conditions(events, peer, since=since)
        return int(self._rows(f"SELECT count(*) FROM entries {where}", values)[0][0])

    def latest(self, *events: str) -> int:
        """The sequence number of the newest such entry, or 0: a cheap test for change."""
        each = ", coalesce((SELECT max(seq) FROM entries WHERE event = ?), 0)" * len(events)
        return int(self._rows(f"SELECT max(0{each})", events)[0][0])

    def attachment(self, entry: Entry, name: str) -> bytes:
        wanted = entry.facts["attachments"][name]
        rows = self._rows("SELECT content FROM attachments WHERE digest = ?", [wanted])
        content = rows[0][0] if rows else None
        if not isinstance(content, bytes) or _digest(content) != wanted:
            raise StorageError(
                f"the data stored with entry {entry.seq} ({entry.event} {entry.subject}) of "
                f"{self.path} is missing or damaged; restore the ledger from a backup"
            )
        return content

    def checkpoint(self) -> bool:
        """Move the entries from SQLite's log into the ledger's own file. Say if all have moved.

        Without this, losing the log would roll the ledger back to an earlier, valid state. It never
        waits: another process may read for as long as it likes, and the daemon tries again.
        """
        ((busy, logged, moved),) = self._rows("PRAGMA wal_checkpoint(PASSIVE)")
        was_behind, self._is_behind = self._is_behind, bool(busy or moved < logged)
        if self._is_behind and not was_behind:
            log.warning(
                "another process is reading %s, so its newest entries are only in its -wal file "
                "for now; do not delete that file",
                self.path,
            )
        return not self._is_behind

    def seal(self) -> None:
        """Spare later checks the entries so far, unless only a few follow the last seal."""
        if self._head()[0] - self.latest(_SEALED) < _ENTRIES_A_SEAL // 2:
            return
        with self.transaction():
            counts = self._walk(*self._last_seal())
            signature = self._sign(_sealed(self._head()[0] + 1, counts))
            self.append(_SEALED, facts={"counts": counts}, evidence=signature)

    def verify(self, *, attachments: bool = True) -> int:
        """Check the chain, its signed head and every attachment. Return the number of entries.

        Without `attachments` it is the quick check that precedes other work: it reads the chain
        from the last seal on, and counts the earlier entries, which are checked as they are read.
        """
        with self.transaction(writes=False):
            if not attachments:
                return self._verify_from_seal()
            counts = self._walk(0, Counter(), attachments=True)
            if self._rows("PRAGMA integrity_check(entries)") != [("ok",)]:
                raise self._damaged("an index disagrees with the entries")
            return counts.total()

    def _verify_from_seal(self) -> int:
        start, sealed = self._last_seal()
        counts = self._walk(start, sealed)
        for event, count in counts.items():
            after, due = (start, count - sealed[event]) if event in _BULK else (0, count)
            if self._rows(_COUNT_INDEXED, (event, after)) != [(due,)]:
                raise VerificationError(
                    f"an entry ({event}) was removed from {self.path}, or an index is damaged; "
                    f"{_RESTORE}"
                )
        return counts.total()

    def _last_seal(self) -> tuple[int, Counter[str]]:
        """How many entries precede it, in all and of each kind."""
        for seal in self.entries(_SEALED, after=self.latest(_SEALED) - 1):
            counts = Counter[str](seal.facts["counts"])
            if seal.evidence != self._sign(_sealed(seal.seq, counts)):
                raise VerificationError(f"entry {seal.seq} of {self.path} was edited; {_RESTORE}")
            return seal.seq - 1, counts
        return 0, Counter()

    def _walk(self, start: int, sealed: Counter[str], *, attachments: bool = False) -> Counter[str]:
        """Check the chain from past `start` to its signed head, and count its entries too."""
        seq, link, counts = start, b"", sealed.copy()
        rows = self._db.execute(f"{_SELECT} WHERE seq > ? ORDER BY seq", (start,))
        for seq, row in enumerate(rows, start + 1):
            if row[0] != seq:
                raise VerificationError(f"entry {seq} was removed from {self.path}; {_RESTORE}")
            entry, link = self._checked(row), row[-2]
            counts[entry.event] += 1
            for name in entry.facts.get("attachments", ()) if attachments else ():
                self.attachment(entry, name)
        head = self._rows("SELECT seq, hash, signature FROM head")
        # Ed25519 is deterministic, so signing again gives the signature to expect.
        if not seq or head != [(seq, link, self._sign(_HEAD_CONTEXT + link))]:
            raise VerificationError(
                f"{self.path} does not end at its signed head: entries were removed or rewritten; "
                f"{_RESTORE}"
            )
        return counts


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _sealed(seq: int, counts: Mapping[str, int]) -> bytes:
    return _SEAL_CONTEXT + json.dumps([seq, counts], sort_keys=True).encode()


def _conditions(
    events: Sequence[str],
    peer: str | None = None,
    subject: str | None = None,
    since: int | None = None,
    after: int | None = None,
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
