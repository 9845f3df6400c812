"""The model that a row purchase trains, its held-out loss, and each seller's part in the gain."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.base import progress
from peer.base.types import Floats
from peer.game.shapley.values import shapley_of
from peer.kinds.rows.stored import Stored, write_stored
from peer.valuation.loss import Loss
from peer.valuation.rows.models import Model, Own, Sample, fit
from peer.valuation.rows.released import Bought
from peer.valuation.rows.tuning import Tuned, tune

# Refits cost the cube of the dimension. This allows 128 of them at 512, a few seconds' work.
_SHAPLEY_WORK = 2**34
_MOST_REFITS = 1024


@dataclass(frozen=True)
class Pooled:
    bought: Bought
    sample: Sample


class RowTraining:
    """Fitted and tuned on the training rows. The hold-out only scores."""

    def __init__(
        self,
        own: Own,
        alone: Tuned,
        held_out: tuple[Floats, NDArray[Any]],
        deliveries: Mapping[str, Pooled],
        space: str,
        unit: bool = True,
    ) -> None:
        self._unit = unit
        self._own, self._held_out, self._deliveries, self._space = own, held_out, deliveries, space
        with progress.bar("Training"):
            self._tuned = tune(own, [found.sample for found in deliveries.values()], alone)
        self.loss = Loss(
            alone=self._loss(alone.fit.model),
            market=self._loss(self._tuned.fit.model),
            metric="error rate" if own.classes else "mean squared error",
        )

    def _loss(self, model: Model) -> float:
        x, y = self._held_out
        outputs = model.outputs(x)
        errors = outputs.argmax(axis=1) != y if self._own.classes else (outputs[:, 0] - y) ** 2
        return float(np.mean(errors))

    def shapley(self, players: Sequence[Sequence[str]]) -> tuple[list[float], list[float]]:
        """Coalitions keep the final model's settings, and all together are the final model.

        A seller that it leaves out still plays: with few training rows, that choice is often luck.
        """
        tuned = self._tuned
        samples = {name: d.sample for name, d in self._deliveries.items() if d.sample.counts.any()}
        usable = [[samples[name] for name in player if name in samples] for player in players]
        active = [at for at, own in enumerate(usable) if own and tuned.used and self.loss.alone]

        def worth(coalition: tuple[int, ...]) -> float:
            if not coalition:
                return 0.0
            model = tuned.fit.model
            if len(coalition) < len(active):
                members = [sample for at in coalition for sample in usable[active[at]]]
                model = fit(self._own, members, tuned.ridge, tuned.trust).model
            return 1 - self._loss(model) / self.loss.alone

        values, errors = np.zeros((2, len(players)))
        if active:
            refits = min(_SHAPLEY_WORK // self._own.x.shape[1] ** 3, _MOST_REFITS)
            with progress.bar("Valuing sellers"):
                found = shapley_of(worth, len(active), max(refits, 16))
            values[active], errors[active] = found.values, found.errors
        return values.tolist(), errors.tolist()

    def save(self, folder: Path) -> None:
        bought = {name: found.bought for name, found in self._deliveries.items()}
        model = self._tuned.fit.model
        write_stored(folder, Stored(model, self._own.classes, self._space, bought, self._unit))
