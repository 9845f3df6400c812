"""Measuring every seller at once, auditing the answers, and drawing up a shortlist."""

import logging
from collections.abc import Sequence
from functools import cache
from typing import Any

from peer import ladder
from peer.base import clock, limits, progress, text
from peer.base.errors import InputError, ProtocolError, UnreachableError
from peer.home.home import Home
from peer.home.settings import LearnerSettings
from peer.kinds.buying import Task
from peer.learner.evidence import Interview
from peer.learner.lot import Lot, at_once
from peer.learner.results import Similarity
from peer.protocol import offers
from peer.protocol.cards import Card
from peer.v1 import market_pb2 as pb

log = logging.getLogger("peer")

ACCUSED = "accused"
_REASONS_SHOWN = 3


def sellers_to_ask(home: Home, settings: LearnerSettings) -> list[Card]:
    named = {card.id: card for card in map(home.trust.find, settings.sellers)}
    for card in named.values():
        if not card.address:
            raise InputError(f"{card.name}'s card has no address; ask it for one that has")
    cards = list(named.values()) or [card for card in home.trust.cards() if card.address]
    if not cards:
        raise InputError("no seller is trusted yet; run `peer trust` on a seller's card")
    return cards


def measure_all(
    home: Home, task: Task[Any, Any], interviews: Sequence[Interview], *, include_failed: bool
) -> list[Lot]:
    """One lot for each listing that suits the task, and one for each seller that has none."""

    def visit(interview: Interview) -> list[Lot]:
        accusation = None if include_failed else _standing_accusation(home, interview.link.card)
        if accusation:
            lots = [Lot(interview.link.card.name, interview, audit="failed", note=accusation)]
        else:
            lots = measure_seller(task, interview)
            for lot in lots:
                if lot.failed:
                    accuse(home, lot)
        advance(1)
        return lots

    with progress.bar("Measuring sellers", len(interviews)) as advance:
        lots = [lot for found in at_once(visit, interviews) for lot in found]
    if all(lot.measurement is None and not lot.checks for lot in lots):
        reasons = " | ".join(lot.note for lot in lots[:_REASONS_SHOWN])
        raise UnreachableError(f"no seller could be measured: {reasons}")
    return lots


def measure_seller(task: Task[Any, Any], interview: Interview) -> list[Lot]:
    seller = Lot(interview.link.card.name, interview)
    suitable: list[pb.Listing] = []
    with seller.at_fault():
        listings = checked_listings(interview.ask("Describe", pb.CatalogRequest(), pb.Catalog))
        mismatches = [task.mismatch(listing) for listing in listings]
        suitable = [listing for listing, why in zip(listings, mismatches, strict=True) if not why]
        if not suitable:
            why = mismatches[0] if listings else "it lists nothing; have it run `peer publish`"
            seller.lose(text.plain(f"{seller.name}: {why}"))
    lots = [
        Lot(f"{seller.name}/{item.name}" if len(suitable) > 1 else seller.name, interview, item)
        for item in suitable
    ]
    for lot in lots:
        _measure(task, lot)
    return lots or [seller]


def accuse(home: Home, lot: Lot) -> None:
    """Keep the signed messages, and remember to leave this seller out next time."""
    lot.interview.keep()
    evidence = str(lot.interview.path.relative_to(home.path))
    facts = {"complaint": lot.note, "evidence": evidence}
    home.ledger.append(ACCUSED, lot.card.id, lot.listing.name, facts)
    log.info("%s failed its audit", lot.name)


def _standing_accusation(home: Home, seller: Card) -> str | None:
    cleared = home.deals.cleared_through(seller.id)
    accusations = home.ledger.entries(ACCUSED, peer=seller.id, after=cleared)
    if not accusations:
        return None
    return (
        f"{seller.name} is left out for failing an audit at {clock.iso(accusations[-1].at)}; "
        "pass --include-failed, or run `peer clear`"
    )


def checked_listings(catalog: pb.Catalog) -> list[pb.Listing]:
    listings = list(catalog.listings)
    if not len({listing.name for listing in listings}) == len(listings) <= limits.MAX_LISTINGS:
        raise ProtocolError(f"a catalog holds up to {limits.MAX_LISTINGS} listings, named apart")
    for listing in listings:
        rung = ladder.as_rung(listing.preview_epsilon)
        if rung is None or not listing.rows or not text.is_name(listing.name):
            raise ProtocolError("a listing needs a valid name, some rows, and a rung to preview")
        if len(listing.terms) > limits.MAX_TERMS_CHARS:
            raise ProtocolError("a listing's terms of use are past the limit on length")
        listing.preview_epsilon = rung
    return listings


def _measure(task: Task[Any, Any], lot: Lot) -> None:
    def ask(query: pb.Query) -> pb.MeasurementResponse:
        query.listing, query.edition = lot.listing.name, lot.listing.edition
        query.preview_epsilon = lot.listing.preview_epsilon
        return lot.interview.ask("Measure", query, pb.MeasurementResponse)

    with lot.at_fault():
        measurement = lot.measurement = task.measure(lot.listing, ask)
        lot.note = measurement.useless or ""
        lot.add_checks(measurement.checks)


def _obstacle(listing: pb.Listing, accepted_terms: Sequence[str]) -> str:
    if not listing.for_sale:
        return "it is not for sale to you"
    digest = offers.terms_digest(listing.terms).hex()[: limits.TERMS_DIGEST_CHARS]
    if digest and not any(given.startswith(digest) for given in accepted_terms):
        return f"it has terms of use, which `peer survey` shows; to sign, --accept-terms {digest}"
    return ""


class Shortlist:
    """The listings worth an offer, best first. The game knows each by its place here."""

    def __init__(self, task: Task[Any, Any], lots: Sequence[Lot], accepted: Sequence[str]) -> None:
        scores = {
            lot: lot.measurement.score
            for lot in lots
            if lot.audit == "passed" and lot.measurement and not lot.measurement.useless
        }
        ranked = sorted(scores, key=scores.__getitem__, reverse=True)
        for rank, lot in enumerate(ranked, 1):
            lot.rank, lot.note = rank, _obstacle(lot.listing, accepted)
        self.lots = [lot for lot in ranked if not lot.note]
        self.similarity = Similarity(names=[], matrix=[])
        if not self.lots:
            return
        with progress.bar("Comparing sellers"):
            appraisal = task.appraise([lot.measurement for lot in self.lots])
            self._gain, self._copy_of = cache(appraisal.gain), appraisal.copy_of
            for index, lot in enumerate(self.lots):
                lot.predicted_gain = self.gain((index,), lot.listing.preview_epsilon)
        names = [lot.name for lot in self.lots]
        self.similarity = Similarity(names=names, matrix=appraisal.similarity.tolist())
        for copy, original in appraisal.copy_of.items():
            self.lots[copy].note = f"it shows the same draw as {names[original]}"

    def distinct(self, sellers: Sequence[int]) -> tuple[int, ...]:
        """The first seller of each draw. Its copies stay on the list only to stand in for it."""
        first: dict[int, int] = {}
        for index in sellers:
            first.setdefault(self._copy_of.get(index, index), index)
        return tuple(first.values())

    def gain(self, sellers: tuple[int, ...], epsilon: float) -> float:
        if not sellers:
            return 0.0
        return self._gain(self.distinct(sellers) if self._copy_of else sellers, epsilon)
