"""Taking one lot from its contract to a checked delivery and its pay, or to a dispute."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from peer.base import limits
from peer.base.errors import AwaitingApprovalError, ProtocolError, UnreachableError
from peer.home.home import Home
from peer.kinds.buying import Task
from peer.learner import survey
from peer.learner.dealing import Dealer
from peer.learner.evidence import Evidence
from peer.learner.lot import Lot, at_once
from peer.protocol.refusal import RefusalError
from peer.protocol.states import State
from peer.v1 import envelope_pb2
from peer.v1 import market_pb2 as pb

_SELLER_FAULTS = (UnreachableError, RefusalError, ProtocolError)
# Refusals after which the rest of a delivery will never come.
_WITHHELD = (
    envelope_pb2.REASON_LISTING_CHANGED,
    envelope_pb2.REASON_NOT_ALLOWED,
    envelope_pb2.REASON_UNKNOWN_LISTING,
)


class LotSteps:
    def __init__(self, home: Home, task: Task[Any, Any], evidence: Evidence) -> None:
        self._home = home
        self._task = task
        self._evidence = evidence

    def propose(self, lot: Lot, contract: pb.Contract, purchase: str) -> None:
        lot.deal = self._dealer(lot).propose(contract, purchase)

    def await_approval(self, lots: Sequence[Lot]) -> None:
        """Stop before any delivery, and so before any debt, while a contract waits.

        The other contracts are sent too, since their offers would expire during the wait.
        """
        if not any(lot.listing.needs_approval for lot in lots):
            return

        def waits(lot: Lot) -> bool:
            if lot.deal:
                try:
                    lot.deal = self._dealer(lot).agree(lot.deal)
                except RefusalError as refusal:
                    return refusal.reason == envelope_pb2.REASON_AWAITING_APPROVAL
                except _SELLER_FAULTS:
                    pass  # `acquire` meets the same fault, and charges it to the lot
            return False

        waiting = [lot.name for lot, stuck in zip(lots, at_once(waits, lots), strict=True) if stuck]
        if waiting:
            raise AwaitingApprovalError(
                f"the purchase waits for approval at {', '.join(waiting)}; repeat this command "
                "later, or go on without by `peer settle --give-up`"
            )

    def acquire(self, lot: Lot) -> None:
        """Take a deal as far as a checked delivery, a dispute, or where its seller stops."""
        assert lot.deal is not None
        if lot.deal.state is State.DISPUTED:
            lot.audit, lot.note = "failed", lot.deal.settlement.complaint
            return
        if lot.deal.state is State.LAPSED or lot.audit != "passed":
            lot.lose(lot.note or "its deal lapsed")
            return
        with lot.at_fault():
            try:
                lot.deal = self._dealer(lot).agree(lot.deal)
                self.inspect(lot)
            except RefusalError as refusal:
                with suppress(*_SELLER_FAULTS):
                    lot.deal = self._dealer(lot).lapse(lot.deal)
                    if lot.deal.state is State.AGREED and refusal.reason in _WITHHELD:
                        self._dispute(lot, f"the delivery was not completed: {refusal}")
                raise
        if lot.failed:
            with self._home.ledger.transaction():
                survey.accuse(self._home, lot)
                if lot.deal.state in (State.AGREED, State.DELIVERED):
                    self._dispute(lot, lot.note)

    def inspect(self, lot: Lot) -> None:
        assert lot.deal is not None
        chunks = self._dealer(lot).fetch(lot.deal, self._evidence, lot.listing)
        if lot.deal.state is State.AGREED:
            lot.deal = self._home.deals.move(lot.deal, State.DELIVERED)
        epsilon = lot.deal.contract.offer.epsilon
        delivery, checks = self._task.inspect(lot.measurement, epsilon, chunks)
        lot.add_checks(checks)
        lot.delivery = delivery if lot.audit == "passed" else None

    def _dispute(self, lot: Lot, complaint: str) -> None:
        assert lot.deal is not None
        complaint = complaint[: limits.MAX_TEXT_CHARS]
        with self._home.ledger.transaction():
            lot.deal = self._dealer(lot).owe(
                self._home.deals.move(lot.deal, State.DELIVERED),
                pb.Settlement(outcome=pb.OUTCOME_DISPUTED, complaint=complaint),
            )

    def owe(self, lot: Lot, amount: int) -> None:
        assert lot.deal is not None
        settlement = pb.Settlement(outcome=pb.OUTCOME_SETTLED, amount=amount, shapley=lot.shapley)
        lot.deal = self._dealer(lot).owe(lot.deal, settlement)

    def close(self, lot: Lot) -> None:
        """A seller that cannot be reached now is asked again by the next `buy` or `settle`."""
        if lot.deal and lot.deal.evidence.HasField("settlement") and not lot.deal.is_closed:
            with suppress(*_SELLER_FAULTS):
                lot.deal = self._dealer(lot).close(lot.deal)

    def _dealer(self, lot: Lot) -> Dealer:
        return Dealer(self._home.deals, lot.link)
