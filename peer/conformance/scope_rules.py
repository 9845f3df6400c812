"""Rules for a listing that has `scopes`: counts, commitments, samples and firm contracts.

They all concern the records of the run's one paid deal. Those in BEFORE_PAYING sign only what must
be refused. Those in AFTER_PAYING buy the records again, which then costs nothing.
"""

from peer import kinds, ladder
from peer.conformance import deal_rules
from peer.conformance.probe import refused, require
from peer.conformance.trial import SkipError, Trial, step
from peer.home.deals import Deal
from peer.kinds.base import Kind
from peer.protocol import commitments, envelope, offers, scopes
from peer.protocol.commitments import Committed, Rung
from peer.protocol.envelope import Verified
from peer.protocol.scopes import EVERYTHING, GREATEST_KEY, HELD_AT, Count, Scope, Spans
from peer.v1 import envelope_pb2 as wire
from peer.v1 import market_pb2 as pb

# An accepted offer, as the contract for all of it, and the seller's commitment to it.
Standing = tuple[pb.Contract, Verified[pb.Commitment]]


def _kind(trial: Trial) -> Kind:
    """Each rule starts here, so that none is tried on a seller that announced no scopes."""
    deal_rules.catalog(trial)
    kind = kinds.of(trial.listing)
    if kind is None or not trial.listing.scopes:
        raise SkipError("the listing does not announce scopes")
    return kind


def _count(trial: Trial, scope: pb.Scope, edition: int | None = None) -> Count:
    listing = trial.listing
    request = pb.CountRequest(
        listing=listing.name, edition=listing.edition if edition is None else edition, scope=scope
    )
    answer = trial.probe.call("Count", request, pb.RecordCount).reply.body
    rows, withdrawn = answer.rows, Spans.from_wire(answer.withdrawn)
    require(listing.edition or not withdrawn, "it names withdrawn keys, yet its edition is 0")
    require(len(rows) == len(HELD_AT), f"a count has {len(rows)} numbers, not {len(HELD_AT)}")
    return Count(tuple(rows))


