"""The model that a row purchase trains, its loss on unseen rows, and each seller's part in it."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from peer.base import progress
from peer.base.types import Floats
from peer.kinds.rows.model import RowModel
from peer.kinds.rows.space import Examples, HeldMoments
from peer.kinds.rows.stacking import LinearScores, Stacker
from peer.models.objectives import Objective
from peer.models.shapley import Members
from peer.models.training import Training

# A coalition costs about the cube of the dimension. This allows 32 at 512, a few seconds' work.
_SHAPLEY_WORK = 2**32
# The rows that score a cross-fitted gain also train the model, and so move the true gain as well:
# rows that flatter a seller make the final own model more like the seller's.
_CROSS_FITTING_DOUBT = 1.4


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
        return Stacker(examples.inputs.features, examples.own, self.family, self.objective)


class RowTraining(Training):
    """Each coalition is fitted and scored as the whole is.

    A seller that the final model leaves out still plays: with few rows, that is often luck.
    """

    def __init__(self, problem: RowProblem, purchases: Mapping[str, HeldMoments]) -> None:
        self._problem, self._purchases = problem, purchases
        samples = {name: problem.training.sample(found) for name, found in purchases.items()}
        usable = {name: sample for name, sample in samples.items() if sample}
        own = problem.training.own
        self._scores = LinearScores(own, list(usable.values()))
        self.doubt = 1 if problem.held_out else _CROSS_FITTING_DOUBT
        self.most_coalitions = min(_SHAPLEY_WORK // own.x.shape[1] ** 3, self.most_coalitions)
        y = problem.held_out.own.y if problem.held_out else own.y[own.judges]
        with progress.bar("Training"):
            super().__init__(problem.objective, y, list(usable))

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
        everything = self._problem.everything
        stack = self._problem.final_stacker.fit(self._final_scores, self._members)
        trained = np.unique(everything.space.hashes(everything.data))
        return RowModel(
            stack,
            everything.space,
            everything.classes,
            self._purchases,
            trained,
            self._problem.family,
        )
