"""A live market on disk: its state, and its latest ticks. A tick is one durable transaction."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from pydantic import ConfigDict, TypeAdapter, ValidationError

from peer.base import limits
from peer.base.errors import StorageError
from peer.base.sqlite import DURABLE, Database
from peer.kinds.columns.arrivals import Rows
from peer.live.forecast.state import Now, Plan
from peer.v1 import live_pb2 as pb
from peer.valuation.columns.codes import Cells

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
_PLAN = TypeAdapter(tuple[Plan], config=_KEEP_NAN)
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

    def load(self) -> tuple[Plan, Now] | None:
        with self._guarded():
            stored = dict(self._db.execute("SELECT name, content FROM state"))
        if not stored:
            return None
        try:
            return _PLAN.validate_json(stored["plan"])[0], _NOW.validate_json(stored["now"])[0]
        except ValidationError:
            raise self._damaged("its state does not parse") from None

    def save(
        self,
        now: Now,
        *,
        plan: Plan | None = None,
        tick: pb.Tick | None = None,
        own: Sequence[tuple[int, Sequence[float]]] = (),
        counted: Sequence[tuple[str, int, bytes]] = (),
    ) -> None:
        """`counted` are rows that are to be paid for, each as its deal, time and codes."""
        with self.transaction():
            put = "INSERT OR REPLACE INTO state VALUES (?, ?)"
            self._db.execute(put, ("now", _NOW.dump_json((now,))))
            self._db.executemany("INSERT OR REPLACE INTO counted VALUES (?, ?, ?)", counted)
            if not now.contracts:  # they are in the holdings now
                self._db.execute("DELETE FROM counted")
            if plan:
                self._db.execute(put, ("plan", _PLAN.dump_json((plan,))))
                oldest = now.time - limits.KEPT_TICKS * plan.own.step
                for table in ("ticks", "own"):
                    self._db.execute(
                        f"DELETE FROM {table} WHERE time <= ?", (max(oldest, -(2**63)),)
                    )
            if tick:
                row = (tick.time, tick.SerializeToString())
                self._db.execute("INSERT OR REPLACE INTO ticks VALUES (?, ?)", row)
            for time, values in own:
                self._put_own(time, np.array(values, "<f8"))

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
