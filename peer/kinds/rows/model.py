"""The model that a row purchase trains, its loss on unseen rows, and each seller's part in it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from peer.base import progress
from peer.base.types import Floats
from peer.kinds.rows.space import Examples, Purchase
from peer.kinds.rows.stacking import Stacker
from peer.kinds.rows.stored import Stored, write_stored
from peer.kinds.rows.tuning import Members, Scores
from peer.kinds.shares import shares_of
from peer.models.objectives import Objective
from peer.valuation.loss import Loss

# A coalition costs about the cube of the dimension. This allows 32 at 512, a few seconds' work.
_SHAPLEY_WORK = 2**32
_MOST_COALITIONS = 128
# The rows that score a cross-fitted gain also train the model, and so move the true gain as well:
# rows that flatter a seller make the final own model more like the seller's.
_CROSS_FITTING_DOUBT = 1.4


class Trainer:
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

    def cross_fitted_gain(self, bought: Purchase) -> float:
        """The share of the training rows' loss that these moments remove. No hold-out has a say."""
        own, sample = self.training.own, self.training.sample(bought)
        if not sample:
            return 0
        scores, y = Scores(own, [sample]), own.y[own.judges]
        alone, market = (
            self.objective.losses(y, self.stacker.cross_fitted(scores, members)).sum()
            for members in ((), (0,))
        )
        return float(1 - market / alone) if alone else 0

    def _stacker(self, examples: Examples) -> Stacker:
        return Stacker(examples.inputs.features, examples.own, self.family, self.objective)


class RowTraining:
    """If the market's model scores no better than the learner's own, the own model stands."""

    def __init__(self, trainer: Trainer, purchases: Mapping[str, Purchase]) -> None:
        self._trainer, self._purchases = trainer, purchases
        samples = {name: trainer.training.sample(found) for name, found in purchases.items()}
        usable = {name: sample for name, sample in samples.items() if sample}
        self._scores = Scores(trainer.training.own, list(usable.values()))
        self._names, self._members = list(usable), tuple(range(len(usable)))
        own = trainer.training.own
        self._y = trainer.held_out.own.y if trainer.held_out else own.y[own.judges]
        self._doubt = 1 if trainer.held_out else _CROSS_FITTING_DOUBT
        with progress.bar("Training"):
            alone, market = self._outputs(()), self._outputs(self._members)
        self._alone, self._market = (trainer.objective.losses(self._y, o) for o in (alone, market))
        loss = Loss.of(trainer.objective, self._y, alone, market, ordered=False)
        if loss.gain <= 0:
            self._members = ()
            same = Loss.of(trainer.objective, self._y, alone, alone, ordered=False)
            loss = same.model_copy(update={"gain_error": loss.gain_error})
        self.loss = loss.model_copy(update={"gain_error": loss.gain_error * self._doubt})

    def _outputs(self, members: Members) -> Floats:
        stacker, held_out = self._trainer.stacker, self._trainer.held_out
        screen = len(members) == len(self._names)
        if held_out:
            return stacker.fit(self._scores, members, screen=screen).outputs(held_out.inputs)
        return stacker.cross_fitted(self._scores, members, screen=screen)

    def shapley(self, players: Sequence[Sequence[str]]) -> tuple[list[float], list[float]]:
        """Each coalition is fitted and scored as the whole is, with what no player owns in all.

        A seller that the final model leaves out still plays: with few rows, that is often luck.
        """
        owned = [[at for at in self._members if self._names[at] in player] for player in players]
        active = [at for at, members in enumerate(owned) if members]
        common = [at for at in self._members if all(at not in members for members in owned)]
        values, errors = np.zeros((2, len(players)))
        if not active:
            return values.tolist(), errors.tolist()

        def losses(coalition: tuple[int, ...]) -> Floats:
            members = sorted(
                [*common, *(at for player in coalition for at in owned[active[player]])]
            )
            return self._trainer.objective.losses(self._y, self._outputs(tuple(members)))

        most = min(_SHAPLEY_WORK // self._trainer.training.own.x.shape[1] ** 3, _MOST_COALITIONS)
        values[active], errors[active] = shares_of(
            losses, self._alone, len(active), most, self._doubt
        )
        return values.tolist(), errors.tolist()

    def lasting_share(self) -> float:
        """Of the gain, what is left to the stored model if most of its rows were held out."""
        trainer, own = self._trainer, self._trainer.everything.own
        if 2 * len(trainer.training.own.y) >= len(own.y) or not self._members:
            return 1
        alone, market = (
            trainer.objective.losses(
                own.y[own.judges], trainer.final_stacker.cross_fitted(self._final_scores, members)
            ).sum()
            for members in ((), self._members)
        )
        return float(np.clip((1 - market / alone) / self.loss.gain, 0, 1)) if alone else 0

    @cached_property
    def _final_scores(self) -> Scores:
        everything = self._trainer.everything
        if not self._trainer.held_out:
            return self._scores
        samples = [everything.sample(self._purchases[name]) for name in self._names]
        return Scores(everything.own, [sample for sample in samples if sample])

    def save(self, folder: Path) -> None:
        trainer, everything = self._trainer, self._trainer.everything
        with progress.bar("Training on all rows"):
            stack = trainer.final_stacker.fit(self._final_scores, self._members)
        trained = np.unique(everything.space.hashes(everything.data))
        stored = Stored(
            stack, everything.space, everything.classes, self._purchases, trained, trainer.family
        )
        write_stored(folder, stored)
