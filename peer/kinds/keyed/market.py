"""The market's model: the learner's own, mixed with one that reads the bought tables too.

Validation on the training rows makes every choice. Without a clear gain, the own model stands.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from peer.base.archive import archived
from peer.base.types import Floats
from peer.kinds.keyed.readings import Symbols
from peer.models import tuning
from peer.models.model import Design, Model, Recipe
from peer.models.objectives import Objective, Targets, gain
from peer.models.tuning import Tuned

_WEIGHTS = np.linspace(0, 1, 11)
# The standard errors by which the mix must gain, and by which tables that lost to dummies must.
_CLEAR, _CLEAR_OF_DOUBTED = 1.0, 2.0
_ROWS_A_CELL = 50
# More rows would take much memory, and add next to nothing: trees use fewer still.
MOST_CHOOSING_ROWS, _MOST_FITTED_ROWS = 2**16, 2**18
_ROWS_AT_ONCE = 2**15


@dataclass(frozen=True)
class Features:
    """One table's, for some persons. They are spread out only a part at a time."""

    by_symbol: Floats  # [symbol, feature]
    symbols: Symbols

    def part(self, rows: slice) -> "Features":
        return Features(self.by_symbol, self.symbols[rows])

    def dense(self, rows: slice = slice(None)) -> Floats:
        return self.by_symbol[self.symbols[rows]]


def cells_for(objective: Objective, y: Targets) -> int:
    """How many cells of a table these rows can tell apart. A rare class counts for little."""
    rows = len(y)
    if objective.classes:
        rows = min(rows, 4 * (rows - int(np.bincount(y).max())))
    return int(2 ** np.clip(np.floor(np.log2(max(rows, 1) / _ROWS_A_CELL)), 1, 4))


@archived("Mix")
@dataclass(frozen=True)
class Mix:
    own: Model
    wider: Model | None = None
    tables: tuple[int, ...] = ()  # those that the wider model reads
    weight: float = 0  # of the wider model

    def outputs(
        self, x: Floats, bought: Sequence[Features], without: Collection[int] = ()
    ) -> Floats:
        """The tables `without` count as missing."""
        parts = (slice(at, at + _ROWS_AT_ONCE) for at in range(0, len(x), _ROWS_AT_ONCE))
        return np.concatenate(
            [
                self._outputs(x[rows], [each.dense(rows) for each in bought], without)
                for rows in parts
            ]
        )

    def _outputs(self, x: Floats, bought: Sequence[Floats], without: Collection[int]) -> Floats:
        own = self.own.predict(x)
        if self.wider is None or all(at in without for at in self.tables):
            return own
        parts = [bought[at] * (np.nan if at in without else 1) for at in self.tables]
        return own + self.weight * (self.wider.predict(np.hstack([x, *parts])) - own)


@dataclass(frozen=True)
class Choice:
    """A mix that is yet to be fitted, to the rows that chose it or to more."""

    own: Recipe
    wider: Recipe | None = None
    tables: tuple[int, ...] = ()
    weight: float = 0

    @classmethod
    def of(
        cls,
        family: str,
        own: Tuned,
        x: Floats,
        y: Targets,
        bought: Sequence[Features],
        trusted: Sequence[int],
    ) -> Self:
        """`trusted` are the tables that beat their dummies. Others may matter in interactions."""
        objective = own.recipe.objective
        best, tables = own, tuple[int, ...]()
        for tried in dict.fromkeys([tuple(trusted), tuple(range(len(bought)))]):
            if tried:
                found = _tuned(family, objective, x, y, [bought[at].dense() for at in tried])
                if len(tried) == len(trusted) or _beats(
                    objective, y, found.unseen, best.unseen, _CLEAR_OF_DOUBTED
                ):
                    best, tables = found, tried
        change = best.unseen - own.unseen
        losses = [tuning.choice_loss(objective, y, own.unseen + w * change) for w in _WEIGHTS]
        weight = float(_WEIGHTS[np.argmin(losses)])
        if not _beats(objective, y, own.unseen + weight * change, own.unseen, _CLEAR):
            return cls(own.recipe)
        return cls(own.recipe, best.recipe, tables, weight)

    def fit(self, x: Floats, y: Targets, bought: Sequence[Features]) -> Mix:
        """The rows must be in no order."""
        rows = slice(_MOST_FITTED_ROWS)
        x, y = x[rows], y[rows]
        wide = np.hstack([x, *(bought[at].dense(rows) for at in self.tables)])
        wider = self.wider.fit(wide, y) if self.wider else None
        return Mix(self.own.fit(x, y), wider, self.tables, self.weight)


def _tuned(
    family: str, objective: Objective, x: Floats, y: Targets, bought: Sequence[Floats]
) -> Tuned:
    owners = np.repeat(np.arange(-1, len(bought)), [part.shape[1] for part in (x, *bought)])
    design = Design(tiers=owners + 1, sellers=owners)
    return tuning.tune(family, objective, np.hstack([x, *bought]), y, design)


def _beats(objective: Objective, y: Targets, new: Floats, old: Floats, errors: float) -> bool:
    judge = objective.smooth
    found, error = gain(judge.losses(y, old), judge.losses(y, new), ordered=False)
    return found > errors * error
