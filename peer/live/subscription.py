"""The market of a stored model: it supplies the model's listings, and scores its forecasts.

Nothing is surveyed or trained. A late row is still bought, since later forecasts read it. Models
that read one listing share its contract, so no row is paid for twice.
"""

import copy
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from peer.base import clock, money, process
from peer.base.errors import InputError
from peer.base.zones import DAY
from peer.data.series import Rows, Series
from peer.home import config, membership
from peer.home.events import Purchased
from peer.home.holdings import Holding
from peer.home.home import Home
from peer.home.settings import LiveSettings
from peer.kinds.columns import model as series_model
from peer.learner import history, recovery
from peer.learner.history import Run
from peer.learner.results import Result
from peer.live import pay, totals
from peer.live.forecasting import StoredForecaster
from peer.live.market import RETRY_SECONDS, Market, Renewal, Tick, afresh
from peer.live.resupply import Gap, Order, Resupply, SupplyError, Update, agreed_rate
from peer.live.state import Horizon, LiveListing, OwnSeries, Recent, State, Usage
from peer.live.store import Store
from peer.protocol.envelope import RefusalError
from peer.protocol.offers import outline
from peer.protocol.scopes import LEAST_KEY
from peer.v1 import envelope_pb2
from peer.v1 import live_pb2 as pb

log = logging.getLogger("peer")

# An update waits so many times `timeout` for all of its sellers together.
_TIMEOUTS = 12
# A daemon asks a seller that has said no again after this long, since offers are rationed.
_REFUSED_SECONDS = 4 * 3_600
# The refusals after which a contract will bring no more rows.
_FINAL = {
    getattr(envelope_pb2, f"REASON_{reason}")
    for reason in (
        *("UNKNOWN_LISTING", "LISTING_CHANGED", "NOT_ALLOWED", "NOT_FOR_SALE"),
        *("NO_STANDING_OFFER", "UNKNOWN_DEAL", "WRONG_STATE"),
    )
}


@process.one_blas_thread()
def update(home: Home, purchase: str | None, reading: Mapping[str, Any], **terms: Any) -> Update:
    """One step, with the rows that the learner's file has gained."""
    membership.refresh(home)
    recovery.after_restore(home)  # or it would sign for periods again
    with (
        closing(Store(home.path)) as store,
        subscribed(home, store, purchase, reading, terms, once=True) as market,
    ):
        market.step(market.new_rows, from_file=True)
        if not len(market.latest["time"]):
            raise InputError(
                f"no forecast can be made from {market.task.data}; add a row for each coming time, "
                "with an empty target, its `known_ahead` features and any `baseline`"
            )
        return market.latest


@contextmanager
def subscribed(
    home: Home,
    store: Store,
    purchase: str | None,
    reading: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    once: bool = False,
) -> Iterator["Subscription"]:
    """On the terms of [live], if it names this model. The default is that, or the latest."""
    live = home.settings.live
    run, result = history.find(home, purchase or (live.purchase if live else None))
    if result.kind != "columns":
        raise InputError(f"purchase {run.id} is of {result.kind}; only a time series has updates")
    name = run.model_name
    is_meant = live and live.purchase in (name, run.id)
    values = live.model_dump(exclude_unset=True) if live and is_meant else {}
    terms = config.parse(LiveSettings, {**values, **(overrides or {}), "purchase": name}, "update")
    run = run.reading(reading or {})
    # The debts of a model that is no longer updated would block this one's offers.
    pay.end_idle_periods(home, store, lambda setup: setup.model != name and pay.is_stalled(setup))
    with (
        pay.lock(home, name),
        closing(Subscription(home, store, run, result, terms, once=once)) as market,
    ):
        yield market


