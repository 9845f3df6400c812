"""What the answers so far say about the sellers' hidden types.

A seller's least price is its level times a shape, which says how that price grows with ε and N.
For each shape and cap, its answers confine the level to an interval. The sellers come from one
population with an unknown centre, spread and common cap, so each answer also informs the rest.
The posterior is summed over a grid of populations, then sampled exactly.

Levels are for a whole scope. An answer is read against what that seller was really offered, which
rounding may have raised far above its share of the round's price. Its answers in earlier
negotiations are read as rates, for today's rows.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from peer import ladder
from peer.base.types import Floats
from peer.game.offers import Offer
from peer.game.terms import Answer, Round, SellerProfile, lowest_price, owed, shares_at

Flags = NDArray[np.bool_]

_RUNGS = np.array(ladder.LADDER)
# Every shape is near 1 at these terms.
_USUAL_EPSILON, _USUAL_CROWD = 4, 3
# Leakage's share of the cost, the ε below which a minimum price binds, and the shape's prior in a
# population that sets only costs and in one that sets everything.
_LEAKAGE, _FLOOR, *_SHAPE_PRIORS = np.array(
    [
        (0.00, 0, 930, 12),
        (0.15, 0, 5, 13),
        (0.30, 0, 5, 13),
        (0.45, 0, 5, 13),
        (0.60, 0, 5, 12),
        (0.80, 0, 5, 11),
        (1.00, 0, 5, 8),
        (0.30, 2, 5, 3),
        (0.00, 3.5, 10, 3),
        (0.50, 4, 5, 3),
        (0.20, 6, 5, 3),
        (0.00, 8, 15, 6),
    ]
).T
_SHAPE_PRIOR = np.array(_SHAPE_PRIORS) / np.sum(_SHAPE_PRIORS, axis=1, keepdims=True)
# Log levels, relative to the learner's guess, follow Student's t with two degrees of freedom.
_CENTRES, _SPREADS = (
    grid.ravel() for grid in np.meshgrid(np.arange(-12, 8, 0.3), [0.15, 0.45, 1.1])
)
_CENTRE_PRIOR = -2.5 * np.log1p((_CENTRES / 2.5) ** 2 / 4)
# Sellers often keep one default cap. Then one refusal warns of the others', which saves rounds.
_COMMON_CAP_PRIOR = 0.4
_KEEPS_COMMON_CAP = 0.9
# The odds of a cap below a rung that the seller has sold at.
_LOWERED_CAP = 0.05
# A real shape lies between the listed ones, so answers may conflict by about this log ratio.
_SLACK = 0.02
_FAR = 60.0


@dataclass(frozen=True)
class Worlds:
    """Draws from the posterior. Each array has a row per world and a column per seller."""

    levels: Floats
    shapes: NDArray[np.intp]
    caps: Floats
    rounds: Sequence[Round]
    candidates: Sequence[SellerProfile]
    offered: Sequence[tuple[Floats, Floats]]  # for each round, the sellers' shares and own prices

    def least_prices(self, rungs: Sequence[float], crowds: Sequence[float]) -> Floats:
        """The least accepted round's price, infinite for none, by rung, N, world and seller."""
        epsilon, crowd = np.array(rungs)[:, None, None], np.array(crowds)[:, None]
        shares = shares_at(self.candidates, rungs)[:, None, None]
        amounts = np.take(_shapes(epsilon, crowd), self.shapes, axis=-1)
        amounts *= self.levels
        amounts -= 0.5  # So that the cheapest sellers are free.
        amounts *= shares
        np.ceil(amounts, out=amounts)
        amounts += np.where(epsilon > self.caps, np.inf, 0)[:, None]
        # Whatever the shape, no seller accepts worse terms than it refused, or the reverse.
        lowest = np.zeros((len(rungs), len(crowds), self.levels.shape[1]))
        highest = np.full_like(lowest, np.inf)
        for past, (share, offered) in zip(self.rounds, self.offered, strict=True):
            offer, accepted = past.offer, np.array(past.answers, dtype=bool)
            easier = (epsilon <= offer.epsilon) & (crowd <= offer.crowd)
            harder = (epsilon >= offer.epsilon) & (crowd >= offer.crowd)
            np.minimum(highest, offered, out=highest, where=easier & accepted)
            np.maximum(lowest, offered + 1, out=lowest, where=harder & (~accepted & (share > 0)))
            lowest[..., [answer is None for answer in past.answers]] = np.inf
        np.minimum(amounts, highest[:, :, None], out=amounts)
        np.maximum(amounts, lowest[:, :, None], out=amounts)
        return lowest_price(amounts, shares)


