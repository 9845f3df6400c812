"""The model that a row purchase trains, its loss on unseen rows, and each seller's part in it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.base import progress
from peer.base.types import Floats, Places
from peer.data.persons import Persons
from peer.kinds.rows.model import RowModel
from peer.kinds.rows.space import Examples, HeldMoments, Space
from peer.kinds.rows.stacking import LinearScores, Stack, Stacker
from peer.models.objectives import Objective, Targets
from peer.models.shapley import Members
from peer.models.training import Training

Purchases = Mapping[str, HeldMoments]

# A coalition costs about the cube of the dimension. This allows 32 at 512, a few seconds' work.
_SHAPLEY_WORK = 2**32
# The rows that score a cross-fitted gain also train the model, and so move the true gain as well:
# rows that flatter a seller make the final own model more like the seller's.
_CROSS_FITTING_DOUBT = 1.4
_SETTLED_ROWS = 10_000  # the choices that so many make stand when the held-out rows join them


class RowProblem:
    """The learner's own model, and the rows that score it: `held_out`, or each fold in turn."""

    def __init__(
        self,
        everything: Examples,
        training: Examples,
        held_out: Examples | None,
        family: str,
        objective: Objective,
    ) -> None:
        self.everything, self.training, self.held_out = everything, training, held_out
        self.family, self.objective = family, objective
        self.stacker = self._stacker(training)

    @cached_property
    def final_stacker(self) -> Stacker:
        return self._stacker(self.everything) if self.held_out else self.stacker

    def cross_fitted_gain(self, bought: HeldMoments) -> float:
        """The share of the training rows' loss that these moments remove. No hold-out has a say."""
        own, sample = self.training.own, self.training.sample(bought)
        if not sample:
            return 0
        scores, y = LinearScores(own, [sample]), own.y[own.judges]
        alone, market = (
            self.objective.losses(y, self.stacker.cross_fitted(scores, members)).sum()
            for members in ((), (0,))
        )
        return float(1 - market / alone) if alone else 0

    def _stacker(self, examples: Examples) -> Stacker:
        features = examples.inputs.features
        return Stacker(features, examples.own, self.family, self.objective, examples.design)

    def model(
        self, stack: Stack, scores: LinearScores, sources: Sequence[str], bought: Purchases
    ) -> RowModel:
        """`stack` and `scores` are of all rows, and `sources` name the samples in those."""
        rows = self.everything
        return RowModel(
            stack,
            rows.space,
            rows.classes,
            bought,
            np.unique(rows.space.hashes(rows.data)),
            self.family,
            rows.persons.column if rows.persons else "",
            {name: scores.bought_only(at) for at, name in enumerate(sources)},
        )


class RowTraining(Training):
    """Each coalition is fitted and scored as the whole is.

    A seller that the final model leaves out still plays: with few rows, that is often luck.
    """

    def __init__(self, problem: RowProblem, purchases: Purchases) -> None:
        self._problem, self._purchases = problem, purchases
        samples = {name: problem.training.sample(found) for name, found in purchases.items()}
        usable = {name: sample for name, sample in samples.items() if sample}
        own = problem.training.own
        self._scores = LinearScores(own, list(usable.values()))
        self.doubt = 1 if problem.held_out else _CROSS_FITTING_DOUBT
        self.most_coalitions = min(_SHAPLEY_WORK // own.x.shape[1] ** 3, self.most_coalitions)
        scored = problem.held_out or problem.training
        rows = slice(None) if problem.held_out else own.judges
        y, persons = scored.own.y[rows], scored.own.persons
        self.persons = None if persons is None else persons[rows]
        with progress.bar("Training"):
            super().__init__(problem.objective, y, list(usable))
        if baseline := scored.space.baseline:
            self.loss = baseline.added_to(
                self.loss, self.objective, scored.inputs.features[rows], y
            )

    def outputs(self, members: Members) -> Floats:
        stacker, held_out = self._problem.stacker, self._problem.held_out
        used, screen = tuple(np.flatnonzero(members[0]).tolist()), bool(members.all())
        if held_out:
            return stacker.fit(self._scores, used, screen=screen).outputs(held_out.inputs)
        return stacker.cross_fitted(self._scores, used, screen=screen)

    @property
    def _members(self) -> tuple[int, ...]:
        return tuple(range(len(self.sources))) if self.loss.gain > 0 else ()

    def lasting_share(self) -> float:
        """Of the gain, what is left to the stored model if most of its rows were held out."""
        problem, own = self._problem, self._problem.everything.own
        if 2 * len(problem.training.own.y) >= len(own.y) or not self._members:
            return 1
        alone, market = (
            problem.objective.losses(
                own.y[own.judges], problem.final_stacker.cross_fitted(self._final_scores, members)
            ).sum()
            for members in ((), self._members)
        )
        return float(np.clip((1 - market / alone) / self.loss.gain, 0, 1)) if alone else 0

    @cached_property
    def _final_scores(self) -> LinearScores:
        everything = self._problem.everything
        if not self._problem.held_out:
            return self._scores
        samples = [everything.sample(self._purchases[name]) for name in self.sources]
        return LinearScores(everything.own, [sample for sample in samples if sample])

    def refitted(self) -> RowModel:
        problem, scores, members = self._problem, self._final_scores, self._members
        rows = problem.everything
        if len(problem.training.own.y) < max(len(rows.own.y) / 2, _SETTLED_ROWS):
            stack = problem.final_stacker.fit(scores, members)
        else:
            recipe = replace(problem.stacker.recipe, design=rows.design)
            linear = scores.blend(scores.trusted(members, rows.own.judges), rows.own.judges).model
            own = recipe.fit(rows.inputs.features, rows.own.y)
            stack = problem.stacker.fit(self._scores, members)
            stack = replace(stack, linear=linear, own=own, rows=len(rows.own.y))
        return problem.model(stack, scores, self.sources, self._purchases)


def refit(
    earlier: RowModel | None,
    data: Any,
    rows: Places,
    y: Targets,
    classes: tuple[str, ...],
    persons: NDArray[Any] | None,
    family: str,
    objective: Objective,
) -> RowModel:
    """A model of these rows of `data`, with the moments that an earlier one holds."""
    space, bought = (earlier.space, earlier.purchases) if earlier else (Space(), {})
    data = Examples(space, data, None, ()).part(rows).data
    if space.basis:
        space = replace(space, titles=space.titles or tuple(space.basis.names))
        space = space.drafted(
            data, y, len(classes), space.baseline.name if space.baseline else None
        )
    else:
        space = replace(space, dimension=data.shape[1], unit=True)
    whose = None if persons is None else Persons("", persons)
    examples = Examples(space, data, y, classes, persons=whose)
    samples = {name: found for name, held in bought.items() if (found := examples.sample(held))}
    problem = RowProblem(examples, examples, None, family, objective)
    scores = LinearScores(examples.own, [*samples.values()])
    stack = problem.stacker.fit(scores, tuple(range(len(samples))))
    return problem.model(stack, scores, [*samples], bought)
