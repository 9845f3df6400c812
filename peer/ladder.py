"""The values of ε at which data can be measured or sold. The protocol fixes them."""

import math

LN10 = math.log(10)
LN60 = math.log(60)
LADDER: tuple[float, ...] = (0.5, 1.0, 1.5, LN10, 3.0, 3.5, LN60, 5.0, 6.0, 7.0, 8.0)

# Other languages' logarithms may differ from ours in the last digits.
_TOLERANCE = 1e-9


def rungs_up_to(cap: float) -> tuple[float, ...]:
    """Every rung within `cap`, lowest first."""
    return tuple(rung for rung in LADDER if rung <= cap + _TOLERANCE)


def round_down(cap: float) -> float:
    """The highest rung within `cap`, which must be at least the lowest rung."""
    return rungs_up_to(cap)[-1]


def as_rung(epsilon: float) -> float | None:
    """The rung that a number from the wire stands for, or None if it is not on the ladder."""
    return next((rung for rung in LADDER if abs(rung - epsilon) <= _TOLERANCE), None)


def label(rung: float) -> str:
    return {LN10: "ln 10", LN60: "ln 60"}.get(rung, f"{rung:g}")
