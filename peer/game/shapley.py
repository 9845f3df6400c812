"""What each group of features adds to a regression's held-out fit, as Shapley values."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from peer.errors import InputError
from peer.game import elimination
from peer.game.coalitions import Floats, Shapley, from_orders, from_worths, shapley_of

__all__ = ["Shapley", "from_worths", "regression_shapley", "shapley", "shapley_of"]

# The table of worths for this many groups takes 64 MB.
_EXACT_GROUPS = 23
# Each of these is a few seconds of work.
_EXACT_WORK = 2**29
_SAMPLED_WORK = 2**35
_MAX_ORDERS = 20_000
_MIN_ORDERS = 16
_TOLERANCE = 1e-3


def regression_shapley(
    train_gram: Floats,
    test_gram: Floats,
    base: Sequence[int],
    groups: Sequence[Sequence[int]],
    ridge: float | Floats,
) -> Shapley:
    """Each group's share of the held-out squared error of the model on the `base` columns.

    Each Gram matrix is Z'Z for Z = [features..., target]. `ridge`, one number or one for each
    feature, is added to the training diagonal. A column that others span in training is left out
    of that fit.
    """
    # Wide groups go first, while there are still few fits to update.
    order = sorted(range(len(groups)), key=lambda group: -len(groups[group]))
    widths = [len(groups[group]) for group in order]
    grams = np.array([train_gram, test_gram], dtype=np.float64)
    diagonal = np.arange(np.size(ridge) if np.ndim(ridge) else len(train_gram) - 1)
    grams[0, diagonal, diagonal] += ridge
    used = [*base, *(column for group in order for column in groups[group]), -1]
    grams = grams[:, used][:, :, used]
    norms = np.sqrt(np.diag(grams[0]))
    norms = np.where(norms > 0, norms, 1)
    grams /= norms * norms[:, None]
    stack = elimination.regress_out(grams[..., None], len(base))
    base_error = stack[1, -1, -1, 0]
    if base_error <= 1e-14 * grams[1, -1, -1]:
        return Shapley(np.zeros(len(groups)), np.zeros(len(groups)))
    stack[1] /= base_error

    # For a few very wide groups, even the fewest orders cost more than every subset.
    order_work = len(stack[0]) ** 3
    exact_work = max(_EXACT_WORK, order_work)
    if len(groups) <= _EXACT_GROUPS and elimination.subset_work(widths) <= exact_work:
        found = from_worths(1 - elimination.subset_errors(stack, widths)[:, 0])
    else:
        marginals = elimination.order_marginals(stack[..., 0], widths)
        orders = min(max(_SAMPLED_WORK // order_work, _MIN_ORDERS), _MAX_ORDERS)
        found = from_orders(marginals, len(groups), orders, _TOLERANCE)
    back = np.argsort(order)
    return Shapley(found.values[back], found.errors[back])


def shapley(
    x_train: ArrayLike,
    y_train: ArrayLike,
    x_test: ArrayLike,
    y_test: ArrayLike,
    groups: Sequence[Sequence[int]] | None = None,
) -> Shapley:
    """Split a linear regression's held-out R² between its features, or groups of them.

    The model has an intercept, and R² is measured against the training mean. `groups` lists each
    player's column numbers, from 0, and must name every column once. The values are exact for up
    to 23 single columns. Beyond that they are sampled, and `errors` holds their standard errors.
    """
    train, test = _table(x_train, y_train, "train"), _table(x_test, y_test, "test")
    features = train.shape[1] - 1
    if test.shape[1] != train.shape[1]:
        raise InputError(
            f"x_train has {features} columns and x_test has {test.shape[1] - 1}; "
            "give both the same columns"
        )
    players = _players(groups, features)
    # Shifting by a row first makes a constant column exactly zero, which its mean might not.
    first = train[0].copy()
    train -= first
    centre = np.full(len(train), 1 / len(train)) @ train
    train -= centre
    test -= first + centre
    if not test[:, -1].any():
        raise InputError("y_test always equals the mean of y_train, so R² is undefined; add rows")
    return regression_shapley(train.T @ train, test.T @ test, [], players, 0)


def _table(x: ArrayLike, y: ArrayLike, part: str) -> Floats:
    features, target = _numbers(x, f"x_{part}"), _numbers(y, f"y_{part}")
    if features.ndim != 2 or not features.size:
        raise InputError(f"x_{part} has the shape {features.shape}; give it rows and columns")
    if target.shape not in ((len(features),), (len(features), 1)):
        raise InputError(
            f"y_{part} has the shape {target.shape}; "
            f"give one value for each of the {len(features)} rows of x_{part}"
        )
    return np.column_stack([features, target])


def _numbers(values: ArrayLike, name: str) -> Floats:
    try:
        numbers = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not an array of numbers ({error}); convert it") from None
    if not np.isfinite(numbers).all():
        raise InputError(f"{name} has missing or infinite values; drop or fill them")
    return numbers


def _players(groups: Sequence[Sequence[int]] | None, features: int) -> Sequence[Sequence[int]]:
    if groups is None:
        return [[column] for column in range(features)]
    remedy = f"list each player's columns, naming each of 0 to {features - 1} once"
    try:
        players = [[range(features).index(column) for column in group] for group in groups]
    except (TypeError, ValueError):
        raise InputError(f"groups is not lists of column numbers; {remedy}") from None
    counts = np.bincount([column for group in players for column in group], minlength=features)
    for column in np.flatnonzero(counts != 1):
        raise InputError(f"groups names column {column} {counts[column]} times; {remedy}")
    return players
