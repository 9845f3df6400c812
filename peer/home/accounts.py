"""A peer's deals, payments, receipts and monthly statements, in a person's terms. No money moves.

A payment is known by its deal and its reference, so entering it again books nothing.
"""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from itertools import accumulate

from peer.base import clock, limits, money, progress
from peer.base.errors import InputError, ProtocolError
from peer.home import reconciling
from peer.home.deals import Deal
from peer.home.events import Role
from peer.home.home import Home
from peer.home.trust import is_called
from peer.protocol import receipts, scopes
from peer.protocol.envelope import signed_at
from peer.protocol.states import State, price_for
from peer.v1 import market_pb2 as pb
from peer.v1.accounts_pb2 import Payment

log = logging.getLogger("peer")


@dataclass(frozen=True)
class DealRecord:
    """One deal. Money is in major units, and `role` is this peer's own."""

    deal: str
    time: str
    role: Role
    peer: str
    peer_id: str
    listing: str
    rows: int
    ticks: int | None  # of a live deal: the rows that the learner counted as on time
    epsilon: float
    price: float
    state: str
    amount: float
    countersigned: bool
    purchase: str
    complaint: str
    firm: bool
    currency: str
    due: str | None  # the day by which a settled deal is to be paid, if its contract says
    paid: float  # as the seller has signed
    reference: str  # of the latest payment


def records(home: Home) -> list[DealRecord]:
    with progress.bar("Reading the ledger"):
        home.ledger.verify(attachments=False)  # a damaged index would show a deal in an old state
        return [record(home, deal) for deal in home.deals.all()]


def record(home: Home, deal: Deal) -> DealRecord:
    offer = deal.contract.offer
    overdue = deal.state is State.DELIVERED and deal.is_bad_debt(clock.now())
    return DealRecord(
        deal=deal.id,
        time=clock.iso(signed_at(deal.evidence.contract)),
        role=deal.role,
        peer=home.name_of(deal.peer),
        peer_id=deal.peer,
        listing=offer.listing,
        rows=offer.rows,
        ticks=deal.settlement.ticks if deal.is_live else None,
        epsilon=offer.epsilon,
        price=money.to_major(offer.price),
        state="overdue" if overdue else deal.state.value,
        amount=money.to_major(deal.settlement.amount),
        countersigned=deal.evidence.HasField("countersignature"),
        purchase=deal.purchase,
        complaint=deal.settlement.complaint,
        firm=deal.contract.firm,
        currency=offer.currency,
        due=_due_day(deal),
        paid=money.to_major(deal.paid),
        reference=deal.payments[-1].reference if deal.payments else "",
    )


def receipt(home: Home, deal_id: str | None) -> str:
    deal = home.deals.find(deal_id)
    if not receipts.is_final(deal.evidence):
        raise InputError(
            f"deal {deal.id[:12]} is {deal.state}, and has no receipt signed by both; "
            "the learner closes open deals with `peer settle`"
        )
    own = home.card()
    other = home.trust.known(deal.peer) or own
    learner, seller = (own, other) if deal.role == "learner" else (other, own)
    evidence = pb.Receipt(learner=learner.signed, seller=seller.signed)
    evidence.MergeFrom(deal.evidence)
    return receipts.to_json(evidence)


def pay(
    home: Home, deal_ids: Sequence[str], reference: str, amount: float | None, day: date | None
) -> list[DealRecord]:
    """Sign that these deals were paid: what is left of each, or else `amount` of the one deal."""
    if amount is not None and (len(deal_ids) != 1 or not math.isfinite(amount)):
        raise InputError("an amount is one number, for one deal; name each deal in turn")
    if amount is not None and abs(amount) > money.to_major(limits.MAX_MONEY_MINOR):
        raise InputError("that amount is past the limit on money")
    today = clock.to_datetime(clock.now()).date()
    day = None if day is None else clock.parsed(day).date()
    if day and day > today + timedelta(1):  # it may be tomorrow already in the seller's zone
        raise InputError(f"{day} is still to come; record a payment once it has arrived")
    part = None if amount is None else money.nearest_minor(amount)
    # With no time of day, a payment that is signed again is the same bytes, to any release.
    midnight = clock.from_datetime(datetime.combine(day or today, time(), UTC))
    reconciling.reconcile(home, reconciling.unreconciled(home))
    with home.ledger.transaction():
        deals = {deal.id: deal for deal in map(home.deals.find, deal_ids)}.values()
        for deal in deals:
            _check_payable(deal, day)
            payment = Payment(deal=deal.id, reference=reference.strip(), received_at=midnight)
            _book(home, deal, payment, part)
    learners = {deal.peer for deal in deals}  # one that is not reached asks later
    reconciling.reconcile(home, (card for card in home.trust.cards() if card.id in learners))
    return [record(home, home.deals.current(deal)) for deal in deals]


