"""Money is counted in integer minor units. Only settings and printed results use major ones."""

from decimal import ROUND_HALF_UP, Decimal

MINOR_PER_MAJOR = 100


def to_minor(major: float) -> int:
    """Round down, so that a budget is never passed. Decimal keeps 0.29 from becoming 28."""
    return int(Decimal(str(major)) * MINOR_PER_MAJOR)


def nearest_minor(major: float) -> int:
    """For an amount that was paid, which a spreadsheet may give as 20.099999999999998."""
    return int((Decimal(str(major)) * MINOR_PER_MAJOR).to_integral_value(ROUND_HALF_UP))


def to_major(minor: int) -> float:
    return minor / MINOR_PER_MAJOR
