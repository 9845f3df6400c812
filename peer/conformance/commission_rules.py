"""Rules on a listing that takes commissions. No score is fitted, since that would spend privacy."""

import os

from peer import ladder
from peer.base import limits, money
from peer.conformance.deal_rules import agree
from peer.conformance.probe import refused, require
from peer.conformance.trial import SkipError, Trial, step
from peer.game.offers import Offer
from peer.home.deals import Deal
from peer.kinds.keyed.wire import COMMISSION
from peer.protocol import offers
from peer.protocol.commitments import label_digest
from peer.protocol.scopes import Scope, Spans
from peer.protocol.states import State
from peer.v1 import envelope_pb2 as wire
from peer.v1 import keyed_pb2
from peer.v1 import market_pb2 as pb


def offered(trial: Trial) -> list[pb.Listing]:
    listings = trial.catalog.body.listings
    return [x for x in listings if x.commission and trial.wishes.listing in (None, x.name)]


@step
def commission_listing(trial: Trial) -> pb.Listing:
    """A listing that takes commissions has their coding, needs approval, and has no preview."""
    listing = offered(trial)[0]
    require(listing.keyed_listing.coding == COMMISSION, "an older learner would misread its coding")
    require(listing.needs_approval and listing.scopes, "it lacks `needs_approval` or `scopes`")
    require(not listing.preview_epsilon, "it has a preview")
    return listing


@step
def _standing(trial: Trial) -> pb.Contract:
    listing = trial.for_sale(commission_listing(trial))
    scope = Scope(listing.rows, Spans((0, listing.rows)))
    whole = offers.subject(listing, listing.rows, scope=scope)
    terms = offers.to_wire(Offer(ladder.LADDER[0], trial.wishes.price, 1), 1, whole)
    if not (contract := trial.post(terms)):
        raise SkipError(f"it declines {money.to_major(trial.wishes.price):.2f}; raise --price")
    return contract


def _signed(trial: Trial, **clauses: object) -> Deal:
    standing = _standing(trial)
    return trial.sign(standing.offer_id, standing.offer, commission_listing(trial), **clauses)


def commission_only(trial: Trial) -> None:
    """It refuses a commitment and an ordinary contract, and a commission that is not firm."""
    request = pb.CommitmentRequest(offer_id=_standing(trial).offer_id)
    with refused(wire.REASON_NOT_ALLOWED, "a request for a commitment"):
        trial.probe.call("Commit", request, pb.Commitment)
    with refused(wire.REASON_NOT_ALLOWED, "an ordinary contract"):
        agree(trial, _signed(trial))
    with refused(wire.REASON_MALFORMED, "a commission that is not firm"):
        agree(trial, _signed(trial, commission={"labels_digest": bytes(32)}))


def commission_waits(trial: Trial) -> None:
    """A commission waits for approval, takes only its own labels, and can lapse until then."""
    table = keyed_pb2.LabelTable(
        salt=os.urandom(limits.SALT_BYTES), codes=bytes(limits.LABEL_SLOTS)
    )
    deal = _signed(trial, firm=True, commission={"labels_digest": label_digest(table)})
    with refused(wire.REASON_AWAITING_APPROVAL, "a new commission"):
        agree(trial, deal)
    other = keyed_pb2.LabelTable(salt=bytes(limits.SALT_BYTES), codes=table.codes)
    with refused(wire.REASON_MALFORMED, "labels with another digest"):
        trial.probe.call("SendLabels", pb.Labels(deal=deal.id, table=other), pb.LabelsReceived)
    for _ in range(2):
        trial.probe.call("SendLabels", pb.Labels(deal=deal.id, table=table), pb.LabelsReceived)
    with refused(wire.REASON_WRONG_STATE, "a delivery before approval"):
        trial.probe.fetch(deal.id, 0)
    require(trial.dealer.lapse(deal).state is State.LAPSED, "it cannot lapse before approval")


RULES = (commission_listing, commission_only, commission_waits)