def sample_worlds(
    candidates: Sequence[SellerProfile],
    rounds: Sequence[Round],
    guess: float,
    count: int,
    rng: np.random.Generator,
) -> Worlds:
    """Draw `count` worlds. `guess` is a typical least price, good to a few orders of magnitude."""
    rows = np.maximum([candidate.rows for candidate in candidates], 1)
    units = max(guess, 0.5) * rows / np.median(rows)
    shares = shares_at(candidates, [past.offer.epsilon for past in rounds])
    offered = [(row, owed(past.offer.price, row)) for past, row in zip(rounds, shares, strict=True)]
    # Sellers that look alike and have answered alike are of one kind, which is worked out once.
    numbers: dict[Hashable, int] = {}
    known = zip(candidates, *(past.answers for past in rounds), strict=True)
    kinds = [numbers.setdefault(each, len(numbers)) for each in known]
    _, first, alike = np.unique(kinds, return_index=True, return_counts=True)
    low, high, fit = _intervals(candidates, units, rounds, offered, first)
    cap_prior = np.array([_cap_priors(candidates[seller]) for seller in first])

    ends, places = np.unique(np.array([low, high]), return_inverse=True)
    below = _cdf((ends[:, None] - _CENTRES) / _SPREADS)
    evidence = np.zeros((len(_SHAPE_PRIOR), cap_prior.shape[1], len(_CENTRES)))
    for kind, (start, end) in enumerate(places.swapaxes(0, 1)):
        mass = (below[end] - below[start]) * fit[kind, ..., None]
        evidence += alike[kind] * np.log(cap_prior[kind] @ np.tensordot(_SHAPE_PRIOR, mass, 1))
    evidence += _CENTRE_PRIOR
    evidence[:, :-1] += np.log(_COMMON_CAP_PRIOR / (1 - _COMMON_CAP_PRIOR) / len(_RUNGS))
    posterior = np.cumsum(np.exp(evidence - evidence.max()))
    drawn = np.searchsorted(posterior, _stratified(count, rng) * posterior[-1])
    style, common, population = np.unravel_index(drawn, evidence.shape)

    # The shape first, with the caps summed out, and then the cap.
    starts, stops = np.take(below.T[population], places, axis=1).swapaxes(0, 1)
    weights = (stops - starts) * fit
    weights *= cap_prior[:, common].swapaxes(0, 1)[:, :, None]
    shapes = _pick((weights @ np.ones(len(_RUNGS)) * _SHAPE_PRIOR[style][:, None])[:, kinds], rng)
    shaped = np.arange(count)[:, None], np.array(kinds), shapes
    caps = _pick(weights[shaped], rng)
    chosen = *shaped, caps
    offsets = _quantile(rng.uniform(starts[chosen], stops[chosen]))
    levels = units * np.exp(_CENTRES[population, None] + _SPREADS[population, None] * offsets)
    return Worlds(levels, shapes, _RUNGS[caps], rounds, candidates, offered)


def accepted_prices(
    candidates: Sequence[SellerProfile], rungs: Sequence[float], crowds: Sequence[float]
) -> Floats:
    """The round's price at the lowest rate that each has accepted before, by rung, N and seller."""
    epsilon, crowd = np.array(rungs)[:, None], np.array(crowds)
    prices = np.full((len(rungs), len(crowds), len(candidates)), np.inf)
    for seller, candidate in enumerate(candidates):
        for answer in candidate.earlier:
            covers = answer.accepted & (epsilon <= answer.epsilon) & (crowd <= answer.crowd)
            price, own = np.ceil(answer.rate * epsilon * candidate.rows), prices[..., seller]
            np.minimum(own, price, out=own, where=covers)
    return np.where(shares_at(candidates, rungs)[:, None] > 0, prices, np.inf)


