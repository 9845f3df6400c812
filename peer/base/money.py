"""Money is counted in integer minor units. Only settings and printed results use major ones."""

from decimal import Decimal

MINOR_PER_MAJOR = 100


def to_minor(major: float) -> int:
    """Round down, so that a budget is never passed. Decimal keeps 0.29 from becoming 28."""
    return int(Decimal(str(major)) * MINOR_PER_MAJOR)


def to_major(minor: int) -> float:
    return minor / MINOR_PER_MAJOR
