"""Embedding files as data sets, and a buyer that measures sellers with the product's own code."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from peer import ladder
from peer.base.errors import InputError
from peer.data.rows import open_rows
from peer.data.source import Source
from peer.privacy import moments
from peer.privacy.frame import estimate_frame, unit_rows
from peer.privacy.sums import sum_rows
from peer.valuation.rows.directions import real_directions
from peer.valuation.rows.ranking import Ranker, RankScore, Spread, with_counts

Rows = NDArray[np.float32]
Indices = NDArray[np.intp]
Measured = dict[str, float]

BUYER_ROWS = 100
COMPONENTS = 10
SAMPLED = "default, with a sample"
# The default ranking was chosen on this file, so it is kept out of the results.
_CHOSEN_ON = "fashion-c"
_SUFFIXES = (".npz", ".npy", ".parquet", ".csv")
_MIN_ROWS = 3 * BUYER_ROWS


class DataSet(NamedTuple):
    x: Rows
    y: Indices | None

    @property
    def classes(self) -> int:
        return 0 if self.y is None else int(self.y.max()) + 1


def read_sets(folder: Path) -> dict[str, DataSet]:
    """One set for each file, except that `name-a`, `name-b` and so on are parts of `name`."""
    parts = defaultdict(list)
    for path in sorted(folder.glob("*")):
        if path.suffix.lower() in _SUFFIXES and path.stem != _CHOSEN_ON:
            file = open_rows(Source(data=path))
            parts[path.stem.split("-")[0], file.dimension, file.classes].append((path, file))
    sets = {}
    for (name, _, classes), files in parts.items():
        x, y = zip(*(file.load() for _, file in files), strict=True)
        if sum(map(len, x)) < _MIN_ROWS:
            raise InputError(f"{files[0][0]} has under {_MIN_ROWS} rows; move it out of the folder")
        shared_name = sum(key[0] == name for key in parts) > 1
        sets[files[0][0].name if shared_name else name] = DataSet(
            np.concatenate(x), np.concatenate(y) if classes else None
        )
    if not any(data.classes > 1 for data in sets.values()):
        raise InputError(f"{folder} holds no embedding file with class labels; name one that does")
    return sets


class Buyer:
    def __init__(self, x: Rows, y: Indices | None) -> None:
        own, self._classes = unit_rows(x), np.unique([0] if y is None else y)
        self._directions = real_directions(own, y, COMPONENTS)
        self._ranker = Ranker(own, y, self._directions)

    def measure(self, held: Rows) -> Measured:
        """Every measure of a seller's rows, with no noise."""
        spread = Spread.of(unit_rows(held) @ self._directions.T)
        return _named(self._ranker.score(*spread, len(held), (0, 0)))

    def measure_privately(self, held: Rows, y: Indices, rungs: list[float]) -> dict[str, Measured]:
        """Every measure at each rung, from one draw down the ladder as a seller makes it.

        A sample is that same rung with its labels, whose classes the seller declared.
        """
        frame, directions, found = estimate_frame(held), self._directions, {}
        sums = sum_rows(frame, held, y, max(y.max(), self._classes.max()) + 1)
        for rung, noised in moments.draw_rungs(sums, max(rungs)):
            if rung in rungs:
                noise = moments.noise_levels(rung, len(held), frame.radius)
                means = moments.to_means(noised, frame, len(held))
                preview = moments.from_means(means, frame, len(held), noise)
                score = self._ranker.score(
                    directions @ preview.mean,
                    directions @ preview.covariance @ directions.T,
                    len(held),
                    (noise.offset, noise.second),
                )
                sampled = with_counts(score, preview.totals[self._classes] * len(held), len(held))
                found[ladder.label(rung)] = _named(score) | {SAMPLED: sampled.lower_bound}
            if rung == min(rungs):
                break
        return found


def _named(score: RankScore) -> Measured:
    return score.measures | {"default": score.lower_bound}
