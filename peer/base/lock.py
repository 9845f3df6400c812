"""Keeping a second process from doing the same job in one home."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from peer.base.errors import InputError
from peer.base.files import writing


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


@contextmanager
def waiting_for(path: Path) -> Iterator[None]:
    """As `exclusive`, but wait until the holder has finished or died."""
    with writing(path):
        path.touch(mode=0o600)
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
