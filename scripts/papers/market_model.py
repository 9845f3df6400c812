"""The four agents of the market paper's section IV, and the terms that it leaves open."""

import numpy as np
from numpy.typing import NDArray

from peer.kinds.columns.codes import SCHEMES
from peer.privacy import levels, response

Floats = NDArray[np.float64]

INTERCEPT, COEFFICIENTS, NOISE_VARIANCE = 0.2, np.array([0.4, -0.3, -0.6, 0.2]), 0.3
HISTORY = 10_000
SELLERS = ("a2", "a3", "a4")

# The paper gives none of these. They are those of `peer demo`.
SIMILARITY = 0.5  # of x2 and x3
VALUE, BUDGET = 5_000, 2_000


def sample(
    rng: np.random.Generator, rows: int, rho23: float = 0, rho34: float = 0
) -> tuple[Floats, Floats]:
    """The features x1 to x4, each of unit variance, and the target."""
    x = rng.standard_normal((rows, len(COEFFICIENTS)))
    for column, rho in ((2, rho23), (3, rho34)):
        x[:, column] = rho * x[:, column - 1] + np.sqrt(1 - rho**2) * x[:, column]
    return x, INTERCEPT + x @ COEFFICIENTS + rng.normal(0, np.sqrt(NOISE_VARIANCE), rows)


def as_sold(column: Floats, rung: float) -> Floats:
    """What a learner decodes of a column, whose levels its seller found from the history."""
    found = levels.find_levels(column[:HISTORY], response.level_cost(HISTORY, 1), HISTORY)
    true = levels.quantise(column, found.cuts)[:, None]
    codes = response.separate_noise(HISTORY, 1).respond(true, rung)[-1]
    book = SCHEMES["levels/2"].decoders(HISTORY, [(found.centres[None], found.shares[None])])[rung]
    return (book.mean + book.deviation * book.decode(codes))[:, 0]
