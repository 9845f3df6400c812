"""A live market's dealings with sellers, in a thread of their own so that no forecast waits."""

import logging
import time
from contextlib import closing
from dataclasses import replace

from peer.base import clock, limits
from peer.base.errors import PeerError
from peer.kinds.columns.problem import signal_of
from peer.learner import recovery, survey
from peer.live.forecast import models
from peer.live.market.fitting import has_widened
from peer.live.market.periods import Periods
from peer.live.market.renewal import Renewal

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
            period = periods.setup.period
            if period and time.monotonic() - periods.ticked_at > _STALLED_SECONDS:
                late = clock.now() - period.began_at - (period.through - period.after)
                if late > _STALLED_SECONDS * limits.MICROS_PER_SECOND:
                    periods.turn(None)

    def _close_deals(self, sparing: set[str]) -> set[str]:
        """Return the deals that were tried, and are still open."""
        home = self._periods.home
        with self._periods.changing():
            current = {tab.deal for tab in self._periods.now.contracts.values()}
            deals = home.deals.outstanding("learner")
        past = {d.id: d for d in deals if d.is_live and not d.is_closed and d.id not in current}
        left = set(recovery.close_all(home, [past[name] for name in past.keys() - sparing]))
        self._unanswered = left | (sparing & past.keys())
        return left

    def _renew(self) -> None:
        periods = self._periods
        sellers = survey.sellers_to_ask(periods.home, periods.task)
        with periods.changing():
            period, settings, live = periods.setup.period, periods.task, periods.terms
            if period is None or periods.setup.rounds is not None:
                return
            setup = replace(periods.setup, listings=dict(periods.setup.listings))
            fitted = periods.forecaster.models
            after = (
                max(period.after, periods.now.time) if periods.has_failed_to_renew else period.after
            )
            renewal = self._renewal = Renewal(periods.home, settings, sellers, setup, after)
        with closing(renewal):
            series = periods.fitter.history(settings, setup.own)
            renewed = renewal.run(periods.fitter.task(settings, live, series))
        refit, known = None, renewed.known
        rows = models.rows_of(signal_of(series), known)
        if fitted.are_stale(rows) or has_widened(fitted, renewed.setup.listings):
            refit = periods.fitter.fit(settings, live, series, known, renewed.setup.listings)
        with periods.changing():
            if periods.setup.period == period:
                periods.sign(renewed, refit)
