"""New rows of live listings: taking them in, drawing them, and handing them to streams.

Invariants:
- only a row later than every drawn one is drawn, so no time is drawn twice;
- a draw is in the ledger before any stream can see it;
- streams share one short tape of recent draws, and one that falls behind reads the stock.
"""

import logging
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

import numpy as np
from numpy.typing import NDArray

from peer.base import limits
from peer.base.errors import InputError, PeerError, ProtocolError
from peer.base.types import Floats
from peer.data.following import POLL_SECONDS, Follower
from peer.data.series import Series, in_phase
from peer.home.events import Drew
from peer.home.home import Home
from peer.kinds.columns.arrivals import Rows, check_rows
from peer.kinds.columns.fingerprints import fingerprints
from peer.kinds.columns.stock import ColumnStock
from peer.kinds.selling import Block
from peer.live import protocol as live
from peer.privacy import levels, response
from peer.protocol.refusal import RefusalError
from peer.protocol.scopes import Spans
from peer.seller import live_draws, publishing
from peer.seller.shelf import Item, Shelf
from peer.transport.server import Call, Route
from peer.v1 import envelope_pb2 as wire
from peer.v1 import live_pb2 as pb
from peer.valuation.columns.codes import Cells

log = logging.getLogger("peer")

_DRAWS_ON_TAPE = 64
_POLLS_PER_CHECKPOINT = 25
_ROWS_PER_SKETCH, _ROWS_IN_SKETCH, _PRINTS_PER_COLUMN = 32, 256, 4


@dataclass
class _Tape:
    drawn_through: int  # as its item's
    newest: int
    rows: int
    values: Floats  # the latest true rows, since a fingerprint spans many
    # Each draw, with the newest time before it.
    recent: deque[tuple[int, Block]] = field(default_factory=lambda: deque(maxlen=_DRAWS_ON_TAPE))

    def since(self, cursor: int) -> list[Block]:
        """Draws that hold every row past the cursor, or none if the tape starts too late."""
        blocks = []
        for before, block in reversed(self.recent):
            blocks.append(block)
            if before <= cursor:
                return blocks
        return []


