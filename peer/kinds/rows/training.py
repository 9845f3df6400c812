"""The model that a row purchase trains, its loss on unseen rows, and each seller's part in it."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.base import progress
from peer.base.errors import InputError
from peer.base.types import Floats, Places
from peer.data.persons import Persons
from peer.kinds.rows.model import RowModel
from peer.kinds.rows.released import HeldMoments
from peer.kinds.rows.space import Examples, Space
from peer.kinds.rows.stacking import AMPLE_ROWS, LinearScores, Stack, Stacker
from peer.models.linear import Mask
from peer.models.objectives import Objective, Targets
from peer.models.shapley import Members
from peer.models.training import Training, held_out

Purchases = Mapping[str, HeldMoments]

# A coalition costs about the cube of the dimension. This allows 32 at 512, a few seconds' work.
_SHAPLEY_WORK = 2**32
# The rows that score a cross-fitted gain also train the model, and so move the true gain as well:
# rows that flatter a seller make the final own model more like the seller's.
_CROSS_FITTING_DOUBT = 1.4
_AMPLE_HOLD_OUT = 3_000
LEAST_ROWS = 3


class RowProblem:
    """The learner's own model, and the rows that score it: `held_out`, or each fold in turn."""

    def __init__(
        self, examples: Examples, family: str, objective: Objective, holdout: float | datetime = 0
    ) -> None:
        self.everything, self.family, self.objective = examples, family, objective
        self.training, self.held_out = examples, None
        if (is_held := _held_out(examples, holdout)).any():
            self.training = examples.part(np.flatnonzero(~is_held))
            self.held_out = examples.part(np.flatnonzero(is_held))
        self.is_mostly_held_out = is_held.mean() > 0.5

    @cached_property
    def stacker(self) -> Stacker:
        return self._stacker(self.training)

    @cached_property
    def final_stacker(self) -> Stacker:
        return self._stacker(self.everything) if self.held_out else self.stacker

    def _stacker(self, examples: Examples) -> Stacker:
        features = examples.inputs.features
        return Stacker(features, examples.own, self.family, self.objective, examples.design)

    def model(self, stack: Stack, scores: LinearScores, bought: Purchases) -> RowModel:
        """`stack` and `scores` are of all rows."""
        rows = self.everything
        return RowModel(
            stack,
            rows.space,
            rows.classes,
            bought,
            np.unique(rows.space.hashes(rows.data)),
            self.family,
            rows.persons.column if rows.persons else "",
            {name: scores.bought_only(name) for name in scores.sellers},
        )


def _held_out(examples: Examples, holdout: float | datetime) -> Mask:
    """The same rows at every run. A share leaves some of each class to train on."""
    own, is_late = examples.own, examples.is_late
    if is_late is not None and examples.y is not None:
        if min(late := int(is_late.sum()), len(is_late) - late) < LEAST_ROWS:
            raise InputError(
                f"{late:,} of {len(is_late):,} rows are from the `holdout` date on; "
                f"choose one with {LEAST_ROWS} or more on each side"
            )
        return is_late
    # A small hold-out is too noisy to pay by, but a large share asks for a model of few rows.
    rows = len(own.y)
    if (
        examples.y is None
        or isinstance(holdout, datetime)
        or (holdout <= 0.5 and holdout * rows / own.design_effect < _AMPLE_HOLD_OUT)
    ):
        return np.zeros(rows, bool)
    persons = np.argsort(np.argsort(np.random.default_rng(0).random(rows)))
    persons = persons if own.persons is None else persons[own.persons]
    order, is_held = np.lexsort((persons, own.groups)), held_out(own.groups, holdout, persons)
    firsts = order[np.unique(own.groups[order], return_index=True)[1]]
    needed = firsts[~np.isin(own.groups[firsts], own.groups[~is_held])]
    return is_held & ~np.isin(persons, persons[needed])


class RowTraining(Training):
    """Each coalition is fitted and scored as the whole is.

    A seller that the final model leaves out still plays: with few rows, that is often luck.
    """

    def __init__(self, problem: RowProblem, purchases: Purchases) -> None:
        self._problem, self._purchases = problem, purchases
        self._scores, own = problem.training.scores(purchases), problem.training.own
        self.doubt = 1 if problem.held_out else _CROSS_FITTING_DOUBT
        self.most_coalitions = min(_SHAPLEY_WORK // own.x.shape[1] ** 3, self.most_coalitions)
        scored = problem.held_out or problem.training
        rows = slice(None) if problem.held_out else own.judges
        y, persons = scored.own.y[rows], scored.own.persons
        self.persons = None if persons is None else persons[rows]
        with progress.bar("Training"):
            super().__init__(problem.objective, y, self._scores.sellers)
        if baseline := scored.space.baseline:
            self.loss = baseline.added_to(
                self.loss, self.objective, scored.inputs.features[rows], y
            )

    def outputs(self, members: Members) -> Floats:
        stacker, scored = self._problem.stacker, self._problem.held_out
        used, screen = tuple(compress(self.sources, members[0])), bool(members.all())
        if scored:
            return stacker.fit(self._scores, used, screen=screen).outputs(scored.inputs)
        return stacker.cross_fitted(self._scores, used, screen=screen)

    def lasting_share(self) -> float:
        """Of the gain, what is left to the stored model if most of its rows were held out."""
        if not self._problem.is_mostly_held_out or self.loss.gain <= 0:
            return 1
        lasting = self._problem.final_stacker.gain(self._final_scores)
        return float(np.clip(lasting / self.loss.gain, 0, 1))

    @cached_property
    def _final_scores(self) -> LinearScores:
        problem = self._problem
        return problem.everything.scores(self._purchases) if problem.held_out else self._scores

    def refitted(self) -> RowModel:
        problem, scores, rows = self._problem, self._final_scores, self._problem.everything
        members = self.sources if self.loss.gain > 0 else ()
        if problem.is_mostly_held_out or len(problem.training.own.y) < AMPLE_ROWS:
            stack = problem.final_stacker.fit(scores, members)
            return problem.model(stack, scores, self._purchases)
        # The choices of so many rows stand when the held-out rows join them.
        recipe = replace(problem.stacker.recipe, design=rows.design)
        stack = replace(
            problem.stacker.fit(self._scores, members),
            linear=scores.blend(scores.trusted(members, rows.own.judges), rows.own.judges).model,
            own=recipe.fit(rows.inputs.features, rows.own.y),
            rows=len(rows.own.y),
        )
        return problem.model(stack, scores, self._purchases)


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
    problem, scores = RowProblem(examples, family, objective), examples.scores(bought)
    return problem.model(problem.stacker.fit(scores, scores.sellers), scores, bought)
