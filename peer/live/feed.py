"""New rows of live listings: taking them in, drawing them, and handing them to streams.

Invariants:
- only a row later than every drawn one is drawn, so no time is drawn twice;
- a listing that is fed what another has drawn stops, unless the owner has agreed to that;
- a draw is in the ledger before any stream can see it;
- streams share one short tape of recent draws, and one that falls behind reads the stock.
"""

import logging
import math
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from peer.base import limits
from peer.base.errors import InputError, PeerError, ProtocolError
from peer.base.types import Floats, Times
from peer.data import spelling
from peer.data.following import POLL_SECONDS, Follower
from peer.data.marks import as_declared, far_marks
from peer.data.series import Rows, Series, check_rows, in_phase
from peer.data.source import Source
from peer.home.deals import Deal
from peer.home.events import Drew, Streamed
from peer.home.home import Home
from peer.kinds.columns.codes import Cells
from peer.kinds.columns.coding import Coding, unspent_times
from peer.kinds.columns.draft import as_drawn, read_options
from peer.kinds.columns.fingerprints import Flags, Hashes, fingerprints
from peer.kinds.columns.stock import ColumnStock
from peer.kinds.columns.wire import pack_cells
from peer.kinds.selling import Block, Blocks
from peer.privacy.response import EMPTY
from peer.protocol import offers
from peer.protocol.envelope import RefusalError
from peer.protocol.offers import outline
from peer.protocol.scopes import Spans
from peer.protocol.states import State
from peer.seller import live_draws, publishing, repeats
from peer.seller.service import Access
from peer.seller.shelf import Item, Shelf
from peer.transport.server import Call, Route
from peer.v1 import envelope_pb2 as wire
from peer.v1 import live_pb2 as pb

log = logging.getLogger("peer")

_POLLS_PER_CHECKPOINT = 25
_ROWS_PER_SKETCH = 32
_DRAWS_ON_TAPE = 64
_ROWS_IN_SKETCH, _PRINTS_PER_COLUMN = 512, 6
# The count of rows sent is stored each time that it has grown by this share, and at the end.
_NOTED_GROWTH = 0.1
_ENDS = (State.SETTLED, State.DISPUTED, State.LAPSED)


def check_owner(call: Call[Any], owner: str) -> None:
    if call.caller.id != owner:
        raise RefusalError(wire.REASON_NOT_ALLOWED, "only the daemon's owner may ask this")


def unpack_rows(
    rows: Sequence[pb.Row],
    names: Sequence[str],
    categories: Mapping[str, Sequence[str]] | None = None,
) -> Rows:
    """Sorted by time. Of rows with one time, the first is kept."""
    if len(rows) > limits.MAX_ROWS_AT_ONCE:
        raise RefusalError(
            wire.REASON_TOO_LARGE, f"send at most {limits.MAX_ROWS_AT_ONCE:,} rows at once"
        )
    if any(len(row.values) != len(names) for row in rows):
        raise ProtocolError(f"each row needs one value for each of: {', '.join(names)}")
    first = {row.time: _cells(row, names, categories or {}) for row in reversed(rows)}
    times = sorted(first)
    values = np.array([first[time] for time in times]).reshape(len(times), len(names))
    return np.array(times, np.int64), values


def _cells(
    row: pb.Row, names: Sequence[str], categories: Mapping[str, Sequence[str]]
) -> list[float]:
    """A category is its place among its column's."""
    cells = row.values[:]
    for place, name in enumerate(names):
        text, known = row.texts.get(place), categories.get(name)
        if known is None and text is not None:
            try:
                cells[place] = float(text or "nan")
            except ValueError:
                raise ProtocolError(f"write each value of {name} as a number, or nan") from None
        elif known is not None:
            spelt = [spelling.category(each) for each in known]
            found = spelling.category(cells[place] if text is None else text)
            cells[place] = spelt.index(found) if found in spelt else math.nan
    return cells


def _follower(home: Home, item: Item) -> Follower:
    coding = Coding.load([item.first])
    source, keywords = read_options(item.settings, coding)
    step, spacing = coding.calendar.step, coding.calendar.spelt()
    return Follower(source, source.columns, step, home.path, spacing=spacing, **keywords)


def _polled(item: Item, follower: Follower) -> Series | None:
    if not (series := follower.poll()):
        return None
    publishing.check_pinned(item.settings, item.first)
    series = as_drawn(item.settings, series, Coding.load([item.first]), item.first)
    if not series.undeclared:
        filled = ~np.isnan(series.values).all(axis=1)  # as in a draft, the others stay undrawn
        series = replace(series, times=series.times[filled], values=series.values[filled])
    return series if len(series.times) else None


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


