"""Auditing a keyed listing's preview and deliveries.

A hash puts each person in a slot. So in an honest table, the persons in any two sets of slots have
each code equally often, and with the same traits.
"""

import math

import numpy as np
from scipy.stats import binom, chi2

from peer import ladder
from peer.base.types import Floats
from peer.kinds.keyed.effects import whitened
from peer.kinds.keyed.held import Seen
from peer.kinds.keyed.problem import KeyedProblem
from peer.kinds.keyed.readings import CODES, SYMBOLS, UNSEEN, first_symbol, rungs_of
from peer.kinds.keyed.wire import Edition, Records
from peer.models.linear import Mask, centre_and_scale
from peer.models.objectives import Targets
from peer.privacy import slots
from peer.privacy.response import Noise
from peer.valuation.checks import Check, Verdict

_FALSE_ALARMS = 1e-7
_MOST_PERSONS = 2**17
_MISCOUNT = -math.log(_FALSE_ALARMS) / slots.COUNT_EPSILON  # the most that an honest count is off
_AS_SHOWN = "as shown"
_COMPARISON_ALARMS = 1e-5 / 4  # for each of the four comparisons
_FEWEST_PERSONS = 50
# A spread that is taken from a few persons may miss the positives, and raise a false alarm. So it
# is moved towards its upper bound, as if by so many more.
_STEADYING_PERSONS = 200
# With few positives the tail is a binomial's, and the alarm rises by this over their number.
_SKEW = 12
_FARTHEST = 4  # standard deviations, or outliers would hide any lie


def occupancy(edition: Edition, records: Records) -> Check:
    """Too few cells betray a padded count, and too many more noise than the rung has."""
    shown = slots.chances(edition.noise, records.rung)
    codes = records.codes[edition.span.hold(records.keys)]  # changes may have any number
    cells, total = slots.cells_at(edition.noise, records.rung), codes.size
    found = int(np.count_nonzero(codes < cells))
    of_cell, of_nobody = shown[[0, -1], :cells].sum(axis=1)

    def chance(persons: float) -> float:
        filled = slots.occupied(max(persons, 0) / edition.records / edition.width)
        return float(filled * of_cell + (1 - filled) * of_nobody)

    least = int(binom.ppf(_FALSE_ALARMS, total, chance(edition.records - _MISCOUNT)))
    most = int(binom.isf(_FALSE_ALARMS, total, chance(edition.records + _MISCOUNT)))
    verdict = Verdict.PASSED if least > total * of_nobody else Verdict.NO_POWER
    return Check(
        "occupancy",
        verdict if least <= found <= most else Verdict.FAILED,
        f"{found:,} of {total:,} slots show a cell, and an honest table of {edition.records:,} ids "
        f"has {least:,} to {most:,}",
    )


def one_draw(before: Seen, records: Records) -> Check:
    """Where a slot was seen before, the lower rung's code must come of the higher one's."""
    _, old, new = np.intersect1d(before.keys, records.keys, return_indices=True)
    rungs, agreed, due, least = rungs_of(before.symbols[old, 0]), 0, 0.0, 1.0
    for rung in np.unique(rungs).tolist():
        pair = [
            (rung, before.symbols[old[rungs == rung]] % CODES),
            (records.rung, records.codes[new[rungs == rung]]),
        ]
        (lower, coarse), (higher, fine) = sorted(pair, key=lambda each: each[0])
        step = slots.step(before.edition.noise, higher, lower)
        same = int(np.count_nonzero(fine // (len(step) // step.shape[1]) == coarse))
        agreed, due = agreed + same, due + fine.size * step.max()
        least = min(least, binom.cdf(same, fine.size, step.max()))
    if not due:
        return Check("one draw", Verdict.NO_POWER, "none of its slots was seen before")
    return Check(
        "one draw",
        Verdict.FAILED if least < _FALSE_ALARMS else Verdict.PASSED,
        f"{agreed:,} slots agree with what was seen before, and one draw gives about {due:,.0f}",
    )


def as_shown(before: Seen, records: Records, own: KeyedProblem) -> Check:
    """Held-out targets count here, since no honest seller's fate turns on them."""
    rows, ids = own.firsts[:_MOST_PERSONS], own.ids[:_MOST_PERSONS]
    shown, came = before.look_up(ids), Seen.nothing(before.edition).plus(records).look_up(ids)
    lowest = float(rungs_of(shown[shown != UNSEEN]).min(initial=records.rung))
    table = _brought_down(before.edition.noise, lowest)
    traits = traits_of(own.x[rows], own.y[rows], len(own.classes))
    return compare(table[shown], table[came], rungs_of(came) > rungs_of(shown), traits)


def _brought_down(noise: Noise, lowest: float) -> Floats:
    """Each symbol's chances of each code at a rung that is no higher."""
    table = np.zeros((SYMBOLS, noise.channels[lowest].levels))
    for rung in ladder.LADDER[ladder.LADDER.index(lowest) :]:
        step = slots.step(noise, rung, lowest)
        table[first_symbol(rung) :][: len(step)] = step
    return table


def traits_of(x: Floats, y: Targets, classes: int) -> Floats:
    """[person, trait]: the target, and what the own features say of it, which is less noisy."""
    target = whitened(np.eye(classes)[y] if classes else y[:, None], 1)
    target = target if classes else target.clip(-_FARTHEST, _FARTHEST)
    centre, scale = centre_and_scale(x)
    z = np.nan_to_num((x - centre) / scale).clip(-_FARTHEST, _FARTHEST)
    fitted = z @ np.linalg.solve(z.T @ z + np.eye(z.shape[1]), z.T @ target)
    return np.hstack([target, whitened(fitted, 1)])


def compare(shown: Floats, came: Floats, is_finer: Mask, traits: Floats) -> Check:
    """`shown` and `came` are each person's chances of each code at one rung, or 0 if it is unread.

    `is_finer` marks those who came at a higher rung than they were shown at.
    """
    old, new = shown.any(axis=1), came.any(axis=1) & ~shown.any(axis=1)
    counts = int(old.sum()), int(new.sum())
    if min(counts) < _FEWEST_PERSONS:
        return Check(_AS_SHOWN, Verdict.NO_POWER, "too few of your ids are in its parts to compare")
    best = np.where((is_finer | new)[:, None], came, shown)
    codes = np.eye(best.shape[1]) - best[old | new].mean(axis=0)  # [code, feature]
    kurtosis = float(np.max(np.mean(traits**4, axis=0)))
    tried = []
    # The codes by themselves show other ids, and with the traits they show others' cells.
    for outputs, skew in ((np.ones((len(traits), 1)), 0), (traits, _SKEW * kurtosis)):
        # The spread if each person had one code, and that of the delivered chances, which is less.
        coarse = sum(
            np.kron(np.outer(code, code), outputs.T * chance @ outputs)
            for code, chance in zip(codes, best.T, strict=True)
        ) / sum(counts)
        later = _terms(came[new] @ codes, outputs[new])
        fine = (later.T @ later + _STEADYING_PERSONS * coarse) / (counts[1] + _STEADYING_PERSONS)
        alarm = chi2.isf(_COMPARISON_ALARMS, (len(codes) - 1) * outputs.shape[1])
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
    return Check(_AS_SHOWN, verdict, evidence, {"share of alarm": found / alarm})


def _terms(features: Floats, outputs: Floats) -> Floats:
    return (features[:, :, None] * outputs[:, None]).reshape(len(outputs), -1)
