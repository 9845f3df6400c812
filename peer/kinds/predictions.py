"""A model's outputs for the rows of a table, as the columns that `predict` writes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Floats, Table


def label_values(classes: Sequence[str]) -> NDArray[Any]:
    """Class names as the values that they spell: whole numbers, truth values, or else text."""
    names = np.array(classes, str)
    if set(classes) <= {"true", "false"}:
        return np.asarray(names == "true")
    try:
        numbers = names.astype(np.int64)
    except (ValueError, OverflowError):
        return names
    return numbers if (numbers.astype(str) == names).all() else names


def predictions(outputs: Floats, classes: Sequence[str], quantiles: Sequence[float]) -> Table:
    if not classes:
        levels = {f"q{level:g}": outputs[:, at] for at, level in enumerate(quantiles, 1)}
        return {"prediction": outputs[:, 0], **levels}
    outputs = np.ones_like(outputs) if len(classes) == 1 else outputs
    return {
        "prediction": label_values(classes)[outputs.argmax(axis=1)],
        "probability": outputs.max(axis=1),
        **{f"probability_{name}": outputs[:, at] for at, name in enumerate(classes)},
    }
