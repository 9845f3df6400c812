"""Rules on a listing that takes commissions. No score is fitted, since that would spend privacy."""

import os

from peer.base import limits
from peer.conformance.probe import changed, refused, require
from peer.conformance.trial import Trial, step
from peer.home.deals import Deal
from peer.kinds.keyed.wire import COMMISSION
from peer.protocol.commitments import label_digest
from peer.protocol.scopes import Scope, Spans
from peer.protocol.states import State
from peer.v1 import envelope_pb2 as wire
from peer.v1 import keyed_pb2
from peer.v1 import market_pb2 as pb


@step
def commission_listing(trial: Trial) -> pb.Listing:
    """A listing that takes commissions has their coding, needs approval, and has no preview."""
    listing = trial.on_commission or pb.Listing()
    require(listing.keyed_listing.coding == COMMISSION, "an older learner would misread its coding")
    require(listing.needs_approval and listing.scopes, "it lacks `needs_approval` or `scopes`")
    require(not listing.preview_epsilon, "it has a preview")
    return listing


@step
def _standing(trial: Trial) -> pb.Contract:
    listing = commission_listing(trial)
    scope = Scope(listing.rows, Spans((0, listing.rows)))
    return trial.accepted(trial.terms(listing, scope=scope.to_wire()))


def _signed(trial: Trial, **clauses: object) -> Deal:
    return trial.sign(_standing(trial), commission_listing(trial), **clauses)


def commission_only(trial: Trial) -> None:
    """It refuses a commitment and an ordinary contract, and a commission that is not firm."""
    offer_id = _standing(trial).offer_id
    with refused(wire.REASON_NOT_ALLOWED, "a request for a commitment"):
        trial.commit(offer_id)
    with refused(wire.REASON_NOT_ALLOWED, "an ordinary contract"):
        trial.agree(_signed(trial))
    with refused(wire.REASON_MALFORMED, "a commission that is not firm"):
        trial.agree(_signed(trial, commission={"labels_digest": bytes(32)}))


def commission_waits(trial: Trial) -> None:
    """A commission waits for approval, takes only its own labels, and can lapse until then."""
    table = keyed_pb2.LabelTable(
        salt=os.urandom(limits.SALT_BYTES), codes=bytes(limits.LABEL_SLOTS)
    )
    deal = _signed(trial, firm=True, commission={"labels_digest": label_digest(table)})
    with refused(wire.REASON_AWAITING_APPROVAL, "a new commission"):
        trial.agree(deal)
    other = changed(table, salt=bytes(limits.SALT_BYTES))
    with refused(wire.REASON_MALFORMED, "labels with another digest"):
        trial.probe.call("SendLabels", pb.Labels(deal=deal.id, table=other), pb.LabelsReceived)
    for _ in range(2):
        trial.probe.call("SendLabels", pb.Labels(deal=deal.id, table=table), pb.LabelsReceived)
    with refused(wire.REASON_WRONG_STATE, "a delivery before approval"):
        trial.probe.fetch(deal.id, 0)
    require(trial.dealer.lapse(deal).state is State.LAPSED, "it cannot lapse before approval")
