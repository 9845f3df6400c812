"""Writing files so that a crash leaves the old or the new, locking them, knowing them again."""

import ctypes
import fcntl
import os
import secrets
import shutil
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from peer.base.errors import InputError, UnwritableError

# From Linux's statx(2), which the standard library does not wrap.
_AT_FDCWD, _STATX_BTIME, _STATX_BYTES, _BTIME_OFFSET = -100, 0x800, 256, 80
_LEAST_FREE_BYTES = 2**20


def disk_fault(folder: Path) -> str | None:
    """Why nothing can be written in a folder."""
    if not os.access(folder, os.W_OK):
        return "its folder is read-only, or gone"
    return "its disk is full" if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES else None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the place and the remedy when the system refuses a write."""
    try:
        yield
    except OSError as error:
        raise UnwritableError(
            f"cannot write {path}: {error.strerror}; "
            "check the disk's free space and the folder's permissions, then try again"
        ) from error


@contextmanager
def whole_file(path: Path, mode: int) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` only once it is whole and on disk."""
    draft = path.parent / f".{secrets.token_hex(8)}.part"
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def private_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that only its owner can read. It replaces `path`, durably, once it is whole."""
    with writing(path):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with whole_file(path, 0o600) as file:
            yield file
        _sync(path.parent)


def write_private(path: Path, content: bytes) -> None:
    with private_file(path) as file:
        file.write(content)


def remove_durably(path: Path) -> None:
    path.unlink()
    _sync(path.parent)


def move_durably(path: Path, target: Path) -> None:
    path.replace(target)
    _sync(target.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def serial_number(path: Path) -> list[int]:
    """What tells a file from any copy of it, and survives a move or a change of owner.

    The inode is not enough on Linux, which gives a deleted file's to the next one made.
    """
    status = ctypes.create_string_buffer(_STATX_BYTES)
    if statx := getattr(ctypes.CDLL(None), "statx", None):
        statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, status)
    born = struct.unpack_from("qI", status.raw, _BTIME_OFFSET)
    return [path.stat().st_ino, *born]


@contextmanager
def exclusive(path: Path, complaint: str) -> Iterator[None]:
    """Hold a lock that the system frees when the process dies, however it dies."""
    with writing(path):
        path.touch(mode=0o600)
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(complaint) from None
        yield


def is_held(path: Path) -> bool:
    try:
        with exclusive(path, ""):
            return False
    except InputError:
        return True


@contextmanager
def waiting_for(path: Path) -> Iterator[None]:
    """As `exclusive`, but wait until the holder has finished or died."""
    with writing(path):
        path.touch(mode=0o600)
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
