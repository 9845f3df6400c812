"""A subscription's next contracts: at the rung that its model read, and the rate last agreed.

There is no survey and there are no rounds. A seller that declines its rate is bargained with alone,
for what the others leave of the budget.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal

from peer import ladder
from peer.base import clock, money
from peer.base.errors import BudgetError, PeerError, UnreachableError
from peer.base.zones import DAY
from peer.game.offers import Offer
from peer.home.deals import Deal
from peer.home.home import Home
from peer.home.settings import LearnerSettings
from peer.learner.candidate import at_once
from peer.learner.negotiation import post_offer
from peer.live import pay
from peer.live.receiver import relisted
from peer.live.state import LONGEST_PERIOD, LiveListing, OwnSeries, Rate
from peer.protocol import offers, scopes
from peer.protocol.cards import Card
from peer.protocol.refusal import RefusalError
from peer.protocol.scopes import LEAST_KEY, Spans
from peer.protocol.states import State
from peer.transport.client import Link
from peer.v1 import envelope_pb2
from peer.v1 import market_pb2 as pb

Cause = Literal["unreachable", "late", "price", "cap", "withdrawn", "budget", "terms", "refused"]

# Rows that were missed longer ago are left to `peer buy`, so that no bill is a surprise.
_CAUGHT_UP = 92 * DAY
# Bargaining ends this close to the least price that the seller takes.
_CLOSE_ENOUGH = 1.005


class SupplyError(PeerError):
    """Why a listing is not supplied."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause

    @classmethod
    def of(cls, error: PeerError) -> "SupplyError":
        if isinstance(error, SupplyError):
            return error
        if isinstance(error, RefusalError) and error.reason == envelope_pb2.REASON_UNKNOWN_LISTING:
            message = "it has withdrawn the listing, or no longer shows it to you"
            return cls("withdrawn", f"{message}; `peer buy` looks for other sellers")
        if isinstance(error, BudgetError):
            return cls("budget", str(error))
        return cls("unreachable" if isinstance(error, UnreachableError) else "refused", str(error))


def agreed_rate(home: Home, sold: LiveListing, read: Sequence[str]) -> Rate:
    """Of the last among the deals that a model read. A sample and its rest are one purchase."""
    deals = [
        deal
        for deal in home.deals.all("learner", sold.seller)
        if deal.state is State.SETTLED and deal.contract.offer.listing == sold.listing.name
    ]
    known = [deal for deal in deals if deal.id in read] or deals
    # A period that was charged the seller's minimum tells nothing of its rate.
    known = [deal for deal in known if not _is_minimum(deal.contract)] or known
    last = known[-1].contract
    parts = [deal for deal in deals if deal.contract.offer_id == last.offer_id]
    price = sum(deal.contract.offer.price for deal in parts) / sum(map(_bought, parts))
    return Rate(known[-1].id, last.offer.epsilon, price)


def _is_minimum(contract: pb.Contract) -> bool:
    return 0 < contract.offer.price <= contract.floor * _CLOSE_ENOUGH


def _bought(deal: Deal) -> float:
    """In rows times ε."""
    return deal.opening.new or deal.contract.offer.rows * deal.contract.offer.epsilon


@dataclass
class Order:
    """What one listing is wanted for, and what came of asking."""

    sold: LiveListing
    rate: Rate
    not_before: int  # a contract of this period has covered the times up to here
    worth: float = math.inf  # minor units for each microsecond of rows; no rise may pass it
    starts: list[int] = field(default_factory=list)  # with the rows that were missed, then without
    through: int = 0
    reserved: int = 0  # of the budget
    contract: pb.Contract | None = None
    fault: SupplyError | None = None
    notes: list[str] = field(default_factory=list)

    def cost(self, span: pb.LiveTerms) -> int:
        """At the agreed rate."""
        rows = offers.period_rows(self.sold.listing, span)
        return math.ceil(round(self.rate.price * self.rate.epsilon * rows, 6))

    def span(self, after: int) -> pb.LiveTerms:
        return pb.LiveTerms(after=after, through=self.through)

    @contextmanager
    def at_fault(self) -> Iterator[None]:
        try:
            yield
        except PeerError as error:
            self.fault = SupplyError.of(error)


