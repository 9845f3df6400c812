"""Training a keyed model. Validation on the training rows makes every choice."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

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
    Blend,
    BoughtEdition,
    Encoding,
    KeyedModel,
    current,
    look_up,
    wider_header,
)
from peer.kinds.keyed.problem import KeyedProblem
from peer.models import tuning
from peer.models.model import Recipe
from peer.models.objectives import Objective, Targets, gain
from peer.models.shapley import Members
from peer.models.training import Training
from peer.models.tuning import Tuned
from peer.privacy import slots

_TRUSTED = 0.95 * DUMMIES  # to beat
_WEIGHTS = np.linspace(0, 1, 11)
# The standard errors by which the blend must gain, and by which tables that lost to dummies must.
_CLEAR, _CLEAR_OF_DOUBTED = 1.0, 2.0
_PERSONS_A_CELL = 50
# More rows would take much memory, and add next to nothing: trees use fewer still.
_MOST_FITTED_ROWS = 2**18
# So many of the ids to score may be strangers, and so many in training show what those are like.
_STRANGERS, _TELLING_STRANGERS = 0.5, 20


@dataclass(frozen=True)
class _Widening:
    """A blend that is yet to be fitted, to the rows that chose it or to more."""

    unseen: Floats  # its outputs in validation
    wider: Recipe | None = None
    tables: tuple[int, ...] = ()
    weight: float = 0


class KeyedFit:
    """What each edition says of the learner's rows, and the blend that the first of them choose."""

    def __init__(self, own: KeyedProblem, editions: Mapping[str, Sequence[Seen]]) -> None:
        self._own, self._y = own, own.y[: own.choosing]
        self.bought: list[BoughtEdition] = []
        self._beats_dummies: list[bool] = []
        for name, held in editions.items():
            for seen in held:
                self._add(name, seen, is_current=seen is current(held))
        self.symbols = look_up(self.bought, [own.table.keys[at] for at in own.labelled.tolist()])
        newest = [at for at, each in enumerate(self.bought) if each.is_current]
        with progress.bar("Training"):
            # That of a learner with no earlier edition, which those must clearly add to.
            self._newest, self._fuller = self._best(newest), None
            if len(newest) < len(self.bought):
                fuller = self._best(range(len(self.bought)))
                if self._beats(fuller.unseen, self._newest.unseen, _CLEAR):
                    self._fuller = fuller

    def blend(self, rows: int, *, is_alone: bool = False) -> Blend:
        """Fitted to the first so many rows, which are in no order."""
        rows = min(rows, _MOST_FITTED_ROWS)
        y = self._own.y[:rows]
        own = self._own.tuned.recipe.fit(self._own.x[:rows], y)

        def fitted(chosen: _Widening) -> Blend:
            wider = chosen.wider.fit(self._wide(chosen.tables, rows), y) if chosen.wider else None
            return Blend(own, wider, chosen.tables, chosen.weight)

        if is_alone:
            return Blend(own)
        return replace(fitted(self._newest), fuller=fitted(self._fuller) if self._fuller else None)

    def model(self, *, is_alone: bool = False) -> KeyedModel:
        """Fitted to all rows."""
        own = self._own
        keys, firsts = np.unique(own.table.keys, return_index=True)
        order = np.argsort(firsts)
        return KeyedModel(
            blend=self.blend(len(own.y), is_alone=is_alone),
            encoding=own.encoding,
            classes=own.classes,
            bought=self.bought,
            id_name=own.table.id_name,
            ids=np.array(own.table.ids[firsts[order]].tolist()),
            keys=keys[order],
            trained=np.unique(own.hashes[own.labelled]),
            family=own.family,
            person=own.whose.column if own.whose else "",
        )

    def _add(self, name: str, seen: Seen, *, is_current: bool) -> None:
        readings, errors = seen.readings(self._own.ids), self._own.errors
        self._beats_dummies.append(Effects(readings, errors).dummies_beaten >= _TRUSTED)
        persons = len(errors.whitened)
        cells = min(_cells_for(persons), slots.cells_at(seen.edition.noise, seen.rung))
        features = readings.features(cells, persons)
        members, (overlap, error) = readings.members, readings.overlap
        strangers = max(1 - overlap - 3 * error, 0) * int(readings.seen.sum())
        unfamiliar = _STRANGERS / (1 + strangers / _TELLING_STRANGERS)
        self.bought.append(BoughtEdition(name, seen, features, members, unfamiliar, is_current))

    def _best(self, offered: Sequence[int]) -> _Widening:
        """Tables that lost to their dummies are tried too, as they may matter in interactions."""
        own, sure = self._own.tuned, tuple(at for at in offered if self._beats_dummies[at])
        best, tables = self._tuned(sure) if sure else own, sure
        if len(sure) < len(offered):
            found = self._tuned(offered)
            if self._beats(found.unseen, best.unseen, _CLEAR_OF_DOUBTED):
                best, tables = found, tuple(offered)
        change, objective = best.unseen - own.unseen, self._own.objective
        losses = [tuning.choice_loss(objective, self._y, own.unseen + w * change) for w in _WEIGHTS]
        weight = float(_WEIGHTS[np.argmin(losses)])
        if self._beats(unseen := own.unseen + weight * change, own.unseen, _CLEAR):
            return _Widening(unseen, best.recipe, tables, weight)
        return _Widening(own.unseen)

    def _tuned(self, tables: Sequence[int]) -> Tuned:
        own, bought = self._own, [self.bought[at] for at in tables]
        widths = [own.x.shape[1], *(each.features.shape[1] for each in bought)]
        owners = np.repeat(np.arange(-1, len(bought)), widths)
        header = wider_header(own.encoding.header, bought)
        design = replace(own.tuned.recipe.design, tiers=owners + 1, sellers=owners, header=header)
        x = self._wide(tables, own.choosing)
        return tuning.tune(own.family, own.objective, x, self._y, design)

    def _wide(self, tables: Sequence[int], rows: int) -> Floats:
        features = (self.bought[at].features[self.symbols[at, :rows]] for at in tables)
        return np.hstack([self._own.x[:rows], *features])

    def _beats(self, new: Floats, old: Floats, errors: float) -> bool:
        y, judge = self._y, self._own.objective.smooth
        persons = tuning.by_person(y, self._own.tuned.recipe.design.persons)[0]
        before, after = (np.bincount(persons, judge.losses(y, each)) for each in (old, new))
        found, error = gain(before.astype(float), after.astype(float), ordered=False)
        return found > errors * error


