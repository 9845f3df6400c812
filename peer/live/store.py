"""A home's markets on disk: their states, their ticks, and the rows of their open contracts.

A market is known by its model's name, and the adaptive one by none. Rows belong to their contract,
whichever market fetched them.
"""

import io
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ConfigDict, TypeAdapter

from peer.base import limits
from peer.base.archive import from_arrays, read_npz, to_arrays
from peer.data.series import Rows
from peer.kinds.columns.open_rows import VERSION, OpenRows, unpacked
from peer.live.state import Progress, Setup, State
from peer.v1 import live_pb2 as pb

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


class Store(OpenRows):
    def __init__(self, home: Path) -> None:
        super().__init__(home)
        if not self.version:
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
            with suppress(KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile):
                return from_arrays(read_npz(content), "models", "columns")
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
        return unpacked(self._query(query, after), "<f8", columns)

    def _put(self, market: str, part: str, content: bytes) -> None:
        self._query("INSERT OR REPLACE INTO markets VALUES (?, ?, ?)", market, part, content)

    def _parsed(self, shape: TypeAdapter[Any], content: bytes | None) -> Any:
        try:
            return shape.validate_json(content or b"")[0]
        except (LookupError, TypeError, ValueError):
            raise self._damaged("its state does not parse") from None
