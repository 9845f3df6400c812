"""Dividing a purchase's pay. The bonus is for the sure gain, and only for the new share."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from peer.home.settings import LearnerSettings
from peer.kinds.buying import Task, Training
from peer.learner import shortlist
from peer.learner.held import Held
from peer.learner.history import Run
from peer.learner.lot import Lot
from peer.protocol import reckoning
from peer.protocol.scopes import HELD_AT, Count
from peer.protocol.states import State
from peer.v1 import market_pb2 as pb

_MOSTLY = 0.5  # of a holding: if more than this is new, its seller is a newcomer


@runtime_checkable
class Refitting(Protocol):
    """A training whose stored model may gain far less than the one that was scored."""

    def lasting_share(self) -> float: ...


def attribute(training: Training, lots: Sequence[Lot]) -> None:
    """Give each lot its Shapley value. The players are sellers, whose listings share alike."""
    players: dict[str, list[Lot]] = {}
    for lot in lots:
        players.setdefault(lot.card.id, []).append(lot)
    if players:
        values, errors = training.shapley([[lot.name for lot in own] for own in players.values()])
        for own, value, error in zip(players.values(), values, errors, strict=True):
            for lot in own:
                lot.shapley, lot.shapley_error = value / len(own), error / len(own)


def settlements(
    task: Task[Any],
    run: Run,
    pledge: bytes,
    training: Training,
    used: dict[Lot, Held],
    elsewhere: int,
) -> dict[Lot, pb.Settlement]:
    """What each waiting delivery earns. `used` is what the model read, those deliveries included.

    `elsewhere` is the rest of the run's money: what samples cost, and what open deals may yet.
    """
    waiting, settings = [lot for lot in used if lot.delivery], run.settings
    prices = [lot.deal.contract.offer.price for lot in waiting]
    new = {lot: _new_share(task, settings, lot, used[lot]) for lot in waiting}
    weights = _weights(task, training, used, new)
    shared = pb.Reckoning(
        pledge=pledge,
        gain=training.loss.gain,
        gain_error=training.loss.gain_error,
        share=min(sum(weights) / (sum(max(lot.shapley, 0) for lot in used) or 1), 1),
        prices=sum(prices),
        samples=sum(d.owed for lot in used for d in lot.deals if d.state is State.SETTLED),
        elsewhere=elsewhere,
    )
    pay = reckoning.amounts(shared, settings.bonus, prices, weights, settings.mechanism)
    owed = {}
    for lot, amount, weight in zip(waiting, pay, weights, strict=True):
        owed[lot] = pb.Settlement(amount=amount, shapley=lot.shapley)
        if lot.deal.contract.pledge:
            owed[lot].reckoning.CopyFrom(shared)
            owed[lot].reckoning.weight = weight / (sum(weights) or 1)
    return owed


def _weights(
    task: Task[Any], training: Training, used: dict[Lot, Held], new: dict[Lot, float]
) -> list[float]:
    """The new part of each Shapley value, as far as it adds to what has been paid for.

    A seller that only repeats a held one takes half of its Shapley value. So newcomers share at
    most what they add to all the others, and those bought from again what they add to the rest.
    """
    weights = {lot: max(lot.shapley, 0) * share for lot, share in new.items()}
    # A sample that this run bought has earned no bonus, so it takes nothing from theirs.
    paid_for = {
        lot: held.holding
        for lot, held in used.items()
        if set(held.holding.deals) - {deal.id for deal in lot.deals}
    }
    newcomers = [lot for lot, share in new.items() if share > _MOSTLY]
    gain = training.loss.gain
    for tier in filter(None, (newcomers, [lot for lot in new if lot not in newcomers])):
        paid_for = {lot: holding for lot, holding in paid_for.items() if lot not in tier}
        if not paid_for or not any(weights.values()):
            break
        without = max(task.train({lot.name: each for lot, each in paid_for.items()}).loss.gain, 0)
        added, gain = gain - without, without
        claimed = sum(weights[lot] for lot in tier) or 1
        for lot in tier:
            weights[lot] *= min(max(added, 0) / claimed, 1)
    lasting = training.lasting_share() if isinstance(training, Refitting) else 1
    return [weight * lasting for weight in weights.values()]


def _new_share(task: Task[Any], settings: LearnerSettings, lot: Lot, held: Held) -> float:
    """The part of a holding that this run paid for: by ε, or by predicted gain if that is less."""
    spans = task.wanted(lot.listing) | shortlist.wanted(task, settings, lot.listing)
    deals = [deal for deal in lot.deals if deal.id in held.holding.deals]
    before, after = held.count(spans, without={deal.id for deal in deals}), held.count(spans)
    offers = [(deal.opening.new, deal.contract.offer) for deal in deals]
    paid_for = sum(offer.rows * offer.epsilon if new is None else new for new, offer in offers)
    share = min(paid_for / (after.held or 1), 1)
    if not before.held:
        return share
    # Halving the noise on rows that are held adds far less than the rows themselves did.
    gain = task.appraise([lot.measurement]).gain

    def worth(count: Count) -> float:
        return sum(n * gain({0: at}) for n, at in zip(count.rows, HELD_AT, strict=True) if n and at)

    whole = worth(after)
    return min(share, max(1 - worth(before) / whole, 0)) if whole > 0 else share
