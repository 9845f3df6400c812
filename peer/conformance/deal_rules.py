"""Rules on deals, in the order of a deal's life.

One deal lapses, and one is paid for. Where the listing has `scopes`, a sample and a firm contract
then buy its records again, which costs nothing.
"""

from peer.base import limits
from peer.base.errors import ProtocolError
from peer.conformance.offer_rules import commitment, measurement, scoped_terms
from peer.conformance.probe import changed, refused, require
from peer.conformance.trial import SkipError, Trial, step
from peer.home import accounts
from peer.home.deals import Deal
from peer.protocol import commitments, envelope, offers, receipts
from peer.protocol.commitments import Committed, Rung
from peer.protocol.envelope import RefusalError
from peer.protocol.scopes import Scope, Spans
from peer.protocol.states import State
from peer.v1 import envelope_pb2 as wire
from peer.v1 import market_pb2 as pb

_NO_DEAL = "0" * 64


def unknown_deal(trial: Trial) -> None:
    """An id that is no deal is UNKNOWN_DEAL."""
    with refused(wire.REASON_UNKNOWN_DEAL, "a delivery of no deal"):
        trial.probe.fetch(_NO_DEAL)
    with refused(wire.REASON_UNKNOWN_DEAL, "a settlement of no deal"):
        trial.settle(pb.Settlement(deal=_NO_DEAL, outcome=pb.OUTCOME_LAPSED))


@step
def agreement(trial: Trial) -> Deal:
    """A contract on an accepted offer is accepted, and again when repeated."""
    deal, listing = trial.sign(trial.first_offer()), trial.listing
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
    require(trial.agree(deal) == deal.id, "the repeated contract got another deal's acceptance")
    return deal


def one_contract(trial: Trial) -> None:
    """An offer stands for one contract."""
    used = agreement(trial).contract
    with refused(wire.REASON_NO_STANDING_OFFER, "a second contract on one offer"):
        trial.agree(trial.sign(used))


def lapse(trial: Trial) -> None:
    """A deal that was not fetched can lapse, and then stays lapsed."""
    deal = trial.dealer.lapse(agreement(trial))
    require(deal.evidence.HasField("countersignature"), "the lapse was not countersigned")
    with refused(wire.REASON_WRONG_STATE, "a delivery of a lapsed deal"):
        trial.probe.fetch(deal.id)
    with refused(wire.REASON_WRONG_STATE, "a lapsed deal's contract"):
        trial.agree(deal)


@step
def _paid_deal(trial: Trial) -> Deal:
    terms = agreement(trial).contract.offer
    if trial.listing.needs_approval:
        raise SkipError("each contract waits for the seller's operator")
    return trial.dealer.agree(trial.sign(trial.accepted(terms, what="a second offer")))


def first_chunk(trial: Trial) -> None:
    """A first_chunk past the end is MALFORMED."""
    with refused(wire.REASON_MALFORMED, "a first_chunk past the end"):
        trial.fetch(_paid_deal(trial), limits.MAX_CHUNKS)


def early_settlement(trial: Trial) -> None:
    """Settling before a delivery is WRONG_STATE."""
    owed = trial.owed(_paid_deal(trial))
    with refused(wire.REASON_WRONG_STATE, "a settlement before the delivery"):
        trial.settle(changed(owed, reckoning=None))


@step
def chunks(trial: Trial) -> list[pb.Chunk]:
    """Chunks come in order, within 1 MiB, and the last says so."""
    return _receive(trial, _paid_deal(trial))


def _receive(trial: Trial, deal: Deal) -> list[pb.Chunk]:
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
        trial.settle(pb.Settlement(deal=deal, outcome=pb.OUTCOME_LAPSED))


def underpaid(trial: Trial) -> None:
    """An amount below the price is UNDERPAID."""
    deal, price = chunks(trial)[0].deal, trial.options.price
    if not price:
        raise SkipError("no amount is below a price of 0")
    with refused(wire.REASON_UNDERPAID, "a settlement one hundredth short"):
        trial.settle(pb.Settlement(deal=deal, outcome=pb.OUTCOME_SETTLED, amount=price - 1))


