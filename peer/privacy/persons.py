"""Privacy for each person: everyone fills the same number of slots with their own rows.

Replacing one person, whatever their number of rows, then replaces exactly that many slots, and the
total tells only how many persons there are.
"""

import numpy as np
from numpy.typing import NDArray


def slots_filled(persons: NDArray[np.int64], slots: int) -> NDArray[np.int64]:
    """How often each row counts. A person's rows are thinned or repeated evenly to fill `slots`."""
    order = np.argsort(persons, kind="stable")
    sizes = np.bincount(persons)
    size, first = np.repeat(sizes, sizes), np.repeat(np.cumsum(sizes) - sizes, sizes)
    place = np.arange(len(persons)) - first
    filled = np.empty(len(persons), np.int64)
    filled[order] = (place + 1) * slots // size - place * slots // size
    return filled


def pilot_rows(rows: int, persons: NDArray[np.int64] | None, most: int) -> NDArray[np.int64]:
    """A uniform sample of rows in file order, or of persons with one row from each."""
    rng = np.random.default_rng()
    if persons is None:
        return np.sort(rng.choice(rows, min(rows, most), replace=False))
    one_each = np.flatnonzero(slots_filled(persons, 1))
    return np.sort(rng.choice(one_each, min(len(one_each), most), replace=False))
