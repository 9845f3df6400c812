"""What each group of features adds to a regression's held-out fit, as Shapley values."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from peer.base.errors import InputError
from peer.base.types import Floats
from peer.game.shapley import elimination
from peer.game.shapley.coalitions import Shapley, from_orders, from_worths

# The table of worths for this many groups takes 64 MB.
_EXACT_GROUPS = 23
# Each of these is a few seconds of work.
_EXACT_WORK = 2**29
_SAMPLED_WORK = 2**35
_MAX_ORDERS = 20_000
_MIN_ORDERS = 16
_TOLERANCE = 1e-3
# A column whose variance is less than this share of its mean square is centred row by row.
_LEAST_SPREAD = 0.01

Table = tuple[Floats, Floats]


def regression_shapley(
    train_gram: Floats,
    test_gram: Floats,
    base: Sequence[int],
    groups: Sequence[Sequence[int]],
    ridge: float | Floats,
) -> Shapley:
    """Each group's share of the held-out squared error of the model on the `base` columns.

    Each Gram matrix is Z'Z for Z = [features..., target]. `ridge`, one number or one for each
    feature, is added to the training diagonal. A fit that is not unique is the one of least norm,
    with each column scaled to unit norm in training.
    """
    grams = np.array([train_gram, test_gram], dtype=np.float64)
    diagonal = np.arange(np.size(ridge) if np.ndim(ridge) else len(train_gram) - 1)
    grams[0, diagonal, diagonal] += ridge
    norms = np.sqrt(np.diag(grams[0]))
    # A feature that training never saw gets no weight, however large it is when held out.
    norms = np.where(norms > 0, norms, np.append(np.full(len(norms) - 1, np.inf), 1))
    grams /= norms * norms[:, None]
    # Wide groups go first, while there are still few fits to update. The data ranks the rest, so
    # that the same orders are sampled however the columns are arranged.
    ranks = np.square(grams[:, -1]).sum(axis=0).tolist()
    keys = [(-len(group), sum(ranks[column] for column in group)) for group in groups]
    order = sorted(range(len(groups)), key=keys.__getitem__)
    widths = [len(groups[group]) for group in order]
    used = [*base, *(column for group in order for column in groups[group]), -1]
    grams = grams[:, used][:, :, used]
    stack = elimination.regress_out(elimination.stack_of(*grams), len(base))
    held_out = elimination.held_out_of(stack)
    base_error = held_out[-1, -1, 0]
    if base_error <= 1e-14 * grams[1, -1, -1]:
        return Shapley(np.zeros(len(groups)), np.zeros(len(groups)))
    held_out /= base_error

    # For a few very wide groups, even the fewest orders cost more than every subset.
    order_work = stack.shape[1] ** 3
    exact_work = max(_EXACT_WORK, order_work)
    if len(groups) <= _EXACT_GROUPS and elimination.subset_work(widths) <= exact_work:
        errors = elimination.subset_errors(stack, widths)
        found = from_worths(np.subtract(1, errors, out=errors))
    else:
        marginals = elimination.order_marginals(stack, widths)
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
    A fit that is not unique is the one of least norm on standardised columns.
    """
    train, test = _table(x_train, y_train, "train"), _table(x_test, y_test, "test")
    features, others = train[0].shape[1], test[0].shape[1]
    if others != features:
        raise InputError(
            f"x_train has {features} columns and x_test has {others}; give both the same columns"
        )
    players = _players(groups, features)
    grams = _centred_grams(train, test)
    if grams is None:
        # Shifting by a row makes a constant column exactly zero, which its mean might not.
        x, y = train[0][0], train[1][0]
        train, test = ((part[0] - x, part[1] - y) for part in (train, test))
        x, y = (np.full(len(part), 1 / len(part)) @ part for part in train)
        grams = np.array([_gram(part[0] - x, part[1] - y)[1:, 1:] for part in (train, test)])
    if not grams[1, -1, -1]:
        raise InputError("y_test always equals the mean of y_train, so R² is undefined; add rows")
    return regression_shapley(grams[0], grams[1], [], players, 0)


def _centred_grams(train: Table, test: Table) -> Floats | None:
    """Both Gram matrices about the training mean, or None if that would cancel too many digits."""
    raw = np.array([_gram(*train), _gram(*test)])
    if not np.isfinite(raw).all():
        part = "test" if np.isfinite(raw[0]).all() else "train"
        x, y = test if part == "test" else train
        for name, values in ((f"x_{part}", x), (f"y_{part}", y)):
            if not np.isfinite(values).all():
                raise InputError(f"{name} has missing or infinite values; drop or fill them")
        raise InputError(f"x_{part} or y_{part} has values too large to square; scale them down")
    centring = np.eye(raw.shape[1])[1:]
    centring[:, 0] = -raw[0, 0, 1:] / raw[0, 0, 0]
    grams: Floats = centring @ raw @ centring.T
    kept = grams.diagonal(0, 1, 2) >= _LEAST_SPREAD * raw.diagonal(0, 1, 2)[:, 1:]
    return grams if kept.all() else None


def _gram(x: Floats, y: Floats) -> Floats:
    """Z'Z for Z = [1, x, y], which is never built: copying the rows would take longer."""
    ends = np.array([np.ones(len(y)), y])
    gram = np.empty((x.shape[1] + 2,) * 2)
    with np.errstate(all="ignore"):
        gram[1:-1, 1:-1] = x.T @ x
        for at, end in zip((0, -1), ends, strict=True):
            gram[at, 1:-1] = end @ x
            gram[at, :: len(gram) - 1] = ends @ end
            gram[:, at] = gram[at]
    return gram


def _table(x: ArrayLike, y: ArrayLike, part: str) -> Table:
    features, target = _numbers(x, f"x_{part}"), _numbers(y, f"y_{part}")
    if features.ndim != 2 or not features.size:
        raise InputError(f"x_{part} has the shape {features.shape}; give it rows and columns")
    if target.shape not in ((len(features),), (len(features), 1)):
        raise InputError(
            f"y_{part} has the shape {target.shape}; "
            f"give one value for each of the {len(features)} rows of x_{part}"
        )
    return features, target.ravel()


def _numbers(values: ArrayLike, name: str) -> Floats:
    try:
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not an array of numbers ({error}); convert it") from None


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