class Subscription(Market):
    forecaster: StoredForecaster
    latest: Update  # from the first tick on

    def __init__(
        self, home: Home, store: Store, run: Run, result: Result, terms: LiveSettings, *, once: bool
    ) -> None:
        if once:
            terms = terms.model_copy(update={"deadline": _TIMEOUTS * run.settings.timeout})
        super().__init__(home, store, run.settings, terms, once=once)
        self._run, self._result = run, result
        self._known = home.ledger.latest(Purchased.name), home.settings.live
        self._model = model = series_model.load(run.model_folder)
        self._keys = {
            s.name: f"{s.id}/{s.listing}" for s in result.sellers if s.name in model.listings
        }
        self._tick = 0  # the one being served
        self._asked: dict[str, tuple[float, SupplyError | None]] = {}  # when, and what came of it
        self._notes: list[str] = []
        self._said: list[str] = []

        signal = model.read_own(self.task)
        rows = Recent(signal.times, signal.values)
        self.setup, self.progress = self._state(rows)
        self.forecaster = StoredForecaster(self.setup, self.progress, model, self._keys, signal)
        self._take_file(rows)
        self._take_model()
        known = {s.name for s in result.sellers} | {card.name for card in home.trust.cards()}
        if unknown := set(terms.without) - known:
            raise InputError(f"{terms.purchase} reads no seller named {min(unknown)}; correct it")
        if self._was_ended():
            self._end_period()

    @property
    def is_outdated(self) -> bool:
        with suppress(InputError):  # a peer.toml that is being edited changes nothing yet
            return self._known != (self.home.ledger.latest(Purchased.name), self.home.settings.live)
        return False

    # Starting

    def _state(self, rows: Recent) -> State:
        """The stored one, unless the name has passed to a model of something else."""
        model, name = self._model, self._run.model_name
        plan, objective = [f.reader.inputs for f in model.shipped], model.shipped[0].alone.objective
        series = Series(rows.times, rows.values, model.names, model.own.step)
        series = replace(series, spacing=model.own.spacing, categories=model.categories)
        task = {
            "aheads": [inputs.ahead for inputs in plan],
            "quantiles": list(objective.quantiles),
            "gate": str(plan[0].gate),
        }
        own = OwnSeries.of(task, series, objective.metric, len({each.target for each in plan}))
        stored = self.store.load(name)
        refreshed = {key: getattr(own, key) for key in ("extremes", "categories", "longest_wait")}
        if stored and replace(stored[0].own, **refreshed) == own:
            stored[0].own = own
            return stored
        before = min(int(model.own.times[-1]), own.last_known(rows))
        setup, progress = afresh(self.home, self.store, stored, own, name, before)
        progress.horizons = [Horizon() for _ in plan]
        return setup, progress

    def _take_file(self, rows: Recent) -> None:
        """Its rows up to the last tick are inputs. Those after it are for the next step."""
        progress, last = self.progress, self.setup.own.last_known(rows)
        before = self.forecaster.last_known if len(progress.own.times) else LEAST_KEY
        if self._once and last < before:
            raise InputError(
                f"the last target in {self.task.data} is of {clock.iso(last)}, but an "
                f"earlier update had one of {clock.iso(before)}; restore the "
                "later rows, or replay them with a model of another `name`"
            )
        self._has_grown = last > before
        is_new = rows.times > progress.time
        self.new_rows = rows.times[is_new], rows.values[is_new]
        had = Recent.none(rows.values.shape[1]) if self._once else progress.own
        progress.own = had.updated(rows.times[~is_new], rows.values[~is_new])

    def _take_model(self) -> None:
        """A new model of the same name takes over the period, with its own listings and rungs."""
        setup, model = self.setup, self._model
        if setup.purchase == self._run.id:
            return
        setup.purchase = self._run.id
        read = Purchased.read(self.home.ledger, subject=self._run.id)[-1].trained_on or {}
        for name, key in self._keys.items():
            seller, _, listing = key.partition("/")
            if (holding := self.home.holdings.of(seller, listing)) is None:
                raise InputError(f"the data of {name} is not held; `peer settle` fetches it again")
            behind = min(
                inputs.behind(model.signals[name], model.own, each.reader.supplies[name].lags)
                for each, inputs in zip(model.shipped, self.forecaster.plan, strict=True)
                if name in each.listings
            )
            listed, shares = holding.listing.SerializeToString(), model.bought[name].shares
            setup.listings[key] = LiveListing(name, seller, listed, shares, behind)
            setup.rates[key] = agreed_rate(self.home, seller, listing, read.get(name, ()))

    # Ticks

    def _ticks(self, rows: Rows, *, from_file: bool) -> Iterator[Tick]:
        """Only the newest is one: the outcomes of any earlier tick's forecasts are known."""
        progress, is_daily = self.progress, self.setup.own.step == DAY
        progress.own = progress.own.updated(*rows)
        self.forecaster.score()
        self._tick = self.forecaster.newest_tick(reaches_gate=self._once or is_daily)
        is_new = self._tick > progress.time or not progress.updated_at
        if is_new or self._once:
            if is_new or self._has_grown:
                progress.updated_at = clock.now()
            else:
                self._notes.append(f"{self.task.data} has gained no row since the last update.")
            yield Tick(self._tick, rows)
        else:
            self.save()

    def _forecast(self, tick: Tick, opened: float) -> pb.Tick:
        made = pb.Tick(time=tick.time)
        for receiver in self.receivers.values():
            values = receiver.intake.take(tick.time)[1]
            made.values.extend([] if self._once else values)  # `peer export` has an update's
            receiver.intake.misses(tick.time, opened)
        self.save()
        made.forecasts.extend(self.forecaster.forecast(tick.time, self._recent_holdings()))
        self._report()
        return made

    def _recent_holdings(self) -> dict[str, Holding]:
        """Only the deliveries that a forecast may read are decoded, however many there are."""
        oldest = self.forecaster.oldest
        found = pay.later_holdings(self.home, self._run, self._result, self.store)
        for name in found.keys() & self._keys.keys():
            kept = [
                each
                for each in found[name].deliveries
                if (listed := outline(each.listing)).last_time
                >= oldest - (1 + listed.delay) * listed.step
            ]
            found[name] = replace(found[name], deliveries=kept, deals=())
        return found

    def _report(self) -> None:
        table, lacking = self.forecaster.table, self.forecaster.lacking
        gaps, notes = [], self._notes
        shortfall = self.forecaster.shortfall()
        if not shortfall and (age := self.progress.age(self.setup)).has_stopped:
            last = clock.iso(age.last)
            shortfall = f"your file has gained no row since {last}; check what feeds it"
        if shortfall:
            gaps.append(Gap(self.home.settings.name, "late", shortfall))
        for name, key in self._keys.items():
            fault = self._fault(key)
            if name in lacking and self._is_dropped(key):
                notes.append(f"The forecasts go without {name}, as you asked.")
            elif name in lacking:
                fault = fault or self._lateness(key)
                gaps.append(Gap(name, fault.cause, str(fault)))
            elif fault:
                notes.append(f"The forecasts have all that they need of {name}, but {fault}.")
        if not len(table["time"]):
            notes.append("Nothing is forecast; add a row with no target for each coming time.")
        if not self._keys:
            notes.append("The model reads no bought data, so there is nothing to fetch.")
        self.latest, self._notes = Update(table, self.setup.model, gaps, notes), []
        self.progress.gaps = {gap.seller: gap.cause for gap in gaps}
        said, self._said = self._said, [gap.cause for gap in gaps] + notes
        if not self._once and said != self._said:
            for line in (*gaps, *notes):
                log.warning("%s", line)

    def _fault(self, key: str) -> SupplyError | None:
        if (receiver := self.receivers.get(key)) is None:
            if key in self._unsupplied:
                return SupplyError("unreachable", "it has not answered in time; raise `timeout`")
            return self._asked[key][1] if key in self._asked else None
        if receiver.intake.fault:
            return SupplyError.of(receiver.intake.fault)
        if self._once and not receiver.intake.has_ended:
            return SupplyError("unreachable", "it sends its rows too slowly; raise `timeout`")
        return None

    def _lateness(self, key: str) -> SupplyError:
        sold, receiver = self.setup.listings[key], self.receivers.get(key)
        timetable = sold.timetable(self.setup.own)
        needed, newest = timetable.due(self._tick), sold.description.last_time
        if receiver and (withdrawn := receiver.intake.withdrawn) and withdrawn.edges[0] <= needed:
            return SupplyError("withdrawn", "it has withdrawn rows that they would read")
        newest = max(newest, receiver.intake.usage.cursor if receiver else newest)
        if (last := timetable.slot(newest)) < (wanted := timetable.last_slot(needed)):
            has, needs = (clock.iso(timetable.time_of(slot)) for slot in (last, wanted))
            return SupplyError(
                "late",
                f"its newest row is of {has}, and they read up to {needs}; update again once it "
                "has published more",
            )
        return SupplyError("late", "its rows skip some of the times that they read")

    # Periods

    def _find_period(self, tick: Tick) -> None:
        setup, now = self.setup, time.monotonic()
        self._asked = {
            key: (at, fault)
            for key, (at, fault) in self._asked.items()
            if fault
            and now - at < (RETRY_SECONDS if fault.cause == "unreachable" else _REFUSED_SECONDS)
        }
        if setup.period and self._is_past(tick.time):
            self._tick = setup.period.through  # its contracts may have rows left
            self._adopt_contracts()
            self._asked = dict.fromkeys(self._keys.values(), (now, None))
            self.wait(lambda: self._is_ready(self._tick), now + self.terms.deadline)
            self._end_period()
            self._tick, self._asked = tick.time, {}
            ended = [each for each in history.periods(self.home) if each.model == setup.model]
            self._notes += totals.subscriptions(self.home, ended)[0].advice
        if setup.period is None:
            after, through, share = self._next_period(tick.time)
            worth = self.terms.value * share if self.terms.value is not None else None
            value = self._pro_rata(self.task.value, through - after) if worth is None else worth
            self._begin_period(after, through, value, 0)
        assert setup.period is not None
        budget = self._pro_rata(self.task.budget, setup.period.length)
        setup.period = replace(
            setup.period, budget=budget if self.terms.budget is None else self.terms.budget
        )
        self._adopt_contracts()
        self.save(with_setup=True)

    def _next_period(self, tick: int) -> tuple[int, int, float]:
        """Its ends, and the share that it is of a whole one: a first month may be partly over."""
        own = self.setup.own
        before = own.shift(tick, -1)
        if self.terms.period:
            return before, own.period_end(before, self.terms.period), 1
        month = np.datetime64(tick, "us").astype("M8[M]")
        start, end = (int(each.astype("M8[us]").astype(np.int64)) for each in (month, month + 1))
        after = min(max(self.progress.time, start - own.step), before)
        through = max(own.last_within(before, end - 1 - before), tick)
        return after, through, min((through - after) / (end - start), 1)

    def _pro_rata(self, amount: float | None, length: int) -> float:
        """A purchase weighed its `value` and `budget` against the rows of all the file's times."""
        own = self._model.own
        return round((amount or 0) * length / int(own.times[-1] - own.times[0] + own.step), 2)

    # Contracts

    def _is_dropped(self, key: str) -> bool:
        name = self.setup.listings[key].name
        return bool({name, name.partition("/")[0]} & set(self.terms.without))

    def _adopt_contracts(self) -> None:
        """Receive under each listing's open contract, whichever model or run of one signed it."""
        assert self.setup.period is not None
        deals = [
            deal
            for deal in self.home.deals.outstanding("learner")
            if deal.is_live and deal.is_open and deal.opening.new
            if not history.is_period_over(self.home, deal.purchase)
        ]
        for key in self._keys.values():
            sold, usage = self.setup.listings[key], self.progress.contracts.setdefault(key, Usage())
            through = sold.timetable(self.setup.own).due(self.setup.period.through)
            for deal in deals:
                offer = deal.contract.offer
                is_wanted = f"{deal.peer}/{offer.listing}" == key and offer.live.after < through
                if is_wanted and deal.id not in usage.earlier and key not in self.receivers:
                    if deal.id != usage.deal:
                        usage.begin(deal.id, offer.live.after)
                    self._receive(key, deal)

    def _tend(self) -> None:
        """A contract that will bring no more ends at its price, so that another can follow."""
        for key, receiver in list(self.receivers.items()):
            intake = receiver.intake
            timetable, through = intake.sold.timetable(self.setup.own), intake.offer.live.through
            is_spent = intake.is_complete and (
                timetable.last_slot(through) < timetable.last_slot(timetable.due(self._tick))
            )
            is_refused = isinstance(intake.fault, RefusalError) and intake.fault.reason in _FINAL
            if is_spent or is_refused:
                self.save()
                self.receivers.pop(key).stop()
                deal = self.home.deals.get(intake.deal.id)
                if deal and deal.was_delivered:
                    pay.settle(self.home, self.store, deal, intake.usage)
                intake.usage.begin("", through if is_spent else LEAST_KEY)
                if is_spent:
                    self._asked.pop(key, None)
                elif key in self._asked and intake.fault:
                    self._asked[key] = time.monotonic(), SupplyError.of(intake.fault)
                self.save()
                self._errand_at = 0
        super()._tend()

    @property
    def _unsupplied(self) -> list[str]:
        keys = self._keys.values() if self.setup.period and self._tick else ()
        return [
            k for k in keys if not (k in self.receivers or k in self._asked or self._is_dropped(k))
        ]

    @property
    def _needs_renewal(self) -> bool:
        return bool(self._unsupplied)

    def _renewal(self) -> Renewal:
        setup, period, tick, oldest = (
            self.setup,
            self.setup.period,
            self._tick,
            self.forecaster.oldest,
        )
        assert period is not None
        usages = copy.deepcopy(self.progress.contracts)
        claimed = {self._keys.get(seller.name): seller.shapley for seller in self._result.sellers}
        is_firm, orders = self.terms.budget is not None, {}
        for key in sorted(self._unsupplied, key=lambda key: -claimed[key]):
            worth = claimed[key] * money.to_minor(period.value) / period.length
            orders[key] = Order(
                setup.listings[key], setup.rates[key], math.inf if is_firm else worth
            )

        def renew() -> Callable[[], None]:
            home = self.home
            ended = (home.deals.get(deal) for usage in usages.values() for deal in usage.earlier)
            recovery.close_all(home, [deal for deal in ended if deal and deal.is_open])
            for key, order in orders.items():
                timetable = order.sold.timetable(setup.own)
                order.through = timetable.due(period.through)
                held = pay.untaken_after(home, setup.own, order.sold, LEAST_KEY, order.through)
                order.aim(timetable, max(held, usages[key].late_through), oldest, tick)
            deals = [
                deal for usage in usages.values() for deal in pay.deals_of(home, period, usage)
            ]
            left = money.to_minor(period.budget) - sum(deal.owed for deal in deals)
            Resupply(home, self.task, self._dial).run(orders.values(), left, is_firm=is_firm)
            return lambda: self._take_up(period.id, orders)

        return renew

    def _take_up(self, period: str, orders: Mapping[str, Order]) -> None:
        setup = self.setup
        if setup.period is None or setup.period.id != period:
            return
        for key, order in orders.items():
            setup.listings[key], contract = order.sold, order.contract
            with order.at_fault():
                if contract and self._sign(key, contract, contract.offer.rows * order.rate.epsilon):
                    setup.rates[key] = order.rate
                    self._notes += [f"{order.sold.name}: {note}." for note in order.notes]
            self._asked[key] = time.monotonic(), order.fault
        self._adopt_contracts()
        self.save(with_setup=True)
