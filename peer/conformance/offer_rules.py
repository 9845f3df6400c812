"""Rules on listings, measurements, counts, offers and commitments. None of them makes a deal."""

import math
from typing import Any

from peer import ladder
from peer.base import limits
from peer.conformance.probe import changed, refused, require
from peer.conformance.trial import SkipError, Trial, step
from peer.protocol import commitments, envelope, offers, scopes
from peer.protocol.envelope import Verified
from peer.protocol.scopes import EVERYTHING, GREATEST_KEY, Scope, Spans
from peer.v1 import envelope_pb2 as wire
from peer.v1 import market_pb2 as pb


def catalog(trial: Trial) -> None:
    """Every listing's fields are in range."""
    trial.check_catalog()


def previews(trial: Trial) -> None:
    """A listing with no preview is shown only to a caller that asks for samples."""
    shown = trial.probe.call("Describe", pb.CatalogRequest(), pb.Catalog).reply.body.listings
    require(all(each.preview_epsilon for each in shown), "it shows one to any caller")


def unknown_listing(trial: Trial) -> None:
    """A name that is not listed is UNKNOWN_LISTING."""
    query = pb.Query(listing="conformance-no-such-listing", columns={})
    with refused(wire.REASON_UNKNOWN_LISTING, "a query for no listing"):
        trial.probe.call("Measure", query, pb.MeasurementResponse)


def bad_queries(trial: Trial) -> None:
    """A query that does not fit the listing is refused."""
    for reason, what, query in trial.arm.bad_queries():
        with refused(reason, what):
            trial.ask(query)


@step
def measurement(trial: Trial) -> Any:
    """A measurement has its shape, and a preview keeps to its runs."""
    return trial.arm.measure(trial.ask)


def one_draw(trial: Trial) -> None:
    """Measuring again reads the same draw."""
    is_alike = trial.arm.measures_alike(trial.ask, measurement(trial))
    require(is_alike, "two measurements differ, so each one spends privacy")


