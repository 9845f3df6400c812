"""What the sellers that must be bought count for, beyond their measured gain.

Deals are ranked first by how many such sellers they include. The rest of the ranking needs a worth
for data that may show no gain. Insisting on it says that it is worth about the budget, so each is
presumed worth its part of that at a high rung, and less where noise leaves less of it.
"""

import math

from peer.game.negotiation.terms import Demand

# The presumed worth is 1 - exp(-ε / this): about the share of a column's variance that survives.
_RUNG_SCALE = 2


def stake(demand: Demand) -> int:
    """What they are presumed worth together. A budget far above `value` only means "no limit"."""
    return max(min(demand.budget, demand.value or demand.budget), 1)


def premium(demand: Demand, epsilon: float, share: float, gain: float) -> float:
    """What including one such seller adds to a deal's score. `gain` is that seller's alone."""
    presumed = stake(demand) / len(demand.must_buy) * share * -math.expm1(-epsilon / _RUNG_SCALE)
    # More than any two deals can differ by otherwise.
    precedence = demand.budget + 4 * max(demand.value, stake(demand))
    return precedence + max(presumed - demand.value * max(gain, 0), 0)