@step
def settlement(trial: Trial) -> Deal:
    """A settlement is countersigned, and again when repeated. The receipt verifies."""
    chunks(trial)
    deal = trial.pay(_paid_deal(trial))
    again, first = trial.settle(deal.settlement), deal.evidence.settlement
    require(again.settlement_digest == envelope.digest(first.body), "the repeat got another digest")
    receipts.verify(accounts.receipt(trial.home, deal.id))
    return deal


def one_settlement(trial: Trial) -> None:
    """Another settlement of a settled deal is WRONG_STATE."""
    other = changed(settlement(trial).settlement, shapley=1)
    with refused(wire.REASON_WRONG_STATE, "a second, different settlement"):
        trial.settle(other)


@step
def holdings(trial: Trial) -> None:
    """The records of a settled deal count as held."""
    terms = scoped_terms(trial)
    settlement(trial)
    require(not trial.count(terms.scope).new(trial.rung), "it counts paid records as not held")


@step
def pay_once(trial: Trial) -> pb.Contract:
    """An offer of nothing for records that are held is accepted."""
    holdings(trial)
    if not (contract := trial.post(changed(scoped_terms(trial), price=0))):
        raise ProtocolError("it wants a second price for the same records at the same ε")
    return contract


@step
def _exchange(trial: Trial) -> tuple[pb.Contract, pb.Contract]:
    """A sample and the firm contract that follows it, as `peer buy` would cut them."""
    commitment(trial)
    contract = pay_once(trial)
    whole, committed = contract.offer, trial.commit(contract.offer_id)
    ranges, rung = commitments.ranges(committed.body), trial.scoped_kind().sample_rung(trial.rung)

    def part(chosen: list[tuple[int, int]], epsilon: float, *, firm: bool) -> pb.Contract:
        spans = Scope.of(whole).spans & Spans.of(chosen)
        terms = offers.part_of(whole, spans, epsilon, sum(map(ranges.__getitem__, chosen)), 0)
        return changed(contract, offer=terms, commitment=committed.signed, firm=firm)

    picked = list(ranges)[::4]
    others = [each for each in ranges if each not in picked] or picked
    return part(picked, rung, firm=False), part(others, trial.rung, firm=True)


def _take(trial: Trial, contract: pb.Contract) -> tuple[Deal, list[pb.Chunk], list[pb.Chunk]]:
    """The deal, its chunks as they came, and their data."""
    deal = trial.dealer.agree(trial.sign(contract))
    came, committed = _receive(trial, deal), Committed(contract)
    data = [committed.opened(chunk, trial.scoped_kind()) for chunk in came]
    if committed.is_hashed:
        trial.arm.compare(data, measurement(trial))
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
            committed.check_against(chunk, Rung(first.offer.epsilon, lower), trial.scoped_kind())
    require(trial.fetch(deal, len(came) - 1) == came[-1:], "a second fetch gave another block")
    return deal


def two_contracts(trial: Trial) -> None:
    """An offer with a scope stands for two contracts, and no third."""
    used = firm(trial).contract
    with refused(wire.REASON_NO_STANDING_OFFER, "a third contract on one offer"):
        trial.agree(trial.sign(used))


def settlement_ranges(trial: Trial) -> None:
    """A proof with no dispute, or counted times with no ticks, is MALFORMED."""
    deal = firm(trial)
    with refused(wire.REASON_MALFORMED, "a settlement with a proof"):
        trial.settle(changed(trial.owed(deal), proof=[deal.evidence.acceptance]))
    with refused(wire.REASON_MALFORMED, "a settlement with counted times"):
        trial.settle(changed(trial.owed(deal), counted=[0, 1]))


def reckoning(trial: Trial) -> None:
    """A reckoning must reveal its contract's pledge, and the amount must cover its bonus."""
    deal = firm(trial)
    other, short = trial.owed(deal), trial.owed(deal)
    other.reckoning.pledge, short.reckoning.gain = b"", 1
    with refused(wire.REASON_MALFORMED, "a reckoning with another pledge"):
        trial.settle(other)
    with refused(wire.REASON_UNDERPAID, "a settlement short of its own reckoning"):
        trial.settle(short)


def refusals(trial: Trial) -> None:
    """Each refusal was signed, with its reason's gRPC status."""
    require(not trial.probe.bad_refusal, trial.probe.bad_refusal)