@step
def counts(trial: Trial) -> None:
    """A count has every record of its scope once."""
    span, rows = trial.scoped_kind().span(trial.listing), trial.listing.rows
    early = Spans.of([(span.edges[0], (sum(span.edges) + 1) // 2)])
    whole, first, second, outside = (
        trial.count(Scope(rows, spans).to_wire()).total
        for spans in (EVERYTHING, early, span - early, EVERYTHING - span)
    )
    # Only a withdrawal, which raises the edition, takes records out of a scope.
    require(
        whole == rows or (trial.listing.edition and whole < rows),
        f"it counts {whole:,} of the listing's {rows:,} records",
    )
    require(first + second == whole, f"two halves count {first + second:,}, the whole {whole:,}")
    require(not outside, f"it counts {outside:,} records outside the listing's keys")


def scope_ranges(trial: Trial) -> None:
    """A scope out of range is MALFORMED, and a count of another edition LISTING_CHANGED."""
    trial.scoped_kind()
    rows = trial.listing.rows
    cases = {
        "a scope with an odd number of edges": pb.Scope(published=rows, edges=[0]),
        "a scope with falling edges": pb.Scope(published=rows, edges=[1, 0]),
        "a scope of 257 ranges": pb.Scope(published=rows, edges=range(514)),
        "a scope with published = 0": Scope(0).to_wire(),
        "a scope of unpublished records": Scope(GREATEST_KEY).to_wire(),
    }
    for what, scope in cases.items():
        with refused(wire.REASON_MALFORMED, what):
            trial.count(scope)
    with refused(wire.REASON_LISTING_CHANGED, "a count of another edition"):
        trial.count(Scope(rows).to_wire(), edition=trial.listing.edition ^ 1)


@step
def scoped_terms(trial: Trial) -> pb.PriceOffer:
    # Those of the paid deal, with a scope.
    span = trial.scoped_kind().span(trial.listing)
    counts(trial)
    scope = Scope(trial.first_offer().offer.rows, span).to_wire()
    if not (rows := trial.count(scope).total):
        raise SkipError("the records that the price buys were withdrawn; raise --price")
    return trial.terms(scope=scope, rows=rows)


def scoped_rows(trial: Trial) -> None:
    """An offer that miscounts its scope is MALFORMED."""
    terms = scoped_terms(trial)
    for rows in (terms.rows - 1, terms.rows + 1):
        with refused(wire.REASON_MALFORMED, f"an offer of {terms.rows:,} records as {rows:,}"):
            trial.post(changed(terms, rows=rows))


def currency(trial: Trial) -> None:
    """An offer in another currency is MISMATCH, and with other due_days LISTING_CHANGED."""
    trial.scoped_kind()
    with refused(wire.REASON_MISMATCH, "an offer in another currency"):
        trial.post(trial.terms(currency="XXX" if trial.listing.currency == "XTS" else "XTS"))
    with refused(wire.REASON_LISTING_CHANGED, "an offer with other due_days"):
        trial.post(trial.terms(due_days=trial.listing.due_days % 366 + 1))


@step
def commitment(trial: Trial) -> tuple[pb.Contract, Verified[pb.Commitment]]:
    """A commitment has the offer's records in blocks, and the same ones when repeated."""
    contract = trial.accepted(scoped_terms(trial), what="an offer with a scope")
    kind = trial.scoped_kind()
    reply = trial.commit(contract.offer_id)
    listing, spans = reply.body.listing, Scope.of(contract.offer).spans
    require(reply.body.offer == contract.offer, "it commits to another offer")
    require(kind.draw_of(listing) == kind.draw_of(trial.listing), "it commits to another draw")
    inside = all(spans & Spans(each) for each in commitments.ranges(reply.body))
    require(inside, "it commits to a block outside the scope")
    again = trial.commit(contract.offer_id).body
    require(again.blocks == reply.body.blocks, "the repeat has other blocks")
    return contract, reply


def commit_standing(trial: Trial) -> None:
    """A commitment for anything but an accepted offer with a scope is NO_STANDING_OFFER."""
    trial.scoped_kind()
    unscoped = trial.first_offer().offer_id
    for what, offer_id in (("no", envelope.new_request_id()), ("an unscoped", unscoped)):
        with refused(wire.REASON_NO_STANDING_OFFER, f"a commitment for {what} offer"):
            trial.commit(offer_id)


def parts(trial: Trial) -> None:
    """A contract beyond its offer's scope or ε, or under its rate, is NO_STANDING_OFFER."""
    contract, _ = commitment(trial)
    whole = contract.offer
    wider = offers.part_of(whole, EVERYTHING, whole.epsilon, whole.rows, whole.price)
    cases = {"a wider scope": wider}
    if higher := [rung for rung in ladder.LADDER if rung > trial.rung]:
        cases["a higher ε"] = changed(whole, epsilon=higher[0])
    if whole.price >= 2 and trial.count(whole.scope).new(trial.rung):
        cases["a price two hundredths short"] = changed(whole, price=whole.price - 2)
    for what, part in cases.items():
        with refused(wire.REASON_NO_STANDING_OFFER, f"a contract with {what}"):
            trial.agree(trial.sign(contract, offer=part))


def firm_terms(trial: Trial) -> None:
    """A firm contract with no commitment, or one that splits a block, is MALFORMED."""
    contract, committed = commitment(trial)
    whole, block = contract.offer, committed.body.blocks[0]
    with refused(wire.REASON_MALFORMED, "a firm contract with no commitment"):
        trial.agree(trial.sign(contract, firm=True))
    spans = Scope.of(whole).spans
    start, end = (spans & Spans((block.start, block.end))).edges
    split = offers.part_of(whole, spans - Spans((start, start + 1)), whole.epsilon, 0, whole.price)
    if start + 1 < end:
        split.rows = trial.count(split.scope).total
        with refused(wire.REASON_MALFORMED, "a contract that splits a block"):
            deal = trial.sign(contract, offer=split, firm=True, commitment=committed.signed)
            trial.agree(deal)


def beyond_sample(trial: Trial) -> None:
    """Under require_firm, most of a listing's records, at any ε, are NOT_ALLOWED unless firm."""
    kind, listing, first = trial.scoped_kind(), trial.listing, trial.first_offer().offer
    if not listing.require_firm or not trial.arm.prefixes:
        return
    counts(trial)
    scope = Scope(listing.rows, kind.span(listing)).to_wire()
    count = trial.count(scope)
    if count.rows[0] <= scopes.most_in_sample(kind.on_sale(listing)):
        raise SkipError("you hold most of its records already")
    price = -(-first.price * count.total // first.rows)
    whole = trial.terms(scope=scope, rows=count.total, price=price)
    if not (contract := trial.post(whole)):
        raise SkipError("it declined the same rate for all its records")
    # Were it accepted, the deal would lapse unfetched, and cost nothing.
    with refused(wire.REASON_NOT_ALLOWED, "a contract for every record that is not firm"):
        trial.agree(trial.sign(contract, offer=changed(whole, epsilon=ladder.LADDER[0])))


def offer_ranges(trial: Trial) -> None:
    """An offer with a field out of range is MALFORMED."""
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
    first = trial.first_offer()
    request = trial.probe.sign(first.offer, first.offer_id)
    answer = trial.probe.send("Offer", request, pb.OfferAnswer)
    require(answer.body.accepted, "an offer was accepted, and its retry declined")


def standing_offer(trial: Trial) -> None:
    """A contract on anything but an accepted offer is NO_STANDING_OFFER."""
    first = trial.first_offer()
    free = trial.terms(rows=first.offer.rows, price=0, max_sellers=2)
    for what, offer_id in (("no", envelope.new_request_id()), ("a changed", first.offer_id)):
        with refused(wire.REASON_NO_STANDING_OFFER, f"a contract on {what} offer"):
            trial.agree(trial.sign(first, offer_id=offer_id, offer=free))
