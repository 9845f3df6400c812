"""The one trainer: hold rows out, score on them, fall back on the own model, and refit.

The loss is that of the model that is stored, before it is refitted to all rows. So a model that did
no better with bought data than without it is stored without it, and its gain is 0.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from peer.base import progress
from peer.base.types import Floats
from peer.models import shapley, stored
from peer.models.linear import Indices, Mask
from peer.models.loss import Loss
from peer.models.objectives import Objective, Targets, gain
from peer.models.tuning import by_person


def held_out(y: Targets, share: float, persons: Indices) -> Mask:
    """Whole persons, at even intervals by target, so that each class or stretch has its share.

    The persons' numbers break ties, so they must be in no order that matters.
    """
    persons, means = by_person(y, persons)
    is_held = np.diff(np.floor(np.arange(len(means) + 1) * share + 0.5)) > 0
    return np.asarray(is_held[np.argsort(np.argsort(means, kind="stable"))][persons])


class Training(ABC):
    """A model fitted to the learner's own data and its holdings. A kind supplies the model."""

    ordered = False  # whether the scored rows are in order of time
    most_coalitions = 128
    doubt = 1.0  # widens every standard error
    persons: Indices | None = None  # of the scored rows. Errors count persons, and not rows.

    def __init__(self, objective: Objective, y: Targets, sources: Sequence[str]) -> None:
        """`y` is of the scored rows. A source is a table that is read, named by its holding."""
        self.objective, self.y, self.sources = objective, y, tuple(sources)
        alone, market = (self.outputs(np.full((1, len(sources)), used)) for used in (False, True))
        self._alone = self._losses(alone)
        loss = self.scored_loss(alone, market)
        error = loss.gain_error
        if self.persons is not None:
            error = gain(self._alone, self._losses(market), ordered=False)[1]
        # Data that the scored rows never met has not been shown to fail.
        self.falls_back = loss.gain <= 0 and not np.array_equal(alone, market)
        if self.falls_back:
            loss = self.scored_loss(alone, alone)
        self.loss = loss.model_copy(update={"gain_error": error * self.doubt})

    @abstractmethod
    def outputs(self, members: shapley.Members) -> Floats:
        """For the scored rows, with only some sources [1, source], or [row, source] if ordered."""

    @abstractmethod
    def refitted(self) -> object:
        """The model to store, fitted to all rows, and with no bought data if it `falls_back`."""

    def scored_loss(self, alone: Floats, market: Floats) -> Loss:
        return Loss.of(self.objective, self.y, alone, market, ordered=self.ordered)

    def exact_shares(self, seats: Indices, players: int) -> Floats | None:
        """As `shapley.shares`, if they have a closed form. `seats` has each source's player."""
        return None

    def lasting_share(self) -> float:
        """Of the gain, what is left to the model once it is refitted to all rows."""
        return 1

    def shapley(self, players: Sequence[Sequence[str]]) -> tuple[list[float], list[float]]:
        """Each player's share of `loss.alone` removed, and its standard error.

        A player is the names of one seller's holdings. Those of no player are in every coalition.
        """
        found = np.zeros((2, len(players)))
        active = [at for at, names in enumerate(players) if set(names) & set(self.sources)]
        if active and not self.falls_back:
            seat = {name: place for place, at in enumerate(active) for name in players[at]}
            seats = np.array([seat.get(name, -1) for name in self.sources])
            with progress.bar("Valuing sellers"):
                found[:, active] = self._shares(seats, len(active))
        return found[0].tolist(), (found[1] * self.doubt).tolist()

    def _losses(self, outputs: Floats) -> Floats:
        losses = self.objective.losses(self.y, outputs)
        if self.persons is None:
            return losses
        return np.asarray(np.bincount(by_person(self.y, self.persons)[0], losses), np.float64)

    def _shares(self, seats: Indices, players: int) -> Floats:
        if (exact := self.exact_shares(seats, players)) is not None:
            return exact

        def losses(members: NDArray[np.bool_]) -> Floats:
            return self._losses(self.outputs(members[:, seats] | (seats < 0)))

        most = self.most_coalitions
        return shapley.shares(losses, self._alone, players, most, ordered=self.ordered)

    def save(self, folder: Path) -> None:
        """Store all that predicting and exporting need."""
        with progress.bar("Training on all rows"):
            stored.write(folder, self.refitted())