class Resupply:
    """It fills in orders, and signs nothing."""

    def __init__(
        self, home: Home, own: OwnSeries, task: LearnerSettings, dial: Callable[[Card], Link]
    ) -> None:
        self._home, self._own, self._task, self._dial = home, own, task, dial
        self._links: dict[int, Link] = {}
        self._left, self._budget_name = 0, ""

    def aim(self, order: Order, oldest: int, tick: int, through: int) -> None:
        """Want the rows for the ticks up to `through`, unless those that `tick` reads are held.

        It reads none from before the tick `oldest`.
        """
        timetable = order.sold.timetable(self._own)
        needed, order.through = timetable.due(tick), timetable.due(through)
        taken = pay.taken(self._home, order.sold) & Spans.of([(LEAST_KEY, order.through + 1)])
        held = max(taken.edges[-1] - 1 + timetable.slack if taken else LEAST_KEY, order.not_before)
        read = timetable.due(oldest)
        if held < min(needed - _CAUGHT_UP, read):
            order.starts = [read]
            order.notes.append(_skipped(read, "were missed too long ago"))
        elif timetable.last_slot(held) < timetable.last_slot(needed):
            order.starts = sorted({held, max(held, read)})

    def run(self, orders: Sequence[Order], left: int, *, is_firm: bool) -> None:
        """The first orders come first. A budget that is not firm gives way to the agreed rates."""
        orders = [order for order in orders if order.starts]
        if not is_firm:
            left = max(left, sum(order.cost(order.span(order.starts[0])) + 1 for order in orders))
        room = self._home.deals.room()
        self._left = max(min(left, room), 0)
        self._budget_name = "`monthly_budget`" if room < left else "the period's `budget`"
        for order in orders:
            with order.at_fault():
                self._reserve(order)
        at_once(self._ask_again, [order for order in orders if not order.fault])
        for order in orders:
            if not (order.fault or order.contract):
                with order.at_fault():
                    self._bargain(order)

    def _reserve(self, order: Order) -> None:
        costs = [order.cost(order.span(after)) for after in order.starts]
        if costs[-1] > self._left:
            raise SupplyError(
                "budget",
                f"the budget is spent: its rows up to {clock.iso(order.through)[:10]} cost "
                f"{_spelt(costs[-1])}, and {_spelt(self._left)} of {self._budget_name} is left; "
                "raise it",
            )
        if costs[0] > self._left:
            del order.starts[0], costs[0]
            order.notes.append(_skipped(order.starts[0], "do not fit the budget"))
        order.reserved = costs[0]
        self._left -= order.reserved

    def _ask_again(self, order: Order) -> None:
        with order.at_fault():
            link = self._links[id(order)] = self._dial(self._home.trust.find(order.sold.seller))
            order.sold = relisted(link, order.sold)
            self._check_terms(order)
            span = self._allowed(order, order.starts[0])
            order.contract = self._offer(order, span, order.cost(span))

    def _check_terms(self, order: Order) -> None:
        listing, last = order.sold.listing, self._last_offer(order)
        digest = offers.terms_digest(listing.terms)
        is_accepted = any(map(digest.hex().startswith, self._task.accept_terms))
        if not (listing.scopes and (listing.live or listing.longest_period)):
            raise SupplyError(
                "refused",
                "it sells no further period, or its peermarket is too old to; `peer buy` can "
                "still top up",
            )
        if (listing.longest_period or DAY) < DAY and order.sold.description.step < DAY:
            raise SupplyError("refused", "its `longest_period` is under a day")
        if listing.terms and digest != last.terms_digest and not is_accepted:
            raise SupplyError(
                "terms",
                "its terms of use have changed; read them with `peer browse`, and add their "
                "digest to `accept_terms` under [learner]",
            )
        if listing.currency != self._home.settings.currency:
            raise SupplyError("terms", f"it now sells in {listing.currency or 'no named currency'}")
        if listing.min_bonus > self._task.bonus:
            raise SupplyError(
                "terms",
                f"it now asks for a `bonus` of {listing.min_bonus:g}; `peer fit` with that agrees",
            )

    def _allowed(self, order: Order, after: int) -> pb.LiveTerms:
        """As much as one contract may cover. Rows that exist already are sold like a sample."""
        listing, listed = order.sold.listing, order.sold.description
        longest = listing.longest_period or LONGEST_PERIOD
        sample = (scopes.most_in_sample(listing.rows) - 1) * listed.step
        if listing.require_firm and listed.last_time - after > sample:
            longest = min(longest, sample)
        through = min(order.through, after + max(longest, listed.step))
        return pb.LiveTerms(after=after, through=through)

    def _bargain(self, order: Order) -> None:
        """Raise the offer until it is taken, and then seek the least that is."""
        funds = order.reserved + self._left
        for after in order.starts:
            span, whole = self._allowed(order, after), order.span(after)
            share = (span.through - after) / (whole.through - after)
            worth = max(order.worth * (span.through - after), order.cost(span) + 1)
            most = min(funds * share, worth)
            if contract := self._least(order, span, int(most)):
                order.contract = contract
                self._left = funds - math.ceil(contract.offer.price / share)
                if after != order.starts[0]:
                    order.notes.append(_skipped(after, "do not fit the budget"))
                self._note_rise(order, contract)
                return
        self._left = funds
        raise self._why_declined(order, funds)

    def _least(self, order: Order, span: pb.LiveTerms, most: int) -> pb.Contract | None:
        declined = order.cost(span)
        # A price that was rounded down in the purchase may fall short by one unit.
        price, taken = declined + 1, None
        while price <= most and not (taken := self._offer(order, span, price)):
            declined, price = price, max(min(2 * price, most), price + 1)
        while taken and taken.offer.price > max(declined * _CLOSE_ENOUGH, declined + 1):
            is_floor_untried = declined < taken.floor < taken.offer.price
            price = taken.floor if is_floor_untried else (declined + taken.offer.price) // 2
            if lower := self._offer(order, span, price):
                taken = lower
            else:
                declined = price
        return taken

    def _note_rise(self, order: Order, contract: pb.Contract) -> None:
        offer, old = contract.offer, order.rate
        if _is_minimum(contract):
            order.notes.append(f"its `min_price`, {_spelt(contract.floor)}, applies to each period")
        elif offer.price > order.cost(offer.live) + 1:
            order.rate = replace(old, price=offer.price / offer.rows / offer.epsilon)
            order.notes.append(
                f"its price has risen from {_monthly(order, old.price)} to "
                f"{_monthly(order, order.rate.price)} for 30 days, which the budget allows"
            )

    def _why_declined(self, order: Order, funds: int) -> SupplyError:
        """A seller whose cap has fallen takes a lower rung at a rate that it declined."""
        rung = order.rate.epsilon
        span = self._allowed(order, order.starts[-1])
        worth = order.worth * (order.through - span.after)
        most = (
            min(funds, worth)
            / rung
            / offers.period_rows(order.sold.listing, order.span(span.after))
        )
        most = max(most, order.rate.price)
        rows = offers.period_rows(order.sold.listing, span)

        def sells_at(lower: float) -> bool:
            return bool(self._offer(order, span, math.ceil(most * rows * lower), lower))

        lower = [each for each in ladder.LADDER if each < rung]
        if lower and sells_at(lower[0]):
            cap = next(filter(sells_at, reversed(lower)), lower[0])
            return SupplyError(
                "cap",
                f"it has lowered its cap to ε = {ladder.label(cap)}, and the model was trained at "
                f"{ladder.label(rung)}; `peer buy` trains one on what it sells now",
            )
        limit = f"{self._budget_name} allows; raise that"
        if worth < funds:
            limit = "it is worth at your `value`; give a `--budget` to pay more"
        return SupplyError(
            "price",
            f"its price has risen from {_monthly(order, order.rate.price)} for 30 days to over "
            f"the {_monthly(order, most)} that {limit}, or go `--without` it",
        )

    def _last_offer(self, order: Order) -> pb.PriceOffer:
        deal = self._home.deals.get(order.rate.deal)
        assert deal is not None
        return deal.contract.offer

    def _offer(
        self, order: Order, span: pb.LiveTerms, price: int, rung: float | None = None
    ) -> pb.Contract | None:
        listing, crowd = order.sold.listing, offers.from_wire(self._last_offer(order))
        terms = Offer(rung or order.rate.epsilon, price, crowd.max_sellers, crowd.expected_sellers)
        subject = offers.subject(listing, offers.period_rows(listing, span), live=span)
        return post_offer(self._links[id(order)], offers.to_wire(terms, self._task.bonus, subject))


def _skipped(after: int, why: str) -> str:
    return f"its rows up to {clock.iso(after)[:10]} {why}, and are not fetched; `peer buy` can"


def _monthly(order: Order, price: float) -> str:
    return _spelt(round(price * order.rate.epsilon * 30 * DAY / order.sold.description.step))


def _spelt(amount: int) -> str:
    return f"{money.to_major(amount):,.2f}"
