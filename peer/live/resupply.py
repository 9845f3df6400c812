"""More of a stored model's listings: at the rung that it read, and the rate last agreed.

There is no survey and there are no rounds. A seller that declines its rate is bargained with alone,
for what the others leave of the budget.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from numpy.typing import NDArray

from peer import ladder
from peer.base import clock, money
from peer.base.errors import BudgetError, PeerError, UnreachableError
from peer.base.types import Table
from peer.base.zones import DAY
from peer.home.deals import Deal
from peer.home.home import Home
from peer.home.settings import LearnerSettings
from peer.learner.candidate import at_once
from peer.learner.negotiation import post_offer
from peer.learner.survey import unaccepted_terms
from peer.live import pay
from peer.live.receiver import relisted
from peer.live.state import LiveListing, Rate, Timetable
from peer.protocol import offers, scopes
from peer.protocol.cards import Card
from peer.protocol.envelope import RefusalError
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


@dataclass(frozen=True)
class Gap:
    """A listing, or the learner's own file, whose newest rows some forecast had to do without."""

    seller: str
    cause: Cause
    message: str

    def __str__(self) -> str:
        return f"The forecasts lack {self.seller}: {self.message}."


class Update(dict[str, NDArray[Any]]):
    """The coming forecasts, in the columns of `predict`, and what there is to say about them."""

    def __init__(self, table: Table, model: str, gaps: list[Gap], notes: list[str]) -> None:
        super().__init__(table)
        self.model, self.gaps, self.notes = model, gaps, notes


def agreed_rate(home: Home, seller: str, listing: str, read: Sequence[str] = ()) -> Rate:
    """Of the last deal, or the last of those that a model `read`. A sample and its rest are one."""
    deals = [
        deal
        for deal in home.deals.all("learner", seller)
        if deal.state is State.SETTLED and deal.contract.offer.listing == listing
    ]
    known = [deal for deal in deals if deal.id in read] or deals
    # A minimum tells nothing of a rate, nor do records that were fetched again for nothing.
    known = [d for d in known if not _is_minimum(d.contract) and d.opening.new != 0] or known
    last = known[-1].contract
    parts = [deal for deal in deals if deal.contract.offer_id == last.offer_id]
    price = sum(deal.contract.offer.price for deal in parts) / sum(map(_bought, parts))
    return Rate(known[-1].id, last.offer.epsilon, price)


def _is_minimum(contract: pb.Contract) -> bool:
    return 0 < contract.offer.price <= contract.floor * _CLOSE_ENOUGH


def _bought(deal: Deal) -> float:
    """In rows times ε."""
    return deal.opening.new or deal.contract.offer.rows * deal.contract.offer.epsilon


