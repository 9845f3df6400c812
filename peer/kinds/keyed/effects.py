"""What a table's cells add to the learner's own model, from any mix of rungs, and at any other.

The own model's errors are regressed on each person's chances of each content. Cells that nest
together are expected to have like effects, which is how a coarse preview speaks for finer cells.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Self

import numpy as np
from scipy.optimize import nnls
from scipy.special import expit, logsumexp, softmax

from peer import ladder
from peer.base.types import Floats
from peer.kinds.evidence import DUMMIES, dummies_beaten
from peer.kinds.keyed.readings import SYMBOLS, Readings, Symbols
from peer.models.objectives import Objective, Targets

# The shares of the errors' variance that the true contents may explain, all as likely beforehand.
_SIZES = np.geomspace(3e-4, 1, 15)
# Of an effect's expected variance, the share that comes of being the seller's at all.
_OF_MEMBERSHIP = 0.1
_RAREST = 0.05
_MOST_OUTPUTS = 8
_FARTHEST = 6  # standard deviations, for a number's error
_MOST_DUMMY_ROWS = 2**15
# The prior on the correlation of two tables' effects, whose previews share few of the persons.
_USUAL_LIKENESS, _LIKENESS_ERROR = 0.3, 0.3
_MOST_GAIN = 0.95


def whitened(values: Floats, count: int) -> Floats:
    """So many principal components, each with a mean of 0 and a variance of 1, if it varies."""
    values = (values - values.mean(axis=0)) / (np.abs(values).max() or 1)
    variances, axes = np.linalg.eigh(values.T @ values / len(values))
    return np.asarray(values @ axes[:, -count:] / np.sqrt(variances[-count:].clip(min=1e-24)))


@dataclass(frozen=True)
class Errors:
    """The own model's, on rows that it had not seen."""

    whitened: Floats  # [row, output]
    worth: float  # the share of the loss that a unit of their variance stands for

    @classmethod
    def of(cls, objective: Objective, y: Targets, unseen: Floats) -> Self:
        if objective.classes:
            errors = np.eye(objective.classes)[y] - unseen
            worth = 0.5 / max(Objective("log_loss").losses(y, unseen).mean(), 1e-3)
        else:
            errors = y[:, None] - unseen
            errors = (errors / (errors.std() or 1)).clip(-_FARTHEST, _FARTHEST)
            worth = objective.elasticity(y, unseen[:, 0])
        outputs = min(max(objective.classes - 1, 1), _MOST_OUTPUTS)
        return cls(whitened(errors, outputs), float(worth))


class Effects:
    """`readings` are of all the persons, of whom the first have `errors`."""

    def __init__(self, readings: Readings, errors: Errors, coverage: float = 1) -> None:
        """`coverage` is how many of the ids that count it lists, for each one of these."""
        self.readings, self._worth, self.coverage = readings, errors.worth, coverage
        self._rows, self._outputs = errors.whitened.shape
        seen = np.flatnonzero(readings.seen[: self._rows])
        self._symbols, self._errors = readings.symbols[seen], errors.whitened[seen]
        self._root = _root(readings)
        counts = np.bincount(self._symbols, minlength=SYMBOLS)
        table = (readings.posterior - counts @ readings.posterior / max(len(seen), 1)) @ self._root
        strengths, axes = np.linalg.eigh(table.T * counts @ table)
        self._root, self._table = self._root @ axes, table @ axes
        # For each size, the posterior of the effects along those axes.
        self._variances = 1 / (1 / _SIZES[:, None] + strengths.clip(min=0))
        pull = self._pull(self._symbols, self._errors)
        self._means = self._variances[:, :, None] * pull
        odds = self._log_odds(pull)
        self._weights = softmax(odds)
        self.chance = float(expit(logsumexp(odds, b=1 / len(odds))))  # of any effect
        self._gains = {rung: self._gains_at(rung) for rung in ladder.LADDER}

    @cached_property
    def dummies_beaten(self) -> int:
        """A dummy is the same table with the learner's ids shuffled."""
        symbols, errors = self._symbols[:_MOST_DUMMY_ROWS], self._errors[:_MOST_DUMMY_ROWS]
        errors, rng = errors - errors.sum(axis=0) / max(len(errors), 1), np.random.default_rng(0)
        tried = (rng.permutation(symbols) if dummy else symbols for dummy in range(1 + DUMMIES))
        odds = [self._log_odds(self._pull(each, errors)) for each in tried]
        return dummies_beaten(logsumexp(odds, axis=1))

    def gain(self, rung: float) -> float:
        """The share of the own loss that the whole table is expected to remove at a rung."""
        return self.chance * float(self._weights @ self._gains[rung][0])

    def gain_error(self, rung: float) -> float:
        means, variances = self._gains[rung]
        square = self.chance * self._weights @ (means**2 + variances)
        return float(np.sqrt(max(square - self.gain(rung) ** 2, 0)))

    @cached_property
    def scores(self) -> Floats:
        """What each person's reading says of its errors: [person, output]."""
        return np.asarray((self._table @ self._mean)[self.readings.symbols])

    def reliability(self, rung: float) -> float:
        """The share of the fitted effects' variance that is left at a rung."""
        effects, prior = self._root @ self._mean, self.readings.prior
        whole = np.sum(prior @ (effects - prior @ effects) ** 2)
        return float(np.sum(effects * (self.readings.spread(rung) @ effects)) / (whole or 1))

    @cached_property
    def _mean(self) -> Floats:
        return np.tensordot(self._weights, self._means, 1)

    def _pull(self, symbols: Symbols, errors: Floats) -> Floats:
        sums = np.column_stack([np.bincount(symbols, each, SYMBOLS) for each in errors.T])
        return np.asarray(self._table.T @ sums)

    def _log_odds(self, pull: Floats) -> Floats:
        """Of each size against no effect."""
        doubt = self._outputs * np.log(self._variances / _SIZES[:, None]).sum(axis=1)
        return np.asarray((self._variances @ (pull**2).sum(axis=1) + doubt) / 2)

    def _gains_at(self, rung: float) -> tuple[Floats, Floats]:
        """For each size, the mean and variance of the gain, less the cost of learning it."""
        spreads, axes = np.linalg.eigh(self._root.T @ self.readings.spread(rung) @ self._root)
        evidence = self._rows * _SIZES[:, None] * spreads.clip(min=0)
        forms = self._worth * (axes * (spreads * evidence / (1 + evidence))[:, None]) @ axes.T
        pulled, scaled = forms @ self._means, forms * self._variances[:, None]
        means = (self._means * pulled).sum(axis=(1, 2)) + self._outputs * np.einsum(
            "sii->s", scaled
        )
        variances = 4 * (self._variances[:, :, None] * pulled**2).sum(axis=(1, 2))
        variances += 2 * self._outputs * np.einsum("sij,sji->s", scaled, scaled)
        return means.clip(0, _MOST_GAIN), variances


