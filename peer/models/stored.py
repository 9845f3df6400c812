"""A trained model of any kind, as one versioned file of arrays, and its outputs as a table."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.base.archive import from_arrays, read_npz, to_arrays
from peer.base.errors import StorageError
from peer.base.files import private_file
from peer.base.types import Floats, Table

FILE = "model.npz"
_VERSION = 3


def write(folder: Path, model: object) -> None:
    arrays: dict[str, Any] = to_arrays(model, "model")
    with private_file(folder / FILE) as file:
        np.savez(file, version=_VERSION, **arrays)


def read(folder: Path, kind: str) -> Any:
    """Release 2 named the file after its kind."""
    older = folder / f"{kind}.npz"
    path = older if older.exists() and not (folder / FILE).exists() else folder / FILE
    try:
        arrays = read_npz(path.read_bytes())
        if arrays["version"] > _VERSION:
            raise StorageError(f"the model in {folder} needs a newer peermarket; upgrade it")
        return from_arrays(arrays, "model", kind)
    except FileNotFoundError:
        raise StorageError(f"the model in {folder} was pruned or lost; run `peer fit`") from None
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise StorageError(
            f"cannot read the model in {folder} ({error}); run `peer fit`"
        ) from error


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
