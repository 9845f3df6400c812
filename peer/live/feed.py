"""New rows of live listings: taking them in, drawing them, and handing them to streams.

Invariants:
- only a row later than every drawn one is drawn, so no time is drawn twice;
- a listing that is fed what another has drawn stops, unless the owner has agreed to that;
- a draw is in the ledger before any stream can see it;
- streams share one short tape of recent draws, and one that falls behind reads the stock.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count

import numpy as np

from peer.base import limits
from peer.base.errors import InputError, PeerError, ProtocolError
from peer.data.following import POLL_SECONDS, Follower
from peer.data.marks import as_declared
from peer.data.series import Series, in_phase
from peer.home.events import Drew
from peer.home.home import Home
from peer.kinds.columns import reading
from peer.kinds.columns.arrivals import Rows, check_rows
from peer.kinds.columns.codes import Cells
from peer.kinds.columns.coding import Coding
from peer.kinds.columns.stock import ColumnStock
from peer.kinds.selling import Block
from peer.live import protocol as live
from peer.live.tape import Tape, prints
from peer.protocol.listings import outline
from peer.protocol.refusal import RefusalError
from peer.protocol.scopes import Spans
from peer.seller import live_draws, publishing, repeats
from peer.seller.shelf import Item, Shelf
from peer.transport.server import Call, Route
from peer.v1 import envelope_pb2 as wire
from peer.v1 import live_pb2 as pb

log = logging.getLogger("peer")

_POLLS_PER_CHECKPOINT = 25
_ROWS_PER_SKETCH = 32


def _follower(home: Home, item: Item) -> Follower:
    coding = Coding.load([item.first])
    source, keywords = reading.options(item.settings, coding)
    step, spacing = coding.calendar.step, coding.calendar.spelt()
    return Follower(source, source.columns, step, home.path, spacing=spacing, **keywords)


def _polled(item: Item, follower: Follower) -> Series | None:
    if series := follower.poll():
        publishing.check_pinned(item.settings, item.first)
        return reading.as_drawn(item.settings, series, Coding.load([item.first]), item.first)
    return None


def _check(item: Item, series: Series, newest: int) -> None:
    new = series.times > newest
    ahead = item.settings.steps_ahead(series.step)
    check_rows((series.times[new], series.values[new]), newest, series.step, ahead)
    series.refuse_undeclared(series.times[new])


def fault(home: Home, item: Item) -> str | None:
    """Why a live listing takes no rows from its file. Unlike the log, this may quote a value."""
    try:
        if series := _polled(item, _follower(home, item)):
            _check(item, series, int(item.stock.keys.max()))
    except InputError as error:
        return str(error)
    return None


class Feed:
    def __init__(self, home: Home, shelf: Shelf) -> None:
        self._home = home
        self._shelf = shelf
        self._tapes: dict[str, Tape] = {}
        self._followers: dict[str, Follower] = {}
        self._marked: set[str] = set()  # the listings whose marks for no value have been logged
        self._sketches = repeats.Sketches(home.ledger)
        self._changed = threading.Condition()
        self._stopped = threading.Event()

    def routes(self) -> list[Route]:
        return [Route("Append", pb.NewRows, self._append)]

    def fault(self, item: Item) -> str | None:
        """Why the running daemon takes no rows from a live listing's file."""
        follower = self._followers.get(item.listing.name)
        return follower.fault if follower else None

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
            return self.is_stopped or (tape is not None and tape.newest > cursor)

        with self._changed:
            self._changed.wait_for(is_ready, POLL_SECONDS)

    def rows(
        self, item: Item, rung: float, cursor: int, through: int, most: int
    ) -> tuple[Cells, int]:
        """The next rows past the cursor and up to a time, and the cursor that follows them."""
        newest, parts = outline(item.listing).last_time, list[Block]()
        if item.consent:  # or else only `peer publish` adds rows, and each time there is a new item
            with self._changed:
                tape = self._tape(item)
                newest, parts = tape.newest, tape.since(cursor)
        if newest <= cursor:
            width = len(outline(item.listing).names)
            return Cells(np.empty(0, np.int64), np.empty((0, width), np.uint8)), cursor
        if parts:
            stock = ColumnStock([live_draws.merged(item.first, parts)], rung)
        else:
            whole = self._item(item.listing.name, with_ticks=True) if item.consent else item
            assert isinstance(whole.stock, ColumnStock)
            stock = ColumnStock(whole.stock.blocks, rung)
        end, times = min(newest, through), stock.keys
        spans = Spans.of([(cursor + 1, end + 1)]) - Spans.of(item.withdrawn)
        wanted = np.flatnonzero(spans.hold(times))
        sent = wanted[np.argsort(times[wanted])][: min(most, limits.MAX_ROWS_AT_ONCE)]
        return stock.cells_at(rung, sent), end if len(sent) == len(wanted) else int(times[sent[-1]])

    def append(self, listing: str, rows: Rows) -> int:
        """Noise and store those of these sorted rows that are new. Return how many were."""
        item = self._item(listing)
        with self._changed:
            if self._tape(item).lacks_a_start:  # the file may have it, and not yet have been read
                with suppress(InputError):
                    if series := _polled(item, _follower(self._home, item)):
                        self._draw(item, series)
            tape = self._tape(item)
            names, calendar = tape.coding.columns, tape.coding.calendar
            check_rows(rows, tape.newest, calendar.step, item.settings.steps_ahead(calendar.step))
            values = as_declared(rows[1], item.settings)
            series = Series(rows[0], values, names, calendar.step, spacing=calendar.spelt())
            return self._draw(item, series)

    def _draw(self, item: Item, given: Series) -> int:
        phase = given.step, int(item.first["times"][0])
        times, kept = in_phase(given.times, *phase)
        given = replace(given, times=times, values=given.values[kept])
        with self._changed:
            while (drawn := self._try(item, given, phase)) is None:
                item = self._item(item.listing.name)
            self._changed.notify_all()
        return drawn

    def _try(self, item: Item, given: Series, phase: tuple[int, int]) -> int | None:
        """None if `peer publish` has just run, and may have drawn these very rows."""
        ledger, listing, tape = self._home.ledger, item.listing.name, self._tape(item)
        _check(item, given, tape.newest)
        assert item.consent is not None
        self._warn_of_marks(item, tape, given)
        withdrawn = Spans.of(item.withdrawn)
        series = tape.continued(given, withdrawn)
        new = series.times > max(tape.newest, in_phase(np.array([tape.newest]), *phase)[0][0])
        if item.consent.not_before is not None:
            new &= series.times >= item.consent.not_before
        records, added = tape.coding.records(series), int(new.sum())
        waiting = tape.waiting(series, records, added, withdrawn)
        if not added:
            tape.remember(series)
            return 0
        if tape.rows + added > limits.MAX_SERIES_ROWS:
            raise InputError(
                f"{listing} is full, at {limits.MAX_SERIES_ROWS:,} rows; "
                "publish the later rows as another listing"
            )
        is_sketched = (tape.rows + added) // _ROWS_PER_SKETCH > tape.rows // _ROWS_PER_SKETCH
        sketch = self._sketch(listing, series, added) if is_sketched else None
        codes, window = tape.coding.draw_later(waiting, records[new], item.first.drew.epsilon)
        block: Block = {"times": series.times[new], "codes": codes}
        with ledger.transaction():
            if ledger.latest(Drew.name) != tape.drawn_through:
                return None
            live_draws.store(ledger, listing, block)
            if window:
                live_draws.store_window(ledger, listing, window)
            if sketch is not None:
                live_draws.store_sketch(ledger, listing, sketch)
        self._home.mark_draws()
        tape.advance(series, block, records[new], window)
        return added

    def _warn_of_marks(self, item: Item, tape: Tape, series: Series) -> None:
        """To empty such a cell, or to stop at it, would show learners its true size."""
        name = item.listing.name
        if name not in self._marked and tape.marks(series, item.settings).any():
            self._marked.add(name)
            log.warning(
                "%s is given what looks like a mark for no value, and sells it as a value; add it "
                "to `missing` if it is one",
                name,
            )

    def _sketch(self, listing: str, series: Series, new_rows: int) -> repeats.Prints:
        """The fingerprints to store of new rows. If another listing has them, this one stops."""
        ledger, (every, few) = self._home.ledger, prints(series, new_rows)
        others = self._sketches.holders(every) - {listing}
        if others and (others := others - self._sketches.allowed(listing)):
            with ledger.transaction():
                live_draws.store_sketch(ledger, listing, every)  # by which `publish` will know
                live_draws.revoke(ledger, listing)
            complaint = (
                f"{listing} is fed records that {min(others)} has drawn, and is no longer live; "
                "if you mean them to be drawn twice, run `peer publish --spend-again`"
            )
            log.error("%s", complaint)
            raise InputError(complaint)
        return few

    def _append(self, call: Call[pb.NewRows]) -> wire.Signed:
        live.check_owner(call, self._home.identity.id)
        item = self._item(call.body.listing)
        with self._changed:
            columns = self._tape(item).coding.columns
        try:
            drawn = self.append(item.listing.name, live.unpack_rows(call.body.rows, columns))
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

    def _tape(self, item: Item) -> Tape:
        name = item.listing.name
        tape = self._tapes.get(name)
        if tape is None or tape.drawn_through < item.drawn_through:
            whole = self._item(name, with_ticks=True)
            assert isinstance(whole.stock, ColumnStock)
            assert whole.consent is not None
            tape = Tape(whole.stock.blocks, whole.drawn_through, whole.consent.not_before, tape)
            self._tapes[name] = tape
        return tape

    def _follow(self) -> None:
        followers = self._followers
        settings: dict[str, object] = {}  # that each was made from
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
                if name not in followers or settings[name] != item.settings:
                    followers[name], settings[name] = _follower(self._home, item), item.settings
                with followers[name].logging_faults("`peer status`"):
                    if series := _polled(item, followers[name]):
                        self._draw(item, series)
