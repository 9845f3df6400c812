"""Held-out errors of many least-squares fits, from two Gram matrices and no refit.

A stack has the shape (2, columns, columns, fits): the training and the held-out Gram matrix of
each fit, target last. Regressing the leading columns out of both (a Schur complement) leaves the
Gram matrices of the residuals, whose last held-out entry is that fit's squared error.
"""

from collections.abc import Callable, Sequence

import numpy as np

from peer.game.coalitions import Floats, Orders

# Columns have unit training norm. One with less than this left is spanned by those already in.
_SPANNED = 1e-11
# Up to this many columns, rank-one updates beat a batched eigendecomposition.
_NARROW = 4
# Entries in a stack or batch. Staying in the processor's cache is faster, and bounds memory.
_BATCH_ENTRIES = 2**17
# Lifts a singular matrix so that its inverse has a Cholesky factor in every order.
_LEAST_EIGENVALUE = 1e-8


def regress_out(stack: Floats, width: int) -> Floats:
    """The stack that is left when the first `width` columns join every fit."""
    if width > _NARROW:
        return _regress_out_block(stack, width)
    for _ in range(width):
        pivot, cross = stack[0, 0, 0], stack[:, 0, 1:]
        slopes = cross[0] / np.where(pivot > _SPANNED, pivot, np.inf)
        rest = stack[:, 1:, 1:] - cross[:, :, None] * slopes
        rest[1] -= slopes[:, None] * (cross[1] - stack[1, 0, 0] * slopes)
        stack = rest
    return stack


def _regress_out_block(stack: Floats, width: int) -> Floats:
    grams = np.ascontiguousarray(np.moveaxis(stack, 3, 1))
    block, cross = grams[..., :width, :width], grams[..., :width, width:]
    spreads, axes = np.linalg.eigh(block[0])
    slopes = axes / np.where(spreads > _SPANNED, spreads, np.inf)[:, None] @ (axes.mT @ cross[0])
    rest = grams[..., width:, width:] - cross.mT @ slopes
    rest[1] -= slopes.mT @ (cross[1] - block[1] @ slopes)
    restacked: Floats = np.moveaxis(rest, 1, 3)
    return restacked


def subset_errors(stack: Floats, widths: Sequence[int]) -> Floats:
    """The held-out error for each subset of the groups (rows, by bitmask) and each fit."""
    fits = stack.shape[3]
    if not widths:
        errors: Floats = stack[1, 0]
        return errors
    if stack.size > _BATCH_ENTRIES and fits > 1:
        return np.hstack([subset_errors(half, widths) for half in np.split(stack, 2, axis=3)])
    width = widths[0]
    both = np.concatenate([stack[:, width:, width:], regress_out(stack, width)], axis=3)
    return subset_errors(both, widths[1:]).reshape(-1, fits)


def subset_work(widths: Sequence[int]) -> int:
    """What `subset_errors` costs, in updates of one entry by one column."""
    work, left = 0, sum(widths) + 1
    for depth, width in enumerate(widths):
        passes = width if width <= _NARROW else _NARROW + width // 32
        work += (passes * left**2 + (width > _NARROW) * 30 * width**2) << depth
        left -= width
    return work


def order_marginals(grams: Floats, widths: Sequence[int]) -> Callable[[Orders], Floats]:
    """A function from orders of the groups to the held-out error that each removes on joining.

    The Cholesky factor of the inverse training matrix, taken in reverse order, has as its columns
    the features made orthonormal in order of joining. So one factorisation gives every nested fit.
    """
    live = np.diag(grams[0])[:-1] > _SPANNED
    scales = np.append(live / np.sqrt(np.where(live, np.diag(grams[0])[:-1], 1)), 1)
    train, test = grams * scales * scales[:, None]
    spreads, axes = np.linalg.eigh(train[:-1, :-1] + np.diag(~live))
    inverse = axes / np.maximum(spreads, _LEAST_EIGENVALUE) @ axes.T
    owners = np.repeat(np.arange(len(widths)), widths)
    columns, held_out = len(owners), np.ascontiguousarray(test[:-1, :-1])
    batch = max(1, _BATCH_ENTRIES // 4 // max(1, columns) ** 2)

    def marginals(orders: Orders) -> Floats:
        backwards = np.argsort(-np.argsort(orders)[:, owners], kind="stable")
        removed = np.zeros((len(orders), columns + 1))
        for start in range(0, len(orders), batch):
            order = backwards[start : start + batch]
            cells = order[:, :, None] * columns + order[:, None, :]
            basis = np.linalg.cholesky(inverse.take(cells))
            steps = basis * (train[-1, order][:, None] @ basis)
            fits = np.cumsum(steps[:, :, ::-1], axis=2)
            removed[start : start + batch, 1:] = 2 * (test[-1, order][:, None] @ fits)[:, 0]
            removed[start : start + batch, 1:] -= np.einsum(
                "bij,bij->bj", fits, held_out.take(cells) @ fits
            )
        joined = np.cumsum(np.asarray(widths)[orders], axis=1)
        return np.diff(np.take_along_axis(removed, joined, axis=1), prepend=0)

    return marginals
