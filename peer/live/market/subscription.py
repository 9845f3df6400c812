"""One live contract's stream, read by a thread of its own, and the rule for what came in time.

A row that comes in time is counted at once, to be paid for and held. Once a row's deadline has
passed, the stream starts again beyond it. So the seller never sends it, and cannot hold it against
the learner, whoever made it late.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from itertools import pairwise

import numpy as np

from peer.base import limits
from peer.base.errors import PeerError, ProtocolError
from peer.home.deals import Deal
from peer.home.home import Home
from peer.kinds.columns import wire as columns
from peer.learner.deal import Dealer
from peer.live.forecast.state import Contract, Supply
from peer.live.protocol import LIVE_SERVICE
from peer.privacy.response import EMPTY
from peer.protocol.states import State
from peer.transport.client import Link
from peer.v1 import live_pb2 as pb
from peer.valuation.columns.codes import Cells

log = logging.getLogger("peer")

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0

Row = tuple[int, list[float]]


class Subscription:
    """All methods are called with `changed` held, and the thread takes it to add rows."""

    def __init__(
        self,
        home: Home,
        supply: Supply,
        contract: Contract,
        unread: Cells,
        timeout: float,
        changed: threading.Condition,
        on_rows: Callable[[], None],
    ) -> None:
        """`unread` are the rows that were counted before a restart, and that no tick has taken."""
        deal = home.deals.get(contract.deal)
        assert deal is not None
        self._home, self._supply, self._contract = home, supply, contract
        self._timeout, self._changed, self._on_rows = timeout, changed, on_rows
        self._deal: Deal = deal
        self._offer = deal.contract.offer
        self._book = supply.books()[supply.rung]
        every_code = np.arange(EMPTY + 1, dtype=np.uint8)[:, None]
        self._scores: list[list[float]] = self._book.decode(every_code).T.tolist()
        self._inbox = deque(zip(unread.times.tolist(), unread.codes.tolist(), strict=True))
        self.unsaved: list[tuple[str, int, bytes]] = []  # counted rows, as the store takes them
        self._rows_left = self._offer.rows - contract.ticks
        self._is_silent = False
        self._started = time.monotonic()
        self._unwaited = contract.late_through  # what the last tick read, before its deadline
        self._timer: threading.Timer | None = None
        self._link: Link | None = None
        self._asked_after: int | None = None  # while a subscription is open
        self._stopped = threading.Event()
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._timer:
            self._timer.cancel()
        if self._link:
            self._link.close()

    def has_answered(self, tick: int) -> bool:
        """Whether the newest row that this tick reads has come, or is none of this contract's."""
        supply = self._supply
        due = tick - supply.behind
        newest = due - (due - supply.phase) % supply.step
        return (
            newest <= self._offer.live.after or 2 * (newest - self._contract.cursor) < supply.step
        )

    def is_awaited(self, tick: int) -> bool:
        """A seller that let a deadline pass is not waited for until it is heard from again."""
        return not (self._is_silent or self.has_answered(tick))

    def take(self, tick: int | None) -> list[Row]:
        """The counted rows that this tick is the first to read, or else all that are left."""
        due = self._offer.live.through if tick is None else tick - self._supply.behind
        rows = []
        while self._inbox and self._inbox[0][0] <= due:
            at, codes = self._inbox.popleft()
            rows.append((at, [table[c] for table, c in zip(self._scores, codes, strict=True)]))
        return rows

    def decoded(self, at: int, scores: list[float]) -> list[pb.BoughtValue]:
        """A row's values, in their columns' own units."""
        cells = zip(
            self._supply.columns, scores, self._book.mean, self._book.deviation, strict=True
        )
        return [
            pb.BoughtValue(column=f"{self._supply.name}.{name}", time=at, value=mean + unit * score)
            for name, score, mean, unit in cells
            if not np.isnan(score)
        ]

    def pass_deadline(self, tick: int, opened: float, deadline: float, *, is_timely: bool) -> None:
        """The forecast is going out. No row is late for a backlog, or on a stream just opened."""
        if self._started >= opened:
            return
        self._is_silent = not self.has_answered(tick)
        if not (self._is_silent and is_timely):
            return
        self._forfeit(self._unwaited)
        self._unwaited = tick - self._supply.behind
        if (left := deadline - time.monotonic()) <= 0:
            self._skip(self._unwaited)
        elif not (self._timer and self._timer.is_alive()):
            self._timer = threading.Timer(left, self._skip, [self._unwaited])
            self._timer.daemon = True
            self._timer.start()

    def _forfeit(self, through: int) -> None:
        contract, through = self._contract, min(through, self._offer.live.through)
        if through > self._wanted_after:
            contract.late += self._slot(through) - self._slot(self._wanted_after)
            contract.late_through = through

    def _skip(self, through: int) -> None:
        with self._changed:
            if not self._stopped.is_set():
                self._forfeit(through)
                if self._link and self._is_outdated:
                    self._link.close()

    @property
    def _wanted_after(self) -> int:
        return max(self._contract.cursor, self._contract.late_through)

    @property
    def _is_outdated(self) -> bool:
        """Whether the open subscription would bring rows that are past their deadlines."""
        asked, contract = self._asked_after, self._contract
        return asked is not None and max(asked, contract.cursor) < contract.late_through

    def _slot(self, at: int) -> int:
        """The seller's step that is nearest to a time."""
        return (at - self._supply.phase + self._supply.step // 2) // self._supply.step

    def _run(self) -> None:
        pause, complaint = _FIRST_PAUSE_SECONDS, ""
        while self._rows_left and self._wanted_after < self._offer.live.through:
            heard = self._contract.cursor
            try:
                self._listen()
                return
            except (PeerError, ValueError) as error:  # the latter is gRPC's for a closed link
                fault = str(error)
            if self._stopped.is_set():
                return
            if self._is_outdated or heard < self._contract.cursor:
                pause = 0
            if fault != complaint and not self._is_outdated:
                log.info("the stream of %s is down: %s", self._supply.name, complaint := fault)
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
            request = link.sign(pb.Subscription(deal=self._deal.id, after=after))
            for reply in link.stream("Subscribe", request, pb.LiveRows, None):
                home.trust.find(self._supply.seller)
                after = self._accept(reply.body, after)
        if self._rows_left and after < self._offer.live.through:
            raise ProtocolError("it ended early")

    def _connect(self, *service: str) -> Link:
        card = self._home.trust.find(self._supply.seller)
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
            raise ProtocolError("it sent codes of levels that its listing does not have")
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

    def _count(self, at: int, codes: list[int]) -> None:
        contract = self._contract
        before, contract.cursor = contract.cursor, at
        # Or a seller could earn a whole period's price within its first step.
        is_second = before > self._offer.live.after and self._slot(before) == self._slot(at)
        if at > contract.late_through and not is_second and set(codes) != {EMPTY}:
            contract.ticks += 1
            self._inbox.append((at, codes))
            self.unsaved.append((contract.deal, at, bytes(codes)))
