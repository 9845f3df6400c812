"""Each seller's part in a gain on rows that are independent of each other."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from peer.base import progress
from peer.base.types import Floats
from peer.game.shapley.values import shapley_of
from peer.models.objectives import share

_ERROR_GROUPS = 32


def shares_of(
    losses: Callable[[tuple[int, ...]], Floats],
    alone: Floats,
    players: int,
    most: int,
    doubt: float = 1,
) -> tuple[Floats, Floats]:
    """Shapley values as shares of the own loss, and their errors, from about `most` coalitions.

    `losses` gives each row's under a coalition. `doubt` widens the error that comes of the rows.
    """
    count = min(_ERROR_GROUPS, len(alone))
    groups = np.random.default_rng(0).permutation(len(alone)) % count

    @cache
    def removed(coalition: tuple[int, ...]) -> Floats:
        return np.asarray(np.bincount(groups, alone - losses(coalition)), np.float64)

    def worth(group: int | slice, coalition: tuple[int, ...]) -> float:
        return float(np.sum(removed(coalition)[group]))

    with progress.bar("Valuing sellers"):
        whole = shapley_of(partial(worth, slice(None)), players, most)
        # Values are linear in the losses, so each group of rows has its own.
        parts = [shapley_of(partial(worth, at), players, most).values for at in range(count)]
    totals = np.asarray(np.bincount(groups, alone), np.float64)
    of_rows = np.array([share(part, totals, ordered=False)[1] for part in np.transpose(parts)])
    return whole.values / totals.sum(), np.hypot(whole.errors / totals.sum(), doubt * of_rows)
