"""Training a keyed model. Validation on the training rows makes every choice."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from peer.base import progress
from peer.base.types import Floats, Places
from peer.data.keyed import Keyed
from peer.data.persons import Persons
from peer.home.holdings import Holding
from peer.kinds.evidence import DUMMIES
from peer.kinds.keyed.effects import Effects
from peer.kinds.keyed.held import Seen, editions_of
from peer.kinds.keyed.model import (
    BoughtEdition,
    Encoding,
    KeyedModel,
    Mix,
    TableFeatures,
    current,
    wider_header,
)
from peer.kinds.keyed.problem import KeyedProblem
from peer.models import tuning
from peer.models.model import Model, Recipe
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
# So many of the ids to score may be strangers, and so many in training show what those are like.
_STRANGERS, _TELLING_STRANGERS = 0.5, 20


class KeyedFit:
    """The learner's rows, what each edition says of them, and the recipe that they choose."""

    def __init__(self, own: KeyedProblem, editions: Mapping[str, Sequence[Seen]]) -> None:
        self._own, trusted = own, []
        self.features: list[TableFeatures] = []
        keys = [own.table.keys[at] for at in own.labelled.tolist()]
        cells = _cells_for(own.objective, own.y[own.firsts[own.firsts < own.training]])
        for name, held in editions.items():
            for seen in held:
                readings = seen.readings(own.ids)
                if Effects(readings, own.errors).dummies_beaten >= _TRUSTED:
                    trusted.append(len(self.features))
                finest = min(cells, slots.cells_at(seen.edition.noise, seen.rung))
                features = readings.features(finest, len(own.errors.whitened))
                members, error = readings.overlap
                strangers = max(1 - members - 3 * error, 0) * readings.seen.sum()
                unfamiliar = _STRANGERS / (1 + strangers / _TELLING_STRANGERS)
                familiarity = float(np.clip(members, 0.01, 0.99)), float(unfamiliar)
                edition = BoughtEdition(name, seen, features, *familiarity, seen is current(held))
                self.features.append(edition.look_up(keys))
        with progress.bar("Training"):
            rows = self.rows(slice(own.choosing))
            self.recipe = MixRecipe.of(own.family, own.tuned, *rows, trusted)

    def rows(self, rows: slice) -> tuple[Floats, Targets, list[TableFeatures]]:
        return self._own.x[rows], self._own.y[rows], [each.part(rows) for each in self.features]

    def model(self, recipe: "MixRecipe") -> KeyedModel:
        """Fitted to all rows."""
        own, bought = self._own, [each.edition for each in self.features]
        keys, firsts = np.unique(own.table.keys, return_index=True)
        order = np.argsort(firsts)
        ids = own.table.id_name, np.array(own.table.ids[firsts[order]].tolist()), keys[order]
        mix, trained = recipe.fit(own.x, own.y, self.features), np.unique(own.hashes[own.labelled])
        person = own.whose.column if own.whose else ""
        return KeyedModel(mix, own.encoding, own.classes, bought, *ids, trained, own.family, person)


class KeyedTraining(Training):
    def __init__(self, own: KeyedProblem, holdings: Mapping[str, Holding]) -> None:
        editions = {name: editions_of(holding, own.ids) for name, holding in holdings.items()}
        self._fit = fit = KeyedFit(own, editions)
        with progress.bar("Training"):
            self._mix = fit.recipe.fit(*fit.rows(slice(own.training)))
        self._x, y, self._bought = fit.rows(slice(own.training, None))
        self.persons = None if own.persons is None else own.persons[own.training :]
        super().__init__(own.objective, y, [fit.features[at].edition.name for at in self._mix.used])
        if baseline := own.encoding.baseline:
            self.loss = baseline.added_to(self.loss, own.objective, self._x, y)

    def outputs(self, members: Members) -> Floats:
        """A coalition is scored by masking the other tables, as training did at random."""
        without = [at for at, used in zip(self._mix.used, members[0], strict=True) if not used]
        return self._mix.outputs(self._x, self._bought, without)

    def refitted(self) -> KeyedModel:
        recipe = self._fit.recipe
        return self._fit.model(MixRecipe(recipe.own) if self.falls_back else recipe)


