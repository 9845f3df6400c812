"""A peer's deals, receipts and monthly statements, as a person or a spreadsheet reads them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from peer.base import clock, money, progress
from peer.base.errors import InputError
from peer.home import payments
from peer.home.deals import Deal
from peer.home.events import Role
from peer.home.home import Home
from peer.home.trust import is_called
from peer.protocol import receipts, scopes
from peer.protocol.records import signed_at
from peer.protocol.states import State, price_for
from peer.v1 import envelope_pb2
from peer.v1 import market_pb2 as pb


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
        paid = payments.by_deal(home.ledger)
        return [_record(home, deal, paid.get(deal.id, ())) for deal in home.deals.all()]


def record(home: Home, deal: Deal) -> DealRecord:
    return _record(home, deal, payments.by_deal(home.ledger, subject=deal.id).get(deal.id, ()))


def _record(home: Home, deal: Deal, signed: Sequence[envelope_pb2.Signed]) -> DealRecord:
    offer, paid, due = deal.contract.offer, payments.opened(signed), payments.due_at(deal)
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
        due=None if due is None else clock.iso(due)[:10],
        paid=money.to_major(sum(payment.amount for payment in paid)),
        reference=paid[-1].reference if paid else "",
    )


def receipt(home: Home, deal_id: str | None) -> str:
    deal = home.deals.find(deal_id)
    is_final = deal.evidence.HasField("countersignature") or receipts.is_firm_dispute(
        deal.contract, deal.settlement
    )
    if not (deal.evidence.HasField("acceptance") and is_final):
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


@dataclass(frozen=True)
class StatementLine:
    """A charge, or a payment of one. Money is in major units."""

    date: str
    entry: str  # "charge" or "payment"
    deal: str
    listing: str
    rows: int | None  # that were charged for: new, or raised from a lower ε
    raised_rows: int | None  # those that were raised; None if the deal does not say
    epsilon: float | None
    price: float | None
    bonus: float | None
    amount: float  # what it adds to the learner's debt
    due: str | None
    reference: str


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


_Dated = tuple[int, int, StatementLine]  # its time, and its amount in minor units


def statements(home: Home, peer: str | None = None, month: str | None = None) -> list[Statement]:
    """For each month with an entry, or for one month if it has an entry or a balance."""
    if month is not None and not re.fullmatch(r"\d{4}-(0[1-9]|1[0-2])", month):
        raise InputError(f"{month} is not a month; write one such as 2031-05")
    home.ledger.verify(attachments=False)
    deals, paid = home.deals.all(), payments.by_deal(home.ledger)
    if peer is not None:
        known = filter(None, map(home.trust.known, {deal.peer for deal in deals}))
        ids = {card.id for card in known if is_called(card, peer)} or {home.trust.find(peer).id}
        deals = [deal for deal in deals if deal.peer in ids]
    accounts: dict[tuple[str, str, str], list[_Dated]] = {}
    lowest: dict[tuple[str, str, str], float] = {}  # the ε of each listing's deals so far
    for deal in deals:
        own = home.identity.id
        seller, learner = (own, deal.peer) if deal.role == "seller" else (deal.peer, own)
        key = seller, learner, deal.contract.offer.currency
        offer = deal.contract.offer
        listing = seller, learner, offer.listing
        lowest[listing] = min(lowest.get(listing, offer.epsilon), offer.epsilon)
        lines = _lines(deal, paid.get(deal.id, []), lowest[listing])
        accounts.setdefault(key, []).extend(lines)
    found = [
        statement
        for key, lines in accounts.items()
        for statement in _monthly(home, *key, sorted(lines, key=_order), month)
    ]
    return sorted(found, key=lambda each: (each.month, each.seller, each.learner, each.currency))


def _order(dated: _Dated) -> tuple[str, str, int, str]:
    return dated[2].date, dated[2].entry, dated[0], dated[2].deal


def _lines(deal: Deal, paid: list[envelope_pb2.Signed], lowest: float) -> list[_Dated]:
    charged, due = payments.charged_at(deal), payments.due_at(deal)
    if charged is None:
        return []
    offer, amount, ticks = deal.contract.offer, deal.settlement.amount, deal.settlement.ticks
    price, (rows, raised) = price_for(deal.contract, ticks), _charged_rows(deal, lowest)
    charge = StatementLine(
        date=_day(charged),
        entry="charge",
        deal=deal.id,
        listing=offer.listing,
        rows=rows,
        raised_rows=raised,
        epsilon=offer.epsilon,
        price=money.to_major(price),
        bonus=money.to_major(amount - price),
        amount=money.to_major(amount),
        due=None if due is None else _day(due),
        reference="",
    )
    lines = [(charged, amount, charge)]
    for payment in payments.opened(paid):
        line = StatementLine(
            date=_day(payment.received_at),
            entry="payment",
            deal=deal.id,
            listing=offer.listing,
            rows=None,
            raised_rows=None,
            epsilon=None,
            price=None,
            bonus=None,
            amount=money.to_major(-payment.amount),
            due=None,
            reference=payment.reference,
        )
        lines.append((payment.received_at, -payment.amount, line))
    return lines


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
    home: Home, seller: str, learner: str, currency: str, lines: list[_Dated], only: str | None
) -> list[Statement]:
    months = {month: list(own) for month, own in groupby(lines, lambda line: line[2].date[:7])}
    found, balance = [], 0
    for month in sorted({*months, *([only] if only else [])}):
        own = months.get(month, [])
        charged = sum(amount for _, amount, line in own if line.entry == "charge")
        opening, balance = balance, balance + sum(amount for _, amount, _ in own)
        if only in (None, month) and (own or balance):
            statement = Statement(
                month=month,
                seller=home.name_of(seller),
                seller_id=seller,
                learner=home.name_of(learner),
                learner_id=learner,
                currency=currency,
                opening=money.to_major(opening),
                charged=money.to_major(charged),
                paid=money.to_major(opening + charged - balance),
                closing=money.to_major(balance),
                lines=[line for _, _, line in own],
            )
            found.append(statement)
    return found


def _day(micros: int) -> str:
    return clock.iso(micros)[:10]
