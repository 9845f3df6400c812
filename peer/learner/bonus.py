"""What a purchase's deliveries earn above their prices.

Invariants:
- a bonus is only on a gain that can be told from none, less its standard error;
- a gain earns it once: not what an earlier purchase for the target reached, nor what was held;
- a seller is told its amount, and none of the figures behind it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from statistics import fmean
from typing import Any

from peer.base import money
from peer.home.events import Reckoned
from peer.home.holdings import Holding
from peer.home.home import Home
from peer.kinds.buying import Task
from peer.learner import history
from peer.learner.candidate import Candidate
from peer.learner.held import Held
from peer.learner.history import Run
from peer.models.loss import Loss
from peer.models.training import Training
from peer.protocol import envelope, reckoning
from peer.protocol.offers import is_ahead
from peer.protocol.states import State
from peer.v1 import market_pb2 as pb

VERSION = metadata.version("peermarket")
Shapley = dict[str, tuple[float, float]]  # by a holding's name: its value, and that one's error
_MOSTLY = 0.5  # of a holding: if more than this is new, its seller is a newcomer


def shapley_values(training: Training, sellers: Mapping[str, str]) -> Shapley:
    """Of these holdings, each given by name with its seller's id.

    The players are sellers, whose listings share alike. Any other holding is in every coalition.
    """
    players: dict[str, list[str]] = {}
    for name, seller in sellers.items():
        players.setdefault(seller, []).append(name)
    if not players:
        return {}
    values, errors = training.shapley(list(players.values()))
    return {
        name: (value / len(names), error / len(names))
        for names, value, error in zip(players.values(), values, errors, strict=True)
        for name in names
    }


@dataclass(frozen=True)
class Claim:
    """What the waiting deliveries may be paid a bonus on."""

    loss: Loss
    share: float  # of the sure gain, that is new
    weights: dict[Candidate, float]  # by which they divide it
    shapley: Shapley
    samples: int  # what this run's samples of the holdings in use cost


def claim(
    home: Home,
    run: Run,
    task: Task[Any],
    training: Training,
    used: dict[Candidate, Held],
    shapley: Shapley,
) -> Claim:
    """`used` is what the model read, the waiting deliveries included."""
    loss, weights = training.loss, {each: 0.0 for each in used if each.delivery}
    samples = sum(deal.owed for each in used for deal in each.deals if deal.state is State.SETTLED)
    # How early a row was published is its seller's word, until a forecast has waited for it.
    earning = [each for each in weights if not is_ahead(each.listing)]
    if not (run.settings.bonus and earning and loss.sure_gain):
        return Claim(loss, 0, weights, shapley, samples)
    earlier = _held_before(used, earning, history.samples(home))
    had = task.train(earlier).loss.gain - loss.gain_error if earlier else 0
    mark = max(_best_sure_gain(home, run, loss), had)
    share = max(1 - mark / loss.sure_gain, 0) * training.lasting_share()
    weights |= _weights(training, used, earning, shapley)
    return Claim(loss, share, weights, shapley, samples)


def settlements(home: Home, run: Run, claimed: Claim) -> dict[Candidate, pb.Settlement]:
    """Work out the amounts, and record how. Call it in the transaction that signs them."""
    candidates, settings = list(claimed.weights), run.settings
    prices = [each.deal.contract.offer.price for each in candidates]
    weights = list(claimed.weights.values())
    owed = sum(deal.owed for deal in history.deals_of(home, run.id))
    budget = reckoning.budget_for(money.to_minor(settings.budget or 0), claimed.share)
    held_back = max(budget - owed - home.deals.room(), 0)
    shared = pb.Reckoning(
        pledge=history.pledged(home, run.id).message(),
        gain=claimed.loss.gain,
        gain_error=claimed.loss.gain_error,
        share=claimed.share,
        prices=sum(prices),
        samples=claimed.samples,
        elsewhere=owed - sum(prices) + held_back,
        release=VERSION,
    )
    amounts = reckoning.amounts(shared, settings.bonus, prices, weights, settings.mechanism)
    settled = {}
    for candidate, amount, weight in zip(candidates, amounts, weights, strict=True):
        shared.weight, shared.shapley = (
            weight / (sum(weights) or 1),
            claimed.shapley[candidate.name][0],
        )
        figures = shared.SerializeToString()
        Reckoned().record(home.ledger, candidate.card.id, candidate.deal.id, figures)
        settled[candidate] = pb.Settlement(amount=amount, reckoning_digest=envelope.digest(figures))
    return settled


def _best_sure_gain(home: Home, run: Run, loss: Loss) -> float:
    """The high-water mark: each target's, of other purchases that bought more than samples."""
    others = (history.load(home, other) for other in history.finished(home) if other != run.id)
    gains = [
        {name: result.loss.sure_gain_of(name) for name in _targets(earlier, result.loss)}
        for earlier, result in others
        if result.loss and result.epsilon
    ]
    return fmean(
        max((each[name] for each in gains if name in each), default=0)
        for name in _targets(run, loss)
    )


def _targets(run: Run, loss: Loss) -> list[str]:
    return [name.casefold() for name in loss.targets or [run.target or ""]]


def _held_before(
    used: dict[Candidate, Held], earning: Sequence[Candidate], samples: set[str]
) -> dict[str, Holding]:
    """What the model would read without the data that earns. Mere samples have earned nothing."""
    before = {}
    for candidate, held in used.items():
        holding = held.holding.without(
            {deal.id for deal in candidate.deals if candidate in earning}
        )
        if not samples.issuperset(holding.deals):
            before[candidate.name] = holding
    return before


def _weights(
    training: Training, used: dict[Candidate, Held], earning: Sequence[Candidate], shapley: Shapley
) -> dict[Candidate, float]:
    """The new part of each Shapley value.

    A newcomer that only repeats a held seller would take half of that one's value. So the
    newcomers play among themselves, with all the others in every coalition.
    """
    new = {each: _new_share(each, used[each]) for each in earning}
    newcomers = {each.name: each.card.id for each in earning if new[each] > _MOSTLY}
    if len(newcomers) < len(used):
        shapley = shapley | shapley_values(training, newcomers)
    return {each: max(shapley[each.name][0], 0) * new[each] for each in earning}


def _new_share(candidate: Candidate, held: Held) -> float:
    """The part of a holding, in rows times ε, that this run paid for."""
    deals = [deal for deal in candidate.deals if deal.id in held.holding.deals]
    offers = [(deal.opening.new, deal.contract.offer) for deal in deals]
    paid_for = sum(offer.rows * offer.epsilon if new is None else new for new, offer in offers)
    return min(paid_for / (held.count().held or 1), 1)
