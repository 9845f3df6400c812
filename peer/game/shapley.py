"""Shapley values of a regression, with no refit.

Regressing the leading columns out of the training and the held-out Gram matrix (a Schur
complement) leaves the Gram matrices of the residuals, whose last held-out entry is that fit's
squared error. The target is the last column.

A stack holds both matrices of many fits, in the shape (2 × columns − 1, columns, fits). Held-out
and training rows alternate, and the target's training row, which nothing reads, is left off. The
held-out matrix is only kept right up to symmetry, as (M + Mᵀ) / 2. That makes its update rank one
like the other's, so one product and one difference update the whole stack.

Fits that tie in training may predict differently. Then a third layer lies between the two: the
Gram matrix of the residuals' coefficients, which starts as the identity and is updated like the
held-out one. A column that training leaves free takes its slopes from that layer, so that every
fit is the one of least norm.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from peer.base.errors import InputError
from peer.base.types import Floats

# The table of worths for this many groups takes 64 MB.
_EXACT_GROUPS = 23
# Each of these is a few seconds of work.
_EXACT_WORK = 2**29
_SAMPLED_WORK = 2**35
_MAX_ORDERS = 20_000
_MIN_ORDERS = 16
_TOLERANCE = 1e-3

# The sampled orders depend on the game's size alone, so that a settlement can be recomputed.
_SEED = 0
_LEAST_REPLICATES = 12
# Columns have unit training norm. One with less than this left is spanned by those already in.
_SPANNED = 1e-11
# Up to this many columns, rank-one updates beat a batched eigendecomposition.
_NARROW = 4
# Entries in a stack or batch. Staying in the processor's cache is faster, and bounds memory.
_STACK_ENTRIES = 2**18
_BATCH_ENTRIES = 2**17
_WITH_NORMS = 3
_PANEL = 32
_LOWER = np.tri(_PANEL)
# Lifts a singular matrix so that its inverse has a Cholesky factor in every order.
_LEAST_EIGENVALUE = 1e-8

Table = tuple[Floats, Floats]
Orders = NDArray[np.intp]


@dataclass(frozen=True)
class Shapley:
    """Each player's value, and its standard error (0 when the value is exact)."""

    values: Floats
    errors: Floats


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
    stack = _regress_out(_stack_of(*grams), len(base))
    held_out = _held_out_of(stack)
    base_error = held_out[-1, -1, 0]
    if base_error <= 1e-14 * grams[1, -1, -1]:
        return Shapley(np.zeros(len(groups)), np.zeros(len(groups)))
    held_out /= base_error

    # For a few very wide groups, even the fewest orders cost more than every subset.
    order_work = stack.shape[1] ** 3
    exact_work = max(_EXACT_WORK, order_work)
    if len(groups) <= _EXACT_GROUPS and _subset_work(widths) <= exact_work:
        errors = _subset_errors(stack, widths)
        found = from_worths(np.subtract(1, errors, out=errors))
    else:
        marginals = _order_marginals(stack, widths)
        orders = min(max(_SAMPLED_WORK // order_work, _MIN_ORDERS), _MAX_ORDERS)
        found = _from_orders(marginals, len(groups), orders, _TOLERANCE)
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
    # Shifting by a row keeps the digits that centring would cancel, and zeroes a constant column.
    origin = train[0][0], train[1][0]
    raw = np.array([_gram(train, origin, "train"), _gram(test, origin, "test")])
    centring = np.eye(features + 2)[1:]
    centring[:, 0] = -raw[0, 0, 1:] / raw[0, 0, 0]
    grams = centring @ raw @ centring.T
    if not grams[1, -1, -1]:
        raise InputError("y_test always equals the mean of y_train, so R² is undefined; add rows")
    return regression_shapley(grams[0], grams[1], [], players, 0)


def _gram(table: Table, origin: Table, part: str) -> Floats:
    """Z'Z for Z = [1, x, y], each less its origin."""
    x, y = table
    with np.errstate(all="ignore"):
        rows = np.empty((len(x), x.shape[1] + 2))
        rows[:, 0], rows[:, -1] = 1, y - origin[1]
        np.subtract(x, origin[0], out=rows[:, 1:-1])
        gram = rows.T @ rows
    if not np.isfinite(gram).all():
        for name, values in ((f"x_{part}", x), (f"y_{part}", y)):
            if not np.isfinite(values).all():
                raise InputError(f"{name} has missing or infinite values; drop or fill them")
        raise InputError(f"x_{part} or y_{part} has values too large to square; scale them down")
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


def from_worths(worths: Floats) -> Shapley:
    """Exact values from all 2^n worths. Bit i of an index says whether player i is in."""
    players = len(worths).bit_length() - 1
    if players < 0 or worths.shape != (1 << players,):
        raise ValueError(f"a table of worths has 2^n entries, not the shape {worths.shape}")
    # With the index split in two halves, no temporary is larger than the table's square root.
    low, high = players // 2, players - players // 2
    table = worths.reshape(1 << high, 1 << low)
    values = np.concatenate([_half_values(table.T, low, high), _half_values(table, high, low)])
    return Shapley(values, np.zeros(players))


def _half_values(table: Floats, own: int, other: int) -> Floats:
    """The values of the `own` players, whose subsets index the table's rows."""
    by_size, if_in, if_out, members = _weights(own, other)
    sums = table @ by_size
    values: Floats = np.vecdot(sums, if_in) @ members - np.vecdot(sums, if_out) @ (1 - members)
    return values


@lru_cache(maxsize=64)
def _weights(own: int, other: int) -> tuple[Floats, Floats, Floats, Floats]:
    players = own + other
    joining = np.array([*(1 / (players * math.comb(players - 1, k)) for k in range(players)), 0])
    rows, columns = np.arange(1 << own), np.arange(1 << other)
    sizes = np.bitwise_count(rows)[:, None] + np.arange(other + 1)
    members = (rows[:, None] >> np.arange(own)) & 1
    by_size = np.eye(other + 1)[np.bitwise_count(columns)]
    return by_size, joining[sizes - 1], joining[sizes], members.astype(np.float64)


def _from_orders(
    marginals: Callable[[Orders], Floats], players: int, max_orders: int, tolerance: float = 0
) -> Shapley:
    """Sample orders until the standard errors' Euclidean norm is within `tolerance`.

    `marginals` gives what each player adds on joining, in the layout of the orders it is given.
    Each order comes with its reverse. If there is room, they also come in Latin squares, which
    put each player in each place once: the place explains most of the variance. The errors come
    from the spread between these independent replicates.
    """
    rng = np.random.default_rng(_SEED)
    shifts = players if max_orders >= 2 * players * _LEAST_REPLICATES else 1
    replicates: list[Floats] = []
    for _ in range(max(2, max_orders // (2 * shifts))):
        square = (rng.permutation(players) + np.arange(shifts)[:, None]) % players
        orders = rng.permutation(players)[square]
        orders = np.concatenate([orders, orders[:, ::-1]])
        replicates.append(np.bincount(orders.ravel(), marginals(orders).ravel()) / len(orders))
        enough = len(replicates) % _LEAST_REPLICATES == 0
        if enough and np.linalg.norm(_mean(replicates).errors) < tolerance:
            break
    return _mean(replicates)


def _mean(replicates: list[Floats]) -> Shapley:
    spread = np.std(replicates, axis=0, ddof=1)
    return Shapley(np.mean(replicates, axis=0), spread / math.sqrt(len(replicates)))


def _stack_of(train: Floats, test: Floats) -> Floats:
    """The stack of one fit."""
    layers = [test, np.eye(len(train)), train] if _ties_matter(train, test) else [test, train]
    return np.stack(layers, axis=1).reshape(-1, len(train), 1)[:-1]


def _ties_matter(train: Floats, test: Floats) -> bool:
    """Whether some mix of the features vanishes in training, but not when held out."""
    spreads, axes = np.linalg.eigh(train[:-1, :-1])
    free, held_out = axes[:, spreads <= _SPANNED], test[:-1, :-1]
    uncancelled = (np.sqrt(np.abs(np.diag(held_out))) @ np.abs(free)) ** 2
    return bool(np.any((free * (held_out @ free)).sum(axis=0) > _SPANNED * uncancelled))


def _held_out_of(stack: Floats) -> Floats:
    """A view of the stack's held-out matrices."""
    return stack[:: _layers(stack)]


def _layers(stack: Floats) -> int:
    return (len(stack) + 1) // int(stack.shape[1])


def _without(stack: Floats, width: int) -> Floats:
    return stack[_layers(stack) * width :, width:]


def _regress_out(stack: Floats, width: int, out: Floats | None = None) -> Floats:
    """The stack that is left when the first `width` columns join every fit."""
    if out is None:
        out = np.empty(_without(stack, width).shape)
    if width > _NARROW:
        _regress_out_block(stack, width, out)
    elif width > 1:
        _regress_out(_regress_out(stack, 1), width - 1, out)
    elif width:
        _regress_out_column(stack, out)
    else:
        out[:] = stack
    return out


def _regress_out_column(stack: Floats, out: Floats) -> None:
    layers = _layers(stack)
    pivot, cross = stack[layers - 1, 0], stack[layers:, 0].copy()
    if layers == _WITH_NORMS:
        spanned = pivot <= _SPANNED * stack[1, 0]
        row = np.where(spanned, (stack[1, 1:] + cross[1::layers]) / 2, stack[2, 1:])
        slopes = row / np.where(spanned, stack[1, 0], pivot)
        cross[2::layers] *= ~spanned
    else:
        if pivot.min() <= _SPANNED:
            pivot = np.where(pivot > _SPANNED, pivot, np.inf)
        slopes = stack[1, 1:] / pivot
    for layer in range(layers - 1):
        change = slopes * stack[layer, 0]
        change -= stack[layer, 1:]
        cross[layer::layers] -= change
    np.multiply(cross[:, None], slopes, out=out)
    np.subtract(stack[layers:, 1:], out, out=out)


def _regress_out_block(stack: Floats, width: int, out: Floats) -> None:
    layers = _layers(stack)
    *others, train = (
        np.ascontiguousarray(np.moveaxis(stack[at::layers], 2, 0)) for at in range(layers)
    )
    spreads, axes = np.linalg.eigh(train[:, :width, :width])
    least: float | Floats = _SPANNED
    if layers == _WITH_NORMS:
        norms = (others[1][:, :width] + others[1][:, :, :width].mT) / 2
        least = _SPANNED * (axes * (norms[..., :width] @ axes)).sum(axis=1)
    spanned, cross = spreads <= least, train[:, :width, width:]
    slopes = axes / np.where(spanned, np.inf, spreads)[:, None] @ (axes.mT @ cross)
    out[layers - 1 :: layers] = np.moveaxis(
        train[:, width:, width:] - cross.mT[:, :-1] @ slopes, 0, 2
    )
    if layers == _WITH_NORMS and spanned.any():
        free = axes * spanned[:, None]
        curvature = free.mT @ norms[..., :width] @ free + np.eye(width) * ~spanned[:, None]
        pull = free.mT @ (norms[..., width:] - norms[..., :width] @ slopes)
        slopes += free @ np.linalg.solve(curvature, pull)
    for layer, gram in enumerate(others):
        cross = gram[:, width:, :width] + gram[:, :width, width:].mT
        cross -= slopes.mT @ gram[:, :width, :width]
        out[layer::layers] = np.moveaxis(gram[:, width:, width:] - cross @ slopes, 0, 2)


def _subset_errors(stack: Floats, widths: Sequence[int]) -> Floats:
    """One fit's held-out error when each subset of the groups joins it, by bitmask."""
    errors = np.empty(1 << len(widths))
    with np.errstate():  # which restores the buffer size
        # NumPy would copy every run of fits that is shorter than its buffer.
        np.setbufsize(256)
        _fill(errors.reshape((2,) * len(widths)), stack, widths)
    return errors


def _fill(errors: Floats, stack: Floats, widths: Sequence[int]) -> None:
    """`errors` has an axis for each group to come, last first, then those that the fits span."""
    for depth, width in enumerate(widths, 1):
        without, fits = _without(stack, width), stack.shape[2]
        if 2 * without.size > _STACK_ENTRIES:
            halves = np.moveaxis(errors, len(widths) - depth, 0)
            _fill(halves[1, ...], _regress_out(stack, width), widths[depth:])
            errors, stack = halves[0, ...], without
        else:
            both = np.empty((*without.shape[:2], 2 * fits))
            both[..., :fits] = without
            _regress_out(stack, width, both[..., fits:])
            stack = both
    errors[...] = stack[0].reshape(errors.shape)


def _subset_work(widths: Sequence[int]) -> int:
    """What `_subset_errors` costs, in updates of one entry by one column."""
    work, left = 0, sum(widths) + 1
    for depth, width in enumerate(widths):
        passes = width if width <= _NARROW else _NARROW + width // 32
        work += (passes * left**2 + (width > _NARROW) * 30 * width**2) << depth
        left -= width
    return work


def _order_marginals(stack: Floats, widths: Sequence[int]) -> Callable[[Orders], Floats]:
    """A function from orders of the groups to the held-out error that each removes on joining.

    The Cholesky factor of the inverse training matrix, taken in reverse order, has as its columns
    the features made orthonormal in order of joining. So one factorisation gives every nested fit.
    """
    layers = _layers(stack)
    test, train = _held_out_of(stack)[..., 0], stack[layers - 1 :: layers, :, 0]
    if layers == _WITH_NORMS:
        # A vanishing ridge picks the fit of least norm.
        norms = stack[1::layers, :, 0]
        train = train + _LEAST_EIGENVALUE * (norms + norms.T)[:-1] / 2
    live = np.diag(train) > _SPANNED
    scales = np.append(live / np.sqrt(np.where(live, np.diag(train), 1)), 1)
    train = train * scales * scales[:-1, None]
    test = (test + test.T) / 2 * scales * scales[:, None]
    spreads, axes = np.linalg.eigh(train[:, :-1] + np.diag(~live))
    inverse = axes / np.maximum(spreads, _LEAST_EIGENVALUE) @ axes.T
    owners = np.repeat(np.arange(len(widths)), widths)
    columns, held_out = len(owners), np.ascontiguousarray(test[:-1, :-1])
    batch = max(1, _BATCH_ENTRIES // max(1, columns) ** 2)

    def marginals(orders: Orders) -> Floats:
        backwards = np.argsort(-np.argsort(orders)[:, owners], kind="stable")
        removed = np.zeros((len(orders), columns + 1))
        for start in range(0, len(orders), batch):
            order = backwards[start : start + batch]
            cells = order[:, :, None] * columns + order[:, None, :]
            basis = np.linalg.cholesky(inverse.take(cells))
            steps = (train[order, -1][:, None] @ basis).mT
            removed[start : start + batch, :0:-1] = _nested_gains(
                basis, steps, held_out.take(cells), test[-1, order]
            )
        joined = np.cumsum(np.asarray(widths)[orders], axis=1)
        return np.diff(np.take_along_axis(removed, joined, axis=1), prepend=0)

    return marginals


def _nested_gains(basis: Floats, steps: Floats, held_out: Floats, cross: Floats) -> Floats:
    """For each column, the held-out error removed by the fit on it and all later ones.

    Such a fit is zero on earlier columns, so working by panels skips half of each product.
    """
    gains, columns = np.empty(cross.shape), cross.shape[1]
    later = np.zeros((len(basis), 0, 1))
    for end in range(columns, 0, -_PANEL):
        start = max(end - _PANEL, 0)
        width = end - start
        fits = basis[:, start:, start:end] @ (steps[:, start:end] * _LOWER[:width, :width])
        fits[:, width:] += later
        later = fits[:, :, :1]
        squares = np.einsum("bij,bij->bj", fits, held_out[:, start:, start:] @ fits)
        gains[:, start:end] = 2 * (cross[:, None, start:] @ fits)[:, 0] - squares
    return gains
