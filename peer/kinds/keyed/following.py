"""What a first edition and its later changes together say of each slot, by Bayes' rule.

How often persons join, change and leave is estimated in each edition, on the learner's own ids.
Slots with the same history share their chances, so the work follows the number of histories.
"""

from collections.abc import Iterable

import numpy as np

from peer.base.types import Floats, Places
from peer.kinds.keyed.readings import CODES, SYMBOLS, Readings, Symbols
from peer.privacy.slots import ABSENT, LEFT

_USUAL_RATE = 0.01  # of each kind of event in an edition, with the weight of one event
_STEPS = 25  # of expectation-maximisation


def latest(
    first: Readings, symbols: Symbols, changes: Iterable[Symbols], chances: Floats, own: Places
) -> Symbols:
    """For each slot, the one symbol of the first edition that says most nearly the same of it now.

    So the rest of the package reads the result as it would a fresh table. `chances` are those of
    the changes [content, symbol], and `own` the slots of the persons that `first` has read.
    """
    history, beliefs, highest = symbols.astype(np.intp), first.posterior, symbols.max()
    for shown in changes:
        pairs, history = np.unique(history * SYMBOLS + shown, return_inverse=True)
        before, likelihood = beliefs[pairs // SYMBOLS], chances.T[pairs % SYMBOLS]
        rows, persons = np.unique(history[own], return_counts=True)
        rates = _rates(before[rows], likelihood[rows], first.shares, persons)
        beliefs = _paths(before, likelihood, first.shares, rates).sum(axis=0)
    rungs = np.arange(SYMBOLS) // CODES
    usable = np.flatnonzero(first.chances.any(axis=0) & (rungs <= rungs[highest]))
    said = first.posterior[usable]
    nearest = usable[np.argmin(np.sum(said**2, axis=1) - 2 * beliefs @ said.T, axis=1)]
    return np.asarray(nearest.astype(np.uint8)[history])


def _paths(before: Floats, likelihood: Floats, shares: Floats, rates: Floats) -> Floats:
    """The chances [way, history, content], by no event, a join, a change and a leave."""
    join, change, leave = rates
    cells, nobody = before[:, :ABSENT], before[:, ABSENT:]
    member, arrived = cells.sum(axis=1, keepdims=True), shares * likelihood[:, :ABSENT]
    paths = np.zeros((4, *before.shape))
    paths[0] = (
        np.hstack([cells * (1 - change - leave), nobody * (1 - join)]) * likelihood[:, [ABSENT]]
    )
    paths[1, :, :ABSENT] = join * nobody * arrived
    paths[2, :, :ABSENT] = change * (member - cells) * arrived
    paths[3, :, ABSENT:] = leave * member * likelihood[:, [LEFT]]
    paths += 1e-300
    return np.asarray(paths / paths.sum(axis=(0, 2), keepdims=True))


def _rates(before: Floats, likelihood: Floats, shares: Floats, persons: Places) -> Floats:
    strangers = persons @ before[:, ABSENT]
    at_risk = np.array([strangers, *[persons.sum() - strangers] * 2])
    rates = np.full(3, _USUAL_RATE)
    for _ in range(_STEPS):
        events = _paths(before, likelihood, shares, rates)[1:].sum(axis=2) @ persons
        rates = (events + 1) / (at_risk + 1 / _USUAL_RATE)
        rates /= max(1.01 * rates[0], 1.01 * rates[1:].sum(), 1)
    return rates
