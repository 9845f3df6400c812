"""A home's markets on disk: their states, their ticks, and the rows of their open contracts.

A market is known by its model's name, and the adaptive one by none. Rows belong to their contract,
whichever market fetched them.
"""

import io
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ConfigDict, TypeAdapter

from peer.base import limits
from peer.base.archive import from_arrays, to_arrays
from peer.base.errors import StorageError
from peer.base.sqlite import DURABLE, Database
from peer.data.series import Rows
from peer.home.home import LIVE_FILE
from peer.kinds.columns.codes import Cells
from peer.live.state import Progress, Setup, State
from peer.protocol.offers import outline
from peer.v1 import live_pb2 as pb
from peer.v1 import market_pb2

VERSION = 3
SCHEMA = (
    "CREATE TABLE IF NOT EXISTS markets"
    " (market TEXT, part TEXT, content BLOB NOT NULL, PRIMARY KEY (market, part))",
    "CREATE TABLE IF NOT EXISTS forecasts"
    " (market TEXT, time INTEGER, content BLOB NOT NULL, PRIMARY KEY (market, time))",
    "CREATE TABLE IF NOT EXISTS own (time INTEGER PRIMARY KEY, content BLOB NOT NULL)",
    "CREATE TABLE IF NOT EXISTS listings (deal TEXT PRIMARY KEY, content BLOB NOT NULL)",
    "CREATE TABLE IF NOT EXISTS counted"
    " (deal TEXT, time INTEGER, codes BLOB NOT NULL, PRIMARY KEY (deal, time)) WITHOUT ROWID",
    f"PRAGMA user_version = {VERSION}",
)
_TICKS_AT_ONCE = 256
# In a tuple, because only then does a plain dataclass take the setting that keeps NaN.
_KEEP_NAN = ConfigDict(
    ser_json_inf_nan="constants", ser_json_bytes="base64", val_json_bytes="base64"
)
_SETUP = TypeAdapter(tuple[Setup], config=_KEEP_NAN)
_PROGRESS = TypeAdapter(tuple[Progress], config=_KEEP_NAN)


