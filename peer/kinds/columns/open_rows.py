"""The rows that have come under open live contracts. They are held once they are settled."""

import copy
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from peer.base.errors import StorageError
from peer.base.sqlite import DURABLE, Database
from peer.home.deals import Deal
from peer.home.holdings import Delivery, Holding, Unsettled
from peer.home.home import LIVE_FILE, Home
from peer.kinds.columns import wire
from peer.kinds.columns.codes import Cells
from peer.privacy.response import EMPTY
from peer.protocol.offers import outline
from peer.v1 import market_pb2 as pb

VERSION = 3


class OpenRows(Database):
    """Their part of the markets' file, which has no tables until a market has made them."""

    def __init__(self, home: Path) -> None:
        remedy = "delete it, and the live market starts afresh, with its open period paid in full"
        super().__init__(home / LIVE_FILE, DURABLE, str(home / LIVE_FILE), remedy)
        self.version = self._schema_version()
        if self.version > VERSION:
            raise StorageError(f"{self.path} is from a newer peermarket; upgrade it")

    def save_rows(self, deal: str, listed: bytes, rows: Iterable[tuple[int, list[int]]]) -> None:
        """Rows to be paid for, with a listing that has the levels of all of the deal's codes."""
        with self.transaction():
            self._query("INSERT OR REPLACE INTO listings VALUES (?, ?)", deal, listed)
            query = "INSERT OR REPLACE INTO counted VALUES (?, ?, ?)"
            self._db.executemany(query, ((deal, time, bytes(codes)) for time, codes in rows))

    def rows(self, deal: str) -> tuple[pb.Listing, Cells] | None:
        with self.transaction(writes=False):
            rows = self._query("SELECT time, codes FROM counted WHERE deal = ? ORDER BY time", deal)
            listed = self._query("SELECT content FROM listings WHERE deal = ?", deal)
        if not rows:
            return None
        listing = pb.Listing.FromString(listed[0][0])
        return listing, Cells(*unpacked(rows, "u1", len(outline(listing).names)))

    def deals(self) -> list[str]:
        """Those that have rows here."""
        return [deal for (deal,) in self._query("SELECT deal FROM listings")]

    def unsettled(self, home: Home) -> Unsettled:
        found: Unsettled = {}
        for deal in filter(None, map(home.deals.get, self.deals())):
            if deal.is_open and (rows := self.rows(deal.id)):
                listed = deal.peer, deal.contract.offer.listing
                come = Holding(deal.peer, [delivery(deal, *rows)], [deal.id])
                found[listed] = found[listed] + come if listed in found else come
        return found

    def forget_rows(self, deal: str) -> None:
        with self.transaction():
            self._query("DELETE FROM counted WHERE deal = ?", deal)
            self._query("DELETE FROM listings WHERE deal = ?", deal)

    def _query(self, query: str, *values: object) -> list[Any]:
        with self._guarded():
            return self._db.execute(query, values).fetchall()


def unsettled(home: Home) -> Unsettled:
    if not (home.path / LIVE_FILE).exists():
        return {}
    with closing(OpenRows(home.path)) as stored:
        return stored.unsettled(home) if stored.version else {}


def delivery(deal: Deal, listing: pb.Listing, cells: Cells) -> Delivery:
    """A live deal's rows as a holding. Its listing has grown by them."""
    listing = copy.deepcopy(listing)
    listed = outline(listing)
    new = cells.codes[cells.times > listed.last_time]
    listing.rows += len(new)
    listed.filled[:] = np.add(listed.filled[:], (new != EMPTY).sum(axis=0)).tolist()
    listed.last_time = max(listed.last_time, int(cells.times[-1]))
    chunk = pb.Chunk(deal=deal.id, last=True, columns={"cells": wire.pack_cells(cells)})
    return Delivery(listing, deal.contract.offer.epsilon, [chunk])


def unpacked(rows: list[tuple[int, bytes]], dtype: str, columns: int) -> tuple[Any, Any]:
    cells = np.frombuffer(b"".join(content for _, content in rows), dtype)
    return np.array([time for time, _ in rows], np.int64), cells.reshape(-1, columns)
