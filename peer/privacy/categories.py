"""Which of a column's categories may be named, and their shares. A name can be one row's alone."""

import math
from collections.abc import Sequence

import numpy as np

from peer.base.types import Floats
from peer.privacy.mechanisms import noisy_counts

# The chance that any name which one row alone holds is selected: a listing's δ.
LONE_NAME_CHANCE = 1e-8
LONGEST_NAME = 200


def threshold(epsilon: float, chance: float) -> int:
    """The noised count that a name must pass. Noise reaches t with a chance under e^(-εt/2)."""
    return 1 + math.ceil(-math.log(chance) * 2 / epsilon * (1 + 1e-5))


def select(
    places: Floats, names: Sequence[str], epsilon: float, chance: float, most: int
) -> tuple[tuple[str, ...], Floats]:
    """The commonest names and their noisy counts, under (ε, chance)-privacy.

    `places` has each row's place among `names`, or NaN.
    """
    counts = _counts(places, len(names))
    held = [at for at in np.flatnonzero(counts).tolist() if len(names[at]) <= LONGEST_NAME]
    held.sort(key=names.__getitem__)  # so that no tie is broken by the order of the rows
    noisy = noisy_counts(counts[held], 2, epsilon)
    largest = np.argsort(-noisy, kind="stable")[:most]
    kept = largest[noisy[largest] > threshold(epsilon, chance)]
    return tuple(names[held[at]] for at in kept), noisy[kept].astype(np.float64)


def count(places: Floats, names: int, epsilon: float) -> Floats:
    """The noisy counts of the first so many names, which are public already."""
    return noisy_counts(_counts(places, names)[:names], 2, epsilon).astype(np.float64)


def recoded(places: Floats, names: Sequence[str], public: Sequence[str]) -> Floats:
    """Places among `names`, as places among the `public` ones. All others take the next."""
    place_of = {name: at for at, name in enumerate(public)}
    table = np.array([*(place_of.get(name, len(public)) for name in names), np.nan])
    return table[np.nan_to_num(places, nan=len(names)).astype(np.intp)]


def _counts(places: Floats, names: int) -> np.ndarray:
    return np.bincount(places[~np.isnan(places)].astype(np.intp), minlength=names)