class Store(Database):
    def __init__(self, home: Path) -> None:
        remedy = "delete it, and the live market starts afresh, with its open period paid in full"
        super().__init__(home / LIVE_FILE, DURABLE, str(home / LIVE_FILE), remedy)
        if (version := self._schema_version()) > VERSION:
            raise StorageError(f"{self.path} is from a newer peermarket; upgrade it")
        if not version:
            with self.transaction():
                for statement in SCHEMA:
                    self._db.execute(statement)

    def setups(self) -> list[Setup]:
        rows = self._query("SELECT content FROM markets WHERE part = 'setup' ORDER BY market")
        return [self._parsed(_SETUP, content) for (content,) in rows]

    def states(self) -> list[State]:
        return [state for setup in self.setups() if (state := self.load(setup.model))]

    def load(self, market: str = "") -> State | None:
        query = "SELECT part, content FROM markets WHERE market = ? AND part != 'models'"
        if not (parts := dict(self._query(query, market))):
            return None
        return self._parsed(_SETUP, parts.get("setup")), self._parsed(_PROGRESS, parts.get("now"))

    def models(self) -> Any:
        """The adaptive market's. None if they cannot be read, and so have to be fitted again."""
        for (content,) in self._query("SELECT content FROM markets WHERE part = 'models'"):
            with (
                suppress(KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile),
                np.load(io.BytesIO(content)) as archive,
            ):
                return from_arrays(dict(archive), "models", "columns")
        return None

    def save(self, market: str, progress: Progress, setup: Setup | None = None) -> None:
        with self.transaction():
            self._put(market, "now", _PROGRESS.dump_json((progress,)))
            if setup:
                self._put(market, "setup", _SETUP.dump_json((setup,)))
                self.forget(
                    market, max(progress.time - limits.KEPT_TICKS * setup.own.step, -(2**63))
                )

    def save_models(self, models: object) -> None:
        archive = io.BytesIO()
        arrays: dict[str, Any] = to_arrays(models, "models")
        np.savez(archive, **arrays)
        self._put("", "models", archive.getvalue())

    def save_tick(self, market: str, tick: pb.Tick) -> None:
        query = "INSERT OR REPLACE INTO forecasts VALUES (?, ?, ?)"
        self._query(query, market, tick.time, tick.SerializeToString())

    def ticks(self, market: str, after: int | None) -> list[pb.Tick]:
        """Some ticks past a time, oldest first, or else the newest alone."""
        query = "SELECT content FROM forecasts WHERE market = ?"
        if after is None:
            rows = self._query(f"{query} ORDER BY time DESC LIMIT 1", market)
        else:
            query += " AND time > ? ORDER BY time LIMIT ?"
            rows = self._query(query, market, after, _TICKS_AT_ONCE)
        return [pb.Tick.FromString(content) for (content,) in rows]

    def forget(self, market: str, through: int = 2**63 - 1) -> None:
        """Drop a market's ticks, and the observations that it kept."""
        self._query("DELETE FROM forecasts WHERE market = ? AND time <= ?", market, through)
        if not market:
            self._query("DELETE FROM own WHERE time <= ?", through)

    def save_own(self, rows: Rows) -> None:
        """The adaptive market's observations, which the learner's file need not hold."""
        for time, row in zip(rows[0].tolist(), rows[1], strict=True):
            had = self._query("SELECT content FROM own WHERE time = ?", time)
            values = np.where(np.isnan(row), np.frombuffer(had[0][0], "<f8"), row) if had else row
            query = "INSERT OR REPLACE INTO own VALUES (?, ?)"
            self._query(query, time, values.astype("<f8").tobytes())

    def own_rows(self, after: int, columns: int) -> Rows:
        query = "SELECT time, content FROM own WHERE time > ? ORDER BY time"
        return _table(self._query(query, after), "<f8", columns)

    def save_rows(self, deal: str, listed: bytes, rows: Iterable[tuple[int, list[int]]]) -> None:
        """Rows to be paid for, with a listing that has the levels of all of the deal's codes."""
        with self.transaction():
            self._query("INSERT OR REPLACE INTO listings VALUES (?, ?)", deal, listed)
            query = "INSERT OR REPLACE INTO counted VALUES (?, ?, ?)"
            self._db.executemany(query, ((deal, time, bytes(codes)) for time, codes in rows))

    def rows(self, deal: str) -> tuple[market_pb2.Listing, Cells] | None:
        with self.transaction(writes=False):
            rows = self._query("SELECT time, codes FROM counted WHERE deal = ? ORDER BY time", deal)
            listed = self._query("SELECT content FROM listings WHERE deal = ?", deal)
        if not rows:
            return None
        listing = market_pb2.Listing.FromString(listed[0][0])
        return listing, Cells(*_table(rows, "u1", len(outline(listing).names)))

    def deals(self) -> list[str]:
        """Those that have rows here."""
        return [deal for (deal,) in self._query("SELECT deal FROM listings")]

    def forget_rows(self, deal: str) -> None:
        with self.transaction():
            self._query("DELETE FROM counted WHERE deal = ?", deal)
            self._query("DELETE FROM listings WHERE deal = ?", deal)

    def _put(self, market: str, part: str, content: bytes) -> None:
        self._query("INSERT OR REPLACE INTO markets VALUES (?, ?, ?)", market, part, content)

    def _query(self, query: str, *values: object) -> list[Any]:
        with self._guarded():
            return self._db.execute(query, values).fetchall()

    def _parsed(self, shape: TypeAdapter[Any], content: bytes | None) -> Any:
        try:
            return shape.validate_json(content or b"")[0]
        except (LookupError, TypeError, ValueError):
            raise self._damaged("its state does not parse") from None


def _table(rows: list[tuple[int, bytes]], dtype: str, columns: int) -> tuple[Any, Any]:
    cells = np.frombuffer(b"".join(content for _, content in rows), dtype)
    return np.array([time for time, _ in rows], np.int64), cells.reshape(-1, columns)
