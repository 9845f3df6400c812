"""One contract's rows: a thread that receives them, and the market's count of those in time.

A row that comes in time is counted at once, to be paid for and held. Once a row's deadline has
passed, the stream starts again beyond it. So the seller never sends it, and cannot hold it against
the learner, whoever made it late. A subscription's rows have no deadline.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import pairwise

import numpy as np

from peer import kinds
from peer.base import limits
from peer.base.errors import PeerError, ProtocolError
from peer.data.series import Rows
from peer.home.deals import Deal
from peer.home.home import Home
from peer.kinds.columns import wire
from peer.kinds.columns.codes import Cells
from peer.kinds.columns.held import Onsets
from peer.learner.deal import Dealer
from peer.learner.survey import checked_listings
from peer.live import LIVE_SERVICE
from peer.live.state import LiveListing, OwnSeries, Usage
from peer.live.store import Store
from peer.privacy.response import EMPTY
from peer.protocol.envelope import RefusalError
from peer.protocol.scopes import NOTHING, Scope, Spans
from peer.protocol.states import State
from peer.transport.client import Link
from peer.v1 import envelope_pb2, market_pb2
from peer.v1 import live_pb2 as pb

log = logging.getLogger("peer")

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0

# Has the market's loop do something. It is how other threads reach the market's state.
Post = Callable[[Callable[[], object]], None]


def relisted(link: Link, had: market_pb2.Listing) -> market_pb2.Listing:
    """A listing as its seller describes it now, with any new rows and levels."""
    asked, kind = market_pb2.CatalogRequest(samples=True), kinds.of(had)
    assert kind is not None
    for listing in checked_listings(link.call("Describe", asked, market_pb2.Catalog).reply.body):
        if listing.name == had.name:
            levels, before = (len(each.column_listing.later_levels) for each in (listing, had))
            is_same = kinds.of(listing) is kind and kind.draw_of(listing) == kind.draw_of(had)
            if not is_same or levels < before:
                raise ProtocolError("its listing is no longer the draw that was bought")
            return listing
    raise RefusalError(envelope_pb2.REASON_UNKNOWN_LISTING, "it no longer lists the data")


class Intake:
    """What has come under a contract. Only the market's loop changes it."""

    def __init__(
        self, store: Store, own: OwnSeries, sold: LiveListing, deal: Deal, usage: Usage, tick: int
    ) -> None:
        """It goes on from the rows that were stored by this tick."""
        self.deal, self.usage, self.offer = deal, usage, deal.contract.offer
        self.fault: PeerError | None = None  # why nothing comes
        self.withdrawn = NOTHING
        self.has_ended = False  # its receiver has stopped
        self.is_complete = False  # the seller has nothing more for this contract
        self.started = time.monotonic()
        self._store, self._timetable = store, sold.timetable(own)
        self._unread: deque[tuple[int, list[int]]] = deque()
        self._unsaved: list[tuple[int, list[int]]] = []
        self._is_silent = False
        self._unwaited = usage.late_through  # what the last tick read, before its deadline
        stored = store.rows(deal.id)
        self.sold = sold.relisted(stored[0]) if stored else sold
        self._onsets = Onsets(self.sold.book(self.offer.epsilon))
        if stored:
            cells = stored[1]
            is_read = cells.times <= self._timetable.due(tick)
            self._onsets.values(cells.codes[is_read])
            unread = cells.times[~is_read].tolist(), cells.codes[~is_read].tolist()
            self._unread.extend(zip(*unread, strict=True))
            usage.cursor = max(usage.cursor, int(cells.times[-1]))
            usage.ticks = max(usage.ticks, len(cells.times))

    @property
    def wanted_after(self) -> int:
        return max(self.usage.cursor, self.usage.late_through)

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    def relist(self, sold: LiveListing, withdrawn: Spans = NOTHING) -> None:
        self.sold, self.withdrawn = sold, withdrawn
        self._onsets.read_by(sold.book(self.offer.epsilon))

    def count(self, cells: Cells) -> None:
        usage, slot = self.usage, self._timetable.slot
        for at, codes in zip(cells.times.tolist(), cells.codes.tolist(), strict=True):
            # Or a seller could earn a whole period's price within its first step.
            is_second = usage.cursor > self.offer.live.after and slot(usage.cursor) == slot(at)
            usage.cursor = at
            if at > usage.late_through and not is_second and set(codes) != {EMPTY}:
                usage.ticks += 1
                self._unread.append((at, codes))
                self._unsaved.append((at, codes))
        self._is_silent, self.fault = False, None

    def fail(self, fault: PeerError) -> None:
        self.fault = fault

    def end(self, *, is_complete: bool) -> None:
        self.has_ended, self.is_complete = True, is_complete

    def save(self) -> None:
        if self._unsaved:
            self._store.save_rows(self.deal.id, self.sold.listed, self._unsaved)
            self._unsaved = []

    def has_answered(self, tick: int) -> bool:
        """Whether the newest row that this tick reads has come, or is none of this contract's."""
        timetable, after, cursor = self._timetable, self.offer.live.after, self.usage.cursor
        newest = timetable.last_slot(timetable.due(tick))
        has_come = cursor > after and newest <= timetable.slot(cursor)
        return has_come or newest <= timetable.last_slot(after)

    def is_awaited(self, tick: int) -> bool:
        """A seller that let a deadline pass is not waited for until it is heard from again."""
        return not (self.has_ended or self._is_silent or self.has_answered(tick))

    def take(self, tick: int | None) -> tuple[Rows, list[pb.BoughtValue]]:
        """The counted rows that this tick is the first to read, or else all that are left.

        They come as the models read them, and as the owner is told them.
        """
        due = self.offer.live.through if tick is None else self._timetable.due(tick)
        rows, names = [], self.sold.description.names
        while self._unread and self._unread[0][0] <= due:
            rows.append(self._unread.popleft())
        times = [at for at, _ in rows]
        codes = np.array([codes for _, codes in rows], np.uint8).reshape(-1, len(names))
        told, read = self._onsets.values(codes)
        return (np.array(times, np.int64), read), [
            pb.BoughtValue(column=f"{self.sold.name}.{name}", time=at, value=value)
            for at, values in zip(times, told.tolist(), strict=True)
            for name, value in zip(names, values, strict=True)
            if not math.isnan(value)
        ]

    def misses(self, tick: int, opened: float) -> bool:
        """Note whether a tick goes without its row. None is late on a stream just opened."""
        if self.started >= opened:
            return False
        self._is_silent = not self.has_answered(tick)
        return self._is_silent

    def set_deadline(self, tick: int) -> int:
        """The rows of earlier ticks are late from now on. Return the last one of this tick."""
        self.forfeit(self._unwaited)
        self._unwaited = self._timetable.due(tick)
        return self._unwaited

    def forfeit(self, through: int) -> None:
        through, slot = min(through, self.offer.live.through), self._timetable.last_slot
        if through > self.wanted_after:
            self.usage.late += slot(through) - slot(self.wanted_after + self._timetable.slack)
            self.usage.late_through = through


