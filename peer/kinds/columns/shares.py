"""Each seller's Shapley value in a forecast's gain. A coalition is scored by hiding the others."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats
from peer.game.shapley.values import from_worths, regression_shapley
from peer.kinds.columns.scoring import Scored
from peer.models.linear import Indices, Ridge, patterns
from peer.models.objectives import share

_ENUMERATED_PLAYERS = 6
_ORDERS = 32
_SAMPLED_COALITIONS = 64  # for each row
# The most work spent on eliminating inputs for each pattern of gaps, a few seconds' worth.
_MOST_ELIMINATION = 2**33


def of_gain(horizons: Sequence[Scored], players: Sequence[Sequence[str]]) -> Floats:
    """Values and errors [2, player], as shares of the own model's loss.

    A linear model's values under squared error are exact. Any other's errors are standard errors
    over the held-out rows, and include the chance of which orders were sampled.
    """
    whole = np.sum([each.objective.losses(each.y, each.alone) for each in horizons], axis=0)
    exact, by_row = np.zeros((2, len(players))), np.zeros((len(whole), len(players)))
    for scored in horizons:
        places = {name: at for at, player in enumerate(players) for name in player}
        seats = [places.get(name, -1) for name in scored.forecaster.reader.supplies]
        owners = np.array([*seats, -1])[scored.forecaster.reader.owners(scored.x.shape[1])]
        if not scored.forecaster.market or not players:
            continue
        if (found := _eliminated(scored, owners, len(players))) is not None:
            exact += found
        elif len(players) <= _ENUMERATED_PLAYERS:
            by_row += _enumerated(scored, owners, len(players))
        else:
            by_row += _sampled(scored, owners, len(players))
    ratios = np.array([share(part, whole, ordered=True) for part in by_row.T]).reshape(-1, 2)
    return np.asarray(exact / (whole.sum() or 1) + ratios.T * by_row.any())


def _losses(scored: Scored, owners: Indices, members: NDArray[np.bool_]) -> Floats:
    """Each row's loss with only its `members` [row, player] or [1, player]."""
    hidden = ~members[:, owners] & (owners >= 0)
    outputs = scored.forecaster.improved(np.where(hidden, np.nan, scored.x), scored.alone)[0]
    return scored.objective.losses(scored.y, outputs)


def _enumerated(scored: Scored, owners: Indices, players: int) -> Floats:
    """The loss that each player removes [row, player]."""
    coalitions = (np.arange(1 << players)[:, None] >> np.arange(players) & 1).astype(bool)
    weights = np.array([from_worths(unit).values for unit in np.eye(1 << players)])
    losses = np.column_stack([_losses(scored, owners, members[None]) for members in coalitions])
    return np.asarray(-losses @ weights)


def _sampled(scored: Scored, owners: Indices, players: int) -> Floats:
    """As `_enumerated`. Rows take different orders, so one pass over them tries many."""
    rng, rows = np.random.default_rng(0), np.arange(len(scored.y))
    pairs = max(_SAMPLED_COALITIONS // (2 * players), 1)
    ends = [_losses(scored, owners, np.full((1, players), there)) for there in (False, True)]
    removed = np.zeros((len(rows), players))
    for _ in range(pairs):
        pool = rng.random((_ORDERS, players)).argsort(axis=1)
        drawn = pool[rows * _ORDERS // len(rows)]
        for turns in (drawn, players - 1 - drawn):  # when each player joins, and the reverse
            chain = [_losses(scored, owners, turns < size) for size in range(1, players)]
            steps = -np.diff(np.column_stack([ends[0], *chain, ends[1]]))
            removed += np.take_along_axis(steps, turns, axis=1)
    return removed / (2 * pairs)


def _eliminated(scored: Scored, owners: Indices, players: int) -> Floats | None:
    """The loss that each player removes, and its error, if the model is a plain ridge."""
    model = scored.forecaster.market
    if not model or not model.ridge or model.forest or model.estimator:
        return None
    if not model.objective.is_quadratic or (scored.market[:, 0] <= model.floor).any():
        return None
    ridge: Ridge = model.ridge
    left = scored.y - (0 if model.anchor is None else scored.x[:, model.anchor])
    gaps = list(patterns(np.isnan(scored.x) | ~np.isfinite(ridge.penalty)))
    work = 2**23 + len(ridge.used) ** 3 + 2 ** min(players + 8, 31)
    if len(gaps) > max(_MOST_ELIMINATION // work, 2):
        return None
    penalty = np.nan_to_num(ridge.penalty, posinf=0)
    own = scored.objective.losses(scored.y, scored.alone)
    total = np.zeros((2, players))
    for rows, missing in gaps:
        base, *groups = (np.flatnonzero(~missing & (owners == at)) for at in range(-1, players))
        if not (there := [at for at, group in enumerate(groups) if len(group)]):
            continue
        x = model.bounded(scored.x[rows])
        part = np.nan_to_num((np.column_stack([x, left[rows]]) - ridge.centre) / ridge.scale)
        test = part.T @ part
        bare = model.point(np.where(owners < 0, x, np.nan))
        start = float(np.sum((scored.y[rows] - bare) ** 2))
        found = regression_shapley(
            ridge.moments,
            test,
            base.tolist(),
            [groups[a].tolist() for a in there],
            penalty,
        )
        # The empty coalition is the learner's own model, which may be another than this ridge's.
        total[0, there] += found.values * start + (own[rows].sum() - start) / len(there)
        total[1, there] += found.errors * start
    return total
