"""Checks on a row seller's measurements and deliveries.

Those on measurements accuse an honest seller under 1 time in 4,000.
"""

import math
from dataclasses import replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from peer.base.types import Floats
from peer.kinds.rows.linear import OwnRows, SourceMoments, typical_variance
from peer.kinds.rows.released import DeliveredMoments, View, squares_range
from peer.valuation.checks import Check, Verdict

# Answers are float32, so they agree to about 1e-6 of their size.
ROUNDING = 2e-5

_LEVEL_SIGMAS = 3.7
_EDGE_SIGMAS = 7.0  # the lowest eigenvalue of pure noise passes this with chance exp(-7² / 4)

_PROBE_DIRECTIONS = 128

# Labels pass if they agree so many standard errors better than shuffled ones, and at least so well
# beside true ones: a large seller would otherwise pass with nearly all of them shuffled.
_CHANCE_SIGMAS, _LEAST_AGREEMENT = 3.5, 0.1
# They fail only if the own rows show, by so many standard errors, that true ones would agree.
_ASSURED_SIGMAS = 2.5
_SPARE_ROWS = 8  # beyond one for each class. With fewer, that standard error is itself luck
_MOST_ROWS = 1_000  # each is paired with every other
RENUMBERED = "renumbered"  # a figure of the check on labels: their agreement in the best order


def _verdict(failed: bool, has_power: bool = True) -> Verdict:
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
        "dummy level", _verdict(level > most or spread > widest, has_power), evidence, figures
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
    return Check("overlap", _verdict(gap > ROUNDING), evidence, {"gap": gap, "limit": ROUNDING})


def feasibility(view: View, name: str = "feasibility") -> Check:
    """Some rows must have these moments, to within the stated noise."""
    size = len(view.offset)
    if _relative(view.second - view.second.T, view.second) > ROUNDING:
        return Check(name, Verdict.FAILED, "the second moments are not symmetric, as any rows' are")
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


def _relative(difference: Floats, whole: Floats) -> float:
    return float(np.linalg.norm(difference)) / max(float(np.linalg.norm(whole)), 1e-30)


def consistency(
    shown: View, bought: DeliveredMoments, basis: Floats, real: int, grid_step: float
) -> Check:
    """The delivery must be a rung of the measured draw, with the agreed noise and no more."""
    whole = feasibility(bought.view, "delivery")
    if whole.verdict is Verdict.FAILED:
        return whole
    size, dimension = basis.shape
    if size < dimension:
        # The measurement says nothing of the directions that it left out.
        level = dummy_level(bought.view, dimension, dimension, grid_step)
        if level.verdict is Verdict.FAILED:
            return replace(level, name="delivery")
    delivered = bought.view.along(basis)
    clean, noisy = sorted((shown, delivered), key=lambda view: view.second_noise)
    # In units of the noisier rung's noise, the step between rungs is white noise of this size.
    step = math.sqrt(1 - (clean.second_noise / noisy.second_noise) ** 2)

    def entries(view: View, count: int) -> Floats:
        # Each off-diagonal entry comes twice, so halving the squares gives independent terms.
        second = view.second[:count, :count].ravel() / (math.sqrt(2) * noisy.second_noise)
        return np.concatenate([view.offset[:count] / noisy.offset_noise, second])

    slack = ROUNDING * float(np.linalg.norm(entries(clean, size)))
    # Rows of a like kind differ mostly along the real directions, which the rest would drown.
    for count, where in ((real, "the real directions"), (size, "all measured directions")):
        added = entries(noisy, count) - entries(clean, count)
        terms = count * (count + 3) // 2
        low, high = (step * math.sqrt(end) for end in squares_range(terms))
        gap = float(np.linalg.norm(added))
        figures = {"gap": gap, "least": max(low - slack, 0), "most": high + slack}
        evidence = (
            f"on {where}, delivery and measurement are {gap:.4g} noise units apart; "
            f"at the agreed ε they are {figures['least']:.4g} to {figures['most']:.4g} apart"
        )
        if not low - slack <= gap <= high + slack:
            return Check("delivery", Verdict.FAILED, evidence, figures)
    if _is_correlated(clean, noisy, step, slack):
        evidence = "delivery and measurement differ by something other than independent noise"
        return Check("delivery", Verdict.FAILED, evidence, figures)
    if fault := _label_fault(bought):
        return Check("delivery", Verdict.FAILED, fault, figures)
    return Check("delivery", Verdict.PASSED, evidence, figures)


def _is_correlated(clean: View, noisy: View, step: float, slack: float) -> bool:
    """Noise mixed into the cleaner rung, to fake the right gap, shows in that gap."""
    block = np.s_[-_PROBE_DIRECTIONS:, -_PROBE_DIRECTIONS:]
    added = (noisy.second[block] - clean.second[block]) / (math.sqrt(2) * noisy.second_noise)
    # Large eigenvalues are the rows' own, and would drown the noise that is looked for.
    values, vectors = np.linalg.eigh(clean.second[block] / noisy.second_noise)
    values = np.minimum(values, math.sqrt(len(values)))
    probe = (vectors * (values - values.mean())) @ vectors.T
    return bool(abs(np.sum(added * probe)) > (5 * step + slack) * np.linalg.norm(probe))


