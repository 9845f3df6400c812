"""Stream the rows of a matrix in an .npy or .npz file, without ever unpickling."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from peer.base.archive import HEADER_LOCK
from peer.base.errors import InputError
from peer.data.layout import listed, quote
from peer.data.table import parsing

SUFFIXES = (".npz", ".npy")


class ArrayFile:
    """The arrays of a file by name. The only array of an .npy file is called X."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_archive = path.suffix.lower() == ".npz"
        self.names = ["X"]
        if self._is_archive:
            with parsing("a NumPy file"), zipfile.ZipFile(path) as archive:
                self.names = [name.removesuffix(".npy") for name in archive.namelist()]

    def find(self, name: str) -> str | None:
        """The array with this name, in any letter case."""
        spelt = (other for other in self.names if other.lower() == name.lower())
        return name if name in self.names else next(spelt, None)

    def require(self, name: str) -> str:
        if found := self.find(name):
            return found
        raise InputError(
            f"there is no array {quote(name)}, only {listed(self.names) or 'none'}; "
            "save it as numpy.savez(path, X=rows, y=labels)"
        )

    def load(self, name: str) -> NDArray[Any]:
        with self._open(name) as file:
            shape, by_column, dtype = _header(file, name)
            return np.frombuffer(file.read(), dtype).reshape(shape, order="F" if by_column else "C")

    def matrix_shape(self, name: str) -> tuple[int, int]:
        with self._open(name) as file:
            shape, _, dtype = _header(file, name)
        if len(shape) != 2 or dtype.kind not in "fiub":
            raise InputError(
                f"{name} has shape {shape} and type {dtype}; "
                "save it as a matrix of numbers with one row a record"
            )
        return shape[0], shape[1]

    def batches(self, name: str, size: int) -> Iterator[NDArray[Any]]:
        with self._open(name) as file:
            (rows, width), by_column, dtype = _header(file, name)
            if by_column:
                yield from self._transposed(file, (rows, width), dtype, size)
                return
            for start in range(0, rows, size):
                batch = np.empty((min(size, rows - start), width), dtype)
                if file.readinto(batch) != batch.nbytes:  # type: ignore[attr-defined]
                    raise EOFError("it ends early")
                yield batch

    def _transposed(
        self, file: IO[bytes], shape: tuple[int, int], dtype: np.dtype[Any], size: int
    ) -> Iterator[NDArray[Any]]:
        """Batches of the rows of a matrix that is stored column by column."""
        with tempfile.TemporaryFile() as unpacked:
            offset = file.tell()
            if self._is_archive:
                shutil.copyfileobj(file, unpacked)
                file, offset = unpacked, 0
            for start in range(0, shape[0], size):
                # Mapped anew each time, or all that has been read would stay in memory.
                matrix = np.memmap(file, dtype, "r", offset, shape, "F")
                yield np.array(matrix[start : start + size], order="C")

    @contextmanager
    def _open(self, name: str) -> Iterator[IO[bytes]]:
        with parsing("a NumPy file"):
            if self._is_archive:
                with zipfile.ZipFile(self._path) as archive, archive.open(f"{name}.npy") as member:
                    yield member
            else:
                with self._path.open("rb") as file:
                    yield file


def _header(file: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    is_first_version = npy.read_magic(file) == (1, 0)
    read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    with HEADER_LOCK:
        header = read(file)
    if header[2].hasobject:
        raise InputError(
            f"{name} holds pickled Python objects, which are never loaded; "
            f"save it as {name}.astype(str) or {name}.astype(float)"
        )
    return header
