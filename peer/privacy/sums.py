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

_BLOCK_ROWS = 8192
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
    """Sum one chunk. `y` holds indices below `classes`, a numeric target, or nothing."""
    dimension = x.shape[1]
    steps = grid_steps(dimension)
    outputs = 1 if frame.target_range else classes
    first, second = np.zeros(dimension), np.zeros((dimension, dimension))
    cross, totals = np.zeros((outputs, dimension)), np.zeros(outputs)
    buffer = np.empty((min(len(x), _BLOCK_ROWS), dimension), np.float32)
    ones = np.ones(len(buffer), np.float32)
    tile = max(1, _TILE_VALUES // dimension)
    for start in range(0, len(x), _BLOCK_ROWS):
        block = x[start : start + _BLOCK_ROWS]
        grid = buffer[: len(block)]
        labels = None if y is None else y[start : start + _BLOCK_ROWS]
        # In the order of their classes, each class's rows add up at no cost for the other classes.
        order = None if labels is None or frame.target_range else np.argsort(labels)
        for at in range(0, len(block), tile):
            rows = block[at : at + tile] if order is None else block[order[at : at + tile]]
            _round_to_grid(frame, rows, steps, grid[at : at + tile])
        second += _exact_gram(grid)
        first += ones[: len(grid)] @ grid
        if labels is None:
            continue
        if frame.target_range:
            low, high = frame.target_range
            levels = np.rint((2 * (np.clip(labels, low, high) - low) / (high - low) - 1) * steps)
            levels = np.clip(levels.astype(np.float64), -steps, steps)
            cross += np.einsum("i,ij->j", levels, grid)
            totals += levels.sum()
        else:
            ends = np.searchsorted(labels[order], np.arange(classes + 1))
            for label in np.flatnonzero(np.diff(ends)):
                members = grid[ends[label] : ends[label + 1]]
                cross[label] += (ones[: len(members)] @ members).astype(np.float64) * steps
            totals += np.diff(ends) * steps
    return Sums(len(x), *(part.astype(np.int64) for part in (first, second, cross, totals)))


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