class Tape:
    """What is kept in memory of one live listing: its latest draws, and some true rows."""

    def __init__(
        self, blocks: Blocks, drawn_through: int, not_before: int | None, earlier: "Tape | None"
    ) -> None:
        self.drawn_through = drawn_through  # as its item's
        self.coding = Coding.load(blocks)
        self.newest = max(int(block["times"].max()) for block in blocks if len(block["times"]))
        self.rows = sum(len(block["times"]) for block in blocks)
        # Each draw, with the newest time before it.
        self.recent: deque[tuple[int, Block]] = deque(maxlen=_DRAWS_ON_TAPE)
        # The latest true rows, since a change spans two and a fingerprint many.
        self._times: Times = earlier._times if earlier else np.empty(0, np.int64)
        self._values: Floats = (
            earlier._values if earlier else np.empty((0, len(self.coding.columns)))
        )
        # The records whose share for finding levels is unspent, and the times of those not at hand.
        self._waiting: dict[int, Floats] = {}
        self._unseen = unspent_times(blocks, not_before)[: None if self.coding.scheme.drifts else 0]
        if earlier:
            self._recall(np.array(list(earlier._waiting), np.int64), earlier._stacked())

    @property
    def lacks_a_start(self) -> bool:
        """Whether the next change would have no true value to be measured from."""
        return self.coding.scheme.changes and not len(self._times)

    def since(self, cursor: int) -> list[Block]:
        """Draws that hold every row past the cursor, or none if the tape starts too late."""
        blocks = []
        for before, block in reversed(self.recent):
            blocks.append(block)
            if before <= cursor:
                return blocks
        return []

    def marks(self, series: Series, source: Source) -> Flags:
        """The cells that hold a customary mark for no value, such as -999, far from the levels."""
        bounds = self.coding.sets[self.coding.current].bounds
        if self.coding.scheme.changes:  # its levels are of steps from the latest true values
            known = self._values if len(self._values) else np.full((1, len(bounds)), np.nan)
            bounds = bounds + np.nan_to_num([np.fmin.reduce(known), np.fmax.reduce(known)]).T
        return far_marks(series.values, bounds[:, 0], bounds[:, 1], source)

    def continued(self, series: Series, withdrawn: Spans) -> Series:
        """These rows after the latest true ones, with text as places among public categories."""
        if self.coding.text:
            series = replace(series, values=self.coding.records(series), categories={})
        times, first = np.unique(np.r_[self._times, series.times], return_index=True)
        kept = ~withdrawn.hold(times)  # or the listing's count would tell of each as it came
        values = np.vstack([self._values, series.values])[first[kept]]
        return replace(series, times=times[kept], values=values)

    def waiting(self, series: Series, records: Floats, new_rows: int, withdrawn: Spans) -> Floats:
        """The unspent records, if with so many new ones they fill a window. Otherwise none."""
        self._recall(series.times, records)
        if len(self._waiting) + new_rows < self.coding.window:
            return records[:0]
        self._waiting = {time: row for time, row in self._waiting.items() if time not in withdrawn}
        return self._stacked()

    def advance(self, series: Series, block: Block, records: Floats, window: Block) -> None:
        """Take in a stored draw of these records, and the window that it ended, if it did."""
        self.recent.append((self.newest, block))
        self.newest, self.rows = int(block["times"][-1]), self.rows + len(records)
        self.remember(series)
        if window:
            self.coding = self.coding.after(window)
            self._waiting, self._unseen = {}, self._unseen[:0]
        elif self.coding.scheme.drifts:
            self._waiting.update(zip(block["times"].tolist(), records, strict=True))

    def remember(self, series: Series) -> None:
        drawn = np.flatnonzero(series.times <= self.newest)[-_ROWS_IN_SKETCH:]
        self._times, self._values = series.times[drawn], series.values[drawn]

    def _recall(self, times: Times, records: Floats) -> None:
        if len(self._unseen):
            found = np.isin(times, self._unseen)
            self._waiting.update(zip(times[found].tolist(), records[found], strict=True))
            self._unseen = np.setdiff1d(self._unseen, times)

    def _stacked(self) -> Floats:
        return np.array(list(self._waiting.values())).reshape(-1, len(self.coding.columns))


