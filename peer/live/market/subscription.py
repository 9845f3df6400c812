"""One live contract's stream, read by a thread of its own, and the rule for what came in time."""

import logging
import math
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
        timeout: float,
        changed: threading.Condition,
        on_rows: Callable[[], None],
    ) -> None:
        deal = home.deals.get(contract.deal)
        assert deal is not None
        self._home, self._supply, self._contract = home, supply, contract
        self._timeout, self._changed, self._on_rows = timeout, changed, on_rows
        self._deal: Deal = deal
        self._offer = deal.contract.offer
        self._book = supply.books()[supply.rung]
        every_code = np.arange(EMPTY + 1, dtype=np.uint8)[:, None]
        self._scores: list[list[float]] = self._book.decode(every_code).T.tolist()
        self._inbox: deque[tuple[int, list[float], float]] = deque()  # with when each arrived
        self._heard_through = contract.cursor
        self._rows_left = self._offer.rows - contract.ticks
        self._is_silent = False
        self._started = time.monotonic()
        # The last deadline that a forecast did not wait for: the rows after a time, and when.
        self._unwaited = (contract.late_through, 0.0)
        self._link: Link | None = None
        self._stopped = threading.Event()
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._link:
            self._link.close()

    def has_answered(self, tick: int) -> bool:
        """Whether the newest row that this tick reads has come, or is none of this contract's."""
        supply = self._supply
        due = tick - supply.behind
        newest = due - (due - supply.phase) % supply.step
        return newest <= self._offer.live.after or 2 * (newest - self._heard_through) < supply.step

    def is_awaited(self, tick: int) -> bool:
        """A seller that let a deadline pass is not waited for until it is heard from again."""
        return not (self._is_silent or self.has_answered(tick))

    def take(self, tick: int | None) -> list[Row]:
        """Count and return the rows that came in time for this tick, or else all that did."""
        contract, rows = self._contract, []
        due = self._offer.live.through if tick is None else tick - self._supply.behind
        unwaited_after, deadline = self._unwaited
        while self._inbox and self._inbox[0][0] <= due:
            before = contract.cursor
            contract.cursor, scores, arrived = self._inbox.popleft()
            # Or a seller could earn a whole period's price within its first step.
            if before > self._offer.live.after and self._slot(before) == self._slot(
                contract.cursor
            ):
                continue
            in_time = contract.cursor > contract.late_through or (
                contract.cursor > unwaited_after and arrived <= deadline
            )
            contract.late += not in_time
            if in_time and not all(map(math.isnan, scores)):
                contract.ticks += 1
                rows.append((contract.cursor, scores))
        return rows

    def decoded(self, at: int, scores: list[float]) -> list[pb.BoughtValue]:
        """A row's values, in their columns' own units."""
        cells = zip(
            self._supply.columns, scores, self._book.mean, self._book.deviation, strict=True
        )
        return [
            pb.BoughtValue(column=f"{self._supply.name}.{name}", time=at, value=mean + unit * score)
            for name, score, mean, unit in cells
            if not math.isnan(score)
        ]

    def pass_deadline(self, tick: int, opened: float, deadline: float) -> None:
        """The forecast is going out. A stream younger than the tick has not had its full time."""
        if self._started < opened:
            self._is_silent = not self.has_answered(tick)
            self._unwaited = (self._contract.late_through, deadline)
            self._contract.late_through = tick - self._supply.behind

    def _slot(self, at: int) -> int:
        """The seller's step that is nearest to a time."""
        return (at - self._supply.phase + self._supply.step // 2) // self._supply.step

    def _run(self) -> None:
        pause, complaint = _FIRST_PAUSE_SECONDS, ""
        while self._rows_left and self._heard_through < self._offer.live.through:
            heard = self._heard_through
            try:
                self._listen()
                return
            except (PeerError, ValueError) as error:  # the latter is gRPC's for a closed link
                fault = str(error)
            if self._stopped.is_set():
                return
            if fault != complaint:
                log.info("the stream of %s is down: %s", self._supply.name, fault)
            complaint = fault
            pause = _FIRST_PAUSE_SECONDS if heard < self._heard_through else 2 * pause
            pause = min(pause, _LONGEST_PAUSE_SECONDS)
            if self._stopped.wait(pause):
                return

    def _listen(self) -> None:
        home = self._home
        if self._deal.state is State.PROPOSED:
            with closing(self._connect()) as link:
                self._deal = Dealer(home.deals, link).agree(self._deal)
        with closing(self._connect(LIVE_SERVICE)) as link:
            request = link.sign(pb.Subscription(deal=self._deal.id, after=self._heard_through))
            for reply in link.stream("Subscribe", request, pb.LiveRows, None):
                home.trust.find(self._supply.seller)
                self._accept(reply.body)
        if self._rows_left:
            raise ProtocolError("it ended early")

    def _connect(self, *service: str) -> Link:
        card = self._home.trust.find(self._supply.seller)
        link = self._link = self._home.dial(card, self._timeout, *service)
        if self._stopped.is_set():
            link.close()
        return link

    def _accept(self, message: pb.LiveRows) -> None:
        arrived = time.monotonic()
        cells = columns.unpack_cells(message.cells, self._book)
        if not 0 < len(cells.times) <= min(self._rows_left, limits.MAX_ROWS_AT_ONCE):
            raise ProtocolError("it sent no rows, or too many")
        times = cells.times.tolist()
        bounds = [self._heard_through, *times, self._offer.live.through + 1]
        if any(a >= b for a, b in pairwise(bounds)):
            raise ProtocolError("it sent rows out of order, or that are not the deal's")
        if not self._deal.was_delivered:
            self._deal = self._home.deals.move(self._deal, State.DELIVERED)
        scores = [
            [table[code] for table, code in zip(self._scores, codes, strict=True)]
            for codes in cells.codes.tolist()
        ]
        with self._changed:
            self._inbox.extend((at, row, arrived) for at, row in zip(times, scores, strict=True))
            self._heard_through, self._is_silent = times[-1], False
            self._rows_left -= len(times)
            self._on_rows()
