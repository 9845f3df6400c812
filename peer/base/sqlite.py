"""One SQLite connection, shared by threads, whose failures are told in plain words."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from peer.base.errors import StorageError, UnwritableError
from peer.base.files import disk_fault, writing

# Without fullfsync, macOS leaves a synced write in the drive's cache.
DURABLE = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
_LOCK_WAIT_SECONDS = 30
# What SQLite reports of a sound file in bad surroundings.
_SURROUNDINGS = ("FULL", "IOERR", "CANTOPEN", "READONLY", "PERM", "BUSY", "LOCKED", "PROTOCOL")


class Database:
    """`title` names the file in an error, and `remedy` says what to do if it is damaged.

    One that cannot be written is opened for reading, unless it has a `schema` to make.
    """

    def __init__(self, path: Path, pragmas: str, title: str, remedy: str, schema: str = "") -> None:
        self.path = path
        self._title, self._remedy = title, remedy
        self._lock = threading.RLock()
        self.refusal: UnwritableError | None = None  # why it is open only for reading
        if not path.exists():
            with writing(path):
                path.touch(mode=0o600)
        try:
            self._connect("mode=rw", pragmas + schema)
        except UnwritableError as error:
            if schema or not path.stat().st_size:
                raise
            # Even a reader makes SQLite's log and its index. With no log, nobody is writing.
            has_log = Path(f"{path}-wal").exists()
            self._connect("mode=ro&" + ("readonly_shm=1" if has_log else "immutable=1"), "")
            self.only_read(error)

    def _connect(self, options: str, pragmas: str) -> None:
        with self._guarded():
            self._db = sqlite3.connect(
                f"{self.path.absolute().as_uri()}?{options}",
                timeout=_LOCK_WAIT_SECONDS,
                isolation_level=None,
                check_same_thread=False,
                uri=True,
            )
            try:
                self._db.executescript(pragmas)
            except sqlite3.Error:
                self._db.close()  # or a scratch copy would keep its space after it is deleted
                raise

    def only_read(self, refusal: UnwritableError) -> None:
        """From now on, answer every write with this error."""
        with self._guarded():
            self._db.execute("PRAGMA query_only = ON")
        self.refusal = refusal

    def close(self) -> None:
        with self._guarded():
            self._db.close()

    @contextmanager
    def transaction(self, *, writes: bool = True) -> Iterator[None]:
        """Make reads and writes one step, for other threads and processes. It may nest."""
        with self._guarded():
            if self._db.in_transaction:
                yield
                return
            self._db.execute("BEGIN IMMEDIATE" if writes and not self.refusal else "BEGIN")
            try:
                yield
                self._db.execute("COMMIT")
            finally:
                self._db.rollback()

    def copy_to(self, path: Path) -> None:
        """Write a consistent copy, whatever other processes are writing."""
        # The copy's guard names the disk that has no room for it.
        with closing(Database(path, "", str(path), self._remedy)) as to, self._lock, to._guarded():
            self._db.backup(to._db)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Hold the connection's lock, and explain its failures."""
        try:
            with self._lock:
                yield
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            # Only the code is told of damage, since the message may quote a row.
            code = getattr(error, "sqlite_errorname", "SQLITE_CORRUPT")
            is_closed = isinstance(error, sqlite3.ProgrammingError)
            if not is_closed and code.split("_")[1] not in _SURROUNDINGS:
                raise self._damaged(code) from None
            raise self.refusal or UnwritableError(
                f"cannot use {self._title}: {disk_fault(self.path.parent) or error}; "
                "check the disk's free space and the file's permissions"
            ) from error

    def _damaged(self, sign: str) -> StorageError:
        return StorageError(f"{self._title} is damaged ({sign}); {self._remedy}")

    def _schema_version(self) -> int:
        with self._guarded():
            return int(self._db.execute("PRAGMA user_version").fetchone()[0])
