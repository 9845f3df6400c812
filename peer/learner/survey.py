"""Asking every seller at once for its catalog and its previews, and auditing the answers."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from peer import kinds, ladder
from peer.base import clock, limits, progress, text
from peer.base.calendar import Calendar
from peer.base.errors import PeerError, ProtocolError, UnreachableError
from peer.home import membership, obstacles
from peer.home.events import Accused
from peer.home.home import Home
from peer.home.settings import LearnerSettings
from peer.kinds.buying import Task
from peer.learner import held
from peer.learner.candidate import Candidate, at_once
from peer.learner.deal import Interview
from peer.learner.results import Lead
from peer.protocol import offers
from peer.protocol.cards import Card
from peer.transport.client import ask_each
from peer.v1 import market_pb2 as pb

_REASONS_SHOWN = 3


def measure_all(
    home: Home,
    task: Task[Any],
    interviews: Sequence[Interview],
    *,
    include_failed: bool,
    accept_terms: Sequence[str] = (),
) -> list[Candidate]:
    """One candidate for each listing that suits the task, and one for each seller that has none."""

    def visit(interview: Interview) -> list[Candidate]:
        card = interview.link.card
        if not include_failed and (standing := accusations(home, card.id)):
            accusation = (
                f"{card.name} is left out for failing an audit at "
                f"{clock.iso(standing[-1].entry.at)}; pass --include-failed, or run `peer clear`"
            )
            candidates = [Candidate(card.name, card, interview, audit="failed", note=accusation)]
        else:
            candidates = measure_seller(task, interview, accept_terms, home.settings.currency)
            for candidate in candidates:
                if candidate.failed:
                    candidate.accuse(home)
        advance(1)
        return candidates

    with progress.bar("Measuring sellers", len(interviews)) as advance:
        candidates = [each for found in at_once(visit, interviews) for each in found]
    if all(each.audit != "passed" and not (each.measurement or each.checks) for each in candidates):
        reasons = " | ".join(each.note for each in candidates[:_REASONS_SHOWN])
        raise UnreachableError(f"no seller could be measured: {reasons}")
    return candidates


def measure_seller(
    task: Task[Any], interview: Interview, accept_terms: Sequence[str], currency: str | None = None
) -> list[Candidate]:
    """With no `currency`, as when a signed deal is taken up again, any will do."""

    def mismatch(listing: pb.Listing) -> str | None:
        foreign = currency is not None and obstacles.currencies(
            currency, "it", listing.currency[:8]
        )
        return f"{foreign.cause}; {foreign.remedy}" if foreign else task.mismatch(listing)

    card = interview.link.card
    seller = Candidate(card.name, card, interview)
    suitable: list[pb.Listing] = []
    with seller.at_fault():
        listed = checked_listings(interview.catalog())
        suitable = [listing for listing in listed if not mismatch(listing)]
        if not suitable:
            why = mismatch(listed[0]) if listed else "it lists nothing; have it run `peer publish`"
            seller.lose(text.plain(f"{seller.name}: {why}"))
    candidates = []
    for listing in suitable:
        name = f"{card.name}/{listing.name}" if len(suitable) > 1 else card.name
        candidate = Candidate(name, card, interview, listing)
        candidates.append(candidate)
        candidate.note = unaccepted_terms(listing, accept_terms)
        if not candidate.note:
            with candidate.at_fault():
                found = task.measure(listing, partial(interview.measure, listing))
                candidate.measurement, candidate.note = found, found.note
                candidate.add_checks(found.checks)
    return candidates or [seller]


def unaccepted_terms(listing: pb.Listing, accepted: Sequence[str]) -> str:
    """A note if the listing has terms of use that bar even its preview until they are accepted."""
    digest = offers.terms_digest(listing.terms).hex()[: limits.TERMS_DIGEST_CHARS]
    if digest and not any(given.startswith(digest) for given in accepted):
        return f"it has terms of use; read them in a survey, and pass --accept-terms {digest}"
    return ""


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


def with_holdings(
    home: Home, task: Task[Any], settings: LearnerSettings, candidates: Sequence[Candidate]
) -> list[Candidate]:
    """These candidates with what is held of each, then one for each other holding that suits."""
    candidates = list(candidates)
    asked = {card.id for card in map(home.trust.find, settings.sellers)}
    for had in held.everything(home):
        seller, listing = had.holding.seller, had.holding.listing
        card = home.trust.known(seller)
        is_accused = any(a.entry.subject == listing.name for a in accusations(home, seller))
        is_barred = is_accused and not settings.include_failed
        if not card or is_barred or (asked and seller not in asked):
            continue
        # One with no listing stands for a seller that had none to measure.
        of_seller = {each.listing.name: each for each in candidates if each.card.id == seller}
        own = of_seller.get(listing.name)
        if own is None:
            if task.mismatch(listing):
                continue
            if (own := of_seller.get("")) is None:
                own = Candidate(
                    card.name, card, note="it is held, and was not on sale for this task"
                )
                candidates.append(own)
            own.listing = listing
        own.held = had
        own.review(task)
    _name_apart(candidates)
    return candidates


def _name_apart(candidates: Sequence[Candidate]) -> None:
    listings = Counter(each.card.id for each in candidates)
    # A seller that is no longer trusted may have left its name to another.
    owners: dict[str, str] = {}
    for candidate in candidates:
        name = candidate.card.name
        if owners.setdefault(name, candidate.card.id) != candidate.card.id:
            name = f"{name}-{candidate.card.id[:8]}"
        has_several = listings[candidate.card.id] > 1
        candidate.name = f"{name}/{candidate.listing.name}" if has_several else name


@dataclass(frozen=True)
class ListingRecord:
    """All its text is the seller's own."""

    seller: str
    seller_id: str
    listing: str
    description: str
    kind: str | None  # None for one that this release does not know
    rows: int
    columns: list[str]
    classes: list[str]
    dimension: int | None  # of rows that are vectors
    space: str
    first: str | None  # the times of the earliest and the latest record, if they have times
    last: str | None
    step: str | None  # such as "1 hour"
    step_seconds: float | None
    live: bool
    lead: Lead | None  # of one that is published `ahead`
    preview_epsilon: float | None  # None if it shows no preview
    for_sale: bool  # to this peer
    needs_approval: bool
    min_bonus: float
    require_firm: bool
    currency: str
    due_days: int | None
    terms: str
    terms_digest: str  # for `accept_terms`