class Receiver(threading.Thread):
    """Checks what a seller sends under a contract, and posts it to an intake, which it only reads.

    With `once` it fetches what is published, and ends. Otherwise it follows the stream.
    """

    def __init__(
        self, home: Home, intake: Intake, post: Post, timeout: float, *, once: bool
    ) -> None:
        super().__init__(daemon=True)
        self.intake = intake
        self._home, self._post, self._timeout, self._once = home, post, timeout, once
        self._deal, self._sold, self._offer = intake.deal, intake.sold, intake.offer
        self._book = self._sold.book(self._offer.epsilon)
        self._cursor, self._rows_left = intake.usage.cursor, self._offer.rows - intake.usage.ticks
        self._asked_after: int | None = None  # while a stream is open
        self._link: Link | None = None
        self._stopped = threading.Event()

    def stop(self) -> None:
        self._stopped.set()
        if self._link:
            self._link.close()

    def skip(self, through: int) -> None:
        """In the loop: give up the rows up to a time, and the stream that would bring them."""
        if not self._stopped.is_set():
            self.intake.forfeit(through)
            if self._link and self._is_outdated:
                self._link.close()

    def run(self) -> None:
        pause, complaint, is_complete = 0.0, "", False
        while not self._stopped.wait(pause):
            heard = self._cursor
            try:
                is_complete = self._listen()
                break
            except (PeerError, ValueError) as error:  # the latter is gRPC's for a closed link
                fault = error if isinstance(error, PeerError) else ProtocolError(str(error))
            if not self._is_outdated and not self._stopped.is_set():
                self._post(partial(self.intake.fail, fault))
                if str(fault) != complaint:
                    log.info("the stream of %s is down: %s", self._sold.name, fault)
                complaint = str(fault)
            if self._once:
                break
            pause *= not (self._is_outdated or heard < self._cursor)
            pause = min(2 * pause or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
            self._asked_after = None
        self._post(partial(self.intake.end, is_complete=is_complete))

    @property
    def _after(self) -> int:
        return max(self._cursor, self.intake.usage.late_through)

    @property
    def _is_outdated(self) -> bool:
        """Whether the open stream would bring rows that are past their deadlines."""
        asked = self._asked_after
        return asked is not None and max(asked, self._cursor) < self.intake.usage.late_through

    @property
    def _has_all(self) -> bool:
        return self._rows_left <= 0 or self._after >= self._offer.live.through

    def _listen(self) -> bool:
        """Return whether the seller has nothing more for this contract."""
        if self._has_all:
            return True
        waiting = math.inf
        if self._deal.state is State.PROPOSED or self._once:
            with closing(self._connect()) as link:
                self._deal = Dealer(self._home.deals, link).agree(self._deal)
                waiting = self._published(link) if self._once else waiting
        if waiting:
            self._stream(waiting)
        return self._has_all or self._is_overtaken

    @property
    def _is_overtaken(self) -> bool:
        return self._sold.description.last_time > self._offer.live.through

    def _published(self, link: Link) -> int:
        """How many rows wait to be fetched."""
        self._relist(link)
        listing, wanted = self._sold.listing, (self._after + 1, self._offer.live.through + 1)
        scope = Scope(listing.rows, Spans.of([wanted])).to_wire()
        asked = market_pb2.CountRequest(listing=listing.name, edition=listing.edition, scope=scope)
        found = link.call("Count", asked, market_pb2.RecordCount).reply.body
        self._post(partial(self.intake.relist, self._sold, Spans.from_wire(found.withdrawn)))
        return sum(found.rows)

    def _stream(self, waiting: float) -> None:
        with closing(self._connect(LIVE_SERVICE)) as link:
            after = self._asked_after = self._after
            counted, timeout = self.intake.usage.ticks, self._timeout if self._once else None
            request = link.sign(pb.Subscription(deal=self._deal.id, after=after, counted=counted))
            for reply in link.stream("Subscribe", request, pb.LiveRows, timeout):
                self._home.trust.find(self._sold.seller)
                waiting -= self._accept(reply.body, max(after, self._cursor))
                if waiting <= 0:
                    return
        if not self._has_all:
            with closing(self._connect()) as link:
                self._relist(link)
            if not self._is_overtaken:
                raise ProtocolError("it ended early")

    def _connect(self, *service: str) -> Link:
        card = self._home.trust.find(self._sold.seller)
        link = self._link = self._home.dial(card, self._timeout, *service)
        if self._stopped.is_set():
            link.close()
        return link

    def _relist(self, link: Link) -> None:
        self._sold = self._sold.relisted(relisted(link, self._sold.listing))
        self._book = self._sold.book(self._offer.epsilon)
        self._post(partial(self.intake.relist, self._sold))

    def _accept(self, message: pb.LiveRows, after: int) -> int:
        """Return how many rows it has."""
        cells = wire.unpack_cells(message.cells, self._book)
        if not 0 < len(cells.times) <= min(self._rows_left, limits.MAX_ROWS_AT_ONCE):
            raise ProtocolError("it sent no rows, or too many")
        if not self._book.knows(cells.codes):  # a series that drifts gains levels
            card = self._home.trust.find(self._sold.seller)
            with closing(self._home.dial(card, self._timeout)) as link:
                self._relist(link)
            if not self._book.knows(cells.codes):
                raise ProtocolError("it sent codes of levels that its listing does not have")
        times: list[int] = cells.times.tolist()
        if any(a >= b for a, b in pairwise([after, *times, self._offer.live.through + 1])):
            raise ProtocolError("it sent rows out of order, or that are not the deal's")
        if not self._deal.was_delivered:
            self._deal = self._home.deals.move(self._deal, State.DELIVERED)
        self._cursor, self._rows_left = times[-1], self._rows_left - len(times)
        self._post(partial(self.intake.count, cells))
        return len(times)