def _label_fault(bought: DeliveredMoments) -> str | None:
    view, (outputs, dimension) = bought.view, bought.cross.shape
    longest = view.radius + bought.cross_noise * (math.sqrt(bought.cross.size) + 6)
    largest = 1 + bought.totals_noise * (math.sqrt(outputs) + 6)
    if np.linalg.norm(bought.cross) > longest or np.linalg.norm(bought.totals) > largest + ROUNDING:
        return "the label moments are larger than any rows within the stated radius could give"
    if not bought.classes:
        return None
    noise = math.sqrt(outputs * bought.cross_noise**2 + view.offset_noise**2)
    gap = np.linalg.norm(bought.cross.sum(axis=0) - view.offset)
    if gap > noise * math.sqrt(squares_range(dimension)[1]) + ROUNDING:
        return "the classes' moments do not add up to the rows' mean, within the agreed noise"
    if abs(bought.totals.sum() - 1) > 5 * math.sqrt(outputs) * bought.totals_noise + ROUNDING:
        return "the classes' shares do not add up to 1, within the agreed noise"
    return None


def labels(
    own: OwnRows,
    sample: SourceMoments,
    target_range: tuple[float, float] | None,
    alike: bool,
    numbered: bool = False,
) -> Check:
    """The seller's labels must tell the learner's rows apart better than shuffled labels would.

    Agreement is the inner product of the two sides' label moments, after whitening. The learner's
    agreement with itself, each row against the others, shows what true labels would reach.
    `alike` says that true labels would mean what the learner's do, as the rows are alike.
    `numbered` says that the names are numbers, which honest peers may give in different orders.
    """
    rows = np.random.default_rng(0).permutation(len(own.y))
    if own.persons is not None:  # the test takes its rows to be independent
        rows = rows[np.sort(np.unique(own.persons[rows], return_index=True)[1])]
    is_shared = (sample.counts > 0) & (own.counts > 1)
    rows = rows[is_shared[own.groups[rows]]][:_MOST_ROWS]
    count, groups = len(rows), own.groups[rows]
    # The seller's targets were clipped, which leaves them less to agree with.
    y = np.clip(own.y[rows], *target_range) if target_range else own.y[rows]
    if count < len(np.unique(groups)) + _SPARE_ROWS or np.ptp(y) == 0:
        return Check("labels", Verdict.NO_POWER, "too few training rows share the seller's labels")
    x = own.x[rows] - own.x[rows].mean(axis=0)
    if own.classes:
        present = np.unique(y)
        t = (y[:, None] == present).astype(np.float64)
        scales = t.mean(axis=0)
        theirs, noise = sample.moments[present], sample.noise[present]
        shuffled = 1 / sample.counts[present]
    else:
        t, scales = y[:, None], y.var(keepdims=True)
        theirs, noise = sample.moments / scales, sample.noise / scales**2
        shuffled = 1 / (sample.counts * scales)
    t = t - t.mean(axis=0)

    spread = sample.covariance + x.T @ x / count
    whiten = np.linalg.inv(spread + typical_variance(spread) * np.eye(len(spread)))
    white = x @ whiten
    weights = t.T @ white / count
    agreement = float(np.sum(weights * theirs))
    chance = math.sqrt(
        shuffled @ np.sum(weights @ spread * weights, axis=1) / 2
        + noise @ np.sum(weights**2, axis=1)
    )
    pairs = (t / scales) @ t.T * (white @ x.T)
    per_row = (pairs.sum(axis=1) - np.diagonal(pairs)) / (count - 1)
    expected = float(per_row.mean())
    # The classes' sizes are given, so only the spread within each adds to the error.
    usual = np.bincount(groups, per_row) / np.maximum(np.bincount(groups), 1)
    # Each row enters on both sides of a pair, which doubles the standard error.
    error = 2 * math.sqrt(np.sum((per_row - usual[groups]) ** 2) / (count - len(scales)) / count)
    assured = expected - _ASSURED_SIGMAS * error

    bar = max(_CHANCE_SIGMAS * chance, _LEAST_AGREEMENT * expected)
    figures = {"agreement": agreement, "shuffled": bar, "expected": expected}
    evidence = (
        f"the labels' agreement with the training rows is {agreement:.3g}; "
        f"shuffled labels reach {bar:.3g}, and true ones about {expected:.3g}"
    )
    if numbered:
        pairings = weights @ theirs.T
        best = float(pairings[linear_sum_assignment(pairings, maximize=True)].sum())
        luck = chance * (_CHANCE_SIGMAS + math.sqrt(2 * math.lgamma(len(scales) + 1)))
        if best > luck and best - agreement > max(best / 3, expected / 4):
            evidence += f", but {best:.3g} if its classes are numbered in another order"
            return Check("labels", Verdict.NO_POWER, evidence, figures | {RENUMBERED: best})
    if agreement > bar:
        return Check("labels", Verdict.PASSED, evidence, figures)
    contrasts = theirs - scales @ theirs if own.classes else theirs
    structure = scales @ (np.sum(contrasts @ whiten * contrasts, axis=1) - noise * np.trace(whiten))
    if not alike and structure > expected / 4:
        evidence += ", but they do describe the seller's own rows"
        return Check("labels", Verdict.NO_POWER, evidence, figures)
    too_low = assured > 0 and agreement + 3 * chance < assured / 2
    if not too_low:
        evidence += ", which is too uncertain to tell them apart"
    return Check("labels", _verdict(too_low, has_power=False), evidence, figures)
