"""Every coalition's forecast under a linear model, by eliminating one input at a time."""

from collections.abc import Sequence

import numpy as np

from peer.base.types import Floats
from peer.game.shapley import elimination

_EXACT_WORK = 2**21  # a few milliseconds


def every_forecast(system: Floats, inputs: Floats, widths: Sequence[int]) -> Floats | None:
    """Each coalition's forecast, where bit i stands for group i. None if that would be slow.

    `system` is the penalised Gram matrix of the own inputs, each group's inputs, and the target.
    """
    if elimination.subset_work(widths) > _EXACT_WORK:
        return None
    own = len(inputs) - sum(widths)
    # With the inputs in place of the target's row, elimination leaves minus the forecast.
    table = system.copy()
    table[-1] = *inputs, 0
    slopes = np.linalg.solve(table[:own, :own], table[:own, own:])
    stack = (table[own:, own:] - table[own:, :own] @ slopes)[..., None]
    for width in widths:
        joined = stack
        for _ in range(width):
            joined = joined[1:, 1:] - joined[1:, :1] * (joined[0, 1:] / joined[0, 0])
        stack = np.concatenate([stack[width:, width:], joined], axis=2)
    return np.asarray(-stack[0, 0])
