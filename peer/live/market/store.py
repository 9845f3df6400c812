"""A live market on disk: its state, and its latest ticks. A tick is one durable transaction."""

import io
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ConfigDict, TypeAdapter

from peer.base import limits
from peer.base.archive import from_arrays, to_arrays
from peer.base.errors import StorageError
from peer.base.sqlite import DURABLE, Database
from peer.kinds.columns.arrivals import Rows
from peer.kinds.columns.codes import Cells
from peer.live.forecast.models import Models
from peer.live.forecast.state import Now, Setup
from peer.live.market import release_1
from peer.v1 import live_pb2 as pb

FILE = "live.sqlite"
_VERSION = 2
_SCHEMA = f"""
BEGIN;
CREATE TABLE IF NOT EXISTS state (name TEXT PRIMARY KEY, content BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS ticks (time INTEGER PRIMARY KEY, content BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS own (time INTEGER PRIMARY KEY, content BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS counted (
    deal TEXT, time INTEGER, codes BLOB NOT NULL, PRIMARY KEY (deal, time)
) WITHOUT ROWID;
PRAGMA user_version = {_VERSION};
COMMIT;
"""
_TICKS_AT_ONCE = 256
# In a tuple, because only then does a plain dataclass take the setting that keeps NaN.
_KEEP_NAN = ConfigDict(
    ser_json_inf_nan="constants", ser_json_bytes="base64", val_json_bytes="base64"
)
_SETUP = TypeAdapter(tuple[Setup], config=_KEEP_NAN)
_NOW = TypeAdapter(tuple[Now], config=_KEEP_NAN)


class Store(Database):
    def __init__(self, home: Path) -> None:
        remedy = "delete it, and the live market starts afresh, with its open period paid in full"
        super().__init__(home / FILE, DURABLE, str(home / FILE), remedy)
        if (version := self._schema_version()) > _VERSION:
            raise StorageError(f"{self.path} is from a newer peermarket; upgrade it")
        if version < _VERSION:
            with self._guarded():
                self._db.executescript(_SCHEMA)

    def load(self) -> tuple[Setup, Now] | None:
        with self._guarded():
            stored = dict(
                self._db.execute("SELECT name, content FROM state WHERE name != 'models'")
            )
        if not stored:
            return None
        try:
            if "setup" not in stored:
                return release_1.state(stored["plan"], stored["now"])
            return _SETUP.validate_json(stored["setup"])[0], _NOW.validate_json(stored["now"])[0]
        except (LookupError, TypeError, ValueError):
            raise self._damaged("its state does not parse") from None

    def models(self) -> Models | None:
        """None if there are none that can be read, in which case they are fitted again."""
        with self._guarded():
            row = self._db.execute("SELECT content FROM state WHERE name = 'models'").fetchone()
        try:
            with np.load(io.BytesIO(row[0])) as archive:
                models: Models = from_arrays(dict(archive), "models", "columns")
        except (KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile):
            return None
        return models

    def save(
        self,
        now: Now,
        *,
        setup: Setup | None = None,
        models: Models | None = None,
        tick: pb.Tick | None = None,
        own: Rows | None = None,
        counted: Sequence[tuple[str, int, bytes]] = (),
    ) -> None:
        """`counted` are rows that are to be paid for, each as its deal, time and codes."""
        with self.transaction():
            put = "INSERT OR REPLACE INTO state VALUES (?, ?)"
            self._db.execute(put, ("now", _NOW.dump_json((now,))))
            self._db.executemany("INSERT OR REPLACE INTO counted VALUES (?, ?, ?)", counted)
            if not now.contracts:  # they are in the holdings now
                self._db.execute("DELETE FROM counted")
            if setup:
                self._db.execute(put, ("setup", _SETUP.dump_json((setup,))))
                self._db.execute("DELETE FROM state WHERE name = 'plan'")
                oldest = max(now.time - limits.KEPT_TICKS * setup.own.step, -(2**63))
                for table in ("ticks", "own"):
                    self._db.execute(f"DELETE FROM {table} WHERE time <= ?", (oldest,))
            if models:
                archive = io.BytesIO()
                arrays: dict[str, Any] = to_arrays(models, "models")
                np.savez(archive, **arrays)
                self._db.execute(put, ("models", archive.getvalue()))
            if tick:
                row = (tick.time, tick.SerializeToString())
                self._db.execute("INSERT OR REPLACE INTO ticks VALUES (?, ?)", row)
            for time, values in zip(own[0].tolist(), own[1], strict=True) if own else ():
                self._put_own(time, values.astype("<f8"))

    def forget_rows(self) -> None:
        with self.transaction():
            self._db.execute("DELETE FROM ticks")
            self._db.execute("DELETE FROM own")

    def ticks(self, after: int | None) -> list[pb.Tick]:
        """Some ticks past a time, oldest first, or else the newest alone."""
        later = f"WHERE time > ? ORDER BY time LIMIT {_TICKS_AT_ONCE}", (after,)
        clause, values = ("ORDER BY time DESC LIMIT 1", ()) if after is None else later
        with self._guarded():
            rows = self._db.execute(f"SELECT content FROM ticks {clause}", values).fetchall()
        return [pb.Tick.FromString(content) for (content,) in rows]

    def values(self, after: int, through: int) -> Iterator[pb.BoughtValue]:
        """The bought values of the ticks between two times, and perhaps of a few more."""
        while after < through and (ticks := self.ticks(after)):
            yield from (value for tick in ticks for value in tick.values)
            after = ticks[-1].time

    def rows(self, deal: str, columns: int) -> Cells:
        """Those that have been counted under a contract of the open period."""
        with self._guarded():
            query = "SELECT time, codes FROM counted WHERE deal = ? ORDER BY time"
            rows = self._db.execute(query, (deal,)).fetchall()
        codes = np.frombuffer(b"".join(codes for _, codes in rows), np.uint8)
        return Cells(np.array([time for time, _ in rows], np.int64), codes.reshape(-1, columns))

    def own_rows(self, after: int, columns: int) -> Rows:
        """The learner's observations past a time, which its file need not hold."""
        with self._guarded():
            query = "SELECT time, content FROM own WHERE time > ? ORDER BY time"
            rows = self._db.execute(query, (after,)).fetchall()
        values = np.frombuffer(b"".join(content for _, content in rows), "<f8")
        return np.array([time for time, _ in rows], np.int64), values.reshape(-1, columns)

    def _put_own(self, time: int, values: np.ndarray) -> None:
        for (content,) in self._db.execute("SELECT content FROM own WHERE time = ?", (time,)):
            values = np.where(np.isnan(values), np.frombuffer(content, "<f8"), values)
        self._db.execute("INSERT OR REPLACE INTO own VALUES (?, ?)", (time, values.tobytes()))