def _sketch(values: Floats) -> NDArray[np.uint64]:
    """Fingerprints by which `peer publish` knows a copy of any long stretch of these rows."""
    parts = np.array_split(values, max(len(values) // _ROWS_IN_SKETCH, 1))
    return np.concatenate([fingerprints(c)[:_PRINTS_PER_COLUMN] for part in parts for c in part.T])


def _follower(home: Home, item: Item) -> Follower:
    step = item.listing.column_listing.step
    return Follower(item.settings, item.settings.columns, step, home.path)


def _polled(item: Item, follower: Follower) -> Series | None:
    if series := follower.poll():
        publishing.check_pinned(item.settings, item.first)
        names = item.listing.column_listing.names
        if [name.casefold() for name in series.names] != [name.casefold() for name in names]:
            raise InputError("the file's columns have moved; put them back")
    return series


def fault(home: Home, item: Item) -> str | None:
    """Why a live listing takes no rows from its file. Unlike the log, this may quote a value."""
    listed = item.listing.column_listing
    try:
        if series := _polled(item, _follower(home, item)):
            new = series.times > listed.last_time
            check_rows((series.times[new], series.values[new]), listed.last_time, listed.step)
    except InputError as error:
        return str(error)
    return None


class Feed:
    def __init__(self, home: Home, shelf: Shelf) -> None:
        self._home = home
        self._shelf = shelf
        self._tapes: dict[str, _Tape] = {}
        self._changed = threading.Condition()
        self._stopped = threading.Event()

    def routes(self) -> list[Route]:
        return [Route("Append", pb.NewRows, self._append)]

    @property
    def is_stopped(self) -> bool:
        return self._stopped.is_set()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Follow the live listings' files."""
        follower = threading.Thread(target=self._follow, daemon=True)
        follower.start()
        try:
            yield
        finally:
            self._stopped.set()
            with self._changed:
                self._changed.notify_all()
            follower.join()

    def wait(self, listing: str, cursor: int) -> None:
        """Return once there may be rows past the cursor, and soon in any case."""

        def is_ready() -> bool:
            tape = self._tapes.get(listing)
            return self.is_stopped or tape is None or tape.newest > cursor

        with self._changed:
            self._changed.wait_for(is_ready, POLL_SECONDS)

    def rows(
        self, item: Item, rung: float, cursor: int, through: int, most: int
    ) -> tuple[Cells, int]:
        """The next rows past the cursor and up to a time, and the cursor that follows them."""
        with self._changed:
            tape = self._tape(item)
            newest = tape.newest
            parts = tape.since(cursor)
        if newest <= cursor:
            width = len(item.listing.column_listing.names)
            return Cells(np.empty(0, np.int64), np.empty((0, width), np.uint8)), cursor
        if parts:
            stock = ColumnStock(
                [live_draws.merged(item.first, parts)], rung, Spans.of(item.withdrawn)
            )
        else:
            whole = self._item(item.listing.name, with_ticks=True).stock
            assert isinstance(whole, ColumnStock)
            stock = whole
        cells = stock.cells(rung)
        end = min(newest, through)
        wanted = np.flatnonzero((cells.times > cursor) & (cells.times <= end))
        sent = wanted[np.argsort(cells.times[wanted])][: min(most, limits.MAX_ROWS_AT_ONCE)]
        cursor = end if len(sent) == len(wanted) else int(cells.times[sent[-1]])
        return Cells(cells.times[sent], cells.codes[sent]), cursor

    def append(self, listing: str, rows: Rows) -> int:
        """Noise and store those of these sorted rows that are new. Return how many were."""
        return self._draw(self._item(listing), rows)

    def _draw(self, item: Item, rows: Rows) -> int:
        ledger, listing = self._home.ledger, item.listing.name
        phase = item.listing.column_listing.step, int(item.first["times"][0])
        times, kept = in_phase(rows[0], *phase)
        rows = times, rows[1][kept]
        with self._changed:
            while True:
                tape, first = self._tape(item), item.first
                check_rows(rows, tape.newest, item.listing.column_listing.step)
                assert item.consent is not None
                new = rows[0] > max(tape.newest, in_phase(np.array([tape.newest]), *phase)[0][0])
                if item.consent.not_before is not None:
                    new &= rows[0] >= item.consent.not_before
                if not new.any():
                    return 0
                rows_after = tape.rows + int(new.sum())
                if rows_after > limits.MAX_SERIES_ROWS:
                    raise InputError(
                        f"{listing} is full, at {limits.MAX_SERIES_ROWS:,} rows; "
                        "publish the later rows as another listing"
                    )
                values = np.vstack([tape.values, rows[1][new]])
                true = np.column_stack(list(map(levels.quantise, rows[1][new].T, first["cuts"])))
                codes = response.separate_noise(len(first["times"]), true.shape[1]).respond(
                    true, first.drew.epsilon
                )
                block: Block = {"times": rows[0][new], "codes": codes}
                with ledger.transaction():
                    # Otherwise `peer publish` has just run, and may have drawn these very rows.
                    if ledger.latest(Drew.name) == tape.drawn_through:
                        live_draws.store(ledger, listing, block)
                        if rows_after // _ROWS_PER_SKETCH > tape.rows // _ROWS_PER_SKETCH:
                            live_draws.store_sketch(ledger, listing, _sketch(values))
                        break
                item = self._item(listing)
            tape.recent.append((tape.newest, block))
            tape.newest, tape.rows = int(block["times"][-1]), rows_after
            tape.values = values[-_ROWS_IN_SKETCH:].copy()
            self._changed.notify_all()
        return len(true)

    def _append(self, call: Call[pb.NewRows]) -> wire.Signed:
        live.check_owner(call, self._home.identity.id)
        item = self._item(call.body.listing)
        rows = live.unpack_rows(call.body.rows, item.listing.column_listing.names)
        try:
            drawn = self._draw(item, rows)
        except InputError as error:
            raise ProtocolError(str(error)) from None
        return call.reply(pb.Appended(drawn=drawn, skipped=len(call.body.rows) - drawn))

    def _item(self, listing: str, *, with_ticks: bool = False) -> Item:
        item = self._shelf.items(with_ticks=with_ticks).get(listing)
        if item is None:
            raise RefusalError(
                wire.REASON_UNKNOWN_LISTING, f"there is no listing named {listing[:80]!r}"
            )
        if item.consent is None:
            raise RefusalError(
                wire.REASON_NOT_FOR_SALE,
                f"{listing} is not live; set live = true in peer.toml, and run `peer publish`",
            )
        return item

    def _tape(self, item: Item) -> _Tape:
        name = item.listing.name
        tape = self._tapes.get(name)
        if tape is None or tape.drawn_through < item.drawn_through:
            whole = self._item(name, with_ticks=True)
            listed = whole.listing.column_listing
            values = tape.values if tape else np.empty((0, len(listed.names)))
            tape = _Tape(whole.drawn_through, listed.last_time, whole.listing.rows, values)
            self._tapes[name] = tape
        return tape

    def _follow(self) -> None:
        followers: dict[str, Follower] = {}
        for poll in count():
            if self._stopped.wait(POLL_SECONDS):
                return
            try:
                if followers and not poll % _POLLS_PER_CHECKPOINT:
                    self._home.ledger.checkpoint()
                items = self._shelf.items(with_ticks=False)
            except PeerError:
                continue  # every call meets the same fault, and logs it
            for name, item in items.items():
                if not item.consent:
                    followers.pop(name, None)
                    continue
                if name not in followers or followers[name].source != item.settings:
                    followers[name] = _follower(self._home, item)
                with followers[name].logging_faults("`peer status`"):
                    self._read(item, followers[name])

    def _read(self, item: Item, follower: Follower) -> None:
        if series := _polled(item, follower):
            with self._changed:
                new = series.times > self._tape(item).newest
            self._draw(item, (series.times[new], series.values[new]))
