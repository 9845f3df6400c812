"""Shapley values of one forecast, fixed before its target is known.

If a coalition's forecast is d above the learner's own, and the target turns out e above it, the
coalition removed 2·e·d − d² of the squared error. Shapley values are linear in the game, so those
of d and of d² are all that need be kept.
"""

from collections.abc import Sequence

import numpy as np

from peer.base.types import Floats
from peer.game.shapley import elimination
from peer.game.shapley.coalitions import from_worths

# A few milliseconds. Beyond it, orders are sampled, and their errors average out over ticks.
_EXACT_WORK = 2**21
_ORDERS = 4


def forecast_shares(
    system: Floats, inputs: Floats, widths: Sequence[int], rng: np.random.Generator
) -> tuple[float, Floats]:
    """The own forecast, and each group's Shapley values of d and of d², as two rows.

    `system` is the penalised Gram matrix of the own inputs, each group's inputs, and the target.
    """
    alone, table = _without_own(system, inputs, widths)
    if not widths:
        return alone, np.zeros((2, 0))
    if elimination.subset_work(widths) > _EXACT_WORK:
        return alone, _sampled(table, widths, rng)
    shifts = _every_shift(table, widths)
    return alone, np.array([from_worths(shifts).values, from_worths(shifts**2).values])


def every_forecast(system: Floats, inputs: Floats, widths: Sequence[int]) -> Floats | None:
    """Each coalition's forecast, where bit i stands for group i. None if that would be slow."""
    if elimination.subset_work(widths) > _EXACT_WORK:
        return None
    alone, table = _without_own(system, inputs, widths)
    return alone + _every_shift(table, widths)


def error_removed(shares: Floats, own_error: float) -> Floats:
    """Each group's Shapley value, once the target is known to be `own_error` above the forecast."""
    return np.asarray(2 * own_error * shares[0] - shares[1])


def _without_own(system: Floats, inputs: Floats, widths: Sequence[int]) -> tuple[float, Floats]:
    own = len(inputs) - sum(widths)
    # With the inputs in place of the target's row, elimination leaves minus the forecast.
    table = system.copy()
    table[-1] = *inputs, 0
    table = table[own:, own:] - table[own:, :own] @ np.linalg.solve(
        table[:own, :own], table[:own, own:]
    )
    alone, table[-1, -1] = -float(table[-1, -1]), 0
    return alone, table


def _every_shift(table: Floats, widths: Sequence[int]) -> Floats:
    stack = table[..., None]
    for width in widths:
        joined = stack
        for _ in range(width):
            joined = joined[1:, 1:] - joined[1:, :1] * (joined[0, 1:] / joined[0, 0])
        stack = np.concatenate([stack[width:, width:], joined], axis=2)
    return np.asarray(-stack[0, 0])


def _sampled(table: Floats, widths: Sequence[int], rng: np.random.Generator) -> Floats:
    columns = np.split(np.arange(len(table) - 1), np.cumsum(widths)[:-1])
    orders = [rng.permutation(len(widths)) for _ in range(_ORDERS)]
    shares = np.zeros((2, len(widths)))
    for order in (*orders, *(order[::-1] for order in orders)):
        joining = np.concatenate([columns[group] for group in order])
        factor = np.linalg.cholesky(table[joining[:, None], joining])
        steps = np.linalg.solve(factor, np.column_stack([table[-1, joining], table[joining, -1]]))
        shifts = np.cumsum(steps.prod(axis=1))[np.cumsum(np.take(widths, order)) - 1]
        shares[:, order] += np.diff([shifts, shifts**2], prepend=0)
    return shares / (2 * _ORDERS)
