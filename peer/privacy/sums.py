"""Exact integer sums of clipped rows. Sums of parts add up to the sums of the whole, bit for bit.

A row is scaled to unit length, centred, clipped to the frame's radius and rounded to a grid with
`grid_steps` steps to that radius. Its rounded length never passes the radius.

For privacy by person, everyone fills the same number of slots with their own rows. Replacing one
person then replaces exactly that many slots, and the total tells only how many persons there are.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.privacy.frame import Frame, grid_steps, row_lengths, unit_rows

BLOCK_ROWS = 8192  # so many rows on the grid add up exactly in float32
_TILE_VALUES = 2**18  # a tile of rows stays in cache while it is rounded
_EXACT_IN_FLOAT32 = 2**24


@dataclass(frozen=True)
class Sums:
    """With q a row on the grid and t its label: `grid_steps` at its class, or its target."""

    rows: int
    first: NDArray[np.int64]  # of q
    second: NDArray[np.int64]  # of q qᵀ
    cross: NDArray[np.int64]  # of t qᵀ
    totals: NDArray[np.int64]  # of t

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(
            self.rows + other.rows,
            self.first + other.first,
            self.second + other.second,
            self.cross + other.cross,
            self.totals + other.totals,
        )


def sum_rows(frame: Frame, x: NDArray[Any], y: NDArray[Any] | None, classes: int) -> Sums:
    """`y` holds indices below `classes`, a numeric target, or nothing."""
    if len(x) > BLOCK_ROWS:
        first, second = (
            sum_rows(frame, x[half], None if y is None else y[half], classes)
            for half in (slice(len(x) // 2), slice(len(x) // 2, None))
        )
        return first + second
    dimension = x.shape[1]
    steps, tile = grid_steps(dimension), _TILE_VALUES // dimension
    grid = np.empty(x.shape, np.float32)
    for at in range(0, len(x), tile):
        _round_to_grid(frame, x[at : at + tile], steps, grid[at : at + tile])
    outputs = 1 if frame.target_range else classes
    cross, totals = np.zeros((outputs, dimension)), np.zeros(outputs)
    if y is not None and frame.target_range:
        low, high = frame.target_range
        levels = np.rint((2 * (np.clip(y, low, high) - low) / (high - low) - 1) * steps)
        levels = np.clip(levels.astype(np.float64), -steps, steps)
        cross[0], totals[0] = np.einsum("i,ij->j", levels, grid), levels.sum()
    elif y is not None:
        for label in np.unique(y):
            members = grid[y == label]
            cross[label], totals[label] = members.sum(axis=0), len(members)
        cross, totals = steps * cross, steps * totals
    parts = grid.sum(axis=0), _exact_gram(grid), cross, totals
    return Sums(len(x), *(part.astype(np.int64) for part in parts))


def _round_to_grid(frame: Frame, x: NDArray[Any], steps: int, out: NDArray[np.float32]) -> None:
    with np.errstate(all="ignore"):
        rows = np.asarray(x, dtype=np.float32)
        lengths = row_lengths(rows)
    extreme = ~((lengths > 1e-15) & (lengths < 1e15))
    lengths[extreme] = np.inf
    scale = np.float32(steps / frame.radius)
    with np.errstate(invalid="ignore"):
        np.multiply(rows, (scale / lengths)[:, None], out=out)
    if extreme.any():
        out[extreme] = unit_rows(x[extreme]) * scale
    out -= frame.centre * scale
    out *= ((steps - 1) / np.maximum(row_lengths(out), steps - 1))[:, None]
    np.rint(out, out=out)
    # Rounding can still carry a row past the radius. These squares are exact, so none is missed.
    squares = np.vecdot(out, out)
    over = np.flatnonzero(squares > steps**2)
    out[over] = np.trunc(out[over] * ((steps - 1) / np.sqrt(squares[over]))[:, None])


def _exact_gram(grid: NDArray[np.float32]) -> NDArray[np.floating[Any]]:
    gram = grid.T @ grid
    # No partial sum passes the largest diagonal entry, so below 2^24 none was rounded.
    if gram.diagonal().max() < _EXACT_IN_FLOAT32:
        return gram
    wide = grid.astype(np.float64)
    return wide.T @ wide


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
