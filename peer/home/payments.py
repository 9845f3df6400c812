"""Money that has come for settled deals, as their sellers have signed it. None moves here.

A payment is known by its deal and its reference, so entering it again books nothing.
"""

import logging
import math
from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache
from itertools import accumulate

from peer.base import clock, limits, money
from peer.base.errors import InputError, ProtocolError
from peer.home.deals import Deal
from peer.home.events import Countersigned, Event
from peer.home.home import Home
from peer.home.ledger import Ledger
from peer.protocol import envelope, records
from peer.protocol.states import State
from peer.v1 import accounts_pb2 as pb
from peer.v1 import envelope_pb2

log = logging.getLogger("peer")


class Paid(Event):
    """Its evidence is a signed Payment."""

    name = "paid"


def by_deal(
    ledger: Ledger, *, peer: str | None = None, subject: str | None = None
) -> dict[str, list[envelope_pb2.Signed]]:
    found: dict[str, list[envelope_pb2.Signed]] = {}
    for entry in ledger.entries(Paid.name, peer=peer, subject=subject):
        found.setdefault(entry.subject, []).append(envelope_pb2.Signed.FromString(entry.evidence))
    return found


def opened(payments: Sequence[envelope_pb2.Signed]) -> list[pb.Payment]:
    """Those of one deal's payments that count, in the order in which they were signed.

    A restored seller may sign again one that it has lost. Release 2 let a reference come twice, and
    told such payments apart by a nonce.
    """
    counted: list[pb.Payment] = []
    for signed in sorted(payments, key=lambda each: (records.signed_at(each), each.body)):
        payment = pb.Payment.FromString(signed.body)
        if payment.nonce or all(each.reference != payment.reference for each in counted):
            counted.append(payment)
    return counted


def charged_at(deal: Deal) -> int | None:
    """When a deal became a debt to invoice: a time that the learner signed and the seller took."""
    is_charged = deal.state is State.SETTLED and deal.is_closed
    return records.signed_at(deal.evidence.settlement) if is_charged else None


def due_at(deal: Deal) -> int | None:
    """None where the contract names no term, as those of release 1 do not."""
    charged, days = charged_at(deal), min(deal.contract.offer.due_days, 366)
    return charged + days * limits.MICROS_PER_DAY if charged is not None and days else None


def is_past_due(deal: Deal, now: int) -> bool:
    """From the day after its due date."""
    due = due_at(deal)
    return due is not None and due // limits.MICROS_PER_DAY < now // limits.MICROS_PER_DAY


def unpaid(ledger: Ledger, deals: Iterable[Deal]) -> list[tuple[Deal, int]]:
    """Those of these deals that are not paid in full, with what is left of each."""
    paid = by_deal(ledger)
    left = (
        (deal, deal.settlement.amount - sum(each.amount for each in opened(paid.get(deal.id, ()))))
        for deal in deals
    )
    return [(deal, amount) for deal, amount in left if amount > 0]


def arrears(home: Home, learner: str, now: int) -> list[tuple[Deal, int]]:
    """A learner's deals that are past due, with what is left of each.

    There are none for a seller that has never signed a payment: its accounts are kept elsewhere.
    """
    if not home.ledger.latest(Paid.name):
        return []
    owed = _unpaid(home, learner, home.ledger.latest(Paid.name, Countersigned.name))
    return [(deal, left) for deal, left in owed if is_past_due(deal, now)]


@lru_cache(maxsize=64)  # each round of a negotiation asks the same
def _unpaid(home: Home, learner: str, _as_of: int) -> list[tuple[Deal, int]]:
    paid, own = by_deal(home.ledger), home.identity.id
    if all(
        envelope_pb2.Header.FromString(first.header).sender != own for first, *_ in paid.values()
    ):
        return []
    return unpaid(home.ledger, home.deals.all("seller", learner))


def add(ledger: Ledger, deal: Deal, payments: Sequence[envelope_pb2.Signed]) -> bool:
    """Keep those of these verified payments that are new. Say if any was."""
    with ledger.transaction():
        had = {signed.body for signed in by_deal(ledger, subject=deal.id).get(deal.id, ())}
        new = {signed.body: signed for signed in payments if signed.body not in had}
        kept = list(new.values())[: max(records.MAX_PAYMENTS - len(had), 0)]
        for signed in kept:
            Paid().record(ledger, deal.peer, deal.id, signed.SerializeToString())
    return bool(kept)


def record(
    home: Home,
    deal_ids: Sequence[str],
    reference: str,
    amount: float | None = None,
    day: date | None = None,
) -> list[Deal]:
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
    with home.ledger.transaction():
        deals = list({deal.id: deal for deal in map(home.deals.find, deal_ids)}.values())
        for deal in deals:
            _check_payable(deal, day)
            payment = pb.Payment(deal=deal.id, reference=reference.strip(), received_at=midnight)
            _book(home, deal, payment, part)
    return deals


def _check_payable(deal: Deal, day: date | None) -> None:
    name = f"deal {deal.id[:12]}"
    if deal.role != "seller":
        raise InputError(f"only the seller of {name} can say that it was paid; ask it to")
    if charged_at(deal) is None:
        raise InputError(f"{name} is {deal.state}, and only a settled deal can be paid")
    began = clock.to_datetime(records.signed_at(deal.evidence.contract)).date()
    if day and day < began:
        raise InputError(f"{day} is before {name}, which was signed on {began} UTC; check the date")


def _book(home: Home, deal: Deal, payment: pb.Payment, amount: int | None) -> None:
    name, owed = f"deal {deal.id[:12]}", deal.settlement.amount
    stored = by_deal(home.ledger, subject=deal.id).get(deal.id, [])
    earlier = opened(stored)
    paid = sum(each.amount for each in earlier)
    if _is_booked(deal, earlier, payment.reference, amount):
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
    if len(stored) >= records.MAX_PAYMENTS:
        raise InputError(f"{name} has {records.MAX_PAYMENTS} payments, which is the most")
    try:
        records.check_payment(payment)
    except ProtocolError as error:
        raise InputError(str(error)) from None
    signed = envelope.sign(
        home.identity, deal.peer, payment, envelope.new_request_id(), clock.now()
    )
    add(home.ledger, deal, [signed])


def _is_booked(deal: Deal, earlier: list[pb.Payment], reference: str, amount: int | None) -> bool:
    """Whether this payment is among the earlier. Another amount under its reference is refused."""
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