def _prints(series: Series, new_rows: int) -> tuple[Hashes, Hashes]:
    """The latest rows' fingerprints, and a few by which a copy of any long stretch is known."""
    rows = np.arange(len(series.times))[-(new_rows + _ROWS_IN_SKETCH) :]
    found = [
        fingerprints(series.times[part], column, part >= len(series.times) - new_rows)
        for part in np.array_split(rows, max(len(rows) // _ROWS_IN_SKETCH, 1))
        for column in series.values[part].T
    ]
    few = np.concatenate([each[:_PRINTS_PER_COLUMN] for each in found])
    return np.unique(np.concatenate(found)), few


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
        ledger, (every, few) = self._home.ledger, _prints(series, new_rows)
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
        check_owner(call, self._home.identity.id)
        item = self._item(call.body.listing)
        with self._changed:
            columns = self._tape(item).coding.columns
        try:
            drawn = self.append(item.listing.name, unpack_rows(call.body.rows, columns))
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


class Streams:
    """Each live deal's stream pulls from its own cursor, so no rows pile up unread."""

    def __init__(self, home: Home, shelf: Shelf, feed: Feed) -> None:
        self._home, self._feed = home, feed
        self._access = Access(home, shelf)

    def routes(self) -> list[Route]:
        return [Route("Subscribe", pb.Subscription, self.subscribe, streams=True)]

    def subscribe(self, call: Call[pb.Subscription]) -> Iterator[wire.Signed]:
        ledger = self._home.ledger
        closed = ledger.latest(*_ENDS)
        deal = self._access.deal(call.caller.id, call.body.deal)
        if not deal.is_live or deal.state not in (State.AGREED, State.DELIVERED):
            raise RefusalError(wire.REASON_WRONG_STATE, "that is not a live deal under way")
        offer = deal.contract.offer
        epsilon = offers.from_wire(offer).epsilon
        cursor, left = max(offer.live.after, call.body.after), offer.rows
        noted = deal.latest(Streamed)
        sent, unnoted = noted.sent if noted else 0, list[int]()
        try:
            while left and cursor < offer.live.through:
                last_closed, closed = closed, ledger.latest(*_ENDS)
                if closed != last_closed:
                    deal = self._access.deal(call.caller.id, deal.id)
                if not call.is_active() or self._feed.is_stopped or not deal.is_open:
                    return
                item = self._access.releasable(call.caller, deal)
                cells, cursor = self._feed.rows(item, epsilon, cursor, offer.live.through, left)
                if len(cells.times):
                    if left == offer.rows and call.body.HasField("counted"):
                        self._check_arriving(deal, call.body)
                    left -= len(cells.times)
                    unnoted += cells.times[(cells.codes != EMPTY).any(axis=1)].tolist()
                    if not deal.was_delivered or len(unnoted) > sent * _NOTED_GROWTH:
                        deal, sent = self._note(deal, unnoted), sent + len(unnoted)
                        unnoted = []
                    yield call.reply(pb.LiveRows(cells=pack_cells(cells)))
                elif cursor < offer.live.through:
                    self._feed.wait(offer.listing, cursor)
        finally:
            if unnoted and not self._feed.is_stopped:
                self._note(deal, unnoted)

    def _check_arriving(self, deal: Deal, asked: pb.Subscription) -> None:
        """A row that is on its way at the deadline is sent, but not counted. One more could be."""
        noted = self._home.deals.current(deal).latest(Streamed)
        most = 2 * asked.counted + limits.UNCOUNTED_ROWS_A_DEAL
        if noted and noted.rows >= most and (noted.through or 0) <= asked.after:
            raise RefusalError(
                wire.REASON_WRONG_STATE,
                "most of the rows that were sent came too late to count; raise `deadline`",
            )

    def _note(self, deal: Deal, times: list[int]) -> Deal:
        """Add the rows at these times to the count, but for any that an earlier stream sent."""
        ledger, deals = self._home.ledger, self._home.deals
        with ledger.transaction():
            deal = deals.current(deal)
            if not deal.is_open:
                return deal
            deal = deals.move(deal, State.DELIVERED)
            had = deal.latest(Streamed) or Streamed(0)
            new = [time for time in times if had.through is None or time > had.through]
            if not new:
                return deal
            # Of rows drawn together, as after an outage here, at most one was on time.
            late = live_draws.bunched_after(
                ledger, deal.contract.offer.listing, deal.entries[0].seq
            )
            sent = had.sent + len(new)
            return deals.note(deal, Streamed(max(sent - late, 0), sent, new[-1]))