def refit(
    earlier: KeyedModel,
    data: Keyed,
    rows: Places,
    y: Targets,
    classes: tuple[str, ...],
    persons: NDArray[Any] | None,
    family: str,
    objective: Objective,
) -> KeyedModel:
    """A model of these rows of `data`, with the editions that an earlier one holds."""
    keys, old, y = [data.keys[at] for at in rows.tolist()], earlier.encoding, y.astype(float)
    table = replace(data, ids=data.ids[rows], keys=keys, values=data.values[rows])
    encoding = Encoding.of(table, old.columns, y, len(classes), bool(old.baseline))
    # Copies of a row share its id, and so need no other person.
    is_named = persons is not None and len(np.unique(persons)) < len({*keys})
    whose = Persons(earlier.person, persons) if persons is not None and is_named else None
    encoding = replace(encoding, reading=old.reading)
    own = KeyedProblem(table, encoding, y, classes, whose, 0, family, objective)
    editions: dict[str, list[Seen]] = {}
    for each in earlier.bought:
        editions.setdefault(each.name, []).append(each.seen)
    fit = KeyedFit(own, editions)
    return fit.model(fit.recipe)


@dataclass(frozen=True)
class MixRecipe:
    """A mix that is yet to be fitted, to the rows that chose it or to more."""

    own: Recipe
    wider: Recipe | None = None
    tables: tuple[int, ...] = ()
    weight: float = 0
    fuller: "MixRecipe | None" = None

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
        """A newcomer's mix, and one with the earlier editions if those clearly add to it."""
        newest = [at for at, each in enumerate(bought) if each.edition.is_current]
        found, unseen = cls._among(newest, family, own, x, y, bought, trusted)
        if len(newest) < len(bought):
            fuller, better = cls._among(range(len(bought)), family, own, x, y, bought, trusted)
            if _beats(own.recipe, y, better, unseen, _CLEAR):
                return replace(found, fuller=fuller)
        return found

    @classmethod
    def _among(
        cls,
        offered: Sequence[int],
        family: str,
        own: Tuned,
        x: Floats,
        y: Targets,
        bought: Sequence[TableFeatures],
        trusted: Sequence[int],
    ) -> tuple[Self, Floats]:
        """`trusted` are the tables that beat their dummies. Others may matter in interactions."""
        objective, sure = own.recipe.objective, tuple(at for at in offered if at in trusted)
        best, tables = own, tuple[int, ...]()
        for tried in dict.fromkeys([sure, tuple(offered)]):
            if tried:
                found = _tuned(family, own.recipe, x, y, [bought[at] for at in tried])
                if tried == sure or _beats(
                    own.recipe, y, found.unseen, best.unseen, _CLEAR_OF_DOUBTED
                ):
                    best, tables = found, tried
        change = best.unseen - own.unseen
        losses = [tuning.choice_loss(objective, y, own.unseen + w * change) for w in _WEIGHTS]
        weight = float(_WEIGHTS[np.argmin(losses)])
        if not _beats(own.recipe, y, unseen := own.unseen + weight * change, own.unseen, _CLEAR):
            return cls(own.recipe), own.unseen
        return cls(own.recipe, best.recipe, tables, weight), unseen

    def fit(
        self, x: Floats, y: Targets, bought: Sequence[TableFeatures], own: Model | None = None
    ) -> Mix:
        """The rows must be in no order. `own` is the own model, if that is fitted already."""
        rows = slice(_MOST_FITTED_ROWS)
        x, y = x[rows], y[rows]
        wide = np.hstack([x, *(bought[at].dense(rows) for at in self.tables)])
        own, wider = own or self.own.fit(x, y), self.wider.fit(wide, y) if self.wider else None
        fuller = self.fuller.fit(x, y, bought, own) if self.fuller else None
        return Mix(own, wider, self.tables, self.weight, fuller)


def _tuned(
    family: str, own: Recipe, x: Floats, y: Targets, bought: Sequence[TableFeatures]
) -> Tuned:
    parts = [x, *(each.dense() for each in bought)]
    owners = np.repeat(np.arange(-1, len(bought)), [part.shape[1] for part in parts])
    header = own.design.header and wider_header(own.design.header, [b.edition for b in bought])
    design = replace(own.design, tiers=owners + 1, sellers=owners, header=header)
    return tuning.tune(family, own.objective, np.hstack(parts), y, design)


def _beats(own: Recipe, y: Targets, new: Floats, old: Floats, errors: float) -> bool:
    persons, judge = tuning.by_person(y, own.design.persons)[0], own.objective.smooth
    before, after = (np.bincount(persons, judge.losses(y, each)) for each in (old, new))
    found, error = gain(before.astype(float), after.astype(float), ordered=False)
    return found > errors * error


def _cells_for(objective: Objective, y: Targets) -> int:
    """How many cells of a table these rows can tell apart. A rare class counts for little."""
    rows = len(y)
    if objective.classes:
        rows = min(rows, 4 * (rows - int(np.bincount(y).max())))
    return int(2 ** np.clip(np.floor(np.log2(max(rows, 1) / _ROWS_A_CELL)), 1, 4))
