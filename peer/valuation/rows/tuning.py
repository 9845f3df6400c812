"""Chooses the ridge, the trust in bought rows and the sellers to use, from training rows alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats
from peer.valuation.rows.models import Fit, Model, Own, Sample, fit

_RIDGES = (1e-3, 0.01, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 1e3, 1e5)
_USUAL_RIDGE = 2.0
_LOWER_TRUSTS = (0.25, 0.05)
_TOLERATED_LOSS = 0.1  # of the loss with no features at all


@dataclass(frozen=True)
class Tuned:
    fit: Fit
    ridge: float
    trust: float
    used: tuple[int, ...]  # the samples that the model draws on


def tune_alone(own: Own) -> Tuned:
    return _best(own, [], (), _RIDGES, 1)


def tune_as_given(x: Floats, y: NDArray[Any], classes: Sequence[str]) -> Tuned:
    """The learner's own model on its features as they are, not scaled to unit length."""
    centre, spread = x.mean(axis=0), np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), 1)
    tuned = tune_alone(Own((x - centre) / spread, y, classes))
    weights = tuned.fit.model.weights / spread
    model = Model(weights, tuned.fit.model.intercepts - weights @ centre)
    return replace(tuned, fit=replace(tuned.fit, model=model))


def needs_lengths(own: Own, alone: Tuned, as_given: Tuned) -> bool:
    """Whether unit length loses so much that no bought rows could make up for it."""
    shares = own.counts / own.counts.sum()
    unaided = 1 - shares @ shares if own.classes else own.y.var()
    lost = alone.fit.loss - as_given.fit.loss
    is_large = lost > max(as_given.fit.loss, _TOLERATED_LOSS * unaided)
    return is_large and _clearly_better(as_given.fit, alone.fit, errors=2.5)


def tune(own: Own, samples: Sequence[Sample], alone: Tuned) -> Tuned:
    """The best pooled model, or `alone` if leaving rows out shows no gain."""
    used = tuple(at for at, sample in enumerate(samples) if sample.counts.any())
    if not used:
        return alone
    best = _best(own, samples, used, _RIDGES, 1)
    for seller in used if len(used) > 1 else ():
        rest = tuple(at for at in best.used if at != seller)
        without = fit(own, [samples[at] for at in rest], best.ridge, 1)
        if rest and _clearly_better(without, best.fit):
            best = replace(best, fit=without, used=rest)
    if best.used != used:
        best = _best(own, samples, best.used, _RIDGES, 1)
    low, high = sorted((best.ridge, alone.ridge))
    ridges = [ridge for ridge in _RIDGES if low <= ridge <= high]
    for trust in _LOWER_TRUSTS:
        wary = _best(own, samples, best.used, ridges, trust)
        if _clearly_better(wary.fit, best.fit):
            best = wary
    return best if best.fit.loss <= alone.fit.loss else alone


def _best(
    own: Own,
    samples: Sequence[Sample],
    used: tuple[int, ...],
    ridges: Sequence[float],
    trust: float,
) -> Tuned:
    chosen = [samples[at] for at in used]
    fits = (Tuned(fit(own, chosen, ridge, trust), ridge, trust, used) for ridge in ridges)

    def handicapped(tuned: Tuned) -> tuple[float, float]:
        """With few rows an extreme ridge can win by luck, so it must win by more."""
        oddness = math.log10(tuned.ridge / _USUAL_RIDGE) ** 2
        return tuned.fit.loss * (1 + 0.3 * oddness / len(own.y)), oddness

    return min(fits, key=handicapped)


def _clearly_better(challenger: Fit, holder: Fit, errors: float = 1) -> bool:
    """By so many standard errors, since few rows make many small differences by chance."""
    gains = holder.losses - challenger.losses
    return len(gains) > 1 and bool(
        gains.mean() > errors * gains.std(ddof=1) / math.sqrt(len(gains))
    )