@step
def counts(trial: Trial) -> None:
    """A count has every record of its scope once."""
    span, rows = _kind(trial).span(trial.listing), trial.listing.rows
    early = Spans.of([(span.edges[0], (sum(span.edges) + 1) // 2)])
    whole, first, second, outside = (
        _count(trial, Scope(rows, spans).to_wire()).total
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
    _kind(trial)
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
            _count(trial, scope)
    with refused(wire.REASON_LISTING_CHANGED, "a count of another edition"):
        _count(trial, Scope(rows).to_wire(), trial.listing.edition ^ 1)


@step
def _subject(trial: Trial) -> pb.PriceOffer:
    """The terms of the paid deal, with a scope."""
    span = _kind(trial).span(trial.listing)
    counts(trial)
    terms = trial.terms()
    terms.scope.CopyFrom(Scope(deal_rules.first_offer(trial).offer.rows, span).to_wire())
    terms.rows = _count(trial, terms.scope).total
    if not terms.rows:
        raise SkipError("the records that the price buys were withdrawn; raise --price")
    return terms


def _changed(whole: pb.PriceOffer, **changes: float) -> pb.PriceOffer:
    terms = pb.PriceOffer.FromString(whole.SerializeToString())
    for field, value in changes.items():
        setattr(terms, field, value)
    return terms


def scoped_rows(trial: Trial) -> None:
    """An offer that miscounts its scope is MALFORMED."""
    terms = _subject(trial)
    for rows in (terms.rows - 1, terms.rows + 1):
        with refused(wire.REASON_MALFORMED, f"an offer of {terms.rows:,} records as {rows:,}"):
            trial.post(_changed(terms, rows=rows))


def currency(trial: Trial) -> None:
    """An offer in another currency is MISMATCH, and with other due_days LISTING_CHANGED."""
    _kind(trial)
    with refused(wire.REASON_MISMATCH, "an offer in another currency"):
        trial.post(trial.terms(currency="XXX" if trial.listing.currency == "XTS" else "XTS"))
    with refused(wire.REASON_LISTING_CHANGED, "an offer with other due_days"):
        trial.post(trial.terms(due_days=trial.listing.due_days % 366 + 1))


def _commit(trial: Trial, offer_id: bytes) -> Verified[pb.Commitment]:
    return trial.probe.call("Commit", pb.CommitmentRequest(offer_id=offer_id), pb.Commitment).reply


@step
def commitment(trial: Trial) -> Standing:
    """A commitment has the offer's records in blocks, and the same ones when repeated."""
    contract, kind = trial.post(_subject(trial)), _kind(trial)
    if contract is None:
        raise SkipError("it declined an offer with a scope; raise --price")
    reply = _commit(trial, contract.offer_id)
    listing, spans = reply.body.listing, Scope.of(contract.offer).spans
    require(reply.body.offer == contract.offer, "it commits to another offer")
    require(kind.draw_of(listing) == kind.draw_of(trial.listing), "it commits to another draw")
    inside = all(spans & Spans(each) for each in commitments.ranges(reply.body))
    require(inside, "it commits to a block outside the scope")
    again = _commit(trial, contract.offer_id).body
    require(again.blocks == reply.body.blocks, "the repeat has other blocks")
    return contract, reply


def commit_standing(trial: Trial) -> None:
    """A commitment for anything but an accepted offer with a scope is NO_STANDING_OFFER."""
    _kind(trial)
    unscoped = deal_rules.first_offer(trial).offer_id
    for what, offer_id in (("no", envelope.new_request_id()), ("an unscoped", unscoped)):
        with refused(wire.REASON_NO_STANDING_OFFER, f"a commitment for {what} offer"):
            _commit(trial, offer_id)


def parts(trial: Trial) -> None:
    """A contract beyond its offer's scope or ε, or under its rate, is NO_STANDING_OFFER."""
    contract, _ = commitment(trial)
    whole = contract.offer
    wider = offers.part_of(whole, EVERYTHING, whole.epsilon, whole.rows, whole.price)
    cases = {"a wider scope": wider}
    if higher := [rung for rung in ladder.LADDER if rung > trial.rung]:
        cases["a higher ε"] = _changed(whole, epsilon=higher[0])
    if whole.price >= 2 and _count(trial, whole.scope).new(trial.rung):
        cases["a price two hundredths short"] = _changed(whole, price=whole.price - 2)
    for what, part in cases.items():
        with refused(wire.REASON_NO_STANDING_OFFER, f"a contract with {what}"):
            deal_rules.agree(trial, trial.sign(contract.offer_id, part))


def firm_terms(trial: Trial) -> None:
    """A firm contract with no commitment, or one that splits a block, is MALFORMED."""
    contract, committed = commitment(trial)
    whole, block = contract.offer, committed.body.blocks[0]
    with refused(wire.REASON_MALFORMED, "a firm contract with no commitment"):
        deal_rules.agree(trial, trial.sign(contract.offer_id, whole, firm=True))
    spans = Scope.of(whole).spans
    start, end = (spans & Spans((block.start, block.end))).edges
    split = offers.part_of(whole, spans - Spans((start, start + 1)), whole.epsilon, 0, whole.price)
    if start + 1 < end:
        split.rows = _count(trial, split.scope).total
        with refused(wire.REASON_MALFORMED, "a contract that splits a block"):
            deal = trial.sign(contract.offer_id, split, firm=True, commitment=committed.signed)
            deal_rules.agree(trial, deal)


def beyond_sample(trial: Trial) -> None:
    """Under require_firm, most of a listing's records, at any ε, are NOT_ALLOWED unless firm."""
    kind, listing, first = _kind(trial), trial.listing, deal_rules.first_offer(trial).offer
    if not listing.require_firm or not trial.arm.prefixes:
        return
    counts(trial)
    whole = trial.terms()
    whole.scope.CopyFrom(Scope(listing.rows, kind.span(listing)).to_wire())
    count = _count(trial, whole.scope)
    if count.rows[0] <= scopes.most_in_sample(kind.on_sale(listing)):
        raise SkipError("you hold most of its records already")
    whole.rows, whole.price = count.total, -(-first.price * count.total // first.rows)
    if not (contract := trial.post(whole)):
        raise SkipError("it declined the same rate for all its records")
    # Were it accepted, the deal would lapse unfetched, and cost nothing.
    with refused(wire.REASON_NOT_ALLOWED, "a contract for every record that is not firm"):
        lowest = _changed(whole, epsilon=ladder.LADDER[0])
        deal_rules.agree(trial, trial.sign(contract.offer_id, lowest))


@step
def holdings(trial: Trial) -> None:
    """The records of a settled deal count as held."""
    terms = _subject(trial)
    deal_rules.settlement(trial)
    require(not _count(trial, terms.scope).new(trial.rung), "it counts paid records as not held")


@step
def pay_once(trial: Trial) -> pb.Contract:
    """An offer of nothing for records that are held is accepted."""
    holdings(trial)
    contract = trial.post(_changed(_subject(trial), price=0))
    require(contract, "it wants a second price for the same records at the same ε")
    assert contract is not None
    return contract


@step
def _exchange(trial: Trial) -> tuple[pb.Contract, pb.Contract]:
    """A sample and the firm contract that follows it, as `peer buy` would cut them."""
    commitment(trial)
    contract = pay_once(trial)
    whole, committed = contract.offer, _commit(trial, contract.offer_id)
    ranges, rung = commitments.ranges(committed.body), _kind(trial).sample_rung(trial.rung)

    def part(chosen: list[tuple[int, int]], epsilon: float, *, firm: bool) -> pb.Contract:
        spans = Scope.of(whole).spans & Spans.of(chosen)
        terms = offers.part_of(whole, spans, epsilon, sum(map(ranges.__getitem__, chosen)), 0)
        return pb.Contract(
            offer_id=contract.offer_id, offer=terms, commitment=committed.signed, firm=firm
        )

    picked = list(ranges)[::4]
    others = [each for each in ranges if each not in picked] or picked
    return part(picked, rung, firm=False), part(others, trial.rung, firm=True)


def _sign(trial: Trial, contract: pb.Contract) -> Deal:
    return trial.sign(
        contract.offer_id, contract.offer, firm=contract.firm, commitment=contract.commitment
    )


def _take(trial: Trial, contract: pb.Contract) -> tuple[Deal, list[pb.Chunk], list[pb.Chunk]]:
    """The deal, its chunks as they came, and their data."""
    deal = trial.dealer.agree(_sign(trial, contract))
    came, committed = deal_rules.receive(trial, deal), Committed(contract)
    data = [committed.opened(chunk, _kind(trial)) for chunk in came]
    if committed.is_hashed:
        trial.arm.compare(data, deal_rules.measurement(trial))
    return deal, came, data


@step
def sample(trial: Trial) -> list[pb.Chunk]:
    """A part of an offer is agreed, delivered as committed, and settled."""
    deal, _, data = _take(trial, _exchange(trial)[0])
    trial.pay(deal)
    return data


@step
def firm(trial: Trial) -> Deal:
    """The same offer then stands for a firm contract, delivered as committed."""
    sampled, (first, rest) = sample(trial), _exchange(trial)
    deal, came, _ = _take(trial, rest)
    if first.offer.epsilon < rest.offer.epsilon:
        committed = Committed(rest)
        for chunk, lower in zip(came, sampled, strict=False):
            committed.check_against(chunk, Rung(first.offer.epsilon, lower), _kind(trial))
    require(trial.fetch(deal, len(came) - 1) == came[-1:], "a second fetch gave another block")
    return deal


def two_contracts(trial: Trial) -> None:
    """An offer with a scope stands for two contracts, and no third."""
    used = firm(trial).contract
    with refused(wire.REASON_NO_STANDING_OFFER, "a third contract on one offer"):
        deal_rules.agree(trial, _sign(trial, used))


def settlement_ranges(trial: Trial) -> None:
    """A proof with no dispute, or counted times with no ticks, is MALFORMED."""
    deal = firm(trial)
    cases = {
        "a proof": pb.Settlement(proof=[deal.evidence.acceptance]),
        "counted times": pb.Settlement(counted=[0, 1]),
    }
    for what, settlement in cases.items():
        settlement.MergeFrom(trial.owed(deal))
        with refused(wire.REASON_MALFORMED, f"a settlement with {what}"):
            trial.probe.call("Settle", settlement, pb.Countersignature)


def reckoning(trial: Trial) -> None:
    """A reckoning must reveal its contract's pledge, and the amount must cover its bonus."""
    deal = firm(trial)
    other, short = trial.owed(deal), trial.owed(deal)
    other.reckoning.pledge, short.reckoning.gain = b"", 1
    with refused(wire.REASON_MALFORMED, "a reckoning with another pledge"):
        trial.probe.call("Settle", other, pb.Countersignature)
    with refused(wire.REASON_UNDERPAID, "a settlement short of its own reckoning"):
        trial.probe.call("Settle", short, pb.Countersignature)


BEFORE_PAYING = (
    counts,
    scope_ranges,
    scoped_rows,
    currency,
    commitment,
    commit_standing,
    parts,
    firm_terms,
    beyond_sample,
)
AFTER_PAYING = (holdings, pay_once, sample, firm, two_contracts, settlement_ranges, reckoning)