class KeyedTraining(Training):
    def __init__(self, own: KeyedProblem, holdings: Mapping[str, Holding]) -> None:
        editions = {name: editions_of(holding, own.ids) for name, holding in holdings.items()}
        self._fit = fit = KeyedFit(own, editions)
        with progress.bar("Training"):
            self._blend = fit.blend(own.training)
        scored = slice(own.training, None)
        self._x, self._symbols, y = own.x[scored], fit.symbols[:, scored], own.y[scored]
        self.persons = None if own.persons is None else own.persons[scored]
        super().__init__(own.objective, y, [fit.bought[at].name for at in self._blend.used])
        if baseline := own.encoding.baseline:
            self.loss = baseline.added_to(self.loss, own.objective, self._x, y)

    def outputs(self, members: Members) -> Floats:
        """A coalition is scored by masking the other tables, as training did at random."""
        without = [at for at, used in zip(self._blend.used, members[0], strict=True) if not used]
        return self._blend.outputs(self._x, self._fit.bought, self._symbols, without)

    def refitted(self) -> KeyedModel:
        return self._fit.model(is_alone=self.falls_back)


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
    return KeyedFit(own, editions).model()


def _cells_for(persons: int) -> int:
    """How many cells of a table so many can tell apart. More would only fit their noise."""
    return int(2 ** np.clip(np.floor(np.log2(persons / _PERSONS_A_CELL)), 1, 4))
