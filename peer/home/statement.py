"""A peer's deals, as a person or a spreadsheet reads them."""

from collections.abc import Sequence
from dataclasses import dataclass

from peer.base import clock, money, progress
from peer.base.errors import InputError
from peer.home import payments
from peer.home.deals import Deal
from peer.home.events import Role
from peer.home.home import Home
from peer.protocol import receipts
from peer.protocol.records import signed_at
from peer.protocol.states import State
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