class Supplier:
    """A seller that is asked for more of a listing, on the terms of an earlier deal."""

    def __init__(
        self, home: Home, task: LearnerSettings, link: Link, listing: pb.Listing, rate: Rate
    ) -> None:
        """`listing` is as it is now. It raises if the learner has not accepted its terms."""
        deal = home.deals.get(rate.deal)
        assert deal is not None
        self._link, self._rung, self._bonus = link, rate.epsilon, task.bonus
        self._last = last = deal.contract.offer
        current = home.settings.learner
        accepted = [*task.accept_terms, *(current.accept_terms if current else ())]
        if unaccepted_terms(listing, [*accepted, last.terms_digest.hex()]):
            raise SupplyError(
                "terms",
                "its terms of use have changed; read them with `peer browse`, and add their "
                "digest to `accept_terms` under [learner]",
            )
        if listing.currency != home.settings.currency:
            raise SupplyError("terms", f"it now sells in {listing.currency or 'no named currency'}")
        if listing.min_bonus > task.bonus:
            raise SupplyError(
                "terms",
                f"it now asks for a `bonus` of {listing.min_bonus:g}; `peer fit` with that agrees",
            )

    def offer(self, subject: pb.PriceOffer, price: int, rung: float = 0) -> pb.Contract | None:
        terms = replace(offers.from_wire(self._last), epsilon=rung or self._rung, price=price)
        return post_offer(self._link, offers.to_wire(terms, self._bonus, subject))

    def bargain(self, subject: pb.PriceOffer, declined: int, most: int) -> pb.Contract | None:
        """Raise a price that was declined until it is taken, and then seek the least that is."""
        # A price that was rounded down in the purchase may fall short by one unit.
        price, taken = declined + 1, None
        while price <= most and not (taken := self.offer(subject, price)):
            declined, price = price, max(min(2 * price, most), price + 1)
        while taken and taken.offer.price > max(declined * _CLOSE_ENOUGH, declined + 1):
            is_floor_untried = declined < taken.floor < taken.offer.price
            price = taken.floor if is_floor_untried else (declined + taken.offer.price) // 2
            if lower := self.offer(subject, price):
                taken = lower
            else:
                declined = price
        return taken

    def check_cap(self, subject: pb.PriceOffer, declined: float) -> None:
        """A seller whose cap has fallen takes a lower rung at a rate that it `declined`."""

        def sells_at(rung: float) -> bool:
            return bool(self.offer(subject, math.ceil(declined * subject.rows * rung), rung))

        lower = [each for each in ladder.LADDER if each < self._rung]
        if lower and sells_at(lower[0]):
            cap = next(filter(sells_at, reversed(lower)), lower[0])
            raise SupplyError(
                "cap",
                f"it has lowered its cap to ε = {ladder.label(cap)}, and the model was trained at "
                f"{ladder.label(self._rung)}; `peer buy` trains one on what it sells now",
            )


@dataclass
class Order:
    """What one series is wanted for, and what came of asking."""

    sold: LiveListing
    rate: Rate
    worth: float  # minor units for each microsecond of rows; no rise may pass it
    starts: list[int] = field(default_factory=list)  # with the rows that were missed, then without
    through: int = 0
    reserved: int = 0  # of the budget
    supplier: Supplier = field(init=False)
    contract: pb.Contract | None = None
    fault: SupplyError | None = None
    notes: list[str] = field(default_factory=list)

    def aim(self, timetable: Timetable, held: int, oldest: int, tick: int) -> None:
        """Want the rows after `held`, unless `tick` reads none. It reads back to `oldest`."""
        read, needed = timetable.due(oldest), timetable.due(tick)
        if held < min(needed - _CAUGHT_UP, read):
            self.starts = [read]
            self.skip(read, "were missed too long ago")
        elif timetable.last_slot(held) < timetable.last_slot(needed):
            self.starts = sorted({held, max(held, read)})
        # The last contract of a period that is over may end before any row that is still read.
        self.starts = [after for after in self.starts if after < self.through]

    def skip(self, through: int, why: str) -> None:
        day = clock.iso(through)[:10]
        self.notes.append(f"its rows up to {day} {why}, and are not fetched; `peer buy` can")

    def whole(self, after: int) -> pb.PriceOffer:
        return pay.subject(self.sold.listing, pb.LiveTerms(after=after, through=self.through))

    def allowed(self, after: int) -> pb.PriceOffer:
        """As much as one contract may cover. Rows that exist already are sold like a sample."""
        listing, listed = self.sold.listing, self.sold.description
        longest = pay.longest_period(listing)
        sample = (scopes.most_in_sample(listing.rows) - 1) * listed.step
        if listing.require_firm and listed.last_time - after > sample:
            longest = min(longest, sample)
        through = min(self.through, after + max(longest, listed.step))
        return pay.subject(listing, pb.LiveTerms(after=after, through=through))

    def cost(self, subject: pb.PriceOffer) -> int:
        return self.rate.cost(subject.rows * self.rate.epsilon)

    def monthly(self, price: float) -> str:
        return spelt(round(price * self.rate.epsilon * 30 * DAY / self.sold.description.step))

    @contextmanager
    def at_fault(self) -> Iterator[None]:
        try:
            yield
        except PeerError as error:
            self.fault = SupplyError.of(error)


