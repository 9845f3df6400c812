"""Exact integer sums of clipped rows. Sums of parts add up to the sums of the whole, bit for bit.

A row is scaled to unit length, centred, clipped to the frame's radius and rounded to a grid with
`grid_steps` steps to that radius. Its rounded length never passes the radius.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.privacy.frame import Frame, grid_steps, row_lengths, unit_rows

_BLOCK_ROWS = 8192
_TILE_VALUES = 2**17  # a tile of rows stays in cache while it is rounded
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
    tile = max(1, _TILE_VALUES // dimension)
    for start in range(0, len(x), _BLOCK_ROWS):
        block = x[start : start + _BLOCK_ROWS]
        grid = buffer[: len(block)]
        for at in range(0, len(block), tile):
            _round_to_grid(frame, block[at : at + tile], steps, grid[at : at + tile])
        second += _exact_gram(grid)
        first += np.ones(len(grid), np.float32) @ grid
        if y is None:
            continue
        labels = y[start : start + _BLOCK_ROWS]
        if frame.target_range:
            low, high = frame.target_range
            levels = np.rint((2 * (np.clip(labels, low, high) - low) / (high - low) - 1) * steps)
            levels = np.clip(levels.astype(np.float64), -steps, steps)
            cross += np.einsum("i,ij->j", levels, grid)
            totals += levels.sum()
        else:
            members = (labels == np.arange(classes)[:, None]).astype(np.float32)
            cross += (members @ grid).astype(np.float64) * steps
            totals += members.sum(axis=1, dtype=np.float64) * steps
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
    lengths = row_lengths(out)
    far = np.flatnonzero(lengths > steps - 1)
    out[far] *= ((steps - 1) / lengths[far])[:, None]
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