@dataclass(frozen=True)
class Catalog:
    listings: list[ListingRecord]
    unreachable: dict[str, str]  # why, by name


def browse(home: Home, sellers: Sequence[str] = (), timeout: float = 0) -> Catalog:
    membership.refresh(home)
    cards = home.trust.sellers(sellers)

    def ask(card: Card) -> list[ListingRecord]:
        with closing(home.dial(card, timeout or limits.TIMEOUT_SECONDS)) as link:
            catalog = link.call("Describe", pb.CatalogRequest(samples=True), pb.Catalog).reply.body
        return [_record(card, listing) for listing in checked_listings(catalog)]

    found = Catalog([], {})
    for card, answer in ask_each(ask, sorted(cards, key=lambda card: card.name.casefold())):
        if isinstance(answer, PeerError):
            found.unreachable[card.name] = str(answer)
        else:
            found.listings.extend(answer)
    return found


def _record(card: Card, listing: pb.Listing) -> ListingRecord:
    kind, series, table = kinds.of(listing), offers.outline(listing), listing.table_listing
    edges = kind.span(listing).edges if kind and kind.has_times else ()
    try:
        first, last = (clock.iso(edges[0]), clock.iso(edges[-1] - 1)) if edges else (None, None)
        step = str(Calendar.parse(series.step, series.calendar)) if series.step > 0 else None
    except (OverflowError, ValueError):
        raise ProtocolError(f"{card.name} lists times or a calendar that cannot be") from None
    return ListingRecord(
        seller=card.name,
        seller_id=card.id,
        listing=listing.name,
        description=listing.description[: limits.MAX_TEXT_CHARS],
        kind=kind.name if kind else None,
        rows=listing.rows,
        columns=[
            *series.names,
            *listing.keyed_listing.names,
            *(column.name for column in table.columns),
        ],
        classes=[name for name in (*listing.row_listing.classes, *table.rows.classes) if name],
        dimension=listing.row_listing.dimension or None,
        space=listing.row_listing.space,
        first=first,
        last=last,
        step=step,
        step_seconds=series.step / limits.MICROS_PER_SECOND or None,
        live=listing.live,
        lead=Lead.of(listing),
        preview_epsilon=listing.preview_epsilon or None,
        for_sale=listing.for_sale,
        needs_approval=listing.needs_approval,
        min_bonus=listing.min_bonus if 0 <= listing.min_bonus <= 1 else 1,
        require_firm=listing.require_firm,
        currency=listing.currency,
        due_days=listing.due_days or None,
        terms=listing.terms,
        terms_digest=offers.terms_digest(listing.terms).hex()[: limits.TERMS_DIGEST_CHARS],
    )
