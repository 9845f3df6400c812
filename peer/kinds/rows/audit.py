"""Checks on a row seller's measurements. They accuse an honest one under 1 time in 4,000."""

import math

import numpy as np

from peer.base.types import Floats
from peer.kinds.rows.released import View
from peer.valuation.checks import Check, Verdict

# Answers are float32, so they agree to about 1e-6 of their size.
ROUNDING = 2e-5

_LEVEL_SIGMAS = 3.7
_EDGE_SIGMAS = 7.0  # the lowest eigenvalue of pure noise passes this with chance exp(-7² / 4)


def verdict(failed: bool, has_power: bool = True) -> Verdict:
    return Verdict.FAILED if failed else Verdict.PASSED if has_power else Verdict.NO_POWER


def dummy_level(view: View, real: int, dimension: int, grid_step: float) -> Check:
    """Unit rows have a total second moment of at most 1, and of radius² about their centre.

    The first `real` coordinates count for themselves, and the dummies for all other directions.
    """
    size = len(view.offset)
    weights = np.ones(size)
    weights[real:] = (dimension - real) / max(size - real, 1)
    noise = 2 * view.second_noise**2 * (weights @ weights)

    def excess(origin: Floats, limit: float) -> tuple[float, float]:
        moment = view.second + np.outer(origin, view.offset) + np.outer(view.offset, origin)
        moment += np.outer(origin, origin)
        variance = noise + np.sum((2 * view.offset_noise * weights * origin) ** 2)
        if size < dimension:
            # Dummies are a random sample of the directions, whose moments vary this much at most.
            unevenness = min(np.sum(moment[real:, real:] ** 2) * weights[-1] ** 2, limit**2)
            variance += 2.5 * unevenness * (dimension - size) / ((size - real) * (dimension - real))
        margin = _LEVEL_SIGMAS * math.sqrt(variance + (grid_step * limit) ** 2)
        # Rounding rows to the seller's grid adds a little variance.
        return float(weights @ np.diagonal(moment)), limit + margin + dimension * grid_step**2 / 4

    level, most = excess(view.centre, 1)
    spread, widest = excess(np.zeros(size), view.radius**2)
    variance = float(weights @ np.diagonal(view.covariance))
    has_power = variance > 1.5 * (most - 1)
    evidence = f"the total second moment is {level:.3f}; unit rows show at most {most:.3f}"
    if spread > widest and level <= most:
        evidence = (
            f"the second moment about the centre is {spread:.3f}; "
            f"rows within the stated radius show at most {widest:.3f}"
        )
    elif level <= most and not has_power:
        evidence += ", and this much noise could hide a doubled covariance"
    figures = {"level": level, "limit": most, "about_centre": spread, "limit_about_centre": widest}
    return Check(
        "dummy level", verdict(level > most or spread > widest, has_power), evidence, figures
    )


def overlap(view: View, shared: Floats, offset: Floats, second: Floats) -> Check:
    """A frozen draw gives the same moments on a subspace, whichever query it is part of."""
    expected = view.along(shared)
    gap = max(
        _relative(offset - expected.offset, view.offset),
        _relative(second - expected.second, view.second),
    )
    evidence = (
        f"two answers differ by {gap:.1e} of their size on the {len(shared)} directions that "
        f"they share; rounding explains up to {ROUNDING:.0e}"
    )
    return Check("overlap", verdict(gap > ROUNDING), evidence, {"gap": gap, "limit": ROUNDING})


def feasibility(view: View, name: str = "feasibility") -> Check:
    """Some rows must have these moments, to within the stated noise."""
    size = len(view.offset)
    if _relative(view.second - view.second.T, view.second) > ROUNDING:
        return Check(name, Verdict.FAILED, "the second moments are not symmetric, as any rows' are")
    length = float(np.linalg.norm(view.offset))
    longest = view.radius + view.offset_noise * (math.sqrt(size) + 6)
    if length > longest:
        evidence = f"the mean is {length:.3g} from the centre; the radius allows {longest:.3g}"
        return Check(name, Verdict.FAILED, evidence, {"offset": length, "limit": longest})

    # The moments of (w, z) are positive semi-definite, and this w evens out their noise.
    w = view.second_noise / view.offset_noise
    moments = np.block([[w**2, w * view.offset], [w * view.offset[:, None], view.second]])
    floor = view.second_noise * (2 * math.sqrt(size + 1) + _EDGE_SIGMAS)
    floor += ROUNDING * view.radius**2
    try:
        np.linalg.cholesky(moments + floor * np.eye(size + 1))
    except np.linalg.LinAlgError:
        lowest = float(np.linalg.eigvalsh(moments)[0])
        evidence = f"one direction's variance is {lowest:.3g}; the stated noise allows {-floor:.3g}"
        return Check(name, Verdict.FAILED, evidence, {"lowest": lowest, "limit": -floor})
    evidence = f"no direction's variance is below {-floor:.3g}, which the stated noise allows"
    return Check(name, Verdict.PASSED, evidence, {"limit": -floor})


def squares_range(count: int) -> tuple[float, float]:
    """A sum of `count` squared standard normals leaves each end under 1 time in 400,000."""
    surprise = 13
    width = 2 * math.sqrt(count * surprise)
    return max(count - width, 0), count + width + 2 * surprise


def _relative(difference: Floats, whole: Floats) -> float:
    return float(np.linalg.norm(difference)) / max(float(np.linalg.norm(whole)), 1e-30)
