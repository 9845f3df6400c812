"""A live market's dealings with sellers, in a thread of their own so that no forecast waits."""

import copy
import logging
import time
from contextlib import closing
from dataclasses import replace

import numpy as np

from peer.base import clock, limits
from peer.base.errors import PeerError
from peer.kinds.columns.model import read_own
from peer.learner import recovery, survey
from peer.live.market.periods import Periods
from peer.live.market.renewal import Renewal
from peer.valuation.columns.align import Signal

log = logging.getLogger("peer")

_RETRY_SECONDS = 60
# A period whose ticks have stopped ends this long after it was due to, before its debts are late.
_STALLED_SECONDS = 3_600


class Keeper:
    def __init__(self, periods: Periods) -> None:
        self._periods = periods
        self._renewal: Renewal | None = None
        self._unanswered: set[str] = set()  # deals whose sellers did not take their settlements

    def run(self) -> None:
        """Close the deals of past periods, and negotiate the present one, until it all stops."""
        periods, complaint, pause = self._periods, "", _RETRY_SECONDS
        while not periods.stopped.is_set():
            try:
                self.end_if_stalled()
                # An overdue debt would block an offer, but a seller that has gone must delay none.
                absent = self._close_deals(sparing=self._unanswered)
                self._renew()
                self._close_deals(sparing=absent)
                complaint, pause = "", _RETRY_SECONDS
            except Exception as error:
                pause = min(2 * pause, _RETRY_SECONDS) if complaint else 1
                if not periods.stopped.is_set() and complaint != (complaint := str(error)):
                    expected = isinstance(error, PeerError)
                    log.error("this period has no sellers yet: %s", error, exc_info=not expected)
                self._unanswered = set()
                periods.note_failed_renewal()
            periods.turned.wait(pause)
            periods.turned.clear()

    def interrupt(self) -> None:
        if self._renewal:
            self._renewal.close()

    def end_if_stalled(self) -> None:
        periods = self._periods
        with periods.changing():
            period = periods.plan.period
            if period and time.monotonic() - periods.ticked_at > _STALLED_SECONDS:
                late = clock.now() - period.began_at - (period.through - period.after)
                if late > _STALLED_SECONDS * limits.MICROS_PER_SECOND:
                    periods.turn(None)

    def _close_deals(self, sparing: set[str]) -> set[str]:
        """Return the deals that were tried, and are still open."""
        home = self._periods.home
        with self._periods.changing():
            current = {contract.deal for contract in self._periods.now.contracts.values()}
            deals = home.deals.outstanding("learner")
        past = {d.id: d for d in deals if d.is_live and not d.is_closed and d.id not in current}
        left = set(recovery.close_all(home, [past[name] for name in past.keys() - sparing]))
        self._unanswered = left | (sparing & past.keys())
        return left

    def _renew(self) -> None:
        periods = self._periods
        sellers = survey.sellers_to_ask(periods.home, periods.task)
        with periods.changing():
            period = periods.plan.period
            if period is None or periods.plan.rounds is not None:
                return
            plan = replace(copy.deepcopy(periods.plan), moments=periods.forecaster.whole_moments())
            after = (
                max(period.after, periods.now.time) if periods.has_failed_to_renew else period.after
            )
            renewal = self._renewal = Renewal(periods.home, periods.task, sellers, plan, after)
        with closing(renewal):
            terms = renewal.run(self._own_history(plan.own.step))
        with periods.changing():
            if periods.plan.period == period:
                periods.sign(terms)

    def _own_history(self, step: int) -> Signal:
        """The learner's file, and the rows that came after its last target."""
        own, names = read_own(self._periods.task)
        known = own.times[~np.isnan(own.values[:, 0])]
        last = int(known[-1] if len(known) else own.times[0] - 1)
        times, values = self._periods.store.own_rows(last, len(names))
        kept = own.times <= last
        return Signal(np.r_[own.times[kept], times], np.vstack([own.values[kept], values]), step)
