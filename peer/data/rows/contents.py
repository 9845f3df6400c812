"""What a reader of rows finds in a file."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.data.rows.labels import Coded


@dataclass(frozen=True)
class Contents:
    """What a format's reader found, before the checks that all formats share."""

    rows: int
    dimension: int
    vectors: Callable[[int], Iterator[NDArray[Any]]]  # in batches of about this many rows
    where: Callable[[int], str]  # a row's place in the file
    notes: dict[str, str]
    space: str | None = None
    labels: Coded | None = None
    targets: NDArray[np.float64] | None = None
    persons: Coded | None = None
    columns: tuple[str, ...] = ()  # the features' folded names, if each is a column
    mixed: bool = False  # whether the vectors encode a mixed table
