"""Money that has come for settled deals, as their sellers have signed it. None moves here."""

import math
import os
from collections.abc import Sequence
from datetime import UTC, date, datetime, time
from functools import lru_cache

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

_DAY = 86_400 * limits.MICROS_PER_SECOND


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
    return [pb.Payment.FromString(signed.body) for signed in payments]


def charged_at(deal: Deal) -> int | None:
    """When a deal became a debt to invoice: a time that the learner signed and the seller took."""
    is_charged = deal.state is State.SETTLED and deal.is_closed
    return records.signed_at(deal.evidence.settlement) if is_charged else None


def due_at(deal: Deal) -> int | None:
    """None where the contract names no term, as those of release 1 do not."""
    charged, days = charged_at(deal), min(deal.contract.offer.due_days, 366)
    return charged + days * _DAY if charged is not None and days else None


def is_past_due(deal: Deal, now: int) -> bool:
    """From the day after its due date."""
    due = due_at(deal)
    return due is not None and due // _DAY < now // _DAY


def arrears(home: Home, learner: str, now: int) -> list[tuple[Deal, int]]:
    """A learner's deals that are past due, with what is left of each.

    There are none for a seller that has never signed a payment: its accounts are kept elsewhere.
    """
    if not home.ledger.latest(Paid.name):
        return []
    unpaid = _unpaid(home, learner, home.ledger.latest(Paid.name, Countersigned.name))
    return [(deal, left) for deal, left in unpaid if is_past_due(deal, now)]


@lru_cache(maxsize=64)  # each round of a negotiation asks the same
def _unpaid(home: Home, learner: str, _as_of: int) -> list[tuple[Deal, int]]:
    paid, own = by_deal(home.ledger), home.identity.id
    if all(
        envelope_pb2.Header.FromString(first.header).sender != own for first, *_ in paid.values()
    ):
        return []
    left = (
        (deal, deal.settlement.amount - sum(each.amount for each in opened(paid.get(deal.id, ()))))
        for deal in home.deals.all("seller", learner)
    )
    return [(deal, amount) for deal, amount in left if amount > 0]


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
    when = clock.from_datetime(datetime.combine(day, time(), UTC)) if day else clock.now()
    if when > clock.now() + _DAY:
        raise InputError(f"{day} is still to come; record a payment once it has arrived")
    with home.ledger.transaction():
        deals = list({deal.id: deal for deal in map(home.deals.find, deal_ids)}.values())
        for deal in deals:
            payment = pb.Payment(deal=deal.id, reference=reference.strip(), received_at=when)
            _sign(home, deal, payment, None if amount is None else money.to_minor(amount))
    return deals


def _sign(home: Home, deal: Deal, payment: pb.Payment, amount: int | None) -> None:
    name = f"deal {deal.id[:12]}"
    if deal.role != "seller":
        raise InputError(f"only the seller of {name} can say that it was paid; ask it to")
    if charged_at(deal) is None:
        raise InputError(f"{name} is {deal.state}, and only a settled deal can be paid")
    earlier = opened(by_deal(home.ledger, subject=deal.id).get(deal.id, ()))
    paid, owed = sum(each.amount for each in earlier), deal.settlement.amount
    payment.amount = owed - paid if amount is None else amount
    if earlier and (earlier[-1].reference, earlier[-1].amount) == (
        payment.reference,
        payment.amount or earlier[-1].amount,
    ):
        return  # the same command again
    if amount is None and paid == owed:
        raise InputError(f"nothing is left to pay of {name}")
    if not 0 <= paid + payment.amount <= owed:
        raise InputError(
            f"{name} is for {money.to_major(owed):,.2f}, of which {money.to_major(paid):,.2f} is "
            "paid; give an amount that keeps the payments within that"
        )
    if len(earlier) >= records.MAX_PAYMENTS:
        raise InputError(f"{name} has {records.MAX_PAYMENTS} payments, which is the most")
    payment.nonce = os.urandom(limits.MAX_NONCE_BYTES)
    try:
        records.check_payment(payment)
    except ProtocolError as error:
        raise InputError(str(error)) from None
    signed = envelope.sign(
        home.identity, deal.peer, payment, envelope.new_request_id(), clock.now()
    )
    add(home.ledger, deal, [signed])
