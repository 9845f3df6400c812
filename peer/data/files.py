"""Turn what can go wrong with a user's file into one line that names it."""

import difflib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from peer.base.errors import InputError
from peer.base.files import whole_file
from peer.data.source import Source


@contextmanager
def reading(source: Source) -> Iterator[None]:
    """Check that the file is there, and put its path before any error in reading it."""
    path = source.data
    with naming(path):
        if path.is_dir():
            raise InputError("it is a folder; name a file in it")
        if not path.is_file():
            raise InputError(f"there is no such file{_near(path)}; check the path")
        _check_encoding(source.encoding)
        try:
            yield
        except UnicodeError as error:
            raise InputError(
                f"it is not {source.encoding} text; save it as UTF-8, or set `encoding`, "
                'for example to "cp1252" or "utf-16"'
            ) from error


@contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except OSError as error:
        raise InputError(
            f"{path}: it cannot be read ({_cause(error)}); check the file and its permissions"
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a user's file whole or not at all. One that exists keeps its permissions."""
    try:
        with whole_file(path, 0o666) as file:
            if path.is_file():
                os.fchmod(file.fileno(), path.stat().st_mode)
            yield file
    except OSError as error:
        raise InputError(
            f"{path}: it cannot be written ({_cause(error)}); choose another place"
        ) from error


def is_kept(path: Path) -> bool:
    """Whether it is the home's copy of a frame or of arrays, and so no file of the user's."""
    return re.fullmatch(r"frame-[0-9a-f]{32}", path.stem) is not None


def _cause(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno else " ".join(str(error).split())


def _check_encoding(name: str) -> None:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise InputError(
            f'{name!r} is not an encoding; set `encoding` to one such as "cp1252"'
        ) from None


def _near(path: Path) -> str:
    others = [other.name for other in path.parent.glob("*")]
    near = difflib.get_close_matches(path.name, others, n=1, cutoff=0.8)
    return f" (did you mean {near[0]!r}?)" if near else ""