def _shapes(epsilon: ArrayLike, crowd: ArrayLike) -> Floats:
    """Each shape at these terms, along the last axis."""
    growth = 1 + _LEAKAGE * (np.log1p(crowd) / np.log1p(_USUAL_CROWD) - 1)
    shapes: Floats = np.maximum(np.multiply(epsilon, growth), np.maximum(_FLOOR, 1e-3))
    shapes /= np.maximum(_FLOOR, _USUAL_EPSILON)
    return shapes


def _intervals(
    candidates: Sequence[SellerProfile],
    units: Floats,
    rounds: Sequence[Round],
    offered: Sequence[tuple[Floats, Floats]],
    sellers: NDArray[np.intp],
) -> tuple[Floats, Floats, Floats]:
    """Bounds on the log level, and how well the answers fit, by seller, shape and cap."""
    size = len(sellers), len(_LEAKAGE), len(_RUNGS)
    low, high, possible = np.full(size, -_FAR), np.full(size, _FAR), np.ones(size, dtype=bool)

    def confine(kinds: slice, offer: Offer | Answer, whole: Floats, yes: Flags, no: Flags) -> None:
        """By the answers to one offer, at each seller's price for a whole scope."""
        levels = (whole + 0.5) / units[sellers[kinds]]
        edge = np.log(levels[:, None] / _shapes(offer.epsilon, offer.crowd))[..., None]
        yes, no, within = yes[:, None, None], no[:, None, None], offer.epsilon <= _RUNGS
        np.minimum(high[kinds], edge, out=high[kinds], where=yes)
        np.maximum(low[kinds], edge, out=low[kinds], where=no & within)
        possible[kinds] &= within | ~yes

    for past, (share, amounts) in zip(rounds, offered, strict=True):
        asked = (share > 0) & [answer is not None for answer in past.answers]
        whole, yes = amounts / np.where(asked, share, 1), np.array(past.answers, dtype=bool)
        confine(slice(None), past.offer, whole[sellers], yes[sellers], (asked & ~yes)[sellers])
    for kind, candidate in enumerate(candidates[seller] for seller in sellers):
        for answer in candidate.earlier:
            whole = np.array([answer.rate * answer.epsilon * candidate.rows])
            yes = np.array([answer.accepted])
            confine(slice(kind, kind + 1), answer, whole, yes, ~yes)
    conflict = np.maximum(low - high, 0)
    padding = np.maximum(low - high + _SLACK / 4, 0) / 2
    return low - padding, high + padding, possible * (np.exp(-conflict / _SLACK) + 1e-9)


def _cap_priors(candidate: SellerProfile) -> Floats:
    """The prior over a seller's cap: a row for each common cap, and a last for having none."""
    least_cap = candidate.least_cap
    allowed = least_cap <= _RUNGS
    own = allowed / allowed.sum()
    if least_cap < ladder.LN10:  # By default, only a low cap makes a preview this low.
        own = (own + (least_cap == _RUNGS)) / 2
    priors = np.vstack([_KEEPS_COMMON_CAP * np.diag(allowed), np.zeros(len(_RUNGS))])
    priors += (1 - _KEEPS_COMMON_CAP) * own
    if candidate.held:
        priors *= np.where(max(candidate.held)[0] > _RUNGS, _LOWERED_CAP, 1)
    normalised: Floats = priors / priors.sum(axis=1, keepdims=True)
    return normalised


def _pick(weights: Floats, rng: np.random.Generator) -> NDArray[np.intp]:
    """An index along the last axis, drawn in proportion to the weights."""
    totals = np.cumsum(weights, axis=-1)
    picked: NDArray[np.intp] = np.sum(
        totals < rng.random((*totals.shape[:-1], 1)) * totals[..., -1:], axis=-1
    )
    return picked


def _stratified(count: int, rng: np.random.Generator) -> Floats:
    return (np.arange(count) + rng.random(count)) / count


def _cdf(t: Floats) -> Floats:
    share: Floats = 0.5 + t / (2 * np.sqrt(2 + t * t))
    return share


def _quantile(share: Floats) -> Floats:
    t: Floats = (2 * share - 1) / np.sqrt(2 * share * (1 - share))
    return t