def _check_payable(deal: Deal, day: date | None) -> None:
    name = f"deal {deal.id[:12]}"
    if deal.role != "seller":
        raise InputError(f"only the seller of {name} can say that it was paid; ask it to")
    if deal.charged_at is None:
        raise InputError(f"{name} is {deal.state}, and only a settled deal can be paid")
    began = clock.to_datetime(signed_at(deal.evidence.contract)).date()
    if day and day < began:
        raise InputError(f"{day} is before {name}, which was signed on {began} UTC; check the date")


def _book(home: Home, deal: Deal, payment: Payment, amount: int | None) -> None:
    name, owed, paid = f"deal {deal.id[:12]}", deal.settlement.amount, deal.paid
    if _is_booked(deal, payment.reference, amount):
        log.warning("%s has the payment %s already, so nothing was added", name, payment.reference)
        return
    if amount is None and paid >= owed:
        raise InputError(f"nothing is left to pay of {name}")
    payment.amount = owed - paid if amount is None else amount
    # After a restore the payments may pass the debt, and a correction must still get through.
    if not 0 <= paid + payment.amount <= max(owed, paid):
        raise InputError(
            f"{name} is for {money.to_major(owed):,.2f}, of which {money.to_major(paid):,.2f} is "
            "paid; give an amount that keeps the payments within that"
        )
    if len(deal.signed_payments) >= receipts.MAX_PAYMENTS:
        raise InputError(f"{name} has {receipts.MAX_PAYMENTS} payments, which is the most")
    try:
        receipts.check_payment(payment)
    except ProtocolError as error:
        raise InputError(str(error)) from None
    home.deals.add_payments(deal, [home.deals.signed(deal.peer, payment)])


def _is_booked(deal: Deal, reference: str, amount: int | None) -> bool:
    """Whether this payment is among the earlier. Another amount under its reference is refused."""
    earlier = deal.payments
    places = [at for at, each in enumerate(earlier) if each.reference == reference]
    if not places:
        return False
    if amount is None:  # it stands for the rest, so the deal has been paid off since
        totals = list(accumulate(each.amount for each in earlier))
        is_same = max(totals[places[0] :]) >= deal.settlement.amount
    else:
        is_same = any(earlier[at].amount == amount for at in places)
    if not is_same:
        raise InputError(
            f"deal {deal.id[:12]} has the payment {reference} already, for "
            f"{money.to_major(earlier[places[-1]].amount):,.2f}; give a further payment, or a "
            "correction, a reference of its own"
        )
    return True


@dataclass(frozen=True, kw_only=True)
class StatementLine:
    """A charge, or a payment of one. Money is in major units."""

    date: str
    entry: str  # "charge" or "payment"
    deal: str
    listing: str
    rows: int | None = None  # that were charged for: new, or raised from a lower ε
    epsilon: float | None = None
    price: float | None = None
    bonus: float | None = None
    amount: float  # what it adds to the learner's debt
    due: str | None = None
    reference: str = ""
    raised_rows: int | None = None  # of `rows`, those that were raised; None if it is not said


@dataclass(frozen=True)
class Statement:
    """Both parties' statements say the same, once they have reconciled."""

    month: str
    seller: str
    seller_id: str
    learner: str
    learner_id: str
    currency: str
    opening: float  # what the learner owed when the month began
    charged: float
    paid: float
    closing: float
    lines: list[StatementLine]


