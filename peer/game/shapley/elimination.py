"""Held-out errors of many least-squares fits, from two Gram matrices and no refit.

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

from collections.abc import Callable, Sequence

import numpy as np

from peer.base.types import Floats
from peer.game.shapley.coalitions import Orders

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


def stack_of(train: Floats, test: Floats) -> Floats:
    """The stack of one fit."""
    layers = [test, np.eye(len(train)), train] if _ties_matter(train, test) else [test, train]
    return np.stack(layers, axis=1).reshape(-1, len(train), 1)[:-1]


def _ties_matter(train: Floats, test: Floats) -> bool:
    """Whether some mix of the features vanishes in training, but not when held out."""
    spreads, axes = np.linalg.eigh(train[:-1, :-1])
    free, held_out = axes[:, spreads <= _SPANNED], test[:-1, :-1]
    uncancelled = (np.sqrt(np.abs(np.diag(held_out))) @ np.abs(free)) ** 2
    return bool(np.any((free * (held_out @ free)).sum(axis=0) > _SPANNED * uncancelled))


def held_out_of(stack: Floats) -> Floats:
    """A view of the stack's held-out matrices."""
    return stack[:: _layers(stack)]


def _layers(stack: Floats) -> int:
    return (len(stack) + 1) // int(stack.shape[1])


def _without(stack: Floats, width: int) -> Floats:
    return stack[_layers(stack) * width :, width:]


def regress_out(stack: Floats, width: int, out: Floats | None = None) -> Floats:
    """The stack that is left when the first `width` columns join every fit."""
    if out is None:
        out = np.empty(_without(stack, width).shape)
    if width > _NARROW:
        _regress_out_block(stack, width, out)
    elif width > 1:
        regress_out(regress_out(stack, 1), width - 1, out)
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


def subset_errors(stack: Floats, widths: Sequence[int]) -> Floats:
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
            _fill(halves[1, ...], regress_out(stack, width), widths[depth:])
            errors, stack = halves[0, ...], without
        else:
            both = np.empty((*without.shape[:2], 2 * fits))
            both[..., :fits] = without
            regress_out(stack, width, both[..., fits:])
            stack = both
    errors[...] = stack[0].reshape(errors.shape)


def subset_work(widths: Sequence[int]) -> int:
    """What `subset_errors` costs, in updates of one entry by one column."""
    work, left = 0, sum(widths) + 1
    for depth, width in enumerate(widths):
        passes = width if width <= _NARROW else _NARROW + width // 32
        work += (passes * left**2 + (width > _NARROW) * 30 * width**2) << depth
        left -= width
    return work


def order_marginals(stack: Floats, widths: Sequence[int]) -> Callable[[Orders], Floats]:
    """A function from orders of the groups to the held-out error that each removes on joining.

    The Cholesky factor of the inverse training matrix, taken in reverse order, has as its columns
    the features made orthonormal in order of joining. So one factorisation gives every nested fit.
    """
    layers = _layers(stack)
    test, train = held_out_of(stack)[..., 0], stack[layers - 1 :: layers, :, 0]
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
