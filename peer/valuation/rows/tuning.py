"""Chooses the ridge, the trust in bought rows and the sellers to use, from training rows alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from peer.valuation.rows.models import Fit, Own, Sample, fit

_RIDGES = (1e-3, 0.01, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 1e3, 1e5)
_USUAL_RIDGE = 2.0
_LOWER_TRUSTS = (0.25, 0.05)


@dataclass(frozen=True)
class Tuned:
    fit: Fit
    ridge: float
    trust: float
    used: tuple[int, ...]  # the samples that the model draws on


def tune_alone(own: Own) -> Tuned:
    return _best(own, [], (), _RIDGES, 1)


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


def _clearly_better(challenger: Fit, holder: Fit) -> bool:
    """By more than one standard error, since few rows make many small differences by chance."""
    gains = holder.losses - challenger.losses
    return len(gains) > 1 and bool(gains.mean() > gains.std(ddof=1) / math.sqrt(len(gains)))
