"""The model that a keyed purchase trains, its loss on held-out persons, and each seller's part."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from peer.base import progress
from peer.base.types import Floats
from peer.home.holdings import Holding
from peer.kinds.evidence import DUMMIES
from peer.kinds.keyed import market
from peer.kinds.keyed.effects import Effects
from peer.kinds.keyed.held import editions_of
from peer.kinds.keyed.market import Choice, Features, Mix
from peer.kinds.keyed.own import Own
from peer.kinds.keyed.stored import Bought, Stored, write_stored
from peer.kinds.shares import shares_of
from peer.models.objectives import Targets
from peer.privacy import slots
from peer.valuation.loss import Loss

_TRUSTED = 0.95 * DUMMIES  # to beat
_MOST_COALITIONS = 128


class KeyedTraining:
    """If the market's model scores no better than the learner's own, the own model stands."""

    def __init__(self, own: Own, holdings: Mapping[str, Holding]) -> None:
        self._own, trusted = own, []
        self._bought: list[Bought] = []
        self._features: list[Features] = []
        train, self._held_out = slice(own.training), slice(own.training, None)
        cells = market.cells_for(own.objective, own.y[train])
        for name, holding in holdings.items():
            for seen in editions_of(holding):
                readings = seen.readings(own.ids)
                if Effects(readings, own.errors).dummies_beaten >= _TRUSTED:
                    trusted.append(len(self._bought))
                features = readings.features(min(cells, slots.cells_at(seen.rung)), own.choosing)
                self._bought.append(Bought(name, seen, features))
                self._features.append(Features(features, readings.symbols[: len(own.y)]))
        with progress.bar("Training"):
            self._choice = Choice.of(
                own.family, own.tuned, *self._rows(slice(own.choosing)), trusted
            )
            self._mix = self._choice.fit(*self._rows(train))
        self._alone = self._outputs(range(len(self._bought)))
        self.loss = self._scored()
        if self.loss.gain <= 0:
            self._choice, self._mix = Choice(self._choice.own), Mix(self._mix.own)
            self.loss = self._scored().model_copy(update={"gain_error": self.loss.gain_error})

    def _scored(self) -> Loss:
        y = self._own.y[self._held_out]
        return Loss.of(self._own.objective, y, self._alone, self._outputs(()), ordered=False)

    def _outputs(self, without: Sequence[int]) -> Floats:
        x, _, bought = self._rows(self._held_out)
        return self._mix.outputs(x, bought, without)

    def _rows(self, rows: slice) -> tuple[Floats, Targets, list[Features]]:
        return self._own.x[rows], self._own.y[rows], [each.part(rows) for each in self._features]

    def shapley(self, players: Sequence[Sequence[str]]) -> tuple[list[float], list[float]]:
        """A coalition is scored by masking the other players' tables, as training did at random."""
        owned = [[at for at in self._mix.tables if self._bought[at].name in p] for p in players]
        active = [at for at, tables in enumerate(owned) if tables]
        objective, y = self._own.objective, self._own.y[self._held_out]

        def losses(coalition: tuple[int, ...]) -> Floats:
            others = [owned[each] for at, each in enumerate(active) if at not in coalition]
            return objective.losses(y, self._outputs([at for own in others for at in own]))

        found = np.zeros((2, len(players)))
        if active:
            alone = objective.losses(y, self._alone)
            found[:, active] = shares_of(losses, alone, len(active), _MOST_COALITIONS)
        return found[0].tolist(), found[1].tolist()

    def save(self, folder: Path) -> None:
        own = self._own
        with progress.bar("Training on all rows"):
            mix = self._choice.fit(own.x, own.y, self._features)
        persons = own.table.id_name, np.array(own.table.ids.tolist()), np.array(own.table.keys)
        trained = np.sort(own.hashes[own.labelled])
        write_stored(
            folder, Stored(mix, own.encoding, own.classes, self._bought, *persons, trained)
        )
