"""Stream the rows of a matrix in an .npy or .npz file, without ever unpickling."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from peer.base.errors import InputError
from peer.data.layout import listed, quote

SUFFIXES = (".npz", ".npy")

Batches = Iterator[NDArray[Any]]


class ArrayFile:
    """The arrays of a file by name. The only array of an .npy file is called X."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_archive = path.suffix.lower() == ".npz"
        self.names = ["X"]
        if self._is_archive:
            with _parsing(), zipfile.ZipFile(path) as archive:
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
            values = _take(file, int(np.prod(shape)), dtype)
            return values.reshape(shape, order="F" if by_column else "C")

    def matrix_shape(self, name: str) -> tuple[int, int]:
        with self._open(name) as file:
            shape, _, dtype = _header(file, name)
        if len(shape) != 2 or dtype.kind not in "fiub":
            raise InputError(
                f"{name} has shape {shape} and type {dtype}; "
                "save it as a matrix of numbers with one row a record"
            )
        return shape[0], shape[1]

    def batches(self, name: str, size: int) -> Batches:
        with self._open(name) as file, ExitStack() as stack:
            (rows, width), by_column, dtype = _header(file, name)
            counts = (min(size, rows - start) for start in range(0, rows, size))
            if by_column:
                if self._is_archive:
                    # Seeking back in an archive would decompress it again for every batch.
                    packed, file = file, stack.enter_context(tempfile.TemporaryFile())
                    shutil.copyfileobj(packed, file)
                    file.seek(0)
                yield from _transposed(file, counts, (rows, width), dtype)
                return
            for count in counts:
                yield _take(file, count * width, dtype).reshape(count, width)

    @contextmanager
    def _open(self, name: str) -> Iterator[IO[bytes]]:
        with _parsing():
            if self._is_archive:
                with zipfile.ZipFile(self._path) as archive, archive.open(f"{name}.npy") as member:
                    yield member
            else:
                with self._path.open("rb") as file:
                    yield file


@contextmanager
def _parsing() -> Iterator[None]:
    damage = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, TokenError)
    try:
        yield
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(
            f"reading it ran out of memory ({quote(error)}); if it is not that large, it is damaged"
        ) from error
    except (*damage, SyntaxError, RuntimeError) as error:
        raise InputError(
            f"it is damaged or is not a NumPy file ({quote(error)}); save it again"
        ) from error


def _header(file: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    is_first_version = npy.read_magic(file) == (1, 0)
    header = (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(file)
    if header[2].hasobject:
        raise InputError(
            f"{name} holds pickled Python objects, which are never loaded; "
            f"save it as {name}.astype(str) or {name}.astype(float)"
        )
    return header


def _transposed(
    file: IO[bytes], counts: Iterable[int], shape: tuple[int, int], dtype: np.dtype[Any]
) -> Batches:
    """Batches of the rows of a matrix that is stored column by column."""
    origin, (rows, width) = file.tell(), shape
    for count in counts:
        batch = np.empty((width, count), dtype)
        for column in range(width):
            file.seek(origin + column * rows * dtype.itemsize)
            batch[column] = _take(file, count, dtype)
        origin += count * dtype.itemsize
        yield batch.T


def _take(file: IO[bytes], count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Read into a fresh array, in pieces small enough to stay in the processor's cache."""
    values = np.empty(count, dtype)
    space = values.view(np.uint8).data
    for start in range(0, len(space), 2**18):
        piece = space[start : start + 2**18]
        if file.readinto(piece) != len(piece):  # type: ignore[attr-defined]
            raise EOFError("it ends early")
    return values
