"""The model that a keyed purchase trains, its loss on held-out persons, and each seller's part."""

from collections.abc import Mapping

import numpy as np

from peer.base import progress
from peer.base.types import Floats
from peer.home.holdings import Holding
from peer.kinds.evidence import DUMMIES
from peer.kinds.keyed import market
from peer.kinds.keyed.effects import Effects
from peer.kinds.keyed.held import editions_of
from peer.kinds.keyed.market import Choice, Features
from peer.kinds.keyed.own import Own
from peer.kinds.keyed.stored import BoughtEdition, KeyedModel
from peer.models.objectives import Targets
from peer.models.shapley import Members
from peer.models.training import Training
from peer.privacy import slots

_TRUSTED = 0.95 * DUMMIES  # to beat


class KeyedTraining(Training):
    def __init__(self, own: Own, holdings: Mapping[str, Holding]) -> None:
        self._own, trusted = own, []
        self._bought: list[BoughtEdition] = []
        self._features: list[Features] = []
        train, self._held_out = slice(own.training), slice(own.training, None)
        cells = market.cells_for(own.objective, own.y[train])
        for name, holding in holdings.items():
            for seen in editions_of(holding):
                readings = seen.readings(own.ids)
                if Effects(readings, own.errors).dummies_beaten >= _TRUSTED:
                    trusted.append(len(self._bought))
                features = readings.features(min(cells, slots.cells_at(seen.rung)), own.choosing)
                self._bought.append(BoughtEdition(name, seen, features))
                self._features.append(Features(features, readings.symbols[: len(own.y)]))
        with progress.bar("Training"):
            self._choice = Choice.of(
                own.family, own.tuned, *self._rows(slice(own.choosing)), trusted
            )
            self._mix = self._choice.fit(*self._rows(train))
        sources = [self._bought[at].name for at in self._mix.tables]
        super().__init__(own.objective, own.y[self._held_out], sources)

    def outputs(self, members: Members) -> Floats:
        """A coalition is scored by masking the other tables, as training did at random."""
        x, _, bought = self._rows(self._held_out)
        without = [at for at, used in zip(self._mix.tables, members[0], strict=True) if not used]
        return self._mix.outputs(x, bought, without)

    def refitted(self) -> KeyedModel:
        own = self._own
        choice = Choice(self._choice.own) if self.falls_back else self._choice
        mix = choice.fit(own.x, own.y, self._features)
        persons = own.table.id_name, np.array(own.table.ids.tolist()), np.array(own.table.keys)
        trained = np.sort(own.hashes[own.labelled])
        return KeyedModel(mix, own.encoding, own.classes, self._bought, *persons, trained)

    def _rows(self, rows: slice) -> tuple[Floats, Targets, list[Features]]:
        return self._own.x[rows], self._own.y[rows], [each.part(rows) for each in self._features]