class Resupply:
    """It fills in a period's orders, and signs nothing."""

    def __init__(self, home: Home, task: LearnerSettings, dial: Callable[[Card], Link]) -> None:
        self._home, self._task, self._dial = home, task, dial
        self._left, self._budget_name = 0, ""

    def run(self, orders: Iterable[Order], left: int, *, is_firm: bool) -> None:
        """The first orders come first. A budget that is not firm gives way to the agreed rates."""
        orders = [order for order in orders if order.starts]
        if not is_firm:
            left = max(left, sum(order.cost(order.whole(order.starts[0])) + 1 for order in orders))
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
        costs = [order.cost(order.whole(after)) for after in order.starts]
        if costs[-1] > self._left:
            raise SupplyError(
                "budget",
                f"the budget is spent: its rows up to {clock.iso(order.through)[:10]} may cost "
                f"{spelt(costs[-1])}, and {spelt(self._left)} of {self._budget_name} is left; "
                "raise it",
            )
        if costs[0] > self._left:
            del order.starts[0], costs[0]
            order.skip(order.starts[0], "do not fit the budget")
        order.reserved = costs[0]
        self._left -= order.reserved

    def _ask_again(self, order: Order) -> None:
        with order.at_fault():
            link = self._dial(self._home.trust.find(order.sold.seller))
            listing = relisted(link, order.sold.listing)
            order.sold = order.sold.relisted(listing)
            if not (listing.scopes and (listing.live or listing.longest_period)):
                raise SupplyError(
                    "refused",
                    "it sells no further period, or its peermarket is too old to; `peer buy` can "
                    "still top up",
                )
            if max(pay.longest_period(listing), order.sold.description.step) < DAY:
                raise SupplyError("refused", "its `longest_period` is under a day")
            order.supplier = Supplier(self._home, self._task, link, listing, order.rate)
            subject = order.allowed(order.starts[0])
            order.contract = order.supplier.offer(subject, order.cost(subject))

    def _bargain(self, order: Order) -> None:
        funds = self._left = self._left + order.reserved
        for after in order.starts:
            subject = order.allowed(after)
            length, cost = subject.live.through - after, order.cost(subject)
            share = length / (order.through - after)
            most = int(min(funds * share, max(order.worth * length, cost + 1)))
            if contract := order.supplier.bargain(subject, cost, most):
                order.contract = contract
                self._left -= math.ceil(contract.offer.price / share)
                if after != order.starts[0]:
                    order.skip(after, "do not fit the budget")
                _note_rise(order, contract)
                return
        declined = max(most / subject.rows / order.rate.epsilon, order.rate.price)
        order.supplier.check_cap(subject, declined)
        limit = f"{self._budget_name} allows; raise that"
        if order.worth * length < funds * share:
            limit = "it is worth at your `value`; give a `--budget` to pay more"
        raise SupplyError(
            "price",
            f"its price has risen from {order.monthly(order.rate.price)} for 30 days to over "
            f"the {order.monthly(declined)} that {limit}, or go `--without` it",
        )


def _note_rise(order: Order, contract: pb.Contract) -> None:
    offer, old = contract.offer, order.rate
    if _is_minimum(contract):
        order.notes.append(f"its `min_price`, {spelt(contract.floor)}, applies to each period")
    elif offer.price > order.cost(offer) + 1:
        order.rate = replace(old, price=offer.price / offer.rows / offer.epsilon)
        order.notes.append(
            f"its price has risen from {order.monthly(old.price)} to "
            f"{order.monthly(order.rate.price)} for 30 days, which the budget allows"
        )


def spelt(amount: int) -> str:
    return f"{money.to_major(amount):,.2f}"
