"""Training a keyed model. Validation on the training rows makes every choice."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from peer.base import progress
from peer.base.types import Floats
from peer.home.holdings import Holding
from peer.kinds.evidence import DUMMIES
from peer.kinds.keyed.effects import Effects
from peer.kinds.keyed.held import editions_of
from peer.kinds.keyed.model import BoughtEdition, KeyedModel, Mix, TableFeatures
from peer.kinds.keyed.problem import KeyedProblem
from peer.models import tuning
from peer.models.model import Design, Recipe
from peer.models.objectives import Objective, Targets, gain
from peer.models.shapley import Members
from peer.models.training import Training
from peer.models.tuning import Tuned
from peer.privacy import slots

_TRUSTED = 0.95 * DUMMIES  # to beat
_WEIGHTS = np.linspace(0, 1, 11)
# The standard errors by which the mix must gain, and by which tables that lost to dummies must.
_CLEAR, _CLEAR_OF_DOUBTED = 1.0, 2.0
_ROWS_A_CELL = 50
# More rows would take much memory, and add next to nothing: trees use fewer still.
_MOST_FITTED_ROWS = 2**18


class KeyedTraining(Training):
    def __init__(self, own: KeyedProblem, holdings: Mapping[str, Holding]) -> None:
        self._own, trusted = own, []
        self._bought: list[BoughtEdition] = []
        self._features: list[TableFeatures] = []
        train, self._held_out = slice(own.training), slice(own.training, None)
        cells = _cells_for(own.objective, own.y[train])
        for name, holding in holdings.items():
            for seen in editions_of(holding):
                readings = seen.readings(own.ids)
                if Effects(readings, own.errors).dummies_beaten >= _TRUSTED:
                    trusted.append(len(self._bought))
                features = readings.features(
                    min(cells, slots.cells_at(seen.edition.noise, seen.rung)), own.choosing
                )
                self._bought.append(BoughtEdition(name, seen, features))
                self._features.append(TableFeatures(features, readings.symbols[: len(own.y)]))
        with progress.bar("Training"):
            self._recipe = MixRecipe.of(
                own.family, own.tuned, *self._rows(slice(own.choosing)), trusted
            )
            self._mix = self._recipe.fit(*self._rows(train))
        sources = [self._bought[at].name for at in self._mix.tables]
        super().__init__(own.objective, own.y[self._held_out], sources)

    def outputs(self, members: Members) -> Floats:
        """A coalition is scored by masking the other tables, as training did at random."""
        x, _, bought = self._rows(self._held_out)
        without = [at for at, used in zip(self._mix.tables, members[0], strict=True) if not used]
        return self._mix.outputs(x, bought, without)

    def refitted(self) -> KeyedModel:
        own = self._own
        recipe = MixRecipe(self._recipe.own) if self.falls_back else self._recipe
        mix = recipe.fit(own.x, own.y, self._features)
        persons = own.table.id_name, np.array(own.table.ids.tolist()), np.array(own.table.keys)
        trained = np.sort(own.hashes[own.labelled])
        return KeyedModel(mix, own.encoding, own.classes, self._bought, *persons, trained)

    def _rows(self, rows: slice) -> tuple[Floats, Targets, list[TableFeatures]]:
        return self._own.x[rows], self._own.y[rows], [each.part(rows) for each in self._features]


@dataclass(frozen=True)
class MixRecipe:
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
        bought: Sequence[TableFeatures],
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

    def fit(self, x: Floats, y: Targets, bought: Sequence[TableFeatures]) -> Mix:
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


def _cells_for(objective: Objective, y: Targets) -> int:
    """How many cells of a table these rows can tell apart. A rare class counts for little."""
    rows = len(y)
    if objective.classes:
        rows = min(rows, 4 * (rows - int(np.bincount(y).max())))
    return int(2 ** np.clip(np.floor(np.log2(max(rows, 1) / _ROWS_A_CELL)), 1, 4))
