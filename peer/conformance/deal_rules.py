"""Rules on listings, measurements, offers and deals, in the order of a deal's life."""

import math
from typing import Any

from peer.base import limits
from peer.conformance import arms
from peer.conformance.probe import refused, require
from peer.conformance.trial import SkipError, Trial, step
from peer.home.deals import Deal
from peer.learner.survey import checked_listings
from peer.protocol import envelope, receipts
from peer.protocol.refusal import RefusalError
from peer.protocol.states import State
from peer.v1 import envelope_pb2 as wire
from peer.v1 import market_pb2 as pb

_NO_DEAL = "0" * 64


@step
def catalog(trial: Trial) -> None:
    """Every listing's fields are in range."""
    for listing in checked_listings(trial.catalog.body):
        require(listing.longest_period >= 0, "a listing's longest_period is negative")
        require(0 <= listing.min_bonus <= 1, "a listing's min_bonus is not from 0 to 1")
        if arm := arms.of(listing):
            arm(listing)


def previews(trial: Trial) -> None:
    """A listing with no preview is shown only to a caller that asks for samples."""
    shown = trial.probe.call("Describe", pb.CatalogRequest(), pb.Catalog).reply.body.listings
    require(all(each.preview_epsilon for each in shown), "it shows one to any caller")


def unknown_listing(trial: Trial) -> None:
    """A name that is not listed is UNKNOWN_LISTING."""
    with refused(wire.REASON_UNKNOWN_LISTING, "a query for no listing"):
        trial.ask(pb.Query(listing="conformance-no-such-listing", columns={}))


def bad_queries(trial: Trial) -> None:
    """A query that does not fit the listing is refused."""
    catalog(trial)
    for reason, what, query in trial.arm.bad_queries():
        with refused(reason, what):
            trial.ask(query)


@step
def measurement(trial: Trial) -> Any:
    """A measurement has its shape, and a preview keeps to its runs."""
    catalog(trial)
    return trial.arm.measure(trial.ask)


def one_draw(trial: Trial) -> None:
    """Measuring again reads the same draw."""
    shown = measurement(trial)
    require(
        trial.arm.measures_alike(trial.ask, shown),
        "two measurements differ, so each one spends privacy",
    )


def _settle(trial: Trial, deal: str, outcome: pb.Outcome, amount: int = 0) -> None:
    settlement = pb.Settlement(deal=deal, outcome=outcome, amount=amount)
    trial.probe.call("Settle", settlement, pb.Countersignature)


def agree(trial: Trial, deal: Deal) -> str:
    return trial.probe.call("Agree", deal.contract, pb.Acceptance).reply.body.deal


@step
def first_offer(trial: Trial) -> pb.Contract:
    catalog(trial)
    return trial.standing_offer()


def offer_ranges(trial: Trial) -> None:
    """An offer with a field out of range is MALFORMED."""
    catalog(trial)
    rows = trial.listing.rows
    cases = [
        ("epsilon", 2.0),
        ("price", -1),
        ("bonus_rate", math.nan),
        ("max_sellers", 0),
        ("expected_sellers", 2),
        ("rows", 0),
        ("rows", rows + limits.MAX_SERIES_ROWS),  # a listing may grow meanwhile
    ]
    if not trial.arm.prefixes:
        cases.append(("rows", rows - 1))
    for field, value in cases:
        with refused(wire.REASON_MALFORMED, f"an offer with {field} = {value}"):
            trial.post(trial.terms(**{field: value}))


def listing_changed(trial: Trial) -> None:
    """An offer on other terms or another edition is LISTING_CHANGED."""
    for field, value in (("terms_digest", bytes(32)), ("edition", trial.listing.edition ^ 1)):
        with refused(wire.REASON_LISTING_CHANGED, f"an offer with another {field}"):
            trial.post(trial.terms(**{field: value}))


def offer_retry(trial: Trial) -> None:
    """A retried offer gets the same answer."""
    first = first_offer(trial)
    answer = trial.probe.send(
        "Offer", trial.probe.sign(first.offer, first.offer_id), pb.OfferAnswer
    )
    require(answer.body.accepted, "an offer was accepted, and its retry declined")


def standing_offer(trial: Trial) -> None:
    """A contract on anything but an accepted offer is NO_STANDING_OFFER."""
    first = first_offer(trial)
    free = trial.terms(rows=first.offer.rows, price=0, max_sellers=2)
    for what, offer_id in (("no", envelope.new_request_id()), ("a changed", first.offer_id)):
        with refused(wire.REASON_NO_STANDING_OFFER, f"a contract on {what} offer"):
            agree(trial, trial.sign(offer_id, free))


def unknown_deal(trial: Trial) -> None:
    """An id that is no deal is UNKNOWN_DEAL."""
    with refused(wire.REASON_UNKNOWN_DEAL, "a delivery of no deal"):
        trial.probe.fetch(_NO_DEAL)
    with refused(wire.REASON_UNKNOWN_DEAL, "a settlement of no deal"):
        _settle(trial, _NO_DEAL, pb.OUTCOME_LAPSED)


@step
def agreement(trial: Trial) -> Deal:
    """A contract on an accepted offer is accepted, and again when repeated."""
    first = first_offer(trial)
    deal, listing = trial.sign(first.offer_id, first.offer), trial.listing
    try:
        deal = trial.dealer.agree(deal)
    except RefusalError as refusal:
        if listing.needs_approval and refusal.reason == wire.REASON_AWAITING_APPROVAL:
            return deal
        is_whole = listing.require_firm and not trial.arm.prefixes
        if is_whole and refusal.reason == wire.REASON_NOT_ALLOWED:
            raise SkipError("its preview's ε is more than a sample of these rows") from None
        raise
    require(not listing.needs_approval, "a contract that needs approval was accepted at once")
    require(agree(trial, deal) == deal.id, "the repeated contract got another deal's acceptance")
    return deal


