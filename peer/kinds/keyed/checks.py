"""Auditing a keyed listing's preview and deliveries."""

import math

import numpy as np
from scipy.stats import binom

from peer import ladder
from peer.base.types import Floats
from peer.kinds.keyed import audit
from peer.kinds.keyed.held import Seen
from peer.kinds.keyed.problem import KeyedProblem
from peer.kinds.keyed.readings import CODES, SYMBOLS, UNSEEN, first_symbol, rungs_of
from peer.kinds.keyed.wire import Edition, Records
from peer.privacy import slots
from peer.valuation.checks import Check, Verdict

_FALSE_ALARMS = 1e-7
_MOST_PERSONS = 2**17
_MISCOUNT = -math.log(_FALSE_ALARMS) / slots.COUNT_EPSILON  # the most that an honest count is off


def occupancy(edition: Edition, records: Records) -> Check:
    """Too few cells betray a padded count, and too many more noise than the rung has."""
    shown = slots.chances(edition.records, records.rung)
    cells, total = slots.cells_at(records.rung), records.codes.size
    found = int(np.count_nonzero(records.codes < cells))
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
        step = slots.step(before.edition.records, higher, lower)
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
    rows = slice(min(len(own.y), _MOST_PERSONS))
    ids = own.ids[rows]
    shown, came = before.look_up(ids), Seen.nothing(before.edition).plus(records).look_up(ids)
    lowest = float(rungs_of(shown[shown != UNSEEN]).min(initial=records.rung))
    table = _brought_down(before.edition.records, lowest)
    traits = audit.traits(own.x[rows], own.y[rows], len(own.classes))
    return audit.as_shown(table[shown], table[came], rungs_of(came) > rungs_of(shown), traits)


def _brought_down(records: int, lowest: float) -> Floats:
    """Each symbol's chances of each code at a rung that is no higher."""
    table = np.zeros((SYMBOLS, slots.levels_at(lowest)))
    for rung in ladder.LADDER[ladder.LADDER.index(lowest) :]:
        step = slots.step(records, rung, lowest)
        table[first_symbol(rung) :][: len(step)] = step
    return table
