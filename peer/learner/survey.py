"""Measuring every seller at once, and auditing the answers."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

from peer import ladder
from peer.base import clock, limits, progress, text
from peer.base.errors import ProtocolError, UnreachableError
from peer.home import obstacles
from peer.home.events import Accused
from peer.home.home import Home
from peer.home.settings import LearnerSettings
from peer.kinds.buying import Task
from peer.learner import held
from peer.learner.evidence import Interview
from peer.learner.lot import Lot, at_once
from peer.protocol import offers
from peer.v1 import market_pb2 as pb

log = logging.getLogger("peer")

_REASONS_SHOWN = 3


def measure_all(
    home: Home,
    task: Task[Any],
    interviews: Sequence[Interview],
    *,
    include_failed: bool,
    accept_terms: Sequence[str] = (),
) -> list[Lot]:
    """One lot for each listing that suits the task, and one for each seller that has none."""

    def visit(interview: Interview) -> list[Lot]:
        card = interview.link.card
        if not include_failed and (standing := accusations(home, card.id)):
            accusation = (
                f"{card.name} is left out for failing an audit at "
                f"{clock.iso(standing[-1].entry.at)}; pass --include-failed, or run `peer clear`"
            )
            lots = [Lot(card.name, card, interview, audit="failed", note=accusation)]
        else:
            lots = measure_seller(task, interview, accept_terms, home.settings.currency)
            for lot in lots:
                if lot.failed:
                    accuse(home, lot)
        advance(1)
        return lots

    with progress.bar("Measuring sellers", len(interviews)) as advance:
        lots = [lot for found in at_once(visit, interviews) for lot in found]
    if all(lot.audit != "passed" and not (lot.measurement or lot.checks) for lot in lots):
        reasons = " | ".join(lot.note for lot in lots[:_REASONS_SHOWN])
        raise UnreachableError(f"no seller could be measured: {reasons}")
    return lots


def measure_seller(
    task: Task[Any], interview: Interview, accept_terms: Sequence[str], currency: str | None = None
) -> list[Lot]:
    """With no `currency`, as when a signed deal is taken up again, any will do."""
    card = interview.link.card
    seller = Lot(card.name, card, interview)
    suitable: list[pb.Listing] = []
    with seller.at_fault():
        listings = checked_listings(
            interview.ask("Describe", pb.CatalogRequest(samples=True), pb.Catalog)
        )
        mismatches = [_foreign(each, currency) or task.mismatch(each) for each in listings]
        suitable = [listing for listing, why in zip(listings, mismatches, strict=True) if not why]
        if not suitable:
            why = mismatches[0] if listings else "it lists nothing; have it run `peer publish`"
            seller.lose(text.plain(f"{seller.name}: {why}"))
    lots = [
        Lot(
            f"{seller.name}/{item.name}" if len(suitable) > 1 else seller.name,
            card,
            interview,
            item,
        )
        for item in suitable
    ]
    for lot in lots:
        lot.note = unaccepted_terms(lot.listing, accept_terms)
        if not lot.note:
            _measure(task, lot, interview)
    return lots or [seller]


def unaccepted_terms(listing: pb.Listing, accepted: Sequence[str]) -> str:
    """A note if the listing has terms of use that bar even its preview until they are accepted."""
    digest = offers.terms_digest(listing.terms).hex()[: limits.TERMS_DIGEST_CHARS]
    if digest and not any(given.startswith(digest) for given in accepted):
        return f"it has terms of use; read them in a survey, and pass --accept-terms {digest}"
    return ""


def _foreign(listing: pb.Listing, currency: str | None) -> str | None:
    obstacle = (
        None if currency is None else obstacles.currencies(currency, "it", listing.currency[:8])
    )
    return f"{obstacle.cause}; {obstacle.remedy}" if obstacle else None


def accuse(home: Home, lot: Lot) -> None:
    """Keep the signed messages, and remember to leave this seller out next time."""
    assert lot.interview is not None
    lot.interview.keep()
    evidence = str(lot.interview.path.relative_to(home.path))
    Accused(lot.note, evidence).record(home.ledger, lot.card.id, lot.listing.name)
    log.info("%s failed its audit", lot.name)


def accusations(home: Home, seller: str) -> list[Accused]:
    """Those that still stand."""
    return Accused.read(home.ledger, peer=seller, after=home.deals.cleared_through(seller))


def checked_listings(catalog: pb.Catalog) -> list[pb.Listing]:
    listings = list(catalog.listings)
    if not len({listing.name for listing in listings}) == len(listings) <= limits.MAX_LISTINGS:
        raise ProtocolError(f"a catalog holds up to {limits.MAX_LISTINGS} listings, named apart")
    for listing in listings:
        rung = ladder.as_rung(listing.preview_epsilon) if listing.preview_epsilon else 0
        if rung is None or not listing.rows or not text.is_name(listing.name):
            raise ProtocolError("a listing needs a valid name, some rows, and a rung to preview")
        if (
            len(listing.terms) > limits.MAX_TERMS_CHARS
            or len(listing.description) > limits.MAX_TEXT_CHARS
        ):
            raise ProtocolError("a listing's terms or description are past the limit on length")
        listing.preview_epsilon = rung
    return listings


def _measure(task: Task[Any], lot: Lot, interview: Interview) -> None:
    def ask(query: pb.Query) -> pb.MeasurementResponse:
        query.listing, query.edition = lot.listing.name, lot.listing.edition
        query.preview_epsilon = lot.listing.preview_epsilon
        query.terms_digest = offers.terms_digest(lot.listing.terms)
        return interview.ask("Measure", query, pb.MeasurementResponse)

    with lot.at_fault():
        measurement = lot.measurement = task.measure(lot.listing, ask)
        lot.note = measurement.note
        lot.add_checks(measurement.checks)


def with_holdings(
    home: Home, task: Task[Any], settings: LearnerSettings, lots: Sequence[Lot]
) -> list[Lot]:
    """These lots with what is held of each, then one for each other holding that suits."""
    lots = list(lots)
    asked = {card.id for card in map(home.trust.find, settings.sellers)}
    for each in held.everything(home):
        seller, listing = each.holding.seller, each.holding.listing
        card = home.trust.known(seller)
        is_accused = any(a.entry.subject == listing.name for a in accusations(home, seller))
        if (
            not card
            or (asked and seller not in asked)
            or (is_accused and not settings.include_failed)
        ):
            continue
        own = [
            lot for lot in lots if lot.card.id == seller and lot.listing.name in (listing.name, "")
        ]
        if not own or not own[0].listing.name:
            if task.mismatch(listing):
                continue
            if not own:
                own = [Lot(card.name, card, note="it is held, and was not on sale for this task")]
                lots += own
            own[0].listing = listing
        own[0].held = each
        review(task, own[0])
    _name_apart(lots)
    return lots


def review(task: Task[Any] | None, lot: Lot) -> None:
    if task and lot.held and not lot.failed:
        shown, lot.measurement = lot.measurement, task.review(lot.measurement, lot.held.holding)
        if shown and lot.measurement and lot.audit == "passed":
            lot.note = lot.measurement.note


def _name_apart(lots: Sequence[Lot]) -> None:
    listings = Counter(lot.card.id for lot in lots)
    # A seller that is no longer trusted may have left its name to another.
    owners: dict[str, str] = {}
    for lot in lots:
        name = lot.card.name
        if owners.setdefault(name, lot.card.id) != lot.card.id:
            name = f"{name}-{lot.card.id[:8]}"
        lot.name = f"{name}/{lot.listing.name}" if listings[lot.card.id] > 1 else name