def _root(readings: Readings) -> Floats:
    """A root [content, axis] of the covariance that is expected of the effects, scaled to 1."""
    shares, cells = readings.shares, len(readings.shares)
    nesting = np.hstack([np.repeat(np.eye(k), cells // k, axis=0) for k in (2, 4, 8, 16)])
    nesting -= shares @ nesting
    covariance = np.zeros((cells + 1, cells + 1))
    # A table that lists few of the persons must say more of each, to explain as much.
    total = np.sum(shares @ nesting**2) * np.clip(sum(readings.overlap), _RAREST, 1) + 1e-9
    covariance[:-1, :-1] = (1 - _OF_MEMBERSHIP) * nesting @ nesting.T / total
    covariance[-1, -1] = 4 * _OF_MEMBERSHIP  # an even flag has a variance of a quarter
    variances, axes = np.linalg.eigh(covariance)
    return np.asarray(axes * np.sqrt(variances.clip(min=0)))


class JointEffects:
    """Several tables, each of which may say what another does."""

    def __init__(self, tables: Sequence[Effects], rungs: Sequence[float]) -> None:
        """`rungs` are those at which they were read."""
        self._gains = [{rung: each.gain(rung) for rung in ladder.LADDER} for each in tables]
        self._clear = [{rung: each.reliability(rung) for rung in ladder.LADDER} for each in tables]
        self._coverages = [each.coverage for each in tables]
        alike = np.eye(len(tables))
        for i, j in combinations(range(len(tables)), 2):
            dimmed = np.sqrt(self._clear[i][rungs[i]] * self._clear[j][rungs[j]])
            alike[i, j] = alike[j, i] = _likeness(tables[i], tables[j], dimmed)
        variances, axes = np.linalg.eigh(alike)
        alike = axes * variances.clip(min=1e-3) @ axes.T
        self.likeness: Floats = alike / np.sqrt(np.outer(*[alike.diagonal()] * 2))

    def gain(self, rungs: Mapping[int, float]) -> float:
        """On all the ids that count. A table is taken to list those of any that lists fewer."""
        total, done = 0.0, 0.0
        for coverage in sorted({self._coverages[at] for at in rungs}):
            listing = {at: rung for at, rung in rungs.items() if self._coverages[at] >= coverage}
            total, done = total + (coverage - done) * self._mixed(listing), coverage
        return min(total, _MOST_GAIN)

    def _mixed(self, rungs: Mapping[int, float]) -> float:
        """That of the best mix of their scores in which none has a negative weight.

        Such a weight would make a gain of the chance difference between two like tables.
        """
        alone = np.sqrt([self._gains[at][rung] for at, rung in rungs.items()])
        clear = np.sqrt([self._clear[at][rung] for at, rung in rungs.items()])
        alike = self.likeness[np.ix_(list(rungs), list(rungs))] * np.outer(clear, clear)
        np.fill_diagonal(alike, 1)
        root = np.linalg.cholesky(alike)
        weights = nnls(root.T, np.linalg.solve(root, alone))[0]
        return min(float(weights @ alone), _MOST_GAIN)


def _likeness(one: Effects, other: Effects, dimmed: float) -> float:
    """The correlation of two tables' true effects, from the persons who are read in both."""
    both = one.readings.seen & other.readings.seen
    if both.sum() < 2:
        return _USUAL_LIKENESS
    a, b = (each.scores[both] - each.scores[both].mean(axis=0) for each in (one, other))
    found = np.sum(a * b) / (np.sqrt(np.sum(a * a) * np.sum(b * b)) or 1)
    weight = both.sum() * _LIKENESS_ERROR**2
    return float(
        np.clip((_USUAL_LIKENESS + weight * dimmed * found) / (1 + weight * dimmed**2), 0, 1)
    )
