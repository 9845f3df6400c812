"""The states of a deal, which both parties obey."""

from enum import StrEnum

from peer.protocol import envelope
from peer.v1 import envelope_pb2
from peer.v1 import market_pb2 as pb


class State(StrEnum):
    PROPOSED = "proposed"  # the learner has signed the contract, and the seller has not
    AGREED = "agreed"
    DELIVERED = "delivered"
    SETTLED = "settled"
    DISPUTED = "disputed"
    LAPSED = "lapsed"


NEXT_STATES: dict[State, tuple[State, ...]] = {
    State.PROPOSED: (State.AGREED, State.LAPSED),
    State.AGREED: (State.DELIVERED, State.LAPSED),
    # It lapses from here only if the seller withholds the rest of the delivery.
    State.DELIVERED: (State.SETTLED, State.DISPUTED, State.LAPSED),
    State.SETTLED: (),
    State.DISPUTED: (),
    State.LAPSED: (),
}


STATE_OF_OUTCOME = {
    pb.OUTCOME_SETTLED: State.SETTLED,
    pb.OUTCOME_DISPUTED: State.DISPUTED,
    pb.OUTCOME_LAPSED: State.LAPSED,
}


def deal_id(contract: envelope_pb2.Signed) -> str:
    return envelope.digest(contract.body).hex()


def contract_in_force(evidence: pb.Receipt) -> pb.Contract:
    """As signed, except that a commission has the commitment that came with its acceptance."""
    contract = pb.Contract.FromString(evidence.contract.body)
    if contract.HasField("commission") and evidence.HasField("acceptance"):
        accepted = pb.Acceptance.FromString(evidence.acceptance.body)
        contract.commitment.body = accepted.commitment.SerializeToString()
    return contract


def price_for(contract: pb.Contract, ticks: int) -> int:
    """The least that a delivery earns: the price, or in a live deal its part, down to the floor."""
    offer = contract.offer
    if not offer.HasField("live"):
        return offer.price
    return max(-(-offer.price * ticks // max(offer.rows, 1)), contract.floor if ticks else 0)
