"""Dataclasses as named plain arrays, fit for an .npz file. Reading them unpickles nothing.

The format is the tags and keys that `archived` declares, so a class may be renamed or moved.
"""

import io
import json
import threading
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from peer.base.types import Table

T = TypeVar("T", bound=type)

CLASSES: dict[str, type] = {}  # by tag
KEYS: dict[type, tuple[str, dict[str, str]]] = {}  # a class's tag, and each field's key
# NumPy parses a header with `ast`, which two threads cannot use at once before Python 3.11.8.
HEADER_LOCK = threading.RLock()


def read_npy(content: bytes) -> NDArray[Any]:
    with HEADER_LOCK:
        return np.asarray(np.load(io.BytesIO(content), allow_pickle=False))


def read_npz(content: bytes) -> Table:
    with HEADER_LOCK, np.load(io.BytesIO(content), allow_pickle=False) as file:
        return dict(file)


def archived(tag: str, /, **keys: str) -> Callable[[T], T]:
    """Let a dataclass be stored. A field that has been renamed gives its stored key in `keys`."""

    def register(cls: T) -> T:
        if CLASSES.setdefault(tag, cls) is not cls:
            raise TypeError(f"two classes have the tag {tag!r}")
        KEYS[cls] = tag, {field.name: field.name for field in fields(cls)} | keys
        return cls

    return register


def to_arrays(value: Any, name: str) -> Table:
    """`name` holds the outline of a tree of dataclasses, and `name`.0 and so on its arrays."""
    arrays: Table = {}

    def outline(part: Any) -> Any:
        if isinstance(part, np.ndarray):
            key = f"{name}.{len(arrays)}"
            arrays[key] = part
            return {"array": key}
        if is_dataclass(part):
            tag, keys = KEYS[type(part)]
            content = {key: outline(getattr(part, field)) for field, key in keys.items()}
            return {"class": tag, "fields": content}
        if isinstance(part, Mapping):
            return {"mapping": [[key, outline(each)] for key, each in part.items()]}
        if isinstance(part, tuple | list):
            return [outline(each) for each in part]
        return part.item() if isinstance(part, np.generic) else part

    text = json.dumps(outline(value))
    return arrays | {name: np.array(text)}


def from_arrays(arrays: Mapping[str, NDArray[Any]], name: str, kind: str = "") -> Any:
    """Lists come back as tuples. Damage raises KeyError, TypeError or ValueError.

    Release 2 wrote a tag such as "rows.Stored" without its `kind` of listing.
    """

    def rebuilt(part: Any) -> Any:
        match part:
            case {"array": key}:
                return arrays[key]
            case {"class": tag, "fields": content}:
                cls = CLASSES.get(f"{kind}.{tag}") or CLASSES[tag]
                named = {key: field for field, key in KEYS[cls][1].items()}
                return cls(**{named[key]: rebuilt(each) for key, each in content.items()})
            case {"mapping": items}:
                return {key: rebuilt(each) for key, each in items}
            case list():
                return tuple(map(rebuilt, part))
        return part

    return rebuilt(json.loads(str(arrays[name])))