def one_contract(trial: Trial) -> None:
    """An offer stands for one contract."""
    used = agreement(trial).contract
    with refused(wire.REASON_NO_STANDING_OFFER, "a second contract on one offer"):
        agree(trial, trial.sign(used.offer_id, used.offer))


def lapse(trial: Trial) -> None:
    """A deal that was not fetched can lapse, and then stays lapsed."""
    deal = trial.dealer.lapse(agreement(trial))
    require(deal.evidence.HasField("countersignature"), "the lapse was not countersigned")
    with refused(wire.REASON_WRONG_STATE, "a delivery of a lapsed deal"):
        trial.probe.fetch(deal.id)
    with refused(wire.REASON_WRONG_STATE, "a lapsed deal's contract"):
        agree(trial, deal)


@step
def _paid_deal(trial: Trial) -> Deal:
    terms = agreement(trial).contract.offer
    if trial.listing.needs_approval:
        raise SkipError("each contract waits for the seller's operator")
    contract = trial.post(terms)
    if contract is None:
        raise SkipError("it declined a second offer; raise --price")
    return trial.dealer.agree(trial.sign(contract.offer_id, terms))


def first_chunk(trial: Trial) -> None:
    """A first_chunk past the end is MALFORMED."""
    with refused(wire.REASON_MALFORMED, "a first_chunk past the end"):
        trial.fetch(_paid_deal(trial), limits.MAX_CHUNKS)


def early_settlement(trial: Trial) -> None:
    """Settling before a delivery is WRONG_STATE."""
    deal = _paid_deal(trial)
    with refused(wire.REASON_WRONG_STATE, "a settlement before the delivery"):
        _settle(trial, deal.id, pb.OUTCOME_SETTLED, trial.wishes.price)


@step
def chunks(trial: Trial) -> list[pb.Chunk]:
    """Chunks come in order, within 1 MiB, and the last says so."""
    return receive(trial, _paid_deal(trial))


def receive(trial: Trial, deal: Deal) -> list[pb.Chunk]:
    came = trial.fetch(deal)
    require(came, "no chunk came")
    trial.home.deals.move(deal, State.DELIVERED)
    for index, chunk in enumerate(came):
        due = (deal.id, index, index == len(came) - 1)
        require((chunk.deal, chunk.index, chunk.last) == due, f"chunk {index} is wrongly marked")
        require(chunk.ByteSize() <= limits.MAX_CHUNK_BYTES, f"chunk {index} is over 1 MiB")
    return came


@step
def delivery(trial: Trial) -> list[pb.Chunk]:
    """A delivery holds what the contract and the listing say."""
    came, shown = chunks(trial), measurement(trial)
    trial.arm.check_complete(came, _paid_deal(trial).contract.offer.rows, shown)
    return came


def same_draw(trial: Trial) -> None:
    """A delivery is the draw that was measured."""
    came = delivery(trial)
    compared = trial.arm.compare(came, measurement(trial))
    trial.keep(came)
    if not compared:
        raise SkipError("the price bought no previewed row; raise --price")


def fetch_again(trial: Trial) -> None:
    """Fetching again, or from a later chunk, gives the same chunks."""
    first = chunks(trial)
    for start in sorted({0, len(first) - 1}):
        again = trial.fetch(_paid_deal(trial), start)
        require(again == first[start:], f"a fetch from chunk {start} gave other chunks")


def late_lapse(trial: Trial) -> None:
    """Lapsing a delivered deal is WRONG_STATE."""
    deal = chunks(trial)[0].deal
    with refused(wire.REASON_WRONG_STATE, "a lapse after the delivery"):
        _settle(trial, deal, pb.OUTCOME_LAPSED)


def underpaid(trial: Trial) -> None:
    """An amount below the price is UNDERPAID."""
    deal = chunks(trial)[0].deal
    if not trial.wishes.price:
        raise SkipError("no amount is below a price of 0")
    with refused(wire.REASON_UNDERPAID, "a settlement one hundredth short"):
        _settle(trial, deal, pb.OUTCOME_SETTLED, trial.wishes.price - 1)


@step
def settlement(trial: Trial) -> Deal:
    """A settlement is countersigned, and again when repeated. The receipt verifies."""
    chunks(trial)
    deal = trial.pay(_paid_deal(trial))
    again = trial.probe.call("Settle", deal.settlement, pb.Countersignature).reply.body
    require(
        again.settlement_digest == envelope.digest(deal.evidence.settlement.body),
        "the repeat got another digest",
    )
    evidence = pb.Receipt(learner=trial.home.card().signed, seller=trial.probe.card.signed)
    evidence.MergeFrom(deal.evidence)
    receipts.verify(receipts.to_json(evidence))
    return deal


def one_settlement(trial: Trial) -> None:
    """Another settlement of a settled deal is WRONG_STATE."""
    other = settlement(trial).settlement
    other.shapley = 1
    with refused(wire.REASON_WRONG_STATE, "a second, different settlement"):
        trial.probe.call("Settle", other, pb.Countersignature)


LISTING_RULES = (catalog, previews, unknown_listing, bad_queries, measurement, one_draw)
DEAL_RULES = (
    offer_ranges,
    listing_changed,
    offer_retry,
    standing_offer,
    unknown_deal,
    agreement,
    one_contract,
    lapse,
    first_chunk,
    early_settlement,
    chunks,
    delivery,
    same_draw,
    fetch_again,
    late_lapse,
    underpaid,
    settlement,
    one_settlement,
)