def statements(home: Home, peer: str | None = None, month: str | None = None) -> list[Statement]:
    """For each month with an entry, or for one month if it has an entry or a balance."""
    if month is not None and not re.fullmatch(r"\d{4}-(0[1-9]|1[0-2])", month):
        raise InputError(f"{month} is not a month; write one such as 2031-05")
    home.ledger.verify(attachments=False)
    own, deals = home.identity.id, home.deals.all()
    if peer is not None:
        known = filter(None, map(home.trust.known, {deal.peer for deal in deals}))
        ids = {card.id for card in known if is_called(card, peer)} or {home.trust.find(peer).id}
        deals = [deal for deal in deals if deal.peer in ids]
    accounts = defaultdict[tuple[str, str, str], list[tuple[int, StatementLine]]](list)
    lowest: dict[tuple[str, str, str], float] = {}  # the ε of each listing's deals so far
    for deal in deals:
        seller, learner = (own, deal.peer) if deal.role == "seller" else (deal.peer, own)
        offer = deal.contract.offer
        listing = seller, learner, offer.listing
        lowest[listing] = min(lowest.get(listing, offer.epsilon), offer.epsilon)
        accounts[seller, learner, offer.currency] += _timed_lines(deal, lowest[listing])
    found: list[Statement] = []
    for account, timed in accounts.items():
        timed.sort(key=lambda each: (each[1].date, each[1].entry, each[0], each[1].deal))
        found += _monthly(home, *account, [line for _, line in timed], month)
    return sorted(found, key=lambda each: (each.month, each.seller, each.learner, each.currency))


def _timed_lines(deal: Deal, lowest: float) -> Iterator[tuple[int, StatementLine]]:
    if deal.charged_at is None:
        return
    offer, amount = deal.contract.offer, deal.settlement.amount
    price = price_for(deal.contract, deal.settlement.ticks)
    rows, raised = _charged_rows(deal, lowest)
    charge = StatementLine(
        date=_day(deal.charged_at),
        entry="charge",
        deal=deal.id,
        listing=offer.listing,
        rows=rows,
        raised_rows=raised,
        epsilon=offer.epsilon,
        price=money.to_major(price),
        bonus=money.to_major(amount - price),
        amount=money.to_major(amount),
        due=_due_day(deal),
    )
    yield deal.charged_at, charge
    for payment in deal.payments:
        line = StatementLine(
            date=_day(payment.received_at),
            entry="payment",
            deal=deal.id,
            listing=offer.listing,
            amount=money.to_major(-payment.amount),
            reference=payment.reference,
        )
        yield payment.received_at, line


def _charged_rows(deal: Deal, lowest: float) -> tuple[int, int | None]:
    """How many records the price was for, and how many of those were held at a lower ε.

    A contract's own count includes the held records that lie between the new ones.
    """
    offer, held = deal.contract.offer, deal.held
    if deal.is_live:
        return deal.settlement.ticks, 0
    if len(held) == len(scopes.HELD_AT) and sum(held) == offer.rows:
        raised = sum(held[1 : scopes.level(offer.epsilon)])
        return held[0] + raised, raised
    # An earlier release's seller gave no count. With nothing to raise, the rise in ε tells it.
    if deal.opening.new is not None and lowest == offer.epsilon:
        return round(deal.opening.new / offer.epsilon), 0
    return offer.rows, None


def _monthly(
    home: Home,
    seller: str,
    learner: str,
    currency: str,
    lines: list[StatementLine],
    only: str | None,
) -> Iterator[Statement]:
    balance = 0
    for month in sorted({line.date[:7] for line in lines} | ({only} if only else set())):
        own = [line for line in lines if line.date.startswith(month)]
        charged, paid = _total(own, "charge"), -_total(own, "payment")
        opening, balance = balance, balance + charged - paid
        if only in (None, month) and (own or balance):
            yield Statement(
                month=month,
                seller=home.name_of(seller),
                seller_id=seller,
                learner=home.name_of(learner),
                learner_id=learner,
                currency=currency,
                opening=money.to_major(opening),
                charged=money.to_major(charged),
                paid=money.to_major(paid),
                closing=money.to_major(balance),
                lines=own,
            )


def _total(lines: list[StatementLine], entry: str) -> int:
    return sum(money.nearest_minor(line.amount) for line in lines if line.entry == entry)


def _due_day(deal: Deal) -> str | None:
    return None if deal.due_at is None else _day(deal.due_at)


def _day(micros: int) -> str:
    return clock.iso(micros)[:10]
