"""One live contract's stream, read by a thread of its own, and the rule for what came in time.

A row that comes in time is counted at once, to be paid for and held. Once a row's deadline has
passed, the stream starts again beyond it. So the seller never sends it, and cannot hold it against
the learner, whoever made it late.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import numpy as np

from peer.base import limits
from peer.base.errors import PeerError, ProtocolError
from peer.home.deals import Deal
from peer.home.home import Home
from peer.kinds.columns import KIND
from peer.kinds.columns import wire as columns
from peer.kinds.columns.arrivals import Rows
from peer.kinds.columns.codes import Cells
from peer.kinds.columns.onsets import Onsets
from peer.learner.deal import Dealer
from peer.live.forecast.state import LiveListing, OwnSeries, Tab
from peer.live.market.timetable import Timetable
from peer.live.protocol import LIVE_SERVICE
from peer.privacy.response import EMPTY
from peer.protocol.states import State
from peer.transport.client import Link
from peer.v1 import live_pb2 as pb
from peer.v1 import market_pb2

log = logging.getLogger("peer")

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0


class Receiver:
    """All methods are called with `changed` held, and the thread takes it to add rows."""

    def __init__(
        self,
        home: Home,
        own: OwnSeries,
        sold: LiveListing,
        tab: Tab,
        timeout: float,
        changed: threading.Condition,
        on_rows: Callable[[], None],
    ) -> None:
        deal = home.deals.get(tab.deal)
        assert deal is not None
        self._home, self.sold, self._tab = home, sold, tab
        self._timeout, self._changed, self._on_rows = timeout, changed, on_rows
        self._deal: Deal = deal
        self._offer = deal.contract.offer
        self._book = sold.book(self._offer.epsilon)
        self._onsets = Onsets(self._book)
        self._timetable = Timetable(own, sold)
        self._inbox: deque[tuple[int, list[int]]] = deque()
        self.unsaved: list[tuple[str, int, bytes]] = []  # counted rows, as the store takes them
        self._rows_left = self._offer.rows - tab.ticks
        self._is_silent = False
        self._started = time.monotonic()
        self._unwaited = tab.late_through  # what the last tick read, before its deadline
        self._timer: threading.Timer | None = None
        self._link: Link | None = None
        self._asked_after: int | None = None  # while a subscription is open
        self._stopped = threading.Event()
        self.thread = threading.Thread(target=self._run, daemon=True)

    def start(self, counted: Cells, tick: int) -> None:
        """`counted` are the rows from before a restart, when this was the newest tick."""
        rows = zip(counted.times.tolist(), counted.codes.tolist(), strict=True)
        due = self._timetable.due(tick)
        self._onsets.values(counted.codes[counted.times <= due])
        self._inbox.extend(row for row in rows if row[0] > due)
        self.thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._timer:
            self._timer.cancel()
        if self._link:
            self._link.close()

    def has_answered(self, tick: int) -> bool:
        """Whether the newest row that this tick reads has come, or is none of this contract's."""
        timetable = self._timetable
        newest = timetable.last_slot(timetable.due(tick))
        before = timetable.last_slot(self._offer.live.after)
        return newest <= before or (self._has_heard and newest <= timetable.slot(self._tab.cursor))

    def is_awaited(self, tick: int) -> bool:
        """A seller that let a deadline pass is not waited for until it is heard from again."""
        return not (self._is_silent or self.has_answered(tick))

    def take(self, tick: int | None) -> tuple[Rows, Rows]:
        """The counted rows that this tick is the first to read, or else all that are left.

        They come as the owner is told them, and as the models read them.
        """
        due = self._offer.live.through if tick is None else self._timetable.due(tick)
        rows = []
        while self._inbox and self._inbox[0][0] <= due:
            rows.append(self._inbox.popleft())
        codes = np.array([row[1] for row in rows], np.uint8).reshape(-1, len(self._book.mean))
        times = np.array([row[0] for row in rows], np.int64)
        told, read = self._onsets.values(codes)
        return (times, told), (times, read)

    def named(self, rows: Rows) -> list[pb.BoughtValue]:
        return [
            pb.BoughtValue(column=f"{self.sold.name}.{name}", time=at, value=value)
            for at, values in zip(rows[0].tolist(), rows[1].tolist(), strict=True)
            for name, value in zip(self.sold.description.names, values, strict=True)
            if not math.isnan(value)
        ]

    def pass_deadline(self, tick: int, opened: float, deadline: float, *, is_timely: bool) -> None:
        """The forecast is going out. No row is late for a backlog, or on a stream just opened."""
        if self._started >= opened:
            return
        self._is_silent = not self.has_answered(tick)
        if not (self._is_silent and is_timely):
            return
        self._forfeit(self._unwaited)
        self._unwaited = self._timetable.due(tick)
        if (left := deadline - time.monotonic()) <= 0:
            self._skip(self._unwaited)
        elif not (self._timer and self._timer.is_alive()):
            self._timer = threading.Timer(left, self._skip, [self._unwaited])
            self._timer.daemon = True
            self._timer.start()

    def _forfeit(self, through: int) -> None:
        tab, through = self._tab, min(through, self._offer.live.through)
        if through > self._wanted_after:
            slot = self._timetable.last_slot
            tab.late += slot(through) - slot(self._wanted_after + self._timetable.slack)
            tab.late_through = through

    def _skip(self, through: int) -> None:
        with self._changed:
            if not self._stopped.is_set():
                self._forfeit(through)
                if self._link and self._is_outdated:
                    self._link.close()

    @property
    def _has_heard(self) -> bool:
        return self._tab.cursor > self._offer.live.after

    @property
    def _wanted_after(self) -> int:
        return max(self._tab.cursor, self._tab.late_through)

    @property
    def _is_outdated(self) -> bool:
        """Whether the open subscription would bring rows that are past their deadlines."""
        asked, tab = self._asked_after, self._tab
        return asked is not None and max(asked, tab.cursor) < tab.late_through

    def _run(self) -> None:
        pause, complaint = _FIRST_PAUSE_SECONDS, ""
        while self._rows_left and self._wanted_after < self._offer.live.through:
            heard = self._tab.cursor
            try:
                self._listen()
                return
            except (PeerError, ValueError) as error:  # the latter is gRPC's for a closed link
                fault = str(error)
            if self._stopped.is_set():
                return
            if self._is_outdated or heard < self._tab.cursor:
                pause = 0
            if fault != complaint and not self._is_outdated:
                log.info("the stream of %s is down: %s", self.sold.name, complaint := fault)
            self._asked_after = None
            pause = min(2 * pause or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
            if self._stopped.wait(pause):
                return

    def _listen(self) -> None:
        home = self._home
        if self._deal.state is State.PROPOSED:
            with closing(self._connect()) as link:
                self._deal = Dealer(home.deals, link).agree(self._deal)
        with closing(self._connect(LIVE_SERVICE)) as link:
            with self._changed:
                after = self._asked_after = self._wanted_after
                asked = pb.Subscription(deal=self._deal.id, after=after, counted=self._tab.ticks)
            request = link.sign(asked)
            for reply in link.stream("Subscribe", request, pb.LiveRows, None):
                home.trust.find(self.sold.seller)
                after = self._accept(reply.body, after)
        if self._rows_left and after < self._offer.live.through:
            raise ProtocolError("it ended early")

    def _connect(self, *service: str) -> Link:
        card = self._home.trust.find(self.sold.seller)
        link = self._link = self._home.dial(card, self._timeout, *service)
        if self._stopped.is_set():
            link.close()
        return link

    def _accept(self, message: pb.LiveRows, after: int) -> int:
        """Return the time of the last row."""
        cells = columns.unpack_cells(message.cells, self._book)
        if not 0 < len(cells.times) <= min(self._rows_left, limits.MAX_ROWS_AT_ONCE):
            raise ProtocolError("it sent no rows, or too many")
        if not self._book.knows(cells.codes):
            self._learn_levels(cells)
        times: list[int] = cells.times.tolist()
        if any(a >= b for a, b in pairwise([after, *times, self._offer.live.through + 1])):
            raise ProtocolError("it sent rows out of order, or that are not the deal's")
        if not self._deal.was_delivered:
            self._deal = self._home.deals.move(self._deal, State.DELIVERED)
        with self._changed:
            if not self._stopped.is_set():
                for at, codes in zip(times, cells.codes.tolist(), strict=True):
                    self._count(at, codes)
                self._rows_left -= len(times)
                self._is_silent = False
                self._on_rows()
        return times[-1]

    def _learn_levels(self, cells: Cells) -> None:
        """A series that has drifted is drawn with levels that came after the period's survey."""
        with closing(
            self._home.dial(self._home.trust.find(self.sold.seller), self._timeout)
        ) as link:
            catalog = link.call(
                "Describe", market_pb2.CatalogRequest(), market_pb2.Catalog
            ).reply.body
        was = self.sold.listing
        for listing in catalog.listings:
            if (
                listing.name == was.name
                and listing.live
                and KIND.draw_of(listing) == KIND.draw_of(was)
            ):
                sold = replace(self.sold, listed=listing.SerializeToString())
                book = sold.book(self._offer.epsilon)
                if book.knows(cells.codes) and len(book.later) > len(self._book.later):
                    with self._changed:
                        self.sold, self._book = sold, book
                        self._onsets.read_by(book)
                    return
        raise ProtocolError("it sent codes of levels that its listing does not have")

    def _count(self, at: int, codes: list[int]) -> None:
        tab = self._tab
        # Or a seller could earn a whole period's price within its first step.
        is_second = self._has_heard and self._timetable.slot(tab.cursor) == self._timetable.slot(at)
        tab.cursor = at
        if at > tab.late_through and not is_second and set(codes) != {EMPTY}:
            tab.ticks += 1
            self._inbox.append((at, codes))
            self.unsaved.append((tab.deal, at, bytes(codes)))
