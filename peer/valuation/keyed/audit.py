"""Whether newly delivered slots tell as much as those that were shown before."""

import numpy as np
from scipy.stats import chi2

from peer.base.types import Floats
from peer.valuation.checks import Check, Verdict

FALSE_ALARMS = 1e-5
_NAME = "as shown"
_FEWEST_PERSONS = 50
_MOST_OUTPUTS = 2


def as_shown(shown: Floats, new: Floats, shown_errors: Floats, new_errors: Floats) -> Check:
    """`shown` and `new` are two groups of persons' chances of each code at one rung.

    A hash put each person in its group. So in an honest table both groups have the codes equally
    often, and with the same errors of the own model.
    """
    if min(len(shown), len(new)) < _FEWEST_PERSONS:
        return Check(
            _NAME, Verdict.NO_POWER, "too few of your ids are in its parts to compare them"
        )
    chances = np.vstack([shown, new])
    errors = np.vstack([shown_errors, new_errors])[:, -_MOST_OUTPUTS:]
    outputs = np.column_stack([np.ones(len(errors)), errors])
    codes = np.eye(chances.shape[1]) - chances.mean(axis=0)  # [code, feature]
    terms = ((chances @ codes)[:, :, None] * outputs[:, None]).reshape(len(errors), -1)
    # As if each person had one code, which can only overstate the spread.
    spread = sum(
        np.kron(np.outer(code, code), outputs.T * chance @ outputs)
        for code, chance in zip(codes, chances.T, strict=True)
    ) / len(errors)
    before, after = terms[: len(shown)].mean(axis=0), terms[len(shown) :].mean(axis=0)
    inverse = np.linalg.pinv(spread * (1 / len(shown) + 1 / len(new)), 1e-9, hermitian=True)
    found = float((before - after) @ inverse @ (before - after))
    alarm = float(chi2.isf(FALSE_ALARMS, (len(codes) - 1) * outputs.shape[1]))
    evidence = (
        f"on your own ids, the new slots differ from those shown before by χ² = {found:.1f}, and "
        f"an honest table stays under {alarm:.1f}"
    )
    verdict = Verdict.FAILED if found > alarm else Verdict.PASSED
    return Check(_NAME, verdict, evidence, {"share of alarm": found / alarm})
