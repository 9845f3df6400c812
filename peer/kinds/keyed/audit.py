"""Whether newly delivered slots are like those that were shown before.

A hash puts each person in a slot. So in an honest table, the persons in any two sets of slots have
each code equally often, and with the same traits.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.stats import chi2

from peer.base.types import Floats
from peer.kinds.keyed.effects import whitened
from peer.models.linear import centre_and_scale
from peer.models.objectives import Targets
from peer.valuation.checks import Check, Verdict

Mask = NDArray[np.bool_]

_NAME = "as shown"
_FALSE_ALARMS = 1e-5 / 4  # for each of the four comparisons
_FEWEST_PERSONS = 50
_STEADYING_PERSONS = 200
# With few positives the tail is a binomial's, and the alarm rises by this over their number.
_SKEW = 12


def traits(x: Floats, y: Targets, classes: int) -> Floats:
    """[person, trait]: the target, and what the learner's own features say of it."""
    target = whitened(np.eye(classes)[y], 1) if classes else whitened(y[:, None], 1).clip(-4, 4)
    centre, scale = centre_and_scale(x)
    z = np.nan_to_num((x - centre) / scale).clip(-4, 4)
    fitted = z @ np.linalg.solve(z.T @ z + np.eye(z.shape[1]), z.T @ target)
    return np.hstack([target, whitened(fitted, 1)])


def as_shown(shown: Floats, came: Floats, is_finer: Mask, traits: Floats) -> Check:
    """`shown` and `came` are each person's chances of each code at one rung, or 0 if it is unread.

    `is_finer` marks those who came at a higher rung than they were shown at.
    """
    old, new = shown.any(axis=1), came.any(axis=1) & ~shown.any(axis=1)
    counts = int(old.sum()), int(new.sum())
    if min(counts) < _FEWEST_PERSONS:
        return Check(_NAME, Verdict.NO_POWER, "too few of your ids are in its parts to compare")
    best = np.where((is_finer | new)[:, None], came, shown)
    codes = np.eye(best.shape[1]) - best[old | new].mean(axis=0)  # [code, feature]
    kurtosis = float(np.max(np.mean(traits**4, axis=0)))
    tried = []
    for outputs, skew in ((np.ones((len(traits), 1)), 0), (traits, _SKEW * kurtosis)):
        # The spread if each person had one code, and that of the delivered chances, which is less.
        coarse = sum(
            np.kron(np.outer(code, code), outputs.T * chance @ outputs)
            for code, chance in zip(codes, best.T, strict=True)
        ) / sum(counts)
        later = _terms(came[new] @ codes, outputs[new])
        fine = (later.T @ later + _STEADYING_PERSONS * coarse) / (counts[1] + _STEADYING_PERSONS)
        alarm = chi2.isf(_FALSE_ALARMS, (len(codes) - 1) * outputs.shape[1])
        # A liar decides whether the finer codes of what it showed are true, so both are tried.
        for chances, finer in ((shown, 0.0), (best, float(is_finer[old].mean()))):
            gap = _terms(chances[old] @ codes, outputs[old]).mean(axis=0) - later.mean(axis=0)
            spread = (coarse + finer * (fine - coarse)) / counts[0] + fine / counts[1]
            found = gap @ np.linalg.pinv(spread, 1e-9, hermitian=True) @ gap
            tried.append((float(found), float(alarm * (1 + skew / min(counts)))))
    found, alarm = max(tried, key=lambda each: each[0] / each[1])
    evidence = (
        f"on your own ids, the new slots differ from those shown before by χ² = {found:.1f}, and "
        f"an honest table stays under {alarm:.1f}"
    )
    verdict = Verdict.FAILED if found > alarm else Verdict.PASSED
    return Check(_NAME, verdict, evidence, {"share of alarm": found / alarm})


def _terms(features: Floats, outputs: Floats) -> Floats:
    return (features[:, :, None] * outputs[:, None]).reshape(len(outputs), -1)
