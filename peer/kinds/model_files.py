"""A trained model as one versioned file of arrays."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.base.archive import to_arrays
from peer.base.errors import StorageError
from peer.base.files import private_file


def write_model(path: Path, version: int, model: object) -> None:
    arrays: dict[str, Any] = to_arrays(model, "model")
    with private_file(path) as file:
        np.savez(file, version=version, **arrays)


@contextmanager
def model_arrays(path: Path, *versions: int) -> Iterator[Mapping[str, NDArray[Any]]]:
    """The arrays of a file of one of these versions. Damage met in reading them is named too."""
    folder = path.parent
    try:
        with np.load(path, allow_pickle=False) as file:
            if file["version"] not in versions:
                raise StorageError(f"the model in {folder} needs a newer peermarket; upgrade it")
            yield file
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise StorageError(
            f"cannot read the model in {folder} ({error}); run `peer fit`"
        ) from error
